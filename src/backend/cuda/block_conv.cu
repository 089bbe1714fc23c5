/* DFlash 2's convolution over the rows of a draft block, before a sublayer's first matmul and after its last.
 * A draft's pass is bound by its launches, so each side is fused with its neighbour: the input side with the
 * projection that makes the dynamic kernels, and the output side with the next sublayer's add_norm.
 *
 * Both take the lags two at a time, which is all that the published draft has. Both also keep to a quarter of
 * an SM's registers, so that they start beside the matmul before them, and the next one beside them. */
#include "backend/cuda/codec.cuh"
#include "backend/cuda/row_ops.cuh"

namespace {

constexpr int LAGS = 2;

/* Nothing comes from before a row's span. */
DEVICE int taps_of(const block_conv_args &c, int row) {
    return min(c.taps, row - c.spans[c.rows[row].span].first_row + 1);
}

/* Which group a channel is in. Past the last channel, values are zero, and any group will do. */
DEVICE int group_of(const block_conv_args &c, int channel) {
    return (unsigned)min(channel, c.hidden - 1) / c.group;
}

/* ---- The input side ---- */

constexpr int WARPS = 8, THREADS = WARPS * WARP, ROWS = WARPS;

struct InputShared {
    uint4 inputs[CHUNK_QUADS * 2][THREADS]; /* each thread's B operands for a chunk */
    float4 normed[LAGS][2][THREADS];        /* each thread's piece */
    float4 base[LAGS][2][THREADS];
    float4 partial_sums[LAGS][WARPS][WARP];
    float dynamic[LAGS][ROWS][CHUNK + 1]; /* by group, from the block's first */
};

/* The dynamic kernels of ROWS rows, for one side and the groups of one chunk of channels. Each lag's are a
 * strip of the projection, or a few. A warp multiplies every WARPS-th chunk of their columns. */
template <class Codec> struct Projection {
    const conv_input_args &a;
    InputShared &shared;
    const int rows;
    const int groups = a.conv.hidden / a.conv.group;
    const int first_group = group_of(a.conv, CHUNK *blockIdx.x);
    const int own_groups = group_of(a.conv, CHUNK *blockIdx.x + CHUNK - 1) + 1 - first_group;
    typename Codec::Raw raw[LAGS];

    DEVICE int first_output(int lag) const {
        return (blockIdx.y * a.conv.taps + min(lag, a.conv.taps - 1)) * groups + first_group;
    }
    DEVICE int strips(int lag) const {
        return CEIL_DIV(first_output(lag) % TILE + own_groups, TILE);
    }

    DEVICE void fetch_weights(int first_lag, int strip, int chunk) {
        UNROLL for (int i = 0; i < LAGS; i++) {
            const int index = min(first_output(first_lag + i) / TILE + strip, a.projection.strips - 1);
            fetch_chunk<Codec>(raw[i], cursor_at<Codec>(a.projection, 0, index, chunk));
        }
    }
    DEVICE void stash_inputs(int chunk) const {
        const int row = min((int)blockIdx.z * ROWS + lane_index() / 4, rows - 1);
        const uint4 *from = (const uint4 *)(a.projection_input + row * a.projection.width + chunk * CHUNK);
        UNROLL for (int i = 0; i < CHUNK_QUADS * 2; i++)
            cp_async(&shared.inputs[i][threadIdx.x], from + lane_index() % 4 + i * 4);
    }
    DEVICE void multiply(float (&sums)[LAGS][4]) const {
        UNROLL for (int i = 0; i < CHUNK_QUADS * 2; i++) {
            const uint4 in = shared.inputs[i][threadIdx.x];
            UNROLL for (int lag = 0; lag < LAGS; lag++) {
                const Fragment f = Codec::decode(nullptr, raw[lag], i / 2, 0);
                mma(sums[lag], f.mma_operand(i % 2 * 2), in.x, in.y);
                mma(sums[lag], f.mma_operand(i % 2 * 2 + 1), in.z, in.w);
            }
        }
    }

    /* The whole block calls it. A thread adds up one of the warps' results. */
    DEVICE void reduce(const float (&sums)[LAGS][4], int first_lag, int strip, float scale) const {
        UNROLL for (int i = 0; i < LAGS; i++) {
            shared.partial_sums[i][threadIdx.x / WARP][lane_index()] = {sums[i][0], sums[i][1], sums[i][2],
                                                                        sums[i][3]};
        }
        __syncthreads();
        const int i = threadIdx.x / (THREADS / LAGS), e = threadIdx.x % (THREADS / LAGS), lag = first_lag + i;
        const int row = e / 4 % 4 * 2 + e % 2, step_row = blockIdx.z * ROWS + row,
                  group = strip * TILE + e / 16 * 2 + e / 2 % 2 - first_output(lag) % TILE;
        float sum = 0;
        UNROLL for (int warp = 0; warp < WARPS; warp++) {
            sum += ((const float *)shared.partial_sums[i][warp])[e];
        }
        if (group >= 0 && group < own_groups) {
            shared.dynamic[i][row][group] = sum * scale;
            if (blockIdx.y == CONV_OUTPUT && lag < a.conv.taps && step_row < rows)
                a.conv.dynamic[(step_row * a.conv.taps + lag) * groups + first_group + group] = sum * scale;
        }
        __syncthreads();
    }
};

struct InputArgs : conv_input_args {
    int row_count;
};

/* Grid: chunks of channels, sides, groups of ROWS rows. For the convolution, a warp has one of the rows. */
template <class Codec, int BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS) conv_input(ARGUMENTS(InputArgs) a) {
    auto &shared = *(InputShared *)shared_memory();
    pdl_launch_dependents();
    const block_conv_args &c = a.conv;
    const int warp = warp_index(), row = blockIdx.z * ROWS + warp,
              channel = blockIdx.x * CHUNK + lane_index() * PIECE;
    const bool convolves = blockIdx.y == CONV_INPUT && row < a.row_count;
    const int taps = convolves && channel < c.hidden ? taps_of(c, row) : 0,
              chunks = a.projection.width / CHUNK;
    const float scale = __ldg(a.projection.scale) * a.projection.gain;
    Projection<Codec> projection = {a, shared, a.row_count};
    auto stash_pieces = [&](float4(&to)[LAGS][2][THREADS], const float *from, int stride, int first_lag) {
        UNROLL for (int i = 0; i < LAGS * 2; i++) {
            const int lag = first_lag + i / 2;
            if (lag < taps)
                cp_async(&to[i / 2][i % 2][threadIdx.x], from + lag * stride + channel + i % 2 * 4);
        }
    };

    __shared__ float totals[PIECE][THREADS]; /* there are no registers to spare */
    NO_UNROLL for (int first_lag = 0; first_lag < c.taps; first_lag += LAGS) {
        stash_pieces(shared.base, c.base, c.hidden, first_lag);
        const int strips = max(projection.strips(first_lag), projection.strips(first_lag + 1));
        NO_UNROLL for (int strip = 0; strip < strips; strip++) {
            float sums[LAGS][4] = {};
            NO_UNROLL for (int chunk = warp; chunk < ROUND_UP(chunks, WARPS); chunk += WARPS) {
                projection.fetch_weights(first_lag, strip, min(chunk, chunks - 1));
                pdl_wait(a);
                projection.stash_inputs(min(chunk, chunks - 1));
                cp_async_commit();
                if (strip == 0 && chunk == warp)
                    stash_pieces(shared.normed, a.normed + row * c.hidden, -c.hidden, first_lag);
                cp_async_commit();
                cp_async_wait<1>();
                if (chunk < chunks) projection.multiply(sums);
            }
            projection.reduce(sums, first_lag, strip, scale);
        }
        cp_async_wait<0>();

        const int first_group = group_of(c, channel), into_group = channel - first_group * c.group;
        UNROLL for (int k = 0, group = first_group - projection.first_group, left = c.group - into_group;
                    k < PIECE; k++) {
            float total = first_lag ? totals[k][threadIdx.x] : 0;
            UNROLL for (int i = 0; i < LAGS; i++) {
                auto own = [&](const float4(&pieces)[2][THREADS]) {
                    return ((const float *)&pieces[k / 4][threadIdx.x])[k % 4];
                };
                if (first_lag + i < taps)
                    total = fmaf(own(shared.base[i]) + shared.dynamic[i][warp][group], own(shared.normed[i]),
                                 total);
            }
            totals[k][threadIdx.x] = total;
            if (--left == 0) group++, left = c.group;
        }
    }
    if (!convolves) return;
    f16 *const to = a.next_input.values + row * a.next_input.width;
    UNROLL for (int k = 0; k < PIECE; k += 2) {
        *(uint32_t *)(to + input_index(&a.next_input, channel + k)) =
            half2_pack(totals[k][threadIdx.x] * a.gain, totals[k + 1][threadIdx.x] * a.gain);
    }
}

/* ---- The output side ---- */

struct OutputArgs : add_norm_args {
    block_conv_args conv;
};

/* A thread's piece of a row's kernel for one lag, times the scale of the row that it multiplies. */
DEVICE Piece output_kernel(const OutputArgs &a, int row, int lag, int taps) {
    const block_conv_args &c = a.conv;
    if (lag >= taps) return {};
    Piece kernel = Piece::load(c.base + (CONV_OUTPUT * c.taps + lag) * c.hidden, c.hidden, threadIdx.x);
    const float *dynamic = c.dynamic + (row * c.taps + lag) * (c.hidden / c.group);
    UNROLL for (int i = 0; i < PIECE; i++) {
        kernel.v[i] += __ldcg(dynamic + group_of(c, threadIdx.x * PIECE + i));
    }
    kernel *= __ldcg(a.pending.row_scales + row - lag) * a.pending.gain;
    return kernel;
}

/* A block takes a row, and a thread a piece. */
__global__ void __launch_bounds__(MAX_SLICE_THREADS) conv_add_norm(ARGUMENTS(OutputArgs) a) {
    enum { NORM = 1, RESIDUAL = NORM + 2 }; /* staging buffers */
    __shared__ RmsNormSums squares;
    pdl_launch_dependents();
    const int row = blockIdx.x, source_row = a.gather ? a.gather[row] : row, piece = threadIdx.x;
    const int taps = taps_of(a.conv, source_row);
    stash(staging_at(NORM), a.norm, a.hidden);
    stash(staging_at(RESIDUAL), a.residual + source_row * a.hidden, a.hidden);
    cp_async_commit();
    const InputRotation order(a.next_inputs[0], piece);
    uint4 *const dst = order.destination(row);

    Piece x = {};
    NO_UNROLL for (int lag = 0; lag < taps; lag += LAGS) {
        Piece kernels[LAGS], branch[LAGS];
        UNROLL for (int i = 0; i < LAGS; i++) kernels[i] = output_kernel(a, source_row, lag + i, taps);
        pdl_wait(a);
        UNROLL for (int i = 0; i < LAGS; i++) {
            branch[i] = Piece::load((const float *)a.pending.values + (source_row - lag - i) * a.pending.m,
                                    lag + i < taps ? a.hidden : 0, piece);
        }
        UNROLL for (int i = 0; i < LAGS * PIECE; i++) {
            x.v[i % PIECE] =
                fmaf(kernels[i / PIECE].v[i % PIECE], branch[i / PIECE].v[i % PIECE], x.v[i % PIECE]);
        }
    }
    cp_async_wait<0>();
    x.add(stashed(staging_at(RESIDUAL)), 1);
    if (a.next_residual) x.store(a.next_residual + row * a.hidden, a.hidden, piece);
    squares.publish(x);
    __syncthreads();
    x *= squares.inverse_rms(blockDim.x / WARP, a.hidden, a.eps);
    x *= stashed(staging_at(NORM));
    if (a.normed) x.store(a.normed + row * a.hidden, a.hidden, piece);
    order.store(staging_at(0), dst, x);
}

} // namespace

void launch_conv_input(const device_queue *q, int rows, const conv_input_args *a) {
    const codec_kind codec = a->projection.codec;
    const auto run = codec == CODEC_W4   ? launch<conv_input<W4, 4>, InputArgs>
                     : codec == CODEC_W8 ? launch<conv_input<W8, 2>, InputArgs>
                                         : launch<conv_input<Plain, 1>, InputArgs>;
    run(q, dim3(a->next_input.width / CHUNK, CONV_SIDES, CEIL_DIV(rows, ROWS)), THREADS, sizeof(InputShared),
        {*a, rows});
}

void launch_conv_add_norm(const device_queue *q, int rows, const add_norm_args *a,
                          const block_conv_args *conv) {
    launch_slices<conv_add_norm>(q, rows, slice_threads(a->next_inputs[0].width), 5, OutputArgs{*a, *conv});
}
