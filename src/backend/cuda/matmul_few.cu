/* Products with few inputs, where the time goes to fetching and decoding weights.
 *
 * Each processor runs one block, which serves one job, a run of strips at a time. A warp keeps one segment of
 * the inputs in registers and takes it through strip after strip; the segments' sums then meet in shared
 * memory. */
#include "backend/cuda/matmul.cuh"

namespace {

constexpr int WARPS = MAX_SEGMENTS, THREADS = WARPS * WARP;

/* A job's strips are numbered through its groups. */
struct Share {
    int first_block, blocks;
    int segments, chunks; /* of a row; of a segment */
    int abreast;          /* strips that a block's warps take at once */
    int run;              /* the most strips whose sums fit in shared memory */
};

struct Args {
    matmul_args matmul;
    Share shares[MAX_JOBS];
};

struct Run {
    Group group;
    int first, count; /* strips of the group's matrix */
};

/* One segment of one strip. */
template <int INPUTS> using Partial = float2[INPUTS][TILE / 2];

template <class Codec, int INPUTS> struct Worker {
    static constexpr int PARTS = INPUTS / 8;
    const matmul_job &job;
    const Share &share;
    const int own_strip, segment;
    Cursor cursor;
    typename Codec::Raw raw[CHUNK_QUADS];
    Pairs in[PARTS][CHUNK_QUADS];

    DEVICE Worker(const matmul_job &job, const Share &share, int warp)
        : job(job), share(share), own_strip(warp / share.segments), segment(warp % share.segments) {}

    /* Warps that have no such strip or chunk read the last one, and then do nothing with it. */
    DEVICE int column(int chunk) const {
        return min((segment * share.chunks + chunk) * CHUNK, job.w.width - CHUNK);
    }

    DEVICE void load_weights(const Run &run, int chunk) {
        cursor = cursor_at<Codec>(job.w, run.group.expert, run.first + min(own_strip, run.count - 1),
                                  column(chunk) / QUAD);
        UNROLL for (int q = 0; q < CHUNK_QUADS; q++) raw[q] = Codec::load(cursor, q);
    }

    /* Lanes past the group's end repeat its last input. */
    DEVICE void load_inputs(const Group &group, int chunk) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            const int input = group.input(min(part * 8 + lane_index() / 4, group.count - 1));
            const uint4 *from =
                (const uint4 *)(job.in + (size_t)input * job.w.width + column(chunk)) + lane_index() % 4;
            UNROLL for (int q = 0; q < CHUNK_QUADS; q++) in[part][q] =
                Pairs::join(__ldcg(from + q * 8), __ldcg(from + q * 8 + 4));
        }
    }

    /* Takes the loaded chunk through the run's strips. A segment's chain of sums rests in shared memory. */
    DEVICE void multiply(int strips, int chunk) {
        if (own_strip >= share.abreast || (segment * share.chunks + chunk) * CHUNK >= job.w.width) return;
        const int g = lane_index() / 4, t = lane_index() % 4, abreast = share.abreast;
        auto *partial =
            (Partial<INPUTS> *)(shared_memory() + TABLE_BYTES) + own_strip * share.segments + segment;
        _Pragma("unroll 1") for (int left = strips - own_strip; left > 0;
                                 left -= abreast, partial += abreast * share.segments) {
            float sums[PARTS][4];
            UNROLL for (int i = 0; i < PARTS * 2; i++) {
                float2 sum = chunk ? (*partial)[i / 2 * 8 + t * 2 + i % 2][g] : float2{};
                sums[i / 2][i % 2] = sum.x, sums[i / 2][i % 2 + 2] = sum.y;
            }
            cursor.move<Codec>(job.w, abreast, 0);
            UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
                const Fragment f = Codec::decode(job.w, raw[q]);
                if (left > abreast) raw[q] = Codec::load(cursor, q);
                UNROLL for (int part = 0; part < PARTS; part++) f.multiply(sums[part], in[part][q]);
            }
            UNROLL for (int i = 0; i < PARTS * 2; i++) {
                (*partial)[i / 2 * 8 + t * 2 + i % 2][g] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
            }
        }
    }
};

/* A thread adds up two rows of one input, in every so many strips. */
template <int INPUTS>
DEVICE void write_run(const matmul_job &job, int segments, const Run &run, float scale) {
    constexpr int STRIP_THREADS = INPUTS * TILE / 2;
    const int pair = threadIdx.x % (TILE / 2), input = threadIdx.x % STRIP_THREADS / (TILE / 2);
    if (input >= run.group.count) return;
    float2 *out = (float2 *)(job.out + (size_t)run.group.input(input) * job.w.m + run.first * TILE) + pair;
    _Pragma("unroll 1") for (int strip = threadIdx.x / STRIP_THREADS; strip < run.count;
                             strip += THREADS / STRIP_THREADS) {
        const auto *partials = (const Partial<INPUTS> *)(shared_memory() + TABLE_BYTES) + strip * segments;
        float2 sum = {};
        _Pragma("unroll 4") for (int s = 0; s < segments; s++) {
            sum.x += partials[s][input][pair].x, sum.y += partials[s][input][pair].y;
        }
        out[strip * TILE / 2] = {sum.x * scale, sum.y * scale};
    }
}

template <class Codec, int INPUTS>
DEVICE void serve(const matmul_args &a, const matmul_job &job, const Share &share) {
    const device_matrix &w = job.w;
    Codec::fill_table(w);
    copy_commit();
    if (job.kind == JOB_ROUTED) await_previous_kernel();

    const int strips = w.m / TILE, total = group_count(a, job, INPUTS) * strips;
    const int quota = ROUND_UP(CEIL_DIV(total, share.blocks), share.abreast);
    const int begin = (blockIdx.x - share.first_block) * quota;
    int left = min(quota, total - begin), index = begin / strips;
    if (left <= 0) {
        copy_wait<0>();
        await_previous_kernel();
        return;
    }
    auto run_at = [&](const Group &group, int first) {
        const Run run = {group, first, min(min(left, strips - first), share.run)};
        left -= run.count;
        return run;
    };
    /* Each run brings the next into L2, as far as it is in the same matrix. */
    auto prefetch_strips = [&](const Run &run, int first, int count) {
        count = min(count, strips - first);
        if (count > 0) prefetch(strip_data(w, run.group.expert, first), count * w.strip_bytes);
    };

    Worker<Codec, INPUTS> worker(job, share, warp_index());
    Run run = run_at(group_at(a, job, INPUTS, index), begin % strips);
    worker.load_weights(run, 0);
    prefetch_strips(run, run.first, run.count);
    float scale = __ldg(w.scale + run.group.expert);
    await_previous_kernel();
    admit_next_kernel();
    worker.load_inputs(run.group, 0);
    copy_wait<0>();

    for (;;) {
        __syncthreads();
        prefetch_strips(run, run.first + run.count, min(left, share.run));
        for (int chunk = 0;;) {
            worker.multiply(run.count, chunk);
            if (++chunk == share.chunks) break;
            worker.load_weights(run, chunk);
            worker.load_inputs(run.group, chunk);
        }
        __syncthreads();
        write_run<INPUTS>(job, share.segments, run, scale);
        if (left == 0) return;

        const bool new_group = run.first + run.count == strips;
        run = new_group ? run_at(group_at(a, job, INPUTS, ++index), 0)
                        : run_at(run.group, run.first + run.count);
        worker.load_weights(run, 0);
        if (new_group) prefetch_strips(run, 0, run.count);
        if (new_group || share.chunks > 1) worker.load_inputs(run.group, 0);
        scale = __ldg(w.scale + run.group.expert);
    }
}

/* With 8 inputs, a quarter of the registers is left for the small kernel that runs alongside. */
template <int INPUTS> __global__ void __maxnreg__(INPUTS == 8 ? 96 : 128) matmul_few(ARGUMENTS(Args) a) {
    int j = 0;
    while (j + 1 < a.matmul.job_count && (int)blockIdx.x >= a.shares[j + 1].first_block) j++;
    const matmul_job &job = a.matmul.jobs[j];
    switch (job.w.codec) {
    case CODEC_PLAIN: return serve<Plain, INPUTS>(a.matmul, job, a.shares[j]);
    case CODEC_SPINE: return serve<Spine, INPUTS>(a.matmul, job, a.shares[j]);
    case CODEC_LATTICE: return serve<Lattice, INPUTS>(a.matmul, job, a.shares[j]);
    case CODEC_EXPERT: return serve<Expert, INPUTS>(a.matmul, job, a.shares[j]);
    case CODEC_INT5: return serve<Int5, INPUTS>(a.matmul, job, a.shares[j]);
    }
}

/* Gives each job the blocks that let all finish in the fewest turns of their warps. Returns their number. */
int share_out(Args *a, int inputs, int partials, int processors) {
    int turns[MAX_JOBS], total = 0;
    for (int j = 0; j < a->matmul.job_count; j++) {
        const matmul_job &job = a->matmul.jobs[j];
        Share &share = a->shares[j];
        share.chunks = segment_chunks(job.w.width);
        share.segments = CEIL_DIV(job.w.width, share.chunks * CHUNK);
        share.abreast = WARPS / share.segments;
        share.run = partials / WARPS * share.abreast;
        total += turns[j] = CEIL_DIV(job.w.m / TILE * group_estimate(a->matmul, job, inputs), share.abreast);
    }
    for (int quota = CEIL_DIV(total, processors);; quota++) {
        int blocks = 0;
        for (int j = 0; j < a->matmul.job_count; j++) {
            a->shares[j].first_block = blocks;
            blocks += a->shares[j].blocks = CEIL_DIV(turns[j], quota);
        }
        if (blocks <= MAX(processors, MAX_JOBS)) return blocks;
    }
}

template <int INPUTS> void launch_with(const device_queue *q, const matmul_args *matmul) {
    const int partial_bytes = q->shared_limit >= TABLE_BYTES + (64 << 10) ? 64 << 10 : 32 << 10;
    Args a = {*matmul, {}};
    int blocks = share_out(&a, INPUTS, partial_bytes / sizeof(Partial<INPUTS>), q->processors);
    launch<matmul_few<INPUTS>>(q, blocks, THREADS, TABLE_BYTES + partial_bytes, a);
}

} // namespace

void launch_matmul_few(const device_queue *q, const matmul_args *a) {
    int inputs = a->jobs[0].kind == JOB_DENSE ? a->rows : a->route.group_size;
    if (inputs <= 8)
        launch_with<8>(q, a);
    else
        launch_with<16>(q, a);
}
