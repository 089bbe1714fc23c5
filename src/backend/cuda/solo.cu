/* A lone row's way from one mixer's heads to the next mixer's products, in one kernel.
 *
 * As ten kernels, this spends most of its time on starting them. Here each processor keeps one block, with
 * both tables, through five phases. In each, every block works out the input for its own strips, multiplies
 * them, and posts the results in a mailbox that starts as all ones. No arithmetic yields that pattern, so a
 * word is its own sign of arrival, and blocks need no barrier. While they wait, they decode.
 *
 * A unit is a chunk of 16 rows, and so a segment: sums have the order that matmul.cuh gives them. */
#include "backend/cuda/between.cuh"
#include "backend/cuda/solo_plan.cuh"

namespace {

constexpr uint32_t NOT_POSTED = ~0U;
constexpr int PATIENCE = 1 << 24; /* looks at the mailbox, some seconds' worth, before the kernel gives up */

using Routed = LatticeAt<TABLE_BYTES>;

/* A block's part in one phase. */
struct Task {
    const uint4 *data;
    const uint2 *gamma;
    const float *scale;
    uint32_t *out;
    int matrix, choice, first, units; /* `first` counts 16 rows */
    int codec, chunk_bits;
};

using Relay = uint4[SLICE_THREADS];

struct Shared {
    uint8_t spine_table[TABLE_BYTES];
    Relay lattice_table[TABLE_BYTES / sizeof(Relay)], scratch[2]; /* in the last phase, all hold the terms */
    Relay operand[2], stream[2];
    float2 partials[MAX_UNITS][8];
    SquareSums squares;
    Task tasks[PHASES];
    int chosen[MAX_TERMS]; /* of each term: the shared expert, then the routed ones */
    float weights[MAX_TERMS];
    Plan plan;
};

DEVICE Shared &shared() {
    return *(Shared *)shared_memory();
}

/* ---- The mailbox ---- */

/* Waits for `count` pieces that lie `stride` apart. Others, and all if `first` is NULL, are zeros. */
template <int MOST> DEVICE void receive(uint4 (&pieces)[MOST], const uint4 *first, int stride, int count) {
    auto missing = [&](int i) {
        return max(max(pieces[i].x, pieces[i].y), max(pieces[i].z, pieces[i].w)) == NOT_POSTED;
    };
    UNROLL for (int i = 0; i < MOST; i++) pieces[i] =
        first && i < count ? load_live(first + i * stride) : uint4{};
    ROLLED for (int looks = 0;; looks++) {
        bool waiting = false;
        UNROLL for (int i = 0; i < MOST; i++) waiting |= missing(i);
        if (!__ballot_sync(ALL_LANES, waiting)) return;
        if (looks == PATIENCE) __trap();
        let_others_run();
        UNROLL for (int i = 0; i < MOST; i++) {
            if (missing(i)) pieces[i] = load_live(first + i * stride);
        }
    }
}

DEVICE product posted(int matrix) {
    const Plan &plan = shared().plan;
    return {plan.shares[matrix].out, plan.args.matrices[matrix].sv, plan.args.matrices[matrix].m};
}

/* ---- Units ---- */

/* Finds the block's strips. Those of the experts are in expert 0 for now. */
DEVICE Task assign(const Plan &plan, int phase) {
    ROLLED for (int matrix = first_matrix(phase); matrix < first_matrix(phase + 1); matrix++) {
        const device_matrix &w = plan.args.matrices[matrix];
        const Share &share = plan.shares[matrix];
        const int block = blockIdx.x - share.first_block, choice = block / share.blocks;
        if (block < 0 || choice >= share.copies) continue;
        const int first = block % share.blocks * share.quota, high = strip_rows(w.codec) / TILE;
        const int chunk_bits = count_bits(w.width / CHUNK - 1);
        return {(const uint4 *)strip_data(w, 0, first / high),
                (const uint2 *)w.gamma + first,
                w.scale,
                (uint32_t *)share.out + choice * (w.m / 2),
                matrix,
                choice,
                first,
                max(min(share.quota, w.strips * high - first), 0) << chunk_bits,
                w.codec,
                chunk_bits};
    }
    return {};
}

DEVICE void prefetch_weights(const Task &task) {
    const int unit_bytes = task.codec == CODEC_PLAIN   ? Plain::CHUNK_BYTES
                           : task.codec == CODEC_SPINE ? Spine::CHUNK_BYTES
                                                       : Routed::CHUNK_BYTES / 2;
    if (task.units) prefetch(task.data, task.units * unit_bytes);
}

/* A unit on its way from memory. Two neighbouring warps share a chunk of the experts' code, a pair of rows
 * each. */
struct Unit {
    uint4 words[4]; /* none of plain weights, which are loaded when they are used */
    uint2 gammas;

    DEVICE Unit(const Task &task, int unit, bool wanted = true) {
        const bool paired = task.codec == CODEC_LATTICE;
        const int lane = lane_index(), loads = !wanted || unit >= task.units ? 0
                                               : paired                      ? 3
                                               : task.codec == CODEC_SPINE   ? 4
                                                                             : 0;
        const uint4 *from = task.data + (unsigned)((unit >> paired) * loads * WARP + lane);
        UNROLL for (int i = 0; i < 4; i++) words[i] = i < loads ? __ldg(from + i * WARP) : uint4{};
        const int strip = unit >> 1 >> task.chunk_bits, chunk = (unit >> 1) - (strip << task.chunk_bits);
        gammas = loads == 3 ? __ldg(task.gamma + (strip * 2 + chunk * (CHUNK / TILE) + lane / 16 + lane % 4))
                            : uint2{};
    }

    /* Two of its quads. */
    template <int FIRST> DEVICE void decode(const Task &task, int unit, Fragment (&f)[2]) const {
        auto with = [&](auto codec, const auto &raw, int pair) {
            UNROLL for (int q = 0; q < 2; q++) f[q] = codec.decode(nullptr, raw, FIRST + q, pair);
        };
        if (task.codec == CODEC_SPINE) {
            with(Spine(), Spine::Raw{{words[0], words[1], words[2], words[3]}}, 0);
        } else if (task.codec == CODEC_LATTICE) {
            const Routed::Raw raw = {{{words[0], words[1], words[2]}}, {gammas.x, gammas.y}};
            unit % 2 ? with(Routed(), raw, 1) : with(Routed(), raw, 0);
        } else {
            Plain::Raw raw;
            const Cursor at = {task.data + unit * (Plain::CHUNK_BYTES / 16) + lane_index(), nullptr};
            UNROLL for (int q = 0; q < 2; q++) Plain::fetch(raw, at, FIRST + q);
            with(Plain(), raw, 0);
        }
    }
};

/* Which of the task's sums a unit makes: they go by 16 rows, then by chunk. */
DEVICE int sum_index(const Task &task, int unit) {
    const int in_strip = (2 << task.chunk_bits) - 1;
    if (task.codec != CODEC_LATTICE) return unit;
    return (unit & ~in_strip) + (unit % 2 << task.chunk_bits) + (unit & in_strip) / 2;
}

DEVICE void multiply(float (&sum)[4], const Fragment (&f)[2], const uint4 *input) {
    UNROLL for (int i = 0; i < 4; i++) {
        const uint4 b = input[i * 4];
        mma(sum, f[i / 2].operand(i % 2 * 2), b.x, b.y);
        mma(sum, f[i / 2].operand(i % 2 * 2 + 1), b.z, b.w);
    }
}

/* A thread adds up the segments of two rows. */
DEVICE void post(const Task &task, float scale) {
    const int strip = threadIdx.x / 8, g = threadIdx.x % 8, segments = 1 << task.chunk_bits;
    if (strip * segments >= task.units) return;
    const int m = shared().plan.args.matrices[task.matrix].m, first = task.first + strip;
    const int row =
        task.codec == CODEC_LATTICE ? first / 2 * 2 * TILE + g * 4 + first % 2 * 2 : first * TILE + g * 2;
    float2 sum = {};
    UNROLL for (int s = 0; s < MAX_SEGMENTS; s++) {
        const float2 x = shared().partials[strip * segments + (s < segments ? s : 0)][g];
        if (s < segments) sum = {sum.x + x.x, sum.y + x.y};
    }
    if (row >= m) return;
    if (task.codec == CODEC_PLAIN) {
        store_live(task.out + row, float_to_bits(sum.x * scale));
        store_live(task.out + row + 1, float_to_bits(sum.y * scale));
    } else {
        store_live(task.out + stored_piece(row / 8, run_bits(m)) * 4 + row % 8 / 2,
                   pair_from_floats(sum.x * scale, sum.y * scale));
    }
}

/* ---- Inputs. A warp is `busy` if it holds some of a vector ---- */

DEVICE operand operand_of(const Task &task) {
    const device_matrix &w = shared().plan.args.matrices[task.matrix];
    return {nullptr, w.su, w.n, w.width, false};
}

DEVICE void store_operand(const Inlet &inlet, bool busy, uint4 *relay, const Piece &x, uint4 su) {
    if (busy) inlet.stage(relay, x, su);
    __syncthreads();
    if (busy) shared().operand[0][inlet.spread] = inlet.finish(relay);
}

DEVICE void gate(const Task &task) {
    Shared &s = shared();
    const solo_args &a = s.plan.args;
    const Gate heads(a.gate, 0, threadIdx.x);
    const Inlet inlet(a.gate.target, threadIdx.x);
    const uint4 su = inlet.signs(0);
    await_previous_kernel();

    if (threadIdx.x < SLICE_THREADS) park(s.stream[0], a.stream, a.hidden);
    if (task.units) store_operand(inlet, true, s.scratch[0], heads.apply(s.operand[0]), su);
    ROLLED for (int i = blockIdx.x * THREADS + threadIdx.x; i < MAILBOX_BYTES / 16;
                i += gridDim.x * THREADS) {
        ((uint4 *)a.next_mailbox)[i] = {NOT_POSTED, NOT_POSTED, NOT_POSTED, NOT_POSTED};
    }
}

/* The stream so far, normalised. Its sums of squares must be up to date. */
DEVICE Piece normalised(const Piece &norm) {
    const solo_args &a = shared().plan.args;
    Piece x = parked(shared().stream[0]);
    x *= shared().squares.factor(SLICE_THREADS / WARP, a.hidden, a.gate.eps);
    x *= norm;
    return x;
}

/* Adds the last phase's results to the stream, as `enter` does. The block's halves take turns at staging
 * them. */
DEVICE void enter(const Task &task, bool after_experts) {
    Shared &s = shared();
    const solo_args &a = s.plan.args;
    const int half = warp_index() / (SLICE_THREADS / WARP), piece = threadIdx.x % SLICE_THREADS;
    const int terms = after_experts ? 1 + a.active : 1;
    const product first = posted(after_experts ? SOLO_SHARED_DOWN : SOLO_OUT);
    const Unrotation from(first, piece, SLICE_THREADS);
    Relay *const relays =
        after_experts ? s.lattice_table : s.scratch; /* each term's values, then its signs */
    ROLLED for (int t = half; t < terms; t += 2) {
        const uint4 *sv = (const uint4 *)(t ? a.matrices[SOLO_DOWN].sv + s.chosen[t] * first.m : first.sv);
        copy_async(&relays[2 * t + 1][piece], sv + (piece * PIECE < first.m ? piece : 0),
                   piece * PIECE < first.m);
    }
    copy_commit();

    uint4 fetched[CEIL_DIV(MAX_TERMS, 2)];
    receive(fetched, from.source(half), 2 * first.m / PIECE, (terms + 1 - half) / 2);
    UNROLL for (int i = 0; i < (int)COUNT_OF(fetched); i++) {
        if (2 * i + half < terms) from.stage(relays[2 * (2 * i + half)], fetched[i]);
    }
    const operand to = operand_of(task);
    const Inlet inlet(to, piece, SLICE_THREADS);
    const uint4 su = inlet.signs(0);
    const Piece norm = Piece::load(after_experts ? a.next_norm : a.mlp_norm, half ? 0 : a.hidden, piece);
    copy_wait<0>();
    __syncthreads();

    Piece x = {};
    if (half == 0) {
        UNROLL_BY(2) for (int t = 0; t < terms; t++) {
            x.add(from.finish_rotated(relays[2 * t], relays[2 * t + 1][piece]),
                  after_experts ? s.weights[t] : 1.0F);
        }
        x.add(parked(s.stream[0]), 1);
        x.store((float *)s.stream, SLICE_THREADS * PIECE, piece);
        if (after_experts && blockIdx.x == 0) x.store(a.next_stream, a.hidden, piece);
        s.squares.leave(x);
    }
    __syncthreads();
    if (half == 0) x = normalised(norm);
    store_operand(inlet, half == 0, s.operand[1], x, su);
}

/* One warp chooses the experts, and points the next two tasks at theirs. */
DEVICE void route() {
    Shared &s = shared();
    const solo_args &a = s.plan.args;
    const int lane = lane_index(), quads = a.matrices[SOLO_ROUTER].m / 4;
    const uint4 *mail = (const uint4 *)s.plan.shares[SOLO_ROUTER].out;
    uint4 fetched[3]; /* the lane's logits, and after the last lane's, the shared expert's */
    receive(fetched, mail + lane * 2, 1, quads - lane * 2);
    Piece logits[1];
    UNROLL for (int i = 0; i < PIECE; i++) logits[0].v[i] = float_from_bits(word_of(fetched[i / 4], i % 4));
    const Choice choice = choose(logits, a.experts, a.active);
    if (lane < a.active) s.chosen[1 + lane] = choice.expert, s.weights[1 + lane] = choice.weight;
    if (lane == a.experts / PIECE - 1) s.weights[0] = sigmoid(float_from_bits(fetched[2].x));
    __syncwarp();

    Task &task = s.tasks[PHASE_EXPERTS + lane % 2];
    if (lane >= 2 || task.codec != CODEC_LATTICE) return;
    const device_matrix &w = a.matrices[task.matrix];
    const int expert = s.chosen[1 + task.choice];
    task.data += (size_t)expert * (w.strips * w.strip_bytes / 16);
    task.gamma += expert * w.diagonals;
    task.scale += expert;
}

/* Fetches the task's first unit as soon as the routing is known, and makes its input meanwhile. */
DEVICE void enter_expert(const Task &task, Unit &unit) {
    Shared &s = shared();
    const bool busy = warp_index() < SLICE_THREADS / WARP;
    const operand to = operand_of(task);
    const Inlet inlet(to, threadIdx.x, SLICE_THREADS);
    Piece x = Piece::load(s.plan.args.mlp_norm, s.plan.args.hidden, threadIdx.x);
    if (busy) x = normalised(x);
    if (warp_index() == WARPS - 1) route();
    __syncthreads();

    const uint4 su = inlet.signs(task.units ? s.chosen[1 + task.choice] : 0);
    unit = Unit(task, warp_index());
    prefetch_weights(task);
    prefetch_weights(s.tasks[PHASE_DOWN]);
    store_operand(inlet, busy, s.operand[1], x, su);
}

DEVICE void activate(const Task &task) {
    Shared &s = shared();
    const bool routed = task.matrix == SOLO_DOWN;
    const int expert = routed ? s.chosen[1 + task.choice] : 0, piece = threadIdx.x;
    const product gates = posted(routed ? SOLO_GATE : SOLO_SHARED_GATE),
                  ups = posted(routed ? SOLO_UP : SOLO_SHARED_UP);
    const operand to = operand_of(task);
    const bool busy = warp_index() * CHUNK < to.width;
    const Unrotation from(gates, piece, SLICE_THREADS);
    const Inlet inlet(to, piece, SLICE_THREADS);
    const uint4 gate_sv = from.signs(expert), up_sv = load_halves(ups.sv, expert, ups.m, piece),
                su = inlet.signs(expert);
    if (busy) {
        uint4 fetched[2];
        receive(fetched, from.source(task.choice),
                (int)((const uint4 *)ups.values - (const uint4 *)gates.values), 2);
        UNROLL for (int i = 0; i < 2; i++) from.stage(s.scratch[i], fetched[i]);
    }
    __syncthreads();
    Piece x = {};
    if (busy)
        x = activation(from.finish_rotated(s.scratch[0], gate_sv), from.finish_rotated(s.scratch[1], up_sv));
    store_operand(inlet, busy, s.operand[1], x, su);
}

/* ---- The kernel ---- */

/* While the mixer runs: the plan and the tables go to shared memory, and what else is known comes to L2. */
DEVICE void settle_in(const Plan &plan) {
    Shared &s = shared();
    if (threadIdx.x < sizeof plan / 8)
        ((uint64_t *)&s.plan)[threadIdx.x] = ((const uint64_t *)&plan)[threadIdx.x];
    if (threadIdx.x < TABLE_THREADS) Spine::fill_table(plan.args.matrices[SOLO_OUT]);
    __syncthreads();
    if (threadIdx.x < PHASES) s.tasks[threadIdx.x] = assign(s.plan, threadIdx.x);
    __syncthreads();

    const solo_args &a = s.plan.args;
    ROLLED for (const Task &task : s.tasks) {
        if (task.codec != CODEC_LATTICE) prefetch_weights(task);
    }
    if (threadIdx.x < TABLE_THREADS) Routed::fill_table(a.matrices[SOLO_GATE]);
    copy_commit();
    const device_matrix &w = a.matrices[blockIdx.x % SOLO_MATRICES];
    const bool stack = w.codec == CODEC_LATTICE, needed_at_once = stack && &w != a.matrices + SOLO_DOWN;
    const int share = needed_at_once ? CEIL_DIV(a.experts, (int)gridDim.x / SOLO_MATRICES) : 1;
    const int first = blockIdx.x / SOLO_MATRICES * share,
              count = min(share, (needed_at_once ? a.experts : 1) - first);
    if (w.su && count > 0) prefetch(w.su + first * w.n, count * w.n * sizeof(f16));
    if (w.su && count > 0 && !stack) prefetch(w.sv, w.m * sizeof(f16));
    if (blockIdx.x < 2) prefetch(blockIdx.x ? a.mlp_norm : a.next_norm, a.hidden * sizeof(float));
}

/* A quarter of the registers is left for the next mixer, which starts early. */
__global__ void __maxnreg__(96) solo(ARGUMENTS(Plan) plan) {
    Shared &s = shared();
    settle_in(plan);
    const int warp = warp_index();
    Unit coming(s.tasks[PHASE_OUT], warp);

    ROLLED for (int phase = 0; phase < PHASES; phase++) {
        const Task &task = s.tasks[phase];
        if (phase == PHASE_EXPERTS) enter_expert(task, coming);
        if (phase == PHASE_DOWN) admit_next_kernel();
        const float scale = task.units ? __ldg(task.scale) : 0.0F;

        ROLLED for (int unit = warp; unit == warp || unit < task.units; unit += WARPS) {
            const Unit current = coming;
            const bool exists = unit < task.units;
            Fragment f[2];
            if (exists) current.decode<0>(task, unit, f);
            if (unit == warp) {
                if (phase == PHASE_OUT) gate(task);
                if (phase == PHASE_ROUTER || phase == PHASE_NEXT) enter(task, phase == PHASE_NEXT);
                if (phase == PHASE_DOWN && task.units) activate(task);
                __syncthreads();
            }
            const bool last = unit + WARPS >= task.units,
                       moves_on = phase + 1 < PHASES && phase + 1 != PHASE_EXPERTS;
            coming = Unit(s.tasks[phase + (last && moves_on)], last ? warp : unit + WARPS, !last || moves_on);
            if (!exists) break;

            const int index = sum_index(task, unit), chunk = index & ((1 << task.chunk_bits) - 1);
            const uint4 *input = s.operand[0] + chunk * WARP + lane_index() % 4;
            float sum[4] = {};
            multiply(sum, f, input);
            current.decode<2>(task, unit, f);
            multiply(sum, f, input + WARP / 2);
            if (lane_index() % 4 == 0) s.partials[index][lane_index() / 4] = {sum[0], sum[2]};
        }
        __syncthreads();
        post(task, scale);
    }
}

} // namespace

bool launch_solo(const device_queue *q, const solo_args *a) {
    Plan plan = {*a, {}};
    if ((int)sizeof(Shared) > q->shared_limit || !plan.suits(q->processors) || !plan.share_out(q->processors))
        return false;
    launch<solo>(q, q->processors, THREADS, sizeof(Shared), plan);
    return true;
}
