/* A sequence resumes from the longest cached prefix of its tokens, takes snapshots at its snapshot points,
 * and leaves its last state to the cache, whether it finished, was cancelled or was preempted. */
#include "engine/prefix_cache.h"

#include <poll.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/platform.h"
#include "engine/vision_input.h"

enum {
    MIN_LOADED_TOKENS = 16,         /* tokens that the disk must add to what memory has */
    MIN_SAVED_TOKENS = PAGE_TOKENS, /* tokens that a snapshot must add to what the disk has */
    SAVED_AT_CLOSE = 64,            /* snapshots */
    CLOSING_SECONDS = 8,            /* service managers allow 10 or more */
};

void prefix_cache_init(prefix_cache *cache, kv_cache *kv, size_t budget) {
    *cache = (prefix_cache){0};
    radix_cache_init(&cache->memory, kv, budget);
}

static bool uses_cache(const prefix_cache *cache, const sequence *q) {
    return cache->memory.budget > 0 && request_is_cacheable(&q->generation->request);
}

/* ---- Starting ---- */

resume_point prefix_cache_find(prefix_cache *cache, const sequence *q) {
    const generation *g = q->generation;
    resume_point point = {.match.diverged_at = -1};
    if (uses_cache(cache, q))
        point.match = radix_cache_match(&cache->memory, q->keys, sequence_length(q) - 1);
    for (;;) {
        int unambiguous = unambiguous_prefix_length(&g->request, point.match.table.length);
        if (unambiguous == point.match.table.length) break;
        point.match = radix_cache_match(&cache->memory, q->keys, unambiguous);
    }
    if (g->prompt.length > point.match.table.length)
        point.match = (prefix_match){.table = g->prompt, .diverged_at = -1};
    if (g->disk_tokens >= point.match.table.length + MIN_LOADED_TOKENS &&
        unambiguous_prefix_length(&g->request, g->disk_tokens) == g->disk_tokens)
        point.disk_tokens = g->disk_tokens;
    return point;
}

static int resume_length(const resume_point *point) {
    return MAX(point->match.table.length, point->disk_tokens);
}

/* Whether a running sequence is loading the very snapshot that `q` would. It has a snapshot point there. */
static bool is_being_loaded(const sequence *q, int disk_tokens, sequence *const *running, int count) {
    for (int i = 0; i < count; i++) {
        const sequence *p = running[i];
        if (p->state == SEQUENCE_LOADING && p->table.length == disk_tokens &&
            common_prefix_length(q->keys, p->keys, disk_tokens) == disk_tokens)
            return true;
    }
    return false;
}

bool prefix_cache_await_shared(prefix_cache *cache, const sequence *q, const resume_point *from,
                               sequence *const *running, int count) {
    if (is_being_loaded(q, from->disk_tokens, running, count)) return true;
    sequence *leader = NULL;
    int longest = resume_length(from) + MIN_SNAPSHOT_GAIN - 1, max = q->generation->request.prompt_count - 1;
    for (int i = 0; i < count && longest < max && uses_cache(cache, q); i++) {
        sequence *p = running[i];
        if (p->state == SEQUENCE_DECODING || p->reply_count || !uses_cache(cache, p)) continue;
        int shared = common_prefix_length(q->keys, p->keys, MIN(max, sequence_target_length(p)));
        if (shared <= longest || shared <= p->table.length) continue;
        leader = p;
        longest = shared;
    }
    if (!leader ||
        !snapshot_points_add(&leader->snapshot_points,
                             (snapshot_point){longest, longest < max ? SNAPSHOT_BRANCH : SNAPSHOT_TIP}))
        return false;
    leader->awaited_position = MAX(leader->awaited_position, longest);
    return true;
}

/* Where a prompt diverges from a cached one, a third is likely to, so that becomes a branch. A
 * conversation's next turn is the exception: it diverges within the last reply if the client's copy of
 * that tokenizes differently. */
static void plan_snapshots(const prefix_cache *cache, sequence *q, const resume_point *from) {
    if (!uses_cache(cache, q)) return;
    bool can_truncate = kv_cache_can_truncate(cache->memory.kv);
    const prefix_match *m = &from->match;
    snapshot_points_plan(&q->snapshot_points, &q->generation->request, q->table.length, !can_truncate);
    if (from->disk_tokens)
        snapshot_points_add(&q->snapshot_points, (snapshot_point){from->disk_tokens, SNAPSHOT_TIP});
    bool next_turn = m->snapshot && m->snapshot->role == SNAPSHOT_TIP;
    if (!next_turn && m->diverged_at >= q->table.length + MIN_SNAPSHOT_GAIN)
        snapshot_points_add(&q->snapshot_points, (snapshot_point){m->diverged_at, SNAPSHOT_BRANCH});
}

/* A request counts once, when its first sequence first has its prefix in place. */
static void record_hit_or_miss(prefix_cache *cache, const sequence *q, bool from_disk) {
    generation *g = q->generation;
    if (g->started) return;
    g->started = true;
    g->cached_tokens = q->table.length;
    g->from_disk = from_disk;
    cache->hits += q->table.length > 0;
    cache->misses += q->table.length == 0;
    cache->disk_hits += from_disk;
    cache->cached_tokens += (uint64_t)q->table.length;
}

mach_status prefix_cache_start(prefix_cache *cache, sequence *q, const resume_point *from, int headroom,
                               mach_err *err) {
    generation *g = q->generation;
    block_table known = from->match.table;
    if (from->disk_tokens) known.length -= known.length % PAGE_TOKENS;
    TRY(block_table_fork(cache->memory.kv, &q->table, &known, sequence_target_length(q), headroom, err));
    q->resumed_at = q->table.length = resume_length(from);
    if (from->disk_tokens && !disk_load(cache->disk, &q->table, q->keys, known.length / PAGE_TOKENS, q)) {
        block_table_clear(cache->memory.kv, &q->table);
        g->disk_tokens = 0;
        return prefix_cache_start(cache, q, &(resume_point){.match = from->match}, headroom, err);
    }
    radix_cache_touch(&cache->memory, from->match.snapshot);
    plan_snapshots(cache, q, from);
    if (!g->started) g->diverged_at = from->match.diverged_at >= q->resumed_at ? from->match.diverged_at : -1;
    if (!from->disk_tokens) record_hit_or_miss(cache, q, false);
    return MACH_OK;
}

sequence *prefix_cache_poll(prefix_cache *cache) {
    disk_outcome load;
    if (!cache->disk || !disk_serve_loads(cache->disk, &load)) return NULL;
    sequence *q = load.owner;
    if (load.length == q->table.length) {
        record_hit_or_miss(cache, q, true);
    } else {
        block_table_clear(cache->memory.kv, &q->table);
        q->generation->disk_tokens = load.length;
    }
    return q;
}

/* ---- Taking snapshots ---- */

/* Snapshots past the prompt are written only at closing, since the next turn can do without them. */
static void offer_to_disk(prefix_cache *cache, generation *g, const snapshot *s) {
    int length = s->table.length;
    if (!cache->disk || s->role == SNAPSHOT_INTERIOR || length >= g->request.prompt_count) return;
    if (length >= MAX(g->disk_tokens, g->saved_tokens) + MIN_SAVED_TOKENS &&
        disk_save(cache->disk, &s->table, g->sequences[0].keys))
        g->saved_tokens = length;
}

mach_status prefix_cache_take_snapshots(prefix_cache *cache, sequence *q, mach_err *err) {
    for (const snapshot_point *m;
         (m = snapshot_points_next(&q->snapshot_points)) && m->position <= q->table.length;
         q->snapshot_points.count--) {
        block_table reached = q->table;
        reached.length = m->position;
        snapshot *s;
        TRY(radix_cache_insert_copy(&cache->memory, &reached, q->keys, m->role, &s, err));
        if (!s) continue;
        offer_to_disk(cache, q->generation, s);
        if (m->position == q->generation->request.prompt_count - 1)
            radix_cache_thin_out(&cache->memory, s, q->resumed_at);
    }
    return MACH_OK;
}

void prefix_cache_release(prefix_cache *cache, sequence *q) {
    if (q->state == SEQUENCE_LOADING) {
        disk_cancel_load(cache->disk, q);
    } else if (q->table.length && uses_cache(cache, q)) {
        const snapshot *s = radix_cache_insert_shared(&cache->memory, &q->table, q->keys);
        if (s) offer_to_disk(cache, q->generation, s);
    }
    q->snapshot_points.count = q->awaited_position = 0;
    block_table_clear(cache->memory.kv, &q->table);
}

/* ---- Closing ---- */

/* The latest first, and within one request the shortest, which serves a retry as well as the next turn. */
static int by_urgency(const void *a, const void *b) {
    const snapshot *x = *(snapshot *const *)a, *y = *(snapshot *const *)b;
    if (x->last_used != y->last_used) return x->last_used > y->last_used ? -1 : 1;
    return x->table.length - y->table.length;
}

static bool wait_for_disk(disk_tier *disk, double deadline) {
    for (disk_outcome unused; disk_busy(disk); disk_serve_loads(disk, &unused)) {
        disk_serve_saves(disk, false);
        if (platform_seconds() > deadline) return false;
        poll(NULL, 0, 1);
    }
    return true;
}

static void save_latest(prefix_cache *cache) {
    snapshot *latest[MAX_SNAPSHOTS];
    int count = 0;
    for (int i = 0; i < cache->memory.count; i++) {
        snapshot *s = cache->memory.snapshots[i];
        if (s->role != SNAPSHOT_INTERIOR && s->table.length >= MIN_SAVED_TOKENS) latest[count++] = s;
    }
    qsort((void *)latest, (size_t)count, sizeof(snapshot *), by_urgency);

    double deadline = platform_seconds() + CLOSING_SECONDS;
    for (int i = 0; wait_for_disk(cache->disk, deadline); i++) {
        if (i == MIN(count, SAVED_AT_CLOSE)) return;
        int32_t *tokens = malloc((size_t)latest[i]->table.length * sizeof *tokens);
        if (!tokens) return;
        radix_node_tokens(latest[i]->node, tokens);
        disk_save_older(cache->disk, &latest[i]->table, tokens);
        free(tokens);
    }
    log_warning("disk cache: not everything could be written within %d s", CLOSING_SECONDS);
}

void prefix_cache_close(prefix_cache *cache) {
    if (cache->disk) save_latest(cache);
    disk_close(cache->disk);
    radix_cache_clear(&cache->memory);
}

void prefix_cache_discard(prefix_cache *cache) {
    if (cache->disk) disk_drop_saves(cache->disk);
    radix_cache_clear(&cache->memory);
}

cache_stats prefix_cache_statistics(const prefix_cache *cache) {
    const radix_cache *c = &cache->memory;
    return (cache_stats){
        .hits = cache->hits,
        .disk_hits = cache->disk_hits,
        .misses = cache->misses,
        .cached_tokens = cache->cached_tokens,
        .memory = {.snapshots = (uint64_t)c->count,
                   .tokens = (uint64_t)c->tree.tokens,
                   .bytes = radix_cache_bytes(c),
                   .budget = c->budget,
                   .evictions = c->evictions},
    };
}
