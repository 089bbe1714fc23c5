/* A row of activations, spread over a block's registers:
 *
 *     piece   8 consecutive values       a thread
 *     chunk   256 values                 a warp
 *     slice   a power of two of chunks   a block
 *
 * Lengths are multiples of eight, and values past a row's end read as zero. Block sizes follow from the
 * model's shapes alone, so each sum has one order. */
#pragma once

#include "backend/cuda/device.cuh"

constexpr int PIECE = 8, SLICE_THREADS = 256, MAX_SLICE_THREADS = MAX_TRANSFORM / PIECE;

/* The threads that hold `length` values. */
inline int slice_threads(int length) {
    int threads = WARP;
    while (threads * PIECE < length) threads *= 2;
    return threads;
}

/* The block size for a vector that is cut into slices: the usual one, unless a Hadamard block needs more. */
inline int slice_threads(int length, const f16 *signs) {
    return slice_threads(MAX(MIN(length, SLICE_THREADS * PIECE), signs ? hadamard_block(length) : 0));
}

/* Which of a vector's pieces this thread holds. */
DEVICE int own_piece(int slice) {
    return slice * blockDim.x + threadIdx.x;
}

/* A piece of vector `part` in a stack of constant FP16 vectors, which may be NULL. */
DEVICE uint4 load_halves(const f16 *stack, int part, int length, int piece) {
    return stack && piece * PIECE < length ? __ldg((const uint4 *)(stack + part * length) + piece) : uint4{};
}

struct Piece {
    float v[PIECE];

    DEVICE static Piece load(const float *vector, int length, int piece) {
        Piece x;
        UNROLL for (int h = 0; h < 2; h++) {
            unpack(piece * PIECE < length ? __ldcg((const float4 *)vector + piece * 2 + h) : float4{},
                   x.v + h * 4);
        }
        return x;
    }
    DEVICE void store(float *vector, int length, int piece) const {
        if (piece * PIECE >= length) return;
        ((float4 *)vector)[piece * 2] = {v[0], v[1], v[2], v[3]};
        ((float4 *)vector)[piece * 2 + 1] = {v[4], v[5], v[6], v[7]};
    }

    DEVICE static Piece from_words(uint4 low, uint4 high) {
        Piece x;
        UNROLL for (int i = 0; i < PIECE; i++) x.v[i] = float_from_bits(word_of(i < 4 ? low : high, i % 4));
        return x;
    }
    DEVICE uint4 words(int half) const {
        const float *x = v + half * 4;
        return {float_to_bits(x[0]), float_to_bits(x[1]), float_to_bits(x[2]), float_to_bits(x[3])};
    }

    DEVICE static Piece from_halves(uint4 halves) {
        const float2 a = half2_unpack(halves.x), b = half2_unpack(halves.y);
        const float2 c = half2_unpack(halves.z), d = half2_unpack(halves.w);
        return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }
    DEVICE uint4 halves() const {
        return {half2_pack(v[0], v[1]), half2_pack(v[2], v[3]), half2_pack(v[4], v[5]),
                half2_pack(v[6], v[7])};
    }

    /* The sum of squares of the pieces in each aligned group of `lanes` lanes. */
    DEVICE float squares(int lanes = WARP) const {
        float even = v[0] * v[0], odd = v[1] * v[1];
        UNROLL for (int i = 2; i < PIECE; i += 2) {
            even = fmaf(v[i], v[i], even), odd = fmaf(v[i + 1], v[i + 1], odd);
        }
        return warp_sum(even + odd, lanes);
    }

    DEVICE float absmax() const {
        float largest = 0;
        UNROLL for (float value : v) largest = fmaxf(largest, fabsf(value));
        return largest;
    }

    DEVICE void add(const Piece &other, float weight) {
        UNROLL for (int i = 0; i < PIECE; i++) v[i] = fmaf(other.v[i], weight, v[i]);
    }
    DEVICE void operator*=(float factor) {
        UNROLL for (float &x : v) x *= factor;
    }
    DEVICE void operator*=(const Piece &other) {
        UNROLL for (int i = 0; i < PIECE; i++) v[i] *= other.v[i];
    }
};
