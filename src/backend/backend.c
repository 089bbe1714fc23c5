/* Choosing a device. */
#include "backend/backend.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/cpu/cpu.h"
#include "backend/vulkan/vulkan.h"
#include "base/log.h"
#include "base/platform.h"

#ifdef MACH_CUDA
#include "backend/cuda/cuda.h"
#else
static mach_status cuda_probe(size_t *memory_free, mach_error *err) {
    *memory_free = 0;
    return FAIL(err, MACH_ERR_NOT_FOUND,
                "this build has no CUDA; install the CUDA toolkit and build again, or use --device cpu");
}

static mach_status cuda_open(const weights *w, const backend_options *options, backend **out,
                             mach_error *err) {
    (void)w, (void)options, (void)out;
    size_t memory_free;
    return cuda_probe(&memory_free, err);
}
#endif

#ifndef MACH_VULKAN
mach_status vulkan_probe(vulkan_choice choice, size_t *memory_free, mach_error *err) {
    (void)choice;
    *memory_free = 0;
    return FAIL(
        err, MACH_ERR_NOT_FOUND,
        "this build has no Vulkan; install its headers and glslang and build again, or use --device cpu");
}

mach_status vulkan_open(const weights *w, const backend_options *options, backend **out, mach_error *err) {
    (void)w, (void)options, (void)out;
    size_t memory_free;
    return vulkan_probe(VULKAN_ANY_DEVICE, &memory_free, err);
}
#endif

static bool is_auto(const char *device) {
    return !device || strcmp(device, "auto") == 0;
}

/* Asking Vulkan loads every driver, a software renderer's compiler included. Unless the user names a driver,
 * Linux can tell sooner that there is no GPU. */
static bool has_vulkan_gpu(size_t *memory_free) {
#ifdef __linux__
    bool named = getenv("VK_DRIVER_FILES") || getenv("VK_ICD_FILENAMES");
    if (!named && access("/dev/dri", F_OK) != 0 && access("/dev/nvidiactl", F_OK) != 0) return false;
#endif
    mach_error reason;
    if (vulkan_probe(VULKAN_REAL_GPU, memory_free, &reason) == MACH_OK) return true;
    log_info("not using Vulkan: %s", reason.message);
    return false;
}

mach_status backend_probe(const char *device, device_info *out, mach_error *err) {
    if (is_auto(device))
        device = cuda_probe(&out->memory_free, NULL) == MACH_OK ? "cuda"
                 : has_vulkan_gpu(&out->memory_free)            ? "vulkan"
                                                                : "cpu";
    if (strcmp(device, "cuda") == 0) {
        out->device = "cuda";
        return cuda_probe(&out->memory_free, err);
    }
    if (strcmp(device, "vulkan") == 0) {
        out->device = "vulkan";
        return vulkan_probe(VULKAN_ANY_DEVICE, &out->memory_free, err);
    }
    if (strcmp(device, "cpu") == 0)
        out->device = "cpu";
    else if (strcmp(device, "reference") == 0)
        out->device = "reference";
    else
        return FAIL(err, MACH_ERR_NOT_FOUND,
                    "there is no device \"%s\"; use auto, cuda, vulkan, cpu or reference", device);
    out->memory_free = platform_memory_available();
    return MACH_OK;
}

int backend_list(device_info out[MOST_DEVICES]) {
    int count = 0;
    size_t memory_free;
    if (cuda_probe(&memory_free, NULL) == MACH_OK) out[count++] = (device_info){"cuda", memory_free};
    if (has_vulkan_gpu(&memory_free)) out[count++] = (device_info){"vulkan", memory_free};
    out[count++] = (device_info){"cpu", platform_memory_available()};
    return count;
}

/* Closes the back end if it does not load. */
static mach_status load_or_close(backend **b, mach_error *err) {
    const mach_status status = backend_load(*b, err);
    if (status != MACH_OK) {
        (*b)->ops->close(*b);
        *b = NULL;
    }
    return status;
}

typedef mach_status opener(const weights *w, const backend_options *options, backend **out, mach_error *err);

/* For a GPU that refused. Without the draft it is far faster than the CPU is with it, so the refusal stands,
 * and the caller may try again without. */
static bool draft_is_to_blame(opener *measure, const weights *w, backend_options options) {
    backend *b;
    if (!options.draft) return false;
    options.draft = NULL;
    if (measure(w, &options, &b, NULL) != MACH_OK) return false;
    b->ops->close(b);
    return true;
}

/* A machine without a GPU is ordinary. A GPU that is there and goes unused deserves a warning. Vulkan is
 * loaded at once, because only its self-test tells whether it can serve. */
static mach_status open_best(const weights *w, backend_options options, backend **out, mach_error *err) {
    mach_error reason;
    size_t memory_free;
    options.device = "cuda";
    bool unused_gpu = cuda_probe(&memory_free, &reason) == MACH_OK;
    if (unused_gpu) {
        if (cuda_open(w, &options, out, &reason) == MACH_OK) return MACH_OK;
        if (draft_is_to_blame(cuda_open, w, options)) return FAIL(err, reason.status, "%s", reason.message);
    }
    if (has_vulkan_gpu(&memory_free)) {
        if (unused_gpu) log_warning("not using CUDA: %s", reason.message);
        unused_gpu = true;
        options.device = "vulkan";
        if (vulkan_open(w, &options, out, &reason) == MACH_OK) {
            if (load_or_close(out, &reason) == MACH_OK) return MACH_OK;
        } else if (draft_is_to_blame(vulkan_open, w, options)) {
            return FAIL(err, reason.status, "%s", reason.message);
        }
    }
    (unused_gpu ? log_warning : log_info)("using the CPU: %s", reason.message);
    options.device = "cpu";
    return cpu_open(w, &options, out, err);
}

mach_status backend_measure(const weights *w, const backend_options *options, backend **out,
                            mach_error *err) {
    *out = NULL;
    backend_options o = *options;
    if (o.threads == 0) o.threads = platform_cores();
    if (o.context <= 0) o.context = w->config.max_positions;
    if (o.vocab <= 0 || o.vocab > w->config.vocab) o.vocab = w->config.vocab;
    o.max_outputs = MAX(o.max_outputs, 1);
    if (is_auto(o.device)) return open_best(w, o, out, err);
    if (strcmp(o.device, "vulkan") == 0) return vulkan_open(w, &o, out, err);

    device_info info;
    TRY(backend_probe(o.device, &info, err));
    o.device = info.device;
    return strcmp(o.device, "cuda") == 0 ? cuda_open(w, &o, out, err) : cpu_open(w, &o, out, err);
}

mach_status backend_open(const weights *w, const backend_options *options, backend **out, mach_error *err) {
    TRY(backend_measure(w, options, out, err));
    return load_or_close(out, err);
}
