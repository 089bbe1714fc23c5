/* Serialising a step for a GPU. Its arrays are packed into one buffer on the host, which one copy sends to a
 * twin on the device. Pointers within it are the twin's.
 *
 * The back end allocates both, and appends whatever arrays its kernels take. Those that all kernels take
 * alike are here: block tables of addresses, and each output's adjustments and mask. The forward pass has one
 * buffer and sampling another, since a chained step's masks come later. */
#pragma once

#include "backend/backend.h"
#include "backend/common/block_pool.h"
#include "backend/common/kv_layout.h"

enum { STEP_BUFFER_ALIGNMENT = 16 }; /* of each array */

/* {0} is empty, with no capacity. */
typedef struct step_buffer {
    char *host;
    char *device;
    size_t capacity; /* of each */
    size_t used;
} step_buffer;

/* Bounds on the bytes of a step's block tables, and of its adjustments and masks. Each includes the padding
 * after `arrays` other arrays. */
size_t step_buffer_spans_bound(const step *s, int arrays);
size_t step_buffer_outputs_bound(const step *s, int vocab, int arrays);

/* Empties the buffer for a step of up to `bytes`. Returns 0, or else the capacity to which the caller must
 * first grow it. */
size_t step_buffer_reset(step_buffer *b, size_t bytes);

/* Appends an array, and returns it for the host to fill. */
void *step_buffer_alloc(step_buffer *b, size_t count, size_t item_bytes);

/* Where the device will find what the host has at `host`. */
void *step_buffer_address(const step_buffer *b, const void *host);

/* These append an array and return its address on the device, or NULL if it is empty. */
const void *step_buffer_copy(step_buffer *b, const void *items, size_t count, size_t item_bytes);
const void *step_buffer_block_table(step_buffer *b, const step_span *span, const block_pool *pages);
const void *step_buffer_ring_table(step_buffer *b, const step_span *span, const block_pool *states,
                                   const kv_layout *draft, bool drafts); /* see kv_ring_page */
const void *step_buffer_adjustments(step_buffer *b, const step_output *o);
const void *step_buffer_mask(step_buffer *b, const step_output *o, int vocab);
