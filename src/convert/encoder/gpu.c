/* Moves operands to the GPU, and a result back. It needs only CUDA's runtime, and nothing of the CUDA back
 * end.
 *
 * Moving takes longer than computing. So the pool's threads pack the operands into pinned memory, which the
 * GPU then reads at the bus's full rate. */
#include "convert/encoder/gpu.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "backend/device.h"
#include "base/log.h"
#include "convert/encoder/gpu_kernels.h"

enum { OPERAND_ALIGNMENT = 256, COPY_ROWS = 16 /* in one task */ };

struct encoder_gpu {
    const shape_table *shapes;
    pool *threads;
    bool failed;
    cudaStream_t stream; /* NULL until the first call */
    char *pinned;
    char *device;    /* laid out as `pinned` is */
    size_t capacity; /* of each: enough for the largest call so far */
};

mach_status encoder_gpu_open(const shape_table *shapes, pool *threads, encoder_gpu **out, mach_err *err) {
    const device_type *type = device_table;
    while (!type->encodes_trellis) type++;
    device_info device;
    *out = NULL;
    TRY(device_type_probe(type, &(device_query){0}, &device, err));
    if (!(*out = malloc(sizeof **out))) return FAIL_MEMORY(err);
    **out = (encoder_gpu){.shapes = shapes, .threads = threads};
    return MACH_OK;
}

static void memory_release(encoder_gpu *g) {
    if (g->device) cudaFree(g->device);
    if (g->pinned) cudaFreeHost(g->pinned);
    g->device = g->pinned = NULL;
    g->capacity = 0;
}

void encoder_gpu_close(encoder_gpu *g) {
    if (!g) return;
    memory_release(g);
    if (g->stream) cudaStreamDestroy(g->stream);
    free(g);
}

static bool succeeded(encoder_gpu *g, cudaError_t result) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (result == cudaSuccess) return true;
    cudaGetLastError(); /* which clears it */
    g->failed = true;
    memory_release(g);
    if (!atomic_flag_test_and_set(&warned))
        log_warning("the GPU failed (%s), so the CPU takes over its work; the pack will be the same",
                    cudaGetErrorString(result));
    return false;
}

static bool memory_reserve(encoder_gpu *g, size_t bytes) {
    if (bytes <= g->capacity) return true;
    memory_release(g);
    g->capacity = bytes;
    return (g->stream || succeeded(g, cudaStreamCreateWithFlags(&g->stream, cudaStreamNonBlocking))) &&
           succeeded(g, cudaMalloc((void **)&g->device, bytes)) &&
           succeeded(g, cudaMallocHost((void **)&g->pinned, bytes));
}

/* Rows of bytes, which lie end to end on the GPU. */
typedef struct operand {
    const void *host; /* NULL if there is nothing to upload */
    size_t stride;    /* there, in bytes */
    size_t row_bytes;
    int rows;
    size_t offset; /* in `pinned` and `device`, once it is placed */
} operand;

static operand array_of(const void *host, size_t bytes) {
    return (operand){.host = host, .row_bytes = bytes, .rows = 1};
}

static operand rows_of(const float *host, size_t stride, int rows, int cols) {
    return (operand){.host = host,
                     .stride = stride * sizeof(float),
                     .row_bytes = (size_t)cols * sizeof(float),
                     .rows = rows};
}

static size_t operand_bytes(const operand *o) {
    return (size_t)o->rows * o->row_bytes;
}

typedef struct copy_job {
    const operand *o;
    char *packed;
    char *result; /* where to unpack it to; NULL to pack it */
} copy_job;

static void rows_copy(void *context, int task, int thread) {
    (void)thread;
    const copy_job *j = context;
    const operand *o = j->o;
    for (size_t i = (size_t)task * COPY_ROWS; i < (size_t)MIN((task + 1) * COPY_ROWS, o->rows); i++)
        if (j->result)
            memcpy(j->result + i * o->stride, j->packed + i * o->row_bytes, o->row_bytes);
        else
            memcpy(j->packed + i * o->row_bytes, (const char *)o->host + i * o->stride, o->row_bytes);
}

static void operand_copy(const encoder_gpu *g, const operand *o, void *result) {
    pool_run(g->threads, CEIL_DIV(o->rows, COPY_ROWS), rows_copy,
             &(copy_job){.o = o, .packed = g->pinned + o->offset, .result = result});
}

/* Places the operands, and starts their uploads. */
static bool upload(encoder_gpu *g, operand *operands, int count) {
    if (!g || g->failed) return false;
    size_t total = 0;
    for (operand *o = operands; o < operands + count; o++) {
        o->offset = total;
        total += ROUND_UP(operand_bytes(o), OPERAND_ALIGNMENT);
    }
    if (!memory_reserve(g, total)) return false;
    for (const operand *o = operands; o < operands + count; o++) {
        if (!o->host) continue;
        operand_copy(g, o, NULL);
        if (!succeeded(g, cudaMemcpyAsync(g->device + o->offset, g->pinned + o->offset, operand_bytes(o),
                                          cudaMemcpyHostToDevice, g->stream)))
            return false;
    }
    return true;
}

static void *on_device(const encoder_gpu *g, const operand *o) {
    return operand_bytes(o) ? g->device + o->offset : NULL;
}

/* A copy that waited for its kernel in the copy engine's queue would hold up other streams' copies. */
static bool download(encoder_gpu *g, const operand *o, void *result) {
    if (!succeeded(g, cudaStreamSynchronize(g->stream)) ||
        !succeeded(g, cudaMemcpyAsync(g->pinned + o->offset, g->device + o->offset, operand_bytes(o),
                                      cudaMemcpyDeviceToHost, g->stream)) ||
        !succeeded(g, cudaStreamSynchronize(g->stream)))
        return false;
    operand_copy(g, o, result);
    return true;
}

bool encoder_gpu_ldlq(encoder_gpu *g, const ldlq_args *s) {
    enum { SHAPE_TABLE, Z, FEEDBACK, GAMMA, TILES, ERRORS, OPERANDS };
    if (!g) return false;
    const size_t m = (size_t)s->m, n = (size_t)s->n;
    operand o[OPERANDS] = {
        [SHAPE_TABLE] = array_of(g->shapes, sizeof *g->shapes),
        [Z] = rows_of(s->z, s->z_stride, s->n, s->m),
        [FEEDBACK] = rows_of(s->feedback, s->feedback_stride, s->feedback ? s->n : 0, s->n),
        [GAMMA] = array_of(s->gamma, (m + n) / TILE * sizeof(f16)),
        [TILES] = array_of(NULL, m * n / TILE_WEIGHTS * EXPERT_WORDS * sizeof *s->tiles),
        [ERRORS] = array_of(NULL, m * n * sizeof(float)),
    };
    if (!upload(g, o, OPERANDS)) return false;
    const ldlq_kernel_args args = {.s = {.m = s->m,
                                         .n = s->n,
                                         .z = on_device(g, &o[Z]),
                                         .feedback = on_device(g, &o[FEEDBACK]),
                                         .z_stride = m,
                                         .feedback_stride = n,
                                         .gamma = on_device(g, &o[GAMMA]),
                                         .tiles = on_device(g, &o[TILES])},
                                   .shapes = on_device(g, &o[SHAPE_TABLE]),
                                   .errors = on_device(g, &o[ERRORS])};
    return succeeded(g, launch_ldlq(g->stream, &args)) && download(g, &o[TILES], s->tiles);
}

static float_rows rows_on_device(const encoder_gpu *g, const operand *o) {
    return (float_rows){on_device(g, o), o->row_bytes / sizeof(float)};
}

bool encoder_gpu_gemm(encoder_gpu *g, const gemm_args *p, bool from_zero) {
    enum { C, B, A, OPERANDS };
    operand o[OPERANDS] = {
        [C] = rows_of(from_zero ? NULL : p->c.data, p->c.stride, p->rows, p->cols),
        [B] = rows_of(p->b.data, p->b.stride, p->depth, p->cols),
        [A] = p->transposed ? rows_of(p->a.data, p->a.stride, p->depth, p->rows)
                            : rows_of(p->a.data, p->a.stride, p->rows, p->depth),
    };
    const bool a_is_b = p->transposed && p->a.data == p->b.data && p->rows == p->cols; /* as in a Hessian */
    if (!upload(g, o, a_is_b ? A : OPERANDS)) return false;
    gemm_kernel_args args = {.p = *p, .from_zero = from_zero};
    args.p.c = rows_on_device(g, &o[C]);
    args.p.b = rows_on_device(g, &o[B]);
    args.p.a = rows_on_device(g, &o[a_is_b ? B : A]);
    return succeeded(g, launch_encoder_gemm(g->stream, &args)) && download(g, &o[C], p->c.data);
}
