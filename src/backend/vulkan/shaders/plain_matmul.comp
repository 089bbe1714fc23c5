// A matmul with any matrix but a trellis one. A team computes ROWS rows by OUTPUTS outputs.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "matmul.glsl"
#include "plain.glsl"

layout(constant_id = 1) const uint OUTPUTS = 1;
layout(constant_id = 2) const uint ROWS = 1;
layout(constant_id = 3) const uint RUNS_IN_FLIGHT = 1; // whose loads a thread issues together
layout(constant_id = 4) const uint PARTIALS = 1;       // PLAIN_TEAMS * OUTPUTS * ROWS * PITCH

const uint PITCH = 33; // a team's 32 sums, padded against bank conflicts

shared float partials[PARTIALS];

void main() {
    row_group group = own_group(ROWS);
    if (group.count == 0) return;
    uint lane = THREAD % 32, team = THREAD / 32, out_dim = matrix_out_dim(MATRIX), runs = MATRIX.in_dim / 8;
    uint first_output = gl_WorkGroupID.x * PLAIN_TEAMS * OUTPUTS;

    gpu_ptr weights[OUTPUTS], inputs[ROWS];
    float sums[ROWS][OUTPUTS];
    UNROLLED (r, OUTPUTS) {
        uint weight_row = group.expert * out_dim + min(first_output + team * OUTPUTS + r, out_dim - 1);
        weights[r] = row_at(MATRIX.data, weight_row, weight_row_bytes(MATRIX) / 4);
    }
    UNROLLED (i, ROWS) {
        inputs[i] = row_at(args.inputs, row_of(group, i), MATRIX.in_dim);
        UNROLLED (r, OUTPUTS) sums[i][r] = 0;
    }

    for (uint first = lane; first < runs; first += 32 * RUNS_IN_FLIGHT) {
        UNROLLED (k, RUNS_IN_FLIGHT) {
            uint run = min(first + 32 * k, runs - 1);
            vec4 low[OUTPUTS], high[OUTPUTS];
            UNROLLED (r, OUTPUTS) load_weights(MATRIX, weights[r], run, low[r], high[r]);
            UNROLLED (i, ROWS) {
                vec4 x = load_vec4(inputs[i], 2 * run), y = load_vec4(inputs[i], 2 * run + 1);
                UNROLLED (r, OUTPUTS) {
                    float sum = dot4(high[r], y, dot4(low[r], x, sums[i][r]));
                    sums[i][r] = k == 0 || first + 32 * k < runs ? sum : sums[i][r];
                }
            }
        }
    }

    // Each of the first threads adds up one output of one row.
    UNROLLED (i, ROWS)
        UNROLLED (r, OUTPUTS) partials[((i * PLAIN_TEAMS + team) * OUTPUTS + r) * PITCH + lane] = sums[i][r];
    barrier();
    uint i = THREAD / (PLAIN_TEAMS * OUTPUTS), column = first_output + THREAD % (PLAIN_TEAMS * OUTPUTS);
    if (i >= group.count || column >= out_dim) return;
    precise float sum = args.bias != 0 ? load_float(args.bias, column) : 0;
    for (uint k = 0; k < 32; k++) sum += partials[THREAD * PITCH + k];
    if (args.scatter != 0) column = load_uint(args.scatter, column);
    if (column < args.out_stride)
        store_float(row_at(args.outputs, row_of(group, i), args.out_stride), column, sum);
}
