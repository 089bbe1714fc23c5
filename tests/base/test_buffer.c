/* Buffers, arrays and arenas. */
#include "base/buffer.h"
#include "base/number.h"
#include "scratch.h"

static void buffer_follows_a_plain_array(void **state) {
    (void)state;
    static char model[1 << 16];
    size_t size = 0;
    buffer b = {0};
    buffer_append(&b, NULL, 0);
    for (uint64_t step = 0; step < 3000; step++) {
        uint64_t word = random_word(1, step);
        size_t amount = (word >> 8) % 20;
        if (word % 8 == 0) {
            buffer_consume(&b, amount);
            amount = MIN(amount, size);
            memmove(model, model + amount, size -= amount);
        } else if (word % 8 == 1) {
            size -= MIN(amount, size);
            buffer_truncate(&b, size);
        } else {
            buffer_printf(&b, "%*c", (int)amount + 1, (char)step);
            memset(model + size, ' ', amount);
            model[size + amount] = (char)step;
            size += amount + 1;
        }
        assert_int_equal(b.size, size);
        assert_int_equal(memcmp(b.data, model, size), 0);
        assert_int_equal(b.data[size], '\0');
    }
    buffer_free(&b);
}

static void failure_is_sticky_and_loses_nothing(void **state) {
    (void)state;
    buffer b = {0};
    buffer_puts(&b, "kept");
    buffer_append(&b, "", SIZE_MAX - 2);
    buffer_puts(&b, " and dropped");
    assert_true(b.failed);
    assert_string_equal(b.data, "kept");
    buffer_free(&b);

    int *items = NULL;
    size_t capacity = 0;
    assert_true(array_reserve(&items, &capacity, 100, sizeof *items));
    assert_false(array_reserve(&items, &capacity, SIZE_MAX / 4 + 2, sizeof *items));
    assert_int_equal(capacity, 100);
    free(items);
}

static void arena_gives_zeroed_aligned_disjoint_memory(void **state) {
    (void)state;
    static const unsigned char zeros[1 << 17];
    arena a = {0};
    size_t total = 0;
    for (uint64_t i = 0; i < 500; i++) {
        size_t size = random_word(2, i) % (1U << i % 18);
        unsigned char *memory = arena_alloc(&a, size, 1);
        assert_non_null(memory);
        assert_int_equal((uintptr_t)memory % (size >= 64 ? 64 : 16), 0);
        assert_int_equal(memcmp(memory, zeros, size), 0);
        memset(memory, 0xFF, size);
        total += size;
    }
    assert_in_range(a.bytes, total, total + total / 4);
    assert_null(arena_alloc(&a, SIZE_MAX / 2 + 2, 2));
    arena_free(&a);
    assert_int_equal(a.bytes, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buffer_follows_a_plain_array),
        cmocka_unit_test(failure_is_sticky_and_loses_nothing),
        cmocka_unit_test(arena_gives_zeroed_aligned_disjoint_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
