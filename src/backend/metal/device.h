/* The state of the Metal driver, which this folder's files share. backend/gpu/driver.h says what it does. */
#pragma once

#include "backend/gpu/loader.h"
#include "backend/metal/kernels/launch.h"
#include "backend/metal/objc.h"

#define KERNEL_INDEX(name, ...) KERNEL_##name,
typedef enum { METAL_KERNELS(KERNEL_INDEX) KERNEL_COUNT } metal_kernel;

extern const char metal_source[]; /* the text of all the kernels */

/* ---- Memory ---- */

typedef struct metal_allocation {
    const void *owner;
    size_t bytes;
} metal_allocation;

/* Buffers side by side, as an encoder wants them. */
typedef struct buffer_list {
    ns_id *buffers;
    metal_allocation *allocations;
    size_t count;
    size_t buffer_capacity;
    size_t allocation_capacity;
} buffer_list;

/* Whole pages of the host's memory that hold weights. */
typedef struct host_range {
    const char *start;
    const char *end;
    bool stacked;    /* if an array ends where this starts, the two are slices of one tensor */
    gpu_ptr address; /* of `start`, once it is mapped; null if Metal would not */
} host_range;

typedef struct metal_memory {
    buffer_list own;
    buffer_list mapped;  /* of the host's memory, and only ever read */
    ns_id residency_set; /* NULL before macOS 15, where every encoder names all the buffers */
    size_t bytes;
    size_t peak_bytes;

    /* Of the arena that is being measured or loaded. */
    host_range *ranges;
    size_t range_count;
    size_t range_capacity;
    bool ranges_are_mapped; /* and so sorted */
} metal_memory;

/* ---- The queue ---- */

enum { MAX_IN_FLIGHT = 32 };

typedef struct metal_queue {
    ns_id queue;
    ns_id fence; /* orders the encoders, since Metal tracks none of our buffers */

    ns_id commands; /* the command buffer that is being encoded, or NULL */
    ns_id encoder;
    metal_kernel bound;
    uint dispatches; /* in it */
    bool barrier_due;

    /* Those that are encoded, and not known to have completed. The oldest is first:
     *
     *     | up to the last signal | committed since | held |
     *                             ^ signalled       ^ committed
     */
    ns_id in_flight[MAX_IN_FLIGHT];
    uint in_flight_count;
    uint signalled;
    uint committed;
    uint since_submit; /* of them */
    bool holding;

    /* The buffer through which bytes come and go. It fills up until the GPU is next idle. */
    char *staging;
    gpu_ptr staging_address;
    size_t staged_bytes;
    copy_launch write; /* staged, and not yet encoded: the next may extend it */

    mach_err error; /* the first */
} metal_queue;

/* ---- Launch shapes ---- */

/* The GEMVs of a decoding step, each of which is tuned for itself. */
typedef enum {
    GEMV_IN_PROJ,
    GEMV_SMALL_IN_PROJ, /* such as a shared expert's gate-up */
    GEMV_OUT_PROJ,
    GEMV_EXPERTS_GATE_UP,
    GEMV_EXPERTS_DOWN,
    GEMV_ROLES
} gemv_role;

/* Of a threadgroup. Both numbers are powers of two, which a launch raises as far as its matrix needs. */
typedef struct gemv_shape {
    uint simdgroups;
    uint strips;
    bool fuses_norm; /* GEMV_IN_PROJ only */
} gemv_shape;

typedef struct metal {
    gpu base;
    ns_id device;
    char system[96];    /* macOS's version and build, which stand for the compiler's */
    size_t memory_free; /* when it was opened */
    ns_id pipelines[KERNEL_COUNT];
    metal_memory memory;
    metal_queue queue;
    gemv_shape shapes[GEMV_ROLES];
} metal;

static inline metal *metal_of(gpu *g) {
    return (metal *)g;
}

/* ---- metal.c ---- */

/* A driver that has not started. */
mach_status metal_create(metal **out, mach_err *err);

/* ---- pipelines.c ---- */

/* Needs an autorelease pool. */
mach_status metal_compile(metal *m, mach_err *err);

/* ---- memory.c ---- */

void metal_memory_start(metal *m); /* needs an autorelease pool */
void metal_memory_close(metal *m);

mach_status metal_alloc(gpu *g, const void *owner, size_t bytes, const char *purpose, gpu_ptr *out,
                        mach_err *err);
mach_status metal_alloc_shared(gpu *g, const void *owner, size_t bytes, gpu_ptr *out, void **host,
                               mach_err *err);
void metal_release(gpu *g, const void *owner);
size_t metal_peak_memory(gpu *g);

/* While an arena is measured: the GPU will read these bytes where they are. */
void metal_plan_mapping(gpu_arena *a, const void *data, size_t bytes, bool stacked);

/* While it is loaded: their address, or null if they must be copied after all. */
gpu_ptr metal_mapped_address(gpu_arena *a, const void *data, size_t bytes);

/* Lets an encoder's kernels reach every buffer. */
void metal_use_buffers(const metal *m, ns_id encoder);

/* ---- queue.c ---- */

typedef struct dispatch_shape {
    uint grid[3]; /* of threadgroups; a 0 counts as 1 */
    uint simdgroups;
    uint memory_bytes; /* of threadgroup memory */
} dispatch_shape;

void metal_dispatch(metal *m, metal_kernel kernel, dispatch_shape shape, const void *args, size_t args_bytes);

void *metal_stage(gpu *g, gpu_ptr to, size_t bytes);
void metal_copy(gpu *g, gpu_ptr to, gpu_ptr from, size_t bytes);
void metal_barrier(gpu *g);
void metal_submit(gpu *g);
void metal_hold(gpu *g);
void metal_signal(gpu *g);
mach_status metal_wait_signal(gpu *g, mach_err *err);
mach_status metal_wait(gpu *g, mach_err *err);
mach_status metal_read(gpu *g, void *to, gpu_ptr from, size_t bytes, mach_err *err);

/* ---- weights.c ---- */

void metal_load_matrix(gpu_loader *l, gpu_matrix *m, const matrix *const *parts, int experts, size_t stride);

/* ---- launch.c ---- */

extern const gpu_kernels metal_kernels;

/* ---- tuning.c ---- */

extern const gemv_shape metal_candidate_shapes[];
extern const int metal_candidate_count;

void metal_default_shapes(metal *m);
mach_status metal_tune(gpu *g, const weights *w, gpu_step_timer *time_step, void *context, mach_err *err);
