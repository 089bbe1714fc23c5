// A coded product with many inputs. A workgroup of 256 decodes MANY_HEIGHT rows into workgroup memory, four
// tiles across at a time, and each thread multiplies four rows by eight inputs.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "product.glsl"
#include "trellis.glsl"

const uint ACROSS = 4, STRIPS = MANY_HEIGHT / 16, OWN_ROWS = 4, OWN_INPUTS = 8;

shared uvec4 weights[ACROSS][MANY_HEIGHT + 1],
    values[ACROSS][MANY_INPUTS + 2]; // padded against bank conflicts
shared int gammas[ACROSS][STRIPS];

void main() {
    product_job job = own_job(MANY_INPUTS);
    if (job.count == 0) return;
    block b = own_block(job.expert, MANY_HEIGHT);
    uint columns = MATRIX.width / 16, lane = THREAD % 32, team = THREAD / 32;

    // What this thread brings in: a piece of a tile of its team's strip, and sixteen values of an input.
    uint strip = min(b.first / 16 + team, b.height / 16 - 1), tile_column = lane / 8,
         value_column = THREAD % ACROSS;
    address inputs = input_at(MATRIX, args.inputs, slot_of(job, THREAD / ACROSS), b.member);
    piece next_piece = load_piece(b, strip, min(tile_column, columns - 1));
    uvec4 next_values = load_uvec4(inputs, min(value_column, columns - 1));
    load_book();

    ivec4 sums[OWN_INPUTS];
    UNROLLED (i, OWN_INPUTS) sums[i] = ivec4(0);
    for (uint first = 0; first < columns; first += ACROSS) {
        barrier();
        uvec4 upper, lower;
        decode(next_piece, upper, lower);
        weights[tile_column][16 * team + lane % 8 * 2] = upper;
        weights[tile_column][16 * team + lane % 8 * 2 + 1] = lower;
        if (EXPERT && lane % 8 == 0) gammas[tile_column][team] = int(next_piece.last);
        values[value_column][THREAD / ACROSS] = first + value_column < columns ? next_values : uvec4(0);
        next_piece = load_piece(b, strip, min(first + ACROSS + tile_column, columns - 1));
        next_values = load_uvec4(inputs, min(first + ACROSS + value_column, columns - 1));
        barrier();

        uint busy = team * OWN_INPUTS < job.count ? ACROSS : 0;
        for (uint column = 0; column < busy; column++) {
            uvec4 w[OWN_ROWS];
            ivec4 gamma;
            UNROLLED (r, OWN_ROWS) {
                w[r] = weights[column][32 * r + lane];
                gamma[r] = EXPERT ? gammas[column][2 * r + lane / 16] : 1;
            }
            UNROLLED (i, OWN_INPUTS) {
                uvec4 x = values[column][team * OWN_INPUTS + i];
                UNROLLED (r, OWN_ROWS) {
                    sums[i][r] =
                        EXPERT ? sums[i][r] + gamma[r] * dot_row(w[r], x, 0) : dot_row(w[r], x, sums[i][r]);
                }
            }
        }
    }

    UNROLLED (i, OWN_INPUTS) {
        uint slot = slot_of(job, team * OWN_INPUTS + i);
        vec2 scales = load_scales(b, slot);
        UNROLLED (r, OWN_ROWS) {
            if (team * OWN_INPUTS + i < job.count && b.first + 32 * r + lane < b.height)
                store_float(results_at(b, slot), 32 * r + lane, scaled(sums[i][r], scales));
        }
    }
}
