/* A chat template, a NUL and the request that it renders. */
#include "fuzz.h"
#include "text/template.h"

void fuzz_one(fuzz_bytes input) {
    fuzz_bytes source = fuzz_take(&input);
    chat_template *t;
    if (template_compile(source.data, source.size, &t, NULL) != MACH_OK) return;
    json_object *request = NULL;
    rendered_text out = {0};
    if (json_parse(input.data, input.size, &request, NULL) == MACH_OK &&
        json_object_is_type(request, json_type_object) &&
        template_render(t, NULL, request, &out, NULL) == MACH_OK)
        REQUIRE(out.text.size == out.quoted.size);
    buffer_free(&out.text);
    buffer_free(&out.quoted);
    json_object_put(request);
    template_free(t);
}
