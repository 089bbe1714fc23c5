/* DeltaNet's convolution, for a step in which some span has more than one row. */
#include "backend/cuda/convolution.cuh"

namespace {

/* Derives the rates of some of a span's rows. */
DEVICE void store_rates(const deltanet_args &a, const device_span &span, int first, int count) {
    for (int k = threadIdx.x; k < count * a.value_heads; k += blockDim.x) {
        const Rates rates = {a, k % a.value_heads};
        ((float4 *)a.rates)[(first_input(a, span) + first) * a.value_heads + k] =
            Rates::derive(rates.constants(), rates.fetch(span.first_row + first + k / a.value_heads));
    }
}

/* Grid: rows; slices, and one more block for the rates. For a step of trials, which leave the history alone,
 * and single rows. A block stages the whole of a product, which is far less than the taps and the history
 * that it leaves to the others. */
__global__ void __launch_bounds__(SLICE_THREADS, 4) convolve_rows(ARGUMENTS(deltanet_args) a) {
    constexpr int TURNS = WideStage::TURNS;
    admit_next_kernel();
    const bool rates = blockIdx.y == gridDim.y - 1;
    const int row = blockIdx.x, piece = own_piece(blockIdx.y);
    const device_span span = a.spans[a.rows[row].span];
    const int own = row - span.first_row, earlier = min(own, HISTORY);
    const Unrotation from(a.qkv, piece, WideStage::PIECES);
    Convolution convolution(a, span, piece);
    convolution.recall(span.position + own, earlier);
    uint4 echo = settled(convolution.echo(earlier));
    convolution.park(CONV_TAPS * TURNS);
    const uint4 sv = from.signs(0);
    const WideStage stage(from, row, piece & -WideStage::PIECES, WideStage::PIECES);
    await_previous_kernel(a);

    if (rates) return store_rates(a, span, own, 1);
    ROLLED for (int i = 0; i <= earlier; i++) stage.run(relay_at(i * TURNS), -i);
    __syncthreads();
    convolution.unpark(CONV_TAPS * TURNS);
    UNROLL for (int i = HISTORY; i > 0; i--) {
        if (i <= earlier)
            echo = convolution.add_tap(echo, HISTORY - i,
                                       from.finish(relay_at(i * TURNS), row - i, sv).halves());
    }
    const uint4 x = from.finish(relay_at(0), row, sv).halves();
    convolution.store(first_input(a, span) + own, echo, x);
    if (convolution.present())
        *(span.record < 0 ? convolution.remembered(span.position) : recorded(a, span, own, piece)) = x;
}

struct RunArgs {
    deltanet_args all;
    int spans, run; /* the rows in a run: at least HISTORY */
};

/* Grid: runs, slices. A block convolves a run of rows, after the three before them. A span's first run alone
 * touches the history, so it also goes through the span's last three rows. Those runs have the first blocks.
 * Each other block has the later run, if any, that starts in its own stretch of the step. */
__global__ void __launch_bounds__(MAX_SLICE_THREADS) convolve_runs(ARGUMENTS(RunArgs) args) {
    const deltanet_args &a = args.all;
    const int stretch = ((int)blockIdx.x - args.spans) * args.run;
    const device_span span = a.spans[stretch < 0 ? blockIdx.x : a.rows[stretch].span];
    const int first = stretch < 0 ? 0 : ROUND_UP(stretch - span.first_row, args.run);
    if (stretch >= 0 && (first == 0 || first >= span.rows)) return;
    const int end = min(first + args.run, span.rows), piece = own_piece(blockIdx.y);
    const bool remembers = first == 0 && span.record < 0;
    const Unrotation from(a.qkv, piece);
    const uint4 sv = from.signs(0), *const source = from.source(span.first_row);
    Convolution convolution(a, span, piece);
    if (first == 0) convolution.recall(span.position);
    convolution.park(2);
    const int count = end - max(first - HISTORY, 0), tail = remembers ? min(span.rows - end, HISTORY) : 0;
    auto row_at = [&](int turn) { return (turn < count ? end : span.rows - tail) + turn - count; };
    auto fetch = [&](int turn) {
        return source && turn < count + tail ? __ldca(source + row_at(turn) * (a.qkv.m / PIECE)) : uint4{};
    };
    await_previous_kernel();

    uint4 fetched = fetch(0);
    if (blockIdx.y == 0) store_rates(a, span, first, end - first);
    admit_next_kernel();
    ROLLED for (int turn = 0; turn < count + tail; turn++) {
        const int i = row_at(turn);
        uint4 *const relay = relay_at(turn % 2);
        from.stage(relay, fetched);
        fetched = fetch(turn + 1);
        __syncthreads();
        const uint4 x = from.finish(relay, span.first_row + i, sv).halves();
        if (i >= first && i < end) {
            convolution.unpark(2);
            convolution.store(first_input(a, span) + i, convolution.echo(), x);
            if (span.record >= 0 && convolution.present()) *recorded(a, span, i, piece) = x;
        }
        convolution.push(x);
    }
    if (remembers) convolution.remember(span.position + span.rows);
}

} // namespace

void launch_convolve(const device_queue *q, int rows, int spans, const deltanet_args *a) {
    if (a->longest > 1) {
        const int threads = slice_threads(a->qkv.m, a->qkv.sv),
                  slices = CEIL_DIV(a->channels, threads * PIECE);
        const int blocks = MAX(q->processors - spans + 1, CEIL_DIV(q->processors, 2));
        const int run = MAX(CEIL_DIV(rows, blocks), HISTORY);
        launch_slices<convolve_runs>(q, dim3(spans + CEIL_DIV(rows, run), slices), threads, 2 + CONV_TAPS,
                                     RunArgs{*a, spans, run});
    } else {
        launch_slices<convolve_rows>(q, dim3(rows, CEIL_DIV(a->channels, SLICE_THREADS * PIECE) + 1),
                                     SLICE_THREADS, CONV_TAPS * (WideStage::TURNS + 1), *a);
    }
}
