/* Shares out the rows of a step among the running sequences. The choice changes no output, only who waits. */
#pragma once

#include "engine/batch.h"

typedef struct planner {
    int max_rows;
    int horizon; /* no token from this position on is computed */
    double gap;  /* the seconds that a stream may wait for a token */
    int pace;    /* the rows that the device gets through in that time */
    bool cuts;   /* a chunk must end at a sequence's next mark */
} planner;

planner planner_make(const backend *b);

/* Whether the sequence is one that decodes in the next step. */
bool planner_decodes(const planner *p, const sequence *q);

/* `running` is in order of arrival, and each holds the blocks for all its tokens. `scratch` is as long. */
void planner_fill(const planner *p, batch *b, sequence *const *running, int count, sequence **scratch);

/* Learns the gap and the pace from a step that has run. */
void planner_observe(planner *p, const batch *b, double seconds);
