/* Every kernel that is written over vector.h. An instruction set's file includes this last, and defines its
 * table. */
#pragma once

#include "backend/cpu/kernels/attention_kernels.h"
#include "backend/cpu/kernels/delta_kernel.h"
#include "backend/cpu/kernels/head_kernel.h"
#include "backend/cpu/kernels/lattice_kernels.h"
#include "backend/cpu/kernels/plain_kernels.h"
#include "backend/cpu/kernels/quantize_kernels.h"

#define FAST_KERNELS(title)                                                                                  \
    {.name = (title),                                                                                        \
     .dot = fast_dot,                                                                                        \
     .gate = fast_gate,                                                                                      \
     .weigh = fast_weigh,                                                                                    \
     .hadamard = fast_hadamard,                                                                              \
     .plain = {[FLOAT_F32] = multiply_f32, [FLOAT_F16] = multiply_f16, [FLOAT_BF16] = multiply_bf16},        \
     .spine = multiply_spine,                                                                                \
     .expert = multiply_expert,                                                                              \
     .head = multiply_head,                                                                                  \
     .quantize = quantize,                                                                                   \
     .quantize_head = quantize_head,                                                                         \
     .unzip = unzip,                                                                                         \
     .cache_number_bytes = sizeof(f16),                                                                      \
     .cache = fast_cache,                                                                                    \
     .attend = fast_attend,                                                                                  \
     .delta_rule = fast_delta_rule}
