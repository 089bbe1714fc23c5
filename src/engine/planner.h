/* Chunked prefill (Sarathi-Serve; Agrawal et al., 2024): divides the rows of a step among the running
 * sequences. The division changes no output, only latency. */
#pragma once

#include "engine/batch.h"

typedef struct planner {
    int max_rows;
    int horizon;              /* no token from this position on is computed */
    double target_latency;    /* seconds between a decoding sequence's tokens, while others prefill */
    int token_budget;         /* the rows that the device computes in that time */
    bool stops_for_snapshots; /* a chunk must end at its sequence's next snapshot point */
} planner;

planner planner_make(const backend *b);

/* Whether the sequence decodes in the next step. */
bool planner_decodes(const planner *p, const sequence *q);

/* Fills the batch. `running` is in order of arrival, and each holds the blocks for all its tokens. `scratch`
 * has `count` items too. */
void planner_fill(const planner *p, batch *b, sequence *const *running, int count, sequence **scratch);

/* Whether the batch only decodes, a row for each sequence, and the next would be the same but for its tokens.
 */
bool planner_repeats(const planner *p, const batch *b, sequence *const *running, int count);

/* Updates the target latency and the token budget from a step that has run. */
void planner_observe(planner *p, const batch *b, double seconds);
