/* The instructions that plain CUDA C++ does not reach. Only this file and wgmma.cuh hold PTX. */
#pragma once

#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__

DEVICE uint8_t *shared_memory() {
    extern __shared__ __align__(1024) uint8_t dynamic_shared[];
    return dynamic_shared;
}

/* ---- Programmatic dependent launch, which does nothing before Hopper ---- */

#if __CUDA_ARCH__ >= 900
constexpr bool HAS_PDL = true;
#else
constexpr bool HAS_PDL = false;
#endif

/* Lets the next kernel start, once every block of this one has said so. */
DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Keeps ptxas from moving earlier work, or the computing of `needed`, past this point. The loop never
 * repeats. */
DEVICE void scheduling_barrier(uint32_t needed = 0) {
    while (clock64() == ~(long long)needed) continue;
}

/* Waits until the previous kernel has ended and its writes can be seen. */
DEVICE void pdl_wait(uint32_t needed = 0) {
#if __CUDA_ARCH__ >= 900
    scheduling_barrier(needed);
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Makes the compiler compute a value here, and not sink it past some later wait. */
DEVICE int materialize(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

DEVICE float materialize(float x) {
    asm volatile("" : "+f"(x));
    return x;
}

template <class T> DEVICE T *materialize(T *x) {
    asm volatile("" : "+l"(x));
    return x;
}

DEVICE uint4 materialize(uint4 x) {
    asm volatile("" : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w));
    return x;
}

/* ---- Memory ---- */

DEVICE void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Starts bringing a 16-byte-aligned range into L2. A whole warp calls it. */
DEVICE void warp_prefetch(const void *start, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 == 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#else
    for (int at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128)
        prefetch_line((const uint8_t *)start + at);
#endif
}

/* Relaxed atomics, for words that blocks exchange while they run. */
DEVICE void store_relaxed(uint32_t *to, uint32_t x) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(x));
}

DEVICE void store_relaxed(uint4 *to, uint4 x) {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z),
                 "r"(x.w));
}

DEVICE uint4 load_relaxed(const uint4 *from) {
    uint4 x;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(from));
    return x;
}

/* As __syncthreads, but warps may come from different places in the code. */
DEVICE void block_barrier() {
    asm volatile("barrier.sync 0;" ::: "memory");
}

/* Belongs in every spin loop. Only the emulator needs it. */
DEVICE void spin_yield() {}

/* A predicated store. For an `if`, the compiler would branch around the address's arithmetic. */
DEVICE void store_if(bool wanted, float *to, float x) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"((int)wanted),
                 "l"(to), "f"(x));
}

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Starts copying 16 bytes to shared memory; or zeros, without reading, if not `valid`. */
DEVICE void cp_async(void *to, const void *from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

DEVICE void cp_async_word(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most `PENDING` of this thread's committed groups of copies are unfinished. */
template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* An mbarrier, at which warps arrive, and wait only later. Its phases count from 0. */
struct MBarrier {
    uint64_t word;

    DEVICE void open(int warps) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&word)), "r"(warps)
                     : "memory");
    }
    DEVICE void arrive() {
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            asm volatile(
                "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(&word))
                : "memory");
    }
    /* For the phase at which this warp last arrived; or for -1, which is over from the start. */
    DEVICE void wait(int phase) {
#if __CUDA_ARCH__ >= 900
#define LOOK "try_wait"
#else
#define LOOK "test_wait"
#endif
        asm volatile("{ .reg .pred over; again: mbarrier." LOOK ".parity.shared.b64 over, [%0], %1; "
                     "@!over bra again; }" ::"r"(shared_address(&word)),
                     "r"(phase & 1)
                     : "memory");
#undef LOOK
    }
};

/* x & mask | bits, as the one instruction that the compiler does not always find. */
DEVICE uint32_t mask_and_set(uint32_t x, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
}

/* (x & 0xFFFF) * FACTOR, in one instruction. */
template <uint8_t FACTOR> DEVICE uint32_t low_half_times(uint32_t x) {
    return __dp2a_lo(x, (uint32_t)FACTOR, 0U);
}

/* ---- half2: two FP16 values in a word, the first in the low bits ---- */

DEVICE uint32_t half2_pack(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE float2 half2_unpack(uint32_t pair) {
    float2 x;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(x.x), "=f"(x.y)
        : "r"(pair));
    return x;
}

/* One half in both places. The instruction that uses the result does this for free. */
DEVICE uint32_t half2_broadcast(uint32_t pair, bool second) {
    if (second)
        asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(pair));
    else
        asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(pair));
    return pair;
}

DEVICE uint32_t half2_mul(uint32_t a, uint32_t b) {
    uint32_t pair;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    return pair;
}

DEVICE uint32_t half2_fma(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t pair;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* ---- Tensor cores ---- */

/* c[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds the pairs a(g, 2t),
 * a(g + 8, 2t), a(g, 2t + 8), a(g + 8, 2t + 8); b(2t, g), b(2t + 8, g); and c(g, 2t), c(g + 8, 2t). */
DEVICE void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/* a b, with no accumulator, rounded to FP16. */
DEVICE uint2 mma_f16(uint4 a, uint32_t b0, uint32_t b1) {
    uint2 c;
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%8,%8};"
        : "=r"(c.x), "=r"(c.y)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1), "r"(0));
    return c;
}

/* Four 8 x 8 matrices in shared memory. Lane 8i + r names row r of the i-th, and gets pairs (g, 2t). */
DEVICE uint4 ldmatrix(const void *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

DEVICE uint4 ldmatrix_trans(const void *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}
