/* The persistent kernel's GEMVs for the experts. Each expert has a rotation of its own, so a block makes its
 * own inputs, as `route` and `swiglu_rotate` would, while its first weights arrive. */
#pragma once

#include "backend/cuda/persistent/dense.cuh"
#include "backend/cuda/persistent/routing.cuh"

namespace {

/* The pool's last buffers, with a piece for each thread. */
DEVICE uint4 *staging_from_end(const Schedule &s, int index) {
    return pool() + s.pool_bytes / sizeof(uint4) - (index + 1) * THREADS;
}

/* Makes two inputs, one in each half of the block. The `first` goes to the second half, since the other may
 * still be posting. */
DEVICE void rotate_for_expert(const Schedule &s, int matrix, const Task &task, int first, int expert) {
    const int input = first + (warp_index() < WARPS / 2), piece = threadIdx.x % SLICE_THREADS;
    if (input >= task.count) return idle_through<2>();
    const matmul_input to = input_of(s, matrix);
    const uint4 su = load_halves(to.su, expert, to.n, piece);
    InputRotation rotate(Rotation(to.n, piece, SLICE_THREADS), to, true, piece, SLICE_THREADS);
    rotate.keep_matrices(to.n);
    uint4 *const staging = staging_from_end(s, 0) + (threadIdx.x - piece);
    const Piece normed = receive_piece(s.normed + task.rows[input] * to.n, to.n, piece);
    block_barrier(); /* which frees the pool */
    rotate.stage(staging, rotate.with_signs(normed, su));
    block_barrier();
    const uint4 rotated = rotate.finish(staging);
    if (rotate.across_piece * PIECE < to.width)
        input_at(s.jobs[matrix], input)[rotate.across_piece] = rotated;
}

/* Each input has a warp for each chunk, rounded up to a power of two and counted from the last. `down` comes
 * after its gate and up matrices. */
DEVICE void swiglu_rotate(const Schedule &s, int down, const Task &task, int expert) {
    const Job &job = s.jobs[down];
    const int input = (WARPS - 1 - warp_index()) >> job.chunk_bits, threads = WARP << job.chunk_bits,
              piece = threadIdx.x & (threads - 1);
    if (input >= task.count) return idle_through<4>();
    const int index = task.pairs[input];
    const matmul_output gates = output_of(s, down - 2), ups = output_of(s, down - 1);
    const matmul_input to = input_of(s, down);
    const uint4 gate_sv = load_halves(gates.sv, expert, to.n, piece),
                up_sv = load_halves(ups.sv, expert, to.n, piece),
                su = load_halves(to.su, expert, to.n, piece);
    Unrotation from(gates, piece, threads);
    from.keep_matrices(to.n);
    const InputRotation rotate(from, to, true, piece, threads);
    uint4 *const staging[] = {staging_from_end(s, 0) + (threadIdx.x - piece),
                              staging_from_end(s, 1) + (threadIdx.x - piece)};
    const uint4 *const source = from.source(index);
    uint4 fetched[2];
    receive(fetched,
            {source, source ? source + ((const uint4 *)ups.values - (const uint4 *)gates.values) : nullptr});
    block_barrier(); /* which frees the pool */
    UNROLL for (int i = 0; i < 2; i++) from.stage(staging[i], fetched[i]);
    block_barrier();
    Piece gate = from.finish_rotated(staging[0], gate_sv), up = from.finish_rotated(staging[1], up_sv);
    gate *= gates.gain, up *= ups.gain;
    Piece x = rotate.with_signs(swiglu(gate, up), su);
    shared().row_scale.publish(x.absmax());
    block_barrier();
    const float scale = shared().row_scale.apply(x, to, 1 << job.chunk_bits, (threadIdx.x - piece) / WARP);
    rotate.stage(staging[0], x);
    block_barrier();
    const uint4 rotated = rotate.finish(staging[0]);
    if (rotate.across_piece * PIECE < to.width && down == W_DOWN)
        input_at(job, input)[rotate.across_piece] = rotated;
    if (down == W_SHARED_DOWN) post(rotate.destination(index), rotated);
    if (task.first_strip == 0 && piece == 0)
        post(s.row_scales + (down == W_DOWN ? Schedule::SCALES_ROUTED : Schedule::SCALES_SHARED) + index,
             scale);
}

template <bool MANY> DEVICE void make_inputs(const Schedule &s, int matrix, const Task &task, int expert) {
    if (matrix != W_GATE && matrix != W_UP) return swiglu_rotate(s, matrix, task, expert);
    NO_UNROLL for (int input = 0; input < (MANY ? task.count : 1); input += 2)
        rotate_for_expert(s, matrix, task, input, expert);
}

/* Starts on all that a routed task needs for its first round. A whole warp calls it. */
DEVICE void prefetch_task(const Schedule &s, int matrix, const Task &task) {
    if (!task.count) return;
    const device_matrix &w = s.args.matrices[matrix];
    const int expert = expert_at(task.pairs[0]), lane = lane_index();
    warp_prefetch(strip_data(w, expert, task.first_strip),
                  min(task.end_strip - task.first_strip, s.jobs[matrix].round_strips) * w.strip_bytes);
    if (lane * 8 < w.diagonals) prefetch_line((const uint2 *)w.gamma + (expert * w.diagonals + lane * 8));
    if (matrix != W_DOWN || lane * 32 >= w.n) return;
    UNROLL for (const f16 *vectors : {s.args.matrices[W_GATE].sv, s.args.matrices[W_UP].sv, w.su})
        prefetch_line(vectors + (expert * w.n + lane * 32));
}

/* Two warps start on what comes after a routed task: the next one, and the end of the block's last dense
 * strips. Taking more of those, or sooner, slows the experts. */
DEVICE void prefetch_after(const Schedule &s, int index, int next) {
    constexpr int DENSE_BYTES = 48 << 10;
    if (warp_index() == WARPS - 1 && next < MAX_TASKS)
        prefetch_task(s, next < UP_TASKS ? up_matrix(s) : W_DOWN, shared().tasks[next]);
    if (warp_index() == WARPS - 2 && index == UP_TASKS) prefetch_share(s, DenseShare(s, W_NEXT), DENSE_BYTES);
}

/* The block's tasks: those on gate or up, and then those on down. */
template <class Codec, bool MANY> DEVICE void expert_gemvs(const Schedule &s) {
    const Task *const tasks = shared().tasks;
    const bool routed = block_index(s) < s.up_blocks;
    auto first_from = [&](int index) { return index < UP_TASKS && !tasks[index].count ? UP_TASKS : index; };
    NO_UNROLL for (int index = first_from(0), strip = -1; index < MAX_TASKS && tasks[index].count;) {
        const Task &task = tasks[index];
        const bool begins = strip < 0;
        const int matrix = !routed ? W_SHARED_DOWN : index < UP_TASKS ? up_matrix(s) : W_DOWN;
        const int expert = routed ? expert_at(task.pairs[0]) : 0;
        const Run run(s, matrix, MANY ? task.count : 1, begins ? task.first_strip : strip, task.end_strip);
        Worker<Codec> worker(run, expert);
        worker.fetch();
        const Result<Codec> result(run, expert, [&](int input) { return task.pairs[input]; });
        if (begins) make_inputs<MANY>(s, matrix, task, expert);
        cp_async_wait<0>();
        __syncthreads();

        const int next = first_from(index + 1);
        if (begins && routed) prefetch_after(s, index, next);
        worker.multiply();
        result.post(run);
        strip = run.first_strip + run.strips;
        if (strip == task.end_strip) strip = -1, index = next;
    }
}

} // namespace
