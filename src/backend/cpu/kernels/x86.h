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

/* The table's entries for both steps of some rows. */
typedef struct expert_entries {
    __m256i first, second;
} expert_entries;

/* Inserting each entry straight from memory beats a gather. */
INLINE void expert_four_rows(const uint16_t *table, const uint16_t *keys, __m128i *first, __m128i *second) {
    uint32_t pairs[4] = {load_32(keys), load_32(keys + 2), load_32(keys + 4), load_32(keys + 6)};
    __m128i a = _mm_cvtsi32_si128(load_32(table + (pairs[0] >> 16))),
            b = _mm_cvtsi32_si128(load_32(table + (uint16_t)pairs[0]));
#define INSERT_ROW(r)                                                                                        \
    a = _mm_insert_epi32(a, load_32(table + (pairs[r] >> 16)), r),                                           \
    b = _mm_insert_epi32(b, load_32(table + (uint16_t)pairs[r]), r)
    INSERT_ROW(1), INSERT_ROW(2), INSERT_ROW(3);
#undef INSERT_ROW
    *first = a;
    *second = b;
}

INLINE expert_entries expert_eight_rows(const uint32_t *table, const uint16_t *keys) {
    __m128i first[2], second[2];
    expert_four_rows((const uint16_t *)table, keys, &first[0], &second[0]);
    expert_four_rows((const uint16_t *)table, keys + 8, &first[1], &second[1]);
    return (expert_entries){_mm256_set_m128i(first[1], first[0]), _mm256_set_m128i(second[1], second[0])};
}
