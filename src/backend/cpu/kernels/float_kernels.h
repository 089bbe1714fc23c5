/* Work on single rows of floats, over vector.h, and the helpers of the other floating-point kernels. */
#pragma once

#include <math.h>

#include "backend/cpu/kernels/vector.h"

/* A stream of weights is asked for in two stages: a line of each page far ahead, which finds the page, and
 * then every line, into the second-level cache. */
INLINE void prefetch_page(const void *stream) {
    __builtin_prefetch((const char *)stream + (16 << 10));
}

INLINE void prefetch_line(const void *stream) {
    __builtin_prefetch((const char *)stream + (4 << 10), 0, 2);
}

INLINE size_t float_bytes(float_type type) {
    return type == FLOAT_F32 ? sizeof(float) : sizeof(uint16_t);
}

INLINE vec load_typed(const void *p, float_type type) {
    return type == FLOAT_F32 ? vec_load(p) : type == FLOAT_F16 ? vec_load_f16(p) : vec_load_bf16(p);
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

/* e^x to 2e-7, as 2^n e^r with |r| <= ln(2) / 2. It is 0 from -88 down, and keeps a NaN. Adding ROUNDER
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

static float fast_dot(const float *a, const float *b, int n) {
    vec sum = vec_splat(0);
    for (int i = 0; i < n; i += LANES)
        sum = vec_fma(load_up_to(a + i, FLOAT_F32, n - i), load_up_to(b + i, FLOAT_F32, n - i), sum);
    return vec_sum(sum);
}

static void fast_gate(float *x, const float *g, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec odds = vec_exp(vec_sub(vec_splat(0), load_up_to(g + i, FLOAT_F32, n - i)));
        store_up_to(x + i, vec_div(load_up_to(x + i, FLOAT_F32, n - i), vec_add(vec_splat(1), odds)), n - i);
    }
}

static void fast_weigh(float *out, const float *x, const f16 *w, float scale, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec v = vec_mul(load_up_to(x + i, FLOAT_F32, n - i), load_up_to(w + i, FLOAT_F16, n - i));
        store_up_to(out + i, vec_mul(v, vec_splat(scale)), n - i);
    }
}

/* The stages that join `count` runs of `span` values, nearest first. The first pass also scales the values,
 * and does the stages within a vector. */
INLINE void hadamard_pass(float *x, int n, size_t span, int count, bool first, vec scale) {
    for (float *run = x; run < x + n; run += count * span)
        for (float *p = run; p < run + span; p += LANES) {
            vec v[HADAMARD_VECS];
            UNROLLED for (int i = 0; i < count; i++) {
                v[i] = vec_load(p + i * span);
                if (first) v[i] = vec_butterflies(vec_mul(v[i], scale));
            }
            UNROLLED for (int gap = 1; gap < count; gap *= 2) {
                UNROLLED for (int i = 0; i < count; i++) {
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
    UNROLLED for (int constant = HADAMARD_VECS; constant > 0; constant /= 2) {
        if (count == constant) hadamard_pass(x, n, span, constant, first, scale);
    }
    return span * count;
}

static void fast_hadamard(float *x, int n) {
    for (int span = widest_pass(x, n, LANES, true); span < hadamard_block(n);)
        span = widest_pass(x, n, span, false);
}
