/* The reference back end's memory: its buffers and its blocks. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/reference/model.h"
#include "base/platform.h"

enum { STEP_ROWS = 512, STEP_OUTPUTS = 16, VERIFY_ROWS = 4 * MAX_VERIFY_SPAN };

/* The longer side of a matrix, with a trellis matrix's padding. */
static size_t longer_side(const matrix *w) {
    return w->format == MATRIX_TRELLIS ? MAX(w->trellis.m, w->trellis.n) : MAX(w->rows, w->cols);
}

static void widen(void *width, const matrix_site *site) {
    *(size_t *)width = MAX(*(size_t *)width, longer_side(site->w));
}

static void *allocate(reference *m, size_t count, size_t item_size, bool *ok) {
    void *items = arena_alloc(&m->memory, MAX(count, 1), item_size);
    *ok &= items != NULL;
    return items;
}

static bool allocate_buffers(reference *m, size_t context) {
    const weights *w = m->base.weights;
    const draft_weights *draft = m->base.draft;
    const model_config *c = &w->config;
    const size_t rows = m->base.max_rows, outputs = m->base.max_outputs;
    size_t width = draft ? longer_side(&draft->aux_proj) : 0;
    for_each_matrix(w->sublayers, w->sublayer_count, widen, &width);
    if (draft) for_each_matrix(draft->decoder.sublayers, draft->decoder.sublayer_count, widen, &width);

    const struct {
        float **buffer;
        size_t floats;
    } buffers[] = {
        {&m->scratch.strips, width * TILE * pool_threads(m->scratch.threads)},
        {&m->scratch.rotated_x, rows * width},
        {&m->scratch.rotated_y, rows * width},
        {&m->residual, rows * c->hidden},
        {&m->normed, rows * c->hidden},
        {&m->branch, rows * c->hidden},
        {&m->mixed, rows * width},
        {&m->q, rows * width},
        {&m->k, rows * width},
        {&m->v, rows * width},
        {&m->scores, context},
        {&m->qkv, rows * conv_channels(c)},
        {&m->z, rows * c->value_heads * c->value_dim},
        {&m->a, rows * c->value_heads},
        {&m->b, rows * c->value_heads},
        {&m->convolved, conv_channels(c)},
        {&m->up, rows * width},
        {&m->router_logits, rows * c->experts},
        {&m->expert_weights, rows * c->experts},
        {&m->expert_in, rows * c->hidden},
        {&m->expert_out, rows * c->hidden},
        {&m->dynamic, has_selector(draft) ? rows * width : 0},
        {&m->convolved_branch, has_selector(draft) ? rows * c->hidden : 0},
        {&m->gates, has_selector(draft) ? outputs * draft->selector.projection.rows : 0},
        {&m->aux_hidden, draft ? rows * draft->aux_proj.cols : 0},
        {&m->spare_state, layer_state_floats(c)},
        {&m->replay_records, replay_record_floats(c) * m->base.max_verify_rows * c->deltanet_layers},
        {&m->logits, outputs * c->vocab},
    };
    bool ok = true;
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        *buffers[i].buffer = allocate(m, buffers[i].floats, sizeof(float), &ok);
    m->rows = allocate(m, rows, sizeof *m->rows, &ok);
    m->visible = allocate(m, context, sizeof *m->visible, &ok);
    m->spans = allocate(m, outputs, sizeof *m->spans, &ok);
    m->ranks = allocate(m, c->vocab, sizeof *m->ranks, &ok);
    m->results = allocate(m, outputs, sizeof *m->results, &ok);
    return ok;
}

static mach_status reference_measure(backend *b, const backend_options *options, mach_err *err) {
    reference *m = reference_of(b);
    const model_config *c = &b->weights->config;
    const weights *draft = b->draft ? &b->draft->decoder : NULL;
    m->vocab = options->vocab;
    b->max_verify_rows = options->speculative ? VERIFY_ROWS : 0;
    b->max_outputs = MAX(options->max_outputs, STEP_OUTPUTS) + b->max_verify_rows;
    b->max_chained_rows = b->max_outputs; /* which saves no time here */
    b->max_rows = MAX(b->max_outputs, STEP_ROWS);
    b->block_bytes[BLOCK_PAGE] = sizeof(float) * (page_floats(c) + (draft ? page_floats(&draft->config) : 0));
    b->block_bytes[BLOCK_STATE] = sizeof(float) * layer_state_floats(c) * c->deltanet_layers;
    snprintf(b->description, sizeof b->description, "FP32, %d thread%s", options->threads,
             options->threads == 1 ? "" : "s");

    TRY(pool_open(options->threads, &m->scratch.threads, err));
    if (!allocate_buffers(m, options->context)) return FAIL_MEMORY(err);
    b->load_bytes = m->memory.bytes + b->weights->mapped_bytes + (draft ? draft->mapped_bytes : 0);
    return MACH_OK;
}

static void reference_close(backend *b) {
    reference *m = reference_of(b);
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) free(m->blocks[kind]);
    arena_free(&m->memory);
    pool_close(m->scratch.threads);
    free(m);
}

static mach_status reference_reserve(backend *b, block_kind kind, int count, mach_err *err) {
    reference *m = reference_of(b);
    if (count <= m->block_count[kind] || b->block_bytes[kind] == 0) return MACH_OK;
    size_t total = 0;
    for (block_kind k = 0; k < BLOCK_KINDS; k++)
        total += (k == kind ? count : m->block_count[k]) * b->block_bytes[k];
    TRY(backend_check_blocks_fit(b, total, err));
    float *grown = realloc(m->blocks[kind], count * b->block_bytes[kind]);
    if (!grown) return FAIL_MEMORY(err);
    m->blocks[kind] = grown;
    m->block_count[kind] = count;
    return MACH_OK;
}

static mach_status reference_read(backend *b, block_kind kind, int32_t id, void *bytes, mach_err *err) {
    (void)err;
    if (b->block_bytes[kind] > 0) memmove(bytes, block_at(reference_of(b), kind, id), b->block_bytes[kind]);
    return MACH_OK;
}

static mach_status reference_write(backend *b, block_kind kind, int32_t id, const void *bytes,
                                   mach_err *err) {
    (void)err;
    if (b->block_bytes[kind] > 0) memcpy(block_at(reference_of(b), kind, id), bytes, b->block_bytes[kind]);
    return MACH_OK;
}

static mach_status reference_copy(backend *b, block_kind kind, int32_t to, int32_t from, mach_err *err) {
    if (b->block_bytes[kind] == 0) return MACH_OK;
    return reference_read(b, kind, from, block_at(reference_of(b), kind, to), err);
}

static mach_status reference_finish(backend *b, sample_result *results, mach_err *err) {
    (void)err;
    const reference *m = reference_of(b);
    for (int i = 0; i < m->result_count; i++) results[i] = m->results[i];
    return MACH_OK;
}

static mach_status reference_read_logits(backend *b, int output, float *logits, mach_err *err) {
    (void)err;
    const size_t vocab = b->weights->config.vocab;
    memcpy(logits, reference_of(b)->logits + output * vocab, vocab * sizeof *logits);
    return MACH_OK;
}

static mach_status reference_read_gates(backend *b, int outputs, float *gates, mach_err *err) {
    (void)err;
    memcpy(gates, reference_of(b)->gates, sizeof *gates * outputs * b->draft->selector.projection.rows);
    return MACH_OK;
}

static size_t reference_peak_memory(backend *b) {
    (void)b;
    return platform_memory_peak();
}

static const backend_ops reference_ops = {
    .sublayer_formats = ~(format_set)0,
    .head_formats = ~FORMAT_BIT(MATRIX_TRELLIS), /* whatever matrix_row decodes */
    .embedding_formats = ~FORMAT_BIT(MATRIX_TRELLIS),
    .measure = reference_measure,
    .close = reference_close,
    .reserve = reference_reserve,
    .copy = reference_copy,
    .read = reference_read,
    .write = reference_write,
    .begin = reference_begin,
    .embed = reference_embed,
    .run = reference_run,
    .save_aux_hidden = reference_save_aux_hidden,
    .write_draft_kv = reference_write_draft_kv,
    .logits = reference_logits,
    .sample = reference_sample,
    .finish = reference_finish,
    .commit = reference_commit,
    .read_logits = reference_read_logits,
    .read_gates = reference_read_gates,
    .peak_memory = reference_peak_memory,
    .open_tower = reference_open_tower,
};

mach_status reference_probe(const device_query *query, device_info *out, mach_err *err) {
    (void)query, (void)err;
    *out = (device_info){.type = out->type,
                         .driver = "FP32",
                         .arithmetic_id = "FP32",
                         .memory_free = platform_memory_available(),
                         .shares_host_memory = true};
    platform_processor(out->hardware, sizeof out->hardware);
    return MACH_OK;
}

mach_status reference_open(const backend_options *options, backend **out, mach_err *err) {
    (void)options;
    reference *m = malloc(sizeof *m);
    if (!m) return FAIL_MEMORY(err);
    *m = (reference){.base.ops = &reference_ops};
    *out = &m->base;
    return MACH_OK;
}

void reference_hook_router(backend *b, router_hook hook) {
    reference_of(b)->router_hook = hook;
}
