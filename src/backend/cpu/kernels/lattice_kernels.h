/* The products of trellis matrices, written once over vector.h and compiled for each instruction set.
 *
 * A result is y = fma(exact integer sum of a block, the block's scale, y), block after block from the left.
 * A few rows of activations meet each tile in registers. More rows share a panel of tiles, decoded once into
 * the first-level cache. The integers are the same either way, and so are the bits. */
#pragma once

#include "backend/cpu/kernels/vector.h"

/* A strip is a row of the grid of tiles, and a run is the part of a strip that meets one block. A panel is
 * the runs of up to PANEL_STRIPS strips, one under the other. */
enum { PREFETCH_RUNS = 2 };

typedef struct tile_run {
    const uint16_t *tiles;
    int strip, left, count; /* the strip counts from the slice's first. The count is 0 past its end */
} tile_run;

/* Walks a slice panel by panel. Three stages overlap: while it looks one run's weights up, it hashes the next
 * run and asks memory for a later one, which may lie in the next slice. */
typedef struct walker {
    const slice *s;
    const uint16_t *tiles;
    bool expert;
    int strips, across, panel_strips;
    tile_run run, next, later;
    uint16_t *keys; /* a run's: those of tiles not yet looked up, after the next run's */
} walker;

INLINE size_t tile_words(const walker *w) {
    return w->expert ? EXPERT_WORDS : SPINE_WORDS;
}

INLINE uint16_t *tile_keys(const walker *w, int t) {
    return w->keys + (size_t)t * (w->expert ? EXPERT_KEYS : SPINE_KEYS);
}

INLINE tile_run run_at(const walker *w, int strip, int left) {

    const uint16_t *tiles = w->tiles + ((size_t)strip * w->across + left) * tile_words(w);
    return (tile_run){tiles, strip, left, strip < w->strips ? MIN(BLOCK_TILES, w->across - left) : 0};
}

INLINE bool ends_panel(const walker *w, tile_run run) {
    return (run.strip + 1) % w->panel_strips == 0 || run.strip + 1 == w->strips;
}

INLINE tile_run run_after(const walker *w, tile_run run) {

    if (!ends_panel(w, run)) return run_at(w, run.strip + 1, run.left);
    if (run.left + BLOCK_TILES >= w->across) return run_at(w, run.strip + 1, 0);
    return run_at(w, run.strip - run.strip % w->panel_strips, run.left + BLOCK_TILES);
}

INLINE void prefetch_tile(const walker *w, tile_run run, int t) {
    for (size_t i = 0; i < tile_words(w); i += CACHE_LINE / sizeof *run.tiles)
        __builtin_prefetch(run.tiles + t * tile_words(w) + i);
}

INLINE void hash_next(const walker *w, int t) {
    const uint16_t *tile = w->next.tiles + t * tile_words(w);
    prefetch_tile(w, w->later, t);
    if (w->expert)
        expert_hash(tile, tile_keys(w, t));
    else
        spine_hash(tile, tile_keys(w, t));
}

/* Starts before the first run. */
INLINE walker walker_start(const slice *s, bool expert, int panel_strips, uint16_t *keys) {
    const trellis_matrix *t = &s->w->trellis;
    walker w = {s, t->tiles, expert, s->count / TILE, t->n / TILE, panel_strips, .keys = keys};
    w.tiles += (size_t)(s->first / TILE) * w.across * tile_words(&w);
    w.next = w.later = run_at(&w, 0, 0);
    for (int i = 0; i < PREFETCH_RUNS; i++, w.later = run_after(&w, w.later))
        for (int j = 0; j < w.later.count; j++) prefetch_tile(&w, w.later, j);
    return w;
}

/* Moves to the next run, if there is one. The caller then decodes each of its tiles in turn. */
INLINE bool walker_advance(walker *w) {
    for (int t = w->run.count; t < w->next.count; t++) hash_next(w, t);
    w->run = w->next;
    w->next = run_after(w, w->next);
    w->later = run_after(w, w->later);
    return w->run.count > 0;
}

INLINE tile_weights walker_decode(const walker *w, const spine_table *spine, int t) {
    tile_weights tile = w->expert ? expert_look_up(w->s->tables->expert_nibbles, tile_keys(w, t))
                                  : spine_look_up(spine, tile_keys(w, t));
    if (t < w->next.count) hash_next(w, t);
    return tile;
}

/* What multiplies each tile of a run. */
INLINE const int32_t *run_waves(const slice *s, int strip, int left) {
    return s->waves + s->first / TILE + strip + left;
}

INLINE void add_block(float *y, bool first, ivec sum, const input_block *x) {
    vec_store(y, vec_fma(vec_from_ivec(sum), vec_splat(x->scale), first ? vec_splat(0) : vec_load(y)));
}

INLINE const input_block *input_at(const slice *s, int row, int left) {
    return (const input_block *)s->x + (size_t)(left / BLOCK_TILES) * s->rows + row;
}

/* `rows` rows from `row` on meet each tile in registers. Several keep to one block for a few strips, so that
 * their activations stay in the first-level cache. */
INLINE void multiply_directly(const slice *s, bool expert, int row, int rows) {
    const spine_table spine = spine_table_of(s->tables);
    size_t stride = s->y_stride;
    for (walker w = walker_start(s, expert, rows > 1 ? PANEL_STRIPS : 1, s->scratch); walker_advance(&w);) {
        const input_block *x = input_at(s, row, w.run.left);
        const int32_t *waves = run_waves(s, w.run.strip, w.run.left);
        ivec sums[DIRECT_EXPERT_ROWS]; /* never fewer than the spine's */
        UNROLLED for (int r = 0; r < rows; r++) sums[r] = block_start(x + r, expert);
        KEEP_ROLLED for (int t = 0; t < w.run.count; t++) {
            tile_weights tile = walker_decode(&w, &spine, t);
            UNROLLED for (int r = 0; r < rows; r++) sums[r] =
                tile_dot(sums[r], &tile, x + r, t, expert, expert ? waves[t] : 1);
        }
        float *y = s->y + row * stride + (size_t)w.run.strip * TILE;
        UNROLLED for (int r = 0; r < rows; r++) add_block(y + r * stride, w.run.left == 0, sums[r], x + r);
    }
}

typedef struct panel {
    _Alignas(CACHE_LINE) tile_weights tiles[PANEL_STRIPS][BLOCK_TILES];
    uint16_t keys[BLOCK_TILES * SPINE_KEYS];
    int top, left, strips, count;
} panel;

INLINE float *panel_output(const panel *p, const slice *s, int row, int strip) {
    return s->y + row * s->y_stride + (size_t)(p->top + strip) * TILE;
}

/* Row r's step, and its final sums, among `rows` rows. */
#ifdef PAIRED_ROWS
#define PATCH_DOT(sum, w, x, r, rows, ...)                                                                   \
    ((rows) > 1 ? pair_dot(sum, w, (x) + ((r) & ~1), (r) & 1, __VA_ARGS__)                                   \
                : tile_dot(sum, w, (x) + (r), __VA_ARGS__))
#define PATCH_RESULT(sums, r, rows)                                                                          \
    ((rows) > 1 ? pair_result((sums)[(r) & ~1], (sums)[(r) | 1], (r) & 1) : (sums)[r])
#else
#define PATCH_DOT(sum, w, x, r, rows, ...) tile_dot(sum, w, (x) + (r), __VA_ARGS__)
#define PATCH_RESULT(sums, r, rows) (sums)[r]
#endif

/* `strips` of the panel's strips from `strip` on, with `rows` rows from `row` on: as much as registers hold.
 */
INLINE void multiply_patch(const panel *p, const slice *s, bool expert, int strip, int strips, int row,
                           int rows) {
    const int32_t *waves = run_waves(s, p->top + strip, p->left);
    const input_block *x = input_at(s, row, p->left);
    ivec sums[LATTICE_STRIPS][LATTICE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) {

        UNROLLED for (int a = 0; a < strips; a++) sums[a][r] = block_start(x + r, expert);
    }
    KEEP_ROLLED for (size_t t = 0; t < (size_t)p->count; t++) {
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int a = 0; a < strips; a++) {
                const tile_weights *tile = &p->tiles[strip + a][t];
                sums[a][r] = PATCH_DOT(sums[a][r], tile, x, r, rows, t, expert, expert ? waves[a + t] : 1);
            }
        }
    }
    float *y = panel_output(p, s, row, strip);
    size_t stride = s->y_stride;
    bool first = p->left == 0;
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (size_t a = 0; a < (size_t)strips; a++)
            add_block(y + r * stride + a * TILE, first, PATCH_RESULT(sums[a], r, rows), x + r);
    }
}

INLINE void multiply_rows(const panel *p, const slice *s, bool expert, int row, int rows) {
    int strip = 0;
    for (; strip + LATTICE_STRIPS <= p->strips; strip += LATTICE_STRIPS)
        multiply_patch(p, s, expert, strip, LATTICE_STRIPS, row, rows);
    for (; strip < p->strips; strip++) multiply_patch(p, s, expert, strip, 1, row, rows);
}

INLINE void multiply_panel(const panel *p, const slice *s, bool expert) {
    int row = 0;
    UNROLLED for (int rows = LATTICE_ROWS; rows > 0; rows /= 2) {
        for (; row + rows <= s->rows; row += rows) multiply_rows(p, s, expert, row, rows);
    }
}

INLINE void multiply_many_rows(const slice *s, bool expert, void (*multiply)(const panel *, const slice *)) {
    panel *p = s->scratch;
    for (walker w = walker_start(s, expert, PANEL_STRIPS, p->keys); walker_advance(&w);) {
        const spine_table spine = spine_table_of(s->tables);
        int strip = w.run.strip % PANEL_STRIPS;
        KEEP_ROLLED for (int t = 0; t < w.run.count; t++) p->tiles[strip][t] = walker_decode(&w, &spine, t);
        if (!ends_panel(&w, w.run)) continue;
        p->top = w.run.strip - strip;
        p->left = w.run.left;
        p->strips = strip + 1;
        p->count = w.run.count;
        multiply(p, s);
    }
}

/* Apart from the decoding loops, so that each has all the registers. */
static __attribute__((noinline)) void multiply_spine_panel(const panel *p, const slice *s) {
    multiply_panel(p, s, false);
}

static __attribute__((noinline)) void multiply_expert_panel(const panel *p, const slice *s) {
    multiply_panel(p, s, true);
}

static void multiply_spine(const slice *s) {
    if (s->rows <= DIRECT_SPINE_ROWS)
        IN_SHARES(s->rows, DIRECT_SPINE_ROWS, multiply_directly, s, false);
    else
        multiply_many_rows(s, false, multiply_spine_panel);
}

/* An expert's look-ups wait for the second-level cache, and the products of this many rows fill that wait.
 * Decoding twice then costs less than a panel. */
#define ROWS_THAT_HIDE_DECODING 16

static void multiply_expert(const slice *s) {
    if (s->rows <= DIRECT_EXPERT_ROWS * (DIRECT_EXPERT_ROWS >= ROWS_THAT_HIDE_DECODING ? 2 : 1))
        IN_SHARES(s->rows, DIRECT_EXPERT_ROWS, multiply_directly, s, true);
    else
        multiply_many_rows(s, true, multiply_expert_panel);
}
