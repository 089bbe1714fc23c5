/* Block LDLQ on the CPU. */
#include "convert/encoder/ldlq.h"

#include <stdlib.h>

#include "convert/encoder/encoder.h"
#include "convert/encoder/ring.h"
#include "convert/encoder/viterbi.h"

typedef struct ldlq_job {
    const encoder *e;
    const ldlq_args *s;
    int height;    /* rows in a strip */
    float *errors; /* [threads][n][height] */
    float *excess; /* [n / TILE], or NULL */
} ldlq_job;

/* `targets`, `z` and `errors` are transposed, and start at the tile's corner. */
static void tile_encode(const ldlq_job *w, int a, int b, float_rows targets, const float *z,
                        float_rows errors) {
    const ldlq_args *s = w->s;
    const codebooks *c = w->e->books;
    const codebook *book = s->gamma ? &c->expert : &c->spine;
    uint16_t *tile = s->tiles + ((size_t)a * (size_t)(s->n / TILE) + (size_t)b) * (size_t)book->words;
    float values[TILE_WEIGHTS], gamma = ldlq_gamma(s, a, b), inverse = ldlq_gain(s) / gamma;
    for (int i = 0; i < TILE; i++)
        for (int j = 0; j < TILE; j++) values[i * TILE + j] = row_at(targets, j)[i] * inverse;
    if (s->gamma)
        ring_encode(c->shapes, widest_vectors(), values, tile);
    else
        viterbi_encode(c->spine_search, values, tile);
    if (!s->feedback) return;

    trellis_tile(book, tile, values);
    for (int j = 0; j < TILE; j++, z += s->z_stride)
        for (int i = 0; i < TILE; i++) {
            float target = row_at(targets, j)[i];
            row_at(errors, j)[i] = z[i] - gamma * values[i * TILE + j];
            if (w->excess) w->excess[b] += (target * target - z[i] * z[i]) / TILE_WEIGHTS;
        }
}

static void strip_encode(void *context, int strip, int thread) {
    const ldlq_job *w = context;
    const ldlq_args *s = w->s;
    size_t height = (size_t)w->height;
    float_rows errors = {w->errors + (size_t)thread * (size_t)s->n * height, height};
    float_rows feedback = {(float *)s->feedback, s->feedback_stride};
    for (int col = 0; col < s->n && !w->e->cancelled(); col += TILE) {
        _Alignas(CACHE_LINE) float storage[TILE * GEMM_PANEL];
        float_rows targets = {storage, height};
        const float *z = s->z + (size_t)col * s->z_stride + (size_t)strip * height;
        for (int j = 0; j < TILE; j++) memcpy(row_at(targets, j), z + j * s->z_stride, height * sizeof *z);
        if (s->feedback)
            gemm_add(&(gemm_args){.c = targets,
                                  .a = submatrix(feedback, col, 0),
                                  .b = errors,
                                  .rows = TILE,
                                  .cols = w->height,
                                  .depth = col});
        for (int i = 0; i < w->height; i += TILE)
            tile_encode(w, (strip * w->height + i) / TILE, col / TILE, submatrix(targets, 0, i), z + i,
                        submatrix(errors, col, i));
    }
}

static bool strips_run(ldlq_job w, int strips) {
    size_t floats = (size_t)pool_threads(w.e->threads) * (size_t)w.s->n * (size_t)w.height;
    if (!(w.errors = aligned_alloc(CACHE_LINE, floats * sizeof(float)))) return false;
    pool_run(w.e->threads, strips, strip_encode, &w);
    free(w.errors);
    return true;
}

/* Tall strips read the feedback less often, but must keep every thread busy. */
bool ldlq_run(const encoder *e, const ldlq_args *s) {
    int height = s->m >= 4 * GEMM_PANEL * pool_threads(e->threads) ? GEMM_PANEL : TILE;
    return strips_run((ldlq_job){.e = e, .s = s, .height = height}, s->m / height);
}

bool ldlq_estimate_excess(const encoder *e, const ldlq_args *s, float *excess) {
    memset(excess, 0, (size_t)(s->n / TILE) * sizeof *excess);
    return strips_run((ldlq_job){.e = e, .s = s, .height = TILE, .excess = excess}, 1);
}
