/* The factorisation behind LDLQ, which lets each column make up for the errors of those coded before it. */
#pragma once

#include "convert/encoder/dense.h"

/* Turns the lower triangle of h[n][n] into F, in place. Coding columns in order, `block` at a time, each
 * towards w[j] + the sum over earlier blocks' columns k of F[j][k] (w[k] - coded[k]), then minimises tr(E H
 * E') block by block. `damping` times the diagonal's mean is first added to the diagonal.
 *
 * n is a multiple of TILE, and `block` divides TILE. Any pool gives the same result. */
void feedback_factor(pool *threads, float_rows h, int n, int block, float damping);
