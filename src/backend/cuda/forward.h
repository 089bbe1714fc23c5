/* One forward pass: each sublayer as the kernels that it enqueues. */
#pragma once

#include "backend/cuda/metadata.h"
#include "backend/cuda/stager.h"

typedef struct forward_pass {
    const device_queue *queue;
    const device_model *model;
    const step_metadata *meta;
    expert_stager *stager;

    const float *residual;
    float *aux_hidden; /* if not NULL, where the next add_norm must write the residual */

    /* The last sublayer's output, which the next add_norm adds to the residual. */
    matmul_output pending;
    matmul_output pending_routed;
    routing route;                       /* of pending_routed */
    const device_sublayer *pending_conv; /* whose convolution `pending` has yet to pass, or NULL */

    /* A mixer's output projection and the experts after it are deferred. The persistent kernel may then fuse
     * them with the next mixer's input projections. After the last layer, only outputs need them at all. */
    const device_sublayer *deferred_mixer; /* or NULL */
    output_gate_args gate;                 /* that mixer's */
    const device_sublayer *deferred_moe;   /* or NULL */
    int mailbox;                           /* which of scratch.mailboxes is clear */
} forward_pass;

static inline forward_pass forward_begin(const device_queue *q, const device_model *m,
                                         const step_metadata *meta, expert_stager *stager) {
    return (forward_pass){.queue = q, .model = m, .meta = meta, .stager = stager};
}

/* As the backend_ops of the same names. */
void forward_embed(forward_pass *p);
void forward_run(forward_pass *p, const sublayer *s);
void forward_save_aux_hidden(forward_pass *p, int index);
void forward_logits(forward_pass *p);
/* `results` is memory that the GPU can write. */
void forward_sample(forward_pass *p, const sample_request *requests, sample_result *results);

/* These come after sampling, since no result waits for them. */
void forward_write_draft_kv(forward_pass *p);
void forward_commit(const forward_pass *p, const int *accepted);
