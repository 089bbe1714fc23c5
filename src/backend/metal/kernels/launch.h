/* What the kernels and the host agree on: the list of kernels, their arguments, and their threadgroups'
 * sizes. Both C and Metal read this file. backend/gpu/kernel_args.h has the arguments that every driver
 * shares. */
#ifndef MACH_METAL_LAUNCH_H
#define MACH_METAL_LAUNCH_H

#include "backend/gpu/kernel_args.h"

/* X(name, arguments, the most threads in a threadgroup). A `wide` kernel holds a row of over NARROW_ROW
 * values, a `widest` one over WIDE_ROW, and a number is the rows or queries that a threadgroup takes.
 * int5_gemv allows twice the threads that it uses, so that the compiler leaves registers for two
 * threadgroups. */
#define METAL_KERNELS(X)                                                                                     \
    X(copy_bytes, copy_launch, 256)                                                                          \
    X(add_norm, add_norm_launch, 512)                                                                        \
    X(add_norm_wide, add_norm_launch, 512)                                                                   \
    X(unrotate, unrotate_args, 512)                                                                          \
    X(unrotate_wide, unrotate_args, 512)                                                                     \
    X(swiglu_rotate, swiglu_rotate_args, 512)                                                                \
    X(swiglu_rotate_wide, swiglu_rotate_args, 512)                                                           \
    X(swiglu_rotate_widest, swiglu_rotate_args, 512)                                                         \
    X(route, route_args, 512)                                                                                \
    X(sort_by_expert, sort_by_expert_args, 512)                                                              \
    X(gemv, gemv_launch, 512)                                                                                \
    X(norm_gemv, norm_gemv_launch, 512)                                                                      \
    X(route_gemv, route_gemv_launch, 512)                                                                    \
    X(swiglu_gemv, swiglu_gemv_launch, 512)                                                                  \
    X(spine_gemm, trellis_job, 256)                                                                          \
    X(expert_gemm, trellis_job, 256)                                                                         \
    X(thin_matmul, matmul_args, 128)                                                                         \
    X(float_gemm_8, matmul_args, 128)                                                                        \
    X(float_gemm_32, matmul_args, 128)                                                                       \
    X(quantized_gemm_8, matmul_args, 128)                                                                    \
    X(quantized_gemm_32, matmul_args, 128)                                                                   \
    X(int5_gemv_1, matmul_args, 512)                                                                         \
    X(int5_gemv_4, matmul_args, 512)                                                                         \
    X(int5_gemv_8, matmul_args, 512)                                                                         \
    X(deltanet, deltanet_args, 512)                                                                          \
    X(unrotate_deltanet, unrotate_deltanet_launch, 512)                                                      \
    X(add_bias, add_bias_args, 256)                                                                          \
    X(qk_norm_rope, attention_args, 128)                                                                     \
    X(attention_8, attention_args, 256)                                                                      \
    X(attention_16, attention_args, 256)                                                                     \
    X(attention_merge, attention_args, 128)                                                                  \
    X(convolve_blocks, block_conv_args, 256)                                                                 \
    X(sample_chunks, sample_args, 256)                                                                       \
    X(sample_draw, sample_args, 256)                                                                         \
    X(layer_norm, layer_norm_args, 512)                                                                      \
    X(layer_norm_wide, layer_norm_args, 512)                                                                 \
    X(gelu, gelu_args, 256)

#define LANES 32U     /* threads in a simdgroup */
#define FUSED_ROWS 2U /* the most in a step that runs the fused kernels */

/* ---- Weights ---- */

/* A fused_matrix's `data` is a table of these, [experts][parts], which point to the arrays of
 * checkpoint/weights.h as the pack stores them. An INT5 matrix has one for each of its runs of rows. */
GPU_STRUCT(matrix_part) {
    gpu_ptr weights;  /* tiles, integer codes, or [rows][in_dim] floats */
    gpu_ptr scales;   /* the experts' gammas, or the integers' scales */
    gpu_ptr su;       /* f16[in_dim], zero in the padding */
    gpu_ptr sv;       /* f16[out_dim], likewise */
    float scale;      /* every constant factor: the lattice's, the gammas' and both Hadamard transforms' */
    float gamma_gain; /* makes the largest gamma GAMMA_REACH */
    uint first_row;   /* of an INT5 run */
    uint rows;        /* without padding */
};

#define GAMMA_REACH 256U

/* A codebook is a table of lattice integers. `hash` is trellis_hash.
 *
 *     spine    half2[1024], by hash >> 6           z0 with the sign applied, and z1
 *     experts  uint[16384], by hash >> 1 & 16383   | z7 z6 z5 z4 z3 z2 z1 z0 |   nibbles of z + 8
 */
#define SPINE_TABLE_BYTES 4096U

/* ---- Rows ---- */

#define ROW_THREADS 512U
#define NARROW_ROW 4096U    /* values, which is two quads for each thread */
#define WIDE_ROW 16384U     /* eight quads */
#define WIDEST_ROW 32768U   /* sixteen, which only an MLP may have */
#define MAX_ROTATION 8192U  /* values that fill threadgroup memory */
#define MIN_ROW_MEMORY 512U /* bytes, for reductions */

GPU_STRUCT(copy_launch) {
    gpu_ptr to;
    gpu_ptr from;
    uint64_t bytes;
};

GPU_STRUCT(add_norm_launch) {
    add_norm_args args;
    uint hidden;
    uint top_k;
};

/* ---- Matmul ---- */

/* A trellis matmul, and how it is cut up. A *strip* is one row of tiles, which gives 16 outputs. A
 * threadgroup takes a few strips of one part, and its simdgroups share out the columns of each. */
GPU_STRUCT(trellis_job) {
    matmul_args args;
    uint strip_bits; /* log2 of a threadgroup's strips */
    uint blocks;     /* threadgroups for each row group */
};

/* Threadgroups past job.blocks take the thin matrix `side`, an output for each simdgroup. */
GPU_STRUCT(gemv_launch) {
    trellis_job job;
    matmul_args side;
};

GPU_STRUCT(norm_gemv_launch) {
    add_norm_launch norm;
    gemv_launch gemv;
};

GPU_STRUCT(route_gemv_launch) {
    route_args route;
    trellis_job job;
};

/* Up to two down projections, such as the routed experts' and the shared expert's. */
GPU_STRUCT(swiglu_gemv_launch) {
    swiglu_rotate_args sources[2];
    trellis_job jobs[2];
};

#define GEMV_MEMORY (SPINE_TABLE_BYTES + 1024U) /* bytes, before the input row's */
#define GEMV_COLUMNS 8192U                      /* of the input, in threadgroup memory at once */

#define GEMM_ROWS 32U
#define GEMM_SIMDGROUPS 8U
#define GEMM_COLUMNS 256U /* of the inputs, in threadgroup memory at once */
#define GEMM_MEMORY (SPINE_TABLE_BYTES + 2U * GEMM_ROWS * GEMM_COLUMNS)

#define PLAIN_SIMDGROUPS 4U
#define PLAIN_OUTPUTS 32U /* in a threadgroup of float_gemm or quantized_gemm */
#define THIN_ROWS 4U      /* in a threadgroup of thin_matmul */
#define THIN_OUTPUTS 4U   /* in each of its simdgroups */

#define INT5_SIMDGROUPS 8U
#define INT5_OUTPUTS 4U    /* in each */
#define INT5_COLUMNS 1024U /* of the inputs, in threadgroup memory at once */

/* ---- The rest. Memory is in bytes ---- */

#define SORT_MEMORY 2304U

#define DELTA_THREADS 512U
#define DELTA_TOKENS 8U /* that are prepared together */
#define DELTA_MEMORY (DELTA_TOKENS * (12U * DELTA_DIM + 8U) + FUSED_ROWS * 16U * DELTA_DIM)

GPU_STRUCT(unrotate_deltanet_launch) {
    deltanet_args args;
    fused_matrix w; /* the in-projection */
};

#define ROPE_SIMDGROUPS 4U
#define ATTENTION_SIMDGROUPS 8U
#define MERGE_SIMDGROUPS 4U
#define MERGE_MEMORY (MERGE_SIMDGROUPS * 1028U)

/* For each query: its values, a page's scores and a factor, padded against bank conflicts. */
GPU_INLINE uint attention_memory(uint queries, uint head_dim) {
    return 4U * queries * (head_dim + 4U + PAGE_KEYS + 4U);
}

#define SAMPLE_THREADS 256U
#define SAMPLE_MEMORY 8192U

#endif
