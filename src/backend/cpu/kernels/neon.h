/* vector.h for 64-bit Arm, but for the trellis dot products, which neon_dot.c and neon_i8mm.c supply. A
 * vector is four registers. Lattice weights are decoded signed, so they need no biases. */
#pragma once

#include <arm_neon.h>

#include "backend/cpu/kernels/kernels.h"

enum { PARTS = 4 };

typedef struct vec {
    float32x4_t part[PARTS];
} vec;

typedef struct ivec {
    int32x4_t part[PARTS];
} ivec;

typedef const uint16_t *spine_table;

enum { PLAIN_ROWS = 2, PLAIN_WEIGHT_ROWS = 2, MICROTILE_ROWS = 2, MICROTILE_STRIPS = 1 };
enum { FUSED_SPINE_ROWS = 1, FUSED_EXPERT_ROWS = 1 };
enum { INT16_DOT_ROWS = 4, HADAMARD_VECS = 4, ATTENTION_VECS = 1 };

#include "backend/cpu/kernels/vector.h"

/* Puts decoded quads in the order that tile_dot reads. */
INLINE tile_weights arrange(tile_weights w);

#define RETURN_PARTS(type, expression)                                                                       \
    type result;                                                                                             \
    UNROLLED for (size_t i = 0; i < PARTS; i++) result.part[i] = (expression);                               \
    return result

INLINE vec vec_splat(float x) {
    RETURN_PARTS(vec, vdupq_n_f32(x));
}

INLINE vec vec_load(const float *p) {
    RETURN_PARTS(vec, vld1q_f32(p + 4 * i));
}

INLINE vec vec_load_f16(const f16 *p) {
    RETURN_PARTS(vec, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p + 4 * i))));
}

INLINE float32x4_t four_bf16(const bf16 *p, bool odd) {
    uint32x4_t pairs = vreinterpretq_u32_u16(vld1q_u16(p));
    return vreinterpretq_f32_u32(odd ? vandq_u32(pairs, vdupq_n_u32(0xFFFF0000)) : vshlq_n_u32(pairs, 16));
}

INLINE vec vec_load_bf16(const bf16 *p, bool odd) {
    RETURN_PARTS(vec, four_bf16(p + 8 * i, odd));
}

INLINE void vec_store(float *p, vec v) {
    UNROLLED for (size_t i = 0; i < PARTS; i++) vst1q_f32(p + 4 * i, v.part[i]);
}

#define BINARY(name)                                                                                         \
    INLINE vec vec_##name(vec a, vec b) {                                                                    \
        RETURN_PARTS(vec, v##name##q_f32(a.part[i], b.part[i]));                                             \
    }
BINARY(add)
BINARY(sub)
BINARY(mul)
BINARY(div)

INLINE vec vec_fma(vec a, vec b, vec c) {
    RETURN_PARTS(vec, vfmaq_f32(c.part[i], a.part[i], b.part[i]));
}

/* Arm's own maximum and minimum treat NaN otherwise. */
INLINE vec vec_max(vec a, vec b) {
    RETURN_PARTS(vec, vbslq_f32(vcgtq_f32(a.part[i], b.part[i]), a.part[i], b.part[i]));
}

INLINE vec vec_min(vec a, vec b) {
    RETURN_PARTS(vec, vbslq_f32(vcltq_f32(a.part[i], b.part[i]), a.part[i], b.part[i]));
}

INLINE vec vec_exponent(vec v) {
    RETURN_PARTS(vec, vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v.part[i]), 23)));
}

INLINE float32x4_t four_butterflies(float32x4_t v) {
    v = vfmaq_f32(vrev64q_f32(v), v, (float32x4_t){1, -1, 1, -1});
    return vfmaq_f32(vextq_f32(v, v, 2), v, (float32x4_t){1, 1, -1, -1});
}

INLINE vec join_parts(vec v, size_t span) {
    RETURN_PARTS(vec,
                 i & span ? vsubq_f32(v.part[i ^ span], v.part[i]) : vaddq_f32(v.part[i], v.part[i ^ span]));
}

INLINE vec vec_butterflies(vec v) {
    UNROLLED for (size_t i = 0; i < PARTS; i++) v.part[i] = four_butterflies(v.part[i]);
    return join_parts(join_parts(v, 1), 2);
}

INLINE float vec_sum(vec v) {
    float32x4_t four = vaddq_f32(vaddq_f32(v.part[0], v.part[2]), vaddq_f32(v.part[1], v.part[3]));
    return vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)));
}

INLINE vec vec_from_ivec(ivec v) {
    RETURN_PARTS(vec, vcvtq_f32_s32(v.part[i]));
}

INLINE uint16x8_t hash(uint16x8_t states) {
    return vmlaq_u16(states, states, states);
}

INLINE spine_table spine_table_of(const lattice_tables *tables) {
    return tables->spine_pairs;
}

/* The even steps' states are the tile's words, and an odd step's is the low byte of one with the high byte of
 * the next. The indices are in the order of the steps. */
INLINE void spine_hash(const uint16_t *tile, uint16_t *indices) {
    UNROLLED for (size_t i = 0; i < SPINE_WORDS; i += 8) {
        uint16x8_t words = vld1q_u16(tile + i),
                   next = vextq_u16(words, vld1q_u16(tile + (i + 8) % SPINE_WORDS), 1);
        uint16x8_t odd = vsriq_n_u16(vshlq_n_u16(words, 8), next, 8);
        uint16x8x2_t both = {{vshrq_n_u16(hash(words), 6), vshrq_n_u16(hash(odd), 6)}};
        vst2q_u16(indices + 2 * i, both);
    }
}

/* One quad of two rows. A row has eight indices. */
INLINE uint8x8_t spine_two_rows(const uint16_t *pairs, const uint16_t *index) {
    uint64_t upper = pairs[index[0]] | (uint64_t)pairs[index[1]] << 16,
             lower = pairs[index[8]] | (uint64_t)pairs[index[9]] << 16;
    return vcreate_u8(upper | lower << 32);
}

INLINE int32x4_t less_zero_point(uint8x16_t bytes, uint8_t zero_point) {
    return vreinterpretq_s32_u8(vsubq_u8(bytes, vdupq_n_u8(zero_point)));
}

INLINE tile_weights spine_look_up(const spine_table *table, const uint16_t *indices) {
    tile_weights w;
    UNROLLED for (size_t i = 0; i < PARTS; i++) {
        UNROLLED for (size_t q = 0; q < 4; q++) {
            const uint16_t *index = indices + 32 * i + 2 * q;
            w.quads[q].part[i] = less_zero_point(
                vcombine_u8(spine_two_rows(*table, index), spine_two_rows(*table, index + 16)),
                SPINE_ZERO_POINT);
        }
    }
    return arrange(w);
}

/* What expert_hash writes for a tile: for each row, the table index of its second step and then of its first.
 * As many masks follow, which are 0xFF where a step's first weight is negated. */
enum { NEGATIONS = 2 * TILE };

INLINE void expert_hash(const uint16_t *tile, uint16_t *indices) {
    static const uint8_t shuffle[PARTS][16] = {
        {EXPERT_FOUR_ROWS(0)}, {EXPERT_FOUR_ROWS(4)}, {EXPERT_FOUR_ROWS(8)}, {EXPERT_FOUR_ROWS(12)}};
    const uint8_t *ring = (const uint8_t *)tile;
    uint8x16x3_t bytes = {{vld1q_u8(ring), vld1q_u8(ring + 16), vld1q_u8(ring + 32)}};
    UNROLLED for (size_t i = 0; i < PARTS; i++) {
        uint32x4_t rows = vreinterpretq_u32_u8(vqtbl3q_u8(bytes, vld1q_u8(shuffle[i])));
        uint16x8_t hashes =
            hash(vreinterpretq_u16_u32(vbslq_u32(vdupq_n_u32(0xFFFF), vshrq_n_u32(rows, 4), rows)));
        vst1q_u16(indices + 8 * i, vshrq_n_u16(vshlq_n_u16(hashes, 1), 2));
        vst1q_u16(indices + NEGATIONS + 8 * i, vshrq_n_u16(vtstq_u16(hashes, vdupq_n_u16(0x8000)), 8));
    }
}

/* One step of four rows, as part i of two quads. */
INLINE void expert_step(const uint32_t *table, const uint16_t *index, uint32x4_t negations, ivec *quads,
                        size_t i) {
    uint8x16_t nibbles = vreinterpretq_u8_u32(
        (uint32x4_t){table[index[0]], table[index[2]], table[index[4]], table[index[6]]});
    uint8x16_t low = vandq_u8(nibbles, vdupq_n_u8(15)),
               negated = vsubq_u8(vdupq_n_u8(2 * EXPERT_ZERO_POINT), low);
    quads[0].part[i] =
        less_zero_point(vbslq_u8(vreinterpretq_u8_u32(negations), negated, low), EXPERT_ZERO_POINT);
    quads[1].part[i] = less_zero_point(vshrq_n_u8(nibbles, 4), EXPERT_ZERO_POINT);
}

INLINE tile_weights expert_look_up(const uint32_t *table, const uint16_t *indices) {
    tile_weights w;
    UNROLLED for (size_t i = 0; i < PARTS; i++, indices += 8) {
        uint32x4_t negations = vreinterpretq_u32_u16(vld1q_u16(indices + NEGATIONS));
        expert_step(table, indices + 1, vshrq_n_u32(negations, 16), &w.quads[0], i);
        expert_step(table, indices, vandq_u32(negations, vdupq_n_u32(0xFF)), &w.quads[2], i);
    }
    return arrange(w);
}

INLINE void q8_block_finish(q8_block *x, bool expert) {
    (void)x, (void)expert;
}

INLINE ivec q8_block_accumulator(const q8_block *x, bool expert, const int32_t *gammas) {
    (void)x, (void)expert, (void)gammas;
    RETURN_PARTS(ivec, vdupq_n_s32(0));
}

INLINE int8x16_t quad_part(const tile_weights *w, size_t q, size_t i) {
    return vreinterpretq_s8_s32(w->quads[q].part[i]);
}

/* The last chunk is loaded with the six bytes before it, not the six after. */
INLINE int16_group int5_decode(const uint8_t *group) {
    const uint16x8_t shuffles[] = {{INT5_WINDOWS(0)}, {INT5_WINDOWS(6)}}, masks = {INT5_MASKS};
    const size_t starts[PARTS] = {0, 20, 10, INT5_GROUP_BYTES - 16};
    int16_group w;
    UNROLLED for (size_t i = 0; i < PARTS; i++) {
        uint8x16_t shuffle = vreinterpretq_u8_u16(shuffles[i == PARTS - 1]);
        uint16x8_t windows = vreinterpretq_u16_u8(vqtbl1q_u8(vld1q_u8(group + starts[i]), shuffle));
        w.halves[0].part[i] = vreinterpretq_s32_u16(vandq_u16(windows, masks));
        w.halves[1].part[i] = vreinterpretq_s32_u16(vandq_u16(vshrq_n_u16(windows, 5), masks));
    }
    return w;
}

INLINE int32x4_t int16_dot_part(const int16_group *w, const q16_group *x, size_t i) {
    int16x8_t a = vreinterpretq_s16_s32(w->halves[0].part[i]), x_a = vld1q_s16(x->x + 8 * i);
    int16x8_t b = vreinterpretq_s16_s32(w->halves[1].part[i]), x_b = vld1q_s16(x->x + 32 + 8 * i);
    int32x4_t low =
        vmlal_s16(vmull_s16(vget_low_s16(a), vget_low_s16(x_a)), vget_low_s16(b), vget_low_s16(x_b));
    int32x4_t high = vmlal_high_s16(vmull_high_s16(a, x_a), b, x_b);
    return vpaddq_s32(low, high);
}

INLINE ivec int16_dot(const int16_group *w, const q16_group *x) {
    RETURN_PARTS(ivec, int16_dot_part(w, x, i));
}
