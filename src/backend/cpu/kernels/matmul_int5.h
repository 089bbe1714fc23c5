/* The matmul of an INT5 matrix, which is a pack's head, over vector.h. Each output is LANES FP32
 * accumulators, to which a group of columns adds its exact integer sums and its bias, times its scale. The
 * shifts that decoding leaves in the codes are undone once, at the end of a row. */
#pragma once

#include "backend/cpu/kernels/elementwise.h"

INLINE vec undo_int5_shifts(vec sums) {
    float factors[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) factors[i] = 1.0F / (float)(1 << int5_shift(i));
    return vec_mul(sums, vec_load(factors));
}

/* One row of the matrix times `rows` rows of activations. */
INLINE void int5_row(const uint8_t *codes, const f16 *scales, int groups, const q16_row *const *x, int rows,
                     float *y, size_t y_stride) {
    vec sums[INT16_DOT_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = vec_splat(0);
    prefetch_stream(scales);
    for (int first = 0; first < groups; first += LANES) {
        float scales_f32[LANES];
        const vec next_scales = load_up_to(scales + first, FLOAT_F16, groups - first);
        vec_store(scales_f32, next_scales);
        UNROLLED for (int r = 0; r < rows; r++) {
            const float *biases = (const float *)(x[r]->groups + groups);
            sums[r] = vec_fma(vec_load(biases + first), next_scales, sums[r]);
        }
        KEEP_ROLLED for (int g = first; g < MIN(first + LANES, groups); g++, codes += INT5_GROUP_BYTES) {
            prefetch_stream(codes);
            int16_group w = int5_decode(codes);
            vec scale = vec_splat(scales_f32[g - first]);
            UNROLLED for (int r = 0; r < rows; r++) sums[r] =
                vec_fma(vec_from_ivec(int16_dot(&w, &x[r]->groups[g])), scale, sums[r]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) y[r * y_stride] =
        vec_sum(undo_int5_shifts(sums[r])) * x[r]->scale;
}

/* The whole slice times `rows` rows of activations, from `row` on. */
INLINE void int5_rows(const matmul_slice *s, int row, int rows) {
    int groups = s->w->cols / QUANT_GROUP;
    const q16_row *x[INT16_DOT_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) x[r] = (const q16_row *)(s->x + (row + r) * s->x_bytes);
    const row_run *run = s->w->coded.runs;
    for (int i = 0; i < s->count; i++) {
        while (s->first + i >= run->first + run->rows) run++;
        size_t group = (size_t)(s->first + i - run->first) * groups;
        int5_row(run->codes + group * INT5_GROUP_BYTES, run->scales + group, groups, x, rows,
                 s->y + row * s->y_stride + i, s->y_stride);
    }
}

static void matmul_int5(const matmul_slice *s) {
    FOR_ROW_BLOCKS(s->rows, INT16_DOT_ROWS, int5_rows, s);
}
