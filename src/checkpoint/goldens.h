/* Compares Mach's decoding of a pack with the publisher's own, which some packs carry in goldens/. */
#pragma once

#include "base/error.h"
#include "checkpoint/weights.h"

#define GOLDENS_FILE "goldens/L0_e0_fp32.safetensors"

bool goldens_exist(const char *directory);

/* `w` was opened from `directory`. Sets `*error` to the largest relative error of a matrix, in the Frobenius
 * norm. Fails with MACH_ERR_FORMAT if that is more than rounding explains. */
mach_status goldens_compare(const char *directory, const weights *w, double *error, mach_error *err);
