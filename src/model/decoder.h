/* The decoder of every supported architecture, written once against the back-end interface. */
#pragma once

#include "backend/backend.h"

/* Asked between layers, with the share of them that is done. Only for an interruptible back end. */
typedef struct step_watch {
    void *self;
    bool (*stop)(void *self, double done); /* or NULL */
} step_watch;

/* Runs one step, and fills results[s->output_count]. It allocates nothing. If the watch stops it, it fails
 * with MACH_ERR_CANCELLED, and the spans' states are spoilt. */
mach_status decoder_step_watched(backend *b, const step *s, step_watch watch, sample_result *results,
                                 mach_error *err);

static inline mach_status decoder_step(backend *b, const step *s, sample_result *results, mach_error *err) {
    return decoder_step_watched(b, s, (step_watch){0}, results, err);
}
