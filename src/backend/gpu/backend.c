/* A compute-shader back end's backend_ops: opening and closing, pages and states, and the two ends of a step.
 */
#include "backend/gpu/backend.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/decoder.h"
#include "base/platform.h"

enum {
    MIN_OUTPUTS = 16,                  /* that a step has room for */
    VERIFY_ROWS = 4 * MAX_VERIFY_SPAN, /* in a step, of all the spans that verify draft tokens */
    SLAB_BYTES = 256 << 20,            /* of blocks in one allocation, unless one block is larger */
};

_Static_assert(sizeof(sample_result) == 42 * sizeof(uint) && sizeof(token_adjustment) == 4 * sizeof(uint),
               "the sampling kernels know these layouts");

/* ---- Pages and states ---- */

static mach_status alloc_slab(void *context, block_slab *slab, mach_err *err) {
    gpu_backend *b = context;
    gpu_ptr at;
    TRY(gpu_alloc(b->gpu, b->blocks, slab->bytes, "hold more tokens", &at, err));
    slab->memory = gpu_address_of(at);
    return MACH_OK;
}

static mach_status reserve_blocks(backend *base, block_kind kind, int count, mach_err *err) {
    gpu_backend *b = gpu_backend_of(base);
    slab_allocator allocator = {.alloc = alloc_slab, .context = b, .max_bytes = SLAB_BYTES};
    return block_pool_reserve(&b->blocks[kind], count, base->block_bytes[kind], allocator, err);
}

static mach_status copy_block(backend *base, block_kind kind, int32_t to, int32_t from, mach_err *err) {
    (void)err; /* the next wait reports */
    gpu_backend *b = gpu_backend_of(base);
    char *const *at = b->blocks[kind].at;
    size_t bytes = base->block_bytes[kind];
    if (bytes && to != from) b->gpu->driver->copy(b->gpu, gpu_ptr_of(at[to]), gpu_ptr_of(at[from]), bytes);
    return MACH_OK;
}

static mach_status read_block(backend *base, block_kind kind, int32_t id, void *bytes, mach_err *err) {
    gpu_backend *b = gpu_backend_of(base);
    if (base->block_bytes[kind] == 0) return MACH_OK;
    return gpu_read(b->gpu, bytes, gpu_ptr_of(b->blocks[kind].at[id]), base->block_bytes[kind], err);
}

static mach_status write_block(backend *base, block_kind kind, int32_t id, const void *bytes, mach_err *err) {
    (void)err; /* the next wait reports */
    gpu_backend *b = gpu_backend_of(base);
    if (base->block_bytes[kind])
        gpu_write(b->gpu, gpu_ptr_of(b->blocks[kind].at[id]), bytes, base->block_bytes[kind]);
    return MACH_OK;
}

/* ---- The ends of a step ---- */

/* A held step may be one submission, which must be too short for a watchdog. A larger one would gain little.
 */
enum { MAX_CHAINED_ROWS = 64 };

static void begin(backend *base, const step *s) {
    gpu_backend *b = gpu_backend_of(base);
    b->step = s;
    b->decoder = s->draft ? &b->model.draft : &b->model.target;
}

static void embed(backend *base) {
    gpu_backend *b = gpu_backend_of(base);
    b->residual = 0;
    b->pending = (pending_output){0};
    b->error.status = gpu_stage_step(b, &b->error);
}

static size_t gate_bytes(const gpu_backend *b) {
    return matrix_out_dim(b->model.selector.w) * sizeof(float);
}

static void sample(backend *base) {
    gpu_backend *b = gpu_backend_of(base);
    gpu *g = b->gpu;
    b->result_count = b->step->output_count;
    if (b->error.status == MACH_OK && b->result_count) b->error.status = gpu_stage_requests(b, &b->error);
    if (b->error.status == MACH_OK && b->result_count) {
        gpu_sample(b);
        g->driver->copy(g, b->results.device, b->model.scratch.results,
                        b->result_count * sizeof(sample_result));
        if (has_selector(b->step->draft))
            g->driver->copy(g, b->gates.device, b->model.scratch.gates, b->result_count * gate_bytes(b));
    }
    g->driver->signal(g);
    b->result_error = b->error;
}

static mach_status await_results(gpu_backend *b, sample_result *results, mach_err *err) {
    TRY(b->gpu->driver->wait_signal(b->gpu, err));
    if (b->result_error.status != MACH_OK)
        return FAIL(err, b->result_error.status, "%s", b->result_error.message);
    if (b->result_count) memcpy(results, b->results.host, b->result_count * sizeof *results);
    return MACH_OK;
}

static mach_status finish(backend *base, sample_result *results, mach_err *err) {
    gpu_backend *b = gpu_backend_of(base);
    if (!b->held) b->gpu->driver->submit(b->gpu); /* the draft's keys and values */
    mach_status status = await_results(b, results, err);
    if (b->held) gpu_release_step(b, status == MACH_OK ? results : NULL);
    return status;
}

static mach_status read_logits(backend *base, int output, float *logits, mach_err *err) {
    gpu_backend *b = gpu_backend_of(base);
    gpu_ptr at = b->model.scratch.logits + sizeof *logits * output * matrix_out_dim(b->model.head.w);
    return gpu_read(b->gpu, logits, at, base->weights->config.vocab * sizeof *logits, err);
}

static mach_status read_gates(backend *base, int outputs, float *gates, mach_err *err) {
    (void)err;
    const gpu_backend *b = gpu_backend_of(base);
    const size_t rank = base->draft->selector.projection.rows;
    for (int i = 0; i < outputs; i++)
        memcpy(gates + i * rank, (const char *)b->gates.host + i * gate_bytes(b), rank * sizeof *gates);
    return MACH_OK;
}

/* ---- Opening and closing ---- */

gpu *gpu_backend_device(backend *b) {
    return gpu_backend_of(b)->gpu;
}

static size_t peak_memory(backend *base) {
    gpu *g = gpu_backend_device(base);
    return g->driver->peak_memory(g);
}

/* Each step takes another token, and so other experts than those in the GPU's caches. */
static mach_status time_step(void *context, double *seconds, mach_err *err) {
    gpu_backend *b = context;
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) TRY(reserve_blocks(&b->base, kind, 1, err));
    int32_t token = (int32_t)(random_word(0, b->timed_steps++) % b->model.vocab);
    step s = {.tokens = &token,
              .spans = &(step_span){.rows = 1, .block_table = &(int32_t){0}},
              .outputs = &(step_output){.forced = -1, .logprobs = -1},
              .rows = 1,
              .span_count = 1,
              .output_count = 1};
    double start = platform_seconds();
    TRY(decoder_step(&b->base, &s, &(sample_result){0}, err));
    *seconds = platform_seconds() - start;
    return MACH_OK;
}

static mach_status alloc_shared(gpu_backend *b, shared_array *a, size_t item_bytes, mach_err *err) {
    return b->gpu->driver->alloc_shared(b->gpu, a, b->base.max_outputs * item_bytes, &a->device, &a->host,
                                        err);
}

static mach_status load(backend *base, mach_err *err) {
    gpu_backend *b = gpu_backend_of(base);
    if (b->loaded) return MACH_OK;
    TRY(b->gpu->driver->start(b->gpu, err));
    TRY(gpu_model_load(&b->model, base, err));
    TRY(gpu_metadata_open(&b->metadata, base->max_rows, err));
    TRY(alloc_shared(b, &b->chained_embeddings, base->weights->config.hidden * sizeof(float), err));
    TRY(alloc_shared(b, &b->chained_spans, sizeof(delta_span), err));
    TRY(alloc_shared(b, &b->results, sizeof(sample_result), err));
    if (has_selector(base->draft)) TRY(alloc_shared(b, &b->gates, gate_bytes(b), err));
    if (b->gpu->driver->tune) TRY(b->gpu->driver->tune(b->gpu, base->weights, time_step, b, err));
    TRY(gpu_self_test(b, err));
    b->loaded = true;
    return MACH_OK;
}

static void close_backend(backend *base) {
    gpu_backend *b = gpu_backend_of(base);
    b->gpu->driver->close(b->gpu);
    gpu_metadata_close(&b->metadata);
    gpu_model_close(&b->model);
    for (int kind = 0; kind < BLOCK_KINDS; kind++) block_pool_close(&b->blocks[kind], NULL);
    free(b);
}

static mach_status supports(const backend *base, const model_config *c, const sublayer *s, mach_err *err) {
    return gpu_model_supports(base, &((const gpu_backend *)base)->gpu->caps, c, s, err);
}

static mach_status measure(backend *base, const backend_options *options, mach_err *err) {
    gpu_backend *b = gpu_backend_of(base);
    const gpu_caps *caps = &b->gpu->caps;
    snprintf(base->description, sizeof base->description, "%.56s on %s", caps->name, caps->driver_version);
    base->max_chained_rows = MAX_CHAINED_ROWS;
    base->max_verify_rows = options->speculative ? VERIFY_ROWS : 0;
    base->max_outputs = MAX(options->max_outputs, MIN_OUTPUTS) + base->max_verify_rows;
    base->max_rows = MAX(base->max_outputs, caps->step_rows);
    if (base->max_rows > caps->max_step_rows)
        return FAIL(err, MACH_ERR_ARGUMENT,
                    "the %s back end takes %d rows in a step at most; run fewer streams", caps->api,
                    caps->max_step_rows);
    TRY(gpu_model_open(&b->model, b->gpu, base, options, err));
    base->load_bytes = b->model.arena.bytes;
    return MACH_OK;
}

static const backend_ops ops = {
    .sublayer_formats = FORMAT_BIT(MATRIX_PLAIN) | FORMAT_BIT(MATRIX_TRELLIS) | QUANTIZED_FORMATS,
    .head_formats = FORMAT_BIT(MATRIX_PLAIN) | FORMAT_BIT(MATRIX_INT5),
    .embedding_formats = ~FORMAT_BIT(MATRIX_TRELLIS), /* whatever matrix_row decodes */
    .supports = supports,
    .measure = measure,
    .load = load,
    .close = close_backend,
    .reserve = reserve_blocks,
    .copy = copy_block,
    .read = read_block,
    .write = write_block,
    .begin = begin,
    .embed = embed,
    .run = gpu_run,
    .save_aux_hidden = gpu_save_aux_hidden,
    .write_draft_kv = gpu_write_draft_kv,
    .logits = gpu_logits,
    .sample = sample,
    .finish = finish,
    .commit = gpu_commit,
    .read_logits = read_logits,
    .read_gates = read_gates,
    .peak_memory = peak_memory,
    .open_tower = gpu_open_tower,
};

mach_status gpu_backend_open(gpu *g, backend **out, mach_err *err) {
    gpu_backend *b = malloc(sizeof *b);
    if (!b) {
        g->driver->close(g);
        return FAIL_MEMORY(err);
    }
    *b = (gpu_backend){.base.ops = &ops, .gpu = g};
    *out = &b->base;
    return MACH_OK;
}
