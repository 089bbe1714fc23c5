/* Runs one matmul on a compute-shader driver, and checks it. */
#include "backend/gpu_matmul.h"

#include <stdlib.h>

#include "backend/gpu/loader.h"
#include "backend/gpu/matmul.h"

void start_fixture(fixture *f, gpu *g) {
    *f = (fixture){.gpu = g, .pack = open_checkpoint(TINY_PACK)};
    MUST(g->driver->start(g, &err));
}

void close_fixture(fixture *f) {
    f->gpu->driver->close(f->gpu);
    arena_free(&f->memory);
    checkpoint_close(f->pack);
}

void *host_alloc(fixture *f, size_t count, size_t item_size) {
    void *memory = arena_alloc(&f->memory, count, item_size);
    if (!memory) harness_fail("arena_alloc", "out of memory");
    return memory;
}

const void *random_bytes(fixture *f, size_t count) {
    uint8_t *bytes = host_alloc(f, count, 1);
    for (size_t i = 0; i < count; i++) bytes[i] = (uint8_t)random_below(&f->seed, 256);
    return bytes;
}

const f16 *random_halves(fixture *f, size_t count) {
    f16 *halves = host_alloc(f, count, sizeof *halves);
    for (size_t i = 0; i < count; i++)
        halves[i] =
            f16_from_float(random_between(&f->seed, 0.5F, 1.5F) * (random_below(&f->seed, 2) ? 1 : -1));
    return halves;
}

matrix random_trellis(fixture *f, bool expert, int rows, int cols, int m, int n) {
    const moe_weights *moe = &layer_ffn(checkpoint_weights(f->pack), 0)->moe;
    const codebook *book = (expert ? moe->experts : &moe->shared)->up.trellis.book;
    trellis_matrix t = {book, m, n, .scale = 0.01F};
    t.tiles = random_bytes(f, (size_t)m * n / TILE_WEIGHTS * book->words * sizeof *t.tiles);
    t.su = random_halves(f, n);
    t.sv = random_halves(f, m);
    if (expert) t.gamma = random_halves(f, (m + n) / TILE);
    return (matrix){MATRIX_TRELLIS, rows, cols, .trellis = t};
}

float *run_matmul(fixture *f, const matrix *w, const float *inputs, uint rows, bool force_gemm) {
    gpu *g = f->gpu;
    gpu_arena buffers = gpu_arena_make(g, false);
    gpu_loader loader = gpu_loader_make(&buffers, false);
    gpu_matrix m = GPU_LOAD_MATRIX(&loader, w);
    size_t out_dim = matrix_out_dim(m.w);
    add_norm_args rotate = {.w = m.w, .residual = gpu_load_vector(&loader, inputs, (size_t)rows * w->cols)};
    rotate.inputs = gpu_arena_alloc(&buffers, rows, input_bytes(m.w));
    matmul_args args = {.inputs = rotate.inputs,
                        .outputs = gpu_arena_alloc(&buffers, rows * out_dim, sizeof(float)),
                        .rows = rows};
    MUST(gpu_arena_status(&buffers, &err));

    g->kernels->add_norm(g, &rotate, rows, w->cols, 0);
    gpu_barrier(g);
    gpu_matmul(g, &m, args, force_gemm);
    gpu_barrier(g);
    if (matrix_is_trellis(m.w))
        g->kernels->unrotate(g, &(unrotate_args){.w = m.w, .outputs = args.outputs}, rows);

    float *outputs = host_alloc(f, rows * out_dim, sizeof *outputs);
    MUST(gpu_read(g, outputs, args.outputs, rows * out_dim * sizeof *outputs, &err));
    for (size_t i = 0; i < rows; i++)
        memmove(outputs + i * w->rows, outputs + i * out_dim, w->rows * sizeof *outputs);
    g->driver->release(g, &buffers);
    return outputs;
}

const float *check_matmul(fixture *f, const char *name, matrix w, double tolerance) {
    size_t rows = w.rows, cols = w.cols;
    float *inputs = host_alloc(f, TOKENS * cols, sizeof *inputs),
          *dense = host_alloc(f, rows * cols, sizeof *dense);
    float *expected = host_alloc(f, rows, sizeof *expected);
    for (size_t i = cols; i < TOKENS * cols; i++)
        inputs[i] = random_between(&f->seed, -1, 1) * (i % 97 ? 1.0F : 8.0F);
    assert_true(matrix_expand(&w, dense));

    const float *all = run_matmul(f, &w, inputs, TOKENS, true);
    double worst = 0;
    for (size_t token = 0; token < TOKENS; token++) { /* the first is all zeros */
        for (size_t row = 0; row < rows; row++) {
            double sum = 0;
            for (size_t k = 0; k < cols; k++) sum += (double)dense[row * cols + k] * inputs[token * cols + k];
            expected[row] = (float)sum;
        }
        worst = fmax(worst, relative_error(all + token * rows, expected, rows));
    }
    print_message("%s, %zu x %zu: worst error %.2g\n", name, rows, cols, worst);
    assert_true(worst < tolerance);
    for (uint few = 2; few <= 18; few += 16) /* the second is more than a group of Vulkan's GEMV */
        assert_true(relative_error(run_matmul(f, &w, inputs, few, false), all, few * rows) == 0);
    return all;
}

void check_long_rows(fixture *f) {
    const int dim = f->gpu->caps.max_rotation_dim + 512;
    check_matmul(f, "long inputs", random_trellis(f, false, 2 * TILE, dim, 2 * TILE, dim), 0.02);
    check_matmul(f, "long outputs", random_trellis(f, false, dim, TILE, dim, TILE), 0.02);
}

void check_plain_formats(fixture *f, int rows, int cols) {
    size_t count = (size_t)rows * cols;
    float *floats = host_alloc(f, count, sizeof *floats);
    bf16 *bf16s = host_alloc(f, count, sizeof *bf16s);
    for (size_t i = 0; i < count; i++)
        bf16s[i] = bf16_from_float(floats[i] = random_between(&f->seed, -1, 1));
    check_matmul(f, "FP32", (matrix){MATRIX_PLAIN, rows, cols, .plain = {floats, FLOAT_F32}}, 1e-5);
    check_matmul(f, "BF16", (matrix){MATRIX_PLAIN, rows, cols, .plain = {bf16s, FLOAT_BF16}}, 1e-5);
    check_matmul(f, "FP16", (matrix){MATRIX_PLAIN, rows, cols, .plain = {random_halves(f, count), FLOAT_F16}},
                 1e-5);
    row_run run = {.rows = rows, .codes = random_bytes(f, count / 8 * 5)};
    run.scales = random_halves(f, count / QUANT_GROUP);
    check_matmul(f, "5 bits", (matrix){MATRIX_INT5, rows, cols, .coded = {&run, .run_count = 1}}, 1e-5);
}
