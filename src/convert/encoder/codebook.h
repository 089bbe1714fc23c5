/* The codebooks that `mach convert` writes. */
#pragma once

#include <stdbool.h>

#include "convert/encoder/shapes.h"

/* Each value of the spine's is this times an integer from -32 to 31, which FP16 holds exactly. */
#define CODEBOOK_UNIT (7.0F / 64)

/* As out[SPINE_ENTRIES][SPINE_WIDTH], for weights of unit variance. */
void codebook_values(float *out);

/* Whether a pack's spine has that codebook, which tells that `mach convert` wrote it. */
bool codebook_is_converters(const codebook *spine);

/* The experts', likewise for unit variance. */
void codebook_shapes(shape_table *out);
