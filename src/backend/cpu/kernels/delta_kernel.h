/* DeltaNet's recurrence, over vector.h. Value dimensions do not meet, so the state is cut into strips
 * [key_dim][DELTA_STRIP] that stay in the first-level cache while all the rows pass. */
#pragma once

#include "backend/cpu/kernels/float_kernels.h"

enum { STRIP_VECS = DELTA_STRIP / LANES };

/* The strip's transpose times k. Even and odd rows have sums of their own, which halves the chain of waits.
 */
INLINE void strip_recall(const float *strip, const float *k, int key_dim, vec out[STRIP_VECS]) {
    vec even[STRIP_VECS], odd[STRIP_VECS];
    UNROLLED for (int v = 0; v < STRIP_VECS; v++) even[v] = odd[v] = vec_splat(0);
    for (int i = 0; i < key_dim; i += 2, strip += (size_t)2 * DELTA_STRIP) {
        UNROLLED for (size_t v = 0; v < STRIP_VECS; v++) {
            even[v] = vec_fma(vec_splat(k[i]), vec_load(strip + v * LANES), even[v]);
            if (i + 1 < key_dim)
                odd[v] = vec_fma(vec_splat(k[i + 1]), vec_load(strip + DELTA_STRIP + v * LANES), odd[v]);
        }
    }
    UNROLLED for (int v = 0; v < STRIP_VECS; v++) out[v] = vec_add(even[v], odd[v]);
}

INLINE void delta_strip(const delta_job *job, float *strip, int column, int r) {
    const float *q = job->q + r * job->qkv_stride, *k = job->k + r * job->qkv_stride;
    const float *value = job->v + r * job->qkv_stride + column;
    vec keep = vec_splat(job->keep[r * job->gate_stride]), beta = vec_splat(job->beta[r * job->gate_stride]);
    int key_dim = job->key_dim, left = job->value_dim - column;
    vec delta[STRIP_VECS], out[STRIP_VECS];
    for (int i = 0; i < key_dim; i += LANES) {
        __builtin_prefetch(q + 2 * job->qkv_stride + i);
        __builtin_prefetch(k + 2 * job->qkv_stride + i);
    }
    UNROLLED for (size_t v = 0; v < STRIP_VECS; v++) {
        __builtin_prefetch(value + 2 * job->qkv_stride + v * LANES);
        __builtin_prefetch(job->out + (r + 2) * job->out_stride + column + v * LANES, 1);
    }
    strip_recall(strip, k, key_dim, delta);
    UNROLLED for (int v = 0; v < STRIP_VECS; v++) {
        vec wanted = load_up_to(value + (size_t)v * LANES, FLOAT_F32, left - v * LANES);
        delta[v] = vec_mul(beta, vec_sub(wanted, vec_mul(keep, delta[v])));
        out[v] = vec_splat(0);
    }
    for (int i = 0; i < key_dim; i++) {
        vec key = vec_splat(k[i]), query = vec_splat(q[i]);
        UNROLLED for (int v = 0; v < STRIP_VECS; v++, strip += LANES) {
            if (r == 0) __builtin_prefetch(strip + (size_t)key_dim * DELTA_STRIP, 1);
            vec memory = vec_fma(key, delta[v], vec_mul(keep, vec_load(strip)));
            vec_store(strip, memory);
            out[v] = vec_fma(query, memory, out[v]);
        }
    }
    UNROLLED for (int v = 0; v < STRIP_VECS; v++)
        store_up_to(job->out + r * job->out_stride + column + (size_t)v * LANES, out[v], left - v * LANES);
}

static void fast_delta_rule(const delta_job *job) {
    for (int column = 0; column < job->value_dim; column += DELTA_STRIP) {
        float *strip = job->state + (size_t)column * job->key_dim;
        delta_strip(job, strip, column, 0);
        for (int r = 1; r < job->rows; r++) delta_strip(job, strip, column, r);
    }
}
