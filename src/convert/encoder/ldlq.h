/* Block LDLQ, from QuIP# (Tseng et al., 2024): quantises Z from left to right, each tile towards its weights
 * plus the feedback of the errors left of it. Rows are independent, so strips of rows run in parallel. */
#pragma once

#include <stdbool.h>

#include "convert/encoder/shapes.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In host memory, or all in the GPU's. */
typedef struct ldlq_args {
    int m;                 /* rows of Z */
    int n;                 /* its columns */
    const float *z;        /* transposed: [n][m] */
    const float *feedback; /* [n][n], from ldl_factor; or NULL */
    size_t z_stride;
    size_t feedback_stride;
    const f16 *gamma; /* selects the experts' code; NULL for the spine's */
    uint16_t *tiles;  /* the result: [m / TILE][n / TILE][words] */
} ldlq_args;

SHARED_INLINE float ldlq_gamma(const ldlq_args *s, int a, int b) {
    return s->gamma ? f16_to_float(s->gamma[trellis_wave(a, b, s->m / TILE, s->n / TILE)]) : 1;
}

/* The nearest code, with a mean squared error of D, keeps only 1 - D of a weight: 0.85 at 1.5 bits. Feedback
 * makes that up for inputs like the calibration's, but on others an expert's three matrices compound it. So
 * an expert's tile is searched for at one scale and decoded at this many times that, and feedback takes care
 * of the added noise. A gain of 1 / (1 - D) would remove all the bias, but adds more noise than that is
 * worth. */
SHARED_INLINE float ldlq_gain(const ldlq_args *s) {
    return s->gamma && s->feedback ? 1.1F : 1;
}

struct encoder;

/* False if out of memory. */
bool ldlq_run(const struct encoder *e, const ldlq_args *s);

/* Quantises only the first row of tiles, and tells for each how much the feedback added to its mean square.
 */
bool ldlq_estimate_excess(const struct encoder *e, const ldlq_args *s, float *excess /* [n / TILE] */);

#ifdef __cplusplus
}
#endif
