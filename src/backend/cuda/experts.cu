/* Around the experts' products: choosing them, the activation in the middle, and weighing their outputs. */
#include "backend/cuda/slice.cuh"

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

/* Grid: rows, and blocks that share a row's operands. Every warp routes the row for itself. */
__global__ void __launch_bounds__(MAX_TRANSFORM / SLICE) route(ARGUMENTS(route_args) a) {
    admit_next_kernel();
    const routing &r = a.route;
    const int row = blockIdx.x;
    const Slice x = Slice::load(a.normed + (size_t)row * a.hidden, a.hidden);
    await_previous_kernel();

    const float *logits = a.logits.values + (size_t)row * a.logits.stride;
    const Choice choice = r.experts <= 8 * WARP ? choose<8>(logits, r.experts, r.active)
                                                : choose<MAX_EXPERTS / WARP>(logits, r.experts, r.active);
    auto scales = [&](int i) {
        const operand &to = i % 2 ? a.up : a.gate;
        return Scales::load(to.su, __shfl_sync(ALL_LANES, choice.expert, i / 2), to.n, 0);
    };
    Scales su = scales(blockIdx.y);
    if (blockIdx.y == 0 && (int)threadIdx.x < r.active) record(r, row * r.active + threadIdx.x, choice);
    if (blockIdx.y == gridDim.y - 1 && threadIdx.x == 0)
        a.shared_weight[row] = sigmoid(__ldcg(logits + r.experts));

    for (int i = blockIdx.y; i < 2 * r.active; i += gridDim.y) {
        const Scales current = su;
        if (i + (int)gridDim.y < 2 * r.active) su = scales(i + gridDim.y);
        store_operand(x, i % 2 ? a.up : a.gate, current, row * r.active + i / 2, 0);
    }
}

/* Grid: rows; the chosen experts and then the dense MLP; slices. */
__global__ void __launch_bounds__(MAX_TRANSFORM / SLICE) activate(ARGUMENTS(activate_args) a) {
    admit_next_kernel();
    const bool routed = (int)blockIdx.y < a.route.active;
    const mlp_middle &m = routed ? a.routed : a.dense;
    const int row = routed ? blockIdx.x * a.route.active + blockIdx.y : blockIdx.x, slice = blockIdx.z;
    const int expert = routed ? __ldcg(a.route.chosen + row) : 0;
    const Scales gate_sv = Scales::load(m.gate.sv, expert, m.gate.m, slice);
    const Scales up_sv = Scales::load(m.up.sv, expert, m.up.m, slice);
    const Scales su = Scales::load(m.down.su, expert, m.down.n, slice);
    await_previous_kernel();

    Slice gate = load_product(m.gate, row, slice), x = load_product(m.up, row, slice);
    unrotate(gate, m.gate, gate_sv);
    unrotate(x, m.up, up_sv);
    UNROLL for (int i = 0; i < SLICE; i++) x.v[i] *= silu(gate.v[i]);
    store_operand(x, m.down, su, row, slice);
}

/* One expert's output on its way in. */
struct Term {
    const product *from;
    int row;
    float weight;
    Scales sv;

    DEVICE Term(const combine_args &a, int choice) {
        const bool routed = choice < a.route.active;
        from = routed ? &a.routed : &a.shared;
        row = routed ? blockIdx.x * a.route.active + choice : blockIdx.x;
        weight = __ldcg((routed ? a.route.weight : a.shared_weight) + row);
        sv = Scales::load(from->sv, routed ? __ldcg(a.route.chosen + row) : 0, from->m, 0);
    }
};

/* Grid: rows, terms. One block sums in the order in which `enter` sums several blocks' terms. */
__global__ void __launch_bounds__(MAX_TRANSFORM / SLICE) combine(ARGUMENTS(combine_args) a) {
    admit_next_kernel();
    Term term(a, blockIdx.y);
    await_previous_kernel();

    Slice sum = {};
    for (int choice = blockIdx.y; choice <= a.route.active; choice += gridDim.y) {
        Slice x = load_product(*term.from, term.row, 0);
        const Term current = term;
        if (choice + (int)gridDim.y <= a.route.active) term = Term(a, choice + gridDim.y);
        unrotate(x, *current.from, current.sv);
        x *= current.weight;
        sum += x;
    }
    sum.store(a.terms + ((size_t)blockIdx.x * gridDim.y + blockIdx.y) * a.hidden, a.hidden);

    if (blockIdx.x == 0 && blockIdx.y == 0 && a.route.group_size > 1)
        for (int i = threadIdx.x; i <= a.route.experts; i += blockDim.x) a.route.counts[i] = 0;
}

int middle_threads(const mlp_middle &m) {
    int threads = MAX(slice_threads(m.gate.m, m.gate.sv), slice_threads(m.up.m, m.up.sv));
    return MAX(threads, slice_threads(m.down.n, m.down.su));
}

} // namespace

void launch_route(const device_queue *q, int rows, const route_args *a) {
    dim3 grid(rows, rows <= SPREAD_ROWS ? 2 * a->route.active : 1);
    launch_slices<route>(q, grid, slice_threads(MAX(a->gate.width, a->up.width)), *a);
}

void launch_activate(const device_queue *q, int rows, const activate_args *a) {
    int threads = MAX(middle_threads(a->dense), middle_threads(a->routed));
    int slices = CEIL_DIV(MAX(a->dense.down.width, a->routed.down.width), threads * SLICE);
    launch_slices<activate>(q, dim3(rows, a->route.active + 1, slices), threads, *a);
}

void launch_combine(const device_queue *q, int rows, const combine_args *a) {
    dim3 grid(rows, combine_terms(rows, a->route.active));
    launch_slices<combine>(q, grid, slice_threads(MAX(a->routed.m, a->shared.m)), *a);
}
