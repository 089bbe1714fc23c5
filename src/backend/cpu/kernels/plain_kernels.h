/* The products of plain matrices, over vector.h. Each result is LANES running sums along the row, which
 * vec_sum then adds. */
#pragma once

#include "backend/cpu/kernels/float_kernels.h"

/* One row of activations waits for memory, which serves two streams best. */
enum { LONE_STREAMS = 2, MOST_STREAMS = PLAIN_STREAMS > 2 ? PLAIN_STREAMS : 2 };

/* `streams` rows of the matrix and `rows` rows of activations: as many as registers hold the sums of. */
typedef struct plain_patch {
    float_type type;
    int streams, rows;
    const char *const *w, *x;
    size_t x_bytes;
} plain_patch;

typedef vec plain_sums[MOST_STREAMS][PLAIN_ROWS];

INLINE void plain_step(const plain_patch *p, size_t column, int left, plain_sums sums) {
    vec w[MOST_STREAMS];
    UNROLLED for (int i = 0; i < p->streams; i++) w[i] =
        load_up_to(p->w[i] + column * float_bytes(p->type), p->type, left);
    UNROLLED for (int r = 0; r < p->rows; r++) {
        vec input = vec_load((const float *)(p->x + r * p->x_bytes) + column);
        UNROLLED for (int i = 0; i < p->streams; i++) sums[i][r] = vec_fma(w[i], input, sums[i][r]);
    }
}

/* Fewer rows than fit are likely all that there are, and then the weights come from memory. */
INLINE void plain_sweep(const plain_patch *p, size_t cols, plain_sums sums) {
    bool from_memory = p->rows < PLAIN_ROWS;
    UNROLLED for (int i = 0; i < p->streams; i++) {
        if (from_memory) prefetch_page(p->w[i]);
        UNROLLED for (int r = 0; r < p->rows; r++) sums[i][r] = vec_splat(0);
    }
    size_t column = 0;
    for (; column + LANES <= cols; column += LANES) {
        UNROLLED for (int i = 0; i < p->streams; i++) {
            if (from_memory) prefetch_line(p->w[i] + column * float_bytes(p->type));
        }
        plain_step(p, column, LANES, sums);
    }
    if (column < cols) plain_step(p, column, (int)(cols - column), sums);
}

/* `rows` rows of activations from `row` on, with the whole slice. The slice is cut into parts that are read
 * side by side, and overlap if its height does not divide. */
INLINE void plain_rows(const slice *s, float_type type, int row, int rows) {
    size_t cols = s->w->cols, row_bytes = cols * float_bytes(type);
    const char *first = (const char *)s->w->plain.data + s->first * row_bytes, *w[MOST_STREAMS];
    int streams = rows == 1 ? LONE_STREAMS : PLAIN_STREAMS, length = CEIL_DIV(s->count, streams);
    const plain_patch patch = {type, streams, rows, w, s->x + row * s->x_bytes, s->x_bytes};
    for (int j = 0; j < length; j++) {
        int at[MOST_STREAMS];
        UNROLLED for (int i = 0; i < streams; i++) {
            at[i] = MIN(i * length, s->count - length) + j;
            w[i] = first + at[i] * row_bytes;
        }
        plain_sums sums;
        plain_sweep(&patch, cols, sums);
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int i = 0; i < streams; i++) s->y[(row + r) * s->y_stride + at[i]] =
                vec_sum(sums[i][r]);
        }
    }
}

INLINE void multiply_plain(const slice *s, float_type type) {
    int row = 0;
    UNROLLED for (int rows = PLAIN_ROWS; rows > 0; rows /= 2) {
        for (; row + rows <= s->rows; row += rows) plain_rows(s, type, row, rows);
    }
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
