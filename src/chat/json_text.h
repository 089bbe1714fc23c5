/* Writing JSON as text, which lets a value be sent before it is complete. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

/* Appends the inside of a JSON string. Bytes beyond ASCII pass as they are, so a text may come in pieces. */
void json_escape(buffer *out, const char *text, size_t size);

/* Appends a JSON string. Bytes that are not UTF-8 become U+FFFD. */
void json_quote(buffer *out, const char *text, size_t size);
void json_quote_text(buffer *out, const char *text);

/* Appends a value on one line, without blanks. NULL is null. */
void json_write(buffer *out, json_object *value);

/* The object that `text` spells, for the caller to release; NULL if it spells anything else. */
json_object *json_parse_object(const char *text, size_t size);

/* These two take `value` over even if they fail, as they do if either it or its place is NULL. */
bool json_put(json_object *object, const char *key, json_object *value);
bool json_push(json_object *array, json_object *value);

bool json_put_text(json_object *object, const char *key, const buffer *text);
