/* The fast floating-point kernels, written once over vector.h and compiled for each instruction set. */
#pragma once

#include <math.h>

#include "backend/cpu/kernels/vector.h"

enum { PREFETCH_BYTES = 2048 }; /* how far ahead of a stream of weights to ask for it */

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

/* The stages that join `count` runs of `span` values: one for 2 runs, two for 4. */
INLINE void hadamard_stages(float *x, int n, size_t span, int count) {
    for (float *run = x; run < x + n; run += count * span)
        for (float *p = run; p < run + span; p += LANES) {
            vec v[4];
            UNROLLED for (int i = 0; i < count; i += 2) {
                vec a = vec_load(p + i * span), b = vec_load(p + (i + 1) * span);
                v[i] = vec_add(a, b);
                v[i + 1] = vec_sub(a, b);
            }
            UNROLLED for (int i = 0; i < 2; i++) {
                vec_store(p + i * span, count == 2 ? v[i] : vec_add(v[i], v[i + 2]));
                if (count == 4) vec_store(p + (i + 2) * span, vec_sub(v[i], v[i + 2]));
            }
        }
}

static void fast_hadamard(float *x, int n) {
    int block = hadamard_block(n), span = LANES;
    vec scale = vec_splat(1 / sqrtf((float)block));
    for (int i = 0; i < n; i += LANES) vec_store(x + i, vec_butterflies(vec_mul(vec_load(x + i), scale)));
    for (; 4 * span <= block; span *= 4) hadamard_stages(x, n, span, 4);
    if (span < block) hadamard_stages(x, n, span, 2);
}

/* Plain matrices. Each result is LANES running sums along the row, which vec_sum then adds. */

INLINE void plain_step(vec sums[2][PLAIN_ROWS], const char *const w[2], float_type type, const char *x,
                       size_t x_bytes, int rows, int column, int left) {
    vec a = load_up_to(w[0] + column * float_bytes(type), type, left);
    vec b = load_up_to(w[1] + column * float_bytes(type), type, left);
    UNROLLED for (int r = 0; r < rows; r++) {
        vec input = vec_load((const float *)(x + r * x_bytes) + column);
        sums[0][r] = vec_fma(a, input, sums[0][r]);
        sums[1][r] = vec_fma(b, input, sums[1][r]);
    }
}

/* `rows` rows of activations from `row` on, with the whole slice. The matrix is taken as two streams, one
 * from each half, which meet in the middle row if the count is odd. */
INLINE void plain_rows(const slice *s, float_type type, int row, int rows) {
    int cols = s->w->cols, half = s->count / 2;
    size_t row_bytes = cols * float_bytes(type);
    const char *x = s->x + row * s->x_bytes, *first = (const char *)s->w->plain.data + s->first * row_bytes;
    for (int i = 0; i < s->count - half; i++) {
        const char *w[2] = {first + i * row_bytes, first + (half + i) * row_bytes};
        vec sums[2][PLAIN_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) sums[0][r] = sums[1][r] = vec_splat(0);
        int column = 0;
        for (; column + LANES <= cols; column += LANES) {
            if (rows == 1) __builtin_prefetch(w[0] + column * float_bytes(type) + PREFETCH_BYTES);
            if (rows == 1) __builtin_prefetch(w[1] + column * float_bytes(type) + PREFETCH_BYTES);
            plain_step(sums, w, type, x, s->x_bytes, rows, column, LANES);
        }
        if (column < cols) plain_step(sums, w, type, x, s->x_bytes, rows, column, cols - column);
        UNROLLED for (int r = 0; r < rows; r++) {
            float *y = s->y + (row + r) * s->y_stride;
            y[i] = vec_sum(sums[0][r]);
            y[half + i] = vec_sum(sums[1][r]);
        }
    }
}

INLINE void multiply_plain(const slice *s, float_type type) {
    int row = 0;
    for (; row + PLAIN_ROWS <= s->rows; row += PLAIN_ROWS) plain_rows(s, type, row, PLAIN_ROWS);
    for (; row < s->rows; row++) plain_rows(s, type, row, 1);
}

static void multiply_f32(const slice *s) {
    multiply_plain(s, FLOAT_F32);
}

static void multiply_f16(const slice *s) {
    multiply_plain(s, FLOAT_F16);
}

static void multiply_bf16(const slice *s) {
    multiply_plain(s, FLOAT_BF16);
}

/* Attention. A head's part of a page is FP16 keys [padded dim][PAGE_TOKENS], then values
 * [PAGE_TOKENS][padded dim]. So a lane holds one token's score or one dimension's sum, and whatever a free
 * slot holds stays in its own lane. Pages are folded into a running softmax, one by one from the first. */

enum { QUERY_BLOCK = 4 };

typedef struct running_softmax {
    float sum[MAX_HEAD_DIM];    /* of weight * value */
    float weights[PAGE_TOKENS]; /* of the page in hand */
    float totals[LANES];        /* of weights */
    _Alignas(64) float best;    /* the score whose weight is 1 */
} running_softmax;

_Static_assert(sizeof(running_softmax[ATTENTION_ROWS][ATTENTION_HEADS]) <= KERNEL_SCRATCH,
               "too little scratch");

static f16 cache_number(float x) {
    const float largest = 65504;
    return f16_from_float(isfinite(x) ? MAX(MIN(x, largest), -largest) : x);
}

static void fast_cache(void *part, int slot, const float *key, const float *value, int dim) {
    size_t padded = (size_t)ROUND_UP(dim, LANES);
    f16 *keys = part, *values = keys + padded * (PAGE_TOKENS + slot);
    for (int i = 0; i < dim; i++) {
        keys[i * PAGE_TOKENS + slot] = cache_number(key[i]);
        values[i] = cache_number(value[i]);
    }
}

/* out[q][i] += a[q][k] * b[k][i] for each k below `depth` in turn, with q < queries and i < vecs * LANES. */
INLINE void accumulate(float *out, const float *a, size_t a_stride, int queries, const f16 *b,
                       size_t b_stride, int vecs, int depth) {
    const size_t out_stride = sizeof(running_softmax) / sizeof(float);
    vec sums[QUERY_BLOCK][ATTENTION_VECS];
    UNROLLED for (int q = 0; q < queries; q++) {
        UNROLLED for (int v = 0; v < vecs; v++) sums[q][v] =
            vec_load(out + q * out_stride + (size_t)v * LANES);
    }
    for (int k = 0; k < depth; k++, b += b_stride) {
        UNROLLED for (int v = 0; v < vecs; v++) {
            vec cached = vec_load_f16(b + (size_t)v * LANES);
            UNROLLED for (int q = 0; q < queries; q++) sums[q][v] =
                vec_fma(vec_splat(a[q * a_stride + k]), cached, sums[q][v]);
        }
    }
    UNROLLED for (int q = 0; q < queries; q++) {
        UNROLLED for (int v = 0; v < vecs; v++)
            vec_store(out + q * out_stride + (size_t)v * LANES, sums[q][v]);
    }
}

/* The same for every i below the padded `width`. */
INLINE void accumulate_all(float *out, const float *a, size_t a_stride, int queries, const f16 *b,
                           size_t b_stride, int width, int depth) {
    int i = 0;
    for (; i + ATTENTION_VECS * LANES <= width; i += ATTENTION_VECS * LANES)
        accumulate(out + i, a, a_stride, queries, b + i, b_stride, ATTENTION_VECS, depth);
    for (; i < width; i += LANES) accumulate(out + i, a, a_stride, queries, b + i, b_stride, 1, depth);
}

/* Turns the scores of a page's first `count` tokens into weights, and rescales the sums if one is a new best.
 */
static void softmax_advance(running_softmax *s, int count, int dim) {
    float tops[LANES], best = s->best;
    vec top = vec_splat(best);
    for (int t = count; t < PAGE_TOKENS; t++) s->weights[t] = -INFINITY;
    for (int t = 0; t < PAGE_TOKENS; t += LANES) top = vec_max(top, vec_load(s->weights + t));
    vec_store(tops, top);
    for (int i = 0; i < LANES; i++) best = MAX(best, tops[i]);

    vec totals = vec_load(s->totals);
    if (best != s->best) {
        vec shrink = vec_exp(vec_splat(s->best - best));
        for (int i = 0; i < dim; i += LANES) vec_store(s->sum + i, vec_mul(vec_load(s->sum + i), shrink));
        totals = vec_mul(totals, shrink);
        s->best = best;
    }
    for (int t = 0; t < PAGE_TOKENS; t += LANES) {
        vec weight = vec_exp(vec_sub(vec_load(s->weights + t), vec_splat(best)));
        vec_store(s->weights + t, weight);
        totals = vec_add(totals, weight);
    }
    vec_store(s->totals, totals);
}

INLINE void attend_page(running_softmax *s, const float *query, int queries, const f16 *keys, int count,
                        int dim) {
    int padded = ROUND_UP(dim, LANES);
    const f16 *values = keys + (size_t)padded * PAGE_TOKENS;
    for (int q = 0; q < queries; q++) memset(s[q].weights, 0, sizeof s[q].weights);
    accumulate_all(s->weights, query, dim, queries, keys, PAGE_TOKENS, count, dim);
    for (int q = 0; q < queries; q++) softmax_advance(&s[q], count, dim);
    accumulate_all(s->sum, s->weights, sizeof *s / sizeof(float), queries, values, padded, padded, count);
}

static void fast_attend(const attention_job *job) {
    running_softmax *all = job->scratch;
    int dim = job->dim, heads = job->heads;
    for (int i = 0; i < job->rows * heads; i++) all[i] = (running_softmax){.best = -INFINITY};

    for (int start = 0; start < job->position + job->rows; start += PAGE_TOKENS) {
        const f16 *keys = (const f16 *)(job->blocks[job->pages[start / PAGE_TOKENS]] + job->offset);
        for (int r = MAX(start - job->position, 0); r < job->rows; r++) {
            int count = MIN(job->position + r + 1 - start, PAGE_TOKENS);
            for (int h = 0; h < heads; h += QUERY_BLOCK) {
                running_softmax *s = &all[r * heads + h];
                const float *query = job->queries + r * job->stride + (size_t)h * dim;
                switch (heads - h) {
                case 1: attend_page(s, query, 1, keys, count, dim); break;
                case 2: attend_page(s, query, 2, keys, count, dim); break;
                case 3: attend_page(s, query, 3, keys, count, dim); break;
                default: attend_page(s, query, QUERY_BLOCK, keys, count, dim);
                }
            }
        }
    }
    for (int i = 0; i < job->rows * heads; i++) {
        float *out = job->queries + i / heads * job->stride + (size_t)(i % heads) * dim;
        float share = 1 / vec_sum(vec_load(all[i].totals));
        for (int j = 0; j < dim; j++) out[j] = all[i].sum[j] * share;
    }
}

/* DeltaNet. Value dimensions do not meet, so the state is cut into strips [key_dim][DELTA_STRIP] that stay in
 * the first-level cache while all the rows pass. */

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

#define FLOAT_KERNELS                                                                                        \
    .dot = fast_dot, .gate = fast_gate, .weigh = fast_weigh, .hadamard = fast_hadamard,                      \
    .plain = {[FLOAT_F32] = multiply_f32, [FLOAT_F16] = multiply_f16, [FLOAT_BF16] = multiply_bf16},         \
    .cache_number_bytes = sizeof(f16), .cache = fast_cache, .attend = fast_attend,                           \
    .delta_rule = fast_delta_rule
