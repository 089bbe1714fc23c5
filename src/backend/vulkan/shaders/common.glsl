// What every shader starts with: the workgroup, the shapes of its matrices, and memory by address.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_shuffle : require

#define gpu_ptr uint64_t
#define GPU_STRUCT(name) struct name
#define GPU_INLINE
#include "backend/gpu/repacked.h"
#include "backend/gpu/kernel_args.h"
#include "launch.h"

layout(local_size_x_id = 0) in;
layout(constant_id = 17) const uint SUBGROUP = 8; // its minimum size; gl_SubgroupSize may overstate it
layout(constant_id = 16) const uint OPTIONS = 0;

#define HAS(option) ((OPTIONS & HAS_##option) != 0)
#define THREADS gl_WorkGroupSize.x
#define THREAD gl_LocalInvocationID.x
// clang-format off
#define ARGUMENTS(type) layout(push_constant) uniform Arguments { type args; }
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)
#define HALVING(s, first) [[unroll]] for (uint s = (first); s > 0; s /= 2)
// A decoding step runs each shader once, from a cold instruction cache, so short code matters more than few jumps.
#define ROLLED [[dont_unroll]] for
#define STRIDED(i, count) ROLLED (uint i = THREAD; i < (count); i += THREADS)

// MATRIX is args.w and PREVIOUS is args.previous, with their shapes as specialization constants, so that the
// compiler works out every offset.
layout(constant_id = 8) const uint MATRIX_IN_DIM = 16;
layout(constant_id = 9) const uint MATRIX_FIRST_OUT = 16;
layout(constant_id = 10) const uint MATRIX_OTHER_OUT = 16;
layout(constant_id = 11) const uint MATRIX_KIND = 0;
layout(constant_id = 12) const uint PREVIOUS_IN_DIM = 16;
layout(constant_id = 13) const uint PREVIOUS_FIRST_OUT = 16;
layout(constant_id = 14) const uint PREVIOUS_OTHER_OUT = 16;
layout(constant_id = 15) const uint PREVIOUS_KIND = 0;
#define MATRIX fused_matrix(args.w.data, MATRIX_IN_DIM, MATRIX_FIRST_OUT, MATRIX_OTHER_OUT, MATRIX_KIND)
#define PREVIOUS \
    fused_matrix(args.previous.data, PREVIOUS_IN_DIM, PREVIOUS_FIRST_OUT, PREVIOUS_OTHER_OUT, PREVIOUS_KIND)

// Defines load_TYPE(base, index) and store_TYPE(base, index, value).
#define ACCESSORS(type, alignment) \
    layout(buffer_reference, buffer_reference_align = alignment) readonly buffer In_##type { type at[]; }; \
    layout(buffer_reference, buffer_reference_align = alignment) buffer Out_##type { type at[]; }; \
    type load_##type(gpu_ptr base, uint index) { return In_##type(base).at[index]; } \
    void store_##type(gpu_ptr base, uint index, type value) { Out_##type(base).at[index] = value; }

// clang-format on

ACCESSORS(float, 4)
ACCESSORS(uint, 4)
ACCESSORS(uvec2, 8)
ACCESSORS(vec4, 16)
ACCESSORS(uvec4, 16)

// The stride counts 32-bit words.
gpu_ptr row_at(gpu_ptr base, uint row, uint stride) {
    return base + gpu_ptr(row) * gpu_ptr(4 * stride);
}

vec4 unpack_halves(uvec2 bits) {
    return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y));
}

uvec2 pack_halves(vec4 x) {
    return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}

// Bits that order as the numbers do, with -0 and +0 alike, so that integer atomics can take a maximum.
uint ordered_bits(float x) {
    uint bits = floatBitsToUint(x);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float ordered_value(uint bits) {
    return uintBitsToFloat(bits >= 0x80000000u ? bits & 0x7FFFFFFFu : ~bits);
}

float sigmoid(float x) {
    return 1 / (1 + exp(min(-x, 80)));
}

vec4 sigmoid(vec4 x) {
    return 1 / (1 + exp(min(-x, 80)));
}

// `precise`, here and elsewhere, stops the driver from reordering a sum, which would break batch invariance.
float sum_of(vec4 x) {
    precise float sum = (x.x + x.y) + (x.z + x.w);
    return sum;
}

// Fused and unfused shaders must get the same bits, so no compiler may regroup these multiplications.
vec4 times(vec4 a, vec4 b) {
    precise vec4 product = a * b;
    return product;
}

gpu_ptr trellis_part_at(fused_matrix w, uint expert, uint part) {
    uint first = trellis_part_bytes(w, w.first_out_dim), other = trellis_part_bytes(w, w.other_out_dim);
    uint start = part == 0 ? 0 : first + (part - 1) * other;
    return w.data + gpu_ptr(expert) * gpu_ptr(first + (matrix_parts(w) - 1) * other) + start;
}

gpu_ptr input_at(fused_matrix w, gpu_ptr inputs, uint row, uint part) {
    return inputs + gpu_ptr(row * input_count(w) + part) * gpu_ptr(input_bytes(w));
}
