/* Rounding activations to the integers that the lattice and head kernels read. It is plain C, which the
 * compiler vectorises for each instruction set. */
#pragma once

#include "backend/cpu/kernels/vector.h"

#define SMALLEST_PEAK 0x1p-100F /* whose reciprocal is safely finite */

/* The largest magnitude, by its bits, so that a NaN wins and reaches the results through the scale. */
INLINE float largest_magnitude(const float *x, int n) {
    uint32_t largest = 0;
    for (int i = 0; i < n; i++) largest = MAX(largest, float_to_bits(x[i]) & 0x7FFFFFFF);
    return float_from_bits(largest);
}

/* The nearest integer, in the low 16 bits. */
INLINE uint32_t rounded_bits(float x) {
    return float_to_bits(x + 0x1.8p23F);
}

INLINE void quantize_block(const float *restrict x, bool expert, input_block *restrict out) {
    float peak = largest_magnitude(x, BLOCK_COLUMNS), steps = INT8_MAX / MAX(peak, SMALLEST_PEAK);
    for (int i = 0; i < BLOCK_COLUMNS; i++) out->x[i] = (int8_t)rounded_bits(x[i] * steps);
    out->scale = MAX(SMALLEST_PEAK, peak) / INT8_MAX;
    block_finish(out, expert);
}

static void quantize(const float *x, int n, bool expert, input_block *out, int rows) {
    for (; n >= BLOCK_COLUMNS; n -= BLOCK_COLUMNS, x += BLOCK_COLUMNS, out += rows)
        quantize_block(x, expert, out);
    if (n == 0) return;
    float last[BLOCK_COLUMNS] = {0};
    memcpy(last, x, n * sizeof *x);
    quantize_block(last, expert, out);
}

static void quantize_head(const float *x, int n, head_input *out) {
    float peak = largest_magnitude(x, n), steps = INT16_MAX / MAX(peak, SMALLEST_PEAK);
    out->scale = MAX(SMALLEST_PEAK, peak) / INT16_MAX;
    for (head_group *g = out->groups; g < out->groups + n / QUANT_GROUP; g++, x += QUANT_GROUP)
        for (int i = 0; i < QUANT_GROUP; i++) g->x[i] = (int16_t)rounded_bits(x[i] * steps);
}
