/* The products of plain matrices, over vector.h. Each result is LANES running sums along the row, which
 * vec_sum then adds.
 *
 * In a BF16 matrix a lane takes two neighbouring columns, the odd one first, since each is then one operation
 * from a float. */
#pragma once

#include "backend/cpu/kernels/float_kernels.h"

/* One row of activations waits for memory, which serves two streams best. */
enum { LONE_STREAMS = 2, MOST_STREAMS = PLAIN_STREAMS > 2 ? PLAIN_STREAMS : 2 };
enum { BF16_COLUMNS = 2 * LANES }; /* of one step */

/* `streams` rows of the matrix and `rows` rows of activations: as many as registers hold the sums of. */
typedef struct plain_patch {
    float_type type;
    int streams, rows;
    const char *const *w, *x;
    size_t x_bytes;
} plain_patch;

typedef vec plain_sums[MOST_STREAMS][PLAIN_ROWS];

/* One vector of each stream, with the vector at `offset` bytes in each row of activations. */
INLINE void plain_meet(const plain_patch *p, const vec *w, size_t offset, plain_sums sums) {
    UNROLLED for (int r = 0; r < p->rows; r++) {
        vec input = vec_load((const float *)(p->x + r * p->x_bytes + offset));
        UNROLLED for (int i = 0; i < p->streams; i++) {
            sums[i][r] = vec_fma(w[i], input, sums[i][r]);
        }
    }
}

/* Stream i's weights for the step are at at[i]. */
INLINE void plain_step(const plain_patch *p, const char *const *at, size_t column, plain_sums sums) {
    vec w[MOST_STREAMS];
    if (p->type == FLOAT_BF16) {
        UNROLLED for (size_t half = 0; half < 2; half++) {
            UNROLLED for (int i = 0; i < p->streams; i++) w[i] =
                vec_load_bf16((const bf16 *)at[i], half == 0);
            plain_meet(p, w, (column + half * LANES) * sizeof(float), sums);
        }
        return;
    }
    UNROLLED for (int i = 0; i < p->streams; i++) w[i] = load_typed(at[i], p->type);
    plain_meet(p, w, column * sizeof(float), sums);
}

INLINE void plain_sweep(const plain_patch *p, size_t cols, bool from_memory, plain_sums sums) {
    size_t pace = p->type == FLOAT_BF16 ? BF16_COLUMNS : LANES, size = float_bytes(p->type),
           whole = cols - cols % pace;
    const char *at[MOST_STREAMS];
    float last[MOST_STREAMS][LANES]; /* filled first, since a call would spill the sums */
    UNROLLED for (int i = 0; i < p->streams; i++) {
        if (whole < cols)
            memcpy(memset(last[i], 0, sizeof last[i]), p->w[i] + whole * size, (cols - whole) * size);
    }
    UNROLLED for (int i = 0; i < p->streams; i++) {
        if (from_memory) prefetch_page(p->w[i]);
        UNROLLED for (int r = 0; r < p->rows; r++) sums[i][r] = vec_splat(0);
    }
    for (size_t column = 0; column < whole; column += pace) {
        UNROLLED for (int i = 0; i < p->streams; i++) {
            at[i] = p->w[i] + column * size;
            if (from_memory) prefetch_line(at[i]);
        }
        plain_step(p, at, column, sums);
    }
    UNROLLED for (int i = 0; i < p->streams; i++) at[i] = (const char *)last[i];
    if (whole < cols) plain_step(p, at, whole, sums);
}

/* `rows` rows of activations from `row` on, with the whole slice. The slice is cut into parts that are read
 * side by side, and overlap if its height does not divide. */
INLINE void plain_rows(const slice *s, float_type type, int row, int rows) {
    size_t cols = s->w->cols, row_bytes = cols * float_bytes(type), stride = s->y_stride;
    const char *first = (const char *)s->w->plain.data + s->first * row_bytes, *w[MOST_STREAMS];
    int streams = rows == 1 ? LONE_STREAMS : PLAIN_STREAMS, length = CEIL_DIV(s->count, streams);
    const plain_patch patch = {type, streams, rows, w, s->x + row * s->x_bytes, s->x_bytes};
    float *y = s->y + row * stride;
    for (int j = 0; j < length; j++) {
        int at[MOST_STREAMS];
        UNROLLED for (int i = 0; i < streams; i++) {
            at[i] = MIN(i * length, s->count - length) + j;
            w[i] = first + at[i] * row_bytes;
        }
        plain_sums sums;
        plain_sweep(&patch, cols, row == 0, sums);
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int i = 0; i < streams; i++) y[r * stride + at[i]] = vec_sum(sums[i][r]);
        }
    }
}

static void multiply_f32(const slice *s) {
    IN_SHARES(s->rows, PLAIN_ROWS, plain_rows, s, FLOAT_F32);
}

static void multiply_f16(const slice *s) {
    IN_SHARES(s->rows, PLAIN_ROWS, plain_rows, s, FLOAT_F16);
}

static void multiply_bf16(const slice *s) {
    IN_SHARES(s->rows, PLAIN_ROWS, plain_rows, s, FLOAT_BF16);
}

INLINE void unzip_step(const float *restrict x, float *restrict out) {
    for (size_t i = 0; i < LANES; i++) {
        out[i] = x[2 * i + 1];
        out[LANES + i] = x[2 * i];
    }
}

/* Each step's odd columns, and then its even ones. */
static void unzip(const float *x, int n, float *out) {
    for (; n >= BF16_COLUMNS; n -= BF16_COLUMNS, x += BF16_COLUMNS, out += BF16_COLUMNS) unzip_step(x, out);
    if (n == 0) return;
    float last[BF16_COLUMNS] = {0};
    unzip_step(memcpy(last, x, n * sizeof *x), out);
}
