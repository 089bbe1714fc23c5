/* What an instruction set supplies to float_kernels.h and lattice_kernels.h, which are written once over it.
 *
 * Its file defines the types `vec` (LANES floats) and `ivec` (LANES 32-bit integers) and the block sizes,
 * then includes this header and defines the functions below. They are exact or correctly rounded, so every
 * instruction set gives the same bits. portable.c spells each one out.
 *
 * Block sizes are what fits the registers, and change no result:
 *     PLAIN_ROWS       rows of activations that meet two rows of a plain matrix
 *     LATTICE_ROWS     rows of activations that meet one decoded tile
 *     ATTENTION_VECS   vectors of a page that meet four queries; it divides 4 */
#pragma once

#include "backend/cpu/kernels/kernels.h"

/* Inlined into callers that pass constants, which lets loops unroll and arrays live in registers. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE vec vec_splat(float x);
INLINE vec vec_load(const float *p);
INLINE vec vec_load_f16(const f16 *p);
INLINE vec vec_load_bf16(const bf16 *p);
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

/* A tile's weights as bytes, lifted by their code's REACH: lane r of quads[q] holds columns 4q to 4q + 3 of
 * row r. */
typedef struct tile_weights {
    ivec quads[TILE / 4];
} tile_weights;

/* Decoding has two stages, so that table look-ups need not wait for the hashes. What the first leaves for the
 * second is the instruction set's own affair. */
typedef struct tile_keys {
    _Alignas(64) uint16_t key[TILE_WEIGHTS / SPINE_WIDTH];
} tile_keys;

INLINE void spine_hash(const uint16_t *tile, tile_keys *keys);
INLINE tile_weights spine_look_up(const lattice_tables *tables, const tile_keys *keys);
INLINE void expert_hash(const uint16_t *tile, tile_keys *keys);
INLINE tile_weights expert_look_up(const lattice_tables *tables, const tile_keys *keys);

/* block_start, and then tile_dot for each tile t of the block, gives each row's exact sum of
 * wave * lattice integer * x. The spine's code has no waves, and passes 1. */
INLINE void block_set_biases(input_block *x, int reach);
INLINE ivec block_start(const input_block *x, bool expert);
INLINE ivec tile_dot(ivec sum, const tile_weights *w, const input_block *x, int t, bool expert, int16_t wave);
