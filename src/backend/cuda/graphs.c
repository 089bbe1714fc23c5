/* A small cache of CUDA graphs. */
#include "backend/cuda/graphs.h"

static void forget(graph *g) {
    if (g->recording) cudaGraphExecDestroy(g->recording);
    *g = (graph){0};
}

graph *graphs_find(graphs *all, const step_shape *shape) {
    graph *g = all->items, *oldest = g;
    for (; g < all->items + KEPT_GRAPHS && memcmp(&g->shape, shape, sizeof *shape) != 0; g++)
        if (g->last_use < oldest->last_use) oldest = g;
    if (g == all->items + KEPT_GRAPHS) forget(g = oldest);
    g->shape = *shape;
    g->last_use = ++all->uses;
    return g;
}

void graphs_clear(graphs *all) {
    for (int i = 0; i < KEPT_GRAPHS; i++) forget(&all->items[i]);
}

cudaError_t graph_end_recording(graph *g, cudaStream_t stream, cudaError_t launched) {
    cudaGraph_t captured = NULL;
    cudaError_t result = cudaStreamEndCapture(stream, &captured);
    if (launched != cudaSuccess) result = launched;
    if (result == cudaSuccess) result = cudaGraphInstantiate(&g->recording, captured, 0);
    if (result != cudaSuccess) g->recording = NULL;
    if (captured) cudaGraphDestroy(captured);
    return result;
}
