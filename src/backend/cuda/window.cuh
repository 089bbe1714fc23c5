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

/* What a lane hands to load_matrices for 16 x 16 values: by rows first, or else by pieces first. */
template <bool BY_ROWS> DEVICE const uint4 *square_of(const uint4 (&rows)[WINDOW][HEAD_PIECES], int i) {
    const int lane = lane_index(), low = lane / 8 % 2, high = lane / 16;
    return &rows[(BY_ROWS ? low : high) * 8 + lane % 8][(i * 2 + (BY_ROWS ? high : low)) ^ lane % 8];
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
    /* += a b', where `a` is laid out as by `left`, and `b` as by `right`. */
    DEVICE void add_product(uint4 a, uint4 b) {
        mma(halves[0], a, b.x, b.y);
        mma(halves[1], a, b.z, b.w);
    }
    DEVICE uint4 left() const {
        return {pair_from_floats(halves[0][0], halves[0][1]), pair_from_floats(halves[0][2], halves[0][3]),
                pair_from_floats(halves[1][0], halves[1][1]), pair_from_floats(halves[1][2], halves[1][3])};
    }
    DEVICE uint4 right() const {
        const uint4 x = left();
        return {x.x, x.z, x.y, x.w};
    }
};

/* A square of the state as it is stored: the FP16 operand, which is all that most steps read, and what each
 * value lacks, in 2^-14ths of its last place. Nothing is lost if values are multiples of 2^-38. */
struct SplitSquare {
    uint4 rounded, remainders;

    static constexpr float LEAST_NORMAL = 0x1p-14F; /* to add and subtract it makes them so */

    DEVICE static uint32_t unit_bits(float value) {
        return max(float_to_bits(value) & 0x7F800000, float_to_bits(LEAST_NORMAL)) - (24 << 23);
    }
    DEVICE static SplitSquare of(Square x) {
        const uint4 rounded = x.left();
        const Piece near = Piece::from_halves(rounded);
        uint32_t r[8];
        UNROLL for (int e = 0; e < 8; e++) {
            const float units = float_from_bits((254 << 23) - unit_bits(near.v[e]));
            r[e] = float_to_bits(fmaf(x[e] - near.v[e], units, 0x1.8p23F)) & 0xFFFF;
        }
        return {rounded, {r[0] | r[1] << 16, r[2] | r[3] << 16, r[4] | r[5] << 16, r[6] | r[7] << 16}};
    }
    DEVICE Square joined() const {
        const Piece near = Piece::from_halves(rounded);
        Square x;
        UNROLL for (int e = 0; e < 8; e++) {
            const float remainder = (int16_t)(word_of(remainders, e / 2) >> e % 2 * 16);
            x[e] = fmaf(remainder, float_from_bits(unit_bits(near.v[e])), near.v[e]);
        }
        return x;
    }
};

constexpr int KEY_SQUARES = STATE_KEYS / 16;

/* How a window's rows act on each other. It does not depend on the state. A warp works out a part of it from
 * the overlaps of the keys: with the keys for SOLVE, and with the queries for ATTEND. */
struct Coupling {
    enum { SOLVE, ATTEND, PARTS };
    uint4 operands[PARTS][WARP];           /* u from its first two terms, and o from u */
    float so_far[WINDOW], to_come[WINDOW]; /* d(i), and d(15, i) */

    DEVICE void derive(const Window &w, int part) {
        const int lane = lane_index(), own = lane % WINDOW;
        Square overlaps;
        UNROLL for (int i = 0; i < KEY_SQUARES; i++) {
            overlaps.add_product(load_matrices(square_of<true>(part == SOLVE ? w.k : w.q, i)),
                                 load_matrices(square_of<false>(w.k, i)));
        }
        float logarithm = w.rates[own].x;
        UNROLL for (int distance = 1; distance < WINDOW; distance *= 2) {
            const float earlier = __shfl_up_sync(ALL_LANES, logarithm, distance);
            if (own >= distance) logarithm += earlier;
        }
        float of_row[2], of_column[4];
        UNROLL for (int i = 0; i < 2; i++) of_row[i] = __shfl_sync(ALL_LANES, logarithm, Square::row(i * 2));
        UNROLL for (int i = 0; i < 4; i++) {
            of_column[i] = __shfl_sync(ALL_LANES, logarithm, Square::column(i / 2 * 4 + i % 2));
        }
        UNROLL for (int e = 0; e < 8; e++) {
            const float gap = of_row[e / 2 % 2] - of_column[e / 4 * 2 + e % 2];
            overlaps[e] *= Square::column(e) <= Square::row(e) ? __expf(gap) : 0.0F;
        }
        if (part == SOLVE) {
            overlaps = inverse(w, overlaps);
        } else {
            const float whole = __shfl_sync(ALL_LANES, logarithm, WINDOW - 1);
            if (lane < WINDOW) so_far[own] = __expf(logarithm), to_come[own] = __expf(whole - logarithm);
        }
        operands[part][lane] = overlaps.right();
    }

  private:
    /* Of the triangle that has 1 / beta on its diagonal, and `lower` under that. Given the inverse T of its
     * diagonal blocks, T - T M T is that of blocks twice the size, where M holds what joins each two. So
     * every value on the way is one of the result's, and none is large. */
    DEVICE static Square inverse(const Window &w, Square lower) {
        Square t;
        UNROLL for (int e = 0; e < 8; e++) {
            t[e] = Square::row(e) == Square::column(e) ? w.rates[Square::row(e)].y : 0.0F;
        }
        Square transposed = t;
        UNROLL for (int level = 0; 1 << level < WINDOW; level++) {
            Square joins, half_way; /* -M, and -(M T)' */
            UNROLL for (int e = 0; e < 8; e++) {
                joins[e] = (Square::row(e) ^ Square::column(e)) >> level == 1 ? -lower[e] : 0.0F;
            }
            half_way.add_product(transposed.left(), joins.right());
            transposed.add_product(half_way.left(), t.right());
            t.add_product(t.left(), half_way.right());
        }
        return t;
    }
};

/* A warp's way through a window, for 16 of a head's values. Squares of the state are by value and key, and
 * others by value and position. */
struct Passage {
    const Window &w;
    Square recalled, out, u;

    /* The state comes first, a square at a time. */
    DEVICE void read(int i, uint4 state) {
        recalled.add_product(state, load_matrices(square_of<false>(w.k, i)));
        out.add_product(state, load_matrices(square_of<false>(w.q, i)));
    }

    DEVICE void solve(const Coupling &c, int warp) {
        const Piece values = Piece::from_halves(load_matrices_transposed(square_of<false>(w.v, warp)));
        UNROLL for (int e = 0; e < 8; e++) {
            const float decay = c.so_far[Square::column(e)];
            recalled[e] = fmaf(-decay, recalled[e], values.v[e]);
            out[e] *= decay;
        }
        u.add_product(recalled.left(), c.operands[Coupling::SOLVE][lane_index()]);
        out.add_product(u.left(), c.operands[Coupling::ATTEND][lane_index()]);
    }
};

/* Moves the state past a full window, a square at a time. */
struct Advance {
    const Window &w;
    const float decay;
    uint4 lasting;

    DEVICE Advance(const Passage &p, const Coupling &c) : w(p.w), decay(c.so_far[WINDOW - 1]) {
        Square u = p.u;
        UNROLL for (int e = 0; e < 8; e++) u[e] *= c.to_come[Square::column(e)];
        lasting = u.left();
    }
    DEVICE Square operator()(int i, Square s) const {
        UNROLL for (int e = 0; e < 8; e++) s[e] = fmaf(s[e], decay, SplitSquare::LEAST_NORMAL);
        s.add_product(lasting, load_matrices_transposed(square_of<true>(w.k, i)));
        UNROLL for (int e = 0; e < 8; e++) s[e] -= SplitSquare::LEAST_NORMAL;
        return s;
    }
};
