/* A sublayer is add_norm, and then matmuls that alternate with small kernels:
 *
 *     attention   add_norm, QKV, qk_norm_rope, attention, [merge,] output_gate, out
 *     DeltaNet    add_norm, QKV Z AB, [conv1d,] delta rule, output_gate, out
 *     MLP         add_norm, gate-up, swiglu, down
 *     experts     add_norm, router and shared gate-up, route, gate-up, swiglu, down
 *
 * In DFlash 2, conv_add_norm and conv_input take the place of add_norm.
 *
 * A *mixer* is attention or DeltaNet. A *job* is one matrix's matmul; a launch runs up to three. A trellis
 * matrix has a Hadamard transform on either side, with the signs and scales `su` on its input and `sv` on its
 * output, which the small kernels apply. So a sublayer's last output stays *pending* until the next add_norm.
 *
 * The number of rows chooses among kernels here, but never what they compute. */
#include "backend/cuda/forward.h"

/* Above this many output values for each SM, GEMM beats GEMV. */
enum { GEMM_OUTPUTS_PER_SM = 4800 };

static const model_config *config_of(const forward_pass *p) {
    return &p->meta->decoder->weights->config;
}

static matmul_job job_of(const device_matrix *w, const job_buffers *buffers, job_kind kind) {
    return (matmul_job){
        .w = *w, .in = buffers->in, .out = buffers->out, .row_scales = buffers->row_scales, .kind = kind};
}

/* Chooses GEMV or GEMM for jobs that are launched together. For GEMM, the average expert must also have
 * over half the inputs that fit in a GEMV's group, since many then need two. */
static void choose_kernel(const forward_pass *p, matmul_job *jobs, int count) {
    const routing *r = &p->model->scratch.route;
    const bool routed = jobs->kind != JOB_DENSE;
    const int64_t inputs = (int64_t)p->meta->shape.rows * (routed ? r->top_k : 1);
    int64_t results = 0;
    for (int i = 0; i < count; i++) results += inputs * jobs[i].w.m;
    const bool use_gemm = p->meta->shape.rows > GEMM_GROUP / 2 &&
                          results > (int64_t)GEMM_OUTPUTS_PER_SM * p->queue->sm_count &&
                          (!routed || inputs > (int64_t)GEMV_GROUP / 2 * r->experts);
    for (int i = 0; i < count; i++) jobs[i].use_gemm = use_gemm;
}

/* The persistent kernel needs the GPU to itself: two that each held some SMs would wait for ever for the
 * rest. graph_launch keeps this process's apart, and the driver's time slices keep other processes', but for
 * MPS. */
static bool may_run_persistent(const forward_pass *p) {
    return p->meta->shape.use_graph && !p->queue->mps && p->meta->shape.rows <= PERSISTENT_ROWS &&
           p->meta->decoder->weights->config.experts;
}

static matmul_input input_of(const matmul_job *job) {
    return (matmul_input){.values = (f16 *)job->in,
                          .su = job->w.su,
                          .n = job->w.n,
                          .width = job->w.width,
                          .interleaved = job->use_gemm,
                          .row_scales = job->row_scales};
}

static matmul_output output_of(const matmul_job *job) {
    return (matmul_output){.values = job->out,
                           .sv = job->w.sv,
                           .m = job->w.m,
                           .gain = job->w.sv ? job->w.gain : 1,
                           .row_scales = job->row_scales};
}

static void matmul(const forward_pass *p, const matmul_job *jobs, int count, bool early_launch) {
    matmul_args a = {
        .route = p->route, .job_count = count, .rows = p->meta->shape.rows, .early_launch = early_launch};
    memcpy(a.jobs, jobs, count * sizeof *jobs);
    if (jobs->use_gemm)
        launch_gemm(p->queue, &a);
    else
        (jobs->kind == JOB_DENSE ? launch_gemv : launch_grouped_gemv)(p->queue, &a);
}

static add_norm_args add_norm_of(const forward_pass *p, const float *norm, const matmul_job *jobs,
                                 int count) {
    const device_model *m = p->model;
    add_norm_args a = {
        .residual = p->residual,
        .pending = p->pending,
        .pending_routed = p->pending_routed,
        .pending_weight = p->pending.m && p->pending_routed.m ? m->scratch.shared_weight : NULL,
        .route = p->route,
        .norm = norm,
        .next_input_count = count,
        .hidden = m->config->hidden,
        .eps = config_of(p)->norm_eps,
    };
    for (int i = 0; i < count; i++) a.next_inputs[i] = input_of(&jobs[i]);
    return a;
}

/* Where the next add_norm writes the residual. */
static float *next_residual(const forward_pass *p) {
    float *const *both = p->model->scratch.residual;
    return p->aux_hidden ? p->aux_hidden : both[p->residual == both[0]];
}

static void advance_residual(forward_pass *p) {
    p->residual = next_residual(p);
    p->aux_hidden = NULL;
}

static block_conv_args block_conv_of(const forward_pass *p, const device_sublayer *l) {
    return (block_conv_args){.rows = p->meta->rows,
                             .spans = p->meta->spans,
                             .base = l->conv_base,
                             .dynamic = p->model->scratch.conv_kernels,
                             .hidden = p->model->config->hidden,
                             .taps = l->host->conv.taps,
                             .group = l->host->conv.group};
}

/* add_norm, in the form that suits what is pending. */
static void add_pending(const forward_pass *p, int rows, const add_norm_args *a) {
    if (p->pending_conv) {
        const block_conv_args conv = block_conv_of(p, p->pending_conv);
        launch_conv_add_norm(p->queue, rows, a, &conv);
    } else {
        launch_add_norm(p->queue, rows, a);
    }
}

/* Makes the jobs' inputs, and `normed` if that is not NULL. */
static void add_norm(forward_pass *p, const float *norm, const matmul_job *jobs, int count, float *normed) {
    add_norm_args a = add_norm_of(p, norm, jobs, count);
    a.next_residual = next_residual(p);
    a.normed = normed;
    advance_residual(p);
    add_pending(p, p->meta->shape.rows, &a);
}

/* add_norm and a convolution. A draft's matrices are not rotated, so its jobs can share the one input. */
static void add_norm_and_convolve(forward_pass *p, const device_sublayer *l, matmul_job *jobs, int count) {
    const device_scratch *w = &p->model->scratch;
    const matmul_job projection = job_of(&l->conv_proj, &(job_buffers){.in = (f16 *)jobs[1].in}, JOB_DENSE);
    add_norm(p, l->norm, &projection, 1, w->normed);
    launch_conv_input(p->queue, p->meta->shape.rows,
                      &(conv_input_args){.conv = block_conv_of(p, l),
                                         .projection = projection.w,
                                         .projection_input = projection.in,
                                         .normed = w->normed,
                                         .next_input = input_of(jobs),
                                         .gain = l->conv_gain});
    for (int i = 1; i < count; i++) jobs[i].in = jobs->in;
}

/* add_norm, and the sublayer's input projections. */
static void begin_sublayer(forward_pass *p, const device_sublayer *l, matmul_job *jobs, int count,
                           float *normed) {
    choose_kernel(p, jobs, count);
    if (has_block_conv(l->host))
        add_norm_and_convolve(p, l, jobs, count);
    else
        add_norm(p, l->norm, jobs, count, normed);
    matmul(p, jobs, count, normed != NULL);
}

/* The sublayer's output projection, whose result is left pending. */
static void end_sublayer(forward_pass *p, const device_sublayer *l, const matmul_job *job) {
    matmul(p, job, 1, false);
    p->pending = output_of(job);
    p->pending_routed = (matmul_output){0};
    p->pending_conv = has_block_conv(l->host) ? l : NULL;
}

void forward_embed(forward_pass *p) {
    const device_model *m = p->model;
    const embed_args a = {
        .table = m->embedding,
        .rows = p->meta->rows,
        .residual = m->scratch.residual[0],
        .mailbox = may_run_persistent(p) ? m->scratch.mailboxes[p->mailbox] : NULL,
        .hidden = m->config->hidden,
        .scale = config_of(p)->embedding_scale,
    };
    p->residual = a.residual;
    launch_embed(p->queue, p->meta->shape.rows, &a);
}

/* ---- MLPs ---- */

typedef struct mlp_jobs {
    matmul_job gate;
    matmul_job up;
    matmul_job down;
} mlp_jobs;

static mlp_jobs jobs_of(const device_mlp *mlp, const job_buffers buffers[BUFFERS], bool routed) {
    return (mlp_jobs){.gate = job_of(&mlp->gate, &buffers[BUFFER_GATE], routed ? JOB_ROUTED : JOB_DENSE),
                      .up = job_of(&mlp->up, &buffers[BUFFER_UP], routed ? JOB_ROUTED : JOB_DENSE),
                      .down =
                          job_of(&mlp->down, &buffers[BUFFER_DOWN], routed ? JOB_ROUTED_AGAIN : JOB_DENSE)};
}

static swiglu_io swiglu_of(const mlp_jobs *jobs) {
    return (swiglu_io){
        .gate = output_of(&jobs->gate), .up = output_of(&jobs->up), .down = input_of(&jobs->down)};
}

static void run_mlp(forward_pass *p, const device_sublayer *l) {
    mlp_jobs mlp = jobs_of(&l->dense, p->model->scratch.dense, false);
    choose_kernel(p, &mlp.down, 1);
    begin_sublayer(p, l, (matmul_job[]){mlp.gate, mlp.up}, 2, NULL);
    launch_swiglu(p->queue, p->meta->shape.rows, &(swiglu_args){.dense = swiglu_of(&mlp)});
    end_sublayer(p, l, &mlp.down);
}

static int group_size_for(const forward_pass *p, const matmul_job *routed) {
    const int rows = p->meta->shape.rows;
    if (routed->use_gemm) return gemm_group_size(p->queue, rows * p->route.top_k, p->route.experts);
    return rows > UNGROUPED_ROWS ? GEMV_GROUP : 1;
}

static void run_moe(forward_pass *p, const device_sublayer *l) {
    const device_scratch *w = &p->model->scratch;
    const int rows = p->meta->shape.rows, hidden = p->model->config->hidden;
    const bool has_shared = l->dense.down.m > 0;
    const matmul_job router = job_of(&l->router, &w->dense[BUFFER_ROUTER], JOB_DENSE);
    const device_mlp experts = stager_acquire(p->stager, l);
    mlp_jobs shared = jobs_of(&l->dense, w->dense, false), routed = jobs_of(&experts, w->routed, true);
    choose_kernel(p, &routed.down, 1); /* the others must follow, since they have the same groups */
    routed.gate.use_gemm = routed.up.use_gemm = shared.down.use_gemm = routed.down.use_gemm;
    p->route = w->route;
    p->route.group_size = group_size_for(p, &routed.down);

    begin_sublayer(p, l, (matmul_job[]){router, shared.gate, shared.up}, has_shared ? 3 : 1, w->normed);
    const route_args choice = {
        .route = p->route,
        .logits = output_of(&router),
        .normed = w->normed,
        .gate = input_of(&routed.gate),
        .up = input_of(&routed.up),
        .shared_weight = has_shared ? w->shared_weight : NULL,
        .hidden = hidden,
    };
    launch_route(p->queue, rows, &choice);
    matmul(p, (matmul_job[]){routed.gate, routed.up}, 2, false);
    launch_swiglu(
        p->queue, rows,
        &(swiglu_args){.route = p->route, .dense = swiglu_of(&shared), .routed = swiglu_of(&routed)});
    matmul(p, (matmul_job[]){routed.down, shared.down}, 1 + has_shared, false);
    stager_release(p->stager, l);
    p->pending = has_shared ? output_of(&shared.down) : (matmul_output){0};
    p->pending_routed = output_of(&routed.down);
}

/* ---- Deferred work ----
 *
 * A mixer's output projection and the experts after it are launched only once the next sublayer is known.
 * With few rows, the persistent kernel then runs them with the next mixer's input projections. Its blocks
 * exchange results through a *mailbox* in global memory. */

static matmul_job out_job(const forward_pass *p, const device_sublayer *l) {
    matmul_job job = job_of(&l->out, &p->model->scratch.dense[BUFFER_DOWN], JOB_DENSE);
    choose_kernel(p, &job, 1);
    return job;
}

static void run_deferred(forward_pass *p) {
    float *const aux_hidden = p->aux_hidden; /* it belongs to the add_norm after these */
    p->aux_hidden = NULL;
    if (p->deferred_mixer) {
        const matmul_job out = out_job(p, p->deferred_mixer);
        launch_output_gate(p->queue, p->meta->shape.rows, &p->gate);
        end_sublayer(p, p->deferred_mixer, &out);
    }
    if (p->deferred_moe) run_moe(p, p->deferred_moe);
    p->deferred_mixer = p->deferred_moe = NULL;
    p->aux_hidden = aux_hidden;
}

/* Runs the deferred work as one kernel, with the input projections of the `next` mixer unless that is NULL.
 * False if it cannot. */
static bool run_persistent(forward_pass *p, const device_sublayer *next, const matmul_job jobs[3]) {
    const device_sublayer *mixer = p->deferred_mixer, *l = p->deferred_moe;
    const device_scratch *w = &p->model->scratch;
    const model_config *c = p->model->config;
    if (!may_run_persistent(p) || !l || !mixer) return false;
    const persistent_args a = {
        .gate = p->gate,
        .matrices = {mixer->out, l->router, l->dense.gate, l->dense.up, l->dense.down, l->routed.gate,
                     l->routed.up, l->routed.down, jobs[0].w, jobs[1].w, jobs[2].w},
        .next_outputs = {jobs[0].out, jobs[1].out, jobs[2].out},
        .next_out = next ? next->out : (device_matrix){0},
        .residual = p->residual,
        .mlp_norm = l->norm,
        .next_norm = next ? next->norm : NULL,
        .next_residual = next_residual(p),
        .mailbox = w->mailboxes[p->mailbox],
        .next_mailbox = w->mailboxes[p->mailbox ^ 1],
        .posted = p->gate.mixer_out != w->mixer_out,
        .rows = p->meta->shape.rows,
        .hidden = c->hidden,
        .experts = c->experts,
        .top_k = c->active_experts,
    };
    if (!launch_persistent(p->queue, &a)) return false;
    advance_residual(p);
    p->pending = p->pending_routed = (matmul_output){0};
    p->mailbox ^= 1;
    p->deferred_mixer = p->deferred_moe = NULL;
    return true;
}

static void forward_mlp(forward_pass *p, const device_sublayer *l) {
    run_deferred(p);
    run_mlp(p, l);
}

static void forward_moe(forward_pass *p, const device_sublayer *l) {
    if (p->deferred_moe) run_deferred(p);
    p->deferred_moe = l;
}

/* ---- Mixers ---- */

/* What is left of the mailbox's part for a mixer. Kernels poll for what is posted there, while the one before
 * still runs. {0} is none. */
typedef struct mailbox_room {
    uint8_t *next;
    size_t row_bytes;
} mailbox_room;

/* NULL if there is too little. */
static void *take_room(const forward_pass *p, mailbox_room *room, size_t row_bytes) {
    if (row_bytes > room->row_bytes) return NULL;
    uint8_t *const taken = room->next;
    room->next += p->meta->shape.rows * row_bytes;
    room->row_bytes -= row_bytes;
    return taken;
}

/* Puts the outputs of some jobs there, if all are rotated and fit. Returns the room after them; or none, with
 * the jobs as they were. */
static mailbox_room post_outputs(const forward_pass *p, matmul_job *jobs, int count) {
    mailbox_room room = {.next = p->model->scratch.mailboxes[p->mailbox], .row_bytes = MIXER_MAILBOX_BYTES};
    void *outputs[MAX_JOBS];
    for (int i = 0; i < count; i++) {
        outputs[i] = jobs[i].w.sv ? take_room(p, &room, jobs[i].w.m * sizeof(f16)) : NULL;
        if (!outputs[i]) return (mailbox_room){0};
    }
    for (int i = 0; i < count; i++) jobs[i].out = outputs[i];
    return room;
}

/* Where the persistent kernel runs, it posts attention's q, k and v, or DeltaNet's z. Returns the room after
 * those, for what the mixer posts in turn. */
static mailbox_room begin_mixer(forward_pass *p, const device_sublayer *l, matmul_output outputs[3]) {
    matmul_job jobs[3], posted[3];
    for (int i = 0; i < 3; i++)
        jobs[i] = posted[i] = job_of(&l->in[i], &p->model->scratch.dense[i], JOB_DENSE);
    mailbox_room room = {0};
    if (may_run_persistent(p))
        room =
            l->host->kind == SUBLAYER_DELTANET ? post_outputs(p, &posted[1], 1) : post_outputs(p, posted, 3);
    const bool persistent = run_persistent(p, l, posted);
    for (int i = 0; i < 3; i++) outputs[i] = output_of(persistent ? &posted[i] : &jobs[i]);
    if (persistent) return room;
    run_deferred(p);
    begin_sublayer(p, l, jobs, 3, NULL);
    return (mailbox_room){0};
}

static void end_mixer(forward_pass *p, const device_sublayer *l, output_gate_args gate) {
    const matmul_job out = out_job(p, l);
    gate.next_input = input_of(&out);
    gate.eps = config_of(p)->norm_eps;
    p->gate = gate;
    p->deferred_mixer = l;
}

/* The arguments that do not come from a sublayer's weights or matmuls. */
static deltanet_args deltanet_of(const forward_pass *p, int cache_index) {
    const device_model *m = p->model;
    const model_config *c = m->config;
    const device_scratch *w = &m->scratch;
    const int replay_rows = cache_index * m->max_verify_rows;
    return (deltanet_args){
        .rows = p->meta->rows,
        .spans = p->meta->spans,
        .conv_out = w->conv_out,
        .g_beta = w->g_beta,
        .tickets = w->tickets,
        .replay_qkv = w->replay_qkv + (size_t)replay_rows * m->channels,
        .first_replay_row = STEP_ROWS + replay_rows,
        .mixer_out = w->mixer_out,
        .state_offset = cache_index * m->layer_state_bytes,
        .key_heads = c->key_heads,
        .value_heads = c->value_heads,
        .key_dim = c->key_dim,
        .value_dim = c->value_dim,
        .channels = m->channels,
        .query_scale = 1 / sqrtf((float)c->key_dim),
        .max_span_rows = p->meta->max_span_rows,
    };
}

static void forward_deltanet(forward_pass *p, const device_sublayer *l) {
    matmul_output in[3];
    mailbox_room room = begin_mixer(p, l, in);
    float *const posted_heads = take_room(p, &room, l->out.n * sizeof(float));

    deltanet_args a = deltanet_of(p, l->host->cache_index);
    a.qkv = in[0], a.ab = in[2];
    if (posted_heads) a.mixer_out = posted_heads;
    a.conv = l->conv, a.decay = l->decay, a.dt_bias = l->dt_bias;
    launch_deltanet(p->queue, p->meta->shape.rows, p->meta->shape.spans, &a);
    const int width = a.value_heads * a.value_dim;
    end_mixer(p, l,
              (output_gate_args){.mixer_out = a.mixer_out,
                                 .gates = in[1],
                                 .norm = l->head_norm,
                                 .width = width,
                                 .head_dim = a.value_dim});
}

void forward_commit(const forward_pass *p, const int *accepted) {
    const device_model *m = p->model;
    if (p->meta->replay_rows == 0 || m->config->deltanet_layers == 0) return;
    commit_args a = {.first_layer = deltanet_of(p, 0),
                     .layer_bytes = m->layer_state_bytes,
                     .layer_replay_rows = m->max_verify_rows};
    for (int i = 0; i < p->meta->shape.spans; i++) {
        const int replay_row = p->meta->host_spans[i].replay_row;
        if (replay_row >= 0) a.accepted[replay_row] = (uint8_t)accepted[i];
    }
    launch_commit(p->queue, p->meta->shape.spans, m->config->deltanet_layers, &a);
}

/* The arguments that do not come from a sublayer's weights or matmuls. */
static qk_norm_rope_args qk_norm_rope_of(const forward_pass *p, const device_decoder *d, kv_place place) {
    const model_config *c = &d->weights->config;
    return (qk_norm_rope_args){
        .shape = {.page_offset = place.offset + place.index * d->kv.layer_bytes / 2,
                  .page_heads = d->kv.layers[place.home] * c->kv_heads,
                  .heads = c->heads,
                  .kv_heads = c->kv_heads,
                  .head_dim = c->head_dim,
                  .padded_dim = d->padded_dim},
        .rows = p->meta->rows,
        .spans = place.home == KV_RING ? p->meta->ring_spans : p->meta->spans,
        .layers = 1,
        .frequency = d->rope_frequency,
        .axis = d->rope_axis,
        .queries = p->model->scratch.queries,
        .rotary_dim = c->rotary_dim,
        .eps = c->norm_eps,
        .gain = c->rope_gain,
    };
}

static void attend(const forward_pass *p, const qk_norm_rope_args *cached, float scale,
                   const attention_weights *mask, matmul_input next_input, float *posted_heads) {
    static void (*const launchers[QUERY_TILES])(const device_queue *, int, const attention_args *) = {
        launch_attention_q8, launch_attention_q64, launch_attention_q128};
    const device_scratch *w = &p->model->scratch;
    const step_metadata *s = p->meta;
    const attention_args a = {
        .shape = cached->shape,
        .rows = s->rows,
        .spans = cached->spans,
        .lists = s->lists,
        .queries = w->queries,
        .partial_sums = w->partial_sums,
        .partial_stats = w->partial_stats,
        .mixer_out = w->mixer_out,
        .next_input = next_input,
        .posted_qkv = cached->posted_qkv,
        .posted_heads = posted_heads,
        .scale = scale * (float)M_LOG2E,
        .window = mask->window ? mask->window : INT32_MAX,
        .bidirectional = mask->bidirectional,
    };
    /* A graph's launches cannot depend on the number of tasks, or on whether any are split. */
    for (int tile = 0; tile < QUERY_TILES; tile++) {
        if (!s->task_counts[tile]) continue;
        const int sm_blocks = tile == TILE_Q8 ? attention_q8_blocks(a.shape.padded_dim) : 1;
        int blocks =
            s->shape.use_graph ? sm_blocks * p->queue->sm_count : s->task_counts[tile] * a.shape.kv_heads;
        launchers[tile](p->queue, blocks, &a);
    }
    if (s->needs_merge || s->shape.use_graph || next_input.values)
        launch_attention_merge(p->queue, s->shape.rows, &a);
}

static void forward_attention(forward_pass *p, const device_sublayer *l) {
    qk_norm_rope_args a = qk_norm_rope_of(p, p->meta->decoder, kv_place_of(&p->meta->decoder->kv, l->host));
    a.gates = l->host->attention.gated ? p->model->scratch.gates : NULL;
    a.q_norm = l->q_norm, a.k_norm = l->k_norm;
    mailbox_room room = begin_mixer(p, l, a.qkv);
    a.posted = room.next != NULL;
    a.posted_qkv = take_room(p, &room, qkv_heads(&a.shape) * sizeof(f16) * a.shape.padded_dim);
    if (l->host->attention.bias)
        launch_biased_qk_norm_rope(p->queue, p->meta->shape.rows, &a, l->bias);
    else
        launch_qk_norm_rope(p->queue, p->meta->shape.rows, &a);

    /* A draft's heads need neither a gate nor a rotation, so the merge can make the next matmul's input. */
    const int head_dim = a.shape.head_dim, width = a.shape.heads * head_dim;
    const bool direct = p->meta->shape.drafting && l->out.width == width;
    const matmul_job out = out_job(p, l);
    /* Gates would have to be read after posted heads, which would take as long as waiting. */
    float *const posted_heads = a.gates ? NULL : take_room(p, &room, width * sizeof(float));
    attend(p, &a, l->attention_scale, &l->host->attention, direct ? input_of(&out) : (matmul_input){0},
           posted_heads);
    if (direct) {
        end_sublayer(p, l, &out);
        return;
    }
    end_mixer(p, l,
              (output_gate_args){.mixer_out = posted_heads ? posted_heads : p->model->scratch.mixer_out,
                                 .gates = {.values = a.gates, .m = a.gates ? width : 0, .gain = 1},
                                 .width = width,
                                 .head_dim = head_dim});
}

void forward_run(forward_pass *p, const sublayer *s) {
    static void (*const run[SUBLAYER_KINDS])(forward_pass *, const device_sublayer *) = {
        [SUBLAYER_ATTENTION] = forward_attention,
        [SUBLAYER_DELTANET] = forward_deltanet,
        [SUBLAYER_MLP] = forward_mlp,
        [SUBLAYER_MOE] = forward_moe};
    const device_decoder *d = p->meta->decoder;
    run[s->kind](p, &d->sublayers[s - d->weights->sublayers]);
}

/* ---- The draft's KV cache ---- */

void forward_save_aux_hidden(forward_pass *p, int index) {
    p->aux_hidden = p->model->scratch.aux_hidden + (size_t)index * STEP_ROWS * p->model->config->hidden;
}

/* After the last layer, no sublayer's add_norm is left to save an auxiliary hidden state in passing. */
static void save_last_aux_hidden(forward_pass *p) {
    run_deferred(p);
    const matmul_job unused =
        job_of(&p->model->draft.decoder.sublayers->in[1], &p->model->scratch.dense[BUFFER_GATE], JOB_DENSE);
    add_norm_args a = add_norm_of(p, p->model->draft.context_norm, &unused, 1);
    a.next_residual = p->aux_hidden;
    launch_add_norm(p->queue, p->meta->shape.rows, &a);
}

void forward_write_draft_kv(forward_pass *p) {
    const device_scratch *w = &p->model->scratch;
    const device_draft *d = &p->model->draft;
    const model_config *c = &d->weights->decoder.config;
    const int rows = p->meta->shape.rows;
    matmul_job aux_proj = job_of(&d->aux_proj, &w->dense[BUFFER_DOWN], JOB_DENSE);
    aux_proj.in = w->aux_proj_input;
    choose_kernel(p, &aux_proj, 1);
    launch_concat_aux(p->queue, rows,
                      &(concat_aux_args){.aux_hidden = w->aux_hidden,
                                         .next_input = input_of(&aux_proj),
                                         .count = d->weights->aux_count,
                                         .stride = STEP_ROWS,
                                         .hidden = c->hidden});
    matmul(p, &aux_proj, 1, false);

    /* Every job reads the one context. */
    matmul_job jobs[2 * KV_HOMES] = {0};
    int count = 0;
    const job_buffers values = {.in = w->dense[BUFFER_GATE].in, .out = w->dense[BUFFER_UP].out};
    for (const draft_kv_group *group = d->groups; group < d->groups + KV_HOMES; group++) {
        if (group->keys.m == 0) continue;
        jobs[count++] = job_of(&group->keys, &w->dense[BUFFER_GATE], JOB_DENSE);
        jobs[count++] = job_of(&group->values, &values, JOB_DENSE);
    }
    choose_kernel(p, jobs, count);
    const add_norm_args norm = {
        .pending = output_of(&aux_proj),
        .norm = d->context_norm,
        .next_inputs = {input_of(jobs)},
        .next_input_count = 1,
        .hidden = c->hidden,
        .eps = c->norm_eps,
    };
    launch_add_norm(p->queue, rows, &norm);

    const matmul_job *next = jobs;
    for (kv_home home = 0; home < KV_HOMES; home++) {
        if (d->groups[home].keys.m == 0) continue;
        matmul(p, next, 2, false);
        qk_norm_rope_args a = qk_norm_rope_of(p, &d->decoder, kv_first_place(&d->decoder.kv, home));
        a.qkv[1] = output_of(next++);
        a.qkv[2] = output_of(next++);
        a.layers = d->decoder.kv.layers[home];
        a.k_norm = d->groups[home].k_norms;
        launch_qk_norm_rope(p->queue, rows, &a);
    }
}

/* ---- The outputs ---- */

/* Two more jobs may read the head's input: `exact`, those rows of a quantised head that are also kept
 * unquantised; and a draft's selector. */
void forward_logits(forward_pass *p) {
    const device_model *m = p->model;
    matmul_args heads = {.jobs = {job_of(&m->head, &m->scratch.head, JOB_DENSE),
                                  job_of(&m->exact, &m->scratch.exact, JOB_DENSE)},
                         .job_count = m->exact_count ? 2 : 1,
                         .rows = p->meta->shape.outputs};
    if (p->meta->shape.drafting && m->draft.selector.m)
        heads.jobs[heads.job_count++] = job_of(&m->draft.selector, &m->scratch.selector, JOB_DENSE);
    for (int i = 0; i < heads.job_count; i++) heads.jobs[i].w.gain *= p->meta->decoder->head_gain;
    if (p->aux_hidden) save_last_aux_hidden(p);
    if (heads.rows == 0) return; /* so the deferred work is not needed */
    if (!run_persistent(p, NULL, (matmul_job[3]){0})) run_deferred(p);
    add_norm_args a = add_norm_of(p, p->meta->decoder->final_norm, heads.jobs, 1);
    a.gather = p->meta->output_rows;
    add_pending(p, heads.rows, &a);
    launch_gemv(p->queue, &heads);
}

void forward_sample(forward_pass *p, const sample_request *requests, sample_result *results) {
    const device_model *m = p->model;
    const device_scratch *w = &m->scratch;
    sample_args a = {
        .outputs = requests,
        .logits = w->head.out,
        .adjusted = w->adjusted,
        .exact = w->exact.out,
        .exact_ids = m->exact_ids,
        .summaries = w->summaries,
        .candidates = w->candidates,
        .results = results,
        .sampled = w->sampled,
        .vocab = m->vocab,
        .stride = m->head.m,
        .exact_count = m->exact_count,
        .exact_stride = m->exact.m,
    };
    if (p->meta->shape.outputs) launch_sample(p->queue, p->meta->shape.outputs, &a);
}
