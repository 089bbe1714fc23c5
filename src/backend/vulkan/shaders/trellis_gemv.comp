// A trellis matmul for up to GEMV_ROWS rows. A workgroup decodes one strip of tiles, which gives 16 outputs,
// into registers, and multiplies each of its group's rows by it.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "matmul.glsl"
#include "trellis.glsl"

layout(constant_id = 1) const uint FRAGMENTS =
    4; // in each thread; a strip that has more takes several passes

uint first_column = 0; // of the pass
fragment fragments[FRAGMENTS];
uvec4 upper[FRAGMENTS], lower[FRAGMENTS]; // the two rows of each, decoded
uvec4 activations[FRAGMENTS];             // the 16 of the current input row that each one meets

bool has_fragment(uint k) {
    return first_column + (k * THREADS + THREAD) / 8 < MATRIX.in_dim / 16;
}

// The tile that this thread's k-th fragment is in. Past the strip's end, the last.
uint column_of(uint k) {
    return min(first_column + (k * THREADS + THREAD) / 8, MATRIX.in_dim / 16 - 1);
}

void load_strip(output_block b) {
    UNROLLED (k, FRAGMENTS) fragments[k] = load_fragment(b, b.first / 16, column_of(k));
}

void decode_strip() {
    UNROLLED (k, FRAGMENTS) decode(fragments[k], upper[k], lower[k]);
}

// This thread's share of outputs 2 * (THREAD % 8) and the next.
ivec2 multiply_strip() {
    ivec2 sums = ivec2(0);
    UNROLLED (k, FRAGMENTS) {
        int gamma = !has_fragment(k) ? 0 : EXPERT ? int(fragments[k].extra) : 1;
        sums += gamma * ivec2(dot16(upper[k], activations[k], 0), dot16(lower[k], activations[k], 0));
    }
    return sums;
}

const uint PASS_COLUMNS = FRAGMENTS * THREADS / 8;

shared int sums[GEMV_ROWS * 16];

void load_activations(output_block b, uint row) {
    gpu_ptr inputs = input_at(MATRIX, args.inputs, row, b.part);
    UNROLLED (k, FRAGMENTS) activations[k] = load_uvec4(inputs, column_of(k));
}

// The fragments and the first row's activations have been loaded.
void add_pass(output_block b, row_group group) {
    decode_strip();
    for (uint i = 0; i < group.count; i++) {
        ivec2 partial = multiply_strip();
        if (i + 1 < group.count) load_activations(b, row_of(group, i + 1));
        UNROLLED (r, 2) atomicAdd(sums[16 * i + THREAD % 8 * 2 + r], partial[r]);
    }
}

void main() {
    row_group group = own_group(GEMV_ROWS);
    if (group.count == 0) return;
    output_block b = own_block(group.expert, 16);
    uint row = row_of(group, THREAD / 16); // that of the first sum which this thread will store
    load_activations(b, row_of(group, 0));
    vec2 scales = load_scales(b.data, b.part, row);
    load_strip(b);
    load_codebook();
    STRIDED (i, 16 * group.count) sums[i] = 0;
    barrier();

    add_pass(b, group);
    for (first_column = PASS_COLUMNS; first_column < MATRIX.in_dim / 16; first_column += PASS_COLUMNS) {
        load_activations(b, row_of(group, 0));
        load_strip(b);
        add_pass(b, group);
    }
    barrier();

    STRIDED (i, 16 * group.count) {
        if (i != THREAD) {
            row = row_of(group, i / 16);
            scales = load_scales(b.data, b.part, row);
        }
        store_float(outputs_at(b, row), i % 16, dequantize(sums[i], scales));
    }
}
