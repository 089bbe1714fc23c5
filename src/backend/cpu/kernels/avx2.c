/* The kernels for AVX2 alone: Haswell, Zen and later. */
#include "backend/cpu/kernels/avx2.h"

/* A tile is summed in 16-bit lanes, two for a row. vpmaddubsw cannot saturate on 2 * 64 * 127.
 *
 * With the zero point a sum of the spine's may wrap round, so each lane adds a bias, and is then eight true
 * products, at most 8 * 32 * 127. An expert's cannot, so its biases are added once for a block. */

INLINE void q8_block_finish(q8_block *x, bool expert) {
    const __m128i zero_point = _mm_set1_epi8(expert ? EXPERT_ZERO_POINT : SPINE_ZERO_POINT);
    UNROLLED for (size_t t = 0; t < BLOCK_TILES; t++) {
        __m128i offsets = _mm_maddubs_epi16(zero_point, load_128(x->x + t * TILE));
        offsets = _mm_add_epi16(offsets, _mm_srli_si128(offsets, 8));
        offsets = _mm_add_epi16(offsets, _mm_srli_si128(offsets, 4));
        if (expert) offsets = _mm_add_epi16(offsets, _mm_srli_si128(offsets, 2));
        x->tile_bias[t] = _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), offsets));
    }
}

INLINE ivec q8_block_accumulator(const q8_block *x, bool expert, const int32_t *gammas) {
    if (!expert) return (ivec){_mm256_setzero_si256(), _mm256_setzero_si256()};
    __m256i bias = _mm256_madd_epi16(load_256(x->tile_bias), load_256(gammas));
    bias = dot_words(bias, load_256(x->tile_bias + 8), load_256(gammas + 8));
    bias = _mm256_add_epi32(bias, _mm256_permute2x128_si256(bias, bias, 1));
    bias = _mm256_add_epi32(bias, _mm256_shuffle_epi32(bias, 0x4E));
    bias = _mm256_add_epi32(bias, _mm256_shuffle_epi32(bias, 0xB1));
    return (ivec){bias, bias};
}

INLINE ivec tile_dot(ivec sum, const tile_weights *w, const q8_block *x, size_t t, bool expert,
                     int32_t gamma) {
    __m256i low = _mm256_set1_epi32(expert ? 0 : x->tile_bias[t]), high = low;
    UNROLLED for (size_t q = 0; q < 4; q++) {
        __m256i four = _mm256_set1_epi32(load_32(&x->x[t * TILE + 4 * q]));
        low = _mm256_add_epi16(low, _mm256_maddubs_epi16(w->quads[q].low, four));
        high = _mm256_add_epi16(high, _mm256_maddubs_epi16(w->quads[q].high, four));
    }
    const __m256i gammas = _mm256_set1_epi16((int16_t)gamma);
    return (ivec){dot_words(sum.low, low, gammas), dot_words(sum.high, high, gammas)};
}

INLINE __m256i dot_words(__m256i sum, __m256i a, __m256i b) {
    return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
}

#include "backend/cpu/kernels/kernel_table.h"

const cpu_kernels avx2_kernels = KERNEL_TABLE("AVX2");
