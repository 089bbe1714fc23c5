// trellis_gemm.comp on cooperative matrices of 8-bit integers, with the same bits. A workgroup computes ROWS
// rows by GEMM_OUTPUTS outputs, and a subgroup has N of the outputs.
//
// Each tile of the experts' code has a gamma, which multiplies its own sums. Where K spans two tiles, zeros
// stand between them, so that a load from `z0` or from the zeros meets only one:
//
//     | z0 | 0 | z1 | z2 | 0 | z3 |
#version 450
#extension GL_GOOGLE_include_directive : require
#include "matrices.glsl"

#include "../matmul.glsl"
#include "../trellis.glsl"

const uint ROWS = EXPERT ? GEMM_ROWS : COOPERATIVE_ROWS;
const uint K_TILES = 4, STRIPS = GEMM_OUTPUTS / 16;
const bool SPACED = EXPERT && K == 32;
const uint STEP = SPACED ? 16 : K; // inputs in one multiplication

// If there are more subgroups than columns of matrices, they take the rows of matrices in turn.
const uint COLUMNS = GEMM_OUTPUTS / N, TURNS = SUBGROUPS / COLUMNS, OWN_MATRICES = ROWS / M / TURNS;

// `operands` has the inputs and then the weights, by row, and in the end STAGED_ROWS of sums at a time.
// Pitches count its 8-byte items, and their padding avoids bank conflicts.
const uint INPUT_PITCH = 10, WEIGHT_PITCH = SPACED ? 14 : 10, SUM_PITCH = GEMM_OUTPUTS / 2 + 4;
const uint STAGED_ROWS = 32, WEIGHTS = ROWS * INPUT_PITCH;
const uint OPERAND_ITEMS = WEIGHTS + GEMM_OUTPUTS * WEIGHT_PITCH, SUM_ITEMS = STAGED_ROWS * SUM_PITCH;
const uint OWN_INPUTS = (ROWS * K_TILES + COOPERATIVE_THREADS - 1) / COOPERATIVE_THREADS;

shared uvec2 operands[OPERAND_ITEMS > SUM_ITEMS ? OPERAND_ITEMS : SUM_ITEMS];
shared ivec4 gammas[STRIPS];
shared uint rows[ROWS];
shared vec2 scales[ROWS];

SUMS(int) sums[OWN_MATRICES];

void put(uint at, uvec4 bytes) {
    operands[at] = bytes.xy;
    operands[at + 1] = bytes.zw;
}

uint own_output() {
    return gl_SubgroupID % COLUMNS * N;
}

uint own_row(uint i) {
    return (i * TURNS + gl_SubgroupID / COLUMNS % TURNS) * M;
}

void multiply(uint row_count) {
    RIGHT(int8_t) weights[16 * K_TILES / STEP];
    UNROLLED (s, 16 * K_TILES / STEP) {
        uint item = SPACED ? s / 2 * 6 + s % 2 * 2 : s * K / 8;
        coopMatLoad(weights[s], operands, WEIGHTS + own_output() * WEIGHT_PITCH + item, WEIGHT_PITCH,
                    COLUMN_MAJOR);
    }
    ivec4 gamma = EXPERT ? gammas[own_output() / 16] : ivec4(1);
    UNROLLED (i, OWN_MATRICES) {
        if (HAS(GROUPS) && own_row(i) >= row_count) break; // experts' groups are seldom full
        LEFT(int8_t) inputs;
        UNROLLED (s, 16 * K_TILES / STEP) {
            if (s * STEP % K == 0)
                coopMatLoad(inputs, operands, own_row(i) * INPUT_PITCH + s * STEP / 8, INPUT_PITCH,
                            ROW_MAJOR);
            if (EXPERT)
                sums[i] += coopMatMulAdd(inputs, weights[s], SUMS(int)(0)) * gamma[s * STEP / 16];
            else
                sums[i] = coopMatMulAdd(inputs, weights[s], sums[i]);
        }
    }
}

void store_outputs(output_block b, uint row_count) {
    const uint MATRICES = STAGED_ROWS / M / TURNS;
    UNROLLED (stage, ROWS / STAGED_ROWS) {
        if (stage * STAGED_ROWS >= row_count) break;
        barrier();
        UNROLLED (i, MATRICES)
            coopMatStore(sums[stage * MATRICES + i], operands, own_row(i) * SUM_PITCH + own_output() / 2,
                         SUM_PITCH, ROW_MAJOR);
        barrier();
        UNROLLED (k, STAGED_ROWS * GEMM_OUTPUTS / 4 / COOPERATIVE_THREADS) {
            uint quad = THREAD % (GEMM_OUTPUTS / 4), staged = (k * THREADS + THREAD) / (GEMM_OUTPUTS / 4);
            uint i = stage * STAGED_ROWS + staged, at = staged * SUM_PITCH + 2 * quad;
            if (i >= row_count || b.first + 4 * quad >= b.out_dim) continue;
            ivec4 sum = ivec4(operands[at], operands[at + 1]);
            vec4 result;
            UNROLLED (j, 4) result[j] = dequantize(sum[j], scales[i]);
            store_vec4(outputs_at(b, rows[i]), quad, result);
        }
    }
}

void main() {
    row_group group = own_group(ROWS);
    if (group.count == 0) return;
    output_block b = own_block(group.expert, GEMM_OUTPUTS);

    // What this thread brings in: a fragment of a tile of one strip, and 16 activations of a row or two.
    uint columns = MATRIX.in_dim / 16, strip = min(b.first / 16 + THREAD / 32, b.out_dim / 16 - 1);
    uint tile_column = THREAD / 8 % K_TILES, input_column = THREAD % K_TILES;
    uint weight_row = WEIGHTS + (THREAD / 32 * 16 + THREAD % 8 * 2) * WEIGHT_PITCH;
    uint weight_item = weight_row + 2 * (SPACED ? tile_column + (tile_column + 1) / 2 : tile_column);
    fragment next_fragment = load_fragment(b, strip, min(tile_column, columns - 1));
    gpu_ptr inputs[OWN_INPUTS];
    uvec4 next_inputs[OWN_INPUTS];
    UNROLLED (k, OWN_INPUTS) {
        inputs[k] = input_at(MATRIX, args.inputs, row_of(group, (k * THREADS + THREAD) / K_TILES), b.part);
        next_inputs[k] = load_uvec4(inputs[k], min(input_column, columns - 1));
    }
    if (THREAD < ROWS) {
        rows[THREAD] = row_of(group, THREAD);
        scales[THREAD] = load_scales(b.data, b.part, row_of(group, THREAD));
    }
    if (SPACED) put(weight_row + tile_column % 2 * WEIGHT_PITCH + tile_column / 2 * 6 + 2, uvec4(0));
    load_codebook();
    barrier();

    UNROLLED (i, OWN_MATRICES) sums[i] = SUMS(int)(0);
    // The experts' look-ups run a pass ahead of the multiplication, and so their fragments two.
    uint ahead = EXPERT ? 2 * K_TILES : K_TILES, gamma = next_fragment.extra;
    expert_steps steps;
    if (EXPERT) {
        steps = look_up(next_fragment);
        next_fragment = load_fragment(b, strip, min(K_TILES + tile_column, columns - 1));
    }
    ROLLED (uint first = 0; first < columns; first += K_TILES) {
        uvec4 upper, lower;
        if (EXPERT)
            expand(steps, upper, lower);
        else
            decode(next_fragment, upper, lower);
        barrier();
        put(weight_item, upper);
        put(weight_item + WEIGHT_PITCH, lower);
        if (EXPERT && THREAD % 8 == 0) gammas[THREAD / 32][tile_column] = int(gamma);
        UNROLLED (k, OWN_INPUTS) {
            uint row = (k * THREADS + THREAD) / K_TILES;
            if (row < ROWS)
                put(row * INPUT_PITCH + 2 * input_column,
                    first + input_column < columns ? next_inputs[k] : uvec4(0));
            next_inputs[k] = load_uvec4(inputs[k], min(first + K_TILES + input_column, columns - 1));
        }
        barrier();
        if (EXPERT) steps = look_up(next_fragment);
        gamma = next_fragment.extra;
        next_fragment = load_fragment(b, strip, min(first + ahead + tile_column, columns - 1));
        multiply(group.count);
    }
    store_outputs(b, group.count);
}
