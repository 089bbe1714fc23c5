/* Every decoding sequence gets its rows. Prompts share a budget of further rows, the shortest first. */
#include "engine/plan.h"

#include <limits.h>

#include "engine/sight.h"

/* While others prefill, a stream may wait this many times as long as usual, within these bounds. */
static const double GAP_FACTOR = 6, SHORTEST_GAP_SECONDS = 0.125, LONGEST_GAP_SECONDS = 1;

enum {
    FIRST_PACE = 64,
    SLOWEST_PACE = 16, /* in smaller chunks a slow device would do little but read weights */
    OLDEST_SHARE = 4,  /* the oldest prompt gets 1 row in so many, however many shorter ones keep coming */
};

planner planner_make(const backend *b) {
    return (planner){.max_rows = b->max_rows,
                     .horizon = INT_MAX,
                     .pace = FIRST_PACE,
                     .gap = SHORTEST_GAP_SECONDS,
                     .cuts = b->block_bytes[BLOCK_STATE] > 0};
}

static int pending_rows(const planner *p, const sequence *q) {
    const placed_picture *awaited = sight_awaited(q);
    return MIN(awaited ? awaited->position : sequence_goal(q), p->horizon) - q->history.length;
}

static int rows_to_mark(const planner *p, const sequence *q) {
    const mark *next = p->cuts ? marks_next(&q->marks) : NULL;
    return MIN(pending_rows(p, q), next ? next->position - q->history.length : INT_MAX);
}

/* Until it, or a request that waits for its snapshot, can go on. */
static int urgent_rows(const planner *p, const sequence *q) {
    return q->awaited > q->history.length ? q->awaited - q->history.length : pending_rows(p, q);
}

/* Whole steps are the most efficient, so prefill is held to the pace only for somebody's sake: the `hurried`
 * sequences, unless prompts outnumber them, or a short prompt that would end with a long one's chunk. */
static int prefill_budget(const planner *p, int room, int hurried, sequence *const *prompts, int count) {
    if (hurried) return MIN(room, p->pace * MAX(1, count / hurried));
    int shortest = MIN(pending_rows(p, prompts[0]), room), longest = pending_rows(p, prompts[count - 1]);
    bool uneven = shortest <= MAX(p->pace, room / 2) && longest > MIN(room, 2 * MAX(shortest, p->pace));
    int to_end_shortest = CEIL_DIV(shortest * OLDEST_SHARE, OLDEST_SHARE - 1);
    return uneven ? MIN(room, MAX(p->pace * count, to_end_shortest)) : room;
}

static void insert_by_length(const planner *p, sequence **prompts, int count, sequence *q) {
    int i = count;
    for (; i > 0 && urgent_rows(p, prompts[i - 1]) > urgent_rows(p, q); i--) prompts[i] = prompts[i - 1];
    prompts[i] = q;
}

static bool can_run(const planner *p, const sequence *q) {
    return q->state != SEQUENCE_LOADING && !q->generation->events.stalled && pending_rows(p, q) > 0;
}

bool planner_decodes(const planner *p, const sequence *q) {
    return q->state == SEQUENCE_DECODING && can_run(p, q);
}

void planner_fill(const planner *p, batch *b, sequence *const *running, int count, sequence **scratch) {
    sequence **prompts = scratch, *oldest = NULL;
    int prompt_count = 0, loading = 0;
    batch_clear(b);
    for (int i = 0; i < count; i++) {
        sequence *q = running[i];
        loading += q->state == SEQUENCE_LOADING;
        if (!can_run(p, q)) continue;
        if (q->state == SEQUENCE_DECODING) {
            batch_add_decoding(b, q);
        } else {
            if (!oldest) oldest = q;
            insert_by_length(p, prompts, prompt_count++, q);
        }
    }
    if (!oldest) return;

    /* A load from disk needs steps to be short as decoding does, since it gets one parcel between two. */
    int budget =
        prefill_budget(p, p->max_rows - b->step.rows, b->step.span_count + loading, prompts, prompt_count);
    int kept = MIN(rows_to_mark(p, oldest), budget / OLDEST_SHARE);
    for (int i = 0; i < prompt_count; i++) {
        sequence *q = prompts[i];
        int share = MAX(budget - kept, 0);
        if (q == oldest) share = MAX(budget, kept), kept = 0;
        int taken = batch_add(b, q, MIN(rows_to_mark(p, q), share));

        /* A prompt that only a mark keeps from ending needs another step, which long ones must not delay. */
        bool held_back = taken < pending_rows(p, q) && pending_rows(p, q) <= share;
        budget -= taken;
        if (held_back && i + 1 < prompt_count && pending_rows(p, prompts[i + 1]) > p->max_rows) budget = 0;
    }
}

void planner_observe(planner *p, const batch *b, double seconds) {
    if (batch_prefill_rows(b) == 0) {
        /* One slow step, such as a GPU's first of its size, must not widen the gap by much. */
        double widest = MIN(1.25 * p->gap, LONGEST_GAP_SECONDS);
        p->gap = MAX(SHORTEST_GAP_SECONDS, MIN(GAP_FACTOR * seconds, widest));
    }
    /* A step with little prefill shows the device's latency, not its throughput. */
    if (batch_prefill_rows(b) < SLOWEST_PACE / 2 || seconds <= 0) return;
    double rows = b->step.rows * p->gap / seconds;
    p->pace = MAX(SLOWEST_PACE, (int)MIN(rows, p->max_rows));
}
