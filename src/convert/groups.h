/* Codes QUANT_GROUP weights under one scale: the head's and the embedding's forms. Weights lie within
 * +-MAX_WEIGHT. */
#pragma once

#include "checkpoint/weights.h"

enum { INT5_GROUP_BYTES = QUANT_GROUP * 5 / 8, INT4_GROUP_BYTES = QUANT_GROUP / 2 };

/* Seeks the least sum of importance[j] times the squared error of x[j]. Importance is positive, and at
 * most 1. */
void group_encode_int5(const float *x, const float *importance, uint8_t *codes, f16 *scale);

/* Seeks the least squared error. */
void group_encode_int4(const float *x, uint8_t *codes, f16 *low, f16 *high);
