/* The Metal driver's entry points: finding the GPU, starting and closing. */
#include "backend/metal/metal.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/metal/device.h"

static mach_status start_in_pool(metal *m, mach_err *err) {
    TRY(metal_compile(m, err));
    m->queue.queue = SEND(new_queue, m->device);
    m->queue.fence = SEND(new_fence, m->device);
    if (!m->queue.queue || !m->queue.fence)
        return FAIL(err, MACH_ERR_DEVICE, "the %s gives no command queue; restart the Mac, or use the CPU",
                    m->base.caps.name);
    metal_memory_start(m);
    metal_queue *q = &m->queue;
    return metal_alloc_shared(&m->base, q, GPU_MAX_STAGE, &q->staging_address, (void **)&q->staging, err);
}

static mach_status start(gpu *g, mach_err *err) {
    void *pool = objc.push_pool();
    mach_status status = start_in_pool(metal_of(g), err);
    objc.pop_pool(pool);
    return status;
}

static void close_driver(gpu *g) {
    metal *m = metal_of(g);
    void *pool = objc.push_pool();
    metal_wait(g, NULL);
    metal_memory_close(m);
    SEND(release, m->queue.fence);
    SEND(release, m->queue.queue);
    for (int i = 0; i < KERNEL_COUNT; i++) SEND(release, m->pipelines[i]);
    SEND(release, m->device);
    objc.pop_pool(pool);
    free(m);
}

static const gpu_driver driver = {
    .start = start,
    .close = close_driver,
    .alloc = metal_alloc,
    .alloc_shared = metal_alloc_shared,
    .release = metal_release,
    .peak_memory = metal_peak_memory,
    .load_matrix = metal_load_matrix,
    .stage = metal_stage,
    .copy = metal_copy,
    .barrier = metal_barrier,
    .submit = metal_submit,
    .hold = metal_hold,
    .signal = metal_signal,
    .wait_signal = metal_wait_signal,
    .wait = metal_wait,
    .read = metal_read,
    .tune = metal_tune,
};

static const gpu_caps fixed_caps = {
    .api = "Metal",
    .remedy = "report it with the output of `mach doctor`",
    .driver_version = "Metal 3",
    .step_rows = 512, /* running sequences wait for a step, and so does the display */
    .small_batch = FUSED_ROWS,
    .max_fused_dim = NARROW_ROW,
    .max_step_rows = 4095,
    .max_row_dim = WIDE_ROW,
    .max_mlp_dim = WIDEST_ROW,
    .max_moe_hidden = NARROW_ROW,
    .max_rotation_dim = MAX_ROTATION,
    .max_vocab = MAX_VOCAB,
    .max_tile_queries = 16,
};

/* Simdgroup matrices came with the M1, and addresses of buffers with Metal 3. */
static mach_status find_device(metal *m, mach_err *err) {
    gpu_caps *caps = &m->base.caps;
    m->device = objc.create_default_device();
    if (!m->device) return FAIL(err, MACH_ERR_NOT_FOUND, "Metal shows no GPU");
    snprintf(caps->name, sizeof caps->name, "%s", objc_text(SEND(device_name, m->device)));
    snprintf(m->system, sizeof m->system, "macOS %s",
             objc_text(SEND(system_version, SEND(process_info, objc.find_class("NSProcessInfo")))));
    if (!SEND(supports_family, m->device, MTLGPUFamilyApple7))
        return FAIL(err, MACH_ERR_NOT_FOUND, "the Metal back end needs an M1 or later, and this GPU is %s",
                    caps->name);
    if (!SEND(supports_family, m->device, MTLGPUFamilyMetal3))
        return FAIL(err, MACH_ERR_NOT_FOUND, "the Metal back end needs macOS 13 or later; update macOS");

    size_t budget = SEND(working_set_size, m->device),
           taken = SEND(allocated_size, m->device) + GPU_MAX_STAGE;
    m->memory_free = budget - MIN(taken, budget);
    caps->max_allocation = SEND(max_buffer_length, m->device);
    return MACH_OK;
}

mach_status metal_create(metal **out, mach_err *err) {
    TRY(objc_load(err));
    metal *m = *out = malloc(sizeof *m);
    if (!m) return FAIL_MEMORY(err);
    *m = (metal){.base = {.driver = &driver, .kernels = &metal_kernels, .caps = fixed_caps}};
    metal_default_shapes(m);
    void *pool = objc.push_pool();
    mach_status status = find_device(m, err);
    objc.pop_pool(pool);
    if (status != MACH_OK) close_driver(&m->base);
    return status;
}

mach_status metal_probe(const device_query *query, device_info *out, mach_err *err) {
    (void)query;
    metal *m;
    TRY(metal_create(&m, err));
    snprintf(out->hardware, sizeof out->hardware, "%.95s", m->base.caps.name);
    snprintf(out->driver, sizeof out->driver, "%s", m->system);
    snprintf(out->arithmetic_id, sizeof out->arithmetic_id, "%s; %s", m->base.caps.name, m->system);
    out->memory_free = m->memory_free;
    out->shares_host_memory = true;
    close_driver(&m->base);
    return MACH_OK;
}

mach_status metal_open(const backend_options *options, backend **out, mach_err *err) {
    (void)options;
    metal *m;
    TRY(metal_create(&m, err));
    return gpu_backend_open(&m->base, out, err);
}
