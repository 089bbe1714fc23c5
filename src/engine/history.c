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
        p->pins = calloc((size_t)p->limit, sizeof *p->pins);
        if (!p->free || !p->references || !p->pins) return FAIL_MEMORY(err);
    }
    return MACH_OK;
}

void block_store_close(block_store *store) {
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        free(store->pools[kind].free);
        free(store->pools[kind].references);
        free(store->pools[kind].pins);
    }
}

int block_store_unpinned(const block_store *store, block_kind kind) {
    const block_pool *p = &store->pools[kind];
    return p->reserved - p->free_count - p->pinned;
}

/* Makes `count` blocks free, if `spare` more are within the limit. A kind that the model does not have still
 * gets ids, of which the device hears nothing. */
static mach_status blocks_prepare(block_store *store, block_kind kind, int count, int spare,
                                  mach_error *err) {
    block_pool *p = &store->pools[kind];
    backend *b = store->backend;
    int needed = p->reserved - p->free_count + count;
    store->shortage = (shortage){kind, needed + spare - p->limit};
    if (needed + spare > p->limit) return FAIL(err, MACH_ERR_MEMORY, "the memory for conversations is full");
    if (needed <= p->reserved) return MACH_OK;

    store->shortage.blocks = needed - p->reserved;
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

static int32_t block_hold(block_pool *p, int32_t id, const history *holder) {
    p->references[id]++;
    if (!holder->cached && p->pins[id]++ == 0) p->pinned++;
    return id;
}

static int32_t block_take(block_pool *p, const history *holder) {
    return block_hold(p, p->free[--p->free_count], holder);
}

static void block_drop(block_pool *p, int32_t id, const history *holder) {
    if (!holder->cached && --p->pins[id] == 0) p->pinned--;
    if (--p->references[id] == 0) p->free[p->free_count++] = id;
}

static mach_status block_copy(backend *b, block_kind kind, int32_t to, int32_t from, mach_error *err) {
    return b->block_bytes[kind] ? b->ops->copy(b, kind, to, from, err) : MACH_OK;
}

static void share_pages(block_pool *pages, history *h, const int32_t *shared, int count) {
    for (int i = 0; i < count; i++) h->pages[h->page_count++] = block_hold(pages, shared[i], h);
}

/* Appends `shared_count` pages of another history, and then new ones. */
static mach_status history_take(block_store *store, history *h, const int32_t *shared, int shared_count,
                                int tokens, int spare, mach_error *err) {
    block_pool *pages = &store->pools[BLOCK_PAGE];
    int page_count = pages_for(tokens);
    if (page_count <= h->page_count) return MACH_OK;
    TRY(blocks_prepare(store, BLOCK_PAGE, page_count - h->page_count - shared_count, spare, err));
    if (h->page_count == 0) {
        TRY(blocks_prepare(store, BLOCK_STATE, 1, 0, err));
        h->state = block_take(&store->pools[BLOCK_STATE], h);
    }
    share_pages(pages, h, shared, shared_count);
    while (h->page_count < page_count) h->pages[h->page_count++] = block_take(pages, h);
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
    if (from->length == 0) return MACH_OK;
    mach_status status = block_copy(store->backend, BLOCK_STATE, h->state, from->state, err);
    if (status == MACH_OK && from->length % PAGE_TOKENS)
        status = block_copy(store->backend, BLOCK_PAGE, h->pages[full], from->pages[full], err);
    if (status != MACH_OK) history_clear(store, h);
    return status;
}

void history_share(block_store *store, history *h, const history *from) {
    h->length = from->length;
    h->state = block_hold(&store->pools[BLOCK_STATE], from->state, h);
    share_pages(&store->pools[BLOCK_PAGE], h, from->pages, pages_for(from->length));
}

void history_clear(block_store *store, history *h) {
    if (h->page_count) block_drop(&store->pools[BLOCK_STATE], h->state, h);
    while (h->page_count) block_drop(&store->pools[BLOCK_PAGE], h->pages[--h->page_count], h);
    h->length = 0;
}

mach_status history_save_state(block_store *store, const history *h, int32_t *saved, mach_error *err) {
    block_pool *states = &store->pools[BLOCK_STATE];
    TRY(blocks_prepare(store, BLOCK_STATE, 1, 0, err));
    *saved = block_take(states, h);
    mach_status status = h->length ? block_copy(store->backend, BLOCK_STATE, *saved, h->state, err) : MACH_OK;
    if (status != MACH_OK) block_drop(states, *saved, h);
    return status;
}

void history_settle_state(block_store *store, history *h, int32_t saved, bool undo) {
    block_drop(&store->pools[BLOCK_STATE], undo ? h->state : saved, h);
    if (undo) h->state = saved;
}

/* Whoever holds a page holds those before it, so the pages that few hold are the last. */
static int last_pages_with(const history *h, const int *counts, int count) {
    int first = h->page_count;
    while (first > 0 && counts[h->pages[first - 1]] == count) first--;
    return h->page_count - first;
}

int history_own_pages(const block_store *store, const history *h) {
    return last_pages_with(h, store->pools[BLOCK_PAGE].references, 1);
}

int history_unpinned_pages(const block_store *store, const history *h) {
    return last_pages_with(h, store->pools[BLOCK_PAGE].pins, 0);
}
