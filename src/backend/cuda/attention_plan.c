/* A span gets the tile, and the parts, for which a rough estimate of its time is least. Large tiles do more
 * for each key that they read, and small parts make more tasks, but their partial sums must be written and
 * merged. */
#include "backend/cuda/attention_plan.h"

#include <stdlib.h>

/* A tile's kernel. Times are estimates, in tenths of a microsecond, for an H100 and heads of 256. */
typedef struct tile_cost {
    int queries;
    int64_t start;   /* of a task */
    int64_t page;    /* of keys and values */
    int64_t partial; /* writing a task's partial sums, and reading them again */
} tile_cost;

static const tile_cost COSTS[QUERY_TILES] = {
    [TILE_Q8] = {.queries = Q8_QUERIES, .start = 20, .page = 12, .partial = 3},
    [TILE_Q64] = {.queries = Q64_QUERIES, .start = 25, .page = 16, .partial = 25},
    [TILE_Q128] = {.queries = Q128_QUERIES, .start = 35, .page = 22, .partial = 50},
};

static int gqa_group(const model_config *c) {
    return c->heads / c->kv_heads;
}

/* For each KV head. */
static int queries_of(int rows, const model_config *c) {
    return c->attention_layers ? rows * gqa_group(c) : 0;
}

size_t attention_task_bound(const step *s, const model_config *c, int slots) {
    size_t tasks = 0;
    for (const step_span *span = s->spans; span < s->spans + s->span_count; span++) {
        const int parts = MIN(split_index(span->position + span->rows - 1), slots / span->rows) + 1;
        tasks += (size_t)CEIL_DIV(queries_of(span->rows, c), Q8_QUERIES) * parts;
    }
    return tasks;
}

/* The span may yet move back to this. */
static int earliest_position(const attention_planner *p, const device_span *span) {
    return p->drafting && p->chained ? MAX(span->position - (MAX_VERIFY_SPAN - 1), 0) : span->position;
}

/* No layer sees a key before this. */
static int first_key_of(const attention_planner *p, const device_span *span) {
    const kv_layout *kv = &p->decoder->kv;
    return kv->layers[KV_PAGES] ? 0 : MAX(earliest_position(p, span) - kv->ring_window, 0);
}

/* The first key of the task that takes this one. */
static int task_start(const attention_plan *plan, int key) {
    if (plan->row_slots == 0) return 0;
    if (!plan->by_section) return key & -split_length(key);
    return section_index(key) > plan->first_part ? section_start(key) : 0;
}

/* The keys of a plan's longest task. It is the first or one of the last two, since parts only grow. */
static int longest_task(const attention_plan *plan, int first_key, int end_key) {
    int longest = 0;
    for (int i = 0; end_key > first_key && (i < 2 || plan->by_section); i++) {
        const int start = MAX(task_start(plan, end_key - 1), first_key);
        longest = MAX(longest, end_key - start);
        end_key = start;
    }
    return longest;
}

/* The span has its rows' share of the SMs. Its tasks run in waves, each as long as the longest task. */
static int64_t estimate(const attention_planner *p, const device_span *span, const attention_plan *plan) {
    const model_config *c = &p->decoder->weights->config;
    const tile_cost *cost = &COSTS[plan->tile];
    const int first_key = first_key_of(p, span), end_key = span->position + span->rows;
    const int sm_blocks = plan->tile == TILE_Q8 ? attention_q8_blocks(p->decoder->padded_dim) : 1;
    const int64_t tiles = (int64_t)CEIL_DIV(queries_of(span->rows, c), cost->queries) * c->kv_heads,
                  blocks = CEIL_DIV(p->queue->sm_count * sm_blocks * span->rows, p->rows),
                  task = cost->start + (plan->row_slots ? cost->partial : 0),
                  longest = task + cost->page * CEIL_DIV(longest_task(plan, first_key, end_key), PAGE_KEYS),
                  tile = task * MAX(plan->row_slots, 1) +
                         cost->page * CEIL_DIV(end_key - span->rows / 2 - first_key, PAGE_KEYS),
                  all = tiles * tile;
    return MAX(longest, CEIL_DIV(2 * all, blocks * longest) * longest / 2);
}

/* A plan with parts, or one without if the slots are too few. Where they are too few for every section, the
 * first task takes several, all of which must come before the span. */
static attention_plan plan_parts(const attention_planner *p, const device_span *span, bool by_section,
                                 int first_slot) {
    attention_plan plan = {.first_slot = first_slot, .by_section = by_section};
    const int end = part_index(&plan, span->position + span->rows - 1) + 1,
              room = (p->slots - first_slot) / span->rows;
    plan.first_part = part_index(&plan, first_key_of(p, span));
    if (by_section)
        plan.first_part = MAX(plan.first_part, MIN(end - room, section_index(earliest_position(p, span))));
    plan.row_slots = end - plan.first_part;
    return plan.row_slots <= room ? plan : (attention_plan){0};
}

static attention_plan plan_span(const attention_planner *p, const device_span *span, int first_slot) {
    const int queries = queries_of(span->rows, &p->decoder->weights->config);
    const attention_plan splits = plan_parts(p, span, false, first_slot);
    if (queries <= Q8_QUERIES && splits.row_slots) return splits;

    const query_tile widest = queries <= Q8_QUERIES                                              ? TILE_Q8
                              : !p->use_graph && supports_q128(p->queue, p->decoder->padded_dim) ? TILE_Q128
                                                                                                 : TILE_Q64;
    attention_plan plans[] = {{0}, plan_parts(p, span, true, first_slot), splits}, best = {0};
    int64_t least = INT64_MAX;
    for (attention_plan *plan = plans; plan < plans + COUNT_OF(plans); plan++) {
        for (plan->tile = 0; plan->tile <= widest; plan->tile++) {
            const int64_t time = estimate(p, span, plan);
            if (time < least) best = *plan, least = time;
        }
    }
    return best;
}

int attention_plan_spans(const attention_planner *p, device_span *spans, int count) {
    int slots = 0;
    for (device_span *span = spans; span < spans + count; span++) {
        span->attention = plan_span(p, span, slots);
        slots += span->rows * span->attention.row_slots;
    }
    return slots;
}

/* Among tasks of one length, those with the same keys come together, and share them in L2. */
static int longest_first(const void *a, const void *b) {
    const attention_task *x = a, *y = b;
    const int longer = (y->end_key - y->first_key) - (x->end_key - x->first_key);
    return longer ? longer : y->first_key - x->first_key;
}

/* Long tasks go first, so that short ones fill the last gaps. Later queries and later splits have more keys,
 * so only sections need sorting. */
static int list_span(const attention_planner *p, const device_span *span, int index, attention_task *tasks) {
    const model_config *c = &p->decoder->weights->config;
    const attention_plan *plan = &span->attention;
    const int tile_queries = COSTS[plan->tile].queries;
    int count = 0;
    for (int end = queries_of(span->rows, c); end > 0; end -= tile_queries) {
        const int first = MAX(end - tile_queries, 0);
        const int rows_seen = p->drafting ? span->rows : (end - 1) / gqa_group(c) + 1;
        for (int end_key = span->position + rows_seen; end_key > first_key_of(p, span);) {
            const int first_key = task_start(plan, end_key - 1);
            tasks[count++] =
                (attention_task){.span = index,
                                 .first_query = first,
                                 .queries = end - first,
                                 .first_key = first_key,
                                 .end_key = end_key,
                                 .slot = plan->first_slot + part_index(plan, first_key) - plan->first_part};
            end_key = first_key;
        }
    }
    if (plan->by_section) qsort(tasks, count, sizeof *tasks, longest_first);
    return count;
}

int attention_list_tasks(const attention_planner *p, const device_span *spans, int count, query_tile tile,
                         attention_task *tasks) {
    int listed = 0;
    for (int i = 0; i < count; i++)
        if (spans[i].attention.tile == tile) listed += list_span(p, &spans[i], i, tasks + listed);
    return listed;
}
