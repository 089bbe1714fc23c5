/* Values: their truth, equality and iteration, and the lists and dicts that hold them. */
#include "text/jinja/value.h"

#include "base/number.h"
#include "text/hash.h"
#include "text/unicode.h"

const char *value_kind_name(value v) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",     [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",          [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer", [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",    [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",      [VALUE_GENERATOR] = "a generator",
        [VALUE_DICT] = "a mapping",     [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",        [VALUE_MACRO] = "a macro",
        [VALUE_BUILTIN] = "a function",
    };
    return names[v.kind];
}

bool value_truth(value v) {
    switch (v.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE: return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER: return v.integer != 0;
    case VALUE_FLOAT: return v.real != 0;
    case VALUE_STRING: return v.string.size != 0;
    case VALUE_LIST:
    case VALUE_TUPLE: return v.sequence.count != 0;
    case VALUE_DICT: return v.dict->count != 0;
    default: return true;
    }
}

static bool sequences_equal(sandbox *box, sequence a, sequence b) {
    bool equal = a.count == b.count;
    sandbox_enter(box);
    for (size_t i = 0; equal && i < a.count; i++)
        equal = value_equal(box, sequence_at(a, i), sequence_at(b, i));
    sandbox_leave(box);
    return equal;
}

static bool dicts_equal(sandbox *box, const dict *a, const dict *b) {
    bool equal = a->count == b->count;
    sandbox_enter(box);
    for (size_t i = 0; equal && i < a->count; i++) {
        const value *other = dict_find(box, b, a->entries[i].key);
        equal = other && value_equal(box, a->entries[i].value, *other);
    }
    sandbox_leave(box);
    return equal;
}

bool value_equal(sandbox *box, value a, value b) {
    sandbox_charge(box, 1);
    if (value_is_integer(a) && value_is_integer(b)) return a.integer == b.integer;
    if (value_is_number(a) && value_is_number(b)) return value_real(a) == value_real(b);
    if (a.kind != b.kind) return false;
    if (value_is_sequence(a)) return sequences_equal(box, a.sequence, b.sequence);
    switch (a.kind) {
    case VALUE_STRING:
        if (a.string.size != b.string.size) return false;
        sandbox_scan(box, a.string.size);
        return string_equal(a.string, b.string);
    case VALUE_DICT: return a.dict == b.dict || dicts_equal(box, a.dict, b.dict);
    case VALUE_NAMESPACE: return a.dict == b.dict;
    case VALUE_LOOP: return a.loop == b.loop;
    case VALUE_MACRO: return a.macro.definition == b.macro.definition;
    case VALUE_BUILTIN: return a.builtin.function == b.builtin.function;
    default: return true;
    }
}

void value_need_defined(sandbox *box, value v) {
    if (v.kind == VALUE_UNDEFINED) sandbox_fail(box, "\"%.*s\" is undefined", STRING_SHOWN(v.name));
}

void value_reject(sandbox *box, value v, const char *expected) {
    value_need_defined(box, v);
    sandbox_fail(box, "expected %s, not %s", expected, value_kind_name(v));
}

string value_need_string(sandbox *box, value v) {
    if (v.kind != VALUE_STRING) value_reject(box, v, "a string");
    return v.string;
}

int64_t value_need_index(sandbox *box, value v) {
    const int64_t limit = (int64_t)1 << 61;
    if (!value_is_integer(v)) value_reject(box, v, "an integer");
    return MAX(-limit, MIN(v.integer, limit));
}

sequence value_items(sandbox *box, value v) {
    if (!value_is_iterable(v)) value_reject(box, v, "something to loop over");
    if (value_is_sequence(v)) return v.sequence;
    size_t count = value_length(box, v);
    value *items = sandbox_alloc(box, count, sizeof *items);
    for (size_t i = 0, at = 0; i < count; i++) {
        if (v.kind == VALUE_DICT) {
            items[i] = v.dict->entries[i].key;
        } else {
            size_t start = at;
            utf8_next(v.string.bytes, &at);
            items[i] = value_string(string_part(v.string, start, at));
        }
    }
    return (sequence){items, 0, 1, count};
}

size_t value_length(sandbox *box, value v) {
    if (!value_is_iterable(v)) value_reject(box, v, "something with a length");
    if (v.kind == VALUE_STRING) return string_length(box, v.string);
    if (v.kind == VALUE_DICT) return v.dict->count;
    return v.kind == VALUE_UNDEFINED ? 0 : v.sequence.count;
}

sequence sequence_reversed(sequence s) {
    return (sequence){s.items, s.first + ((int64_t)s.count - 1) * s.stride, -s.stride, s.count};
}

void list_push(list *l, value item) {
    sandbox_charge(l->box, 1);
    if (l->count == l->capacity) {
        l->capacity = MAX(2 * l->capacity, 2);
        l->items = sandbox_grow(l->box, l->items, l->count, l->capacity, sizeof item);
    }
    l->items[l->count++] = item;
}

sequence list_sequence(const list *l) {
    return (sequence){l->items, 0, 1, l->count};
}

dict *dict_new(sandbox *box) {
    return sandbox_alloc(box, 1, sizeof(dict));
}

/* Equal keys hash alike, as 1, 1.0 and true must. Keys that are neither strings nor numbers all collide. */
static uint64_t key_hash(sandbox *box, value key) {
    if (value_is_number(key)) return random_word(float_to_bits((float)value_real(key) + 0.0F), 0);
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT) value_reject(box, key, "a key");
    if (key.kind != VALUE_STRING) return 0;
    sandbox_scan(box, key.string.size);
    return hash_bytes(key.string.bytes, key.string.size);
}

/* The key's slot, or the free one where it belongs. */
static uint32_t *key_slot(sandbox *box, const dict *d, value key) {
    for (uint64_t hash = key_hash(box, key);; hash++) {
        uint32_t *slot = &d->slots[hash & (2 * d->capacity - 1)];
        if (*slot == 0 || value_equal(box, d->entries[*slot - 1].key, key)) return slot;
    }
}

const value *dict_find(sandbox *box, const dict *d, value key) {
    uint32_t found = d->count ? *key_slot(box, d, key) : 0;
    return found ? &d->entries[found - 1].value : NULL;
}

void dict_set(sandbox *box, dict *d, value key, value v) {
    if (d->count == d->capacity) {
        d->capacity = MAX(2 * d->capacity, 4);
        d->entries = sandbox_grow(box, d->entries, d->count, d->capacity, sizeof *d->entries);
        d->slots = sandbox_alloc(box, 2 * d->capacity, sizeof *d->slots);
        for (size_t i = 0; i < d->count; i++) *key_slot(box, d, d->entries[i].key) = (uint32_t)i + 1;
    }
    uint32_t *slot = key_slot(box, d, key);
    if (*slot == 0) {
        d->entries[d->count].key = key;
        *slot = (uint32_t)++d->count;
    }
    d->entries[*slot - 1].value = v;
}

sequence dict_pairs(sandbox *box, const dict *d) {
    list pairs = {.box = box};
    for (size_t i = 0; i < d->count; i++) {
        list pair = {.box = box};
        list_push(&pair, d->entries[i].key);
        list_push(&pair, d->entries[i].value);
        list_push(&pairs, value_sequence(VALUE_TUPLE, list_sequence(&pair)));
    }
    return list_sequence(&pairs);
}
