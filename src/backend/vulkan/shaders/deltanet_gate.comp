// The last of DeltaNet's three shaders for long spans: the output's norm and gate, and the convolution's next
// state. The grid's z is a run of DELTA_TOKENS rows.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS(deltanet_args);

const uint SLOTS = 1;

#include "deltanet.glsl"

void main() {
    begin_head();
    uint token = THREAD / QUADS, row = gl_WorkGroupID.z * DELTA_TOKENS + token;
    if (row - token >= span.rows) return;
    vec4 norm = load_vec4(args.norm, lane), z = load_z(min(row, span.rows - 1));
    if (row < span.rows) {
        vec4 o = load_vec4(mixer_out_at(row), lane);
        UNROLLED (i, 4) outputs[token][4 * lane + i] = o[i];
    }
    barrier();
    if (row < span.rows) store_gated(token, row, z, norm);
    if (gl_WorkGroupID.z == 0 && !verifies()) store_conv_state();
}
