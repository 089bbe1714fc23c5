/* What the x86 kernels share. It needs AVX2. */
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

/* Adds lanes 4 apart, then 2 and 1. */
static inline float sum_of_eight(__m256 v) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

static inline __m128i load_128(const void *p) {
    return _mm_loadu_si128(p);
}

static inline __m256i load_256(const void *p) {
    return _mm256_loadu_si256(p);
}

static inline int32_t load_32(const void *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return word;
}

/* For row r of an expert's tile, the bytes 3r to 3r + 3 of its ring, as a number. A byte's address is its
 * place in the ring with the lowest bit flipped, since the words are little-endian. */
#define EXPERT_ROW_BYTES(r) (3 * (r) + 3) % 48 ^ 1, (3 * (r) + 2) ^ 1, (3 * (r) + 1) ^ 1, (3 * (r)) ^ 1
#define EXPERT_FOUR_ROWS(r)                                                                                  \
    EXPERT_ROW_BYTES(r), EXPERT_ROW_BYTES((r) + 1), EXPERT_ROW_BYTES((r) + 2), EXPERT_ROW_BYTES((r) + 3)
