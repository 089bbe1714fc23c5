/* vector.h for AVX2, with FMA and F16C, but for the integer dot products, which avx2.c and avx_vnni.c add. A
 * vector is two registers. */
#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/x86.h"

typedef struct vec {
    __m256 low, high;
} vec;

typedef struct ivec {
    __m256i low, high;
} ivec;

typedef const uint16_t *spine_table;

enum { PLAIN_ROWS = 4, PLAIN_WEIGHT_ROWS = 1, MICROTILE_ROWS = 8, MICROTILE_STRIPS = 1 };
enum { FUSED_SPINE_ROWS = 1, FUSED_EXPERT_ROWS = 4 };
enum { INT16_DOT_ROWS = 4, HADAMARD_VECS = 4, ATTENTION_VECS = 1 };
#define FUSED_EXPANDED_ROWS 8

#include "backend/cpu/kernels/vector.h"

INLINE vec vec_splat(float x) {
    return (vec){_mm256_set1_ps(x), _mm256_set1_ps(x)};
}

INLINE vec vec_load(const float *p) {
    return (vec){_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)};
}

INLINE vec vec_load_f16(const f16 *p) {
    return (vec){_mm256_cvtph_ps(load_128(p)), _mm256_cvtph_ps(load_128(p + 8))};
}

INLINE __m256 eight_bf16(const bf16 *p, bool odd) {
    return _mm256_castsi256_ps(odd ? _mm256_and_si256(load_256(p), _mm256_set1_epi32(~0xFFFF))
                                   : _mm256_slli_epi32(load_256(p), 16));
}

INLINE vec vec_load_bf16(const bf16 *p, bool odd) {
    return (vec){eight_bf16(p, odd), eight_bf16(p + LANES, odd)};
}

INLINE void vec_store(float *p, vec v) {
    _mm256_storeu_ps(p, v.low);
    _mm256_storeu_ps(p + 8, v.high);
}

#define BINARY(name)                                                                                         \
    INLINE vec vec_##name(vec a, vec b) {                                                                    \
        return (vec){_mm256_##name##_ps(a.low, b.low), _mm256_##name##_ps(a.high, b.high)};                  \
    }
BINARY(add)
BINARY(sub)
BINARY(mul)
BINARY(div)
BINARY(max)
BINARY(min)

INLINE vec vec_fma(vec a, vec b, vec c) {
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

INLINE vec vec_exponent(vec v) {
    return (vec){_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v.low), 23)),
                 _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v.high), 23))};
}

INLINE __m256 eight_butterflies(__m256 v) {
    v = _mm256_fmadd_ps(v, _mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1), _mm256_permute_ps(v, 0xB1));
    v = _mm256_fmadd_ps(v, _mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1), _mm256_permute_ps(v, 0x4E));
    return _mm256_fmadd_ps(v, _mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1), _mm256_permute2f128_ps(v, v, 1));
}

INLINE vec vec_butterflies(vec v) {
    __m256 a = eight_butterflies(v.low), b = eight_butterflies(v.high);
    return (vec){_mm256_add_ps(a, b), _mm256_sub_ps(a, b)};
}

INLINE float vec_sum(vec v) {
    return sum_of_eight(_mm256_add_ps(v.low, v.high));
}

INLINE vec vec_from_ivec(ivec v) {
    return (vec){_mm256_cvtepi32_ps(v.low), _mm256_cvtepi32_ps(v.high)};
}

/* Decoding hashes in vectors and then inserts each table entry straight from memory, which beats a gather. */

INLINE __m256i hash(__m256i states) {
    return _mm256_mullo_epi16(states, _mm256_add_epi16(states, _mm256_set1_epi16(1)));
}

INLINE void store_indices(uint16_t *indices, __m256i v) {
    _mm256_store_si256((__m256i *)indices, v);
}

INLINE spine_table spine_table_of(const lattice_tables *tables) {
    return tables->spine_pairs;
}

/* The even steps' states are the tile's words, and an odd step's is the low byte of one with the high byte of
 * the next. So each row has four indices among the first 64, one for each quad, and four among the rest. */
INLINE void spine_hash(const uint16_t *tile, uint16_t *indices) {
    UNROLLED for (size_t i = 0; i < SPINE_WORDS; i += 16) {
        __m256i words = load_256(tile + i), next;
        if (i + 16 < SPINE_WORDS)
            next = load_256(tile + i + 1);
        else
            next = _mm256_alignr_epi8(_mm256_set_m128i(load_128(tile), load_128(tile + i + 8)), words, 2);
        __m256i odd = _mm256_or_si256(_mm256_slli_epi16(words, 8), _mm256_srli_epi16(next, 8));
        store_indices(indices + i, _mm256_srli_epi16(hash(words), 6));
        store_indices(indices + SPINE_WORDS + i, _mm256_srli_epi16(hash(odd), 6));
    }
}

/* Loads are the limit, so one brings four indices. */
INLINE void four_indices(const uint16_t *indices, size_t *out) {
    uint64_t bits;
    memcpy(&bits, indices, sizeof bits);
    out[0] = (uint16_t)bits;
    out[1] = (uint32_t)bits >> 16;
    bits >>= 32;
    __asm__("" : "+r"(bits)); /* or the compiler starts again from all 64 bits */
    out[2] = (uint16_t)bits;
    out[3] = bits >> 16;
}

INLINE void spine_four_rows(const uint16_t *pairs, const uint16_t *indices, __m128i *quads) {
    size_t index[4];
    four_indices(indices, index);
    UNROLLED for (int q = 0; q < 4; q++) quads[q] = _mm_cvtsi32_si128(load_32(&pairs[index[q]]));
#define INSERT_STEP(i)                                                                                       \
    four_indices(indices + (size_t)((i) % 2 * SPINE_WORDS + (i) / 2 * 4), index);                            \
    UNROLLED for (int q = 0; q < 4; q++) quads[q] = _mm_insert_epi16(quads[q], pairs[index[q]], i)
    INSERT_STEP(1);
    INSERT_STEP(2);
    INSERT_STEP(3);
    INSERT_STEP(4);
    INSERT_STEP(5);
    INSERT_STEP(6);
    INSERT_STEP(7);
#undef INSERT_STEP
}

INLINE tile_weights spine_look_up(const spine_table *table, const uint16_t *indices) {
    __m128i upper[4], lower[4];
    tile_weights w;
    spine_four_rows(*table, indices, upper);
    spine_four_rows(*table, indices + 16, lower);
    UNROLLED for (int q = 0; q < 4; q++) w.quads[q].low = _mm256_set_m128i(lower[q], upper[q]);
    spine_four_rows(*table, indices + 32, upper);
    spine_four_rows(*table, indices + 48, lower);
    UNROLLED for (int q = 0; q < 4; q++) w.quads[q].high = _mm256_set_m128i(lower[q], upper[q]);
    return w;
}

/* Shifting 16-bit lanes moves no stray bit into a byte, since the low six are cleared first. */
INLINE void unpack_eight_rows(const uint8_t *bytes, __m256i *quads) {
    const __m256i six_bits = _mm256_set1_epi8(63);
    quads[3] = _mm256_setzero_si256();
    UNROLLED for (int q = 0; q < 3; q++, bytes += sizeof(ivec)) {
        __m256i both = load_256(bytes);
        quads[q] = _mm256_and_si256(both, six_bits);
        quads[3] = _mm256_srli_epi16(_mm256_or_si256(quads[3], _mm256_xor_si256(both, quads[q])), 2);
    }
}

INLINE tile_weights spine_unpack(const uint8_t *tile) {
    __m256i low[4], high[4];
    unpack_eight_rows(tile, low);
    unpack_eight_rows(tile + sizeof(__m256i), high);
    return (tile_weights){{{low[0], high[0]}, {low[1], high[1]}, {low[2], high[2]}, {low[3], high[3]}}};
}

INLINE ivec ivec_add_to_lane(ivec v, unsigned lane, int32_t addend) {
    static const int32_t one_hot[2 * LANES] = {[LANES] = -1};
    const int32_t *mask = one_hot + LANES - lane;
    __m256i all = _mm256_set1_epi32(addend);
    return (ivec){_mm256_add_epi32(v.low, _mm256_and_si256(all, load_256(mask))),
                  _mm256_add_epi32(v.high, _mm256_and_si256(all, load_256(mask + 8)))};
}

/* A sign is the high byte of a number in SIGNS, and is never 0. A load from one of these offsets brings it to
 * the byte of its step's first weight. */
enum { FIRST_STEP_SIGN = 3, SECOND_STEP_SIGN = 1 };

INLINE void expert_hash(const uint16_t *tile, uint16_t *indices) {
    const __m256i shuffle = _mm256_setr_epi8(EXPERT_FOUR_ROWS(0), EXPERT_FOUR_ROWS(0));
    __m128i start = load_128(tile), wrapped = _mm_alignr_epi8(start, load_128(tile + 16), 4);
    __m256i bytes[2] = {_mm256_set_m128i(load_128(tile + 6), start),
                        _mm256_set_m128i(wrapped, load_128(tile + 12))};
    UNROLLED for (size_t i = 0; i < 2; i++) {
        __m256i rows = _mm256_shuffle_epi8(bytes[i], shuffle);
        __m256i hashes = hash(_mm256_blend_epi16(rows, _mm256_srli_epi32(rows, 4), 0x55));
        store_indices(indices + SIGNS + 16 * i, _mm256_or_si256(hashes, _mm256_set1_epi16(0x7FFF)));
        store_indices(indices + ENTRIES + 16 * i, _mm256_and_si256(hashes, _mm256_set1_epi16(0x7FFF)));
    }
}

/* The maximum makes the signs of the other weights positive. */
INLINE void expert_step(__m256i nibbles, const char *signs, __m256i *low, __m256i *high) {
    const __m256i mask = _mm256_set1_epi8(15), least_signs = _mm256_set1_epi32(0x01010180);
    *low = _mm256_and_si256(_mm256_sign_epi8(nibbles, _mm256_max_epi8(least_signs, load_256(signs))), mask);
    *high = _mm256_and_si256(_mm256_srli_epi16(nibbles, 4), mask);
}

INLINE void expert_half_tile(const uint32_t *table, const uint16_t *indices, __m256i *quads) {
    const char *signs = (const char *)(indices + SIGNS);
    expert_step(expert_eight_rows(table, indices + ENTRIES + 1), signs + FIRST_STEP_SIGN, &quads[0],
                &quads[1]);
    expert_step(expert_eight_rows(table, indices + ENTRIES), signs + SECOND_STEP_SIGN, &quads[2], &quads[3]);
}

INLINE tile_weights expert_look_up(const uint32_t *table, const uint16_t *indices) {
    __m256i low[4], high[4];
    expert_half_tile(table, indices, low);
    expert_half_tile(table, indices + 16, high);
    return (tile_weights){{{low[0], high[0]}, {low[1], high[1]}, {low[2], high[2]}, {low[3], high[3]}}};
}

INLINE int16_group int5_decode(const uint8_t *group) {
    const __m256i masks = _mm256_setr_epi16(INT5_MASKS, INT5_MASKS);
    __m256i low = _mm256_shuffle_epi8(load_256(group), _mm256_setr_epi16(INT5_WINDOWS(0), INT5_WINDOWS(4)));
    __m256i high =
        _mm256_shuffle_epi8(load_256(group + 8), _mm256_setr_epi16(INT5_WINDOWS(2), INT5_WINDOWS(6)));
    return (int16_group){{{_mm256_and_si256(low, masks), _mm256_and_si256(high, masks)},
                          {_mm256_and_si256(_mm256_srli_epi16(low, 5), masks),
                           _mm256_and_si256(_mm256_srli_epi16(high, 5), masks)}}};
}

/* Adds to each 32-bit lane the products of its two 16-bit integers. */
INLINE __m256i dot_words(__m256i sum, __m256i a, __m256i b);

INLINE ivec int16_dot(const int16_group *w, const q16_group *x) {
    __m256i low = _mm256_madd_epi16(w->halves[0].low, load_256(x->x));
    __m256i high = _mm256_madd_epi16(w->halves[0].high, load_256(x->x + 16));
    return (ivec){dot_words(low, w->halves[1].low, load_256(x->x + 32)),
                  dot_words(high, w->halves[1].high, load_256(x->x + 48))};
}
