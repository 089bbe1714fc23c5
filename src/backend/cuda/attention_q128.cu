/* Attention for tiles of 128 queries, which halves what a long prefill reads from L2.
 *
 * Two warpgroups have 64 queries each. Keys and values come in turn through a ring buffer of tiles. The
 * second warpgroup is a tile behind, so that one's softmax overlaps the other's matmuls, as in
 * FlashAttention-3's ping-pong. The registers hold the queries and a split's sums, and a section's lie in
 * shared memory. Only Hopper has that much. */
#include "backend/cuda/attention.cuh"

namespace {

constexpr int SLOTS = 3, PARTS = PAGE_KEYS / 8;
static_assert(Q128_QUERIES == WARPS * 16);

template <int DIM> struct Shared {
    Panel ring[SLOTS][DIM / QUAD];
    float4 section[DIM / 8][THREADS];
    RowProgress progress;
    uint8_t *const *volatile block_table; /* the task's, for which no registers are left */
};

DEVICE void wait_for_tile() {
    cp_async_wait<0>();
    fence_proxy_async();
}

/* A warp's 16 queries. With g = lane / 4, a lane has a part of queries g and g + 8. */
template <int DIM> struct Queries {
    Shared<DIM> &shared = *(Shared<DIM> *)shared_memory();
    const Task &task;
    uint4 operands[DIM / 16];
    uint4 probs[PAGE_KEYS / 16];
    Softmax softmax[2];
    float split[DIM / QUAD][QUAD / 8][4] = {};
    float rescale[2];

    DEVICE static int query(int i) {
        return threadIdx.x / WARP * 16 + i * 8 + lane_index() / 4;
    }

    DEVICE Queries(const Task &task) : task(task) {
        const uint32_t *rows[2];
        UNROLL for (int i = 0; i < 2; i++) {
            rows[i] = (const uint32_t *)(task.a.queries + task.index_of(query(i)) * DIM) + lane_index() % 4;
        }
        UNROLL for (int d = 0; d < DIM / 16; d++) {
            operands[d] = {__ldcg(rows[0] + d * 8), __ldcg(rows[1] + d * 8), __ldcg(rows[0] + d * 8 + 4),
                           __ldcg(rows[1] + d * 8 + 4)};
        }
        clear_section();
        shared.progress.start(task, threadIdx.x / WARP * 16);
    }

    DEVICE void softmax_page(int key, const Panel *keys, bool unmasked) {
        float scores[PARTS][4];
        wgmma_fence();
        UNROLL for (int d = 0; d < DIM / QUAD; d++) panel_mma_nt(scores, operands + d * 4, keys[d], d > 0);
        wgmma_commit();
        wgmma_wait<0>();

        UNROLL for (int e = 0; e < PARTS * 4; e++) scores[e / 4][e % 4] =
            materialize(scores[e / 4][e % 4]) * task.scale;
        UNROLL for (int i = 0; i < 2; i++) {
            if (unmasked) break;
            const Softmax mask = task.softmax_of(query(i));
            UNROLL for (int k = 0; k < PARTS * 2; k++) {
                float &score = scores[k / 2][i * 2 + k % 2];
                score = mask.masked(score, key + k / 2 * 8 + lane_index() % 4 * 2 + k % 2, 1);
            }
        }
        UNROLL for (int i = 0; i < 2; i++) {
            float max_score = softmax[i].split.max_score, sums[2][2] = {};
            UNROLL for (int k = 0; k < PARTS; k++) max_score =
                fmaxf(max_score, fmaxf(scores[k][i * 2], scores[k][i * 2 + 1]));
            UNROLL for (int lanes = 1; lanes < 4; lanes *= 2) max_score =
                fmaxf(max_score, __shfl_xor_sync(ALL_LANES, max_score, lanes));
            UNROLL for (int k = 0; k < PARTS * 2; k++) {
                float &score = scores[k / 2][i * 2 + k % 2];
                sums[k / PARTS][k % 2] += score = fast_exp2(score - max_score);
            }
            rescale[i] =
                softmax[i].add(max_score, warp_sum((sums[0][0] + sums[1][0]) + (sums[0][1] + sums[1][1]), 4));
        }
        UNROLL for (int k = 0; k < PAGE_KEYS / 16; k++) {
            auto pair = [&](int i) {
                return half2_pack(scores[k * 2 + i / 2][i % 2 * 2], scores[k * 2 + i / 2][i % 2 * 2 + 1]);
            };
            probs[k] = materialize(uint4{pair(0), pair(1), pair(2), pair(3)});
        }
    }

    /* Also waits for the thread's copies, while the matmuls run. */
    DEVICE void add_values(const Panel *values, bool ends_split) {
        each_four([&](float (&sums)[4], int) {
            UNROLL for (int e = 0; e < 4; e++) sums[e] = materialize(sums[e] * rescale[e / 2]);
        });
        wgmma_fence();
        UNROLL for (int p = 0; p < DIM / QUAD; p++) panel_mma_nn(split[p], probs, values[p]);
        wgmma_commit();
        wait_for_tile();
        wgmma_wait<0>();
        each_four([](float (&sums)[4], int) { UNROLL for (float &sum : sums) sum = materialize(sum); });
        if (!ends_split) return;

        /* The next page's `rescale` will be 0, which empties the sums. */
        const float2 first = softmax[0].end_split(), second = softmax[1].end_split();
        each_four([&](float (&sums)[4], int k) {
            float4 &all = shared.section[k][threadIdx.x];
            all = {SoftmaxStats::blend(all.x, sums[0], first), SoftmaxStats::blend(all.y, sums[1], first),
                   SoftmaxStats::blend(all.z, sums[2], second), SoftmaxStats::blend(all.w, sums[3], second)};
        });
    }

    /* Heads of this size have no padding. Both queries' loads start before either's stores. */
    DEVICE void end_section(int key) {
        auto output = [&](int i) {
            return shared.progress.end_section(task.a, i, softmax[i].section, key + PAGE_KEYS >= task.end_key,
                                               0);
        };
        const RowOutput<DIM / 8> outputs[] = {output(0), output(1)};
        UNROLL for (int i = 0; i < 2; i++) {
            outputs[i].store([&](int k) { return ((const float2 *)&shared.section[k][threadIdx.x])[i]; });
            softmax[i].section = {};
        }
        if (key + PAGE_KEYS < task.end_key) clear_section();
        /* This frees their registers for the loads above. */
        each_four([](float (&sums)[4], int) { UNROLL for (float &sum : sums) sum = 0; });
    }

  private:
    DEVICE void clear_section() {
        UNROLL_BY(4) for (int k = 0; k < DIM / 8; k++) shared.section[k][threadIdx.x] = {};
    }
    template <class Visit> DEVICE void each_four(Visit visit) {
        UNROLL for (int k = 0; k < DIM / 8; k++) visit(split[k / 8][k % 8], k);
    }
};

template <int DIM> DEVICE void run_task(const Task &task) {
    auto &shared = *(Shared<DIM> *)shared_memory();
    auto &ring = shared.ring;
    if (threadIdx.x == 0) shared.block_table = task.sequence.block_table;
    const int first = task.sequence.position + task.offset_of(0),
              last = task.sequence.position + task.offset_of(task.queries);
    const int common_from = first_visible_key(task.a, last),
              common_to = last_visible_key(task.a, task.sequence, first);
    const int warpgroup = warp_index() / (WARPS / 2);

    /* One warpgroup loads the keys and the other the values, each in the shorter half of its iteration. */
    auto page_at = [&](int key, uint8_t *const *table) {
        return task.tile_in<DIM>(task.page_in(table, key), warpgroup);
    };
    auto load_tile = [&](const uint4 *page, int key, unsigned tile) {
        if (key < task.end_key)
            TileLoader<DIM, THREADS / 2>().load_tile(ring[(tile + warpgroup) % SLOTS], page,
                                                     task.end_key - key);
        cp_async_commit();
    };
    pdl_wait(task.a);

    load_tile(page_at(task.start, task.sequence.block_table), task.start, 0);
    Queries<DIM> queries(task);
    wait_for_tile();
    if (warpgroup) block_barrier();
    unsigned tile = 0;
    NO_UNROLL for (int key = task.start; key < task.end_key; key += PAGE_KEYS, tile += 2) {
        block_barrier();
        queries.softmax_page(key, ring[tile % SLOTS], key >= common_from && key + PAGE_KEYS - 1 <= common_to);
        const uint4 *const next = materialize(page_at(key + PAGE_KEYS, shared.block_table));
        scheduling_barrier(); /* or the softmax would be put off until after the barrier */
        block_barrier();
        load_tile(next, key + PAGE_KEYS, tile + 2);
        scheduling_barrier();
        queries.add_values(ring[(tile + 1) % SLOTS], task.ends_split(key));
        if (task.ends_section(key)) queries.end_section(key);
    }
    if (!warpgroup) block_barrier();
}

/* Grid: tasks and KV heads. */
template <int DIM> __global__ void __launch_bounds__(THREADS, 1) attention_q128(ARGUMENTS(attention_args) a) {
    pdl_launch_dependents();
    const Task task(a, a.lists[TILE_Q128], blockIdx.x);
    if (task.start < task.end_key) run_task<DIM>(task);
    if (blockIdx.x == 0) pdl_wait(); /* as in run_tasks */
}

template <int DIM> void launch_with(const device_queue *q, int blocks, const attention_args &a) {
    launch<attention_q128<DIM>>(q, blocks, THREADS, sizeof(Shared<DIM>), a);
}

} // namespace

/* Not for heads of 64. There ptxas 13.0 gives the softmax weights the registers of the queries, which `wgmma`
 * still reads for the next page. tests/cuda/check_machine_code.py looks for that in every kernel. */
bool supports_q128(const device_queue *q, int padded_dim) {
    return padded_dim > 64 && (int)sizeof(Shared<MAX_HEAD_DIM>) <= q->shared_limit;
}

void launch_attention_q128(const device_queue *q, int blocks, const attention_args *a) {
    (a->shape.padded_dim == 128 ? launch_with<128> : launch_with<256>)(q, blocks, *a);
}
