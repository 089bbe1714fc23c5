/* Large matmuls, on an encoder's GPU or else on all its threads. The bits are gemm_add's either way. */
#pragma once

#include "base/pool.h"
#include "checkpoint/matrix.h"
#include "convert/encoder/gemm.h"

struct encoder;

typedef enum {
    GEMM_SET,       /* c = a b */
    GEMM_ADD,       /* c += a b */
    GEMM_ADD_LOWER, /* likewise, for a square c of which only the lower triangle is wanted */
} gemm_mode;

void gemm_run(const struct encoder *e, gemm_mode mode, const gemm_args *p);

/* A matrix W[rows][cols], as gemm_run reads it. */
typedef struct linear {
    float_rows transposed; /* [cols][rows], padded as by gemm_alloc */
    int rows;
    int cols;
} linear;

/* Zeros. It has no data if memory ran out. */
static inline linear linear_alloc(int rows, int cols, arena *memory) {
    return (linear){.transposed = gemm_alloc(cols, rows, memory), .rows = rows, .cols = cols};
}

/* Decodes `w`, of any format, into the rows of `l` from `first` on. False if memory ran out, now or for `l`.
 */
bool linear_load(const linear *l, pool *threads, const matrix *w, int first);

/* y[count][rows] = x[count][cols] W'. Both have room for `count` rounded up to TILE, and y for `rows` too. */
void linear_apply(const linear *l, const struct encoder *e, float_rows x, int count, float_rows y);
