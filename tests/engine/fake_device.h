/* A back end whose model is a hash of everything that may influence a token. It keeps real pages and states,
 * so any mistake in handing out, sharing or copying them changes its output; and it is fast enough for
 * thousands of requests. What it must answer is computed without an engine by fake_expect. */
#pragma once

#include "engine/traffic.h"

enum {
    FAKE_VOCAB = 200,
    FAKE_ROWS = 512,
    FAKE_VERIFY_ROWS = 64,
    FAKE_PAGE_BYTES = 1 << 20,
    FAKE_STATE_BYTES = 32 << 20,
    FAKE_SHRINK = 1024,
    FAKE_BLOCKS = 2048,
    FAKE_LOG = 64,
};

typedef struct fake_step {
    int rows;
    int longest_span;
    int outputs;
    int adjustments;
} fake_step;

/* The engine's thread writes this, so look at it only while the engine is settled. */
typedef struct fake_device {
    backend base;
    weights weights;
    draft_weights draft;
    const step *step;
    uint64_t pages[FAKE_BLOCKS][PAGE_TOKENS];
    uint64_t states[FAKE_BLOCKS];
    int32_t tokens[FAKE_ROWS];
    uint64_t rows[FAKE_ROWS];
    mach_status forward_failure;
    int context;
    int reserved[BLOCK_KINDS];
    bool commit_due;
    const step *verifying; /* the step for which it is */
    int chained_drafts;
    int misuses; /* of the back end's interface */

    /* The step that was sampled last. */
    sample_result results[FAKE_ROWS];
    int result_count;
    mach_err result_failure;
    bool unfinished;

    fake_step log[FAKE_LOG]; /* the first steps */
    int steps;

    /* Faults to act out. */
    size_t real_memory;       /* reserving more than this fails */
    mach_status step_failure; /* of the next step only */
    mach_status copy_failure;
    mach_status draft_failure;
    int32_t poison;                      /* a row with this token has no finite logits */
    bool poison_spreads;                 /* nor have the rows before it in its span, as on a GPU */
    void (*during_step)(int steps_done); /* or NULL */
} fake_device;

typedef struct fake_options {
    int slots;
    int context;
    size_t memory;             /* 0 for plenty */
    const char *arithmetic_id; /* or NULL */
    bool stateless;
    bool chains; /* steps, as a GPU does */
    bool speculative;
    bool drafts;   /* it has a draft model, whose logits are never finite */
    bool scripted; /* script.h supplies the draft tokens */
    int block;
    bool small;  /* blocks and `memory` shrink by FAKE_SHRINK, for the disk's sake */
    bool caches; /* with these options: */
    cache_options cache;
} fake_options;

/* The engine owns the device. */
fake_device *fake_open(fake_options options);
engine *fake_engine(fake_options options, fake_device **device);

/* Checks that the engine is idle and used the device properly, and closes it. */
void fake_engine_close(engine *e, const fake_device *device);

void fake_expect(void *unused, const engine_request *r, transcript *t);

/* Finishes the job, and checks its reply. */
void fake_check(job *j);

/* Runs a job to its end, checks its reply and lets the engine settle. Returns how many tokens were cached.
 * The job can then be changed and run again. */
int fake_ask(engine *e, job *j);
