/* Jinja's tests, as in `x is defined`. */
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

#define KIND(name) (1 << VALUE_##name)
#define SIZED (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT))

/* variant: a set of kinds. */
static value is_of_kind(const invocation *in) {
    return value_boolean(in->variant & 1 << in->self.kind);
}

static value is_boolean(const invocation *in) {
    return value_boolean(in->self.kind == VALUE_BOOLEAN && in->self.integer == in->variant);
}

/* variant: an operator_kind. */
static value compares(const invocation *in) {
    return value_boolean(operator_compare(in->box, in->variant, in->self, in->args[0]));
}

/* Meant for none, true and false. Of other values, equal ones of one kind count as the same. */
static value is_same(const invocation *in) {
    value other = in->args[0];
    return value_boolean(in->self.kind == other.kind && other.kind != VALUE_UNDEFINED &&
                         value_equal(in->box, in->self, other));
}

/* variant: the remainder, of division by the argument or by two. */
static value leaves(const invocation *in) {
    value divisor = in->args[0].kind == VALUE_ABSENT ? value_integer(2) : in->args[0];
    value rest = operator_apply(in->box, OP_MODULO, in->self, divisor);
    return value_boolean(value_equal(in->box, rest, value_integer(in->variant)));
}

/* variant: CASE_LOWER or CASE_UPPER. There must be a letter to have the case. */
static value has_case(const invocation *in) {
    string s = print_string(in->box, in->self);
    return value_boolean(
        string_equal(s, string_recase(in->box, s, in->variant)) &&
        !string_equal(s, string_recase(in->box, s, in->variant == CASE_LOWER ? CASE_UPPER : CASE_LOWER)));
}

static const builtin predicates[] = {
    {"defined", "", is_of_kind, ~KIND(UNDEFINED)},
    {"undefined", "", is_of_kind, KIND(UNDEFINED)},
    {"none", "", is_of_kind, KIND(NONE)},
    {"boolean", "", is_of_kind, KIND(BOOLEAN)},
    {"integer", "", is_of_kind, KIND(INTEGER)},
    {"float", "", is_of_kind, KIND(FLOAT)},
    {"number", "", is_of_kind, KIND(BOOLEAN) | KIND(INTEGER) | KIND(FLOAT)},
    {"string", "", is_of_kind, KIND(STRING)},
    {"mapping", "", is_of_kind, KIND(DICT)},
    {"sequence", "", is_of_kind, SIZED},
    {"iterable", "", is_of_kind, SIZED | KIND(GENERATOR)},
    {"callable", "", is_of_kind, KIND(UNDEFINED) | KIND(MACRO) | KIND(BUILTIN)},
    {"true", "", is_boolean, true},
    {"false", "", is_boolean, false},
    {"sameas", "other", is_same, 0},
    {"even", "", leaves, 0},
    {"odd", "", leaves, 1},
    {"divisibleby", "num", leaves, 0},
    {"lower", "", has_case, CASE_LOWER},
    {"upper", "", has_case, CASE_UPPER},
    {"equalto", "other", compares, OP_EQUAL},
    {"eq", "other", compares, OP_EQUAL},
    {"ne", "other", compares, OP_NOT_EQUAL},
    {"lessthan", "other", compares, OP_LESS},
    {"lt", "other", compares, OP_LESS},
    {"le", "other", compares, OP_LESS_EQUAL},
    {"greaterthan", "other", compares, OP_GREATER},
    {"gt", "other", compares, OP_GREATER},
    {"ge", "other", compares, OP_GREATER_EQUAL},
    {"==", "other", compares, OP_EQUAL},
    {"!=", "other", compares, OP_NOT_EQUAL},
    {"<", "other", compares, OP_LESS},
    {"<=", "other", compares, OP_LESS_EQUAL},
    {">", "other", compares, OP_GREATER},
    {">=", "other", compares, OP_GREATER_EQUAL},
    {"in", "seq", compares, OP_IN},
    {0},
};

const builtin *predicate_find(sandbox *box, string name) {
    const builtin *found = builtin_find(predicates, name);
    if (!found) sandbox_refuse(box, "the test \"%.*s\"", STRING_SHOWN(name));
    return found;
}
