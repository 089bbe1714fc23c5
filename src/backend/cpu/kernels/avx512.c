/* vector.h for AVX-512, with VNNI and VBMI: Ice Lake, Zen 4 and later. */
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/x86.h"

typedef __m512 vec;
typedef __m512i ivec;

enum { PLAIN_ROWS = 6, LATTICE_ROWS = 8, ATTENTION_VECS = 4 };

#include "backend/cpu/kernels/vector.h"

INLINE vec vec_splat(float x) {
    return _mm512_set1_ps(x);
}

INLINE vec vec_load(const float *p) {
    return _mm512_loadu_ps(p);
}

INLINE vec vec_load_f16(const f16 *p) {
    return _mm512_cvtph_ps(load_256(p));
}

INLINE vec vec_load_bf16(const bf16 *p) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(p)), 16));
}

INLINE void vec_store(float *p, vec v) {
    _mm512_storeu_ps(p, v);
}

#define BINARY(name)                                                                                         \
    INLINE vec vec_##name(vec a, vec b) {                                                                    \
        return _mm512_##name##_ps(a, b);                                                                     \
    }
BINARY(add)
BINARY(sub)
BINARY(mul)
BINARY(div)
BINARY(max)
BINARY(min)

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vec vec_exponent(vec v) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v), 23));
}

/* The lanes in `upper` take partner - v, and the others partner + v. */
INLINE vec butterfly(vec v, vec partner, __mmask16 upper) {
    return _mm512_fmadd_ps(v, _mm512_mask_blend_ps(upper, vec_splat(1), vec_splat(-1)), partner);
}

INLINE vec vec_butterflies(vec v) {
    v = butterfly(v, _mm512_permute_ps(v, 0xB1), 0xAAAA);
    v = butterfly(v, _mm512_permute_ps(v, 0x4E), 0xCCCC);
    v = butterfly(v, _mm512_shuffle_f32x4(v, v, 0xB1), 0xF0F0);
    return butterfly(v, _mm512_shuffle_f32x4(v, v, 0x4E), 0xFF00);
}

INLINE float vec_sum(vec v) {
    return sum_of_eight(_mm256_add_ps(_mm512_castps512_ps256(v), _mm512_extractf32x8_ps(v, 1)));
}

INLINE vec vec_from_ivec(ivec v) {
    return _mm512_cvtepi32_ps(v);
}

INLINE ivec load_512(const void *p) {
    return _mm512_loadu_si512(p);
}

INLINE ivec hash(ivec states) {
    return _mm512_mullo_epi16(states, _mm512_add_epi16(states, _mm512_set1_epi16(1)));
}

/* The even bytes of one vector with the odd bytes of another. */
INLINE ivec weave(ivec even, ivec odd) {
    return _mm512_ternarylogic_epi32(even, odd, _mm512_set1_epi16(0xFF), 0xE4);
}

/* Step t's state is bytes t and t + 1 of the ring. Quad q of row r is steps 8r + 2q and the next. */
#define SPINE_STATE(t) ((t) + 1) % 128 ^ 1, (t) ^ 1
#define SPINE_ROW(r, q) SPINE_STATE(8 * (r) + 2 * (q)), SPINE_STATE(8 * (r) + 2 * (q) + 1)
#define SPINE_FOUR_ROWS(r, q)                                                                                \
    SPINE_ROW(r, q), SPINE_ROW((r) + 1, q), SPINE_ROW((r) + 2, q), SPINE_ROW((r) + 3, q)
#define SPINE_QUAD(q)                                                                                        \
    {SPINE_FOUR_ROWS(0, q), SPINE_FOUR_ROWS(4, q), SPINE_FOUR_ROWS(8, q), SPINE_FOUR_ROWS(12, q)}

/* Two quads make a vector of 64 steps, one in the even bytes and one in the odd. Each has two vectors of
 * keys: bits 6 to 13 of the hashes, and bits 8 to 15. */
INLINE void spine_hash(const uint16_t *tile, tile_keys *keys) {
    static _Alignas(64)
        const uint8_t states[4][64] = {SPINE_QUAD(0), SPINE_QUAD(1), SPINE_QUAD(2), SPINE_QUAD(3)};
    ivec front = load_512(tile), back = load_512(tile + SPINE_WORDS / 2);
    UNROLLED for (size_t q = 0; q < 4; q += 2) {
        ivec a = hash(_mm512_permutex2var_epi8(front, load_512(states[q]), back));
        ivec b = hash(_mm512_permutex2var_epi8(front, load_512(states[q + 1]), back));
        _mm512_storeu_si512(keys->key + 32 * q, weave(_mm512_srli_epi16(a, 6), _mm512_slli_epi16(b, 2)));
        _mm512_storeu_si512(keys->key + 32 * (q + 1), weave(_mm512_srli_epi16(a, 8), b));
    }
}

/* One of 512 bytes for each of 64 steps, with no gather: the plane is eight registers. */
INLINE ivec plane_look_up(const uint8_t *plane, ivec low_bits, __mmask64 bit7, __mmask64 bit8) {
    ivec quarters[4];
    UNROLLED for (size_t i = 0; i < 4; i++) quarters[i] =
        _mm512_permutex2var_epi8(load_512(plane + 128 * i), low_bits, load_512(plane + 128 * i + 64));
    return _mm512_mask_blend_epi8(bit8, _mm512_mask_blend_epi8(bit7, quarters[0], quarters[1]),
                                  _mm512_mask_blend_epi8(bit7, quarters[2], quarters[3]));
}

INLINE tile_weights spine_look_up(const lattice_tables *tables, const tile_keys *keys) {
    tile_weights w;
    UNROLLED for (size_t q = 0; q < 4; q += 2) {
        ivec low_bits = load_512(keys->key + 32 * q), top_bits = load_512(keys->key + 32 * (q + 1));
        __mmask64 bit7 = _mm512_movepi8_mask(low_bits), negated = _mm512_movepi8_mask(top_bits);
        __mmask64 bit8 = _mm512_test_epi8_mask(top_bits, _mm512_set1_epi8(0x40));
        ivec first = plane_look_up(tables->spine_planes[0], low_bits, bit7, bit8);
        ivec second = plane_look_up(tables->spine_planes[1], low_bits, bit7, bit8);
        first = _mm512_mask_sub_epi8(first, negated, _mm512_set1_epi8(2 * SPINE_REACH), first);
        w.quads[q] = weave(first, _mm512_slli_epi16(second, 8));
        w.quads[q + 1] = weave(_mm512_srli_epi16(first, 8), second);
    }
    return w;
}

/* A row's 32-bit lane has its second step's hash in the low half and its first step's in the high half. */
INLINE void expert_hash(const uint16_t *tile, tile_keys *keys) {
    static _Alignas(64) const uint8_t pick[64] = {EXPERT_FOUR_ROWS(0), EXPERT_FOUR_ROWS(4),
                                                  EXPERT_FOUR_ROWS(8), EXPERT_FOUR_ROWS(12)};
    ivec bytes = _mm512_inserti32x4(_mm512_zextsi256_si512(load_256(tile)), load_128(tile + 16), 2);
    ivec rows = _mm512_permutexvar_epi8(load_512(pick), bytes);
    _mm512_storeu_si512(keys->key,
                        hash(_mm512_mask_blend_epi16(0x55555555, rows, _mm512_srli_epi32(rows, 4))));
}

/* The steps whose hashes are the low halves of the lanes. An entry is even, and twice its index in the table.
 */
INLINE void expert_steps(const lattice_tables *tables, ivec hashes, ivec *quads) {
    ivec entries = _mm512_and_si512(hashes, _mm512_set1_epi32(0x7FFF)), mask = _mm512_set1_epi8(15);
    ivec nibbles = _mm512_i32gather_epi32(entries, tables->expert_nibbles, 2);
    ivec mirrors = _mm512_and_si512(_mm512_srai_epi16(hashes, 15), _mm512_set1_epi32(2 * EXPERT_REACH));
    quads[0] = _mm512_abs_epi8(_mm512_sub_epi8(_mm512_and_si512(nibbles, mask), mirrors));
    quads[1] = _mm512_and_si512(_mm512_srli_epi16(nibbles, 4), mask);
}

INLINE tile_weights expert_look_up(const lattice_tables *tables, const tile_keys *keys) {
    tile_weights w;
    expert_steps(tables, _mm512_srli_epi32(load_512(keys->key), 16), &w.quads[0]);
    expert_steps(tables, load_512(keys->key), &w.quads[2]);
    return w;
}

INLINE void block_set_biases(input_block *x, int reach) {
    x->bias = 0;
    UNROLLED for (size_t t = 0; t < BLOCK_TILES; t++) {
        __m128i lifted = _mm_xor_si128(load_128(x->x + t * TILE), _mm_set1_epi8(INT8_MIN));
        __m128i halves = _mm_sad_epu8(lifted, _mm_setzero_si128());
        x->tile_bias[t] = reach * (TILE * 128 - _mm_cvtsi128_si32(halves) - _mm_extract_epi32(halves, 2));
        x->bias += x->tile_bias[t];
    }
}

INLINE ivec block_start(const input_block *x, bool expert) {
    return _mm512_set1_epi32(expert ? 0 : x->bias);
}

/* An expert's tile sums to at most 16 * 7 * 127, so the low half of a lane holds it, and one more instruction
 * multiplies it by its wave and adds it. */
INLINE ivec tile_dot(ivec sum, const tile_weights *w, const input_block *x, int t, bool expert,
                     int16_t wave) {
    ivec dot = expert ? _mm512_set1_epi32(x->tile_bias[t]) : sum;
    UNROLLED for (int q = 0; q < 4; q++) dot =
        _mm512_dpbusd_epi32(dot, w->quads[q], _mm512_set1_epi32(load_32(&x->x[t * TILE + 4 * q])));
    return expert ? _mm512_dpwssd_epi32(sum, dot, _mm512_set1_epi32((uint16_t)wave)) : dot;
}

#include "backend/cpu/kernels/float_kernels.h"
#include "backend/cpu/kernels/lattice_kernels.h"

const kernels avx512_kernels = {.name = "AVX-512", .head = avx2_head, FLOAT_KERNELS, LATTICE_KERNELS};
