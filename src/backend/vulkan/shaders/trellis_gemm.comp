// A trellis matmul for many rows. A workgroup of 256 computes GEMM_ROWS rows by GEMM_OUTPUTS outputs. It
// decodes K_TILES columns of tiles at a time into workgroup memory, and loads the next while it multiplies. A
// team of 32 threads has eight of the rows, and each of its threads four of their outputs.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "matmul.glsl"
#include "trellis.glsl"

const uint K_TILES = 4, STRIPS = GEMM_OUTPUTS / 16, THREAD_OUTPUTS = 4, THREAD_ROWS = 8;

// An item is 16 8-bit integers. The padding avoids bank conflicts.
shared uvec4 weights[K_TILES][GEMM_OUTPUTS + 1];
shared uvec4 activations[K_TILES][GEMM_ROWS + 2];
shared int gammas[K_TILES][STRIPS];

void main() {
    row_group group = own_group(GEMM_ROWS);
    if (group.count == 0) return;
    output_block b = own_block(group.expert, GEMM_OUTPUTS);
    uint columns = MATRIX.in_dim / 16, lane = THREAD % 32, team = THREAD / 32;

    // What this thread brings in: a fragment of a tile of its team's strip, and 16 activations of one row.
    uint strip = min(b.first / 16 + team, b.out_dim / 16 - 1);
    uint tile_column = lane / 8, input_column = THREAD % K_TILES;
    gpu_ptr inputs = input_at(MATRIX, args.inputs, row_of(group, THREAD / K_TILES), b.part);
    fragment next_fragment = load_fragment(b, strip, min(tile_column, columns - 1));
    uvec4 next_input = load_uvec4(inputs, min(input_column, columns - 1));
    load_codebook();

    ivec4 sums[THREAD_ROWS];
    UNROLLED (i, THREAD_ROWS) sums[i] = ivec4(0);
    for (uint first = 0; first < columns; first += K_TILES) {
        barrier();
        uvec4 upper, lower;
        decode(next_fragment, upper, lower);
        weights[tile_column][16 * team + lane % 8 * 2] = upper;
        weights[tile_column][16 * team + lane % 8 * 2 + 1] = lower;
        if (EXPERT && lane % 8 == 0) gammas[tile_column][team] = int(next_fragment.extra);
        activations[input_column][THREAD / K_TILES] = first + input_column < columns ? next_input : uvec4(0);
        next_fragment = load_fragment(b, strip, min(first + K_TILES + tile_column, columns - 1));
        next_input = load_uvec4(inputs, min(first + K_TILES + input_column, columns - 1));
        barrier();

        uint own_columns = team * THREAD_ROWS < group.count ? K_TILES : 0; // a team without rows only decodes
        for (uint column = 0; column < own_columns; column++) {
            uvec4 w[THREAD_OUTPUTS];
            ivec4 gamma;
            UNROLLED (r, THREAD_OUTPUTS) {
                w[r] = weights[column][32 * r + lane];
                gamma[r] = EXPERT ? gammas[column][2 * r + lane / 16] : 1;
            }
            UNROLLED (i, THREAD_ROWS) {
                uvec4 x = activations[column][team * THREAD_ROWS + i];
                UNROLLED (r, THREAD_OUTPUTS) {
                    sums[i][r] =
                        EXPERT ? sums[i][r] + gamma[r] * dot16(w[r], x, 0) : dot16(w[r], x, sums[i][r]);
                }
            }
        }
    }

    UNROLLED (i, THREAD_ROWS) {
        uint row = row_of(group, team * THREAD_ROWS + i);
        vec2 scales = load_scales(b.data, b.part, row);
        UNROLLED (r, THREAD_OUTPUTS) {
            if (team * THREAD_ROWS + i < group.count && b.first + 32 * r + lane < b.out_dim)
                store_float(outputs_at(b, row), 32 * r + lane, dequantize(sums[i][r], scales));
        }
    }
}
