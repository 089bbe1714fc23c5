/* What the encoder's tests share: an encoder on two threads, and a round trip through the engine's decoder.
 */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "convert/encoder/encoder.h"
#include "convert/encoder/gpu.h"
#include "convert/gaussian.h"

enum { FIXTURE_THREADS = 2 };

static codebooks books;
static encoder coder;

static inline bool never(void) {
    return false;
}

static inline int fixture_open(void **state) {
    (void)state;
    return codebooks_open(&books, NULL) != MACH_OK ||
           encoder_open(&books, FIXTURE_THREADS, never, &coder, NULL) != MACH_OK;
}

static inline int fixture_close(void **state) {
    (void)state;
    encoder_close(&coder);
    codebooks_close(&books);
    return 0;
}

/* Skips the test if there is no GPU. */
static inline void gpu_attach(encoder *e) {
    mach_err err;
    if (encoder_gpu_open(books.shapes, e->threads, &e->gpu, &err) == MACH_OK) return;
    print_message("%s\n", err.message);
    skip();
}

static inline void gpu_detach(encoder *e) {
    encoder_gpu_close(e->gpu);
    e->gpu = NULL;
}

static inline matrix plain_of(const float *values, int rows, int cols) {
    return (matrix){MATRIX_PLAIN, rows, cols, .plain = {values, FLOAT_F32}};
}

static inline void round_trip(trellis_form form, matrix w, const hessian *inputs, float *decoded) {
    arena memory = {0};
    matrix coded = {MATRIX_TRELLIS, w.rows, w.cols, {{0}}};
    assert_int_equal(
        trellis_encode(&coder, form, &w, (sensitivity){.inputs = inputs}, 7, &memory, &coded.trellis, NULL),
        MACH_OK);
    assert_true(matrix_expand(&coded, decoded));
    arena_free(&memory);
}

/* Inputs with a few strong directions and columns of many sizes, as real ones have. `family` fixes those. */
static inline void input_draw(uint64_t family, uint64_t index, int cols, float *x) {
    enum { DIRECTIONS = 24 };
    float amounts[DIRECTIONS];
    gaussian_fill(random_word(family, 2 * index), 1, amounts, DIRECTIONS);
    gaussian_fill(random_word(family, 2 * index + 1), 1, x, (size_t)cols);
    for (int j = 0; j < cols; j++) {
        uint64_t traits = random_word(~family, (uint64_t)j);
        for (int k = 0; k < DIRECTIONS; k++) x[j] += traits >> k & 1 ? amounts[k] : -amounts[k];
        x[j] *= 0.5F + random_unit(traits);
    }
}

static inline hessian hessian_draw(uint64_t family, int count, int cols, const hessian *prior,
                                   arena *memory) {
    hessian m;
    const float_rows x = gemm_alloc(count + 1, cols, memory);
    assert_true(x.data && hessian_init(&m, cols, prior, memory));
    for (int i = 0; i < count; i++) {
        input_draw(family, (uint64_t)i, cols, row_at(x, i));
        row_at(x, i)[cols] = NAN; /* the padding must not matter */
    }
    hessian_add(&m, &coder, x, NULL, count);
    hessian_finish(&m);
    return m;
}
