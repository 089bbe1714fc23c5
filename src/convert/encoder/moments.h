/* The second moments of a matrix's inputs: the H for which an error E in its weights costs tr(E H E'). */
#pragma once

#include "base/buffer.h"
#include "convert/encoder/dense.h"

typedef struct moments {
    int cols;
    int64_t count;               /* of the rows seen */
    const struct moments *prior; /* what to assume as far as those are few; NULL for uncorrelated inputs */

    float_rows sum;     /* the blocks of DENSE_PANEL on and below the diagonal */
    float_rows waiting; /* rows that are not in the sum yet */
    int waiting_count;
    float mean; /* of the sum's diagonal */
} moments;

size_t moments_bytes(int cols);
bool moments_start(moments *m, int cols, const moments *prior, arena *memory); /* false if out of memory */
void moments_add(moments *m, pool *threads, const float *x);
void moments_finish(moments *m, pool *threads);

/* The rest are for finished moments, whose prior is finished too, and any thread may call them. */

/* `m`, or else its prior, or else NULL: the first that saw some input, and nothing infinite. Takes NULL. */
const moments *moments_usable(const moments *m);

/* An estimate of H, up to a factor: one entry of its diagonal, and TILE rows from a multiple of TILE on, as
 * out[TILE][cols rounded up to TILE]. */
float moments_diagonal(const moments *m, int i);
void moments_rows(const moments *m, int first, float_rows out);
