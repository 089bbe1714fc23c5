/* What an instruction set supplies to the kernels of fast_kernels.h, which are written once over it.
 *
 * Its file defines the types `vec` (LANES floats), `ivec` (LANES 32-bit integers) and `spine_table`, and the
 * block sizes, then includes this header and defines the functions below. They are exact or correctly
 * rounded, so every instruction set gives the same bits. portable.c spells each one out.
 *
 * Block sizes are what fits the registers, and change no result:
 *     PLAIN_ROWS       rows of activations that meet ...
 *     PLAIN_STREAMS    ... so many rows of a plain matrix
 *     LATTICE_ROWS     rows of activations that meet ...
 *     LATTICE_STRIPS   ... so many decoded tiles, one under the other
 *     DIRECT_SPINE_ROWS, DIRECT_EXPERT_ROWS   rows of activations that meet a tile as it is decoded
 *     HEAD_ROWS        rows of activations that meet one row of the head
 *     HADAMARD_VECS    vectors that one pass of the transform joins; a power of two
 *     ATTENTION_VECS   vectors of a page that meet four queries; it divides 4 */
#pragma once

#include "backend/cpu/kernels/kernels.h"

/* Cuts `total` rows into even shares of at most `most`, and for each calls kernel(..., first row, rows) with
 * `rows` as a constant. */
#define IN_SHARES(total, most, kernel, ...)                                                                  \
    do {                                                                                                     \
        for (int row = 0, rows, shares = CEIL_DIV(total, most); shares > 0; row += rows, shares--) {         \
            rows = CEIL_DIV((total) - row, shares);                                                          \
            UNROLLED for (int constant = 1; constant <= (most); constant++) {                                \
                if (rows == constant) kernel(__VA_ARGS__, row, constant);                                    \
            }                                                                                                \
        }                                                                                                    \
    } while (0)

INLINE vec vec_splat(float x);
INLINE vec vec_load(const float *p);
INLINE vec vec_load_f16(const f16 *p);
INLINE vec vec_load_bf16(const bf16 *p, bool odd); /* every other one of 2 * LANES */
INLINE void vec_store(float *p, vec v);
INLINE vec vec_add(vec a, vec b);
INLINE vec vec_sub(vec a, vec b);
INLINE vec vec_mul(vec a, vec b);
INLINE vec vec_div(vec a, vec b);
INLINE vec vec_fma(vec a, vec b, vec c); /* a * b + c, rounded once */
INLINE vec vec_max(vec a, vec b);        /* b if either is NaN */
INLINE vec vec_min(vec a, vec b);
INLINE vec vec_exponent(vec v);    /* each lane's bits, shifted left by 23 */
INLINE vec vec_butterflies(vec v); /* the unscaled Walsh-Hadamard transform, nearest lanes first */
INLINE float vec_sum(vec v);       /* adds lanes 8 apart, then 4, 2 and 1 */
INLINE vec vec_from_ivec(ivec v);

/* A tile's weights as bytes. As a rule they are lifted by their code's REACH, and lane r of quads[q] holds
 * columns 4q to 4q + 3 of row r; but only the instruction set's own functions read them. */
typedef struct tile_weights {
    ivec quads[TILE / 4];
} tile_weights;

/* Decoding has two stages, so that table look-ups need not wait for the hashes. The keys that the first
 * leaves for the second are the instruction set's own affair. They are aligned to a cache line. */
enum { SPINE_KEYS = TILE_WEIGHTS / SPINE_WIDTH, EXPERT_KEYS = 2 * TILE_WEIGHTS / EXPERT_WIDTH };

/* For row r of an expert's tile, the bytes 3r to 3r + 3 of its ring, as a number. A byte's address is its
 * place in the ring with the lowest bit flipped, since the words are little-endian. */
#define EXPERT_ROW_BYTES(r) (3 * (r) + 3) % 48 ^ 1, (3 * (r) + 2) ^ 1, (3 * (r) + 1) ^ 1, (3 * (r)) ^ 1
#define EXPERT_FOUR_ROWS(r)                                                                                  \
    EXPERT_ROW_BYTES(r), EXPERT_ROW_BYTES((r) + 1), EXPERT_ROW_BYTES((r) + 2), EXPERT_ROW_BYTES((r) + 3)

INLINE spine_table spine_table_of(const lattice_tables *tables);
INLINE void spine_hash(const uint16_t *tile, uint16_t *keys);
INLINE tile_weights spine_look_up(const spine_table *table, const uint16_t *keys);
INLINE void expert_hash(const uint16_t *tile, uint16_t *keys);
INLINE tile_weights expert_look_up(const uint32_t *table, const uint16_t *keys);

/* block_finish sets the biases of freshly rounded activations. Then block_start, and tile_dot for each tile t
 * of the block, give each row's exact sum of wave * lattice integer * x. The spine's code has no waves, and
 * passes 1. */
INLINE void block_finish(input_block *x, bool expert);
INLINE ivec block_start(const input_block *x, bool expert);
INLINE ivec tile_dot(ivec sum, const tile_weights *w, const input_block *x, size_t t, bool expert,
                     int32_t wave);

/* An instruction set that multiplies two rows of activations at once defines PAIRED_ROWS and these two. Each
 * row of a pair then passes its own sums through pair_dot instead of tile_dot, and pair_result unmixes them.
 */
#ifdef PAIRED_ROWS
INLINE ivec pair_dot(ivec sum, const tile_weights *w, const input_block *x, size_t which, size_t t,
                     bool expert, int32_t wave);
INLINE ivec pair_result(ivec first, ivec second, size_t which);
#endif

/* A group of the head's weights, as signed 16-bit integers in order. */
typedef struct head_codes {
    ivec halves[2];
} head_codes;

INLINE head_codes head_decode(const uint8_t *group); /* reads no more than HEAD_GROUP_BYTES */
INLINE ivec head_dot(const head_codes *w, const head_group *x);
