/* The encoder's kernels, as gpu.c launches them. Every pointer is to the GPU's memory. */
#pragma once

#include <cuda_runtime_api.h>

#include "convert/encoder/gemm_args.h"
#include "convert/encoder/ldlq.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ldlq_kernel_args {
    ldlq_args s;
    const shape_table *shapes;
    float *errors; /* [m / TILE][n][TILE] scratch */
} ldlq_kernel_args;

typedef struct gemm_kernel_args {
    gemm_args p;
    bool from_zero;
} gemm_kernel_args;

cudaError_t launch_ldlq(cudaStream_t stream, const ldlq_kernel_args *a);
cudaError_t launch_encoder_gemm(cudaStream_t stream, const gemm_kernel_args *a);

#ifdef __cplusplus
}
#endif
