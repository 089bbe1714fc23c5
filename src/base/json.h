/* Strict parsing and typed look-ups on top of json-c. */
#pragma once

#include <json.h>
#include <stddef.h>

#include "base/buffer.h"

enum { JSON_MAX_DEPTH = 128, JSON_MAX_FILE_BYTES = 256 << 20 };

/* One value in valid UTF-8, with nothing after it; else MACH_ERR_FORMAT with the byte offset. The caller
 * releases `*out` with json_object_put. */
mach_status json_parse(const char *text, size_t size, json_object **out, mach_err *err);

/* Bounds on a parsed tree, which can take 200 times the memory of its text. */
typedef struct json_limits {
    size_t values;
    size_t containers; /* the arrays and objects among them */
} json_limits;

/* As json_parse, but MACH_ERR_ARGUMENT if the text is over a limit. */
mach_status json_parse_within(const char *text, size_t size, const json_limits *limits, json_object **out,
                              mach_err *err);

/* The object that `text` spells, for the caller to release; NULL if it spells anything else. */
json_object *json_parse_object(const char *text, size_t size);

/* A file that must hold an object. */
mach_status json_load(const char *name, json_object **out, mach_err *err);

/* The digits of an integer, with its sign; NULL for any other value. One beyond 64 bits is parsed as a double
 * that keeps its spelling, so this and printing are exact. */
const char *json_integer_text(json_object *value);

/* The member, borrowed; NULL if it is absent or null, or if `object` is NULL or no object. */
json_object *json_member(json_object *object, const char *key);

/* The member if it is a string, borrowed; else NULL. */
const char *json_string(json_object *object, const char *key);

/* Building trees. These two take `value` over even if they fail, as they do if it or its container is NULL.
 */
bool json_put(json_object *object, const char *key, json_object *value);
bool json_push(json_object *array, json_object *value);

bool json_put_text(json_object *object, const char *key, const buffer *text);
