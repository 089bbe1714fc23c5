/* Shares out the rows of a step among the running sequences. The choice changes no output, only who waits. */
#pragma once

#include "engine/batch.h"

typedef struct planner {
    int max_rows;
    int horizon; /* no token from this position on is computed */
    int pace;    /* rows of prefill that the device gets through in the time that a stream can wait */
    bool cuts;   /* a chunk must end at a sequence's next mark */
} planner;

planner planner_make(const backend *b);

/* `running` is in order of arrival, and each holds the blocks for all its tokens. `scratch` is as long. */
void planner_fill(const planner *p, batch *b, sequence *const *running, int count, sequence **scratch);

/* Learns the pace from a step that has run. */
void planner_observe(planner *p, const step *s, double seconds);
