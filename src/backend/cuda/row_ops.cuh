/* The arithmetic between matmuls: RMSNorm, row scales, output gates, SwiGLU and top-k routing. The
 * separate kernels and the persistent kernel share it, and so give the same bits. */
#pragma once

#include "backend/cuda/hadamard.cuh"

/* Starts copying the thread's piece of an FP32 vector to two staging buffers, where it takes no registers. */
DEVICE void stash(uint4 *buffers, const float *vector, int length) {
    const bool present = threadIdx.x * PIECE < length;
    const float4 *from = (const float4 *)vector + (present ? threadIdx.x * 2 : 0);
    UNROLL for (int h = 0; h < 2; h++) cp_async(buffers + threadIdx.x * 2 + h, from + h, present);
}

DEVICE Piece stashed(const uint4 *buffers) {
    Piece x;
    UNROLL for (int h = 0; h < 2; h++) unpack(((const float4 *)buffers)[threadIdx.x * 2 + h], x.v + h * 4);
    return x;
}

/* RMSNorm's reduction: each warp calls `publish`, and after a barrier, `inverse_rms`. */
struct RmsNormSums {
    float of_warp[WARP];

    DEVICE void publish(const Piece &x) {
        const float sum = x.squares();
        if (lane_index() == 0) of_warp[threadIdx.x / WARP] = sum;
    }
    DEVICE float inverse_rms(int warps, int length, float eps) const {
        return rsqrtf(__fdividef(warp_sum(of_warp[lane_index() & (warps - 1)], warps), length) + eps);
    }
};

/* Dynamic scaling, which brings a row that no norm has bounded into FP16's range: each warp publishes its
 * absmax, and after a barrier divides its part of the row by a power of two. */
struct RowScale {
    uint32_t of_warp[WARP];

    DEVICE void publish(float absmax) {
        uint32_t *const own = of_warp + warp_index();
        const uint32_t largest = __reduce_max_sync(ALL_LANES, float_to_bits(absmax));
        if (lane_index() == 0) *own = largest;
    }
    /* Returns that power. The row lies in `warps` warps, from `first`. */
    DEVICE float apply(Piece &x, const matmul_input &to, int warps, int first = 0) const {
        const uint32_t largest = __reduce_max_sync(ALL_LANES, of_warp[first + (lane_index() & (warps - 1))]);
        const int exponent = excess_exponent(largest, to.su ? INPUT_EXPONENT : PLAIN_EXPONENT);
        x *= power_of_two(-exponent);
        return power_of_two(exponent);
    }
};

/* Scales and rotates the row that a Source computes, and stores the block's slice of it. A Source has an
 * InputRotation, `rotate`, and `values()`, which are already multiplied by su and may use staging buffers
 * 0 and 1. If the row is SLICED among blocks, each recomputes the others' slices, by `source_of`, for the
 * absmax. */
template <bool SLICED, class Source, class SourceOf>
DEVICE void store_scaled(const Source &own, int row, uint4 *dst, SourceOf source_of) {
    __shared__ RowScale scale;
    Piece x = own.values();
    float absmax = x.absmax();
    NO_UNROLL for (int slice = 0; SLICED && slice < (int)gridDim.z; slice++) {
        if (slice == (int)blockIdx.z) continue;
        const Source other = source_of(slice);
        __syncthreads();
        absmax = fmaxf(absmax, other.values().absmax());
    }
    scale.publish(absmax);
    __syncthreads();
    const float divisor = scale.apply(x, own.rotate.to, blockDim.x / WARP);
    own.rotate.store(staging_at(2), dst, x);
    if (threadIdx.x == 0 && blockIdx.z == 0) __stcg(own.rotate.to.row_scales + row, divisor);
}

/* Launches a kernel that calls store_scaled, in its form for whole rows or in that for slices. */
template <auto WHOLE, auto SLICED, class Args>
void launch_scaled(const device_queue *q, dim3 rows, int width, const Args &a) {
    const int threads = slice_threads(MIN(width, MAX_TRANSFORM));
    const dim3 grid(rows.x, rows.y, CEIL_DIV(width, threads * PIECE));
    (grid.z == 1 ? launch_slices<WHOLE, Args> : launch_slices<SLICED, Args>)(q, grid, threads, 3, a);
}

/* One thread's piece of what output_gate_args describes. */
struct OutputGate {
    const output_gate_args &a;
    const int row;
    Unrotation gates;
    const uint4 sv;
    const uint4 *const source;
    const Piece norm;

    DEVICE OutputGate(const output_gate_args &a, int row, int piece)
        : a(a), row(row), gates(a.gates, piece), sv(gates.signs(0)), source(gates.source(row)),
          norm(Piece::load(a.norm, a.norm ? a.head_dim : 0, piece & (a.head_dim / PIECE - 1))) {}

    DEVICE Piece load_heads() const {
        return Piece::load(a.mixer_out + (size_t)row * a.width, a.width, gates.piece);
    }
    DEVICE Piece normalised(Piece x) const {
        if (!a.norm) return x;
        x *= rsqrtf(__fdividef(x.squares(a.head_dim / PIECE), a.head_dim) + a.eps);
        x *= norm;
        return x;
    }
    /* What the heads are multiplied by. The whole block calls it, once it has staged the gates. */
    DEVICE Piece factors(uint4 *staging) const {
        if (a.gates.sv) __syncthreads();
        Piece z = gates.finish(staging, row, sv);
        UNROLL for (float &value : z.v) value = (a.norm ? value : 1.0F) * (a.gates.m ? sigmoid(value) : 1.0F);
        return z;
    }
    /* The whole block calls it. */
    DEVICE Piece apply(uint4 *staging) const {
        const uint4 fetched = gates.fetch(source);
        Piece x = load_heads();
        scheduling_barrier();
        if (a.gates.sv) gates.stage(staging, fetched);
        x = normalised(x);
        x *= factors(staging);
        return x;
    }
};

DEVICE Piece swiglu(const Piece &gate, Piece up) {
    UNROLL for (int i = 0; i < PIECE; i++) up.v[i] *= silu(gate.v[i]);
    return up;
}

/* Top-k over a row's router logits. Lane i passes in pieces i, 32 + i, ... of the logits, and returns the key
 * of the i-th best expert. Keys are distinct and never zero, so one integer maximum finds each winner:
 *
 *     | the logit's top 23 bits, in an order-preserving form | 511 - expert: 9 bits |
 *
 * That is finer than the FP16 inputs that made the logit. */
template <int PIECES> DEVICE uint32_t top_k(const Piece (&logits)[PIECES], int experts, int k) {
    constexpr uint32_t ID = MAX_EXPERTS - 1;
    uint32_t keys[PIECES * PIECE], last_best = 0, own = 0;
    UNROLL for (int i = 0; i < PIECES * PIECE; i++) {
        const int e = i / PIECE * CHUNK + lane_index() * PIECE + i % PIECE;
        const uint32_t order = (uint32_t)(sampling_rank(logits[i / PIECE].v[i % PIECE], 0) >> 32);
        const uint32_t key =
            materialize((int)(max(order & ~ID, ID + 1) | (ID - e))); /* or each gets a branch */
        keys[i] = e < experts ? key : 0;
    }
    NO_UNROLL for (int round = 0; round < k; round++) {
        /* Minus the last winner, the keys below it wrap round to the top and keep their order. */
        uint32_t best[2] = {};
        UNROLL for (int i = 0; i < PIECES * PIECE; i++) best[i % 2] = max(best[i % 2], keys[i] - last_best);
        last_best += __reduce_max_sync(ALL_LANES, max(best[0], best[1]));
        if (round == lane_index()) own = last_best;
    }
    return own;
}

DEVICE int expert_of(uint32_t key) {
    return (int)(~key % MAX_EXPERTS);
}

/* The softmax over the keys of a warp's first k lanes, which are in top_k's order. */
DEVICE float top_k_softmax(uint32_t key, int k) {
    const float logit = sampling_rank_value((uint64_t)(key - key % MAX_EXPERTS) << 32),
                first = __shfl_sync(ALL_LANES, logit, 0);
    const float weight = lane_index() < k ? __expf(logit - first) : 0.0F;
    return __fdividef(weight, warp_sum(weight, MAX_ACTIVE_EXPERTS));
}
