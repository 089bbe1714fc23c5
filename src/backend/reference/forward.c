/* The forward pass in plain FP32, written to be read from top to bottom. Every other back end is tested
 * against it. decoder.c calls begin, embed, run for each sublayer, and logits.
 *
 * T is the step's rows, which are tokens of any mix of sequences, and C is the hidden size. */
#include <stdlib.h>

#include "backend/reference/model.h"

/* y[T][w->rows] = x[T][w->cols] w^T */
static void linear(const reference *m, float *y, const float *x, const matrix *w) {
    ref_matmul(&m->scratch, y, x, w, m->step->rows);
}

/* ---- Embedding ---- */

void reference_begin(backend *b, const step *s) {
    reference *m = reference_of(b);
    m->step = s;
    m->decoder = step_decoder(b, s);
    m->span_count = s->span_count;
    memcpy(m->spans, s->spans, s->span_count * sizeof *s->spans);
    row_info *row = m->rows;
    for (const step_span *span = s->spans; span < s->spans + s->span_count; span++)
        for (int i = 0; i < span->rows; i++, row++) {
            const int32_t token = s->chained ? m->results[row - m->rows].token : s->tokens[row - m->rows];
            *row = (row_info){.span = span,
                              .position = span->position + i,
                              .token = MAX(token, 0),
                              .halts = s->chained && span_halts(span, token)};
        }
}

/* residual[T][C] = each token's embedding, or the one that the vision tower made for its row. */
void reference_embed(backend *b) {
    const reference *m = reference_of(b);
    const step *s = m->step;
    const size_t C = m->decoder->config.hidden;
    for (int t = 0; t < s->rows; t++) {
        float *x = m->residual + t * C;
        if (s->embeddings && s->embeddings[t]) {
            memcpy(x, s->embeddings[t], C * sizeof *x);
        } else {
            matrix_row(&m->decoder->embedding, m->rows[t].token, x);
            for (size_t i = 0; i < C; i++) x[i] *= m->decoder->config.embedding_scale;
        }
    }
}

/* ---- Attention ---- */

/* Normalises and rotates row t's queries or keys in place: `heads` of them, `stride` floats apart. M-RoPE
 * takes each angle from one of the row's three position ids. A draft always takes the token's position. */
static void qk_norm_rope(const reference *m, float *x, int heads, size_t stride, const float *norm, int t) {
    const model_config *c = &m->decoder->config;
    const bool m_rope = m->step->position_ids && m->decoder == m->base.weights;
    const int pairs = c->rotary_dim / 2;
    float cos_sin[MAX_HEAD_DIM];
    for (int i = 0; i < pairs; i++) {
        const int position = m_rope ? m->step->position_ids[t][c->rope_axis[i]] : m->rows[t].position;
        const float angle = (float)position * c->rope_frequency[i];
        cos_sin[i] = c->rope_gain * cosf(angle);
        cos_sin[pairs + i] = c->rope_gain * sinf(angle);
    }
    for (int h = 0; h < heads; h++, x += stride) {
        if (norm) ref_rms_norm(x, x, norm, c->norm_eps, 1, c->head_dim);
        ref_rope(x, cos_sin, pairs);
    }
}

/* One token's [keys, values][kv_heads][head_dim] in one layer. */
static float *kv_cache_at(const reference *m, const sublayer *s, const step_span *span, int position) {
    const model_config *c = &m->decoder->config;
    float *page = block_at(m, BLOCK_PAGE, span->block_table[position / PAGE_TOKENS]);
    if (m->decoder != m->base.weights) page += page_floats(&m->base.weights->config);
    const size_t slot = (size_t)s->cache_index * PAGE_TOKENS + position % PAGE_TOKENS;
    return page + slot * 2 * c->kv_heads * c->head_dim;
}

/* out[T][part->rows] from normed[T][C], where `part` is attention's q, k or v. */
static void project_qkv(const reference *m, float *out, const attention_weights *w, const matrix *part) {
    const float *bias = attention_bias(w, part);
    linear(m, out, m->normed, part);
    for (int t = 0; bias && t < m->step->rows; t++)
        for (int i = 0; i < part->rows; i++) *out++ += bias[i];
}

/* Makes every row's keys and values from normed[T][C], and caches them. */
static void write_kv_cache(const reference *m, const sublayer *s) {
    const model_config *c = &m->decoder->config;
    const size_t kv_width = (size_t)c->kv_heads * c->head_dim;
    project_qkv(m, m->k, &s->attention, &s->attention.k); /* [T][kv_heads][head_dim] */
    project_qkv(m, m->v, &s->attention, &s->attention.v); /* likewise */
    for (int t = 0; t < m->step->rows; t++) {
        float *cached = kv_cache_at(m, s, m->rows[t].span, m->rows[t].position);
        qk_norm_rope(m, m->k + t * kv_width, c->kv_heads, c->head_dim, s->attention.k_norm, t);
        memcpy(cached, m->k + t * kv_width, kv_width * sizeof *cached);
        memcpy(cached + kv_width, m->v + t * kv_width, kv_width * sizeof *cached);
    }
}

/* The attention mask: lists in `visible` the tokens that a row sees, and returns how many they are. */
static int list_visible(const reference *m, const sublayer *s, row_info row) {
    const attention_weights *w = &s->attention;
    const int end = w->bidirectional ? row.span->position + row.span->rows : row.position + 1;
    int count = 0;
    for (int position = 0; position < end; position++)
        if (w->window == 0 || abs(position - row.position) < w->window)
            m->visible[count++] = kv_cache_at(m, s, row.span, position);
    return count;
}

/* Grouped-query attention: branch[T][C] from normed[T][C]. */
static void attention(const reference *m, const sublayer *s) {
    const model_config *c = &m->decoder->config;
    const attention_weights *w = &s->attention;
    const size_t dim = c->head_dim, query_stride = w->gated ? 2 * dim : dim;
    const int gqa_group = c->heads / c->kv_heads;

    write_kv_cache(m, s);
    project_qkv(m, m->q, w, &w->q);       /* [T][heads][query, and its gate if it has one][head_dim] */
    float *query = m->q, *out = m->mixed; /* [T][heads][head_dim] */
    for (int t = 0; t < m->step->rows; t++) {
        qk_norm_rope(m, query, c->heads, query_stride, w->q_norm, t);
        kv_view kv = {.tokens = m->visible, .count = list_visible(m, s, m->rows[t])};
        for (int h = 0; h < c->heads; h++, query += query_stride, out += dim) {
            kv.key_offset = h / gqa_group * dim;
            kv.value_offset = kv.key_offset + c->kv_heads * dim;
            ref_attend(out, query, kv, w->scale, c->head_dim, m->scores);
            if (w->gated)
                for (size_t i = 0; i < dim; i++) out[i] *= sigmoid(query[dim + i]);
        }
    }
    linear(m, m->branch, m->mixed, &w->out);
}

/* ---- Gated DeltaNet ---- */

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

static void l2_normalize(float *x, int n, float length) {
    const float scale = length / sqrtf(ref_dot(x, x, n) + 1e-6F);
    for (int i = 0; i < n; i++) x[i] *= scale;
}

/* out[channels] = SiLU(the causal depthwise convolution that ends at x[channels]). x then joins
 * history[CONV_TAPS - 1][channels]. */
static void causal_conv(float *out, float *history, const float *x, const float *taps, size_t channels) {
    for (size_t i = 0; i < channels; i++, taps += CONV_TAPS) {
        float sum = 0;
        for (int k = 0; k < CONV_TAPS - 1; k++) sum += taps[k] * history[k * channels + i];
        out[i] = silu(sum + taps[CONV_TAPS - 1] * x[i]);
    }
    memmove(history, history + channels, (CONV_TAPS - 2) * channels * sizeof *x);
    memcpy(history + (CONV_TAPS - 2) * channels, x, channels * sizeof *x);
}

/* Advances one layer's state by one token, whose projections are qkv[channels], a[value_heads] and
 * b[value_heads]. Writes out[value_heads][value_dim]. */
static void deltanet_token(const reference *m, const deltanet_weights *w, float *out, float *state,
                           const float *qkv, const float *a, const float *b) {
    const model_config *c = &m->decoder->config;
    const size_t channels = conv_channels(c), key_dim = c->key_dim, value_dim = c->value_dim;
    float *q = m->convolved;               /* [key_heads][key_dim] */
    float *k = q + c->key_heads * key_dim; /* likewise */
    float *v = k + c->key_heads * key_dim; /* [value_heads][value_dim] */
    causal_conv(m->convolved, state, qkv, w->conv, channels);
    for (int h = 0; h < c->key_heads; h++) {
        l2_normalize(q + h * key_dim, c->key_dim, 1 / sqrtf((float)key_dim));
        l2_normalize(k + h * key_dim, c->key_dim, 1);
    }
    float *recurrent = state + (CONV_TAPS - 1) * channels; /* [value_heads][value_dim][key_dim] */
    for (int h = 0; h < c->value_heads; h++) {
        const size_t key_head = h / (c->value_heads / c->key_heads);
        const float alpha = expf(w->decay[h] * softplus(a[h] + w->dt_bias[h])), beta = sigmoid(b[h]);
        ref_delta_rule(out + h * value_dim, recurrent + h * value_dim * key_dim, q + key_head * key_dim,
                       k + key_head * key_dim, v + h * value_dim, alpha, beta, c->key_dim, c->value_dim);
    }
}

/* One layer's state as it is before a span. */
static float *state_before(const reference *m, const sublayer *s, const step_span *span) {
    const size_t floats = layer_state_floats(&m->decoder->config);
    float *state = block_at(m, BLOCK_STATE, span->state) + s->cache_index * floats;
    return span->position == 0 ? memset(state, 0, floats * sizeof *state) : state;
}

static float *replay_records_of(const reference *m, const sublayer *s) {
    return m->replay_records +
           replay_record_floats(&m->decoder->config) * m->base.max_verify_rows * s->cache_index;
}

/* branch[T][C] from normed[T][C]. A span of draft tokens runs on a copy of its state, and records its
 * projections for reference_commit. */
static void deltanet(const reference *m, const sublayer *s) {
    const model_config *c = &m->decoder->config;
    const deltanet_weights *w = &s->deltanet;
    const size_t channels = conv_channels(c), heads = c->value_heads, width = heads * c->value_dim;
    const int T = m->step->rows;

    linear(m, m->qkv, m->normed, &w->qkv); /* [T][channels] */
    linear(m, m->z, m->normed, &w->z);     /* [T][value_heads][value_dim] */
    linear(m, m->a, m->normed, &w->a);     /* [T][value_heads] */
    linear(m, m->b, m->normed, &w->b);     /* likewise */
    float *record = replay_records_of(m, s);
    size_t t = 0;
    for (const step_span *span = m->spans; span < m->spans + m->span_count; span++) {
        float *state = state_before(m, s, span);
        if (span->verify || m->rows[t].halts)
            state = memcpy(m->spare_state, state, layer_state_floats(c) * sizeof *state);
        for (int i = 0; i < span->rows; i++, t++) {
            const float *qkv = m->qkv + t * channels, *a = m->a + t * heads, *b = m->b + t * heads;
            deltanet_token(m, w, m->mixed + t * width, state, qkv, a, b);
            if (!span->verify) continue;
            memcpy(record, qkv, channels * sizeof *qkv);
            memcpy(record + channels, a, heads * sizeof *a);
            memcpy(record + channels + heads, b, heads * sizeof *b);
            record += replay_record_floats(c);
        }
    }
    ref_rms_norm(m->mixed, m->mixed, w->norm, c->norm_eps, T * c->value_heads, c->value_dim);
    for (size_t i = 0; i < T * width; i++) m->mixed[i] *= silu(m->z[i]);
    linear(m, m->branch, m->mixed, &w->out);
}

/* ---- MLP and mixture of experts ---- */

/* y[rows][C] = down(SiLU(gate x) * up x), for x[rows][C]. */
static void swiglu_mlp(const reference *m, float *y, const float *x, const mlp_weights *w, int rows) {
    ref_matmul(&m->scratch, m->mixed, x, &w->gate, rows); /* [rows][width] */
    ref_matmul(&m->scratch, m->up, x, &w->up, rows);      /* likewise */
    for (size_t i = 0; i < (size_t)rows * w->gate.rows; i++) m->mixed[i] = silu(m->mixed[i]) * m->up[i];
    ref_matmul(&m->scratch, y, m->mixed, &w->down, rows);
}

/* out[experts] = a softmax over the k largest of logits[experts], and 0 elsewhere. The lower id wins a tie.
 */
static void top_k_softmax(float *out, const float *logits, int experts, int k) {
    bool chosen[MAX_EXPERTS] = {0};
    float max = 0, total = 0;
    memset(out, 0, experts * sizeof *out);
    for (int n = 0; n < k; n++) {
        int best = 0;
        while (chosen[best]) best++;
        for (int e = best; e < experts; e++)
            if (!chosen[e] && (logits[e] > logits[best] || isnan(logits[e]))) best = e;
        if (n == 0) max = logits[best];
        chosen[best] = true;
        out[best] = expf(logits[best] - max);
        total += out[best];
    }
    for (int e = 0; e < experts; e++)
        if (chosen[e]) out[e] /= total;
}

/* branch[T][C] from normed[T][C]. */
static void moe(const reference *m, const sublayer *s) {
    const model_config *c = &m->decoder->config;
    const moe_weights *w = &s->moe;
    const size_t C = c->hidden, E = c->experts;
    const int T = m->step->rows;

    linear(m, m->router_logits, m->normed, &w->router); /* [T][E] */
    for (int t = 0; t < T; t++) {
        float *logits = m->router_logits + t * E;
        if (m->router_hook.call)
            m->router_hook.call(m->router_hook.context, s->layer, m->rows[t].position, logits);
        top_k_softmax(m->expert_weights + t * E, logits, c->experts, c->active_experts);
    }

    /* Each expert gathers its rows, runs once, and scatters its weighted outputs. */
    memset(m->branch, 0, T * C * sizeof(float));
    for (size_t e = 0; e < E; e++) {
        const float *weight = m->expert_weights + e; /* row t's is weight[t * E] */
        int rows = 0;
        for (int t = 0; t < T; t++)
            if (weight[t * E] != 0) memcpy(m->expert_in + rows++ * C, m->normed + t * C, C * sizeof(float));
        swiglu_mlp(m, m->expert_out, m->expert_in, &w->experts[e], rows);
        for (int t = 0, row = 0; t < T; t++)
            if (weight[t * E] != 0)
                ref_add_scaled(m->branch + t * C, m->expert_out + row++ * C, weight[t * E], C);
    }

    if (!has_shared_expert(w)) return;
    swiglu_mlp(m, m->expert_out, m->normed, &w->shared, T);
    linear(m, m->router_logits, m->normed, &w->shared_gate); /* [T][1] */
    for (int t = 0; t < T; t++)
        ref_add_scaled(m->branch + t * C, m->expert_out + t * C, sigmoid(m->router_logits[t]), C);
}

/* ---- DFlash 2's convolution ---- */

/* y[T][C] = x[T][C], convolved over the rows of each draft block. Rows are taken from the last, so `y` may be
 * `x`. */
static void convolve_block(const reference *m, float *y, const float *x, const block_conv *w,
                           conv_side side) {
    const size_t C = m->decoder->config.hidden, groups = C / w->group;
    for (size_t t = m->step->rows; t-- > 0;) {
        const size_t taps = MIN(w->taps, m->rows[t].position - m->rows[t].span->position + 1);
        const float *base = w->base + (size_t)side * w->taps * C;                       /* [taps][C] */
        const float *dynamic = m->dynamic + (t * CONV_SIDES + side) * w->taps * groups; /* [taps][groups] */
        for (size_t c = 0; c < C; c++) {
            float sum = 0;
            for (size_t lag = 0; lag < taps; lag++)
                sum += (base[lag * C + c] + dynamic[lag * groups + c / w->group]) * x[(t - lag) * C + c];
            y[t * C + c] = sum;
        }
    }
}

/* ---- A sublayer, and the head ---- */

void reference_run(backend *b, const sublayer *s) {
    const reference *m = reference_of(b);
    const model_config *c = &m->decoder->config;
    const int T = m->step->rows;
    ref_rms_norm(m->normed, m->residual, s->norm, c->norm_eps, T, c->hidden);
    if (has_block_conv(s)) {
        linear(m, m->dynamic, m->normed, &s->conv.projection);
        convolve_block(m, m->normed, m->normed, &s->conv, CONV_INPUT);
    }
    switch (s->kind) {
    case SUBLAYER_ATTENTION: attention(m, s); break;
    case SUBLAYER_DELTANET: deltanet(m, s); break;
    case SUBLAYER_MLP: swiglu_mlp(m, m->branch, m->normed, &s->mlp, T); break;
    case SUBLAYER_MOE: moe(m, s); break;
    case SUBLAYER_KINDS: break;
    }
    if (has_block_conv(s)) convolve_block(m, m->convolved_branch, m->branch, &s->conv, CONV_OUTPUT);
    ref_add_scaled(m->residual, has_block_conv(s) ? m->convolved_branch : m->branch, s->residual_scale,
                   (size_t)T * c->hidden);
}

/* logits[outputs][vocab] and a draft's gates[outputs][rank], from the row that each output names. */
void reference_logits(backend *b) {
    const reference *m = reference_of(b);
    const weights *w = m->decoder;
    const size_t C = w->config.hidden;
    for (int i = 0; i < m->step->output_count; i++)
        ref_rms_norm(m->normed + i * C, m->residual + m->step->outputs[i].row * C, w->final_norm,
                     w->config.norm_eps, 1, w->config.hidden);
    ref_matmul(&m->scratch, m->logits, m->normed, &w->head, m->step->output_count);
    if (has_selector(m->step->draft))
        ref_matmul(&m->scratch, m->gates, m->normed, &b->draft->selector.projection, m->step->output_count);
}

/* ---- Speculative decoding ---- */

void reference_save_aux_hidden(backend *b, int index) {
    const reference *m = reference_of(b);
    const size_t C = m->decoder->config.hidden;
    for (size_t t = 0; t < (size_t)m->step->rows; t++)
        memcpy(m->aux_hidden + (t * b->draft->aux_count + index) * C, m->residual + t * C, C * sizeof(float));
}

/* Every draft layer makes its keys and values from the same projection of the target's hidden states. */
void reference_write_draft_kv(backend *b) {
    reference *m = reference_of(b);
    const draft_weights *draft = b->draft;
    const model_config *c = &draft->decoder.config;
    linear(m, m->normed, m->aux_hidden, &draft->aux_proj); /* [T][C] */
    ref_rms_norm(m->normed, m->normed, draft->context_norm, c->norm_eps, m->step->rows, c->hidden);
    m->decoder = &draft->decoder;
    for (int layer = 0; layer < c->layers; layer++) write_kv_cache(m, layer_mixer(m->decoder, layer));
    m->decoder = b->weights;
}

/* Replays the accepted tokens on the real state. The KV cache needs nothing: later steps overwrite the rest.
 */
mach_status reference_commit(backend *b, const int *accepted, mach_err *err) {
    (void)err;
    const reference *m = reference_of(b);
    const weights *w = m->decoder;
    const size_t record_floats = replay_record_floats(&w->config);
    for (const sublayer *s = w->sublayers; s < w->sublayers + w->sublayer_count; s++) {
        if (s->kind != SUBLAYER_DELTANET) continue;
        const float *records = replay_records_of(m, s);
        for (int i = 0; i < m->span_count; i++) {
            if (!m->spans[i].verify) continue;
            float *state = state_before(m, s, &m->spans[i]);
            for (int t = 0; t < accepted[i]; t++) {
                const float *qkv = records + t * record_floats, *a = qkv + conv_channels(&w->config);
                deltanet_token(m, &s->deltanet, m->mixed, state, qkv, a, a + w->config.value_heads);
            }
            records += m->spans[i].rows * record_floats;
        }
    }
    return MACH_OK;
}
