/* Symmetric absmax quantisation of activations, for the trellis and INT5 matmuls. It is plain C, which the
 * compiler vectorises for each instruction set. */
#pragma once

#include "backend/cpu/kernels/vector.h"

#define MIN_ABSMAX 0x1p-100F /* whose reciprocal is safely finite */

/* The largest magnitude, by its bits, so that a NaN wins and reaches the results through the scale. */
INLINE float absmax_of(const float *x, int n) {
    uint32_t max = 0;
    for (int i = 0; i < n; i++) max = MAX(max, float_to_bits(x[i]) & 0x7FFFFFFF);
    return float_from_bits(max);
}

/* The nearest integer, in the low 16 bits. */
INLINE uint32_t rounded_bits(float x) {
    return float_to_bits(x + 0x1.8p23F);
}

INLINE void quantize_block(const float *restrict x, bool expert, q8_block *restrict out) {
    float absmax = absmax_of(x, BLOCK_COLUMNS), inverse_scale = INT8_MAX / MAX(absmax, MIN_ABSMAX);
    for (int i = 0; i < BLOCK_COLUMNS; i++) out->x[i] = (int8_t)rounded_bits(x[i] * inverse_scale);
    out->scale = MAX(MIN_ABSMAX, absmax) / INT8_MAX;
    q8_block_finish(out, expert);
}

static void quantize_q8(const float *x, int n, bool expert, q8_block *out, int rows) {
    for (; n >= BLOCK_COLUMNS; n -= BLOCK_COLUMNS, x += BLOCK_COLUMNS, out += rows)
        quantize_block(x, expert, out);
    if (n == 0) return;
    float last[BLOCK_COLUMNS] = {0};
    memcpy(last, x, n * sizeof *x);
    quantize_block(last, expert, out);
}

/* Group g's bias will join the sum in lane g % LANES, and so has that lane's shift. */
INLINE void arrange_for_int5(q16_row *row, int groups) {
    float *biases = (float *)(row->groups + groups);
    memset(biases, 0, ROUND_UP((size_t)groups, LANES) * sizeof *biases);
    for (int g = 0; g < groups; g++) {
        const q16_group in_order = row->groups[g];
        int32_t sum = 0;
        for (int i = 0; i < QUANT_GROUP; i++) sum += in_order.x[i];
        biases[g] = (float)sum * (float)-(INT5_ZERO_POINT << int5_shift(g % LANES));
        for (int i = 0; i < QUANT_GROUP; i++) row->groups[g].x[i] = in_order.x[int5_column(i)];
    }
}

static void quantize_q16(const float *x, int n, bool int5, q16_row *out) {
    float absmax = absmax_of(x, n), inverse_scale = INT16_MAX / MAX(absmax, MIN_ABSMAX);
    out->scale = MAX(MIN_ABSMAX, absmax) / INT16_MAX;
    for (q16_group *g = out->groups; g < out->groups + n / QUANT_GROUP; g++, x += QUANT_GROUP)
        for (int i = 0; i < QUANT_GROUP; i++) g->x[i] = (int16_t)rounded_bits(x[i] * inverse_scale);
    if (int5) arrange_for_int5(out, n / QUANT_GROUP);
}
