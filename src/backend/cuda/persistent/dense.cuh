/* The persistent kernel's dense GEMVs, whose inputs other blocks make. While it waits for them, a warp
 * decodes its whole first chunk into registers. */
#pragma once

#include "backend/cuda/persistent/gemv.cuh"

namespace {

/* The block's strips in the dense phase that begins with `first_matrix`. */
struct DenseShare {
    int matrix;
    int first;
    int end;

    DEVICE DenseShare(const Schedule &s, int first_matrix) : matrix(first_matrix) {
        UNROLL for (int i = 1; i < MAX_JOBS; i++) {
            matrix += (first_matrix == W_ROUTER || first_matrix == W_NEXT) &&
                      block_index(s) >= s.jobs[first_matrix + i].first_block;
        }
        first = (block_index(s) - s.jobs[matrix].first_block) * s.jobs[matrix].block_strips;
        end = first < 0 ? first : min(first + s.jobs[matrix].block_strips, s.args.matrices[matrix].strips);
    }
};

/* Loads wait behind a large prefetch. So each is a few megabytes in all, and is made when the blocks
 * will load little for a while. A whole warp calls these. This one takes the block's own strips, or their
 * last `max_bytes`. */
DEVICE void prefetch_share(const Schedule &s, const DenseShare &share, int max_bytes = INT32_MAX) {
    const device_matrix &w = s.args.matrices[share.matrix];
    const int bytes = min((share.end - share.first) * w.strip_bytes, max_bytes);
    if (s.prefetches && bytes > 0) warp_prefetch(strip_data(w, 0, share.end) - bytes, bytes);
}

/* The block's part of a range that the whole grid prefetches. */
DEVICE void prefetch_part(const Schedule &s, const void *start, int bytes) {
    const int part = ROUND_UP((int)__fdividef(bytes, gridDim.x) + 1, 128), first = blockIdx.x * part;
    if (s.prefetches && first < bytes)
        warp_prefetch((const uint8_t *)start + first, min(part, bytes - first));
}

/* Brings a run's inputs from the mailbox to the pool. A warp polls for the first that it takes, and only then
 * asks for more, since that traffic would slow the blocks that make them. */
DEVICE void receive_inputs(const Worker<Spine> &worker, int first_row) {
    const Job &job = worker.run.job;
    const int count = worker.run.count, second = worker.strip + job.round_strips,
              piece = worker.chunk * WARP + lane_index();
    if (worker.strip >= min(count, job.round_strips)) return;
    auto source = [&](int input) {
        return job.in + (unsigned)((first_row + input) * job.chunks * WARP + piece);
    };
    auto copy = [&](int input) { return input_at(job, input) + piece; };

    uint4 *const first_copy = copy(worker.strip);
    pdl_wait();
    *first_copy = receive(source(worker.strip));
    if (second >= count) return;
    NO_UNROLL for (int input = second; input < count; input += job.round_strips)
        cp_async(copy(input), source(input));
    cp_async_commit();
    cp_async_wait<0>();
    NO_UNROLL for (int input = second; input < count; input += job.round_strips) {
        if (__ballot_sync(ALL_LANES, is_missing(*copy(input)))) *copy(input) = receive(source(input));
    }
}

/* All of a warp's rounds, of which `f` holds the first. */
DEVICE void multiply(Worker<Spine> &worker, const Fragment *f) {
    Worker<Spine>::Accumulators sums = {};
    Worker<Spine>::Inputs b = {};
    UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
        worker.load_inputs(b, q);
        worker.accumulate(sums[0], f[q], b);
        if (q == 0) worker.fetch();
    }
    worker.store(sums);
    worker.multiply();
}

/* The same, but the inputs take over the registers of `f`, and so leave the pool. The whole block calls it.
 */
DEVICE void multiply_held(Worker<Spine> &worker, const Fragment *f, bool has_rounds) {
    Worker<Spine>::Accumulators sums = {};
    Worker<Spine>::Inputs held[CHUNK_QUADS];
    UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
        worker.hold_inputs(held[q], q);
        worker.accumulate(sums[0], f[q], held[q]);
        if (q == 2) worker.fetch();
    }
    __syncthreads();
    if (has_rounds) worker.store(sums);
    worker.multiply<true>(held);
}

/* A plain matrix's runs are one round each. */
template <bool MANY> DEVICE void dense_run(const Schedule &s, const Run &run, int first_row, bool begins) {
    const bool plain = run.w.codec == CODEC_PLAIN;
    Worker<Spine> worker(run, 0);
    if (!plain) worker.fetch();
    const Result<Spine> result(run, 0, [&](int input) { return first_row + input; });
    if (!plain && begins) load_spine_codebook(s);
    __syncthreads(); /* which also frees the pool */

    const bool has_rounds = worker.left > 0;
    Fragment f[CHUNK_QUADS] = {};
    if (has_rounds && plain) {
        Plain::Raw raw;
        fetch_chunk<Plain>(raw, cursor_at<Plain>(run.w, 0, run.first_strip + worker.strip, worker.chunk));
        UNROLL for (int q = 0; q < CHUNK_QUADS; q++) f[q] = Plain::decode(nullptr, raw, q, 0);
    } else if (has_rounds) {
        UNROLL for (int q = 0; q < CHUNK_QUADS; q++) f[q] = Spine::decode(nullptr, worker.raw, q, 0);
    }
    worker.advance(), worker.raw = {};
    receive_inputs(worker, first_row);
    __syncthreads();
    const bool is_last_phase = &run.job >= s.jobs + W_NEXT;
    if (is_last_phase) pdl_launch_dependents(); /* or the mixer's start would slow the decoding above */

    if (MANY)
        multiply_held(worker, f, has_rounds);
    else if (has_rounds)
        multiply(worker, f);
    result.post(run);
    if (is_last_phase && begins && warp_index() == WARPS - 1)
        prefetch_part(s, s.args.next_out.data, s.args.next_out.strips * s.args.next_out.strip_bytes);
}

template <bool MANY> DEVICE void dense_gemv(const Schedule &s, const DenseShare &share) {
    const int group = s.jobs[share.matrix].group;
    NO_UNROLL for (int row = 0, strip = share.first; strip < share.end && row < s.args.rows;) {
        const Run run(s, share.matrix, min(s.args.rows - row, group), strip, share.end, MANY);
        dense_run<MANY>(s, run, row, row == 0 && strip == share.first);
        if ((strip += run.strips) == share.end) strip = share.first, row += group;
    }
}

} // namespace
