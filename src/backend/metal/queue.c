/* The driver's one queue. Dispatches go into concurrent compute encoders, and so do writes, copies and reads,
 * which are a kernel too: a change of encoder would cost far more than a barrier. */
#include "backend/metal/device.h"

/* The GPU starts on a short command buffer while the host encodes longer ones. None is so long that macOS
 * would kill it for holding up the display. */
enum { FIRST_SUBMISSION = 16, MAX_DOUBLINGS = 3 };

enum { COPY_SIMDGROUPS = 8, COPY_ALIGNMENT = 16 };

static bool has_failed(const metal *m) {
    return m->queue.error.status != MACH_OK;
}

/* ---- Command buffers ---- */

static void note_failure(metal *m, ns_id error) {
    if (has_failed(m)) return;
    bool out_of_memory = SEND(error_code, error) == MTLCommandBufferErrorOutOfMemory;
    error_set(&m->queue.error, MACH_ERR_DEVICE, "macOS stopped the work of the %.60s: %.240s; %s",
              m->base.caps.name, objc_error_text(error),
              out_of_memory ? "close other programs, or choose a shorter context"
                            : "close other programs that use the GPU, and start again");
}

/* Waits for the oldest `count`, which are committed. */
static void await_in_flight(metal *m, uint count) {
    metal_queue *q = &m->queue;
    void *pool = objc.push_pool();
    for (uint i = 0; i < count; i++) {
        SEND(wait_until_completed, q->in_flight[i]);
        if (SEND(status, q->in_flight[i]) != MTLCommandBufferStatusCompleted)
            note_failure(m, SEND(error, q->in_flight[i]));
        SEND(release, q->in_flight[i]);
    }
    objc.pop_pool(pool);
    q->in_flight_count -= count;
    q->committed -= count;
    q->signalled = 0;
    memmove((void *)q->in_flight, (void *)(q->in_flight + count), q->in_flight_count * sizeof(ns_id));
}

/* The objects are retained, since the next call may come from another thread. */
static bool begin_commands(metal *m) {
    metal_queue *q = &m->queue;
    if (q->in_flight_count == MAX_IN_FLIGHT) await_in_flight(m, q->committed);
    void *pool = objc.push_pool();
    ns_id commands = SEND(command_buffer, q->queue);
    q->encoder = SEND(retain, SEND(compute_encoder, commands, MTLDispatchTypeConcurrent));
    if (q->encoder) {
        q->commands = SEND(retain, commands);
        q->bound = KERNEL_COUNT;
        q->barrier_due = false;
        if (q->in_flight_count) SEND(wait_for_fence, q->encoder, q->fence);
        metal_use_buffers(m, q->encoder);
    } else {
        note_failure(m, NULL);
    }
    objc.pop_pool(pool);
    return q->encoder;
}

static void end_commands(metal *m) {
    metal_queue *q = &m->queue;
    if (!q->commands) return;
    void *pool = objc.push_pool();
    SEND(update_fence, q->encoder, q->fence);
    SEND(end_encoding, q->encoder);
    SEND(release, q->encoder);
    objc.pop_pool(pool);
    q->in_flight[q->in_flight_count++] = q->commands;
    q->commands = q->encoder = NULL;
    q->dispatches = 0;
    q->since_submit++;
}

static void commit(metal *m) {
    metal_queue *q = &m->queue;
    void *pool = objc.push_pool();
    for (; q->committed < q->in_flight_count; q->committed++) SEND(commit, q->in_flight[q->committed]);
    objc.pop_pool(pool);
}

static void encode(metal *m, metal_kernel kernel, dispatch_shape shape, const void *args, size_t args_bytes) {
    metal_queue *q = &m->queue;
    if (has_failed(m) || (!q->encoder && !begin_commands(m))) return;
    if (q->barrier_due) SEND(memory_barrier, q->encoder, MTLBarrierScopeBuffers);
    if (q->bound != kernel) SEND(set_pipeline, q->encoder, m->pipelines[kernel]);
    SEND(set_bytes, q->encoder, args, args_bytes, 0);
    SEND(set_threadgroup_memory, q->encoder, ROUND_UP((size_t)MAX(shape.memory_bytes, 1), 16), 0);
    mtl_size grid = {MAX(shape.grid[0], 1), MAX(shape.grid[1], 1), MAX(shape.grid[2], 1)};
    SEND(dispatch, q->encoder, grid, ((mtl_size){(ns_uint)shape.simdgroups * LANES, 1, 1}));
    q->barrier_due = false;
    q->bound = kernel;
    q->dispatches++;
}

static void barrier(metal *m) {
    metal_queue *q = &m->queue;
    q->barrier_due = true;
    if (q->dispatches < (uint)FIRST_SUBMISSION << MIN(q->since_submit, MAX_DOUBLINGS)) return;
    if (q->in_flight_count + 1 - q->committed < MAX_IN_FLIGHT) end_commands(m); /* or all would be held */
    if (!q->holding) commit(m);
}

/* ---- Copies ---- */

static void encode_copy(metal *m, copy_launch copy) {
    if (copy.bytes == 0) return;
    dispatch_shape shape = {.grid = {CEIL_DIV(copy.bytes, (size_t)16 * COPY_SIMDGROUPS * LANES)},
                            .simdgroups = COPY_SIMDGROUPS};
    barrier(m);
    encode(m, KERNEL_copy_bytes, shape, &copy, sizeof copy);
    barrier(m);
}

/* Must come before anything else is queued. */
static void flush_write(metal *m) {
    encode_copy(m, m->queue.write);
    m->queue.write.bytes = 0;
}

/* Returns the offset of free bytes in the staging buffer. */
static size_t take_staging(metal *m, size_t bytes) {
    metal_queue *q = &m->queue;
    if (ROUND_UP(q->staged_bytes, COPY_ALIGNMENT) + bytes > GPU_MAX_STAGE) metal_wait(&m->base, NULL);
    size_t offset = ROUND_UP(q->staged_bytes, COPY_ALIGNMENT);
    q->staged_bytes = offset + bytes;
    return offset;
}

void *metal_stage(gpu *g, gpu_ptr to, size_t bytes) {
    metal *m = metal_of(g);
    copy_launch *write = &m->queue.write;
    size_t offset = take_staging(m, bytes);
    gpu_ptr from = m->queue.staging_address + offset;
    if (write->to + write->bytes != to || write->from + write->bytes != from) {
        flush_write(m);
        *write = (copy_launch){.to = to, .from = from};
    }
    write->bytes += bytes;
    return m->queue.staging + offset;
}

void metal_copy(gpu *g, gpu_ptr to, gpu_ptr from, size_t bytes) {
    flush_write(metal_of(g));
    encode_copy(metal_of(g), (copy_launch){.to = to, .from = from, .bytes = bytes});
}

mach_status metal_read(gpu *g, void *to, gpu_ptr from, size_t bytes, mach_err *err) {
    metal *m = metal_of(g);
    size_t done = 0;
    do {
        size_t part = MIN(bytes - done, GPU_MAX_STAGE), offset = take_staging(m, part);
        metal_copy(g, m->queue.staging_address + offset, from + done, part);
        TRY(metal_wait(g, err));
        if (part) memcpy((char *)to + done, m->queue.staging + offset, part);
        done += part;
    } while (done < bytes);
    return MACH_OK;
}

/* ---- The rest ---- */

void metal_dispatch(metal *m, metal_kernel kernel, dispatch_shape shape, const void *args,
                    size_t args_bytes) {
    flush_write(m);
    encode(m, kernel, shape, args, args_bytes);
}

void metal_barrier(gpu *g) {
    barrier(metal_of(g));
}

void metal_submit(gpu *g) {
    metal *m = metal_of(g);
    m->queue.holding = false;
    commit(m);
    flush_write(m);
    end_commands(m);
    commit(m);
    m->queue.since_submit = 0;
}

void metal_hold(gpu *g) {
    metal_submit(g);
    metal_of(g)->queue.holding = true;
}

void metal_signal(gpu *g) {
    metal_queue *q = &metal_of(g)->queue;
    metal_submit(g);
    q->signalled = q->committed;
}

mach_status metal_wait_signal(gpu *g, mach_err *err) {
    metal *m = metal_of(g);
    metal_queue *q = &m->queue;
    await_in_flight(m, q->signalled);
    if (!q->in_flight_count && !q->commands && !q->write.bytes) q->staged_bytes = 0;
    return has_failed(m) ? FAIL(err, q->error.status, "%s", q->error.message) : MACH_OK;
}

mach_status metal_wait(gpu *g, mach_err *err) {
    metal_signal(g);
    return metal_wait_signal(g, err);
}
