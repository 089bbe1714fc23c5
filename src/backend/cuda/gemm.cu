/* GEMM, dense or grouped by expert, for so many inputs that a warp cannot keep them in registers.
 *
 * A task is a *band* of a matrix's rows against one group of inputs. The inputs pass through a multi-stage
 * pipeline in shared memory, and each warp decodes its rows once for all of them. A block lists its tasks
 * first, so that the pipeline never drains between them.
 *
 * The kernel has two forms. In the *wide* one the time goes to the tensor cores: a group has up to 64 inputs,
 * and a warp 16 rows. In the *narrow* one it goes to decoding: a group has up to 24, a warp takes a whole
 * strip, and it multiplies by only as many octets of inputs as there are. */
#include "backend/cuda/matmul.cuh"
#include "backend/cuda/wgmma.cuh"

namespace {

constexpr int WARPS = 16, THREADS = WARPS * WARP;
constexpr int STAGES = 4; /* one in use, two on their way, and one that a slow warp may still need */

struct alignas(16) Task {
    Cursor weights; /* the start of the matrix */
    const f16 *in;
    void *out;
    float scale;
    int m;
    uint16_t first_strip;
    uint16_t end_strip;
    int count;
    uint16_t inputs[GEMM_GROUP];
};

/* Hopper's code has a LARGE layout, whose narrow form has room for the signed codebook. */
template <int GROUP, bool LARGE> struct SharedFor {
    static constexpr int ROWS = ROUND_UP(GROUP, WARP);
    static constexpr int QUADS = LARGE ? CHUNK_QUADS : GEMM_GROUP / ROWS; /* in a stage */
    static constexpr int TASKS = LARGE ? 4 * WARPS : WARPS;
    static constexpr bool SIGNED = LARGE && GROUP == NARROW_GROUP;
    uint8_t codebook[(1 + SIGNED) * CODEBOOK_BYTES];
    PanelRow stages[STAGES][QUADS][ROWS];
    Task tasks[TASKS];
    MBarrier barrier;
};
template <int GROUP> using Shared = SharedFor<GROUP, HAS_WGMMA>;

template <int GROUP> DEVICE Shared<GROUP> &shared() {
    return *(Shared<GROUP> *)shared_memory();
}

struct Args {
    matmul_args matmul;
    int dense_group;
};

/* ---- Tasks ---- */

template <int GROUP> SHARED_INLINE int bands_of(const device_matrix &w) {
    return CEIL_DIV(w.m, WARPS * (GROUP == NARROW_GROUP ? strip_rows(w.codec) : TILE));
}

template <int GROUP> DEVICE int tasks_of(const Args &a, const matmul_job &job) {
    const int rows = a.matmul.rows;
    return bands_of<GROUP>(job.w) *
           (job.kind == JOB_DENSE ? CEIL_DIV(rows, a.dense_group) : routed_groups(a.matmul.route, rows));
}

/* A warp describes a task. They are numbered through `job` and those after it. */
template <int GROUP, class Codec>
DEVICE void list_task(Task &task, const Args &a, const matmul_job *job, int index) {
    NO_UNROLL for (int tasks; index >= (tasks = tasks_of<GROUP>(a, *job)); job++) index -= tasks;
    const device_matrix &w = job->w;
    const int bands = bands_of<GROUP>(w), group_index = index / bands, band = index % bands;
    const size_t first = job->kind == JOB_DENSE ? group_index * a.dense_group : 0;
    const Group group = job->kind == JOB_DENSE
                            ? Group{0, 0, min(a.dense_group, a.matmul.rows - (int)first), nullptr}
                            : routed_group(a.matmul.route, group_index);
    const float scale = __ldg(w.scale + group.expert) * stored_gain<Codec>(w);
    UNROLL for (int i = 0; i < GROUP; i += WARP) {
        task.inputs[i + lane_index()] = group.input(i + lane_index());
    }
    if (lane_index()) return;
    task.weights = start_of_matrix(w, group.expert);
    task.in = job->in + first * w.width;
    task.out = (uint8_t *)job->out + first * w.m * output_value_bytes(w.codec);
    task.scale = scale, task.m = w.m, task.count = group.count;
    task.first_strip = w.strips * band / bands, task.end_strip = w.strips * (band + 1) / bands;
}

/* ---- Inputs ---- */

/* Loads the inputs of one task after another into the stages. */
template <int GROUP> struct InputPipeline {
    static constexpr int ROWS = Shared<GROUP>::ROWS, QUADS = Shared<GROUP>::QUADS;
    static constexpr int PASS_QUADS = THREADS / 8 / ROWS; /* that the block loads at once */
    int stage = 0;                                        /* counts the stages that have been used */
    int quads;
    int tasks;
    int task; /* of the next quad to load */
    int quad;
    const uint4 *source; /* the thread's piece of that task's first quad, if it has an input */

    /* Only `wgmma` needs the fence. */
    DEVICE static void publish() {
        if (GROUP == GEMM_GROUP) fence_proxy_async();
    }

    /* The whole block calls it, once the tasks are listed. */
    DEVICE void start(int width, int listed) {
        quads = width / QUAD, tasks = listed, task = -1, quad = quads;
        NO_UNROLL for (int i = 0; i < 2; i++) prefetch_stage(stage + i);
        cp_async_wait<1>();
        publish();
        block_barrier();
    }

    DEVICE void prefetch_stage(int for_stage) {
        const int own_quad = PASS_QUADS > 1 ? threadIdx.x / 8 / ROWS : 0,
                  input = threadIdx.x / 8 - own_quad * ROWS, piece = threadIdx.x % 8;
        if (quad == quads) {
            const Task &next = shared<GROUP>().tasks[min(++task, tasks - 1)];
            source = (const uint4 *)next.in + (unsigned)((next.inputs[input] * quads + own_quad) * 8 + piece);
            if (task >= tasks || input >= next.count) source = nullptr;
            quad = 0;
        }
        UNROLL for (int q = 0; q < QUADS; q += PASS_QUADS) {
            if (source)
                cp_async(&shared<GROUP>().stages[for_stage % STAGES][q + own_quad][input][piece ^ input % 8],
                         source + (quad + q) * 8);
        }
        cp_async_commit();
        quad += QUADS;
    }

    /* The inputs for quad q. At the start of a stage, the warp's `mma` on the last one must have ended.
     * Its arrival at the barrier says so, and that its part of the next stage has landed. It waits for
     * that phase a stage later. */
    DEVICE const PanelRow *next(int q) {
        if (q % QUADS == 0) {
            shared<GROUP>().barrier.wait(stage - 1);
            prefetch_stage(stage++ + 2);
            cp_async_wait<1>();
            publish();
            shared<GROUP>().barrier.arrive();
        }
        return shared<GROUP>().stages[(unsigned)(stage - 1) % STAGES][q % QUADS];
    }

    /* For a warp that has nothing to multiply, but must load its part. */
    DEVICE void skip_task() {
        NO_UNROLL for (int q = 0; q < quads; q += QUADS) next(0);
    }
};

/* ---- Matmuls ---- */

/* One warp's state. Of the pairs of rows that a lane has in a strip, it takes PAIRS from FIRST_PAIR on. */
template <int GROUP, class Codec, int FIRST_PAIR> struct Worker {
    static constexpr bool NARROW = GROUP == NARROW_GROUP;
    static constexpr int PAIRS = NARROW ? Codec::PAIRS : 1;
    static constexpr int STRIPS = WARPS * PAIRS / Codec::PAIRS; /* in a band */
    static constexpr int STRIP_ROWS = TILE * Codec::PAIRS;
    /* A whole chunk of plain weights would not fit in the registers, so they keep only one quad ahead. */
    static constexpr bool PLAIN = !CODED<Codec>;
    template <int PARTS> using Sums = float[PAIRS][PARTS][4];

    const device_matrix &w; /* any of the tasks', since they are alike */
    InputPipeline<GROUP> &pipeline;
    const int own_strip = warp_index() % STRIPS;
    Cursor at;
    typename Codec::Raw raw;

    DEVICE void seek(const Task &task) {
        at = task.weights.of_lane<Codec>(w, min(task.first_strip + own_strip, task.end_strip - 1), 0);
    }
    DEVICE void start(const Task &task) {
        seek(task);
        PLAIN ? Codec::fetch(raw, at, 0) : fetch_chunk<Codec>(raw, at);
    }
    DEVICE bool has_strip(const Task &task) const {
        return task.first_strip + own_strip < task.end_strip;
    }

    template <int PARTS> DEVICE void store(const Task &task, const Sums<PARTS> &sums) const {
        const int g = lane_index() / 4, t = lane_index() % 4, m = task.m;
        const int row = (task.first_strip + own_strip) * STRIP_ROWS + (g * Codec::PAIRS + FIRST_PAIR) * 2;
        const int place = output_index<Codec>(m, row),
                  count = has_strip(task) && row < m ? task.count - t * 2 : 0;
        void *const out = task.out;
        const float scale = task.scale;
        UNROLL for (int part = 0; part < PARTS; part++) {
            const uint32_t inputs = ((const uint32_t *)task.inputs)[part * 4 + t];
            UNROLL for (int i = 0; i < 2; i++) {
                if (part * 8 + i >= count) continue;
                const unsigned first = (i ? inputs >> 16 : inputs & 0xFFFF) * m + place;
                auto value = [&](int pair, int row) { return sums[pair][part][row * 2 + i] * scale; };
                if constexpr (PAIRS == 1)
                    store_rows<Codec>(out, first, value(0, 0), value(0, 1));
                else
                    __stcg((uint2 *)((f16 *)out + first),
                           uint2{half2_pack(value(0, 0), value(0, 1)), half2_pack(value(1, 0), value(1, 1))});
            }
        }
    }

    /* Multiplies by quad q. Without `accumulate`, the sums start from zero. */
    template <int PARTS> DEVICE void multiply(Sums<PARTS> &sums, int q, bool accumulate) {
        Fragment f[PAIRS];
        UNROLL for (int p = 0; p < PAIRS; p++) f[p] = Codec::decode(w.codebook, raw, q, FIRST_PAIR + p);
        if constexpr (NARROW) {
            Codec::fetch(raw, at, (q + PLAIN) % CHUNK_QUADS);
            const PanelRow *const inputs = pipeline.next(q);
            UNROLL for (int i = 0; i < 2 * PARTS; i++) {
                const int k = i / PARTS * 2, part = i % PARTS;
                const uint4 in = panel_operands(inputs, part, k);
                UNROLL for (int p = 0; p < PAIRS; p++) mma(sums[p][part], f[p].mma_operand(k), in.x, in.y);
                UNROLL for (int p = 0; p < PAIRS; p++)
                    mma(sums[p][part], f[p].mma_operand(k + 1), in.z, in.w);
            }
        } else {
            uint4 operands[4];
            UNROLL for (int k = 0; k < 4; k++) operands[k] = materialize(f[0].mma_operand(k));
            Codec::fetch(raw, at, (q + PLAIN) % CHUNK_QUADS);
            const PanelRow *const inputs = pipeline.next(q);
            wgmma_fence();
            panel_mma_nt(sums[0], operands, inputs, accumulate);
            wgmma_commit();
            wgmma_wait<(PARTS <= 4 && !PLAIN)>();
        }
    }

    template <int PARTS> DEVICE void run(const Task &task, const Task &next) {
        const int chunks = w.width / CHUNK, segment = segment_chunks(w.width);
        Sums<PARTS> totals = {}, sums = {};
        NO_UNROLL for (int chunk = 0, left = segment; chunk < chunks; chunk++) {
            UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
                if (q == (PLAIN ? CHUNK_QUADS - 1 : 0)) {
                    at.move<Codec>(w, 0, 1);
                    if (chunk + 1 == chunks) seek(next);
                }
                multiply<PARTS>(sums, q, q > 0 || left < segment);
            }
            if (!NARROW) wgmma_wait<0>();
            if (--left > 0 && chunk + 1 < chunks) continue;
            UNROLL for (int i = 0; i < PAIRS * PARTS * 4; i++) {
                float &sum = sums[i / 4 / PARTS][i / 4 % PARTS][i % 4];
                totals[i / 4 / PARTS][i / 4 % PARTS][i % 4] += materialize(sum);
                if (NARROW) sum = 0;
            }
            left = segment;
        }
        store<PARTS>(task, totals);
    }

    /* With the fewest PARTS, or octets, that take `count` inputs. */
    template <int PARTS = NARROW ? 1 : 4> DEVICE void run(const Task &task, const Task &next, int count) {
        if constexpr (PARTS * 8 < GROUP) {
            if (count > PARTS * 8) return run<PARTS + (NARROW ? 1 : 4)>(task, next, count);
        }
        run<PARTS>(task, next);
    }

    DEVICE void run(int count) {
        const Task *const tasks = shared<GROUP>().tasks;
        start(tasks[0]);
        pipeline.start(w.width, count);
        NO_UNROLL for (int i = 0; i < count; i++) {
            const Task &next = tasks[min(i + 1, count - 1)];
            if (NARROW && !__shfl_sync(ALL_LANES, has_strip(tasks[i]), 0))
                pipeline.skip_task(), start(next);
            else
                run(tasks[i], next, __shfl_sync(ALL_LANES, tasks[i].count, 0));
        }
    }
};

/* Runs tasks `index`, `index + gridDim.x`, ... of some jobs that are alike, and leaves `index` where that
 * series goes on in the jobs after them. */
template <class Codec, int GROUP>
DEVICE void run_jobs(const Args &a, const matmul_job *first, const matmul_job *end, int &index,
                     InputPipeline<GROUP> &pipeline) {
    if (threadIdx.x < CODEBOOK_THREADS) Codec::load_codebook(first->w);
    pdl_wait();
    pdl_launch_dependents();
    int total = 0;
    NO_UNROLL for (const matmul_job *job = first; job < end; job++) total += tasks_of<GROUP>(a, *job);
    total = __shfl_sync(ALL_LANES, total, 0);
    NO_UNROLL while (index < total) {
        const int count = min(CEIL_DIV(total - index, (int)gridDim.x), Shared<GROUP>::TASKS);
        NO_UNROLL for (int i = warp_index(); i < count; i += WARPS) {
            list_task<GROUP, Codec>(shared<GROUP>().tasks[i], a, first, index + i * gridDim.x);
        }
        block_barrier();
        constexpr int LAST_PAIR = GROUP == NARROW_GROUP ? 0 : Codec::PAIRS - 1;
        if (LAST_PAIR == 0 || warp_index() < WARPS / 2)
            Worker<GROUP, Codec, 0>{first->w, pipeline}.run(count);
        else
            Worker<GROUP, Codec, LAST_PAIR>{first->w, pipeline}.run(count);
        index += count * gridDim.x;
        if (index < total) block_barrier();
    }
    index -= total;
    cp_async_commit();
    cp_async_wait<0>();
    block_barrier();
}

template <int GROUP, bool QUANTIZED_DRAFT>
__global__ void __launch_bounds__(THREADS, 1) gemm(ARGUMENTS(Args) a) {
    if (threadIdx.x == 0) shared<GROUP>().barrier.open(WARPS);
    InputPipeline<GROUP> pipeline;
    int index = blockIdx.x;
    const matmul_job *const last = a.matmul.jobs + a.matmul.job_count;
    NO_UNROLL for (const matmul_job *first = a.matmul.jobs, *end = first; first < last; first = end) {
        while (end < last && same_codec(end->w, first->w)) end++;
        if constexpr (QUANTIZED_DRAFT) {
            if (first->w.codec == CODEC_W8)
                run_jobs<W8>(a, first, end, index, pipeline);
            else
                run_jobs<W4>(a, first, end, index, pipeline);
            continue;
        }
        switch (first->w.codec) {
        case CODEC_PLAIN: run_jobs<Plain>(a, first, end, index, pipeline); break;
        case CODEC_SPINE: run_jobs<Spine>(a, first, end, index, pipeline); break;
        case CODEC_LATTICE: run_jobs<LatticeOf<Shared<GROUP>::SIGNED>>(a, first, end, index, pipeline); break;
        case CODEC_EXPERT: run_jobs<Expert>(a, first, end, index, pipeline); break;
        case CODEC_INT5: __trap(); /* the head only ever sees a step's few outputs */
        default: break;
        }
    }
}

template <int GROUP> bool is_large(const device_queue *q) {
    return (int)sizeof(SharedFor<GROUP, true>) <= q->shared_limit;
}

template <int GROUP, bool QUANTIZED_DRAFT> void launch_as(const device_queue *q, const Args &a) {
    const int shared = is_large<GROUP>(q) ? sizeof(SharedFor<GROUP, true>) : sizeof(SharedFor<GROUP, false>);
    launch<gemm<GROUP, QUANTIZED_DRAFT>>(q, q->sm_count, THREADS, shared, a);
}

} // namespace

/* The wide form pays only on a data centre's GPU, and once many experts have more inputs than fit in a narrow
 * group. */
int gemm_group_size(const device_queue *q, int pairs, int experts) {
    constexpr int MAX_NARROW_MEAN = 20;
    return is_large<GEMM_GROUP>(q) && pairs > MAX_NARROW_MEAN * experts ? GEMM_GROUP : NARROW_GROUP;
}

void launch_gemm(const device_queue *q, const matmul_args *a) {
    if (a->jobs->kind != JOB_DENSE && a->route.group_size == NARROW_GROUP)
        return launch_as<NARROW_GROUP, false>(q, {*a, NARROW_GROUP});
    int tasks = 0;
    for (int j = 0; j < a->job_count; j++)
        tasks += bands_of<GEMM_GROUP>(a->jobs[j].w) * CEIL_DIV(a->rows, GEMM_GROUP / 2);
    const Args args = {*a, tasks <= q->sm_count ? GEMM_GROUP / 2 : GEMM_GROUP};
    (is_quantized_draft(*a) ? launch_as<GEMM_GROUP, true> : launch_as<GEMM_GROUP, false>)(q, args);
}
