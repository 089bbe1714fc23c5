/* The products of plain matrices, over vector.h. Each result is LANES running sums along the row, which
 * vec_sum then adds. */
#pragma once

#include "backend/cpu/kernels/float_kernels.h"

/* One row of activations waits for memory, which serves two streams best. */
enum { LONE_STREAMS = 2, MOST_STREAMS = PLAIN_STREAMS > 2 ? PLAIN_STREAMS : 2 };

/* `streams` rows of the matrix by `rows` rows of activations: as much as registers hold. */
typedef struct plain_patch {
    float_type type;
    const char *w[MOST_STREAMS], *x;
    size_t x_bytes;
    int streams, rows;
    vec sums[MOST_STREAMS][PLAIN_ROWS];
} plain_patch;

INLINE void plain_step(plain_patch *p, size_t column, int left) {
    vec w[MOST_STREAMS];
    UNROLLED for (int i = 0; i < p->streams; i++) w[i] =
        load_up_to(p->w[i] + column * float_bytes(p->type), p->type, left);
    UNROLLED for (int r = 0; r < p->rows; r++) {
        vec input = vec_load((const float *)(p->x + r * p->x_bytes) + column);
        UNROLLED for (int i = 0; i < p->streams; i++) p->sums[i][r] = vec_fma(w[i], input, p->sums[i][r]);
    }
}

INLINE void plain_sweep(plain_patch *p, size_t cols, bool from_memory) {
    UNROLLED for (int i = 0; i < p->streams; i++) {
        if (from_memory) prefetch_page(p->w[i]);
        UNROLLED for (int r = 0; r < p->rows; r++) p->sums[i][r] = vec_splat(0);
    }
    size_t column = 0;
    for (; column + LANES <= cols; column += LANES) {
        UNROLLED for (int i = 0; i < p->streams; i++) if (from_memory)
            prefetch_line(p->w[i] + column * float_bytes(p->type));
        plain_step(p, column, LANES);
    }
    if (column < cols) plain_step(p, column, (int)(cols - column));
}

/* `rows` rows of activations from `row` on, with the whole slice. The slice is cut into parts that are
 * read side by side, and overlap if its height does not divide. */
INLINE void plain_rows(const slice *s, float_type type, int row, int rows) {
    size_t cols = s->w->cols, row_bytes = cols * float_bytes(type);
    const char *first = (const char *)s->w->plain.data + s->first * row_bytes;
    int streams = rows == 1 ? LONE_STREAMS : PLAIN_STREAMS, length = CEIL_DIV(s->count, streams);
    for (int j = 0; j < length; j++) {
        plain_patch p = {.type = type,
                         .x = s->x + row * s->x_bytes,
                         .x_bytes = s->x_bytes,
                         .streams = streams,
                         .rows = rows};
        int at[MOST_STREAMS];
        UNROLLED for (int i = 0; i < streams; i++) {
            at[i] = MIN(i * length, s->count - length) + j;
            p.w[i] = first + at[i] * row_bytes;
        }
        plain_sweep(&p, cols, rows < PLAIN_ROWS);
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int i = 0; i < streams; i++) s->y[(row + r) * s->y_stride + at[i]] =
                vec_sum(p.sums[i][r]);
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
