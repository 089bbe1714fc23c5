/* The gated DeltaNet sublayer. For each such layer, a state holds every value head's matrix and then the
 * convolution's history, [HISTORY][channels], oldest first. */
#include <math.h>

#include "backend/cpu/device.h"

enum { QKV, Z, A, B, DELTANET_PROJECTIONS };
enum { HISTORY = CONV_TAPS - 1 };

typedef struct deltanet_pass {
    cpu *c;
    const layer_weights *layer;
    float_rows projected[DELTANET_PROJECTIONS];
} deltanet_pass;

/* The rows of one span, and its state for this layer. */
typedef struct span_view {
    int first, rows;
    bool fresh;
    float *matrices, *history;
} span_view;

static size_t matrix_floats(const model_config *config) {
    return config->key_dim * ROUND_UP((size_t)config->value_dim, DELTA_STRIP);
}

static size_t channels(const model_config *config) {
    return (size_t)2 * config->key_heads * config->key_dim + (size_t)config->value_heads * config->value_dim;
}

static size_t layer_floats(const model_config *config) {
    return config->value_heads * matrix_floats(config) + ROUND_UP(HISTORY * channels(config), LANES);
}

size_t deltanet_state_bytes(const model_config *config) {
    return config->deltanet_layers * layer_floats(config) * sizeof(float);
}

static span_view view_span(const deltanet_pass *pass, int index) {
    const cpu *c = pass->c;
    const step_span *span = &c->step->spans[index];
    float *state = (float *)c->stores[BLOCK_STATE].blocks[span->state];
    state += pass->layer->mixer_index * layer_floats(c->config);
    return (span_view){c->span_first[index], span->rows, span->position == 0, state,
                       state + c->config->value_heads * matrix_floats(c->config)};
}

/* Replaces n channels of one row by their convolution over time, and moves their history on. */
static void convolve(float *restrict x, const float *restrict taps, float *restrict oldest,
                     float *restrict older, float *restrict old, int n) {
    _Static_assert(HISTORY == 3, "one argument for each row of history");
    for (int i = 0; i < n; i++, taps += CONV_TAPS) {
        float now = x[i];
        x[i] = taps[0] * oldest[i] + taps[1] * older[i] + taps[2] * old[i] + taps[3] * now;
        oldest[i] = older[i];
        older[i] = old[i];
        old[i] = now;
    }
}

/* One head of q, k or v over one span: convolution, SiLU, and for q and k a length. */
static void convolve_task(void *context, int task, int thread) {
    (void)thread;
    const deltanet_pass *pass = context;
    const cpu *c = pass->c;
    const model_config *config = c->config;
    int qk_heads = 2 * config->key_heads, heads = qk_heads + config->value_heads, head = task % heads;
    int n = head < qk_heads ? config->key_dim : config->value_dim;
    size_t channel = (size_t)MIN(head, qk_heads) * config->key_dim + (size_t)MAX(head - qk_heads, 0) * n;
    float length = head < config->key_heads ? 1 / sqrtf((float)n) : 1;

    span_view span = view_span(pass, task / heads);
    float *history[HISTORY];
    for (int i = 0; i < HISTORY; i++) {
        history[i] = span.history + i * channels(config) + channel;
        if (span.fresh) memset(history[i], 0, n * sizeof(float));
    }
    for (int row = span.first; row < span.first + span.rows; row++) {
        float *x = row_at(pass->projected[QKV], row) + channel;
        convolve(x, pass->layer->deltanet.conv + channel * CONV_TAPS, history[0], history[1], history[2], n);
        c->kernels->gate(x, x, n);
        if (head >= qk_heads) continue;
        float scale = length / sqrtf(c->kernels->dot(x, x, n) + 1e-6F);
        for (int i = 0; i < n; i++) x[i] *= scale;
    }
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

/* Replaces a by the share of the state that each head keeps, and b by its rate of writing. */
static void rates_task(void *context, int group, int thread) {
    (void)thread;
    const deltanet_pass *pass = context;
    const deltanet_weights *w = &pass->layer->deltanet;
    const row_group *g = &pass->c->groups[group];
    for (int row = g->first; row < g->first + g->rows; row++) {
        float *a = row_at(pass->projected[A], row), *b = row_at(pass->projected[B], row);
        for (int h = 0; h < pass->c->config->value_heads; h++) {
            a[h] = expf(w->decay[h] * softplus(a[h] + w->dt_bias[h]));
            b[h] = 1 / (1 + expf(-b[h]));
        }
    }
}

/* One value head over one span: the recurrence, its norm, and the gate SiLU(z). */
static void recur_task(void *context, int task, int thread) {
    (void)thread;
    const deltanet_pass *pass = context;
    const cpu *c = pass->c;
    const model_config *config = c->config;
    int head = task % config->value_heads, n = config->value_dim;
    size_t key_channel = (size_t)(head / (config->value_heads / config->key_heads)) * config->key_dim;
    size_t key_channels = (size_t)config->key_heads * config->key_dim, value_channel = (size_t)head * n;

    span_view span = view_span(pass, task / config->value_heads);
    const float *qkv = row_at(pass->projected[QKV], span.first);
    delta_job job = {.state = span.matrices + head * matrix_floats(config),
                     .rows = span.rows,
                     .key_dim = config->key_dim,
                     .value_dim = n,
                     .q = qkv + key_channel,
                     .k = qkv + key_channels + key_channel,
                     .v = qkv + 2 * key_channels + value_channel,
                     .keep = row_at(pass->projected[A], span.first) + head,
                     .beta = row_at(pass->projected[B], span.first) + head,
                     .out = row_at(c->mixed, span.first) + value_channel,
                     .qkv_stride = pass->projected[QKV].stride,
                     .gate_stride = pass->projected[A].stride,
                     .out_stride = c->mixed.stride};
    if (span.fresh) memset(job.state, 0, matrix_floats(config) * sizeof(float));
    c->kernels->delta_rule(&job);

    for (int row = span.first; row < span.first + span.rows; row++) {
        float *out = row_at(c->mixed, row) + value_channel,
              *z = row_at(pass->projected[Z], row) + value_channel;
        rms_norm(c, out, out, pass->layer->deltanet.norm, n);
        c->kernels->gate(z, z, n);
        for (int i = 0; i < n; i++) out[i] *= z[i];
    }
}

void cpu_deltanet(backend *b, int layer) {
    cpu *c = cpu_of(b);
    deltanet_pass pass = {.c = c, .layer = &b->weights->layers[layer]};
    const deltanet_weights *w = &pass.layer->deltanet;
    int spans = c->step->span_count, value_heads = c->config->value_heads;
    stream_normalize(c, pass.layer->mixer_norm);
    stream_project(c, (const matrix *[]){&w->qkv, &w->z, &w->a, &w->b}, DELTANET_PROJECTIONS, pass.projected);
    pool_run(c->pool, c->group_count, rates_task, &pass);
    pool_run(c->pool, spans * (2 * c->config->key_heads + value_heads), convolve_task, &pass);
    pool_run(c->pool, spans * value_heads, recur_task, &pass);
    stream_add_mixed(c, &w->out);
}
