// swiglu_rotate.comp and trellis_gemv.comp in one, for steps of a row or two, whose time goes to the barriers
// between shaders. The grid is (strip, row). Every workgroup makes the row's input for itself, while its
// tiles are on their way from memory.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"
#include "swiglu.glsl"
#include "trellis.glsl"

layout(constant_id = 3) const uint FRAGMENTS = 4;

#include "trellis_gemv.glsl"

shared uint quantized_row[EXCHANGE_QUADS];
shared int sums[16];

void main() {
    uint row = gl_WorkGroupID.y;
    expert_route route = route_of(row);
    output_block b = own_block(route.expert, 16);
    prefetch_source(row, route.expert);
    float matrix_scale = load_float(b.data, 0);
    load_strip(b);
    load_codebook();

    swiglu(route.weight);
    float input_scale = rotate_quantize(MATRIX);
    UNROLLED (k, THREAD_QUADS) quantized_row[quad(k)] = quantized[k];
    if (THREAD < 16) sums[THREAD] = 0;
    barrier();

    UNROLLED (k, FRAGMENTS)
        UNROLLED (i, 4) activations[k][i] = quantized_row[4 * column_of(k) + i];
    decode_strip();
    ivec2 partial = multiply_strip();
    UNROLLED (r, 2) atomicAdd(sums[THREAD % 8 * 2 + r], partial[r]);
    barrier();
    if (THREAD < 16)
        store_float(outputs_at(b, row), THREAD, dequantize(sums[THREAD], vec2(matrix_scale, input_scale)));
}
