/* The state of the Vulkan driver, which this folder's files share. backend/gpu/driver.h says what a driver
 * does.
 *
 * Work is recorded as it is asked for, and submitted a few dozen dispatches at a time, so that the GPU runs
 * one part of a step while the next is recorded. */
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "backend/gpu/driver.h"
#include "backend/vulkan/shaders/launch.h"
#include "backend/vulkan/vulkan.h"

/* clang-format off */
#define VULKAN_FUNCTIONS(X) \
    X(vkDestroyInstance) X(vkEnumeratePhysicalDevices) X(vkEnumerateDeviceExtensionProperties) \
    X(vkGetPhysicalDeviceProperties) X(vkGetPhysicalDeviceProperties2) X(vkGetPhysicalDeviceFeatures2) \
    X(vkGetPhysicalDeviceMemoryProperties2) X(vkGetPhysicalDeviceQueueFamilyProperties) \
    X(vkCreateDevice) X(vkDestroyDevice) X(vkDeviceWaitIdle) X(vkGetDeviceQueue) X(vkQueueSubmit) \
    X(vkCreateFence) X(vkDestroyFence) X(vkWaitForFences) X(vkResetFences) \
    X(vkCreateBuffer) X(vkDestroyBuffer) X(vkGetBufferMemoryRequirements) X(vkGetBufferDeviceAddress) \
    X(vkAllocateMemory) X(vkFreeMemory) X(vkBindBufferMemory) X(vkMapMemory) \
    X(vkCreateShaderModule) X(vkDestroyShaderModule) X(vkCreatePipelineLayout) X(vkDestroyPipelineLayout) \
    X(vkCreateComputePipelines) X(vkDestroyPipeline) \
    X(vkCreateCommandPool) X(vkDestroyCommandPool) X(vkAllocateCommandBuffers) \
    X(vkBeginCommandBuffer) X(vkEndCommandBuffer) X(vkCmdBindPipeline) X(vkCmdPushConstants) X(vkCmdDispatch) \
    X(vkCmdPipelineBarrier) X(vkCmdCopyBuffer) \
    X(vkCreateQueryPool) X(vkDestroyQueryPool) X(vkCmdResetQueryPool) X(vkCmdWriteTimestamp) \
    X(vkGetQueryPoolResults)
/* clang-format on */

/* The shaders keep within what nearly every device has. */
enum {
    MAX_GRID = 65535,          /* workgroups along one axis */
    PUSH_CONSTANT_BYTES = 128, /* a shader's arguments */
    MAX_ROTATION_DIM = 8192,   /* floats, which fill the 32 KB of workgroup memory */
    MAX_TILE_QUERIES = 32,
};

enum {
    COMMAND_BUFFERS = 32,
    STAGING_BYTES = GPU_MAX_STAGE,
    DRIVER_RESERVE = 256 << 20, /* left free for shaders' code, command buffers and steps' metadata */
};

/* The build makes one of these from each file in shaders/, and a second, NAME_dot, from the trellis matmuls.
 * Those in shaders/cooperative/ are cooperative_NAME, and have no code if glslang is too old for them. */
typedef struct shader {
    const char *name;
    const uint32_t *code;
    size_t bytes;
    bool cooperative; /* it runs in full subgroups of min_subgroup_size */
} shader;

/* A shader with its specialization constants, by constant_id:
 *
 *     | 0: threads | 1-7: the shader's own | 8-11: MATRIX | 12-15: PREVIOUS | 16: OPTIONS | 17: SUBGROUP |
 *
 * The queue adds the last. */
enum { OWN_CONSTANTS = 8, OPTIONS_CONSTANT = OWN_CONSTANTS + 8, MAX_CONSTANTS = OPTIONS_CONSTANT + 1 };
typedef struct shader_variant {
    const shader *shader;
    uint constants[MAX_CONSTANTS];
} shader_variant;

/* Workgroups along each axis. */
typedef struct grid {
    uint x;
    uint y;
    uint z;
} grid;

static inline grid grid_of(uint x, uint y, uint z) {
    return (grid){.x = x, .y = y, .z = z};
}

/* Of cooperative matrices: [m][k] times [k][n]. */
typedef struct matrix_shape {
    uint m;
    uint n;
    uint k;
} matrix_shape;

typedef struct allocation {
    VkBuffer buffer;
    VkDeviceMemory memory;
    gpu_ptr at;
    size_t bytes;
    const void *owner;
    bool pinned; /* in host memory, which counts against no budget here */
} allocation;

/* The host-visible buffer through which bytes come and go. Writes fill it until the GPU is next idle:
 *
 *     | copies are recorded | unflushed | free |
 *                                       ^ used
 */
typedef struct staging_buffer {
    allocation allocation;
    char *mapped;
    size_t used;
    size_t unflushed;    /* bytes of consecutive writes, which will be one copy */
    gpu_ptr flush_to;    /* where they go */
    gpu_ptr flush_limit; /* the end of that allocation */
} staging_buffer;

/* Command buffers are numbered as they are submitted, and reused in turn:
 *
 *     | up to the last signal | submitted since | open, or held
 *     ^ completed             ^ signalled       ^ submitted
 */
typedef struct command_ring {
    VkCommandBuffer buffers[COMMAND_BUFFERS];
    uint64_t completed;
    uint64_t signalled; /* 0 once its fence has been waited for */
    uint64_t submitted;
    int since_submit;
    bool holding;
} command_ring;

typedef struct vulkan {
    gpu base;
#define DECLARE(name) PFN_##name name;
    VULKAN_FUNCTIONS(DECLARE)
#undef DECLARE

    /* device.c */
    PFN_vkGetInstanceProcAddr get_proc;
    VkInstance instance;
    VkPhysicalDevice physical;
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    size_t memory_free;    /* when the device was chosen, less DRIVER_RESERVE */
    size_t host_heap_free; /* likewise, of a discrete GPU's heap in host memory; 0 for any other GPU */
    uint32_t queue_family;
    uint min_subgroup_size;
    bool has_size_control;
    bool has_integer_dot;
    bool use_integer_dot; /* only where it is fast */
    bool portability_subset;
    VkDevice device; /* null until vulkan_start */

    /* cooperative.c */
    bool use_matrices;
    matrix_shape integer_shape; /* of 8-bit integers, with 32-bit sums */
    matrix_shape half_shape;    /* of FP16, with FP32 sums */
    uint large_tile_queries;    /* as many as workgroup memory holds */

    /* memory.c */
    allocation *allocations;
    size_t allocation_count;
    size_t allocation_capacity;
    size_t allocated_bytes;
    size_t peak_bytes;
    staging_buffer staging;

    /* queue.c */
    VkQueue queue;
    VkCommandPool pool;
    VkFence fence; /* of the last signal */
    VkPipelineLayout layout;
    struct pipeline *pipelines; /* every shader_variant compiled so far */
    size_t pipeline_count;
    size_t pipeline_capacity;
    command_ring ring;
    bool recording;          /* the command buffer after the ring's last is open */
    int dispatches;          /* in it */
    bool after_copy;         /* no barrier for shaders has followed the last copy */
    struct profile *profile; /* or NULL */
    mach_err failure;        /* the first of any queued work */
} vulkan;

static inline vulkan *vulkan_of(gpu *g) {
    return (vulkan *)g;
}

/* Any other device shares the host's memory. */
static inline bool vulkan_is_discrete(const vulkan *vk) {
    return vk->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}

/* Below, the functions that take a `gpu` are the gpu_driver's. */

/* ---- vulkan.c ---- */

/* A driver on the best device, which has not started. */
mach_status vulkan_create(vulkan_choice choice, gpu **out, mach_err *err);

/* ---- device.c ---- */

/* Opens the loader, chooses a device, and fills in what is known of it, in the caps too. */
mach_status vulkan_choose_device(vulkan *vk, vulkan_choice choice, mach_err *err);
mach_status vulkan_start(gpu *g, mach_err *err);
void vulkan_close(gpu *g);

/* Explains a failure to do `action`. */
mach_status vulkan_check(const vulkan *vk, VkResult result, const char *action, mach_err *err);

/* ---- cooperative.c ---- */

/* For a chosen device that has the extension. */
void vulkan_choose_matrices(vulkan *vk);

/* ---- memory.c ---- */

mach_status vulkan_open_staging(vulkan *vk, mach_err *err);
void vulkan_flush_staging(vulkan *vk); /* records the copy of what is unflushed */
void vulkan_close_memory(vulkan *vk);

mach_status vulkan_alloc(gpu *g, const void *owner, size_t bytes, const char *purpose, gpu_ptr *out,
                         mach_err *err);
mach_status vulkan_alloc_pinned(gpu *g, const void *owner, size_t bytes, gpu_ptr *out, mach_err *err);
mach_status vulkan_alloc_shared(gpu *g, const void *owner, size_t bytes, gpu_ptr *out, void **host,
                                mach_err *err);
void vulkan_release(gpu *g, const void *owner);
size_t vulkan_peak_memory(gpu *g);
void *vulkan_stage(gpu *g, gpu_ptr to, size_t bytes);
void vulkan_copy(gpu *g, gpu_ptr to, gpu_ptr from, size_t bytes);
mach_status vulkan_read(gpu *g, void *to, gpu_ptr from, size_t bytes, mach_err *err);

/* ---- queue.c ---- */

mach_status vulkan_open_queue(vulkan *vk, mach_err *err);
void vulkan_close_queue(vulkan *vk);
void vulkan_dispatch(vulkan *vk, shader_variant v, grid groups, const void *args, size_t bytes);
void vulkan_submit_soon(vulkan *vk); /* at the next barrier, since the last dispatch is a long one */
void vulkan_record_copy(vulkan *vk, VkBuffer to, VkBuffer from, VkBufferCopy range);

void vulkan_barrier(gpu *g);
void vulkan_submit(gpu *g);
void vulkan_hold(gpu *g);
void vulkan_signal(gpu *g);
mach_status vulkan_wait_signal(gpu *g, mach_err *err);
mach_status vulkan_wait(gpu *g, mach_err *err);

/* ---- launch.c ---- */

extern const gpu_kernels vulkan_kernels;

/* ---- profile.c ---- */

mach_status vulkan_open_profile(vulkan *vk, mach_err *err);
void vulkan_close_profile(vulkan *vk);
void vulkan_profile_dispatch(vulkan *vk, VkCommandBuffer commands, const shader *s, grid groups);
void vulkan_profile_barrier(vulkan *vk, VkCommandBuffer commands);
void vulkan_profile_collect(vulkan *vk); /* after a wait */
void vulkan_profile_print(vulkan *vk, FILE *out, int steps);
