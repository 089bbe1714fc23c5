// The middle of an MLP: SiLU(gate) * up becomes the input of `down`. An expert's weight goes in here too,
// since `down` is linear. A workgroup is a slot.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"

ACCESSORS(expert_route, 4)
ARGUMENTS(activate_args);

void main() {
    uint slot = gl_WorkGroupID.x;
    expert_route route = expert_route(0, 1);
    if (args.routes != 0) route = load_expert_route(args.routes, slot);
    if (args.gates != 0) route.weight = sigmoid(load_float(args.gates, slot * args.gate_stride));
    expect_input(args.next, route.expert, 0);

    vec4 gate[HELD];
    take_results(args.last, args.results, slot, route.expert, 0);
    UNROLLED(k, HELD) gate[k] = row[k] * sigmoid(row[k]) * route.weight;
    take_results(args.last, args.results, slot, route.expert, 1);
    UNROLLED(k, HELD) row[k] *= gate[k];
    give_input(args.next, args.inputs, slot, 0);
}
