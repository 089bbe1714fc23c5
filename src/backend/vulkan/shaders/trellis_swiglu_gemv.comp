// swiglu_rotate.comp and the down or output projection in one. The grid is (block of strips, row).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"
#include "swiglu.glsl"

#include "fused_gemv.glsl"

void main() {
    uint row = gl_WorkGroupID.y;
    warm_codebook();
    expert_route route = route_of(row);
    prefetch_source(row, route.expert);
    begin_gemv(route.expert);
    swiglu(route.weight);
    finish_gemv(row);
}
