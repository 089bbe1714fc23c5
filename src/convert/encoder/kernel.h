/* The GPU's sweep, as gpu.c launches it. */
#pragma once

#include <cuda_runtime_api.h>

#include "convert/encoder/sweep.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Every pointer is to the GPU's memory. */
typedef struct sweep_args {
    sweep s;
    const shape_table *shapes;
    float *errors; /* [m / TILE][n][TILE] scratch */
} sweep_args;

cudaError_t launch_sweep(cudaStream_t stream, const sweep_args *a);

#ifdef __cplusplus
}
#endif
