/* Gated DeltaNet: the short convolution, and each head's way through its windows.
 *
 * A sequence's state holds, for each head, the matrix as of the last full window and the inputs since. So a
 * decoded token reads the matrix, but only every sixteenth writes it. */
#include "backend/cuda/transform.cuh"
#include "backend/cuda/window.cuh"

namespace {

constexpr int THREADS = WINDOW * HEAD_PIECES;
static_assert(THREADS == SLICE_THREADS && sizeof(Window) - offsetof(Window, k) == OPEN_WINDOW_BYTES);

/* A piece of the channels, with its taps and its last inputs. The state keeps those by position % CONV_TAPS.
 */
struct Convolution {
    const deltanet_args &a;
    const int piece;
    uint4 *const history;
    uint4 taps[CONV_TAPS], past[CONV_TAPS - 1] = {};

    DEVICE Convolution(const deltanet_args &a, const device_span &span, int piece)
        : a(a), piece(piece),
          history((uint4 *)(span.state + a.state_offset + a.value_heads * head_state_bytes(a.value_dim)) +
                  piece) {
        UNROLL for (int i = 0; i < CONV_TAPS; i++) taps[i] = load_halves(a.conv, i, a.channels, piece);
    }

    DEVICE bool present() const {
        return piece * PIECE < a.channels;
    }
    DEVICE uint4 *remembered(int position) const {
        return history + position % CONV_TAPS * (a.channels / PIECE);
    }
    DEVICE void recall(int position) {
        UNROLL for (int i = 1; i < CONV_TAPS; i++) {
            if (present() && position >= i) past[CONV_TAPS - 1 - i] = __ldcg(remembered(position - i));
        }
    }
    DEVICE void push(uint4 x) {
        past[0] = past[1], past[1] = past[2], past[2] = x;
    }

    /* Each head of the queries and keys gets unit length. */
    DEVICE uint4 apply(uint4 x) const {
        uint4 sum = {};
        UNROLL for (int i = 0; i < CONV_TAPS; i++) {
            const uint4 in = i < CONV_TAPS - 1 ? past[i] : x, tap = taps[i];
            sum = {pair_fma(tap.x, in.x, sum.x), pair_fma(tap.y, in.y, sum.y), pair_fma(tap.z, in.z, sum.z),
                   pair_fma(tap.w, in.w, sum.w)};
        }
        Piece y = Piece::from_halves(sum);
        UNROLL for (float &value : y.v) value = silu(value);
        const float unit = rsqrtf(y.squares(a.key_dim / PIECE) + 1e-6F);
        y *= piece * PIECE < 2 * a.key_heads * a.key_dim ? unit : 1.0F;
        return y.halves();
    }
};

struct Rates {
    const deltanet_args &a;
    const int head;
    const float decay = __ldg(a.decay + head), bias = __ldg(a.dt_bias + head);

    DEVICE float4 of(int row) const {
        const float *ab = (const float *)a.ab.values + (size_t)row * a.ab.m + head;
        const float x = __ldcg(ab) + bias, beta = sigmoid(__ldcg(ab + a.value_heads));
        return {fmaxf(decay * (x > 20 ? x : log1pf(__expf(x))), -100.0F), beta, 0, 0};
    }
};

/* One head of one span. Thread 16r + p looks after piece p of row r of each window. */
struct Head {
    const deltanet_args &a;
    const device_span span;
    const int index = blockIdx.x, warp = warp_index(), end = span.position + span.rows;
    const int r = threadIdx.x / HEAD_PIECES, p = threadIdx.x % HEAD_PIECES, slot = p ^ r % 8;
    uint8_t *const memory = span.state + a.state_offset + index * head_state_bytes(a.value_dim);
    float4 *const matrix = (float4 *)(memory + OPEN_WINDOW_BYTES) + warp * 16 * STATE_KEYS / 4;
    const bool has_values = warp * 16 < a.value_dim;
    State state;

    DEVICE Head(const deltanet_args &a, const device_span &span) : a(a), span(span) {
        if (has_values && span.position >= WINDOW) state.load(matrix);
    }

    /* The first piece of the head's query (0), key (1) or value (2) among the channels. */
    DEVICE int first_piece(int which) const {
        const int key_head = index / (a.value_heads / a.key_heads);
        return (which * a.key_heads * a.key_dim + (which < 2 ? key_head * a.key_dim : index * a.value_dim)) / PIECE;
    }

    /* Where the state keeps a part of the open window. */
    DEVICE uint4 *kept(const Window &w, const void *part) const {
        return (uint4 *)(memory + ((const uint8_t *)part - (const uint8_t *)w.k));
    }

    /* Starts loading the window at `first`: from the state, then from `convolved` up to `known`, then zeros. */
    DEVICE void load(Window &w, int first, int known) const {
        const bool old = first + r < span.position, fresh = !old && first + r < known;
        const int row = fresh ? span.first_row + first + r - span.position : 0;
        const uint4 *channels = (const uint4 *)(a.convolved + (size_t)row * a.channels) + p;
        const bool keys = fresh && p * PIECE < a.key_dim, values = fresh && p * PIECE < a.value_dim;
        auto copy = [&](void *to, const void *from, bool valid) { copy_async(to, old ? kept(w, to) : from, old || valid); };
        copy_async(&w.q[r][slot], channels + first_piece(0), keys);
        copy(&w.k[r][slot], channels + first_piece(1), keys);
        copy(&w.v[r][slot], channels + first_piece(2), values);
        if (p == 0) copy(&w.rates[r], (const float4 *)a.rates + row * a.value_heads + index, fresh);
    }

    DEVICE void advance(const Window &w, const Coupling &c, int first) {
        const bool full = first + WINDOW <= end;
        if (!full && first + r >= span.position && first + r < end) {
            *kept(w, &w.k[r][slot]) = w.k[r][slot];
            *kept(w, &w.v[r][slot]) = w.v[r][slot];
            if (p == 0) *(float4 *)kept(w, &w.rates[r]) = w.rates[r];
        }
        if (!has_values) return;
        Square out = state.advance(w, c, warp, full);
        const int width = a.value_heads * a.value_dim;
        float *mixed = a.mixed + (size_t)span.first_row * width + index * a.value_dim + warp * 16;
        UNROLL for (int e = 0; e < 8; e++) {
            const unsigned row = first + Square::column(e) - span.position;
            if (row < (unsigned)span.rows) mixed[row * width + Square::row(e)] = out[e] * rsqrtf((float)a.key_dim);
        }
    }

    DEVICE void save() const {
        if (has_values && end / WINDOW > span.position / WINDOW) state.store(matrix);
    }
};

/* ---- One row for each span ---- */

SHARED_INLINE int relay_pieces(const deltanet_args &a) {
    int pieces = WideStage::PIECES;
    while (pieces * PIECE < a.qkv.m) pieces *= 2;
    return pieces;
}

/* Grid: heads, spans. Three warps convolve the chunks that hold the head's query, key and value. */
__global__ void __launch_bounds__(THREADS, 2) delta_step(ARGUMENTS(deltanet_args) a) {
    __shared__ Window w;
    __shared__ Coupling coupling;
    admit_next_kernel();
    Head head(a, a.spans[blockIdx.y]);
    const int row = blockIdx.y, position = head.span.position, r = position % WINDOW, which = min(head.warp, 2);
    head.load(w, position - r, position);
    copy_commit();

    const int piece = (head.first_piece(which) & -WARP) + lane_index(), p = piece - head.first_piece(which);
    const Unrotation from(a.qkv, piece, relay_pieces(a));
    const WideStage stage(from, row, 0, relay_pieces(a));
    const uint4 sv = from.signs(0);
    const Rates rates = {a, head.index};
    Convolution convolution(a, head.span, piece);
    convolution.recall(position);
    await_previous_kernel();

    const float4 own_rates = head.warp == 3 ? rates.of(row) : float4{};
    stage.run();
    ROLLED for (int first = WideStage::PIECES; first * PIECE < a.qkv.m; first += WideStage::PIECES) {
        WideStage(from, row, first, relay_pieces(a)).run();
    }
    copy_wait<0>();
    __syncthreads();
    if (head.warp < 3) {
        const uint4 x = from.finish(0, row, sv).halves(), y = convolution.apply(x);
        if (p >= 0 && p * PIECE < (which < 2 ? a.key_dim : a.value_dim)) {
            (which == 0 ? w.q : which == 1 ? w.k : w.v)[r][p ^ r % 8] = y;
            if (which == 2 || head.index % (a.value_heads / a.key_heads) == 0) *convolution.remembered(position) = x;
        }
    }
    if (threadIdx.x == 3 * WARP) w.rates[r] = own_rates;
    __syncthreads();
    if (head.warp == 0) coupling.derive(w);
    __syncthreads();
    head.advance(w, coupling, position - r);
    head.save();
}

/* ---- Longer spans ---- */

/* Grid: rows, slices. Every eighth row of a span convolves eight, after the three before them. The first alone
 * touches the history, so it also goes through the span's last three. */
__global__ void __launch_bounds__(MAX_SLICE_THREADS) convolve(ARGUMENTS(deltanet_args) a) {
    constexpr int RUN = 8, HISTORY = CONV_TAPS - 1;
    admit_next_kernel();
    const device_span span = a.spans[a.rows[blockIdx.x].span];
    const int first = blockIdx.x - span.first_row, end = min(first + RUN, span.rows), piece = own_piece(blockIdx.y);
    if (first % RUN) return;
    const Unrotation from(a.qkv, piece);
    const uint4 sv = from.signs(0);
    Convolution convolution(a, span, piece);
    if (first == 0) convolution.recall(span.position);
    await_previous_kernel();

    int i = max(first - HISTORY, 0);
    uint4 fetched = from.fetch(from.source(span.first_row + i));
    for (int k = threadIdx.x; blockIdx.y == 0 && k < (end - first) * a.value_heads; k += blockDim.x) {
        const Rates rates = {a, k % a.value_heads};
        ((float4 *)a.rates)[blockIdx.x * a.value_heads + k] = rates.of(blockIdx.x + k / a.value_heads);
    }
    ROLLED for (int turn = 0, next; i < span.rows; i = next, turn ^= 1) {
        next = i + 1 < end ? i + 1 : first > 0 ? span.rows : max(i + 1, span.rows - HISTORY);
        from.stage(turn, fetched);
        if (next < span.rows) fetched = from.fetch(from.source(span.first_row + next));
        __syncthreads();
        const uint4 x = from.finish(turn, span.first_row + i, sv).halves();
        if (i >= first && i < end) {
            const uint4 y = convolution.apply(x);
            if (convolution.present()) ((uint4 *)(a.convolved + (size_t)(span.first_row + i) * a.channels))[piece] = y;
        }
        if (first == 0 && i >= span.rows - HISTORY && convolution.present()) *convolution.remembered(span.position + i) = x;
        convolution.push(x);
    }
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
    Head head(a, a.spans[blockIdx.y]);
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
        ROLLED for (int i = 0; i < count; i++) head.advance(shared.windows[stage][i], shared.couplings[i], first + i * WINDOW);
    }
    head.save();
}

} // namespace

void launch_deltanet(const device_queue *q, int rows, int spans, const deltanet_args *a) {
    const dim3 heads(a->value_heads, spans);
    if (rows == spans) return launch<delta_step>(q, heads, THREADS, relay_pieces(*a) * sizeof(uint4), *a);
    const int threads = slice_threads(a->qkv.m, a->qkv.sv);
    launch_slices<convolve>(q, dim3(rows, CEIL_DIV(a->channels, threads * PIECE)), threads, 2, *a);
    launch<delta_scan>(q, heads, THREADS, sizeof(Batches), *a);
}
