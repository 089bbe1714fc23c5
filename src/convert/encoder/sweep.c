/* The sweep on the CPU. */
#include "convert/encoder/sweep.h"

#include <stdlib.h>

#include "convert/encoder/encoder.h"
#include "convert/encoder/ring.h"
#include "convert/encoder/viterbi.h"

typedef struct sweeper {
    const encoder *e;
    const sweep *s;
    int height;    /* of a strip */
    float *errors; /* [threads][n][height] */
    float *excess; /* or NULL */
} sweeper;

/* `aims`, `z` and `errors` are transposed, and start at the tile's corner. */
static void tile_code(const sweeper *w, int a, int b, float_rows aims, const float *z, float_rows errors) {
    const sweep *s = w->s;
    const codes *c = w->e->codes;
    const codebook *book = s->gamma ? &c->expert : &c->spine;
    uint16_t *tile = s->tiles + ((size_t)a * (size_t)(s->n / TILE) + (size_t)b) * (size_t)book->words;
    float values[TILE_WEIGHTS], gamma = sweep_gamma(s, a, b), inverse = 1 / gamma;
    for (int i = 0; i < TILE; i++)
        for (int j = 0; j < TILE; j++) values[i * TILE + j] = row_at(aims, j)[i] * inverse;
    if (s->gamma)
        ring_encode(c->shapes, widest_vectors(), values, tile);
    else
        viterbi_encode(c->spine_search, values, tile);
    if (!s->feedback) return;

    trellis_tile(book, tile, values);
    for (int j = 0; j < TILE; j++, z += s->z_stride)
        for (int i = 0; i < TILE; i++) {
            float aim = row_at(aims, j)[i];
            row_at(errors, j)[i] = z[i] - gamma * values[i * TILE + j];
            if (w->excess) w->excess[b] += (aim * aim - z[i] * z[i]) / TILE_WEIGHTS;
        }
}

static void strip_sweep(void *context, int strip, int thread) {
    const sweeper *w = context;
    const sweep *s = w->s;
    size_t height = (size_t)w->height;
    float_rows errors = {w->errors + (size_t)thread * (size_t)s->n * height, height};
    float_rows feedback = {(float *)s->feedback, s->feedback_stride};
    for (int col = 0; col < s->n && !w->e->cancelled(); col += TILE) {
        _Alignas(CACHE_LINE) float room[TILE * DENSE_PANEL];
        float_rows aims = {room, height};
        const float *z = s->z + (size_t)col * s->z_stride + (size_t)strip * height;
        for (int j = 0; j < TILE; j++) memcpy(row_at(aims, j), z + j * s->z_stride, height * sizeof *z);
        if (s->feedback)
            dense_add(
                &(dense_product){aims, dense_from(feedback, col, 0), errors, false, TILE, w->height, col});
        for (int i = 0; i < w->height; i += TILE)
            tile_code(w, (strip * w->height + i) / TILE, col / TILE, dense_from(aims, 0, i), z + i,
                      dense_from(errors, col, i));
    }
}

static bool strips_run(sweeper w, int strips) {
    size_t floats = (size_t)pool_threads(w.e->threads) * (size_t)w.s->n * (size_t)w.height;
    if (!(w.errors = aligned_alloc(CACHE_LINE, floats * sizeof(float)))) return false;
    pool_run(w.e->threads, strips, strip_sweep, &w);
    free(w.errors);
    return true;
}

/* Tall strips read the feedback less often, but must keep every thread busy. */
bool sweep_run(const encoder *e, const sweep *s) {
    int height = s->m >= 4 * DENSE_PANEL * pool_threads(e->threads) ? DENSE_PANEL : TILE;
    return strips_run((sweeper){.e = e, .s = s, .height = height}, s->m / height);
}

bool sweep_try(const encoder *e, const sweep *s, float *excess) {
    memset(excess, 0, (size_t)(s->n / TILE) * sizeof *excess);
    return strips_run((sweeper){.e = e, .s = s, .height = TILE, .excess = excess}, 1);
}
