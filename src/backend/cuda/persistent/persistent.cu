/* The persistent kernel. For up to eight rows, it runs everything from one mixer's heads to the next mixer's
 * input projections. As ten kernels, most of that time would go to launches. Each SM keeps one block
 * throughout:
 *
 *     inputs are made by     in            for the GEMVs of
 *     output_gate            one block     the mixer's output projection
 *     add_norm               one block     the router, and the shared expert's gate and up
 *     route, and a rotation  every block   the routed experts' gate and up
 *     swiglu_rotate          every block   the routed experts' down; or in one block, the shared expert's
 *     add_norm               one block     the next mixer's input projections, if there is one
 *
 * "One block" is one for each row (row_ops.cuh). The others meanwhile decode their first weights (dense.cuh).
 * Inputs and results pass between blocks through the mailbox (mailbox.cuh).
 *
 * Two limits shape the code. A register that spills costs a trip to L2. And this kernel and a mixer's only
 * just fit the instruction cache together, so the dense GEMVs share one loop, and few other loops are
 * unrolled.
 *
 * With MANY rows, more than UNGROUPED_ROWS, pairs are grouped by expert (routing.cuh), and dense GEMVs hold
 * their inputs in registers (gemv.cuh). That form is compiled apart, which leaves the other its registers. */
#include "backend/cuda/persistent/experts.cuh"
#include "backend/cuda/persistent/row_ops.cuh"

namespace {

/* Block i takes the vectors of matrix i, and one of the norms. */
DEVICE void prefetch_vectors(const Schedule &s) {
    const persistent_args &a = s.args;
    const device_matrix &w = a.matrices[block_index(s)];
    const float *const norm = block_index(s) % 2 ? a.mlp_norm : a.next_norm;
    if (w.su) warp_prefetch(w.su, w.n * sizeof(f16)), warp_prefetch(w.sv, w.m * sizeof(f16));
    if (norm) warp_prefetch(norm, a.hidden * sizeof(float));
}

/* The mixer may still be running. The last warps share the prefetches, since a first read of an argument is
 * slow. Every expert's su is among them: some are needed as soon as the routing is known. */
DEVICE void prologue(const Schedule &s) {
    const persistent_args &a = s.args;
    const int errand = WARPS - 1 - warp_index();
    if (errand < 2 + (block_index(s) >= s.down_blocks))
        prefetch_share(s, DenseShare(s, errand == 0 ? W_ROUTER : errand == 1 ? W_SHARED_DOWN : W_NEXT));
    else if (errand == 3 || errand == 4)
        prefetch_part(s, a.matrices[W_GATE + errand % 2].su, a.experts * a.hidden * sizeof(f16));
    else if (errand == 5 && block_index(s) < PERSISTENT_MATRICES)
        prefetch_vectors(s);
}

/* The routed blocks share this. Once any block has routed, nothing reads the last launch's mailbox. */
DEVICE void clear_next_mailbox(const Schedule &s) {
    constexpr int ROW_PIECES = MAILBOX_ROW_BYTES / sizeof(uint4);
    NO_UNROLL for (int i = block_index(s) * THREADS + threadIdx.x; i < s.args.rows * ROW_PIECES;
                   i += s.up_blocks * THREADS) {
        ((uint4 *)s.args.next_mailbox)[i] = {NOT_POSTED, NOT_POSTED, NOT_POSTED, NOT_POSTED};
    }
}

template <bool MANY> DEVICE void run_experts(const Schedule &s) {
    const bool routed = block_index(s) < s.up_blocks,
               lattice = s.args.matrices[W_GATE].codec == CODEC_LATTICE;
    pdl_wait();
    route(s);
    if (routed) lattice ? load_lattice_codebook(s) : load_spine_codebook(s);
    list_tasks<MANY>(s);
    __syncthreads();
    lattice ? expert_gemvs<Lattice, MANY>(s) : expert_gemvs<Spine, MANY>(s);
    cp_async_wait<0>(); /* for the codebook, if the block had no task */
    __syncthreads();
}

/* A dense phase is named by its first matrix. */
DEVICE int next_phase(int phase) {
    return phase == W_OUT ? W_ROUTER : phase == W_SHARED_DOWN ? W_NEXT : phase + MAX_JOBS;
}

/* A quarter of the registers is left for the next mixer, where that can start early. */
template <bool MANY> __global__ void __maxnreg__(HAS_PDL ? 96 : 128) persistent(ARGUMENTS(Schedule) s) {
    const int row = gridDim.x - 1 - block_index(s); /* the last blocks have the fewest strips */
    const bool has_row = row < s.args.rows;
    prologue(s);
    if (has_row) output_gate(s, row);
    NO_UNROLL for (int phase = W_OUT; phase < PERSISTENT_MATRICES; phase = next_phase(phase)) {
        if (phase == W_SHARED_DOWN && (has_row || block_index(s) < s.up_blocks)) run_experts<MANY>(s);
        if (phase == W_SHARED_DOWN && block_index(s) < s.down_blocks) continue;
        if (has_row && phase == W_NEXT) pdl_launch_dependents();
        if (has_row && (phase == W_ROUTER || phase == W_NEXT)) {
            __syncthreads(); /* which frees the pool */
            /* This is opaque, or the compiler makes a copy of add_norm for each value. */
            const bool after_experts = materialize(phase - W_ROUTER) != 0;
            add_norm(s, row, after_experts);
        }
        dense_gemv<MANY>(s, DenseShare(s, phase));
    }
    if (block_index(s) < s.up_blocks) clear_next_mailbox(s);
}

} // namespace

bool launch_persistent(const device_queue *q, const persistent_args *a) {
    constexpr int FIXED_BYTES = CODEBOOK_BYTES + sizeof(Shared);
    constexpr int MIN_POOL_BYTES = 32 << 10, ROW_POOL_BYTES = 11 << 10;
    static_assert(ADD_NORM_BUFFERS * SLICE_THREADS * sizeof(uint4) <= MIN_POOL_BYTES);
    Schedule schedule = {*a};
    schedule.pool_bytes = MIN(MAX(a->rows * ROW_POOL_BYTES, MIN_POOL_BYTES), q->shared_limit - FIXED_BYTES);
    if (!schedule.make(q)) return false;
    const auto launch_form =
        a->rows > UNGROUPED_ROWS ? launch<persistent<true>, Schedule> : launch<persistent<false>, Schedule>;
    launch_form(q, q->sm_count, THREADS, FIXED_BYTES + schedule.pool_bytes, schedule);
    return true;
}
