/* From a command line to a loaded model. */
#include "cli/loader.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/platform.h"
#include "cli/published.h"
#include "hub/hub.h"

/* How long a failover waits for requests to let go of the lost model, whose memory the next plan would lack.
 */
enum { RELEASE_SECONDS = 2, RELEASE_POLL_MS = 10 };

mach_status loader_open(loader *l, const cli_options *options, mach_err *err) {
    *l = (loader){.options = options};
    if (options->chat_template) TRY(chat_templates_read(options->chat_template, &l->templates, err));
    path found;
    TRY(hub_resolve(options->model, &found, err));
    return realpath(found.text, l->directory.text) ? MACH_OK : file_error("open", found.text, err);
}

void loader_close(loader *l) {
    chat_templates_free(&l->templates);
}

/* With the longest context that fits now, unless one was asked for. */
static mach_status load_afresh(const loader *l, mach_model **out, mach_err *err) {
    TRY(model_open(l->directory.text, &l->engine, &l->templates, out, err));
    const int context = engine_context(model_engine(*out));
    if (context < l->context)
        log_warning("there is room for a context of only %d tokens now, not %d", context, l->context);
    return MACH_OK;
}

static mach_status load_first(loader *l, mach_model **out, mach_err *err) {
    TRY(load_afresh(l, out, err));
    l->device = engine_backend(model_engine(*out))->device.type;
    l->engine.backend.device = l->device->name;
    l->context = engine_context(model_engine(*out));
    return MACH_OK;
}

/* If other programs have taken memory meanwhile, a context that nobody asked for gives way. */
static mach_status load_again(const loader *l, mach_model **out, mach_err *err) {
    engine_options as_before = l->engine;
    as_before.backend.context = l->context;
    mach_status status = model_open(l->directory.text, &as_before, &l->templates, out, err);
    if (status == MACH_OK || status == MACH_ERR_DEVICE || l->engine.backend.context) return status;
    return load_afresh(l, out, err);
}

mach_status loader_load(loader *l, mach_model **out, mach_err *err) {
    if (!l->context) l->engine = options_with_draft(l->options, l->directory.text, &l->draft);
    const uint64_t stamp = checkpoint_stamp(l->directory.text);
    if (l->context && stamp != l->stamp)
        log_warning("the model's files have changed since it was last loaded");
    l->stamp = stamp;
    return l->device ? load_again(l, out, err) : load_first(l, out, err);
}

void loader_give_up_device(loader *l, const mach_err *cause) {
    log_warning("giving up %s for the next device: %s", l->device->label, cause->message);
    l->engine.backend.device = l->options->device;
    l->engine.lost_device = l->device;
    l->device = NULL;
}

mach_status loader_fail_over(loader *l, const service *s, mach_model **out, mach_err *err) {
    const double deadline = platform_seconds() + RELEASE_SECONDS;
    while (!service_tend(s) && platform_seconds() < deadline) poll(NULL, 0, RELEASE_POLL_MS);
    const mach_status status = loader_load(l, out, err);
    if (status == MACH_OK) {
        residency_restore(s->residency, *out);
        return MACH_OK;
    }
    error_prefix(err, "%s was lost, and no other device takes the model", l->engine.lost_device->label);
    residency_refuse(s->residency, err);
    return status;
}

bool options_allow_any_device(const cli_options *o) {
    return strcmp(o->device, "auto") == 0;
}

service_options options_for_service(const cli_options *o, const char *model_id) {
    return (service_options){
        .model_id = model_id,
        .defaults = {.temperature = o->temperature,
                     .top_k = o->top_k,
                     .top_p = o->top_p,
                     .thinking = o->thinking ? strcmp(o->thinking, "on") == 0 : -1,
                     .no_thinking_with_tools = o->no_thinking_with_tools,
                     .max_tokens_cap = o->max_tokens_cap},
        .any_device = options_allow_any_device(o),
        .tool_grammar = !o->no_tool_grammar,
        .remote_images = o->allow_remote_images,
        .prompt_folder = o->log_prompts,
    };
}
