/* Around the experts' products: choosing them, and the activation in the middle. */
#include "backend/cuda/transform.cuh"

namespace {

struct Choice {
    int expert;
    float weight;
};

/* Lane i returns the i-th best expert. A key is a logit's top 23 bits, finer than the FP16 inputs that made
 * it, over its expert's id, so that keys are distinct and one integer maximum finds each winner. */
template <int LANE_KEYS> DEVICE Choice choose(const float *logits, int experts, int active) {
    constexpr uint32_t ID = MAX_EXPERTS - 1;
    uint32_t keys[LANE_KEYS], winner = 0, own = 0;
    UNROLL for (int i = 0; i < LANE_KEYS; i++) {
        int e = i * WARP + lane_index();
        uint32_t order = (uint32_t)(sampling_rank(__ldcg(logits + min(e, experts - 1)), 0) >> 32);
        keys[i] = e < experts ? max(order & ~ID, ID + 1) | (ID - e) : 0;
    }
    for (int round = 0; round < active; round++) {
        /* Less the last winner, the keys below it wrap round to the top and keep their order. */
        uint32_t best = 0;
        UNROLL for (uint32_t key : keys) best = max(best, key - winner);
        winner += __reduce_max_sync(ALL_LANES, best);
        if (round == lane_index()) own = winner;
    }
    float logit = sampling_rank_value((uint64_t)(own & ~ID) << 32), first = __shfl_sync(ALL_LANES, logit, 0);
    float weight = lane_index() < active ? __expf(logit - first) : 0.0F;
    return {(int)(ID - (own & ID)), weight / warp_sum(weight)};
}

DEVICE void record(const routing &r, int pair, Choice choice) {
    r.chosen[pair] = choice.expert;
    r.weight[pair] = choice.weight;
    if (r.group_size == 1) return;
    int place = atomicAdd(r.counts + choice.expert, 1);
    r.members[choice.expert * r.capacity + place] = pair;
    if (place % r.group_size == 0)
        r.groups[atomicAdd(r.counts + r.experts, 1)] = place / r.group_size << 16 | choice.expert;
}

/* Grid: rows, and blocks that share a row's operands: even ones the gates', odd ones the ups'. The last
 * records the choice. Every warp routes the row for itself. */
template <int LANE_KEYS> __global__ void __launch_bounds__(MAX_SLICE_THREADS) route(ARGUMENTS(route_args) a) {
    admit_next_kernel();
    const routing &r = a.route;
    const operand &to = blockIdx.y % 2 ? a.up : a.gate;
    const int row = blockIdx.x, first = blockIdx.y / 2, spread = gridDim.y / 2;
    const Inlet inlet(to, threadIdx.x);
    if (row == 0 && to.su && first < spread) { /* every expert's signs, since there will be no time later */
        const int share = CEIL_DIV(r.experts, spread);
        prefetch(to.su + min(first * share, r.experts - share) * to.n, share * to.n * sizeof(f16));
    }
    const float *logits = settled((const float *)a.logits.values + (size_t)row * a.logits.m);
    await_previous_kernel(a);

    const Piece x = Piece::load(a.normed + (size_t)row * a.hidden, a.hidden, threadIdx.x);
    const Choice choice = choose<LANE_KEYS>(logits, r.experts, r.active);
    uint4 next = inlet.signs(__shfl_sync(ALL_LANES, choice.expert, min(first, r.active - 1)));
    ROLLED for (int i = first, relay = 0; i < r.active; i += spread, relay ^= 1) {
        const uint4 su = next;
        if (i + spread < r.active) next = inlet.signs(__shfl_sync(ALL_LANES, choice.expert, i + spread));
        inlet.store(relay, inlet.target(row * r.active + i), x, su);
    }
    if (blockIdx.y < gridDim.y - 1) return;
    if (threadIdx.x == 0) a.shared_weight[row] = sigmoid(__ldcg(logits + r.experts));
    if ((int)threadIdx.x < r.active) record(r, row * r.active + threadIdx.x, choice);
}

/* Grid: rows; the chosen experts and then the dense MLP; slices. */
__global__ void __launch_bounds__(MAX_SLICE_THREADS) activate(ARGUMENTS(activate_args) a) {
    admit_next_kernel();
    const bool routed = (int)blockIdx.y < a.route.active;
    const mlp_middle &m = routed ? a.routed : a.dense;
    const int row = routed ? blockIdx.x * a.route.active + blockIdx.y : blockIdx.x,
              piece = own_piece(blockIdx.z);
    const int expert = routed ? __ldcg(a.route.chosen + row) : 0;
    const Unrotation gate(m.gate, piece), up(m.up, piece);
    const Inlet down(m.down, piece);
    const uint4 gate_sv = gate.signs(expert), up_sv = up.signs(expert), su = down.signs(expert);
    const uint4 *sources[] = {gate.source(row), up.source(row)};
    uint4 *const target = down.target(row);
    await_previous_kernel(a);

    const uint4 fetched[] = {gate.fetch(sources[0]), up.fetch(sources[1])};
    gate.stage(0, fetched[0]);
    up.stage(1, fetched[1]);
    __syncthreads();
    const Piece z = gate.finish(0, row, gate_sv);
    Piece x = up.finish(1, row, up_sv);
    UNROLL for (int i = 0; i < PIECE; i++) x.v[i] *= silu(z.v[i]);
    down.store(2, target, x, su);
}

int middle_threads(const mlp_middle &m) {
    int threads = MAX(slice_threads(m.gate.m, m.gate.sv), slice_threads(m.up.m, m.up.sv));
    return MAX(threads, slice_threads(m.down.n, m.down.su));
}

} // namespace

void launch_route(const device_queue *q, int rows, const route_args *a) {
    const dim3 grid(rows, rows <= SPREAD_ROWS ? 2 * a->route.active + 1 : 2);
    const int threads = slice_threads(MAX(a->gate.width, a->up.width));
    if (a->route.experts <= 8 * WARP)
        launch_slices<route<8>>(q, grid, threads, 2, *a);
    else
        launch_slices<route<MAX_EXPERTS / WARP>>(q, grid, threads, 2, *a);
}

void launch_activate(const device_queue *q, int rows, const activate_args *a) {
    const int threads = MAX(middle_threads(a->dense), middle_threads(a->routed));
    const int slices = CEIL_DIV(MAX(a->dense.down.width, a->routed.down.width), threads * PIECE);
    launch_slices<activate>(q, dim3(rows, a->route.active + 1, slices), threads, 3, *a);
}
