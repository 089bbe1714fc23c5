/* Products of weight matrices, in any format, with rows of activations. */
#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "base/pool.h"

/* Rows of floats, `stride` floats apart. */
typedef struct float_rows {
    float *data;
    size_t stride;
} float_rows;

static inline float *row_at(float_rows rows, int row) {
    return rows.data + row * rows.stride;
}

/* y[r] = w x[pick[r]] for r < rows. */
typedef struct product {
    const matrix *w;
    float_rows x, y; /* y's stride is at least product_stride(w) */
    const int *pick; /* NULL takes the rows in order */
    int rows;

    /* Private to products_run. */
    float unit;              /* of the kernel's sums */
    multiply_kernel *kernel; /* NULL if the matrix must be decoded to floats */
    char *input;             /* [rows][input_bytes], as the kernel reads them */
    size_t input_bytes;
    int32_t *waves;
    int grain;      /* rows of the current phase in one task */
    int first_task; /* of the current phase */
} product;

/* What products need besides their operands. It borrows all of it. */
typedef struct multiplier {
    const kernels *kernels;
    const lattice_tables *tables;
    pool *pool;
    char *inputs;  /* product_input_bytes for each product of one run */
    char *scratch; /* [threads][scratch_bytes] */
    size_t scratch_bytes;
    const struct cpu_probe *probe; /* shown every product's inputs, or NULL */
} multiplier;

/* A distance between result rows that has room for the matrix's padding and does not crowd one cache set. */
size_t product_stride(const matrix *w);

/* The most that a product takes of `inputs`, and of a thread's scratch. */
size_t product_input_bytes(const matrix *w, int rows);
size_t product_scratch_bytes(const matrix *w);

/* Computes independent products together, on all threads. */
void products_run(const multiplier *m, product *products, int count);
