/* Dense GEMV, for few rows: chooses a variant of the kernel, and divides the SMs among the jobs. */
#include "backend/cuda/gemv.cuh"

namespace {

/* A variant of the kernel. */
struct Shape {
    int inputs; /* in a group */
    int warps;
    int registers; /* for each thread */
    int blocks;    /* on each SM */
};

/* Named for the inputs in a group. N8 leaves a quarter of the registers free, so that the small kernels on
 * either side can overlap it. A long matmul has two blocks on each SM, so that one decodes while the other
 * reduces. */
enum { N8, N16, N24, N32, N8_X2, N16_X2 };
constexpr Shape SHAPES[] = {{8, 16, 96, 1},  {16, 16, 128, 1}, {24, 8, 255, 1},
                            {32, 8, 255, 1}, {8, 8, 128, 2},   {16, 8, 128, 2}};
constexpr int MAX_N8_ROWS = 24, LONG_CYCLES = 30000;

struct Args {
    matmul_job jobs[MAX_JOBS];
    Partition parts[MAX_JOBS];
    int rows;
    bool early_launch;
};

template <int SHAPE, bool QUANTIZED_DRAFT>
__global__ void __maxnreg__(SHAPES[SHAPE].registers) gemv(ARGUMENTS(Args) a) {
    constexpr int INPUTS = SHAPES[SHAPE].inputs, WARPS = SHAPES[SHAPE].warps;
    if (a.early_launch) pdl_launch_dependents();
    int j = 0;
    UNROLL for (int i = 1; i < MAX_JOBS; i++) j += (int)blockIdx.x >= a.parts[i].first_block;
    if constexpr (!QUANTIZED_DRAFT)
        dense_gemv<INPUTS, WARPS, SHAPES[SHAPE].registers - 4 * INPUTS >= 96>(a.jobs[j], a.parts[j], a.rows);
    else if (a.jobs[j].w.codec == CODEC_W8)
        dense_gemv_as<W8, INPUTS, WARPS>(a.jobs[j], a.parts[j], a.rows);
    else
        dense_gemv_as<W4, INPUTS, WARPS>(a.jobs[j], a.parts[j], a.rows);
}

/* A block that has all of an SM's registers may have its shared memory too. */
int shared_bytes(Shape shape, const device_queue *q) {
    if (shape.inputs > 8 && shape.blocks == 1) return q->shared_limit;
    return MIN(CODEBOOK_BYTES + MIN_PARTIAL_BYTES,
               q->shared_limit / shape.blocks - (shape.blocks - 1) * 1024);
}

/* Gives each job the blocks that let all finish soonest. Returns the estimated cycles, or INT64_MAX if the
 * shape has too few warps or too little shared memory. */
int64_t partition_jobs(Args *a, int jobs, Shape shape, const device_queue *q) {
    const int inputs = shape.inputs, groups = CEIL_DIV(a->rows, inputs);
    int spare = q->sm_count * shape.blocks - jobs;
    for (int j = 0; j < jobs; j++) {
        const device_matrix &w = a->jobs[j].w;
        const int partial_bytes = shared_bytes(shape, q) - codebook_bytes(w);
        if (partial_bytes < MIN_PARTIAL_BYTES ||
            !a->parts[j].fit(w, inputs, shape.warps, partial_bytes, shape.blocks))
            return INT64_MAX;
        a->parts[j].assign(w, groups, groups * w.strips);
    }
    /* A round with idle warps is not much shorter than a full one. */
    auto time = [&](int j) {
        const int block_strips = a->parts[j].block_strips,
                  whole = ROUND_UP(block_strips, shape.warps >> a->parts[j].segment_bits);
        return (cycles(a->jobs[j].w, block_strips, inputs) + cycles(a->jobs[j].w, whole, inputs)) / 2;
    };
    for (;;) {
        int slowest = 0;
        for (int j = 1; j < jobs; j++) slowest = time(j) > time(slowest) ? j : slowest;
        Partition &part = a->parts[slowest];
        const Partition faster = part.faster(a->jobs[slowest].w, groups);
        spare -= faster.blocks - part.blocks;
        if (part.block_strips == 1 || spare < 0) {
            for (int j = 1; j < MAX_JOBS; j++)
                a->parts[j].first_block = a->parts[j - 1].first_block + a->parts[j - 1].blocks;
            return time(slowest);
        }
        part = faster;
    }
}

template <int SHAPE> void launch_as(const device_queue *q, const Args &a, bool quantized_draft) {
    constexpr Shape shape = SHAPES[SHAPE];
    const int blocks = a.parts[MAX_JOBS - 1].first_block + a.parts[MAX_JOBS - 1].blocks;
    (quantized_draft
         ? launch<gemv<SHAPE, true>, Args>
         : launch<gemv<SHAPE, false>, Args>)(q, blocks, shape.warps * WARP, shared_bytes(shape, q), a);
}

} // namespace

void launch_gemv(const device_queue *q, const matmul_args *a) {
    Args best = {{}, {}, a->rows, a->early_launch};
    memcpy(best.jobs, a->jobs, sizeof best.jobs);
    Args other = best;
    int shape = a->rows <= MAX_N8_ROWS ? N8 : N16;
    int64_t time = partition_jobs(&best, a->job_count, SHAPES[shape], q);
    for (int larger = shape + 1; larger <= N32 && SHAPES[larger - 1].inputs < a->rows; larger++) {
        const int64_t other_time = partition_jobs(&other, a->job_count, SHAPES[larger], q);
        if (other_time < time) best = other, shape = larger, time = other_time;
    }
    if (shape <= N16 && time > LONG_CYCLES &&
        partition_jobs(&other, a->job_count, SHAPES[shape + N8_X2], q) < INT64_MAX)
        best = other, shape += N8_X2;
    static void (*const launchers[])(const device_queue *, const Args &, bool) = {
        launch_as<N8>, launch_as<N16>, launch_as<N24>, launch_as<N32>, launch_as<N8_X2>, launch_as<N16_X2>};
    launchers[shape](q, best, is_quantized_draft(*a));
}
