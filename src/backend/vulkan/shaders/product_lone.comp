// middle.comp and product_few.comp in one, for steps of a row or two, whose time goes to the barriers between
// shaders. A workgroup is (strip, slot), and makes the slot's input for itself while its tiles arrive.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"
#include "middle.glsl"
#include "trellis.glsl"

layout(constant_id = 3) const uint PIECES = 4;

#include "strip.glsl"

shared uint bytes[ROOM];
shared int sums[16];

void main() {
    uint slot = gl_WorkGroupID.y;
    expert_route route = route_of(slot);
    block b = own_block(route.expert, 16);
    expect_middle(slot, route.expert);
    float matrix_scale = load_float(b.at, 0);
    load_strip(b);

    take_middle(route.weight);
    float input_scale = round_input(MATRIX);
    UNROLLED (k, HELD) bytes[quad(k)] = rounded[k];
    if (THREAD < 16) sums[THREAD] = 0;
    barrier();

    UNROLLED (k, PIECES)
        UNROLLED (i, 4) values[k][i] = bytes[4 * column_of(k) + i];
    decode_strip();
    ivec2 part = multiply_strip();
    UNROLLED (r, 2) atomicAdd(sums[THREAD % 8 * 2 + r], part[r]);
    barrier();
    if (THREAD < 16)
        store_float(results_at(b, slot), THREAD, scaled(sums[THREAD], vec2(matrix_scale, input_scale)));
}
