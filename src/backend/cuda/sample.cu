/* Top-k, top-p and min-p sampling with Gumbel noise, by the rule in backend/sampling.h. A token's *rank*
 * is an integer key that orders tokens by logit, and its *mass* is its probability in fixed point.
 *
 * sample_chunks applies penalties and the mask, and finds the best token of each chunk. The k best tokens
 * then lie in the k best chunks, so `sample`, with one block for each output, gathers a short list of
 * candidates and selects among them. Nothing is sorted. */
#include "backend/cuda/device.cuh"

namespace {

using Rank = unsigned long long; /* a sampling_rank, as the atomics spell it */
constexpr Rank NOT_FINITE = ~0ULL;
constexpr int THREADS = SAMPLE_CHUNK, CHUNK_THREADS = 256, SHORT_LIST = THREADS / 4;

DEVICE Rank warp_max(Rank x) {
    const uint32_t high = __reduce_max_sync(ALL_LANES, (uint32_t)(x >> 32));
    return (Rank)high << 32 | __reduce_max_sync(ALL_LANES, x >> 32 == high ? (uint32_t)x : 0);
}

template <class Reduce> DEVICE Rank block_reduce(Rank x, Reduce reduce_warp) {
    __shared__ Rank warps[WARP];
    x = reduce_warp(x);
    __syncthreads();
    if (lane_index() == 0) warps[threadIdx.x / WARP] = x;
    __syncthreads();
    return reduce_warp(lane_index() < (int)blockDim.x / WARP ? warps[lane_index()] : 0);
}

DEVICE Rank block_max(Rank x) {
    return block_reduce(x, [](Rank own) { return warp_max(own); });
}

DEVICE Rank block_sum(Rank x) {
    return block_reduce(x, [](Rank own) { return warp_sum(own); });
}

/* Grid: chunks of the padded vocabulary, outputs. */
__global__ void __launch_bounds__(CHUNK_THREADS) sample_chunks(ARGUMENTS(sample_args) a) {
    __shared__ float chunk[SAMPLE_CHUNK];
    pdl_launch_dependents();
    const sample_request &o = a.outputs[blockIdx.y];
    const int first = blockIdx.x * SAMPLE_CHUNK, count = MIN(SAMPLE_CHUNK, a.vocab - first);
    const int adjustments = o.adjustment_count;
    float *logits = a.logits + (size_t)blockIdx.y * a.stride + first;
    pdl_wait(a);

    for (int i = threadIdx.x; i < a.exact_count; i += CHUNK_THREADS) {
        const unsigned at = __ldg(a.exact_ids + i) - first;
        if (at < SAMPLE_CHUNK) logits[at] = __ldcg(a.exact + (size_t)blockIdx.y * a.exact_stride + i);
    }
    __syncthreads();

    Rank best = 0;
    UNROLL for (int iter = 0; iter < SAMPLE_CHUNK / CHUNK_THREADS; iter++) {
        const int i = iter * CHUNK_THREADS + threadIdx.x;
        const float logit = chunk[i] = i < count ? __ldcg(logits + i) : 0.0F;
        if (i < count) best = MAX(best, isfinite(logit) ? sampling_rank(logit, first + i) : NOT_FINITE);
    }
    Rank *chunk_best = (Rank *)a.chunk_best + blockIdx.y * 2 * gridDim.x + blockIdx.x;
    chunk_best[gridDim.x] = best = block_max(best);

    if (adjustments || o.mask) {
        for (int i = threadIdx.x; i < adjustments; i += CHUNK_THREADS) {
            const unsigned at = o.adjustments[i].token - first;
            if (at < SAMPLE_CHUNK) chunk[at] = sampling_adjust(chunk[at], o.adjustments + i, &o.sampling);
        }
        __syncthreads();
        best = 0;
        for (int i = threadIdx.x; i < count; i += CHUNK_THREADS) {
            const float logit = !o.mask || sampling_allows(o.mask, first + i) ? chunk[i] : -INFINITY;
            a.adjusted[(size_t)blockIdx.y * a.stride + first + i] = logit;
            best = MAX(best, sampling_rank(logit, first + i));
        }
        best = block_max(best);
    }
    chunk_best[0] = best;
}

/* Ranks in device memory, in no order. */
struct List {
    Rank *ranks;
    int count;

    template <class Visit> DEVICE void each(Visit visit) const {
        for (int i = threadIdx.x; i < count; i += THREADS) visit(__ldcg(ranks + i));
    }

    /* The threshold that keeps the fewest best ranks whose weights reach `target`, which must be above
     * zero and within reach. */
    template <class Weigh> DEVICE Rank select(Rank target, Weigh weigh) const {
        return count <= SHORT_LIST ? select_by_counting(target, weigh) : radix_select(target, weigh);
    }

    /* Four threads add up the weights from each candidate up. */
    template <class Weigh> DEVICE Rank select_by_counting(Rank target, Weigh weigh) const {
        __shared__ Rank entries[SHORT_LIST][2];
        const int own = threadIdx.x / 4;
        const Rank rank = own < count ? __ldcg(ranks + own) : 0;
        if (own < count && threadIdx.x % 4 == 0) entries[own][0] = rank, entries[own][1] = weigh(rank);
        __syncthreads();
        Rank sum = 0;
        for (int i = threadIdx.x % 4; own < count && i < count; i += 4)
            sum += entries[i][0] >= rank ? entries[i][1] : 0;
        return block_max(warp_sum(sum, 4) >= target ? rank : 0);
    }

    /* Finds the threshold a byte at a time, until its bin has one candidate. */
    template <class Weigh> DEVICE Rank radix_select(Rank target, Weigh weigh) const {
        constexpr int BINS = 256, LANE_BINS = BINS / WARP;
        __shared__ Rank weights[BINS], above;
        __shared__ int members[BINS], edge, edge_members;
        Rank threshold = 0;
        for (int shift = 56; shift >= 0; shift -= 8) {
            if (threadIdx.x < BINS) weights[threadIdx.x] = 0, members[threadIdx.x] = 0;
            __syncthreads();
            each([&](Rank rank) {
                Rank bin = (rank ^ threshold) >> shift;
                if (bin < BINS) atomicAdd(weights + bin, weigh(rank)), atomicAdd(members + bin, 1);
            });
            __syncthreads();
            if (threadIdx.x < WARP) {
                const int first_bin = BINS - 1 - threadIdx.x * LANE_BINS;
                Rank own = 0;
                UNROLL for (int i = 0; i < LANE_BINS; i++) own += weights[first_bin - i];
                Rank sum = own;
                UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
                    Rank before = __shfl_up_sync(ALL_LANES, sum, distance);
                    if ((int)threadIdx.x >= distance) sum += before;
                }
                sum -= own;
                UNROLL for (int i = 0; i < LANE_BINS; i++) {
                    if (sum < target && sum + weights[first_bin - i] >= target)
                        edge = first_bin - i, edge_members = members[first_bin - i], above = sum;
                    sum += weights[first_bin - i];
                }
            }
            __syncthreads();
            threshold |= (Rank)edge << shift;
            target -= above;
            if (edge_members == 1) break;
        }
        return threshold;
    }

    DEVICE Rank top_k_threshold(int k) const {
        return k >= count ? 0 : select(k, [](Rank) { return 1ULL; });
    }
};

/* One output's logits, adjusted or not, with the best of each chunk. */
struct Logits {
    const float *values;
    List chunks;
    int vocab;

    DEVICE Rank best() const {
        Rank own = 0;
        chunks.each([&](Rank rank) { own = MAX(own, rank); });
        return block_max(own);
    }

    DEVICE Rank total_mass(float max_logit, float temperature) const {
        Rank sum = 0;
        UNROLL_BY(8) for (int i = threadIdx.x; i < vocab; i += THREADS) {
            sum += sampling_mass(__ldcg(values + i), max_logit, temperature);
        }
        return block_sum(sum);
    }

    /* Every token at or above `threshold`. The block searches each chunk that has any. */
    DEVICE List gather(Rank threshold, Rank *storage) const {
        constexpr int BATCH = 8;
        __shared__ int count, live_count;
        __shared__ uint16_t live[MAX_VOCAB / SAMPLE_CHUNK];
        __syncthreads();
        if (threadIdx.x == 0) count = live_count = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < chunks.count; i += THREADS)
            if (__ldcg(chunks.ranks + i) >= threshold) live[atomicAdd(&live_count, 1)] = i;
        __syncthreads();

        const float min_logit = threshold ? sampling_rank_value(threshold) : -INFINITY;
        NO_UNROLL for (int first = 0; first < live_count; first += BATCH) {
            int tokens[BATCH];
            float logits[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) {
                tokens[i] = first + i < live_count ? live[first + i] * SAMPLE_CHUNK + threadIdx.x : vocab;
                logits[i] = tokens[i] < vocab ? __ldcg(values + tokens[i]) : 0.0F;
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                if (tokens[i] >= vocab || logits[i] < min_logit) continue;
                const Rank rank = sampling_rank(logits[i], tokens[i]);
                if (rank >= threshold) storage[atomicAdd(&count, 1)] = rank;
            }
        }
        __syncthreads();
        return {storage, count};
    }
};

DEVICE int32_t draw(const Logits &logits, const sample_request &o, Rank *storage) {
    const sampling_params p = o.sampling;
    const Rank first = logits.best();
    const float max_logit = sampling_rank_value(first);
    if (p.temperature == 0 || !isfinite(max_logit)) return sampling_rank_token(first);
    auto mass = [&](Rank rank) -> Rank {
        return sampling_mass(sampling_rank_value(rank), max_logit, p.temperature);
    };
    auto threshold_at = [&](float log_mass) {
        return (Rank)sampling_rank(nextafterf(max_logit + log_mass * p.temperature, -INFINITY), INT32_MAX);
    };

    /* Below e^-28 of the best, a token has no mass, and no noise can make it win. */
    Rank threshold = threshold_at(-28), total = 0;
    if (p.top_k > 0) {
        const Rank chunk_threshold = logits.chunks.top_k_threshold(p.top_k);
        threshold = MAX(threshold, chunk_threshold);
    } else if (p.top_p < 1) {
        /* Tokens this light cannot, all together, make up what top_p leaves out. */
        total = logits.total_mass(max_logit, p.temperature);
        const Rank light = threshold_at(logf((1 - p.top_p) / logits.vocab) - 1);
        threshold = MAX(threshold, light);
    }
    const List list = logits.gather(threshold, storage);
    if (p.top_k > 0) threshold = list.top_k_threshold(p.top_k);
    if (p.top_p < 1) {
        if (p.top_k > 0) {
            list.each([&](Rank rank) { total += rank >= threshold ? mass(rank) : 0; });
            total = block_sum(total);
        }
        const Rank nucleus = list.select(MAX(sampling_share(total, p.top_p), 1), mass);
        threshold = MAX(threshold, nucleus);
    }

    const Rank min_mass = sampling_share(SAMPLING_FULL_MASS, p.min_p);
    Rank winner = 0;
    list.each([&](Rank rank) {
        if (rank < threshold || mass(rank) < min_mass) return;
        const int32_t token = sampling_rank_token(rank);
        const Rank score = sampling_rank(
            sampling_score(sampling_rank_value(rank), max_logit, p.temperature, o.draw, token), token);
        winner = MAX(winner, score);
    });
    return sampling_rank_token(block_max(winner));
}

DEVICE void report_logprobs(const Logits &logits, float max_logit, int32_t token, int count, Rank *storage,
                            sample_result *result) {
    const Rank total = logits.total_mass(max_logit, 1);
    if (threadIdx.x == 0) result->logprob = sampling_logprob(__ldcg(logits.values + token), max_logit, total);
    if (count == 0) return;

    const List list = logits.gather(logits.chunks.top_k_threshold(count), storage);
    Rank last = NOT_FINITE;
    for (int i = 0; i < min(count, list.count); i++) {
        Rank next = 0;
        list.each([&](Rank rank) { next = rank < last ? MAX(next, rank) : next; });
        last = block_max(next);
        if (threadIdx.x == 0)
            result->top[i] = {sampling_rank_token(last),
                              sampling_logprob(sampling_rank_value(last), max_logit, total)};
    }
}

/* Grid: outputs. */
__global__ void __launch_bounds__(THREADS) sample(ARGUMENTS(sample_args) a) {
    const sample_request o = a.outputs[blockIdx.x];
    const size_t offset = (size_t)blockIdx.x * a.stride;
    const int chunks = CEIL_DIV(a.stride, SAMPLE_CHUNK), used = CEIL_DIV(a.vocab, SAMPLE_CHUNK);
    Rank *chunk_best = (Rank *)a.chunk_best + blockIdx.x * 2 * chunks,
         *storage = (Rank *)a.candidates + offset;
    const Logits adjusted = {
        (o.adjustment_count || o.mask ? a.adjusted : a.logits) + offset, {chunk_best, used}, a.vocab};
    const Logits unadjusted = {a.logits + offset, {chunk_best + chunks, used}, a.vocab};
    sample_result *result = a.results + blockIdx.x;
    pdl_wait(a);

    const Rank best = unadjusted.best();
    const int32_t token = best == NOT_FINITE ? -1 : o.forced >= 0 ? o.forced : draw(adjusted, o, storage);
    if (threadIdx.x == 0) result->token = a.sampled[blockIdx.x] = token;
    if (token >= 0 && o.logprobs >= 0)
        report_logprobs(unadjusted, sampling_rank_value(best), token, o.logprobs, storage, result);
}

} // namespace

void launch_sample(const device_queue *q, int outputs, const sample_args *a) {
    launch<sample_chunks>(q, dim3(CEIL_DIV(a->stride, SAMPLE_CHUNK), outputs), CHUNK_THREADS, 0, *a);
    launch<sample>(q, outputs, THREADS, 0, *a);
}
