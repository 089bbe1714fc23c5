/* A model on the device: its weights, and the scratch that its steps use. */
#pragma once

#include "backend/common/kv_layout.h"
#include "backend/gpu/loader.h"

typedef struct gpu_mlp {
    gpu_matrix gate_up;
    gpu_matrix down;
} gpu_mlp;

/* A `sublayer`'s weights. What its kind does not have is all zero. */
typedef struct gpu_sublayer {
    const sublayer *host;
    gpu_ptr norm;

    /* DFlash 2's block_conv. */
    gpu_matrix conv_proj;
    gpu_ptr conv_base;

    /* A mixer. */
    gpu_matrix in_proj; /* attention's q, k and v, or DeltaNet's qkv and z */
    gpu_matrix out_proj;

    /* Attention. */
    gpu_ptr bias[3]; /* of q, k and v */
    gpu_ptr q_norm;
    gpu_ptr k_norm;

    /* DeltaNet, as in deltanet_weights. */
    gpu_matrix ab;
    gpu_ptr conv;
    gpu_ptr decay;
    gpu_ptr dt_bias;
    gpu_ptr head_norm;

    /* An MLP, or experts. */
    gpu_mlp mlp;       /* the dense MLP, or the shared expert */
    gpu_mlp experts;   /* the routed ones */
    gpu_matrix router; /* its second part is the shared expert's gate */
    bool pinned;       /* `experts` lie in host memory */
} gpu_sublayer;

/* The target, or the draft. */
typedef struct gpu_decoder {
    const weights *weights;
    gpu_sublayer *sublayers; /* [weights->sublayer_count] */
    gpu_ptr final_norm;
    kv_layout kv;
    uint max_partials; /* of its attention, that scratch.partials holds */
} gpu_decoder;

/* Each has room for the largest step. kernel_args.h gives the shapes. */
typedef struct gpu_scratch {
    gpu_ptr residual[2]; /* add_norm reads one and writes the other */
    gpu_ptr normed;

    /* A sublayer is two matmuls: `in` is QKV or gate-up, and `out` is the output or down projection. */
    gpu_ptr in_inputs;
    gpu_ptr in_outputs;
    gpu_ptr out_inputs;
    gpu_ptr pending;      /* the outputs of `out` */
    gpu_ptr side_outputs; /* of a small matmul beside `in`: DeltaNet's ab, a router, or a conv_proj */
    gpu_ptr mixer_out;
    gpu_ptr partials; /* also deltanet_args.prepared */

    /* The routed experts. */
    gpu_ptr routes;
    gpu_ptr groups;
    gpu_ptr sorted_rows;
    gpu_ptr routed_inputs; /* of gate-up, and then of down */
    gpu_ptr routed_gate_up;
    gpu_ptr pending_routed;
    gpu_ptr staging; /* for one layer's experts, if those in host memory are staged */

    /* Sampling. */
    gpu_ptr logits;
    gpu_ptr adjusted;
    gpu_ptr candidates;
    gpu_ptr summaries;
    gpu_ptr results;
    gpu_ptr sink; /* the state of every span that halts */

    /* Speculation. */
    gpu_ptr aux_hidden; /* [rows][the draft's aux_count][hidden] */
    gpu_ptr gates;      /* [outputs][the selector's padded rank] */
    gpu_ptr replay;     /* [DeltaNet layers][max_verify_rows][replay_stride] */
} gpu_scratch;

typedef struct gpu_model {
    gpu_arena arena;
    gpu_decoder target;
    gpu_decoder draft;

    gpu_matrix head;
    gpu_matrix exact_head; /* an INT5 head's protected rows, in FP32 */
    gpu_ptr exact_tokens;  /* the tokens whose logits they replace; null if there are none */

    gpu_matrix fuse; /* makes the draft's context from the auxiliary hidden states */
    gpu_ptr context_norm;
    gpu_matrix selector; /* its projection */

    gpu_scratch scratch;
    uint replay_stride; /* floats in a replay record */
    int context;
    int vocab; /* that may be sampled */
} gpu_model;

/* backend_ops.supports, for a device with these limits. */
mach_status gpu_model_supports(const backend *b, const gpu_caps *caps, const model_config *c,
                               const sublayer *s, mach_err *err);

/* Measures the model that `b` names, for the limits of a step that it gives. Fills b->block_bytes,
 * b->movable and m->arena.bytes. Close the model even if this fails. */
mach_status gpu_model_open(gpu_model *m, gpu *g, backend *b, const backend_options *options, mach_err *err);
mach_status gpu_model_load(gpu_model *m, backend *b, mach_err *err);
void gpu_model_close(gpu_model *m); /* frees its host memory; the rest goes with the driver */
