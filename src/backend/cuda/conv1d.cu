/* DeltaNet's convolution, for a step in which some span has more than one row. */
#include "backend/cuda/conv1d.cuh"

namespace {

/* Stores g and beta for some of a span's rows. */
DEVICE void store_g_beta(const deltanet_args &a, const device_span &span, int first, int count) {
    for (int k = threadIdx.x; k < count * a.value_heads; k += blockDim.x) {
        const GBeta g_beta = {a, k % a.value_heads};
        ((float4 *)a.g_beta)[(first_input(a, span) + first) * a.value_heads + k] =
            GBeta::derive(g_beta.constants(), g_beta.fetch(span.first_row + first + k / a.value_heads));
    }
}

/* For a step of verified spans and single rows, whose convolution is left to delta_verify. Grid: rows,
 * slices. */
__global__ void __launch_bounds__(SLICE_THREADS, 4) unrotate_qkv(ARGUMENTS(deltanet_args) a) {
    pdl_launch_dependents();
    const int row = blockIdx.x, piece = own_piece(blockIdx.y);
    const device_span span = a.spans[a.rows[row].span];
    const Unrotation from(a.qkv, piece, RowStager::PIECES);
    const uint4 sv = from.signs(0);
    const RowStager stage(from, row, piece & -RowStager::PIECES, RowStager::PIECES);
    uint4 *const to = materialize(kept_input(a, span, row - span.first_row, piece));
    pdl_wait(a);

    stage.run();
    __syncthreads();
    const uint4 x = from.finish(staging_at(0), row, sv).halves();
    if (piece * PIECE < a.channels) *to = x;
}

struct RunArgs {
    deltanet_args all;
    int spans;
    int run; /* the rows in a run: at least CONV_STATE_ROWS */
};

/* Grid: runs, slices. A block convolves a run of rows, after reading the three before them. Only a span's
 * first run touches the state, so it also goes through the span's last three rows. Those runs have the
 * first blocks. Each other block takes the later run, if any, that starts among its own `run` rows of the
 * step. */
__global__ void __launch_bounds__(MAX_SLICE_THREADS) conv1d_prefill(ARGUMENTS(RunArgs) args) {
    const deltanet_args &a = args.all;
    const int block_row = ((int)blockIdx.x - args.spans) * args.run;
    const device_span span = a.spans[block_row < 0 ? blockIdx.x : a.rows[block_row].span];
    const int first = block_row < 0 ? 0 : ROUND_UP(block_row - span.first_row, args.run);
    if (block_row >= 0 && (first == 0 || first >= span.rows)) return;
    const int end = min(first + args.run, span.rows), piece = own_piece(blockIdx.y);
    const bool writes_state = first == 0 && span.replay_row < 0;
    const Unrotation from(a.qkv, piece);
    const uint4 sv = from.signs(0), *const source = from.source(span.first_row);
    Conv1d conv(a, span, piece);
    if (first == 0) conv.load_state(span.position);
    conv.stash(2);
    const int count = end - max(first - CONV_STATE_ROWS, 0),
              tail = writes_state ? min(span.rows - end, CONV_STATE_ROWS) : 0;
    auto row_at = [&](int iter) { return (iter < count ? end : span.rows - tail) + iter - count; };
    auto fetch = [&](int iter) {
        return source && iter < count + tail ? __ldca(source + row_at(iter) * (a.qkv.m / PIECE)) : uint4{};
    };
    pdl_wait();

    uint4 fetched = fetch(0);
    if (blockIdx.y == 0) store_g_beta(a, span, first, end - first);
    pdl_launch_dependents();
    NO_UNROLL for (int iter = 0; iter < count + tail; iter++) {
        const int i = row_at(iter);
        uint4 *const staging = staging_at(iter % 2);
        from.stage(staging, fetched);
        fetched = fetch(iter + 1);
        __syncthreads();
        const uint4 x = from.finish(staging, span.first_row + i, sv).halves();
        if (i >= first && i < end) {
            conv.unstash(2);
            conv.store(first_input(a, span) + i, conv.past_sum(), x);
            if (span.replay_row >= 0 && conv.present()) *replay_record(a, span, i, piece) = x;
        }
        conv.push(x);
    }
    if (writes_state) conv.store_state(span.position + span.rows);
}

} // namespace

void launch_conv1d(const device_queue *q, int rows, int spans, const deltanet_args *a) {
    if (a->max_span_rows > 1) {
        const int threads = slice_threads(a->qkv.m, a->qkv.sv),
                  slices = CEIL_DIV(a->channels, threads * PIECE);
        const int blocks = MAX(q->sm_count - spans + 1, CEIL_DIV(q->sm_count, 2));
        const int run = MAX(CEIL_DIV(rows, blocks), CONV_STATE_ROWS);
        launch_slices<conv1d_prefill>(q, dim3(spans + CEIL_DIV(rows, run), slices), threads, 2 + CONV_TAPS,
                                      RunArgs{*a, spans, run});
    } else {
        launch_slices<unrotate_qkv>(q, dim3(rows, CEIL_DIV(a->channels, SLICE_THREADS * PIECE)),
                                    SLICE_THREADS, RowStager::ITERS, *a);
    }
}
