/* Attention for tiles of 64 queries, which are the rows of its matmuls.
 *
 * Two warpgroups each hold all the queries, sixteen to a warp. A warpgroup scores half of a page's keys,
 * exchanges their exponentials with the other, and then sums half of the values' dimensions. The queries
 * pass through the ring's last tile before any keys or values need it. */
#include "backend/cuda/attention.cuh"

namespace {

constexpr int WARPGROUP_WARPS = WARPS / 2, HALF_PAGE = PAGE_KEYS / 2;
static_assert((int)Q64_QUERIES == PAGE_KEYS && Q64_QUERIES == WARPGROUP_WARPS * 16);

template <int DIM, int SLOTS> struct Shared {
    Panel ring[SLOTS][DIM / QUAD];
    RowProgress progress;
    /* What a lane exchanges with its twin in the other warpgroup. */
    float2 max_scores[2][WARPGROUP_WARPS][WARP];
    float4 sums[2][WARPGROUP_WARPS][WARP];
    uint4 probs[PAGE_KEYS / 16][WARPGROUP_WARPS][WARP];
};

/* A warp's 16 queries. With g = lane / 4, a lane has a part of queries g and g + 8. */
template <int DIM> struct Queries {
    static constexpr int PANELS = CEIL_DIV(DIM / QUAD, 2); /* of the values, for each group */
    const int warpgroup = warp_index() / WARPGROUP_WARPS;
    const int warp = warp_index() % WARPGROUP_WARPS;
    const int lane = lane_index();
    uint4 operands[DIM / 16];
    Softmax softmax[2];
    float scores[HALF_PAGE / 8][4] = {};
    float split[PANELS][QUAD / 8][4] = {};
    float section[PANELS][QUAD / 8][4] = {};

    DEVICE int query(int i) const {
        return warp * 16 + i * 8 + lane / 4;
    }
    DEVICE bool has_values() const {
        return warpgroup * QUAD < DIM;
    }

    DEVICE static void fetch(const Task &task, Panel *tile) {
        const TileLoader<DIM, THREADS> loader;
        NO_UNROLL for (int row = 0; row < Q64_QUERIES; row += loader.ROWS) {
            const f16 *query = task.a.queries + task.index_of(loader.first_row + row) * DIM;
            cp_async(loader.place(tile, row), (const uint4 *)query + loader.piece);
        }
        cp_async_commit();
    }
    DEVICE void load(const Panel *tile) {
        UNROLL for (int d = 0; d < DIM / 16; d++) {
            operands[d] = ldmatrix(&tile[d / 4][warp * 16 + lane % 16][(d % 4 * 2 + lane / 16) ^ lane % 8]);
        }
    }

    /* Leaves the greatest of each query's scores in `max_scores`. */
    DEVICE void score(const Task &task, int key, const Panel *keys,
                      float2 (&max_scores)[2][WARPGROUP_WARPS][WARP]) {
        wgmma_fence();
        UNROLL for (int d = 0; d < DIM / QUAD; d++)
            panel_mma_nt(scores, operands + d * 4, keys[d] + warpgroup * HALF_PAGE, d > 0);
        wgmma_commit();
        wgmma_wait<0>();

        float max_score[] = {softmax[0].split.max_score, softmax[1].split.max_score};
        UNROLL for (int e = 0; e < HALF_PAGE / 2; e++) {
            float &score = scores[e / 4][e % 4];
            score = softmax[e / 2 % 2].masked(materialize(score),
                                              key + warpgroup * HALF_PAGE + e / 4 * 8 + lane % 4 * 2 + e % 2,
                                              task.scale);
            max_score[e / 2 % 2] = fmaxf(max_score[e / 2 % 2], score);
        }
        UNROLL for (int i = 0; i < 4; i++) max_score[i % 2] =
            fmaxf(max_score[i % 2], __shfl_xor_sync(ALL_LANES, max_score[i % 2], 1 + i / 2));
        max_scores[warpgroup][warp][lane] = {max_score[0], max_score[1]};
    }

    /* Leaves the exponentials and their sums in shared memory. Returns the max scores that they are
     * relative to. */
    template <class Exchange> DEVICE float2 softmax_page(Exchange &exchange) {
        const float2 first = exchange.max_scores[0][warp][lane], second = exchange.max_scores[1][warp][lane];
        const float max_score[] = {fmaxf(first.x, second.x), fmaxf(first.y, second.y)};
        float sums[4] = {};
        UNROLL for (int e = 0; e < HALF_PAGE / 2; e++) {
            float &score = scores[e / 4][e % 4];
            sums[e % 4] += score = fast_exp2(score - max_score[e / 2 % 2]);
        }
        exchange.sums[warpgroup][warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
        UNROLL for (int k = 0; k < 2; k++) {
            auto pair = [&](int i) {
                return half2_pack(scores[k * 2 + i / 2][i % 2 * 2], scores[k * 2 + i / 2][i % 2 * 2 + 1]);
            };
            exchange.probs[warpgroup * 2 + k][warp][lane] = {pair(0), pair(1), pair(2), pair(3)};
        }
        return {max_score[0], max_score[1]};
    }

    template <class Exchange>
    DEVICE void add_values(const Exchange &exchange, float2 max_score, const Panel *values, bool ends_split) {
        const float4 x = exchange.sums[0][warp][lane], y = exchange.sums[1][warp][lane];
        const float rescale[] = {softmax[0].add(max_score.x, warp_sum((x.x + y.x) + (x.y + y.y), 4)),
                                 softmax[1].add(max_score.y, warp_sum((x.z + y.z) + (x.w + y.w), 4))};
        uint4 probs[PAGE_KEYS / 16];
        UNROLL for (int k = 0; k < PAGE_KEYS / 16; k++) probs[k] = materialize(exchange.probs[k][warp][lane]);
        each_sum([&](float &sum, float &, int i) { sum = materialize(sum * rescale[i]); });
        wgmma_fence();
        UNROLL for (int p = 0; p < PANELS; p++)
            panel_mma_nn(split[p], probs, values[has_values() * warpgroup * PANELS + p]);
        wgmma_commit();
        wgmma_wait<0>();
        each_sum([](float &sum, float &, int) { sum = materialize(sum); });
        if (!ends_split) return;

        const float2 factors[] = {softmax[0].end_split(), softmax[1].end_split()};
        each_sum(
            [&](float &sum, float &all, int i) { all = SoftmaxStats::blend(all, sum, factors[i]), sum = 0; });
    }

    DEVICE void end_section(const Task &task, int key, RowProgress &progress) {
        UNROLL for (int i = 0; i < 2; i++) {
            const int first_dim = warpgroup * PANELS * QUAD;
            const Output out = progress.end_section(task.a, i, softmax[i].section,
                                                    key + PAGE_KEYS >= task.end_key, first_dim);
            auto sums_of = [&](int k) {
                return float2{section[k / 8][k % 8][i * 2], section[k / 8][k % 8][i * 2 + 1]};
            };
            if (out.sums)
                RowOutput<PANELS * QUAD / 8>(out, (task.a.shape.head_dim - first_dim) / 8).store(sums_of);
            softmax[i].section = {};
        }
        each_sum([](float &sum, float &so_far, int) { sum = so_far = 0; });
    }

  private:
    /* Visits each of the split's sums, with its section's and its row. */
    template <class Visit> DEVICE void each_sum(Visit visit) {
        UNROLL for (int e = 0; e < PANELS * QUAD / 2; e++)
            visit(split[e / 32][e / 4 % 8][e % 4], section[e / 32][e / 4 % 8][e % 4], e / 2 % 2);
    }
};

template <int DIM, int SLOTS> DEVICE void run_task(const Task &task) {
    auto &shared = *(Shared<DIM, SLOTS> *)shared_memory();
    Ring<DIM, SLOTS, true> ring = {shared.ring, task};
    Queries<DIM> queries;
    ring.start();
    shared.progress.start(task, queries.warp * 16);
    UNROLL for (int i = 0; i < 2; i++) queries.softmax[i] = task.softmax_of(queries.query(i));
    pdl_wait(task.a);

    queries.fetch(task, shared.ring[SLOTS - 1]);
    ring.resume();
    NO_UNROLL while (ring.loaded < SLOTS - 1) ring.load_tile();
    cp_async_wait<SLOTS - 1 - decltype(ring)::EARLY>();
    __syncthreads();
    queries.load(shared.ring[SLOTS - 1]);
    NO_UNROLL for (int key = task.start; key < task.end_key; key += PAGE_KEYS) {
        queries.score(task, key, ring.next(), shared.max_scores);
        __syncthreads();
        const float2 max_score = queries.softmax_page(shared);
        queries.add_values(shared, max_score, ring.next(), task.ends_split(key));
        if (task.ends_section(key)) queries.end_section(task, key, shared.progress);
    }
    __syncthreads();
}

template <int DIM, int SLOTS>
__global__ void __launch_bounds__(THREADS, 1) attention_q64(ARGUMENTS(attention_args) a) {
    run_tasks(a, TILE_Q64, [](const Task &task) { run_task<DIM, SLOTS>(task); });
}

template <int DIM, int SLOTS = 4>
void launch_with(const device_queue *q, int blocks, const attention_args &a) {
    launch<attention_q64<DIM, SLOTS>>(q, blocks, THREADS, sizeof(Shared<DIM, SLOTS>), a);
}

} // namespace

void launch_attention_q64(const device_queue *q, int blocks, const attention_args *a) {
    const int dim = a->shape.padded_dim;
    const auto widest =
        (int)sizeof(Shared<256, 4>) <= q->shared_limit ? launch_with<256> : launch_with<256, 2>;
    (dim == 64 ? launch_with<64> : dim == 128 ? launch_with<128> : widest)(q, blocks, *a);
}
