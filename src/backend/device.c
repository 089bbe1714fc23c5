/* The device table, and choosing from it. */
#include "backend/device.h"

#include <string.h>

#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"
#include "backend/metal/metal.h"
#include "backend/reference/reference.h"
#include "backend/vulkan/vulkan.h"
#include "base/log.h"
#include "base/number.h"
#include "base/platform.h"

static bool has_nvidia_gpu(void) {
    return platform_has_nvidia_gpu("");
}

#ifndef MACH_METAL
/* Every build for a Mac has Metal. */
static bool has_apple_gpu(void) {
    return false;
}
#endif

const device_type device_table[] = {
    {
        .name = "cuda",
        .label = "CUDA",
#ifdef MACH_CUDA
        .probe = cuda_probe,
        .open = cuda_open,
#endif
        .build_needs = "the CUDA toolkit",
        .has_hardware = has_nvidia_gpu,
        .hardware = "NVIDIA GPU",
        .is_gpu = true,
        .copies_weights = true,
        .draft_pays = true,
        .encodes_trellis = true,
        .kv_element_bytes = sizeof(f16),
    },
    {
        .name = "metal",
        .label = "Metal",
#ifdef MACH_METAL
        .probe = metal_probe,
        .open = metal_open,
#else
        .has_hardware = has_apple_gpu,
        .hardware = "Apple GPU",
#endif
        .build_needs = "Mach on a Mac",
        .is_gpu = true,
        .embeds_on_host = true,
        .kv_element_bytes = sizeof(f16),
    },
    {
        .name = "vulkan",
        .label = "Vulkan",
#ifdef MACH_VULKAN
        .probe = vulkan_probe,
        .open = vulkan_open,
#endif
        .build_needs = "its headers and glslang",
        .is_gpu = true,
        .embeds_on_host = true,
        .kv_element_bytes = sizeof(f16),
    },
    {
        .name = "cpu",
        .label = "CPU",
        .probe = cpu_probe,
        .open = cpu_open,
        .kv_element_bytes = sizeof(f16),
    },
    {
        .name = "reference",
        .label = "reference",
        .probe = reference_probe,
        .open = reference_open,
        .is_reference = true,
        .kv_element_bytes = sizeof(float),
    },
};

const int device_count = COUNT_OF(device_table);
_Static_assert(COUNT_OF(device_table) <= MAX_DEVICE_TYPES, "device_list needs room for every type");

mach_status device_type_probe(const device_type *type, const device_query *query, device_info *out,
                              mach_err *err) {
    *out = (device_info){.type = type};
    const mach_status status = type->probe ? type->probe(query, out, err) : MACH_ERR_NOT_FOUND;
    if (status != MACH_OK && !query->by_name && type->has_hardware && !type->has_hardware())
        return FAIL(err, MACH_ERR_NOT_FOUND, "this machine has no %s", type->hardware);
    if (type->probe) return status;
    return FAIL(err, MACH_ERR_NOT_FOUND, "this build has no %s; install %s and build again, or use the CPU",
                type->label, type->build_needs);
}

device_info device_capped(const device_info *device, size_t bytes) {
    device_info capped = *device;
    const size_t allowed = bytes - MIN(bytes, device->driver_bytes);
    capped.is_capped = bytes && device->type->is_gpu && allowed < device->memory_free;
    if (capped.is_capped) capped.memory_free = allowed;
    return capped;
}

/* Pinned memory cannot be swapped out, so it leaves room for requests, the tokenizer and other programs. */
size_t device_pinnable_memory(void) {
    const size_t available = platform_memory_available(), kept = (size_t)1536 << 20;
    return available - MIN(available, kept);
}

mach_status device_find(const char *name, const device_type **out, mach_err *err) {
    *out = NULL;
    for (const device_type *type = device_table; name && type < device_table + device_count; type++)
        if (strcmp(type->name, name) == 0) *out = type;
    if (*out || !name || strcmp(name, "auto") == 0) return MACH_OK;
    return FAIL(err, MACH_ERR_NOT_FOUND, "there is no device \"%s\"; use one of " DEVICE_NAMES, name);
}

/* Moves `*next` past the next device that `auto` may take, and returns whether there was one. */
static bool probe_next(int *next, device_info *out) {
    while (*next < device_count) {
        const device_type *type = &device_table[(*next)++];
        if (!type->is_reference && device_type_probe(type, &(device_query){0}, out, NULL) == MACH_OK)
            return true;
    }
    return false;
}

mach_status device_probe(const char *name, device_info *out, mach_err *err) {
    const device_type *named;
    TRY(device_find(name, &named, err));
    if (named) return device_type_probe(named, &(device_query){.by_name = true}, out, err);
    return probe_next(&(int){0}, out) ? MACH_OK : FAIL(err, MACH_ERR_NOT_FOUND, "there is no usable device");
}

int device_list(device_info out[MAX_DEVICE_TYPES]) {
    int count = 0;
    for (int next = 0; probe_next(&next, &out[count]);) count++;
    return count;
}

/* A GPU that is there and goes unused deserves a warning, and a kind that is surely absent no word at all. */
mach_status device_choose(device_choice choice, device_attempt *attempt, void *context, mach_err *err) {
    device_info device;
    const device_type *type;
    TRY(device_find(choice.name, &type, err));
    if (type) {
        TRY(device_type_probe(type, &(device_query){.by_name = true, .isa = choice.isa}, &device, err));
        return attempt(context, &device, err);
    }
    for (type = choice.lost ? choice.lost + 1 : device_table; type->is_gpu; type++) {
        mach_err reason;
        bool present = device_type_probe(type, &(device_query){0}, &device, &reason) == MACH_OK;
        if (present && attempt(context, &device, &reason) == MACH_OK) return MACH_OK;
        present |= type->has_hardware && type->has_hardware();
        if (!present && type->has_hardware) continue;
        (present ? log_warning : log_info)("not using %s: %s", type->label, reason.message);
    }
    TRY(device_type_probe(type, &(device_query){.isa = choice.isa}, &device, err));
    return attempt(context, &device, err);
}
