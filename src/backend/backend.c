/* Choosing a device. */
#include "backend/backend.h"

#include <string.h>

#include "backend/cpu/cpu.h"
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

static bool is_auto(const char *device) {
    return !device || strcmp(device, "auto") == 0;
}

mach_status backend_probe(const char *device, device_info *out, mach_error *err) {
    if (is_auto(device)) device = cuda_probe(&out->memory_free, NULL) == MACH_OK ? "cuda" : "cpu";
    if (strcmp(device, "cuda") == 0) {
        out->device = "cuda";
        return cuda_probe(&out->memory_free, err);
    }
    if (strcmp(device, "cpu") == 0)
        out->device = "cpu";
    else if (strcmp(device, "reference") == 0)
        out->device = "reference";
    else
        return FAIL(err, MACH_ERR_NOT_FOUND, "there is no device \"%s\"; use auto, cuda, cpu or reference",
                    device);
    out->memory_free = platform_memory_available();
    return MACH_OK;
}

/* A machine without a GPU is ordinary. A GPU that is there and goes unused deserves a warning. */
static mach_status open_best(const weights *w, backend_options options, backend **out, mach_error *err) {
    mach_error reason;
    size_t memory_free;
    options.device = "cuda";
    if (cuda_probe(&memory_free, &reason) != MACH_OK)
        log_info("using the CPU: %s", reason.message);
    else if (cuda_open(w, &options, out, &reason) != MACH_OK)
        log_warning("using the CPU: %s", reason.message);
    else
        return MACH_OK;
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

    device_info info;
    TRY(backend_probe(o.device, &info, err));
    o.device = info.device;
    return strcmp(o.device, "cuda") == 0 ? cuda_open(w, &o, out, err) : cpu_open(w, &o, out, err);
}

mach_status backend_open(const weights *w, const backend_options *options, backend **out, mach_error *err) {
    TRY(backend_measure(w, options, out, err));
    const mach_status status = backend_load(*out, err);
    if (status != MACH_OK) {
        (*out)->ops->close(*out);
        *out = NULL;
    }
    return status;
}
