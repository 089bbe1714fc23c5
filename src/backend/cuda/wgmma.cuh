/* Warpgroup matmuls, in which four warps share operand B in shared memory. On Hopper they are `wgmma`,
 * which is asynchronous and rounds as `mma` does. On other GPUs they are `mma`, and the fences do nothing. */
#pragma once

#include "backend/cuda/device.cuh"

/* A panel is a 64 x 64 FP16 tile in shared memory, aligned to 1024 bytes, with the 128-byte swizzle:
 * 16-byte piece p of row r lies at [r][p ^ r % 8]. */
using PanelRow = uint4[8];
using Panel = PanelRow[64];

/* Operand B for the k-th `mma` across a panel and for the next, from one `part` of eight rows. */
DEVICE uint4 panel_operands(const PanelRow *b, int part, int k) {
    const int lane = lane_index();
    return ldmatrix(&b[part * 8 + lane % 8][(k * 2 + lane / 8) ^ lane % 8]);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr bool HAS_WGMMA = true;

/* Lets matmuls see what this thread has written to shared memory. */
DEVICE void fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Comes between a write to a register and a matmul that uses it. */
DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until at most `PENDING` committed groups of matmuls are unfinished. */
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* `wgmma`'s descriptor of a panel from its `piece`-th piece on. A constant offset costs one instruction
 * there, and five if added to `rows`. */
DEVICE uint64_t smem_descriptor(const void *rows, int piece) {
    return 1ULL << 62 | (1024ULL >> 4) << 32 | ((shared_address(rows) >> 4) + (1 << 16) + piece);
}

#define SUMS(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])

DEVICE void wgmma(float (&c)[4][4], uint4 a, uint64_t b, bool accumulate) {
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %21, 0; "
                 "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, "
                 "{%16,%17,%18,%19}, %20, adds, 1, 1, 0; }"
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)accumulate));
}

template <bool TRANSPOSED = false> DEVICE void wgmma(float (&c)[8][4], uint4 a, uint64_t b, bool accumulate) {
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %37, 0; "
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
                 "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
                 "{%32,%33,%34,%35}, %36, adds, 1, 1, %38; }"
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), SUMS(6), SUMS(7)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)accumulate),
                   "n"((int)TRANSPOSED));
}

#undef SUMS

/* Starts c += a b^T, where `a` is a warp's 16 x 64 as four operands, and `b` is 8 * PARTS rows of a panel.
 * Without `accumulate`, c starts from zero. */
template <int PARTS>
DEVICE void panel_mma_nt(float (&c)[PARTS][4], const uint4 *a, const PanelRow *b, bool accumulate) {
    UNROLL for (int k = 0; k < 4; k++) wgmma(c, a[k], smem_descriptor(b, k * 2), accumulate || k > 0);
}

/* Starts c += a b, for a whole panel. */
DEVICE void panel_mma_nn(float (&c)[8][4], const uint4 *a, const Panel &b) {
    UNROLL for (int k = 0; k < 4; k++) wgmma<true>(c, a[k], smem_descriptor(b, k * 16 * 8), true);
}

#else

constexpr bool HAS_WGMMA = false;

DEVICE void fence_proxy_async() {}
DEVICE void wgmma_fence() {}
DEVICE void wgmma_commit() {}
template <int PENDING> DEVICE void wgmma_wait() {}

template <int PARTS>
DEVICE void panel_mma_nt(float (&c)[PARTS][4], const uint4 *a, const PanelRow *b, bool accumulate) {
    UNROLL for (int i = 0; i < 4 * PARTS; i++) c[i / 4][i % 4] = accumulate ? c[i / 4][i % 4] : 0.0F;
    UNROLL for (int i = 0; i < 2 * PARTS; i++) {
        const int k = i / PARTS * 2, part = i % PARTS;
        const uint4 in = panel_operands(b, part, k);
        mma(c[part], a[k], in.x, in.y);
        mma(c[part], a[k + 1], in.z, in.w);
    }
}

DEVICE void panel_mma_nn(float (&c)[8][4], const uint4 *a, const Panel &b) {
    const int lane = lane_index();
    UNROLL for (int i = 0; i < 16; i++) {
        const int k = i / 8 * 2, part = i % 8;
        const uint4 in = ldmatrix_trans(&b[k * 16 + lane][part ^ lane % 8]);
        mma(c[part], a[k], in.x, in.y);
        mma(c[part], a[k + 1], in.z, in.w);
    }
}

#endif
