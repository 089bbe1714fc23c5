/* Over the CUDA runtime: its errors as Mach's, and its streams. */
#include "backend/cuda/runtime.h"

#include "base/number.h"

/* Code for Ampere and Ada keeps to the least that they offer, so it runs the same way on any later GPU. */
enum { ADA_SHARED_LIMIT = 99 << 10 };

mach_status device_check(cudaError_t result, const char *action, mach_err *err) {
    if (result == cudaSuccess) return MACH_OK;
    if (result != cudaErrorMemoryAllocation)
        return FAIL(err, MACH_ERR_DEVICE, "the GPU could not %s: %s", action, cudaGetErrorString(result));
    cudaGetLastError(); /* or the next step would take this failure for its own */
    return FAIL(err, MACH_ERR_MEMORY, "the GPU has too little memory to %s; close other programs that use it",
                action);
}

mach_status device_queue_open(device_queue *q, mach_err *err) {
    struct cudaDeviceProp gpu;
    int mps;
    TRY(device_check(cudaGetDeviceProperties(&gpu, 0), "start", err));
    TRY(device_check(cudaDeviceGetAttribute(&mps, cudaDevAttrMpsEnabled, 0), "start", err));
    *q = (device_queue){.sm_count = gpu.multiProcessorCount,
                        .shared_limit = (int)gpu.sharedMemPerBlockOptin,
                        .l2_bytes = gpu.l2CacheSize,
                        .pdl = kernels_architecture() >= 90,
                        .mps = mps};
    if (!q->pdl) q->shared_limit = MIN(q->shared_limit, ADA_SHARED_LIMIT);
    return device_check(cudaStreamCreateWithFlags(&q->stream, cudaStreamNonBlocking), "start", err);
}

mach_status device_event_open(cudaEvent_t *event, mach_err *err) {
    return device_check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "start", err);
}

mach_status device_queue_wait(const device_queue *q, cudaError_t enqueued, const char *action,
                              mach_err *err) {
    const cudaError_t ran = cudaStreamSynchronize(q->stream);
    return device_check(ran == cudaSuccess ? enqueued : ran, action, err);
}
