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
struct alignas(16) Task {
    int units, codec, chunk_bits, matrix;
    const uint4 *data;
    const uint2 *gamma;
    const float *scale;
    uint32_t *out;
    const f16 *su;
    int n, m, choice, first; /* the last counts 16 rows */
};

/* A warp's first unit in a task. The task's sums go by 16 rows, then by chunk. */
struct alignas(8) Place {
    uint16_t data, gamma, chunk, sum;
};

using Relay = uint4[SLICE_THREADS];

struct Shared {
    uint8_t spine_table[TABLE_BYTES];
    Relay lattice_table[TABLE_BYTES / sizeof(Relay)], scratch[2]; /* in the last phase, all hold the terms */
    Relay operand[2], stream[2];
    alignas(16) float2 partials[8][MAX_UNITS + 2]; /* by pair of rows */
    SquareSums squares;
    Task tasks[PHASES];
    Place places[PHASES][WARPS];
    float scales[PHASES];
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

/* Gives the block its strips of a matrix, if it has any. Those of the experts are in expert 0 for now. */
DEVICE void assign(int matrix) {
    const device_matrix &w = shared().plan.args.matrices[matrix];
    const Share &share = shared().plan.shares[matrix];
    const int block = blockIdx.x - share.first_block, choice = block / share.blocks;
    if (block < 0 || choice >= share.copies) return;
    const int first = (block - choice * share.blocks) * share.quota, paired = w.codec == CODEC_LATTICE;
    const int chunk_bits = count_bits(w.width / CHUNK - 1);
    shared().tasks[phase_of(matrix)] = {
        max(min(share.quota, (w.strips << paired) - first), 0) << chunk_bits,
        w.codec,
        chunk_bits,
        matrix,
        (const uint4 *)strip_data(w, 0, first >> paired),
        (const uint2 *)w.gamma + first,
        w.scale,
        (uint32_t *)share.out + choice * (w.m / 2),
        w.su,
        w.n,
        w.m,
        choice,
        first,
    };
}

SHARED_INLINE int unit_bytes(int codec) {
    return codec == CODEC_PLAIN   ? Plain::CHUNK_BYTES
           : codec == CODEC_SPINE ? Spine::CHUNK_BYTES
                                  : Routed::CHUNK_BYTES / 2;
}

DEVICE void prefetch_weights(const Task &task) {
    if (task.units) warp_prefetch(task.data, task.units * unit_bytes(task.codec));
}

/* Where the lane's share of its warp's first unit lies. */
DEVICE Cursor first_unit(const Task &task, const Place &place) {
    const int lane = lane_index();
    return {task.data + (unsigned)(place.data + lane),
            task.gamma + (unsigned)(place.gamma + lane / 16 + lane % 4)};
}

/* Two neighbouring warps share a chunk of the experts' code, a pair of rows each. */
DEVICE Place place_of(const Task &task, int warp) {
    const int paired = task.codec == CODEC_LATTICE, whole = warp >> paired;
    const int strip = whole >> task.chunk_bits, chunk = whole - (strip << task.chunk_bits);
    return {(uint16_t)(whole * (unit_bytes(task.codec) << paired) / 16),
            (uint16_t)(strip * 2 + chunk * (CHUNK / TILE)), (uint16_t)chunk,
            (uint16_t)(paired ? ((strip * 2 + warp % 2) << task.chunk_bits) + chunk : warp)};
}

/* A unit of either code, on its way from memory. Plain weights are loaded when they are used. */
struct Unit {
    uint4 words[4];
    uint2 gammas;

    DEVICE Unit(int codec, const Cursor &at, bool exists) {
        const int loads = !exists ? 0 : codec == CODEC_LATTICE ? 3 : codec == CODEC_SPINE ? 4 : 0;
        UNROLL for (int i = 0; i < 4; i++) words[i] = i < loads ? __ldg(at.data + i * WARP) : uint4{};
        gammas = loads == 3 ? __ldg(at.gamma) : uint2{};
    }
    DEVICE static Unit first(int phase, int warp, bool wanted = true) {
        const Task &task = shared().tasks[phase];
        return Unit(task.codec, first_unit(task, shared().places[phase][warp]), wanted && warp < task.units);
    }
};

template <codec_kind KIND, int PAIR = 0> struct Decoder {
    static constexpr codec_kind CODEC = KIND;

    /* Two of a unit's quads. */
    DEVICE static void decode(const Unit &unit, const Cursor &at, int first, Fragment (&f)[2]) {
        const auto &[a, b, c, d] = unit.words;
        UNROLL for (int q = first; q < first + 2; q++) {
            Plain::Raw plain;
            if (CODEC == CODEC_PLAIN) Plain::fetch(plain, at, q);
            f[q % 2] = CODEC == CODEC_PLAIN ? Plain::decode(nullptr, plain, q, 0)
                       : CODEC == CODEC_SPINE
                           ? Spine::decode(nullptr, {{a, b, c, d}}, q, 0)
                           : Routed::decode(nullptr, {{{a, b, c}}, {unit.gammas.x, unit.gammas.y}}, q, PAIR);
        }
    }
    /* To the warp's next unit. */
    DEVICE static void advance(Cursor &at, int chunk_bits) {
        at.data += WARPS * unit_bytes(CODEC) / 16;
        at.gamma += WARPS >> chunk_bits;
    }
};

template <class Body> DEVICE void with_decoder(const Task &task, int warp, Body body) {
    if (warp >= task.units) return;
    if (task.codec == CODEC_SPINE) return body(Decoder<CODEC_SPINE>());
    if (task.codec == CODEC_PLAIN) return body(Decoder<CODEC_PLAIN>());
    warp % 2 ? body(Decoder<CODEC_LATTICE, 1>()) : body(Decoder<CODEC_LATTICE, 0>());
}

DEVICE void multiply_half(float (&sum)[4], const Fragment (&f)[2], const uint4 *input) {
    UNROLL for (int i = 0; i < 4; i++) {
        const uint4 b = input[i * 4];
        mma(sum, f[i / 2].operand(i % 2 * 2), b.x, b.y);
        mma(sum, f[i / 2].operand(i % 2 * 2 + 1), b.z, b.w);
    }
}

/* Takes the warp's units in turn. The first half of the first is in `f`. */
template <class Decoder>
DEVICE void multiply(const Task &task, Place place, int warp, Unit unit, Fragment (&f)[2]) {
    Cursor at = first_unit(task, place);
    const uint4 *input = shared().operand[0] + place.chunk * WARP + lane_index() % 4;
    float2 *partial = &shared().partials[lane_index() / 4][place.sum];
    ROLLED for (int left = task.units - warp - WARPS;; left -= WARPS, partial += WARPS) {
        Cursor next = at;
        Decoder::advance(next, task.chunk_bits);
        const Unit coming(Decoder::CODEC, next, left > 0);
        float sum[4] = {};
        multiply_half(sum, f, input);
        Decoder::decode(unit, at, 2, f);
        multiply_half(sum, f, input + WARP / 2);
        if (lane_index() % 4 == 0) *partial = {sum[0], sum[2]};
        if (left <= 0) return;
        Decoder::decode(unit = coming, at = next, 0, f);
    }
}

/* A thread adds up the segments of two rows, once the block has made them. */
DEVICE void post(const Task &task, int warp) {
    if (warp * 4 << task.chunk_bits >= task.units) return __syncthreads();
    const int strip = threadIdx.x / 8, g = threadIdx.x % 8, first = task.first + strip,
              segments = 1 << task.chunk_bits;
    const bool plain = task.codec == CODEC_PLAIN;
    const float2 *partials = shared().partials[g] + strip * segments;
    uint32_t *out = nullptr;
    if (strip * segments < task.units) {
        const int row =
            task.codec == CODEC_LATTICE ? (first & ~1) * TILE + g * 4 + first % 2 * 2 : first * TILE + g * 2;
        const int word = plain ? row : stored_piece(row >> 3, run_bits(task.m)) * 4 + (row & 7) / 2;
        if (row < task.m) out = task.out + word;
    }
    out = settled(out);
    __syncthreads();
    if (!out) return;

    float2 sum = {};
    UNROLL for (int s = 0; s < MAX_SEGMENTS; s++) {
        if (s < segments) sum = {sum.x + partials[s].x, sum.y + partials[s].y};
    }
    const float scale = shared().scales[&task - shared().tasks];
    store_live(out, plain ? float_to_bits(sum.x * scale) : pair_from_floats(sum.x * scale, sum.y * scale));
    if (plain) store_live(out + 1, float_to_bits(sum.y * scale));
}

/* ---- Inputs. A warp is `busy` if it holds some of a vector ---- */

DEVICE operand operand_of(const Task &task) {
    return {nullptr, task.su, task.n, CHUNK << task.chunk_bits, false};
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
    const operand to = operand_of(task);
    const Inlet inlet(to, threadIdx.x);
    const uint4 su = inlet.signs(0);
    await_previous_kernel();
    store_operand(inlet, true, s.scratch[0], heads.apply(s.operand[0]), su);
}

/* One warp of each block, once the last kernel that used it has ended. */
DEVICE void empty_next_mailbox() {
    const solo_args &a = shared().plan.args;
    ROLLED for (int i = blockIdx.x * WARP + lane_index(); i < MAILBOX_BYTES / 16; i += gridDim.x * WARP) {
        ((uint4 *)a.next_mailbox)[i] = {NOT_POSTED, NOT_POSTED, NOT_POSTED, NOT_POSTED};
    }
}

/* `squares` must be those of the stream `x`. */
DEVICE Piece normalised(Piece x, const Piece &norm) {
    const solo_args &a = shared().plan.args;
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
    if (half >= terms) {
        UNROLL for (int i = 0; i < 3; i++) __syncthreads();
        return;
    }
    const product first = posted(after_experts ? SOLO_SHARED_DOWN : SOLO_OUT);
    const Unrotation from(first, piece, SLICE_THREADS);
    Relay *const relays =
        after_experts ? s.lattice_table : s.scratch; /* each term's values, then its signs */
    if (half == 0) park(s.operand[0], after_experts ? a.next_norm : a.mlp_norm, a.hidden);
    if (!after_experts) park(s.stream[0], a.stream, a.hidden);
    ROLLED for (int t = half; t < terms; t += 2) {
        const uint4 *sv = (const uint4 *)(t ? a.matrices[SOLO_DOWN].sv + s.chosen[t] * first.m : first.sv);
        copy_async(&relays[2 * t + 1][piece], sv + (piece * PIECE < first.m ? piece : 0),
                   piece * PIECE < first.m);
    }
    copy_commit();
    const operand to = operand_of(task);
    const uint4 su = load_halves(half ? nullptr : to.su, 0, to.n, piece);

    if (after_experts) {
        uint4 fetched[CEIL_DIV(MAX_TERMS, 2)];
        receive(fetched, from.source(half), 2 * first.m / PIECE, (terms + 1 - half) / 2);
        UNROLL for (uint4 &x : fetched) x = from.pass_across(x);
        UNROLL for (int i = 0; i < (int)COUNT_OF(fetched); i++) {
            if (2 * i + half < terms) relays[2 * (2 * i + half)][from.across_slot] = fetched[i];
        }
    } else {
        uint4 fetched[1];
        receive(fetched, from.source(0), 0, 1);
        from.stage(relays[0], fetched[0]);
    }
    copy_wait<0>();
    __syncthreads();

    Piece x = {}, norm = {};
    if (half == 0) {
        UNROLL_BY(3) for (int t = 0; t < terms; t++) {
            x.add(from.finish_rotated(relays[2 * t], relays[2 * t + 1][piece]),
                  after_experts ? s.weights[t] : 1.0F);
        }
        x.add(parked(s.stream[0]), 1);
        s.squares.leave(x);
        norm = parked(s.operand[0]);
    }
    __syncthreads();
    const Inlet inlet(from, to, piece, SLICE_THREADS);
    store_operand(inlet, half == 0, s.operand[1], half ? x : normalised(x, norm), su);
    if (half == 0)
        x.store(after_experts ? a.next_stream : (float *)s.stream, after_experts && blockIdx.x ? 0 : a.hidden,
                piece);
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
    if (busy) x = normalised(parked(s.stream[0]), x);
    __syncthreads();

    const uint4 su = inlet.signs(s.chosen[1 + task.choice]);
    unit = Unit::first(PHASE_EXPERTS, warp_index());
    if (!busy && warp_index() >= WARPS - 2) prefetch_weights(s.tasks[PHASE_EXPERTS + warp_index() % 2]);
    store_operand(inlet, busy, s.operand[1], x, su);
}

DEVICE void activate(const Task &task) {
    Shared &s = shared();
    const int piece = threadIdx.x;
    if (warp_index() >> task.chunk_bits) {
        UNROLL for (int i = 0; i < 2; i++) __syncthreads();
        return;
    }
    const bool routed = task.matrix == SOLO_DOWN;
    const int expert = routed ? s.chosen[1 + task.choice] : 0;
    const product gates = posted(routed ? SOLO_GATE : SOLO_SHARED_GATE),
                  ups = posted(routed ? SOLO_UP : SOLO_SHARED_UP);
    const operand to = operand_of(task);
    const Unrotation from(gates, piece, SLICE_THREADS);
    const Inlet inlet(from, to, piece, SLICE_THREADS);
    const uint4 gate_sv = from.signs(expert), up_sv = load_halves(ups.sv, expert, ups.m, piece),
                su = inlet.signs(expert);
    uint4 fetched[2];
    receive(fetched, from.source(task.choice), (int)((const uint4 *)ups.values - (const uint4 *)gates.values),
            2);
    UNROLL for (int i = 0; i < 2; i++) from.stage(s.scratch[i], fetched[i]);
    __syncthreads();
    const Piece x =
        activation(from.finish_rotated(s.scratch[0], gate_sv), from.finish_rotated(s.scratch[1], up_sv));
    store_operand(inlet, true, s.operand[1], x, su);
}

/* ---- The kernel ---- */

/* While the mixer runs, the plan and the tables go to shared memory. */
DEVICE void settle_in(const Plan &plan) {
    Shared &s = shared();
    constexpr int LINE = 8; /* a warp for each line or two, since their first reads are slow */
    const int word = warp_index() * 2 * LINE + lane_index();
    static_assert(sizeof plan <= WARPS * 2 * LINE * 8);
    if (lane_index() < 2 * LINE && word < (int)sizeof plan / 8)
        ((uint64_t *)&s.plan)[word] = ((const uint64_t *)&plan)[word];
    if (threadIdx.x < PHASES) s.tasks[threadIdx.x] = {};
    __syncthreads();
    if (threadIdx.x < TABLE_THREADS) Spine::fill_table(s.plan.args.matrices[SOLO_OUT]);
    if (threadIdx.x < TABLE_THREADS) Routed::fill_table(s.plan.args.matrices[SOLO_GATE]);
    if (THREADS - 1 - threadIdx.x < SOLO_MATRICES) assign(THREADS - 1 - threadIdx.x);
    __syncthreads();
    const int warp = warp_index(), phase = lane_index();
    if (phase < PHASES) s.places[phase][warp] = place_of(s.tasks[phase], warp);
    __syncwarp();
}

/* One warp's chores in a phase. They bring into L2 what is needed soon, but never so that it delays what is
 * needed now. */
DEVICE void look_ahead(int phase) {
    Shared &s = shared();
    const solo_args &a = s.plan.args;
    if (phase == PHASE_OUT) {
        const device_matrix &w = a.matrices[blockIdx.x % SOLO_MATRICES];
        const bool stack = w.codec == CODEC_LATTICE, every_expert = stack && &w != a.matrices + SOLO_DOWN;
        const int share = every_expert ? CEIL_DIV(a.experts, (int)gridDim.x / SOLO_MATRICES) : 1;
        const int first = blockIdx.x / SOLO_MATRICES * share,
                  count = min(share, (every_expert ? a.experts : 1) - first);
        if (w.su && count > 0) warp_prefetch(w.su + first * w.n, count * w.n * sizeof(f16));
        if (w.su && count > 0 && !stack) warp_prefetch(w.sv, w.m * sizeof(f16));
        if (blockIdx.x < 2) warp_prefetch(blockIdx.x ? a.mlp_norm : a.next_norm, a.hidden * sizeof(float));
        if (blockIdx.x == 2) warp_prefetch(a.mailbox, MAILBOX_BYTES);
        prefetch_weights(s.tasks[PHASE_ROUTER]);
        if (s.tasks[PHASE_DOWN].codec == CODEC_SPINE) prefetch_weights(s.tasks[PHASE_DOWN]);
    } else if (phase == PHASE_ROUTER) {
        prefetch_weights(s.tasks[PHASE_NEXT]);
    } else if (phase == PHASE_NEXT) {
        const int bytes = a.next_out.strips * a.next_out.strip_bytes,
                  share = ROUND_UP(CEIL_DIV(bytes, (int)gridDim.x), 16);
        const int first = blockIdx.x * share;
        if (first < bytes) warp_prefetch(a.next_out.data + first, min(share, bytes - first));
    }
}

/* A quarter of the registers is left for the next mixer, which starts early. */
__global__ void __maxnreg__(96) solo(ARGUMENTS(Plan) plan) {
    Shared &s = shared();
    settle_in(plan);
    const int warp = warp_index();
    Unit unit = Unit::first(PHASE_OUT, warp);

    ROLLED for (int phase = 0; phase < PHASES; phase++) {
        const Task &task = s.tasks[phase];
        const bool routed =
            s.tasks[PHASE_EXPERTS].codec == CODEC_LATTICE; /* else the shared expert comes first */
        if (phase == (routed ? PHASE_EXPERTS : PHASE_NEXT) && warp == WARPS - 1) route();
        if (phase == PHASE_NEXT && !routed) __syncthreads();
        if (phase == PHASE_EXPERTS) {
            if (!routed) continue;
            enter_expert(task, unit);
        }
        if (phase == PHASE_DOWN) admit_next_kernel();
        if (warp == WARPS - 1) {
            look_ahead(phase);
            if (task.units && lane_index() == 0) copy_word_async(&s.scales[phase], task.scale);
            copy_commit();
        }

        Fragment f[2] = {};
        with_decoder(task, warp, [&](auto decoder) {
            decoder.decode(unit, first_unit(task, s.places[phase][warp]), 0, f);
        });
        if (phase == PHASE_OUT) {
            gate(task);
            if (warp == WARPS - 1) empty_next_mailbox();
        } else if (phase == PHASE_DOWN) {
            if (task.units) activate(task);
        } else if (phase != PHASE_EXPERTS) {
            enter(task, phase == PHASE_NEXT);
        }
        __syncthreads();

        with_decoder(task, warp, [&](auto decoder) {
            multiply<decltype(decoder)>(task, s.places[phase][warp], warp, unit, f);
        });
        const int next = phase + 1 == PHASE_EXPERTS ? PHASE_DOWN : min(phase + 1, PHASES - 1);
        unit = Unit::first(next, warp, phase + 1 == PHASE_EXPERTS ? !routed : phase + 1 < PHASES);
        if (warp == WARPS - 1) copy_wait<0>();
        post(task, warp);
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
