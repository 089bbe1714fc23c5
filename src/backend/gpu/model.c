/* Lays a model out on the device, and refuses those that the kernels cannot run. */
#include "backend/gpu/model.h"

#include <stdlib.h>

#include "backend/gpu/attention.h"

enum { PARTIALS_PER_ROW = 4 }; /* of attention, in the largest step; beyond it a step takes several passes */

static const gpu_caps *caps_of(const gpu_loader *l) {
    return &l->arena->gpu->caps;
}

/* ---- What the kernels can run ---- */

/* Of the matrix's input, with any padding for its rotation. */
static int input_width(const matrix *w) {
    return w->format == MATRIX_TRELLIS ? w->trellis.n : w->cols;
}

/* The longest row that a workgroup holds for a mixer. Only a trellis matrix's outputs are unrotated. */
static int mixer_width(const sublayer *s) {
    const bool attends = s->kind == SUBLAYER_ATTENTION;
    const matrix *in = attends ? &s->attention.q : &s->deltanet.qkv;
    return MAX(in->format == MATRIX_TRELLIS ? in->trellis.m : 0,
               input_width(attends ? &s->attention.out : &s->deltanet.out));
}

mach_status gpu_model_supports(const backend *b, const gpu_caps *caps, const model_config *c,
                               const sublayer *s, mach_err *err) {
    const int max_dim = caps->max_row_dim;
    if (c->hidden > max_dim || c->hidden % PAD_VALUES)
        return backend_refuse(b, err, "hidden size that is over %d, or not a multiple of 8", max_dim);
    if (s->kind == SUBLAYER_ATTENTION && c->head_dim % PAD_VALUES)
        return backend_refuse(b, err, "attention heads whose size is not a multiple of 8");
    if (s->kind == SUBLAYER_DELTANET && (c->key_dim != DELTA_DIM || c->value_dim != DELTA_DIM))
        return backend_refuse(b, err, "DeltaNet heads of any size but 128");
    if (s->kind == SUBLAYER_MOE && input_width(&s->moe.experts->gate) > caps->max_moe_hidden)
        return backend_refuse(b, err, "experts with a hidden size over %d", caps->max_moe_hidden);

    if (s->kind == SUBLAYER_ATTENTION || s->kind == SUBLAYER_DELTANET)
        return mixer_width(s) <= max_dim ? MACH_OK
                                         : backend_refuse(b, err, "heads wider than %d together", max_dim);
    const int width = s->kind == SUBLAYER_MLP
                          ? input_width(&s->mlp.down)
                          : MAX(input_width(&s->moe.shared.down), input_width(&s->moe.experts->down));
    return width <= caps->max_mlp_dim ? MACH_OK
                                      : backend_refuse(b, err, "MLP wider than %d", caps->max_mlp_dim);
}

/* ---- Weights ---- */

static gpu_mlp load_mlp(gpu_loader *l, const mlp_weights *w, int experts) {
    gpu_mlp m;
    m.gate_up = gpu_load_experts(l, (const matrix *[]){&w->gate, &w->up, NULL}, experts, sizeof *w);
    m.down = gpu_load_experts(l, (const matrix *[]){&w->down, NULL}, experts, sizeof *w);
    return m;
}

static void load_attention(gpu_loader *l, const model_config *c, const attention_weights *a,
                           gpu_sublayer *to) {
    to->in_proj = GPU_LOAD_MATRIX(l, &a->q, &a->k, &a->v);
    to->out_proj = GPU_LOAD_MATRIX(l, &a->out);
    const matrix *parts[] = {&a->q, &a->k, &a->v};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        to->bias[i] = gpu_load_vector(l, attention_bias(a, parts[i]), parts[i]->rows);
    to->q_norm = gpu_load_vector(l, a->q_norm, c->head_dim);
    to->k_norm = gpu_load_vector(l, a->k_norm, c->head_dim);
}

static void load_deltanet(gpu_loader *l, const model_config *c, const deltanet_weights *d, gpu_sublayer *to) {
    to->in_proj = GPU_LOAD_MATRIX(l, &d->qkv, &d->z);
    to->ab = GPU_LOAD_MATRIX(l, &d->a, &d->b);
    to->out_proj = GPU_LOAD_MATRIX(l, &d->out);
    to->conv = gpu_load_vector(l, d->conv, (size_t)d->qkv.rows * CONV_TAPS);
    to->decay = gpu_load_vector(l, d->decay, c->value_heads);
    to->dt_bias = gpu_load_vector(l, d->dt_bias, c->value_heads);
    to->head_norm = gpu_load_vector(l, d->norm, c->value_dim);
}

static void load_moe(gpu_loader *l, const model_config *c, const moe_weights *w, gpu_sublayer *to) {
    to->mlp = load_mlp(l, &w->shared, 1);
    to->router = GPU_LOAD_MATRIX(l, &w->router, &w->shared_gate);
    to->experts = load_mlp(l, w->experts, c->experts);
    to->pinned = l->pins_experts && to->experts.down.stack_bytes;
}

static void load_decoder(gpu_loader *l, gpu_decoder *d, const placement *p) {
    const model_config *c = &d->weights->config;
    l->mapped = d->weights->mapped;
    for (int i = 0; i < d->weights->sublayer_count; i++) {
        const sublayer *s = &d->weights->sublayers[i];
        gpu_sublayer *to = &d->sublayers[i];
        l->pins_experts = p->experts[s->layer];
        *to = (gpu_sublayer){.host = s, .norm = gpu_load_vector(l, s->norm, c->hidden)};
        to->conv_proj = GPU_LOAD_MATRIX(l, &s->conv.projection);
        to->conv_base = gpu_load_vector(l, s->conv.base, (size_t)CONV_SIDES * s->conv.taps * c->hidden);
        if (s->kind == SUBLAYER_ATTENTION) load_attention(l, c, &s->attention, to);
        if (s->kind == SUBLAYER_DELTANET) load_deltanet(l, c, &s->deltanet, to);
        if (s->kind == SUBLAYER_MLP) to->mlp = load_mlp(l, &s->mlp, 1);
        if (s->kind == SUBLAYER_MOE) load_moe(l, c, &s->moe, to);
    }
    d->final_norm = gpu_load_vector(l, d->weights->final_norm, c->hidden);
}

static void load_head(gpu_loader *l, gpu_model *m) {
    const weights *w = m->target.weights;
    const run_matrix *coded = &w->head.coded;
    if (w->config.vocab > caps_of(l)->max_vocab)
        gpu_refuse(l, "vocabulary of over %d tokens", caps_of(l)->max_vocab);
    l->mapped = w->mapped && !weights_tied(w); /* the host goes on reading the embedding */
    m->head = GPU_LOAD_MATRIX(l, &w->head);
    if (w->head.format != MATRIX_INT5 || coded->exact_count == 0) return;

    l->mapped = false;
    matrix exact = {.format = MATRIX_PLAIN,
                    .rows = coded->exact_count,
                    .cols = w->head.cols,
                    .plain = {.data = coded->exact_values, .type = FLOAT_F32}};
    m->exact_head = GPU_LOAD_MATRIX(l, &exact);
    m->exact_head.w.first_out_dim = coded->exact_count; /* the padding has no logit to replace */
    m->exact_tokens = gpu_load_vector(l, coded->exact_rows, coded->exact_count);
}

/* ---- Scratch ---- */

/* The most bytes that one token needs in the gpu_scratch buffers of the same names. */
typedef struct scratch_sizes {
    size_t in_inputs;
    size_t in_outputs;
    size_t out_inputs;
    size_t pending;
    size_t side_outputs;
    size_t mixer_out;
    size_t routed_inputs;
    size_t routed_gate_up;
    size_t pending_routed;
    size_t partials; /* for the whole step */
} scratch_sizes;

/* `inputs` is NULL for a matmul that reads scratch.normed. */
static void fit_matmul(size_t *inputs, size_t *outputs, const gpu_matrix *m, size_t rows) {
    if (inputs) *inputs = MAX(*inputs, rows * input_count(m->w) * input_bytes(m->w));
    *outputs = MAX(*outputs, rows * matrix_out_dim(m->w) * sizeof(float));
}

static void fit_decoder(scratch_sizes *n, const gpu_model *m, gpu_decoder *d, int rows) {
    const model_config *c = &d->weights->config;
    for (const gpu_sublayer *l = d->sublayers; l < d->sublayers + d->weights->sublayer_count; l++) {
        fit_matmul(&n->in_inputs, &n->in_outputs, &l->in_proj, 1);
        fit_matmul(&n->in_inputs, &n->in_outputs, &l->mlp.gate_up, 1);
        fit_matmul(&n->out_inputs, &n->pending, &l->out_proj, 1);
        fit_matmul(&n->out_inputs, &n->pending, &l->mlp.down, 1);
        fit_matmul(NULL, &n->side_outputs, &l->ab, 1);
        fit_matmul(NULL, &n->side_outputs, &l->router, 1);
        fit_matmul(NULL, &n->side_outputs, &l->conv_proj, 1);
        fit_matmul(&n->routed_inputs, &n->routed_gate_up, &l->experts.gate_up, c->active_experts);
        fit_matmul(&n->routed_inputs, &n->pending_routed, &l->experts.down, c->active_experts);
        n->mixer_out = MAX(n->mixer_out, l->out_proj.w.in_dim * sizeof(float));
    }
    if (c->deltanet_layers)
        n->partials = MAX(n->partials, (size_t)rows * c->value_heads * PREPARED_QUADS * 4 * sizeof(float));
    if (c->attention_layers == 0) return;
    uint splits = split_of(m->context + MAX_VERIFY_SPAN) + 1;
    uint tile_rows = CEIL_DIV(m->arena.gpu->caps.max_tile_queries * c->kv_heads, c->heads);
    d->max_partials = MAX(MIN(splits, PARTIALS_PER_ROW) * rows, tile_rows * splits);
    n->partials = MAX(n->partials, d->max_partials * attention_partial_bytes(c->heads, c->head_dim));
}

static void alloc_scratch(gpu_model *m, const backend *b) {
    const model_config *c = &b->weights->config;
    gpu_arena *a = &m->arena;
    gpu_scratch *s = &m->scratch;
    size_t rows = b->max_rows, outputs = b->max_outputs, routed_rows = rows * c->active_experts;
    size_t hidden_bytes = c->hidden * sizeof(float), logits_bytes = matrix_out_dim(m->head.w) * sizeof(float);
    scratch_sizes n = {.in_inputs = hidden_bytes, .in_outputs = hidden_bytes};
    fit_decoder(&n, m, &m->target, b->max_rows);
    if (b->draft) fit_decoder(&n, m, &m->draft, b->max_rows);

    for (int i = 0; i < 2; i++) s->residual[i] = gpu_arena_alloc(a, rows, hidden_bytes);
    s->normed = gpu_arena_alloc(a, rows, hidden_bytes);
    s->in_inputs = gpu_arena_alloc(a, rows, n.in_inputs);
    s->in_outputs = gpu_arena_alloc(a, rows, n.in_outputs);
    s->out_inputs = gpu_arena_alloc(a, rows, n.out_inputs);
    s->pending = gpu_arena_alloc(a, rows, n.pending);
    s->side_outputs = gpu_arena_alloc(a, rows, n.side_outputs);
    s->mixer_out = gpu_arena_alloc(a, rows, n.mixer_out);
    s->partials = gpu_arena_alloc(a, 1, n.partials);

    s->routes = gpu_arena_alloc(a, routed_rows, sizeof(expert_route));
    s->groups = gpu_arena_alloc(a, routed_rows, sizeof(row_group));
    s->sorted_rows = gpu_arena_alloc(a, routed_rows, sizeof(uint));
    s->routed_inputs = gpu_arena_alloc(a, rows, n.routed_inputs);
    s->routed_gate_up = gpu_arena_alloc(a, rows, n.routed_gate_up);
    s->pending_routed = gpu_arena_alloc(a, rows, n.pending_routed);

    /* The layers leave the logits idle, so those serve as the sink. */
    size_t state_bytes = (size_t)c->deltanet_layers * c->value_heads * delta_head_bytes();
    s->sink = s->logits = gpu_arena_alloc(a, 1, MAX(outputs * logits_bytes, state_bytes));
    s->adjusted = gpu_arena_alloc(a, outputs, logits_bytes);
    s->candidates = gpu_arena_alloc(a, outputs, logits_bytes);
    s->summaries = gpu_arena_alloc(a, outputs * 3 * CEIL_DIV(m->vocab, CHUNK_TOKENS), sizeof(uint));
    s->results = gpu_arena_alloc(a, outputs, sizeof(sample_result));

    s->aux_hidden = gpu_arena_alloc(a, b->draft ? rows * b->draft->aux_count : 0, hidden_bytes);
    s->gates = gpu_arena_alloc(a, outputs * matrix_out_dim(m->selector.w), sizeof(float));
    m->replay_stride =
        (2 * c->key_heads + c->value_heads) * DELTA_DIM + 2 * ROUND_UP(c->value_heads, PAD_VALUES);
    s->replay =
        gpu_arena_alloc(a, (size_t)c->deltanet_layers * b->max_verify_rows, m->replay_stride * sizeof(float));
}

/* ---- The whole ---- */

/* Also tells `b` what the experts take. */
static void alloc_staging(gpu_model *m, backend *b) {
    for (int i = 0; i < b->weights->sublayer_count; i++) {
        const gpu_sublayer *l = &m->target.sublayers[i];
        const size_t stacks = l->experts.gate_up.stack_bytes + l->experts.down.stack_bytes;
        if (stacks) b->movable.expert_bytes[l->host->layer] = stacks;
        b->movable.staging_bytes = MAX(b->movable.staging_bytes, stacks);
    }
    const size_t bytes = placement_measure(&b->placement, &b->movable).staging_bytes;
    if (bytes) m->scratch.staging = gpu_arena_alloc_apart(&m->arena, bytes, false);
}

static mach_status lay_out(gpu_model *m, backend *b, gpu *g, bool measuring, mach_err *err) {
    m->arena = gpu_arena_make(g, measuring);
    gpu_loader l = gpu_loader_make(&m->arena, b->weights->mapped);
    load_decoder(&l, &m->target, &b->placement);
    if (b->draft) {
        load_decoder(&l, &m->draft, &(placement){0});
        m->fuse = GPU_LOAD_MATRIX(&l, &b->draft->aux_proj);
        m->context_norm = gpu_load_vector(&l, b->draft->context_norm, b->weights->config.hidden);
        m->selector = GPU_LOAD_MATRIX(&l, &b->draft->selector.projection);
    }
    load_head(&l, m);
    alloc_scratch(m, b);
    alloc_staging(m, b);
    b->pinning_failed = m->arena.pinning_failed;
    b->pinned_before_failure = m->arena.pinned_bytes;
    return gpu_arena_status(&m->arena, err);
}

static mach_status open_decoder(gpu_decoder *d, const weights *w, int context, backend *b, mach_err *err) {
    const size_t layer_bytes = kv_layer_bytes(w->config.kv_heads, w->config.head_dim, sizeof(f16));
    *d = (gpu_decoder){.weights = w,
                       .sublayers = calloc(w->sublayer_count, sizeof *d->sublayers),
                       .kv = kv_layout_make(w, layer_bytes, context, b->block_bytes)};
    return d->sublayers ? MACH_OK : FAIL_MEMORY(err);
}

mach_status gpu_model_open(gpu_model *m, gpu *g, backend *b, const backend_options *options, mach_err *err) {
    const model_config *c = &b->weights->config;
    *m = (gpu_model){.context = options->context, .vocab = options->vocab};
    b->block_bytes[BLOCK_STATE] = (size_t)c->deltanet_layers * c->value_heads * delta_head_bytes();
    TRY(open_decoder(&m->target, b->weights, m->context, b, err));
    if (b->draft) TRY(open_decoder(&m->draft, &b->draft->decoder, m->context, b, err));
    return lay_out(m, b, g, true, err);
}

mach_status gpu_model_load(gpu_model *m, backend *b, mach_err *err) {
    TRY(lay_out(m, b, m->arena.gpu, false, err));
    return gpu_wait(m->arena.gpu, err);
}

void gpu_model_close(gpu_model *m) {
    free(m->target.sublayers);
    free(m->draft.sublayers);
}
