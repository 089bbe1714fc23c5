/* Over the CUDA runtime: its errors as Mach's, and its streams. */
#pragma once

#include "backend/cuda/kernels.h"
#include "base/error.h"

/* Turns a CUDA result into a status. `action` completes "the GPU could not ...". */
mach_status device_check(cudaError_t result, const char *action, mach_err *err);

/* A queue on the first GPU. The caller destroys its stream. */
mach_status device_queue_open(device_queue *q, mach_err *err);
mach_status device_event_open(cudaEvent_t *event, mach_err *err);

/* Waits for the stream. `enqueued` is how its last calls went, which matters if the work itself did not fail.
 */
mach_status device_queue_wait(const device_queue *q, cudaError_t enqueued, const char *action, mach_err *err);
