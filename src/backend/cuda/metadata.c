/* Builds a step's metadata: its rows, spans and sampling requests, and attention's schedule of tasks. */
#include "backend/cuda/metadata.h"

#include "backend/cuda/attention_plan.h"

enum { MAX_GRAPH_ROWS = 64 };
enum { ARRAYS = 6 + QUERY_TILES }; /* rows, spans twice, outputs, ends, the lists, and each list's tasks */

_Static_assert((int)PAGE_KEYS == (int)PAGE_TOKENS, "attention takes one page at a time");
_Static_assert((int)MAX_VERIFY_SPAN <= (int)DELTA_CHUNK, "a verified span completes one chunk at most");

static const float *embedding_of(const step *s, int row) {
    return s->embeddings ? s->embeddings[row] : NULL;
}

static size_t size_bound(const step *s, const device_model *m, const model_config *c) {
    size_t size = step_buffer_spans_bound(s, ARRAYS + s->span_count) + sizeof(attention_tasks[QUERY_TILES]) +
                  s->rows * sizeof(device_row) + s->output_count * sizeof(int32_t) +
                  attention_task_bound(s, c, m->scratch.partial_slots) * sizeof(attention_task);
    for (const step_span *span = s->spans; span < s->spans + s->span_count; span++)
        size += sizeof(device_span[KV_HOMES]) + sizeof(end_list) + span->end_count * sizeof(int32_t);
    for (int row = 0; row < s->rows; row++) size += embedding_of(s, row) ? c->hidden * sizeof(float) : 0;
    return size;
}

void upload_buffer_free(upload_buffer *u) {
    cudaFree(u->buffer.device);
    cudaFreeHost(u->halves);
    *u = (upload_buffer){0};
}

/* Empties the buffer, and makes room for `size` bytes. Freeing waits for the GPU. */
static mach_status reserve(upload_buffer *u, size_t size, mach_err *err) {
    step_buffer *buffer = &u->buffer;
    const size_t capacity = step_buffer_reset(buffer, size);
    if (capacity) {
        upload_buffer_free(u);
        const size_t half = ROUND_UP(capacity, STEP_BUFFER_ALIGNMENT);
        TRY(device_check(cudaMallocHost((void **)&u->halves, 2 * half), "hold a step", err));
        TRY(device_check(cudaMalloc((void **)&buffer->device, half), "hold a step", err));
        buffer->capacity = half;
    }
    buffer->host = u->halves + (buffer->host == u->halves ? buffer->capacity : 0);
    return MACH_OK;
}

static mach_status upload(const step_buffer *buffer, cudaStream_t stream, mach_err *err) {
    return device_check(
        cudaMemcpyAsync(buffer->device, buffer->host, buffer->used, cudaMemcpyHostToDevice, stream),
        "take a step", err);
}

static device_row stage_row(step_metadata *meta, const step *s, int row, int position, int hidden) {
    device_row to = {.token = s->tokens[row], .position = position};
    for (int axis = 0; axis < ROPE_AXES; axis++)
        to.position_ids[axis] = s->position_ids ? s->position_ids[row][axis] : position;
    if (embedding_of(s, row))
        to.embedding = step_buffer_copy(&meta->upload.buffer, embedding_of(s, row), hidden, sizeof(float));
    return to;
}

static void stage_spans(step_metadata *meta, const step *s, const device_model *m,
                        const block_pool blocks[BLOCK_KINDS], device_row *rows, device_span *spans) {
    int first_row = 0;
    for (int i = 0; i < s->span_count; i++) {
        const step_span *span = &s->spans[i];
        spans[i] = (device_span){.first_row = first_row, .rows = span->rows, .position = span->position};
        spans[i].replay_row = span->verify && span->rows > 1 ? meta->replay_rows : -1;
        if (spans[i].replay_row >= 0) meta->replay_rows += span->rows;
        if (!span->verify) meta->max_span_rows = MAX(meta->max_span_rows, span->rows);
        if (meta->decoder->weights->config.deltanet_layers)
            spans[i].state = (uint8_t *)blocks[BLOCK_STATE].at[span->state];
        spans[i].block_table =
            (uint8_t *const *)step_buffer_block_table(&meta->upload.buffer, span, &blocks[BLOCK_PAGE]);

        for (int k = 0; k < span->rows; k++, first_row++) {
            rows[first_row] = stage_row(meta, s, first_row, span->position + k, m->config->hidden);
            rows[first_row].span = i;
        }
    }
}

static void stage_ring_spans(step_metadata *meta, const step *s, const kv_layout *draft,
                             const block_pool *states, device_span *spans) {
    for (int i = 0; i < s->span_count; i++) {
        spans[i] = meta->host_spans[i];
        spans[i].block_table = (uint8_t *const *)step_buffer_ring_table(&meta->upload.buffer, &s->spans[i],
                                                                        states, draft, s->draft);
    }
}

static void stage_attention(step_metadata *meta, const step *s, const device_model *m, const device_queue *q,
                            device_span *spans, attention_tasks *lists) {
    const attention_planner planner = {.decoder = meta->decoder,
                                       .queue = q,
                                       .rows = meta->shape.rows,
                                       .slots = m->scratch.partial_slots,
                                       .chained = s->chained,
                                       .drafting = meta->shape.drafting,
                                       .use_graph = meta->shape.use_graph};
    step_buffer *buffer = &meta->upload.buffer;
    meta->needs_merge = attention_plan_spans(&planner, spans, meta->shape.spans) > 0;
    for (query_tile tile = 0; tile < QUERY_TILES; tile++) {
        attention_task *tasks = step_buffer_alloc(buffer, 0, sizeof *tasks); /* claimed once counted */
        const int count = attention_list_tasks(&planner, spans, meta->shape.spans, tile, tasks);
        step_buffer_alloc(buffer, count, sizeof *tasks);
        lists[tile] = (attention_tasks){.tasks = step_buffer_address(buffer, tasks), .count = count};
        meta->task_counts[tile] = count;
        meta->shape.query_tiles |= (uint16_t)((count > 0) << tile);
    }
}

static const end_list *stage_ends(step_buffer *buffer, const step *s) {
    end_list *ends = step_buffer_alloc(buffer, s->span_count, sizeof *ends);
    for (int i = 0; i < s->span_count; i++) {
        const step_span *span = &s->spans[i];
        ends[i] =
            (end_list){.tokens = step_buffer_copy(buffer, span->end_tokens, span->end_count, sizeof(int32_t)),
                       .count = span->end_count};
    }
    return step_buffer_address(buffer, ends);
}

static bool suits_graph(const step *s) {
    if (s->rows > MAX_GRAPH_ROWS) return false;
    if (s->draft) return true;
    for (int i = 0; i < s->span_count; i++)
        if (s->spans[i].rows > 1 && !s->spans[i].verify) return false;
    return s->output_count == s->rows;
}

mach_status metadata_stage(step_metadata *meta, const step *s, const device_model *m,
                           const block_pool blocks[BLOCK_KINDS], const device_queue *q, mach_err *err) {
    const device_decoder *decoder = s->draft ? &m->draft.decoder : &m->target;
    const model_config *c = &decoder->weights->config;
    TRY(reserve(&meta->upload, size_bound(s, m, c), err));

    meta->replay_rows = meta->max_span_rows = 0;
    meta->decoder = decoder;
    meta->shape = (step_shape){.rows = s->rows,
                               .spans = s->span_count,
                               .outputs = s->output_count,
                               .drafting = s->draft != NULL,
                               .use_graph = suits_graph(s)};
    step_buffer *buffer = &meta->upload.buffer;
    attention_tasks *lists = step_buffer_alloc(buffer, QUERY_TILES, sizeof *lists);
    device_row *rows = step_buffer_alloc(buffer, s->rows, sizeof *rows);
    device_span *spans = step_buffer_alloc(buffer, s->span_count, sizeof *spans);
    const kv_layout *draft_kv = &m->draft.decoder.kv;
    device_span *ring_spans =
        step_buffer_alloc(buffer, draft_kv->ring_window ? s->span_count : 0, sizeof *spans);
    int32_t *output_rows = step_buffer_alloc(buffer, s->output_count, sizeof *output_rows);
    meta->lists = step_buffer_address(buffer, lists);
    meta->rows = step_buffer_address(buffer, rows);
    meta->spans = step_buffer_address(buffer, spans);
    meta->ring_spans = step_buffer_address(buffer, ring_spans);
    meta->output_rows = step_buffer_address(buffer, output_rows);
    meta->host_spans = spans;

    stage_spans(meta, s, m, blocks, rows, spans);
    stage_attention(meta, s, m, q, spans, lists);
    if (draft_kv->ring_window) stage_ring_spans(meta, s, draft_kv, &blocks[BLOCK_STATE], ring_spans);
    for (int i = 0; i < s->output_count; i++) output_rows[i] = s->outputs[i].row;
    meta->ends = s->chained && !s->draft ? stage_ends(buffer, s) : NULL;
    return upload(buffer, q->stream, err);
}

void metadata_chain(const step_metadata *meta, const step_metadata *target, const device_model *m,
                    const device_queue *q) {
    if (meta == target) {
        launch_chain(q, meta->shape.rows,
                     &(chain_args){.sampled = m->scratch.sampled,
                                   .ends = meta->ends,
                                   .rows = meta->rows,
                                   .spans = meta->spans,
                                   .sink = m->scratch.sink});
        return;
    }
    launch_chain_draft(
        q, meta->shape.spans,
        &(chain_draft_args){.sampled = m->scratch.sampled,
                            .verified_rows = target->rows,
                            .verified_spans = target->spans,
                            .rows = meta->rows,
                            .spans = meta->spans,
                            .ring_spans = meta->decoder->kv.ring_window ? meta->ring_spans : NULL});
}

mach_status requests_stage(upload_buffer *u, const step *s, int vocab, cudaStream_t stream, mach_err *err) {
    TRY(reserve(u, step_buffer_outputs_bound(s, vocab, 1) + s->output_count * sizeof(sample_request), err));
    sample_request *requests = step_buffer_alloc(&u->buffer, s->output_count, sizeof *requests);
    for (int i = 0; i < s->output_count; i++) {
        const step_output *o = &s->outputs[i];
        const token_adjustment *adjustments = step_buffer_adjustments(&u->buffer, o);
        requests[i] = (sample_request){.sampling = o->sampling,
                                       .draw = o->draw,
                                       .adjustments = adjustments,
                                       .mask = step_buffer_mask(&u->buffer, o, vocab),
                                       .adjustment_count = o->adjustment_count,
                                       .forced = o->forced,
                                       .logprobs = o->logprobs};
    }
    return upload(&u->buffer, stream, err);
}
