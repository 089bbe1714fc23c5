// Rotates a coded product's results back, in place. A workgroup is (member, slot).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"

ACCESSORS(expert_route, 4)
ARGUMENTS(leave_args);

void main() {
    uint member = gl_WorkGroupID.x, slot = gl_WorkGroupID.y;
    uint expert = args.routes != 0 ? load_expert_route(args.routes, slot).expert : 0;
    expect_results(0, MATRIX, args.results, slot, expert, member);
    take_results(0, MATRIX, member);
    address results = row_at(args.results, slot, bundle_height(MATRIX));
    store_row(results + 4 * member_start(MATRIX, member), member_height(MATRIX, member));
}
