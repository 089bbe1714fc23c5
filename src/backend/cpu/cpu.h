/* The two back ends that run on the processor: `reference` and `cpu`. They differ only in their kernels. */
#pragma once

#include "backend/backend.h"

/* `options` has its defaults filled in. */
mach_status cpu_open(const weights *w, const backend_options *options, backend **out, mach_error *err);
