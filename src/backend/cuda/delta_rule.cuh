/* The chunked form of the gated delta rule (Yang, Kautz and Hatamizadeh, 2024), on tensor cores. In this
 * file and deltanet.cu, a chunk is 16 positions.
 *
 * With S the state at the chunk's start, d(i) the decay from there to after row i, and d(i, j) that from
 * after row j:
 *
 *     u(i) = beta(i) (v(i) - d(i) S k(i) - sum over j < i of d(i, j) k(i).k(j) u(j))
 *     o(i) = d(i) S q(i) + sum over j <= i of d(i, j) q(i).k(j) u(j)
 *     S'   = d(15) S + sum over j of d(15, j) u(j) k(j)^T
 *
 * Chunks start at multiples of 16, and a row's result does not depend on later rows, which may be zeros.
 * So decoding, which reruns the open chunk at every step, gets the same bits as prefill. */
#pragma once

#include "backend/cuda/slice.cuh"

constexpr int HEAD_PIECES = STATE_KEYS / PIECE;

/* One head's inputs. A row's pieces are swizzled by row % 8. */
struct DeltaChunk {
    uint4 q[DELTA_CHUNK][HEAD_PIECES];
    uint4 k[DELTA_CHUNK][HEAD_PIECES];
    uint4 v[DELTA_CHUNK][HEAD_PIECES];
    float4 g_beta[DELTA_CHUNK]; /* x is g and y is beta */
};

/* A lane's address for ldmatrix of tile i, whose 8 x 8 quarters go by rows first, or else by columns
 * first. */
template <bool BY_ROWS>
DEVICE const uint4 *tile_address(const uint4 (&rows)[DELTA_CHUNK][HEAD_PIECES], int i) {
    const int lane = lane_index(), low = lane / 8 % 2, high = lane / 16;
    return &rows[(BY_ROWS ? low : high) * 8 + lane % 8][(i * 2 + (BY_ROWS ? high : low)) ^ lane % 8];
}

/* A 16 x 16 result of `mma`: element e of a lane is in row(e) and column(e). */
struct Tile16 {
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
    /* The element in row(2h) and a given column, for the lanes that have any of that. */
    DEVICE float in_column(int column, int h) const {
        const float low = column % 2 ? halves[0][h * 2 + 1] : halves[0][h * 2],
                    high = column % 2 ? halves[1][h * 2 + 1] : halves[1][h * 2];
        return column < 8 ? low : high;
    }
    DEVICE void store(float4 *to, int stride) const {
        UNROLL for (int h = 0; h < 2; h++)
            to[h * stride] = {halves[h][0], halves[h][1], halves[h][2], halves[h][3]};
    }
    DEVICE void load(const float4 *from, int stride) {
        UNROLL for (int h = 0; h < 2; h++) unpack(from[h * stride], halves[h]);
    }
    /* += a b^T, where `a` comes from as_a and `b` from as_b. */
    DEVICE void add_matmul(uint4 a, uint4 b) {
        mma(halves[0], a, b.x, b.y);
        mma(halves[1], a, b.z, b.w);
    }
    DEVICE uint4 as_a() const {
        return {half2_pack(halves[0][0], halves[0][1]), half2_pack(halves[0][2], halves[0][3]),
                half2_pack(halves[1][0], halves[1][1]), half2_pack(halves[1][2], halves[1][3])};
    }
    DEVICE uint4 as_b() const {
        const uint4 x = as_a();
        return {x.x, x.z, x.y, x.w};
    }
};

/* A tile of the FP32 state as it is stored: rounded to FP16, which is all that most steps read, and each
 * value's remainder, in 2^-14ths of its last place. Nothing is lost if values are multiples of 2^-38. */
struct StoredTile {
    uint4 rounded;
    uint4 remainders;

    static constexpr float MIN_NORMAL = 0x1p-14F; /* adding and subtracting it makes them such multiples */

    DEVICE static uint32_t unit_bits(float value) {
        return max(float_to_bits(value) & 0x7F800000, float_to_bits(MIN_NORMAL)) - (24 << 23);
    }
    DEVICE static StoredTile of(Tile16 x) {
        const uint4 rounded = x.as_a();
        const Piece near = Piece::from_halves(rounded);
        uint32_t r[8];
        UNROLL for (int e = 0; e < 8; e++) {
            const float units = float_from_bits((254 << 23) - unit_bits(near.v[e]));
            r[e] = float_to_bits(fmaf(x[e] - near.v[e], units, 0x1.8p23F)) & 0xFFFF;
        }
        return {rounded, {r[0] | r[1] << 16, r[2] | r[3] << 16, r[4] | r[5] << 16, r[6] | r[7] << 16}};
    }
    DEVICE Tile16 joined() const {
        const Piece near = Piece::from_halves(rounded);
        Tile16 x;
        UNROLL for (int e = 0; e < 8; e++) {
            const float remainder = (int16_t)(word_of(remainders, e / 2) >> e % 2 * 16);
            x[e] = fmaf(remainder, float_from_bits(unit_bits(near.v[e])), near.v[e]);
        }
        return x;
    }
};

constexpr int KEY_TILES = STATE_KEYS / 16;

/* The two 16 x 16 matrices of a chunk, which do not depend on the state. SOLVE is the paper's UT
 * transform, from k.k, and ATTEND is the causal q.k with its decays. One warp derives each. */
struct ChunkMatrices {
    enum { SOLVE, ATTEND, PARTS };
    uint4 operands[PARTS][WARP];         /* u from its first two terms, and o from u */
    float decay_from_start[DELTA_CHUNK]; /* d(i) */
    float decay_to_end[DELTA_CHUNK];     /* d(15, i) */

    DEVICE void derive(const DeltaChunk &chunk, int part) {
        const int lane = lane_index(), own = lane % DELTA_CHUNK;
        Tile16 dots;
        UNROLL for (int i = 0; i < KEY_TILES; i++) {
            dots.add_matmul(ldmatrix(tile_address<true>(part == SOLVE ? chunk.k : chunk.q, i)),
                            ldmatrix(tile_address<false>(chunk.k, i)));
        }
        float g_sum = chunk.g_beta[own].x;
        UNROLL for (int distance = 1; distance < DELTA_CHUNK; distance *= 2) {
            const float earlier = __shfl_up_sync(ALL_LANES, g_sum, distance);
            if (own >= distance) g_sum += earlier;
        }
        float of_row[2], of_column[4];
        UNROLL for (int i = 0; i < 2; i++) of_row[i] = __shfl_sync(ALL_LANES, g_sum, Tile16::row(i * 2));
        UNROLL for (int i = 0; i < 4; i++) {
            of_column[i] = __shfl_sync(ALL_LANES, g_sum, Tile16::column(i / 2 * 4 + i % 2));
        }
        UNROLL for (int e = 0; e < 8; e++) {
            const float gap = of_row[e / 2 % 2] - of_column[e / 4 * 2 + e % 2];
            dots[e] *= Tile16::column(e) <= Tile16::row(e) ? __expf(gap) : 0.0F;
        }
        if (part == SOLVE) {
            dots = inverse(chunk, dots);
        } else {
            const float whole = __shfl_sync(ALL_LANES, g_sum, DELTA_CHUNK - 1);
            if (lane < DELTA_CHUNK)
                decay_from_start[own] = __expf(g_sum), decay_to_end[own] = __expf(whole - g_sum);
        }
        operands[part][lane] = dots.as_b();
    }

  private:
    /* Inverts the lower triangle that has 1 / beta on its diagonal, and `lower` under that. Given the
     * inverse T of its diagonal blocks, T - T M T is that of blocks twice the size, where M holds what
     * joins each two. So every value on the way is one of the result's, and none is large. */
    DEVICE static Tile16 inverse(const DeltaChunk &chunk, Tile16 lower) {
        Tile16 t;
        UNROLL for (int e = 0; e < 8; e++) {
            t[e] = Tile16::row(e) == Tile16::column(e) ? chunk.g_beta[Tile16::row(e)].y : 0.0F;
        }
        Tile16 transposed = t;
        UNROLL for (int level = 0; 1 << level < DELTA_CHUNK; level++) {
            Tile16 joins, half_way; /* -M, and -(M T)' */
            UNROLL for (int e = 0; e < 8; e++) {
                joins[e] = (Tile16::row(e) ^ Tile16::column(e)) >> level == 1 ? -lower[e] : 0.0F;
            }
            half_way.add_matmul(transposed.as_a(), joins.as_b());
            transposed.add_matmul(half_way.as_a(), t.as_b());
            t.add_matmul(t.as_a(), half_way.as_b());
        }
        return t;
    }
};

/* A warp's u and o for one chunk, for 16 of a head's values. Tiles of the state are [value][key], and the
 * others [value][position]. */
struct ChunkStep {
    const DeltaChunk &chunk;
    Tile16 error; /* S k, and then v - d S k */
    Tile16 out;
    Tile16 u;

    /* First, for each tile of the state. */
    DEVICE void read(int i, uint4 state) {
        error.add_matmul(state, ldmatrix(tile_address<false>(chunk.k, i)));
        out.add_matmul(state, ldmatrix(tile_address<false>(chunk.q, i)));
    }

    DEVICE void solve(const ChunkMatrices &c, int warp) {
        const Piece values = Piece::from_halves(ldmatrix_trans(tile_address<false>(chunk.v, warp)));
        UNROLL for (int e = 0; e < 8; e++) {
            const float decay = c.decay_from_start[Tile16::column(e)];
            error[e] = fmaf(-decay, error[e], values.v[e]);
            out[e] *= decay;
        }
        u.add_matmul(error.as_a(), c.operands[ChunkMatrices::SOLVE][lane_index()]);
        out.add_matmul(u.as_a(), c.operands[ChunkMatrices::ATTEND][lane_index()]);
    }
};

/* S', a tile at a time. */
struct StateUpdate {
    const DeltaChunk &chunk;
    const float decay;
    uint4 decayed_u;

    DEVICE StateUpdate(const ChunkStep &p, const ChunkMatrices &c)
        : chunk(p.chunk), decay(c.decay_from_start[DELTA_CHUNK - 1]) {
        Tile16 u = p.u;
        UNROLL for (int e = 0; e < 8; e++) u[e] *= c.decay_to_end[Tile16::column(e)];
        decayed_u = u.as_a();
    }
    DEVICE Tile16 operator()(int i, Tile16 s) const {
        UNROLL for (int e = 0; e < 8; e++) s[e] = fmaf(s[e], decay, StoredTile::MIN_NORMAL);
        s.add_matmul(decayed_u, ldmatrix_trans(tile_address<true>(chunk.k, i)));
        UNROLL for (int e = 0; e < 8; e++) s[e] -= StoredTile::MIN_NORMAL;
        return s;
    }
};
