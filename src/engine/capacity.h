/* How a device's free memory is divided between pages and states, and what context and how many streams that
 * allows. A back end never gives reserved blocks back, so the division is made once. */
#pragma once

#include "engine/engine.h"

typedef struct capacity {
    int context, streams;
    int blocks[BLOCK_KINDS]; /* limits; always enough for one sequence that fills the context */
    size_t cache_bytes;      /* the prefix cache's budget; 0 if it is off */
} capacity;

/* `context` is 0 for the most that fits. Fails with MACH_ERR_MEMORY if it does not fit. */
mach_status capacity_plan(const backend *b, int context, int max_streams, capacity *out, mach_error *err);

/* Adds room for the prefix cache to a plan, out of what the streams leave. */
void capacity_add_cache(const backend *b, const cache_options *options, capacity *c);

size_t capacity_for_one(const backend *b, int context); /* the bytes of one sequence so long */
