/* The Vulkan driver's entry points, and its tables for backend/gpu. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "backend/gpu/loader.h"
#include "backend/vulkan/device.h"

/* A step decodes each expert once, so prefill gains from many rows. But running sequences wait for the step,
 * and on a GPU that shares the host's memory, so does the display. */
enum { DISCRETE_STEP_ROWS = 2048, INTEGRATED_STEP_ROWS = 512 };

static const gpu_driver driver = {
    .start = vulkan_start,
    .close = vulkan_close,
    .alloc = vulkan_alloc,
    .alloc_pinned = vulkan_alloc_pinned,
    .alloc_shared = vulkan_alloc_shared,
    .release = vulkan_release,
    .peak_memory = vulkan_peak_memory,
    .load_matrix = gpu_repack_matrix,
    .stage = vulkan_stage,
    .copy = vulkan_copy,
    .barrier = vulkan_barrier,
    .submit = vulkan_submit,
    .hold = vulkan_hold,
    .signal = vulkan_signal,
    .wait_signal = vulkan_wait_signal,
    .wait = vulkan_wait,
    .read = vulkan_read,
};

/* Those that are the same on every device. */
static const gpu_caps fixed_caps = {
    .api = "Vulkan",
    .remedy = "update its driver",
    .small_batch = MAX_FUSED_ROWS,
    .max_fused_dim = 4096,                          /* the row shares workgroup memory with the GEMV */
    .max_step_rows = MAX_GRID / MAX_ACTIVE_EXPERTS, /* each routed row may be a workgroup along one axis */
    .max_row_dim = 16384,                           /* a row is in one workgroup's registers */
    .max_mlp_dim = 32768,                           /* likewise */
    .max_moe_hidden = 4096,                         /* route.comp has other uses for workgroup memory */
    .max_rotation_dim = MAX_ROTATION_DIM,
    .max_vocab = 16 * MAX_GRID, /* a workgroup computes 16 logits */
    .max_tile_queries = MAX_TILE_QUERIES,
};

mach_status vulkan_create(vulkan_choice choice, gpu **out, mach_err *err) {
    vulkan *vk = malloc(sizeof *vk);
    if (!vk) return FAIL_MEMORY(err);
    *vk = (vulkan){.base = {.driver = &driver, .kernels = &vulkan_kernels, .caps = fixed_caps}};
    mach_status status = vulkan_choose_device(vk, choice, err);
    if (status != MACH_OK) {
        vulkan_close(&vk->base);
        return status;
    }
    vk->base.caps.step_rows = vulkan_is_discrete(vk) ? DISCRETE_STEP_ROWS : INTEGRATED_STEP_ROWS;
    *out = &vk->base;
    return MACH_OK;
}

/* Asking Vulkan loads every driver, a software renderer's compiler included. Unless the user names a driver,
 * Linux can tell sooner that there is no GPU. */
static bool may_have_gpu(void) {
#ifdef __linux__
    return getenv("VK_DRIVER_FILES") || getenv("VK_ICD_FILENAMES") || access("/dev/dri", F_OK) == 0 ||
           access("/dev/nvidiactl", F_OK) == 0;
#else
    return true;
#endif
}

/* A driver must change its pipeline cache's UUID whenever its compiler changes. */
static void describe(const vulkan *vk, device_info *out) {
    const VkPhysicalDeviceProperties *p = &vk->properties;
    uint64_t compiler[2];
    memcpy(compiler, p->pipelineCacheUUID, sizeof compiler);
    snprintf(out->hardware, sizeof out->hardware, "%.95s", p->deviceName);
    snprintf(out->driver, sizeof out->driver, "%s", vk->base.caps.driver_version);
    snprintf(out->arithmetic_id, sizeof out->arithmetic_id, "%s; %s; %x:%x; %x; %" PRIx64 "-%" PRIx64 "%s",
             p->deviceName, vk->base.caps.driver_version, p->vendorID, p->deviceID, p->driverVersion,
             compiler[0], compiler[1], vk->use_matrices ? "; cooperative" : "");
    out->memory_free = vk->memory_free;
    out->driver_bytes = DRIVER_RESERVE;
    out->pinnable_bytes = MIN(vk->host_heap_free, device_pinnable_memory());
    out->shares_host_memory = !vulkan_is_discrete(vk);
}

mach_status vulkan_probe(const device_query *query, device_info *out, mach_err *err) {
    if (!query->by_name && !may_have_gpu()) return FAIL(err, MACH_ERR_NOT_FOUND, "this machine shows no GPU");
    gpu *g;
    TRY(vulkan_create(query->by_name ? VULKAN_ANY_DEVICE : VULKAN_REAL_GPU, &g, err));
    describe(vulkan_of(g), out);
    vulkan_close(g);
    return MACH_OK;
}

mach_status vulkan_open(const backend_options *options, backend **out, mach_err *err) {
    (void)options;
    gpu *g;
    TRY(vulkan_create(VULKAN_ANY_DEVICE, &g, err));
    return gpu_backend_open(g, out, err);
}

bool vulkan_use_integer_dot(backend *b, bool use) {
    vulkan *vk = vulkan_of(gpu_backend_device(b));
    vk->use_integer_dot = use && vk->has_integer_dot;
    return vk->use_integer_dot == use;
}

void vulkan_avoid_matrices(backend *b) {
    vulkan_of(gpu_backend_device(b))->use_matrices = false;
}

mach_status vulkan_profile(backend *b, FILE *out, int steps, mach_err *err) {
    vulkan *vk = vulkan_of(gpu_backend_device(b));
    TRY(vulkan_wait(&vk->base, err));
    if (!vk->profile) return vulkan_open_profile(vk, err);
    vulkan_profile_print(vk, out, steps);
    vulkan_close_profile(vk);
    return MACH_OK;
}
