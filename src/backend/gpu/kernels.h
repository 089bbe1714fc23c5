/* The kernels that a driver supplies. kernel_args.h has their arguments' shapes.
 *
 * A launch says what to compute, and for how many rows. The driver chooses the kernel, its workgroups and its
 * grid, and no choice may change a bit of a row's results. It may make several dispatches of one launch, with
 * barriers between them; and since it sees every launch and barrier in order, it may hold launches back and
 * make one dispatch of several. The caller puts a barrier after a launch whose results it needs.
 *
 * No launch's arguments hold a token, a position or a page: those are staged in device memory. Two decoding
 * steps of one batch size thus make the same launches, until attention needs another split.
 *
 * A trellis matmul is y = sv * H(scale * Z H(su * x)), where H is a Hadamard transform. `matmul` does only
 * scale * Z. The kernel before it *rotates*, H(su * x), and the kernel after it *unrotates*, sv * H(...). */
#pragma once

#include "backend/gpu/kernel_args.h"
#include "base/number.h"

typedef struct gpu gpu; /* see driver.h */

/* Tiles of queries whose partials fit in scratch together. */
typedef struct attention_pass {
    uint first_tile;
    uint tiles;
    uint first_row;
    uint rows;
    uint max_splits; /* of any of its rows */
    uint partials;   /* 0 if its spans have gpu_caps.unsplit_rows: a tile then merges its own splits */
} attention_pass;

/* The widest row that unrotate, add_norm and swiglu_rotate hold. */
static inline uint max_part_dim(fused_matrix w) {
    return MAX(w.first_out_dim, w.other_out_dim);
}

static inline uint add_norm_dim(const add_norm_args *args, uint hidden) {
    return MAX(hidden, MAX(max_part_dim(args->previous), args->w.in_dim));
}

static inline uint swiglu_dim(const swiglu_rotate_args *args) {
    return MAX(max_part_dim(args->previous), args->w.in_dim);
}

typedef struct gpu_kernels {
    /* The most rows for a row_group, a power of two, when `rows` are spread over `experts` matrices like `w`.
     * This is the choice between GEMV and GEMM. `force_gemm` asks for the kernel of large batches. */
    uint (*matmul_group_size)(gpu *g, fused_matrix w, uint rows, uint experts, bool force_gemm);
    /* outputs = inputs x w, for `groups` row groups of at most `group_size`, which is what matmul_group_size
     * gave for `w`. */
    void (*matmul)(gpu *g, const matmul_args *args, uint group_size, uint groups);

    /* Unrotates what is pending, adds it and `top_k` routed rows to the residual, applies RMSNorm, and makes
     * the inputs for args->w. */
    void (*add_norm)(gpu *g, const add_norm_args *args, uint rows, uint hidden, uint top_k);
    /* Unrotates a trellis matmul's outputs, in place. */
    void (*unrotate)(gpu *g, const unrotate_args *args, uint rows);
    /* Unrotates gate and up, and makes the inputs for args->w from SiLU(gate) * up * the expert's weight.
     * After a mixer, it makes them from the mixer's output. */
    void (*swiglu_rotate)(gpu *g, const swiglu_rotate_args *args, uint rows);
    /* swiglu_rotate and the trellis matmul after it in one dispatch, for a small batch whose rows are within
     * gpu_caps.max_fused_dim. */
    void (*fused_gemv)(gpu *g, const swiglu_rotate_args *args, uint rows);
    /* Optional, likewise: route, the experts' gate-up, and fused_gemv for them and for the shared expert,
     * which may be absent. */
    void (*fused_experts)(gpu *g, const route_args *route, const matmul_args *gate_up,
                          const swiglu_rotate_args *down, const swiglu_rotate_args *shared, uint tokens);
    /* Optional, for a small batch: add_norm, and the matmuls of in->rows with `in` and with the plain `side`.
     * Either matrix may be absent. It may decline, by returning false, and the caller then launches the
     * separate kernels. */
    bool (*fused_in_proj)(gpu *g, const add_norm_args *norm, uint hidden, uint top_k, const matmul_args *in,
                          const matmul_args *side);

    /* Chooses each token's top_k experts, weights them by a softmax, and makes their inputs. */
    void (*route)(gpu *g, const route_args *args, uint tokens);
    /* Gathers the rows of each expert into row groups. */
    void (*sort_by_expert)(gpu *g, const sort_by_expert_args *args);

    /* Gated DeltaNet, from the convolution to the output gate, for spans of at most `span_rows`. */
    void (*deltanet)(gpu *g, const deltanet_args *args, uint spans, uint span_rows);
    /* Optional, for a small batch, and it may decline: unrotate for the outputs of `in`, and deltanet. */
    bool (*fused_deltanet)(gpu *g, fused_matrix in, const deltanet_args *args, uint spans);

    /* For attention's q, k or v, once unrotated. */
    void (*add_bias)(gpu *g, const add_bias_args *args, uint rows);
    /* Applies RMSNorm and RoPE. Writes keys and values to the KV cache, and queries, unless args->heads is 0,
     * to args->mixer_out. */
    void (*qk_norm_rope)(gpu *g, const attention_args *args, uint rows);
    /* How many queries to put in a tile, if the longest span has `queries` for each KV head. */
    uint (*attention_tile_queries)(gpu *g, uint head_dim, uint queries);
    /* Computes each split's partial, merges them, and applies the output gate. args->tiles is the pass's
     * first. */
    void (*attention)(gpu *g, const attention_args *args, const attention_pass *pass, uint tile_queries);

    /* Convolves each draft block, of at most `span_rows`, over its rows. */
    void (*block_conv)(gpu *g, const block_conv_args *args, uint spans, uint span_rows);

    /* Draws a token for each output, by the rule of backend/sampling.h. */
    void (*sample)(gpu *g, const sample_args *args, uint outputs);

    /* The vision tower's: residual += pending, and then LayerNorm; and GELU in place. */
    void (*layer_norm)(gpu *g, const layer_norm_args *args, uint rows);
    void (*gelu)(gpu *g, const gelu_args *args, uint rows);
} gpu_kernels;
