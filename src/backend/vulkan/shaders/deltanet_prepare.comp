// The first of DeltaNet's three shaders for long spans: all that comes before the recurrence. The grid's z is
// a run of DELTA_TOKENS rows.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS(deltanet_args);

const uint SLOTS = DELTA_TOKENS;

#include "deltanet.glsl"

void main() {
    begin_head();
    uint token = THREAD / QUADS, first = gl_WorkGroupID.z * DELTA_TOKENS;
    if (first >= span.rows) return;
    uint count = min(DELTA_TOKENS, span.rows - first);
    vec4 gates = vec4(0);
    if (token < count) gates = prepare(token, first + token);
    barrier();
    if (token < count) set_factors(token, gates);
    barrier();
    STRIDED (i, count * PREPARED_QUADS) store_vec4(prepared_at(first), i, prepared[i]);
}
