/* Python's operators on values. Integers have 64 bits, and overflow is an error. */
#include "text/jinja/operators.h"

#include <math.h>

#include "base/number.h"
#include "text/jinja/print.h"

const char *const operator_spellings[OP_COUNT] = {
    "or", "and", "==", "!=", "<", "<=", ">", ">=", "in", "not in", "+", "-", "~", "*", "/", "//", "%", "**",
};

static _Noreturn void mismatch(sandbox *box, operator_kind op, value a, value b) {
    value_need_defined(box, a);
    value_need_defined(box, b);
    sandbox_fail(box, "cannot apply \"%s\" to %s and %s", operator_spellings[op], value_kind_name(a),
                 value_kind_name(b));
}

static int order_of(sandbox *box, operator_kind op, value a, value b);

static int order_sequences(sandbox *box, operator_kind op, sequence a, sequence b) {
    size_t i = 0;
    while (i < a.count && i < b.count && value_equal(box, sequence_at(a, i), sequence_at(b, i))) i++;
    if (i == a.count || i == b.count) return (a.count > b.count) - (a.count < b.count);
    sandbox_enter(box);
    int order = order_of(box, op, sequence_at(a, i), sequence_at(b, i));
    sandbox_leave(box);
    return order;
}

/* Negative, zero or positive. UTF-8 sorts as its characters do. */
static int order_of(sandbox *box, operator_kind op, value a, value b) {
    sandbox_charge(box, 1);
    if (value_is_integer(a) && value_is_integer(b)) return (a.integer > b.integer) - (a.integer < b.integer);
    if (value_is_number(a) && value_is_number(b))
        return (value_real(a) > value_real(b)) - (value_real(a) < value_real(b));
    if (a.kind == b.kind && value_is_sequence(a)) return order_sequences(box, op, a.sequence, b.sequence);
    if (a.kind != b.kind || a.kind != VALUE_STRING) mismatch(box, op, a, b);
    size_t shared = MIN(a.string.size, b.string.size);
    sandbox_scan(box, shared);
    int order = memcmp(a.string.bytes, b.string.bytes, shared);
    return order ? order : (a.string.size > shared) - (b.string.size > shared);
}

static bool contains(sandbox *box, value container, value item) {
    if (container.kind == VALUE_DICT) return dict_find(box, container.dict, item) != NULL;
    if (container.kind == VALUE_STRING)
        return string_find(box, container.string, value_need_string(box, item), 0) != STRING_NOWHERE;
    if (!value_is_iterable(container)) mismatch(box, OP_IN, item, container);
    sequence items = value_items(box, container);
    for (size_t i = 0; i < items.count; i++)
        if (value_equal(box, sequence_at(items, i), item)) return true;
    return false;
}

bool operator_compare(sandbox *box, operator_kind op, value a, value b) {
    switch (op) {
    case OP_EQUAL: return value_equal(box, a, b);
    case OP_NOT_EQUAL: return !value_equal(box, a, b);
    case OP_LESS: return order_of(box, op, a, b) < 0;
    case OP_LESS_EQUAL: return order_of(box, op, a, b) <= 0;
    case OP_GREATER: return order_of(box, op, a, b) > 0;
    case OP_GREATER_EQUAL: return order_of(box, op, a, b) >= 0;
    default: return contains(box, b, a) == (op == OP_IN);
    }
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

/* Division rounds down, and a remainder takes the divisor's sign. */
static value integer_arithmetic(sandbox *box, operator_kind op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflow = false;
    switch (op) {
    case OP_ADD: overflow = __builtin_add_overflow(a, b, &result); break;
    case OP_SUBTRACT: overflow = __builtin_sub_overflow(a, b, &result); break;
    case OP_MULTIPLY: overflow = __builtin_mul_overflow(a, b, &result); break;
    case OP_POWER: overflow = power_overflows(a, b, &result); break;
    default:
        overflow = a == INT64_MIN && b == -1;
        if (overflow) break;
        bool adjust = a % b != 0 && (a < 0) != (b < 0);
        result = op == OP_MODULO ? a % b + (adjust ? b : 0) : a / b - adjust;
    }
    if (overflow) sandbox_refuse(box, "an integer of more than 64 bits");
    return value_integer(result);
}

static double float_arithmetic(operator_kind op, double a, double b) {
    switch (op) {
    case OP_ADD: return a + b;
    case OP_SUBTRACT: return a - b;
    case OP_MULTIPLY: return a * b;
    case OP_DIVIDE: return a / b;
    case OP_POWER: return pow(a, b);
    default: break;
    }
    double rest = fmod(a, b);
    if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    return op == OP_MODULO ? copysign(rest, b) : copysign(round((a - rest) / b), a / b);
}

static value arithmetic(sandbox *box, operator_kind op, value a, value b) {
    bool divides = op == OP_DIVIDE || op == OP_FLOOR_DIVIDE || op == OP_MODULO;
    bool inverts = op == OP_POWER && value_real(b) < 0;
    if ((divides && value_real(b) == 0) || (inverts && value_real(a) == 0))
        sandbox_fail(box, "division by zero");
    if (value_is_integer(a) && value_is_integer(b) && op != OP_DIVIDE && !inverts)
        return integer_arithmetic(box, op, a.integer, b.integer);
    return value_float(float_arithmetic(op, value_real(a), value_real(b)));
}

/* A string or a sequence, followed by the printed form or the items of `b`. */
static value extend(sandbox *box, value a, value b) {
    if (a.kind == VALUE_STRING) {
        if (!a.string_store || a.string_store->size != a.string.size) {
            a.string_store = sandbox_alloc(box, 1, sizeof(builder));
            a.string_store->box = box;
            builder_add(a.string_store, a.string);
        }
        print_value(a.string_store, b);
        a.string = builder_string(a.string_store);
        return a;
    }
    if (!a.list_store || a.list_store->count != a.sequence.count) {
        a.list_store = sandbox_alloc(box, 1, sizeof(list));
        a.list_store->box = box;
        for (size_t i = 0; i < a.sequence.count; i++) list_push(a.list_store, sequence_at(a.sequence, i));
    }
    for (size_t i = 0; i < b.sequence.count; i++) list_push(a.list_store, sequence_at(b.sequence, i));
    a.sequence = list_sequence(a.list_store);
    return a;
}

static value repeat(sandbox *box, value v, int64_t times) {
    value result = operator_slice(box, v, value_none(), value_integer(0), value_none());
    for (int64_t i = 0; i < times && value_truth(v); i++) result = extend(box, result, v);
    return result;
}

static bool is_indexed(value v) {
    return v.kind == VALUE_STRING || v.kind == VALUE_LIST || v.kind == VALUE_TUPLE;
}

value operator_apply(sandbox *box, operator_kind op, value a, value b) {
    if (op == OP_JOIN)
        return extend(box, a.kind == VALUE_STRING && !a.markup ? a : value_string(print_string(box, a)), b);
    if (value_is_number(a) && value_is_number(b)) return arithmetic(box, op, a, b);
    if (op == OP_ADD && a.kind == b.kind && is_indexed(a))
        return a.markup || b.markup ? extend(box, print_markup(box, a), print_markup(box, b))
                                    : extend(box, a, b);
    if (op == OP_MULTIPLY && is_indexed(a) && value_is_integer(b)) return repeat(box, a, b.integer);
    if (op == OP_MULTIPLY && is_indexed(b) && value_is_integer(a)) return repeat(box, b, a.integer);
    if (op == OP_MODULO && a.kind == VALUE_STRING)
        return value_string(
            print_percent(box, a.string, b.kind == VALUE_TUPLE ? b.sequence : (sequence){&b, 0, 1, 1}));
    mismatch(box, op, a, b);
}

value operator_sign(sandbox *box, value number, bool negate) {
    if (!value_is_number(number)) value_reject(box, number, "a number");
    return arithmetic(box, OP_MULTIPLY, number, value_integer(negate ? -1 : 1));
}

static string characters_of(sandbox *box, string s, size_t start, size_t count) {
    s = string_part(s, string_offset(box, s, start), s.size);
    return string_part(s, 0, string_offset(box, s, count));
}

value operator_item(sandbox *box, value v, value key) {
    value_need_defined(box, v);
    if ((v.kind == VALUE_DICT || v.kind == VALUE_NAMESPACE) && key.kind != VALUE_LIST &&
        key.kind != VALUE_DICT) {
        const value *found = dict_find(box, v.dict, key);
        if (found) return *found;
    } else if (is_indexed(v) && value_is_integer(key)) {
        int64_t length = (int64_t)value_length(box, v), index = key.integer + (key.integer < 0 ? length : 0);
        if (index >= 0 && index < length)
            return v.kind == VALUE_STRING ? value_string(characters_of(box, v.string, (size_t)index, 1))
                                          : sequence_at(v.sequence, (size_t)index);
    }
    return value_undefined(key.kind == VALUE_STRING ? key.string : string_of("[item]"));
}

static int64_t slice_bound(sandbox *box, value bound, int64_t absent, int64_t length, bool backwards) {
    if (!value_is_given(bound)) return absent;
    int64_t index = value_need_index(box, bound);
    if (index < 0) index += length;
    return MAX(-(int64_t)backwards, MIN(index, length - backwards));
}

value operator_slice(sandbox *box, value v, value start, value stop, value step) {
    if (!is_indexed(v)) value_reject(box, v, "a string or a list");
    int64_t length = (int64_t)value_length(box, v),
            stride = value_is_given(step) ? value_need_index(box, step) : 1;
    if (stride == 0) sandbox_fail(box, "a slice's step cannot be zero");
    bool backwards = stride < 0;
    int64_t first = slice_bound(box, start, backwards ? length - 1 : 0, length, backwards);
    int64_t end = slice_bound(box, stop, backwards ? -1 : length, length, backwards);
    size_t count = operator_range(first, end, stride).count;
    if (count < 2) stride = 1;

    if (v.kind != VALUE_STRING) {
        sequence s = v.sequence;
        return value_sequence(
            v.kind, (sequence){s.items, count ? s.first + first * s.stride : 0, s.stride * stride, count});
    }
    if (stride == 1) return value_string(characters_of(box, v.string, (size_t)MAX(first, 0), count));
    sequence characters = {value_items(box, v).items, first, stride, count};
    builder out = {.box = box};
    for (size_t i = 0; i < count; i++) print_value(&out, sequence_at(characters, i));
    return value_string(builder_string(&out));
}

sequence operator_range(int64_t start, int64_t stop, int64_t step) {
    int64_t count = (stop - start + step + (step < 0 ? 1 : -1)) / step;
    return count > 0 ? (sequence){NULL, start, step, (size_t)count} : (sequence){NULL, 0, 1, 0};
}

/* A merge sort of indices; qsort is not stable, and must not be jumped out of. */
sequence operator_sort(sandbox *box, sequence items, sequence keys, bool reverse) {
    size_t count = items.count;
    size_t *order = sandbox_alloc(box, count, sizeof *order),
           *merged = sandbox_alloc(box, count, sizeof *merged);
    for (size_t i = 0; i < count; i++) order[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = MIN(start + width, count), end = MIN(middle + width, count);
            for (size_t i = start, left = start, right = middle; i < end; i++) {
                bool take_right =
                    left == middle || (right < end && operator_compare(box, reverse ? OP_GREATER : OP_LESS,
                                                                       sequence_at(keys, order[right]),
                                                                       sequence_at(keys, order[left])));
                merged[i] = order[take_right ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    list sorted = {.box = box};
    for (size_t i = 0; i < count; i++) list_push(&sorted, sequence_at(items, order[i]));
    return list_sequence(&sorted);
}
