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

/* An expert's keys are a pair for each row: its second step's, and then its first step's. A key is even, and
 * twice the index of its entry. The 32 keys are followed by 32 mirrors: 2 * EXPERT_REACH where the first
 * weight is negated, and otherwise 0. */
enum { MIRRORS = 32 };

/* One step of four rows. Inserting each entry straight from memory beats a gather. */
INLINE __m128i expert_four_rows(const uint16_t *table, const uint16_t *key) {
    __m128i v = _mm_cvtsi32_si128(load_32(table + key[0]));
    v = _mm_insert_epi32(v, load_32(table + key[2]), 1);
    v = _mm_insert_epi32(v, load_32(table + key[4]), 2);
    return _mm_insert_epi32(v, load_32(table + key[6]), 3);
}

INLINE __m256i expert_eight_rows(const uint32_t *table, const uint16_t *key) {
    const uint16_t *halves = (const uint16_t *)table;
    return _mm256_set_m128i(expert_four_rows(halves, key + 8), expert_four_rows(halves, key));
}
