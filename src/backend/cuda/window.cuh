/* The gated delta rule on tensor cores, a window of 16 positions at a time.
 *
 * With S the state at the window's start, and d(i, j) the decay from after row j to after row i:
 *
 *     u(i) = beta(i) (v(i) - d(i) S k(i) - sum over j < i of d(i, j) k(i).k(j) u(j))
 *     o(i) = d(i) S q(i) + sum over j <= i of d(i, j) q(i).k(j) u(j)
 *     S'   = d(15) S + sum over j of d(15, j) u(j) k(j)'
 *
 * Windows start at multiples of 16, and a row's result does not depend on later rows, which may be zeros. So
 * decoding, which runs the window so far at every step, gets the very bits of prefill. */
#pragma once

#include "backend/cuda/slice.cuh"

constexpr int HEAD_PIECES = STATE_KEYS / PIECE;

/* One head's inputs. A row's pieces are permuted by row % 8. */
struct Window {
    uint4 q[WINDOW][HEAD_PIECES], k[WINDOW][HEAD_PIECES], v[WINDOW][HEAD_PIECES];
    float4 rates[WINDOW]; /* the logarithm of the decay, beta, and padding */
};

/* Rows 0-7 and 8-15 of piece 2i, then of piece 2i + 1. */
DEVICE const uint4 *
window_pieces(const uint4 (&rows)[WINDOW][HEAD_PIECES], int i) {
    const int lane = lane_index();
    return &rows[lane % WINDOW][(i * 2 + lane / WINDOW) ^ lane % 8];
}

/* A 16 x 16 result of `mma`: element e of a lane is in row(e) and column(e). */
struct Square {
    float halves[2][4] = {};

    DEVICE static int row(int e) {
        return lane_index() / 4 + e / 2 % 2 * 8;
    }
    DEVICE static int column(int e) {
        return e / 4 * 8 + lane_index() % 4 * 2 + e % 2;
    }
    DEVICE float &operator[](int e) {
        return halves[e / 4][e % 4];
    }
    /* += a b', where both are in the layout of `operand`. */
    DEVICE void add_product(uint4 a, uint4 b) {
        mma(halves[0], a, b.x, b.z);
        mma(halves[1], a, b.y, b.w);
    }
    DEVICE uint4 operand() const {
        return {pair_from_floats(halves[0][0], halves[0][1]), pair_from_floats(halves[0][2], halves[0][3]),
                pair_from_floats(halves[1][0], halves[1][1]), pair_from_floats(halves[1][2], halves[1][3])};
    }
};

/* How a window's rows act on each other. It does not depend on the state, so one warp works it out ahead. */
struct Coupling {
    uint4 solve[WARP], attend[WARP];       /* operands: u from its first two terms, and o from u */
    float so_far[WINDOW], to_come[WINDOW]; /* d(i), and d(15, i) */
    alignas(16) float lower[WINDOW][WINDOW + 4];

    DEVICE void derive(const Window &w) {
        const int lane = lane_index(), own = lane % WINDOW;
        Square kk, qk;
        UNROLL for (int i = 0; i < HEAD_PIECES / 2; i++) {
            const uint4 k = load_matrices(window_pieces(w.k, i));
            kk.add_product(k, k);
            qk.add_product(load_matrices(window_pieces(w.q, i)), k);
        }

        float logarithm = w.rates[own].x;
        UNROLL for (int distance = 1; distance < WINDOW; distance *= 2) {
            const float earlier = __shfl_up_sync(ALL_LANES, logarithm, distance);
            if (own >= distance) logarithm += earlier;
        }
        const float whole = __shfl_sync(ALL_LANES, logarithm, WINDOW - 1);
        if (lane < WINDOW) so_far[own] = __expf(logarithm), to_come[own] = __expf(whole - logarithm);
        UNROLL for (int e = 0; e < 8; e++) {
            const int i = Square::row(e), j = Square::column(e);
            const float gap = __shfl_sync(ALL_LANES, logarithm, i) - __shfl_sync(ALL_LANES, logarithm, j);
            const float decay = j <= i ? __expf(gap) : 0.0F;
            lower[i][j] = -w.rates[i].y * decay * kk[e];
            qk[e] *= decay;
        }
        attend[lane] = qk.operand();
        __syncwarp();

        /* Forward substitution: a lane finds what its own row adds to each u. */
        float share[WINDOW];
        UNROLL for (int i = 0; i < WINDOW; i++) {
            share[i] = i == own ? w.rates[own].y : 0.0F;
            UNROLL for (int j = 0; j < i; j++) share[i] = fmaf(lower[i][j], share[j], share[i]);
        }
        __syncwarp();
        UNROLL for (int i = 0; i < WINDOW; i++) {
            if (lane < WINDOW) lower[i][own] = share[i];
        }
        __syncwarp();
        UNROLL for (int e = 0; e < 8; e++) kk[e] = lower[Square::row(e)][Square::column(e)];
        solve[lane] = kk.operand();
    }
};

/* A warp's 16 rows of a head's state: its values, by all the keys. */
struct State {
    Square keys[STATE_KEYS / 16];

    DEVICE void load(const float4 *from) {
        UNROLL for (int i = 0; i < STATE_KEYS / 8; i++) unpack(__ldcg(from + i * WARP + lane_index()), keys[i / 2].halves[i % 2]);
    }
    DEVICE void store(float4 *to) const {
        UNROLL for (int i = 0; i < STATE_KEYS / 8; i++) {
            const float *x = keys[i / 2].halves[i % 2];
            to[i * WARP + lane_index()] = {x[0], x[1], x[2], x[3]};
        }
    }

    /* The outputs, by value and position. The state moves on only if the window is `full`. */
    DEVICE Square advance(const Window &w, const Coupling &c, int warp, bool full) {
        const int lane = lane_index();
        Square recalled, out, u;
        UNROLL for (int i = 0; i < STATE_KEYS / 16; i++) {
            const uint4 state = keys[i].operand();
            recalled.add_product(state, load_matrices(window_pieces(w.k, i)));
            out.add_product(state, load_matrices(window_pieces(w.q, i)));
        }
        const uint4 v = load_matrices_transposed(window_pieces(w.v, warp));
        const Piece values = Piece::from_halves({v.x, v.z, v.y, v.w});
        UNROLL for (int e = 0; e < 8; e++) {
            const float decay = c.so_far[Square::column(e)];
            recalled[e] = fmaf(-decay, recalled[e], values.v[e]);
            out[e] *= decay;
        }
        u.add_product(recalled.operand(), c.solve[lane]);
        out.add_product(u.operand(), c.attend[lane]);
        if (!full) return out;

        UNROLL for (int e = 0; e < 8; e++) u[e] *= c.to_come[Square::column(e)];
        const uint4 lasting = u.operand();
        UNROLL for (int i = 0; i < STATE_KEYS / 16; i++) {
            const uint4 k = load_matrices_transposed(window_pieces(w.k, i));
            UNROLL for (int e = 0; e < 8; e++) keys[i][e] *= c.so_far[WINDOW - 1];
            keys[i].add_product(lasting, {k.x, k.z, k.y, k.w});
        }
        return out;
    }
};
