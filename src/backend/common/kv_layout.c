/* Dividing a decoder's layers between the pages and the ring. */
#include "backend/common/kv_layout.h"

_Static_assert((int)MAX_VERIFY_SPAN <= (int)PAGE_TOKENS,
               "a ring's spare page holds what is drafted or rejected");

/* With the spare page, rows beyond the sequence's end replace no token that is still in the window. */
static int ring_pages_for(int window) {
    return CEIL_DIV(window, PAGE_TOKENS) + 1;
}

static kv_home home_of(const kv_layout *l, const sublayer *s) {
    return s->attention.window > 0 && s->attention.window <= l->ring_window ? KV_RING : KV_PAGES;
}

/* Of the attention layers before `end`. */
static int count_layers(const kv_layout *l, kv_home home, const sublayer *end) {
    int count = 0;
    for (const sublayer *s = l->decoder->sublayers; s < end; s++)
        count += s->kind == SUBLAYER_ATTENTION && home_of(l, s) == home;
    return count;
}

kv_layout kv_layout_make(const weights *w, size_t layer_bytes, int context, size_t block_bytes[BLOCK_KINDS]) {
    kv_layout l = {.decoder = w,
                   .layer_bytes = layer_bytes,
                   .page_offset = block_bytes[BLOCK_PAGE],
                   .ring_offset = block_bytes[BLOCK_STATE]};
    const sublayer *end = w->sublayers + w->sublayer_count;
    for (const sublayer *s = w->sublayers; s < end; s++)
        if (s->kind == SUBLAYER_ATTENTION && ring_pages_for(s->attention.window) + 1 <= context / PAGE_TOKENS)
            l.ring_window = MAX(l.ring_window, s->attention.window);
    l.ring_pages = ring_pages_for(l.ring_window);
    for (kv_home home = 0; home < KV_HOMES; home++) l.layers[home] = count_layers(&l, home, end);
    block_bytes[BLOCK_PAGE] += l.layers[KV_PAGES] * layer_bytes;
    block_bytes[BLOCK_STATE] += l.layers[KV_RING] * layer_bytes * (l.ring_pages + 1);
    return l;
}

kv_place kv_place_of(const kv_layout *l, const sublayer *s) {
    kv_place place = kv_first_place(l, home_of(l, s));
    place.index = l->ring_window ? count_layers(l, place.home, s) : s->cache_index;
    return place;
}

char *kv_ring_page(const kv_layout *l, char *state, const step_span *span, bool drafts, int index) {
    const int slot = drafts || kv_ring_keeps(l, span, index) ? index % l->ring_pages : l->ring_pages;
    return state + l->ring_offset + l->layer_bytes * l->layers[KV_RING] * slot;
}
