/* What GEMV, grouped GEMV and GEMM share: the order of their sums, and how they find inputs and outputs.
 *
 * For batch invariance, the split along K is fixed. A row of a matrix is cut into at most 16 *segments*,
 * by its length alone. A segment is one chain of `mma` from zero, and the segments' sums are added in
 * order. GEMV gives each segment to a warp, and in GEMM a warp takes them in turn. Weights are operand A
 * and inputs are the columns of B, so no input's result depends on another input. */
#pragma once

#include <type_traits>

#include "backend/cuda/codec.cuh"

constexpr int MAX_SEGMENTS = 16;

SHARED_INLINE int segment_chunks(int width) {
    return CEIL_DIV(width, MAX_SEGMENTS * CHUNK);
}

DEVICE float2 operator+(float2 a, float2 b) {
    return {a.x + b.x, a.y + b.y};
}

DEVICE float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

template <class Sums> DEVICE Sums add_segments(const Sums *first, int stride, int segments) {
    Sums sum = {};
    auto add = [&](int s) { sum = sum + first[s * stride]; };
    int s = 0;
    NO_UNROLL for (; s + 8 <= segments; s += 8) {
        UNROLL for (int k = 0; k < 8; k++) add(s + k);
    }
    NO_UNROLL for (; s + 2 <= segments; s += 2) add(s), add(s + 1);
    if (s < segments) add(s);
    return sum;
}

/* Inputs that are multiplied by the same weights. */
struct Group {
    int expert;
    int first;
    int count;
    const int32_t *sorted_pairs; /* NULL if they are consecutive */

    /* Past the group's end, this repeats its first input. The loads do not wait for `count`. */
    DEVICE int input(int i) const {
        const int own = sorted_pairs ? __ldcg(sorted_pairs + first + i) : first + i,
                  spare = sorted_pairs ? __ldcg(sorted_pairs + first) : first;
        return i < count ? own : spare;
    }
};

DEVICE int routed_groups(const routing &r, int rows) {
    return r.group_size == 1 ? rows * r.top_k : __ldcg(r.counts + r.experts);
}

DEVICE int routed_expert(const routing &r, int group) {
    return __ldcg((r.group_size == 1 ? r.topk_ids : r.groups) + group) & 0xFFFF;
}

DEVICE Group routed_group(const routing &r, int index) {
    if (r.group_size == 1) return {__ldcg(r.topk_ids + index), index, 1, nullptr};
    const int entry = __ldcg(r.groups + index), expert = entry & 0xFFFF, first = (entry >> 16) * r.group_size;
    return {expert, expert * r.capacity + first, min(r.group_size, __ldcg(r.counts + expert) - first),
            r.sorted_pairs};
}

/* Whether a format is quantised, and whether it is also rotated. */
template <class Codec> constexpr bool CODED = !std::is_base_of_v<Plain, Codec>;
template <class Codec>
constexpr bool ROTATED = std::is_base_of_v<Spine, Codec> || std::is_base_of_v<ExpertRings, Codec>;

/* A quantised draft has kernels of its own, which leave the others' registers and code as they are. */
inline bool is_quantized_draft(const matmul_args &a) {
    return a.jobs->w.codec == CODEC_W8 || a.jobs->w.codec == CODEC_W4;
}

/* What an output gets of its matrix's gain before it is stored. */
template <class Codec> DEVICE float stored_gain(const device_matrix &w) {
    return ROTATED<Codec> ? 1.0F : w.gain;
}

/* Whether one codebook and one loop serve both. */
SHARED_INLINE bool same_codec(const device_matrix &a, const device_matrix &b) {
    return a.codec == b.codec && a.codebook == b.codebook && a.width == b.width;
}

/* Where a row's result lies among the `m` for its input. */
template <class Codec> DEVICE int output_index(int m, int row) {
    return ROTATED<Codec> ? stored_piece(row / 8, hadamard_bits(m)) * 8 + row % 8 : row;
}

/* Writes two rows' results for one input: in FP16 if they have yet to be unrotated. */
template <class Codec> DEVICE void store_rows(void *out, unsigned at, float x, float y) {
    if (!ROTATED<Codec>)
        __stcg((float2 *)((float *)out + at), float2{x, y});
    else
        __stcg((uint32_t *)((f16 *)out + at), half2_pack(x, y));
}
