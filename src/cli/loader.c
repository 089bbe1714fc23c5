/* From a command line to a loaded model. */
#include "cli/loader.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "cli/published.h"
#include "hub/hub.h"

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

static mach_status load_first(loader *l, mach_model **out, mach_err *err) {
    l->engine = options_with_draft(l->options, l->directory.text, &l->draft);
    l->stamp = checkpoint_stamp(l->directory.text);
    TRY(model_open(l->directory.text, &l->engine, &l->templates, out, err));
    l->engine.backend.device = engine_backend(model_engine(*out))->device.type->name;
    l->context = engine_context(model_engine(*out));
    return MACH_OK;
}

/* If other programs have taken memory meanwhile, a context that nobody asked for gives way. */
static mach_status load_again(loader *l, mach_model **out, mach_err *err) {
    uint64_t stamp = checkpoint_stamp(l->directory.text);
    if (stamp != l->stamp) log_warning("the model's files have changed since it was last loaded");
    l->stamp = stamp;
    engine_options as_before = l->engine;
    as_before.backend.context = l->context;
    mach_status status = model_open(l->directory.text, &as_before, &l->templates, out, err);
    if (status == MACH_OK || l->engine.backend.context) return status;
    TRY(model_open(l->directory.text, &l->engine, &l->templates, out, err));
    log_warning("there is room for a context of only %d tokens now, not %d",
                engine_context(model_engine(*out)), l->context);
    return MACH_OK;
}

mach_status loader_load(loader *l, mach_model **out, mach_err *err) {
    return l->context ? load_again(l, out, err) : load_first(l, out, err);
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
        .tool_grammar = !o->no_tool_grammar,
        .remote_images = o->allow_remote_images,
        .prompt_folder = o->log_prompts,
    };
}
