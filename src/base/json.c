/* Strict parsing and typed look-ups on top of json-c. */
#include "base/json.h"

#include <json_visit.h>
#include <limits.h>
#include <string.h>
#include <utf8proc.h>

#include "base/file.h"

#define BLANKS " \n\t\r"

/* json-c clamps an integer beyond 64 bits, but keeps the spelling of a double. So such an integer is parsed
 * with this exponent, which is then cut off its spelling. */
#define WIDE_MARK "E-000"

/* json-c's strict mode is of no use: it lets through NaN, "1." and overlong UTF-8, and in version 0.18 it
 * refuses every character beyond ASCII. The functions below check the spelling of each token, and leave the
 * grammar to json-c. Each moves `at` past a token, or to the fault and then describes it. */
typedef struct scanner {
    const unsigned char *at;
    const unsigned char *end;
    size_t commas;
    size_t containers;           /* arrays and objects */
    const unsigned char *copied; /* the text up to here is in `widened` */
    buffer widened;              /* see WIDE_MARK; empty unless an integer is beyond 64 bits */
} scanner;

static bool skip_one_of(scanner *s, const char *set) {
    if (s->at == s->end || *s->at == '\0' || !strchr(set, *s->at)) return false;
    s->at++;
    return true;
}

static bool skip_digits(scanner *s) {
    const unsigned char *start = s->at;
    while (s->at < s->end && *s->at >= '0' && *s->at <= '9') s->at++;
    return s->at > start;
}

static bool skip_word(scanner *s, const char *word) {
    size_t size = strlen(word);
    if ((size_t)(s->end - s->at) < size || memcmp(s->at, word, size) != 0) return false;
    s->at += size;
    return true;
}

static bool is_wide(const unsigned char *digits, size_t count, bool negative) {
    const char *limit = negative ? "9223372036854775808" : "18446744073709551615";
    return count > strlen(limit) || (count == strlen(limit) && memcmp(digits, limit, count) > 0);
}

static const char *scan_number(scanner *s) {
    bool negative = skip_one_of(s, "-");
    const unsigned char *digits = s->at;
    if (skip_one_of(s, "0") ? skip_digits(s) : !skip_digits(s)) return "malformed number";
    bool whole = s->at == s->end || (*s->at != '.' && (*s->at | 0x20) != 'e');
    if (whole && is_wide(digits, (size_t)(s->at - digits), negative)) {
        buffer_append(&s->widened, s->copied, (size_t)(s->at - s->copied));
        buffer_puts(&s->widened, WIDE_MARK);
        s->copied = s->at;
    }
    if (skip_one_of(s, ".") && !skip_digits(s)) return "malformed number";
    if (skip_one_of(s, "eE")) {
        skip_one_of(s, "+-");
        if (!skip_digits(s)) return "malformed number";
    }
    return s->at < s->end && *s->at == '-' ? "malformed number" : NULL;
}

static const char *scan_string(scanner *s) {
    for (s->at++; s->at < s->end;) {
        if (*s->at < ' ') return "unescaped control character in a string";
        if (*s->at >= 0x80) {
            utf8proc_ssize_t size = utf8proc_iterate(s->at, s->end - s->at, &(utf8proc_int32_t){0});
            if (size < 0) return "invalid UTF-8";
            s->at += size;
            continue;
        }
        unsigned char c = *s->at++;
        if (c == '"') return NULL;
        if (c == '\\' && !skip_one_of(s, "\"\\/bfnrtu")) return "invalid escape";
    }
    return "unexpected end of data";
}

static const char *scan_comma(scanner *s) {
    s->at++;
    s->commas++;
    while (skip_one_of(s, BLANKS)) continue;
    return s->at < s->end && (*s->at == ']' || *s->at == '}') ? "nothing follows a comma" : NULL;
}

static const char *scan_token(scanner *s) {
    if (*s->at == ',') return scan_comma(s);
    if (*s->at == '"') return scan_string(s);
    if (*s->at == '-' || (*s->at >= '0' && *s->at <= '9')) return scan_number(s);
    s->containers += *s->at == '[' || *s->at == '{';
    bool known = skip_one_of(s, BLANKS ":[]{}") || skip_word(s, "true") || skip_word(s, "false") ||
                 skip_word(s, "null");
    return known ? NULL : "unexpected character";
}

static mach_status syntax_error(const char *fault, const char *text, size_t offset, mach_err *err) {
    size_t line = 1;
    for (size_t i = 0; i < offset; i++) line += text[i] == '\n';
    if (line > 1)
        return FAIL(err, MACH_ERR_FORMAT, "invalid JSON at byte %zu, in line %zu: %s", offset, line, fault);
    return FAIL(err, MACH_ERR_FORMAT, "invalid JSON at byte %zu: %s", offset, fault);
}

/* One pass, before any memory is spent on a tree. */
static mach_status scan(scanner *s, const json_limits *limits, mach_err *err) {
    const unsigned char *start = s->at;
    while (s->at < s->end) {
        const char *fault = scan_token(s);
        if (fault) return syntax_error(fault, (const char *)start, (size_t)(s->at - start), err);
        if (limits && (s->commas + s->containers > limits->values || s->containers > limits->containers))
            return FAIL(err, MACH_ERR_ARGUMENT, "more than %zu JSON values, or %zu arrays and objects",
                        limits->values, limits->containers);
    }
    if (s->widened.size) buffer_append(&s->widened, s->copied, (size_t)(s->end - s->copied));
    return s->widened.failed ? FAIL_MEMORY(err) : MACH_OK;
}

static mach_status build_tree(const char *text, size_t size, json_object **out, mach_err *err) {
    if (size > INT_MAX) return syntax_error("too long", text, INT_MAX, err);
    json_tokener *parser = json_tokener_new_ex(JSON_MAX_DEPTH);
    if (!parser) return FAIL_MEMORY(err);
    *out = json_tokener_parse_ex(parser, text, (int)size);
    size_t offset = json_tokener_get_parse_end(parser);
    if (json_tokener_get_error(parser) == json_tokener_continue) /* a bare number ends only at a NUL */
        *out = json_tokener_parse_ex(parser, "", 1);
    enum json_tokener_error fault = json_tokener_get_error(parser);
    json_tokener_free(parser);
    if (fault != json_tokener_success) return syntax_error(json_tokener_error_desc(fault), text, offset, err);
    if (offset == size) return MACH_OK;
    json_object_put(*out);
    *out = NULL;
    return syntax_error("more follows the value", text, offset, err);
}

static char *spelling_of(json_object *value) {
    return json_object_is_type(value, json_type_double) ? json_object_get_userdata(value) : NULL;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): json-c sets the signature */
static int cut_wide_mark(json_object *value, int flags, json_object *parent, const char *key, size_t *index,
                         void *context) {
    (void)flags, (void)parent, (void)key, (void)index, (void)context;
    char *spelling = spelling_of(value), *rest = spelling ? spelling + strspn(spelling, "-0123456789") : NULL;
    if (rest && strcmp(rest, WIDE_MARK) == 0) *rest = '\0';
    return JSON_C_VISIT_RETURN_CONTINUE;
}

mach_status json_parse_within(const char *text, size_t size, const json_limits *limits, json_object **out,
                              mach_err *err) {
    *out = NULL;
    if (size == 0) return syntax_error("unexpected end of data", text, 0, err);
    const unsigned char *start = (const unsigned char *)text;
    scanner s = {.at = start, .end = start + size, .copied = start};
    mach_status status = scan(&s, limits, err);
    if (status == MACH_OK)
        status = build_tree(s.widened.size ? s.widened.data : text, s.widened.size ? s.widened.size : size,
                            out, err);
    if (status == MACH_OK && s.widened.size) json_c_visit(*out, 0, cut_wide_mark, NULL);
    buffer_free(&s.widened);
    return status;
}

const char *json_integer_text(json_object *value) {
    if (json_object_is_type(value, json_type_int)) return json_object_get_string(value);
    const char *spelling = spelling_of(value);
    return spelling && !spelling[strspn(spelling, "-0123456789")] ? spelling : NULL;
}

mach_status json_parse(const char *text, size_t size, json_object **out, mach_err *err) {
    return json_parse_within(text, size, NULL, out, err);
}

mach_status json_load(const char *name, json_object **out, mach_err *err) {
    *out = NULL;
    buffer text = {0};
    TRY(file_read_text(name, JSON_MAX_FILE_BYTES, &text, err));
    mach_err cause;
    mach_status status = json_parse(text.data, text.size, out, &cause);
    buffer_free(&text);
    if (status == MACH_OK && !json_object_is_type(*out, json_type_object)) {
        json_object_put(*out);
        *out = NULL;
        status = FAIL(&cause, MACH_ERR_FORMAT, "it holds no JSON object");
    }
    if (status == MACH_OK) return MACH_OK;
    return FAIL(err, status, "%s: %s; mend the file or download it again", name, cause.message);
}

json_object *json_member(json_object *object, const char *key) {
    json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

const char *json_string(json_object *object, const char *key) {
    json_object *member = json_member(object, key);
    return json_object_is_type(member, json_type_string) ? json_object_get_string(member) : NULL;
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
