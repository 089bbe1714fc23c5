// Unrotates a trellis matmul's outputs, in place. The grid is (part, row).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"

ACCESSORS(expert_route, 4)
ARGUMENTS(unrotate_args);

void main() {
    uint part = gl_WorkGroupID.x, row = gl_WorkGroupID.y;
    uint expert = HAS(ROUTES) ? load_expert_route(args.routes, row).expert : 0;
    prefetch_output(0, MATRIX, args.outputs, row, expert, part);
    unrotate(0, MATRIX, part);
    gpu_ptr outputs = row_at(args.outputs, row, matrix_out_dim(MATRIX));
    store_row(outputs + 4 * part_start(MATRIX, part), part_out_dim(MATRIX, part));
}
