/* Cuts a step's attention into tiles of queries, and groups the tiles into passes whose partials fit in
 * scratch together. */
#pragma once

#include "backend/gpu/driver.h"

typedef struct attention_schedule {
    /* Each array has room for the largest step's rows. The caller copies `rows` and `tiles` to the device. */
    attention_row *rows;
    attention_tile *tiles;
    attention_pass *passes;
    uint row_count;
    uint tile_count;
    uint pass_count;

    uint tile_queries;
    uint tile_rows;
    uint unsplit_rows;
    uint max_partials; /* in a pass. It must be enough for one tile */
    size_t max_keys;   /* likewise, summed over the rows, if it has no partials */
    size_t keys;       /* of the last pass */
} attention_schedule;

static inline size_t attention_partial_bytes(int heads, int head_dim) {
    return (size_t)heads * (head_dim + 4) * sizeof(float);
}

/* Close it even if this fails. */
mach_status gpu_schedule_open(attention_schedule *s, int max_rows, mach_err *err);
void gpu_schedule_close(attention_schedule *s);

/* Starts a step whose longest span has `max_span_rows`, and then adds its spans in order. */
void gpu_schedule_begin(attention_schedule *s, gpu *g, uint head_dim, uint gqa_group, uint max_span_rows,
                        uint max_partials);
void gpu_schedule_span(attention_schedule *s, gpu_ptr block_table, uint position, uint rows);

/* Replaces the queries in args.mixer_out by attention's results. It ends with a barrier. */
void gpu_attend(gpu *g, const attention_schedule *s, attention_args args);
