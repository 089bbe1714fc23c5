/* Dividing memory between pages and states. */
#include "engine/capacity.h"
#include "engine/traffic.h"

/* The sizes of the 35B geometry. */
static const size_t PAGE_BYTES = (size_t)20480 * PAGE_TOKENS, STATE_BYTES = (size_t)63 << 20;
static const weights model = {.config.max_positions = 262144};

static backend device_with(size_t memory) {
    return (backend){.weights = &model,
                     .device = "cpu",
                     .max_rows = 512,
                     .block_bytes = {PAGE_BYTES, STATE_BYTES},
                     .memory_for_blocks = memory};
}

static void plenty_of_memory_gives_all_that_the_model_takes(void **state) {
    (void)state;
    backend b = device_with((size_t)70e9);
    const int contexts[] = {0, 1 << 20};
    for (int i = 0; i < 2; i++) {
        capacity c;
        MUST(capacity_plan(&b, contexts[i], 32, &c, &err));
        assert_int_equal(c.context, 262144);
        assert_int_equal(c.streams, 32);
    }
}

static void a_context_that_does_not_fit_names_one_that_does(void **state) {
    (void)state;
    backend b = device_with(STATE_BYTES + 100 * PAGE_BYTES);
    capacity c;
    mach_error error;
    assert_int_equal(capacity_plan(&b, 6401, 32, &c, &error), MACH_ERR_MEMORY);
    assert_non_null(strstr(error.message, "--context 6400 or less"));
    MUST(capacity_plan(&b, 6400, 32, &c, &err));
    assert_int_equal(c.streams, 1);

    b = device_with(STATE_BYTES);
    assert_int_equal(capacity_plan(&b, 0, 32, &c, &error), MACH_ERR_MEMORY);
    assert_non_null(strstr(error.message, "smaller model"));
}

static void the_cache_gets_half_of_the_memory_or_the_longest_conversation(void **state) {
    (void)state;
    const size_t memories[] = {(size_t)70e9, (size_t)8e9};
    for (int i = 0; i < 2; i++) {
        backend b = device_with(memories[i]);
        capacity c;
        MUST(capacity_plan(&b, 0, 32, &c, &err));
        capacity_add_cache(&b, &(cache_options){0}, &c);
        assert_int_equal(c.cache_bytes, i == 0 ? memories[i] / 2 : 4096 * PAGE_BYTES + 4 * STATE_BYTES);
    }
}

static void every_plan_fits_and_holds_one_whole_context(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        backend b = device_with((size_t)random_below(&seed, 1 << 20) << random_below(&seed, 16));
        if (round % 5 < BLOCK_KINDS) b.block_bytes[round % 5] = 0;
        size_t page = b.block_bytes[BLOCK_PAGE], one_state = b.block_bytes[BLOCK_STATE];
        int context = round % 2 ? 0 : 1 + random_below(&seed, 100000), streams = 1 + random_below(&seed, 256);
        bool fits = one_state + CEIL_DIV(MAX(context, 1), PAGE_TOKENS) * page <= b.memory_for_blocks;

        capacity c;
        assert_int_equal(capacity_plan(&b, context, streams, &c, NULL), fits ? MACH_OK : MACH_ERR_MEMORY);
        if (!fits) continue;
        cache_options cache = {.off = round % 3 == 0};
        if (round % 3 == 1) cache.memory_bytes = (size_t)1 << random_below(&seed, 40);
        capacity_add_cache(&b, &cache, &c);
        assert_int_equal(c.cache_bytes == 0, cache.off || b.memory_for_blocks == 0);
        assert_true(c.blocks[BLOCK_PAGE] * page + c.blocks[BLOCK_STATE] * one_state <= b.memory_for_blocks);
        assert_in_range(c.context, 1, c.blocks[BLOCK_PAGE] * PAGE_TOKENS);
        assert_in_range(c.streams, 1, MIN(streams, c.blocks[BLOCK_STATE]));
        if (context) assert_int_equal(c.context, context);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plenty_of_memory_gives_all_that_the_model_takes),
        cmocka_unit_test(a_context_that_does_not_fit_names_one_that_does),
        cmocka_unit_test(the_cache_gets_half_of_the_memory_or_the_longest_conversation),
        cmocka_unit_test(every_plan_fits_and_holds_one_whole_context),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
