/* What the device remembers of a run of tokens, and the store of blocks that it is made from. For the
 * engine's thread only. */
#pragma once

#include "backend/backend.h"

/* The ids of one kind of block. Those below `reserved` are usable, and each is either referenced or free. */
typedef struct block_pool {
    int limit, reserved, free_count;
    int32_t *free;   /* [limit], a stack */
    int *references; /* [limit] */
} block_pool;

typedef struct block_store {
    backend *backend;
    block_pool pools[BLOCK_KINDS];
} block_store;

/* Reserves nothing on the device yet. Close the store even if this fails. */
mach_status block_store_open(block_store *store, backend *b, const int limits[BLOCK_KINDS], mach_error *err);
void block_store_close(block_store *store);
int block_store_used(const block_store *store, block_kind kind);

/* Full pages never change, so histories share them. The last page and the state have one owner. */
typedef struct history {
    int length;     /* tokens computed; the state is the one after them */
    int page_count; /* may be ahead of `length`. 0 if the history holds nothing, not even a state */
    int32_t *pages; /* the owner's array, with room for its longest */
    int32_t state;
} history;

/* Takes the blocks for `tokens` tokens in all, provided that `spare` more pages would be left. On failure,
 * which is MACH_ERR_MEMORY if blocks ran short, `h` is as it was. */
mach_status history_grow(block_store *store, history *h, int tokens, int spare, mach_error *err);

/* As history_grow for an empty `h`, which then starts out as a copy of `from`. */
mach_status history_fork(block_store *store, history *h, const history *from, int tokens, int spare,
                         mach_error *err);

void history_clear(block_store *store, history *h);
