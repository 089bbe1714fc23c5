/* Products with few inputs, where the time goes to fetching and decoding weights.
 *
 * Each processor runs one block, which serves one job, a run of strips at a time. A warp keeps a chunk of the
 * inputs in registers and takes it through strip after strip, fetching each while it decodes the one before.
 * The segments' sums then meet in shared memory. */
#include "backend/cuda/matmul.cuh"

namespace {

constexpr int MAX_VISITS = 32;       /* groups that one block may serve */
constexpr int RUN_BYTES = 100 << 10; /* two runs for each processor must fit in L2 */

/* A variant of the kernel. */
struct Shape {
    int inputs, warps, registers, blocks; /* the last on each processor */
};

/* A short product leaves a quarter of the registers, so that the small kernels on either side can overlap it.
 * A long one has two blocks, so that one can decode while the other adds up. */
enum { SHORT, LONG, WIDE, WIDEST };
constexpr Shape SHAPES[] = {{8, 16, 96, 1}, {8, 8, 128, 2}, {16, 16, 128, 1}, {32, 8, 255, 1}};
constexpr int LONG_CYCLES = 8000;

/* A whole chunk of plain weights would not fit beside the inputs, so the second half is loaded when it is
 * used. */
struct HalfPlain : Plain {
    struct Raw : Plain::Raw {
        Cursor at;
    };

    DEVICE static void fetch(Raw &raw, const Cursor &at, int q) {
        if (q < CHUNK_QUADS / 2) Plain::fetch(raw, raw.at = at, q);
    }
    DEVICE static Fragment decode(const void *table, Raw raw, int q, int pair) {
        if (q >= CHUNK_QUADS / 2) Plain::fetch(raw, raw.at, q);
        return Plain::decode(table, raw, q, pair);
    }
};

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

/* AHEAD: there are registers to fetch the next weights before the work at hand, and not after. */
template <class Codec, int INPUTS, int WARPS, bool AHEAD> struct Worker {
    static constexpr int PARTS = INPUTS / 8, SUMS = PARTS * Codec::PAIRS;
    /* The experts' code takes so long to decode that a chunk arrives meanwhile, with no prefetch to hold it
     * up. */
    static constexpr bool UNAIDED = AHEAD && Codec::PAIRS == 2;

    /* The warp's first weights in one chunk of a run, and the inputs for them. */
    struct Start {
        bool exists;
        Cursor weights;
        const uint4 *inputs[PARTS];
    };

    Shared<INPUTS> &shared = *(Shared<INPUTS> *)shared_memory();
    const matmul_job &job;
    const Share &share;
    const int warp = warp_index(), abreast = WARPS >> share.segment_bits;
    const int own_strip = warp >> share.segment_bits, segment = warp - (own_strip << share.segment_bits);
    typename Codec::Raw raw;
    uint4 in[PARTS][CHUNK_QUADS][2];

    DEVICE Worker(const matmul_job &job, const Share &share) : job(job), share(share) {}

    DEVICE Start start_of(Run run, int chunk) const {
        const Visit<INPUTS> &visit = shared.visits[run.count ? run.visit : 0];
        chunk += segment * share.chunks;
        Start start = {own_strip < run.count && chunk * CHUNK < job.w.width,
                       cursor_at<Codec>(job.w, visit.expert, run.first + own_strip, chunk)};
        UNROLL for (int part = 0; part < PARTS; part++) {
            const int input = visit.inputs[part * 8 + lane_index() / 4];
            start.inputs[part] =
                (const uint4 *)(job.in + (input * job.w.width + chunk * CHUNK)) + lane_index() % 4;
        }
        return start;
    }

    /* Through L1, since several warps may want the same. */
    DEVICE void fetch_inputs(const Start &start) {
        UNROLL for (int i = 0; i < PARTS * 8; i++) {
            in[i / 8][i / 2 % 4][i % 2] = __ldca(start.inputs[i / 8] + i % 8 * 4);
        }
    }

    DEVICE float4 *partials(int strip, int of_segment) const {
        return shared.partials[(strip * share.segments + of_segment) * SUMS] + lane_index();
    }

    DEVICE void multiply_chunk(float (&sums)[SUMS][4], const typename Codec::Raw &weights) const {
        UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
            UNROLL for (int pair = 0; pair < Codec::PAIRS; pair++) {
                const Fragment f = Codec::decode(job.w.table, weights, q, pair);
                UNROLL for (int i = 0; i < 4 * PARTS; i++) {
                    const int k = i / PARTS, part = i % PARTS;
                    const uint4 b = in[part][q][k / 2];
                    mma(sums[part * Codec::PAIRS + pair], f.operand(k), k % 2 ? b.z : b.x, k % 2 ? b.w : b.y);
                }
            }
        }
    }

    /* Takes the loaded chunk, which began at `now`, through a run, and loads the one at `then`. Between its
     * chunks, a segment's chain rests in shared memory. */
    DEVICE void multiply(Run run, bool resumed, const Start &now, const Start &then, bool same_inputs) {
        const int count = shared.visits[run.visit].count - lane_index() % 4 * 2;
        if (!now.exists && then.exists) fetch_chunk<Codec>(raw, then.weights);

        Cursor cursor = now.weights;
        ROLLED for (int strip = own_strip; now.exists && strip < run.count; strip += abreast) {
            const bool last = strip + abreast >= run.count, more = !last || then.exists;
            const typename Codec::Raw weights = raw;
            cursor.move<Codec>(job.w, abreast, 0);
            if (last) cursor = then.weights;
            if (AHEAD && more) fetch_chunk<Codec>(raw, cursor);
            if (UNAIDED) keep_order();

            float4 *partial = partials(strip, segment);
            float sums[SUMS][4];
            UNROLL for (int i = 0; i < SUMS; i++) unpack(resumed ? partial[i * WARP] : float4{}, sums[i]);
            multiply_chunk(sums, weights);
            if (!AHEAD && more) fetch_chunk<Codec>(raw, cursor);
            UNROLL for (int i = 0; i < SUMS; i++) {
                if (i / Codec::PAIRS * 8 < count)
                    partial[i * WARP] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
            }
        }
        if (then.exists && !(same_inputs && now.exists)) fetch_inputs(then);
    }

    /* A warp adds up the segments of one fragment of sums after another. */
    DEVICE void write(Run run, float scale) const {
        const Visit<INPUTS> &visit = shared.visits[run.visit];
        const int i = warp % SUMS, input = i / Codec::PAIRS * 8 + lane_index() % 4 * 2, count = visit.count;
        if (input >= count) return;
        const unsigned m = job.w.m, outputs[] = {visit.inputs[input] * m, visit.inputs[input + 1] * m};
        ROLLED for (int strip = warp / SUMS; strip < run.count; strip += WARPS / SUMS) {
            const float4 *partial = partials(strip, 0) + i * WARP;
            float4 sum = {};
            auto add = [&](int s) {
                const float4 x = partial[s * SUMS * WARP];
                sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
            };
            int s = 0;
            ROLLED for (; s + 8 <= share.segments; s += 8) {
                UNROLL for (int k = 0; k < 8; k++) add(s + k);
            }
            ROLLED for (; s + 2 <= share.segments; s += 2) add(s), add(s + 1);
            if (s < share.segments) add(s);
            const int row =
                (((run.first + strip) * 8 + lane_index() / 4) * Codec::PAIRS + i % Codec::PAIRS) * 2;
            if (row >= job.w.m) return;
            const int place = place_of<Codec>(job.w, row);
            store_rows<Codec>(job, outputs[0] + place, sum.x * scale, sum.z * scale);
            if (input + 1 < count) store_rows<Codec>(job, outputs[1] + place, sum.y * scale, sum.w * scale);
        }
    }
};

template <int INPUTS>
DEVICE void list_visits(const matmul_args &a, const matmul_job &job, int first, int count) {
    Visit<INPUTS> *visits = ((Shared<INPUTS> *)shared_memory())->visits;
    ROLLED for (int i = threadIdx.x; i < count * INPUTS; i += blockDim.x) {
        const Group group = group_at(a, job, INPUTS, first + i / INPUTS);
        Visit<INPUTS> &visit = visits[i / INPUTS];
        const int lines = CEIL_DIV(job.w.diagonals * 8, 128);
        ROLLED for (int line = i % INPUTS; line < lines; line += INPUTS) {
            prefetch_line((const uint2 *)job.w.gamma + group.expert * job.w.diagonals + line * 16);
        }
        prefetch_line(job.w.scale + group.expert);
        visit.inputs[i % INPUTS] = group.input(i % INPUTS);
        if (i % INPUTS == 0) visit.expert = group.expert, visit.count = group.count;
    }
}

template <class Codec, int INPUTS, int WARPS, bool AHEAD>
DEVICE void serve(const matmul_args &a, const matmul_job &job, const Share &share) {
    const device_matrix &w = job.w;
    if (threadIdx.x < TABLE_THREADS) Codec::fill_table(w);
    copy_commit();
    if (job.kind == JOB_ROUTED && a.route.group_size > 1) await_previous_kernel();

    const unsigned total = group_count(a, job, INPUTS) * w.strips, quota = CEIL_DIV(total, share.blocks);
    const unsigned begin = min((blockIdx.x - share.first_block) * quota, total),
                   first_group = begin / w.strips;
    int left = min(quota, total - begin);
    if (left == 0) return copy_wait<0>();
    auto take_run = [&](int visit, int first) {
        const Run run = {visit, first, min(min(left, w.strips - first), share.run)};
        left -= run.count;
        return run;
    };
    Run run = take_run(0, begin - first_group * w.strips);
    const int visits = settled((int)CEIL_DIV(run.first + run.count + left, (unsigned)w.strips));
    if (job.kind == JOB_ROUTED) await_previous_kernel();
    list_visits<INPUTS>(a, job, first_group, visits);
    __syncthreads();

    Worker<Codec, INPUTS, WARPS, AHEAD> worker(job, share);
    auto prefetch_run = [&](Run r) {
        const int expert = worker.shared.visits[r.count ? r.visit : 0].expert;
        if (r.count && !worker.UNAIDED) prefetch(strip_data(w, expert, r.first), r.count * w.strip_bytes);
    };
    auto now = worker.start_of(run, 0);
    if (now.exists) fetch_chunk<Codec>(worker.raw, now.weights);
    prefetch_run(run);

    for (bool first = true; run.count;) {
        const float scale = __ldg(w.scale + worker.shared.visits[run.visit].expert);
        const int end = run.first + run.count;
        const Run next = end == w.strips ? take_run(run.visit + 1, 0) : take_run(run.visit, end);
        prefetch_run(next);
        ROLLED for (int chunk = 0; chunk < share.chunks; chunk++) {
            const bool last = chunk + 1 == share.chunks;
            const auto then = last ? worker.start_of(next, 0) : worker.start_of(run, chunk + 1);
            if (first) {
                await_previous_kernel();
                if (now.exists) worker.fetch_inputs(now);
                admit_next_kernel();
                copy_wait<0>();
                first = false;
            }
            if (chunk == 0) __syncthreads();
            worker.multiply(run, chunk > 0, now, then, share.chunks == 1 && next.visit == run.visit);
            now = then;
        }
        __syncthreads();
        worker.write(run, scale);
        run = next;
    }
}

template <int SHAPE> __global__ void __maxnreg__(SHAPES[SHAPE].registers) matmul_few(ARGUMENTS(Args) a) {
    constexpr int INPUTS = SHAPES[SHAPE].inputs, WARPS = SHAPES[SHAPE].warps;
    constexpr bool ROOMY = SHAPES[SHAPE].registers - 4 * INPUTS >= 96;
    if (a.matmul.admits_early) admit_next_kernel();
    int j = 0;
    UNROLL for (int i = 1; i < MAX_JOBS; i++) j += (int)blockIdx.x >= a.shares[i].first_block;
    const matmul_job &job = a.matmul.jobs[j];
    const Share &share = a.shares[j];
    switch (job.w.codec) {
    case CODEC_PLAIN:
        return serve<std::conditional_t<ROOMY, Plain, HalfPlain>, INPUTS, WARPS, false>(a.matmul, job, share);
    case CODEC_SPINE: return serve<Spine, INPUTS, WARPS, true>(a.matmul, job, share);
    case CODEC_INT5: return serve<Int5, INPUTS, WARPS, ROOMY>(a.matmul, job, share);
    case CODEC_LATTICE: return serve<Lattice, INPUTS, WARPS, INPUTS == 8>(a.matmul, job, share);
    case CODEC_EXPERT: return serve<Expert, INPUTS, WARPS, false>(a.matmul, job, share);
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
    const int decoding = w.codec == CODEC_SPINE ? 140 : w.codec == CODEC_PLAIN ? 400 : 90 * pairs;
    return strips * chunks * (decoding + inputs * pairs * 2) +
           CEIL_DIV(strips, w.strips) * chunks * inputs * 20;
}

int partial_bytes(Shape shape, const device_queue *q) {
    return q->shared_limit / shape.blocks >= TABLE_BYTES + (80 << 10) ? 64 << 10 : 32 << 10;
}

/* Gives each job the blocks that let all finish soonest. Returns when: never, with too few warps. */
int share_out(Args *a, Shape shape, const device_queue *q) {
    const int inputs = shape.inputs, processors = q->processors * shape.blocks;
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
        const int abreast = shape.warps >> share.segment_bits;
        if (abreast == 0) return INT32_MAX;
        const int room =
            partial_bytes(shape, q) / (share.segments * inputs * strip_rows(w.codec) * (int)sizeof(float));
        share.run = MAX(MIN(room, RUN_BYTES / shape.blocks / w.strip_bytes) / abreast, 1) * abreast;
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

template <int SHAPE> void launch_as(const device_queue *q, const Args &a) {
    constexpr Shape shape = SHAPES[SHAPE];
    const int blocks = a.shares[MAX_JOBS - 1].first_block + a.shares[MAX_JOBS - 1].blocks;
    launch<matmul_few<SHAPE>>(q, blocks, shape.warps * WARP,
                              offsetof(Shared<shape.inputs>, partials) + partial_bytes(shape, q), a);
}

} // namespace

void launch_matmul_few(const device_queue *q, const matmul_args *a) {
    const bool dense = a->jobs[0].kind == JOB_DENSE;
    Args best = {*a, {}}, other = best;
    int shape = !dense && a->route.group_size > 8 ? WIDE : SHORT, time = share_out(&best, SHAPES[shape], q);
    for (int wider = WIDE; dense && wider <= WIDEST && SHAPES[wider].inputs / 2 < a->rows; wider++) {
        const int other_time = share_out(&other, SHAPES[wider], q);
        if (other_time < time) best = other, shape = wider, time = other_time;
    }
    if (shape == SHORT && time > LONG_CYCLES && q->shared_limit > 2 * (TABLE_BYTES + (36 << 10)) &&
        share_out(&other, SHAPES[LONG], q) < INT32_MAX)
        best = other, shape = LONG;
    static void (*const launchers[])(const device_queue *, const Args &) = {
        launch_as<SHORT>, launch_as<LONG>, launch_as<WIDE>, launch_as<WIDEST>};
    launchers[shape](q, best);
}
