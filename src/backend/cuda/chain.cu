/* Completes a chained step's metadata from the results of the step before, which the host has yet to see. */
#include "backend/cuda/device.cuh"

namespace {

/* Grid: rows. */
__global__ void __launch_bounds__(WARP) chain(ARGUMENTS(chain_args) a) {
    if (threadIdx.x) return;
    const int32_t token = a.sampled[blockIdx.x];
    const end_list ends = a.ends[blockIdx.x];
    a.rows[blockIdx.x].token = max(token, 0);
    if (sampling_halts(token, ends.tokens, ends.count)) a.spans[blockIdx.x].state = a.sink;
}

/* Grid: spans. A lane takes one row of each step. */
__global__ void __launch_bounds__(WARP) chain_draft(ARGUMENTS(chain_draft_args) a) {
    const device_span &verified = a.verified_spans[blockIdx.x];
    device_span &span = a.spans[blockIdx.x];
    const int lane = threadIdx.x, drafted = verified.rows - 1, row = verified.first_row + min(lane, drafted);
    const int32_t token = a.sampled[row];
    const bool matches = lane < drafted && a.verified_rows[row + 1].token == token;
    const int accepted = __ffs(~__ballot_sync(ALL_LANES, matches)) - 1, rejected = drafted - accepted;
    const int32_t anchor = __shfl_sync(ALL_LANES, token, accepted);
    if (lane >= span.rows) return;

    device_row &own = a.rows[span.first_row + lane];
    own.position -= rejected; /* a draft has no M-RoPE */
    if (lane) return;
    own.token = max(anchor, 0);
    span.position -= rejected;
    if (a.ring_spans) a.ring_spans[blockIdx.x].position -= rejected;
}

} // namespace

void launch_chain(const device_queue *q, int rows, const chain_args *a) {
    launch_serial<chain>(q, rows, WARP, 0, *a);
}

void launch_chain_draft(const device_queue *q, int spans, const chain_draft_args *a) {
    launch_serial<chain_draft>(q, spans, WARP, 0, *a);
}
