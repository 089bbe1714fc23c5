/* How the persistent kernel's blocks wait for each other. They *post* results in a *mailbox* in global
 * memory, which starts with all bits set. That is a NaN, but not the canonical one, with its sign clear,
 * which is the only NaN that NVIDIA's arithmetic yields. So a word is its own ready flag, and there is no
 * grid-wide barrier. */
#pragma once

#include "backend/cuda/persistent/shared.cuh"

namespace {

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

/* The routed blocks share this, once they have routed: nothing then reads the last launch's mailbox any more.
 */
DEVICE void clear_next_mailbox(const Schedule &s) {
    constexpr int ROW_PIECES = MAILBOX_ROW_BYTES / sizeof(uint4);
    NO_UNROLL for (int i = blockIdx.x * THREADS + threadIdx.x; i < s.args.rows * ROW_PIECES;
                   i += s.up_blocks * THREADS) {
        ((uint4 *)s.args.next_mailbox)[i] = {NOT_POSTED, NOT_POSTED, NOT_POSTED, NOT_POSTED};
    }
}

} // namespace
