/* Opening a model folder: checkpoint, tokenizer, chat template and engine. */
#include "chat/model_internal.h"

#include <limits.h>
#include <stdlib.h>

#include "base/log.h"

const char *mach_version(void) {
    return MACH_VERSION;
}

static void find_tokens(mach_model *m) {
    m->think_open = tokenizer_find_added(m->tokenizer, m->format.syntax->think_open);
    m->think_close = tokenizer_find_added(m->tokenizer, m->format.syntax->think_close);
    if (m->think_open < 0 || m->think_close < 0) m->think_open = m->think_close = -1;
    int32_t marker = tokenizer_find_added(m->tokenizer, m->format.syntax->call_open);
    m->call_open = marker >= 0 && tokenizer_is_special(m->tokenizer, marker) ? marker : -1;

    const generation_defaults *defaults = checkpoint_defaults(m->checkpoint);
    for (int i = 0; i < defaults->end_count; i++)
        if (defaults->end_tokens[i] < tokenizer_size(m->tokenizer))
            m->end_tokens[m->end_count++] = defaults->end_tokens[i];

    /* Many chat models name the token that ends a turn only in the tokenizer's configuration, and a pack may
     * name ChatML's nowhere. */
    const char *const spellings[] = {json_string(m->format.variables, "eos_token"), "<|im_end|>"};
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        int32_t token = spellings[i] ? tokenizer_find_added(m->tokenizer, spellings[i]) : -1;
        if (token >= 0 && !model_ends_turn(m, token)) m->end_tokens[m->end_count++] = token;
    }
}

/* A tower that cannot be used leaves a model that reads text. */
static mach_status start_engine(mach_model *m, engine_options options, mach_err *err) {
    mach_status found = checkpoint_vision_for_tokenizer(m->checkpoint, options.backend.vocab,
                                                        &options.vision.weights, &m->vision_disabled);
    if (found != MACH_OK) options.vision.weights = NULL;
    TRY(engine_open(checkpoint_weights(m->checkpoint), &options, &m->engine, err));

    const vision_options *vision = found == MACH_OK ? engine_vision(m->engine, &m->vision_disabled) : NULL;
    if (vision) return image_cache_open(vision, &m->image_cache, err);
    if (found != MACH_ERR_NOT_FOUND && !options.vision.off)
        log_warning("going on without images: %s", m->vision_disabled.message);
    return MACH_OK;
}

/* The engine comes last: it takes longest, so any other fault is reported at once. */
static mach_status load(mach_model *m, const char *directory, engine_options options,
                        const chat_templates *templates, mach_err *err) {
    TRY(checkpoint_open(directory, &m->checkpoint, err));
    TRY(tokenizer_open(directory, &m->tokenizer, err));
    const weights *w = checkpoint_weights(m->checkpoint);
    options.files = checkpoint_files(m->checkpoint);
    options.cache.model_folder = directory;
    options.backend.vocab = tokenizer_size(m->tokenizer);
    if (options.backend.vocab > w->config.vocab)
        return FAIL(err, MACH_ERR_FORMAT,
                    "%s: the tokenizer has %d tokens but the weights only %d; use this model's own "
                    "tokenizer.json",
                    directory, options.backend.vocab, w->config.vocab);
    TRY(format_open(directory, templates, &m->format, err));
    find_tokens(m);
    TRY(grammar_cache_open(m->tokenizer, m->end_tokens, m->end_count, &m->grammars, err));
    return start_engine(m, options, err);
}

mach_status model_open(const char *directory, const engine_options *options, const chat_templates *templates,
                       mach_model **out, mach_err *err) {
    mach_model *m = calloc(1, sizeof *m);
    if (!m) return FAIL_MEMORY(err);
    mach_status status = load(m, directory, *options, templates, err);
    if (status == MACH_OK)
        *out = m;
    else
        mach_model_close(m);
    return status;
}

mach_status mach_model_open(const char *directory, const mach_model_options *options, mach_model **out,
                            mach_err *err) {
    mach_model_options o = {0};
    if (options) {
        if (options->size < offsetof(mach_model_options, draft_dir) || options->size > sizeof o)
            return FAIL(err, MACH_ERR_ARGUMENT,
                        "options.size must be sizeof(mach_model_options), from a header no newer than "
                        "libmach " MACH_VERSION);
        memcpy(&o, options, options->size);
    }
    if (o.threads > INT_MAX || o.context > INT_MAX || o.max_streams > INT_MAX)
        return FAIL(err, MACH_ERR_ARGUMENT, "threads, context and max_streams must be from 0 to %d", INT_MAX);
    engine_options chosen = {
        .backend = {.device = o.device, .threads = (int)o.threads, .context = (int)o.context},
        .max_streams = (int)o.max_streams,
        .cache = {.off = o.no_prefix_cache != 0,
                  .memory_bytes = o.prefix_cache_bytes,
                  .folder = o.disk_cache_dir,
                  .disk_bytes = o.disk_cache_bytes},
        .speculation = {.off = o.target_only != 0,
                        .block = (int)MIN(o.draft_block, INT_MAX),
                        .draft_folder = o.draft_dir},
        .vision = {.max_tokens = (int)MIN(o.max_image_tokens, INT_MAX), .off = o.no_images != 0},
    };
    return model_open(directory, &chosen, NULL, out, err);
}

engine *model_engine(const mach_model *m) {
    return m->engine;
}

const tokenizer *model_tokenizer(const mach_model *m) {
    return m->tokenizer;
}

model_traits model_describe(const mach_model *m) {
    const weights *w = checkpoint_weights(m->checkpoint);
    return (model_traits){
        .architecture = w->config.architecture,
        .packing = checkpoint_packing(m->checkpoint),
        .layers = w->config.layers,
        .weight_bytes = w->bytes,
        .reasons = m->think_open >= 0,
        .no_chat = m->format.standard.compiled ? NULL : m->format.unusable.message,
        .no_images = m->image_cache ? NULL : m->vision_disabled.message,
    };
}

void mach_model_close(mach_model *model) {
    if (!model) return;
    if (model->engine) engine_close(model->engine);
    image_cache_close(model->image_cache);
    if (model->grammars) grammar_cache_close(model->grammars);
    format_close(&model->format);
    if (model->tokenizer) tokenizer_close(model->tokenizer);
    if (model->checkpoint) checkpoint_close(model->checkpoint);
    free(model);
}
