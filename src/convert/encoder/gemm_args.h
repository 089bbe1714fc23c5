/* A GEMM's operands, for C and CUDA alike. */
#pragma once

#include <stdbool.h>

#include "base/float_rows.h"

/* c[rows][cols] += a[rows][depth] b[depth][cols]. `rows` and `cols` are multiples of TILE. */
typedef struct gemm_args {
    float_rows c;
    float_rows a;
    float_rows b;
    bool transposed; /* a is stored as [depth][rows] */
    int rows;
    int cols;
    int depth;
} gemm_args;
