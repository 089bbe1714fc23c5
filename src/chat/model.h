/* An opened model: its weights on a running engine, its tokenizer and its chat template. Constant once open,
 * so any thread may use it. mach_model_close closes it. */
#pragma once

#include "chat/format.h"
#include "checkpoint/checkpoint.h"
#include "engine/engine.h"
#include "mach/mach.h"
#include "text/tokenizer.h"

struct mach_model {
    checkpoint *checkpoint;
    tokenizer *tokenizer;
    chat_format format;
    grammar_cache *grammars;
    engine *engine;
    int32_t think_open, think_close; /* both -1 if the tokenizer lacks either */
    int32_t end_tokens[MAX_END_TOKENS + 1];
    int end_count;
};

/* `options->backend.vocab` is ignored: the tokenizer decides it. */
mach_status model_open(const char *directory, const engine_options *options, mach_model **out,
                       mach_error *err);
