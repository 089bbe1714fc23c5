/* Step metadata: a step as the kernels read it, with addresses in place of ids. */
#pragma once

#include "backend/common/step_buffer.h"
#include "backend/cuda/model.h"

/* All that a step's launches depend on, and so the key of its CUDA graph. It has no padding. */
typedef struct step_shape {
    int rows;
    int spans;
    int outputs;
    uint16_t query_tiles; /* a bit for each query_tile that has tasks */
    bool drafting;
    bool use_graph; /* it is short, and only decodes, verifies or drafts */
} step_shape;

/* A step_buffer whose host side alternates between two halves of pinned memory: when a step is chained, the
 * copy of the one before may still be to come. {0} is empty. */
typedef struct upload_buffer {
    step_buffer buffer;
    char *halves;
} upload_buffer;

void upload_buffer_free(upload_buffer *u);

/* {0} is empty. These arrays' addresses follow from the buffer's and from the shape alone, so a graph can
 * be replayed on new contents. */
typedef struct step_metadata {
    upload_buffer upload;
    device_row *rows;             /* [shape.rows] */
    device_span *spans;           /* [shape.spans] */
    device_span *ring_spans;      /* the same, with the block tables of the draft's ring, if it has one */
    const int32_t *output_rows;   /* [shape.outputs] */
    const attention_tasks *lists; /* [QUERY_TILES] */

    /* For the host. */
    const end_list *ends; /* on the device, for a chained step of the target's */
    step_shape shape;
    const device_decoder *decoder; /* the target or the draft */
    const device_span *host_spans;
    int task_counts[QUERY_TILES];
    bool needs_merge;  /* some row's attention is left in partial sums */
    int max_span_rows; /* among spans that do not verify; at most 1 in a graph with DeltaNet */
    int replay_rows;   /* of the spans that verify */
} step_metadata;

/* Lays the step out, and enqueues its copy. A larger step than any before may move the buffer. */
mach_status metadata_stage(step_metadata *meta, const step *s, const device_model *m,
                           const block_pool blocks[BLOCK_KINDS], const device_queue *q, mach_err *err);

/* Enqueues what completes a chained step's metadata, which may be the `target`'s own. */
void metadata_chain(const step_metadata *meta, const step_metadata *target, const device_model *m,
                    const device_queue *q);

/* Lays out and copies a step's sampling requests, which start the buffer. */
mach_status requests_stage(upload_buffer *u, const step *s, int vocab, cudaStream_t stream, mach_err *err);
