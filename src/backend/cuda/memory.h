/* Device memory that lives as long as the back end, carved from one allocation.
 *
 * Whatever fills it runs twice: first with no allocation behind it, which only measures, so that a model that
 * is too big is refused before anything is loaded. The first failure is kept and later calls do nothing, so a
 * run of calls needs one check. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#include "backend/cuda/kernels.h"
#include "base/error.h"

typedef struct device_arena {
    uint8_t *base; /* NULL while measuring */
    size_t used;
    mach_status status;
    mach_error *err;
} device_arena;

/* Turns a CUDA result into a status. `action` completes "the GPU could not ...". */
mach_status device_check(cudaError_t result, const char *action, mach_error *err);

/* A queue on the first GPU. The caller destroys its stream. */
mach_status device_queue_open(device_queue *q, mach_error *err);

/* Whether there is memory to write to, and so any point in preparing what to write. */
bool device_filling(const device_arena *a);

void *device_carve(device_arena *a, size_t count, size_t item_size); /* zeroed; NULL while measuring */
void device_write(device_arena *a, const void *to, size_t offset, const void *from, size_t bytes);
void *device_clone(device_arena *a, const void *from, size_t count, size_t item_size); /* NULL for NULL */

/* Zeroed host memory in which to prepare a write; the caller frees it. NULL unless filling. */
void *device_staging(device_arena *a, size_t count, size_t item_size);
