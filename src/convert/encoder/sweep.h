/* Block LDLQ: codes Z from left to right, each tile towards its weights plus the feedback of the errors left
 * of it. Rows do not meet, so strips of rows are swept side by side. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "convert/encoder/shapes.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In host memory, or all in the GPU's. */
typedef struct sweep {
    int m, n;
    const float *z;        /* transposed: [n][m] */
    const float *feedback; /* [n][n], from feedback_factor; or NULL */
    size_t z_stride, feedback_stride;
    const f16 *gamma; /* selects the experts' code; NULL for the spine's */
    uint16_t *tiles;  /* the result */
} sweep;

SHARED_INLINE float sweep_gamma(const sweep *s, int a, int b) {
    return s->gamma ? f16_to_float(s->gamma[trellis_wave(a, b, s->m / TILE, s->n / TILE)]) : 1;
}

struct encoder;

/* False if out of memory. */
bool sweep_run(const struct encoder *e, const sweep *s);

/* Sweeps only the first row of tiles, and tells for each how much the feedback added to its mean square. */
bool sweep_try(const struct encoder *e, const sweep *s, float *excess /* [n / TILE] */);

/* The same sweep of the experts' code on an NVIDIA GPU, with the same result. Each thread needs its own. */
typedef struct gpu_sweeper gpu_sweeper;

/* Fails with MACH_ERR_NOT_FOUND if this build or machine has no GPU. */
mach_status gpu_sweeper_open(const shape_table *shapes, gpu_sweeper **out, mach_error *err);
void gpu_sweeper_close(gpu_sweeper *g); /* takes NULL */
mach_status gpu_sweep(gpu_sweeper *g, const sweep *s, mach_error *err);

#ifdef __cplusplus
}
#endif
