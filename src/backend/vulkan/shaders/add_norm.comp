// Adds what is pending to the residual, applies RMSNorm, and makes the next matmul's inputs. The grid is
// (input of that matmul, row), or (1, row). A row's workgroups each compute the sum for themselves.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"

ARGUMENTS(add_norm_args);

#include "add_norm.glsl"

void main() {
    uint part = gl_WorkGroupID.x, row = gl_WorkGroupID.y;
    prefetch_su(MATRIX, 0, part);
    add_norm(HAS(GATHER) ? load_uint(args.gather, row) : row, row, part == 0);
    if (matrix_parts(MATRIX) > 0) store_inputs(MATRIX, args.inputs, row, 0);
}
