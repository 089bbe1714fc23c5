/* What the device remembers of a run of tokens, and the store of blocks that it is made from. For the
 * engine's thread only. */
#pragma once

#include "backend/backend.h"

static inline int pages_for(int tokens) {
    return CEIL_DIV(tokens, PAGE_TOKENS);
}

/* The ids of one kind of block. Those below `reserved` are usable, and each is either referenced or free. A
 * block is pinned while anything but the cache refers to it. */
typedef struct block_pool {
    int limit, reserved, free_count, pinned;
    int32_t *free;          /* [limit], a stack */
    int *references, *pins; /* [limit] */
} block_pool;

typedef struct shortage {
    block_kind kind;
    int blocks;
} shortage;

typedef struct block_store {
    backend *backend;
    block_pool pools[BLOCK_KINDS];
    shortage shortage; /* the cause of the last MACH_ERR_MEMORY */
} block_store;

/* Reserves nothing on the device yet. Close the store even if this fails. */
mach_status block_store_open(block_store *store, backend *b, const int limits[BLOCK_KINDS], mach_error *err);
void block_store_close(block_store *store);

/* The blocks that only the cache holds. */
int block_store_unpinned(const block_store *store, block_kind kind);

/* Full pages never change, so histories share them. Only one that will not grow shares its last page and its
 * state. */
typedef struct history {
    int length;     /* tokens computed; the state is the one after them */
    int page_count; /* may be ahead of `length`. 0 if the history holds nothing, not even a state */
    int32_t *pages; /* the owner's array, with room for its longest */
    int32_t state;
    bool cached; /* it is the cache's, and pins nothing */
} history;

/* The span of a step that goes on from it. */
static inline step_span history_span(const history *h, int rows) {
    return (step_span){.rows = rows, .position = h->length, .state = h->state, .pages = h->pages};
}

/* Takes the blocks for `tokens` tokens in all, provided that `spare` more pages would be left. On failure,
 * which is MACH_ERR_MEMORY if blocks ran short, `h` is as it was. */
mach_status history_grow(block_store *store, history *h, int tokens, int spare, mach_error *err);

/* As history_grow for an empty `h`, which then starts out as a copy of `from`. */
mach_status history_fork(block_store *store, history *h, const history *from, int tokens, int spare,
                         mach_error *err);

/* Makes an empty `h` refer to the very blocks that hold `from`, which must not grow while both last. */
void history_share(block_store *store, history *h, const history *from);

void history_clear(block_store *store, history *h);

/* Copies the state of a running history into a block of its own, `*saved`. Settling frees that block or, to
 * `undo` what has happened since, gives it to the history in place of its state. */
mach_status history_save_state(block_store *store, const history *h, int32_t *saved, mach_error *err);
void history_settle_state(block_store *store, history *h, int32_t saved, bool undo);

/* How many of its pages would be freed by clearing it, and how many only the cache holds. */
int history_own_pages(const block_store *store, const history *h);
int history_unpinned_pages(const block_store *store, const history *h);

/* Without a recurrent state, any start of a history is a history too. */
static inline bool block_store_rewinds(const block_store *store) {
    return store->backend->block_bytes[BLOCK_STATE] == 0;
}
