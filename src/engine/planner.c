/* Every decoding sequence gets its rows. Prompts share a budget of further rows, the shortest first. */
#include "engine/planner.h"

#include <limits.h>

#include "base/platform.h"
#include "engine/vision_input.h"

/* The target latency is this many times that of a step that only decodes, within these bounds. */
static const double LATENCY_FACTOR = 6;
static const double MIN_LATENCY_SECONDS = 0.125;
static const double MAX_LATENCY_SECONDS = 1;

enum {
    INITIAL_TOKEN_BUDGET = 64,
    MIN_TOKEN_BUDGET = 16, /* in smaller chunks a slow device would do little but read weights */
    OLDEST_SHARE = 4, /* the oldest prompt gets 1 row in so many, however many shorter ones keep coming */
};

planner planner_make(const backend *b) {
    return (planner){.max_rows = b->max_rows,
                     .horizon = INT_MAX,
                     .token_budget = INITIAL_TOKEN_BUDGET,
                     .target_latency = MIN_LATENCY_SECONDS,
                     .stops_for_snapshots = b->block_bytes[BLOCK_STATE] > 0};
}

/* The rows that the sequence could compute now: up to its end, an image that is not yet encoded, or the
 * horizon. */
static int pending_rows(const planner *p, const sequence *q) {
    const image_placeholder *image = next_unencoded_image(q);
    return MIN(image ? image->position : sequence_target_length(q), p->horizon) - q->table.length;
}

static int max_chunk_rows(const planner *p, const sequence *q) {
    const snapshot_point *next = p->stops_for_snapshots ? snapshot_points_next(&q->snapshot_points) : NULL;
    return MIN(pending_rows(p, q), next ? next->position - q->table.length : INT_MAX);
}

/* The rows after which the sequence, or a request that waits for its snapshot, can go on. */
static int urgent_rows(const planner *p, const sequence *q) {
    return q->awaited_position > q->table.length ? q->awaited_position - q->table.length : pending_rows(p, q);
}

/* Full steps have the best throughput, so the token budget applies only when someone would wait: the
 * `latency_bound` sequences (it is scaled up if prompts outnumber them), or a short prompt that shares its
 * step with a long one's chunk. `prompts` is sorted, the shortest first. */
static int prefill_budget(const planner *p, int room, int latency_bound, sequence *const *prompts,
                          int count) {
    if (latency_bound) return MIN(room, p->token_budget * MAX(1, count / latency_bound));
    int shortest = MIN(pending_rows(p, prompts[0]), room), longest = pending_rows(p, prompts[count - 1]);
    bool uneven =
        shortest <= MAX(p->token_budget, room / 2) && longest > MIN(room, 2 * MAX(shortest, p->token_budget));
    int to_end_shortest = CEIL_DIV(shortest * OLDEST_SHARE, OLDEST_SHARE - 1);
    return uneven ? MIN(room, MAX(p->token_budget * count, to_end_shortest)) : room;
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

/* Whether a request whose masks are quick has a sequence that could run. */
static bool any_is_quick(const planner *p, sequence *const *running, int count) {
    for (int i = 0; i < count; i++)
        if (!running[i]->generation->slow_masks && can_run(p, running[i])) return true;
    return false;
}

static bool is_resting(const sequence *q) {
    return q->generation->slow_masks && platform_seconds() < q->generation->rests_until;
}

void planner_fill(const planner *p, batch *b, sequence *const *running, int count, sequence **scratch) {
    sequence **prompts = scratch, *oldest = NULL;
    int prompt_count = 0, loading = 0;
    batch_clear(b);
    bool contended = any_is_quick(p, running, count);
    for (int i = 0; i < count; i++) {
        sequence *q = running[i];
        loading += q->state == SEQUENCE_LOADING;
        if (!can_run(p, q)) continue;
        if (q->state == SEQUENCE_DECODING) {
            if (!contended || !is_resting(q)) batch_add_decoding(b, q);
        } else {
            if (!oldest) oldest = q;
            insert_by_length(p, prompts, prompt_count++, q);
        }
    }
    if (!oldest) return;

    /* A load from disk needs short steps as decoding does, since its blocks are copied between steps. */
    int budget =
        prefill_budget(p, p->max_rows - b->step.rows, b->step.span_count + loading, prompts, prompt_count);
    int reserved = MIN(max_chunk_rows(p, oldest), budget / OLDEST_SHARE);
    for (int i = 0; i < prompt_count; i++) {
        sequence *q = prompts[i];
        int share = MAX(budget - reserved, 0);
        if (q == oldest) share = MAX(budget, reserved), reserved = 0;
        int taken = batch_add_prefill(b, q, MIN(max_chunk_rows(p, q), share));

        /* A prompt that was cut short only by a snapshot point needs another step, which long ones must
         * not delay. */
        bool held_back = taken < pending_rows(p, q) && pending_rows(p, q) <= share;
        budget -= taken;
        if (held_back && i + 1 < prompt_count && pending_rows(p, prompts[i + 1]) > p->max_rows) budget = 0;
    }
}

bool planner_repeats(const planner *p, const batch *b, sequence *const *running, int count) {
    for (int i = 0; i < count; i++)
        if (running[i]->state != SEQUENCE_DECODING || running[i]->generation->slow_masks) return false;
    for (int i = 0; i < b->step.span_count; i++) {
        const sequence *q = b->chunks[i].sequence;
        const generation *g = q->generation;
        if (g->events.stalled || q->reply_count + 1 == g->request.max_tokens ||
            sequence_length(q) >= p->horizon)
            return false;
    }
    return b->drafted == 0;
}

void planner_observe(planner *p, const batch *b, double seconds) {
    if (batch_prefill_rows(b) == 0) {
        /* One slow step, such as a GPU's first of its size, must not raise the target by much. */
        double ceiling = MIN(1.25 * p->target_latency, MAX_LATENCY_SECONDS);
        p->target_latency = MAX(MIN_LATENCY_SECONDS, MIN(LATENCY_FACTOR * seconds, ceiling));
    }
    /* A step with little prefill shows the device's latency, not its throughput. */
    if (batch_prefill_rows(b) < MIN_TOKEN_BUDGET / 2 || seconds <= 0) return;
    double rows = b->step.rows * p->target_latency / seconds;
    p->token_budget = MAX(MIN_TOKEN_BUDGET, (int)MIN(rows, p->max_rows));
}
