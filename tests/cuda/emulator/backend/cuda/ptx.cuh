/* The plain twin of src/backend/cuda/ptx.cuh, which it shadows. */
#pragma once

#include "base/number.h"
#include "language.h"

#define DEVICE inline
#define OUT_OF_LINE inline

uint8_t *shared_memory();

/* A copy poisons its target at once, and lands only when it is waited for. */
void cp_async(void *to, const void *from, bool valid = true);
void cp_async_commit();
void emulate_copy_wait(size_t pending);

template <int PENDING> void cp_async_wait() {
    emulate_copy_wait(PENDING);
}

inline void pdl_launch_dependents() {}
inline void scheduling_barrier(uint32_t = 0) {}
inline void prefetch_line(const void *) {}
inline void pdl_wait(uint32_t = 0) {}
inline void cp_async_word(void *to, const void *from) {
    memcpy(to, from, 4);
}

inline void warp_prefetch(const void *, int) {}

void spin_yield();
constexpr auto block_barrier = __syncthreads;

struct MBarrier {
    int warps, arrivals;

    void open(int count) {
        *this = {count, 0};
    }
    void arrive() {
        __syncwarp();
        arrivals += threadIdx.x % 32 == 0;
    }
    void wait(int phase) const {
        while (arrivals / warps <= phase) spin_yield();
    }
};

template <class T> void store_relaxed(T *to, T x) {
    *to = x;
}

inline uint4 load_relaxed(const uint4 *from) {
    return *from;
}

inline void store_if(bool wanted, float *to, float x) {
    if (wanted) *to = x;
}

template <class T> T materialize(T x) {
    return x;
}

inline uint32_t mask_and_set(uint32_t x, uint32_t mask, uint32_t bits) {
    return (x & mask) | bits;
}

template <uint8_t FACTOR> uint32_t low_half_times(uint32_t x) {
    return (x & 0xFFFF) * FACTOR;
}

inline uint32_t half2_pack(float first, float second) {
    return f16_from_float(first) | (uint32_t)f16_from_float(second) << 16;
}

inline float2 half2_unpack(uint32_t pair) {
    return {f16_to_float((f16)pair), f16_to_float((f16)(pair >> 16))};
}

inline uint32_t half2_broadcast(uint32_t pair, bool second) {
    return (second ? pair >> 16 : pair & 0xFFFF) * 0x10001;
}

inline uint32_t half2_fma(uint32_t a, uint32_t b, uint32_t c) {
    float2 x = half2_unpack(a), y = half2_unpack(b), z = half2_unpack(c);
    return half2_pack(x.x * y.x + z.x, x.y * y.y + z.y);
}

inline uint32_t half2_mul(uint32_t a, uint32_t b) {
    return half2_fma(a, b, 0x80008000);
}

inline float fast_exp2(float x) {
    return x < -126 ? 0 : exp2f(x);
}

void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1);

inline uint2 mma_f16(uint4 a, uint32_t b0, uint32_t b1) {
    float c[4] = {};
    mma(c, a, b0, b1);
    return {half2_pack(c[0], c[1]), half2_pack(c[2], c[3])};
}

template <bool TRANSPOSED> uint4 emulate_matrices(const void *row) {
    Exchange<const uint16_t *> rows((const uint16_t *)row);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    uint32_t m[4] = {};
    for (int i = 0; i < 8; i++) {
        const int column = t * 2 + i % 2;
        m[i / 2] |= (uint32_t)(TRANSPOSED ? rows[i / 2 * 8 + column][g] : rows[i / 2 * 8 + g][column])
                    << i % 2 * 16;
    }
    return {m[0], m[1], m[2], m[3]};
}

constexpr auto ldmatrix = emulate_matrices<false>, ldmatrix_trans = emulate_matrices<true>;
