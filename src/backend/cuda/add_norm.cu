/* Fused residual add and RMSNorm, which starts every sublayer. It also applies the Hadamard transforms of the
 * trellis matrices on either side, whose signs and scales are `sv` and `su`:
 *
 *     residual += sv * H pending            unrotate the last sublayer's output, or each of its experts'
 *     input = H (su * RMSNorm(residual))    rotate, once for each of the next matrices
 *
 * A block takes a row, and a thread a *piece* of 8 values. A *pair* is a row and one of its routed experts.
 * An unrotation has three phases, so that all loads overlap: `fetch` loads, `stage` does the first half of
 * the transform into a staging buffer in shared memory, and after a barrier `finish` does the second. */
#include "backend/cuda/row_ops.cuh"

namespace {

/* The staging buffers. What is needed only later is stashed there, since a spilled register costs a trip
 * to L2. */
enum { PENDING, RESIDUAL, NORM = RESIDUAL + 2, ROUTED = NORM + 2 };

/* The weighted sum of a row's routed experts, all staged at once. Each has two buffers: its values, and
 * its sv. */
struct StagedExperts {
    const Unrotation from;
    const int top_k;
    const int first_pair;
    const uint4 *const source;
    float weight; /* of the lane's expert */

    DEVICE StagedExperts(const add_norm_args &a, int row)
        : from(a.pending_routed, threadIdx.x), top_k(a.route.top_k), first_pair(row * top_k),
          source(from.source(first_pair)) {
        const int pair = first_pair + min(lane_index(), top_k - 1), own = __ldcg(a.route.topk_ids + pair);
        const bool present = threadIdx.x * PIECE < from.p.m;
        weight = __ldcg(a.route.topk_weights + pair) * from.scale_of(pair);
        NO_UNROLL for (int i = 0; i < top_k; i++) {
            const uint4 *sv = (const uint4 *)(from.p.sv + __shfl_sync(ALL_LANES, own, i) * from.p.m);
            cp_async(&staging_at(ROUTED + 1 + 2 * i)[threadIdx.x], sv + (present ? threadIdx.x : 0), present);
        }
    }
    DEVICE void fetch() const {
        const uint4 *values = source ? source : (const uint4 *)from.p.values;
        NO_UNROLL for (int i = 0; i < top_k; i++) {
            cp_async(&staging_at(ROUTED + 2 * i)[from.across_slot], values + i * (from.p.m / PIECE), source);
        }
    }
    /* Four at a time, so that their `mma` overlap. Past the last expert, they repeat it to no effect. */
    DEVICE void stage() const {
        NO_UNROLL for (int first = 0; first < top_k; first += 4) {
            uint4 fetched[4];
            UNROLL for (int i = 0; i < 4; i++) {
                fetched[i] = staging_at(ROUTED + 2 * min(first + i, top_k - 1))[from.across_slot];
            }
            UNROLL for (int i = 0; i < 4; i++)
                from.stage(staging_at(ROUTED + 2 * min(first + i, top_k - 1)), fetched[i]);
        }
    }
    DEVICE void add_to(Piece &x) const {
        UNROLL_BY(2) for (int i = 0; i < top_k; i++) {
            x.add(
                from.finish_rotated(staging_at(ROUTED + 2 * i), staging_at(ROUTED + 1 + 2 * i)[threadIdx.x]),
                __shfl_sync(ALL_LANES, weight, i));
        }
    }
};

struct NoExperts {
    DEVICE NoExperts(const add_norm_args &, int) {}
    DEVICE void fetch() const {}
    DEVICE void stage() const {}
    DEVICE void add_to(Piece &) const {}
};

/* The same, one expert at a time: for those that are not rotated, or too many for shared memory. */
struct SerialExperts : NoExperts {
    const add_norm_args &a;
    const int row;

    DEVICE SerialExperts(const add_norm_args &a, int row) : NoExperts(a, row), a(a), row(row) {}
    DEVICE void add_to(Piece &x) const {
        NO_UNROLL for (int pair = row * a.route.top_k; pair < (row + 1) * a.route.top_k; pair++) {
            const Unrotation from(a.pending_routed, threadIdx.x);
            __syncthreads();
            from.stage(staging_at(0), from.fetch(from.source(pair)));
            __syncthreads();
            x.add(from.finish_unscaled(staging_at(0), pair, from.signs(__ldcg(a.route.topk_ids + pair))),
                  __ldcg(a.route.topk_weights + pair) * from.scale_of(pair));
        }
    }
};

/* Grid: rows and, if SPREAD, next_inputs. Otherwise a block makes all of its row's inputs. */
template <class Routed, bool SPREAD>
__global__ void __launch_bounds__(MAX_SLICE_THREADS) add_norm(ARGUMENTS(add_norm_args) a) {
    __shared__ RmsNormSums squares;
    pdl_launch_dependents();
    const int row = blockIdx.x, source_row = a.gather ? a.gather[row] : row, piece = threadIdx.x;
    stash(staging_at(NORM), a.norm, a.hidden);
    const Routed routed = {a, source_row};
    const Unrotation pending(a.pending, piece);
    const InputRotation rotate(a.next_inputs[blockIdx.y], piece);
    const uint4 sv = pending.signs(0), su = rotate.signs(0), *source = pending.source(source_row);
    const float weight =
        (a.pending_weight ? __ldcg(a.pending_weight + source_row) : 1.0F) * pending.scale_of(source_row);
    uint4 *const dst = rotate.destination(row);
    pdl_wait(a);

    const uint4 fetched = pending.fetch(source);
    stash(staging_at(RESIDUAL), a.residual ? a.residual + (size_t)source_row * a.hidden : a.norm,
          a.residual ? a.hidden : 0);
    routed.fetch();
    cp_async_commit();
    pending.stage(staging_at(PENDING), fetched);
    cp_async_wait<0>();
    routed.stage();
    __syncthreads();
    Piece x = pending.finish_unscaled(staging_at(PENDING), source_row, sv);
    x *= weight;
    routed.add_to(x);
    x.add(stashed(staging_at(RESIDUAL)), 1);
    if (blockIdx.y == 0 && a.next_residual)
        x.store(a.next_residual + (size_t)row * a.hidden, a.hidden, piece);
    squares.publish(x);
    __syncthreads();
    x *= squares.inverse_rms(blockDim.x / WARP, a.hidden, a.eps);
    x *= stashed(staging_at(NORM));
    rotate.store(staging_at(0), dst, rotate.with_signs(x, su));
    if (blockIdx.y > 0) return;

    if (a.normed) x.store(a.normed + (size_t)row * a.hidden, a.hidden, piece);
    NO_UNROLL for (int i = 1; !SPREAD && i < a.next_input_count; i++) {
        const InputRotation other(a.next_inputs[i], piece);
        other.store(staging_at(i % 2), other.destination(row), other.with_signs(x, other.signs(0)));
    }
    if (a.normed && row == 0 && a.route.group_size > 1) {
        NO_UNROLL for (int i = threadIdx.x; i <= a.route.experts; i += blockDim.x) a.route.counts[i] = 0;
    }
}

/* After the experts, programmatic dependent launch cannot start this kernel early, so the next matmul would
 * start with it and slow it. That launch is therefore exclusive: it keeps other blocks off its SMs. */
template <class Routed>
void launch_with(const device_queue *q, int rows, int threads, int buffers, const add_norm_args &a) {
    if (rows * a.next_input_count <= 2 * q->sm_count)
        launch_spread<add_norm<Routed, true>>(q, dim3(rows, a.next_input_count), threads, buffers, a,
                                              a.pending_routed.m > 0);
    else
        launch_slices<add_norm<Routed, false>>(q, rows, threads, buffers, a);
}

} // namespace

void launch_add_norm(const device_queue *q, int rows, const add_norm_args *a) {
    int length = MAX(a->hidden, MAX(a->pending.m, a->pending_routed.m));
    for (int i = 0; i < a->next_input_count; i++) length = MAX(length, a->next_inputs[i].width);
    const int threads = slice_threads(length), buffers = ROUTED + 2 * a->route.top_k;
    if (a->pending_routed.m == 0)
        launch_with<NoExperts>(q, rows, threads, ROUTED, *a);
    else if (a->pending_routed.sv && buffers * threads * (int)sizeof(uint4) < q->shared_limit - 2048)
        launch_with<StagedExperts>(q, rows, threads, buffers, *a);
    else
        launch_with<SerialExperts>(q, rows, threads, ROUTED, *a);
}
