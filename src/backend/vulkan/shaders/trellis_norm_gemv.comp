// add_norm.comp and the matmuls after it in one: the trellis MATRIX, and the plain side matrix. Either may be
// absent. The grid is (block of strips and then block of the side's outputs, row).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "plain.glsl"
#include "row.glsl"

ARGUMENTS(norm_gemv_args);

#include "add_norm.glsl"
#include "fused_gemv.glsl"

layout(constant_id = 7) const uint SIDE_KIND = 0;
layout(constant_id = 6) const uint SIDE_RUNS = 1; // for each thread

shared float partials[MAX_THREADS];

void project_side(uint first_output, uint row, bool stores) {
    fused_matrix w = fused_matrix(args.side, HIDDEN, args.side_out_dim, 0, SIDE_KIND);
    uint lane = THREAD % 32, runs = HIDDEN / 8, own_output = first_output + THREAD / 32;
    gpu_ptr weights = row_at(w.data, min(own_output, args.side_out_dim - 1), weight_row_bytes(w) / 4);
    vec4 low[SIDE_RUNS], high[SIDE_RUNS];
    UNROLLED (k, SIDE_RUNS) load_weights(w, weights, min(lane + 32 * k, runs - 1), low[k], high[k]);

    add_norm(row, row, stores);
    barrier();
    UNROLLED (k, THREAD_QUADS) exchange[quad(k)] = values[k];
    barrier();
    float partial = 0;
    UNROLLED (k, SIDE_RUNS) {
        uint run = lane + 32 * k;
        if (run < runs)
            partial = dot4(high[k], exchange[2 * run + 1], dot4(low[k], exchange[2 * run], partial));
    }
    partials[THREAD] = partial;
    barrier();
    if (lane > 0 || own_output >= args.side_out_dim) return;
    precise float sum = 0;
    UNROLLED (i, 32) sum += partials[THREAD + i];
    store_float(row_at(args.side_outputs, row, args.side_out_dim), own_output, sum);
}

void main() {
    uint row = gl_WorkGroupID.y, blocks = output_blocks(MATRIX, 16 * STRIPS);
    bool stores = gl_WorkGroupID.x == 0;
    if (SIDE_KIND != 0 && gl_WorkGroupID.x >= blocks) {
        project_side((gl_WorkGroupID.x - blocks) * (THREADS / 32), row, stores);
    } else if (matrix_parts(MATRIX) > 0) {
        warm_codebook();
        begin_gemv(0);
        add_norm(row, row, stores);
        finish_gemv(row);
    }
}
