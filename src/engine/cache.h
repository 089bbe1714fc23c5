/* The prefix cache in the device's memory: snapshots of histories, found by their tokens, and the choice of
 * which to give up. For the engine's thread only. */
#pragma once

#include "engine/history.h"
#include "engine/marks.h"
#include "engine/tree.h"

typedef struct snapshot {
    history history;
    node *node;
    snapshot_role role;
    uint64_t used; /* the cache's clock when it was last made or resumed from */
    int index;     /* in the cache's list */
    int32_t pages[];
} snapshot;

/* Starts as all zero but for the first two members. */
typedef struct cache {
    block_store *blocks;
    size_t budget; /* for the blocks that nothing else holds */
    tree tree;
    snapshot *snapshots[MAX_SNAPSHOTS];
    int count;
    uint64_t clock; /* counts the sequences that have started */
    uint64_t evictions;
} cache;

/* Valid until the cache changes. */
typedef struct cache_match {
    snapshot *snapshot; /* or NULL */
    history history;    /* to fork from: the snapshot's, or its start. Empty if there is none */
    int diverged_at;    /* where the tokens part from cached ones that go on; -1 if they do not */
} cache_match;

/* The longest history that is a start of the `count` tokens. */
cache_match cache_find(cache *c, const int32_t *tokens, int count);

/* Notes that a sequence has started from `s`, or from nothing if that is NULL. */
void cache_use(cache *c, snapshot *s);

/* Keeps a copy of a running history, if it is worth more than what would have to make way. `*out` is NULL if
 * it is not. Only a failure of the device is a failure. */
mach_status cache_copy(cache *c, const history *h, const int32_t *tokens, snapshot_role role, snapshot **out,
                       mach_error *err);

/* Keeps the blocks of a history that will not grow. NULL if out of memory. */
snapshot *cache_adopt(cache *c, const history *h, const int32_t *tokens);

/* Notes that a conversation has moved on to `tip`: the snapshots on the way there become spares, and of those
 * before position `resumed`, ever fewer are kept. */
void cache_move_on(cache *c, const snapshot *tip, int resumed);

/* Evicts one snapshot other than `spared`, which may be NULL. Returns false if evicting them all would not
 * make up for the block store's shortage. */
bool cache_make_room(cache *c, const snapshot *spared);

/* Evicts until the budget holds. */
void cache_trim(cache *c);
void cache_clear(cache *c);

/* Of the blocks that only the cache holds. */
size_t cache_bytes(const cache *c);
