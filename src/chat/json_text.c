/* Writing JSON as text, and building small trees of it. */
#include "chat/json_text.h"

#include <limits.h>
#include <string.h>

#include "chat/utf8.h"

void json_escape(buffer *out, const char *text, size_t size) {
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
        json_escape(out, text, size);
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

void json_write(buffer *out, json_object *value) {
    const char *text =
        json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
    if (text) buffer_puts(out, text);
    out->failed |= !text;
}

json_object *json_parse_object(const char *text, size_t size) {
    json_object *value;
    if (json_parse(text, size, &value, NULL) == MACH_OK && json_object_is_type(value, json_type_object))
        return value;
    json_object_put(value);
    return NULL;
}

bool json_put(json_object *object, const char *key, json_object *value) {
    if (object && value && json_object_object_add(object, key, value) == 0) return true;
    json_object_put(value);
    return false;
}

bool json_push(json_object *array, json_object *value) {
    if (array && value && json_object_array_add(array, value) == 0) return true;
    json_object_put(value);
    return false;
}

bool json_put_text(json_object *object, const char *key, const buffer *text) {
    if (text->failed || text->size > INT_MAX) return false;
    return json_put(object, key, json_object_new_string_len(text->size ? text->data : "", (int)text->size));
}
