/* Every product shader, with the rotations on either side, against the expanded matrix; and against each
 * other, bit for bit. The shapes are awkward on purpose. --long adds the largest. */
#include <stdlib.h>

#include "backend/harness.h"
#include "backend/vulkan/launch.h"
#include "base/buffer.h"

enum { SLOTS = 67 }; /* a whole job of each size, and a part of one */

typedef struct bed {
    gpu gpu;
    arena memory;
    uint64_t seed;
    checkpoint *pack; /* for its codebooks */
} bed;

/* Unless it is to be fast, the device does without the integer dot product, and shuffles as little as any. */
static void open_bed(bed *b, bool fast) {
    *b = (bed){.pack = open_checkpoint(TINY_PACK)};
    MUST(gpu_find(&b->gpu, VULKAN_ANY_DEVICE, &err));
    b->gpu.integer_dot = fast && b->gpu.has_integer_dot;
    if (!fast) b->gpu.lanes = 4;
    MUST(gpu_start(&b->gpu, &err));
}

static void close_bed(bed *b) {
    gpu_close(&b->gpu);
    arena_free(&b->memory);
    checkpoint_close(b->pack);
}

static void *take(bed *b, size_t count, size_t item_size) {
    void *memory = arena_alloc(&b->memory, count, item_size);
    if (!memory) harness_fail("arena_alloc", "out of memory");
    return memory;
}

static const void *random_bytes(bed *b, size_t count) {
    uint8_t *bytes = take(b, count, 1);
    for (size_t i = 0; i < count; i++) bytes[i] = (uint8_t)random_below(&b->seed, 256);
    return bytes;
}

static const f16 *random_halves(bed *b, size_t count) {
    f16 *halves = take(b, count, sizeof *halves);
    for (size_t i = 0; i < count; i++)
        halves[i] =
            f16_from_float(random_between(&b->seed, 0.5F, 1.5F) * (random_below(&b->seed, 2) ? 1 : -1));
    return halves;
}

static matrix random_coded(bed *b, bool expert, int rows, int cols, int m, int n) {
    const moe_weights *moe = &checkpoint_weights(b->pack)->layers->moe;
    const codebook *book = (expert ? moe->experts : &moe->shared)->up.trellis.book;
    trellis_matrix t = {book, m, n, .scale = 0.01F};
    t.tiles = random_bytes(b, (size_t)m * n / TILE_WEIGHTS * book->words * sizeof *t.tiles);
    t.su = random_halves(b, n);
    t.sv = random_halves(b, m);
    if (expert) t.gamma = random_halves(b, (m + n) / TILE);
    return (matrix){MATRIX_TRELLIS, rows, cols, .trellis = t};
}

/* w times the first `slots` inputs, as [slots][w->rows]. */
static float *multiply(bed *b, const matrix *w, const float *inputs, uint slots, product_style style) {
    gpu *g = &b->gpu;
    gpu_arena parts = {.gpu = g};
    gpu_loader loader = {.arena = &parts};
    gpu_matrix m = GPU_LOAD_MATRIX(&loader, w);
    size_t height = bundle_height(m.bundle);
    join_args before = {.w = m.bundle, .stream = gpu_load_vector(&loader, inputs, (size_t)slots * w->cols)};
    before.inputs = gpu_take(&parts, slots, input_bytes(m.bundle));
    product_args args = {
        .inputs = before.inputs, .results = gpu_take(&parts, slots * height, sizeof(float)), .slots = slots};
    MUST(gpu_arena_status(&parts, &err));

    gpu_join(g, &before, slots, w->cols, 0);
    gpu_barrier(g);
    gpu_multiply(g, &m, args, gpu_job_size(m.bundle, slots, 1, style), 0);
    gpu_barrier(g);
    if (bundle_coded(m.bundle)) gpu_leave(g, &(leave_args){m.bundle, .results = args.results}, slots);

    float *results = take(b, slots * height, sizeof *results);
    MUST(gpu_read(g, results, args.results, slots * height * sizeof *results, &err));
    for (size_t i = 0; i < slots; i++)
        memmove(results + i * w->rows, results + i * height, w->rows * sizeof *results);
    gpu_release(g, &parts);
    return results;
}

/* Returns the results, of which the same seed gives the same. */
static const float *check(bed *b, const char *name, matrix w, double tolerance) {
    size_t rows = w.rows, cols = w.cols;
    float *inputs = take(b, SLOTS * cols, sizeof *inputs), *dense = take(b, rows * cols, sizeof *dense);
    float *expected = take(b, rows, sizeof *expected);
    for (size_t i = cols; i < SLOTS * cols; i++)
        inputs[i] = random_between(&b->seed, -1, 1) * (i % 97 ? 1.0F : 8.0F);
    assert_true(matrix_expand(&w, dense));

    const float *all = multiply(b, &w, inputs, SLOTS, PRODUCTS_MANY);
    double worst = 0;
    for (size_t slot = 0; slot < SLOTS; slot++) { /* the first is all zeros */
        for (size_t row = 0; row < rows; row++) {
            double sum = 0;
            for (size_t k = 0; k < cols; k++) sum += (double)dense[row * cols + k] * inputs[slot * cols + k];
            expected[row] = (float)sum;
        }
        worst = fmax(worst, relative_error(all + slot * rows, expected, rows));
    }
    print_message("%s, %zu x %zu: worst error %.2g\n", name, rows, cols, worst);
    assert_true(worst < tolerance);
    enum { FEW = FEW_INPUTS + 2 };
    assert_true(relative_error(multiply(b, &w, inputs, FEW, PRODUCTS_BY_SIZE), all, FEW * rows) == 0);
    return all;
}

/* Rounding the inputs to 8 bits costs about 1%, and more where short rotations spread an outlier less. */
static void coded_products_are_right_with_and_without_fast_paths(void **state) {
    const subject *s = subject_of(state);
    static const struct {
        int rows, cols, m, n;
        double tolerance;
    } shapes[] = {{136, 232, 144, 240, 0.03}, {8192, 512, 8192, 512, 0.015}, {256, 8192, 256, 8192, 0.015}};
    for (size_t i = 0; i < (s->is_long ? COUNT_OF(shapes) : 1); i++) {
        bed beds[2];
        for (int fast = 0; fast < 2; fast++) open_bed(&beds[fast], fast);
        if (!beds[1].gpu.integer_dot) print_message("this device has no integer dot product to compare\n");
        for (int expert = 0; expert < 2; expert++) {
            const float *results[2];
            for (int fast = 0; fast < 2; fast++) {
                matrix w = random_coded(&beds[fast], expert, shapes[i].rows, shapes[i].cols, shapes[i].m,
                                        shapes[i].n);
                results[fast] =
                    check(&beds[fast], expert ? "experts' code" : "spine's code", w, shapes[i].tolerance);
            }
            assert_memory_equal(results[0], results[1], sizeof(float) * SLOTS * shapes[i].rows);
        }
        for (int fast = 0; fast < 2; fast++) close_bed(&beds[fast]);
    }
}

static void plain_products_are_right_in_every_format(void **state) {
    const subject *s = subject_of(state);
    int rows = s->is_long ? 9001 : 21, cols = 5 * QUANT_GROUP;
    size_t count = (size_t)rows * cols;
    bed b;
    open_bed(&b, false);
    float *floats = take(&b, count, sizeof *floats);
    bf16 *brains = take(&b, count, sizeof *brains);
    for (size_t i = 0; i < count; i++)
        brains[i] = bf16_from_float(floats[i] = random_between(&b.seed, -1, 1));
    check(&b, "FP32", (matrix){MATRIX_PLAIN, rows, cols, .plain = {floats, FLOAT_F32}}, 1e-5);
    check(&b, "BF16", (matrix){MATRIX_PLAIN, rows, cols, .plain = {brains, FLOAT_BF16}}, 1e-5);
    check(&b, "FP16", (matrix){MATRIX_PLAIN, rows, cols, .plain = {random_halves(&b, count), FLOAT_F16}},
          1e-5);
    row_run run = {.rows = rows, .codes = random_bytes(&b, count / 8 * 5)};
    run.scales = random_halves(&b, count / QUANT_GROUP);
    check(&b, "5 bits", (matrix){MATRIX_INT5, rows, cols, .coded = {&run, .run_count = 1}}, 1e-5);
    close_bed(&b);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(coded_products_are_right_with_and_without_fast_paths),
        cmocka_unit_test(plain_products_are_right_in_every_format),
    };
    return harness_main_on("vulkan", argc, argv, tests, COUNT_OF(tests));
}
