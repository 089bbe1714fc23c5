/* Measures a model, then loads it into one allocation together with its scratch. */
#include "backend/cuda/model.h"

#include <stdlib.h>

enum { MAX_PARTIAL_SLOTS = 8192, USUAL_OUTPUTS = 80 };

static bool is_head_size(int dim, int most) {
    return dim >= TILE && dim <= most && hadamard_block(dim) == dim;
}

static int channels_of(const model_config *c) {
    return 2 * c->key_heads * c->key_dim + c->value_heads * c->value_dim;
}

static mach_status check_shape(const model_config *c, mach_error *err) {
    const char *need = NULL;
    if (c->hidden % 8 || c->hidden > MAX_TRANSFORM)
        need = "a hidden size that is a multiple of 8, up to 8192";
    if (c->attention_layers && !is_head_size(c->head_dim, MAX_HEAD_DIM))
        need = "attention heads whose size is a power of two from 16 to 256";
    if (c->deltanet_layers && !(is_head_size(c->key_dim, STATE_KEYS) &&
                                is_head_size(c->value_dim, STATE_KEYS) && channels_of(c) <= MAX_CHANNELS))
        need = "DeltaNet heads whose size is a power of two from 16 to 128, with at most 16384 channels";
    return need ? FAIL(err, MACH_ERR_UNSUPPORTED, "the CUDA back end needs %s; use --device cpu", need)
                : MACH_OK;
}

static const float *upload_floats(uploader *u, const float *values, size_t count) {
    return device_clone(u->arena, values, count, sizeof(float));
}

static const f16 *upload_taps(uploader *u, const float *taps, size_t channels) {
    const size_t count = CONV_TAPS * channels;
    f16 *to = device_carve(u->arena, count, sizeof *to),
        *staging = device_staging(u->arena, count, sizeof *to);
    for (size_t i = 0; staging && i < count; i++)
        staging[i % CONV_TAPS * channels + i / CONV_TAPS] = f16_from_float(taps[i]);
    device_write(u->arena, to, 0, staging, count * sizeof *to);
    free(staging);
    return to;
}

static device_mlp upload_mlp(uploader *u, const mlp_weights *w, int count) {
    device_mlp to;
    to.gate = upload_stack(u, &w->gate, count, sizeof *w);
    to.up = upload_stack(u, &w->up, count, sizeof *w);
    to.down = upload_stack(u, &w->down, count, sizeof *w);
    return to;
}

static device_layer upload_layer(uploader *u, const model_config *c, const layer_weights *w) {
    device_layer to = {0};
    to.mixer_norm = upload_floats(u, w->mixer_norm, c->hidden);
    to.mlp_norm = upload_floats(u, w->mlp_norm, c->hidden);
    if (w->mixer == MIXER_ATTENTION) {
        const attention_weights *a = &w->attention;
        to.in[0] = upload_matrix(u, &a->q);
        to.in[1] = upload_matrix(u, &a->k);
        to.in[2] = upload_matrix(u, &a->v);
        to.out = upload_matrix(u, &a->out);
        to.q_norm = upload_floats(u, a->q_norm, c->head_dim);
        to.k_norm = upload_floats(u, a->k_norm, c->head_dim);
    } else {
        const deltanet_weights *d = &w->deltanet;
        to.in[0] = upload_matrix(u, &d->qkv);
        to.in[1] = upload_matrix(u, &d->z);
        to.in[2] = upload_joined(u, &d->a, &d->b);
        to.out = upload_matrix(u, &d->out);
        to.conv = upload_taps(u, d->conv, d->qkv.rows);
        to.decay = upload_floats(u, d->decay, c->value_heads);
        to.dt_bias = upload_floats(u, d->dt_bias, c->value_heads);
        to.head_norm = upload_floats(u, d->norm, c->value_dim);
    }
    to.dense = upload_mlp(u, c->experts ? &w->moe.shared : &w->mlp, 1);
    if (c->experts) {
        to.routed = upload_mlp(u, w->moe.experts, c->experts);
        to.router = upload_joined(u, &w->moe.router, &w->moe.shared_gate);
    }
    return to;
}

static void upload_weights(device_model *m, const weights *w, uploader *u) {
    const model_config *c = &w->config;
    for (int i = 0; i < c->layers; i++) m->layers[i] = upload_layer(u, c, &w->layers[i]);
    m->final_norm = upload_floats(u, w->final_norm, c->hidden);
    m->rope_frequency = upload_floats(u, c->rope_frequency, COUNT_OF(c->rope_frequency));
    m->head = upload_matrix(u, &w->head);
    m->embedding = upload_embedding(u, w, &m->head);
    m->exact_count = w->head.format == MATRIX_INT5 ? w->head.coded.exact_count : 0;
    if (m->exact_count) {
        const run_matrix *head = &w->head.coded;
        matrix rows = {MATRIX_PLAIN, m->exact_count, c->hidden, .plain = {head->exact_values, FLOAT_F32}};
        m->exact = upload_matrix(u, &rows);
        m->exact_ids = device_clone(u->arena, head->exact_rows, m->exact_count, sizeof(int32_t));
    }
}

/* The most bytes in one input and in one output, among the matrices that share a job's buffers. */
typedef struct extent {
    size_t in, out;
} extent;

static void widen(extent *e, const device_matrix *w) {
    e->in = MAX(e->in, w->width * sizeof(f16));
    e->out =
        MAX(e->out, w->m * (w->codec == CODEC_PLAIN || w->codec == CODEC_INT5 ? sizeof(float) : sizeof(f16)));
}

static void widen_mlp(extent extents[BUFFERS], const device_mlp *mlp) {
    widen(&extents[BUFFER_GATE], &mlp->gate);
    widen(&extents[BUFFER_UP], &mlp->up);
    widen(&extents[BUFFER_DOWN], &mlp->down);
}

static float *carve_floats(device_arena *arena, size_t count) {
    return device_carve(arena, count, sizeof(float));
}

static job_buffers carve_job(device_arena *arena, size_t inputs, extent e) {
    f16 *in = device_carve(arena, inputs, e.in);
    return (job_buffers){in, device_carve(arena, inputs, e.out)};
}

static void carve_workspace(device_model *m, const backend_options *options, device_arena *arena) {
    const model_config *c = m->config;
    const size_t rows = STEP_ROWS, pairs = rows * c->active_experts, outputs = options->max_outputs;
    workspace *w = &m->work;
    extent dense[BUFFERS] = {0}, routed[BUFFERS] = {0}, head = {0};
    for (const device_layer *l = m->layers; l < m->layers + c->layers; l++) {
        for (int i = 0; i < 3; i++) widen(&dense[i], &l->in[i]);
        widen(&dense[BUFFER_DOWN], &l->out);
        widen(&dense[BUFFER_ROUTER], &l->router);
        widen_mlp(dense, &l->dense);
        widen_mlp(routed, &l->routed);
    }
    for (int i = 0; i < BUFFERS; i++) {
        w->dense[i] = carve_job(arena, rows, dense[i]);
        w->routed[i] = carve_job(arena, pairs, routed[i]);
    }
    for (int i = 0; i < 2; i++) w->stream[i] = carve_floats(arena, rows * c->hidden);
    w->gates = carve_floats(arena, c->attention_gate ? rows * c->heads * c->head_dim : 0);
    w->mixed = carve_floats(arena, rows * MAX(c->heads * c->head_dim, c->value_heads * c->value_dim));
    w->convolved = device_carve(arena, rows * m->channels, sizeof(f16));
    w->rates = carve_floats(arena, rows * c->value_heads * 4);

    const size_t head_values = (size_t)c->heads * m->padded_dim;
    w->queries = device_carve(arena, rows * head_values, sizeof(f16));
    w->partial_slots =
        MIN(MAX(options->max_outputs, SPLIT_ROWS) * (split_index(options->context) + 1), MAX_PARTIAL_SLOTS);
    w->partial_sums = carve_floats(arena, w->partial_slots * head_values);
    w->partial_norms = carve_floats(arena, (size_t)w->partial_slots * c->heads * 2);

    w->route = (routing){.experts = c->experts, .active = c->active_experts, .capacity = STEP_ROWS};
    w->route.chosen = device_carve(arena, pairs, sizeof(int32_t));
    w->route.weight = carve_floats(arena, pairs);
    w->route.counts = device_carve(arena, c->experts + 1, sizeof(int32_t));
    w->route.members = device_carve(arena, c->experts * rows, sizeof(int32_t));
    w->route.groups = device_carve(arena, pairs, sizeof(int32_t));
    w->normed = carve_floats(arena, rows * c->hidden);
    w->shared_weight = carve_floats(arena, rows);

    for (int i = 0; i < 2; i++) w->mailboxes[i] = device_carve(arena, MAILBOX_BYTES, 1);

    widen(&head, &m->head);
    w->head = carve_job(arena, outputs, head);
    w->exact = (job_buffers){w->head.in, carve_floats(arena, outputs * m->exact.m)};
    w->adjusted = carve_floats(arena, outputs * m->head.m);
    w->chunk_best = device_carve(arena, outputs * 2 * CEIL_DIV(m->head.m, SAMPLE_CHUNK), sizeof(uint64_t));
    w->candidates = device_carve(arena, outputs * m->head.m, sizeof(uint64_t));
}

/* Measures if there is no memory yet, and fills it if there is. */
static mach_status lay_out(device_model *m, const weights *w, const backend_options *options, pool *threads,
                           mach_error *err) {
    device_arena arena = {.base = m->memory, .err = err};
    uploader u = {.arena = &arena, .pool = threads, .mapped = w->mapped};
    upload_weights(m, w, &u);
    carve_workspace(m, options, &arena);
    m->bytes = arena.used;
    return arena.status;
}

static mach_status refuse(const device_model *m, int outputs, size_t memory_free, mach_error *err) {
    const size_t per_output = (size_t)m->head.m * (2 * sizeof(float) + sizeof(uint64_t));
    const size_t too_many = CEIL_DIV(m->bytes - memory_free, per_output);
    const double need = (double)m->bytes * 0x1p-30, have = (double)memory_free * 0x1p-30;
    if (too_many + USUAL_OUTPUTS <= (size_t)outputs)
        return FAIL(err, MACH_ERR_MEMORY,
                    "the model needs %.1f GiB of GPU memory for so many streams, and %.1f GiB is free; lower "
                    "--max-streams by %zu or more",
                    need, have, too_many);
    return FAIL(err, MACH_ERR_MEMORY,
                "the model needs %.1f GiB of GPU memory and %.1f GiB is free; close other programs that use "
                "the GPU, or use --device cpu",
                need, have);
}

static mach_status allocate(device_model *m, int outputs, size_t memory_free, mach_error *err) {
    if (m->bytes > memory_free) return refuse(m, outputs, memory_free, err);
    TRY(device_check(cudaMalloc((void **)&m->memory, m->bytes), "hold the model", err));
    return device_check(cudaMemset(m->memory, 0, m->bytes), "load the model", err);
}

mach_status device_model_load(device_model *m, const weights *w, const backend_options *options,
                              size_t memory_free, mach_error *err) {
    const model_config *c = &w->config;
    TRY(check_shape(c, err));
    *m = (device_model){
        .config = c, .vocab = options->vocab, .layers = calloc(c->layers, sizeof(device_layer))};
    if (!m->layers) return FAIL_MEMORY(err);
    m->padded_dim = c->head_dim <= 64 ? 64 : c->head_dim <= 128 ? 128 : 256;
    m->channels = channels_of(c);
    m->layer_page_bytes = sizeof(f16) * 2 * c->kv_heads * PAGE_KEYS * m->padded_dim;
    m->layer_state_bytes =
        (size_t)c->value_heads * head_state_bytes(c->value_dim) + sizeof(f16) * CONV_TAPS * m->channels;

    pool *threads;
    TRY(pool_open(options->threads, &threads, err));
    mach_status status = lay_out(m, w, options, threads, err);
    if (status == MACH_OK) status = allocate(m, options->max_outputs, memory_free, err);
    if (status == MACH_OK) status = lay_out(m, w, options, threads, err);
    pool_close(threads);
    return status == MACH_OK ? device_check(cudaDeviceSynchronize(), "load the model", err) : status;
}

void device_model_free(device_model *m) {
    cudaFree(m->memory);
    free(m->layers);
}
