/* The kernels for AVX2 with AVX-VNNI: Alder Lake and Intel's later processors that lack AVX-512. */
#include "backend/cpu/kernels/avx2.h"

INLINE __m256i dot_words(__m256i sum, __m256i a, __m256i b) {
    return _mm256_dpwssd_epi32(sum, a, b);
}

INLINE void q8_block_finish(q8_block *x, bool expert) {
    x->bias = 0;
    for (size_t t = 0; t < BLOCK_TILES; t++) {
        __m128i eights = _mm_sad_epu8(_mm_xor_si128(load_128(x->x + t * TILE), _mm_set1_epi8(INT8_MIN)),
                                      _mm_setzero_si128());
        int32_t unsigned_sum = _mm_cvtsi128_si32(eights) + _mm_extract_epi32(eights, 2);
        x->tile_bias[t] = (TILE * 128 - unsigned_sum) * (expert ? EXPERT_ZERO_POINT : SPINE_ZERO_POINT);
        x->bias += x->tile_bias[t];
    }
}

INLINE ivec q8_block_accumulator(const q8_block *x, bool expert, const int32_t *gammas) {
    (void)gammas;
    __m256i bias = _mm256_set1_epi32(expert ? 0 : x->bias);
    return (ivec){bias, bias};
}

/* An expert's tile sums to at most 16 * 7 * 127, so the low half of a lane holds it, and one more instruction
 * multiplies it by its gamma and adds it. */
INLINE ivec tile_dot(ivec sum, const tile_weights *w, const q8_block *x, size_t t, bool expert,
                     int32_t gamma) {
    const __m256i bias = _mm256_set1_epi32(x->tile_bias[t]), gammas = _mm256_set1_epi32(gamma);
    ivec dot = expert ? (ivec){bias, bias} : sum;
    UNROLLED for (size_t q = 0; q < 4; q++) {
        __m256i four = _mm256_set1_epi32(load_32(&x->x[t * TILE + 4 * q]));
        dot.low = _mm256_dpbusd_epi32(dot.low, w->quads[q].low, four);
        dot.high = _mm256_dpbusd_epi32(dot.high, w->quads[q].high, four);
    }
    return expert ? (ivec){dot_words(sum.low, dot.low, gammas), dot_words(sum.high, dot.high, gammas)} : dot;
}

#include "backend/cpu/kernels/kernel_table.h"

const cpu_kernels avx_vnni_kernels = KERNEL_TABLE("AVX-VNNI");
