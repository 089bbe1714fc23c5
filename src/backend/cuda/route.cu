/* Top-k routing. Each expert has a rotation of its own, so this also makes the experts' gate and up
 * inputs. */
#include "backend/cuda/row_ops.cuh"

namespace {

constexpr int SPREAD_ROWS = 32; /* with this few, a row's rotations are spread over more blocks */

DEVICE void store_route(const routing &r, int pair, int expert, float weight) {
    r.topk_ids[pair] = expert;
    r.topk_weights[pair] = weight;
    if (r.group_size == 1) return;
    int slot = atomicAdd(r.counts + expert, 1);
    r.sorted_pairs[expert * r.capacity + slot] = pair;
    if (slot % r.group_size == 0)
        r.groups[atomicAdd(r.counts + r.experts, 1)] = slot / r.group_size << 16 | expert;
}

/* Grid: rows, and the blocks that share a row. Each repeats the routing. Even ones then make gate inputs,
 * odd ones make up inputs, and the last stores the routes. A lane holds PIECES pieces of the logits. */
template <int PIECES> __global__ void __launch_bounds__(MAX_SLICE_THREADS) route(ARGUMENTS(route_args) a) {
    __shared__ int topk_ids[MAX_ACTIVE_EXPERTS];
    pdl_launch_dependents();
    const routing &r = a.route;
    const matmul_input &to = blockIdx.y % 2 ? a.up : a.gate;
    const int row = blockIdx.x, first = blockIdx.y / 2, spread = gridDim.y / 2;
    const InputRotation rotate(to, threadIdx.x);
    const int share = CEIL_DIV(r.experts, spread * (int)gridDim.x), from = (row * spread + first) * share;
    /* Together the blocks prefetch every expert's su, which is needed as soon as the choice is known. */
    if (to.su && first < spread && from < r.experts)
        prefetch(to.su + from * to.n, min(share, r.experts - from) * to.n * sizeof(f16));
    const float *logits = materialize((const float *)a.logits.values + (size_t)row * a.logits.m);
    pdl_wait(a);

    const Piece x = Piece::load(a.normed + (size_t)row * a.hidden, a.hidden, threadIdx.x);
    uint32_t key = 0;
    if (warp_index() == 0) {
        Piece own[PIECES];
        UNROLL for (int i = 0; i < PIECES; i++) own[i] =
            Piece::load(logits, r.experts, i * WARP + lane_index());
        key = top_k(own, r.experts, r.top_k);
        if (lane_index() < r.top_k) topk_ids[lane_index()] = expert_of(key);
    }
    __syncthreads();
    uint4 next = rotate.signs(topk_ids[min(first, r.top_k - 1)]);
    NO_UNROLL for (int i = first, buffer = 0; first < spread && i < r.top_k; i += spread, buffer ^= 1) {
        const uint4 su = next;
        if (i + spread < r.top_k) next = rotate.signs(topk_ids[i + spread]);
        rotate.store(staging_at(buffer), rotate.destination(row * r.top_k + i), rotate.with_signs(x, su));
    }
    if (blockIdx.y < gridDim.y - 1) return;
    const float weight = top_k_softmax(key, r.top_k);
    if ((int)threadIdx.x < r.top_k) store_route(r, row * r.top_k + threadIdx.x, expert_of(key), weight);
    if (a.shared_weight && threadIdx.x == blockDim.x - 1)
        a.shared_weight[row] = sigmoid(__ldcg(logits + r.experts));
}

} // namespace

void launch_route(const device_queue *q, int rows, const route_args *a) {
    const int apart = (q->sm_count / rows - 1) / 2, spread = MIN(a->route.top_k, apart > 1 ? apart : 4);
    const dim3 grid(rows, rows <= SPREAD_ROWS ? 2 * spread + 1 : 2);
    const int threads = slice_threads(MAX(a->gate.width, a->up.width));
    if (a->route.experts <= CHUNK)
        launch_spread<route<1>>(q, grid, threads, 2, *a);
    else
        launch_spread<route<MAX_EXPERTS / CHUNK>>(q, grid, threads, 2, *a);
}
