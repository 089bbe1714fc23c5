/* Multiplying rows of activations by weight matrices, in any format that the CPU has kernels for. */
#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "base/float_rows.h"
#include "base/pool.h"

/* y[r] = w x[gather[r]], for r < rows. */
typedef struct matmul {
    const matrix *w;
    float_rows x;
    float_rows y;      /* its stride is at least matmul_output_stride(w) */
    const int *gather; /* NULL takes the rows in order */
    int rows;

    /* Private to matmul_run. */
    float scale;           /* of the kernel's outputs: the codebook's unit, times the gammas' scale */
    matmul_kernel *kernel; /* NULL if the matrix must be decoded to floats */
    char *input;           /* [rows][input_bytes], as the kernel reads them */
    size_t input_bytes;
    const char *expanded; /* the matrix's runs, or NULL */
    int32_t *gammas;      /* from quantize_gammas */
    int task_rows;        /* in each task of the current phase */
    int first_task;       /* of the current phase */
} matmul;

/* A spine matrix's lattice integers, which matmuls then read in place of its tiles. */
typedef struct expanded_matrix {
    const matrix *w;
    char *runs; /* expanded_bytes, aligned to a cache line */
} expanded_matrix;

int expanded_matrix_compare(const void *a, const void *b); /* by the address of `w` */

/* What matmuls need besides their operands. It borrows all of it. */
typedef struct matmul_context {
    const cpu_kernels *kernels;
    const lattice_tables *tables;
    const expanded_matrix *expanded; /* [expanded_count], sorted */
    int expanded_count;
    pool *pool;
    char *inputs;  /* matmul_input_bytes for each matmul of one run */
    char *scratch; /* [threads][scratch_bytes], which other kernels use between matmuls */
    size_t scratch_bytes;
    const matmul_hook *hook; /* or NULL. It takes no matmul that gathers */
} matmul_context;

static inline void *thread_scratch(const matmul_context *m, int thread) {
    return m->scratch + thread * m->scratch_bytes;
}

/* A stride that has room for the matrix's padding, and that does not put every row in one cache set. */
size_t matmul_output_stride(const matrix *w);

/* The most that a matmul takes of `inputs`, and of a thread's scratch. */
size_t matmul_input_bytes(const matrix *w, int rows);
size_t matmul_scratch_bytes(const matrix *w);

/* Computes independent matmuls together, on all threads. */
void matmul_run(const matmul_context *m, matmul *matmuls, int count);
