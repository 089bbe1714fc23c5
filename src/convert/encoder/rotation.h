/* The change of basis between a matrix W and the Z that is coded. */
#pragma once

#include "convert/encoder/encoder.h"

typedef struct side {
    int size, block, blocks; /* size = block * blocks */
    float *scale;            /* [size], signed */
    float *gain;             /* [blocks] */
} side;

/* W = size * diag(down) H Z H diag(across), where a side's diagonal is each scale times its block's gain. */
typedef struct rotation {
    side down, across;
    float size;
} rotation;

static inline float side_at(const side *s, int i) {
    return s->scale[i] * s->gain[i / s->block];
}

/* Chooses the rotation, whose arrays come from `memory`. Writes Z, which has unit variance, transposed into
 * z[n][m]; and unless `inputs` is NULL, their moments in Z's basis into h[n][n]. False if out of memory. */
bool rotation_apply(pool *threads, trellis_form form, const matrix *w, const moments *inputs, uint64_t seed,
                    arena *memory, rotation *out, float_rows z, float_rows h);
