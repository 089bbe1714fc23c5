/* What further rows, and a pass of the draft, cost on this device. It learns only ratios, between passes that
 * ran one after the other, since those outlast a growing context and a busy machine. */
#pragma once

#include <stdbool.h>

enum { COST_OCTAVES = 11, COSTED_ROWS = 1 << COST_OCTAVES };

typedef struct costs {
    /* From 2^i rows to twice as many, the time of a step grows as rows to the power of growth[i]. */
    double growth[COST_OCTAVES], variance[COST_OCTAVES];
    double draft[COST_OCTAVES + 1]; /* of a pass of up to 2^i rows; 0 if none was timed */

    /* A GPU prepares each size of pass when it first meets it, so that time is left out. */
    bool step_seen[COSTED_ROWS + 1], draft_seen[COSTED_ROWS + 1];

    int last_streams, last_rows; /* of the last step that was timed */
    double last_seconds;
} costs;

void costs_init(costs *c);

/* Both are in steps of one row. All rows are from 1 to COSTED_ROWS. */
double cost_of_step(const costs *c, int rows);
double cost_of_draft(const costs *c, int rows);

bool costs_know_draft(const costs *c); /* a pass of any size has been timed */

/* Whether little is known of what the last step's further rows cost, beyond one for each stream. */
bool costs_are_unsure(const costs *c, int streams);

/* The timing of a step that only decoded, and of the draft's pass before it. */
typedef struct round_timing {
    int streams, rows, draft_rows; /* the last is 0 if there was no such pass */
    double seconds, draft_seconds;
} round_timing;

void costs_learn(costs *c, const round_timing *t);
