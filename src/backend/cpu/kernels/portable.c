/* vector.h in plain C, for any processor. It states what the other instruction sets must
 * compute, bit for bit. */
#include <math.h>

#include "backend/cpu/kernels/kernels.h"

typedef struct vec {
    float lane[LANES];
} vec;

typedef union ivec {
    int32_t lane[LANES];
    int16_t words[2 * LANES];
    uint8_t bytes[LANES][4];
} ivec;

typedef const uint16_t *spine_table;

enum { PLAIN_ROWS = 2, PLAIN_WEIGHT_ROWS = 2, MICROTILE_ROWS = 1, MICROTILE_STRIPS = 1 };
enum { FUSED_SPINE_ROWS = 1, FUSED_EXPERT_ROWS = 1 };
enum { INT16_DOT_ROWS = 2, HADAMARD_VECS = 2, ATTENTION_VECS = 1 };

#include "backend/cpu/kernels/vector.h"

#define RETURN_LANES(expression)                                                                             \
    vec result;                                                                                              \
    for (int i = 0; i < LANES; i++) result.lane[i] = (expression);                                           \
    return result

INLINE vec vec_splat(float x) {
    RETURN_LANES(x);
}

INLINE vec vec_load(const float *p) {
    RETURN_LANES(p[i]);
}

INLINE vec vec_load_f16(const f16 *p) {
    RETURN_LANES(f16_to_float(p[i]));
}

INLINE vec vec_load_bf16(const bf16 *p, bool odd) {
    RETURN_LANES(bf16_to_float(p[2 * i + odd]));
}

INLINE void vec_store(float *p, vec v) {
    memcpy(p, v.lane, sizeof v.lane);
}

INLINE vec vec_add(vec a, vec b) {
    RETURN_LANES(a.lane[i] + b.lane[i]);
}

INLINE vec vec_sub(vec a, vec b) {
    RETURN_LANES(a.lane[i] - b.lane[i]);
}

INLINE vec vec_mul(vec a, vec b) {
    RETURN_LANES(a.lane[i] * b.lane[i]);
}

INLINE vec vec_div(vec a, vec b) {
    RETURN_LANES(a.lane[i] / b.lane[i]);
}

INLINE vec vec_fma(vec a, vec b, vec c) {
    RETURN_LANES(fmaf(a.lane[i], b.lane[i], c.lane[i]));
}

INLINE vec vec_max(vec a, vec b) {
    RETURN_LANES(MAX(a.lane[i], b.lane[i]));
}

INLINE vec vec_min(vec a, vec b) {
    RETURN_LANES(MIN(a.lane[i], b.lane[i]));
}

INLINE vec vec_exponent(vec v) {
    RETURN_LANES(float_from_bits(float_to_bits(v.lane[i]) << 23));
}

INLINE vec butterfly(vec v, int span) {
    RETURN_LANES(i & span ? v.lane[i ^ span] - v.lane[i] : v.lane[i] + v.lane[i ^ span]);
}

INLINE vec vec_butterflies(vec v) {
    return butterfly(butterfly(butterfly(butterfly(v, 1), 2), 4), 8);
}

INLINE float vec_sum(vec v) {
    for (int span = LANES / 2; span > 0; span /= 2)
        for (int i = 0; i < span; i++) v.lane[i] += v.lane[i + span];
    return v.lane[0];
}

INLINE vec vec_from_ivec(ivec v) {
    RETURN_LANES((float)v.lane[i]);
}

INLINE spine_table spine_table_of(const lattice_tables *tables) {
    return tables->spine_pairs;
}

INLINE void spine_hash(const uint16_t *tile, uint16_t *indices) {
    for (int i = 0; i < TILE_WEIGHTS / SPINE_WIDTH; i++)
        indices[i] = (uint16_t)trellis_hash(trellis_state(tile, SPINE_WORDS, i * SPINE_STRIDE));
}

INLINE tile_weights spine_look_up(const spine_table *table, const uint16_t *indices) {
    tile_weights w;
    const uint16_t *index = indices;
    for (int row = 0; row < TILE; row++)
        for (int column = 0; column < TILE; column += SPINE_WIDTH) {
            uint16_t pair = (*table)[*index++ >> 6];
            w.quads[column / 4].bytes[row][column % 4] = (uint8_t)pair;
            w.quads[column / 4].bytes[row][column % 4 + 1] = (uint8_t)(pair >> 8);
        }
    return w;
}

INLINE void expert_hash(const uint16_t *tile, uint16_t *indices) {
    for (int i = 0; i < TILE_WEIGHTS / EXPERT_WIDTH; i++)
        indices[i] = (uint16_t)trellis_hash(trellis_state(tile, EXPERT_WORDS, i * EXPERT_STRIDE));
}

INLINE tile_weights expert_look_up(const uint32_t *table, const uint16_t *indices) {
    tile_weights w;
    const uint16_t *index = indices;
    for (int row = 0; row < TILE; row++)
        for (int q = 0; q < TILE / 4; q += 2, index++) {
            uint32_t nibbles = table[(*index & 0x7FFF) / 2];
            uint8_t *low = w.quads[q].bytes[row], *high = w.quads[q + 1].bytes[row];
            for (int i = 0; i < 4; i++) {
                low[i] = nibbles >> 8 * i & 15;
                high[i] = nibbles >> (8 * i + 4) & 15;
            }
            if (*index >> 15) low[0] = 2 * EXPERT_ZERO_POINT - low[0];
        }
    return w;
}

INLINE void q8_block_finish(q8_block *x, bool expert) {
    int zero_point = expert ? EXPERT_ZERO_POINT : SPINE_ZERO_POINT;
    memset(x->tile_bias, 0, sizeof x->tile_bias);
    for (int i = 0; i < BLOCK_COLUMNS; i++) x->tile_bias[i / TILE] -= zero_point * x->x[i];
}

INLINE ivec q8_block_accumulator(const q8_block *x, bool expert, const int32_t *gammas) {
    (void)x, (void)expert, (void)gammas;
    return (ivec){{0}};
}

INLINE ivec tile_dot(ivec sum, const tile_weights *w, const q8_block *x, size_t t, bool expert,
                     int32_t gamma) {
    (void)expert;
    int16_t products[LANES][4] = {{0}}; /* at most 4 * 64 * 127 */
    for (int q = 0; q < TILE / 4; q++)
        for (int row = 0; row < TILE; row++)
            for (int i = 0; i < 4; i++)
                products[row][i] += w->quads[q].bytes[row][i] * x->x[t * TILE + (size_t)4 * q + i];
    for (int row = 0; row < TILE; row++) {
        const int16_t *p = products[row];
        sum.lane[row] += (int16_t)gamma * (p[0] + p[1] + p[2] + p[3] + x->tile_bias[t]);
    }
    return sum;
}

INLINE int16_group int5_decode(const uint8_t *group) {
    int16_group w;
    UNROLLED for (int i = 0; i < 2 * LANES; i++) {
        const uint8_t *bytes = group + 5 * int5_column(i) / 8;
        int window = bytes[0] | bytes[1] << 8, mask = 31 << int5_shift(i / 2);
        w.halves[0].words[i] = (int16_t)(window & mask);
        w.halves[1].words[i] = (int16_t)(window >> 5 & mask);
    }
    return w;
}

INLINE ivec int16_dot(const int16_group *w, const q16_group *x) {
    ivec sum = {{0}};
    for (int i = 0; i < QUANT_GROUP; i++)
        sum.lane[i / 2 % LANES] += w->halves[i / 32].words[i % 32] * x->x[i];
    return sum;
}

#include "backend/cpu/kernels/kernel_table.h"

const cpu_kernels portable_kernels = KERNEL_TABLE("portable C");
