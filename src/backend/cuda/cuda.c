/* The CUDA back end's backend_ops: probing, loading, pages and states, and steps.
 *
 * A short step's forward pass is captured as a CUDA graph. A later step of the same shape only sends its
 * metadata and replays the graph, and its operations do nothing. */
#include "backend/cuda/cuda.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/driver_version.h"
#include "backend/cuda/forward.h"
#include "backend/cuda/graphs.h"
#include "backend/cuda/tower.h"
#include "base/platform.h"

enum { DRIVER_RESERVE = 256 << 20 }; /* left free for kernels' code, graphs and step metadata */
enum {
    MAX_CONTEXT_BYTES = 640 << 20
}; /* that the driver takes for a process, before it allocates anything */

typedef struct cuda_backend {
    backend base;
    device_queue queue;
    device_model model;
    int threads; /* for loading */

    block_pool blocks[BLOCK_KINDS];

    /* Of the last step of each. The target's outlasts a chained draft's forward pass, until `commit`. */
    step_metadata target_metadata;
    step_metadata draft_metadata;

    /* The step that was begun last. */
    const step *step;
    forward_pass pass;
    expert_stager stager;
    graph_cache graphs;
    graph *graph;   /* or NULL */
    bool launching; /* its operations enqueue kernels, and no graph is replayed */
    mach_err error; /* its first */

    /* The step that was sampled last. */
    upload_buffer requests;
    cudaStream_t uploads;
    cudaEvent_t uploaded;
    cudaEvent_t sampled;
    sample_result *results; /* [max_outputs], host memory that the GPU writes */
    float *gates;           /* [max_outputs][the selector's padded rank], likewise */
    int result_count;
    mach_err result_error;
} cuda_backend;

static cuda_backend *self(backend *b) {
    return (cuda_backend *)b;
}

/* ---- Pages and states ---- */

static mach_status alloc_slab(void *context, block_slab *slab, mach_err *err) {
    (void)context;
    return device_check(cudaMalloc((void **)&slab->memory, slab->bytes), "hold more tokens", err);
}

static void free_slab(void *memory, size_t bytes) {
    (void)bytes;
    cudaFree(memory);
}

static mach_status cuda_reserve(backend *b, block_kind kind, int count, mach_err *err) {
    const slab_allocator allocator = {.alloc = alloc_slab};
    return block_pool_reserve(&self(b)->blocks[kind], count, b->block_bytes[kind], allocator, err);
}

/* Waits, unless both ends are on the device. */
static mach_status move_block(backend *b, block_kind kind, void *to, const void *from,
                              enum cudaMemcpyKind direction, mach_err *err) {
    const cudaError_t result =
        cudaMemcpyAsync(to, from, b->block_bytes[kind], direction, self(b)->queue.stream);
    return direction == cudaMemcpyDeviceToDevice
               ? device_check(result, "copy a block", err)
               : device_queue_wait(&self(b)->queue, result, "copy a block", err);
}

static mach_status cuda_copy(backend *b, block_kind kind, int32_t to, int32_t from, mach_err *err) {
    char *const *at = self(b)->blocks[kind].at;
    return b->block_bytes[kind] ? move_block(b, kind, at[to], at[from], cudaMemcpyDeviceToDevice, err)
                                : MACH_OK;
}

static mach_status cuda_read(backend *b, block_kind kind, int32_t id, void *bytes, mach_err *err) {
    char *const *at = self(b)->blocks[kind].at;
    return b->block_bytes[kind] ? move_block(b, kind, bytes, at[id], cudaMemcpyDeviceToHost, err) : MACH_OK;
}

static mach_status cuda_write(backend *b, block_kind kind, int32_t id, const void *bytes, mach_err *err) {
    char *const *at = self(b)->blocks[kind].at;
    return b->block_bytes[kind] ? move_block(b, kind, at[id], bytes, cudaMemcpyHostToDevice, err) : MACH_OK;
}

/* ---- Steps ---- */

static bool is_sound(const cuda_backend *c) {
    return c->error.status == MACH_OK;
}

static void check(cuda_backend *c, cudaError_t result) {
    if (is_sound(c)) c->error.status = device_check(result, "run a step", &c->error);
}

static void cuda_begin(backend *b, const step *s) {
    cuda_backend *c = self(b);
    step_metadata *meta = s->draft ? &c->draft_metadata : &c->target_metadata;
    const size_t old_capacity = meta->upload.buffer.capacity;
    c->step = s;
    if (!s->chained || is_sound(c)) /* or it fails with the step before, which may have left no metadata */
        c->error.status = metadata_stage(meta, s, &c->model, c->blocks, &c->queue, &c->error);
    if (meta->upload.buffer.capacity != old_capacity) graph_cache_clear(&c->graphs);
    if (is_sound(c) && s->chained) metadata_chain(meta, &c->target_metadata, &c->model, &c->queue);

    c->graph = is_sound(c) && meta->shape.use_graph ? graph_cache_find(&c->graphs, &meta->shape) : NULL;
    if (c->graph && !c->graph->exec)
        check(c, cudaStreamBeginCapture(c->queue.stream, cudaStreamCaptureModeThreadLocal));
    c->launching = is_sound(c) && !(c->graph && c->graph->exec);
    if (c->launching) stager_begin(&c->stager, s, meta->shape.use_graph);
    c->pass = forward_begin(&c->queue, &c->model, meta, &c->stager);
}

static void cuda_embed(backend *b) {
    if (self(b)->launching) forward_embed(&self(b)->pass);
}

static void cuda_run(backend *b, const sublayer *s) {
    if (self(b)->launching) forward_run(&self(b)->pass, s);
}

static void cuda_save_aux_hidden(backend *b, int index) {
    if (self(b)->launching) forward_save_aux_hidden(&self(b)->pass, index);
}

static void cuda_logits(backend *b) {
    cuda_backend *c = self(b);
    if (c->launching) forward_logits(&c->pass);
    cudaError_t result = cudaGetLastError();
    if (c->graph && c->launching) result = graph_end_capture(c->graph, c->queue.stream, result);
    check(c, result);
    if (c->graph && is_sound(c)) check(c, graph_launch(&c->graphs, c->graph, c->queue.stream));
}

static void fetch_gates(cuda_backend *c) {
    const size_t bytes = sizeof *c->gates * c->step->output_count * c->model.draft.selector.m;
    check(c, cudaMemcpyAsync(c->gates, c->model.scratch.selector.out, bytes, cudaMemcpyDeviceToHost,
                             c->queue.stream));
}

/* The requests cross on a stream of their own, while the forward pass runs. */
static void cuda_sample(backend *b) {
    cuda_backend *c = self(b);
    if (is_sound(c) && c->step->output_count) {
        c->error.status = requests_stage(&c->requests, c->step, c->model.vocab, c->uploads, &c->error);
        check(c, cudaEventRecord(c->uploaded, c->uploads));
        check(c, cudaStreamWaitEvent(c->queue.stream, c->uploaded, 0));
        if (is_sound(c)) forward_sample(&c->pass, (sample_request *)c->requests.buffer.device, c->results);
        check(c, cudaGetLastError());
        if (has_selector(c->step->draft)) fetch_gates(c);
    }
    check(c, cudaEventRecord(c->sampled, c->queue.stream));
    c->result_count = c->step->output_count;
    c->result_error = c->error;
}

static void cuda_write_draft_kv(backend *b) {
    cuda_backend *c = self(b);
    if (is_sound(c)) forward_write_draft_kv(&c->pass);
    check(c, cudaGetLastError());
    c->result_error = c->error;
}

static mach_status cuda_finish(backend *b, sample_result *results, mach_err *err) {
    cuda_backend *c = self(b);
    TRY(device_check(cudaEventSynchronize(c->sampled), "run a step", err));
    if (c->result_error.status != MACH_OK)
        return FAIL(err, c->result_error.status, "%s", c->result_error.message);
    if (c->result_count) memcpy(results, c->results, c->result_count * sizeof *results);
    return MACH_OK;
}

static mach_status cuda_commit(backend *b, const int *accepted, mach_err *err) {
    cuda_backend *c = self(b);
    const forward_pass verified = forward_begin(&c->queue, &c->model, &c->target_metadata, &c->stager);
    forward_commit(&verified, accepted);
    return device_check(cudaGetLastError(), "commit draft tokens", err);
}

static mach_status cuda_read_logits(backend *b, int output, float *logits, mach_err *err) {
    const device_model *m = &self(b)->model;
    const float *from = (const float *)m->scratch.head.out + (size_t)output * m->head.m;
    return device_check(cudaMemcpy(logits, from, m->config->vocab * sizeof *logits, cudaMemcpyDeviceToHost),
                        "read logits", err);
}

static mach_status cuda_read_gates(backend *b, int outputs, float *gates, mach_err *err) {
    (void)err;
    const size_t rank = b->draft->selector.projection.rows, stride = self(b)->model.draft.selector.m;
    for (int i = 0; i < outputs; i++)
        memcpy(gates + i * rank, self(b)->gates + i * stride, rank * sizeof *gates);
    return MACH_OK;
}

/* Nothing large is freed before closing, so this is what is in use now. CUDA counts the whole device, so it
 * includes the driver's share and that of other programs. */
static size_t cuda_peak_memory(backend *b) {
    (void)b;
    size_t unused = 0, total = 0;
    cudaMemGetInfo(&unused, &total);
    return total - unused;
}

/* ---- Opening and closing ---- */

static void cuda_close(backend *b) {
    cuda_backend *c = self(b);
    if (c->queue.stream) cudaStreamSynchronize(c->queue.stream);
    graph_cache_close(&c->graphs);
    stager_close(&c->stager);
    upload_buffer_free(&c->target_metadata.upload);
    upload_buffer_free(&c->draft_metadata.upload);
    upload_buffer_free(&c->requests);
    for (int kind = 0; kind < BLOCK_KINDS; kind++) block_pool_close(&c->blocks[kind], free_slab);
    cudaFreeHost(c->gates);
    cudaFreeHost(c->results);
    device_model_free(&c->model);
    if (c->sampled) cudaEventDestroy(c->sampled);
    if (c->uploaded) cudaEventDestroy(c->uploaded);
    if (c->uploads) cudaStreamDestroy(c->uploads);
    if (c->queue.stream) cudaStreamDestroy(c->queue.stream);
    free(c);
}

static mach_status cuda_load(backend *b, mach_err *err) {
    cuda_backend *c = self(b);
    if (c->queue.stream) return MACH_OK;
    TRY(device_model_load(&c->model, b, c->threads, err));
    TRY(device_check(cudaMallocHost((void **)&c->results, b->max_outputs * sizeof *c->results), "start",
                     err));
    const size_t gate_bytes = sizeof *c->gates * b->max_outputs * c->model.draft.selector.m;
    if (gate_bytes) TRY(device_check(cudaMallocHost((void **)&c->gates, gate_bytes), "start", err));
    TRY(device_queue_open(&c->queue, err));
    TRY(device_check(cudaStreamCreateWithFlags(&c->uploads, cudaStreamNonBlocking), "start", err));
    TRY(device_event_open(&c->uploaded, err));
    TRY(device_event_open(&c->sampled, err));
    TRY(device_event_open(&c->graphs.ended, err));
    return stager_open(&c->stager, &c->model, &c->queue, err);
}

static mach_status cuda_measure(backend *b, const backend_options *options, mach_err *err) {
    device_model *m = &self(b)->model;
    TRY(device_model_measure(m, b, options, err));
    self(b)->threads = options->threads;
    b->max_rows = STEP_ROWS;
    b->max_outputs = b->max_chained_rows = m->max_outputs;
    b->chains_drafts = true;
    b->max_verify_rows = m->max_verify_rows;
    memcpy(b->block_bytes, m->block_bytes, sizeof b->block_bytes);
    b->load_bytes = m->bytes;
    snprintf(b->description, sizeof b->description, "%s", b->device.hardware);
    return MACH_OK;
}

static const backend_ops cuda_ops = {
    .sublayer_formats = FORMAT_BIT(MATRIX_PLAIN) | FORMAT_BIT(MATRIX_TRELLIS) | QUANTIZED_FORMATS,
    .head_formats = FORMAT_BIT(MATRIX_PLAIN) | FORMAT_BIT(MATRIX_INT5),
    .embedding_formats = FORMAT_BIT(MATRIX_PLAIN) | FORMAT_BIT(MATRIX_INT5) | FORMAT_BIT(MATRIX_INT4) |
                         FORMAT_BIT(MATRIX_LUT4),
    .supports = device_model_supports,
    .measure = cuda_measure,
    .load = cuda_load,
    .close = cuda_close,
    .reserve = cuda_reserve,
    .copy = cuda_copy,
    .read = cuda_read,
    .write = cuda_write,
    .begin = cuda_begin,
    .embed = cuda_embed,
    .run = cuda_run,
    .save_aux_hidden = cuda_save_aux_hidden,
    .write_draft_kv = cuda_write_draft_kv,
    .logits = cuda_logits,
    .sample = cuda_sample,
    .finish = cuda_finish,
    .commit = cuda_commit,
    .read_logits = cuda_read_logits,
    .read_gates = cuda_read_gates,
    .peak_memory = cuda_peak_memory,
    .open_tower = cuda_open_tower,
};

static mach_status refuse_driver(mach_err *err) {
    int version = 0;
    cudaDriverGetVersion(&version);
    if (version == 0)
        return FAIL(err, MACH_ERR_NOT_FOUND,
                    "there is no NVIDIA driver for CUDA %d; install one, or use the CPU",
                    CUDART_VERSION / 1000);
    return FAIL(err, MACH_ERR_NOT_FOUND,
                "the NVIDIA driver is for CUDA %d.%d, and this build needs %d; update it, or use the CPU",
                version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
}

static mach_status find_device(struct cudaDeviceProp *gpu, mach_err *err) {
    cudaError_t result = cudaGetDeviceProperties(gpu, 0);
    if (result == cudaErrorInsufficientDriver) return refuse_driver(err);
    if (result != cudaSuccess)
        return FAIL(err, MACH_ERR_NOT_FOUND, "there is no usable NVIDIA GPU (%s); use the CPU",
                    cudaGetErrorString(result));
    if (gpu->major < 8)
        return FAIL(err, MACH_ERR_NOT_FOUND,
                    "the %s is older than Ampere, which Mach's CUDA kernels need; use Vulkan, or use the CPU",
                    gpu->name);

    if (kernels_architecture() == 0)
        return FAIL(err, MACH_ERR_NOT_FOUND,
                    "this build's kernels do not load on the %s (%s); update its driver, or use the CPU",
                    gpu->name, cudaGetErrorString(cudaGetLastError()));
    return MACH_OK;
}

/* Where the GPU shares the host's memory, CUDA takes the page cache for used, though the kernel drops it on
 * demand; and a model that was just downloaded is in it. */
static mach_status measure_memory(const struct cudaDeviceProp *gpu, device_info *out, mach_err *err) {
    size_t unused, total;
    TRY(device_check(cudaMemGetInfo(&unused, &total), "start", err));
    if (gpu->integrated) unused = MIN(platform_memory_available(), total);
    out->memory_free = unused - MIN(unused, DRIVER_RESERVE);
    out->driver_bytes = DRIVER_RESERVE + MIN(total - unused, MAX_CONTEXT_BYTES);
    out->pinnable_bytes = gpu->integrated ? 0 : device_pinnable_memory();
    out->shares_host_memory = gpu->integrated;
    return MACH_OK;
}

mach_status cuda_probe(const device_query *query, device_info *out, mach_err *err) {
    (void)query;
    struct cudaDeviceProp gpu;
    TRY(find_device(&gpu, err));
    TRY(measure_memory(&gpu, out, err));
    snprintf(out->hardware, sizeof out->hardware, "%.95s", gpu.name);
    cuda_driver_version(out->driver, sizeof out->driver);
    snprintf(out->arithmetic_id, sizeof out->arithmetic_id, "%s; %s; %d SMs; sm_%d", out->hardware,
             out->driver, gpu.multiProcessorCount, kernels_architecture());
    return MACH_OK;
}

mach_status cuda_open(const backend_options *options, backend **out, mach_err *err) {
    (void)options;
    cuda_backend *c = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    c->base.ops = &cuda_ops;
    *out = &c->base;
    return MACH_OK;
}
