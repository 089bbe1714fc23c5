/* How blocks wait for each other, in the persistent kernel and between it and the mixers. They *post* results
 * in a *mailbox* in global memory, which starts with all bits set. That is a NaN, but not the canonical one,
 * with its sign clear, which is the only NaN that NVIDIA's arithmetic yields. So a word is its own ready
 * flag, and there is no grid-wide barrier. */
#pragma once

#include "backend/cuda/slice.cuh"

constexpr uint32_t NOT_POSTED = ~0U;
constexpr int MAX_POLLS = 1 << 24; /* some seconds' worth, before the kernel traps */

DEVICE bool is_missing(uint4 piece) {
    return max(max(piece.x, piece.y), max(piece.z, piece.w)) == NOT_POSTED;
}

/* Polls until the warp has all its pieces. A NULL source gives zeros. */
template <int PIECES> DEVICE void receive(uint4 (&pieces)[PIECES], const uint4 *const (&sources)[PIECES]) {
    UNROLL for (int i = 0; i < PIECES; i++) pieces[i] = {sources[i] ? NOT_POSTED : 0};
    NO_UNROLL for (int polls = 0;; polls++) {
        bool waiting = false;
        UNROLL for (int i = 0; i < PIECES; i++) {
            if (is_missing(pieces[i])) pieces[i] = load_relaxed(sources[i]);
        }
        UNROLL for (uint4 piece : pieces) waiting |= is_missing(piece);
        if (!__ballot_sync(ALL_LANES, waiting)) return;
        if (polls == MAX_POLLS) __trap();
        spin_yield();
    }
}

DEVICE uint4 receive(const uint4 *source) {
    uint4 piece[1];
    receive(piece, {source});
    return piece[0];
}

DEVICE void post_if(bool wanted, uint4 *to, uint4 piece) {
    if (wanted) store_relaxed(to, piece);
}

/* `to` may be NULL. */
DEVICE void post(uint4 *to, uint4 piece) {
    post_if(to != nullptr, to, piece);
}

DEVICE void post(uint4 *to, float scale) {
    const uint32_t bits = float_to_bits(scale);
    store_relaxed(to, uint4{bits, bits, bits, bits});
}

/* Polls until a warp's FP32 pieces are there. */
DEVICE Piece receive_piece(const float *vector, int length, int piece) {
    const uint4 *const source = piece * PIECE < length ? (const uint4 *)vector + piece * 2 : nullptr;
    uint4 words[2];
    receive(words, {source, source ? source + 1 : nullptr});
    return Piece::from_words(words[0], words[1]);
}
