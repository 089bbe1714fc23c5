/* The matmul of an expanded spine matrix, and the expansion itself, over vector.h. kernels.h has the layout.
 * The integers are those that matmul_trellis.h decodes, and so are the results' bits. */
#pragma once

#include "backend/cpu/kernels/matmul_trellis.h"

enum { QUAD_BYTES = sizeof(ivec), SIX_BITS = 63, EXCEPTION = SPINE_ZERO_POINT + SPINE_REACH };

static void pack_tile(const uint8_t *restrict bytes, uint8_t *restrict out) {
    for (int q = 0; q < 3; q++)
        for (int i = 0; i < QUAD_BYTES; i++)
            out[q * QUAD_BYTES + i] =
                (uint8_t)((bytes[q * QUAD_BYTES + i] & SIX_BITS) | bytes[3 * QUAD_BYTES + i] >> 2 * q << 6);
}

/* Exceptions are rare, so whole quads are ruled out first. */
static void list_exceptions(const uint8_t *bytes, int tile, expanded_run *out) {
    for (int first = 0; first < TILE_WEIGHTS; first += QUAD_BYTES) {
        uint8_t any = 0;
        for (int i = 0; i < QUAD_BYTES; i++) any |= bytes[first + i];
        for (int i = first; any >= EXCEPTION && i < first + QUAD_BYTES; i++)
            if (bytes[i] == EXCEPTION && out->exception_count++ < MAX_RUN_EXCEPTIONS)
                out->exceptions[out->exception_count - 1] = (uint16_t)(tile * TILE_WEIGHTS + i);
    }
}

static void expand_spine_slice(const matmul_slice *s, char *out) {
    const spine_table spine = spine_table_of(s->tables);
    for (tile_decoder w = tile_decoder_make(s, false, PANEL_STRIPS, s->scratch); next_run(&w);) {
        expanded_run *run = (expanded_run *)out;
        run->exception_count = 0;
        KEEP_ROLLED for (int t = 0; t < w.run.count; t++) {
            const tile_weights tile = look_up_tile(&w, &spine, t);
            refill_slot(&w, t);
            pack_tile((const uint8_t *)&tile, run->tiles[t]);
            list_exceptions((const uint8_t *)&tile, t, run);
        }
        for (size_t t = 0; stays_coded(run) && t < (size_t)w.run.count; t++)
            memcpy(run->tiles[t], w.run.tiles + t * SPINE_WORDS, SPINE_WORDS * sizeof *w.run.tiles);
        out += expanded_run_bytes(w.run.count);
    }
}

/* Runs are read in the order that they lie in. */
INLINE tile_weights unpack_tile(const expanded_run *run, int t, bool prefetch) {
    if (prefetch) {
        if (t == 0) prefetch_stream(run);
        UNROLLED for (int i = 0; i < EXPANDED_TILE_BYTES; i += CACHE_LINE) prefetch_stream(run->tiles[t] + i);
    }
    return spine_unpack(run->tiles[t]);
}

static __attribute__((noinline)) void unpack_run(const matmul_slice *s, const expanded_run *run, int count,
                                                 tile_weights *out) {
    if (stays_coded(run)) {
        const spine_table spine = spine_table_of(s->tables);
        _Alignas(CACHE_LINE) uint16_t indices[SPINE_INDICES];
        KEEP_ROLLED for (int t = 0; t < count; t++) {
            spine_hash((const uint16_t *)run->tiles[t], indices);
            out[t] = spine_look_up(&spine, indices);
        }
        return;
    }
    KEEP_ROLLED for (int t = 0; t < count; t++) out[t] = unpack_tile(run, t, true);
    for (int i = 0; i < run->exception_count; i++) ((uint8_t *)out)[run->exceptions[i]] = EXCEPTION;
}

/* Multiplies each tile of one of a panel's runs as it is unpacked. An exception unpacks as 0, so its product
 * is added apart. */
INLINE void multiply_run(const panel *p, const matmul_slice *s, const expanded_run *run, int strip, int row,
                         int rows) {
    const q8_block *x = input_at(s, row, p->left);
    const bool prefetch = rows > 1 || gemv_needs_prefetch();
    ivec sums[FUSED_EXPANDED_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = q8_block_accumulator(x + r, false, NULL);
    for (int i = 0; i < run->exception_count; i++) {
        unsigned at = run->exceptions[i], column = at / QUAD_BYTES * 4 + at % 4;
        UNROLLED for (int r = 0; r < rows; r++) sums[r] =
            ivec_add_to_lane(sums[r], at / 4 % LANES, EXCEPTION * x[r].x[column]);
    }
    KEEP_ROLLED for (int t = 0; t < p->count; t++) {
        tile_weights tile = unpack_tile(run, t, prefetch);
        UNROLLED for (int r = 0; r < rows; r++) sums[r] = tile_dot(sums[r], &tile, x + r, t, false, 1);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        add_block(panel_output(p, s, row + r, strip), p->left == 0, sums[r], x + r);
}

/* Unpacking is cheap and hides the wait for memory, so it is repeated for each block of rows, up to this
 * many. */
enum { MOST_FUSED_ROWS = 40 };

static __attribute__((noinline)) void multiply_coded_run(panel *p, const matmul_slice *s,
                                                         const expanded_run *run, int strip) {
    unpack_run(s, run, p->count, p->tiles[strip]);
    for (int row = 0; row < s->rows; row++) multiply_microtile(p, s, false, strip, 1, row, 1);
}

/* A run's header is read only when its turn comes, since reading ahead would wait for memory. */
INLINE void multiply_expanded_panel(panel *p, const matmul_slice *s, const char *memory) {
    const bool fused = s->rows <= MOST_FUSED_ROWS;
    for (int a = 0; a < p->strips; a++, memory += expanded_run_bytes(p->count)) {
        const expanded_run *run = (const expanded_run *)memory;
        if (!fused)
            unpack_run(s, run, p->count, p->tiles[a]);
        else if (stays_coded(run))
            multiply_coded_run(p, s, run, a);
        else
            FOR_ROW_BLOCKS(s->rows, FUSED_EXPANDED_ROWS, multiply_run, p, s, run, a);
    }
    if (!fused) multiply_spine_panel(p, s);
}

static void matmul_expanded(const matmul_slice *s) {
    const int strips = s->count / TILE, tile_cols = s->w->trellis.n / TILE;
    const char *memory = s->expanded + expanded_bytes(&s->w->trellis, s->first);
    panel *p = s->scratch;
    for (p->top = 0; p->top < strips; p->top += PANEL_STRIPS) {
        p->strips = MIN(PANEL_STRIPS, strips - p->top);
        for (p->left = 0; p->left < tile_cols; p->left += BLOCK_TILES) {
            p->count = MIN(BLOCK_TILES, tile_cols - p->left);
            multiply_expanded_panel(p, s, memory);
            memory += p->strips * expanded_run_bytes(p->count);
        }
    }
}
