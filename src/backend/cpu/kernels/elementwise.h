/* Kernels on one row of floats, over vector.h, and the helpers of the other floating-point kernels. */
#pragma once

#include <math.h>

#include "backend/cpu/kernels/vector.h"

/* Weights are prefetched in two stages: one line of each memory page far ahead, which fills the TLB, and then
 * every line, into the L2 cache. */
INLINE void prefetch_page(const void *address) {
    __builtin_prefetch((const char *)address + (16 << 10));
}

INLINE void prefetch_line(const void *address) {
    __builtin_prefetch((const char *)address + (4 << 10), 0, 2);
}

/* Both stages in one, for a matrix of megabytes that is read from end to end. */
INLINE void prefetch_stream(const void *address) {
    __builtin_prefetch((const char *)address + (8 << 10), 0, 2);
}

INLINE size_t float_bytes(float_type type) {
    return type == FLOAT_F32 ? sizeof(float) : sizeof(uint16_t);
}

/* F32 or F16. */
INLINE vec load_typed(const void *p, float_type type) {
    return type == FLOAT_F32 ? vec_load(p) : vec_load_f16(p);
}

/* Touches no more than n numbers; the other lanes are zero. */
INLINE vec load_up_to(const void *p, float_type type, int n) {
    if (n >= LANES) return load_typed(p, type);
    union {
        float wide[LANES];
        uint16_t narrow[LANES];
    } some = {{0}};
    memcpy(&some, p, MAX(n, 0) * float_bytes(type));
    return load_typed(&some, type);
}

INLINE void store_up_to(float *p, vec v, int n) {
    float all[LANES];
    if (n >= LANES) {
        vec_store(p, v);
    } else if (n > 0) {
        vec_store(all, v);
        memcpy(p, all, n * sizeof *p);
    }
}

/* e^x to 2e-7, as 2^n e^r with |r| <= ln(2) / 2. It is 0 from -88 down, and keeps a NaN. Adding `rounder`
 * leaves the biased exponent of 2^n in the low bits. */
INLINE vec vec_exp(vec x) {
    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    const vec rounder = vec_splat(0x1.8p23F + 127);
    x = vec_min(vec_splat(88), vec_max(vec_splat(-88), x));
    vec rounded = vec_fma(x, vec_splat(0x1.715476p0F), rounder), n = vec_sub(rounded, rounder);
    vec r = vec_fma(n, vec_splat(-0x1.7f7d1cp-20F), vec_fma(n, vec_splat(-0x1.62e4p-1F), x));
    vec sum = vec_splat(taylor[0]);
    UNROLLED for (size_t i = 1; i < COUNT_OF(taylor); i++) sum = vec_fma(sum, r, vec_splat(taylor[i]));
    return vec_mul(sum, vec_exponent(rounded));
}

/* Evaluates `call` for each vector of n numbers, with `i` its start and `left` its length. That is a constant
 * for the whole ones, which keeps their loads out of load_up_to's buffer. */
#define EACH_VEC(n, call)                                                                                    \
    do {                                                                                                     \
        int i = 0;                                                                                           \
        for (const int left = LANES; i + left <= (n); i += left) (call);                                     \
        const int left = (n) - i;                                                                            \
        if (left > 0) (call);                                                                                \
    } while (0)

INLINE vec load_floats(const float *p, int n) {
    return load_up_to(p, FLOAT_F32, n);
}

static float fast_dot(const float *a, const float *b, int n) {
    vec sum = vec_splat(0);
    EACH_VEC(n, sum = vec_fma(load_floats(a + i, left), load_floats(b + i, left), sum));
    return vec_sum(sum);
}

INLINE vec vec_mul_sigmoid(vec x, vec g) {
    return vec_div(x, vec_add(vec_splat(1), vec_exp(vec_sub(vec_splat(0), g))));
}

static void fast_mul_sigmoid(float *x, const float *g, int n) {
    EACH_VEC(n,
             store_up_to(x + i, vec_mul_sigmoid(load_floats(x + i, left), load_floats(g + i, left)), left));
}

INLINE vec vec_mul_scaled(vec x, vec w, float scale) {
    return vec_mul(vec_mul(x, w), vec_splat(scale));
}

static void fast_mul_f16(float *out, const float *x, const f16 *w, float scale, int n) {
    EACH_VEC(n,
             store_up_to(out + i,
                         vec_mul_scaled(load_floats(x + i, left), load_up_to(w + i, FLOAT_F16, left), scale),
                         left));
}

/* log2(count) butterfly stages of the fast Walsh-Hadamard transform, which join `count` runs of `span`
 * values, nearest first. The first pass also scales the values, and does the stages within a vector. */
INLINE void hadamard_pass(float *x, int n, size_t span, int count, bool first, vec scale) {
    for (float *run = x; run < x + n; run += count * span)
        for (float *p = run; p < run + span; p += LANES) {
            vec v[HADAMARD_VECS];
            UNROLLED for (int i = 0; i < count; i++) {
                v[i] = vec_load(p + i * span);
                if (first) v[i] = vec_butterflies(vec_mul(v[i], scale));
            }
            UNROLLED for (int stage = 0; stage < __builtin_ctz(count); stage++) {
                UNROLLED for (int i = 0; i < count; i++) {
                    int gap = 1 << stage;
                    if (i & gap) continue;
                    vec sum = vec_add(v[i], v[i + gap]);
                    v[i + gap] = vec_sub(v[i], v[i + gap]);
                    v[i] = sum;
                }
            }
            UNROLLED for (int i = 0; i < count; i++) vec_store(p + i * span, v[i]);
        }
}

/* A pass of as many stages as are left, or as registers hold. Returns the length of the runs that it leaves.
 */
INLINE int widest_pass(float *x, int n, int span, bool first) {
    int block = hadamard_block(n), count = MIN(block / span, HADAMARD_VECS);
    vec scale = vec_splat(first ? 1 / sqrtf((float)block) : 1);
    UNROLLED for (int stages = 0; stages <= __builtin_ctz(HADAMARD_VECS); stages++) {
        if (count == 1 << stages) hadamard_pass(x, n, span, 1 << stages, first, scale);
    }
    return span * count;
}

static void fast_hadamard(float *x, int n) {
    for (int span = widest_pass(x, n, LANES, true); span < hadamard_block(n);)
        span = widest_pass(x, n, span, false);
}
