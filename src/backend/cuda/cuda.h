/* The CUDA back end, for Ampere and later. Present when MACH_CUDA is defined. */
#pragma once

#include "backend/backend.h"

/* Fails with MACH_ERR_NOT_FOUND, and the reason, if there is no driver or no GPU that is new enough. */
mach_status cuda_probe(size_t *memory_free, mach_error *err);

/* As backend_measure. `options` has its defaults filled in. */
mach_status cuda_open(const weights *w, const backend_options *options, backend **out, mach_error *err);
