// Makes the inputs of a down or output projection. The grid is (1, row).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"
#include "swiglu.glsl"

void main() {
    uint row = gl_WorkGroupID.y;
    expert_route route = route_of(row);
    prefetch_source(row, route.expert);
    prefetch_su(MATRIX, route.expert, 0);
    swiglu(route.weight);
    store_input(MATRIX, args.inputs, row, 0);
}
