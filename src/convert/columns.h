/* What the encoders know of a matrix before they code it. */
#pragma once

#include "base/pool.h"
#include "checkpoint/weights.h"

/* Scales are stored as FP16, so no weight may pass this. */
enum { MAX_WEIGHT = 60000 };

#define NOT_FINITE "tensor %.200s holds a NaN or an infinity; download or export the model again"

/* Fills power[w->cols] with each column's mean square. A weight that is not finite or passes MAX_WEIGHT is
 * refused under `name`. The result does not depend on the pool's size. */
mach_status columns_measure(pool *threads, const matrix *w, const char *name, float *power, mach_error *err);
