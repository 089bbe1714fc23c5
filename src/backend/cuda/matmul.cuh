/* What makes the two product kernels agree to the bit, and how they find their inputs.
 *
 * A row of a matrix is cut into at most 16 segments, by its length alone. A segment is one chain of `mma`
 * from zero, and the segments' sums are added in order. One kernel gives each segment to a warp; in the
 * other, a warp takes them in turn. A column of `mma` does not depend on the others, so neither does an
 * input's result. */
#pragma once

#include "backend/cuda/codec.cuh"

constexpr int MAX_SEGMENTS = 16;
constexpr int CHUNK_QUADS = CHUNK / QUAD;

SHARED_INLINE int segment_chunks(int width) {
    return CEIL_DIV(width, MAX_SEGMENTS * CHUNK);
}

/* Inputs that meet the same weights. */
struct Group {
    int expert, first, count;
    const int32_t *members; /* NULL if they are consecutive */

    DEVICE int input(int i) const {
        return members ? __ldcg(members + first + i) : first + i;
    }
};

/* `size` is that of a dense job's groups. */
DEVICE int group_count(const matmul_args &a, const matmul_job &job, int size) {
    if (job.kind == JOB_DENSE) return CEIL_DIV(a.rows, size);
    return a.route.group_size == 1 ? a.rows * a.route.active : __ldcg(a.route.counts + a.route.experts);
}

DEVICE Group group_at(const matmul_args &a, const matmul_job &job, int size, int index) {
    const routing &r = a.route;
    if (job.kind == JOB_DENSE) return {0, index * size, min(size, a.rows - index * size), nullptr};
    if (r.group_size == 1) return {__ldcg(r.chosen + index), index, 1, nullptr};
    int entry = __ldcg(r.groups + index), expert = entry & 0xFFFF, first = (entry >> 16) * r.group_size;
    return {expert, expert * r.capacity + first, min(r.group_size, __ldcg(r.counts + expert) - first),
            r.members};
}

/* About how many groups a job has, for sharing out the GPU before the routing is known. */
inline int group_estimate(const matmul_args &a, const matmul_job &job, int size) {
    const routing &r = a.route;
    if (job.kind == JOB_DENSE) return CEIL_DIV(a.rows, size);
    int pairs = a.rows * r.active;
    if (r.group_size == 1) return pairs;
    float touched = r.experts * (1 - expf(-(float)pairs / r.experts));
    return (int)fmaxf(touched, (float)pairs / r.group_size + touched / 2);
}
