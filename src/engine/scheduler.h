/* Continuous batching: decides which sequences run, and runs them a step at a time. For the engine's thread
 * only. */
#pragma once

#include "engine/memory_plan.h"
#include "engine/planner.h"
#include "engine/prefix_cache.h"
#include "engine/speculator.h"
#include "engine/step_canceller.h"
#include "engine/vision_input.h"
#include "engine/weights_guard.h"

/* In order of arrival. */
typedef struct sequence_list {
    sequence *items[MAX_SEQUENCES];
    int count;
} sequence_list;

typedef struct scheduler {
    backend *backend;
    int slots; /* how many sequences may run together */
    int vocab;
    kv_cache kv;
    prefix_cache prefix_cache;
    planner planner;
    speculator speculator;
    vision_input *vision;
    weights_guard *guard;
    step_canceller canceller;
    batch batch;
    double step_start; /* in platform_seconds */
    bool in_flight;    /* the batch is a chained step, whose results are still to be read */
    bool drafting;     /* the draft model's next pass is chained to it */
    bool changed;      /* since the batch was planned, something has happened that could change the next */
    sequence_list waiting;
    sequence_list running;
    sequence *scratch[MAX_SEQUENCES];
    generation *ended; /* the batch may still point at these, so they are dropped after the step */
    int unfinished;    /* sequences, in any state */
    uint64_t arrivals;
    engine_stats totals; /* its counters only */
    mach_err fault;      /* its status is MACH_ERR_DEVICE once the device is lost */
} scheduler;

/* The back end, `vision`, `guard` and `has_arrivals` must outlive the scheduler. */
typedef struct scheduler_options {
    backend *backend;
    const memory_plan *plan;
    const speculation_options *speculation;
    vision_input *vision;
    weights_guard *guard;
    const atomic_bool *has_arrivals; /* set while a request waits for scheduler_add */
    int vocab;
} scheduler_options;

/* Close it even if this fails. */
mach_status scheduler_open(scheduler *s, const scheduler_options *options, mach_err *err);

/* Fails the requests that are left, and closes the prefix cache. A scheduler that is all zero may be closed
 * too. */
void scheduler_close(scheduler *s);

/* Takes over the engine's reference to `g`. Unfinished sequences must stay within MAX_SEQUENCES. */
void scheduler_add(scheduler *s, generation *g);

/* Ends the generations whose readers have gone. */
void scheduler_sweep(scheduler *s);

/* Returns false if there is nothing to do until a request, a reader, the disk or the horizon changes that. */
bool scheduler_step(scheduler *s);

/* While a step is in flight, only this and scheduler_statistics may be called. It reads that step's results,
 * and may chain another to it if it is not to `drain`. */
void scheduler_continue(scheduler *s, bool drain);

engine_stats scheduler_statistics(const scheduler *s);
