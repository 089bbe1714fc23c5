/* How the persistent kernel makes its dense GEMVs' inputs. One block takes each row, as in the separate
 * kernels of the same names, and posts what it makes. It does all that it can before it waits. */
#pragma once

#include "backend/cuda/persistent/routing.cuh"

namespace {

constexpr int SLICE_WARPS = SLICE_THREADS / WARP;
constexpr int ADD_NORM_BUFFERS = 1 + 2 * MAX_JOBS; /* for the dense term, the next inputs, and their su */

/* The pool's first buffers, with a piece for half of the threads. */
DEVICE uint4 *staging(int index) {
    return pool() + index * SLICE_THREADS;
}

DEVICE void output_gate(const Schedule &s, int row) {
    OutputGate heads(s.args.gate, row, threadIdx.x);
    heads.gates.keep_matrices(s.args.gate.gates.m);
    const matmul_input to = input_of(s, W_OUT);
    InputRotation rotate(Rotation(to.n, threadIdx.x, THREADS), to, true, threadIdx.x, THREADS);
    rotate.keep_matrices(to.n);
    const uint4 su = rotate.signs(0);
    uint4 *const destination = rotate.destination(row);

    /* DeltaNet's posted gates come well before its heads. A mixer posts those only once the last launch has
     * ended, so they also show that this launch's mailbox is clear. */
    const output_gate_args &a = s.args.gate;
    Piece x = {};
    if (!s.args.posted) pdl_wait(), x = heads.load_heads();
    Piece factors = {{1, 1, 1, 1, 1, 1, 1, 1}};
    if (a.gates.m) {
        heads.gates.stage(staging(0), receive(heads.source));
        factors = heads.factors(staging(0));
    }
    if (s.args.posted) x = receive_piece(a.mixer_out + row * a.width, a.width, threadIdx.x);
    x = heads.normalised(x);
    x *= factors;
    x = rotate.with_signs(x, su);
    shared().row_scale.publish(x.absmax());
    __syncthreads();
    const float scale = shared().row_scale.apply(x, to, WARPS);
    rotate.stage(staging(2), x);
    __syncthreads();
    post(destination, rotate.finish(staging(2)));
    if (threadIdx.x == 0) post(s.row_scales + Schedule::SCALES_OUT + row, scale);
    pdl_wait();
}

/* The routed experts' outputs for a row, which add_norm stages over the codebook. Each has two buffers: its
 * values, and its sv. The block's two halves take alternate experts, and those past top_k are zeros. */
struct RoutedTerms {
    const Schedule &s;
    const Unrotation &from;
    const int first_pair;
    const int half = warp_index() / SLICE_WARPS;

    DEVICE uint4 *buffer(int index) const {
        return (uint4 *)shared_memory() + index * SLICE_THREADS;
    }
    DEVICE void prepare(const uint4 **sources) const {
        const matmul_output down = output_of(s, W_DOWN);
        NO_UNROLL for (int i = half; i < MAX_TOP_K; i += 2) {
            const bool present = i < s.args.top_k && from.piece * PIECE < down.m;
            const uint4 *const sv = (const uint4 *)down.sv +
                                    (present ? expert_at(first_pair + i) * (down.m / PIECE) + from.piece : 0);
            cp_async(&buffer(2 * i + 1)[from.piece], sv, present);
        }
        cp_async_commit();
        const uint4 *const first = Unrotation(down, from.piece, SLICE_THREADS).source(first_pair + half);
        UNROLL for (int i = 0; i < MAX_TOP_K / 2; i++) {
            sources[i] = first && 2 * i + half < s.args.top_k ? first + 2 * i * (down.m / PIECE) : nullptr;
        }
    }
    DEVICE void stage(const uint4 *fetched) const {
        UNROLL for (int i = 0; i < MAX_TOP_K / 2; i++) from.stage(buffer(2 * (2 * i + half)), fetched[i]);
        cp_async_wait<0>();
    }
    /* Two at a time, so that their `mma` overlap. */
    DEVICE void add_to(Piece &x) const {
        NO_UNROLL for (int first = 0; first < s.args.top_k; first += 2) {
            UNROLL for (int i = first; i < first + 2; i++) {
                x.add(from.finish_rotated(buffer(2 * i), buffer(2 * i + 1)[from.piece]),
                      shared().weights[1 + i]);
            }
        }
    }
};

/* One warp finds what add_norm multiplies each term by: its gate, its row scale and its matrix's gain. Lane 0
 * has the dense term, which is the mixer or the shared expert, and the next lanes have the routed ones. */
DEVICE void weigh_terms(const Schedule &s, int row, bool after_experts) {
    const persistent_args &a = s.args;
    const int lane = lane_index(), first_pair = row * a.top_k;
    const device_matrix &dense = a.matrices[after_experts ? W_SHARED_DOWN : W_OUT];
    const bool present = lane ? after_experts && lane <= a.top_k : dense.m > 0,
               gated = after_experts && lane == 0 && present;
    float gate = 1;
    if (after_experts)
        gate = __shfl_up_sync(
            ALL_LANES, top_k_softmax(shared().topk_keys[first_pair + min(lane, a.top_k - 1)], a.top_k), 1);
    const int index = lane ? Schedule::SCALES_ROUTED + first_pair + lane - 1
                           : row + (after_experts ? Schedule::SCALES_SHARED : Schedule::SCALES_OUT);
    uint4 fetched[2];
    receive(fetched,
            {present ? s.row_scales + index : nullptr, gated ? logits_of(s, row) + a.experts / 4 : nullptr});
    if (gated) gate = sigmoid(float_from_bits(word_of(fetched[1], a.experts % 4)));
    const float gain = lane ? a.matrices[W_DOWN].gain : dense.gain;
    if (lane <= MAX_TOP_K)
        shared().weights[lane] = present ? gate * (float_from_bits(fetched[0].x) * gain) : 0;
}

/* Adds the mixer's output or the experts' to the residual, and makes the inputs of the next three matrices.
 * The block's second half only helps to receive. */
DEVICE void add_norm(const Schedule &s, int row, bool after_experts) {
    const persistent_args &a = s.args;
    const int piece = threadIdx.x % SLICE_THREADS, first_matrix = after_experts ? W_NEXT : W_ROUTER;
    const bool busy = warp_index() < SLICE_WARPS;
    matmul_output dense = output_of(s, after_experts ? W_SHARED_DOWN : W_OUT);
    dense.m = a.hidden;
    Unrotation from(dense, piece, SLICE_THREADS);
    from.keep_matrices(a.hidden);
    const RoutedTerms routed = {s, from, row * a.top_k};
    const uint4 *sources[1 + MAX_TOP_K / 2] = {busy ? from.source(row) : nullptr};
    if (after_experts) routed.prepare(sources + 1);
    if (warp_index() == WARPS - 1) weigh_terms(s, row, after_experts);

    const float *const weights = after_experts ? a.next_norm : a.mlp_norm;
    const matmul_input rotated = input_of(s, W_GATE);
    const InputRotation rotate(from, rotated, true, piece, SLICE_THREADS);
    auto stashed_su = [&](int i) { return &staging(1 + MAX_JOBS + i)[piece]; };
    Piece residual = {}, norm = {};
    uint4 sv = {};
    int places[MAX_JOBS] = {}; /* of the inputs in the mailbox: negated for a plain matrix, and 0 for none */
    if (busy) {
        residual =
            Piece::load((after_experts ? a.next_residual : a.residual) + row * a.hidden, a.hidden, piece);
        norm = Piece::load(weights, weights ? a.hidden : 0, piece);
        sv = from.signs(0);
        UNROLL for (int i = 0; i < MAX_JOBS; i++) {
            const f16 *const signs = a.matrices[first_matrix + i].su;
            const Job &job = s.jobs[first_matrix + i];
            const bool has_signs = signs && piece * PIECE < a.hidden;
            cp_async(stashed_su(i), has_signs ? (const uint4 *)signs + piece : (const uint4 *)a.residual,
                     has_signs);
            const int at = signs ? rotate.across_piece : gemv_order(piece);
            const int place = at < job.chunks * WARP
                                  ? (int)(job.in - (uint4 *)a.mailbox) + row * job.chunks * WARP + at
                                  : 0;
            places[i] = materialize(signs ? place : -place);
        }
    }
    cp_async_commit();
    uint4 fetched[COUNT_OF(sources)];
    receive(fetched, sources);
    if (busy) from.stage(staging(0), fetched[0]);
    if (after_experts) routed.stage(fetched + 1);
    __syncthreads();
    if (!busy) return idle_through<2>();

    Piece sum = from.finish_rotated(staging(0), sv);
    sum *= shared().weights[0];
    if (after_experts) routed.add_to(sum);
    sum.add(residual, 1);
    shared().squares.publish(sum);
    block_barrier();
    Piece x = sum;
    x *= shared().squares.inverse_rms(SLICE_WARPS, a.hidden, a.gate.eps);
    x *= norm;

    /* A plain matrix's input needs no staging. */
    uint4 *const mailbox = (uint4 *)a.mailbox;
    const uint4 halves = x.halves();
    UNROLL for (int place : places) post_if(place < 0, mailbox - place, halves);
    scheduling_barrier(); /* or the router would wait for the rotations */
    cp_async_wait<0>();
    UNROLL for (int i = 0; i < MAX_JOBS; i++)
        rotate.stage(staging(1 + i), rotate.with_signs(x, *stashed_su(i)));
    block_barrier();
    uint4 inputs[MAX_JOBS];
    UNROLL for (int i = 0; i < MAX_JOBS; i++) inputs[i] = rotate.finish(staging(1 + i));
    UNROLL for (int i = 0; i < MAX_JOBS; i++) post_if(places[i] > 0, mailbox + places[i], inputs[i]);
    sum.store(a.next_residual + materialize(row) * a.hidden, a.hidden, piece);
    if (after_experts || piece * PIECE >= a.hidden) return;
    UNROLL for (int h = 0; h < 2; h++) post((uint4 *)(s.normed + row * a.hidden) + piece * 2 + h, x.words(h));
}

} // namespace
