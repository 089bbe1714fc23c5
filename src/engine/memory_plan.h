/* The memory plan: how a device's free memory is divided between weights, scratch, the draft model, the
 * vision tower, KV pages, recurrent states and the prefix cache, and what context and how many streams that
 * allows; and on a GPU that is too small, which weights lie in host memory. The engine, `mach check` and
 * Studio all use it, so they cannot disagree about what fits where.
 *
 * A back end never gives reserved blocks back, so the division is made once. */
#pragma once

#include "engine/engine.h"

/* The shortest context that suits a coding agent, whose own instructions and tools take up to half of it. */
enum { AGENT_CONTEXT = 32768 };

/* What a back end takes of its device. */
typedef struct footprint {
    size_t load_bytes;               /* weights and scratch */
    size_t expansion_bytes;          /* what an expanded spine would add to that; 0 if it offers none */
    size_t block_bytes[BLOCK_KINDS]; /* of one page, and of one state */
    int max_rows;                    /* in a step */
    bool runs_tower;
    movable_weights movable;
} footprint;

/* All that the plan needs to know of a model on one device. */
typedef struct model_needs {
    int max_positions;
    footprint alone;
    bool has_draft;
    footprint with_draft;
    mach_err draft_fault; /* unless MACH_OK, why the device cannot run the draft */
    size_t tower_bytes;   /* 0 if the model has no tower */
} model_needs;

typedef struct memory_plan {
    footprint footprint; /* with the draft, if that is used, and without what lies in host memory */
    placement placement;
    host_weights host;
    bool weights_fit; /* with one page of a conversation. `auto` takes the first device on which they do */
    bool uses_draft;
    mach_err no_draft; /* unless MACH_OK, why a draft was left out */
    bool uses_tower;
    mach_err no_tower;   /* why not */
    spine_storage spine; /* to ask of the back end; `footprint` counts it */

    size_t request_bytes;     /* of host memory, for requests that are being received and prepared */
    size_t memory_for_blocks; /* what weights, scratch, the tower and those leave */
    int context;
    int streams;
    int blocks[BLOCK_KINDS]; /* limits; always enough for one sequence that fills the context */
    size_t cache_bytes;      /* the prefix cache's budget; 0 if it is off */
} memory_plan;

/* Asks the device's back end, which loads nothing. Fails if it cannot run the model. */
mach_status model_needs_measure(const device_info *device, const weights *w, const engine_options *options,
                                model_needs *out, mach_err *err);

/* For a model whose weights are not on this machine yet. Scratch, padding, the draft and the tower are left
 * out, and a mixture's experts are taken for three quarters of it. */
model_needs model_needs_estimate(const device_info *device, const model_config *config, size_t weight_bytes);

/* A pure function. Fails with MACH_ERR_MEMORY if the model, or the context that was asked for, does not fit.
 * out->weights_fit then tells which. The draft and the tower are left out instead of failing. */
mach_status memory_plan_make(const model_needs *needs, const device_info *device,
                             const engine_options *options, memory_plan *out, mach_err *err);

/* The plan for a back end that exists already, with whatever draft and placement it has. */
mach_status memory_plan_for_backend(const backend *b, const engine_options *options, memory_plan *out,
                                    mach_err *err);

size_t sequence_bytes(const footprint *f, int tokens); /* its pages and its state */
