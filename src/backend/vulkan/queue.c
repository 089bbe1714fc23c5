/* Records dispatches and copies, compiles the shaders that they need, and submits them. */
#include <stdlib.h>

#include "backend/vulkan/device.h"
#include "base/buffer.h"

/* The first submission is short, so that the GPU starts early. None is long enough for a watchdog. */
enum { FIRST_DISPATCHES = 16, MAX_DISPATCHES = 96 };

typedef struct pipeline {
    shader_variant key;
    VkPipeline handle;
} pipeline;

/* Keeps the first failure. False from then on. */
static bool succeeds(vulkan *vk, VkResult result, const char *action) {
    if (vk->failure.status == MACH_OK) vulkan_check(vk, result, action, &vk->failure);
    if (vk->failure.status == MACH_OK) return true;
    vk->failure.status = MACH_ERR_DEVICE; /* even running out of memory has lost work */
    return false;
}

mach_status vulkan_open_queue(vulkan *vk, mach_err *err) {
    vk->vkGetDeviceQueue(vk->device, vk->queue_family, 0, &vk->queue);
    VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                    .queueFamilyIndex = vk->queue_family};
    TRY(vulkan_check(vk, vk->vkCreateCommandPool(vk->device, &pool, NULL, &vk->pool), "start", err));
    VkCommandBufferAllocateInfo commands = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                            .commandPool = vk->pool, .commandBufferCount = COMMAND_BUFFERS};
    TRY(vulkan_check(vk, vk->vkAllocateCommandBuffers(vk->device, &commands, vk->ring.buffers), "start",
                     err));
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    TRY(vulkan_check(vk, vk->vkCreateFence(vk->device, &fence, NULL, &vk->fence), "start", err));
    VkPipelineLayoutCreateInfo layout = {
        VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .pushConstantRangeCount = 1,
        .pPushConstantRanges = &(VkPushConstantRange){VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_CONSTANT_BYTES}};
    return vulkan_check(vk, vk->vkCreatePipelineLayout(vk->device, &layout, NULL, &vk->layout), "start", err);
}

void vulkan_close_queue(vulkan *vk) {
    vk->vkDestroyCommandPool(vk->device, vk->pool, NULL);
    for (size_t i = 0; i < vk->pipeline_count; i++)
        vk->vkDestroyPipeline(vk->device, vk->pipelines[i].handle, NULL);
    free(vk->pipelines);
    vk->vkDestroyPipelineLayout(vk->device, vk->layout, NULL);
    vk->vkDestroyFence(vk->device, vk->fence, NULL);
}

static VkResult compile(vulkan *vk, const shader_variant *v, VkPipeline *out) {
    VkShaderModuleCreateInfo source = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                       .codeSize = v->shader->bytes, .pCode = v->shader->code};
    VkShaderModule module;
    VkResult result = vk->vkCreateShaderModule(vk->device, &source, NULL, &module);
    if (result != VK_SUCCESS) return result;

    uint values[MAX_CONSTANTS + 1];
    VkSpecializationMapEntry entries[COUNT_OF(values)];
    for (uint32_t i = 0; i < COUNT_OF(values); i++) {
        values[i] = i < MAX_CONSTANTS ? v->constants[i] : vk->min_subgroup_size;
        entries[i] = (VkSpecializationMapEntry){i, i * sizeof(uint), sizeof(uint)};
    }
    VkSpecializationInfo constants = {COUNT_OF(values), entries, sizeof values, values};
    VkComputePipelineCreateInfo info = {VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                  .stage = VK_SHADER_STAGE_COMPUTE_BIT, .module = module,
                                                  .pName = "main", .pSpecializationInfo = &constants},
                                        .layout = vk->layout};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = vk->min_subgroup_size};
    if (v->shader->cooperative) {
        info.stage.pNext = &subgroup;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    result = vk->vkCreateComputePipelines(vk->device, VK_NULL_HANDLE, 1, &info, NULL, out);
    vk->vkDestroyShaderModule(vk->device, module, NULL);
    return result;
}

static VkPipeline pipeline_for(vulkan *vk, const shader_variant *v) {
    for (const pipeline *p = vk->pipelines; p != vk->pipelines + vk->pipeline_count; p++)
        if (p->key.shader == v->shader && memcmp(p->key.constants, v->constants, sizeof v->constants) == 0)
            return p->handle;
    VkPipeline handle = VK_NULL_HANDLE;
    bool room =
        array_reserve(&vk->pipelines, &vk->pipeline_capacity, vk->pipeline_count + 1, sizeof *vk->pipelines);
    if (!succeeds(vk, room ? compile(vk, v, &handle) : VK_ERROR_OUT_OF_HOST_MEMORY, "compile a shader"))
        return VK_NULL_HANDLE;
    vk->pipelines[vk->pipeline_count++] = (pipeline){.key = *v, .handle = handle};
    return handle;
}

/* The open command buffer; NULL after a failure. */
static VkCommandBuffer open_commands(vulkan *vk) {
    command_ring *r = &vk->ring;
    if (r->submitted - r->completed == COMMAND_BUFFERS &&
        succeeds(vk, vk->vkDeviceWaitIdle(vk->device), "run the model"))
        r->completed = r->submitted;
    if (vk->failure.status != MACH_OK) return NULL;
    VkCommandBuffer commands = r->buffers[r->submitted % COMMAND_BUFFERS];
    VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                     .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    if (!vk->recording)
        vk->recording = succeeds(vk, vk->vkBeginCommandBuffer(commands, &info), "record its work");
    return vk->recording ? commands : NULL;
}

/* Orders all earlier work, in any command buffer, before the pipeline stage `to`. Nearly every barrier is
 * between two shaders, and then it names no other stage. */
static void pipeline_barrier(vulkan *vk, VkCommandBuffer commands, VkPipelineStageFlags to,
                             VkAccessFlags access) {
    VkPipelineStageFlags from = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT, access};
    if (to != from || vk->after_copy) {
        from |= VK_PIPELINE_STAGE_TRANSFER_BIT;
        barrier.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
    }
    vk->vkCmdPipelineBarrier(commands, from, to, 0, 1, &barrier, 0, NULL, 0, NULL);
    if (vk->profile) vulkan_profile_barrier(vk, commands);
}

static void compute_barrier(vulkan *vk, VkCommandBuffer commands) {
    pipeline_barrier(vk, commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                     VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
    vk->after_copy = false;
}

/* Submits the open command buffer, if there is one. It signals `fence`, which may be null. */
static void submit(vulkan *vk, VkFence fence) {
    command_ring *r = &vk->ring;
    if (!vk->recording || vk->failure.status != MACH_OK) return;
    VkCommandBuffer commands = r->buffers[r->submitted++ % COMMAND_BUFFERS];
    VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1,
                         .pCommandBuffers = &commands};
    r->since_submit++;
    vk->recording = false;
    vk->dispatches = 0;
    if (succeeds(vk, vk->vkEndCommandBuffer(commands), "record its work"))
        succeeds(vk, vk->vkQueueSubmit(vk->queue, 1, &info, fence), "run the model");
}

void vulkan_dispatch(vulkan *vk, shader_variant v, grid groups, const void *args, size_t bytes) {
    VkPipeline handle = vk->failure.status == MACH_OK ? pipeline_for(vk, &v) : VK_NULL_HANDLE;
    vulkan_flush_staging(vk);
    VkCommandBuffer commands = open_commands(vk);
    if (!commands) return;
    if (vk->after_copy) compute_barrier(vk, commands);
    if (vk->profile) vulkan_profile_dispatch(vk, commands, v.shader, groups);
    vk->vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, handle);
    vk->vkCmdPushConstants(commands, vk->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, (uint32_t)bytes, args);
    vk->vkCmdDispatch(commands, groups.x, groups.y, groups.z);
    vk->dispatches++;
}

void vulkan_submit_soon(vulkan *vk) {
    vk->dispatches = MAX_DISPATCHES;
}

/* A command buffer ends only at a barrier, so that dispatches which may overlap stay together. What
 * is held stays in one, since each submission costs the GPU time. */
void vulkan_barrier(gpu *g) {
    vulkan *vk = vulkan_of(g);
    VkCommandBuffer commands = open_commands(vk);
    if (!commands) return;
    compute_barrier(vk, commands);
    const command_ring *r = &vk->ring;
    if (!r->holding && vk->dispatches >= MIN(FIRST_DISPATCHES * (1 + r->since_submit), MAX_DISPATCHES))
        submit(vk, VK_NULL_HANDLE);
}

void vulkan_record_copy(vulkan *vk, VkBuffer to, VkBuffer from, VkBufferCopy range) {
    VkCommandBuffer commands = open_commands(vk);
    if (!commands) return;
    pipeline_barrier(vk, commands, VK_PIPELINE_STAGE_TRANSFER_BIT,
                     VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT);
    vk->vkCmdCopyBuffer(commands, from, to, 1, &range);
    vk->after_copy = true;
}

static void submit_all(vulkan *vk, VkFence fence) {
    vulkan_flush_staging(vk);
    submit(vk, fence);
    vk->ring.since_submit = 0;
    vk->ring.holding = false;
}

void vulkan_submit(gpu *g) {
    submit_all(vulkan_of(g), VK_NULL_HANDLE);
}

void vulkan_hold(gpu *g) {
    vulkan_submit(g);
    vulkan_of(g)->ring.holding = true;
}

static void await_fence(vulkan *vk) {
    command_ring *r = &vk->ring;
    if (r->signalled && vk->failure.status == MACH_OK &&
        succeeds(vk, vk->vkWaitForFences(vk->device, 1, &vk->fence, VK_TRUE, UINT64_MAX), "run the model") &&
        succeeds(vk, vk->vkResetFences(vk->device, 1, &vk->fence), "run the model"))
        r->completed = MAX(r->completed, r->signalled);
    r->signalled = 0;
}

static bool is_idle(const vulkan *vk) {
    return vk->ring.completed == vk->ring.submitted && !vk->recording && !vk->staging.unflushed;
}

void vulkan_signal(gpu *g) {
    vulkan *vk = vulkan_of(g);
    await_fence(vk); /* there is only one */
    vulkan_flush_staging(vk);
    VkCommandBuffer commands = is_idle(vk) ? NULL : open_commands(vk);
    if (!commands) return;
    pipeline_barrier(vk, commands, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
    submit_all(vk, vk->fence);
    vk->ring.signalled = vk->ring.submitted;
}

mach_status vulkan_wait_signal(gpu *g, mach_err *err) {
    vulkan *vk = vulkan_of(g);
    await_fence(vk);
    if (vk->failure.status == MACH_OK) {
        if (is_idle(vk)) vk->staging.used = 0;
        if (is_idle(vk) && vk->profile) vulkan_profile_collect(vk);
        return MACH_OK;
    }
    vk->staging.used = vk->staging.unflushed = 0;
    vk->vkDeviceWaitIdle(vk->device); /* what was submitted may still use memory that the caller frees */
    return FAIL(err, vk->failure.status, "%s", vk->failure.message);
}

mach_status vulkan_wait(gpu *g, mach_err *err) {
    vulkan_signal(g);
    return vulkan_wait_signal(g, err);
}
