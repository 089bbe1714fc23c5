/* gemm_add on a GPU. Each sum takes its terms in order, by FP32 fused multiply-adds, so the bits are the
 * CPU's. That rules out tensor cores and splitting the depth; but the bus, not this kernel, sets the pace. */
#include "base/number.h"
#include "convert/encoder/gpu_kernels.h"

namespace {

constexpr int SIDE = 16, PATCH = 4; /* a block is SIDE x SIDE threads, each with PATCH x PATCH sums */
constexpr int THREADS = SIDE * SIDE, PANEL = SIDE * PATCH, DEPTH_BLOCK = 32;

/* A block's columns of b, or its rows of a, for DEPTH_BLOCK terms. The padding spreads a's over the banks. */
struct alignas(16) Panel {
    float of[DEPTH_BLOCK][PANEL + PATCH];
};

/* `from` is [terms][width] if `by_term`, and else [width][terms]. It starts at the panel's corner. */
__device__ inline void panel_load(Panel &to, const float *from, size_t stride, bool by_term, int width,
                                  int terms) {
#pragma unroll
    for (int first = 0; first < DEPTH_BLOCK * PANEL; first += THREADS) {
        const int index = first + threadIdx.x;
        const int k = by_term ? index / PANEL : index % DEPTH_BLOCK;
        const int i = by_term ? index % PANEL : index / DEPTH_BLOCK;
        to.of[k][i] = k < terms && i < width ? __ldg(from + (by_term ? k * stride + i : i * stride + k)) : 0;
    }
}

/* Grid: panels of columns, and of rows. */
__global__ void __launch_bounds__(THREADS) gemm_kernel(const __grid_constant__ gemm_kernel_args args) {
    __shared__ Panel a, b;
    const gemm_args &p = args.p;
    const int top = blockIdx.y * PANEL, left = blockIdx.x * PANEL;
    const int row = threadIdx.x / SIDE * PATCH, col = threadIdx.x % SIDE * PATCH;
    const bool inside = top + row < p.rows && left + col < p.cols;
    float *const c = p.c.data + (inside ? (top + row) * p.c.stride + left + col : 0);

    float sums[PATCH * PATCH];
#pragma unroll
    for (int n = 0; n < PATCH * PATCH; n++)
        sums[n] = inside && !args.from_zero ? c[n / PATCH * p.c.stride + n % PATCH] : 0;
    for (int term = 0; term < p.depth; term += DEPTH_BLOCK) {
        const int terms = min(+DEPTH_BLOCK, p.depth - term);
        const size_t a_corner = p.transposed ? term * p.a.stride + top : top * p.a.stride + term;
        panel_load(a, p.a.data + a_corner, p.a.stride, p.transposed, p.rows - top, terms);
        panel_load(b, p.b.data + term * p.b.stride + left, p.b.stride, true, p.cols - left, terms);
        __syncthreads();
#pragma unroll 8
        for (int k = 0; k < terms; k++) {
            const float4 u = *(const float4 *)&a.of[k][row], v = *(const float4 *)&b.of[k][col];
            const float x[] = {u.x, u.y, u.z, u.w}, y[] = {v.x, v.y, v.z, v.w};
#pragma unroll
            for (int n = 0; n < PATCH * PATCH; n++) sums[n] = fmaf(x[n / PATCH], y[n % PATCH], sums[n]);
        }
        __syncthreads();
    }
    if (!inside) return;
#pragma unroll
    for (int n = 0; n < PATCH * PATCH; n++) c[n / PATCH * p.c.stride + n % PATCH] = sums[n];
}

} // namespace

cudaError_t launch_encoder_gemm(cudaStream_t stream, const gemm_kernel_args *a) {
    const dim3 grid(CEIL_DIV(a->p.cols, PANEL), CEIL_DIV(a->p.rows, PANEL));
    const cudaLaunchConfig_t config = {grid, dim3(THREADS), 0, stream, nullptr, 0};
    return cudaLaunchKernelEx(&config, gemm_kernel, *a);
}
