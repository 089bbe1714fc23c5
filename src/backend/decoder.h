/* The forward pass of every model, written once against the back-end interface. */
#pragma once

#include "backend/backend.h"

/* Asked between layers, with the share of them that is done. Only for an interruptible back end. */
typedef struct step_watch {
    void *self;
    bool (*stop)(void *self, double done); /* or NULL */
} step_watch;

/* A step up to its logits. It allocates nothing. If the watch stops it, it fails with MACH_ERR_CANCELLED, and
 * the spans' states are spoilt. */
mach_status decoder_forward(backend *b, const step *s, step_watch watch, mach_err *err);

/* The rest of it, up to `finish`. */
static inline void decoder_sample(backend *b, const step *s) {
    b->ops->sample(b);
    if (b->draft && !s->draft) b->ops->write_draft_kv(b);
}

/* A whole step, which fills results[s->output_count]. */
static inline mach_status decoder_step_watched(backend *b, const step *s, step_watch watch,
                                               sample_result *results, mach_err *err) {
    TRY(decoder_forward(b, s, watch, err));
    decoder_sample(b, s);
    return b->ops->finish(b, results, err);
}

static inline mach_status decoder_step(backend *b, const step *s, sample_result *results, mach_err *err) {
    return decoder_step_watched(b, s, (step_watch){0}, results, err);
}

/* What every step does before its sublayers, and after them. */
static inline void decoder_begin(backend *b, const step *s) {
    b->ops->begin(b, s);
    b->ops->embed(b);
}

static inline mach_status decoder_end(backend *b, sample_result *results, mach_err *err) {
    b->ops->logits(b);
    b->ops->sample(b);
    return b->ops->finish(b, results, err);
}

/* For checks: a step through only some of the target's sublayers, which writes nothing for a draft. */
static inline mach_status decoder_step_through(backend *b, const step *s, const sublayer *const *sublayers,
                                               int count, sample_result *results, mach_err *err) {
    decoder_begin(b, s);
    for (int i = 0; i < count; i++) b->ops->run(b, sublayers[i]);
    return decoder_end(b, results, err);
}
