/* Dense products with few inputs: which shape of block takes them, and how the jobs share the GPU. */
#include "backend/cuda/matmul_few.cuh"

namespace {

/* A variant of the kernel. */
struct Shape {
    int inputs, warps, registers, blocks; /* the last on each processor */
};

/* A short product leaves a quarter of the registers, so that the small kernels on either side can overlap it.
 * A long one has two blocks, so that one can decode while the other adds up. */
enum { SHORT, LONG, WIDE, WIDEST };
constexpr Shape SHAPES[] = {{8, 16, 96, 1}, {8, 8, 128, 2}, {16, 16, 128, 1}, {32, 8, 255, 1}};
constexpr int LONG_CYCLES = 30000;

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

/* Gives each job the blocks that let all finish soonest. Returns when: never, with too few warps. */
int share_out(Args *a, int jobs, Shape shape, const device_queue *q) {
    const int inputs = shape.inputs, processors = q->processors * shape.blocks;
    int strips[MAX_JOBS] = {}, times[MAX_JOBS] = {}, blocks = 0;
    auto give = [&](int j, int count) {
        blocks += count - a->shares[j].blocks;
        a->shares[j].blocks = count;
        times[j] = cycles(a->jobs[j].w, CEIL_DIV(strips[j], count), inputs);
    };
    for (int j = 0; j < jobs; j++) {
        const device_matrix &w = a->jobs[j].w;
        Share &share = a->shares[j] = {};
        if (!share.fit(w, inputs, shape.warps, partial_bytes(q, shape.blocks), RUN_BYTES / shape.blocks))
            return INT32_MAX;
        strips[j] = CEIL_DIV(a->rows, inputs) * w.strips;
        give(j, 1);
    }
    for (;;) {
        int slowest = 0;
        for (int j = 1; j < jobs; j++) slowest = times[j] > times[slowest] ? j : slowest;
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
    launch<matmul_few<SHAPE>>(q, blocks, shape.warps * WARP, TABLE_BYTES + partial_bytes(q, shape.blocks), a);
}

} // namespace

void launch_matmul_few(const device_queue *q, const matmul_args *a) {
    Args best = {{}, {}, a->rows, a->admits_early};
    memcpy(best.jobs, a->jobs, sizeof best.jobs);
    Args other = best;
    int shape = SHORT, time = share_out(&best, a->job_count, SHAPES[shape], q);
    for (int wider = WIDE; wider <= WIDEST && SHAPES[wider].inputs / 2 < a->rows; wider++) {
        const int other_time = share_out(&other, a->job_count, SHAPES[wider], q);
        if (other_time < time) best = other, shape = wider, time = other_time;
    }
    if (shape == SHORT && time > LONG_CYCLES && q->shared_limit > 2 * (TABLE_BYTES + (36 << 10)) &&
        share_out(&other, a->job_count, SHAPES[LONG], q) < INT32_MAX)
        best = other, shape = LONG;
    static void (*const launchers[])(const device_queue *, const Args &) = {
        launch_as<SHORT>, launch_as<LONG>, launch_as<WIDE>, launch_as<WIDEST>};
    launchers[shape](q, best);
}
