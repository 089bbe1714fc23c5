/* Products with many inputs, where the time goes to the tensor cores.
 *
 * A band is 256 rows of a matrix, and a task is a few bands against one group of up to 64 inputs. The inputs
 * stream through shared memory, and each warp decodes 32 rows once for all of them. */
#include "backend/cuda/matmul.cuh"
#include "backend/cuda/warpgroup.cuh"

namespace {

constexpr int THREADS = TABLE_THREADS, WARPS = THREADS / WARP;
constexpr int WARP_PAIRS = 2, BAND = WARPS * WARP_PAIRS * TILE;
constexpr int TASK_CHUNKS = 8; /* shorter rows than this make a task of several bands */

/* The quads of input between two barriers. As many more are on their way. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int BATCH = CHUNK_QUADS;
#else
constexpr int BATCH = CHUNK_QUADS / 2;
#endif

using Stage = Panel; /* a quad of each input */

template <int QUADS> struct SharedFor {
    uint8_t table[TABLE_BYTES];
    Stage stages[2][QUADS];
    int outputs[MANY_GROUP]; /* where each input's results start, or -1 */
};

DEVICE SharedFor<BATCH> &shared() {
    return *(SharedFor<BATCH> *)shared_memory();
}

struct Args {
    matmul_args matmul;
    int dense_group;
};

template <int PARTS> using Sums = float[WARP_PAIRS][PARTS][4];

/* Starts sums += f x stage. */
template <int PARTS> DEVICE void multiply(float (&sums)[PARTS][4], const Fragment &f, const Stage &stage) {
    uint4 operands[4];
    UNROLL for (int k = 0; k < 4; k++) operands[k] = settled(f.operand(k));
    warpgroup_fence();
    multiply_by_rows(sums, operands, stage);
    warpgroup_commit();
}

/* A group's inputs on their way through shared memory, round and round. */
template <int PARTS> struct Feeder {
    static constexpr int COPIES = CEIL_DIV(PARTS * 8 * 8, THREADS);
    const uint4 *sources[COPIES];
    const int count, quads;
    int quad = 0, half = 1; /* the next to send; the stages in use */

    DEVICE Feeder(const matmul_job &job, const Group &group) : count(group.count), quads(job.w.width / QUAD) {
        UNROLL for (int c = 0; c < COPIES; c++) {
            const int i = (c * THREADS + threadIdx.x) / 8, input = group.input(i);
            if (threadIdx.x % 8 == 0) shared().outputs[i] = i < count ? input * job.w.m : -1;
            sources[c] = (const uint4 *)(job.in + (size_t)input * job.w.width) + threadIdx.x % 8;
        }
        send();
    }

    DEVICE void send() {
        UNROLL for (int k = 0; k < COPIES * BATCH; k++) {
            const int c = k / BATCH, q = k % BATCH, i = (c * THREADS + threadIdx.x) / 8;
            if (i < PARTS * 8)
                copy_async(&shared().stages[half ^ 1][q][i][(threadIdx.x ^ i) % 8],
                           sources[c] + (quad + q) * 8, i < count);
        }
        copy_commit();
        quad = quad + BATCH == quads ? 0 : quad + BATCH;
    }

    /* At the start of a batch, this warp's products with the last one must have ended. */
    DEVICE const Stage &next(int q) {
        if (q % BATCH == 0) {
            copy_wait<0>();
            publish_shared();
            __syncthreads();
            half ^= 1;
            send();
        }
        return shared().stages[half][q % BATCH];
    }
};

template <class Codec, int PARTS>
DEVICE void store_band(const matmul_job &job, int first_row, float scale, const Sums<PARTS> &sums) {
    const int g = lane_index() / 4, t = lane_index() % 4;
    int places[WARP_PAIRS]; /* negative for rows past the last */
    UNROLL for (int p = 0; p < WARP_PAIRS; p++) {
        const int row = first_row + (Codec::PAIRS == 1 ? p * TILE + g * 2 : g * 4 + p * 2);
        places[p] = row < job.w.m ? place_of<Codec>(job.w, row) : -1;
    }
    UNROLL for (int i = 0; i < PARTS * 2; i++) {
        const int output = shared().outputs[i / 2 * 8 + t * 2 + i % 2];
        auto result = [&](int p, int r) { return sums[p][i / 2][r * 2 + i % 2] * scale; };
        if (Codec::PAIRS == 2) {
            const uint2 rows = {pair_from_floats(result(0, 0), result(0, 1)),
                                pair_from_floats(result(1, 0), result(1, 1))};
            if ((output | places[0]) >= 0) *(uint2 *)((f16 *)job.out + (unsigned)(output + places[0])) = rows;
        } else {
            UNROLL for (int p = 0; p < WARP_PAIRS; p++) {
                if ((output | places[p]) >= 0)
                    store_rows<Codec>(job, output + places[p], result(p, 0), result(p, 1));
            }
        }
    }
}

template <class Codec, int PARTS>
DEVICE void run_task(const matmul_job &job, const Group &group, int first_band, int bands) {
    constexpr int STRIPS = WARP_PAIRS / Codec::PAIRS;
    constexpr bool PLAIN = std::is_same_v<Codec, Plain>;
    const device_matrix &w = job.w;
    const int chunks = w.width / CHUNK, segment = segment_chunks(w.width), warp = warp_index();
    const float scale = __ldg(w.scale + group.expert);
    Cursor at[STRIPS];
    auto aim = [&](int band) {
        UNROLL for (int s = 0; s < STRIPS; s++) {
            const int strip = (band * WARPS + warp) * STRIPS + s;
            at[s] = cursor_at<Codec>(w, group.expert, min(strip, w.strips - 1), 0);
        }
    };

    /* A whole chunk of plain weights would not fit in the registers, so they keep only one quad ahead. */
    typename Codec::Raw raw[STRIPS];
    aim(first_band);
    UNROLL for (int s = 0; s < STRIPS; s++) PLAIN ? Codec::fetch(raw[s], at[s], 0)
                                                  : fetch_chunk<Codec>(raw[s], at[s]);
    Feeder<PARTS> feeder(job, group);

    for (int band = first_band; band < first_band + bands; band++) {
        Sums<PARTS> totals = {};
        for (int chunk = 0; chunk < chunks;) {
            Sums<PARTS> sums = {};
            for (const int end = min(chunk + segment, chunks); chunk < end; chunk++) {
                UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
                    if (q == (PLAIN ? CHUNK_QUADS - 1 : 0)) {
                        UNROLL for (Cursor &strip : at) strip.move<Codec>(w, 0, 1);
                        if (chunk + 1 == chunks) aim(min(band + 1, first_band + bands - 1));
                    }
                    const Fragment upper = Codec::decode(w.table, raw[0], q, 0);
                    const Stage &stage = feeder.next(q);
                    const typename Codec::Raw rest = raw[STRIPS - 1];
                    UNROLL for (int s = 0; s < STRIPS; s++)
                        Codec::fetch(raw[s], at[s], (q + PLAIN) % CHUNK_QUADS);
                    multiply(sums[0], upper, stage);
                    warpgroup_wait<1>();
                    multiply(sums[1], Codec::decode(w.table, rest, q, Codec::PAIRS - 1), stage);
                    warpgroup_wait<1>();
                }
                warpgroup_wait<0>();
            }
            UNROLL for (int i = 0; i < WARP_PAIRS * PARTS * 4; i++) {
                totals[i / 4 / PARTS][i / 4 % PARTS][i % 4] +=
                    settled(sums[i / 4 / PARTS][i / 4 % PARTS][i % 4]);
            }
        }
        store_band<Codec>(job, band * BAND + warp * WARP_PAIRS * TILE, scale, totals);
    }
    copy_wait<0>();
    __syncthreads();
}

SHARED_INLINE int task_bands(const device_matrix &w) {
    return CEIL_DIV(TASK_CHUNKS * CHUNK, w.width);
}

SHARED_INLINE int group_tasks(const device_matrix &w) {
    return CEIL_DIV(w.m, BAND * task_bands(w));
}

DEVICE int group_count(const Args &a, const matmul_job &job) {
    return job.kind == JOB_DENSE ? CEIL_DIV(a.matmul.rows, a.dense_group)
                                 : routed_groups(a.matmul.route, a.matmul.rows);
}

DEVICE Group group_at(const Args &a, const matmul_job &job, int index) {
    const int first = index * a.dense_group;
    return job.kind == JOB_DENSE ? Group{0, first, min(a.dense_group, a.matmul.rows - first), nullptr}
                                 : routed_group(a.matmul.route, index);
}

/* Runs tasks `task`, `task + gridDim.x`, ... of a job. Returns where that series goes on in the next job. */
template <class Codec> DEVICE int run_job(const Args &a, const matmul_job &job, int task) {
    const int per_group = group_tasks(job.w), tasks = group_count(a, job) * per_group;
    if (task < tasks) Codec::fill_table(job.w), copy_commit(), copy_wait<0>(), __syncthreads();
    for (; task < tasks; task += gridDim.x) {
        const Group group = group_at(a, job, task / per_group);
        const int first = task % per_group * task_bands(job.w);
        const int bands = min(task_bands(job.w), CEIL_DIV(job.w.m, BAND) - first);
        if (job.kind != JOB_DENSE) { /* no other block will have brought these weights near */
            const int per_band = BAND / strip_rows(job.w.codec),
                      strips = min(bands * per_band, job.w.strips - first * per_band);
            prefetch(strip_data(job.w, group.expert, first * per_band), strips * job.w.strip_bytes);
        }
        if (group.count <= 32)
            run_task<Codec, 4>(job, group, first, bands);
        else
            run_task<Codec, 8>(job, group, first, bands);
    }
    return task - tasks;
}

__global__ void __launch_bounds__(THREADS, 1) matmul_many(ARGUMENTS(Args) a) {
    await_previous_kernel();
    admit_next_kernel();
    int task = blockIdx.x;
    for (int j = 0; j < a.matmul.job_count; j++) {
        const matmul_job &job = a.matmul.jobs[j];
        switch (job.w.codec) {
        case CODEC_PLAIN: task = run_job<Plain>(a, job, task); break;
        case CODEC_SPINE: task = run_job<Spine>(a, job, task); break;
        case CODEC_LATTICE: task = run_job<Lattice>(a, job, task); break;
        case CODEC_EXPERT: task = run_job<Expert>(a, job, task); break;
        case CODEC_INT5: __trap(); /* the head only ever sees a step's few outputs */
        }
    }
}

} // namespace

void launch_matmul_many(const device_queue *q, const matmul_args *a) {
    int tasks = 0;
    for (int j = 0; j < a->job_count; j++)
        tasks += group_tasks(a->jobs[j].w) * CEIL_DIV(a->rows, MANY_GROUP / 2);
    const Args args = {*a, tasks <= q->processors ? MANY_GROUP / 2 : MANY_GROUP};
    const int roomy = sizeof(SharedFor<CHUNK_QUADS>), tight = sizeof(SharedFor<CHUNK_QUADS / 2>);
    launch<matmul_many>(q, q->processors, THREADS, roomy <= q->shared_limit ? roomy : tight, args);
}
