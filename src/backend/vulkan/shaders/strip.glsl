// One strip of tiles in a workgroup's registers, with all its loads in flight at once. PIECES in each thread
// cover it.

piece pieces[PIECES];
uvec4 upper[PIECES], lower[PIECES];
uvec4 values[PIECES]; // of the input in hand, at each piece's column

bool has_piece(uint k) {
    return (k * THREADS + THREAD) / 8 < MATRIX.width / 16;
}

uint column_of(uint k) {
    return min((k * THREADS + THREAD) / 8, MATRIX.width / 16 - 1);
}

// A barrier must follow.
void load_strip(block b) {
    UNROLLED (k, PIECES) pieces[k] = load_piece(b, b.first / 16, column_of(k));
    load_book();
}

void decode_strip() {
    UNROLLED (k, PIECES) decode(pieces[k], upper[k], lower[k]);
}

// This thread's part of the sums of rows 2 * (THREAD % 8) and the next.
ivec2 multiply_strip() {
    ivec2 sums = ivec2(0);
    UNROLLED (k, PIECES) {
        int gamma = !has_piece(k) ? 0 : EXPERT ? int(pieces[k].last) : 1;
        sums += gamma * ivec2(dot_row(upper[k], values[k], 0), dot_row(lower[k], values[k], 0));
    }
    return sums;
}
