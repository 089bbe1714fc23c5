/* Python's operators on values. */
#pragma once

#include "text/jinja/value.h"

typedef enum {
    OP_OR,
    OP_AND,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
    OP_ADD,
    OP_SUBTRACT,
    OP_JOIN,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_COUNT,
} operator_kind;

extern const char *const operator_spellings[OP_COUNT];

bool operator_compare(sandbox *box, operator_kind op, value a, value b); /* OP_EQUAL to OP_NOT_IN */
value operator_apply(sandbox *box, operator_kind op, value a, value b);  /* OP_ADD to OP_POWER */
value operator_sign(sandbox *box, value number, bool negate);

/* `v[key]` without the methods; undefined if there is no such item. */
value operator_item(sandbox *box, value v, value key);

/* `v[start:stop:step]`, where a bound may be absent or none. */
value operator_slice(sandbox *box, value v, value start, value stop, value step);

/* `range(start, stop, step)`, for indices from value_need_index and a step that is not zero. */
sequence operator_range(int64_t start, int64_t stop, int64_t step);

/* The items in the order of their keys, one for each. The sort is stable. */
sequence operator_sort(sandbox *box, sequence items, sequence keys, bool reverse);
