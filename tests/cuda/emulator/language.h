/* As much of CUDA C++ as the kernels use, for a host compiler. */
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>

#include "cuda_runtime_api.h"

#define __host__
#define __device__
#define __global__
#define __maxnreg__(count)
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static /* a kernel whose blocks wait for each other must not use it */

using std::isfinite;
using std::max;
using std::min;

struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

/* ---- Launching ---- */

enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout };
enum { cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaLaunchAttribute {
    int id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

cudaError_t emulate_launch(const cudaLaunchConfig_t &config, std::function<void()> thread);

template <class Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Args), const Args &args) {
    return emulate_launch(*config, [kernel, args] { kernel(args); });
}

struct cudaFuncAttributes {
    size_t sharedSizeBytes;
    int ptxVersion;
};

int emulated_architecture();

template <class Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, Kernel) {
    *attributes = {0, emulated_architecture()};
    return cudaSuccess;
}

template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel, int, int) {
    return cudaSuccess;
}

/* ---- Threads that meet ---- */

void __syncthreads();

/* Waits for the warp's other lanes, and returns what all 32 brought. */
struct alignas(8) Offer {
    uint8_t bytes[24];
};
const Offer *emulate_exchange(const Offer &own, bool *first = nullptr);

template <class T> struct Exchange {
    const Offer *offers;
    bool first; /* no other lane has gone on yet */

    explicit Exchange(const T &value) {
        static_assert(sizeof value <= sizeof(Offer));
        Offer own;
        memcpy(own.bytes, &value, sizeof value);
        offers = emulate_exchange(own, &first);
    }
    T operator[](unsigned lane) const {
        T value;
        memcpy(&value, offers[lane % 32].bytes, sizeof value);
        return value;
    }
};

inline void __syncwarp() {
    emulate_exchange({});
}

template <class T> T __shfl_sync(unsigned, T value, unsigned lane, unsigned width = 32) {
    return Exchange<T>(value)[threadIdx.x / width * width + lane % width];
}

template <class T> T __shfl_xor_sync(unsigned, T value, int mask) {
    return Exchange<T>(value)[threadIdx.x ^ mask];
}

template <class T> T __shfl_up_sync(unsigned, T value, unsigned distance) {
    return Exchange<T>(value)[threadIdx.x % 32 < distance ? threadIdx.x : threadIdx.x - distance];
}

inline uint32_t __reduce_max_sync(unsigned, uint32_t value) {
    Exchange<uint32_t> all(value);
    for (int lane = 0; lane < 32; lane++) value = max(value, all[lane]);
    return value;
}

inline uint32_t __ballot_sync(unsigned, bool vote) {
    Exchange<bool> all(vote);
    uint32_t votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= (uint32_t)all[lane] << lane;
    return votes;
}

/* ---- One thread ---- */

template <class T> T __ldg(const T *from) {
    return *from;
}

template <class T> T __ldcg(const T *from) {
    return *from;
}

template <class T> T __ldca(const T *from) {
    return *from;
}

template <class T> void __stcg(T *to, T value) {
    *to = value;
}

template <class T, class U> T atomicAdd(T *to, U value) {
    return (*to += value) - value;
}

inline void atomicMax(uint32_t *to, uint32_t value) {
    *to = max(*to, value);
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int shift) {
    return (uint32_t)(((uint64_t)high << 32 | low) >> shift);
}

inline void sincospif(float x, float *sine, float *cosine) {
    sincosf(x * (float)M_PI, sine, cosine);
}

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __expf expf
#define __logf logf
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1 / sqrtf(x))
#define __trap abort
