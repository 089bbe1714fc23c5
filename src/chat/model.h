/* An opened model: its weights on a running engine, its tokenizer and its chat template. Constant once open,
 * so any thread may use it. mach_model_close closes it. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "engine/engine.h"
#include "libmach/mach.h"
#include "text/tokenizer.h"

/* The folder decides `options->backend.vocab` and `options->vision.weights`. `templates` replace the
 * model's own, unless they are NULL or empty. */
mach_status model_open(const char *directory, const engine_options *options, const chat_templates *templates,
                       mach_model **out, mach_err *err);

/* Borrowed until the model closes. */
engine *model_engine(const mach_model *m);
const tokenizer *model_tokenizer(const mach_model *m);

/* What a model is and can do, as the server and the commands tell their users. */
typedef struct model_traits {
    const char *architecture;
    const char *packing;
    int layers;
    size_t weight_bytes;
    bool reasons;          /* it has markers for thinking */
    const char *no_chat;   /* why it can only continue text; NULL if it has a chat template */
    const char *no_images; /* why it takes none; NULL if it does */
} model_traits;

model_traits model_describe(const mach_model *m);
