/* Keys and values need no undoing: those past a history's length reach no sum, and are written again. */
#include "engine/recall.h"

#include "base/platform.h"
#include "model/decoder.h"

static const double PATIENCE_SECONDS = 0.5; /* a step that will end within this time is left to end */

enum { MOST_SPANS = 4 }; /* a fuller step is not worth a copy of every state */

static bool all_cancelled(const batch *b) {
    for (int i = 0; i < b->step.span_count; i++)
        if (!b->chunks[i].sequence->generation->events.abandoned) return false;
    return true;
}

static bool should_stop(void *self, double done) {
    const recall *r = self;
    if ((platform_seconds() - r->start) * (1 - done) < PATIENCE_SECONDS * done) return false;
    return all_cancelled(r->batch) || (r->admits && !r->spent && *r->arrival);
}

mach_status recall_run(recall *r, batch *b, bool admits, mach_error *err) {
    int saved = 0, count = b->step.span_count;
    mach_status status = MACH_OK;
    while (saved < count && count <= MOST_SPANS && status == MACH_OK) {
        chunk *c = &b->chunks[saved];
        status = history_save_state(r->blocks, &c->sequence->history, &c->saved_state, err);
        saved += status == MACH_OK;
    }
    if (status == MACH_OK || status == MACH_ERR_MEMORY) {
        r->batch = b;
        r->admits = admits;
        r->start = platform_seconds();
        step_watch watch = {r, saved == count ? should_stop : NULL};
        status = decoder_step_watched(r->blocks->backend, &b->step, watch, b->results, err);
    }
    bool stopped = status == MACH_ERR_CANCELLED;
    r->spent = stopped && !all_cancelled(b);
    for (const chunk *c = b->chunks; c < b->chunks + saved; c++)
        history_settle_state(r->blocks, &c->sequence->history, c->saved_state, stopped);
    return status;
}
