/* Sizes and allocates the scratch of one step. */
#include "backend/cuda/model.h"

/* Attention has slots for every split of this many rows, or of every output, up to a limit. */
enum { SPLIT_ROWS = 64, MAX_PARTIAL_SLOTS = 8192 };

/* The most bytes in one input and in one output, among the matrices that share a job's buffers. */
typedef struct row_bytes {
    size_t in;
    size_t out;
} row_bytes;

static void fit_matrix(row_bytes *e, const device_matrix *w) {
    e->in = MAX(e->in, w->width * sizeof(f16));
    e->out = MAX(e->out, w->m * output_value_bytes(w->codec));
}

static void fit_mlp(row_bytes sizes[BUFFERS], const device_mlp *mlp) {
    fit_matrix(&sizes[BUFFER_GATE], &mlp->gate);
    fit_matrix(&sizes[BUFFER_UP], &mlp->up);
    fit_matrix(&sizes[BUFFER_DOWN], &mlp->down);
}

static float *alloc_floats(cuda_arena *arena, size_t count) {
    return cuda_arena_alloc(arena, count, sizeof(float));
}

static job_buffers alloc_job(cuda_arena *arena, size_t inputs, row_bytes e) {
    f16 *in = cuda_arena_alloc(arena, inputs, e.in);
    return (job_buffers){.in = in, .out = cuda_arena_alloc(arena, inputs, e.out)};
}

/* The most that either decoder needs for one row. */
typedef struct row_needs {
    row_bytes dense[BUFFERS];
    row_bytes routed[BUFFERS];
    size_t heads;
    size_t head_values;
    size_t mixer_out;
    size_t gates;
    size_t conv_kernels;
} row_needs;

static void fit_decoder(row_needs *n, const device_decoder *d) {
    const model_config *c = &d->weights->config;
    for (const device_sublayer *l = d->sublayers; l < d->sublayers + d->weights->sublayer_count; l++) {
        for (int i = 0; i < 3; i++) fit_matrix(&n->dense[i], &l->in[i]);
        fit_matrix(&n->dense[BUFFER_DOWN], &l->out);
        fit_matrix(&n->dense[BUFFER_ROUTER], &l->router);
        fit_mlp(n->dense, &l->dense);
        n->conv_kernels = MAX(n->conv_kernels, (size_t)l->conv_proj.m / CONV_SIDES);
        fit_mlp(n->routed, &l->routed);
        if (l->host->kind == SUBLAYER_ATTENTION && l->host->attention.gated)
            n->gates = MAX(n->gates, (size_t)c->heads * c->head_dim);
    }
    n->heads = MAX(n->heads, (size_t)c->heads);
    n->head_values = MAX(n->head_values, (size_t)c->heads * d->padded_dim);
    n->mixer_out = MAX(n->mixer_out, (size_t)MAX(c->heads * c->head_dim, c->value_heads * c->value_dim));
}

static row_needs needs_of(const device_model *m) {
    row_needs n = {0};
    fit_decoder(&n, &m->target);
    if (!m->draft.weights) return n;
    fit_decoder(&n, &m->draft.decoder);
    for (kv_home home = 0; home < KV_HOMES; home++) {
        fit_matrix(&n.dense[BUFFER_GATE], &m->draft.groups[home].keys);
        fit_matrix(&n.dense[BUFFER_UP], &m->draft.groups[home].values);
    }
    n.dense[BUFFER_DOWN].out = MAX(n.dense[BUFFER_DOWN].out, m->draft.aux_proj.m * sizeof(float));
    return n;
}

/* What is idle once the last layer has run. */
static void alloc_for_layers(device_model *m, const row_needs *n, cuda_arena *arena) {
    const model_config *c = m->config;
    const size_t rows = STEP_ROWS;
    device_scratch *w = &m->scratch;
    for (int i = 0; i < BUFFERS; i++) w->routed[i] = alloc_job(arena, rows * c->active_experts, n->routed[i]);
    w->routed[BUFFER_DOWN].row_scales = alloc_floats(arena, rows * c->active_experts);
    w->gates = alloc_floats(arena, rows * n->gates);
    w->mixer_out = alloc_floats(arena, rows * n->mixer_out);
    w->queries = cuda_arena_alloc(arena, rows * n->head_values, sizeof(f16));
    w->partial_slots =
        MIN(MAX(m->max_outputs, SPLIT_ROWS) * (split_index(m->context) + 1), MAX_PARTIAL_SLOTS);
    w->partial_sums = alloc_floats(arena, w->partial_slots * n->head_values);
    w->partial_stats = alloc_floats(arena, w->partial_slots * n->heads * 2);
    w->normed = alloc_floats(arena, rows * c->hidden);
}

/* The layers, sampling and write_draft_kv run one after another, so their buffers share memory. */
static void alloc_aliased(device_model *m, const row_needs *n, cuda_arena *arena) {
    const size_t start = arena->layout.used, logits = (size_t)m->max_outputs * m->head.m;
    device_scratch *w = &m->scratch;
    alloc_for_layers(m, n, arena);
    size_t end = arena->layout.used;

    arena->layout.used = start;
    w->adjusted = alloc_floats(arena, logits);
    w->candidates = cuda_arena_alloc(arena, logits, sizeof(uint64_t));
    end = MAX(end, arena->layout.used);

    arena->layout.used = start;
    w->aux_proj_input = cuda_arena_alloc(arena, (size_t)STEP_ROWS * m->draft.aux_proj.width, sizeof(f16));
    arena->layout.used = MAX(end, arena->layout.used);
}

static void alloc_routing(device_model *m, cuda_arena *arena) {
    const model_config *c = m->config;
    const size_t rows = STEP_ROWS, pairs = rows * c->active_experts;
    routing *r = &m->scratch.route;
    *r = (routing){.experts = c->experts, .top_k = c->active_experts, .capacity = STEP_ROWS};
    r->topk_ids = cuda_arena_alloc(arena, pairs, sizeof(int32_t));
    r->topk_weights = alloc_floats(arena, pairs);
    r->counts = cuda_arena_alloc(arena, c->experts + 1, sizeof(int32_t));
    r->sorted_pairs =
        cuda_arena_alloc(arena, c->experts * rows + GEMM_GROUP, sizeof(int32_t)); /* see Group::input */
    r->groups = cuda_arena_alloc(arena, pairs, sizeof(int32_t));
    m->scratch.shared_weight = alloc_floats(arena, rows);
}

void scratch_alloc(device_model *m, cuda_arena *arena) {
    const model_config *c = m->config;
    const size_t rows = STEP_ROWS, replay_rows = (size_t)c->deltanet_layers * m->max_verify_rows,
                 outputs = m->max_outputs;
    const row_needs n = needs_of(m);
    device_scratch *w = &m->scratch;
    for (int i = 0; i < BUFFERS; i++) w->dense[i] = alloc_job(arena, rows, n.dense[i]);
    w->dense[BUFFER_DOWN].row_scales = alloc_floats(arena, rows);
    for (int i = 0; i < 2; i++) w->residual[i] = alloc_floats(arena, rows * c->hidden);
    if (m->draft.weights) w->aux_hidden = alloc_floats(arena, m->draft.weights->aux_count * rows * c->hidden);
    w->conv_out = cuda_arena_alloc(arena, (rows + replay_rows) * m->channels, sizeof(f16));
    w->replay_qkv = cuda_arena_alloc(arena, replay_rows * m->channels, sizeof(f16));
    w->g_beta = alloc_floats(arena, (rows + replay_rows) * c->value_heads * 4);
    w->tickets = cuda_arena_alloc(arena, rows * c->value_heads, sizeof *w->tickets);
    for (int i = 0; i < 2; i++) w->mailboxes[i] = cuda_arena_alloc(arena, PERSISTENT_ROWS, MAILBOX_ROW_BYTES);
    alloc_routing(m, arena);
    alloc_aliased(m, &n, arena);

    row_bytes head = {0};
    fit_matrix(&head, &m->head);
    /* The layers leave the logits idle, so those serve as the sink. */
    head.out = MAX(head.out, CEIL_DIV(c->deltanet_layers * m->layer_state_bytes, outputs));
    w->head = alloc_job(arena, outputs, head);
    w->sink = w->head.out;
    w->sampled = cuda_arena_alloc(arena, outputs, sizeof *w->sampled);
    w->exact = (job_buffers){.in = w->head.in, .out = alloc_floats(arena, outputs * m->exact.m)};
    w->selector = (job_buffers){.in = w->head.in, .out = alloc_floats(arena, outputs * m->draft.selector.m)};
    w->conv_kernels = alloc_floats(arena, m->max_verify_rows * n.conv_kernels);
    w->summaries =
        cuda_arena_alloc(arena, outputs * SUMMARY_FIELDS * sample_groups(m->head.m), sizeof(uint64_t));
}
