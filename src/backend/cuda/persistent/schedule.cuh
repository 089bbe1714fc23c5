/* The persistent kernel's schedule, which the host makes: the blocks that share each matrix, the layout of
 * the mailbox, and what to prefetch. */
#pragma once

#include <initializer_list>

#include "backend/cuda/matmul.cuh"
#include "backend/cuda/slice.cuh"

namespace {

constexpr int WARPS = MAX_SEGMENTS, THREADS = WARPS * WARP;
constexpr int MAX_TOP_K = 8, MAX_PAIRS = PERSISTENT_ROWS * MAX_TOP_K;
constexpr int MIN_SMS = 16;

/* With so many SMs for each row, the blocks that make the rows' inputs are spared other work, which would be
 * late. */
constexpr int SMS_TO_SPARE = 16;

/* With more than UNGROUPED_ROWS, up to so many pairs of one expert are multiplied together. */
constexpr int MAX_GROUP = 4;

/* The most groups that a block works on, with the gate or up matrices and with down. */
constexpr int UP_TASKS = CEIL_DIV(MAX_PAIRS, MIN_SMS / 2 - 1) + 1;
constexpr int DOWN_TASKS = CEIL_DIV(MAX_PAIRS, MIN_SMS - 1) + 1, MAX_TASKS = UP_TASKS + DOWN_TASKS;
static_assert(PERSISTENT_ROWS / 2 <= DOWN_TASKS); /* the shared expert's, which take two rows or more */

constexpr int RATIO_BITS = 8;
constexpr int INPUT_PADDING = 4; /* pieces, which keep two inputs' B operands in different banks */
constexpr int MIN_PREFETCH_L2_BYTES = 24 << 20;

SHARED_INLINE int log2_of_count(int count) {
    return (count > 1) + (count > 2) + (count > 4);
}

/* One matrix's GEMV. Its inputs come in *groups*: consecutive rows if it is dense, and else pairs with the
 * same expert. A routed one's strips are numbered through all groups. In a *round*, each warp multiplies one
 * chunk of one strip. A *run* is as many rounds as there are partial sums for. */
struct Job {
    uint4 *in;     /* [rows][width], in the mailbox, if it is dense */
    uint32_t *out; /* [rows or pairs][m] */
    int first_block;
    int blocks;       /* if it is routed */
    int block_strips; /* for each block, if it is dense */
    int chunks;       /* in a row */
    int chunk_bits;   /* log2 of that, rounded up */
    int round_strips;
    int strips_per_warp;             /* 1 / chunks, in fixed point */
    int group;                       /* the most inputs in one */
    int run_rounds[PERSISTENT_ROWS]; /* for one input, two, and so on */
};

struct Schedule {
    persistent_args args;
    Job jobs[PERSISTENT_MATRICES];
    float *normed;     /* in the mailbox, [rows][hidden]: the experts' input, not yet rotated */
    uint4 *row_scales; /* there too, by SCALES_ and row or pair, with the scale in all four words */
    int up_blocks;     /* the first blocks take the routed experts' gate and up matrices, half of them each */
    int down_blocks;   /* and their down matrices. The next take the shared expert's */
    int prefetches;    /* L2 is large enough to take dense weights some phases early */
    int pool_bytes;    /* of shared memory, for inputs and partial sums */

    enum { SCALES_OUT, SCALES_SHARED = PERSISTENT_ROWS, SCALES_ROUTED = 2 * PERSISTENT_ROWS };

    /* False if the kernel cannot run this. */
    bool make(const device_queue *q) {
        if (!suits(q->sm_count)) return false;
        for (int i = 0; i < PERSISTENT_MATRICES; i++) size_runs(i);
        const int spared = args.rows * SMS_TO_SPARE <= q->sm_count ? args.rows : 0;
        partition_dense(W_OUT, W_ROUTER, q->sm_count, spared);
        partition_dense(W_ROUTER, W_SHARED_DOWN, q->sm_count, spared);
        partition_dense(W_NEXT, PERSISTENT_MATRICES, q->sm_count, spared);
        prefetches = q->l2_bytes >= MIN_PREFETCH_L2_BYTES;
        partition_experts(q->sm_count, spared);
        return lay_out_mailbox();
    }

  private:
    static constexpr int SLICE = SLICE_THREADS * PIECE;

    static bool is_routed(int matrix) {
        return matrix >= W_GATE && matrix <= W_DOWN;
    }
    static bool is_down(int matrix) {
        return matrix == W_SHARED_DOWN || matrix == W_DOWN;
    }

    /* A row must fit in half of a block's threads, and a mixer's heads in all. */
    bool suits(int sm_count) const {
        const device_matrix *w = args.matrices;
        for (int i = 0; i < PERSISTENT_MATRICES; i++) {
            if (w[i].m == 0) continue;
            const device_matrix &like = w[is_routed(i) && w[W_GATE].codec == CODEC_LATTICE ? W_GATE : W_OUT];
            const bool is_plain = w[i].codec == CODEC_PLAIN && (i == W_ROUTER || i >= W_NEXT);
            if (!is_plain && (w[i].codec != like.codec || w[i].codebook != like.codebook)) return false;
            if ((i == W_OUT || is_down(i) ? w[i].m : w[i].n) != args.hidden) return false;
            if (is_down(i) && (w[i].n != w[i - 1].m || w[i].n != w[i - 2].m)) return false;
            if (w[i].width > (i == W_OUT ? 2 * SLICE : SLICE)) return false;
        }
        return w[W_OUT].codec == CODEC_SPINE && w[W_ROUTER].codec == CODEC_PLAIN &&
               args.gate.gates.m <= 2 * SLICE && args.experts <= CHUNK && args.top_k <= MAX_TOP_K &&
               sm_count >= MIN_SMS;
    }

    /* A run's inputs and partial sums must fit in the pool, and it has a thread for each of its results. The
     * inputs of the experts' down matrices are made side by side. */
    void size_runs(int matrix) {
        const device_matrix &w = args.matrices[matrix];
        Job &job = jobs[matrix];
        job.chunks = w.width / CHUNK;
        while (1 << job.chunk_bits < job.chunks) job.chunk_bits++;
        job.round_strips = WARPS / MAX(job.chunks, 1);
        job.strips_per_warp = CEIL_DIV(1 << RATIO_BITS, MAX(job.chunks, 1));
        const int input_bytes = (job.chunks * WARP + INPUT_PADDING) * sizeof(uint4);
        const int round_bytes = WARPS * strip_rows(w.codec) * sizeof(float);
        const bool many = args.rows > UNGROUPED_ROWS, holds = many && !is_routed(matrix);
        const int max_inputs = !is_routed(matrix) ? args.rows
                               : !many            ? 1
                               : matrix == W_DOWN ? MIN(MAX_GROUP, WARPS >> job.chunk_bits)
                                                  : MAX_GROUP;
        for (int count = 1; count <= max_inputs && count * input_bytes <= pool_bytes; count++) {
            const int rounds = MIN((pool_bytes / count - (holds ? 0 : input_bytes)) / round_bytes,
                                   (THREADS / 8 >> log2_of_count(count)) / job.round_strips);
            if (rounds < 1) break;
            job.group = count, job.run_rounds[count - 1] = w.codec == CODEC_PLAIN ? 1 : rounds;
        }
    }

    /* Finds the fewest strips to a block for which there are enough blocks. A plain strip counts as three.
     * Those of the last matrix may go to spared blocks if it is plain, since they are then few and need no
     * codebook. */
    void partition_dense(int first, int end, int sm_count, int spared) {
        for (int strips = 1;; strips++) {
            int used = 0, coded = 0;
            for (int i = first; i < end; i++) {
                const device_matrix &w = args.matrices[i];
                jobs[i].first_block = used;
                jobs[i].block_strips = w.codec == CODEC_PLAIN ? MAX(strips / 3, 1) : strips;
                used += CEIL_DIV(w.strips, jobs[i].block_strips);
                if (i != W_NEXT + 2 || w.codec != CODEC_PLAIN) coded = used;
            }
            if (used <= sm_count && coded <= sm_count - spared) return;
        }
    }

    /* A few blocks skip the routed experts, and take the shared expert's down matrix meanwhile: one in 32,
     * and so four of an H100's 132. One row's experts are too quick for that, so more blocks join them once
     * the gate and up matrices are done. The last block, which has the row, is then left free. */
    void partition_experts(int sm_count, int spared) {
        const int strips = args.matrices[W_SHARED_DOWN].strips,
                  rounds = CEIL_DIV(strips, jobs[W_SHARED_DOWN].round_strips);
        const int unneeded =
            sm_count - 2 * args.rows * args.top_k; /* by a block for each pair's gate and up */
        const int few = MAX(strips ? CEIL_DIV(sm_count - 4, 32) : 0, MIN(spared, unneeded));
        const bool joined = args.rows == 1 && rounds >= few && rounds * 8 <= sm_count;
        const int shared_blocks = joined ? rounds : few;
        up_blocks = sm_count - few;
        down_blocks = sm_count - shared_blocks - joined;
        jobs[W_SHARED_DOWN].first_block = down_blocks;
        jobs[W_SHARED_DOWN].block_strips = strips ? CEIL_DIV(strips, shared_blocks) : 0;
        jobs[W_UP].first_block = jobs[W_GATE].blocks = jobs[W_UP].blocks = up_blocks / 2;
        jobs[W_DOWN].blocks = down_blocks;
    }

    bool lay_out_mailbox() {
        uint8_t *next = args.mailbox + args.rows * MIXER_MAILBOX_BYTES;
        auto take = [&](size_t bytes) { return (next += ROUND_UP(bytes, 128)) - ROUND_UP(bytes, 128); };
        for (int i = 0; i < PERSISTENT_MATRICES; i++) {
            const device_matrix &w = args.matrices[i];
            const size_t inputs = args.rows * (is_routed(i) ? args.top_k : 1);
            if (!is_routed(i)) jobs[i].in = (uint4 *)take(inputs * w.width * sizeof(f16));
            jobs[i].out = (uint32_t *)(i < W_NEXT ? take(inputs * w.m * output_value_bytes(w.codec))
                                                  : args.next_outputs[i - W_NEXT]);
        }
        normed = (float *)take(args.rows * args.hidden * sizeof(float));
        row_scales = (uint4 *)take((SCALES_ROUTED + MAX_PAIRS) * sizeof(uint4));
        return next <= args.mailbox + args.rows * MAILBOX_ROW_BYTES;
    }
};

} // namespace
