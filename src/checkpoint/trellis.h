/* The two trellis codes: how a tile's bits become 16 x 16 weights. See docs/pack-format.md. */
#pragma once

#include "base/number.h"

enum { TILE = 16, TILE_WEIGHTS = TILE * TILE };

/* A tile is a ring of WORDS 16-bit words. Each step moves STRIDE bits on and yields WIDTH weights, a row of a
 * codebook that has ENTRIES rows. A lattice's integers lie within +-REACH. */
enum { SPINE_WORDS = 64, SPINE_STRIDE = 8, SPINE_WIDTH = 2, SPINE_ENTRIES = 512, SPINE_REACH = 32 };
enum { EXPERT_WORDS = 24, EXPERT_STRIDE = 12, EXPERT_WIDTH = 8, EXPERT_ENTRIES = 32768, EXPERT_REACH = 7 };

typedef struct codebook {
    int words, stride, width, entries; /* the SPINE_ or the EXPERT_ constants */
    const float *values;               /* [entries][width], rounded to FP16 */
    const int8_t *lattice;             /* [entries][width], values = unit * lattice; NULL if no unit fits */
    float unit;
} codebook;

/* The 16 bits that start at bit `offset` of the ring, most significant first. */
SHARED_INLINE uint32_t trellis_state(const uint16_t *tile, int words, int offset) {
    int word = offset / 16;
    uint32_t pair = (uint32_t)tile[word] << 16 | tile[word + 1 == words ? 0 : word + 1];
    return pair >> (16 - offset % 16) & 0xFFFF;
}

/* Always even. Bit 15 negates a step's first weight; the bits below it choose the entry. */
SHARED_INLINE uint32_t trellis_hash(uint32_t state) {
    return state * (state + 1) & 0xFFFF;
}

SHARED_INLINE int trellis_entry(uint32_t hash, int entries) {
    return (int)((hash & 0x7FFF) * (uint32_t)entries >> 15);
}

/* Which of a matrix's `down + across` gammas scales the tile in row `a` and column `b` of its grid. */
SHARED_INLINE int trellis_wave(int a, int b, int down, int across) {
    return down + across - 1 - (a + b) - (a + b >= across);
}

/* A dimension is rotated in runs of this length, the largest power of two that divides it. */
SHARED_INLINE int hadamard_block(int dimension) {
    return dimension & -dimension;
}
