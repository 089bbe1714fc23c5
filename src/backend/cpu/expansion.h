/* Holding the spine as its lattice integers, which is lossless: half as many bytes again as its trellis code,
 * and no table look-ups. Routed experts are never expanded. */
#pragma once

#include "backend/cpu/matmul.h"

typedef struct spine_expansion {
    expanded_matrix *matrices; /* [count], by ascending address of `w`; it heads `bytes` of memory */
    int count;
    size_t bytes;
    size_t coded_bytes; /* of the tiles that it stands in for */
} spine_expansion;

/* Only measures. The count is 0 if the kernels or the model have nothing to expand. `m` must be whole. */
spine_expansion spine_expansion_measure(const matmul_context *m, const weights *w);

/* Reserves a measured expansion's memory. `m` multiplies by each matrix once it is filled. */
mach_status spine_expansion_open(spine_expansion *e, matmul_context *m, const weights *w, mach_err *err);

/* Fills a few matrices of an empty expansion, and times a GEMV of each in both forms, on all threads. x and y
 * have room for a row of any matrix. */
bool spine_expansion_pays(const spine_expansion *e, matmul_context *m, float_rows x, float_rows y);

/* Fills the matrices that are still empty, on all threads. */
void spine_expansion_fill(const spine_expansion *e, matmul_context *m);

/* Fills one matrix's runs, on all threads. */
void matrix_expand_spine(const matmul_context *m, const expanded_matrix *e);

/* Drops the tiles that it stands in for from the resident set. They must be in mapped files. */
void spine_expansion_evict_code(const spine_expansion *e);

void spine_expansion_close(spine_expansion *e, matmul_context *m);
