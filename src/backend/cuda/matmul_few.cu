/* Dense products with few inputs: which shape of block takes them, and how the jobs share the GPU. */
#include "backend/cuda/matmul_few.cuh"

namespace {

/* A variant of the kernel. */
struct Shape {
    int inputs, warps, registers, blocks; /* the last on each processor */
};

/* NARROW leaves a quarter of the registers, so that the small kernels on either side can overlap it. A long
 * product has a PAIR of blocks on each processor, so that one can decode while the other adds up. */
enum { NARROW, WIDE, WIDER, WIDEST, NARROW_PAIR, WIDE_PAIR };
constexpr Shape SHAPES[] = {{8, 16, 96, 1},  {16, 16, 128, 1}, {24, 8, 255, 1},
                            {32, 8, 255, 1}, {8, 8, 128, 2},   {16, 8, 128, 2}};
constexpr int NARROW_ROWS = 24, LONG_CYCLES = 30000;

struct Args {
    matmul_job jobs[MAX_JOBS];
    Share shares[MAX_JOBS];
    int rows;
    bool admits_early;
};

template <int SHAPE> __global__ void __maxnreg__(SHAPES[SHAPE].registers) matmul_few(ARGUMENTS(Args) a) {
    constexpr int INPUTS = SHAPES[SHAPE].inputs;
    if (a.admits_early) admit_next_kernel();
    int j = 0;
    UNROLL for (int i = 1; i < MAX_JOBS; i++) j += (int)blockIdx.x >= a.shares[i].first_block;
    serve_dense<INPUTS, SHAPES[SHAPE].warps, SHAPES[SHAPE].registers - 4 * INPUTS >= 96>(a.jobs[j],
                                                                                         a.shares[j], a.rows);
}

/* The room for segments' sums. A block that has all of a processor's registers may have its memory too. */
int room_of(Shape shape, const device_queue *q) {
    return shape.inputs > 8 && shape.blocks == 1 ? q->shared_limit - TABLE_BYTES : LEAST_ROOM;
}

/* Gives each job the blocks that let all finish soonest. Returns when: never, with too few warps. */
int64_t share_out(Args *a, int jobs, Shape shape, const device_queue *q) {
    const int inputs = shape.inputs, groups = CEIL_DIV(a->rows, inputs);
    int spare = q->processors * shape.blocks - jobs;
    for (int j = 0; j < jobs; j++) {
        const device_matrix &w = a->jobs[j].w;
        if (!a->shares[j].fit(w, inputs, shape.warps, room_of(shape, q), RUN_BYTES / shape.blocks))
            return INT64_MAX;
        a->shares[j].deal(w, groups, groups * w.strips);
    }
    /* A round with idle warps is not much shorter than a full one. */
    auto time = [&](int j) {
        const int quota = a->shares[j].quota,
                  whole = ROUND_UP(quota, shape.warps >> a->shares[j].segment_bits);
        return (cycles(a->jobs[j].w, quota, inputs) + cycles(a->jobs[j].w, whole, inputs)) / 2;
    };
    for (;;) {
        int slowest = 0;
        for (int j = 1; j < jobs; j++) slowest = time(j) > time(slowest) ? j : slowest;
        Share &share = a->shares[slowest];
        const Share faster = share.faster(a->jobs[slowest].w, groups);
        spare -= faster.blocks - share.blocks;
        if (share.quota == 1 || spare < 0) {
            for (int j = 1; j < MAX_JOBS; j++)
                a->shares[j].first_block = a->shares[j - 1].first_block + a->shares[j - 1].blocks;
            return time(slowest);
        }
        share = faster;
    }
}

template <int SHAPE> void launch_as(const device_queue *q, const Args &a) {
    constexpr Shape shape = SHAPES[SHAPE];
    const int blocks = a.shares[MAX_JOBS - 1].first_block + a.shares[MAX_JOBS - 1].blocks;
    launch<matmul_few<SHAPE>>(q, blocks, shape.warps * WARP, TABLE_BYTES + room_of(shape, q), a);
}

} // namespace

void launch_matmul_few(const device_queue *q, const matmul_args *a) {
    Args best = {{}, {}, a->rows, a->admits_early};
    memcpy(best.jobs, a->jobs, sizeof best.jobs);
    Args other = best;
    int shape = a->rows <= NARROW_ROWS ? NARROW : WIDE;
    int64_t time = share_out(&best, a->job_count, SHAPES[shape], q);
    for (int wider = shape + 1; wider <= WIDEST && SHAPES[wider - 1].inputs < a->rows; wider++) {
        const int64_t other_time = share_out(&other, a->job_count, SHAPES[wider], q);
        if (other_time < time) best = other, shape = wider, time = other_time;
    }
    if (shape <= WIDE && time > LONG_CYCLES && q->shared_limit > 2 * (TABLE_BYTES + LEAST_ROOM + 4096) &&
        share_out(&other, a->job_count, SHAPES[shape + NARROW_PAIR], q) < INT64_MAX)
        best = other, shape += NARROW_PAIR;
    static void (*const launchers[])(const device_queue *, const Args &) = {
        launch_as<NARROW>, launch_as<WIDE>,        launch_as<WIDER>,
        launch_as<WIDEST>, launch_as<NARROW_PAIR>, launch_as<WIDE_PAIR>};
    launchers[shape](q, best);
}
