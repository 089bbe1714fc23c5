// Makes the inputs of a sublayer's last product. A workgroup is a slot.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"
#include "middle.glsl"

void main() {
    uint slot = gl_WorkGroupID.y;
    expert_route route = route_of(slot);
    expect_middle(slot, route.expert);
    take_middle(route.weight);
    give_input(MATRIX, args.inputs, slot, 0);
}
