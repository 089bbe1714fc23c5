/* A snapshot's worth is the tokens that it would spare, for each byte that it holds, divided by its age. So
 * short side requests do not push out a long conversation, and yet anything goes once it is old enough. */
#include "engine/cache.h"

#include <stdlib.h>

enum { SPARE_ODDS = 16 }; /* against a history being edited rather than continued */

/* What each kind of block counts for, in choosing what to evict. */
typedef struct prices {
    size_t of[BLOCK_KINDS];
} prices;

static prices prices_in_bytes(const cache *c) {
    const size_t *bytes = c->blocks->backend->block_bytes;
    return (prices){{bytes[BLOCK_PAGE], bytes[BLOCK_STATE]}};
}

static prices prices_for(block_kind scarce) {
    return (prices){{scarce == BLOCK_PAGE, scarce == BLOCK_STATE}};
}

static size_t price_of(prices p, int pages, int states) {
    return (size_t)pages * p.of[BLOCK_PAGE] + (size_t)states * p.of[BLOCK_STATE];
}

size_t cache_bytes(const cache *c) {
    return price_of(prices_in_bytes(c), block_store_unpinned(c->blocks, BLOCK_PAGE),
                    block_store_unpinned(c->blocks, BLOCK_STATE));
}

/* ---- Finding ---- */

static node *ancestor_with(const node *n, snapshot_role least) {
    node *above = n->parent;
    while (above && !(above->snapshot && above->snapshot->role >= least)) above = above->parent;
    return above;
}

cache_match cache_find(cache *c, const int32_t *tokens, int count) {
    int matched;
    node *n = tree_follow(&c->tree, tokens, count, &matched);
    cache_match match = {.diverged_at = matched < count && (matched < n->end || n->child) ? matched : -1};
    if (matched == 0) return match;

    if (block_store_rewinds(c->blocks))
        while (n && !n->snapshot) n = n->child;
    else if (matched < n->end || !n->snapshot)
        n = ancestor_with(n, SNAPSHOT_SPARE);
    if (!n) return match;
    match.snapshot = n->snapshot;
    match.history = n->snapshot->history;
    match.history.length = MIN(n->end, matched);
    return match;
}

void cache_use(cache *c, snapshot *s) {
    c->clock++;
    for (node *n = s ? s->node : NULL; n; n = ancestor_with(n, SNAPSHOT_LASTING))
        n->snapshot->used = c->clock;
}

/* ---- Evicting ---- */

/* Spares will be gone before the others, which therefore do not count on them. */
static double worth(const cache *c, const node *n, snapshot_role role, uint64_t age, size_t price) {
    if (price_of(prices_in_bytes(c), pages_for(n->end), 1) > c->budget) return 0;
    const node *fallback = ancestor_with(n, MIN(role, SNAPSHOT_TIP));
    double gain = n->end - (fallback ? fallback->end : 0);
    if (role == SNAPSHOT_SPARE) gain /= SPARE_ODDS;
    return price ? gain / (double)price / (double)(age + 1) : INFINITY;
}

static void discard(cache *c, snapshot *s) {
    c->snapshots[s->index] = c->snapshots[--c->count];
    c->snapshots[s->index]->index = s->index;
    history_clear(c->blocks, &s->history);
    s->node->snapshot = NULL;
    tree_prune(&c->tree, s->node);
    free(s);
}

/* Evicts the snapshot of least worth, if that is at most `most`. */
static bool evict(cache *c, prices p, const snapshot *spared, double most) {
    snapshot *victim = NULL;
    for (int i = 0; i < c->count; i++) {
        snapshot *s = c->snapshots[i];
        int own_state = c->blocks->pools[BLOCK_STATE].references[s->history.state] == 1;
        size_t freed = price_of(p, history_own_pages(c->blocks, &s->history), own_state);
        double value = worth(c, s->node, s->role, c->clock - s->used, freed);
        if (s == spared || value > most) continue;
        victim = s;
        most = value;
    }
    if (!victim) return false;
    discard(c, victim);
    c->evictions++;
    return true;
}

static bool ease_shortage(cache *c, const snapshot *spared, double most) {
    shortage lack = c->blocks->shortage;
    int evictable = block_store_unpinned(c->blocks, lack.kind);
    if (spared && lack.kind == BLOCK_PAGE) evictable -= history_unpinned_pages(c->blocks, &spared->history);
    return evictable >= lack.blocks && evict(c, prices_for(lack.kind), spared, most);
}

bool cache_make_room(cache *c, const snapshot *spared) {
    return ease_shortage(c, spared, INFINITY);
}

void cache_trim(cache *c) {
    while (cache_bytes(c) > c->budget) evict(c, prices_in_bytes(c), NULL, INFINITY);
}

void cache_clear(cache *c) {
    while (c->count) discard(c, c->snapshots[0]);
}

/* Whether a spare is needless depends on which are left before it, so they are judged from the root down. */
void cache_move_on(cache *c, const snapshot *tip, int resumed) {
    const node *line[MAX_SNAPSHOTS];
    int count = 0;
    for (const node *n = tip->node; n; n = ancestor_with(n, SNAPSHOT_SPARE)) line[count++] = n;
    for (int i = count - 1, kept = 0; i > 0; i--) {
        snapshot *s = line[i]->snapshot;
        int position = line[i]->end;
        if (s->role == SNAPSHOT_TIP) s->role = SNAPSHOT_SPARE;
        if (s->role == SNAPSHOT_LASTING || position >= resumed ||
            worth_a_snapshot(kept, position, line[i - 1]->end, tip->node->end))
            kept = position;
        else
            discard(c, s);
    }
}

/* ---- Adding ---- */

/* The snapshot after `length` tokens. If it is new, its history is still empty. */
static snapshot *place(cache *c, const int32_t *tokens, int length, snapshot_role role) {
    if (c->count == MAX_SNAPSHOTS) evict(c, prices_for(BLOCK_STATE), NULL, INFINITY);
    node *n = tree_insert(&c->tree, tokens, length);
    if (!n) return NULL;
    snapshot *s = n->snapshot;
    if (!s) {
        s = malloc(sizeof *s + (size_t)pages_for(length) * sizeof *s->pages);
        if (!s) {
            tree_prune(&c->tree, n);
            return NULL;
        }
        *s = (snapshot){.history = {.pages = s->pages, .cached = true}, .node = n, .index = c->count};
        n->snapshot = c->snapshots[c->count++] = s;
    }
    s->role = MAX(s->role, role);
    s->used = c->clock;
    return s;
}

mach_status cache_copy(cache *c, const history *h, const int32_t *tokens, snapshot_role role, snapshot **out,
                       mach_error *err) {
    snapshot *s = *out = place(c, tokens, h->length, role);
    if (!s || s->history.length) return MACH_OK;
    mach_status status;
    do status = history_fork(c->blocks, &s->history, h, h->length, 0, err);
    while (status == MACH_ERR_MEMORY && ease_shortage(c, s, worth(c, s->node, role, 0, 1)));
    if (status == MACH_OK) return MACH_OK;
    discard(c, s);
    *out = NULL;
    return status == MACH_ERR_MEMORY ? MACH_OK : status;
}

snapshot *cache_adopt(cache *c, const history *h, const int32_t *tokens) {
    snapshot *s = place(c, tokens, h->length, SNAPSHOT_TIP);
    if (s && !s->history.length) history_share(c->blocks, &s->history, h);
    return s;
}
