/* A model on the GPU: its weights, the layout of its pages and states, and the scratch that one step needs.
 */
#pragma once

#include "backend/common/kv_layout.h"
#include "backend/cuda/upload.h"

enum { STEP_ROWS = 2048 };

typedef struct device_mlp {
    device_matrix gate;
    device_matrix up;
    device_matrix down;
} device_mlp;

/* A `sublayer`'s weights. What its kind does not have is all zero. */
typedef struct device_sublayer {
    const sublayer *host;
    const float *norm;

    /* DFlash 2's block_conv. */
    device_matrix conv_proj;
    const float *conv_base;
    float conv_gain; /* keeps what the input side makes within FP16's range */

    /* Either mixer. */
    device_matrix in[3]; /* q, k and v; or DeltaNet's qkv, z, and a fused with b */
    device_matrix out;

    /* Attention. */
    const float *bias[3]; /* of q, k and v */
    const float *q_norm;
    const float *k_norm;
    float attention_scale; /* of queries and keys as they are stored */

    /* DeltaNet. */
    const f16 *conv;
    const float *decay;
    const float *dt_bias;
    const float *head_norm;

    /* An MLP, or experts. */
    device_mlp dense; /* the MLP, or the shared expert */
    device_mlp routed;
    device_matrix router; /* fused with the shared expert's gate */
} device_sublayer;

/* The target, or its draft. */
typedef struct device_decoder {
    const weights *weights;
    device_sublayer *sublayers; /* an array on the host */
    const float *final_norm;
    const float *rope_frequency;
    float head_gain;          /* undoes the scaling of final_norm */
    const uint8_t *rope_axis; /* NULL in a draft, which does not use M-RoPE */
    int padded_dim;           /* of an attention head */
    kv_layout kv;
} device_decoder;

/* A draft's layers whose keys and values lie in one kv_home. */
typedef struct draft_kv_group {
    device_matrix keys;   /* their k, fused */
    device_matrix values; /* their v, fused */
    const float *k_norms; /* [layers][head_dim] */
    float value_unit;     /* what 1 stands for among the values in their KV cache */
} draft_kv_group;

typedef struct device_draft {
    const draft_weights *weights; /* NULL if there is none */
    device_decoder decoder;
    device_matrix aux_proj;
    const float *context_norm;
    draft_kv_group groups[KV_HOMES];
    device_matrix selector; /* its projection */
} device_draft;

/* What a matmul_job reads and writes. */
typedef struct job_buffers {
    f16 *in;
    void *out;
    float *row_scales; /* only where the input has no norm before it */
} job_buffers;

/* Named for their use with experts. A mixer's input projections use the first three, and its output the last.
 */
enum { BUFFER_GATE, BUFFER_UP, BUFFER_ROUTER, BUFFER_DOWN, BUFFERS };

/* Activations, for STEP_ROWS rows or their pairs. kernels.h gives their shapes. */
typedef struct device_scratch {
    float *residual[2]; /* add_norm reads one, and writes the other or a part of aux_hidden */
    float *aux_hidden;  /* [aux_count][STEP_ROWS][hidden] */
    f16 *aux_proj_input;
    job_buffers dense[BUFFERS];
    job_buffers routed[BUFFERS];
    float *mixer_out;

    /* DFlash 2. */
    float *conv_kernels; /* [max_verify_rows]: the output side's dynamic kernels */
    job_buffers selector;

    /* DeltaNet. */
    f16 *conv_out;
    float *g_beta;
    f16 *replay_qkv;
    uint32_t *tickets;

    /* Attention. */
    f16 *queries;
    float *gates;
    float *partial_sums;
    float *partial_stats;
    int partial_slots;

    /* Experts. */
    routing route;
    float *normed;
    float *shared_weight;
    uint8_t *mailboxes[2]; /* the persistent kernel's launches alternate between them */

    /* Logits and sampling, for max_outputs. */
    job_buffers head;
    job_buffers exact;
    float *adjusted;
    uint64_t *summaries;
    uint64_t *candidates;
    int32_t *sampled;
    uint8_t *sink; /* the state of every span that halts */
} device_scratch;

typedef struct device_model {
    const model_config *config; /* the target's */
    device_decoder target;
    device_draft draft;
    device_embedding embedding;
    device_matrix head;
    device_matrix exact;      /* the head's protected rows, which are not quantised */
    const int32_t *exact_ids; /* [exact_count]: their tokens */
    int exact_count;
    int vocab;    /* without padding */
    int channels; /* of DeltaNet's convolution */
    int context;
    int max_outputs;
    int max_verify_rows;
    size_t layer_state_bytes; /* one DeltaNet layer's part of a state */
    size_t block_bytes[BLOCK_KINDS];
    device_scratch scratch;
    uint8_t *memory; /* the one allocation that holds weights and scratch */
    size_t bytes;
    pinned_weights pinned; /* but for these */
    uint8_t *staging;      /* in `memory`: room for one layer's experts, if pinned ones are staged */
} device_model;

/* As backend_ops.supports. */
mach_status device_model_supports(const backend *b, const model_config *c, const sublayer *s, mach_err *err);

/* Measuring fills in the sizes, and b->movable, and fails if the model cannot run. `b` must outlive the
 * model. After a failure of either, device_model_free is still due. */
mach_status device_model_measure(device_model *m, backend *b, const backend_options *options, mach_err *err);
mach_status device_model_load(device_model *m, backend *b, int threads, mach_err *err);
void device_model_free(device_model *m);

/* The two halves of a pass over the model's arena, in this order. */
void upload_weights(device_model *m, uploader *u);      /* upload_model.c */
void scratch_alloc(device_model *m, cuda_arena *arena); /* scratch.c */
