/* Rotating a matmul's inputs and unrotating its outputs: Hadamard transforms on tensor cores.
 *
 * A transform is one butterfly for each bit of the index, in any order. Multiplying a warp's 256 values by
 * a 16 x 16 matrix does four bits and transposes, so two such multiplications do any of the eight bits and
 * leave each value in its place. That is the pass *within* a chunk. A larger Hadamard block also needs a
 * pass *across* chunks, for which a warp holds some pieces of each. Between the passes, threads exchange
 * pieces through a *staging buffer* in shared memory.
 *
 *     rotate     times su, pass within, staging buffer, pass across
 *     unrotate   pass across, staging buffer, pass within, times sv
 */
#pragma once

#include "backend/cuda/mailbox.cuh"

/* Staging buffers lie side by side in shared memory, each with one FP16 piece for every thread. */
DEVICE uint4 *staging_at(int index) {
    return (uint4 *)shared_memory() + index * blockDim.x;
}

/* Launches a kernel whose blocks hold one slice each, and have `buffers` staging buffers. */
template <auto KERNEL, class Args>
void launch_slices(const device_queue *q, dim3 grid, int threads, int buffers, const Args &a) {
    launch<KERNEL>(q, grid, threads, buffers * threads * (int)sizeof(uint4), a);
}

/* The same, but spread over the SMs. An `exclusive` launch asks for nearly all of the shared memory, which
 * also keeps the next matmul's blocks away. */
template <auto KERNEL, class Args>
void launch_spread(const device_queue *q, dim3 grid, int threads, int buffers, const Args &a,
                   bool exclusive = false) {
    const int min_shared = shared_to_spread(q, grid) * (exclusive ? 7 : 4) / 4;
    launch<KERNEL>(q, grid, threads, MAX(buffers * threads * (int)sizeof(uint4), min_shared), a);
}

/* A lane's half2 of the top left 8 x 8 of a butterfly matrix. The matrix mixes `bits`, some of the three
 * that tell lanes or the halves of a word apart, and perhaps a `fourth` that tells words apart. It is
 * orthonormal to FP16's precision, so no value grows on the way. */
constexpr uint32_t butterflies(int lane, int bits, bool fourth) {
    const int count = __builtin_popcount(bits) + fourth, g = lane / 4;
    const uint32_t size = (count % 2 ? 0x39A8 : 0x3C00) - count / 2 * 0x400; /* 2^(-count / 2) */
    uint32_t pair = 0;
    for (int half = 0, k = lane % 4 * 2; half < 2; half++, k++)
        if (((g ^ k) & ~bits) == 0) pair |= (size | __builtin_popcount(g & k & bits) % 2 << 15) << half * 16;
    return pair;
}

/* The butterfly matrices for each size of Hadamard block. A value's index in its chunk, with lane 4g+t,
 * is:
 *
 *     bit   7 6 5   4 3   2   1   0
 *         |   g   |  t  | b | a | h |     word 2b + a of the piece, half h
 *
 * A pass's first `mma` mixes t, h and perhaps a, and its second g and perhaps b. In the pass across
 * chunks, the highest bits tell the chunks apart. */
struct HadamardTable {
    uint4 corners[14][WARP] = {};     /* by log2 of the size: two matrices within a chunk, then two across */
    uint4 operands[14][4][WARP] = {}; /* the same, whole */

    __host__ __device__ static constexpr uint4 operand(int matrix, uint32_t corner) {
        return matrix < 2 ? uint4{corner, corner, corner, corner ^ 0x80008000} : uint4{corner, 0, 0, corner};
    }
    constexpr HadamardTable() {
        for (int log = 4; log < 14; log++) {
            const int low = (1 << log) - 1, high = WARP - (WARP >> MAX(log - 8, 0));
            for (int lane = 0; lane < WARP; lane++) {
                const uint32_t c[] = {
                    butterflies(lane, low >> 2 & 7, true), butterflies(lane, low >> 5 & 7, true),
                    butterflies(lane, high << 1 & 6, false), butterflies(lane, high >> 2, false)};
                corners[log][lane] = {c[0], c[1], c[2], c[3]};
                for (int i = 0; i < 4; i++) operands[log][i][lane] = operand(i, c[i]);
            }
        }
    }
};
static __device__ constexpr HadamardTable HADAMARD_TABLE;

/* One thread's part in the block-wise Hadamard transform of a vector. Whole warps use it. */
struct Rotation {
    uint4 matrices[4];
    int chunks;       /* in a Hadamard block */
    int shift;        /* across chunks, a warp holds 2^shift pieces of each */
    int across_piece; /* the piece that the thread holds across chunks */
    int within_slot;  /* of its piece within a chunk, in a staging buffer of `slots` pieces */
    int across_slot;  /* of across_piece, likewise */

    DEVICE Rotation(int length, int piece, int slots = blockDim.x) {
        const int log = hadamard_bits(length);
        const uint4 corners = __ldg(&HADAMARD_TABLE.corners[log][lane_index()]);
        UNROLL for (int i = 0; i < 4; i++) matrices[i] = HadamardTable::operand(i, word_of(corners, i));
        chunks = 1 << max(log - 8, 0), shift = 5 - max(log - 8, 0);
        across_piece = materialize(across(piece));
        within_slot = materialize(slot(piece, slots)), across_slot = materialize(slot(across_piece, slots));
    }
    /* The compiler keeps four registers, and rebuilds a matrix from them for nearly every `mma`. Where there
     * are sixteen to spare, loading the matrices whole saves those moves. */
    DEVICE void keep_matrices(int length) {
        UNROLL for (int i = 0; i < 4; i++) {
            matrices[i] = __ldg(&HADAMARD_TABLE.operands[hadamard_bits(length)][i][lane_index()]);
        }
    }
    DEVICE int across(int piece) const {
        const int moved = (piece >> 5 ^ lane_index() >> shift) & (chunks - 1);
        return piece ^ moved << 5 ^ moved << shift;
    }
    /* Swizzled, so that neither pass has bank conflicts. */
    DEVICE int slot(int piece, int slots) const {
        return (piece ^ (piece >> 5 & (chunks - 1)) << shift) & (slots - 1);
    }

    DEVICE static uint4 pass(uint4 first, uint4 second, uint4 x) {
        const uint2 low = mma_f16(first, x.x, x.y), high = mma_f16(first, x.z, x.w);
        const uint2 even = mma_f16(second, low.x, high.x), odd = mma_f16(second, low.y, high.y);
        return {even.x, odd.x, even.y, odd.y};
    }
    DEVICE uint4 pass_across(uint4 x) const {
        return pass(matrices[2], matrices[3], x);
    }
    DEVICE uint4 pass_within(uint4 x) const {
        return pass(matrices[0], matrices[1], x);
    }
    /* The same, ending in FP32. */
    DEVICE Piece pass_within_to_floats(uint4 x) const {
        const uint2 low = mma_f16(matrices[0], x.x, x.y), high = mma_f16(matrices[0], x.z, x.w);
        float even[4] = {}, odd[4] = {};
        mma(even, matrices[1], low.x, high.x);
        mma(odd, matrices[1], low.y, high.y);
        return {{even[0], even[1], odd[0], odd[1], even[2], even[3], odd[2], odd[3]}};
    }
};

/* Reads a row of a matmul's output, and unrotates it: `fetch`, `stage`, a barrier, then `finish`. */
struct Unrotation : Rotation {
    const matmul_output &p;
    const int piece;

    DEVICE Unrotation(const matmul_output &p, int piece, int slots = blockDim.x)
        : Rotation(p.m, piece, slots), p(p), piece(piece) {}

    /* The thread's piece of an expert's sv. */
    DEVICE uint4 signs(int expert) const {
        return load_halves(p.sv, expert, p.m, piece);
    }
    /* Where to fetch a piece of a row from; NULL for zeros. */
    DEVICE const uint4 *source(int row, int index) const {
        const uint4 *vector = (const uint4 *)p.values +
                              (unsigned)(row * (p.m / PIECE) + stored_piece(index, hadamard_bits(p.m)));
        return materialize(p.sv && index * PIECE < p.m ? vector : nullptr);
    }
    DEVICE const uint4 *source(int row) const {
        return source(row, across_piece);
    }
    DEVICE static uint4 fetch(const uint4 *source) {
        return source ? __ldcg(source) : uint4{};
    }
    DEVICE void stage(uint4 *staging, uint4 fetched) const {
        staging[across_slot] = pass_across(fetched);
    }
    /* Without the gain. */
    DEVICE Piece finish_rotated(uint4 *staging, uint4 sv) const {
        Piece x = pass_within_to_floats(staging[within_slot]);
        x *= Piece::from_halves(sv);
        return x;
    }
    DEVICE Piece finish_unscaled(uint4 *staging, int row, uint4 sv) const {
        return p.sv ? finish_rotated(staging, sv)
                    : Piece::load((const float *)p.values + (size_t)row * p.m, p.m, piece);
    }
    /* For a matmul whose input had no row scales. */
    DEVICE Piece finish(uint4 *staging, int row, uint4 sv) const {
        Piece x = finish_unscaled(staging, row, sv);
        x *= p.gain;
        return x;
    }
    /* For one with row scales: what the result of `finish_unscaled` must be multiplied by. */
    DEVICE float scale_of(int row) const {
        return p.row_scales ? __ldcg(p.row_scales + row) * p.gain : 0.0F;
    }
};

/* Stages MAX_TRANSFORM values, in ITERS staging buffers, for a block of SLICE_THREADS that will finish
 * only some of their chunks. */
struct RowStager {
    static constexpr int PIECES = MAX_SLICE_THREADS;
    static constexpr int ITERS = PIECES / SLICE_THREADS;
    const Unrotation &from;
    const uint4 *sources[ITERS];
    int slots[ITERS];

    DEVICE RowStager(const Unrotation &from, int row, int first_piece, int staging_slots) : from(from) {
        UNROLL for (int i = 0; i < ITERS; i++) {
            const int piece = from.across(first_piece + i * SLICE_THREADS + threadIdx.x);
            sources[i] = from.source(row, piece);
            slots[i] = materialize(from.slot(piece, staging_slots));
        }
    }
    /* Stages the row `row_offset` after the constructor's. Loads go through L1, since two warps may share
     * a sector. Or it polls for the constructor's own row, if that is `posted`. */
    DEVICE void run(uint4 *staging = staging_at(0), int row_offset = 0, bool posted = false) const {
        uint4 fetched[ITERS];
        if (posted) {
            receive(fetched, sources);
        } else {
            UNROLL for (int i = 0; i < ITERS; i++) {
                fetched[i] = sources[i] ? __ldca(sources[i] + row_offset * (from.p.m / PIECE)) : uint4{};
            }
        }
        scheduling_barrier();
        UNROLL for (int i = 0; i < ITERS; i++) staging[slots[i]] = from.pass_across(fetched[i]);
    }
};

/* Where a piece lies in a GEMV's input; see matmul_input. */
DEVICE int gemv_order(int piece) {
    return (piece & ~7) + piece % 2 * 4 + (piece >> 1 & 3);
}

/* Rotates a slice, and writes it to a row of a matmul's input: `with_signs`, then `store`. */
struct InputRotation : Rotation {
    const matmul_input &to;
    const bool rotates;
    int piece;
    int stored_slot; /* where it is staged, so that a quad has matmul_input's order */

    DEVICE InputRotation(const matmul_input &to, int piece, int slots = blockDim.x)
        : InputRotation(Rotation(to.n, piece, slots), to, to.su, piece, slots) {}

    /* `rotation` is that of to.n, and `rotates` whether it has su. */
    DEVICE InputRotation(const Rotation &rotation, const matmul_input &to, bool rotates, int piece, int slots)
        : Rotation(rotation), to(to), rotates(rotates), piece(piece) {
        if (!rotates) across_piece = piece, across_slot = within_slot;
        stored_slot = materialize(slot(gemv_order(piece) & ~(to.interleaved ? 3 : 0), slots));
    }

    /* The thread's piece of an expert's su. */
    DEVICE uint4 signs(int expert) const {
        return load_halves(to.su, expert, to.n, piece);
    }
    DEVICE Piece with_signs(Piece x, uint4 su) const {
        if (rotates) x *= Piece::from_halves(su);
        return x;
    }
    /* `x` has been through with_signs. */
    DEVICE void stage(uint4 *staging, const Piece &x) const {
        const uint4 halves = rotates ? pass_within(x.halves()) : x.halves();
        if (to.interleaved) {
            UNROLL for (int i = 0; i < 4; i++) {
                ((uint32_t *)&staging[stored_slot ^ i])[piece >> 1 & 3] = word_of(halves, i);
            }
        } else {
            staging[stored_slot] = halves;
        }
    }
    /* The thread's across_piece of the rotated row, once the block has staged it. */
    DEVICE uint4 finish(const uint4 *staging) const {
        return rotates ? pass_across(staging[across_slot]) : staging[across_slot];
    }

    /* Where that piece of a row goes; NULL if it is past the end. */
    DEVICE uint4 *destination(int row) const {
        uint4 *vector = (uint4 *)to.values + (unsigned)(row * (to.width / PIECE) + across_piece);
        return materialize(across_piece * PIECE < to.width ? vector : nullptr);
    }
    /* The whole block calls it. */
    DEVICE void store(uint4 *staging, uint4 *dst, const Piece &x) const {
        stage(staging, x);
        __syncthreads();
        const uint4 rotated = finish(staging);
        if (dst) __stcg(dst, rotated);
    }
};
