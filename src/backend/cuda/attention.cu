/* Attention over paged keys and values, on tensor cores.
 *
 * Within a split, pages are taken in order with a running softmax. The splits' results are then folded
 * together in order: by the same block if its task covers them all, or else by `merge`, with the same
 * arithmetic.
 *
 * Queries are the narrow side of `mma`, eight to a part, since that is how many share a KV head in one
 * decoded row. Warp i scores part i against the page; then each warp sums its own dimensions of the values
 * for all parts. */
#include "backend/cuda/device.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int KEY_TILES = PAGE_KEYS / 16;
constexpr float NO_SCORE = -1e30F; /* below every score, and finite, so that differences are never NaN */

/* A softmax's denominator: the greatest score, in powers of two, and the sum of weights relative to it. */
struct Norm {
    float top = NO_SCORE, sum = 0;

    /* Takes in a later split. Returns the factors for the sums of values so far, and for the split's. */
    DEVICE float2 fold(Norm split) {
        float highest = fmaxf(top, split.top);
        float2 factors = {fast_exp2(top - highest), fast_exp2(split.top - highest)};
        top = highest;
        sum = blend(sum, split.sum, factors);
        return factors;
    }
    DEVICE static float blend(float so_far, float split, float2 factors) {
        return fmaf(so_far, factors.x, split * factors.y);
    }
};

template <int DIM, int PARTS> struct Shared {
    uint4 keys[PAGE_KEYS][DIM / 8], values[PAGE_KEYS][DIM / 8]; /* a row's pieces are permuted by key % 8 */
    uint32_t weights[PARTS][PAGE_KEYS][4];                      /* FP16 [key][query] */
    float2 fold[PARTS * 8];
    float rescale[PARTS * 8], denominator[PARTS * 8];
};

DEVICE int first_key_seen(const attention_args &a, int position) {
    return max(position - (a.window - 1), 0);
}

DEVICE int last_key_seen(const attention_args &a, const device_span &span, int position) {
    return a.bidirectional ? position + min(span.position + span.rows - 1 - position, a.window - 1)
                           : position;
}

/* Keys from `count` on may be stale, so they become zeros. */
template <int DIM> DEVICE void stage_page(uint4 (&to)[PAGE_KEYS][DIM / 8], const uint4 *from, int count) {
    constexpr int KEYS = THREADS / (DIM / 8); /* at a time: a multiple of 8 */
    const int first = threadIdx.x / (DIM / 8), slot = threadIdx.x % (DIM / 8) ^ first % 8;
    UNROLL for (int key = 0; key < PAGE_KEYS; key += KEYS) {
        copy_async(&to[first + key][slot], from + threadIdx.x + key * (DIM / 8), key < count - first);
    }
    copy_commit();
}

/* Over the eight lanes that hold one query's scores. */
template <class Combine> DEVICE float across_keys(float x, Combine combine) {
    UNROLL for (int distance = 4; distance < WARP; distance *= 2) {
        x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}

/* A warp's eight queries. A lane keeps the softmax of queries 2t and 2t + 1. */
template <int DIM, int PARTS> struct Scorer {
    uint32_t query[DIM / 8];
    int first_seen[2];
    unsigned seen[2]; /* keys */
    Norm split[2], total[2];

    DEVICE void score_page(Shared<DIM, PARTS> &shared, int part, int first_key, float scale,
                           bool ends_split) {
        const int lane = lane_index(), g = lane / 4, t = lane % 4;
        float scores[KEY_TILES][4] = {};
        UNROLL for (int d = 0; d < DIM / 16; d++) {
            UNROLL for (int k = 0; k < KEY_TILES; k++) {
                uint4 keys = load_matrices(&shared.keys[k * 16 + lane % 16][(d * 2 + lane / 16) ^ lane % 8]);
                mma(scores[k], keys, query[d * 2], query[d * 2 + 1]);
            }
        }
        UNROLL for (int i = 0; i < 2; i++) {
            float top = split[i].top, sum = 0;
            UNROLL for (int k = 0; k < KEY_TILES * 2; k++) {
                float &score = scores[k / 2][k % 2 * 2 + i];
                score =
                    (unsigned)(first_key + k * 8 + g - first_seen[i]) < seen[i] ? score * scale : -INFINITY;
                top = fmaxf(top, score);
            }
            top = across_keys(top, [](float x, float y) { return fmaxf(x, y); });
            UNROLL for (int k = 0; k < KEY_TILES * 2; k++) {
                float &score = scores[k / 2][k % 2 * 2 + i];
                sum += score = fast_exp2(score - top);
            }
            const float rescale = fast_exp2(split[i].top - top);
            split[i] = {
                top, fmaf(split[i].sum, rescale, across_keys(sum, [](float x, float y) { return x + y; }))};

            const int q = part * 8 + t * 2 + i;
            if (g == 0) shared.rescale[q] = rescale;
            if (ends_split) {
                float2 factors = total[i].fold(split[i]);
                split[i] = {};
                if (g == 0) shared.fold[q] = factors, shared.denominator[q] = total[i].sum;
            }
        }
        UNROLL for (int k = 0; k < KEY_TILES * 2; k++) {
            shared.weights[part][k * 8 + g][t] =
                pair_from_floats(scores[k / 2][k % 2 * 2], scores[k / 2][k % 2 * 2 + 1]);
        }
    }
};

/* A warp's dimensions of every query's sum of values. */
template <int DIM, int PARTS> struct Summer {
    static constexpr int TILES = CEIL_DIV(DIM / 16, WARPS);
    float split[PARTS][TILES][4] = {}, total[PARTS][TILES][4] = {};

    DEVICE void add_page(const Shared<DIM, PARTS> &shared, int warp, bool ends_split) {
        const int lane = lane_index(), t = lane % 4;
        UNROLL for (int part = 0; part < PARTS; part++) {
            UNROLL for (int i = 0; i < TILES * 4; i++) {
                split[part][i / 4][i % 4] *= shared.rescale[part * 8 + t * 2 + i % 2];
            }
        }
        UNROLL for (int key = 0; key < PAGE_KEYS; key += 32) {
            uint4 values[2][TILES];
            UNROLL for (int i = 0; i < 2 * TILES; i++) {
                int row = key + i / TILES * 16 + lane / 16 * 8 + lane % 8,
                    piece = (warp * TILES + i % TILES) * 2 + lane / 8 % 2;
                values[i / TILES][i % TILES] =
                    load_matrices_transposed(&shared.values[row][piece ^ lane % 8]);
            }
            UNROLL for (int part = 0; part < PARTS; part++) {
                uint4 weights = load_matrices_transposed(shared.weights[part][key + lane]);
                UNROLL for (int d = 0; d < TILES; d++) {
                    mma(split[part][d], values[0][d], weights.x, weights.y);
                    mma(split[part][d], values[1][d], weights.z, weights.w);
                }
            }
        }
        if (!ends_split) return;
        UNROLL for (int part = 0; part < PARTS; part++) {
            UNROLL for (int i = 0; i < TILES * 4; i++) {
                float &sum = split[part][i / 4][i % 4], &all = total[part][i / 4][i % 4];
                all = Norm::blend(all, sum, shared.fold[part * 8 + t * 2 + i % 2]);
                sum = 0;
            }
        }
    }
};

template <int DIM, int PARTS>
DEVICE void run_task(const attention_args &a, const attention_task &task, int kv_head) {
    auto &shared = *(Shared<DIM, PARTS> *)shared_memory();
    const attention_shape &s = a.shape;
    const device_span span = a.spans[task.span];
    const int warp = warp_index(), g = lane_index() / 4, t = lane_index() % 4, group = s.heads / s.kv_heads;
    const bool scores = warp < PARTS, sums = warp < DIM / 16;

    /* Queries past the task's last repeat it, and are not stored. */
    auto offset_of = [&](int query) { return (task.first_query + min(query, task.queries - 1)) / group; };
    auto head_of = [&](int query) {
        return kv_head * group + (task.first_query + min(query, task.queries - 1)) % group;
    };
    auto page_of = [&](int key, int values) {
        const uint8_t *page = span.pages[key / PAGE_KEYS] + s.page_offset;
        return (const uint4 *)page + (values * s.page_heads + kv_head) * PAGE_KEYS * DIM / 8;
    };
    const int first_slot = a.rows[span.first_row].partial,
              slots_per_row = split_index(span.position + span.rows - 1) + 1;
    const int first_key = max(task.first_key, first_key_seen(a, span.position) & -PAGE_KEYS);
    if (first_key >= task.end_key) return;
    const uint4 *first_keys = page_of(first_key, 0);
    /* A task with one split is alone with its pages, so they come from afar. */
    auto prefetch_page = [&](int key) {
        const int bytes = min(task.end_key - key, (int)PAGE_KEYS) * DIM * (int)sizeof(f16);
        if ((PARTS == 1 || first_slot >= 0) && bytes > 0)
            prefetch(page_of(key, 0), bytes), prefetch(page_of(key, 1), bytes);
    };
    prefetch_page(first_key);
    await_previous_kernel(a);

    stage_page<DIM>(shared.keys, first_keys, task.end_key - first_key);
    Scorer<DIM, PARTS> scorer;
    Summer<DIM, PARTS> summer;
    if (scores) {
        const int q = warp * 8 + g;
        const f16 *query = a.queries + ((size_t)(span.first_row + offset_of(q)) * s.heads + head_of(q)) * DIM;
        UNROLL for (int i = 0; i < DIM / 8; i++) {
            scorer.query[i] = __ldcg((const uint32_t *)query + i * 4 + t);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            const int position = span.position + offset_of(warp * 8 + t * 2 + i);
            scorer.first_seen[i] = first_key_seen(a, position);
            scorer.seen[i] = last_key_seen(a, span, position) + 1 - scorer.first_seen[i];
        }
    }

    const float scale = rsqrtf((float)s.head_dim) * 1.44269504F;
    for (int key = first_key; key < task.end_key; key += PAGE_KEYS) {
        const int next = key + PAGE_KEYS;
        const bool ends_split = next >= task.end_key || (next & (split_length(key) - 1)) == 0;
        stage_page<DIM>(shared.values, page_of(key, 1), task.end_key - key);
        prefetch_page(next);
        copy_wait<1>();
        __syncthreads();
        if (scores) scorer.score_page(shared, warp, key, scale, ends_split);
        copy_wait<0>();
        __syncthreads();
        if (next < task.end_key) stage_page<DIM>(shared.keys, page_of(next, 0), task.end_key - next);
        if (sums) summer.add_page(shared, warp, ends_split);
        __syncthreads();
    }

    auto partial_of = [&](int query) {
        return (size_t)(first_slot + offset_of(query) * slots_per_row + split_index(task.first_key)) *
                   s.heads +
               head_of(query);
    };
    UNROLL for (int i = 0; i < 2; i++) {
        const int q = warp * 8 + t * 2 + i;
        if (first_slot >= 0 && scores && g == 0 && q < task.queries)
            ((Norm *)a.partial_norms)[partial_of(q)] = scorer.total[i];
    }
    UNROLL for (int i = 0; i < PARTS * 2; i++) {
        const int q = i / 2 * 8 + t * 2 + i % 2;
        if (!sums || q >= task.queries) continue;
        float *out =
            first_slot >= 0
                ? a.partial_sums + partial_of(q) * DIM
                : a.mixed + ((size_t)(span.first_row + offset_of(q)) * s.heads + head_of(q)) * s.head_dim;
        const float factor = first_slot >= 0 ? 1.0F : 1.0F / shared.denominator[q];
        UNROLL for (int k = 0; k < summer.TILES * 2; k++) {
            int d = warp * summer.TILES * 16 + k * 8 + g;
            if (d < s.head_dim) out[d] = summer.total[i / 2][k / 2][k % 2 * 2 + i % 2] * factor;
        }
    }
}

template <int DIM, attention_width WIDTH>
__global__ void __launch_bounds__(THREADS, WIDTH == ATTEND_NARROW ? 2 : 1)
    attend(ARGUMENTS(attention_args) a) {
    admit_next_kernel();
    const attention_tasks list = a.lists[WIDTH];
    for (int i = blockIdx.x; i < list.count * a.shape.kv_heads; i += gridDim.x) {
        const attention_task task = list.tasks[i / a.shape.kv_heads];
        run_task<DIM, (WIDTH == ATTEND_NARROW ? NARROW_QUERIES : WIDE_QUERIES) / 8>(a, task,
                                                                                    i % a.shape.kv_heads);
    }
    if (blockIdx.x == 0) await_previous_kernel(); /* even with no task, this kernel must not end first */
}

/* The greatest of `floor` and the values of the threads before this one; of all threads in `*all`. */
DEVICE float running_top(float own, float floor, float *all) {
    __shared__ float tops[WARPS];
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        own = fmaxf(own, __shfl_up_sync(ALL_LANES, own, distance));
    }
    if (lane_index() == WARP - 1) tops[threadIdx.x / WARP] = own;
    own = __shfl_up_sync(ALL_LANES, own, 1);
    __syncthreads();
    float before = lane_index() ? fmaxf(own, floor) : floor;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        if (warp < (int)threadIdx.x / WARP) before = fmaxf(before, tops[warp]);
        floor = fmaxf(floor, tops[warp]);
    }
    *all = floor;
    return before;
}

/* Grid: rows, heads, runs of DIMS dimensions. A thread finds one split's factors, then sums one dimension. */
template <int DIMS> __global__ void __launch_bounds__(THREADS) merge(ARGUMENTS(attention_args) a) {
    constexpr int BATCH = THREADS * WARP / DIMS;
    __shared__ __align__(16) float sums[BATCH][DIMS];
    __shared__ float4 folds[BATCH]; /* the two factors, and the split's sum of weights */
    admit_next_kernel();
    const attention_shape &s = a.shape;
    const device_row row = a.rows[blockIdx.x];
    const int first_split = settled(split_index(first_key_seen(a, row.position))),
              splits = settled(split_index(last_key_seen(a, a.spans[row.span], row.position)) + 1);
    const int first_dim = blockIdx.z * DIMS, own = threadIdx.x;
    await_previous_kernel(a);
    if (row.partial < 0) return;

    Norm norm;
    float total = 0;
    for (int first = first_split; first < splits; first += BATCH) {
        const int count = min(splits - first, BATCH);
        auto partial_of = [&](int i) { return (size_t)(row.partial + first + i) * s.heads + blockIdx.y; };
        if (first > first_split) __syncthreads();
        for (int i = own / (DIMS / 4), d = own % (DIMS / 4) * 4; i < count; i += THREADS / (DIMS / 4))
            copy_async(&sums[i][d],
                       a.partial_sums + partial_of(i) * s.padded_dim + min(first_dim + d, s.padded_dim - 4));
        copy_commit();

        const float2 split =
            own < count ? __ldcg((const float2 *)a.partial_norms + partial_of(own)) : float2{NO_SCORE, 0};
        const float2 factors = Norm{running_top(split.x, norm.top, &norm.top), 0}.fold({split.x, split.y});
        if (own < count) folds[own] = {factors.x, factors.y, split.y, 0};
        copy_wait<0>();
        __syncthreads();
        if (own >= DIMS) continue;
        UNROLL_BY(8) for (int i = 0; i < count; i++) {
            const float4 fold = folds[i];
            total = Norm::blend(total, sums[i][own], {fold.x, fold.y});
            norm.sum = Norm::blend(norm.sum, fold.z, {fold.x, fold.y});
        }
    }
    if (own < DIMS && first_dim + own < s.head_dim)
        a.mixed[((size_t)blockIdx.x * s.heads + blockIdx.y) * s.head_dim + first_dim + own] =
            total * (1.0F / norm.sum);
}

template <int DIM>
void launch_with(const device_queue *q, attention_width width, int blocks, const attention_args &a) {
    if (width == ATTEND_NARROW)
        launch<attend<DIM, ATTEND_NARROW>>(q, blocks, THREADS, sizeof(Shared<DIM, NARROW_QUERIES / 8>), a);
    else
        launch<attend<DIM, ATTEND_WIDE>>(q, blocks, THREADS, sizeof(Shared<DIM, WIDE_QUERIES / 8>), a);
}

} // namespace

void launch_attention(const device_queue *q, attention_width width, int blocks, const attention_args *a) {
    switch (a->shape.padded_dim) {
    case 64: return launch_with<64>(q, width, blocks, *a);
    case 128: return launch_with<128>(q, width, blocks, *a);
    default: return launch_with<256>(q, width, blocks, *a);
    }
}

void launch_attention_merge(const device_queue *q, int rows, const attention_args *a) {
    if (rows <= 4)
        launch<merge<WARP>>(q, dim3(rows, a->shape.heads, CEIL_DIV(a->shape.head_dim, WARP)), THREADS, 0, *a);
    else
        launch<merge<MAX_HEAD_DIM>>(q, dim3(rows, a->shape.heads), THREADS, 0, *a);
}
