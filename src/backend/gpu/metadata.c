/* Turns a step into what the kernels read: block tables of addresses, RoPE's cosines and sines, sampling
 * requests, and the embeddings.
 *
 * The host looks up embeddings, so that their table takes no device memory. So a chained step is encoded
 * while the one before it runs, and *held* until the host has looked up that one's results. The host also
 * computes the cosines and sines, which a GPU gets wrong for large angles. */
#include <stdlib.h>

#include "backend/gpu/backend.h"

enum { ARRAYS = 7 }; /* in step_metadata */

mach_status gpu_metadata_open(step_metadata *m, int max_rows, mach_err *err) {
    *m = (step_metadata){0};
    return gpu_schedule_open(&m->schedule, max_rows, err);
}

void gpu_metadata_close(step_metadata *m) {
    free(m->buffer.host);
    free(m->requests.host);
    gpu_schedule_close(&m->schedule);
}

/* Empties the buffer, and makes room for `bytes`. */
static mach_status reserve(gpu_backend *b, step_buffer *buffer, size_t bytes, mach_err *err) {
    size_t capacity = step_buffer_reset(buffer, bytes);
    if (capacity == 0) return MACH_OK;

    b->gpu->driver->release(b->gpu, buffer);
    free(buffer->host);
    *buffer = (step_buffer){.host = malloc(capacity)};
    if (!buffer->host) return FAIL_MEMORY(err);
    gpu_ptr at;
    TRY(gpu_alloc(b->gpu, buffer, capacity, "hold a step", &at, err));
    buffer->device = gpu_address_of(at);
    buffer->capacity = capacity;
    return MACH_OK;
}

/* Appends an array at *at, and returns it for the host to fill. */
static void *append(step_metadata *m, size_t count, size_t item_bytes, gpu_ptr *at) {
    void *array = step_buffer_alloc(&m->buffer, count, item_bytes);
    *at = gpu_ptr_of(step_buffer_address(&m->buffer, array));
    return array;
}

static void stage_spans(gpu_backend *b) {
    const step *s = b->step;
    const model_config *c = &b->decoder->weights->config;
    step_metadata *m = &b->metadata;
    int max_span_rows = 0, gqa_group = c->attention_layers ? c->heads / c->kv_heads : 1;
    for (int i = 0; i < s->span_count; i++) max_span_rows = MAX(max_span_rows, s->spans[i].rows);
    gpu_schedule_begin(&m->schedule, b->gpu, c->head_dim, gqa_group, max_span_rows, b->decoder->max_partials);

    m->host_spans = append(m, s->span_count, sizeof *m->host_spans, &m->spans);
    for (int i = 0, first = 0, replay_row = 0; i < s->span_count; first += s->spans[i++].rows) {
        const step_span *span = &s->spans[i];
        m->host_spans[i] =
            (delta_span){.state = c->deltanet_layers ? gpu_ptr_of(b->blocks[BLOCK_STATE].at[span->state]) : 0,
                         .first = first,
                         .rows = span->rows,
                         .fresh = span->position == 0,
                         .replay_row = span->verify ? replay_row : -1};
        if (span->verify) replay_row += span->rows;
        const void *block_table = step_buffer_block_table(&m->buffer, span, &b->blocks[BLOCK_PAGE]);
        gpu_schedule_span(&m->schedule, gpu_ptr_of(block_table), span->position, span->rows);
    }
    m->span_count = s->span_count;
    m->max_span_rows = max_span_rows;
    const attention_schedule *a = &m->schedule;
    m->rows[KV_PAGES] = gpu_ptr_of(step_buffer_copy(&m->buffer, a->rows, s->rows, sizeof *a->rows));
    m->tiles = gpu_ptr_of(step_buffer_copy(&m->buffer, a->tiles, a->tile_count, sizeof *a->tiles));
}

/* The same rows, for the layers that lie in the draft's ring. */
static void stage_ring_rows(gpu_backend *b) {
    const step *s = b->step;
    step_metadata *m = &b->metadata;
    attention_row *rows = append(m, s->rows, sizeof *rows, &m->rows[KV_RING]);
    memcpy(rows, m->schedule.rows, s->rows * sizeof *rows);
    for (const step_span *span = s->spans; span < s->spans + s->span_count; span++) {
        const void *table =
            step_buffer_ring_table(&m->buffer, span, &b->blocks[BLOCK_STATE], &b->model.draft.kv, s->draft);
        for (int i = 0; i < span->rows; i++) rows++->block_table = gpu_ptr_of(table);
    }
}

/* `position_ids` are M-RoPE's, for a step with images. If it is NULL, each row's own position serves. */
static gpu_ptr stage_rope_cos_sin(gpu_backend *b, const model_config *c,
                                  const int32_t (*position_ids)[ROPE_AXES]) {
    int pairs = c->rotary_dim / 2;
    gpu_ptr at = 0;
    if (pairs == 0) return at;
    float *cos_sin = append(&b->metadata, b->step->rows, c->rotary_dim * sizeof *cos_sin, &at);
    for (int row = 0; row < b->step->rows; row++, cos_sin += c->rotary_dim)
        for (int i = 0; i < pairs; i++) {
            int position = position_ids ? position_ids[row][c->rope_axis[i]]
                                        : (int)b->metadata.schedule.rows[row].position;
            float angle = (float)position * c->rope_frequency[i];
            cos_sin[i] = cosf(angle) * c->rope_gain;
            cos_sin[pairs + i] = sinf(angle) * c->rope_gain;
        }
    return at;
}

/* One workgroup draws a token, so the request says how to keep its list of candidates short. Top-p's total
 * takes in what min-p drops. The tokens beyond top_p_gap have under 1 - top_p of it together. */
static sample_request request_for(const step_output *o, int vocab) {
    const sampling_params *p = &o->sampling;
    return (sample_request){.draw = o->draw,
                            .min_mass = sampling_share(SAMPLING_FULL_MASS, p->min_p),
                            .temperature = p->temperature,
                            .top_p = p->top_p,
                            .max_gap = sampling_gap(p->top_p < 1 ? 0 : p->min_p),
                            .top_p_gap = sampling_gap((1 - p->top_p) / (float)vocab),
                            .repetition_penalty = p->repetition_penalty,
                            .presence_penalty = p->presence_penalty,
                            .frequency_penalty = p->frequency_penalty,
                            .top_k = p->top_k,
                            .adjustment_count = o->adjustment_count,
                            .forced = o->forced,
                            .logprobs = o->logprobs,
                            .draws_from_all = sampling_draws_from_all(p)};
}

mach_status gpu_stage_requests(gpu_backend *b, mach_err *err) {
    const step *s = b->step;
    step_buffer *buffer = &b->metadata.requests;
    TRY(reserve(b, buffer,
                step_buffer_outputs_bound(s, b->model.vocab, 1) + s->output_count * sizeof(sample_request),
                err));
    sample_request *requests = step_buffer_alloc(buffer, s->output_count, sizeof *requests);
    for (int i = 0; i < s->output_count; i++) {
        const step_output *o = &s->outputs[i];
        requests[i] = request_for(o, b->model.vocab);
        requests[i].adjustments = gpu_ptr_of(step_buffer_adjustments(buffer, o));
        requests[i].mask = gpu_ptr_of(step_buffer_mask(buffer, o, b->model.vocab));
    }
    gpu_write(b->gpu, gpu_ptr_of(buffer->device), buffer->host, buffer->used);
    return MACH_OK;
}

static void look_up(const gpu_backend *b, int32_t token, float *x) {
    const weights *w = b->base.weights;
    float scale = b->decoder->weights->config.embedding_scale;
    matrix_row(&w->embedding, token, x);
    for (int i = 0; scale != 1 && i < w->config.hidden; i++) x[i] *= scale;
}

static void stage_embeddings(gpu_backend *b) {
    const step *s = b->step;
    size_t bytes = b->base.weights->config.hidden * sizeof(float);
    for (int row = 0; row < s->rows; row++) {
        float *x = gpu_stage(b->gpu, b->model.scratch.residual[0] + row * bytes, bytes);
        if (s->embeddings && s->embeddings[row])
            memcpy(x, s->embeddings[row], bytes);
        else
            look_up(b, s->tokens[row], x);
    }
}

static void hold_step(gpu_backend *b) {
    gpu *g = b->gpu;
    size_t rows = b->step->rows, hidden = b->base.weights->config.hidden;
    g->driver->hold(g);
    g->driver->copy(g, b->model.scratch.residual[0], b->chained_embeddings.device,
                    rows * hidden * sizeof(float));
    g->driver->copy(g, b->metadata.spans, b->chained_spans.device, rows * sizeof(delta_span));
    b->held = true;
}

void gpu_release_step(gpu_backend *b, const sample_result *results) {
    float *embeddings = b->chained_embeddings.host;
    delta_span *spans = b->chained_spans.host;
    for (int i = 0; i < b->step->rows; i++, embeddings += b->base.weights->config.hidden) {
        int32_t token = results ? results[i].token : -1;
        look_up(b, MAX(token, 0), embeddings);
        spans[i] = b->metadata.host_spans[i];
        if (span_halts(&b->step->spans[i], token)) spans[i].state = b->model.scratch.sink;
    }
    b->gpu->driver->submit(b->gpu);
    b->held = false;
}

static size_t size_bound(const step *s) {
    size_t row_bytes =
        sizeof(attention_row[KV_HOMES]) + sizeof(attention_tile) + sizeof(float[2][MAX_HEAD_DIM]);
    return step_buffer_spans_bound(s, ARRAYS) + s->rows * row_bytes + s->span_count * sizeof(delta_span) +
           s->output_count * sizeof(uint);
}

mach_status gpu_stage_step(gpu_backend *b, mach_err *err) {
    const step *s = b->step;
    step_metadata *m = &b->metadata;
    TRY(reserve(b, &m->buffer, size_bound(s), err));
    stage_spans(b);
    if (b->model.draft.kv.ring_window) stage_ring_rows(b);
    m->rope_cos_sin = stage_rope_cos_sin(b, &b->decoder->weights->config, s->draft ? NULL : s->position_ids);
    if (b->base.draft && !s->draft)
        m->draft_rope_cos_sin = stage_rope_cos_sin(b, &b->base.draft->decoder.config, NULL);
    uint *output_rows = append(m, s->output_count, sizeof *output_rows, &m->output_rows);
    for (int i = 0; i < s->output_count; i++) output_rows[i] = s->outputs[i].row;
    gpu_write(b->gpu, gpu_ptr_of(m->buffer.device), m->buffer.host, m->buffer.used);
    (s->chained ? hold_step : stage_embeddings)(b);
    return MACH_OK;
}

int gpu_stage_replay(gpu_backend *b, const int *accepted) {
    step_metadata *m = &b->metadata;
    int count = 0;
    for (int i = 0; i < m->span_count; i++) {
        delta_span span = m->host_spans[i];
        if (span.replay_row < 0) continue;
        m->host_spans[count++] = (delta_span){.state = span.state,
                                              .first = span.replay_row,
                                              .rows = accepted[i],
                                              .fresh = span.fresh,
                                              .replay_row = -1};
    }
    m->span_count = 0;
    gpu_write(b->gpu, m->spans, m->host_spans, count * sizeof *m->host_spans);
    return count;
}
