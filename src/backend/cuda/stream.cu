/* The way into a sublayer from the residual stream, and the way out of a mixer. */
#include "backend/cuda/transform.cuh"

namespace {

constexpr int EXPERT_BATCH = 8; /* outputs that are rotated back together */

DEVICE float block_squares(const Piece &x) {
    __shared__ float sums[WARP];
    const float sum = x.squares();
    if (lane_index() == 0) sums[threadIdx.x / WARP] = sum;
    __syncthreads();
    const int warps = blockDim.x / WARP;
    return warp_sum(sums[lane_index() & (warps - 1)], warps);
}

/* The outputs of a row's first experts on their way in. Past the last, it repeats with no weight. */
struct ExpertTerms {
    const Unrotation from;
    const uint4 *sources[EXPERT_BATCH];
    float weights[EXPERT_BATCH];
    uint4 sv[EXPERT_BATCH];

    DEVICE ExpertTerms(const enter_args &a, int row) : from(a.routed, threadIdx.x) {
        UNROLL for (int i = 0; i < EXPERT_BATCH; i++) {
            const int pair = row * a.route.active + min(i, a.route.active - 1);
            sources[i] = from.source(pair);
            weights[i] = i < a.route.active ? __ldcg(a.route.weight + pair) : 0.0F;
            sv[i] = from.signs(__ldcg(a.route.chosen + pair));
        }
    }
    DEVICE void stage() const {
        uint4 fetched[EXPERT_BATCH];
        UNROLL for (int i = 0; i < EXPERT_BATCH; i++) fetched[i] = from.fetch(sources[i]);
        UNROLL for (int i = 0; i < EXPERT_BATCH; i++) from.stage(1 + i, fetched[i]);
    }
    DEVICE void add_to(Piece &x) const {
        UNROLL for (int i = 0; i < EXPERT_BATCH; i++) x.add(from.finish_rotated(1 + i, sv[i]), weights[i]);
    }
};

/* The experts from `first` on, one by one. */
DEVICE void add_experts(const enter_args &a, int row, int first, Piece &x) {
    ROLLED for (int pair = row * a.route.active + first; pair < (row + 1) * a.route.active; pair++) {
        const Unrotation from(a.routed, threadIdx.x);
        __syncthreads();
        from.stage(0, from.fetch(from.source(pair)));
        __syncthreads();
        x.add(from.finish(0, pair, from.signs(__ldcg(a.route.chosen + pair))), __ldcg(a.route.weight + pair));
    }
}

/* A row of the stream, with the last sublayer's result added. BATCHED suits experts that are rotated. */
template <bool BATCHED> DEVICE Piece next_stream(const enter_args &a, int row) {
    const Unrotation pending(a.pending, threadIdx.x);
    const uint4 sv = pending.signs(0), *source = pending.source(row);
    const float *stream = settled(a.stream + (size_t)row * a.hidden);
    const float weight = a.routed.m ? __ldcg(a.pending_weight + row) : 1.0F;
    Piece x;
    auto add_pending = [&](auto meanwhile) {
        await_previous_kernel();
        const uint4 fetched = pending.fetch(source);
        x = Piece::load(stream, a.hidden, threadIdx.x);
        meanwhile();
        pending.stage(0, fetched);
        __syncthreads();
        x.add(pending.finish(0, row, sv), weight);
    };
    if constexpr (BATCHED) {
        const ExpertTerms terms(a, row);
        add_pending([&] { terms.stage(); });
        terms.add_to(x);
    } else {
        add_pending([] {});
    }
    if (a.routed.m) add_experts(a, row, BATCHED ? EXPERT_BATCH : 0, x);
    return x;
}

/* Grid: rows, and blocks that share a row's targets. */
template <bool BATCHED>
__global__ void __launch_bounds__(BATCHED ? MAX_ROUTED_HIDDEN / PIECE : MAX_SLICE_THREADS) enter(ARGUMENTS(enter_args) a) {
    admit_next_kernel();
    const int row = blockIdx.x, piece = threadIdx.x;
    const Piece norm = Piece::load(a.norm, a.hidden, piece);
    const Inlet inlet(a.targets[blockIdx.y], piece);
    const uint4 su = inlet.signs(0);
    uint4 *const target = inlet.target(row);

    const Piece stream = next_stream<BATCHED>(a, a.outputs ? a.outputs[row].row : row);
    Piece x = stream;
    x *= rsqrtf(__fdividef(block_squares(x), a.hidden) + a.eps);
    x *= norm;
    inlet.store(0, target, x, su);
    if (blockIdx.y > 0) return;

    if (a.next_stream) stream.store(a.next_stream + (size_t)row * a.hidden, a.hidden, piece);
    if (a.normed) x.store(a.normed + (size_t)row * a.hidden, a.hidden, piece);
    ROLLED for (int i = gridDim.y; i < a.target_count; i++) {
        const Inlet other(a.targets[i], piece);
        other.store(i % 2, other.target(row), x, other.signs(0));
    }
    if (a.normed && row == 0 && a.route.group_size > 1)
        ROLLED for (int i = threadIdx.x; i <= a.route.experts; i += blockDim.x) a.route.counts[i] = 0;
}

/* Grid: rows, slices. */
__global__ void __launch_bounds__(MAX_SLICE_THREADS) gate(ARGUMENTS(gate_args) a) {
    admit_next_kernel();
    const int row = blockIdx.x, piece = own_piece(blockIdx.y), lanes = a.head_dim / PIECE;
    const Unrotation gates(a.gates, piece);
    const Inlet inlet(a.target, piece);
    const uint4 sv = gates.signs(0), su = inlet.signs(0), *source = gates.source(row);
    uint4 *const target = inlet.target(row);
    const Piece norm = Piece::load(a.norm, a.norm ? a.head_dim : 0, piece & (lanes - 1));
    const float *mixed = settled(a.mixed + (size_t)row * a.width);
    await_previous_kernel();

    Piece x = Piece::load(mixed, a.width, piece);
    if (a.gates.sv) {
        gates.stage(0, gates.fetch(source));
        __syncthreads();
    }
    const Piece z = gates.finish(0, row, sv);
    if (a.norm) {
        x *= rsqrtf(__fdividef(x.squares(lanes), a.head_dim) + a.eps);
        x *= norm;
        x *= z;
    }
    if (a.gates.m) {
        UNROLL for (int i = 0; i < PIECE; i++) x.v[i] *= sigmoid(z.v[i]);
    }
    inlet.store(1, target, x, su);
}

} // namespace

void launch_enter(const device_queue *q, int rows, const enter_args *a) {
    int length = MAX(a->hidden, MAX(a->pending.m, a->routed.m));
    for (int i = 0; i < a->target_count; i++) length = MAX(length, a->targets[i].width);
    const dim3 grid(rows, rows <= SPREAD_ROWS ? a->target_count : 1);
    if (a->routed.sv)
        launch_slices<enter<true>>(q, grid, slice_threads(length), 1 + EXPERT_BATCH, *a);
    else
        launch_slices<enter<false>>(q, grid, slice_threads(length), 2, *a);
}

void launch_gate(const device_queue *q, int rows, const gate_args *a) {
    const int threads = MAX(slice_threads(a->target.n, a->target.su), slice_threads(a->gates.m, a->gates.sv));
    launch_slices<gate>(q, dim3(rows, CEIL_DIV(a->target.width, threads * PIECE)), threads, 2, *a);
}
