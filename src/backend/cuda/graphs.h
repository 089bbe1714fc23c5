/* A cache of CUDA graphs, by step shape. A decode step is hundreds of short kernels, too many to launch
 * one by one. */
#pragma once

#include "backend/cuda/metadata.h"

enum { MAX_GRAPHS = 128 };

typedef struct graph {
    step_shape shape;
    cudaGraphExec_t exec; /* NULL until it has been captured */
    uint64_t last_use;
} graph;

/* {0} is empty, and needs only its event. */
typedef struct graph_cache {
    graph items[MAX_GRAPHS];
    uint64_t uses;
    cudaEvent_t ended; /* the graph that was launched last has */
} graph_cache;

/* The graph of a shape. A new one evicts the least recently used, and has yet to be captured. */
graph *graph_cache_find(graph_cache *cache, const step_shape *shape);
void graph_cache_clear(graph_cache *cache);
void graph_cache_close(graph_cache *cache); /* once its graphs have ended */

/* Ends the stream's capture. `launched` is how its launches went: a graph that lacks a kernel is not kept. */
cudaError_t graph_end_capture(graph *g, cudaStream_t stream, cudaError_t launched);

/* The graphs of all models run one at a time, or their persistent kernels could each hold SMs that the other
 * waits for. */
cudaError_t graph_launch(graph_cache *cache, const graph *g, cudaStream_t stream);
