/* Grouped GEMV: the routed experts' matmuls when each expert has few inputs, and the time goes to
 * decoding.
 *
 * Strips are numbered through every group and job, and each SM's block takes an equal range of them.
 * Partial sums are packed to the number of inputs, and a run goes on from one expert into the next, so
 * most blocks reach a barrier only once. Some blocks take the shared expert's dense job instead. */
#include "backend/cuda/gemv.cuh"

namespace {

constexpr int WARPS = MAX_SEGMENTS, THREADS = WARPS * WARP;
constexpr int MAX_TASKS = WARP;                /* of one block */
constexpr int HOPPER_PARTIAL_BYTES = 88 << 10; /* all that leaves room for swiglu_rotate */

struct Args {
    matmul_job jobs[2]; /* routed, and alike in all but their weights and buffers: gate and up */
    matmul_job dense;   /* the shared expert's, if any blocks are given to it */
    routing route;
    Partition part; /* its `run` is for two inputs to an expert */
    Partition dense_part;
    int job_bits; /* 1 for two routed jobs, 0 for one */
    int rows;
    bool signed_codebook; /* use SignedLattice */
};

/* One job's matrix for one group. */
struct alignas(16) Task {
    Cursor weights; /* their start */
    const f16 *in;
    uint16_t inputs[GEMV_GROUP];
    float scale;
    int job;
    int count;
};

DEVICE Task *tasks() {
    __shared__ Task all[MAX_TASKS];
    return all;
}

/* The block's strips. */
struct StripRange {
    int first_task;
    int tasks;
    int skipped; /* strips of the first task, which earlier blocks take */
    int count;

    DEVICE StripRange(const Args &a) {
        const unsigned strips = a.jobs[0].w.strips,
                       total = (routed_groups(a.route, a.rows) << a.job_bits) * strips;
        const unsigned block = blockIdx.x - a.part.first_block, begin = total * block / a.part.blocks;
        first_task = begin / strips;
        skipped = begin - first_task * strips, count = total * (block + 1) / a.part.blocks - begin;
        tasks = CEIL_DIV(skipped + count, strips);
    }
};

DEVICE void list_tasks(const Args &a, const StripRange &all) {
    const int first = all.first_task, count = all.tasks;
    const int own = threadIdx.x / GEMV_GROUP, i = threadIdx.x % GEMV_GROUP, j = (first + own) & a.job_bits;
    if (own >= count) return;
    const device_matrix &w = a.jobs[j].w;
    const Group group = routed_group(a.route, (first + own) >> a.job_bits);
    const Cursor weights = start_of_matrix(w, group.expert);
    NO_UNROLL for (int line = i; line * 16 < w.diagonals; line += GEMV_GROUP)
        prefetch_line(weights.gamma + line * 16);
    Task &task = tasks()[own];
    task.inputs[i] = group.input(i);
    if (i) return;
    task.weights = weights, task.in = a.jobs[j].in, task.job = j, task.count = group.count;
    cp_async_word(&task.scale, w.scale + group.expert);
}

/* A strip among the block's. */
struct StripIndex {
    int task;
    int strip;

    DEVICE static StripIndex at(unsigned index, unsigned strips) {
        return {(int)(index / strips), (int)(index % strips)};
    }
    DEVICE void advance(int by, int strips) {
        NO_UNROLL for (strip += by; strip >= strips; strip -= strips) task++;
    }
};

/* A run's sums lie as [segments][strips][pairs of rows][pairs of inputs][8], for 2^bits pairs of inputs. */
template <class Codec> struct PartialSums {
    int bits;
    int run;

    DEVICE PartialSums(const Partition &part, int task_count) {
        const int max_count =
            __reduce_max_sync(ALL_LANES, lane_index() < task_count ? tasks()[lane_index()].count : 0);
        bits = (max_count > 2) + (max_count > 4);
        run = part.run >> bits;
    }
    DEVICE int per_strip() const {
        return Codec::PAIRS * 8 << bits;
    }

    DEVICE static float4 *all() {
        return partial_sums() + std::is_same_v<Codec, SignedLattice> * CODEBOOK_BYTES / sizeof(float4);
    }
    DEVICE float4 *of_lane(int segment, int strip) const {
        return all() + ((segment * run + strip) * per_strip() + lane_index() % 4 * 8 + lane_index() / 4);
    }

    /* A thread adds up two rows for two inputs. */
    DEVICE void write(const Args &a, int first, int count) const {
        const device_matrix &w = a.jobs[0].w;
        NO_UNROLL for (int i = threadIdx.x; i < count * per_strip(); i += THREADS) {
            const int input = (i / 8 & ((1 << bits) - 1)) * 2, pair = i / 8 >> bits;
            const StripIndex position = StripIndex::at(first + pair / Codec::PAIRS, w.strips);
            const Task &task = tasks()[position.task];
            const int row = ((position.strip * 8 + i % 8) * Codec::PAIRS + pair % Codec::PAIRS) * 2;
            if (input >= task.count || row >= w.m) continue;
            const float4 sum = add_segments(all() + i, run * per_strip(), a.part.segments);
            const matmul_job &job = a.jobs[task.job];
            const float scale = task.scale * stored_gain<Codec>(job.w);
            const int place = output_index<Codec>(w.m, row);
            store_rows<Codec>(job.out, task.inputs[input] * w.m + place, sum.x * scale, sum.z * scale);
            if (input + 1 < task.count)
                store_rows<Codec>(job.out, task.inputs[input + 1] * w.m + place, sum.y * scale,
                                  sum.w * scale);
        }
    }
};

/* One warp's state. It takes one segment of every `concurrent_strips`-th strip. */
template <class Codec> struct RoutedWorker {
    const device_matrix &w;
    const Partition &part;
    const int concurrent_strips = WARPS >> part.segment_bits;
    const int segment = warp_index() & ((1 << part.segment_bits) - 1);
    const int first_chunk = segment * part.chunks;
    const int chunks = min(part.chunks, w.width / CHUNK - first_chunk);
    int index = chunks > 0 ? warp_index() >> part.segment_bits : INT32_MAX; /* the strip that `raw` holds */
    int chunk = 0;                                                          /* and the chunk of its segment */
    StripIndex position;
    Cursor cursor;
    typename Codec::Raw raw;
    Inputs<1> in;
    int loaded = -1; /* the task whose inputs `in` holds */

    DEVICE RoutedWorker(const device_matrix &w, const Partition &part) : w(w), part(part) {}

    /* Finds its first expert itself, so that the weights are loading while the tasks are listed. */
    DEVICE void start(const Args &a, const StripRange &all) {
        if (index >= all.count) return;
        position = StripIndex::at(all.skipped + index, w.strips);
        const int task = all.first_task + position.task, expert = routed_expert(a.route, task >> a.job_bits);
        cursor = cursor_at<Codec>(a.jobs[task & a.job_bits].w, expert, position.strip, first_chunk);
        fetch_chunk<Codec>(raw, cursor);
    }

    /* Goes as far as the same inputs serve, within the run from `first` to `end`. */
    DEVICE void multiply(const PartialSums<Codec> &sums, int first, int end, int count) {
        const int lane = lane_index();
        if (position.task != loaded || chunks > 1) {
            const Task &task = tasks()[loaded = position.task];
            in.fetch(0,
                     task.in + (unsigned)(task.inputs[lane / 4] * w.width + (first_chunk + chunk) * CHUNK));
        }
        float4 *partial = sums.of_lane(segment, index - first);
        const bool kept = lane % 4 >> sums.bits == 0;
        float chain[Codec::PAIRS][4];
        UNROLL for (int p = 0; p < Codec::PAIRS; p++)
            unpack(chunk && kept ? partial[p * 8 << sums.bits] : float4{}, chain[p]);

        int left = chunks > 1 ? 1 : min(end - index, w.strips - position.strip);
        if (++chunk == chunks) {
            const int passed = (left + concurrent_strips - 1) & -concurrent_strips;
            chunk = 0, index += passed, position.advance(passed, w.strips);
        }
        const Cursor next = index < count ? tasks()[position.task].weights.template of_lane<Codec>(
                                                w, position.strip, first_chunk + chunk)
                                          : cursor;
        in.wait();

        NO_UNROLL do {

            cursor.move<Codec>(w, concurrent_strips, 0);
            if ((left -= concurrent_strips) <= 0) cursor = next;

            /* These weights come from DRAM with no prefetch, which would hold up other loads. So codes are
             * double-buffered, a whole chunk ahead. */
            typename Codec::Raw weights = raw;
            if (CODED<Codec>) fetch_chunk<Codec>(raw, cursor), scheduling_barrier();
            in.multiply<Codec>(chain, w.codebook, CODED<Codec> ? weights : raw, cursor, !CODED<Codec>);

            UNROLL for (int p = 0; p < Codec::PAIRS; p++) {
                if (kept) partial[p * 8 << sums.bits] = {chain[p][0], chain[p][1], chain[p][2], chain[p][3]};
                unpack(float4{}, chain[p]);
            }
            partial += concurrent_strips * sums.per_strip();
        }
        while (left > 0);
    }
};

template <class Codec> DEVICE void routed_gemv(const Args &a) {
    const device_matrix &w = a.jobs[0].w;
    const bool early = a.jobs[0].kind == JOB_ROUTED_AGAIN;
    RoutedWorker<Codec> worker(w, a.part);
    if (threadIdx.x < CODEBOOK_THREADS) Codec::load_codebook(w);
    cp_async_commit();
    if (!early) pdl_wait(a);

    const StripRange all(a);
    if (all.count == 0) return cp_async_wait<0>();
    worker.start(a, all);
    list_tasks(a, all);
    cp_async_commit();
    if (early) pdl_wait();
    pdl_launch_dependents();
    cp_async_wait<1>();
    __syncthreads();

    const PartialSums<Codec> sums(a.part, all.tasks);
    NO_UNROLL for (int first = 0; first < all.count; first += sums.run) {
        const int end = min(first + sums.run, all.count);
        if (first) __syncthreads();
        NO_UNROLL while (worker.index < end) worker.multiply(sums, first, end, all.count);
        cp_async_wait<0>();
        __syncthreads();
        sums.write(a, all.skipped + first, end - first);
    }
}

/* With fewer registers, each codebook lookup is used at once and its latency shows. With more,
 * swiglu_rotate could not start beside it. */
__global__ void __maxnreg__(112) grouped_gemv(ARGUMENTS(Args) a) {
    if ((int)blockIdx.x < a.part.first_block)
        return dense_gemv<GEMV_GROUP, WARPS, false>(a.dense, a.dense_part, a.rows);
    switch (a.jobs[0].w.codec) {
    case CODEC_PLAIN: return routed_gemv<HalfPlain>(a);
    case CODEC_SPINE: return routed_gemv<Spine>(a);
    case CODEC_LATTICE: return a.signed_codebook ? routed_gemv<SignedLattice>(a) : routed_gemv<Lattice>(a);
    case CODEC_EXPERT: return routed_gemv<Expert>(a);
    case CODEC_INT5: __trap(); /* only a head has that code */
    }
}

/* Gives the dense job the blocks with which both kinds finish soonest, if the other has so many `groups`. */
void partition_dense(Args *a, int groups, int sm_count) {
    const device_matrix &w = a->jobs[0].w, &dense = a->dense.w;
    const int dense_groups = CEIL_DIV(a->rows, GEMV_GROUP), routed = (groups << a->job_bits) * w.strips;
    Partition &part = a->dense_part;
    part.assign(dense, dense_groups, dense_groups * dense.strips);
    while (part.block_strips > 1 && cycles(dense, part.block_strips, GEMV_GROUP) * 3 / 2 >
                                        cycles(w, CEIL_DIV(routed, sm_count - part.blocks), GEMV_GROUP)) {
        const Partition faster = part.faster(dense, dense_groups);
        if (faster.blocks >= sm_count) break;
        part = faster;
    }
    a->part.first_block = part.blocks;
}

} // namespace

void launch_grouped_gemv(const device_queue *q, const matmul_args *m) {
    const matmul_job &first = m->jobs[0], &second = m->jobs[1];
    const bool has_dense = m->job_count == 2 && second.kind == JOB_DENSE;
    const int routed_jobs = m->job_count - has_dense;
    const bool fused = routed_jobs == 2 && same_codec(first.w, second.w) && first.w.m == second.w.m;
    const int pairs = m->rows * m->route.top_k, experts = m->route.experts;
    const bool grouped = m->route.group_size > 1;
    const int max_groups = grouped ? MIN(pairs, experts + pairs / GEMV_GROUP) : pairs;
    const int likely_groups =
        grouped ? MAX((int)(experts * (1 - expf(-(float)pairs / experts))), pairs / GEMV_GROUP) : pairs;

    for (int j = 0; j < (fused ? 1 : routed_jobs); j++) {
        const device_matrix &w = m->jobs[j].w;
        const bool is_large = q->shared_limit > 2 * CODEBOOK_BYTES + HOPPER_PARTIAL_BYTES,
                   signs = is_large && w.codec == CODEC_LATTICE;
        const int partial_bytes = is_large ? HOPPER_PARTIAL_BYTES : MIN_PARTIAL_BYTES;
        Args a = {{m->jobs[j], second}, second, m->route, {}, {}, fused, m->rows, signs};
        a.part.split_k(w);
        a.part.run = partial_bytes / (2 * strip_rows(w.codec) * (int)sizeof(float)) >> a.part.segment_bits;
        if (has_dense) {
            a.dense_part.fit(second.w, GEMV_GROUP, WARPS, partial_bytes, 1);
            partition_dense(&a, likely_groups, q->sm_count);
        }
        a.part.blocks = MAX(q->sm_count - a.part.first_block, CEIL_DIV(max_groups << fused, MAX_TASKS - 1));
        launch<grouped_gemv>(q, a.part.first_block + a.part.blocks, THREADS,
                             (1 + signs) * CODEBOOK_BYTES + partial_bytes, a);
    }
}
