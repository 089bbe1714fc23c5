/* Products with many inputs, where the time goes to the tensor cores.
 *
 * A task is 256 rows of a matrix against one group of up to 64 inputs. The inputs stream through shared
 * memory a quad at a time, and each warp decodes two strips once for all of them. */
#include "backend/cuda/matmul.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int WARP_STRIPS = 2, TASK_ROWS = WARPS * WARP_STRIPS * TILE;

/* One stage for each quad of a chunk. Odd inputs swap their halves, so that lanes read different banks. */
using Stages = uint4[CHUNK_QUADS][MANY_GROUP][8];

template <class Codec, int PARTS>
DEVICE void run_task(const matmul_job &job, const Group &group, int first_row) {
    const device_matrix &w = job.w;
    auto &stages = *(Stages *)(shared_memory() + TABLE_BYTES);
    const int g = lane_index() / 4, t = lane_index() % 4, quads = w.width / QUAD,
              chunks = segment_chunks(w.width);
    const int first_strip = first_row / TILE + warp_index() * WARP_STRIPS, last_strip = w.m / TILE - 1;

    constexpr int COPIES = CEIL_DIV(PARTS * 8 * 8, THREADS);
    const uint4 *sources[COPIES];
    UNROLL for (int c = 0; c < COPIES; c++) {
        int input = group.input(min((c * THREADS + (int)threadIdx.x) / 8, group.count - 1));
        sources[c] = (const uint4 *)(job.in + (size_t)input * w.width) + threadIdx.x % 8;
    }
    auto stage_quad = [&](int stage, int quad) {
        UNROLL for (int c = 0; c < COPIES; c++) {
            int i = (c * THREADS + threadIdx.x) / 8;
            if (i < PARTS * 8 && quad < quads)
                copy_async(&stages[stage][i][threadIdx.x % 8 ^ i % 2 * 4], sources[c] + quad * 8,
                           i < group.count);
        }
        copy_commit();
    };

    Cursor strips[WARP_STRIPS];
    UNROLL for (int s = 0; s < WARP_STRIPS; s++) strips[s] =
        cursor_at<Codec>(w, group.expert, min(first_strip + s, last_strip), 0);
    typename Codec::Raw raw[WARP_STRIPS][CHUNK_QUADS];
    UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
        UNROLL for (int s = 0; s < WARP_STRIPS; s++) raw[s][q] = Codec::load(strips[s], q);
        if (q + 1 < CHUNK_QUADS) stage_quad(q, q);
    }

    float totals[WARP_STRIPS][PARTS][4] = {};
    for (int quad = 0; quad < quads;) {
        float sums[WARP_STRIPS][PARTS][4] = {};
        for (int chunk = 0; chunk < chunks && quad < quads; chunk++, quad += CHUNK_QUADS) {
            UNROLL for (Cursor &strip : strips)
                strip.move<Codec>(w, 0, quad + CHUNK_QUADS < quads ? CHUNK_QUADS : 0);
            UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
                copy_wait<CHUNK_QUADS - 2>();
                __syncthreads();
                stage_quad((q + CHUNK_QUADS - 1) % CHUNK_QUADS, quad + q + CHUNK_QUADS - 1);
                Fragment f[WARP_STRIPS];
                UNROLL for (int s = 0; s < WARP_STRIPS; s++) {
                    f[s] = Codec::decode(w, raw[s][q]);
                    raw[s][q] = Codec::load(strips[s], q);
                }
                UNROLL for (int part = 0; part < PARTS; part++) {
                    const uint4 *row = stages[q][part * 8 + g];
                    Pairs in = Pairs::join(row[t ^ g % 2 * 4], row[(t + 4) ^ g % 2 * 4]);
                    UNROLL for (int s = 0; s < WARP_STRIPS; s++) f[s].multiply(sums[s][part], in);
                }
            }
        }
        UNROLL for (int i = 0; i < WARP_STRIPS * PARTS * 4; i++) {
            totals[i / 4 / PARTS][i / 4 % PARTS][i % 4] += sums[i / 4 / PARTS][i / 4 % PARTS][i % 4];
        }
    }

    const float scale = __ldg(w.scale + group.expert);
    UNROLL for (int i = 0; i < PARTS * 2; i++) {
        int input = i / 2 * 8 + t * 2 + i % 2;
        float *out =
            job.out + (size_t)group.input(min(input, group.count - 1)) * w.m + first_strip * TILE + g * 2;
        UNROLL for (int s = 0; s < WARP_STRIPS; s++) {
            const float (&total)[4] = totals[s][i / 2];
            if (input < group.count && first_strip + s <= last_strip)
                *(float2 *)(out + s * TILE) = {total[i % 2] * scale, total[i % 2 + 2] * scale};
        }
    }
}

/* Runs tasks `task`, `task + gridDim.x`, ... of a job. Returns where that series goes on in the next job. */
template <class Codec> DEVICE int run_job(const matmul_args &a, const matmul_job &job, int task) {
    const int bands = CEIL_DIV(job.w.m, TASK_ROWS), tasks = group_count(a, job, MANY_GROUP) * bands;
    if (task < tasks) Codec::fill_table(job.w); /* a task's first wait and barrier cover it */
    for (; task < tasks; task += gridDim.x) {
        const Group group = group_at(a, job, MANY_GROUP, task / bands);
        const int first_row = task % bands * TASK_ROWS;
        if (group.count <= 16)
            run_task<Codec, 2>(job, group, first_row);
        else if (group.count <= 32)
            run_task<Codec, 4>(job, group, first_row);
        else
            run_task<Codec, 8>(job, group, first_row);
        __syncthreads();
    }
    return task - tasks;
}

__global__ void __launch_bounds__(THREADS, 1) matmul_many(ARGUMENTS(matmul_args) a) {
    await_previous_kernel();
    admit_next_kernel();
    int task = blockIdx.x;
    for (int j = 0; j < a.job_count; j++) {
        const matmul_job &job = a.jobs[j];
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
    launch<matmul_many>(q, q->processors, THREADS, TABLE_BYTES + sizeof(Stages), *a);
}
