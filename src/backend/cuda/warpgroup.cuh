/* Hopper's asynchronous products, in which four warps share one operand in shared memory. They round as `mma`
 * does. On other GPUs WARPGROUP_MMA is not defined, and the calls that order them do nothing. */
#pragma once

#include "backend/cuda/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WARPGROUP_MMA

/* Lets products see what this thread has written to shared memory. */
DEVICE void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Comes between a write to a register and a product that uses it. */
DEVICE void warpgroup_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void warpgroup_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until at most `PENDING` committed groups of products are unfinished. */
template <int PENDING> DEVICE void warpgroup_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Rows of 128 bytes whose pieces are permuted by row % 8, in blocks of 1024 aligned bytes. */
DEVICE uint64_t describe(const void *first_row) {
    return 1ULL << 62 | (1024ULL >> 4) << 32 | 1 << 16 | shared_address(first_row) >> 4;
}

#define SUMS(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])

/* Starts an `mma` for each eight rows of `b`, which are that product's columns. */
DEVICE void warpgroup_mma(float (&c)[4][4], uint4 a, const void *b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, "
                 "{%16,%17,%18,%19}, %20, 1, 1, 1, 0;"
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(describe(b)));
}

DEVICE void warpgroup_mma(float (&c)[8][4], uint4 a, const void *b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
                 "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
                 "{%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), SUMS(6), SUMS(7)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(describe(b)));
}

#undef SUMS
#else

DEVICE void publish_shared() {}
template <int PENDING> DEVICE void warpgroup_wait() {}

#endif
