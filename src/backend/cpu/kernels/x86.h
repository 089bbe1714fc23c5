/* What the x86 kernels share. It needs AVX2. */
#pragma once

#include <immintrin.h>

#include "backend/cpu/kernels/kernels.h"

/* Adds lanes 4 apart, then 2 and 1. */
INLINE float sum_of_eight(__m256 v) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

INLINE __m128i load_128(const void *p) {
    return _mm_loadu_si128(p);
}

INLINE __m256i load_256(const void *p) {
    return _mm256_loadu_si256(p);
}

INLINE int32_t load_32(const void *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return word;
}

/* The expanded spine's GEMV waits for memory. Prefetching nearly doubles its speed on Golden Cove, but costs
 * a fifth of it on Zen 4, whose own prefetcher keeps up. */
INLINE bool gemv_needs_prefetch(void) {
    return !__builtin_cpu_is("amd");
}

/* expert_hash writes two 16-bit numbers for each row, its second step's and then its first's, in two arrays:
 *
 *     SIGNS      whether the step's first weight is negated, in the instruction set's own form
 *     ENTRIES    the hash less its sign bit. That is even, and so is twice an index in expert_nibbles
 */
enum { SIGNS = 0, ENTRIES = 32 };

/* One step of four rows. Inserting each entry straight from memory beats a gather. */
INLINE __m128i expert_four_rows(const uint16_t *table, const uint16_t *index) {
    __m128i v = _mm_cvtsi32_si128(load_32(table + index[0]));
    v = _mm_insert_epi32(v, load_32(table + index[2]), 1);
    v = _mm_insert_epi32(v, load_32(table + index[4]), 2);
    return _mm_insert_epi32(v, load_32(table + index[6]), 3);
}

INLINE __m256i expert_eight_rows(const uint32_t *table, const uint16_t *index) {
    const uint16_t *halves = (const uint16_t *)table;
    return _mm256_set_m128i(expert_four_rows(halves, index + 8), expert_four_rows(halves, index));
}
