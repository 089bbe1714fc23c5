/* Seeded normal deviates. */
#pragma once

#include <math.h>

#include "base/number.h"

static inline void gaussian_fill(uint64_t seed, float deviation, float *out, size_t count) {
    for (size_t i = 0; i < count; i++) {
        double radius = sqrt(-2 * log((double)random_unit(random_word(seed, 2 * i))));
        out[i] = deviation * (float)(radius * cos(2 * M_PI * random_unit(random_word(seed, 2 * i + 1))));
    }
}
