/* Jinja's filters, as in `x | trim`, with the tojson of transformers. */
#include <math.h>
#include <stdlib.h>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

static value or_else(value argument, value fallback) {
    return argument.kind == VALUE_ABSENT ? fallback : argument;
}

static value filter_default(const invocation *in) {
    bool missing = value_truth(in->args[1]) ? !value_truth(in->self) : in->self.kind == VALUE_UNDEFINED;
    return missing ? or_else(in->args[0], value_string(string_of(""))) : in->self;
}

/* variant: whether the result is marked safe. */
static value filter_string(const invocation *in) {
    value result = value_string(print_string(in->box, in->self));
    result.markup = in->variant || in->self.markup;
    return result;
}

static value filter_escape(const invocation *in) {
    return print_markup(in->box, in->self);
}

static value filter_format(const invocation *in) {
    return value_string(print_percent(in->box, print_string(in->box, in->self), in->rest.positional));
}

/* An indent is given as a string, or as a number of spaces. */
static string indent_of(sandbox *box, value width) {
    if (width.kind == VALUE_STRING) return width.string;
    return operator_apply(box, OP_MULTIPLY, value_string(string_of(" ")), width).string;
}

static value filter_indent(const invocation *in) {
    sandbox *box = in->box;
    string indent = indent_of(box, or_else(in->args[0], value_integer(4)));
    string text = operator_apply(box, OP_ADD, in->self, value_string(string_of("\n"))).string;
    builder out = {.box = box};
    for (size_t at = 0, ending = 0; at < text.size;) {
        bool first = at == 0;
        if (!first) builder_add_flagged(&out, string_of("\n"), string_quoted_at(text, ending));
        string line = string_line(box, text, &at);
        if (first ? value_truth(in->args[1]) : line.size || value_truth(in->args[2]))
            builder_add(&out, indent);
        builder_add(&out, line);
        ending = at - 1;
    }
    return value_string(builder_string(&out));
}

static value filter_tojson(const invocation *in) {
    sandbox *box = in->box;
    json_style style = {.item_separator = string_of(", "),
                        .key_separator = string_of(": "),
                        .ascii = value_truth(in->args[0]),
                        .sort_keys = value_truth(in->args[3])};
    string indent;
    if (value_is_given(in->args[1])) {
        indent = indent_of(box, in->args[1]);
        style.indent = &indent;
        style.item_separator = string_of(",");
    }
    if (value_is_given(in->args[2])) {
        style.item_separator = value_need_string(box, operator_item(box, in->args[2], value_integer(0)));
        style.key_separator = value_need_string(box, operator_item(box, in->args[2], value_integer(1)));
    }
    builder out = {.box = box};
    print_json(&out, in->self, &style);
    return value_string(builder_string(&out));
}

/* A number as it is, a string that spells a decimal number as that number, and anything else as none. */
static value number_of(sandbox *box, value v) {
    value_need_defined(box, v);
    if (v.kind != VALUE_STRING) return value_is_number(v) ? v : value_none();
    string s = string_strip(box, v.string, NULL, STRIP_BOTH);
    char *text = sandbox_grow(box, s.bytes, s.size, s.size + 1, 1), *end;
    if (s.size == 0 || strspn(text, "0123456789+-.eE") < s.size) return value_none();
    int64_t integer = strtoll(text, &end, 10);
    if (!*end && integer > INT64_MIN && integer < INT64_MAX) return value_integer(integer);
    double real = strtod(text, &end);
    return *end ? value_none() : value_float(real);
}

static value filter_int(const invocation *in) {
    value number = number_of(in->box, in->self);
    if (value_is_integer(number)) return value_integer(number.integer);
    if (number.kind == VALUE_NONE || isnan(number.real)) return or_else(in->args[0], value_integer(0));
    if (fabs(number.real) >= 0x1p63) sandbox_refuse(in->box, "an integer of more than 64 bits");
    return value_integer((int64_t)number.real);
}

static value filter_float(const invocation *in) {
    value number = number_of(in->box, in->self);
    return number.kind == VALUE_NONE ? or_else(in->args[0], value_float(0)) : value_float(value_real(number));
}

static value filter_abs(const invocation *in) {
    return operator_sign(in->box, in->self, value_is_number(in->self) && signbit(value_real(in->self)));
}

static value filter_length(const invocation *in) {
    return value_integer((int64_t)value_length(in->box, in->self));
}

static value filter_list(const invocation *in) {
    return value_sequence(VALUE_LIST, value_items(in->box, in->self));
}

/* variant: 0 for the first item, -1 for the last. */
static value filter_end(const invocation *in) {
    return operator_item(in->box, in->self.kind == VALUE_STRING ? in->self : filter_list(in),
                         value_integer(in->variant));
}

static value filter_reverse(const invocation *in) {
    sequence reversed = sequence_reversed(value_items(in->box, in->self));
    return in->self.kind == VALUE_STRING ? method_join(in->box, reversed, string_of(""))
                                         : value_sequence(VALUE_GENERATOR, reversed);
}

static sequence pairs_of(sandbox *box, value mapping) {
    if (mapping.kind != VALUE_DICT) value_reject(box, mapping, "a mapping");
    return dict_pairs(box, mapping.dict);
}

static value filter_items(const invocation *in) {
    return value_sequence(VALUE_GENERATOR,
                          in->self.kind == VALUE_UNDEFINED ? (sequence){0} : pairs_of(in->box, in->self));
}

/* Follows a path such as "function.name" or "parts.0". Where it leads nowhere, `fallback` serves if given. */
static value attribute_of(sandbox *box, value item, value path, value fallback) {
    if (!value_is_given(path)) return item;
    if (path.kind != VALUE_STRING) return operator_item(box, item, path);
    for (size_t start = 0, end; start <= path.string.size; start = end + 1) {
        end = string_find(box, path.string, string_of("."), start);
        if (end == STRING_NOWHERE) end = path.string.size;
        value key = value_string(string_part(path.string, start, end));
        bool numeric = end > start && key.string.bytes[0] >= '0' && key.string.bytes[0] <= '9';
        value index = numeric ? number_of(box, key) : key;
        item = operator_item(box, item, index.kind == VALUE_INTEGER ? index : key);
        if (item.kind == VALUE_UNDEFINED && value_is_given(fallback)) item = fallback;
    }
    return item;
}

/* The attribute of each item, with strings in small letters if `fold`. */
static sequence keys_of(sandbox *box, sequence items, value path, bool fold) {
    list keys = {.box = box};
    for (size_t i = 0; i < items.count; i++) {
        value key = attribute_of(box, sequence_at(items, i), path, value_none());
        list_push(&keys, fold && key.kind == VALUE_STRING
                             ? value_string(string_recase(box, key.string, CASE_LOWER))
                             : key);
    }
    return list_sequence(&keys);
}

static value filter_join(const invocation *in) {
    sequence parts = keys_of(in->box, value_items(in->box, in->self), in->args[1], false);
    return method_join(in->box, parts,
                       print_string(in->box, or_else(in->args[0], value_string(string_of("")))));
}

static value filter_sum(const invocation *in) {
    sequence terms = keys_of(in->box, value_items(in->box, in->self), in->args[0], false);
    value sum = or_else(in->args[1], value_integer(0));
    for (size_t i = 0; i < terms.count; i++)
        sum = operator_apply(in->box, OP_ADD, sum, sequence_at(terms, i));
    return sum;
}

static value filter_sort(const invocation *in) {
    sequence items = value_items(in->box, in->self);
    sequence keys = keys_of(in->box, items, in->args[2], !value_truth(in->args[1]));
    return value_sequence(VALUE_LIST, operator_sort(in->box, items, keys, value_truth(in->args[0])));
}

static value filter_dictsort(const invocation *in) {
    sequence pairs = pairs_of(in->box, in->self);
    bool by_value = value_equal(in->box, in->args[1], value_string(string_of("value")));
    sequence keys = keys_of(in->box, pairs, value_integer(by_value), !value_truth(in->args[0]));
    return value_sequence(VALUE_LIST, operator_sort(in->box, pairs, keys, value_truth(in->args[2])));
}

/* variant: OP_LESS for the least, OP_GREATER for the greatest. */
static value filter_extreme(const invocation *in) {
    sequence items = value_items(in->box, in->self);
    sequence keys = keys_of(in->box, items, in->args[1], !value_truth(in->args[0]));
    size_t best = 0;
    for (size_t i = 1; i < keys.count; i++)
        if (operator_compare(in->box, in->variant, sequence_at(keys, i), sequence_at(keys, best))) best = i;
    return operator_item(in->box, value_sequence(VALUE_LIST, items), value_integer((int64_t)best));
}

static value filter_unique(const invocation *in) {
    sequence items = value_items(in->box, in->self);
    sequence keys = keys_of(in->box, items, in->args[1], !value_truth(in->args[0]));
    dict *seen = dict_new(in->box);
    list kept = {.box = in->box};
    for (size_t i = 0; i < items.count; i++) {
        dict_set(in->box, seen, sequence_at(keys, i), value_none());
        if (seen->count > kept.count) list_push(&kept, sequence_at(items, i));
    }
    return value_sequence(VALUE_GENERATOR, list_sequence(&kept));
}

/* `map` and `select` take any false value, none included, for an empty list. */
static sequence items_or_none(const invocation *in) {
    return value_truth(in->self) ? value_items(in->box, in->self) : (sequence){0};
}

static value filter_map(const invocation *in) {
    sandbox *box = in->box;
    const builtin *filter =
        in->args[0].kind == VALUE_ABSENT ? NULL : filter_find(box, value_need_string(box, in->args[0]));
    value path = arguments_get(box, in->rest, SIZE_MAX, string_of("attribute"));
    value fallback = arguments_get(box, in->rest, SIZE_MAX, string_of("default"));
    if (!filter && path.kind == VALUE_ABSENT) sandbox_fail(box, "\"map\" needs a filter or an attribute");
    sequence items = items_or_none(in);
    list mapped = {.box = box};
    for (size_t i = 0; i < items.count; i++) {
        value item = sequence_at(items, i);
        list_push(&mapped, filter ? builtin_call(box, filter, item, in->rest)
                                  : attribute_of(box, item, path, fallback));
    }
    return value_sequence(VALUE_GENERATOR, list_sequence(&mapped));
}

/* variant: whether to keep the items that pass, or those that fail. */
static value select_items(const invocation *in, value path, value test_name) {
    sandbox *box = in->box;
    const builtin *test =
        test_name.kind == VALUE_ABSENT ? NULL : predicate_find(box, value_need_string(box, test_name));
    sequence items = items_or_none(in);
    list kept = {.box = box};
    sandbox_charge(box, items.count);
    for (size_t i = 0; i < items.count; i++) {
        value tested = attribute_of(box, sequence_at(items, i), path, value_none());
        if (value_truth(test ? builtin_call(box, test, tested, in->rest) : tested) == in->variant)
            list_push(&kept, sequence_at(items, i));
    }
    return value_sequence(VALUE_GENERATOR, list_sequence(&kept));
}

static value filter_select(const invocation *in) {
    return select_items(in, value_none(), in->args[0]);
}

static value filter_selectattr(const invocation *in) {
    return select_items(in, in->args[0], in->args[1]);
}

static const builtin filters[] = {
    {"abs", "", filter_abs, 0},
    {"capitalize", "", method_recase, CASE_CAPITALIZE},
    {"count", "", filter_length, 0},
    {"d", "default_value? boolean?", filter_default, 0},
    {"default", "default_value? boolean?", filter_default, 0},
    {"dictsort", "case_sensitive? by? reverse?", filter_dictsort, 0},
    {"e", "", filter_escape, 0},
    {"escape", "", filter_escape, 0},
    {"first", "", filter_end, 0},
    {"float", "default?", filter_float, 0},
    {"format", "*", filter_format, 0},
    {"indent", "width? first? blank?", filter_indent, 0},
    {"int", "default?", filter_int, 0},
    {"items", "", filter_items, 0},
    {"join", "d? attribute?", filter_join, 0},
    {"last", "", filter_end, -1},
    {"length", "", filter_length, 0},
    {"list", "", filter_list, 0},
    {"lower", "", method_recase, CASE_LOWER},
    {"map", "filter? *", filter_map, 0},
    {"max", "case_sensitive? attribute?", filter_extreme, OP_GREATER},
    {"min", "case_sensitive? attribute?", filter_extreme, OP_LESS},
    {"reject", "test? *", filter_select, false},
    {"rejectattr", "attribute test? *", filter_selectattr, false},
    {"replace", "old new count?", method_replace, 0},
    {"reverse", "", filter_reverse, 0},
    {"safe", "", filter_string, true},
    {"select", "test? *", filter_select, true},
    {"selectattr", "attribute test? *", filter_selectattr, true},
    {"sort", "reverse? case_sensitive? attribute?", filter_sort, 0},
    {"string", "", filter_string, false},
    {"sum", "attribute? start?", filter_sum, 0},
    {"title", "", method_recase, CASE_WORDS},
    {"tojson", "ensure_ascii? indent? separators? sort_keys?", filter_tojson, 0},
    {"trim", "chars?", method_strip, STRIP_BOTH},
    {"unique", "case_sensitive? attribute?", filter_unique, 0},
    {"upper", "", method_recase, CASE_UPPER},
    {0},
};

const builtin *filter_find(sandbox *box, string name) {
    const builtin *found = builtin_find(filters, name);
    if (!found) sandbox_refuse(box, "the filter \"%.*s\"", STRING_SHOWN(name));
    return found;
}
