/* Where each attention layer of a decoder keeps its keys and values.
 *
 * Most lie in the pages, which grow with the sequence. But a draft's sliding-window layers only ever see the
 * last `window` tokens, so they lie in a *ring* of pages within the sequence's state, which has a fixed size.
 * Whatever copies, caches or saves a state then takes the ring along.
 *
 *     page    | the target's layers | the draft's full layers |
 *     state   | DeltaNet's layers | ring page 0 | ... | ring page n - 1 | sink |
 *
 * The tokens of a sequence's page i lie in ring page i % n. A step with more rows than the ring holds would
 * write some slots twice, in no order, so the rows that it has left behind go to the *sink*, which is never
 * read. Kernels know nothing of this: such a layer just has another block table. */
#pragma once

#include "backend/backend.h"

typedef enum { KV_PAGES, KV_RING, KV_HOMES } kv_home;

typedef struct kv_layout {
    const weights *decoder;
    size_t layer_bytes; /* one layer's part of a page */
    int layers[KV_HOMES];
    size_t page_offset; /* of the first layer in a page */
    size_t ring_offset; /* of the ring in a state */
    int ring_window;    /* the widest window in the ring; 0 if there is no ring */
    int ring_pages;     /* without the sink */
} kv_layout;

/* Appends a decoder to the blocks, whose sizes it adds to. A window stays in the pages if they would take
 * less, for a sequence of `context` tokens. Only a draft may have windows: a target's prefill attends to all
 * of a step's rows, which a ring may not hold. */
kv_layout kv_layout_make(const weights *w, size_t layer_bytes, int context, size_t block_bytes[BLOCK_KINDS]);

/* An attention layer's place. */
typedef struct kv_place {
    kv_home home;
    int index;     /* among the decoder's layers there */
    size_t offset; /* from a page, or a ring page, to the first of those layers */
} kv_place;

kv_place kv_place_of(const kv_layout *l, const sublayer *s);

static inline kv_place kv_first_place(const kv_layout *l, kv_home home) {
    return (kv_place){.home = home, .offset = home == KV_PAGES ? l->page_offset : 0};
}

/* Whether page `index` of a span's sequence is among those that the ring holds after the span. */
static inline bool kv_ring_keeps(const kv_layout *l, const step_span *span, int index) {
    return index > (span->position + span->rows - 1) / PAGE_TOKENS - l->ring_pages;
}

/* The ring page that stands for page `index` of a span's sequence, whose state is at `state`. The span either
 * `drafts`, or writes the draft's context. */
char *kv_ring_page(const kv_layout *l, char *state, const step_span *span, bool drafts, int index);
