/* The FP32 GEMM that the encoder's linear algebra is made of. */
#pragma once

#include "base/buffer.h"
#include "checkpoint/trellis.h"
#include "convert/encoder/gemm_args.h"
#include "convert/encoder/simd.h"

enum { GEMM_PANEL = 64 }; /* columns that the widest kernel takes at once */

/* Rows start on cache lines, and do not crowd one cache set. */
static inline size_t gemm_stride(int cols) {
    return (size_t)ROUND_UP(cols, TILE) + TILE;
}

/* Zeros, with both sides padded to a multiple of TILE. It has no data if memory ran out. */
static inline float_rows gemm_alloc(int rows, int cols, arena *memory) {
    const size_t stride = gemm_stride(cols);
    return (float_rows){arena_alloc(memory, (size_t)ROUND_UP(rows, TILE), stride * sizeof(float)), stride};
}

/* to[cols][rows] = from[rows][cols] */
void transpose(float_rows from, int rows, int cols, float_rows to);

/* The view that starts at (row, col). */
static inline float_rows submatrix(float_rows all, int row, int col) {
    return (float_rows){row_at(all, row) + col, all.stride};
}

/* Each result takes its terms in order, a fused multiply-add for each. So it does not depend on the vectors'
 * width, or on how a product is cut up, and a GPU can match it. */
void gemm_add(const gemm_args *p);
void gemm_add_with(vector_width width, const gemm_args *p);
