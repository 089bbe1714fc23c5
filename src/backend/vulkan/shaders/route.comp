// Routes a token, and makes its experts' inputs. The grid is (input of the gate-up matmul, rank of the
// expert, token), or (1, 1, token). Each workgroup ranks the experts for itself. Every row becomes a row
// group of its own, which sort_by_expert.comp may replace.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"
#include "route.glsl"

ACCESSORS(row_group, 4)

void main() {
    uint token = gl_WorkGroupID.z;
    route(token);
    store_routes(token);
    ROLLED (uint rank = gl_WorkGroupID.y; rank < TOP_K; rank += gl_NumWorkGroups.y) {
        uint expert = ranking[rank], row = token * TOP_K + rank;
        prefetch_su(MATRIX, expert, gl_WorkGroupID.x);
        if (gl_WorkGroupID.x == 0 && THREAD == 0)
            store_row_group(args.groups, row, row_group(expert, row, 1));
        store_inputs(MATRIX, args.inputs, row, expert);
    }
}
