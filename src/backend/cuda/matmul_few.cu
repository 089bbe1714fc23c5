/* Products with few inputs, where the time goes to fetching and decoding weights.
 *
 * Each processor runs one block, which serves one job, a run of strips at a time. A warp keeps a chunk of the
 * inputs in registers and takes it through strip after strip, fetching each while it decodes the one before.
 * The segments' sums then meet in shared memory. */
#include "backend/cuda/matmul.cuh"

namespace {

constexpr int MAX_VISITS = 32;       /* groups that one block may serve */
constexpr int RUN_BYTES = 100 << 10; /* two runs for each processor must fit in L2 */

/* How a job is dealt out. Its strips are numbered through its groups. */
struct Share {
    int first_block, blocks;
    int chunks, segments; /* of a segment; of a row */
    int segment_bits;     /* a strip takes 2^segment_bits warps */
    int run;              /* the most strips in a run */
};

struct Args {
    matmul_args matmul;
    Share shares[MAX_JOBS];
};

template <int INPUTS> struct Visit {
    uint16_t expert, count, inputs[INPUTS];
};

/* Consecutive strips of one group's matrix. */
struct Run {
    int visit, first, count;
};

template <int INPUTS> struct Shared {
    uint8_t table[TABLE_BYTES];
    Visit<INPUTS> visits[MAX_VISITS];
    float4 partials[1][WARP]; /* in truth [strips][segments][INPUTS / 8][pairs of rows][WARP] */
};

template <class Codec, int INPUTS> struct Worker {
    static constexpr int PARTS = INPUTS / 8, SUMS = PARTS * Codec::PAIRS;
    Shared<INPUTS> &shared = *(Shared<INPUTS> *)shared_memory();
    const matmul_job &job;
    const Share &share;
    const int warp = warp_index(), abreast = PRODUCT_WARPS >> share.segment_bits;
    const int own_strip = warp >> share.segment_bits, segment = warp - (own_strip << share.segment_bits);
    Cursor cursor;
    typename Codec::Raw raw;
    const uint4 *sources[PARTS];
    uint4 in[PARTS][CHUNK_QUADS][2];

    DEVICE Worker(const matmul_job &job, const Share &share) : job(job), share(share) {}

    DEVICE bool has_work(const Run &run, int chunk) const {
        return own_strip < run.count && (segment * share.chunks + chunk) * CHUNK < job.w.width;
    }

    /* Finds the warp's first weights in a run, and points `sources` at the inputs for them. */
    DEVICE Cursor
    aim(const Run &run, int chunk) {
        const Visit<INPUTS> &visit = shared.visits[run.visit];
        chunk += segment * share.chunks;
        UNROLL for (int part = 0; part < PARTS; part++) {
            const int input = visit.inputs[part * 8 + lane_index() / 4];
            sources[part] = (const uint4 *)(job.in + (input * job.w.width + chunk * CHUNK)) + lane_index() % 4;
        }
        return cursor_at<Codec>(job.w, visit.expert, run.first + own_strip, chunk);
    }

    DEVICE void fetch_inputs(int q) {
        UNROLL for (int i = 0; i < PARTS * 2; i++) in[i / 2][q][i % 2] = __ldcg(sources[i / 2] + q * 8 + i % 2 * 4);
    }

    DEVICE void fetch_all_inputs() {
        UNROLL for (int q = 0; q < CHUNK_QUADS; q++) fetch_inputs(q);
    }

    DEVICE float4 *partials(int strip, int segment) const {
        return shared.partials[(strip * share.segments + segment) * SUMS] + lane_index();
    }

    /* Takes the loaded chunk through a run, and loads what the warp needs next: `then_chunk` of `then`. */
    DEVICE void multiply(Run run, int chunk, Run then, int then_chunk) {
        const bool more = has_work(then, then_chunk), new_inputs = share.chunks > 1 || then.visit != run.visit;
        const Cursor after = more ? aim(then, then_chunk) : cursor;
        if (!has_work(run, chunk)) {
            if (more) fetch_chunk<Codec>(raw, cursor = after), fetch_all_inputs();
            return;
        }
        const int count = shared.visits[run.visit].count - lane_index() % 4 * 2;
        ROLLED for (int strip = own_strip; strip < run.count; strip += abreast) {
            const bool last = strip + abreast >= run.count;
            cursor.move<Codec>(job.w, abreast, 0);
            if (last) cursor = after;

            /* Between its chunks, a segment's chain rests in shared memory. */
            float4 *partial = partials(strip, segment);
            float sums[SUMS][4];
            UNROLL for (int i = 0; i < SUMS; i++) unpack(chunk ? partial[i * WARP] : float4{}, sums[i]);
            UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
                UNROLL for (int pair = 0; pair < Codec::PAIRS; pair++) {
                    const Fragment f = Codec::decode(job.w, raw, q, pair);
                    UNROLL for (int i = 0; i < 4 * PARTS; i++) {
                        const int k = i / PARTS, part = i % PARTS;
                        const uint4 b = in[part][q][k / 2];
                        mma(sums[part * Codec::PAIRS + pair], f.operand(k), k % 2 ? b.z : b.x, k % 2 ? b.w : b.y);
                    }
                }
                if (!last || more) Codec::fetch(raw, cursor, q);
                if (last && more && new_inputs) fetch_inputs(q);
            }
            UNROLL for (int i = 0; i < SUMS; i++) {
                if (i / Codec::PAIRS * 8 < count) partial[i * WARP] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
            }
        }
    }

    /* A warp adds up the segments of one fragment of sums after another. */
    DEVICE void write(const Run &run, float scale) const {
        const Visit<INPUTS> &visit = shared.visits[run.visit];
        const int i = warp % SUMS, input = i / Codec::PAIRS * 8 + lane_index() % 4 * 2, count = visit.count;
        if (input >= count) return;
        const unsigned outputs[] = {(unsigned)visit.inputs[input] * job.w.m, (unsigned)visit.inputs[input + 1] * job.w.m};
        ROLLED for (int strip = warp / SUMS; strip < run.count; strip += PRODUCT_WARPS / SUMS) {
            const float4 *partial = partials(strip, 0) + i * WARP;
            float4 sum = {};
            UNROLL for (int s = 0; s < MAX_SEGMENTS; s++) {
                const float4 x = s < share.segments ? partial[s * SUMS * WARP] : float4{};
                sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
            }
            const int row = (((run.first + strip) * 8 + lane_index() / 4) * Codec::PAIRS + i % Codec::PAIRS) * 2;
            if (row >= job.w.m) return;
            store_rows<Codec>(job, outputs[0] + row, sum.x * scale, sum.z * scale);
            if (input + 1 < count) store_rows<Codec>(job, outputs[1] + row, sum.y * scale, sum.w * scale);
        }
    }
};

template <int INPUTS> DEVICE void list_visits(const matmul_args &a, const matmul_job &job, int first, int count) {
    Visit<INPUTS> *visits = ((Shared<INPUTS> *)shared_memory())->visits;
    ROLLED for (int i = threadIdx.x; i < count * INPUTS; i += PRODUCT_THREADS) {
        const Group group = group_at(a, job, INPUTS, first + i / INPUTS);
        Visit<INPUTS> &visit = visits[i / INPUTS];
        visit.inputs[i % INPUTS] = group.input(i % INPUTS);
        if (i % INPUTS == 0) visit.expert = group.expert, visit.count = group.count;
    }
}

template <class Codec, int INPUTS> DEVICE void serve(const matmul_args &a, const matmul_job &job, const Share &share) {
    const device_matrix &w = job.w;
    if (job.kind == JOB_ROUTED) Codec::fill_table(w);
    if (job.kind == JOB_ROUTED && a.route.group_size > 1) await_previous_kernel();

    const unsigned total = group_count(a, job, INPUTS) * w.strips, quota = CEIL_DIV(total, share.blocks);
    const unsigned begin = min((blockIdx.x - share.first_block) * quota, total), first_group = begin / w.strips;
    int left = min(quota, total - begin);
    auto take_run = [&](int visit, int first) {
        const Run run = {visit, first, min(min(left, w.strips - first), share.run)};
        left -= run.count;
        return run;
    };
    Run run = take_run(0, begin - first_group * w.strips);
    const int visits = settled(run.count ? (int)CEIL_DIV(run.first + run.count + left, (unsigned)w.strips) : 0);
    if (job.kind == JOB_ROUTED) await_previous_kernel();
    list_visits<INPUTS>(a, job, first_group, visits);
    __syncthreads();

    Worker<Codec, INPUTS> worker(job, share);
    auto prefetch_run = [&](const Run &r) {
        if (r.count) prefetch(strip_data(w, worker.shared.visits[r.visit].expert, r.first), r.count * w.strip_bytes);
    };
    const bool working = worker.has_work(run, 0);
    if (working) fetch_chunk<Codec>(worker.raw, worker.cursor = worker.aim(run, 0));
    prefetch_run(run);
    if (job.kind != JOB_ROUTED) Codec::fill_table(w);
    copy_commit();
    await_previous_kernel();
    admit_next_kernel();
    if (working) worker.fetch_all_inputs();
    copy_wait<0>();

    while (run.count) {
        const float scale = __ldg(w.scale + worker.shared.visits[run.visit].expert);
        const int end = run.first + run.count;
        const Run next = end == w.strips ? take_run(run.visit + 1, 0) : take_run(run.visit, end);
        prefetch_run(next);
        __syncthreads();
        ROLLED for (int chunk = 0; chunk < share.chunks; chunk++) {
            const bool last = chunk + 1 == share.chunks;
            const Run then = {last ? next.visit : run.visit, last ? next.first : run.first, last ? next.count : run.count};
            worker.multiply(run, chunk, then, last ? 0 : chunk + 1);
        }
        __syncthreads();
        worker.write(run, scale);
        run = next;
    }
}

/* Where they can be spared, registers are left for the small kernel that runs alongside. */
template <int INPUTS>
__global__ void __maxnreg__(INPUTS == 8 ? 128 : INPUTS == 16 ? 168 : 255) matmul_few(ARGUMENTS(Args) a) {
    int j = 0;
    UNROLL for (int i = 1; i < MAX_JOBS; i++) j += (int)blockIdx.x >= a.shares[i].first_block;
    const matmul_job &job = a.matmul.jobs[j];
    switch (job.w.codec) {
    case CODEC_PLAIN: return serve<Plain, INPUTS>(a.matmul, job, a.shares[j]);
    case CODEC_SPINE: return serve<Spine, INPUTS>(a.matmul, job, a.shares[j]);
    case CODEC_INT5: return serve<Int5, INPUTS>(a.matmul, job, a.shares[j]);
    case CODEC_LATTICE: return serve<Lattice, INPUTS>(a.matmul, job, a.shares[j]);
    case CODEC_EXPERT: return serve<Expert, INPUTS>(a.matmul, job, a.shares[j]);
    }
}

/* ---- Dealing out the GPU ---- */

/* The groups of a job: at most, and about how many to expect before the routing is known. */
struct Groups {
    int most, likely;

    Groups(const matmul_args &a, const matmul_job &job, int inputs) {
        const routing &r = a.route;
        const int pairs = a.rows * r.active;
        most = likely = job.kind == JOB_DENSE ? CEIL_DIV(a.rows, inputs) : pairs;
        if (job.kind == JOB_DENSE || r.group_size == 1) return;
        const float touched = r.experts * (1 - expf(-(float)pairs / r.experts));
        most = MIN(pairs, r.experts + pairs / r.group_size);
        likely = (int)fmaxf(touched, (float)pairs / r.group_size + touched / 2);
    }
};

/* Roughly the cycles that a block takes over some strips: decoding and multiplying, then reading inputs. */
int cycles(const device_matrix &w, int strips, int inputs) {
    const int chunks = w.width / CHUNK, pairs = strip_rows(w.codec) / TILE;
    const int decoding = w.codec == CODEC_SPINE ? 140 : w.codec == CODEC_PLAIN ? 200 : 90 * pairs;
    return strips * chunks * (decoding + inputs * pairs * 2) + CEIL_DIV(strips, w.strips) * chunks * inputs * 20;
}

/* Gives each job the blocks that let all finish soonest, and returns when that is. */
int share_out(Args *a, int inputs, int partial_bytes, int processors) {
    const matmul_args &m = a->matmul;
    int strips[MAX_JOBS] = {}, times[MAX_JOBS] = {}, blocks = 0;
    auto give = [&](int j, int count) {
        blocks += count - a->shares[j].blocks;
        a->shares[j].blocks = count;
        times[j] = cycles(m.jobs[j].w, CEIL_DIV(strips[j], count), inputs);
    };
    for (int j = 0; j < m.job_count; j++) {
        const device_matrix &w = m.jobs[j].w;
        const Groups groups(m, m.jobs[j], inputs);
        Share &share = a->shares[j] = {};
        share.chunks = segment_chunks(w.width);
        share.segments = CEIL_DIV(w.width, share.chunks * CHUNK);
        while (1 << share.segment_bits < share.segments) share.segment_bits++;
        const int abreast = PRODUCT_WARPS >> share.segment_bits;
        const int room = partial_bytes / (share.segments * inputs * strip_rows(w.codec) * (int)sizeof(float));
        share.run = MAX(MIN(room, RUN_BYTES / w.strip_bytes) / abreast, 1) * abreast;
        strips[j] = groups.likely * w.strips;
        give(j, CEIL_DIV(groups.most, MAX_VISITS - 1));
    }
    for (;;) {
        int slowest = 0;
        for (int j = 1; j < m.job_count; j++) slowest = times[j] > times[slowest] ? j : slowest;
        const int quota = CEIL_DIV(strips[slowest], a->shares[slowest].blocks);
        const int wanted = CEIL_DIV(strips[slowest], MAX(quota - 1, 1));
        if (quota == 1 || blocks + wanted - a->shares[slowest].blocks > processors) {
            for (int j = 1; j < MAX_JOBS; j++)
                a->shares[j].first_block = a->shares[j - 1].first_block + a->shares[j - 1].blocks;
            return times[slowest];
        }
        give(slowest, wanted);
    }
}

template <int INPUTS> void launch_with(const device_queue *q, const Args &a, int partial_bytes) {
    const int blocks = a.shares[MAX_JOBS - 1].first_block + a.shares[MAX_JOBS - 1].blocks;
    launch<matmul_few<INPUTS>>(q, blocks, PRODUCT_THREADS, offsetof(Shared<INPUTS>, partials) + partial_bytes, a);
}

} // namespace

void launch_matmul_few(const device_queue *q, const matmul_args *a) {
    const int partial_bytes = q->shared_limit >= TABLE_BYTES + (80 << 10) ? 64 << 10 : 32 << 10;
    const bool dense = a->jobs[0].kind == JOB_DENSE;
    Args best = {*a, {}}, wider = best;
    int inputs = dense ? 8 : MAX(a->route.group_size, 8);
    int time = share_out(&best, inputs, partial_bytes, q->processors);
    for (int more = 16; dense && more <= 32 && more / 2 < a->rows; more *= 2) {
        const int other = share_out(&wider, more, partial_bytes, q->processors);
        if (other < time) best = wider, inputs = more, time = other;
    }
    (inputs == 8 ? launch_with<8> : inputs == 16 ? launch_with<16> : launch_with<32>)(q, best, partial_bytes);
}
