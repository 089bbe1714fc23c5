/* vector.h for AVX-512, with VNNI and VBMI: Ice Lake, Zen 4 and later. */
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/x86.h"

typedef __m512 vec;
typedef __m512i ivec;

/* Sixteen registers: the two planes of lattice_tables. */
typedef struct spine_table {
    ivec planes[SPINE_WIDTH][SPINE_ENTRIES / 64];
} spine_table;

enum { PLAIN_ROWS = 6, PLAIN_WEIGHT_ROWS = 4, MICROTILE_ROWS = 8, MICROTILE_STRIPS = 2 };
enum { FUSED_SPINE_ROWS = 8, FUSED_EXPERT_ROWS = 16 };
enum { INT16_DOT_ROWS = 6, HADAMARD_VECS = 16, ATTENTION_VECS = 4 };
#define FUSED_EXPANDED_ROWS 8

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

INLINE vec vec_load_bf16(const bf16 *p, bool odd) {
    ivec pairs = _mm512_loadu_si512(p);
    return _mm512_castsi512_ps(odd ? _mm512_and_si512(pairs, _mm512_set1_epi32(~0xFFFF))
                                   : _mm512_slli_epi32(pairs, 16));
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

/* The spine needs no gather. A vector holds 64 steps, four from each row, and gives two quads: their first
 * weights and their second weights. */

INLINE spine_table spine_table_of(const lattice_tables *tables) {
    spine_table table;
    UNROLLED for (size_t i = 0; i < SPINE_ENTRIES / 64; i++) {
        table.planes[0][i] = load_512(tables->spine_planes[0] + 64 * i);
        table.planes[1][i] = load_512(tables->spine_planes[1] + 64 * i);
    }
    return table;
}

/* Step t's state is bytes t and t + 1 of the ring. A row's lane takes its steps t and t + 2. */
#define SPINE_STATE(t) ((t) + 1) % 128 ^ 1, (t) ^ 1
#define SPINE_ROW(r, t) SPINE_STATE(8 * (r) + (t)), SPINE_STATE(8 * (r) + (t) + 2)
#define SPINE_FOUR_ROWS(r, t)                                                                                \
    SPINE_ROW(r, t), SPINE_ROW((r) + 1, t), SPINE_ROW((r) + 2, t), SPINE_ROW((r) + 3, t)
#define SPINE_STEPS(t)                                                                                       \
    {SPINE_FOUR_ROWS(0, t), SPINE_FOUR_ROWS(4, t), SPINE_FOUR_ROWS(8, t), SPINE_FOUR_ROWS(12, t)}

/* The indices of 64 steps are the high bytes of their hashes, and then the low bytes. */
INLINE void spine_hash(const uint16_t *tile, uint16_t *indices) {
    static _Alignas(64)
        const uint8_t states[4][64] = {SPINE_STEPS(0), SPINE_STEPS(1), SPINE_STEPS(4), SPINE_STEPS(5)};
    const ivec swap = _mm512_set4_epi32(0x0E0F0C0D, 0x0A0B0809, 0x06070405, 0x02030001);
    const __mmask64 even_bytes = 0x5555555555555555;
    ivec front = load_512(tile), back = load_512(tile + SPINE_WORDS / 2);
    UNROLLED for (size_t q = 0; q < 4; q += 2) {
        ivec even = hash(_mm512_permutex2var_epi8(front, load_512(states[q]), back));
        ivec odd = hash(_mm512_permutex2var_epi8(front, load_512(states[q + 1]), back));
        _mm512_store_si512(indices + 32 * q, _mm512_mask_shuffle_epi8(odd, even_bytes, even, swap));
        _mm512_store_si512(indices + 32 * (q + 1), _mm512_mask_shuffle_epi8(even, ~even_bytes, odd, swap));
    }
}

/* Bits 6 and 7 of a hash choose a quarter of the plane, and bits 8 to 14 the byte. A masked permute leaves
 * the other lanes' indices in place, so four in a row need no blend. */
INLINE tile_weights spine_look_up(const spine_table *table, const uint16_t *indices) {
    const ivec quarter = _mm512_set1_epi8(64), three_quarters = _mm512_set1_epi8(-64);
    tile_weights w;
    UNROLLED for (size_t q = 0; q < 4; q += 2) {
        ivec high = load_512(indices + 32 * q), low = load_512(indices + 32 * (q + 1)), first = high,
             second = high;
        __mmask64 in[4] = {_mm512_cmplt_epu8_mask(low, quarter), _mm512_cmpge_epi8_mask(low, quarter),
                           _mm512_cmplt_epi8_mask(low, three_quarters),
                           _mm512_cmpge_epu8_mask(low, three_quarters)};
        UNROLLED for (size_t i = 0; i < 4; i++) {
            const ivec *a = &table->planes[0][2 * i], *b = &table->planes[1][2 * i];
            first = _mm512_mask2_permutex2var_epi8(a[0], first, in[i], a[1]);
            second = _mm512_mask2_permutex2var_epi8(b[0], second, in[i], b[1]);
        }
        w.quads[q] = _mm512_mask_sub_epi8(first, _mm512_movepi8_mask(high),
                                          _mm512_set1_epi8(2 * SPINE_ZERO_POINT), first);
        w.quads[q + 1] = second;
    }
    return w;
}

INLINE tile_weights spine_unpack(const uint8_t *tile) {
    enum { A_OR_B_AND_NOT_C = 0xF4 };
    const ivec six_bits = _mm512_set1_epi8(63);
    tile_weights w = {.quads[3] = _mm512_setzero_si512()};
    UNROLLED for (size_t q = 0; q < 3; q++) {
        ivec both = load_512(tile + q * sizeof(ivec));
        w.quads[q] = _mm512_and_si512(both, six_bits);
        w.quads[3] =
            _mm512_srli_epi16(_mm512_ternarylogic_epi32(w.quads[3], both, six_bits, A_OR_B_AND_NOT_C), 2);
    }
    return w;
}

INLINE ivec ivec_add_to_lane(ivec v, unsigned lane, int32_t addend) {
    return _mm512_mask_add_epi32(v, (__mmask16)(1U << lane), v, _mm512_set1_epi32(addend));
}

INLINE void expert_hash(const uint16_t *tile, uint16_t *indices) {
    static _Alignas(64) const uint8_t shuffle[64] = {EXPERT_FOUR_ROWS(0), EXPERT_FOUR_ROWS(4),
                                                     EXPERT_FOUR_ROWS(8), EXPERT_FOUR_ROWS(12)};
    ivec bytes = _mm512_maskz_loadu_epi32(0xFFF, tile),
         rows = _mm512_permutexvar_epi8(load_512(shuffle), bytes);
    ivec hashes = hash(_mm512_mask_blend_epi16(0x55555555, rows, _mm512_srli_epi32(rows, 4)));
    _mm512_store_si512(indices + SIGNS, _mm512_and_si512(_mm512_srai_epi16(hashes, 15),
                                                         _mm512_set1_epi16(2 * EXPERT_ZERO_POINT)));
    _mm512_store_si512(indices + ENTRIES, _mm512_and_si512(hashes, _mm512_set1_epi16(0x7FFF)));
}

INLINE void expert_step(const uint32_t *table, const uint16_t *index, ivec negations, ivec *quads) {
    __m256i upper = expert_eight_rows(table, index), lower = expert_eight_rows(table, index + 16);
    ivec nibbles = _mm512_inserti64x4(_mm512_castsi256_si512(upper), lower, 1), mask = _mm512_set1_epi8(15);
    quads[0] = _mm512_abs_epi8(_mm512_sub_epi8(_mm512_and_si512(nibbles, mask), negations));
    quads[1] = _mm512_and_si512(_mm512_srli_epi16(nibbles, 4), mask);
}

INLINE tile_weights expert_look_up(const uint32_t *table, const uint16_t *indices) {
    ivec negations = load_512(indices + SIGNS);
    tile_weights w;
    expert_step(table, indices + ENTRIES + 1, _mm512_srli_epi32(negations, 16), &w.quads[0]);
    expert_step(table, indices + ENTRIES, _mm512_and_si512(negations, _mm512_set1_epi32(0xFF)), &w.quads[2]);
    return w;
}

/* The even 32-bit lanes of two vectors, or their odd ones. */
INLINE ivec every_other(ivec a, ivec b, int first) {
    const ivec even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return _mm512_permutex2var_epi32(a, _mm512_add_epi32(even, _mm512_set1_epi32(first)), b);
}

/* Sums each tile's activations for its bias. For the spine it also puts the even columns of each eight before
 * the odd ones, which is the order in which spine_look_up gives the weights. */
INLINE void q8_block_finish(q8_block *x, bool expert) {
    const ivec evens_first = _mm512_set4_epi32(0x0F0D0B09, 0x0E0C0A08, 0x07050301, 0x06040200);
    ivec eights[4];
    UNROLLED for (size_t i = 0; i < 4; i++) {
        ivec bytes = load_512(x->x + 64 * i);
        eights[i] =
            _mm512_sad_epu8(_mm512_xor_si512(bytes, _mm512_set1_epi8(INT8_MIN)), _mm512_setzero_si512());
        if (!expert) _mm512_storeu_si512(x->x + 64 * i, _mm512_shuffle_epi8(bytes, evens_first));
    }
    ivec front = every_other(eights[0], eights[1], 0), back = every_other(eights[2], eights[3], 0);
    ivec unsigned_sums = _mm512_add_epi32(every_other(front, back, 0), every_other(front, back, 1));
    ivec biases = _mm512_mullo_epi32(_mm512_sub_epi32(_mm512_set1_epi32(TILE * 128), unsigned_sums),
                                     _mm512_set1_epi32(expert ? EXPERT_ZERO_POINT : SPINE_ZERO_POINT));
    _mm512_storeu_si512(x->tile_bias, biases);
    x->bias = _mm512_reduce_add_epi32(biases);
}

INLINE ivec q8_block_accumulator(const q8_block *x, bool expert, const int32_t *gammas) {
    (void)gammas;
    return _mm512_set1_epi32(expert ? 0 : x->bias);
}

/* Assembly, because from the intrinsic GCC broadcasts the four bytes with a separate instruction, and copies
 * the accumulators about. */
INLINE ivec dot_bytes(ivec sum, ivec w, const int8_t *four) {
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(w), "m"(*(const int8_t (*)[4])four));
    return sum;
}

INLINE ivec dot_words(ivec sum, ivec a, ivec b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* An expert's tile sums to at most 16 * 7 * 127, so the low half of a lane holds it, and one more instruction
 * multiplies it by its gamma and adds it. */
INLINE ivec tile_dot(ivec sum, const tile_weights *w, const q8_block *x, size_t t, bool expert,
                     int32_t gamma) {
    ivec dot = expert ? _mm512_set1_epi32(x->tile_bias[t]) : sum;
    UNROLLED for (size_t q = 0; q < 4; q++) dot = dot_bytes(dot, w->quads[q], &x->x[t * TILE + 4 * q]);
    return expert ? dot_words(sum, dot, _mm512_set1_epi32(gamma)) : dot;
}

INLINE int16_group int5_decode(const uint8_t *group) {
    static _Alignas(64)
        const uint16_t shuffle[] = {INT5_WINDOWS(0), INT5_WINDOWS(20), INT5_WINDOWS(10), INT5_WINDOWS(30)};
    const ivec masks = _mm512_broadcast_i32x4(_mm_setr_epi16(INT5_MASKS));
    ivec windows = _mm512_permutexvar_epi8(load_512(shuffle), _mm512_maskz_loadu_epi64(0x1F, group));
    return (int16_group){
        {_mm512_and_si512(windows, masks), _mm512_and_si512(_mm512_srli_epi16(windows, 5), masks)}};
}

INLINE ivec int16_dot(const int16_group *w, const q16_group *x) {
    return dot_words(_mm512_madd_epi16(w->halves[0], load_512(x->x)), w->halves[1], load_512(x->x + 32));
}

#include "backend/cpu/kernels/kernel_table.h"

const cpu_kernels avx512_kernels = KERNEL_TABLE("AVX-512");
