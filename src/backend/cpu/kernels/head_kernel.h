/* The product of the 5-bit head, written once over vector.h and compiled for each instruction set. Each
 * result is LANES running sums along the row, to which a group adds its exact integer sums times its scale.
 */
#pragma once

#include "backend/cpu/kernels/float_kernels.h"

/* One row of the head, with `rows` rows of activations. */
INLINE void head_row(const uint8_t *codes, const f16 *scales, int groups, const head_input *const *x,
                     int rows, float *y, size_t y_stride) {
    vec sums[HEAD_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = vec_splat(0);
    prefetch_page(codes);
    prefetch_line(scales);
    for (int first = 0; first < groups; first += LANES) {
        float wide[LANES];
        vec_store(wide, load_up_to(scales + first, FLOAT_F16, groups - first));
        KEEP_ROLLED for (int g = first; g < MIN(first + LANES, groups); g++, codes += HEAD_GROUP_BYTES) {
            prefetch_line(codes);
            head_codes w = head_decode(codes);
            vec scale = vec_splat(wide[g - first]);
            UNROLLED for (int r = 0; r < rows; r++) sums[r] =
                vec_fma(vec_from_ivec(head_dot(&w, &x[r]->groups[g])), scale, sums[r]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) y[r * y_stride] = vec_sum(sums[r]) * x[r]->scale;
}

/* `rows` rows of activations from `row` on, with the whole slice. */
INLINE void head_rows(const slice *s, int row, int rows) {
    int groups = s->w->cols / QUANT_GROUP;
    const head_input *x[HEAD_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) x[r] = (const head_input *)(s->x + (row + r) * s->x_bytes);
    const row_run *run = s->w->coded.runs;
    for (int i = 0; i < s->count; i++) {
        while (s->first + i >= run->first + run->rows) run++;
        size_t group = (size_t)(s->first + i - run->first) * groups;
        head_row(run->codes + group * HEAD_GROUP_BYTES, run->scales + group, groups, x, rows,
                 s->y + row * s->y_stride + i, s->y_stride);
    }
}

static void multiply_head(const slice *s) {
    IN_SHARES(s->rows, HEAD_ROWS, head_rows, s);
}
