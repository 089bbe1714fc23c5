/* What the shaders and launch.c agree on. Both C and GLSL read this file. A *team* is a run of a
 * workgroup's threads with one task; unlike a subgroup, its size is ours to choose. */
#ifndef MACH_VULKAN_LAUNCH_H
#define MACH_VULKAN_LAUNCH_H

#define MAX_THREADS 512U         /* in a workgroup, which nearly every device allows */
#define MAX_STRIPS 16U           /* in a workgroup of a fused GEMV */
#define GEMV_ROWS 16U            /* the most in a workgroup of trellis_gemv */
#define GEMM_ROWS 64U            /* the most in a workgroup of trellis_gemm */
#define GEMM_OUTPUTS 128U        /* of each of those rows */
#define PLAIN_TEAMS 4U           /* of 32 threads, in a workgroup of plain_matmul */
#define TEAM_QUERIES 4U          /* for a team of PAGE_KEYS threads in attention */
#define MERGE_THREADS 64U        /* in a workgroup of attention_merge */
#define DELTA_TOKENS 8U          /* that DeltaNet prepares together */
#define SCAN_COLUMNS 32U         /* of a head's state, in a workgroup of deltanet_scan */
#define MAX_FUSED_ROWS 2U        /* of a span in unrotate_deltanet */
#define COOPERATIVE_ROWS 128U    /* the most in a workgroup of cooperative_gemm, in the spine's code */
#define COOPERATIVE_THREADS 256U /* in a workgroup of cooperative_gemm or cooperative_attention */

/* Bits of the constant OPTIONS: which of the optional arguments that lead to other loads are not null. A
 * branch on the pointer would do, but Mesa 26's lavapipe loads from an address that all threads share in a
 * branch that none takes. */
#define HAS_GROUPS 1U
#define HAS_SORTED_ROWS 2U
#define HAS_GATHER 4U
#define HAS_ROUTES 8U
#define HAS_GATE_LOGITS 16U
#define HAS_PARTIALS 32U

/* Blocks of `size` outputs, of which none spans two parts. */
GPU_INLINE uint output_blocks(fused_matrix w, uint size) {
    if (matrix_parts(w) == 0U) return 0U;
    return (w.first_out_dim + size - 1U) / size +
           (matrix_parts(w) - 1U) * ((w.other_out_dim + size - 1U) / size);
}

/* A fused_matrix less its shape, which shaders have as constants. */
GPU_STRUCT(matrix_data) {
    gpu_ptr data;
};

/* What trellis_norm_gemv needs of an add_norm_args and two matmul_args, in the 128 bytes that it may have. */
GPU_STRUCT(norm_gemv_args) {
    matrix_data previous;
    matrix_data w;
    gpu_ptr pending;
    gpu_ptr pending_routed;
    gpu_ptr residual;
    gpu_ptr sum;
    gpu_ptr norm;
    gpu_ptr normed;
    gpu_ptr codebook;
    gpu_ptr outputs;
    gpu_ptr side; /* its weights */
    gpu_ptr side_outputs;
    uint side_out_dim;
    uint routed_stride;
    uint sum_stride;
    float residual_scale;
    float epsilon;
};

#endif
