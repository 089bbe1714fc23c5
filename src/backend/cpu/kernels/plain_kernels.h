/* The products of plain matrices, over vector.h. Each result is LANES running sums along the row, which
 * vec_sum then adds. */
#pragma once

#include "backend/cpu/kernels/float_kernels.h"

INLINE void plain_step(vec sums[2][PLAIN_ROWS], const char *const w[2], float_type type, const char *x,
                       size_t x_bytes, int rows, int column, int left) {
    vec a = load_up_to(w[0] + column * float_bytes(type), type, left);
    vec b = load_up_to(w[1] + column * float_bytes(type), type, left);
    UNROLLED for (int r = 0; r < rows; r++) {
        vec input = vec_load((const float *)(x + r * x_bytes) + column);
        sums[0][r] = vec_fma(a, input, sums[0][r]);
        sums[1][r] = vec_fma(b, input, sums[1][r]);
    }
}

/* `rows` rows of activations from `row` on, with the whole slice. The matrix is taken as two streams, one
 * from each half, which meet in the middle row if the count is odd. */
INLINE void plain_rows(const slice *s, float_type type, int row, int rows) {
    int cols = s->w->cols, half = s->count / 2;
    size_t row_bytes = cols * float_bytes(type);
    const char *x = s->x + row * s->x_bytes, *first = (const char *)s->w->plain.data + s->first * row_bytes;
    for (int i = 0; i < s->count - half; i++) {
        const char *w[2] = {first + i * row_bytes, first + (half + i) * row_bytes};
        vec sums[2][PLAIN_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) sums[0][r] = sums[1][r] = vec_splat(0);
        int column = 0;
        for (; column + LANES <= cols; column += LANES) {
            if (rows == 1) __builtin_prefetch(w[0] + column * float_bytes(type) + PREFETCH_BYTES);
            if (rows == 1) __builtin_prefetch(w[1] + column * float_bytes(type) + PREFETCH_BYTES);
            plain_step(sums, w, type, x, s->x_bytes, rows, column, LANES);
        }
        if (column < cols) plain_step(sums, w, type, x, s->x_bytes, rows, column, cols - column);
        UNROLLED for (int r = 0; r < rows; r++) {
            float *y = s->y + (row + r) * s->y_stride;
            y[i] = vec_sum(sums[0][r]);
            y[half + i] = vec_sum(sums[1][r]);
        }
    }
}

INLINE void multiply_plain(const slice *s, float_type type) {
    int row = 0;
    for (; row + PLAIN_ROWS <= s->rows; row += PLAIN_ROWS) plain_rows(s, type, row, PLAIN_ROWS);
    for (; row < s->rows; row++) plain_rows(s, type, row, 1);
}

static void multiply_f32(const slice *s) {
    multiply_plain(s, FLOAT_F32);
}

static void multiply_f16(const slice *s) {
    multiply_plain(s, FLOAT_F16);
}

static void multiply_bf16(const slice *s) {
    multiply_plain(s, FLOAT_BF16);
}
