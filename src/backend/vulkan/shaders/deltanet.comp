// DeltaNet for short spans. A workgroup of 256 has a whole head, and a thread a quarter of two of its
// columns.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS(deltanet_args);

const uint SLOTS = DELTA_TOKENS;

#include "deltanet.glsl"

void main() {
    begin_head();
    uint token = THREAD / QUADS;
    vec4 norm = load_vec4(args.norm, lane);
    state_column columns[2];
    UNROLLED (c, 2) columns[c] = load_column(c * DELTA_DIM / 2 + THREAD / 4);

    for (uint done = 0; done < span.rows; done += DELTA_TOKENS) {
        uint count = min(DELTA_TOKENS, span.rows - done), row = done + token;
        bool has_output = token < count && args.mixer_out != 0;
        vec4 z = vec4(0), gates = vec4(0);
        if (has_output) z = load_z(row);
        if (token < count) gates = prepare(token, row);
        barrier();
        if (token < count) set_factors(token, gates);
        barrier();
        ROLLED (uint t = 0; t < count; t++) {
            vec2 o;
            UNROLLED (c, 2) o[c] = delta_rule(t, columns[c]);
            if (THREAD % 4 == 0)
                UNROLLED (c, 2) outputs[t][columns[c].index] = o[c];
        }
        barrier();
        if (has_output) store_gated(token, row, z, norm);
    }
    if (verifies()) return;
    store_conv_state();
    UNROLLED (c, 2) store_column(columns[c]);
}
