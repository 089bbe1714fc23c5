/* Opening a back end on a device. */
#include "backend/backend.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/platform.h"

mach_status backend_refuse(const backend *b, mach_err *err, const char *what, ...) {
    char text[160];
    va_list args;
    va_start(args, what);
    vsnprintf(text, sizeof text, what, args);
    va_end(args);
    return FAIL(err, MACH_ERR_UNSUPPORTED, "the %s back end takes no %s%s", b->device.type->label, text,
                b->device.type->is_gpu ? "; use the CPU" : "");
}

static mach_status check_formats(const backend *b, format_set used, format_set known, const char *part,
                                 mach_err *err) {
    for (matrix_format format = 0; format < MATRIX_FORMATS; format++)
        if (used & ~known & FORMAT_BIT(format))
            return backend_refuse(b, err, "%s in the %s format", part, format_table[format].name);
    return MACH_OK;
}

static void add_format(void *set, const matrix_site *site) {
    *(format_set *)set |= FORMAT_BIT(site->w->format);
}

static mach_status check_support(const backend *b, const weights *w, mach_err *err) {
    const backend_ops *ops = b->ops;
    format_set used = 0;
    for_each_matrix(w->sublayers, w->sublayer_count, add_format, &used);
    TRY(check_formats(b, used, ops->sublayer_formats, "layers", err));
    TRY(check_formats(b, FORMAT_BIT(w->head.format), ops->head_formats, "head", err));
    TRY(check_formats(b, FORMAT_BIT(w->embedding.format), ops->embedding_formats, "embedding", err));
    for (int i = 0; ops->supports && i < w->sublayer_count; i++)
        TRY(ops->supports(b, &w->config, &w->sublayers[i], err));
    return MACH_OK;
}

static mach_status measure(backend *b, const backend_options *options, mach_err *err) {
    TRY(check_support(b, b->weights, err));
    if (b->draft) TRY(check_support(b, &b->draft->decoder, err));
    TRY(b->ops->measure(b, options, err));
    const weights *w = b->weights;
    if (w->config.experts) b->movable.active_share = (double)w->config.active_experts / w->config.experts;
    if (b->device.type->embeds_on_host && !weights_tied(w))
        b->movable.host_embedding_bytes = matrix_bytes(&w->embedding);
    b->memory_for_blocks = b->device.memory_free - MIN(b->load_bytes, b->device.memory_free);
    return MACH_OK;
}

mach_status backend_create(const device_info *device, const weights *w, const backend_options *options,
                           backend **out, mach_err *err) {
    *out = NULL;
    backend_options filled = *options;
    if (filled.threads == 0) filled.threads = platform_cores();
    if (filled.context <= 0) filled.context = w->config.max_positions;
    if (filled.vocab <= 0 || filled.vocab > w->config.vocab) filled.vocab = w->config.vocab;
    filled.max_outputs = MAX(filled.max_outputs, 1);
    backend *b;
    TRY(device->type->open(&filled, &b, err));
    b->weights = w;
    b->draft = options->draft;
    b->device = *device;
    b->placement = options->placement;
    mach_status status = measure(b, &filled, err);
    if (status == MACH_OK)
        *out = b;
    else
        b->ops->close(b);
    return status;
}

mach_status backend_check_fit(const device_info *device, size_t load_bytes, mach_err *err) {
    if (load_bytes <= device->memory_free) return MACH_OK;
    if (device->is_capped)
        return FAIL(err, MACH_ERR_MEMORY,
                    "the model needs %.2f GB of memory, and may take %.2f GB of the %s beside its driver; "
                    "allow it more GPU memory",
                    (double)load_bytes / 1e9, (double)device->memory_free / 1e9, device->hardware);
    return FAIL(err, MACH_ERR_MEMORY,
                "the model needs %.2f GB of memory, and the %s has %.2f GB free; close other programs, or "
                "choose a smaller model%s",
                (double)load_bytes / 1e9, device->type->is_gpu ? device->hardware : "machine",
                (double)device->memory_free / 1e9, device->shares_host_memory ? "" : ", or use the CPU");
}

mach_status backend_check_blocks_fit(const backend *b, size_t bytes, mach_err *err) {
    if (bytes <= b->memory_for_blocks) return MACH_OK;
    return FAIL(err, MACH_ERR_MEMORY,
                "the sequences need %.2f GB of memory and %.2f GB is left; shorten them or run fewer at once",
                (double)bytes / 1e9, (double)b->memory_for_blocks / 1e9);
}

mach_status backend_load(backend *b, mach_err *err) {
    TRY(backend_check_fit(&b->device, b->load_bytes, err));
    return b->ops->load ? b->ops->load(b, err) : MACH_OK;
}

mach_status backend_open_on(const device_info *device, const weights *w, const backend_options *options,
                            backend **out, mach_err *err) {
    TRY(backend_create(device, w, options, out, err));
    mach_status status = backend_load(*out, err);
    if (status != MACH_OK) {
        (*out)->ops->close(*out);
        *out = NULL;
    }
    return status;
}

typedef struct opening {
    const weights *weights;
    const backend_options *options;
    backend **out;
} opening;

static mach_status try_opening(void *context, const device_info *device, mach_err *err) {
    const opening *o = context;
    return backend_open_on(device, o->weights, o->options, o->out, err);
}

mach_status backend_open(const weights *w, const backend_options *options, backend **out, mach_err *err) {
    *out = NULL;
    opening o = {.weights = w, .options = options, .out = out};
    return device_choose((device_choice){.name = options->device, .isa = options->isa}, try_opening, &o, err);
}
