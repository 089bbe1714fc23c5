/* A decoder that says what a test tells it to. Linked ahead of the real one, it makes `mach-scripted`, in
 * which everything from the scheduler up is the product's own code.
 *
 * Each new sequence reads the JSON file that MACH_TEST_SCRIPT names:
 *     tokens   what to say, one a step; the last repeats for ever. -1 loses the device, and -2 stands for
 *              logits that are not finite
 *     step_ms  how long each step takes */
#include <poll.h>
#include <stdlib.h>

#include "base/json.h"
#include "model/decoder.h"

static json_object *script;
static size_t said;

mach_status decoder_step(backend *b, const step *s, sample_result *results, mach_error *err) {
    (void)b;
    for (int i = 0; i < s->span_count; i++) {
        if (s->spans[i].position > 0) continue;
        const char *file = getenv("MACH_TEST_SCRIPT");
        json_object_put(script);
        said = 0;
        TRY(json_load(file ? file : "script.json", &script, err));
    }
    poll(NULL, 0, json_object_get_int(json_member(script, "step_ms")));
    if (!s->output_count) return MACH_OK;

    json_object *tokens = json_member(script, "tokens");
    int32_t token = json_object_get_int(json_object_array_get_idx(tokens, said));
    said += said + 1 < json_object_array_length(tokens);
    if (token == -1) return FAIL(err, MACH_ERR_DEVICE, "the scripted device is lost");
    for (int i = 0; i < s->output_count; i++) results[i] = (sample_result){.token = token};
    return MACH_OK;
}
