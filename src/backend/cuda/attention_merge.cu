/* Merges the parts of attention that were left as partial sums, as flash-decoding's second kernel does. */
#include "backend/cuda/attention.cuh"

namespace {

/* An exclusive scan: the max of the values before this lane's, in its aligned group of `lanes`. */
DEVICE float prefix_max(float own, int lanes) {
    const int place = lane_index() & (lanes - 1);
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, own, distance);
        if (place >= distance) own = fmaxf(own, earlier);
    }
    own = __shfl_up_sync(ALL_LANES, own, 1);
    return place ? own : NO_SCORE;
}

/* The parts that the block's row can see. It has none if its tasks finished it. */
struct RowParts {
    int begin;
    int end;
    int slot; /* that part 0 would have */
    bool by_section;

    DEVICE RowParts(const attention_args &a) {
        const device_row row = a.rows[blockIdx.x];
        const device_span span = a.spans[row.span];
        const attention_plan &plan = span.attention;
        begin = materialize(part_index(&plan, first_visible_key(a, row.position)));
        end =
            materialize(plan.row_slots ? part_index(&plan, last_visible_key(a, span, row.position)) + 1 : 0);
        slot =
            materialize(plan.first_slot + (row.position - span.position) * plan.row_slots - plan.first_part);
        by_section = plan.by_section;
    }
    DEVICE size_t partial_of(const attention_args &a, int part, int head) const {
        return (size_t)(slot + part) * a.shape.heads + head;
    }
    /* How many share a section with this one. */
    DEVICE int with(int part) const {
        return by_section ? 1 : section_splits(part);
    }
};

DEVICE float *mixer_out_at(const attention_args &a, int column) {
    return materialize(a.mixer_out + ((size_t)blockIdx.x * a.shape.heads * a.shape.head_dim + column));
}

DEVICE void store_input(const matmul_input &to, int column, float x) {
    to.values[blockIdx.x * to.width + input_index(&to, column)] = (f16)half2_pack(x, 0);
    if (column == 0) to.row_scales[blockIdx.x] = 1;
}

struct alignas(16) Section {
    float max_score;
    float sum;
    int next; /* the first part after it */
};

/* For few rows. Grid: rows, heads, runs of DIMS dimensions. Parts come in batches of whole sections. A thread
 * finds one part's factors; each group of DIMS threads sums some of the sections; and the first group merges
 * those. */
template <int DIMS> __global__ void __launch_bounds__(THREADS) attention_merge(ARGUMENTS(attention_args) a) {
    constexpr int GROUPS = THREADS / DIMS, BATCH = GROUPS * WARP;
    constexpr int PASS = THREADS / (DIMS / 4); /* parts that the block copies at once */
    __shared__ __align__(16) float sums[BATCH][DIMS];
    __shared__ float4 merges[BATCH]; /* the two factors, the part's sum of exponentials, and the max so far */
    __shared__ Section sections[BATCH]; /* at each one's first part, as are its sums */
    pdl_launch_dependents();
    const attention_shape &s = a.shape;
    const RowParts parts(a);
    const int begin = parts.begin, end = parts.end;
    const int own = threadIdx.x, first_dim = blockIdx.z * DIMS, dim = own % DIMS;
    const int column = blockIdx.y * s.head_dim + first_dim + dim;
    float *const out = mixer_out_at(a, column);

    SoftmaxStats stats;
    float total = 0;
    NO_UNROLL for (int first = begin & -WARP; first < end; first += BATCH) {
        const int from = max(begin - first, 0), to = min(end - first, BATCH);
        const int first_copied = from + own / (DIMS / 4), d = own % (DIMS / 4) * 4;
        auto partial_of = [&](int i) { return parts.partial_of(a, first + i, blockIdx.y); };
        const float *source = materialize(a.partial_sums + partial_of(first_copied) * s.padded_dim +
                                          min(first_dim + d, s.padded_dim - 4));
        const float2 *const stats_source = materialize((const float2 *)a.partial_stats + partial_of(own));
        const bool has_part = own >= from && own < to;
        if (first > begin) __syncthreads();
        scheduling_barrier((uint32_t)((uintptr_t)source ^ (uintptr_t)stats_source));
        pdl_wait(a); /* only here, so that the loads are ready to go */

        const float2 part = has_part ? __ldcg(stats_source) : float2{NO_SCORE, 0};
        NO_UNROLL for (int i = first_copied; i < to; i += PASS, source += PASS * s.heads * s.padded_dim)
            cp_async(&sums[i][d], source);
        cp_async_commit();
        SoftmaxStats so_far = {prefix_max(part.x, parts.with(first + own)), 0};
        const float2 factors = so_far.merge({part.x, part.y});
        if (has_part) merges[own] = {factors.x, factors.y, part.y, so_far.max_score};
        cp_async_wait<0>();
        __syncthreads();

        /* A group takes WARP parts, whose sections all have one length. */
        const int group_start = own / DIMS * WARP, group_end = min(group_start + WARP, to),
                  mask = parts.with(first + group_start) - 1;
        NO_UNROLL for (int i = max(from, group_start); i < group_end; i = (i | mask) + 1) {
            SoftmaxStats section;
            float sum = 0;
            UNROLL_BY(8) for (int k = i, stop = min((i | mask) + 1, to); k < stop; k++) {
                const float4 entry = merges[k];
                sum = SoftmaxStats::blend(sum, sums[k][dim], {entry.x, entry.y});
                section = {entry.w, SoftmaxStats::blend(section.sum, entry.z, {entry.x, entry.y})};
            }
            sums[i][dim] = sum;
            if (dim == 0) sections[i] = {section.max_score, section.sum, (i | mask) + 1};
        }
        __syncthreads();
        NO_UNROLL for (int i = from; own < DIMS && i < to; i = sections[i].next) {
            total = SoftmaxStats::blend(total, sums[i][dim],
                                        stats.merge({sections[i].max_score, sections[i].sum}));
        }
    }

    if (!end) pdl_wait();
    if (own >= DIMS || first_dim + dim >= s.head_dim) return;
    total *= 1.0F / stats.sum;
    if (a.next_input.values)
        store_input(a.next_input, column, end ? total : __ldcg(out));
    else if (a.posted_heads)
        store_relaxed((uint32_t *)a.posted_heads + (out - a.mixer_out),
                      float_to_bits(end ? total : __ldcg(out)));
    else
        store_if(end, out, total);
}

/* For many rows, which fill the GPU though a thread takes its parts in turn. Grid: rows, runs of columns. */
__global__ void __launch_bounds__(THREADS) attention_merge_serial(ARGUMENTS(attention_args) a) {
    constexpr int BATCH = 4;
    pdl_launch_dependents();
    const attention_shape &s = a.shape;
    const RowParts parts(a);
    const int column = (blockIdx.y * THREADS + threadIdx.x) * 4, head = column / s.head_dim;
    float4 *const out = (float4 *)mixer_out_at(a, column);
    pdl_wait(a);
    if (head >= s.heads || !(parts.end || a.next_input.values)) return;

    SoftmaxStats all, section;
    float4 total = {}, sum = {};
    auto blend = [](float4 x, float4 y, float2 factors) {
        return float4{SoftmaxStats::blend(x.x, y.x, factors), SoftmaxStats::blend(x.y, y.y, factors),
                      SoftmaxStats::blend(x.z, y.z, factors), SoftmaxStats::blend(x.w, y.w, factors)};
    };
    NO_UNROLL for (int first = parts.begin; first < parts.end; first += BATCH) {
        float2 stats[BATCH];
        float4 sums[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const size_t partial = parts.partial_of(a, min(first + i, parts.end - 1), head);
            stats[i] = __ldcg((const float2 *)a.partial_stats + partial);
            sums[i] = __ldcg(
                (const float4 *)(a.partial_sums + partial * s.padded_dim + (column - head * s.head_dim)));
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int part = first + i;
            if (part >= parts.end) break;
            sum = blend(sum, sums[i], section.merge({stats[i].x, stats[i].y}));
            if (part + 1 < parts.end && (part + 1) & (parts.with(part) - 1)) continue;
            total = blend(total, sum, all.merge(section));
            section = {}, sum = {};
        }
    }
    const float scale = 1.0F / all.sum;
    total =
        parts.end ? float4{total.x * scale, total.y * scale, total.z * scale, total.w * scale} : __ldcg(out);
    if (!a.next_input.values) return __stcg(out, total);
    float values[4];
    unpack(total, values);
    UNROLL for (int i = 0; i < 4; i++) store_input(a.next_input, column + i, values[i]);
}

/* Shorter runs of dimensions take more parts at once, as long as all their blocks start early. */
template <int DIMS> void launch_runs(const device_queue *q, int rows, const attention_args &a) {
    const dim3 grid(rows, a.shape.heads, CEIL_DIV(a.shape.head_dim, DIMS));
    if constexpr (DIMS < MAX_HEAD_DIM) {
        if ((int)(grid.x * grid.y * grid.z) > 2 * q->sm_count) return launch_runs<2 * DIMS>(q, rows, a);
    }
    /* Several on one SM would keep a block of the persistent kernel waiting, and with it all the others. */
    const int static_bytes =
        THREADS / DIMS * WARP * (DIMS * sizeof(float) + sizeof(float4) + sizeof(Section));
    launch<attention_merge<DIMS>>(q, grid, THREADS, MAX(shared_to_spread(q, grid) - static_bytes, 0), a);
}

} // namespace

void launch_attention_merge(const device_queue *q, int rows, const attention_args *a) {
    if (rows <= 32) return launch_runs<WARP>(q, rows, *a);
    const int columns = a->shape.heads * a->shape.head_dim;
    launch<attention_merge_serial>(q, dim3(rows, CEIL_DIV(columns, THREADS * 4)), THREADS, 0, *a);
}
