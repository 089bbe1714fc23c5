/* gemm_run gives gemm_add's bits, however it cuts a matmul up and wherever it runs the blocks. */
#include "convert/encoder/matmul.h"
#include "convert/encoder_fixture.h"

typedef struct matmul_case {
    gemm_mode mode;
    bool transposed;
    int rows;
    int cols;
    int depth;
} matmul_case;

/* On both sides of a block's, a task's and a GPU panel's edge, and of the thinnest that goes to a GPU. */
static const matmul_case cases[] = {
    {GEMM_SET, false, 16, 16, 1},          {GEMM_SET, false, 80, 144, 65},
    {GEMM_ADD, true, 144, 80, 97},         {GEMM_ADD, false, 64, 64, 63},
    {GEMM_SET, true, 64, 64, 2113},        {GEMM_ADD, false, 2128, 64, 64},
    {GEMM_SET, false, 64, 2064, 64},       {GEMM_ADD_LOWER, true, 272, 272, 70},
    {GEMM_ADD_LOWER, true, 2064, 2064, 3},
};

static float_rows rows_draw(uint64_t seed, int rows, int cols, arena *memory) {
    const float_rows x = gemm_alloc(rows, cols, memory);
    assert_non_null(x.data);
    gaussian_fill(seed, 1, x.data, (size_t)rows * x.stride);
    return x;
}

static void case_check(const matmul_case *k) {
    arena memory = {0};
    const bool lower = k->mode == GEMM_ADD_LOWER;
    gemm_args p = {.c = rows_draw(1, k->rows, k->cols, &memory),
                   .b = rows_draw(2, k->depth, k->cols, &memory),
                   .transposed = k->transposed,
                   .rows = k->rows,
                   .cols = k->cols,
                   .depth = k->depth};
    p.a = lower           ? p.b
          : k->transposed ? rows_draw(3, k->depth, k->rows, &memory)
                          : rows_draw(3, k->rows, k->depth, &memory);
    gemm_args expected = p;
    expected.c = gemm_alloc(k->rows, k->cols, &memory);
    memcpy(expected.c.data, p.c.data, (size_t)k->rows * p.c.stride * sizeof(float));
    for (int i = 0; k->mode == GEMM_SET && i < k->rows; i++)
        memset(row_at(expected.c, i), 0, (size_t)k->cols * sizeof(float));
    gemm_add(&expected);
    gemm_run(&coder, k->mode, &p);
    for (int i = 0; i < k->rows; i++)
        assert_memory_equal(row_at(p.c, i), row_at(expected.c, i),
                            (lower ? (size_t)ROUND_UP(i + 1, TILE) : p.c.stride) * sizeof(float));
    arena_free(&memory);
}

static void threads_give_the_same_bits(void **state) {
    (void)state;
    for (size_t k = 0; k < COUNT_OF(cases); k++) case_check(&cases[k]);
}

static bool gpu_multiplies(int side) {
    static float zeros[TILE * TILE];
    const float_rows z = {zeros, 0};
    return encoder_gpu_gemm(
        coder.gpu, &(gemm_args){.c = z, .a = z, .b = z, .rows = side, .cols = side, .depth = TILE}, true);
}

static void the_gpu_gives_the_same_bits(void **state) {
    gpu_attach(&coder);
    threads_give_the_same_bits(state);
    assert_true(gpu_multiplies(TILE)); /* so it has never failed */
    gpu_detach(&coder);
}

static void the_cpu_takes_over_from_a_gpu_without_memory(void **state) {
    (void)state;
    gpu_attach(&coder);
    assert_false(gpu_multiplies(1 << 20));
    assert_false(gpu_multiplies(TILE));
    case_check(&cases[1]);
    gpu_detach(&coder);
}

static void a_linear_multiplies_by_its_stacked_matrices(void **state) {
    (void)state;
    enum { ROWS = 21, COLS = 37, COUNT = 5 };
    static float values[2 * ROWS * COLS];
    gaussian_fill(4, 1, values, COUNT_OF(values));
    arena memory = {0};
    const linear l = linear_alloc(2 * ROWS, COLS, &memory);
    for (size_t k = 0; k < 2; k++) {
        const matrix w = plain_of(values + k * ROWS * COLS, ROWS, COLS);
        assert_true(linear_load(&l, coder.threads, &w, (int)k * ROWS));
    }
    const float_rows x = rows_draw(5, COUNT, COLS, &memory), y = rows_draw(6, COUNT, 2 * ROWS, &memory);
    linear_apply(&l, &coder, x, COUNT, y);
    for (int t = 0; t < COUNT; t++)
        for (int i = 0; i < 2 * ROWS; i++) {
            float sum = 0;
            for (int j = 0; j < COLS; j++) sum = fmaf(row_at(x, t)[j], values[i * COLS + j], sum);
            assert_true(row_at(y, t)[i] == sum);
        }
    arena_free(&memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_give_the_same_bits),
        cmocka_unit_test(a_linear_multiplies_by_its_stacked_matrices),
        cmocka_unit_test(the_gpu_gives_the_same_bits),
        cmocka_unit_test(the_cpu_takes_over_from_a_gpu_without_memory),
    };
    return cmocka_run_group_tests(tests, fixture_open, fixture_close);
}
