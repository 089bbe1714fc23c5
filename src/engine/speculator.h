/* Speculative decoding (Leviathan et al., 2023). Before each step, this decides whether the draft model runs,
 * and how many of each sequence's draft tokens the step verifies. That changes no output, only the speed. For
 * the engine's thread only. */
#pragma once

#include "engine/cost_model.h"
#include "engine/drafter.h"

typedef struct speculator {
    int max_rows;            /* of all verifications in one step; 0 if speculation is off */
    int block;               /* the fixed rows of each verification, or 0 to adapt */
    acceptance_stats global; /* over all sequences */
    cost_model costs;
    drafter drafter;
    uint64_t rounds;
    double since_draft; /* the cost of the steps since the draft model last ran */
    int extra_probes;   /* since the last probe that was due */
    bool drafted_ahead; /* the next round's pass has run */

    /* During a round. */
    int draft_rows; /* of its pass; 0 if it has none */
    double draft_seconds;
    double *step_costs;  /* [max_rows], by the step's number of draft tokens */
    forecast *forecasts; /* [slots] */
    int *draft_counts;   /* [slots] */
    arena storage;
} speculator;

/* Close it even if this fails. */
mach_status speculator_open(speculator *s, backend *b, const speculation_options *options, int slots,
                            mach_err *err);
void speculator_close(speculator *s);

/* Opens the proposals of a sequence that starts to run, unless it cannot speculate. */
mach_status speculator_admit(speculator *s, sequence *q, mach_err *err);

/* The most draft tokens that a decoding sequence could use, once it has `ahead` more tokens. */
int speculator_max_draft_tokens(const speculator *s, const sequence *q, int ahead);

/* Sets `proposals.count` of the sequences that will decode, given their `proposals.max_count`. It fails only
 * if the draft model's pass does. */
mach_status speculator_propose(speculator *s, sequence *const *decoding, int count, mach_err *err);

/* For a step that is to be chained, and so cannot speculate. Counts its round as done, unless the last one
 * ran the draft model or, to judge by the tokens so far, this one would speculate. */
bool speculator_skip_round(speculator *s, sequence *const *decoding, int count);

/* Begins the next round's pass of the draft model, if it would pay for all the sequences of a batch in
 * flight. They verify that model's proposals, and have the pages for another `proposals.max_count`. */
bool speculator_chain_draft(speculator *s, const batch *b, sequence *const *decoding);

/* Ends that pass, once they have taken their tokens. It has had the device since `start`. */
mach_status speculator_finish_draft(speculator *s, double start, mach_err *err);

/* Updates the cost model from the step that followed, if that only decoded. */
void speculator_observe(speculator *s, const step *decoded, double seconds);
