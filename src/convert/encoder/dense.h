/* The one matrix product that the encoder's linear algebra is made of. */
#pragma once

#include "backend/cpu/product.h"
#include "convert/encoder/wide.h"

enum { DENSE_PANEL = 64 }; /* columns that the widest kernel takes at once */

/* Rows start on cache lines, and do not crowd one cache set. */
static inline size_t dense_stride(int cols) {
    return (size_t)ROUND_UP(cols, TILE) + TILE;
}

static inline float_rows dense_from(float_rows all, int row, int col) {
    return (float_rows){row_at(all, row) + col, all.stride};
}

/* c[rows][cols] += a[rows][depth] b[depth][cols]. `rows` and `cols` are multiples of TILE. */
typedef struct dense_product {
    float_rows c, a, b;
    bool transposed; /* a is stored as [depth][rows] */
    int rows, cols, depth;
} dense_product;

/* Each result takes its terms in order, a fused multiply-add for each. So it does not depend on the vectors'
 * width, or on how a product is cut up, and a GPU can match it. */
void dense_add(const dense_product *p);
void dense_add_with(vector_width width, const dense_product *p);
