/* Paged attention, in the manner of FlashAttention: what its kernels share, and the order of their sums,
 * which they must all keep for batch invariance.
 *
 * Within a split, pages are taken in order with an online softmax. A page's exponentials are added up in
 * eight sums, of every eighth key: each half of the page in order, then the halves, then the eight sums as
 * a tree. A section's splits are merged in order, and then the sections: by the same block if its task covers
 * them, or else by attention_merge. */
#pragma once

#include "backend/cuda/wgmma.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr float NO_SCORE = -1e30F; /* below every score, and finite, so that differences are never NaN */

/* The max score, and the sum of exp2(score - max). Scores are already multiplied by log2(e). */
struct SoftmaxStats {
    float max_score = NO_SCORE;
    float sum = 0;

    /* Merges in a later split or section. Returns the factors for the sum of values so far, and for its. */
    DEVICE float2 merge(SoftmaxStats split) {
        float new_max = fmaxf(max_score, split.max_score);
        float2 factors = {fast_exp2(max_score - new_max), fast_exp2(split.max_score - new_max)};
        max_score = new_max;
        sum = blend(sum, split.sum, factors);
        return factors;
    }
    DEVICE static float blend(float so_far, float split, float2 factors) {
        return fmaf(so_far, factors.x, split * factors.y);
    }
};

/* One query's mask and online softmax. */
struct Softmax {
    int first_visible;
    unsigned visible;     /* keys from there on */
    SoftmaxStats split;   /* the current one */
    SoftmaxStats section; /* of the section's splits before it */

    DEVICE float masked(float score, int key, float scale) const {
        return (unsigned)(key - first_visible) < visible ? score * scale : -INFINITY;
    }
    /* Takes in a page. Returns the factor for the split's sum of values so far. */
    DEVICE float add(float max_score, float sum) {
        const float rescale = fast_exp2(split.max_score - max_score);
        split = {max_score, fmaf(split.sum, rescale, sum)};
        return rescale;
    }
    DEVICE float2 end_split() {
        const float2 factors = section.merge(split);
        split = {};
        return factors;
    }
};

DEVICE int first_visible_key(const attention_args &a, int position) {
    return max(position - (a.window - 1), 0);
}

DEVICE int last_visible_key(const attention_args &a, const device_span &span, int position) {
    return a.bidirectional ? position + min(span.position + span.rows - 1 - position, a.window - 1)
                           : position;
}

/* A task, for one KV head. Queries past its last repeat that one, and are not stored. */
struct Task : attention_task {
    const attention_args &a;
    const device_span sequence = a.spans[span];
    const int kv_head;
    const int gqa_group = quotient(a.shape.heads, a.shape.kv_heads);
    /* The first key of the first page that a sliding window reaches. */
    const int start = max(first_key, first_visible_key(a, sequence.position) & -PAGE_KEYS);
    const float scale = a.scale;

    DEVICE Task(const attention_args &a, const attention_tasks &list, int index)
        : attention_task(list.tasks[quotient(index, a.shape.kv_heads)]), a(a),
          kv_head(index - quotient(index, a.shape.kv_heads) * a.shape.kv_heads) {
        end_key = min(end_key, sequence.position + sequence.rows); /* a chained draft may have moved back */
    }

    DEVICE int offset_of(int query) const {
        return quotient(first_query + min(query, queries - 1), gqa_group);
    }
    DEVICE int head_of(int query) const {
        return (kv_head - offset_of(query)) * gqa_group + first_query + min(query, queries - 1);
    }
    DEVICE unsigned index_of(int query) const {
        return (sequence.first_row + offset_of(query)) * a.shape.heads + head_of(query);
    }
    DEVICE Softmax softmax_of(int query) const {
        const int position = sequence.position + offset_of(query), first = first_visible_key(a, position);
        return {first, (unsigned)(last_visible_key(a, sequence, position) + 1 - first)};
    }

    /* Past the task's end, its last. */
    DEVICE const uint8_t *page_in(uint8_t *const *block_table, int key) const {
        return (const uint8_t *)__ldg((const uintptr_t *)block_table +
                                      (unsigned)min(key, end_key - 1) / PAGE_KEYS);
    }
    DEVICE const uint8_t *page_of(int key) const {
        return page_in(sequence.block_table, key);
    }
    template <int DIM> DEVICE const uint4 *tile_in(const uint8_t *page, int values) const {
        return (const uint4 *)(page + a.shape.page_offset) +
               (values * a.shape.page_heads + kv_head) * PAGE_KEYS * DIM / 8;
    }
    DEVICE bool ends_split(int key) const {
        return key + PAGE_KEYS >= end_key || ((key + PAGE_KEYS) & (split_length(key) - 1)) == 0;
    }

    DEVICE bool ends_section(int key) const {
        return key + PAGE_KEYS >= end_key || section_start(key + PAGE_KEYS) > key;
    }

    DEVICE unsigned partial_of(int query) const {
        return (slot + offset_of(query) * sequence.attention.row_slots) * a.shape.heads + head_of(query);
    }
};

/* What becomes of a query's sums of values at the end of a section. No registers are left for the earlier
 * sections' sums, so those wait where the result will be. */
struct Output {
    float *sums; /* NULL past the task's last query */
    float2 factors;
    float scale;
    bool resumed; /* there were earlier sections */

    DEVICE float merged(float earlier, float section) const {
        return SoftmaxStats::blend(earlier, section, factors) * scale;
    }
};

/* A query's progress through its task's sections. It lies in shared memory. */
struct Progress {
    SoftmaxStats all;
    int index; /* of its result, in heads; -1 past the task's last query */
    bool is_partial;
    bool resumed;

    DEVICE static Progress start(const Task &task, int query) {
        const bool is_partial = task.sequence.attention.row_slots > 0;
        const int index = is_partial ? task.partial_of(query) : task.index_of(query);
        return {{}, query < task.queries ? index : -1, is_partial, false};
    }
    /* One thread for each query `stores_stats`. */
    DEVICE Output end_section(const attention_args &a, SoftmaxStats section, bool last, bool stores_stats) {
        Output out = {nullptr, all.merge(section), 1.0F, resumed};
        resumed = true;
        if (index < 0) return out;
        if (is_partial && stores_stats) ((SoftmaxStats *)a.partial_stats)[index] = all;
        if (!is_partial && last) out.scale = 1.0F / all.sum;
        out.sums = is_partial ? a.partial_sums + (size_t)index * a.shape.padded_dim
                              : a.mixer_out + (size_t)index * a.shape.head_dim;
        return out;
    }
};

/* For kernels whose queries are rows of `mma`. Each warp has 16, and each query four lanes. */
struct RowProgress {
    Progress of_warp[WARPS][16];

    DEVICE void start(const Task &task, int first_query) {
        if (lane_index() < 16)
            of_warp[threadIdx.x / WARP][lane_index()] = Progress::start(task, first_query + lane_index());
        __syncwarp();
    }
    /* For the lane's query i, from `first_dim` on. */
    DEVICE Output end_section(const attention_args &a, int i, SoftmaxStats section, bool last,
                              int first_dim) {
        const int t = lane_index() % 4;
        Progress &kept = of_warp[threadIdx.x / WARP][i * 8 + lane_index() / 4], progress = kept;
        Output out = progress.end_section(a, section, last, first_dim == 0 && t == 0);
        __syncwarp();
        if (t == 0) kept = progress;
        __syncwarp();
        if (out.sums) out.sums += first_dim + t * 2;
        return out;
    }
};

/* A lane's pairs of dimensions of such a query's output, which lie 8 apart. Constructing it starts to load
 * the earlier sections' sums. */
template <int COUNT> struct RowOutput {
    const Output out;
    const int pairs;
    float2 earlier[COUNT] = {};

    DEVICE RowOutput(const Output &out, int pairs = COUNT) : out(out), pairs(pairs) {
        if (!out.sums || !out.resumed) return;
        UNROLL for (int k = 0; k < COUNT; k++) {
            if (k < pairs) earlier[k] = __ldcg((const float2 *)out.sums + k * 4);
        }
    }
    template <class SumsOf> DEVICE void store(SumsOf sums_of) const {
        if (!out.sums) return;
        UNROLL for (int k = 0; k < COUNT; k++) {
            const float2 sums = sums_of(k),
                         merged = {out.merged(earlier[k].x, sums.x), out.merged(earlier[k].y, sums.y)};
            if (k < pairs) __stcg((float2 *)out.sums + k * 4, merged);
        }
    }
};

/* A thread's part in copying 64 rows of DIM to swizzled panels, when THREADS share the work. */
template <int DIM, int THREADS> struct TileLoader {
    static constexpr int PIECES = DIM / 8;
    static constexpr int ROWS = THREADS / PIECES; /* at a time */
    const int thread = threadIdx.x % THREADS;
    const int first_row = thread / PIECES;
    const int piece = thread % PIECES;

    DEVICE uint4 *place(Panel *tile, int row) const {
        return &tile[piece / 8][first_row + row][(piece ^ (first_row + row)) % 8];
    }
    /* Starts on the first `count` of a page's keys or values. The rest may be stale, so they become zeros. */
    DEVICE void load_tile(Panel *tile, const uint4 *page, int count) const {
        UNROLL for (int row = 0; row < PAGE_KEYS; row += ROWS) {
            cp_async(place(tile, row), page + thread + row * PIECES, row < count - first_row);
        }
    }
};

/* Each page's keys and then its values, which come in turn through SLOTS tiles of shared memory. */
template <int DIM, int SLOTS, bool FOR_WGMMA> struct Ring {
    using Tile = Panel[DIM / QUAD];
    Tile *const slots;
    const Task &task;
    const TileLoader<DIM, THREADS> loader = {};
    static constexpr int EARLY = MIN(SLOTS - 1, 2);
    const uint8_t *const first_page = task.page_of(task.start);
    int loaded = EARLY;
    const uint8_t *page =
        task.page_of(next_key()); /* looked up a tile ahead, since that takes a trip to L2 */

    DEVICE int next_key() const {
        return task.start + loaded / 2 * PAGE_KEYS;
    }
    DEVICE const uint4 *first_source(int values, int step) const {
        return task.tile_in<DIM>(first_page, values) + (loader.thread + step * loader.PIECES);
    }

    /* Earlier steps wrote the keys before the span, so the first page's need not wait for this step's
     * kernels. The block calls `start`, pdl_wait, and then `resume` for the span's own. */
    DEVICE void start() {
        const int old = task.sequence.position - task.start, count = task.end_key - task.start;
        UNROLL for (int i = 0; i < EARLY; i++) {
            UNROLL for (int step = 0; step < PAGE_KEYS; step += loader.ROWS) {
                const int row = loader.first_row + step;
                if (row < old || row >= count)
                    cp_async(loader.place(slots[i], step), first_source(i, step), row < count);
            }
            cp_async_commit();
        }
        if (EARLY == 1)
            prefetch(task.tile_in<DIM>(first_page, 1), min(count, (int)PAGE_KEYS) * DIM * (int)sizeof(f16));
    }
    DEVICE void resume() const {
        const int old = max(task.sequence.position - task.start, 0),
                  count = min(task.end_key - task.start, (int)PAGE_KEYS);
        if (old >= count) return;
        NO_UNROLL for (int step = old; loader.first_row + step < count; step += loader.ROWS) {
            UNROLL for (int i = 0; i < EARLY; i++) {
                cp_async(loader.place(slots[i], step), first_source(i, step));
            }
        }
        cp_async_commit();
        cp_async_wait<0>();
    }
    DEVICE void load_tile() {
        const int count = task.end_key - next_key();
        if (count > 0) loader.load_tile(slots[loaded % SLOTS], task.tile_in<DIM>(page, loaded % 2), count);
        cp_async_commit(), loaded++;
        page = task.page_of(next_key());
    }
    /* SLOTS - 1 tiles must be on their way. The whole block calls it, once it is done with the tile before.
     */
    DEVICE const Tile &next() {
        cp_async_wait<SLOTS - 2>();
        if (FOR_WGMMA) fence_proxy_async();
        __syncthreads();
        load_tile();
        return slots[loaded % SLOTS];
    }
};

/* Any number of blocks runs all of a list's tasks. */
template <class Run> DEVICE void run_tasks(const attention_args &a, query_tile tile, Run run) {
    pdl_launch_dependents();
    const attention_tasks list = a.lists[tile];
    for (int i = blockIdx.x; i < list.count * a.shape.kv_heads; i += gridDim.x) {
        const Task task(a, list, i);
        if (task.start < task.end_key) run(task);
    }
    if (blockIdx.x == 0) pdl_wait(); /* even with no task, it must not end before the kernel before it */
}

} // namespace
