/* Gated DeltaNet: the short convolution, and one recurrence for prefill and decoding alike. */
#include "backend/cuda/slice.cuh"

namespace {

constexpr int HISTORY = CONV_TAPS - 1;

DEVICE float *state_of(const deltanet_args &a, const device_span &span) {
    return (float *)(span.state + a.state_offset);
}

DEVICE float *history_of(const deltanet_args &a, const device_span &span) {
    return state_of(a, span) + a.value_heads * a.value_dim * STATE_KEYS;
}

/* A slice of the channels, with its taps and its last inputs. */
struct Convolution {
    float4 taps[SLICE];
    Slice past[HISTORY];
    int slice;

    /* Ready for the row that is `offset` rows into its span: 0, or HISTORY at least. */
    DEVICE Convolution(const deltanet_args &a, const device_span &span, int offset, int slice)
        : slice(slice) {
        UNROLL for (int i = 0; i < SLICE; i++) {
            taps[i] = __ldg((const float4 *)a.conv + min(slice_index(slice, i / 4) + i % 4, a.channels - 1));
        }
        const float *rows = offset ? a.unconvolved + (size_t)(span.first_row + offset - HISTORY) * a.channels
                                   : history_of(a, span);
        UNROLL for (int i = 0; i < HISTORY; i++) {
            past[i] = Slice::load(rows + i * a.channels, span.position + offset ? a.channels : 0, slice);
        }
    }

    DEVICE void remember(const Slice &x) {
        past[0] = past[1], past[1] = past[2], past[2] = x;
    }

    DEVICE void apply(const deltanet_args &a, int row, const Slice &x) {
        Slice y;
        UNROLL for (int i = 0; i < SLICE; i++) {
            float sum = fmaf(taps[i].y, past[1].v[i], taps[i].x * past[0].v[i]);
            y.v[i] = silu(fmaf(taps[i].w, x.v[i], fmaf(taps[i].z, past[2].v[i], sum)));
        }
        remember(x);

        /* Each head of the queries and keys gets unit length, and the queries attention's usual scale. */
        const int keys = a.key_heads * a.key_dim;
        UNROLL for (int h = 0; h < 2; h++) {
            float unit = rsqrtf(warp_sum(y.squares(h), a.key_dim / 4) + 1e-6F);
            int channel = slice_index(slice, h);
            float scale = channel < keys ? unit * rsqrtf((float)a.key_dim) : channel < 2 * keys ? unit : 1.0F;
            UNROLL for (int i = h * 4; i < h * 4 + 4; i++) y.v[i] *= scale;
        }
        y.store(a.convolved + (size_t)row * a.channels, a.channels, slice);
    }

    DEVICE void save(const deltanet_args &a, const device_span &span) const {
        UNROLL for (int i = 0; i < HISTORY; i++) past[i].store(history_of(a, span) + i * a.channels,
                                                               a.channels, slice);
    }
};

DEVICE Slice project(const product &p, int slice) {
    const Scales sv = Scales::load(p.sv, 0, p.m, slice);
    await_previous_kernel();
    Slice x = load_folded(p, blockIdx.x, slice);
    unrotate(x, p, sv);
    return x;
}

DEVICE void write_rates(const deltanet_args &a) {
    const float *ab = a.ab.values + (size_t)blockIdx.x * a.ab.stride;
    for (int head = threadIdx.x; head < a.value_heads; head += blockDim.x) {
        const float decay = __ldg(a.decay + head), bias = __ldg(a.dt_bias + head);
        await_previous_kernel();
        float x = __ldcg(ab + head) + bias, beta = sigmoid(__ldcg(ab + a.value_heads + head));
        float softplus = x > 20 ? x : log1pf(expf(x));
        ((float4 *)a.rates)[blockIdx.x * a.value_heads + head] = {expf(decay * softplus), beta, 0, 0};
    }
}

/* Grid: rows; the slices of qkv, those of z, and one block for the rates. Where each span is one row, the
 * convolution needs no other block's results and is done here. */
template <bool CONVOLVE>
__global__ void __launch_bounds__(SLICE_THREADS) prepare(ARGUMENTS(deltanet_args) a) {
    admit_next_kernel();
    const int row = blockIdx.x, slice = blockIdx.y, qkv_slices = CEIL_DIV(a.channels, SLICE_THREADS * SLICE);
    if (blockIdx.y == gridDim.y - 1) {
        write_rates(a);
    } else if (slice >= qkv_slices) {
        const int width = a.value_heads * a.value_dim;
        project(a.z, slice - qkv_slices).store(a.z_out + (size_t)row * width, width, slice - qkv_slices);
    } else if (CONVOLVE) {
        const device_span span = a.spans[row];
        Convolution convolution(a, span, 0, slice);
        convolution.apply(a, row, project(a.qkv, slice));
        convolution.save(a, span);
    } else {
        project(a.qkv, slice).store(a.unconvolved + (size_t)row * a.channels, a.channels, slice);
    }
}

/* Grid: rows, slices. Every eighth row of a span convolves eight. The first alone touches the history. */
__global__ void __launch_bounds__(SLICE_THREADS) convolve(ARGUMENTS(deltanet_args) a) {
    constexpr int RUN = 8;
    admit_next_kernel();
    const device_span span = a.spans[a.rows[blockIdx.x].span];
    const int offset = blockIdx.x - span.first_row, slice = blockIdx.y;
    if (offset % RUN) return;
    await_previous_kernel();

    auto input = [&](int i) {
        const float *row = a.unconvolved + (size_t)(span.first_row + i) * a.channels;
        return Slice::load(row, i < span.rows ? a.channels : 0, slice);
    };
    Convolution convolution(a, span, offset, slice);
    Slice next = input(offset);
    for (int i = offset; i < min(offset + RUN, span.rows); i++) {
        const Slice x = next;
        next = input(i + 1);
        convolution.apply(a, span.first_row + i, x);
    }
    if (offset > 0) return;
    for (int i = max(RUN, span.rows - HISTORY); i < span.rows; i++) convolution.remember(input(i));
    convolution.save(a, span);
}

/* A block keeps 32 columns of one head's state in registers: eight lanes to a column, 16 keys to a lane. */
constexpr int COLUMNS = 32, COLUMN_LANES = 8, THREADS = COLUMNS * COLUMN_LANES;
constexpr int LANE_QUADS = STATE_KEYS / 4 / COLUMN_LANES;
constexpr int BATCH = 16; /* rows staged at once */

struct StagedRow {
    float4 q[STATE_KEYS / 4], k[STATE_KEYS / 4];
    float v[COLUMNS];
    float4 rates;
};

DEVICE void stage_rows(const deltanet_args &a, StagedRow *to, int first_row, int rows, int head,
                       int first_column) {
    const int lane = lane_index(), keys = a.key_heads * a.key_dim;
    const int key = head / (a.value_heads / a.key_heads) * a.key_dim + min(lane * 4, a.key_dim - 4);
    const int value = 2 * keys + head * a.value_dim + min(first_column + lane * 4, a.value_dim - 4);
    for (int i = threadIdx.x / WARP; i < min(rows, BATCH); i += THREADS / WARP) {
        const float *row = a.convolved + (size_t)(first_row + i) * a.channels;
        copy_async(to[i].q + lane, row + key, lane * 4 < a.key_dim);
        copy_async(to[i].k + lane, row + keys + key, lane * 4 < a.key_dim);
        if (lane < COLUMNS / 4) copy_async(to[i].v + lane * 4, row + value);
        if (lane == WARP - 1)
            copy_async(&to[i].rates, (const float4 *)a.rates + (first_row + i) * a.value_heads + head);
    }
    copy_commit();
}

DEVICE float column_dot(const float4 (&state)[LANE_QUADS], const float4 (&x)[LANE_QUADS]) {
    float4 sum = {state[0].x * x[0].x, state[0].y * x[0].y, state[0].z * x[0].z, state[0].w * x[0].w};
    UNROLL for (int i = 1; i < LANE_QUADS; i++) {
        sum = {fmaf(state[i].x, x[i].x, sum.x), fmaf(state[i].y, x[i].y, sum.y),
               fmaf(state[i].z, x[i].z, sum.z), fmaf(state[i].w, x[i].w, sum.w)};
    }
    return warp_sum((sum.x + sum.y) + (sum.z + sum.w), COLUMN_LANES);
}

/* Takes one row into the column, and returns the column's output. */
DEVICE float advance(float4 (&state)[LANE_QUADS], const StagedRow &row) {
    float4 q[LANE_QUADS], k[LANE_QUADS];
    UNROLL for (int i = 0; i < LANE_QUADS; i++) {
        q[i] = row.q[i * COLUMN_LANES + threadIdx.x % COLUMN_LANES];
        k[i] = row.k[i * COLUMN_LANES + threadIdx.x % COLUMN_LANES];
    }
    const float decay = row.rates.x, beta = row.rates.y;
    const float delta = beta * fmaf(-decay, column_dot(state, k), row.v[threadIdx.x / COLUMN_LANES]);
    UNROLL for (int i = 0; i < LANE_QUADS; i++) {
        float4 &s = state[i];
        s = {fmaf(k[i].x, delta, s.x * decay), fmaf(k[i].y, delta, s.y * decay),
             fmaf(k[i].z, delta, s.z * decay), fmaf(k[i].w, delta, s.w * decay)};
    }
    return column_dot(state, q);
}

/* Grid: a head's columns, heads, spans. SINGLE: each span is one row, so many blocks fit a processor. */
template <bool SINGLE>
__global__ void __launch_bounds__(THREADS, SINGLE ? 4 : 1) recur(ARGUMENTS(deltanet_args) a) {
    __shared__ StagedRow staged[SINGLE ? 1 : 2][SINGLE ? 1 : BATCH];
    admit_next_kernel();
    const device_span span = a.spans[blockIdx.z];
    const int head = blockIdx.y, first_column = blockIdx.x * COLUMNS, width = a.value_heads * a.value_dim;
    const int column = first_column + threadIdx.x / COLUMN_LANES, output = head * a.value_dim + column;
    const bool present = column < a.value_dim, writer = present && threadIdx.x % COLUMN_LANES == 0;

    float4 *saved = (float4 *)(state_of(a, span) + output * STATE_KEYS) + threadIdx.x % COLUMN_LANES;
    float4 state[LANE_QUADS];
    UNROLL for (int i = 0; i < LANE_QUADS; i++) {
        state[i] = present && span.position ? __ldcg(saved + i * COLUMN_LANES) : float4{};
    }
    await_previous_kernel();

    const int rows = SINGLE ? 1 : span.rows;
    stage_rows(a, staged[0], span.first_row, rows, head, first_column);
    for (int first = 0; first < rows; first += BATCH) {
        const int stage = first / BATCH % 2;
        copy_wait<0>();
        __syncthreads();
        if (!SINGLE)
            stage_rows(a, staged[1 - stage], span.first_row + first + BATCH, rows - first - BATCH, head,
                       first_column);

        float *out = a.mixed + (size_t)(span.first_row + first) * width + output;
        auto take = [&](int i) {
            float o = advance(state, staged[stage][i]);
            if (writer) out[i * width] = o;
        };
        if (first + BATCH <= rows) {
            UNROLL for (int i = 0; i < BATCH; i++) take(i);
        } else {
            for (int i = 0; i < rows - first; i++) take(i);
        }
    }
    UNROLL for (int i = 0; i < LANE_QUADS; i++) {
        if (present) saved[i * COLUMN_LANES] = state[i];
    }
}

} // namespace

void launch_deltanet(const device_queue *q, int rows, int spans, const deltanet_args *a) {
    const int qkv_slices = CEIL_DIV(a->channels, SLICE_THREADS * SLICE);
    const dim3 projections(rows,
                           qkv_slices + CEIL_DIV(a->value_heads * a->value_dim, SLICE_THREADS * SLICE) + 1);
    const dim3 columns(CEIL_DIV(a->value_dim, COLUMNS), a->value_heads, spans);
    if (rows == spans) {
        launch_slices<prepare<true>>(q, projections, SLICE_THREADS, *a);
        launch<recur<true>>(q, columns, THREADS, 0, *a);
    } else {
        launch_slices<prepare<false>>(q, projections, SLICE_THREADS, *a);
        launch<convolve>(q, dim3(rows, qkv_slices), SLICE_THREADS, 0, *a);
        launch<recur<false>>(q, columns, THREADS, 0, *a);
    }
}
