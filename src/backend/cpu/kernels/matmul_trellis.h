/* The matmul of a trellis matrix's Z, over vector.h.
 *
 * An output is y = fma(exact integer sum of a q8_block, that block's scale, y), block after block from the
 * left. With a few rows of activations, decoding is fused: each tile is multiplied while it is in registers.
 * More rows share a panel of tiles, decoded once into the L1 cache. The integers are the same either way, and
 * so are the bits. */
#pragma once

#include "backend/cpu/kernels/elementwise.h"

/* Z is a grid of tiles, and a *strip* is one row of it. A *run* is the BLOCK_TILES tiles of a strip that one
 * q8_block multiplies. A *panel* is a run from each of up to PANEL_STRIPS strips. Runs are visited in this
 * order:
 *
 *                block 0   block 1   block 2
 *     strip 0   |   0    |    4    |    8    |
 *     strip 1   |   1    |    5    |    9    |     runs 4 to 7 are a panel
 *     strip 2   |   2    |    6    |   10    |
 *     strip 3   |   3    |    7    |   11    |
 *     strip 4   |  12    |   ...
 */
enum { PREFETCH_RUNS = 2 };

typedef struct tile_run {
    const uint16_t *tiles;
    int strip; /* within the slice */
    int left;  /* the column of its first tile in the grid */
    int count; /* of tiles; 0 past the slice's end */
} tile_run;

/* Decodes a slice run by run, as a software pipeline of three stages: prefetch, hash, and look up. */
typedef struct tile_decoder {
    const matmul_slice *s;
    const uint16_t *tiles;
    bool expert;
    int strips;
    int tile_cols;
    int panel_strips;
    tile_run run;        /* being looked up */
    tile_run next;       /* being hashed */
    tile_run prefetched; /* may lie in the next slice */
    uint16_t *indices; /* [BLOCK_TILES][a tile's]. Once a tile is looked up, the next run's takes its slot */
} tile_decoder;

INLINE size_t tile_words(const tile_decoder *w) {
    return w->expert ? EXPERT_WORDS : SPINE_WORDS;
}

INLINE uint16_t *tile_indices(const tile_decoder *w, int t) {
    return w->indices + (size_t)t * (w->expert ? EXPERT_INDICES : SPINE_INDICES);
}

INLINE tile_run run_at(const tile_decoder *w, int strip, int left) {
    const uint16_t *tiles = w->tiles + ((size_t)strip * w->tile_cols + left) * tile_words(w);
    return (tile_run){tiles, strip, left, strip < w->strips ? MIN(BLOCK_TILES, w->tile_cols - left) : 0};
}

INLINE bool ends_panel(const tile_decoder *w, tile_run run) {
    return (run.strip + 1) % w->panel_strips == 0 || run.strip + 1 == w->strips;
}

INLINE tile_run run_after(const tile_decoder *w, tile_run run) {
    if (!ends_panel(w, run)) return run_at(w, run.strip + 1, run.left);
    if (run.left + BLOCK_TILES >= w->tile_cols) return run_at(w, run.strip + 1, 0);
    return run_at(w, run.strip - run.strip % w->panel_strips, run.left + BLOCK_TILES);
}

INLINE void prefetch_tile(const tile_decoder *w, tile_run run, int t) {
    for (size_t i = 0; i < tile_words(w); i += CACHE_LINE / sizeof *run.tiles)
        __builtin_prefetch(run.tiles + t * tile_words(w) + i);
}

INLINE void hash_next(const tile_decoder *w, int t) {
    const uint16_t *tile = w->next.tiles + t * tile_words(w);
    prefetch_tile(w, w->prefetched, t);
    if (w->expert)
        expert_hash(tile, tile_indices(w, t));
    else
        spine_hash(tile, tile_indices(w, t));
}

/* Starts before the first run. */
INLINE tile_decoder tile_decoder_make(const matmul_slice *s, bool expert, int panel_strips,
                                      uint16_t *indices) {
    const trellis_matrix *t = &s->w->trellis;
    tile_decoder w = {.s = s,
                      .tiles = t->tiles,
                      .expert = expert,
                      .strips = s->count / TILE,
                      .tile_cols = t->n / TILE,
                      .panel_strips = panel_strips,
                      .indices = indices};
    w.tiles += (size_t)(s->first / TILE) * w.tile_cols * tile_words(&w);
    w.next = w.prefetched = run_at(&w, 0, 0);
    for (int i = 0; i < PREFETCH_RUNS; i++, w.prefetched = run_after(&w, w.prefetched))
        for (int j = 0; j < w.prefetched.count; j++) prefetch_tile(&w, w.prefetched, j);
    return w;
}

/* Moves to the next run, if there is one. The caller then looks up each of its tiles in turn, and refills its
 * slot. */
INLINE bool next_run(tile_decoder *w) {
    for (int t = w->run.count; t < w->next.count; t++) hash_next(w, t);
    w->run = w->next;
    w->next = run_after(w, w->next);
    w->prefetched = run_after(w, w->prefetched);
    prefetch_page(w->run.tiles);
    return w->run.count > 0;
}

INLINE tile_weights look_up_tile(const tile_decoder *w, const spine_table *spine, int t) {
    return w->expert ? expert_look_up(w->s->tables->expert_nibbles, tile_indices(w, t))
                     : spine_look_up(spine, tile_indices(w, t));
}

/* Apart from look_up_tile, so that hashing can wait until the tile's weights have left the registers. */
INLINE void refill_slot(const tile_decoder *w, int t) {
    if (t < w->next.count) hash_next(w, t);
}

/* The gamma of each tile of a run. */
INLINE const int32_t *run_gammas(const matmul_slice *s, int strip, int left) {
    return s->gammas + s->first / TILE + strip + left;
}

INLINE void add_block(float *y, bool first, ivec sum, const q8_block *x) {
    vec_store(y, vec_fma(vec_from_ivec(sum), vec_splat(x->scale), first ? vec_splat(0) : vec_load(y)));
}

INLINE const q8_block *input_at(const matmul_slice *s, int row, int left) {
    return (const q8_block *)s->x + (size_t)(left / BLOCK_TILES) * s->rows + row;
}

/* Multiplies each tile, as it is decoded, by `rows` rows of activations from `row` on. Several rows stay with
 * one block for a few strips, so that their activations stay in the L1 cache. */
INLINE void matmul_fused(const matmul_slice *s, bool expert, int row, int rows) {
    const spine_table spine = spine_table_of(s->tables);
    size_t stride = s->y_stride;
    for (tile_decoder w = tile_decoder_make(s, expert, rows > 1 ? PANEL_STRIPS : 1, s->scratch);
         next_run(&w);) {
        const q8_block *x = input_at(s, row, w.run.left);
        const int32_t *gammas = run_gammas(s, w.run.strip, w.run.left);
        ivec sums[FUSED_EXPERT_ROWS]; /* never fewer than the spine's */
        UNROLLED for (int r = 0; r < rows; r++) sums[r] = q8_block_accumulator(x + r, expert, gammas);
        KEEP_ROLLED for (int t = 0; t < w.run.count; t++) {
            tile_weights tile = look_up_tile(&w, &spine, t);
            UNROLLED for (int r = 0; r < rows; r++) sums[r] =
                tile_dot(sums[r], &tile, x + r, t, expert, expert ? gammas[t] : 1);
            refill_slot(&w, t);
        }
        float *y = s->y + row * stride + (size_t)w.run.strip * TILE;
        UNROLLED for (int r = 0; r < rows; r++) add_block(y + r * stride, w.run.left == 0, sums[r], x + r);
    }
}

typedef struct panel {
    _Alignas(CACHE_LINE) tile_weights tiles[PANEL_STRIPS][BLOCK_TILES];
    uint16_t indices[BLOCK_TILES * SPINE_INDICES];
    int top;  /* its first strip */
    int left; /* as in tile_run */
    int strips;
    int count; /* of tiles in each run */
} panel;

INLINE float *panel_output(const panel *p, const matmul_slice *s, int row, int strip) {
    return s->y + row * s->y_stride + (size_t)(p->top + strip) * TILE;
}

/* tile_dot for row r of a microtile of `rows` rows, and that row's final sums. */
#ifdef PAIRED_ROWS
#define MICROTILE_DOT(sum, w, x, r, rows, ...)                                                               \
    ((rows) > 1 ? pair_dot(sum, w, (x) + ((r) & ~1), (r) & 1, __VA_ARGS__)                                   \
                : tile_dot(sum, w, (x) + (r), __VA_ARGS__))
#define MICROTILE_RESULT(sums, r, rows)                                                                      \
    ((rows) > 1 ? pair_result((sums)[(r) & ~1], (sums)[(r) | 1], (r) & 1) : (sums)[r])
#else
#define MICROTILE_DOT(sum, w, x, r, rows, ...) tile_dot(sum, w, (x) + (r), __VA_ARGS__)
#define MICROTILE_RESULT(sums, r, rows) (sums)[r]
#endif

/* `strips` of the panel's strips times `rows` rows of activations: as many accumulators as registers hold. */
INLINE void multiply_microtile(const panel *p, const matmul_slice *s, bool expert, int strip, int strips,
                               int row, int rows) {
    const int32_t *gammas = run_gammas(s, p->top + strip, p->left);
    const q8_block *x = input_at(s, row, p->left);
    ivec sums[MICROTILE_STRIPS][MICROTILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int a = 0; a < strips; a++) sums[a][r] =
            q8_block_accumulator(x + r, expert, gammas + a);
    }
    KEEP_ROLLED for (size_t t = 0; t < (size_t)p->count; t++) {
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int a = 0; a < strips; a++) {
                const tile_weights *tile = &p->tiles[strip + a][t];
                sums[a][r] =
                    MICROTILE_DOT(sums[a][r], tile, x, r, rows, t, expert, expert ? gammas[a + t] : 1);
            }
        }
    }
    float *y = panel_output(p, s, row, strip);
    size_t stride = s->y_stride;
    bool first = p->left == 0;
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (size_t a = 0; a < (size_t)strips; a++)
            add_block(y + r * stride + a * TILE, first, MICROTILE_RESULT(sums[a], r, rows), x + r);
    }
}

INLINE void multiply_rows(const panel *p, const matmul_slice *s, bool expert, int row, int rows) {
    int strip = 0;
    for (; strip + MICROTILE_STRIPS <= p->strips; strip += MICROTILE_STRIPS)
        multiply_microtile(p, s, expert, strip, MICROTILE_STRIPS, row, rows);
    for (; strip < p->strips; strip++) multiply_microtile(p, s, expert, strip, 1, row, rows);
}

INLINE void multiply_panel(const panel *p, const matmul_slice *s, bool expert) {
    int row = 0;
    UNROLLED for (int rows = MICROTILE_ROWS; rows > 0; rows /= 2) {
        for (; row + rows <= s->rows; row += rows) multiply_rows(p, s, expert, row, rows);
    }
}

INLINE void matmul_by_panels(const matmul_slice *s, bool expert,
                             void (*multiply)(const panel *, const matmul_slice *)) {
    panel *p = s->scratch;
    for (tile_decoder w = tile_decoder_make(s, expert, PANEL_STRIPS, p->indices); next_run(&w);) {
        const spine_table spine = spine_table_of(s->tables);
        int strip = w.run.strip % PANEL_STRIPS;
        KEEP_ROLLED for (int t = 0; t < w.run.count; t++) {
            p->tiles[strip][t] = look_up_tile(&w, &spine, t);
            refill_slot(&w, t);
        }
        if (!ends_panel(&w, w.run)) continue;
        p->top = w.run.strip - strip;
        p->left = w.run.left;
        p->strips = strip + 1;
        p->count = w.run.count;
        multiply(p, s);
    }
}

/* Apart from the decoding loops, so that each has all the registers. */
static __attribute__((noinline)) void multiply_spine_panel(const panel *p, const matmul_slice *s) {
    multiply_panel(p, s, false);
}

static __attribute__((noinline)) void multiply_expert_panel(const panel *p, const matmul_slice *s) {
    multiply_panel(p, s, true);
}

static void matmul_spine(const matmul_slice *s) {
    if (s->rows <= FUSED_SPINE_ROWS)
        FOR_ROW_BLOCKS(s->rows, FUSED_SPINE_ROWS, matmul_fused, s, false);
    else
        matmul_by_panels(s, false, multiply_spine_panel);
}

/* An expert's look-ups wait for the L2 cache, and multiplying this many rows hides that latency. Decoding
 * twice then costs less than a panel. */
#define ROWS_THAT_HIDE_DECODING 16

static void matmul_expert(const matmul_slice *s) {
    if (s->rows <= FUSED_EXPERT_ROWS * (FUSED_EXPERT_ROWS >= ROWS_THAT_HIDE_DECODING ? 2 : 1))
        FOR_ROW_BLOCKS(s->rows, FUSED_EXPERT_ROWS, matmul_fused, s, true);
    else
        matmul_by_panels(s, true, multiply_expert_panel);
}
