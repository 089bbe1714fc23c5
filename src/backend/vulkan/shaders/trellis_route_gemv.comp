// route.comp and the experts' gate-up in one. The grid is (block of strips, rank of the expert, token).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"
#include "route.glsl"

#include "fused_gemv.glsl"

void main() {
    uint rank = gl_WorkGroupID.y, token = gl_WorkGroupID.z;
    warm_codebook();
    route(token);
    begin_gemv(ranking[rank]);
    store_routes(token);
    finish_gemv(token * TOP_K + rank);
}
