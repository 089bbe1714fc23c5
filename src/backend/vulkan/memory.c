/* Device memory, known by its addresses, and the staging buffer through which bytes come and go. */
#include <stdlib.h>

#include "backend/vulkan/device.h"
#include "base/buffer.h"

static void destroy(vulkan *vk, const allocation *a) {
    vk->vkDestroyBuffer(vk->device, a->buffer, NULL);
    vk->vkFreeMemory(vk->device, a->memory, NULL);
}

/* Tries each type of memory that has all the flags, in the driver's order of preference. A discrete GPU may
 * let the host see its own memory too, which is no place for what was moved out of it. */
static VkResult allocate_with(vulkan *vk, allocation *a, VkMemoryPropertyFlags flags) {
    VkMemoryRequirements needs;
    vk->vkGetBufferMemoryRequirements(vk->device, a->buffer, &needs);
    VkMemoryAllocateFlagsInfo addressed = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                           .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    for (uint32_t i = 0; i < vk->memory.memoryTypeCount; i++) {
        VkMemoryPropertyFlags has = vk->memory.memoryTypes[i].propertyFlags;
        bool ordinary = has < VK_MEMORY_PROPERTY_LAZILY_ALLOCATED_BIT; /* later flags mark special uses */
        if (!(needs.memoryTypeBits >> i & 1) || (has & flags) != flags || !ordinary) continue;
        if (a->pinned && vulkan_is_discrete(vk) && has & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT) continue;
        VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &addressed, needs.size, i};
        VkDeviceMemory memory;
        VkResult result = vk->vkAllocateMemory(vk->device, &info, NULL, &memory);
        if (result == VK_SUCCESS) a->memory = memory;
        if (result != VK_ERROR_OUT_OF_DEVICE_MEMORY) return result;
    }
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

/* Creates a buffer of a->bytes: in memory with the `wanted` flags if there is any, or else the `needed` ones.
 */
static VkResult create(vulkan *vk, allocation *a, VkMemoryPropertyFlags wanted,
                       VkMemoryPropertyFlags needed) {
    VkBufferCreateInfo info = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = a->bytes,
                               .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                        VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                        VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
    VkBuffer created;
    VkResult result = vk->vkCreateBuffer(vk->device, &info, NULL, &created);
    if (result != VK_SUCCESS) return result;
    a->buffer = created;
    result = allocate_with(vk, a, wanted);
    if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY && needed != wanted) result = allocate_with(vk, a, needed);
    if (result == VK_SUCCESS) result = vk->vkBindBufferMemory(vk->device, a->buffer, a->memory, 0);
    if (result != VK_SUCCESS) return result;
    a->at = vk->vkGetBufferDeviceAddress(
        vk->device,
        &(VkBufferDeviceAddressInfo){VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = a->buffer});
    return VK_SUCCESS;
}

static mach_status create_mapped(vulkan *vk, allocation *a, void **host, mach_err *err) {
    const VkMemoryPropertyFlags visible =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    TRY(vulkan_check(vk, create(vk, a, visible | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, visible), "start", err));
    return vulkan_check(vk, vk->vkMapMemory(vk->device, a->memory, 0, VK_WHOLE_SIZE, 0, host), "start", err);
}

mach_status vulkan_open_staging(vulkan *vk, mach_err *err) {
    vk->staging.allocation.bytes = STAGING_BYTES;
    return create_mapped(vk, &vk->staging.allocation, (void **)&vk->staging.mapped, err);
}

void vulkan_close_memory(vulkan *vk) {
    for (size_t i = 0; i < vk->allocation_count; i++) destroy(vk, &vk->allocations[i]);
    destroy(vk, &vk->staging.allocation);
    free(vk->allocations);
}

static bool reserve_allocation(vulkan *vk) {
    return array_reserve(&vk->allocations, &vk->allocation_capacity, vk->allocation_count + 1,
                         sizeof *vk->allocations);
}

mach_status vulkan_alloc(gpu *g, const void *owner, size_t bytes, const char *purpose, gpu_ptr *out,
                         mach_err *err) {
    vulkan *vk = vulkan_of(g);
    if (!reserve_allocation(vk)) return FAIL_MEMORY(err);

    /* Some drivers overcommit, so keep to the budget. An integrated GPU may use any type of memory. */
    bool unified = !vulkan_is_discrete(vk);
    const VkMemoryPropertyFlags local = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    allocation a = {.bytes = bytes, .owner = owner};
    VkResult result = vk->allocated_bytes + bytes > vk->memory_free + DRIVER_RESERVE / 2
                          ? VK_ERROR_OUT_OF_DEVICE_MEMORY
                          : create(vk, &a, local, unified ? 0 : local);
    if (result != VK_SUCCESS) {
        destroy(vk, &a);
        return vulkan_check(vk, result, purpose, err);
    }
    vk->allocations[vk->allocation_count++] = a;
    vk->allocated_bytes += bytes;
    vk->peak_bytes = MAX(vk->peak_bytes, vk->allocated_bytes);
    *out = a.at;
    return MACH_OK;
}

/* Drivers list the type that the host does not cache first, and the GPU reads that without snooping. */
mach_status vulkan_alloc_pinned(gpu *g, const void *owner, size_t bytes, gpu_ptr *out, mach_err *err) {
    vulkan *vk = vulkan_of(g);
    if (!reserve_allocation(vk)) return FAIL_MEMORY(err);
    const VkMemoryPropertyFlags visible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT;
    allocation a = {.bytes = bytes, .owner = owner, .pinned = true};
    const VkResult result = create(vk, &a, visible, visible);
    if (result != VK_SUCCESS) {
        destroy(vk, &a);
        return FAIL(err, MACH_ERR_MEMORY,
                    "the GPU's driver cannot pin host memory for the model (Vulkan error %d)", (int)result);
    }
    vk->allocations[vk->allocation_count++] = a;
    *out = a.at;
    return MACH_OK;
}

mach_status vulkan_alloc_shared(gpu *g, const void *owner, size_t bytes, gpu_ptr *out, void **host,
                                mach_err *err) {
    vulkan *vk = vulkan_of(g);
    if (!reserve_allocation(vk)) return FAIL_MEMORY(err);
    allocation a = {.bytes = bytes, .owner = owner, .pinned = true};
    const mach_status status = create_mapped(vk, &a, host, err);
    if (status != MACH_OK) {
        destroy(vk, &a);
        return status;
    }
    vk->allocations[vk->allocation_count++] = a;
    *out = a.at;
    return MACH_OK;
}

void vulkan_release(gpu *g, const void *owner) {
    vulkan *vk = vulkan_of(g);
    vulkan_wait(g, NULL);
    size_t kept = 0;
    for (const allocation *a = vk->allocations; a < vk->allocations + vk->allocation_count; a++) {
        if (a->owner == owner) {
            destroy(vk, a);
            if (!a->pinned) vk->allocated_bytes -= a->bytes;
        } else {
            vk->allocations[kept++] = *a;
        }
    }
    vk->allocation_count = kept;
}

size_t vulkan_peak_memory(gpu *g) {
    return vulkan_of(g)->peak_bytes + STAGING_BYTES;
}

/* `at` must lie in one. */
static const allocation *allocation_at(const vulkan *vk, gpu_ptr at) {
    const allocation *a = vk->allocations;
    while (at - a->at >= a->bytes) a++;
    return a;
}

void vulkan_flush_staging(vulkan *vk) {
    staging_buffer *s = &vk->staging;
    if (s->unflushed == 0) return;
    const allocation *to = allocation_at(vk, s->flush_to);
    VkBufferCopy range = {
        .srcOffset = s->used - s->unflushed, .dstOffset = s->flush_to - to->at, .size = s->unflushed};
    s->unflushed = 0;
    vulkan_record_copy(vk, to->buffer, s->allocation.buffer, range);
}

/* Writes that follow each other in one allocation become one copy. */
void *vulkan_stage(gpu *g, gpu_ptr to, size_t bytes) {
    vulkan *vk = vulkan_of(g);
    staging_buffer *s = &vk->staging;
    if (s->used + bytes > STAGING_BYTES) vulkan_wait(g, NULL);
    if (s->unflushed == 0 || to != s->flush_to + s->unflushed || to == s->flush_limit) {
        vulkan_flush_staging(vk);
        const allocation *a = allocation_at(vk, to);
        s->flush_to = to;
        s->flush_limit = a->at + a->bytes;
    }
    s->unflushed += bytes;
    s->used += bytes;
    return s->mapped + s->used - bytes;
}

void vulkan_copy(gpu *g, gpu_ptr to, gpu_ptr from, size_t bytes) {
    vulkan *vk = vulkan_of(g);
    const allocation *a = allocation_at(vk, to), *b = allocation_at(vk, from);
    vulkan_flush_staging(vk);
    vulkan_record_copy(vk, a->buffer, b->buffer,
                       (VkBufferCopy){.srcOffset = from - b->at, .dstOffset = to - a->at, .size = bytes});
}

/* The copy follows all that is recorded, so it may overwrite what is staged. */
mach_status vulkan_read(gpu *g, void *to, gpu_ptr from, size_t bytes, mach_err *err) {
    vulkan *vk = vulkan_of(g);
    const allocation *a = allocation_at(vk, from);
    vulkan_flush_staging(vk);
    for (size_t done = 0, part; done < bytes; done += part) {
        part = MIN(bytes - done, STAGING_BYTES);
        vulkan_record_copy(vk, vk->staging.allocation.buffer, a->buffer,
                           (VkBufferCopy){.srcOffset = from - a->at + done, .size = part});
        TRY(vulkan_wait(g, err));
        memcpy((char *)to + done, vk->staging.mapped, part);
    }
    return bytes ? MACH_OK : vulkan_wait(g, err);
}
