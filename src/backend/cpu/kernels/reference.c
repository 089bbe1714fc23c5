/* The reference kernels: plain FP32, written to be read. They are the judge of all the others. */
#include <math.h>

#include "backend/cpu/kernels/kernels.h"

/* Eight running sums round less than one, and do not wait for each other. */
static float dot(const float *a, const float *b, int n) {
    float sums[8] = {0}, total = 0;
    int i = 0;
    for (; i + 8 <= n; i += 8)
        for (int j = 0; j < 8; j++) sums[j] += a[i + j] * b[i + j];
    for (; i < n; i++) total += a[i] * b[i];
    for (int j = 0; j < 8; j++) total += sums[j];
    return total;
}

static void gate(float *x, const float *g, int n) {
    for (int i = 0; i < n; i++) x[i] /= 1 + expf(-g[i]);
}

static void weigh(float *out, const float *x, const f16 *w, float scale, int n) {
    for (int i = 0; i < n; i++) out[i] = x[i] * f16_to_float(w[i]) * scale;
}

static void multiply(const slice *s) {
    int cols = s->w->cols;
    const float *w = (const float *)s->w->plain.data + (size_t)s->first * cols;
    for (int r = 0; r < s->rows; r++) {
        const float *x = (const float *)(s->x + r * s->x_bytes);
        for (int i = 0; i < s->count; i++) s->y[r * s->y_stride + i] = dot(w + (size_t)i * cols, x, cols);
    }
}

/* Each token of a page has its key and then its value. */
static float *cached_key(void *part, int slot, int dim) {
    return (float *)part + (size_t)slot * 2 * dim;
}

static void cache(void *part, int slot, const float *key, const float *value, int dim) {
    memcpy(cached_key(part, slot, dim), key, dim * sizeof *key);
    memcpy(cached_key(part, slot, dim) + dim, value, dim * sizeof *value);
}

static const float *key_at(const attention_job *job, int position) {
    char *page = job->blocks[job->pages[position / PAGE_TOKENS]];
    return cached_key(page + job->offset, position % PAGE_TOKENS, job->dim);
}

/* query = softmax(query . keys) . values. */
static void attend_query(const attention_job *job, float *query, key_range seen) {
    float *scores = job->scratch, best = -INFINITY, total = 0;
    for (int t = seen.first; t < seen.end; t++) {
        scores[t] = dot(query, key_at(job, t), job->dim);
        best = MAX(best, scores[t]);
    }
    float sum[MAX_HEAD_DIM] = {0};
    for (int t = seen.first; t < seen.end; t++) {
        const float *value = key_at(job, t) + job->dim;
        float weight = expf(scores[t] - best);
        for (int i = 0; i < job->dim; i++) sum[i] += weight * value[i];
        total += weight;
    }
    for (int i = 0; i < job->dim; i++) query[i] = sum[i] / total;
}

static void attend(const attention_job *job) {
    for (int r = 0; r < job->rows; r++)
        for (int h = 0; h < job->heads; h++)
            attend_query(job, job->queries + r * job->stride + (size_t)h * job->dim, visible_keys(job, r));
}

/* The state is [value_dim][key_dim]: a memory that maps keys to values. For each token it fades, moves what
 * it recalls for k towards v, and answers q. */
static void delta_rule(const delta_job *job) {
    int n = job->key_dim;
    for (int r = 0; r < job->rows; r++) {
        const float *q = job->q + r * job->qkv_stride, *k = job->k + r * job->qkv_stride;
        const float *v = job->v + r * job->qkv_stride;
        float keep = job->keep[r * job->gate_stride], beta = job->beta[r * job->gate_stride];
        for (int j = 0; j < job->value_dim; j++) {
            float *memory = job->state + (size_t)j * n;
            for (int i = 0; i < n; i++) memory[i] *= keep;
            float delta = beta * (v[j] - dot(memory, k, n));
            for (int i = 0; i < n; i++) memory[i] += k[i] * delta;
            job->out[r * job->out_stride + j] = dot(memory, q, n);
        }
    }
}

const kernels reference_kernels = {
    .name = "FP32",
    .dot = dot,
    .gate = gate,
    .weigh = weigh,
    .hadamard = hadamard,
    .plain = {[FLOAT_F32] = multiply},
    .cache_number_bytes = sizeof(float),
    .cache = cache,
    .attend = attend,
    .delta_rule = delta_rule,
};
