/* Strings that know what came from the request, and Python's operations on them. */
#include "text/jinja/strings.h"

#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

#include "base/number.h"
#include "text/unicode.h"

int string_fitting(string s, int limit) {
    if (s.size <= (size_t)limit) return (int)s.size;
    while (utf8_is_continuation(s.bytes[limit])) limit--;
    return limit;
}

bool string_starts_with(string s, string prefix) {
    return prefix.size <= s.size && string_equal(string_part(s, 0, prefix.size), prefix);
}

bool string_ends_with(string s, string suffix) {
    return suffix.size <= s.size && string_equal(string_part(s, s.size - suffix.size, s.size), suffix);
}

size_t string_find(sandbox *box, string s, string needle, size_t from) {
    for (size_t at = from; at + needle.size <= s.size; at++) {
        if (needle.size == 0) return at;
        const char *first = memchr(s.bytes + at, needle.bytes[0], s.size - needle.size - at + 1);
        size_t next = first ? (size_t)(first - s.bytes) : s.size;
        sandbox_charge(box, 1 + (next - at + needle.size) / 64);
        at = next;
        if (first && memcmp(first, needle.bytes, needle.size) == 0) return at;
    }
    return STRING_NOWHERE;
}

size_t string_find_last(sandbox *box, string s, string needle) {
    for (size_t end = s.size + 1; end-- > needle.size;) {
        sandbox_charge(box, 1 + needle.size / 64);
        if (string_ends_with(string_part(s, 0, end), needle)) return end - needle.size;
    }
    return STRING_NOWHERE;
}

size_t string_length(sandbox *box, string s) {
    sandbox_scan(box, s.size);
    return utf8_count(s.bytes, s.size);
}

size_t string_offset(sandbox *box, string s, size_t length) {
    size_t at = 0;
    for (; length > 0 && at < s.size; length--) utf8_next(s.bytes, &at);
    sandbox_scan(box, at);
    return at;
}

bool string_is_space(int32_t c) {
    return unicode_is_space(c) || (c >= 0x1C && c <= 0x1F);
}

static bool is_stripped(sandbox *box, int32_t c, const string *set) {
    sandbox_charge(box, 1 + (set ? set->size / 8 : 0));
    if (!set) return string_is_space(c);
    for (size_t at = 0; at < set->size;)
        if (utf8_next(set->bytes, &at) == c) return true;
    return false;
}

string string_strip(sandbox *box, string s, const string *set, strip_sides sides) {
    size_t start = 0, end = s.size;
    if (sides & STRIP_LEFT)
        for (size_t at = start; at < end && is_stripped(box, utf8_next(s.bytes, &at), set);) start = at;
    if (sides & STRIP_RIGHT)
        for (size_t at = end; at > start && is_stripped(box, utf8_previous(s.bytes, &at), set);) end = at;
    return string_part(s, start, end);
}

static bool ends_line(int32_t c) {
    return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

string string_line(sandbox *box, string s, size_t *at) {
    size_t start = *at, end = start;
    while (*at < s.size && !ends_line(utf8_next(s.bytes, at))) end = *at;
    if (*at < s.size && s.bytes[end] == '\r' && s.bytes[*at] == '\n') ++*at;
    sandbox_scan(box, *at - start);
    return string_part(s, start, end);
}

static bool is_cased(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

/* `previous` is -1 at the start. */
static bool is_raised(letter_case style, int32_t previous) {
    if (style == CASE_LOWER || style == CASE_UPPER) return style == CASE_UPPER;
    if (previous < 0 || style == CASE_CAPITALIZE) return previous < 0;
    if (style == CASE_TITLE) return !is_cased(previous);
    return string_is_space(previous) || (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
}

/* A small letter with no capital of its own, such as ß or a ligature, becomes the letters that it folds to.
 */
static void add_raised(builder *out, int32_t c, letter_case style, bool quoted) {
    int32_t letters[4] = {c};
    utf8proc_ssize_t count =
        utf8proc_category(c) == UTF8PROC_CATEGORY_LL
            ? utf8proc_decompose_char(c, letters, COUNT_OF(letters), UTF8PROC_CASEFOLD, NULL)
            : 1;
    bool capitals = style == CASE_UPPER || style == CASE_WORDS;
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        int32_t letter = count == 1 ? c : letters[i];
        if (capitals || i == 0) letter = capitals ? utf8proc_toupper(letter) : utf8proc_totitle(letter);
        builder_add_character(out, letter, quoted);
    }
}

static void add_lowered(builder *out, int32_t c, bool ends_word, bool quoted) {
    enum { DOTTED_I = 0x130, DOT_ABOVE = 0x307, SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2 };
    builder_add_character(out, c == SIGMA && ends_word ? FINAL_SIGMA : utf8proc_tolower(c), quoted);
    if (c == DOTTED_I) builder_add_character(out, DOT_ABOVE, quoted);
}

string string_recase(sandbox *box, string s, letter_case style) {
    sandbox_charge(box, s.size);
    builder out = {.box = box};
    int32_t previous = -1;
    for (size_t at = 0; at < s.size;) {
        bool quoted = string_quoted_at(s, at);
        int32_t c = utf8_next(s.bytes, &at);
        bool ends_word = previous >= 0 && is_cased(previous) &&
                         (at == s.size || !is_cased(utf8_next(s.bytes, &(size_t){at})));
        if (is_raised(style, previous))
            add_raised(&out, c, style, quoted);
        else
            add_lowered(&out, c, ends_word, quoted);
        previous = c;
    }
    return builder_string(&out);
}

string string_replace(sandbox *box, string s, string old, string replacement, int64_t limit) {
    builder out = {.box = box};
    size_t done = 0;
    for (size_t at = 0; limit != 0 && (at = string_find(box, s, old, at)) != STRING_NOWHERE;
         limit -= limit > 0) {
        builder_add(&out, string_part(s, done, at));
        builder_add(&out, replacement);
        done = at += old.size;
        if (at == s.size) break;
        if (old.size == 0) utf8_next(s.bytes, &at); /* the empty string is found between characters */
    }
    if (done == 0 && out.size == 0) return s;
    builder_add(&out, string_part(s, done, s.size));
    return builder_string(&out);
}

void builder_add(builder *b, string s) {
    enum { SLACK = 32 }; /* room for the closing tag that usually follows */
    sandbox_charge(b->box, 1);
    if (s.size == 0) return;
    size_t size = b->size + s.size;
    if (size > b->capacity) {
        if (size > SANDBOX_MAX_TEXT)
            sandbox_fail(b->box, "the text is longer than %d MiB; shorten the conversation",
                         SANDBOX_MAX_TEXT >> 20);
        b->capacity = MIN(MAX(size + SLACK, 2 * b->capacity), SANDBOX_MAX_TEXT);
        b->bytes = sandbox_grow(b->box, b->bytes, b->size, b->capacity, 1);
        b->quoted = sandbox_grow(b->box, b->quoted, b->size, b->capacity, 1);
    }
    memcpy(b->bytes + b->size, s.bytes, s.size);
    if (s.quoted) memcpy(b->quoted + b->size, s.quoted, s.size);
    b->size = size;
}

void builder_puts(builder *b, const char *text) {
    builder_add(b, string_of(text));
}

void builder_add_flagged(builder *b, string s, bool quoted) {
    builder_add(b, s);
    if (s.size) memset(b->quoted + b->size - s.size, quoted, s.size);
}

void builder_add_character(builder *b, int32_t c, bool quoted) {
    uint8_t bytes[4];
    size_t size = (size_t)utf8proc_encode_char(c, bytes);
    builder_add_flagged(b, (string){(const char *)bytes, NULL, size}, quoted);
}

void builder_printf(builder *b, bool quoted, const char *format, ...) {
    char text[64];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    builder_add_flagged(b, string_of(text), quoted);
}

string builder_string(const builder *b) {
    return b->size ? (string){b->bytes, b->quoted, b->size} : string_of("");
}
