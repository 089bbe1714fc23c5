/* What every kernel shares: launching, warp reductions, and small helpers.
 *
 * On Hopper, kernels overlap by programmatic dependent launch (PDL). A kernel prefetches its weights, and
 * calls pdl_wait before it writes anything or reads what the step computes. A matmul calls
 * pdl_launch_dependents only after that wait, unless it has `early_launch`. So the kernels after a matmul
 * may also read, before their own wait, whatever was written before that matmul began. Such reads must
 * bypass L1 (__ldcg), which kernels that run side by side share. A kernel whose inputs are *posted*
 * (mailbox.cuh) polls for them instead, but still waits before it ends, so that its end implies all earlier
 * ones'. */
#pragma once

#include <atomic>

#include "backend/cuda/kernels.h"
#include "backend/cuda/ptx.cuh"

#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define NO_UNROLL UNROLL_BY(1)
#define ARGUMENTS(type) const __grid_constant__ type

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

/* All kernels ask for the same carve-out of shared memory, since an SM must drain before it can change it. */
template <class Kernel> bool configure(Kernel kernel, const device_queue *q) {
    cudaFuncAttributes needs = {};
    if (cudaFuncGetAttributes(&needs, kernel) != cudaSuccess) return false;
    const int dynamic_bytes = q->shared_limit - ROUND_UP((int)needs.sharedSizeBytes, 1024);
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes) ==
               cudaSuccess &&
           cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100) == cudaSuccess;
}

/* Whatever fails here leaves its error for cudaGetLastError, every time. */
template <auto KERNEL, class Args>
void launch(const device_queue *q, dim3 grid, int threads, int shared, const Args &args) {
    static std::atomic<bool> configured;
    if (!configured && !(configured = configure(KERNEL, q))) return;

    cudaLaunchAttribute pdl = {};
    pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    pdl.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {grid, dim3(threads), (size_t)shared, q->stream, &pdl, q->pdl ? 1U : 0U};
    cudaLaunchKernelEx(&config, KERNEL, args);
}

/* The kernel starts only once the one before has ended. */
template <auto KERNEL, class Args>
void launch_serial(const device_queue *q, dim3 grid, int threads, int shared, const Args &args) {
    device_queue serial = *q;
    serial.pdl = false;
    launch<KERNEL>(&serial, grid, threads, shared, args);
}

/* The shared memory that gives each block an SM of its own, if there are enough; else 0. Under PDL, blocks
 * would otherwise crowd on the first SMs that come free, and run at half the speed. */
inline int shared_to_spread(const device_queue *q, dim3 grid) {
    return q->pdl && (int)(grid.x * grid.y * grid.z) <= q->sm_count ? q->shared_limit / 2 : 0;
}

/* Touches each cache line of the kernel's arguments. A first touch takes 300 cycles. */
template <class Args> DEVICE uint32_t touch(const Args &a) {
    uint32_t touched = 0;
    UNROLL for (size_t at = 0; at < sizeof a + 60; at += 64) {
        touched ^= ((const uint32_t *)&a)[MIN(at, sizeof a - 4) / 4];
    }
    return touched;
}

template <class Args> DEVICE void pdl_wait(const Args &a) {
    pdl_wait(touch(a));
}

DEVICE int lane_index() {
    return threadIdx.x % WARP;
}

/* Through a shuffle, which tells the compiler that the lanes agree. */
DEVICE int warp_index() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

/* The sum over each aligned group of `lanes` lanes, a power of two. Every lane gets the same bits. */
template <class T> DEVICE T warp_sum(T x, int lanes = WARP) {
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        if (distance < lanes) x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

/* As warp_prefetch, but the whole block calls it. */
DEVICE void prefetch(const void *start, int bytes) {
    if (threadIdx.x < WARP) warp_prefetch(start, bytes);
}

/* a / b, for a from 0 to 2^20, in a quarter of an integer division's instructions. */
DEVICE int quotient(int a, int b) {
    return (int)__fdividef(a + 0.5F, b);
}

DEVICE int count_bits(uint32_t x) {
    return __popc(x);
}

/* log2 of the size of the Hadamard blocks in which a vector is rotated. */
DEVICE int hadamard_bits(int length) {
    return count_bits(hadamard_block(length | MAX_TRANSFORM) - 1);
}

/* Where a piece of eight values lies in a matmul's rotated output. Pieces are permuted so that the pass
 * across chunks in hadamard.cuh reads contiguously, while a matmul still writes whole 32-byte sectors. */
DEVICE int stored_piece(int piece, int hadamard_bits) {
    const int bits = min(max(hadamard_bits - 8, 0), 4),
              moved = (piece >> 5 ^ piece >> (5 - bits)) & ((1 << bits) - 1);
    return piece ^ moved << 5 ^ moved << (5 - bits);
}

DEVICE uint32_t word_of(uint4 v, int i) {
    return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

DEVICE void unpack(float4 x, float *to) {
    to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
}

DEVICE float power_of_two(int exponent) {
    return float_from_bits((127 + exponent) << 23);
}

/* By how many powers of two a magnitude, given as its bits, lies above 2^target. Within FP32's range even for
 * zero and infinity. */
DEVICE int excess_exponent(uint32_t magnitude, int target) {
    return min(max((int)(magnitude >> 23), 32), 254) - 127 - target;
}

DEVICE float sigmoid(float x) {
    return __fdividef(1.0F, 1.0F + __expf(-x));
}

DEVICE float silu(float x) {
    return x * sigmoid(x);
}
