/* Steps that were recorded, to be replayed on new plans of the same shape. A short step is hundreds of short
 * kernels, too many to launch one by one. */
#pragma once

#include "backend/cuda/plan.h"

enum { KEPT_GRAPHS = 128 };

typedef struct graph {
    step_shape shape;
    cudaGraphExec_t recording; /* or NULL */
    uint64_t last_use;
} graph;

/* Starts as {0}. */
typedef struct graphs {
    graph items[KEPT_GRAPHS];
    uint64_t uses;
} graphs;

/* The graph of a shape. A new one has no recording, and displaces the one that has lain unused longest. */
graph *graphs_find(graphs *all, const step_shape *shape);
void graphs_clear(graphs *all);

/* Ends the stream's capture. `launched` is how its launches went: a graph that lacks a kernel is not kept. */
cudaError_t graph_end_recording(graph *g, cudaStream_t stream, cudaError_t launched);
