/* The CUDA back end's face: the device, its blocks, and steps that are launched or replayed.
 *
 * A decoding step is hundreds of short kernels, too many to launch one by one. The first with each number of
 * rows is recorded as a graph; later ones only send their plan and replay it, and their operations do
 * nothing. */
#include "backend/cuda/cuda.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/pass.h"
#include "base/buffer.h"

enum { MIN_OUTPUTS = 32, GRAPH_ROWS = 64 };
enum { DRIVER_RESERVE = 256 << 20 }; /* left free for kernels' code, graphs and plans */

typedef struct cuda_backend {
    backend base;
    device_queue queue;
    device_model model;

    block_table blocks[BLOCK_KINDS];
    void **slabs; /* the allocations that blocks lie in */
    size_t slab_count, slab_capacity;

    plan plan;
    pass pass;
    sample_result *results;             /* [max_outputs], host memory that the GPU writes */
    cudaGraphExec_t graphs[GRAPH_ROWS]; /* by rows - 1 */
    cudaGraphExec_t *graph;             /* this step's, or NULL */
    bool launching;                     /* this step's operations enqueue kernels */
    mach_status status;                 /* of this step so far */
    mach_error error;
} cuda_backend;

static cuda_backend *self(backend *b) {
    return (cuda_backend *)b;
}

static mach_status synchronize(cuda_backend *c, cudaError_t enqueued, const char *action, mach_error *err) {
    const cudaError_t ran = cudaStreamSynchronize(c->queue.stream);
    return device_check(ran == cudaSuccess ? enqueued : ran, action, err);
}

/* ---- Blocks ---- */

static mach_status cuda_reserve(backend *b, block_kind kind, int count, mach_error *err) {
    cuda_backend *c = self(b);
    block_table *table = &c->blocks[kind];
    const size_t bytes = b->block_bytes[kind];
    if ((size_t)count <= table->count || bytes == 0) return MACH_OK;
    if (!array_reserve((void *)&table->at, &table->capacity, count, sizeof *table->at) ||
        !array_reserve((void *)&c->slabs, &c->slab_capacity, c->slab_count + 1, sizeof *c->slabs))
        return FAIL_MEMORY(err);

    TRY(device_check(cudaMalloc(&c->slabs[c->slab_count], (count - table->count) * bytes), "hold more tokens",
                     err));
    for (uint8_t *block = c->slabs[c->slab_count++]; table->count < (size_t)count; block += bytes)
        table->at[table->count++] = block;
    return MACH_OK;
}

static mach_status cuda_copy(backend *b, block_kind kind, int32_t to, int32_t from, mach_error *err) {
    if (b->block_bytes[kind] == 0) return MACH_OK;
    uint8_t **at = self(b)->blocks[kind].at;
    cudaError_t result = cudaMemcpyAsync(at[to], at[from], b->block_bytes[kind], cudaMemcpyDeviceToDevice,
                                         self(b)->queue.stream);
    return device_check(result, "copy a block", err);
}

static mach_status cuda_read(backend *b, block_kind kind, int32_t id, void *bytes, mach_error *err) {
    cuda_backend *c = self(b);
    if (b->block_bytes[kind] == 0) return MACH_OK;
    cudaError_t result = cudaMemcpyAsync(bytes, c->blocks[kind].at[id], b->block_bytes[kind],
                                         cudaMemcpyDeviceToHost, c->queue.stream);
    return synchronize(c, result, "read a block", err);
}

static mach_status cuda_write(backend *b, block_kind kind, int32_t id, const void *bytes, mach_error *err) {
    cuda_backend *c = self(b);
    if (b->block_bytes[kind] == 0) return MACH_OK;
    cudaError_t result = cudaMemcpyAsync(c->blocks[kind].at[id], bytes, b->block_bytes[kind],
                                         cudaMemcpyHostToDevice, c->queue.stream);
    return synchronize(c, result, "write a block", err);
}

/* ---- Steps ---- */

static void drop_graphs(cuda_backend *c) {
    for (int i = 0; i < GRAPH_ROWS; i++) {
        if (c->graphs[i]) cudaGraphExecDestroy(c->graphs[i]);
        c->graphs[i] = NULL;
    }
}

static void cuda_begin(backend *b, const step *s) {
    cuda_backend *c = self(b);
    const size_t recorded_capacity = c->plan.capacity;
    c->status = plan_step(&c->plan, s, &c->model, c->blocks, c->queue.stream, &c->error);
    if (c->plan.capacity != recorded_capacity) drop_graphs(c);

    const bool decoding = s->rows == s->span_count && s->rows == s->output_count && s->rows <= GRAPH_ROWS;
    c->graph = decoding ? &c->graphs[s->rows - 1] : NULL;
    if (c->status == MACH_OK && c->graph && !*c->graph)
        c->status = device_check(cudaStreamBeginCapture(c->queue.stream, cudaStreamCaptureModeThreadLocal),
                                 "record a step", &c->error);
    c->launching = c->status == MACH_OK && !(c->graph && *c->graph);
    c->pass = (pass){.queue = &c->queue, .model = &c->model, .plan = &c->plan, .replayable = decoding};
}

static void cuda_embed(backend *b) {
    if (self(b)->launching) pass_embed(&self(b)->pass);
}

static void cuda_deltanet(backend *b, int layer) {
    if (self(b)->launching) pass_deltanet(&self(b)->pass, layer, b->weights->layers[layer].mixer_index);
}

static void cuda_attention(backend *b, int layer) {
    if (self(b)->launching) pass_attention(&self(b)->pass, layer, b->weights->layers[layer].mixer_index);
}

static void cuda_mlp(backend *b, int layer) {
    if (self(b)->launching) pass_mlp(&self(b)->pass, layer);
}

static void cuda_experts(backend *b, int layer) {
    if (self(b)->launching) pass_experts(&self(b)->pass, layer);
}

static void cuda_logits(backend *b) {
    if (self(b)->launching) pass_logits(&self(b)->pass);
}

static void cuda_sample(backend *b) {
    if (self(b)->launching) pass_sample(&self(b)->pass, self(b)->results);
}

/* `launched` is how the recorded launches went: a graph with a kernel missing must not be kept. */
static cudaError_t end_recording(cuda_backend *c, cudaError_t launched) {
    cudaGraph_t recording = NULL;
    cudaError_t result = cudaStreamEndCapture(c->queue.stream, &recording);
    if (launched != cudaSuccess) result = launched;
    if (result == cudaSuccess) result = cudaGraphInstantiate(c->graph, recording, 0);
    if (result != cudaSuccess) *c->graph = NULL;
    if (recording) cudaGraphDestroy(recording);
    return result;
}

static mach_status cuda_finish(backend *b, sample_result *results, mach_error *err) {
    cuda_backend *c = self(b);
    if (c->status != MACH_OK) return FAIL(err, c->status, "%s", c->error.message);
    cudaError_t result = cudaGetLastError();
    if (c->graph && c->launching) result = end_recording(c, result);

    /* Two models take turns, or their solo kernels could each hold processors that the other waits for. */
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    if (c->graph && result == cudaSuccess) result = cudaGraphLaunch(*c->graph, c->queue.stream);
    const mach_status status = synchronize(c, result, "run a step", err);
    pthread_mutex_unlock(&turn);
    TRY(status);
    if (c->plan.output_count) memcpy(results, c->results, c->plan.output_count * sizeof *results);
    return MACH_OK;
}

static mach_status cuda_read_logits(backend *b, int output, float *logits, mach_error *err) {
    const device_model *m = &self(b)->model;
    const float *from = (const float *)m->work.head.out + (size_t)output * m->head.m;
    return device_check(cudaMemcpy(logits, from, m->config->vocab * sizeof *logits, cudaMemcpyDeviceToHost),
                        "read logits", err);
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
    drop_graphs(c);
    plan_free(&c->plan);
    for (size_t i = 0; i < c->slab_count; i++) cudaFree(c->slabs[i]);
    for (int kind = 0; kind < BLOCK_KINDS; kind++) free((void *)c->blocks[kind].at);
    free((void *)c->slabs);
    cudaFreeHost(c->results);
    device_model_free(&c->model);
    if (c->queue.stream) cudaStreamDestroy(c->queue.stream);
    free(c);
}

static const backend_ops cuda_ops = {
    .close = cuda_close,
    .reserve = cuda_reserve,
    .copy = cuda_copy,
    .read = cuda_read,
    .write = cuda_write,
    .begin = cuda_begin,
    .embed = cuda_embed,
    .deltanet = cuda_deltanet,
    .attention = cuda_attention,
    .mlp = cuda_mlp,
    .experts = cuda_experts,
    .logits = cuda_logits,
    .sample = cuda_sample,
    .finish = cuda_finish,
    .read_logits = cuda_read_logits,
    .peak_memory = cuda_peak_memory,
};

static mach_status find_device(struct cudaDeviceProp *gpu, size_t *memory_free, mach_error *err) {
    cudaError_t result = cudaGetDeviceProperties(gpu, 0);
    if (result == cudaErrorInsufficientDriver)
        return FAIL(err, MACH_ERR_NOT_FOUND,
                    "there is no NVIDIA driver for CUDA %d; install one, or use --device cpu",
                    CUDART_VERSION / 1000);
    if (result != cudaSuccess)
        return FAIL(err, MACH_ERR_NOT_FOUND, "there is no usable NVIDIA GPU (%s); use --device cpu",
                    cudaGetErrorString(result));
    if (gpu->major < 8)
        return FAIL(err, MACH_ERR_NOT_FOUND, "the %s is older than Ampere; use --device cpu", gpu->name);

    if (kernels_architecture() == 0)
        return FAIL(err, MACH_ERR_NOT_FOUND,
                    "this build's kernels do not load on the %s (%s); update its driver, or use --device cpu",
                    gpu->name, cudaGetErrorString(cudaGetLastError()));

    size_t unused, total;
    TRY(device_check(cudaMemGetInfo(&unused, &total), "start", err));
    *memory_free = unused - MIN(unused, DRIVER_RESERVE);
    return MACH_OK;
}

mach_status cuda_probe(size_t *memory_free, mach_error *err) {
    struct cudaDeviceProp gpu;
    return find_device(&gpu, memory_free, err);
}

static mach_status start(cuda_backend *c, const weights *w, backend_options options, mach_error *err) {
    struct cudaDeviceProp gpu;
    size_t memory_free;
    TRY(find_device(&gpu, &memory_free, err));
    options.max_outputs = MAX(options.max_outputs, MIN_OUTPUTS);
    TRY(device_model_load(&c->model, w, &options, memory_free, err));

    c->base = (backend){.ops = &cuda_ops,
                        .weights = w,
                        .device = "cuda",
                        .max_rows = STEP_ROWS,
                        .max_outputs = options.max_outputs,
                        .block_bytes = {c->model.layer_page_bytes * w->config.attention_layers,
                                        c->model.layer_state_bytes * w->config.deltanet_layers},
                        .memory_for_blocks = memory_free - c->model.bytes};
    snprintf(c->base.description, sizeof c->base.description, "%.90s", gpu.name);

    TRY(device_check(cudaMallocHost((void **)&c->results, options.max_outputs * sizeof *c->results), "start",
                     err));
    return device_queue_open(&c->queue, err);
}

mach_status cuda_open(const weights *w, const backend_options *options, backend **out, mach_error *err) {
    cuda_backend *c = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    mach_status status = start(c, w, *options, err);
    if (status == MACH_OK)
        *out = &c->base;
    else
        cuda_close(&c->base);
    return status;
}
