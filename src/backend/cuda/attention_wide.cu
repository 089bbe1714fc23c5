/* Attention for up to 64 queries, which are the rows of its products.
 *
 * Two groups of four warps each hold all the queries, sixteen to a warp. A group scores half of a page's
 * keys, swaps weights with the other, and then sums half of the values' dimensions. Queries, keys and values
 * come in turn through a ring of tiles. */
#include "backend/cuda/attention.cuh"

namespace {

constexpr int GROUP_WARPS = WARPS / 2, HALF_PAGE = PAGE_KEYS / 2;
static_assert((int)WIDE_QUERIES == PAGE_KEYS && WIDE_QUERIES == GROUP_WARPS * 16);

template <int DIM, int SLOTS> struct Shared {
    using Tile = Panel[DIM / QUAD];
    Tile ring[SLOTS];
    /* What a lane and its twin in the other group tell each other. */
    float2 tops[2][GROUP_WARPS][WARP];
    float4 sums[2][GROUP_WARPS][WARP];
    uint4 weights[PAGE_KEYS / 16][GROUP_WARPS][WARP];
};

/* Tile 0 is the queries; then come each page's keys and values. */
template <int DIM, int SLOTS> struct Ring {
    using Tile = typename Shared<DIM, SLOTS>::Tile;
    Tile *const slots;
    const Task &task;
    const Copier<DIM, THREADS> copier = {};
    int sent = 0;

    DEVICE void send_queries() {
        ROLLED for (int row = 0; row < WIDE_QUERIES; row += copier.ROWS) {
            const f16 *query = task.a.queries + task.index_of(copier.first_row + row) * DIM;
            copy_async(copier.place(slots[0], row), (const uint4 *)query + copier.piece);
        }
        copy_commit(), sent++;
    }
    DEVICE void send() {
        const int key = task.start + (sent - 1) / 2 * PAGE_KEYS;
        if (key < task.end_key)
            copier.send(slots[sent % SLOTS], task.page_of<DIM>(key, (sent - 1) % 2), task.end_key - key);
        copy_commit(), sent++;
    }
    /* The whole block calls it, once it is done with the tile before. */
    DEVICE const Tile &next() {
        copy_wait<SLOTS - 2>();
        publish_shared();
        __syncthreads();
        send();
        return slots[sent % SLOTS];
    }
};

/* A warp's queries. A lane has rows g and g + 8 of them. */
template <int DIM> struct Queries {
    static constexpr int PANELS = CEIL_DIV(DIM / QUAD, 2); /* of the values, for each group */
    const int group = warp_index() / GROUP_WARPS, warp = warp_index() % GROUP_WARPS, lane = lane_index();
    uint4 operands[DIM / 16];
    Softmax softmax[2];
    float scores[HALF_PAGE / 8][4] = {}, split[PANELS][QUAD / 8][4] = {}, total[PANELS][QUAD / 8][4] = {};

    DEVICE int query(int i) const {
        return warp * 16 + i * 8 + lane / 4;
    }
    DEVICE bool has_values() const {
        return group * QUAD < DIM;
    }

    DEVICE void load(const Task &task, const Panel *tile) {
        UNROLL for (int d = 0; d < DIM / 16; d++) {
            operands[d] =
                load_matrices(&tile[d / 4][warp * 16 + lane % 16][(d % 4 * 2 + lane / 16) ^ lane % 8]);
        }
        UNROLL for (int i = 0; i < 2; i++) softmax[i] = task.softmax_of(query(i));
    }

    /* Leaves the greatest of each query's scores in `tops`. */
    DEVICE void score(const Task &task, int key, const Panel *keys, float2 (&tops)[2][GROUP_WARPS][WARP]) {
        warpgroup_fence();
        UNROLL for (int d = 0; d < DIM / QUAD; d++)
            multiply_by_rows(scores, operands + d * 4, keys[d] + group * HALF_PAGE, d > 0);
        warpgroup_commit();
        warpgroup_wait<0>();

        float top[] = {softmax[0].split.top, softmax[1].split.top};
        UNROLL for (int e = 0; e < HALF_PAGE / 2; e++) {
            float &score = scores[e / 4][e % 4];
            score = softmax[e / 2 % 2].masked(
                settled(score), key + group * HALF_PAGE + e / 4 * 8 + lane % 4 * 2 + e % 2, task.scale);
            top[e / 2 % 2] = fmaxf(top[e / 2 % 2], score);
        }
        UNROLL for (int i = 0; i < 4; i++) top[i % 2] =
            fmaxf(top[i % 2], __shfl_xor_sync(ALL_LANES, top[i % 2], 1 + i / 2));
        tops[group][warp][lane] = {top[0], top[1]};
    }

    /* Leaves the weights and their sums in shared memory. Returns the scores that they are relative to. */
    template <class Swap> DEVICE float2 weigh(Swap &swap) {
        const float2 first = swap.tops[0][warp][lane], second = swap.tops[1][warp][lane];
        const float top[] = {fmaxf(first.x, second.x), fmaxf(first.y, second.y)};
        float sums[4] = {};
        UNROLL for (int e = 0; e < HALF_PAGE / 2; e++) {
            float &score = scores[e / 4][e % 4];
            sums[e % 4] += score = fast_exp2(score - top[e / 2 % 2]);
        }
        swap.sums[group][warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
        UNROLL for (int k = 0; k < 2; k++) {
            auto pair = [&](int i) {
                return pair_from_floats(scores[k * 2 + i / 2][i % 2 * 2],
                                        scores[k * 2 + i / 2][i % 2 * 2 + 1]);
            };
            swap.weights[group * 2 + k][warp][lane] = {pair(0), pair(1), pair(2), pair(3)};
        }
        return {top[0], top[1]};
    }

    template <class Swap>
    DEVICE void add_values(const Swap &swap, float2 top, const Panel *values, bool ends_split) {
        const float4 x = swap.sums[0][warp][lane], y = swap.sums[1][warp][lane];
        const float rescale[] = {softmax[0].add(top.x, warp_sum((x.x + y.x) + (x.y + y.y), 4)),
                                 softmax[1].add(top.y, warp_sum((x.z + y.z) + (x.w + y.w), 4))};
        uint4 weights[PAGE_KEYS / 16];
        UNROLL for (int k = 0; k < PAGE_KEYS / 16; k++) weights[k] = settled(swap.weights[k][warp][lane]);
        each_sum([&](float &sum, float &, int i) { sum = settled(sum * rescale[i]); });
        warpgroup_fence();
        UNROLL for (int p = 0; p < PANELS; p++)
            multiply_by_columns(split[p], weights, values[has_values() * group * PANELS + p]);
        warpgroup_commit();
        warpgroup_wait<0>();
        each_sum([](float &sum, float &, int) { sum = settled(sum); });
        if (!ends_split) return;

        const float2 factors[] = {softmax[0].end_split(), softmax[1].end_split()};
        each_sum([&](float &sum, float &all, int i) { all = Norm::blend(all, sum, factors[i]), sum = 0; });
    }

    DEVICE void store(const Task &task) const {
        UNROLL for (int i = 0; i < 2; i++) {
            if (group == 0 && lane % 4 == 0) task.store_norm(query(i), softmax[i].total);
            if (query(i) >= task.queries) continue;
            float *out = task.output(query(i));
            const float factor = task.output_factor(softmax[i].total.sum);
            UNROLL for (int k = 0; k < PANELS * QUAD / 8; k++) {
                const int d = group * PANELS * QUAD + k * 8 + lane % 4 * 2;
                const float *sums = total[k / 8][k % 8] + i * 2;
                if (d < task.a.shape.head_dim) *(float2 *)(out + d) = {sums[0] * factor, sums[1] * factor};
            }
        }
    }

  private:
    /* Visits each of the split's sums, with its total and its row. */
    template <class Visit> DEVICE void each_sum(Visit visit) {
        UNROLL for (int e = 0; e < PANELS * QUAD / 2; e++)
            visit(split[e / 32][e / 4 % 8][e % 4], total[e / 32][e / 4 % 8][e % 4], e / 2 % 2);
    }
};

template <int DIM, int SLOTS> DEVICE void run_task(const Task &task) {
    auto &shared = *(Shared<DIM, SLOTS> *)shared_memory();
    Ring<DIM, SLOTS> ring = {shared.ring, task};
    Queries<DIM> queries;
    if (task.is_partial()) task.prefetch_first_page<DIM>();
    await_previous_kernel(task.a);

    ring.send_queries();
    ROLLED for (int i = 2; i < SLOTS; i++) ring.send();
    queries.load(task, ring.next());
    ROLLED for (int key = task.start; key < task.end_key; key += PAGE_KEYS) {
        queries.score(task, key, ring.next(), shared.tops);
        __syncthreads();
        const float2 top = queries.weigh(shared);
        queries.add_values(shared, top, ring.next(), task.ends_split(key));
    }
    __syncthreads();
    queries.store(task);
}

template <int DIM, int SLOTS>
__global__ void __launch_bounds__(THREADS, 1) attend_wide(ARGUMENTS(attention_args) a) {
    run_tasks(a, ATTEND_WIDE, [](const Task &task) { run_task<DIM, SLOTS>(task); });
}

template <int DIM, int SLOTS = 4>
void launch_with(const device_queue *q, int blocks, const attention_args &a) {
    launch<attend_wide<DIM, SLOTS>>(q, blocks, THREADS, sizeof(Shared<DIM, SLOTS>), a);
}

} // namespace

void launch_attention_wide(const device_queue *q, int blocks, const attention_args *a) {
    const int dim = a->shape.padded_dim;
    const auto widest =
        (int)sizeof(Shared<256, 4>) <= q->shared_limit ? launch_with<256> : launch_with<256, 2>;
    (dim == 64 ? launch_with<64> : dim == 128 ? launch_with<128> : widest)(q, blocks, *a);
}
