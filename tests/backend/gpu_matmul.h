/* For the tests of compute-shader drivers: single matmuls, with the rotations on either side. */
#pragma once

#include "backend/gpu/driver.h"
#include "backend/harness.h"
#include "base/buffer.h"

enum { TOKENS = 67 }; /* a whole row group of each size, and a part of one */

typedef struct fixture {
    gpu *gpu;
    arena memory;
    uint64_t seed;
    checkpoint *pack; /* for its codebooks */
} fixture;

/* Starts a driver, which closes with the fixture. */
void start_fixture(fixture *f, gpu *g);
void close_fixture(fixture *f);

/* Zeroed. Like all the arrays below, it lasts as long as the fixture. */
void *host_alloc(fixture *f, size_t count, size_t item_size);
const void *random_bytes(fixture *f, size_t count);
const f16 *random_halves(fixture *f, size_t count);

/* In the experts' code, or else the spine's. */
matrix random_trellis(fixture *f, bool expert, int rows, int cols, int m, int n);

/* w times the first `rows` inputs, as [rows][w->rows]. */
float *run_matmul(fixture *f, const matrix *w, const float *inputs, uint rows, bool force_gemm);

/* Compares GEMM with the expanded matrix, and fewer rows with GEMM. Returns the outputs of TOKENS rows. */
const float *check_matmul(fixture *f, const char *name, matrix w, double tolerance);

/* The same for a matrix in each format but the trellis codes. */
void check_plain_formats(fixture *f, int rows, int cols);

/* Trellis matrices whose inputs, and then outputs, are more than workgroup memory holds. */
void check_long_rows(fixture *f);
