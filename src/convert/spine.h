/* Codes a matrix in the spine's 4-bit trellis form: see trellis_matrix in checkpoint/weights.h. */
#pragma once

#include "base/buffer.h"
#include "base/pool.h"
#include "checkpoint/pack.h"
#include "convert/viterbi.h"

/* A dimension of Z. */
static inline int spine_padded(int dimension) {
    return ROUND_UP(dimension, BLOCK_PADDING);
}

typedef struct spine_encoder {
    pool *threads;
    const viterbi *search;
    bool (*cancelled)(void); /* once it says so, encoding returns early, and its result is of no use */
} spine_encoder;

/* `power` is from columns_measure, and `seed` chooses the rotation's signs. The arrays of `out` and the
 * scratch, four bytes a weight, come from `memory`; its `book` is left NULL. Any pool gives the same result.
 */
mach_status spine_encode(const spine_encoder *e, const matrix *w, const float *power, uint64_t seed,
                         arena *memory, trellis_matrix *out, mach_error *err);
