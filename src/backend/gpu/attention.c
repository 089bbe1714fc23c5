/* Schedules and launches attention. */
#include "backend/gpu/attention.h"

#include <stdlib.h>

_Static_assert(PAGE_KEYS == PAGE_TOKENS, "attention takes one page at a time");

/* Beyond it the largest step takes several passes, so that none runs long enough for a watchdog. */
enum { ONE_PASS_DEPTH = 32768 };

mach_status gpu_schedule_open(attention_schedule *s, int max_rows, mach_err *err) {
    *s = (attention_schedule){.rows = calloc(max_rows, sizeof *s->rows),
                              .tiles = calloc(max_rows, sizeof *s->tiles),
                              .passes = calloc(max_rows, sizeof *s->passes)};
    return s->rows && s->tiles && s->passes ? MACH_OK : FAIL_MEMORY(err);
}

void gpu_schedule_close(attention_schedule *s) {
    free(s->rows);
    free(s->tiles);
    free(s->passes);
}

void gpu_schedule_begin(attention_schedule *s, gpu *g, uint head_dim, uint gqa_group, uint max_span_rows,
                        uint max_partials) {
    s->row_count = s->tile_count = s->pass_count = 0;
    s->tile_queries = g->kernels->attention_tile_queries(g, head_dim, gqa_group * max_span_rows);
    s->tile_rows = MAX(s->tile_queries / gqa_group, 1);
    s->unsplit_rows = g->caps.unsplit_rows;
    s->max_partials = max_partials;
    s->max_keys = (size_t)g->caps.step_rows * ONE_PASS_DEPTH;
}

/* The last pass, or a new one if that has no room for a tile with so many partials, whose rows meet so many
 * keys. Unsplit tiles, which have no partials, share no pass with others. */
static attention_pass *pass_with_room(attention_schedule *s, uint partials, size_t keys) {
    const attention_pass *last = &s->passes[MAX(s->pass_count, 1) - 1];
    bool has_room = s->pass_count > 0 && (last->partials == 0) == (partials == 0) &&
                    (partials ? last->partials + partials <= s->max_partials : s->keys + keys <= s->max_keys);
    if (!has_room) {
        s->passes[s->pass_count++] = (attention_pass){.first_tile = s->tile_count, .first_row = s->row_count};
        s->keys = 0;
    }
    s->keys += keys;
    return &s->passes[s->pass_count - 1];
}

void gpu_schedule_span(attention_schedule *s, gpu_ptr block_table, uint position, uint rows) {
    uint end = position + rows, splits = split_of(end - 1) + 1;
    uint row_partials = s->unsplit_rows && rows >= s->unsplit_rows ? 0 : splits;
    while (position < end) {
        uint count = MIN(s->tile_rows, end - position);
        attention_pass *pass = pass_with_room(s, count * row_partials, (size_t)count * end);
        s->tiles[s->tile_count++] = (attention_tile){.first = s->row_count, .rows = count};
        pass->tiles++;
        pass->rows += count;
        pass->max_splits = MAX(pass->max_splits, splits);
        for (uint i = 0; i < count; i++, pass->partials += row_partials)
            s->rows[s->row_count++] = (attention_row){.block_table = block_table,
                                                      .position = position++,
                                                      .span_end = end,
                                                      .first_partial = pass->partials};
    }
}

void gpu_attend(gpu *g, const attention_schedule *s, attention_args args) {
    gpu_ptr tiles = args.tiles;
    for (const attention_pass *pass = s->passes; pass < s->passes + s->pass_count; pass++) {
        args.tiles = tiles + pass->first_tile * sizeof(attention_tile);
        args.first_row = pass->first_row;
        g->kernels->attention(g, &args, pass, s->tile_queries);
        gpu_barrier(g);
    }
}
