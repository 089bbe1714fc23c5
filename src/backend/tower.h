/* The interface between the vision tower and a device.
 *
 * A tower takes one image at a time, as a residual stream with a row for each patch. Its results depend on
 * that image alone. It shares its back end's thread, and the back end's steps may come between any two of its
 * operations. The back end and the weights must outlive it. */
#pragma once

#include <math.h>

#include "backend/backend.h"
#include "checkpoint/vision.h"

/* Consecutive rows of an image's stream. Its patches come cell by cell. */
enum { TOWER_BAND = 256 }; /* rows, at most */
typedef struct tower_band {
    int first, rows;
    const float *values;    /* [rows][PATCH_VALUES] */
    const float *positions; /* [rows][hidden] */
    const float *turns;     /* [rows][head_dim]: RoPE's cosines, then its sines */
} tower_band;

/* Operations may be deferred, so only the last two report failures. */
typedef struct tower_ops {
    void (*close)(tower *t);

    /* stream = patch(values) + positions. Bands come in order, and the first starts a new image. */
    void (*embed)(tower *t, const tower_band *band);

    /* stream += out(attend(qkv(norm(stream)))). Dimension i of a query or a key turns with i + head_dim / 2,
     * and every patch sees all the others. */
    void (*attention)(tower *t, int block);

    /* stream += down(gelu(up(norm(stream)))), with the GELU that tanh approximates. */
    void (*mlp)(tower *t, int block);

    mach_status (*wait)(tower *t, mach_error *err); /* until the operations so far have run */

    /* merge_down(gelu(merge_up(the norms of a cell's patches))), with the exact GELU. */
    mach_status (*merge)(tower *t, float *embeddings /* [cells][merge_down.w.rows] */, mach_error *err);
} tower_ops;

/* The head of each device's own struct. */
struct tower {
    const tower_ops *ops;
    const vision_weights *weights;
};

/* The approximate GELU is x * sigmoid(gelu_odds(x)). */
SHARED_INLINE float gelu_odds(float x) {
    return 1.5957691F * (x + 0.044715F * x * x * x);
}

SHARED_INLINE float exact_gelu(float x) {
    return 0.5F * x * (1 + erff(x * 0.70710678F));
}

/* What a tower may take of its device's memory, padding and scratch included, for images of up to `patches`.
 */
static inline size_t tower_memory(const vision_weights *v, int patches) {
    size_t row = (size_t)v->blocks->up.w.rows * 8 + (size_t)v->hidden * 20 + 4096;
    return v->bytes + v->bytes / 8 + (size_t)(patches + 4 * TOWER_BAND) * row;
}
