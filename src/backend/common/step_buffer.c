/* Packing a step's arrays into one buffer. */
#include "backend/common/step_buffer.h"

#include <string.h>

enum { MIN_CAPACITY = 1 << 20 };

_Static_assert(sizeof(char *) == sizeof(uint64_t), "kernels read a block table's addresses as 64 bits");

static size_t span_pages(const step_span *span) {
    return CEIL_DIV(span->position + span->rows, PAGE_TOKENS);
}

static size_t mask_words(const step_output *o, int vocab) {
    return o->mask ? CEIL_DIV(vocab, 32) : 0;
}

size_t step_buffer_spans_bound(const step *s, int arrays) {
    size_t bytes = (size_t)(arrays + KV_HOMES * s->span_count) * STEP_BUFFER_ALIGNMENT;
    for (int i = 0; i < s->span_count; i++) bytes += KV_HOMES * span_pages(&s->spans[i]) * sizeof(char *);
    return bytes;
}

size_t step_buffer_outputs_bound(const step *s, int vocab, int arrays) {
    size_t bytes = (size_t)(arrays + 2 * s->output_count) * STEP_BUFFER_ALIGNMENT;
    for (int i = 0; i < s->output_count; i++) {
        const step_output *o = &s->outputs[i];
        bytes += o->adjustment_count * sizeof *o->adjustments + mask_words(o, vocab) * sizeof *o->mask;
    }
    return bytes;
}

size_t step_buffer_reset(step_buffer *b, size_t bytes) {
    b->used = 0;
    return bytes <= b->capacity ? 0 : MAX(2 * bytes, MIN_CAPACITY);
}

void *step_buffer_alloc(step_buffer *b, size_t count, size_t item_bytes) {
    char *array = b->host + b->used;
    b->used += ROUND_UP(count * item_bytes, STEP_BUFFER_ALIGNMENT);
    return array;
}

void *step_buffer_address(const step_buffer *b, const void *host) {
    return b->device + ((const char *)host - b->host);
}

const void *step_buffer_copy(step_buffer *b, const void *items, size_t count, size_t item_bytes) {
    if (count == 0) return NULL;
    return step_buffer_address(b, memcpy(step_buffer_alloc(b, count, item_bytes), items, count * item_bytes));
}

const void *step_buffer_block_table(step_buffer *b, const step_span *span, const block_pool *pages) {
    if (pages->count == 0) return NULL; /* the model has no attention */
    char **table = (char **)step_buffer_alloc(b, span_pages(span), sizeof *table);
    for (size_t i = 0; i < span_pages(span); i++) table[i] = pages->at[span->block_table[i]];
    return step_buffer_address(b, (const void *)table);
}

const void *step_buffer_ring_table(step_buffer *b, const step_span *span, const block_pool *states,
                                   const kv_layout *draft, bool drafts) {
    char **table = (char **)step_buffer_alloc(b, span_pages(span), sizeof *table);
    for (int i = 0; i < (int)span_pages(span); i++)
        table[i] = kv_ring_page(draft, states->at[span->state], span, drafts, i);
    return step_buffer_address(b, (const void *)table);
}

const void *step_buffer_adjustments(step_buffer *b, const step_output *o) {
    return step_buffer_copy(b, o->adjustments, o->adjustment_count, sizeof *o->adjustments);
}

const void *step_buffer_mask(step_buffer *b, const step_output *o, int vocab) {
    return step_buffer_copy(b, o->mask, mask_words(o, vocab), sizeof *o->mask);
}
