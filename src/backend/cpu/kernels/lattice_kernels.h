/* The integer kernels, written once over vector.h and compiled for each instruction set.
 *
 * A result is y = fma(exact integer sum of a block, the block's scale, y), block after block from the left.
 * One row of activations meets each tile in registers. Several rows share a panel of tiles, decoded once into
 * the first-level cache. The integers are the same either way, and so are the bits. */
#pragma once

#include "backend/cpu/kernels/vector.h"

enum { PANEL_STRIPS = 4, PANEL_TILES = 4 * BLOCK_TILES }; /* down and across: 16 KiB */
enum { PREFETCH_TILES = 2 * PANEL_TILES };

/* The largest magnitude, by its bits, so that a NaN wins and reaches the results through the scale. */
INLINE float largest_magnitude(const float *x, int n) {
    uint32_t largest = 0;
    for (int i = 0; i < n; i++) largest = MAX(largest, float_to_bits(x[i]) & 0x7FFFFFFF);
    return float_from_bits(largest);
}

/* The nearest integer, in the low 16 bits. */
INLINE uint32_t rounded_bits(float x) {
    return float_to_bits(x + 0x1.8p23F);
}

#define SMALLEST_PEAK 0x1p-100F /* whose reciprocal is safely finite */

INLINE void quantize_block(const float *restrict x, int reach, input_block *restrict out) {
    float peak = largest_magnitude(x, BLOCK_COLUMNS), steps = INT8_MAX / MAX(peak, SMALLEST_PEAK);
    for (int i = 0; i < BLOCK_COLUMNS; i++) out->x[i] = (int8_t)rounded_bits(x[i] * steps);
    out->scale = MAX(SMALLEST_PEAK, peak) / INT8_MAX;
    block_set_biases(out, reach);
}

static void quantize(const float *x, int n, int reach, input_block *out) {
    for (; n >= BLOCK_COLUMNS; n -= BLOCK_COLUMNS, x += BLOCK_COLUMNS) quantize_block(x, reach, out++);
    if (n == 0) return;
    float last[BLOCK_COLUMNS] = {0};
    memcpy(last, x, n * sizeof *x);
    quantize_block(last, reach, out);
}

static void quantize_head(const float *x, int n, head_input *out) {
    float peak = largest_magnitude(x, n), steps = INT16_MAX / MAX(peak, SMALLEST_PEAK);
    out->scale = MAX(SMALLEST_PEAK, peak) / INT16_MAX;
    for (head_group *g = out->groups; g < out->groups + n / QUANT_GROUP; g++, x += QUANT_GROUP) {
        memset(g->bias, 0, sizeof g->bias);
        for (int i = 0; i < QUANT_GROUP; i++) {
            g->x[i] = (int16_t)rounded_bits(x[i] * steps);
            g->bias[i / 2 % HEAD_SUMS] -= HEAD_LIFT * g->x[i];
        }
    }
}

INLINE size_t tile_words(bool expert) {
    return expert ? EXPERT_WORDS : SPINE_WORDS;
}

INLINE const uint16_t *tile_at(const slice *s, bool expert, int a, int b) {
    const trellis_matrix *t = &s->w->trellis;
    return t->tiles + ((size_t)a * (t->n / TILE) + b) * tile_words(expert);
}

INLINE void hash_tiles(const uint16_t *tile, bool expert, int count, tile_keys *keys) {
    for (int i = 0; i < count; i++, tile += tile_words(expert)) {
        __builtin_prefetch(tile + PREFETCH_TILES * tile_words(expert));
        if (expert) {
            expert_hash(tile, &keys[i]);
        } else {
            __builtin_prefetch(tile + PREFETCH_TILES * tile_words(expert) + SPINE_WORDS / 2);
            spine_hash(tile, &keys[i]);
        }
    }
}

INLINE tile_weights look_up(const lattice_tables *tables, bool expert, const tile_keys *keys) {
    return expert ? expert_look_up(tables, keys) : spine_look_up(tables, keys);
}

/* Row `a` of the grid of tiles, times the only row of activations. */
INLINE vec fused_strip(const slice *s, bool expert, int a) {
    const input_block *x = (const input_block *)s->x;
    int across = s->w->trellis.n / TILE;
    vec y = vec_splat(0);
    for (int left = 0; left < across; left += PANEL_TILES) {
        int count = MIN(PANEL_TILES, across - left);
        tile_keys keys[PANEL_TILES];
        hash_tiles(tile_at(s, expert, a, left), expert, count, keys);
        for (int b = 0; b < count; b += BLOCK_TILES, x++) {
            ivec sum = block_start(x, expert);
            for (int t = 0; t < MIN(BLOCK_TILES, count - b); t++) {
                tile_weights w = look_up(s->tables, expert, &keys[b + t]);
                sum = tile_dot(sum, &w, x, t, expert, expert ? s->waves[a + left + b + t] : 1);
            }
            y = vec_fma(vec_from_ivec(sum), vec_splat(x->scale), y);
        }
    }
    return y;
}

/* Up to PANEL_STRIPS by PANEL_TILES decoded tiles, the first of which is tile (top, left). */
typedef struct panel {
    tile_weights tiles[PANEL_STRIPS][PANEL_TILES];
    int16_t waves[PANEL_STRIPS + PANEL_TILES];
    int top, left, strips, count;
} panel;

/* Fills the last block up with zeros, which meet the zeros of the activations. */
INLINE void panel_decode(panel *p, const slice *s, bool expert) {
    for (int a = 0; a < p->strips; a++) {
        tile_keys keys[PANEL_TILES];
        hash_tiles(tile_at(s, expert, p->top + a, p->left), expert, p->count, keys);
        for (int b = 0; b < p->count; b++) p->tiles[a][b] = look_up(s->tables, expert, &keys[b]);
        for (int b = p->count; b % BLOCK_TILES != 0; b++) memset(&p->tiles[a][b], 0, sizeof(tile_weights));
    }
    if (!expert) return;
    memset(p->waves, 0, sizeof p->waves);
    memcpy(p->waves, s->waves + p->top + p->left, (p->strips + p->count - 1) * sizeof *p->waves);
}

/* Adds the panel's share to `rows` rows of results from `row` on. */
INLINE void panel_multiply(const panel *p, const slice *s, bool expert, int row, int rows) {
    size_t x_bytes = s->x_bytes, y_stride = s->y_stride;
    const char *inputs = s->x + row * x_bytes + p->left / BLOCK_TILES * sizeof(input_block);
    float *y = s->y + row * y_stride + (p->top * TILE - s->first);
    for (int a = 0; a < p->strips; a++, y += TILE) {
        const char *block = inputs;
        for (int b = 0; b < p->count; b += BLOCK_TILES, block += sizeof(input_block)) {
            const input_block *x[LATTICE_ROWS];
            ivec sums[LATTICE_ROWS];
            UNROLLED for (int r = 0; r < rows; r++) {
                x[r] = (const input_block *)(block + r * x_bytes);
                sums[r] = block_start(x[r], expert);
            }
            UNROLLED for (int t = 0; t < BLOCK_TILES; t++) {
                int16_t wave = expert ? p->waves[a + b + t] : 1;
                UNROLLED for (int r = 0; r < rows; r++) sums[r] =
                    tile_dot(sums[r], &p->tiles[a][b + t], x[r], t, expert, wave);
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                float *out = y + r * y_stride;
                vec_store(out, vec_fma(vec_from_ivec(sums[r]), vec_splat(x[r]->scale), vec_load(out)));
            }
        }
    }
}

INLINE void multiply_lattice(const slice *s, bool expert) {
    int top = s->first / TILE, bottom = top + s->count / TILE, across = s->w->trellis.n / TILE;
    if (s->rows == 1) {
        for (int a = top; a < bottom; a++)
            vec_store(s->y + (size_t)(a - top) * TILE, fused_strip(s, expert, a));
        return;
    }
    for (int row = 0; row < s->rows; row++) memset(s->y + row * s->y_stride, 0, s->count * sizeof *s->y);
    panel *p = s->scratch;
    for (p->top = top; p->top < bottom; p->top += PANEL_STRIPS)
        for (p->left = 0; p->left < across; p->left += PANEL_TILES) {
            p->strips = MIN(PANEL_STRIPS, bottom - p->top);
            p->count = MIN(PANEL_TILES, across - p->left);
            panel_decode(p, s, expert);
            int row = 0;
            for (; row + LATTICE_ROWS <= s->rows; row += LATTICE_ROWS)
                panel_multiply(p, s, expert, row, LATTICE_ROWS);
            for (; LATTICE_ROWS > 2 && row + 2 <= s->rows; row += 2) panel_multiply(p, s, expert, row, 2);
            if (row < s->rows) panel_multiply(p, s, expert, row, 1);
        }
}

static void multiply_spine(const slice *s) {
    multiply_lattice(s, false);
}

static void multiply_expert(const slice *s) {
    multiply_lattice(s, true);
}

#define LATTICE_KERNELS                                                                                      \
    .spine = multiply_spine, .expert = multiply_expert, .quantize = quantize, .quantize_head = quantize_head
