/* What the back ends share: the block pool, the arena and the step's buffer. */
#include <stdlib.h>

#include "backend/common/arena.h"
#include "backend/common/step_buffer.h"
#include "backend/harness.h"

enum { BLOCK_BYTES = 48 };

/* `context` counts the slabs that it will still give. */
static mach_status alloc_slab(void *context, block_slab *slab, mach_err *err) {
    int *left = context;
    if (*left == 0) return FAIL_MEMORY(err);
    --*left;
    slab->memory = allocate(slab->bytes, 1);
    return MACH_OK;
}

static void free_slab(void *memory, size_t bytes) {
    (void)bytes;
    free(memory);
}

static void a_pool_grows_by_slabs_and_survives_a_failure(void **state) {
    (void)state;
    int left = 3;
    const slab_allocator allocator = {
        .alloc = alloc_slab, .context = &left, .max_bytes = (size_t)4 * BLOCK_BYTES};
    block_pool blocks = {0};
    MUST(block_pool_reserve(&blocks, 4, BLOCK_BYTES, allocator, &err));
    assert_int_equal(blocks.slab_count, 1);
    const char *last = blocks.at[3];
    assert_ptr_equal(last, blocks.at[0] + (size_t)3 * BLOCK_BYTES);
    MUST(block_pool_reserve(&blocks, 9, BLOCK_BYTES, allocator, &err));
    assert_int_equal(blocks.slab_count, 3);
    assert_int_equal(blocks.slabs[2].bytes, BLOCK_BYTES);

    assert_int_equal(block_pool_reserve(&blocks, 10, BLOCK_BYTES, allocator, NULL), MACH_ERR_MEMORY);
    MUST(block_pool_reserve(&blocks, 9, BLOCK_BYTES, allocator, &err));
    assert_int_equal(blocks.count, 9);
    assert_ptr_equal(blocks.at[3], last);
    block_pool_close(&blocks, free_slab);
}

static void an_arena_fills_what_it_measured(void **state) {
    (void)state;
    char memory[192];
    device_arena measured = device_arena_make(NULL, 64), filled = device_arena_make(memory, 64);
    assert_null(device_arena_alloc(&measured, 65, 1));
    assert_null(device_arena_alloc(&measured, 16, 4));
    assert_int_equal(measured.used, sizeof memory);
    assert_ptr_equal(device_arena_alloc(&filled, 65, 1), memory);
    assert_ptr_equal(device_arena_alloc(&filled, 16, 4), memory + 128);
}

static void a_step_fits_its_bound(void **state) {
    (void)state;
    enum { VOCAB = 129 };
    _Alignas(STEP_BUFFER_ALIGNMENT) char host[256];
    static char device[sizeof host], pages[3];
    char *addresses[] = {pages, pages + 1, pages + 2};
    const block_pool blocks = {.at = addresses, .count = 3};
    const step_span span = {.position = 2 * PAGE_TOKENS, .rows = 1, .block_table = (int32_t[]){2, 0, 1}};
    const step_output output = {.mask = (uint32_t[5]){[4] = 1}};
    const step s = {.spans = &span, .span_count = 1, .outputs = &output, .output_count = 1};

    step_buffer b = {.host = host, .device = device, .capacity = sizeof host};
    assert_true(step_buffer_reset(&b, sizeof host + 1) > sizeof host);
    assert_int_equal(step_buffer_reset(&b, sizeof host), 0);
    assert_ptr_equal(step_buffer_mask(&b, &output, VOCAB), device);
    assert_memory_equal(host, output.mask, sizeof(uint32_t[5]));
    assert_null(step_buffer_adjustments(&b, &output));
    const size_t offset = (const char *)step_buffer_block_table(&b, &span, &blocks) - device;
    const char *expected[] = {pages + 2, pages, pages + 1};
    assert_memory_equal(host + offset, (const void *)expected, sizeof expected);
    assert_in_range(b.used, 1, step_buffer_spans_bound(&s, 0) + step_buffer_outputs_bound(&s, VOCAB, 0));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_pool_grows_by_slabs_and_survives_a_failure),
                                       cmocka_unit_test(an_arena_fills_what_it_measured),
                                       cmocka_unit_test(a_step_fits_its_bound)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
