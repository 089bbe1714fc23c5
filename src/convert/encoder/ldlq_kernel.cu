/* Block LDLQ for the experts' code on a GPU: the steps of ldlq.c and ring.c, with their arithmetic. A block
 * takes one row of tiles from left to right, with a thread for each weight of a tile. */
#include "convert/encoder/gpu_kernels.h"

namespace {

constexpr int THREADS = TILE_WEIGHTS;

struct Search {
    shape_table shapes;
    step_scores steps[RING_STEPS];
    ring_paths paths;
    int16_t target[TILE_WEIGHTS];
    uint16_t states[RING_STEPS];
    uint8_t nodes[RING_STEPS + 1];
};

__device__ inline void steps_score(Search &r) {
    const int group = threadIdx.x % EDGE_GROUPS;
    for (int t = threadIdx.x / EDGE_GROUPS; t < RING_STEPS; t += THREADS / EDGE_GROUPS) {
        score plain = INT16_MIN, negated = INT16_MIN;
#pragma unroll 4
        for (int shape = 0; shape < SHAPES; shape++) {
            const score_pair s = shape_scores(&r.shapes, shape, group, r.target + t * EXPERT_WIDTH);
            plain = score_max(plain, s.plain);
            negated = score_max(negated, s.negated);
        }
        r.steps[t].of[0][group] = (int16_t)plain;
        r.steps[t].of[1][group] = (int16_t)negated;
    }
}

/* Paths from different starts never meet, so each half of a warp runs one alone. */
__device__ inline void paths_run(Search &r) {
    const int start = threadIdx.x / RING_NODES, to = threadIdx.x % RING_NODES;
    r.paths.total[0][start][to] = to == start ? 0 : NO_PATH;
    for (int t = 0; t < RING_STEPS; t++) {
        __syncwarp();
        int32_t best = INT32_MIN;
#pragma unroll
        for (int from = 0; from < RING_NODES; from++) {
            best = max(best, r.paths.total[t][start][from] + edge_score(&r.steps[t], from, to));
        }
        r.paths.total[t + 1][start][to] = best;
    }
}

/* From the targets to the states. The whole block calls it. */
__device__ inline void ring_search(Search &r) {
    const int t = threadIdx.x;
    __syncthreads();
    steps_score(r);
    __syncthreads();
    if (t < RING_STARTS * RING_NODES) paths_run(r);
    __syncthreads();
    if (t == 0) ring_trace(&r.paths, r.steps, r.nodes);
    __syncthreads();
    if (t < RING_STEPS)
        r.states[t] = (uint16_t)edge_state(&r.shapes, &r.steps[t], r.nodes[t], r.nodes[t + 1],
                                           r.target + t * EXPERT_WIDTH);
    __syncthreads();
}

__global__ void __launch_bounds__(THREADS) ldlq_kernel(const __grid_constant__ ldlq_kernel_args args) {
    __shared__ Search r;
    const ldlq_args &s = args.s;
    for (size_t i = threadIdx.x; i < sizeof r.shapes / sizeof(int16_t); i += THREADS)
        ((int16_t *)&r.shapes)[i] = ((const int16_t *)args.shapes)[i];

    const int a = blockIdx.x, i = threadIdx.x % TILE, j = threadIdx.x / TILE, position = i * TILE + j;
    float *errors = args.errors + (size_t)a * s.n * TILE + i;
    for (int b = 0, col = j; col < s.n; b++, col += TILE) {
        const float z = s.z[col * s.z_stride + a * TILE + i], gamma = ldlq_gamma(&s, a, b);
        float target = z;
        for (int first = 0; s.feedback && first < b * TILE; first += TILE) {
            float row[TILE];
            const float4 *from = (const float4 *)(s.feedback + col * s.feedback_stride + first);
#pragma unroll
            for (int k = 0; k < TILE; k += 4) {
                const float4 four = __ldg(from + k / 4);
                row[k] = four.x, row[k + 1] = four.y, row[k + 2] = four.z, row[k + 3] = four.w;
            }
#pragma unroll
            for (int k = 0; k < TILE; k++) target = fmaf(row[k], errors[(first + k) * TILE], target);
        }
        r.target[position] = quantize_target(target * (ldlq_gain(&s) / gamma));
        ring_search(r);

        const int value = state_value(&r.shapes, r.states[position / EXPERT_WIDTH], position % EXPERT_WIDTH);
        errors[col * TILE] = z - gamma * (SHAPE_UNIT * (float)value);
        if (threadIdx.x < EXPERT_WORDS)
            s.tiles[((size_t)a * (s.n / TILE) + b) * EXPERT_WORDS + threadIdx.x] =
                ring_word(r.states, threadIdx.x);
        __syncthreads();
    }
}

} // namespace

cudaError_t launch_ldlq(cudaStream_t stream, const ldlq_kernel_args *a) {
    const cudaLaunchConfig_t config = {dim3(a->s.m / TILE), dim3(THREADS), 0, stream, nullptr, 0};
    return cudaLaunchKernelEx(&config, ldlq_kernel, *a);
}
