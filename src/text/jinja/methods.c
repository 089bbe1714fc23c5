/* The methods of Python's strings, lists and dicts that change nothing. transformers forbids the others. */
#include "base/number.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/unicode.h"

enum { AT_START, AT_END };

value method_recase(const invocation *in) {
    return value_string(string_recase(in->box, print_string(in->box, in->self), in->variant));
}

value method_strip(const invocation *in) {
    const string *set = value_is_given(in->args[0]) ? &in->args[0].string : NULL;
    if (set) value_need_string(in->box, in->args[0]);
    return value_string(string_strip(in->box, print_string(in->box, in->self), set, in->variant));
}

static int64_t limit_of(sandbox *box, value limit) {
    return value_is_given(limit) ? value_need_index(box, limit) : -1;
}

value method_replace(const invocation *in) {
    sandbox *box = in->box;
    return value_string(string_replace(box, print_string(box, in->self), print_string(box, in->args[0]),
                                       print_string(box, in->args[1]), limit_of(box, in->args[2])));
}

value method_join(sandbox *box, sequence items, string separator) {
    builder out = {.box = box};
    for (size_t i = 0; i < items.count; i++) {
        if (i) builder_add(&out, separator);
        print_value(&out, sequence_at(items, i));
    }
    return value_string(builder_string(&out));
}

static value join(const invocation *in) {
    return method_join(in->box, value_items(in->box, in->args[0]), in->self.string);
}

static bool has_affix(const invocation *in, value affix) {
    string s = value_need_string(in->box, affix);
    sandbox_charge(in->box, 1 + s.size / 8);
    return in->variant == AT_START ? string_starts_with(in->self.string, s)
                                   : string_ends_with(in->self.string, s);
}

static value test_affix(const invocation *in) {
    sequence choices = in->args[0].kind == VALUE_TUPLE ? in->args[0].sequence : (sequence){in->args, 0, 1, 1};
    for (size_t i = 0; i < choices.count; i++)
        if (has_affix(in, sequence_at(choices, i))) return value_boolean(true);
    return value_boolean(false);
}

static value remove_affix(const invocation *in) {
    string s = in->self.string;
    size_t size = has_affix(in, in->args[0]) ? in->args[0].string.size : 0;
    return value_string(in->variant == AT_START ? string_part(s, size, s.size)
                                                : string_part(s, 0, s.size - size));
}

static size_t find_from_side(sandbox *box, string s, string needle, int side) {
    return side == AT_START ? string_find(box, s, needle, 0) : string_find_last(box, s, needle);
}

static value find(const invocation *in) {
    sandbox *box = in->box;
    int64_t length = (int64_t)string_length(box, in->self.string);
    int64_t start = value_is_given(in->args[1]) ? value_need_index(box, in->args[1]) : 0;
    if (start < 0) start = MAX(start + length, 0);
    string s = operator_slice(box, in->self, value_none(), in->args[2], value_none()).string;
    if (start > (int64_t)string_length(box, s)) return value_integer(-1);
    s = string_part(s, string_offset(box, s, (size_t)start), s.size);
    size_t at = find_from_side(box, s, value_need_string(box, in->args[0]), in->variant);
    return value_integer(at == STRING_NOWHERE ? -1
                                              : start + (int64_t)string_length(box, string_part(s, 0, at)));
}

static value count_substrings(const invocation *in) {
    string s = in->self.string, needle = value_need_string(in->box, in->args[0]);
    if (needle.size == 0) return value_integer((int64_t)string_length(in->box, s) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = string_find(in->box, s, needle, at)) != STRING_NOWHERE; at += needle.size)
        count++;
    return value_integer(count);
}

/* The whitespace character nearest to one side; empty if there is none. */
static string nearest_space(sandbox *box, string s, int side) {
    for (size_t at = side == AT_START ? 0 : s.size, end = s.size - at; at != end;) {
        size_t from = at;
        sandbox_charge(box, 1);
        if (string_is_space(side == AT_START ? utf8_next(s.bytes, &at) : utf8_previous(s.bytes, &at)))
            return side == AT_START ? string_part(s, from, at) : string_part(s, at, from);
    }
    return string_of("");
}

/* Takes pieces off one side of `rest`. Without a separator they are words, so none is empty. */
static value split(const invocation *in) {
    sandbox *box = in->box;
    bool words = !value_is_given(in->args[0]), forwards = in->variant == AT_START;
    string rest = in->self.string, separator = words ? string_of("") : value_need_string(box, in->args[0]);
    if (!words && separator.size == 0) sandbox_fail(box, "cannot split at an empty separator");
    list pieces = {.box = box};
    for (int64_t limit = limit_of(box, in->args[1]);; limit--) {
        if (words) {
            rest = string_strip(box, rest, NULL, forwards ? STRIP_LEFT : STRIP_RIGHT);
            separator = nearest_space(box, rest, in->variant);
        }
        size_t at =
            limit && separator.size ? find_from_side(box, rest, separator, in->variant) : STRING_NOWHERE;
        if (at == STRING_NOWHERE) break;
        string before = string_part(rest, 0, at), after = string_part(rest, at + separator.size, rest.size);
        list_push(&pieces, value_string(forwards ? before : after));
        rest = forwards ? after : before;
    }
    if (!words || rest.size) list_push(&pieces, value_string(rest));
    return value_sequence(VALUE_LIST,
                          forwards ? list_sequence(&pieces) : sequence_reversed(list_sequence(&pieces)));
}

static value split_lines(const invocation *in) {
    string s = in->self.string;
    list lines = {.box = in->box};
    for (size_t start = 0, end = 0; start < s.size; start = end) {
        string line = string_line(in->box, s, &end);
        list_push(&lines, value_string(value_truth(in->args[0]) ? string_part(s, start, end) : line));
    }
    return value_sequence(VALUE_LIST, list_sequence(&lines));
}

static value format(const invocation *in) {
    return value_string(print_braces(in->box, in->self.string, in->rest.positional, in->rest.keywords));
}

static value count_items(const invocation *in) {
    int64_t count = 0;
    for (size_t i = 0; i < in->self.sequence.count; i++)
        count += value_equal(in->box, sequence_at(in->self.sequence, i), in->args[0]);
    return value_integer(count);
}

static value index_of_item(const invocation *in) {
    for (size_t i = 0; i < in->self.sequence.count; i++)
        if (value_equal(in->box, sequence_at(in->self.sequence, i), in->args[0]))
            return value_integer((int64_t)i);
    sandbox_fail(in->box, "the item is not in the list");
}

static value get(const invocation *in) {
    const value *found = dict_find(in->box, in->self.dict, in->args[0]);
    if (found) return *found;
    return in->args[1].kind == VALUE_ABSENT ? value_none() : in->args[1];
}

static value items(const invocation *in) {
    return value_sequence(VALUE_LIST, dict_pairs(in->box, in->self.dict));
}

static value keys(const invocation *in) {
    return value_sequence(VALUE_LIST, value_items(in->box, in->self));
}

static value values(const invocation *in) {
    list found = {.box = in->box};
    for (size_t i = 0; i < in->self.dict->count; i++) list_push(&found, in->self.dict->entries[i].value);
    return value_sequence(VALUE_LIST, list_sequence(&found));
}

static const builtin string_methods[] = {
    {"capitalize", "", method_recase, CASE_CAPITALIZE},
    {"count", "sub", count_substrings, 0},
    {"endswith", "suffix", test_affix, AT_END},
    {"find", "sub start? end?", find, AT_START},
    {"format", "*", format, 0},
    {"join", "iterable", join, 0},
    {"lower", "", method_recase, CASE_LOWER},
    {"lstrip", "chars?", method_strip, STRIP_LEFT},
    {"removeprefix", "prefix", remove_affix, AT_START},
    {"removesuffix", "suffix", remove_affix, AT_END},
    {"replace", "old new count?", method_replace, 0},
    {"rfind", "sub start? end?", find, AT_END},
    {"rsplit", "sep? maxsplit?", split, AT_END},
    {"rstrip", "chars?", method_strip, STRIP_RIGHT},
    {"split", "sep? maxsplit?", split, AT_START},
    {"splitlines", "keepends?", split_lines, 0},
    {"startswith", "prefix", test_affix, AT_START},
    {"strip", "chars?", method_strip, STRIP_BOTH},
    {"title", "", method_recase, CASE_TITLE},
    {"upper", "", method_recase, CASE_UPPER},
    {0},
};

static const builtin list_methods[] = {
    {"count", "value", count_items, 0},
    {"index", "value", index_of_item, 0},
    {0},
};

static const builtin dict_methods[] = {
    {"get", "key default?", get, 0},
    {"items", "", items, 0},
    {"keys", "", keys, 0},
    {"values", "", values, 0},
    {0},
};

const builtin *method_find(value self, string name) {
    if (self.kind == VALUE_STRING) return builtin_find(string_methods, name);
    if (self.kind == VALUE_DICT) return builtin_find(dict_methods, name);
    return self.kind == VALUE_LIST || self.kind == VALUE_TUPLE ? builtin_find(list_methods, name) : NULL;
}
