/* What makes the two product kernels agree to the bit, and how they find their inputs and outputs.
 *
 * A row of a matrix is cut into at most 16 segments, by its length alone. A segment is one chain of `mma`
 * from zero, and the segments' sums are added in order. One kernel gives each segment to a warp; in the
 * other, a warp takes them in turn. A column of `mma` does not depend on the others, so neither does an
 * input's result. */
#pragma once

#include <type_traits>

#include "backend/cuda/codec.cuh"

constexpr int MAX_SEGMENTS = 16;

SHARED_INLINE int segment_chunks(int width) {
    return CEIL_DIV(width, MAX_SEGMENTS * CHUNK);
}

/* Inputs that meet the same weights. */
struct Group {
    int expert, first, count;
    const int32_t *members; /* NULL if they are consecutive */

    /* Past the group's end, this repeats its last input. */
    DEVICE int input(int i) const {
        i = first + min(i, count - 1);
        return members ? __ldcg(members + i) : i;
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
    const int entry = __ldcg(r.groups + index), expert = entry & 0xFFFF, first = (entry >> 16) * r.group_size;
    return {expert, expert * r.capacity + first, min(r.group_size, __ldcg(r.counts + expert) - first),
            r.members};
}

template <class Codec>
constexpr bool ROTATED = !std::is_base_of_v<Plain, Codec> && !std::is_same_v<Int5, Codec>;

/* Where a row's result lies among those for its input. */
template <class Codec> DEVICE int place_of(const device_matrix &w, int row) {
    return ROTATED<Codec> ? stored_piece(row / 8, run_bits(w.m)) * 8 + row % 8 : row;
}

/* Writes two rows' results for one input: in FP16 if they have yet to be rotated back. */
template <class Codec> DEVICE void store_rows(const matmul_job &job, unsigned at, float x, float y) {
    if (!ROTATED<Codec>)
        *(float2 *)((float *)job.out + at) = {x, y};
    else
        *(uint32_t *)((f16 *)job.out + at) = pair_from_floats(x, y);
}
