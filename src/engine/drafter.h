/* One pass of the draft model, for several sequences at once. For the engine's thread only. */
#pragma once

#include "engine/batch.h"

typedef struct drafter {
    backend *backend;
    step step;
    sequence **sequences; /* [step.span_count] */
    int32_t *tokens;
    step_span *spans;
    step_output *outputs;
    sample_result *results;
    float *gates;       /* [outputs][rank], if the draft has a selector */
    atomic_bool broken; /* its logits were not finite, so it runs no more */
    arena storage;
} drafter;

/* Close it even if this fails. */
mach_status drafter_open(drafter *d, backend *b, int max_rows, mach_err *err);
void drafter_close(drafter *d);
void drafter_clear(drafter *d);

/* Any thread may ask. */
static inline bool drafter_is_usable(const drafter *d) {
    return d->backend->draft && !d->broken;
}

/* Adds a draft block of `rows` rows, for a decoding sequence that holds the pages for them. */
void drafter_add(drafter *d, sequence *q, int rows);

/* Makes the pass follow a batch in flight, which verifies the same sequences. */
void drafter_chain(drafter *d, const batch *verifying);

/* The forward pass; and then the rest, which gives a new proposal to each sequence that still decodes. */
mach_status drafter_begin(drafter *d, mach_err *err);
mach_status drafter_finish(drafter *d, mach_err *err);
