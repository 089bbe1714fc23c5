/* Text as a model reads it for calibration or evaluation: windows of tokens, each read by itself. */
#pragma once

#include "base/number.h"
#include "text/tokenizer.h"

enum { MAX_TEXT_BYTES = 64 << 20 };

/* The owner frees `ids`. Only the last window may be short. */
typedef struct corpus {
    int32_t *ids;
    int count;
    int window;
} corpus;

static inline int corpus_window_at(const corpus *c, int first) {
    return MIN(c->window, c->count - first);
}

/* Where a token is read. */
typedef struct window_place {
    int position; /* in its window */
    int length;   /* of that window */
} window_place;

static inline window_place corpus_place(const corpus *c, int token) {
    const int position = token % c->window;
    return (window_place){.position = position, .length = corpus_window_at(c, token - position)};
}

/* Reads a text file as a raw prompt for a model of `vocab` tokens. If it has more than `max_tokens` tokens,
 * windows are taken evenly from all over it. `window` and `max_tokens` are at least 2. */
mach_status corpus_read(const char *name, const tokenizer *t, int vocab, int window, int max_tokens,
                        corpus *out, mach_err *err);

/* The same for a text in memory, which messages call `name`. */
mach_status corpus_encode(const char *name, const char *text, size_t size, const tokenizer *t, int vocab,
                          int window, int max_tokens, corpus *out, mach_err *err);
