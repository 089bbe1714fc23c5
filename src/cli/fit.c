/* The plan says whether a model fits at all. This adds only whether it does so comfortably. */
#include "cli/fit.h"

#include <stdio.h>
#include <stdlib.h>

#include "text/json_writer.h"

/* A model is tight unless it leaves this much, for the tokenizer, requests and other programs ... */
enum { HEADROOM_BYTES = 500000000 };
/* ... beside a conversation of this length, unless --context names another. */
enum { USEFUL_CONTEXT = 8192 };

const char *const fit_words[] = {[FIT_AMPLE] = "fits", [FIT_TIGHT] = "tight", [FIT_NONE] = "wont_fit"};

typedef struct judging {
    const fit_subject *subject;
    const device_type *reclaimed_device; /* or NULL */
    size_t reclaimed_bytes;
    size_t reclaimed_pinned_bytes;
    fit *out;
} judging;

static mach_status judging_make(const fit_subject *s, fit *fit_out, judging *out, mach_err *err) {
    *out = (judging){.subject = s, .out = fit_out};
    if (!s->reclaim) return MACH_OK;
    char name[32], digits[16], pinned[16] = "0";
    int end = 0;
    if (sscanf(s->reclaim, "%31[^=]=%15[0-9]%n+%15[0-9]%n", name, digits, &end, pinned, &end) < 2 ||
        s->reclaim[end] || device_find(name, &out->reclaimed_device, NULL) != MACH_OK ||
        !out->reclaimed_device)
        return FAIL(err, MACH_ERR_ARGUMENT, "--reclaim takes a device and its bytes, as in cuda=8000000000");
    out->reclaimed_bytes = strtoull(digits, NULL, 10);
    out->reclaimed_pinned_bytes = strtoull(pinned, NULL, 10);
    return MACH_OK;
}

/* Succeeds where the engine would stay on the device, even if the context then proves too long. */
static mach_status judge(void *context, const device_info *device, mach_err *err) {
    const judging *j = context;
    const fit_subject *s = j->subject;
    const int asked = s->options.backend.context;
    fit *f = j->out;
    *f = (fit){.device = *device,
               .verdict = FIT_NONE,
               .tokens = MIN(asked ? asked : USEFUL_CONTEXT, s->config->max_positions)};
    if (device->type == j->reclaimed_device) {
        f->device.memory_free += j->reclaimed_bytes;
        f->device.pinnable_bytes += j->reclaimed_pinned_bytes;
    }
    f->device = device_capped(&f->device, s->options.gpu_memory_bytes);

    model_needs needs = model_needs_estimate(&f->device, s->config, s->weight_bytes);
    mach_status status =
        s->weights ? model_needs_measure(&f->device, s->weights, &s->options, &needs, &f->refusal) : MACH_OK;
    if (status == MACH_OK) {
        f->needed_bytes = needs.alone.load_bytes + sequence_bytes(&needs.alone, f->tokens) + HEADROOM_BYTES;
        status = memory_plan_make(&needs, &f->device, &s->options, &f->plan, &f->refusal);
    }
    if (status != MACH_OK) {
        const bool weights_fit = f->plan.weights_fit;
        f->plan = (memory_plan){0};
        return weights_fit ? MACH_OK : FAIL(err, status, "%s", f->refusal.message);
    }
    if (f->plan.spine != SPINE_CODED) f->needed_bytes += needs.alone.expansion_bytes;
    if (f->plan.host.pinned_bytes) /* the GPU is then full by design, and the host has kept its headroom */
        f->needed_bytes = f->plan.footprint.load_bytes + sequence_bytes(&needs.alone, f->tokens);
    f->verdict = f->needed_bytes <= f->device.memory_free ? FIT_AMPLE : FIT_TIGHT;
    return MACH_OK;
}

mach_status fit_choose(const fit_subject *s, fit *out, mach_err *err) {
    judging j;
    *out = (fit){0};
    TRY(judging_make(s, out, &j, err));
    mach_status status = device_choose((device_choice){.name = s->options.backend.device}, judge, &j, err);
    return out->device.type ? MACH_OK : status;
}

void device_write_label(buffer *out, const device_type *type) {
    json_write_format(out, "label", "%s%s", type->label, type->is_gpu ? " GPU" : "");
}

static void write_plan(buffer *out, const fit *f) {
    json_begin_object(out, NULL);
    json_write_string(out, "device", f->device.type->name);
    json_write_string(out, "verdict", fit_words[f->verdict]);
    json_write_string(out, "refusal", f->refusal.message);
    json_write_int(out, "needed_bytes", (long long)f->needed_bytes);
    json_write_int(out, "free_bytes", (long long)f->device.memory_free);
    json_write_int(out, "context", f->plan.context);
    json_write_int(out, "streams", f->plan.streams);
    json_write_bool(out, "uses_draft", f->plan.uses_draft);
    const host_weights *host = &f->plan.host;
    json_write_int(out, "host_embedding_bytes", (long long)host->embedding_bytes);
    json_write_int(out, "host_expert_bytes", (long long)host->expert_bytes);
    json_write_int(out, "host_expert_layers", host->expert_layers);
    json_write_int(out, "pinned_bytes", (long long)host->pinned_bytes);
    json_write_int(out, "bus_bytes_per_token", (long long)host->bus_bytes_per_token);
    json_end_object(out);
}

mach_status fit_write_json(buffer *out, const fit_subject *s, const device_info *devices, int count,
                           mach_err *err) {
    fit f;
    judging j;
    TRY(judging_make(s, &f, &j, err));
    const device_info *chosen = NULL;
    json_begin_array(out, "plans");
    for (int i = 0; i < count; i++) {
        bool stays = judge(&j, &devices[i], NULL) == MACH_OK;
        if (!chosen && (stays || i == count - 1)) chosen = &devices[i];
        write_plan(out, &f);
    }
    json_end_array(out);
    json_write_string(out, "device", chosen ? chosen->type->name : NULL);
    return MACH_OK;
}
