/* From attention's products to its inputs: norms and rotary positions, then queries and the cache in FP16. */
#include "backend/cuda/slice.cuh"

namespace {

/* Grid: rows; the slices of q, of k and of v. */
__global__ void __launch_bounds__(SLICE_THREADS) project(ARGUMENTS(rope_args) a) {
    admit_next_kernel();
    int which = 0, slice = blockIdx.y;
    while (slice * SLICE_THREADS * SLICE >= a.qkv[which].m)
        slice -= CEIL_DIV(a.qkv[which++].m, SLICE_THREADS * SLICE);
    const product &p = a.qkv[which];
    const Scales sv = Scales::load(p.sv, 0, p.m, slice);
    await_previous_kernel();

    Slice x = load_folded(p, blockIdx.x, slice);
    unrotate(x, p, sv);
    x.store(a.projected[which] + (size_t)blockIdx.x * p.m, p.m, slice);
}

constexpr int WARPS = 8, LANE_VALUES = MAX_HEAD_DIM / WARP;

/* Grid: rows; a warp for each head of q, of k and of v. */
__global__ void __launch_bounds__(WARPS *WARP) rope(ARGUMENTS(rope_args) a) {
    __shared__ float2 turns[MAX_HEAD_DIM / 2];
    __shared__ __align__(8) float heads[WARPS][MAX_HEAD_DIM];
    admit_next_kernel();
    const attention_shape &s = a.shape;
    const device_row row = a.rows[blockIdx.x];
    const int lane = lane_index(), half = a.rotary_dim / 2;
    if ((int)threadIdx.x < half)
        sincosf((float)row.position * __ldg(a.frequency + threadIdx.x), &turns[threadIdx.x].y,
                &turns[threadIdx.x].x);
    __syncthreads();

    const int index = blockIdx.y * WARPS + warp_index();
    if (index >= s.heads + 2 * s.kv_heads) return;
    const int which = index < s.heads ? 0 : 1 + (index - s.heads) / s.kv_heads;
    const int head = which == 0 ? index : (index - s.heads) % s.kv_heads;
    const float *norm = which == 0 ? a.q_norm : which == 1 ? a.k_norm : nullptr;
    const float *from = a.projected[which] + (size_t)blockIdx.x * a.qkv[which].m +
                        head * (which ? s.head_dim : a.query_stride);
    f16 *to = which == 0 ? a.queries + ((size_t)blockIdx.x * s.heads + head) * s.padded_dim
                         : (f16 *)(a.spans[row.span].pages[row.position / PAGE_KEYS] + s.page_offset) +
                               ((index - s.heads) * PAGE_KEYS + row.position % PAGE_KEYS) * s.padded_dim;
    float x[LANE_VALUES], weight[LANE_VALUES], squares = 0;
    UNROLL for (int i = 0; i < LANE_VALUES; i++) {
        weight[i] = norm && i * WARP + lane < s.head_dim ? __ldg(norm + i * WARP + lane) : 1.0F;
    }
    await_previous_kernel();

    UNROLL for (int i = 0; i < LANE_VALUES; i++) x[i] =
        i * WARP + lane < s.head_dim ? __ldcg(from + i * WARP + lane) : 0.0F;
    UNROLL for (float value : x) squares = fmaf(value, value, squares);
    const float scale = norm ? rsqrtf(warp_sum(squares) / s.head_dim + a.eps) : 1.0F;
    float *values = heads[threadIdx.x / WARP];
    UNROLL for (int i = 0; i < LANE_VALUES; i++) values[i * WARP + lane] = x[i] * scale * weight[i];
    __syncwarp();

    for (int i = lane; i < half && which < 2; i += WARP) {
        float first = values[i], second = values[i + half];
        values[i] = first * turns[i].x - second * turns[i].y;
        values[i + half] = second * turns[i].x + first * turns[i].y;
    }
    __syncwarp();
    for (int i = lane * 2; i < s.padded_dim; i += WARP * 2)
        *(uint32_t *)(to + i) = pair_from_floats(values[i], values[i + 1]);
}

} // namespace

void launch_rope(const device_queue *q, int rows, const rope_args *a) {
    int slices = 0;
    for (const product &p : a->qkv) slices += CEIL_DIV(p.m, SLICE_THREADS * SLICE);
    launch_slices<project>(q, dim3(rows, slices), SLICE_THREADS, *a);
    launch<rope>(q, dim3(rows, CEIL_DIV(a->shape.heads + 2 * a->shape.kv_heads, WARPS)), WARPS * WARP, 0, *a);
}
