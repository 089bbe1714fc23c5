/* What an instruction set supplies to the kernels of kernel_table.h, which are written once over it.
 *
 * Its file defines the types `vec` (LANES floats), `ivec` (LANES 32-bit integers) and `spine_table`, and the
 * register blocking, then includes this header and defines the functions below. They are exact or correctly
 * rounded, so every instruction set gives the same bits. portable.c spells each one out.
 *
 * The register blocking changes no result. "Rows" are rows of activations:
 *
 *     PLAIN_ROWS x PLAIN_WEIGHT_ROWS      the microtile of a plain matmul
 *     MICROTILE_ROWS x MICROTILE_STRIPS   that of a trellis matmul from a decoded panel, in rows and tiles
 *     FUSED_SPINE_ROWS, FUSED_EXPERT_ROWS rows that a tile is multiplied by as it is decoded
 *     INT16_DOT_ROWS                           rows that one row of an INT5 matrix is multiplied by
 *     HADAMARD_VECS                       vectors in one pass of the transform; a power of two
 *     ATTENTION_VECS                      vectors of keys or values in attention's microtile; it divides 4 */
#pragma once

#include "backend/cpu/kernels/kernels.h"

/* Cuts `total` rows into even blocks of at most `max`, and for each calls kernel(..., first row, rows) with
 * `rows` as a compile-time constant. */
#define FOR_ROW_BLOCKS(total, max, kernel, ...)                                                              \
    do {                                                                                                     \
        for (int row = 0, rows, blocks = CEIL_DIV(total, max); blocks > 0; row += rows, blocks--) {          \
            rows = CEIL_DIV((total) - row, blocks);                                                          \
            UNROLLED for (int constant = 1; constant <= (max); constant++) {                                 \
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

/* A decoded tile, as bytes. As a rule they have their code's zero point, and lane r of quads[q]
 * holds columns 4q to 4q + 3 of row r; but only the instruction set's own functions read them. */
typedef struct tile_weights {
    ivec quads[TILE / 4];
} tile_weights;

/* Decoding has two stages, so that table look-ups need not wait for the hashes. *_hash writes a tile's table
 * indices, in a layout that the instruction set chooses, and *_look_up reads them. They are aligned to a
 * cache line. */
enum { SPINE_INDICES = TILE_WEIGHTS / SPINE_WIDTH, EXPERT_INDICES = 2 * TILE_WEIGHTS / EXPERT_WIDTH };

/* A shuffle that puts bytes 3r to 3r + 3 of an expert's ring (see trellis.h) in the 32-bit lane of row r. The
 * words are little-endian, so a byte's address is its index in the ring with the lowest bit flipped. A lane
 * then has both of its row's states:
 *
 *     bit    31          19  15          3  0
 *            |<-- step 2r -->|
 *                        |< step 2r + 1 >|
 */
#define EXPERT_ROW_BYTES(r) (3 * (r) + 3) % 48 ^ 1, (3 * (r) + 2) ^ 1, (3 * (r) + 1) ^ 1, (3 * (r)) ^ 1
#define EXPERT_FOUR_ROWS(r)                                                                                  \
    EXPERT_ROW_BYTES(r), EXPERT_ROW_BYTES((r) + 1), EXPERT_ROW_BYTES((r) + 2), EXPERT_ROW_BYTES((r) + 3)

INLINE spine_table spine_table_of(const lattice_tables *tables);
INLINE void spine_hash(const uint16_t *tile, uint16_t *indices);
INLINE tile_weights spine_look_up(const spine_table *table, const uint16_t *indices);
INLINE void expert_hash(const uint16_t *tile, uint16_t *indices);
INLINE tile_weights expert_look_up(const uint32_t *table, const uint16_t *indices);

/* q8_block_finish sets the biases of freshly quantised activations. Starting from q8_block_accumulator,
 * tile_dot for each tile t of the block then gives, in lane r, the exact sum of gamma * lattice integer * x
 * for the tiles' row r. The spine's code has no gammas, and passes 1. An expert's gammas[BLOCK_TILES] must be
 * readable, even past the matrix's edge. */
INLINE void q8_block_finish(q8_block *x, bool expert);
INLINE ivec q8_block_accumulator(const q8_block *x, bool expert, const int32_t *gammas);
INLINE ivec tile_dot(ivec sum, const tile_weights *w, const q8_block *x, size_t t, bool expert,
                     int32_t gamma);

/* An instruction set that multiplies two rows of activations at once defines PAIRED_ROWS and these two. Each
 * row of a pair then passes its own sums through pair_dot instead of tile_dot, and pair_result unmixes them.
 */
#ifdef PAIRED_ROWS
INLINE ivec pair_dot(ivec sum, const tile_weights *w, const q8_block *x, size_t which, size_t t, bool expert,
                     int32_t gamma);
INLINE ivec pair_result(ivec first, ivec second, size_t which);
#endif

/* An instruction set that multiplies by an expanded spine defines FUSED_EXPANDED_ROWS and these three. Its
 * tile_weights follow the rule, with the columns in the order of q8_block's. */
#ifdef FUSED_EXPANDED_ROWS
INLINE tile_weights spine_unpack(const uint8_t *tile); /* one of an expanded_run's, aligned to a cache line */
INLINE ivec ivec_add_to_lane(ivec v, unsigned lane, int32_t addend);
INLINE bool gemv_needs_prefetch(void);
#endif

/* A group of an INT5, W8 or W4 matrix's weights, as signed 16-bit integers in the order of q16_group's. */
typedef struct int16_group {
    ivec halves[2];
} int16_group;

/* Lane i is the sum of four products: those of words 2i and 2i + 1 of each half. */
INLINE ivec int16_dot(const int16_group *w, const q16_group *x);

/* INT5 codes are decoded with masks, which leaves them shifted. Eight codes fill five bytes, and the 16-bit
 * *window* at byte j of those holds codes 2j and 2j + 1, from its bit 2j on:
 *
 *     bit    39    34    29    24    19    14    9     4     0
 *     code   |  7  |  6  |  5  |  4  |  3  |  2  |  1  |  0  |
 *     window 0                            |<---------------->|
 *     window 1                   |<---------------->|
 *
 * A lane takes two windows that are five bytes apart, so its four codes have one shift, and four lanes take
 * ten bytes. Those *chunks* come in the order 0, 2, 1, 3, in which AVX2 finds each within 128 bits of a load.
 * INT5_WINDOWS is the shuffle, in 16-bit words, for the chunk that starts at a byte. */
#define INT5_WINDOW(byte) ((byte) * 0x101 + 0x100)
#define INT5_LANE(byte) INT5_WINDOW(byte), INT5_WINDOW((byte) + 5)
#define INT5_WINDOWS(byte)                                                                                   \
    INT5_LANE(byte), INT5_LANE((byte) + 1), INT5_LANE((byte) + 2), INT5_LANE((byte) + 3)
#define INT5_MASKS 31, 31, 31 << 2, 31 << 2, 31 << 4, 31 << 4, 31 << 6, 31 << 6

INLINE int int5_shift(int lane) {
    return lane % 4 * 2;
}

/* The column of a group that word i of an int16_group stands for. */
INLINE int int5_column(int i) {
    int chunk = (i & 8) / 4 + (i & 16) / 16;
    return 16 * chunk + 8 * (i % 2) + (i & 6) + i / 32;
}

/* Each window's first code in the first half and its second in the second, shifted left by int5_shift, with
 * their zero point. Reads no more than INT5_GROUP_BYTES. */
INLINE int16_group int5_decode(const uint8_t *group);
