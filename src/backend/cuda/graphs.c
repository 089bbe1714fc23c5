/* A small cache of CUDA graphs. */
#include "backend/cuda/graphs.h"

#include <pthread.h>

static pthread_mutex_t launch_lock = PTHREAD_MUTEX_INITIALIZER;
static const graph_cache *last_launcher; /* or NULL */

static void evict(graph *g) {
    if (g->exec) cudaGraphExecDestroy(g->exec);
    *g = (graph){0};
}

graph *graph_cache_find(graph_cache *cache, const step_shape *shape) {
    graph *g = cache->items, *oldest = g;
    for (; g < cache->items + MAX_GRAPHS && memcmp(&g->shape, shape, sizeof *shape) != 0; g++)
        if (g->last_use < oldest->last_use) oldest = g;
    if (g == cache->items + MAX_GRAPHS) evict(g = oldest);
    g->shape = *shape;
    g->last_use = ++cache->uses;
    return g;
}

void graph_cache_clear(graph_cache *cache) {
    for (int i = 0; i < MAX_GRAPHS; i++) evict(&cache->items[i]);
}

void graph_cache_close(graph_cache *cache) {
    graph_cache_clear(cache);
    pthread_mutex_lock(&launch_lock);
    if (last_launcher == cache) last_launcher = NULL;
    pthread_mutex_unlock(&launch_lock);
    if (cache->ended) cudaEventDestroy(cache->ended);
}

cudaError_t graph_end_capture(graph *g, cudaStream_t stream, cudaError_t launched) {
    cudaGraph_t captured = NULL;
    cudaError_t result = cudaStreamEndCapture(stream, &captured);
    if (launched != cudaSuccess) result = launched;
    if (result == cudaSuccess) result = cudaGraphInstantiate(&g->exec, captured, 0);
    if (result != cudaSuccess) g->exec = NULL;
    if (captured) cudaGraphDestroy(captured);
    return result;
}

cudaError_t graph_launch(graph_cache *cache, const graph *g, cudaStream_t stream) {
    cudaError_t result = cudaSuccess;
    pthread_mutex_lock(&launch_lock);
    if (last_launcher && last_launcher != cache)
        result = cudaStreamWaitEvent(stream, last_launcher->ended, 0);
    if (result == cudaSuccess) result = cudaGraphLaunch(g->exec, stream);
    if (result == cudaSuccess) result = cudaEventRecord(cache->ended, stream);
    if (result == cudaSuccess) last_launcher = cache;
    pthread_mutex_unlock(&launch_lock);
    return result;
}
