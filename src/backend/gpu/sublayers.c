/* The launches of each sublayer. Those between two barriers, a `|` below, run together.
 *
 *     DeltaNet   add_norm | qkvz, ab | unrotate | deltanet | swiglu_rotate | out
 *     attention  add_norm | qkv | unrotate | [add_bias |] qk_norm_rope | attention | swiglu_rotate | out
 *     MLP        add_norm | gate-up | swiglu_rotate | down
 *     experts    add_norm | router, shared gate-up | route, shared swiglu_rotate |
 *                shared down, sort_by_expert | gate-up | swiglu_rotate | down | unrotate
 *
 * In DFlash 2, `conv_proj | block_conv` follows add_norm, and another block_conv the last matmul.
 *
 * A small batch spends its time on barriers. So it sorts no rows, and `swiglu_rotate | out` becomes
 * fused_gemv. A driver may also have fused_in_proj for a sublayer's first two stages, fused_deltanet for
 * `unrotate | deltanet`, and fused_experts for all from `route` to the last `down`.
 *
 * A trellis matrix is stored in a Hadamard basis, as in QuIP# and QTIP, so its inputs are *rotated* into that
 * basis and its outputs *unrotated*. A *plain* matrix is floating point, and needs neither. A sublayer leaves
 * its last matmul's outputs *pending*: the next add_norm unrotates them, and adds them to the residual.
 *
 * A *mixer* is attention or DeltaNet. `ab` projects to DeltaNet's decay and beta. It and the router are the
 * *side* matrices: small ones that read the normed row beside a sublayer's main input projection. */
#include "backend/gpu/backend.h"
#include "backend/gpu/matmul.h"

static bool step_failed(const gpu_backend *b) {
    return b->error.status != MACH_OK;
}

static bool is_small_batch(const gpu_backend *b) {
    return b->step->rows <= b->gpu->caps.small_batch;
}

static const model_config *config_of(const gpu_backend *b) {
    return &b->decoder->weights->config;
}

/* Of all the step's rows. */
static void matmul(gpu_backend *b, const gpu_matrix *m, gpu_ptr inputs, gpu_ptr outputs) {
    gpu_matmul(b->gpu, m, (matmul_args){.inputs = inputs, .outputs = outputs, .rows = b->step->rows},
               b->force_gemm);
}

/* The caller's `args` say what to make of residual + pending. This fills in where those are. */
static add_norm_args with_residual(const gpu_backend *b, add_norm_args args) {
    const gpu_scratch *s = &b->model.scratch;
    args.previous = b->pending.w;
    args.pending = s->pending;
    args.pending_routed = s->pending_routed;
    args.routed_stride = b->pending.routed_stride;
    args.residual = s->residual[b->residual];
    args.residual_scale = b->pending.residual_scale;
    args.epsilon = config_of(b)->norm_eps;
    return args;
}

static void add_norm(gpu_backend *b, add_norm_args args, uint rows) {
    args = with_residual(b, args);
    b->gpu->kernels->add_norm(b->gpu, &args, rows, config_of(b)->hidden, b->pending.top_k);
}

/* Ends with a barrier, unless the matrix is plain and there is nothing to do. */
static void unrotate(gpu_backend *b, const gpu_matrix *m, gpu_ptr outputs, gpu_ptr routes, uint rows) {
    if (!matrix_is_trellis(m->w)) return;
    b->gpu->kernels->unrotate(b->gpu, &(unrotate_args){.w = m->w, .outputs = outputs, .routes = routes},
                              rows);
    gpu_barrier(b->gpu);
}

/* ---- A sublayer's two ends ---- */

static bool try_fused_in_proj(gpu_backend *b, add_norm_args norm, const gpu_matrix *in,
                              const gpu_matrix *side) {
    gpu *g = b->gpu;
    const gpu_scratch *s = &b->model.scratch;
    if (!is_small_batch(b) || !g->kernels->fused_in_proj) return false;
    uint rows = b->step->rows;
    matmul_args in_args =
        gpu_matmul_args(in, (matmul_args){.inputs = s->in_inputs, .outputs = s->in_outputs, .rows = rows});
    matmul_args side_args = {0};
    if (side)
        side_args = gpu_matmul_args(
            side, (matmul_args){.inputs = s->normed, .outputs = s->side_outputs, .rows = rows});
    norm = with_residual(b, norm);
    return g->kernels->fused_in_proj(g, &norm, config_of(b)->hidden, b->pending.top_k, &in_args, &side_args);
}

/* From scratch.normed to `outputs`, with the kernels that conv_proj left in scratch.side_outputs. */
static void convolve_blocks(gpu_backend *b, const gpu_sublayer *l, conv_side side, gpu_ptr outputs) {
    const gpu_scratch *s = &b->model.scratch;
    const block_conv *w = &l->host->conv;
    const size_t hidden = config_of(b)->hidden, side_bytes = sizeof(float) * side * w->taps * hidden;
    block_conv_args args = {.spans = b->metadata.spans,
                            .inputs = s->normed,
                            .outputs = outputs,
                            .base = l->conv_base + side_bytes,
                            .dynamic = s->side_outputs + side_bytes / w->group,
                            .dynamic_stride = matrix_out_dim(l->conv_proj.w),
                            .hidden = hidden,
                            .taps = w->taps,
                            .group = w->group};
    b->gpu->kernels->block_conv(b->gpu, &args, b->step->span_count, b->metadata.max_span_rows);
    gpu_barrier(b->gpu);
}

/* add_norm, and then the matmuls with `in`, which may be absent, and with `side`, which is plain or NULL. */
static void normalize_and_project(gpu_backend *b, gpu_ptr norm, const gpu_matrix *in,
                                  const gpu_matrix *side) {
    const gpu_scratch *s = &b->model.scratch;
    add_norm_args args = {.w = in->w,
                          .inputs = s->in_inputs,
                          .norm = norm,
                          .normed = side ? s->normed : 0,
                          .sum = s->residual[!b->residual],
                          .sum_stride = config_of(b)->hidden};
    if (!try_fused_in_proj(b, args, in, side)) {
        add_norm(b, args, b->step->rows);
        gpu_barrier(b->gpu);
        if (side) matmul(b, side, s->normed, s->side_outputs);
        if (in->w.data) matmul(b, in, s->in_inputs, s->in_outputs);
    }
    b->residual = !b->residual;
    gpu_barrier(b->gpu);
}

/* A draft's matrices are not rotated, so a convolution's outputs are the inputs of `in` as they stand. */
static void begin_sublayer(gpu_backend *b, const gpu_sublayer *l, const gpu_matrix *in,
                           const gpu_matrix *side) {
    const gpu_scratch *s = &b->model.scratch;
    if (!has_block_conv(l->host)) {
        normalize_and_project(b, l->norm, in, side);
        return;
    }
    normalize_and_project(b, l->norm, &(gpu_matrix){0}, &l->conv_proj);
    convolve_blocks(b, l, CONV_INPUT, s->in_inputs);
    matmul(b, in, s->in_inputs, s->in_outputs);
    gpu_barrier(b->gpu);
}

static swiglu_rotate_args out_proj_args(const gpu_backend *b, const gpu_matrix *out, gpu_ptr source) {
    const gpu_scratch *s = &b->model.scratch;
    return (swiglu_rotate_args){.w = out->w,
                                .codebook = out->codebook,
                                .source = source,
                                .inputs = s->out_inputs,
                                .outputs = s->pending};
}

static bool can_fuse_gemv(const gpu_backend *b, const swiglu_rotate_args *args) {
    return is_small_batch(b) && matrix_is_trellis(args->w) && swiglu_dim(args) <= b->gpu->caps.max_fused_dim;
}

/* Makes the inputs of a sublayer's last matmul. Returns true if that ran too, fused. Otherwise the caller
 * launches it, after a barrier. */
static bool begin_out_proj(gpu_backend *b, const swiglu_rotate_args *args, uint rows) {
    const gpu_kernels *k = b->gpu->kernels;
    const bool fused = can_fuse_gemv(b, args);
    (fused ? k->fused_gemv : k->swiglu_rotate)(b->gpu, args, rows);
    return fused;
}

static void end_sublayer(gpu_backend *b, const gpu_sublayer *l, const gpu_matrix *out,
                         swiglu_rotate_args args) {
    if (has_block_conv(l->host)) args.outputs = b->model.scratch.normed;
    if (!begin_out_proj(b, &args, b->step->rows)) {
        gpu_barrier(b->gpu);
        matmul(b, out, args.inputs, args.outputs);
    }
    gpu_barrier(b->gpu);
    if (has_block_conv(l->host)) convolve_blocks(b, l, CONV_OUTPUT, b->model.scratch.pending);
    b->pending = (pending_output){.w = out->w};
}

static void end_mixer(gpu_backend *b, const gpu_sublayer *l, uint dim) {
    swiglu_rotate_args args = out_proj_args(b, &l->out_proj, b->model.scratch.mixer_out);
    args.source_dim = dim;
    end_sublayer(b, l, &l->out_proj, args);
}

/* ---- DeltaNet ---- */

static deltanet_args deltanet_args_of(const gpu_backend *b, const gpu_sublayer *l) {
    const gpu_model *m = &b->model;
    const model_config *c = &m->target.weights->config;
    size_t index = l->host->cache_index;
    size_t replay_bytes = (size_t)b->base.max_verify_rows * m->replay_stride * sizeof(float);
    return (deltanet_args){.spans = b->metadata.spans,
                           .qkvz = m->scratch.in_outputs,
                           .ab = m->scratch.side_outputs,
                           .mixer_out = m->scratch.mixer_out,
                           .replay = m->scratch.replay + index * replay_bytes,
                           .prepared = m->scratch.partials,
                           .conv = l->conv,
                           .decay = l->decay,
                           .dt_bias = l->dt_bias,
                           .norm = l->head_norm,
                           .state_offset = index * c->value_heads * delta_head_bytes(),
                           .qkvz_stride = matrix_out_dim(l->in_proj.w),
                           .z_start = part_start(l->in_proj.w, 1),
                           .ab_stride = matrix_out_dim(l->ab.w),
                           .b_start = part_start(l->ab.w, 1),
                           .replay_stride = m->replay_stride,
                           .key_heads = c->key_heads,
                           .value_heads = c->value_heads,
                           .epsilon = c->norm_eps};
}

static void run_deltanet(gpu_backend *b, const gpu_sublayer *l) {
    begin_sublayer(b, l, &l->in_proj, &l->ab);
    const gpu_kernels *k = b->gpu->kernels;
    deltanet_args args = deltanet_args_of(b, l);
    bool fused = is_small_batch(b) && k->fused_deltanet &&
                 k->fused_deltanet(b->gpu, l->in_proj.w, &args, b->step->span_count);
    if (!fused) {
        unrotate(b, &l->in_proj, args.qkvz, 0, b->step->rows);
        /* The self-test's few rows stand in for a prompt. */
        int span_rows = MAX(b->metadata.max_span_rows, b->force_gemm ? 2 * MAX_VERIFY_SPAN : 0);
        k->deltanet(b->gpu, &args, b->step->span_count, span_rows);
    }
    gpu_barrier(b->gpu);
    end_mixer(b, l, args.value_heads * DELTA_DIM);
}

/* A recurrent state cannot be rolled back. So verification left it alone and saved each row's qkv and ab
 * in scratch.replay, and the accepted rows now run again from those. */
mach_status gpu_commit(backend *base, const int *accepted, mach_err *err) {
    (void)err; /* the next wait reports */
    gpu_backend *b = gpu_backend_of(base);
    const weights *w = base->weights;
    int spans = w->config.deltanet_layers ? gpu_stage_replay(b, accepted) : 0;
    for (int i = 0; spans > 0 && i < w->sublayer_count; i++) {
        if (w->sublayers[i].kind != SUBLAYER_DELTANET) continue;
        deltanet_args args = deltanet_args_of(b, &b->model.target.sublayers[i]);
        args.qkvz = args.replay;
        args.ab = args.replay + (size_t)w->sublayers[i].deltanet.qkv.rows * sizeof(float);
        args.qkvz_stride = args.ab_stride = args.replay_stride;
        args.mixer_out = 0;
        b->gpu->kernels->deltanet(b->gpu, &args, spans, MAX_VERIFY_SPAN);
    }
    gpu_barrier(b->gpu);
    b->gpu->driver->submit(b->gpu); /* so it runs while the host lays out the next step */
    return MACH_OK;
}

/* ---- Attention ---- */

static attention_args attention_args_of(const gpu_backend *b, const gpu_decoder *d, const gpu_sublayer *l) {
    const model_config *c = &d->weights->config;
    const sublayer *w = l->host;
    const gpu_scratch *s = &b->model.scratch;
    const kv_place place = kv_place_of(&d->kv, w);
    return (attention_args){.rows = b->metadata.rows[place.home],
                            .tiles = b->metadata.tiles,
                            .qkv = s->in_outputs,
                            .rope_cos_sin = b->metadata.rope_cos_sin,
                            .q_norm = l->q_norm,
                            .k_norm = l->k_norm,
                            .mixer_out = s->mixer_out,
                            .partials = s->partials,
                            .page_offset = place.offset + place.index * d->kv.layer_bytes,
                            .qkv_stride = matrix_out_dim(l->in_proj.w),
                            .k_start = part_start(l->in_proj.w, 1),
                            .v_start = part_start(l->in_proj.w, 2),
                            .heads = c->heads,
                            .kv_heads = c->kv_heads,
                            .head_dim = c->head_dim,
                            .rotary_dim = c->rotary_dim,
                            .gated = w->attention.gated,
                            .window = w->attention.window,
                            .bidirectional = w->attention.bidirectional,
                            .query_gain = w->attention.scale / (1 / sqrtf((float)c->head_dim)),
                            .epsilon = c->norm_eps};
}

static void add_qkv_bias(gpu_backend *b, const gpu_sublayer *l) {
    const attention_weights *w = &l->host->attention;
    for (uint part = 0; part < COUNT_OF(l->bias); part++) {
        add_bias_args args = {.values = b->model.scratch.in_outputs +
                                        part_start(l->in_proj.w, part) * sizeof(float),
                              .bias = l->bias[part],
                              .stride = matrix_out_dim(l->in_proj.w),
                              .dim = part == 0 ? w->q.rows : w->k.rows};
        b->gpu->kernels->add_bias(b->gpu, &args, b->step->rows);
    }
    gpu_barrier(b->gpu);
}

static void run_attention(gpu_backend *b, const gpu_sublayer *l) {
    begin_sublayer(b, l, &l->in_proj, NULL);
    unrotate(b, &l->in_proj, b->model.scratch.in_outputs, 0, b->step->rows);
    if (l->host->attention.bias) add_qkv_bias(b, l);
    attention_args args = attention_args_of(b, b->decoder, l);
    b->gpu->kernels->qk_norm_rope(b->gpu, &args, b->step->rows);
    gpu_barrier(b->gpu);
    gpu_attend(b->gpu, &b->metadata.schedule, args);
    end_mixer(b, l, args.heads * args.head_dim);
}

/* ---- MLPs and experts ---- */

static swiglu_rotate_args down_proj_args(const gpu_backend *b, const gpu_mlp *mlp, gpu_ptr gate_up) {
    swiglu_rotate_args args = out_proj_args(b, &mlp->down, gate_up);
    args.previous = mlp->gate_up.w;
    return args;
}

static void run_mlp(gpu_backend *b, const gpu_sublayer *l) {
    begin_sublayer(b, l, &l->mlp.gate_up, NULL);
    end_sublayer(b, l, &l->mlp.down, down_proj_args(b, &l->mlp, b->model.scratch.in_outputs));
}

static swiglu_rotate_args routed_down_args(const gpu_backend *b, const gpu_mlp *experts) {
    const gpu_scratch *s = &b->model.scratch;
    swiglu_rotate_args args = down_proj_args(b, experts, s->routed_gate_up);
    args.routes = s->routes;
    args.inputs = s->routed_inputs;
    args.outputs = s->pending_routed;
    return args;
}

/* From the inputs that `route` made to scratch.pending_routed, still rotated. */
static void run_routed_experts(gpu_backend *b, const gpu_mlp *experts) {
    gpu *g = b->gpu;
    const model_config *c = config_of(b);
    const gpu_scratch *s = &b->model.scratch;
    uint rows = b->step->rows * c->active_experts;
    uint gate_up_size = g->kernels->matmul_group_size(g, experts->gate_up.w, rows, c->experts, b->force_gemm);
    uint down_size = g->kernels->matmul_group_size(g, experts->down.w, rows, c->experts, b->force_gemm);

    /* `route` left each row in a group of its own. */
    uint groups = rows;
    matmul_args args = {.inputs = s->routed_inputs, .outputs = s->routed_gate_up, .groups = s->groups};
    if (!is_small_batch(b)) {
        uint group_size = MIN(gate_up_size, down_size);
        groups = MIN(rows, c->experts + rows / group_size); /* each expert's last group may be partial */
        args.sorted_rows = s->sorted_rows;
        g->kernels->sort_by_expert(g, &(sort_by_expert_args){.routes = s->routes,
                                                             .groups = s->groups,
                                                             .sorted_rows = s->sorted_rows,
                                                             .rows = rows,
                                                             .experts = c->experts,
                                                             .group_size = group_size,
                                                             .group_count = groups});
        gpu_barrier(g);
    }
    gpu_grouped_matmul(g, &experts->gate_up, args, gate_up_size, groups);
    gpu_barrier(g);

    swiglu_rotate_args down = routed_down_args(b, experts);
    args.outputs = down.outputs;
    if (!begin_out_proj(b, &down, rows)) {
        gpu_barrier(g);
        gpu_grouped_matmul(g, &experts->down, args, down_size, groups);
    }
}

static bool try_fused_experts(gpu_backend *b, const gpu_mlp *experts, const route_args *route,
                              const swiglu_rotate_args *shared) {
    gpu *g = b->gpu;
    swiglu_rotate_args down = routed_down_args(b, experts);
    if (!g->kernels->fused_experts || !matrix_is_trellis(experts->gate_up.w)) return false;
    if (!can_fuse_gemv(b, &down) || (shared->w.data && !can_fuse_gemv(b, shared))) return false;
    matmul_args gate_up =
        gpu_matmul_args(&experts->gate_up, (matmul_args){.outputs = b->model.scratch.routed_gate_up});
    g->kernels->fused_experts(g, route, &gate_up, &down, shared, b->step->rows);
    return true;
}

static void stage_stack(gpu *g, gpu_matrix *m, gpu_ptr to) {
    g->driver->copy(g, to, m->w.data, m->stack_bytes);
    if (m->later_parts) m->later_parts += to - m->w.data;
    m->w.data = to;
}

/* Prefill reads every expert, and some several times, so those in host memory cross the bus once, as a copy.
 */
static gpu_mlp experts_for_step(gpu_backend *b, const gpu_sublayer *l) {
    gpu_mlp experts = l->experts;
    if (!l->pinned || !b->model.scratch.staging || !staging_pays(config_of(b), b->step->rows)) return experts;
    stage_stack(b->gpu, &experts.gate_up, b->model.scratch.staging);
    stage_stack(b->gpu, &experts.down, b->model.scratch.staging + experts.gate_up.stack_bytes);
    return experts;
}

/* A shared expert needs no routing, so it runs ahead, beside the routed experts' first launches. */
static void run_moe(gpu_backend *b, const gpu_sublayer *l) {
    const model_config *c = config_of(b);
    const gpu_scratch *s = &b->model.scratch;
    uint tokens = b->step->rows, router_stride = matrix_out_dim(l->router.w);
    const gpu_mlp experts = experts_for_step(b, l);
    begin_sublayer(b, l, &l->mlp.gate_up, &l->router);

    route_args route = {.w = experts.gate_up.w,
                        .router_logits = s->side_outputs,
                        .normed = s->normed,
                        .routes = s->routes,
                        .groups = s->groups,
                        .inputs = s->routed_inputs,
                        .router_stride = router_stride,
                        .hidden = c->hidden,
                        .experts = c->experts,
                        .top_k = c->active_experts};
    swiglu_rotate_args shared = down_proj_args(b, &l->mlp, s->in_outputs);
    shared.gate_logits = s->side_outputs + part_start(l->router.w, 1) * sizeof(float);
    shared.gate_stride = router_stride;
    if (!try_fused_experts(b, &experts, &route, &shared)) {
        b->gpu->kernels->route(b->gpu, &route, tokens);
        bool shared_done = !shared.w.data || begin_out_proj(b, &shared, tokens);
        gpu_barrier(b->gpu);
        if (!shared_done) matmul(b, &l->mlp.down, shared.inputs, shared.outputs);
        run_routed_experts(b, &experts);
    }
    gpu_barrier(b->gpu);
    unrotate(b, &experts.down, s->pending_routed, s->routes, tokens * c->active_experts);
    b->pending = (pending_output){
        .w = l->mlp.down.w, .top_k = c->active_experts, .routed_stride = matrix_out_dim(l->experts.down.w)};
}

void gpu_run(backend *base, const sublayer *s) {
    static void (*const run[SUBLAYER_KINDS])(gpu_backend *,
                                             const gpu_sublayer *) = {[SUBLAYER_ATTENTION] = run_attention,
                                                                      [SUBLAYER_DELTANET] = run_deltanet,
                                                                      [SUBLAYER_MLP] = run_mlp,
                                                                      [SUBLAYER_MOE] = run_moe};
    gpu_backend *b = gpu_backend_of(base);
    if (step_failed(b)) return;
    run[s->kind](b, &b->decoder->sublayers[s - b->decoder->weights->sublayers]);
    b->pending.residual_scale = s->residual_scale;
}

/* ---- The draft's context ---- */

/* Stores residual + pending and changes neither, so it needs no barrier before the next add_norm. */
void gpu_save_aux_hidden(backend *base, int index) {
    gpu_backend *b = gpu_backend_of(base);
    if (step_failed(b)) return;
    size_t hidden = config_of(b)->hidden;
    add_norm_args args = {.sum = b->model.scratch.aux_hidden + index * hidden * sizeof(float),
                          .sum_stride = base->draft->aux_count * hidden};
    add_norm(b, args, b->step->rows);
}

/* A draft's QKV matrix without its q. */
static gpu_matrix kv_proj_of(const gpu_matrix *qkv) {
    fused_matrix w = qkv->w;
    w.data = qkv->later_parts;
    w.first_out_dim = w.other_out_dim;
    w.kind -= 256; /* one part fewer, as fused_matrix counts them */
    return (gpu_matrix){.w = w};
}

/* Every draft layer's keys and values come from one context: the auxiliary hidden states, side by side,
 * times the matrix `fuse`, and then RMSNorm. */
void gpu_write_draft_kv(backend *base) {
    gpu_backend *b = gpu_backend_of(base);
    if (step_failed(b)) return;
    gpu *g = b->gpu;
    const gpu_model *m = &b->model;
    const gpu_scratch *s = &m->scratch;
    const model_config *c = &m->draft.weights->config;
    gpu_barrier(g);
    matmul(b, &m->fuse, s->aux_hidden, s->in_outputs);
    gpu_barrier(g);
    add_norm_args norm = {
        .residual = s->in_outputs, .norm = m->context_norm, .normed = s->normed, .epsilon = c->norm_eps};
    g->kernels->add_norm(g, &norm, b->step->rows, c->hidden, 0);
    gpu_barrier(g);

    for (int i = 0; i < m->draft.weights->sublayer_count; i++) {
        const gpu_sublayer *l = &m->draft.sublayers[i];
        if (l->host->kind != SUBLAYER_ATTENTION) continue;
        gpu_matrix kv = kv_proj_of(&l->in_proj);
        matmul(b, &kv, s->normed, s->in_outputs);
        gpu_barrier(g);
        attention_args args = attention_args_of(b, &m->draft, l);
        args.rope_cos_sin = b->metadata.draft_rope_cos_sin;
        args.heads = args.k_start = 0;
        args.v_start = part_start(kv.w, 1);
        args.qkv_stride = matrix_out_dim(kv.w);
        g->kernels->qk_norm_rope(g, &args, b->step->rows);
        gpu_barrier(g);
    }
}

/* ---- The head ---- */

void gpu_logits(backend *base) {
    gpu_backend *b = gpu_backend_of(base);
    uint outputs = b->step->output_count;
    if (step_failed(b) || outputs == 0) return;
    const gpu_model *m = &b->model;
    add_norm_args norm = {
        .gather = b->metadata.output_rows, .norm = b->decoder->final_norm, .normed = m->scratch.normed};
    add_norm(b, norm, outputs);
    gpu_barrier(b->gpu);
    matmul_args args = {.inputs = m->scratch.normed,
                        .outputs = m->scratch.logits,
                        .rows = outputs,
                        .out_stride = matrix_out_dim(m->head.w)};
    gpu_matmul(b->gpu, &m->head, args, b->force_gemm);
    if (has_selector(b->step->draft))
        gpu_matmul(b->gpu, &m->selector,
                   (matmul_args){.inputs = args.inputs, .outputs = m->scratch.gates, .rows = outputs},
                   b->force_gemm);
    gpu_barrier(b->gpu);
    if (!m->exact_tokens) return;
    /* Some rows of a quantised head are also kept in FP32, and their logits replace the others. */
    args.scatter = m->exact_tokens;
    gpu_matmul(b->gpu, &m->exact_head, args, b->force_gemm);
    gpu_barrier(b->gpu);
}

void gpu_sample(gpu_backend *b) {
    const gpu_scratch *s = &b->model.scratch;
    sample_args args = {.requests = gpu_ptr_of(b->metadata.requests.device),
                        .results = s->results,
                        .logits = s->logits,
                        .adjusted = s->adjusted,
                        .candidates = s->candidates,
                        .summaries = s->summaries,
                        .vocab = b->model.vocab,
                        .stride = matrix_out_dim(b->model.head.w)};
    b->gpu->kernels->sample(b->gpu, &args, b->step->output_count);
}
