/* A sequence starts from the longest snapshot that its tokens begin with, takes snapshots at its marks, and
 * leaves its last state to the cache, whether it finished, was cancelled or was paused. */
#include "engine/reuse.h"

#include <poll.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/platform.h"
#include "engine/sight.h"

enum {
    LEAST_LOADED = 16,         /* tokens that the disk must add to what memory has */
    LEAST_SAVED = PAGE_TOKENS, /* tokens that a snapshot must add to what the disk has */
    SAVED_AT_CLOSE = 64,       /* snapshots */
    CLOSING_SECONDS = 8,       /* service managers allow 10 or more */
};

/* Scoring needs every row, and texts that are scored do not come again. */
static bool takes_part(const reuse *r, const sequence *q) {
    return r->cache.budget > 0 && !q->generation->request.score_prompt;
}

/* ---- Starting ---- */

origin reuse_find(reuse *r, const sequence *q) {
    const generation *g = q->generation;
    origin o = {.match.diverged_at = -1};
    if (takes_part(r, q)) o.match = cache_find(&r->cache, q->tokens, sequence_length(q) - 1);
    for (int certain;
         (certain = sight_certain_length(&g->request, o.match.history.length)) < o.match.history.length;)
        o.match = cache_find(&r->cache, q->tokens, certain);
    if (g->prompt.length > o.match.history.length)
        o.match = (cache_match){.history = g->prompt, .diverged_at = -1};
    if (g->stored >= o.match.history.length + LEAST_LOADED &&
        sight_certain_length(&g->request, g->stored) == g->stored)
        o.stored = g->stored;
    return o;
}

static int origin_length(const origin *o) {
    return MAX(o->match.history.length, o->stored);
}

/* Whether one of them is loading the very snapshot that `q` would. It has a mark there. */
static bool is_being_loaded(const sequence *q, int stored, sequence *const *running, int count) {
    for (int i = 0; i < count; i++) {
        const sequence *p = running[i];
        if (p->state == SEQUENCE_LOADING && p->history.length == stored &&
            common_prefix(q->tokens, p->tokens, stored) == stored)
            return true;
    }
    return false;
}

bool reuse_follow(reuse *r, const sequence *q, const origin *from, sequence *const *running, int count) {
    if (is_being_loaded(q, from->stored, running, count)) return true;
    sequence *leader = NULL;
    int longest = origin_length(from) + LEAST_GAIN - 1, most = q->generation->request.prompt_count - 1;
    for (int i = 0; i < count && longest < most && takes_part(r, q); i++) {
        sequence *p = running[i];
        if (p->state == SEQUENCE_DECODING || p->reply_count || !takes_part(r, p)) continue;
        int shared = common_prefix(q->tokens, p->tokens, MIN(most, sequence_goal(p)));
        if (shared <= longest || shared <= p->history.length) continue;
        leader = p;
        longest = shared;
    }
    if (!leader ||
        !marks_add(&leader->marks, (mark){longest, longest < most ? SNAPSHOT_LASTING : SNAPSHOT_TIP}))
        return false;
    leader->awaited = MAX(leader->awaited, longest);
    return true;
}

/* Where a prompt parts from a cached one, a third is likely to. That does not hold for a conversation's next
 * turn, which parts from the last reply if the client's copy of it is spelled in other tokens. */
static void plan_marks(const reuse *r, sequence *q, const origin *from) {
    if (!takes_part(r, q)) return;
    bool rewinds = block_store_rewinds(r->cache.blocks);
    const cache_match *m = &from->match;
    marks_plan(&q->marks, &q->generation->request, q->history.length, !rewinds);
    if (from->stored) marks_add(&q->marks, (mark){from->stored, SNAPSHOT_TIP});
    bool next_turn = m->snapshot && m->snapshot->role == SNAPSHOT_TIP;
    if (!next_turn && m->diverged_at >= q->history.length + LEAST_GAIN)
        marks_add(&q->marks, (mark){m->diverged_at, SNAPSHOT_LASTING});
}

/* A request's use of the cache is settled when its first sequence first has its history. */
static void account(reuse *r, const sequence *q, bool from_disk) {
    generation *g = q->generation;
    if (g->started) return;
    g->started = true;
    g->cached_tokens = q->history.length;
    g->from_disk = from_disk;
    r->hits += q->history.length > 0;
    r->misses += q->history.length == 0;
    r->disk_hits += from_disk;
    r->cached_tokens += (uint64_t)q->history.length;
}

mach_status reuse_start(reuse *r, sequence *q, const origin *from, int spare, mach_error *err) {
    generation *g = q->generation;
    history known = from->match.history;
    if (from->stored) known.length -= known.length % PAGE_TOKENS;
    TRY(history_fork(r->cache.blocks, &q->history, &known, sequence_goal(q), spare, err));
    q->resumed = q->history.length = origin_length(from);
    if (from->stored && !disk_load(r->disk, &q->history, q->tokens, known.length / PAGE_TOKENS, q)) {
        history_clear(r->cache.blocks, &q->history);
        g->stored = 0;
        return reuse_start(r, q, &(origin){.match = from->match}, spare, err);
    }
    cache_use(&r->cache, from->match.snapshot);
    plan_marks(r, q, from);
    if (!g->started) g->diverged_at = from->match.diverged_at >= q->resumed ? from->match.diverged_at : -1;
    if (!from->stored) account(r, q, false);
    return MACH_OK;
}

sequence *reuse_poll(reuse *r) {
    disk_outcome load;
    if (!r->disk || !disk_poll(r->disk, &load)) return NULL;
    sequence *q = load.owner;
    if (load.length == q->history.length) {
        account(r, q, true);
    } else {
        history_clear(r->cache.blocks, &q->history);
        q->generation->stored = load.length;
    }
    return q;
}

/* ---- Keeping ---- */

/* What follows the prompt waits for the closing, since the next turn can do without it. */
static void offer_to_disk(reuse *r, generation *g, const snapshot *s) {
    int length = s->history.length;
    if (!r->disk || s->role == SNAPSHOT_SPARE || length >= g->request.prompt_count) return;
    if (length >= MAX(g->stored, g->saved) + LEAST_SAVED &&
        disk_save(r->disk, &s->history, g->request.prompt))
        g->saved = length;
}

mach_status reuse_advance(reuse *r, sequence *q, mach_error *err) {
    for (const mark *m; (m = marks_next(&q->marks)) && m->position <= q->history.length; q->marks.count--) {
        history reached = q->history;
        reached.length = m->position;
        snapshot *s;
        TRY(cache_copy(&r->cache, &reached, q->tokens, m->role, &s, err));
        if (!s) continue;
        offer_to_disk(r, q->generation, s);
        if (m->position == q->generation->request.prompt_count - 1) cache_move_on(&r->cache, s, q->resumed);
    }
    return MACH_OK;
}

void reuse_leave(reuse *r, sequence *q) {
    if (q->state == SEQUENCE_LOADING) {
        disk_cancel_load(r->disk, q);
    } else if (q->history.length && takes_part(r, q)) {
        const snapshot *s = cache_adopt(&r->cache, &q->history, q->tokens);
        if (s) offer_to_disk(r, q->generation, s);
    }
    q->marks.count = q->awaited = 0;
    history_clear(r->cache.blocks, &q->history);
}

/* ---- Closing ---- */

/* The latest first, and within one request the shortest, which serves a retry as well as the next turn. */
static int by_urgency(const void *a, const void *b) {
    const snapshot *x = *(snapshot *const *)a, *y = *(snapshot *const *)b;
    if (x->used != y->used) return x->used > y->used ? -1 : 1;
    return x->history.length - y->history.length;
}

static bool wait_for_disk(disk_tier *disk, double deadline) {
    for (disk_outcome unused; disk_busy(disk); disk_poll(disk, &unused)) {
        if (platform_seconds() > deadline) return false;
        poll(NULL, 0, 1);
    }
    return true;
}

static void save_latest(reuse *r) {
    snapshot *latest[MAX_SNAPSHOTS];
    int count = 0;
    for (int i = 0; i < r->cache.count; i++) {
        snapshot *s = r->cache.snapshots[i];
        if (s->role != SNAPSHOT_SPARE && s->history.length >= LEAST_SAVED) latest[count++] = s;
    }
    qsort((void *)latest, (size_t)count, sizeof(snapshot *), by_urgency);

    double deadline = platform_seconds() + CLOSING_SECONDS;
    for (int i = 0; wait_for_disk(r->disk, deadline); i++) {
        if (i == MIN(count, SAVED_AT_CLOSE)) return;
        int32_t *tokens = malloc((size_t)latest[i]->history.length * sizeof *tokens);
        if (!tokens) return;
        node_spell(latest[i]->node, tokens);
        disk_save_older(r->disk, &latest[i]->history, tokens);
        free(tokens);
    }
    log_warning("disk cache: not everything could be written within %d s", CLOSING_SECONDS);
}

void reuse_close(reuse *r) {
    if (r->disk) save_latest(r);
    disk_close(r->disk);
    cache_clear(&r->cache);
}

cache_stats reuse_statistics(const reuse *r) {
    const cache *c = &r->cache;
    return (cache_stats){
        .hits = r->hits,
        .disk_hits = r->disk_hits,
        .misses = r->misses,
        .cached_tokens = r->cached_tokens,
        .memory = {.snapshots = (uint64_t)c->count,
                   .tokens = (uint64_t)c->tree.tokens,
                   .bytes = cache_bytes(c),
                   .budget = c->budget,
                   .evictions = c->evictions},
    };
}
