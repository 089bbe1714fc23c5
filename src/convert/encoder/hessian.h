/* The proxy Hessian of GPTQ and QuIP: H = sum of x x' over a matrix's inputs x. An error E in the weights
 * then costs tr(E H E') in the outputs. */
#pragma once

#include "convert/encoder/matmul.h"

typedef struct hessian {
    int cols;
    double mass;                 /* the sum of the samples' squared weights */
    double mass_squares;         /* and of the squares of those */
    const struct hessian *prior; /* what few samples are shrunk towards; NULL for their own diagonal */

    float_rows sum; /* [cols][cols]: only the tiles on and below the diagonal */
    float mean;     /* of the sum's diagonal, once finished; 0 if it is empty or not finite */
} hessian;

size_t hessian_bytes(int cols);
bool hessian_init(hessian *h, int cols, const hessian *prior, arena *memory); /* false if out of memory */

/* Adds the samples x[count][cols], whose rows may hold anything from there up to a multiple of TILE. With
 * factors[count], it first multiplies each by its own, in place. */
void hessian_add(hessian *h, const struct encoder *e, float_rows x, const float *factors, int count);
void hessian_finish(hessian *h);

/* Multiplies each row of x[count][cols] by its factor. */
void rows_weigh(float_rows x, const float *factors, int count, int cols);

/* The rest need a finished Hessian, whose prior is finished too. Any thread may call them. */

/* `h`, or else its prior, or else NULL: the first that saw some input, and nothing infinite. Takes NULL. */
const hessian *hessian_usable(const hessian *h);

/* An estimate of H, up to a factor: one entry of its diagonal, and TILE rows from a multiple of TILE on, as
 * out[TILE][cols rounded up to TILE]. */
float hessian_diagonal(const hessian *h, int i);
void hessian_rows(const hessian *h, int first, float_rows out);

/* What that estimate multiplies the sum of the samples by. */
float hessian_sum_factor(const hessian *h);
