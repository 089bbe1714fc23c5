/* Counts references to pages and states, and reserves them on the device as they come to be needed. */
#include "engine/history.h"

#include <stdlib.h>

/* Reserving can stall a GPU for longer than a step takes, so it is done this far ahead. */
static const size_t RESERVE_AHEAD_BYTES = (size_t)48 << 20;

mach_status block_store_open(block_store *store, backend *b, const int limits[BLOCK_KINDS], mach_error *err) {
    *store = (block_store){.backend = b};
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        block_pool *p = &store->pools[kind];
        p->limit = limits[kind];
        p->free = calloc((size_t)p->limit, sizeof *p->free);
        p->references = calloc((size_t)p->limit, sizeof *p->references);
        if (!p->free || !p->references) return FAIL_MEMORY(err);
    }
    return MACH_OK;
}

void block_store_close(block_store *store) {
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        free(store->pools[kind].free);
        free(store->pools[kind].references);
    }
}

int block_store_used(const block_store *store, block_kind kind) {
    return store->pools[kind].reserved - store->pools[kind].free_count;
}

/* Makes `count` blocks free, if `spare` more are within the limit. A kind that the model does not have still
 * gets ids, of which the device hears nothing. */
static mach_status blocks_prepare(block_store *store, block_kind kind, int count, int spare,
                                  mach_error *err) {
    block_pool *p = &store->pools[kind];
    backend *b = store->backend;
    int needed = block_store_used(store, kind) + count;
    if (needed + spare > p->limit) return FAIL(err, MACH_ERR_MEMORY, "the memory for conversations is full");
    if (needed <= p->reserved) return MACH_OK;

    int target = needed;
    if (b->block_bytes[kind]) {
        target += (int)MIN(RESERVE_AHEAD_BYTES / b->block_bytes[kind], (size_t)(p->limit - needed));
        mach_status status = b->ops->reserve(b, kind, target, err);
        if (status == MACH_ERR_MEMORY && target > needed) {
            target = needed;
            status = b->ops->reserve(b, kind, target, err);
        }
        TRY(status);
    }
    for (int32_t id = target - 1; id >= p->reserved; id--) p->free[p->free_count++] = id;
    p->reserved = target;
    return MACH_OK;
}

static int32_t block_take(block_pool *p) {
    int32_t id = p->free[--p->free_count];
    p->references[id] = 1;
    return id;
}

static void block_drop(block_pool *p, int32_t id) {
    if (--p->references[id] == 0) p->free[p->free_count++] = id;
}

static mach_status block_copy(backend *b, block_kind kind, int32_t to, int32_t from, mach_error *err) {
    return b->block_bytes[kind] ? b->ops->copy(b, kind, to, from, err) : MACH_OK;
}

/* Appends `shared_count` pages of another history, and then new ones. */
static mach_status history_take(block_store *store, history *h, const int32_t *shared, int shared_count,
                                int tokens, int spare, mach_error *err) {
    block_pool *pages = &store->pools[BLOCK_PAGE];
    int page_count = CEIL_DIV(tokens, PAGE_TOKENS);
    if (page_count <= h->page_count) return MACH_OK;
    TRY(blocks_prepare(store, BLOCK_PAGE, page_count - h->page_count - shared_count, spare, err));
    if (h->page_count == 0) {
        TRY(blocks_prepare(store, BLOCK_STATE, 1, 0, err));
        h->state = block_take(&store->pools[BLOCK_STATE]);
    }
    for (int i = 0; i < shared_count; i++) {
        pages->references[shared[i]]++;
        h->pages[h->page_count++] = shared[i];
    }
    while (h->page_count < page_count) h->pages[h->page_count++] = block_take(pages);
    return MACH_OK;
}

mach_status history_grow(block_store *store, history *h, int tokens, int spare, mach_error *err) {
    return history_take(store, h, NULL, 0, tokens, spare, err);
}

mach_status history_fork(block_store *store, history *h, const history *from, int tokens, int spare,
                         mach_error *err) {
    int full = from->length / PAGE_TOKENS;
    TRY(history_take(store, h, from->pages, full, tokens, spare, err));
    h->length = from->length;
    mach_status status = block_copy(store->backend, BLOCK_STATE, h->state, from->state, err);
    if (status == MACH_OK && from->length % PAGE_TOKENS)
        status = block_copy(store->backend, BLOCK_PAGE, h->pages[full], from->pages[full], err);
    if (status != MACH_OK) history_clear(store, h);
    return status;
}

void history_clear(block_store *store, history *h) {
    if (h->page_count) block_drop(&store->pools[BLOCK_STATE], h->state);
    while (h->page_count) block_drop(&store->pools[BLOCK_PAGE], h->pages[--h->page_count]);
    h->length = 0;
}
