/* Products in which four warps share one operand in shared memory. On Hopper they are asynchronous, and round
 * as `mma` does. On other GPUs they are `mma`, and the calls that order them do nothing. */
#pragma once

#include "backend/cuda/device.cuh"

/* 64 rows of 64 FP16 values, aligned to 1024 bytes. A row's pieces are permuted by row % 8. */
using PanelRow = uint4[8];
using Panel = PanelRow[64];

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr bool HAS_WARPGROUPS = true;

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

/* Describes a panel from its `piece`-th piece on. A constant costs an instruction here, and five in `rows`.
 */
DEVICE uint64_t describe(const void *rows, int piece) {
    return 1ULL << 62 | (1024ULL >> 4) << 32 | ((shared_address(rows) >> 4) + (1 << 16) + piece);
}

#define SUMS(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])

DEVICE void warpgroup_mma(float (&c)[4][4], uint4 a, uint64_t b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %21, 0; "
                 "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, "
                 "{%16,%17,%18,%19}, %20, adds, 1, 1, 0; }"
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)adds));
}

template <bool TRANSPOSED = false>
DEVICE void warpgroup_mma(float (&c)[8][4], uint4 a, uint64_t b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %37, 0; "
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
                 "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
                 "{%32,%33,%34,%35}, %36, adds, 1, 1, %38; }"
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), SUMS(6), SUMS(7)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)adds), "n"((int)TRANSPOSED));
}

#undef SUMS

/* Starts c += a b', for a warp's 16 x 64 `a` as four operands, and PARTS times eight rows of a panel. Unless
 * it `adds`, c starts from zero. */
template <int PARTS>
DEVICE void multiply_by_rows(float (&c)[PARTS][4], const uint4 *a, const PanelRow *b, bool adds) {
    UNROLL for (int k = 0; k < 4; k++) warpgroup_mma(c, a[k], describe(b, k * 2), adds || k > 0);
}

/* Starts c += a b, for a whole panel. */
DEVICE void multiply_by_columns(float (&c)[8][4], const uint4 *a, const Panel &b) {
    UNROLL for (int k = 0; k < 4; k++) warpgroup_mma<true>(c, a[k], describe(b, k * 16 * 8), true);
}

#else

constexpr bool HAS_WARPGROUPS = false;

DEVICE void publish_shared() {}
DEVICE void warpgroup_fence() {}
DEVICE void warpgroup_commit() {}
template <int PENDING> DEVICE void warpgroup_wait() {}

template <int PARTS>
DEVICE void multiply_by_rows(float (&c)[PARTS][4], const uint4 *a, const PanelRow *b, bool adds) {
    const int lane = lane_index();
    UNROLL for (int i = 0; i < 4 * PARTS; i++) c[i / 4][i % 4] = adds ? c[i / 4][i % 4] : 0.0F;
    UNROLL for (int i = 0; i < 2 * PARTS; i++) {
        const int k = i / PARTS * 2, part = i % PARTS;
        const uint4 in = load_matrices(&b[part * 8 + lane % 8][(k * 2 + lane / 8) ^ lane % 8]);
        mma(c[part], a[k], in.x, in.y);
        mma(c[part], a[k + 1], in.z, in.w);
    }
}

DEVICE void multiply_by_columns(float (&c)[8][4], const uint4 *a, const Panel &b) {
    const int lane = lane_index();
    UNROLL for (int i = 0; i < 16; i++) {
        const int k = i / 8 * 2, part = i % 8;
        const uint4 in = load_matrices_transposed(&b[k * 16 + lane][part ^ lane % 8]);
        mma(c[part], a[k], in.x, in.y);
        mma(c[part], a[k + 1], in.z, in.w);
    }
}

#endif
