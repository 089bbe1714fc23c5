/* What the compute-shader back end needs from a GPU interface such as Vulkan or Metal.
 *
 * This folder lays out a model, turns a step into kernel launches, and tests a device before it serves. A
 * *driver* supplies the rest: the calls below, the kernels of kernels.h, and a gpu_caps.
 *
 * A driver has one queue, in which staged writes, copies and launches take effect in the order of the calls.
 * Only launches with no barrier between them may overlap. The driver submits as it goes, unless it is told to
 * `hold`; nothing need have run until a wait or `read`, and nothing else need block. So the host encodes
 * later work while the GPU runs earlier work, and may stage new contents for memory that earlier launches
 * have yet to read.
 *
 * Queued work reports no failure. The driver keeps the first, with a message in its own words, drops all
 * later work, and returns that failure from every wait and `read`. One thread at a time uses a driver. */
#pragma once

#include "backend/backend.h"
#include "backend/gpu/kernels.h"

typedef struct gpu_loader gpu_loader; /* see loader.h */

/* A fused_matrix, and what else the host must know to launch a matmul with it. */
typedef struct gpu_matrix {
    fused_matrix w;
    gpu_ptr codebook;    /* trellis only */
    gpu_ptr later_parts; /* plain only: `data` for a matrix of the parts after the first */
    size_t stack_bytes; /* of experts' `data`, if that is one piece, which may be placed or copied anywhere */
} gpu_matrix;

enum { GPU_MAX_STAGE = 16 << 20 };

/* Decodes one token with the whole model, and says how long that took. */
typedef mach_status gpu_step_timer(void *context, double *seconds, mach_err *err);

typedef struct gpu_driver {
    /* Makes the device ready for work. Before it, only `close`, and `load_matrix` while measuring, are
     * called. */
    mach_status (*start)(gpu *g, mach_err *err);
    /* Waits, and frees everything, `g` too. */
    void (*close)(gpu *g);

    /* Uninitialised device memory, aligned to 256 bytes. A failure's message says that there was none "to
     * <purpose>", and leaves the device usable. */
    mach_status (*alloc)(gpu *g, const void *owner, size_t bytes, const char *purpose, gpu_ptr *out,
                         mach_err *err);
    /* Optional: the same in pinned host memory, which kernels read over the bus. */
    mach_status (*alloc_pinned)(gpu *g, const void *owner, size_t bytes, gpu_ptr *out, mach_err *err);
    /* The same in memory that the host reaches too, at *host. Only `copy` may use it. */
    mach_status (*alloc_shared)(gpu *g, const void *owner, size_t bytes, gpu_ptr *out, void **host,
                                mach_err *err);
    /* Waits, and frees all that was allocated for `owner`. */
    void (*release)(gpu *g, const void *owner);
    size_t (*peak_memory)(gpu *g);

    /* Gives the kernels a matrix whose shape m->w already has, and fills in the rest of `m`. Each of the
     * parts has `experts` versions, `stride` bytes apart. The layout is the driver's own, since only its
     * kernels read it: gpu_repack_matrix copies the weights, and a device that shares the host's memory may
     * map them instead. Either way they are counted in, and owned by, the loader's arena, which
     * is measured before it is loaded. */
    void (*load_matrix)(gpu_loader *l, gpu_matrix *m, const matrix *const *parts, int experts, size_t stride);

    /* Host memory of up to GPU_MAX_STAGE bytes, which the caller fills, before its next call, with what is to
     * be written at `to`. Never NULL. */
    void *(*stage)(gpu *g, gpu_ptr to, size_t bytes);
    void (*copy)(gpu *g, gpu_ptr to, gpu_ptr from, size_t bytes);
    /* Later launches see what earlier ones wrote. Writes, copies and reads need no barrier. */
    void (*barrier)(gpu *g);

    /* Starts all the work that is queued. */
    void (*submit)(gpu *g);
    /* The same, but later work does not start before the next `submit`. Until then only launches, barriers,
     * copies and `wait_signal` may follow. */
    void (*hold)(gpu *g);
    /* The same as `submit`, and `wait_signal` then waits for this work and no later. */
    void (*signal)(gpu *g);
    mach_status (*wait_signal)(gpu *g, mach_err *err);

    mach_status (*wait)(gpu *g, mach_err *err);
    /* Waits too, even for no bytes. */
    mach_status (*read)(gpu *g, void *to, gpu_ptr from, size_t bytes, mach_err *err);

    /* Optional: chooses the launch shapes for a model that is loaded. The self-test follows. */
    mach_status (*tune)(gpu *g, const weights *w, gpu_step_timer *time_step, void *context, mach_err *err);
} gpu_driver;

/* Known before `start`. */
typedef struct gpu_caps {
    /* For messages. */
    const char *api;    /* "Vulkan" */
    const char *remedy; /* for a failed self-test: "update its driver" */
    char name[256];     /* the GPU's */
    char driver_version[32];

    size_t max_allocation; /* bytes in one `alloc` */

    /* How steps are best shaped. */
    int step_rows;    /* in the largest step, unless its outputs are more */
    int small_batch;  /* a step of up to this many rows tries fused_gemv, and does not sort rows by expert */
    int unsplit_rows; /* a span of this many or more fills the GPU without splits of its keys; 0 if none does
                       */

    /* What the kernels can take. A model beyond these is refused. */
    int max_step_rows;
    int max_row_dim;      /* the hidden size, a mixer's heads together, and each of its trellis projections */
    int max_mlp_dim;      /* an MLP's width */
    int max_moe_hidden;   /* the hidden size of a model with experts */
    int max_rotation_dim; /* a Hadamard block, and the inputs of a matrix in the experts' code */
    int max_vocab;
    int max_tile_queries; /* the most that attention_tile_queries returns */

    uint max_fused_dim; /* of a row that a fused GEMV makes for itself; wider ones take separate kernels */
} gpu_caps;

/* The head of each driver's own struct. */
struct gpu {
    const gpu_driver *driver;
    const gpu_kernels *kernels;
    gpu_caps caps;
};

/* Makes a back end on a driver that has not started, as a device's `open` must. Its `load` starts the driver,
 * uploads the model and runs the self-test. `g` is closed with the back end, or at once on failure. */
mach_status gpu_backend_open(gpu *g, backend **out, mach_err *err);

/* The `g` that a back end was opened on. */
gpu *gpu_backend_device(backend *b);

static inline void *gpu_stage(gpu *g, gpu_ptr to, size_t bytes) {
    return g->driver->stage(g, to, bytes);
}

static inline void gpu_barrier(gpu *g) {
    g->driver->barrier(g);
}

static inline mach_status gpu_wait(gpu *g, mach_err *err) {
    return g->driver->wait(g, err);
}

static inline mach_status gpu_read(gpu *g, void *to, gpu_ptr from, size_t bytes, mach_err *err) {
    return g->driver->read(g, to, from, bytes, err);
}
