/* Gated DeltaNet: the short convolution, and each head's way through its windows.
 *
 * A sequence's state holds, for each head, the matrix as of the last full window and the inputs since. So a
 * decoded token reads half of the matrix's bits, and only every sixteenth needs the rest and writes it. A
 * trial writes nothing there: its inputs are recorded, and those that are kept take the same way again. */
#include "backend/cuda/transform.cuh"
#include "backend/cuda/window.cuh"

namespace {

constexpr int THREADS = WINDOW * HEAD_PIECES;
static_assert(THREADS == SLICE_THREADS && sizeof(Window) - offsetof(Window, k) == OPEN_WINDOW_BYTES);

/* Where a span's rows start in `convolved` and `rates`. */
DEVICE int first_input(const deltanet_args &a, const device_span &span) {
    return span.record < 0 ? span.first_row : a.first_record + span.record;
}

/* A span's last inputs to the convolution, which its state keeps by position % 4. */
struct History {
    const deltanet_args &a;
    const int piece;
    uint4 *const history;

    DEVICE History(const deltanet_args &a, const device_span &span, int piece)
        : a(a), piece(piece),
          history((uint4 *)(span.state + a.state_offset + a.value_heads * head_state_bytes(a.value_dim)) +
                  piece) {}
    DEVICE uint4 *remembered(int position) const {
        return history + position % CONV_TAPS * (a.channels / PIECE);
    }
};

DEVICE uint4 *recorded(const deltanet_args &a, const device_span &span, int row, int piece) {
    return (uint4 *)(a.unconvolved + (size_t)(span.record + row) * a.channels) + piece;
}

/* A piece of the channels, its taps, and its last inputs. */
struct Convolution : History {
    uint4 taps[CONV_TAPS], past[CONV_TAPS - 1] = {};

    DEVICE Convolution(const deltanet_args &a, const device_span &span, int piece) : History(a, span, piece) {
        UNROLL for (int i = 0; i < CONV_TAPS; i++) taps[i] = load_halves(a.conv, i, a.channels, piece);
    }

    DEVICE bool present() const {
        return piece * PIECE < a.channels;
    }
    /* Here and below, the last `skipped` inputs are left out. */
    DEVICE void recall(int position, int skipped = 0) {
        UNROLL for (int i = 1; i < CONV_TAPS; i++) {
            if (present() && position >= i && i > skipped)
                past[CONV_TAPS - 1 - i] = __ldcg(remembered(position - i));
        }
    }
    DEVICE void push(uint4 x) {
        past[0] = past[1], past[1] = past[2], past[2] = x;
    }

    DEVICE uint4 add_tap(uint4 sum, int i, uint4 x) const {
        return {pair_fma(taps[i].x, x.x, sum.x), pair_fma(taps[i].y, x.y, sum.y),
                pair_fma(taps[i].z, x.z, sum.z), pair_fma(taps[i].w, x.w, sum.w)};
    }
    /* What the last inputs add to the next output. */
    DEVICE uint4 echo(int skipped = 0) const {
        uint4 sum = {};
        UNROLL for (int i = 0; i < CONV_TAPS - 1; i++) {
            if (i + skipped < CONV_TAPS - 1) sum = add_tap(sum, i, past[i]);
        }
        return sum;
    }

    /* Each head of the queries and keys gets unit length. */
    DEVICE uint4 apply(uint4 echo, uint4 x) const {
        Piece y = Piece::from_halves(add_tap(echo, CONV_TAPS - 1, x));
        UNROLL for (float &value : y.v) value = silu(value);
        const float unit = rsqrtf(y.squares(a.key_dim / PIECE) + 1e-6F);
        y *= piece * PIECE < 2 * a.key_heads * a.key_dim ? unit : 1.0F;
        return y.halves();
    }
    DEVICE void store(int row, uint4 echo, uint4 x) const {
        const uint4 y = apply(echo, x);
        if (present()) ((uint4 *)(a.convolved + (size_t)row * a.channels))[piece] = y;
    }
};

/* log(1 + e), for e below 0.02. */
DEVICE float small_softplus(float e) {
    return e * fmaf(e, fmaf(e, 1.0F / 3, -0.5F), 1.0F);
}

struct Rates {
    const deltanet_args &a;
    const int head;

    struct Constants {
        float decay, bias;
    };
    DEVICE Constants constants() const {
        return {__ldg(a.decay + head), __ldg(a.dt_bias + head)};
    }
    DEVICE float2 fetch(int row) const {
        const float *ab = (const float *)a.ab.values + (size_t)row * a.ab.m + head;
        return {__ldcg(ab), __ldcg(ab + a.value_heads)};
    }
    DEVICE static float4 derive(Constants c, float2 ab) {
        const float x = ab.x + c.bias;
        const float softplus = x > 20 ? x : x < -4 ? small_softplus(__expf(x)) : __logf(1 + __expf(x));
        return {fmaxf(c.decay * softplus, -100.0F), sigmoid(ab.y), 0, 0};
    }
};

/* One head of one span. Thread 16r + p looks after piece p of row r of each window. */
struct Head {
    const deltanet_args &a;
    const device_span span;
    const int index = blockIdx.x, key_head = settled(index / (a.value_heads / a.key_heads)),
              warp = warp_index();
    const int end = span.position + span.rows, width = a.value_heads * a.value_dim;
    const int r = threadIdx.x / HEAD_PIECES, p = threadIdx.x % HEAD_PIECES, slot = p ^ r % 8;
    uint8_t *const memory = span.state + a.state_offset + index * head_state_bytes(a.value_dim);
    const bool has_values = warp * 16 < a.value_dim;

    /* The state holds no matrix until a window has been full. */
    DEVICE bool has_matrix() const {
        return has_values && span.position >= WINDOW;
    }
    DEVICE bool fills_window() const {
        return end / WINDOW > span.position / WINDOW;
    }

    /* Where it keeps the lane's part of one of the warp's squares. */
    DEVICE uint4 *rounded(int i) const {
        return (uint4 *)(memory + OPEN_WINDOW_BYTES) + ((has_values ? warp : 0) * KEY_SQUARES + i) * WARP +
               lane_index();
    }
    DEVICE uint4 *remainders(int i) const {
        return rounded(i) + a.value_dim * HEAD_PIECES;
    }
    DEVICE uint4 fetch_remainders(int i) const {
        return has_matrix() && fills_window() ? __ldcg(remainders(i)) : uint4{};
    }
    DEVICE SplitSquare fetch_square(int i) const {
        return {has_matrix() ? __ldcg(rounded(i)) : uint4{}, fetch_remainders(i)};
    }
    DEVICE void store_square(int i, const Square &x) const {
        const SplitSquare split = SplitSquare::of(x);
        *rounded(i) = split.rounded, *remainders(i) = split.remainders;
    }

    /* Where it keeps a part of the open window. */
    DEVICE uint4 *kept(const Window &w, const void *part) const {
        return (uint4 *)(memory + (int)((const uint8_t *)part - (const uint8_t *)w.k));
    }

    /* The first piece of the head's query (0), key (1) or value (2) among the channels. */
    DEVICE int first_piece(int which) const {
        return (unsigned)(which * a.key_heads * a.key_dim +
                          (which < 2 ? key_head * a.key_dim : index * a.value_dim)) /
               PIECE;
    }

    /* Starts loading the window at `first`: from the state, from `convolved` up to `known`, then zeros. */
    DEVICE void load(Window &w, int first, int known) const {
        if (first + r < span.position) {
            w.q[r][slot] = {};
            copy_async(&w.k[r][slot], kept(w, &w.k[r][slot]));
            copy_async(&w.v[r][slot], kept(w, &w.v[r][slot]));
            if (p == 0) copy_async(&w.rates[r], kept(w, &w.rates[r]));
            return;
        }
        const bool fresh = first + r < known, keys = fresh && p * PIECE < a.key_dim;
        const unsigned row = fresh ? first_input(a, span) + first + r - span.position : 0,
                       piece = row * (a.channels / PIECE) + p;
        const uint4 *channels = (const uint4 *)a.convolved;
        copy_async(&w.q[r][slot], channels + (piece + first_piece(0)), keys);
        copy_async(&w.k[r][slot], channels + (piece + first_piece(1)), keys);
        copy_async(&w.v[r][slot], channels + (piece + first_piece(2)), fresh && p * PIECE < a.value_dim);
        if (p == 0) copy_async(&w.rates[r], (const float4 *)a.rates + (row * a.value_heads + index), fresh);
    }

    /* Saves the span's rows of a window that it leaves open. */
    DEVICE void keep(const Window &w, int first) const {
        if (first + WINDOW <= end || first + r < span.position || first + r >= end) return;
        *kept(w, &w.k[r][slot]) = w.k[r][slot];
        *kept(w, &w.v[r][slot]) = w.v[r][slot];
        if (p == 0) *(float4 *)kept(w, &w.rates[r]) = w.rates[r];
    }

    /* The warp's outputs in the window at `first`. If the span fills it, the state moves past it. */
    DEVICE Square pass(const Window &w, const Coupling &coupling, Square (&state)[KEY_SQUARES],
                       int first) const {
        Passage passage = {w};
        UNROLL for (int i = 0; i < KEY_SQUARES; i++) passage.read(i, state[i].left());
        passage.solve(coupling, warp);
        if (first + WINDOW <= end) {
            const Advance advance(passage, coupling);
            UNROLL for (int i = 0; i < KEY_SQUARES; i++) state[i] = advance(i, state[i]);
        }
        return passage.out;
    }

    /* Where the lane's outputs go, for the span's first row. */
    DEVICE float *outputs() const {
        return settled(a.mixed +
                       ((size_t)span.first_row * width + index * a.value_dim + warp * 16 + Square::row(0)));
    }
    DEVICE void store(float *outputs, Square &out, int first) const {
        UNROLL for (int e = 0; e < 8; e++) {
            const unsigned row = first + Square::column(e) - span.position;
            store_if(row < (unsigned)span.rows, outputs + row * width + e / 2 % 2 * 8,
                     out[e] * a.query_scale);
        }
    }
};

/* ---- One row for each span ---- */

SHARED_INLINE int relay_pieces(const deltanet_args &a) {
    int pieces = WideStage::PIECES;
    while (pieces * PIECE < a.qkv.m) pieces *= 2;
    return pieces;
}

/* Puts a head's new row in its window. Three warps convolve the chunks that hold its query, key and value;
 * the others stand by with none. */
DEVICE void convolve_head(const deltanet_args &a, const Head &head, Window &w, int slots) {
    const int row = blockIdx.y, position = head.span.position, r = position % WINDOW;
    const int which = head.warp,
              first_piece = which < 3 ? head.first_piece(which) : ROUND_UP(a.channels, CHUNK) / PIECE;
    const int piece = (first_piece & -WARP) + lane_index(), p = piece - first_piece;
    const bool in_head = p >= 0 && p * PIECE < (which < 2 ? a.key_dim : a.value_dim);
    const bool remembers = which == 2 || head.index * a.key_heads == head.key_head * a.value_heads;
    const Rates rates = {a, head.index};
    __shared__ Rates::Constants constants; /* there are no registers to spare */
    if (threadIdx.x == 3 * WARP) constants = rates.constants();
    const Unrotation from(a.qkv, piece, slots);
    const uint4 sv = from.signs(0);
    Convolution convolution(a, head.span, piece);
    convolution.recall(position);
    const uint4 echo = settled(convolution.echo());
    const WideStage stage(from, row, 0, slots);
    copy_wait<0>();
    await_previous_kernel(a);

    const float2 ab = which == 3 ? rates.fetch(row) : float2{};
    stage.run();
    ROLLED for (int first = WideStage::PIECES; first * PIECE < a.qkv.m; first += WideStage::PIECES) {
        WideStage(from, row, first, slots).run();
    }
    __syncthreads();
    if (which < 3) {
        const uint4 x = from.finish(relay_at(0), row, sv).halves(), y = convolution.apply(echo, x);
        if (in_head) (which == 0 ? w.q : which == 1 ? w.k : w.v)[r][p ^ r % 8] = y;
        if (in_head && remembers) *convolution.remembered(position) = x;
    }
    if (threadIdx.x == 3 * WARP) w.rates[r] = Rates::derive(constants, ab);
}

/* Grid: heads, spans. The state waits in FP16. */
template <bool CONVOLVED>
__global__ void __launch_bounds__(THREADS, 4) delta_step(ARGUMENTS(deltanet_args) a) {
    __shared__ Window w;
    __shared__ Coupling coupling;
    admit_next_kernel();
    const Head head = {a, a.spans[blockIdx.y]};
    const int position = head.span.position, r = position % WINDOW, slots = CONVOLVED ? 0 : relay_pieces(a);
    if (!CONVOLVED || head.r != r) head.load(w, position - r, position);
    uint4 *const state = &relay_at(0)[slots + threadIdx.x];
    UNROLL for (int i = 0; i < KEY_SQUARES; i++)
        copy_async(&state[i * THREADS], head.rounded(i), head.has_matrix());
    copy_commit();
    if (head.has_matrix() && head.fills_window())
        warp_prefetch(head.remainders(0) - lane_index(), KEY_SQUARES * WARP * sizeof(uint4));
    if (CONVOLVED) {
        await_previous_kernel(a);
        if (head.r == r) head.load(w, position - r, head.end);
        copy_commit();
        copy_wait<0>();
    } else {
        convolve_head(a, head, w, slots);
    }
    __syncthreads();

    Passage passage = {w};
    if (head.warp == 0) coupling.derive(w);
    UNROLL_BY(2) for (int i = 0; i < KEY_SQUARES; i++) passage.read(i, state[i * THREADS]);
    __syncthreads();
    head.keep(w, position - r);
    if (!head.has_values) return;

    passage.solve(coupling, head.warp);
    head.store(head.outputs(), passage.out, position - r);
    if (!head.fills_window()) return;

    const Advance advance(passage, coupling);
    uint4 coming = head.fetch_remainders(0);
    ROLLED for (int i = 0; i < KEY_SQUARES; i++) {
        const SplitSquare stored = {state[i * THREADS], coming};
        if (i + 1 < KEY_SQUARES) coming = head.fetch_remainders(i + 1);
        head.store_square(i, advance(i, stored.joined()));
    }
}

/* ---- Longer spans ---- */

constexpr int HISTORY = CONV_TAPS - 1;

/* Derives the rates of some of a span's rows. */
DEVICE void store_rates(const deltanet_args &a, const device_span &span, int first, int count) {
    for (int k = threadIdx.x; blockIdx.y == 0 && k < count * a.value_heads; k += blockDim.x) {
        const Rates rates = {a, k % a.value_heads};
        ((float4 *)a.rates)[(first_input(a, span) + first) * a.value_heads + k] =
            Rates::derive(rates.constants(), rates.fetch(blockIdx.x + k / a.value_heads));
    }
}

/* Every eighth row of a span convolves eight, after the three before them. The first alone touches the
 * history, so it also goes through the span's last three. */
DEVICE void convolve_run(const deltanet_args &a, const device_span &span, int first) {
    constexpr int RUN = 8;
    const int end = min(first + RUN, span.rows), piece = own_piece(blockIdx.y);
    if (first % RUN) return;
    const Unrotation from(a.qkv, piece);
    const uint4 sv = from.signs(0);
    Convolution convolution(a, span, piece);
    if (first == 0) convolution.recall(span.position);
    await_previous_kernel();

    int i = max(first - HISTORY, 0);
    uint4 fetched = from.fetch(from.source(span.first_row + i));
    store_rates(a, span, first, end - first);
    admit_next_kernel(); /* no sooner, or those loads would wait behind the states' */
    ROLLED for (int turn = 0, next; i < span.rows; i = next, turn ^= 1) {
        next = i + 1 < end ? i + 1 : first > 0 ? span.rows : max(i + 1, span.rows - HISTORY);
        from.stage(relay_at(turn), fetched);
        if (next < span.rows) fetched = from.fetch(from.source(span.first_row + next));
        __syncthreads();
        const uint4 x = from.finish(relay_at(turn), span.first_row + i, sv).halves();
        if (i >= first && i < end) convolution.store(span.first_row + i, convolution.echo(), x);
        if (first == 0 && i >= span.rows - HISTORY && convolution.present())
            *convolution.remembered(span.position + i) = x;
        convolution.push(x);
    }
}

/* A trial leaves the history alone, so each of its rows can have a block, which takes the rows before it all
 * at once. A span of one row is that with none before it. */
DEVICE void convolve_row(const deltanet_args &a, const device_span &span, int own) {
    if (span.record >= 0) admit_next_kernel();
    const int piece = own_piece(blockIdx.y), earlier = min(own, HISTORY);
    const Unrotation from(a.qkv, piece);
    const uint4 sv = from.signs(0), *const source = from.source(blockIdx.x);
    Convolution convolution(a, span, piece);
    convolution.recall(span.position + own, earlier);
    uint4 echo = settled(convolution.echo(earlier));
    await_previous_kernel(a);

    ROLLED for (int i = 0; i <= earlier; i++) {
        copy_async(&relay_at(i)[from.across_slot], source ? source - i * (a.qkv.m / PIECE) : a.qkv.values,
                   source);
    }
    copy_commit();
    store_rates(a, span, own, 1);
    copy_wait<0>();
    admit_next_kernel();
    ROLLED for (int i = 0; i <= earlier; i++) from.stage(relay_at(i), relay_at(i)[from.across_slot]);
    __syncthreads();
    UNROLL for (int i = HISTORY; i > 0; i--) {
        if (i <= earlier)
            echo =
                convolution.add_tap(echo, HISTORY - i, from.finish(relay_at(i), blockIdx.x - i, sv).halves());
    }
    const uint4 x = from.finish(relay_at(0), blockIdx.x, sv).halves();
    convolution.store(first_input(a, span) + own, echo, x);
    if (convolution.present())
        *(span.record < 0 ? convolution.remembered(span.position) : recorded(a, span, own, piece)) = x;
}

/* Grid: rows, slices. */
__global__ void __launch_bounds__(MAX_SLICE_THREADS) convolve(ARGUMENTS(deltanet_args) a) {
    const device_span span = a.spans[a.rows[blockIdx.x].span];
    if (span.record < 0 && span.rows > 1)
        convolve_run(a, span, blockIdx.x - span.first_row);
    else
        convolve_row(a, span, blockIdx.x - span.first_row);
}

/* Windows that are coupled at once, each by a warp, while as many more are loading. */
constexpr int BATCH = 3;

struct Batches {
    Window windows[2][BATCH];
    Coupling couplings[BATCH];
};

/* Grid: heads, spans. */
__global__ void __launch_bounds__(THREADS, 1) delta_scan(ARGUMENTS(deltanet_args) a) {
    Batches &shared = *(Batches *)shared_memory();
    admit_next_kernel();
    const Head head = {a, a.spans[blockIdx.y]};
    float *const outputs = head.outputs();
    const bool trial = head.span.record >= 0;
    Square state[KEY_SQUARES];
    UNROLL for (int i = 0; i < KEY_SQUARES; i++) state[i] = head.fetch_square(i).joined();
    auto load = [&](int stage, int first) {
        ROLLED for (int i = 0; i < BATCH && first + i * WINDOW < head.end; i++) {
            head.load(shared.windows[stage][i], first + i * WINDOW, head.end);
        }
        copy_commit();
    };
    await_previous_kernel();

    int first = head.span.position & -WINDOW;
    load(0, first);
    for (int stage = 0; first < head.end; first += BATCH * WINDOW, stage ^= 1) {
        const int count = min(CEIL_DIV(head.end - first, WINDOW), BATCH);
        copy_wait<0>();
        __syncthreads();
        load(stage ^ 1, first + BATCH * WINDOW);
        if (head.warp < count) shared.couplings[head.warp].derive(shared.windows[stage][head.warp]);
        __syncthreads();
        if (!trial) head.keep(shared.windows[stage][count - 1], first + (count - 1) * WINDOW);
        ROLLED for (int i = 0; head.has_values && i < count; i++) {
            Square out = head.pass(shared.windows[stage][i], shared.couplings[i], state, first + i * WINDOW);
            head.store(outputs, out, first + i * WINDOW);
        }
    }
    if (!trial && head.has_values && head.fills_window()) {
        UNROLL for (int i = 0; i < KEY_SQUARES; i++) head.store_square(i, state[i]);
    }
}

/* ---- What is kept of trials ---- */

/* Grid: heads, spans, layers. A trial is no longer than a window, so it fills one at most. */
__global__ void __launch_bounds__(THREADS, 2) delta_keep(ARGUMENTS(keep_args) all) {
    __shared__ Window w;
    __shared__ Coupling coupling;
    deltanet_args a = all.first_layer;
    a.state_offset += blockIdx.z * all.layer_bytes;
    a.first_record += blockIdx.z * all.layer_records;
    a.unconvolved += (size_t)blockIdx.z * all.layer_records * a.channels;
    device_span span = a.spans[blockIdx.y];
    if (span.record < 0) return;
    span.rows = all.rows[span.record];
    const Head head = {a, span};
    int first = span.position & -WINDOW;
    auto load = [&] {
        head.load(w, first, head.end);
        copy_commit();
    };

    load();
    const int pieces = a.channels / PIECE, rows = min(span.rows, HISTORY);
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < rows * pieces; i += gridDim.x * THREADS) {
        const int row = span.rows - 1 - i / pieces;
        *History(a, span, i % pieces).remembered(span.position + row) = *recorded(a, span, row, i % pieces);
    }
    if (head.fills_window()) {
        SplitSquare state[KEY_SQUARES];
        UNROLL for (int i = 0; i < KEY_SQUARES; i++) state[i] = head.fetch_square(i);
        copy_wait<0>();
        __syncthreads();
        if (head.warp == 0) coupling.derive(w);
        __syncthreads();
        if (head.has_values) {
            Passage passage = {w};
            UNROLL for (int i = 0; i < KEY_SQUARES; i++) passage.read(i, state[i].rounded);
            passage.solve(coupling, head.warp);
            const Advance advance(passage, coupling);
            UNROLL for (int i = 0; i < KEY_SQUARES; i++) head.store_square(i, advance(i, state[i].joined()));
        }
        __syncthreads();
        first += WINDOW;
        load();
    }
    copy_wait<0>();
    head.keep(w, first);
}

} // namespace

void launch_keep(const device_queue *q, int spans, int layers, const keep_args *a) {
    device_queue alone = *q;
    alone.overlap = false;
    launch<delta_keep>(&alone, dim3(a->first_layer.value_heads, spans, layers), THREADS, 0, *a);
}

void launch_deltanet(const device_queue *q, int rows, int spans, const deltanet_args *a) {
    const dim3 heads(a->value_heads, spans);
    const int state_bytes = KEY_SQUARES * THREADS * sizeof(uint4),
              threads = slice_threads(a->qkv.m, a->qkv.sv);
    /* For a head to convolve its own channels saves a kernel, but each must then rotate them all. */
    if (rows == spans && spans * a->value_heads <= 3 * q->processors)
        return launch<delta_step<false>>(q, heads, THREADS, relay_pieces(*a) * sizeof(uint4) + state_bytes,
                                         *a);
    launch_slices<convolve>(q, dim3(rows, CEIL_DIV(a->channels, threads * PIECE)), threads, CONV_TAPS, *a);
    if (rows == spans)
        launch<delta_step<true>>(q, heads, THREADS, state_bytes, *a);
    else
        launch<delta_scan>(q, heads, THREADS, sizeof(Batches), *a);
}
