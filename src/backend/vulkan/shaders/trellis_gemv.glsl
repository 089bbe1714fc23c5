// One strip of tiles in a workgroup's registers, with all its loads in flight at once. The shader defines
// FRAGMENTS, how many each thread holds. A strip that has more takes several passes.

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
