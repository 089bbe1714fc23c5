/* Measures a model, then loads it into one allocation together with its scratch. */
#include "backend/cuda/model.h"

#include <stdlib.h>

enum { MIN_OUTPUTS = 32, VERIFY_ROWS = 64, LARGE_GPU_BLOCKS = 12 };
#define LARGE_GPU_BYTES ((size_t)20 << 30)

/* A row of the 35B model costs up to 5 MB of logits and replay records. */
static int verify_rows(const backend *b, const draft_weights *draft) {
    if (!draft || b->device.memory_free < LARGE_GPU_BYTES) return VERIFY_ROWS;
    return MIN(MAX(LARGE_GPU_BLOCKS * draft->block, VERIFY_ROWS), MAX_VERIFY_ROWS);
}

static bool is_head_size(int dim, int max) {
    return dim >= TILE && dim <= max && hadamard_block(dim) == dim;
}

static int channels_of(const model_config *c) {
    return 2 * c->key_heads * c->key_dim + c->value_heads * c->value_dim;
}

mach_status device_model_supports(const backend *b, const model_config *c, const sublayer *s, mach_err *err) {
    const int unit = b->draft ? TILE : 8;
    if (c->hidden % unit || c->hidden > MAX_TRANSFORM)
        return backend_refuse(b, err, "hidden size that is over 8192, or not a multiple of %d%s", unit,
                              b->draft ? " with a draft" : "");
    if (s->kind == SUBLAYER_ATTENTION && !is_head_size(c->head_dim, MAX_HEAD_DIM))
        return backend_refuse(b, err, "attention heads whose size is not a power of two from 16 to 256");
    if (s->kind == SUBLAYER_DELTANET &&
        !(is_head_size(c->key_dim, STATE_KEYS) && is_head_size(c->value_dim, STATE_KEYS)))
        return backend_refuse(b, err, "DeltaNet heads whose size is not a power of two from 16 to 128");
    if (s->kind == SUBLAYER_DELTANET && channels_of(c) > MAX_CHANNELS)
        return backend_refuse(b, err, "DeltaNet with over %d channels", MAX_CHANNELS);
    return MACH_OK;
}

/* Measures if there is no memory yet, and fills it if there is. */
static mach_status lay_out(device_model *m, int thread_count, mach_err *err) {
    cuda_arena arena = cuda_arena_make(m->memory, err);
    uploader u = {.arena = &arena, .pinned = &m->pinned, .mapped = m->target.weights->mapped};
    TRY(pool_open(thread_count, &u.pool, err));
    upload_weights(m, &u);
    pool_close(u.pool);
    const size_t staging_bytes = placement_measure(m->pinned.placement, m->pinned.sizes).staging_bytes;
    if (staging_bytes) m->staging = cuda_arena_alloc(&arena, staging_bytes, 1);
    scratch_alloc(m, &arena);
    m->bytes = arena.layout.used;
    return arena.status;
}

static mach_status describe_decoder(device_model *m, device_decoder *d, const weights *w, mach_err *err) {
    const model_config *c = &w->config;
    *d = (device_decoder){.weights = w, .sublayers = calloc(w->sublayer_count, sizeof *d->sublayers)};
    d->padded_dim = c->head_dim <= 64 ? 64 : c->head_dim <= 128 ? 128 : 256;
    const size_t layer_bytes = kv_layer_bytes(c->kv_heads, d->padded_dim, sizeof(f16));
    d->kv = kv_layout_make(w, layer_bytes, m->context, m->block_bytes);
    return d->sublayers ? MACH_OK : FAIL_MEMORY(err);
}

mach_status device_model_measure(device_model *m, backend *b, const backend_options *options, mach_err *err) {
    const weights *w = b->weights;
    const model_config *c = &w->config;
    const draft_weights *draft = options->draft;
    *m = (device_model){
        .config = c, .draft.weights = draft, .vocab = options->vocab, .context = options->context};
    m->pinned = (pinned_weights){.placement = &b->placement, .sizes = &b->movable};
    if (options->speculative) m->max_verify_rows = verify_rows(b, draft);
    m->max_outputs = MAX(options->max_outputs, MIN_OUTPUTS) + m->max_verify_rows;
    m->channels = channels_of(c);
    m->layer_state_bytes =
        (size_t)c->value_heads * head_state_bytes(c->value_dim) + sizeof(f16) * CONV_TAPS * m->channels;
    m->block_bytes[BLOCK_STATE] = m->layer_state_bytes * c->deltanet_layers;
    TRY(describe_decoder(m, &m->target, w, err));
    if (draft) TRY(describe_decoder(m, &m->draft.decoder, &draft->decoder, err));
    return lay_out(m, 1, err);
}

mach_status device_model_load(device_model *m, backend *b, int threads, mach_err *err) {
    TRY(pinned_weights_alloc(&m->pinned, b, err));
    TRY(device_check(cudaMalloc((void **)&m->memory, m->bytes), "hold the model", err));
    TRY(device_check(cudaMemset(m->memory, 0, m->bytes), "load the model", err));
    TRY(lay_out(m, threads, err));
    return device_check(cudaDeviceSynchronize(), "load the model", err);
}

void device_model_free(device_model *m) {
    cudaFree(m->memory);
    pinned_weights_free(&m->pinned);
    free(m->draft.decoder.sublayers);
    free(m->target.sublayers);
}
