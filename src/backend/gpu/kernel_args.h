/* Each kernel's arguments, and the layouts of what they point to. C and the shading languages all read this
 * file, and kernels.h says what the kernels do.
 *
 * Kernels reach all memory by address, so there are no bindings. Arrays are FP32 unless they say otherwise,
 * and strides count floats. A *row* is one token's activations; in the routed experts, each token has a row
 * for each of its top_k experts. */
#ifndef MACH_GPU_KERNEL_ARGS_H
#define MACH_GPU_KERNEL_ARGS_H

#include "backend/gpu/matrix.h"

/* ---- Matmul ---- */

/* A matmul's *inputs* are [rows][input_count] of input_bytes. Plain parts share one input of in_dim floats.
 * Each trellis part has a rotation of its own, and so an input of its own, which is quantised:
 *
 *     | i8[in_dim] | f32 scale | 12 unused bytes |
 */
GPU_INLINE uint input_count(fused_matrix w) {
    return matrix_is_trellis(w) ? matrix_parts(w) : 1U;
}

GPU_INLINE uint input_bytes(fused_matrix w) {
    return matrix_is_trellis(w) ? w.in_dim + 16U : 4U * w.in_dim;
}

/* Rows that meet one expert's weights together: sorted_rows[first] to sorted_rows[first + count - 1]. */
GPU_STRUCT(row_group) {
    uint expert;
    uint first;
    uint count; /* 0 in a group that is not needed */
};

GPU_STRUCT(matmul_args) {
    fused_matrix w;
    gpu_ptr inputs;
    gpu_ptr outputs;     /* [rows][out_stride]; a trellis matrix's are still rotated */
    gpu_ptr groups;      /* row_group[]; if null, the rows are cut into equal groups */
    gpu_ptr sorted_rows; /* uint[rows]; if null, the rows are in order */
    gpu_ptr codebook;    /* trellis only */
    gpu_ptr scatter;     /* plain only, optional: uint[out_dim], the column that each output goes to */
    gpu_ptr bias;        /* plain only, optional: [out_dim] */
    uint rows;
    uint out_stride; /* a trellis matrix's must be its matrix_out_dim */
};

/* ---- Between matmuls ---- */

GPU_STRUCT(add_norm_args) {
    fused_matrix previous;  /* optional: the matrix that made `pending` */
    fused_matrix w;         /* optional: the matrix whose `inputs` are made */
    gpu_ptr pending;        /* the outputs of `previous`, still rotated */
    gpu_ptr pending_routed; /* [rows][top_k][routed_stride], unrotated and weighted */
    gpu_ptr residual;       /* [rows][hidden] */
    gpu_ptr sum;            /* optional: [rows][sum_stride] gets the new residual. Never `residual` itself */
    gpu_ptr gather; /* optional: uint[rows], the row of the residual and the pending to read for each */
    gpu_ptr norm;   /* optional: RMSNorm's weight, [hidden] */
    gpu_ptr normed; /* optional: [rows][hidden] gets the normalised rows */
    gpu_ptr inputs;
    uint routed_stride;
    uint sum_stride;
    float residual_scale; /* multiplies what is pending */
    float epsilon;
};

GPU_STRUCT(unrotate_args) {
    fused_matrix w;
    gpu_ptr outputs; /* [rows][matrix_out_dim] */
    gpu_ptr routes;  /* expert_route[rows], if `w` is the routed experts' */
};

GPU_STRUCT(expert_route) {
    uint expert;
    float weight;
};

GPU_STRUCT(route_args) {
    fused_matrix w;        /* the experts' gate-up */
    gpu_ptr router_logits; /* [tokens][router_stride] */
    gpu_ptr normed;        /* [tokens][hidden] */
    gpu_ptr routes;        /* out: expert_route[tokens * top_k] */
    gpu_ptr groups;        /* out: row_group[tokens * top_k], of one row each */
    gpu_ptr inputs;        /* out */
    gpu_ptr codebook;      /* fused_experts only */
    gpu_ptr outputs;       /* fused_experts only: the gate-up's */
    uint router_stride;
    uint hidden;
    uint experts;
    uint top_k;
};

GPU_STRUCT(sort_by_expert_args) {
    gpu_ptr routes;      /* expert_route[rows] */
    gpu_ptr groups;      /* out: row_group[group_count] */
    gpu_ptr sorted_rows; /* out: uint[rows] */
    uint rows;
    uint experts;
    uint group_size; /* a power of two */
    uint group_count;
};

GPU_STRUCT(swiglu_rotate_args) {
    fused_matrix previous; /* an MLP's gate-up; absent after a mixer, where there is no SwiGLU */
    fused_matrix w;        /* the down or output projection */
    gpu_ptr source;        /* the outputs of `previous`, still rotated; or the mixer's, [rows][source_dim] */
    gpu_ptr routes;        /* routed experts: expert_route[rows] */
    gpu_ptr gate_logits;   /* shared expert: [rows][gate_stride]; the first one's sigmoid weights the row */
    gpu_ptr inputs;        /* out */
    gpu_ptr codebook;      /* fused_gemv only */
    gpu_ptr outputs;       /* fused_gemv only */
    uint source_dim;
    uint gate_stride;
};

/* ---- Gated DeltaNet ---- */

#define DELTA_DIM 128U /* of a head's keys and values */

/* A value head's state: its DELTA_DIM x DELTA_DIM matrix, and then the convolution's state, which is the last
 * 3 rows of the head's q, k and v. */
GPU_INLINE uint delta_head_bytes(void) {
    return 4U * DELTA_DIM * (DELTA_DIM + 9U);
}

/* Of four floats, for a row and a value head: q, k and v after the convolution, and four factors. */
#define PREPARED_QUADS (3U * DELTA_DIM / 4U + 1U)

/* Consecutive rows of one sequence. */
GPU_STRUCT(delta_span) {
    gpu_ptr state; /* the sequence slot's */
    uint first;
    uint rows;
    uint fresh;     /* it starts at position 0, so the state counts as zero */
    int replay_row; /* if it verifies draft tokens, its first replay record, and the state stays. Else -1 */
};

GPU_STRUCT(deltanet_args) {
    gpu_ptr spans;     /* delta_span[] */
    gpu_ptr qkvz;      /* [rows][qkvz_stride] */
    gpu_ptr ab;        /* [rows][ab_stride] */
    gpu_ptr mixer_out; /* [rows][value_heads][DELTA_DIM]; null in a replay */
    gpu_ptr replay;    /* out: [verified rows][replay_stride], each q, k and v and then a row of `ab` */
    gpu_ptr prepared;  /* scratch: [rows][value_heads][PREPARED_QUADS][4] */
    gpu_ptr conv;      /* [channels of q, k and v][4] */
    gpu_ptr decay;     /* [value_heads]: -exp(A_log) */
    gpu_ptr dt_bias;   /* [value_heads] */
    gpu_ptr norm;      /* [DELTA_DIM] */
    uint state_offset; /* bytes from a sequence's state to this layer's */
    uint qkvz_stride;
    uint z_start;
    uint ab_stride;
    uint b_start;
    uint replay_stride;
    uint key_heads;
    uint value_heads;
    float epsilon;
};

/* ---- Attention ---- */

#define PAGE_KEYS 64U

/* Keys are summed in splits, as in flash-decoding. For batch invariance, splits depend on position alone:
 *
 *     position   0            8,192         65,536
 *                | 128 of 64  | 224 of 256  | then of 1,024 keys
 */
GPU_INLINE uint split_of(uint position) {
    if (position < 8192U) return position / 64U;
    return position < 65536U ? 96U + position / 256U : 288U + position / 1024U;
}

GPU_INLINE uint split_start(uint split) {
    if (split < 128U) return split * 64U;
    return split < 352U ? (split - 96U) * 256U : (split - 288U) * 1024U;
}

GPU_STRUCT(attention_row) {
    gpu_ptr block_table; /* gpu_ptr[]: its sequence's pages of the KV cache */
    uint position;
    uint span_end;      /* the position after its span's last */
    uint first_partial; /* every row of a span has one partial for each split up to span_end */
    uint unused;
};

/* Rows of one span whose queries meet the keys together. */
GPU_STRUCT(attention_tile) {
    uint first;
    uint rows;
};

/* A page has PAGE_KEYS keys and values in FP16 for each layer and KV head, in the order that the driver's
 * kernels like. A *partial* is what one split gives for one row:
 *
 *     [heads] of | weighted sum of values [head_dim] | max score | sum of weights | 2 unused |
 */
GPU_STRUCT(attention_args) {
    gpu_ptr rows;         /* attention_row[] */
    gpu_ptr tiles;        /* attention_tile[] */
    gpu_ptr qkv;          /* [rows][qkv_stride] */
    gpu_ptr rope_cos_sin; /* [rows][2][rotary_dim / 2] */
    gpu_ptr q_norm;       /* optional: [head_dim] */
    gpu_ptr k_norm;       /* optional: [head_dim] */
    gpu_ptr mixer_out;    /* [rows][heads][head_dim]: the queries, until the results replace them */
    gpu_ptr partials;
    uint page_offset; /* bytes from a page to this layer's keys and values */
    uint first_row;   /* of the pass */
    uint qkv_stride;
    uint k_start;
    uint v_start;
    uint heads;
    uint kv_heads;
    uint head_dim;
    uint rotary_dim;
    uint gated;         /* 1 if each head's query is followed by its output gate */
    uint window;        /* a sliding window's size, or 0 */
    uint bidirectional; /* a row also sees the later rows of its span */
    float query_gain;   /* multiplies the scores, besides 1 / sqrt(head_dim) */
    float epsilon;
};

GPU_STRUCT(add_bias_args) {
    gpu_ptr values; /* [rows][stride], updated in place */
    gpu_ptr bias;   /* [dim] */
    uint stride;
    uint dim;
};

/* ---- DFlash 2 ---- */

/* One side of a block_conv; see checkpoint/weights.h. */
GPU_STRUCT(block_conv_args) {
    gpu_ptr spans;   /* delta_span[]: the draft's blocks */
    gpu_ptr inputs;  /* [rows][hidden] */
    gpu_ptr outputs; /* likewise, elsewhere */
    gpu_ptr base;    /* [taps][hidden] */
    gpu_ptr dynamic; /* [rows][dynamic_stride], which begin with [taps][hidden / group] */
    uint dynamic_stride;
    uint hidden;
    uint taps;
    uint group;
};

/* ---- The vision tower ---- */

GPU_STRUCT(layer_norm_args) {
    gpu_ptr residual; /* [rows][hidden], updated in place */
    gpu_ptr pending;  /* [rows][hidden] */
    gpu_ptr weight;   /* [hidden] */
    gpu_ptr bias;     /* [hidden] */
    gpu_ptr normed;   /* out: [rows][hidden] */
    uint hidden;
    float epsilon;
};

GPU_STRUCT(gelu_args) {
    gpu_ptr values; /* [rows][dim] */
    uint dim;
    uint exact; /* by erf; otherwise the tanh approximation */
};

/* ---- Sampling ---- */

#define CHUNK_TOKENS 256U /* the vocabulary is summarised in chunks of this many */

/* A step_output, for the device. */
GPU_STRUCT(sample_request) {
    uint64_t draw;       /* seeds the Gumbel noise */
    uint64_t min_mass;   /* min_p, as a sampling_mass */
    gpu_ptr adjustments; /* token_adjustment[adjustment_count] */
    gpu_ptr mask;        /* optional: a bit for each token that may be drawn */
    float temperature;
    float top_p;
    float max_gap;   /* a token that is more temperatures than this under the best cannot matter */
    float top_p_gap; /* the same, once top-p has its total */
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
    uint top_k;
    uint adjustment_count;
    int forced;
    int logprobs;
    uint draws_from_all; /* no token is cut off, so each chunk's own winner is its one candidate */
};

GPU_STRUCT(sample_args) {
    gpu_ptr requests;   /* sample_request[outputs] */
    gpu_ptr results;    /* out: sample_result[outputs] */
    gpu_ptr logits;     /* [outputs][stride] */
    gpu_ptr adjusted;   /* scratch: [outputs][stride], the logits after penalties and the mask */
    gpu_ptr candidates; /* scratch: uint[outputs][stride] */
    gpu_ptr summaries;  /* scratch: [outputs][3][chunks] words: best token, best adjusted token, and mass */
    uint vocab;
    uint stride;
};

#endif
