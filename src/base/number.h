/* Small arithmetic that host code and GPU kernels share: 16-bit floats and a counter-based generator. */
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define SHARED_INLINE static inline __host__ __device__
#else
#define SHARED_INLINE static inline
#endif

#undef MIN
#undef MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

typedef uint16_t f16;  /* the bits of an IEEE half */
typedef uint16_t bf16; /* the top half of a float */

SHARED_INLINE float float_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

SHARED_INLINE uint32_t float_to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

SHARED_INLINE float bf16_to_float(bf16 x) {
    return float_from_bits((uint32_t)x << 16);
}

/* Rounds a finite value to nearest, ties to even. */
SHARED_INLINE bf16 bf16_from_float(float x) {
    uint32_t bits = float_to_bits(x);
    return (bf16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

SHARED_INLINE float f16_to_float(f16 x) {
    uint32_t sign = (uint32_t)(x & 0x8000) << 16, rest = (uint32_t)(x & 0x7FFF) << 13;
    if ((x & 0x7C00) == 0x7C00) return float_from_bits(sign | 0x7F800000 | rest);
    if ((x & 0x7C00) == 0) return float_from_bits(sign | float_to_bits((float)(x & 0x3FF) * 0x1p-24F));
    return float_from_bits(sign | (rest + ((127U - 15) << 23)));
}

/* Rounds to nearest, ties to even. */
SHARED_INLINE f16 f16_from_float(float x) {
    uint32_t bits = float_to_bits(x), sign = bits >> 16 & 0x8000, rest = bits & 0x7FFFFFFF;
    if (rest > 0x7F800000) return (f16)(sign | 0x7E00);
    if (rest >= 0x477FF000) return (f16)(sign | 0x7C00);
    if (rest < 0x38800000) return (f16)(sign | (float_to_bits(float_from_bits(rest) + 0.5F) & 0x7FF));
    return (f16)(sign | (rest - ((127U - 15) << 23) + 0xFFF + (rest >> 13 & 1)) >> 13);
}

/* Word `index` of the SplitMix64 stream that `seed` names. */
SHARED_INLINE uint64_t random_word(uint64_t seed, uint64_t index) {
    uint64_t x = seed + (index + 1) * 0x9E3779B97F4A7C15U;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return x ^ x >> 31;
}

/* A word as a number strictly between 0 and 1. */
SHARED_INLINE float random_unit(uint64_t word) {
    return ((float)(uint32_t)(word >> 41) + 0.5F) * 0x1p-23F;
}
