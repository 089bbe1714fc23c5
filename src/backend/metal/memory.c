/* Metal's buffers: the driver's own, and those that wrap weights where the host has them. Kernels reach both
 * by address, so Metal must be told to keep all of them resident. */
#include <stdlib.h>
#include <unistd.h>

#include "backend/metal/device.h"
#include "base/buffer.h"

/* Takes the buffer over, which may be NULL. False if it is not in the list. */
static bool adopt(metal *m, buffer_list *list, ns_id made, metal_allocation allocation) {
    metal_memory *memory = &m->memory;
    if (!made || !array_reserve(&list->buffers, &list->buffer_capacity, list->count + 1, sizeof(ns_id)) ||
        !array_reserve(&list->allocations, &list->allocation_capacity, list->count + 1, sizeof allocation)) {
        SEND(release, made);
        return false;
    }
    list->buffers[list->count] = made;
    list->allocations[list->count++] = allocation;
    memory->bytes += allocation.bytes;
    memory->peak_bytes = MAX(memory->peak_bytes, memory->bytes);
    SEND(add_allocation, memory->residency_set, made);
    return true;
}

/* An open encoder has named its buffers already, so a change to them comes between two. Returns a pool. */
static void *begin_change(metal *m) {
    metal_submit(&m->base);
    return objc.push_pool();
}

static void end_change(metal *m, void *pool) {
    SEND(commit_residency, m->memory.residency_set);
    SEND(request_residency, m->memory.residency_set);
    objc.pop_pool(pool);
}

void metal_use_buffers(const metal *m, ns_id encoder) {
    const metal_memory *memory = &m->memory;
    if (memory->residency_set) return;
    SEND(use_resources, encoder, memory->own.buffers, memory->own.count,
         MTLResourceUsageRead | MTLResourceUsageWrite);
    if (memory->mapped.count)
        SEND(use_resources, encoder, memory->mapped.buffers, memory->mapped.count, MTLResourceUsageRead);
}

/* ---- The driver's own ---- */

static mach_status allocate(metal *m, metal_allocation allocation, ns_uint storage, const char *purpose,
                            ns_id *out, mach_err *err) {
    void *pool = begin_change(m);
    *out = SEND(new_buffer, m->device, allocation.bytes, storage | MTLResourceHazardTrackingModeUntracked);
    bool adopted = adopt(m, &m->memory.own, *out, allocation);
    end_change(m, pool);
    if (adopted) return MACH_OK;
    return FAIL(err, MACH_ERR_MEMORY, "the %s has no memory to %s; close other programs", m->base.caps.name,
                purpose);
}

mach_status metal_alloc(gpu *g, const void *owner, size_t bytes, const char *purpose, gpu_ptr *out,
                        mach_err *err) {
    ns_id made;
    metal_allocation allocation = {.owner = owner, .bytes = bytes};
    TRY(allocate(metal_of(g), allocation, MTLResourceStorageModePrivate, purpose, &made, err));
    *out = SEND(gpu_address, made);
    return MACH_OK;
}

mach_status metal_alloc_shared(gpu *g, const void *owner, size_t bytes, gpu_ptr *out, void **host,
                               mach_err *err) {
    ns_id made;
    metal_allocation allocation = {.owner = owner, .bytes = bytes};
    TRY(allocate(metal_of(g), allocation, MTLResourceStorageModeShared, "start", &made, err));
    *host = SEND(contents, made);
    *out = SEND(gpu_address, made);
    return MACH_OK;
}

/* A NULL owner stands for all. */
static void release_from(metal_memory *memory, buffer_list *list, const void *owner) {
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (owner && list->allocations[i].owner != owner) {
            list->buffers[kept] = list->buffers[i];
            list->allocations[kept++] = list->allocations[i];
            continue;
        }
        memory->bytes -= list->allocations[i].bytes;
        SEND(remove_allocation, memory->residency_set, list->buffers[i]);
        SEND(release, list->buffers[i]);
    }
    list->count = kept;
}

void metal_release(gpu *g, const void *owner) {
    metal *m = metal_of(g);
    metal_wait(g, NULL); /* a failure stays, for the next wait */
    void *pool = begin_change(m);
    release_from(&m->memory, &m->memory.own, owner);
    release_from(&m->memory, &m->memory.mapped, owner);
    if (m->memory.ranges_are_mapped) m->memory.range_count = 0; /* their addresses may be gone */
    end_change(m, pool);
}

size_t metal_peak_memory(gpu *g) {
    return metal_of(g)->memory.peak_bytes;
}

/* ---- Weights in the host's memory ---- */

void metal_plan_mapping(gpu_arena *a, const void *data, size_t bytes, bool stacked) {
    metal_memory *memory = &metal_of(a->gpu)->memory;
    if (memory->ranges_are_mapped) memory->range_count = 0;
    memory->ranges_are_mapped = false;
    a->bytes += bytes;
    if (!array_reserve(&memory->ranges, &memory->range_capacity, memory->range_count + 1,
                       sizeof(host_range))) {
        a->error.status = FAIL_MEMORY(&a->error);
        return;
    }
    memory->ranges[memory->range_count++] =
        (host_range){.start = data, .end = (const char *)data + bytes, .stacked = stacked};
}

static int by_start(const void *a, const void *b) {
    uintptr_t x = (uintptr_t)((const host_range *)a)->start, y = (uintptr_t)((const host_range *)b)->start;
    return (x > y) - (x < y);
}

/* Rounds the arrays out to pages, and joins those that meet, so that a file takes a buffer or two. A buffer
 * must lie in one mapping, and two mappings may be neighbours: so arrays that meet just at a page's edge stay
 * apart, unless they are stacked. */
static void join_ranges(metal_memory *memory, size_t max_bytes) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    size_t joined = 0;
    if (memory->range_count) qsort(memory->ranges, memory->range_count, sizeof *memory->ranges, by_start);
    for (size_t i = 0; i < memory->range_count; i++) {
        host_range r = memory->ranges[i], *last = joined ? &memory->ranges[joined - 1] : NULL;
        r.start -= (uintptr_t)r.start % page;
        r.end += -(uintptr_t)r.end % page;
        bool meets = last && (r.start < last->end || (r.stacked && r.start == last->end));
        if (meets && (size_t)(r.end - last->start) <= max_bytes)
            last->end = MAX(last->end, r.end);
        else
            memory->ranges[joined++] = r;
    }
    memory->range_count = joined;
}

static void map_ranges(metal *m, const void *owner) {
    metal_memory *memory = &m->memory;
    join_ranges(memory, m->base.caps.max_allocation);
    void *pool = begin_change(m);
    for (host_range *r = memory->ranges; r < memory->ranges + memory->range_count; r++) {
        metal_allocation allocation = {.owner = owner, .bytes = r->end - r->start};
        if (allocation.bytes > m->base.caps.max_allocation) continue;
        ns_id made = SEND(new_buffer_no_copy, m->device, (void *)r->start, allocation.bytes,
                          MTLResourceStorageModeShared | MTLResourceHazardTrackingModeUntracked, NULL);
        if (adopt(m, &memory->mapped, made, allocation)) r->address = SEND(gpu_address, made);
    }
    end_change(m, pool);
    memory->ranges_are_mapped = true;
}

gpu_ptr metal_mapped_address(gpu_arena *a, const void *data, size_t bytes) {
    metal *m = metal_of(a->gpu);
    if (!m->memory.ranges_are_mapped) map_ranges(m, a);
    const char *start = data;
    const host_range *ranges = m->memory.ranges;
    size_t low = 0; /* becomes the first range that reaches the array's end */
    for (size_t high = m->memory.range_count; low < high;) {
        size_t middle = (low + high) / 2;
        if (ranges[middle].end < start + bytes)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == m->memory.range_count || ranges[low].start > start || !ranges[low].address) return 0;
    return ranges[low].address + (start - ranges[low].start);
}

/* ---- The whole ---- */

void metal_memory_start(metal *m) {
    if (!SEND(responds_to, m->device, objc.selectors[SELECTOR_new_residency_set])) return;
    ns_id descriptor = objc_new("MTLResidencySetDescriptor"), error = NULL;
    m->memory.residency_set = SEND(new_residency_set, m->device, descriptor, &error);
    SEND(release, descriptor);
    if (m->memory.residency_set) SEND(add_residency_set, m->queue.queue, m->memory.residency_set);
}

void metal_memory_close(metal *m) {
    metal_memory *memory = &m->memory;
    metal_release(&m->base, NULL);
    SEND(end_residency, memory->residency_set);
    SEND(release, memory->residency_set);
    free(memory->own.buffers);
    free(memory->own.allocations);
    free(memory->mapped.buffers);
    free(memory->mapped.allocations);
    free(memory->ranges);
}
