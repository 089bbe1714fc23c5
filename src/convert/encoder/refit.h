/* Ridge regression of a matrix's output errors on its inputs. It gives the correction C for which (W + C) x
 * comes nearest to what is wanted of W x. */
#pragma once

#include "checkpoint/matrix.h"
#include "convert/encoder/hessian.h"

typedef struct refit {
    hessian inputs;
    int rows;              /* of W */
    float_rows correction; /* transposed: [cols][rows]. Until it is solved for, the sum of x error' */
} refit;

/* Those that return a bool fail only for lack of memory. */
bool refit_init(refit *r, int rows, int cols, arena *memory);

/* errors[count][rows] are the wanted outputs, less W x. Both are padded with zeros as by gemm_alloc, and are
 * weighed in place as by hessian_add. */
void refit_add(refit *r, const struct encoder *e, float_rows x, float_rows errors, const float *factors,
               int count);

/* Finishes the Hessian too. `damping` is as for ldl_factor, and C is multiplied by `step`. C is zero if the
 * inputs are of no use. */
bool refit_solve(refit *r, pool *threads, float damping, float step, arena *memory);

/* These set `out` to a plain matrix in `memory`; or to `w`, if that one would not lie within +-MAX_WEIGHT. */
bool refit_apply(const refit *r, const matrix *w, arena *memory, matrix *out); /* w + C */
/* w (I + C), for the refit of an identity matrix that stands before `w`. TILE divides its columns. */
bool refit_fold(const refit *r, pool *threads, const matrix *w, arena *memory, matrix *out);
