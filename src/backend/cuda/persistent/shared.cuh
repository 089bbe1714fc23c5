/* What a block of the persistent kernel keeps in shared memory:
 *
 *     | the spine's codebook, or the lattice's | Shared | the pool |
 *
 * The pool begins with a run's inputs and partial sums. Between runs it holds staging buffers. */
#pragma once

#include "backend/cuda/mailbox.cuh"
#include "backend/cuda/persistent/schedule.cuh"
#include "backend/cuda/row_ops.cuh"

namespace {

/* A block's strips of one group's expert. */
struct alignas(16) Task {
    uint16_t first_strip;
    uint16_t end_strip;
    uint8_t pairs[MAX_GROUP]; /* or for the shared expert, rows */
    uint8_t rows[MAX_GROUP];
    uint8_t count; /* of those; 0 if there is no such task */
};

struct alignas(128) Shared {
    Task tasks[MAX_TASKS];
    uint32_t topk_keys[MAX_PAIRS]; /* as `top_k` gives them */
    float weights[1 + MAX_TOP_K];  /* of the terms that add_norm adds to a row */
    RmsNormSums squares;
    RowScale row_scale;
};

/* In the schedule, whose last blocks have the rows. Those have most to prepare, so they are the first to
 * start: under PDL, blocks start in turn as earlier kernels leave the SMs. */
DEVICE int block_index(const Schedule &s) {
    const int block = blockIdx.x - s.args.rows;
    return block < 0 ? block + gridDim.x : block;
}

DEVICE Shared &shared() {
    return *(Shared *)(shared_memory() + CODEBOOK_BYTES);
}

DEVICE uint4 *pool() {
    return (uint4 *)(&shared() + 1);
}

DEVICE int expert_at(int pair) {
    return expert_of(shared().topk_keys[pair]);
}

DEVICE matmul_input input_of(const Schedule &s, int matrix) {
    const device_matrix &w = s.args.matrices[matrix];
    return {(f16 *)s.jobs[matrix].in, w.su, w.n, w.width, false, nullptr};
}

DEVICE matmul_output output_of(const Schedule &s, int matrix) {
    const device_matrix &w = s.args.matrices[matrix];
    return {s.jobs[matrix].out, w.sv, w.m, w.gain, nullptr};
}

/* For a warp with no work, which must still arrive at the others' barriers. */
template <int BARRIERS> DEVICE void idle_through() {
    UNROLL for (int i = 0; i < BARRIERS; i++) block_barrier();
}

/* Each phase loads the codebook that it needs. No warp may still be using the last, and a barrier must
 * follow. */
DEVICE void load_spine_codebook(const Schedule &s) {
    if (threadIdx.x < CODEBOOK_THREADS) Spine::load_codebook(s.args.matrices[W_OUT]);
}

/* This only starts the copy. */
DEVICE void load_lattice_codebook(const Schedule &s) {
    if (threadIdx.x < CODEBOOK_THREADS) Lattice::load_codebook(s.args.matrices[W_GATE]);
    cp_async_commit();
}

} // namespace
