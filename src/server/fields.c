/* Reading a request's JSON so that every refusal names the field at fault, and writing strings into a reply.
 */
#include "server/fields.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "chat/utf8.h"

unsigned api_error_status(const api_error *e) {
    if (e->http_status) return e->http_status;
    switch (e->cause.status) {
    case MACH_ERR_ARGUMENT:
    case MACH_ERR_UNSUPPORTED:
    case MACH_ERR_CONTEXT: return 400;
    case MACH_ERR_NOT_FOUND: return 404;
    case MACH_ERR_BUSY: return 429;
    case MACH_ERR_MEMORY:
    case MACH_ERR_CANCELLED: return 503;
    default: return 500;
    }
}

field field_member(field object, const char *key) {
    field f = {.value = json_member(object.value, key), .error = object.error};
    snprintf(f.name, sizeof f.name, "%.60s%s%.32s", object.name, *object.name ? "." : "", key);
    return f;
}

field field_item(field array, size_t index) {
    field f = {.value = json_object_array_get_idx(array.value, index), .error = array.error};
    snprintf(f.name, sizeof f.name, "%.60s[%zu]", array.name, index);
    return f;
}

size_t field_count(field f) {
    return field_is(f, json_type_array) ? json_object_array_length(f.value) : 0;
}

bool field_is(field f, json_type type) {
    return json_object_is_type(f.value, type);
}

bool field_equals(field f, const char *text) {
    return strcmp(field_word(f), text) == 0;
}

const char *field_text(field f, size_t *size) {
    *size = (size_t)json_object_get_string_len(f.value);
    return *size ? json_object_get_string(f.value) : "";
}

const char *field_word(field f) {
    size_t size;
    const char *text = field_text(f, &size);
    return strlen(text) == size ? text : "";
}

mach_status field_blame(field f, mach_status status) {
    if (status == MACH_OK) return status;
    memcpy(f.error->field, f.name, sizeof f.name);
    if (!strstr(f.error->cause.message, f.name)) error_prefix(&f.error->cause, "%s", f.name);
    return status;
}

mach_status field_require(field f, json_type type) {
    static const char *const names[] = {
        [json_type_boolean] = "true or false", [json_type_int] = "an integer",
        [json_type_object] = "an object",      [json_type_array] = "an array",
        [json_type_string] = "a string",
    };
    if (field_is(f, type)) return MACH_OK;
    return REFUSE(f, "%smust be %s", f.value ? "" : "is required, and ", names[type]);
}

mach_status field_allow(field f, json_type type) {
    return f.value ? field_require(f, type) : MACH_OK;
}

mach_status field_flag(field f, bool *out) {
    TRY(field_allow(f, json_type_boolean));
    if (f.value) *out = json_object_get_boolean(f.value);
    return MACH_OK;
}

double field_number(field f) {
    return field_is(f, json_type_int) || field_is(f, json_type_double) ? json_object_get_double(f.value)
                                                                       : NAN;
}

static void append_escaped(buffer *out, const char *text, size_t size) {
    for (size_t i = 0; i < size; i++) {
        char c = text[i];
        if (c == '"' || c == '\\')
            buffer_append(out, (char[]){'\\', c}, 2);
        else if (c == '\n')
            buffer_puts(out, "\\n");
        else if ((unsigned char)c < ' ')
            buffer_printf(out, "\\u%04x", (unsigned)c);
        else
            buffer_append(out, &c, 1);
    }
}

/* Some clients split a stream at every Unicode line break, so those beyond ASCII are escaped as well. */
static void append_characters(buffer *out, const char *text, size_t size) {
    if (size == 2 && memcmp(text, "\xC2\x85", 2) == 0)
        buffer_puts(out, "\\u0085");
    else if (size == 3 && memcmp(text, "\xE2\x80\xA8", 3) == 0)
        buffer_puts(out, "\\u2028");
    else if (size == 3 && memcmp(text, "\xE2\x80\xA9", 3) == 0)
        buffer_puts(out, "\\u2029");
    else
        append_escaped(out, text, size);
}

void json_quote(buffer *out, const char *text, size_t size) {
    utf8_decoder decoder = {0};
    char whole[UTF8_MAX_OUTPUT];
    buffer_puts(out, "\"");
    for (size_t i = 0; i < size; i++) append_characters(out, whole, utf8_push(&decoder, text[i], whole));
    append_characters(out, whole, utf8_flush(&decoder, whole));
    buffer_puts(out, "\"");
}

void json_quote_text(buffer *out, const char *text) {
    json_quote(out, text, strlen(text));
}
