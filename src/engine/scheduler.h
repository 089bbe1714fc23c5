/* Decides which sequences run, and runs them a step at a time. For the engine's thread only. */
#pragma once

#include "engine/capacity.h"
#include "engine/plan.h"
#include "engine/recall.h"
#include "engine/reuse.h"
#include "engine/sight.h"
#include "engine/speculation.h"

/* In order of arrival. */
typedef struct sequence_list {
    sequence *items[MAX_SEQUENCES];
    int count;
} sequence_list;

typedef struct scheduler {
    backend *backend;
    int streams, vocab;
    block_store blocks;
    reuse reuse;
    planner planner;
    speculator speculator;
    sight sight;
    recall recall;
    batch batch;
    sequence_list waiting, running;
    sequence *scratch[MAX_SEQUENCES];
    generation *ended; /* the batch may still point at these, so they are dropped after the step */
    int unfinished;    /* sequences, in any state */
    uint64_t arrivals;
    engine_stats totals; /* its counters only */
    mach_error fault;    /* its status is MACH_ERR_DEVICE once the device is lost */
} scheduler;

/* `s` starts as all zero but for `recall.arrival` and `sight`, which it closes. Close it even if this fails.
 */
mach_status scheduler_open(scheduler *s, backend *b, const capacity *c,
                           const speculation_options *speculation, int vocab, mach_error *err);
void scheduler_close(scheduler *s); /* fails what is left, and saves what is worth it */

/* Takes over the engine's share of `g`. Unfinished sequences must stay within MAX_SEQUENCES. */
void scheduler_add(scheduler *s, generation *g);

/* Ends the generations whose readers have gone. */
void scheduler_sweep(scheduler *s);

/* Returns false if there is nothing to do until a request, a reader, the disk or the horizon changes that. */
bool scheduler_step(scheduler *s);

engine_stats scheduler_statistics(const scheduler *s);
