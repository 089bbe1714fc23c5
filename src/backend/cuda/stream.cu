/* The way into a sublayer from the residual stream, and the way out of a mixer. */
#include "backend/cuda/slice.cuh"

namespace {

DEVICE float block_sum(float x) {
    __shared__ float sums[WARP];
    x = warp_sum(x);
    if (lane_index() == 0) sums[threadIdx.x / WARP] = x;
    __syncthreads();
    const int warps = blockDim.x / WARP;
    return warp_sum(sums[lane_index() & (warps - 1)], warps);
}

DEVICE Slice sum_terms(const enter_args &a, int row) {
    constexpr int BATCH = 3; /* loads in flight */
    const float *terms = a.pending.values + (size_t)row * a.pending.stride;
    Slice sum = {};
    for (int first = 0; first < a.terms; first += BATCH) {
        Slice batch[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            batch[i] = Slice::load(terms + (first + i) * a.pending.m, first + i < a.terms ? a.pending.m : 0);
        }
        UNROLL for (const Slice &term : batch) sum += term;
    }
    return sum;
}

/* Grid: rows, and blocks that share a row's targets. */
__global__ void __launch_bounds__(MAX_TRANSFORM / SLICE) enter(ARGUMENTS(enter_args) a) {
    admit_next_kernel();
    const int row = blockIdx.x, source = a.outputs ? a.outputs[row].row : row;
    const Slice norm = Slice::load(a.norm, a.hidden);
    const Scales sv = Scales::load(a.pending.sv, 0, a.pending.m, 0);
    Scales su = Scales::load(a.targets[blockIdx.y].su, 0, a.targets[blockIdx.y].n, 0);
    await_previous_kernel();

    Slice x = Slice::load(a.stream + (size_t)source * a.hidden, a.hidden), pending = sum_terms(a, source);
    unrotate(pending, a.pending, sv);
    x += pending;
    if (a.next_stream && blockIdx.y == 0) x.store(a.next_stream + (size_t)row * a.hidden, a.hidden);

    x *= rsqrtf(block_sum(x.squares(0) + x.squares(1)) / a.hidden + a.eps);
    x *= norm;
    if (a.normed && blockIdx.y == 0) x.store(a.normed + (size_t)row * a.hidden, a.hidden);

    for (int i = blockIdx.y; i < a.target_count; i += gridDim.y) {
        if (i != (int)blockIdx.y) su = Scales::load(a.targets[i].su, 0, a.targets[i].n, 0);
        store_operand(x, a.targets[i], su, row, 0);
    }
}

/* Grid: rows, slices. */
__global__ void __launch_bounds__(MAX_TRANSFORM / SLICE) gate(ARGUMENTS(gate_args) a) {
    admit_next_kernel();
    const int row = blockIdx.x, slice = blockIdx.y;
    const Scales su = Scales::load(a.target.su, 0, a.target.n, slice);
    const Slice norm =
        Slice::gather(a.norm, a.norm ? a.width : 0, slice, [&](int i) { return i % a.head_dim; });
    await_previous_kernel();

    /* Attention's gates follow each head's query. */
    Slice gates = Slice::gather(a.gates + (size_t)row * a.gate_stride, a.gates ? a.width : 0, slice,
                                [&](int i) { return a.norm ? i : i + (i / a.head_dim + 1) * a.head_dim; });
    Slice x = Slice::load(a.mixed + (size_t)row * a.width, a.width, slice);
    if (a.norm) {
        UNROLL for (int h = 0; h < 2; h++) {
            float scale = rsqrtf(warp_sum(x.squares(h), a.head_dim / 4) / a.head_dim + a.eps);
            UNROLL for (int i = h * 4; i < h * 4 + 4; i++) x.v[i] *= scale * norm.v[i] * silu(gates.v[i]);
        }
    } else if (a.gates) {
        UNROLL for (int i = 0; i < SLICE; i++) x.v[i] *= sigmoid(gates.v[i]);
    }
    store_operand(x, a.target, su, row, slice);
}

} // namespace

void launch_enter(const device_queue *q, int rows, const enter_args *a) {
    int length = MAX(a->hidden, a->pending.m);
    for (int i = 0; i < a->target_count; i++) length = MAX(length, a->targets[i].width);
    launch_slices<enter>(q, dim3(rows, rows <= SPREAD_ROWS ? a->target_count : 1), slice_threads(length), *a);
}

void launch_gate(const device_queue *q, int rows, const gate_args *a) {
    int threads = slice_threads(a->target.n, a->target.su);
    launch_slices<gate>(q, dim3(rows, CEIL_DIV(a->target.width, threads * SLICE)), threads, *a);
}
