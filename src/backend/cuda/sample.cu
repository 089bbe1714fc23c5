/* Top-k, top-p and min-p sampling with Gumbel noise, by the rule in backend/sampling.h. A token's *rank*
 * is an integer key that orders tokens by logit, and its *mass* is its probability in fixed point.
 *
 * `summarize` applies penalties and the mask, and finds the best token of each *group*. The k best tokens
 * then lie in the k best groups, so `sample`, with one block for each output, gathers a short list of
 * candidates and selects among them. Nothing is sorted. Where no token is cut off, `summarize` also draws one
 * from each group, and those are the candidates.
 *
 * Likely tokens have low ids, so the vocabulary is dealt out to the groups, a piece of 8 tokens at a time. A
 * warp takes a group, and a lane one of its pieces. */
#include "backend/cuda/slice.cuh"

namespace {

using Rank = unsigned long long; /* a sampling_rank, as the atomics spell it */
constexpr Rank NOT_FINITE = ~0ULL;
constexpr int THREADS = 1024, SHORT_LIST = THREADS / 4, BLOCK_GROUPS = 8;
constexpr int SUMMARY_THREADS = BLOCK_GROUPS * WARP;
static_assert(SAMPLE_GROUP == WARP * PIECE);

struct Args : sample_args {
    int groups;

    DEVICE Rank *summaries_of(int output, int field) const {
        return (Rank *)summaries + (output * SUMMARY_FIELDS + field) * groups;
    }
    DEVICE int lane_piece(int group) const {
        return lane_index() * groups + group;
    }
};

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

OUT_OF_LINE Rank block_max(Rank x) {
    return block_reduce(x, [](Rank own) { return warp_max(own); });
}

OUT_OF_LINE Rank block_sum(Rank x) {
    return block_reduce(x, [](Rank own) { return warp_sum(own); });
}

/* The best of a warp's group, given each lane's piece. */
DEVICE Rank group_best(const Piece &logits, int piece, int vocab) {
    float best = logits.v[0];
    int token = piece * PIECE;
    UNROLL for (int i = 1; i < PIECE; i++) {
        if (piece * PIECE + i < vocab && logits.v[i] > best) best = logits.v[i], token = piece * PIECE + i;
    }
    return warp_max(token < vocab ? sampling_rank(best, token) : 0);
}

/* The token that wins the draw among a warp's group, whose `best` is finite. */
DEVICE Rank group_winner(const Piece &logits, int piece, int vocab, Rank best, const sample_request &o) {
    Rank top_score = 0, winner = 0;
    UNROLL for (int i = 0; i < PIECE; i++) {
        const int token = piece * PIECE + i;
        const Rank score = sampling_rank(
            sampling_score(logits.v[i], sampling_rank_value(best), o.sampling.temperature, o.draw, token),
            token);
        if (token < vocab && score > top_score) top_score = score, winner = sampling_rank(logits.v[i], token);
    }
    return warp_max(top_score == warp_max(top_score) ? winner : 0);
}

/* A block's logits, in shared memory. */
struct BlockLogits {
    Piece pieces[WARP][BLOCK_GROUPS];

    /* Neighbouring threads load neighbouring pieces. */
    DEVICE void load(const Args &a, const float *row) {
        const int lane = threadIdx.x / BLOCK_GROUPS, warp = threadIdx.x % BLOCK_GROUPS;
        at(lane, warp) = Piece::load(row, a.vocab, lane * a.groups + blockIdx.x * BLOCK_GROUPS + warp);
        __syncthreads();
    }
    DEVICE Piece &at(unsigned lane, unsigned warp) {
        return pieces[lane][(warp ^ lane) % BLOCK_GROUPS]; /* swizzled against bank conflicts */
    }
    DEVICE Piece own() {
        return at(lane_index(), threadIdx.x / WARP);
    }
    /* NULL if the token is another block's. */
    DEVICE float *find(const Args &a, unsigned token) {
        const unsigned piece = token / PIECE, warp = (piece & (a.groups - 1)) - blockIdx.x * BLOCK_GROUPS;
        return warp < BLOCK_GROUPS ? &at(piece >> count_bits(a.groups - 1), warp).v[token % PIECE] : nullptr;
    }
};

/* Grid: blocks of groups, outputs. */
__global__ void __launch_bounds__(SUMMARY_THREADS) summarize(ARGUMENTS(Args) a) {
    __shared__ __align__(16) BlockLogits block;
    pdl_launch_dependents();
    const int output = blockIdx.y, group = blockIdx.x * BLOCK_GROUPS + threadIdx.x / WARP,
              piece = a.lane_piece(group);
    const sample_request &o = a.outputs[output];
    const int adjustments = o.adjustment_count, logprobs = o.logprobs, count = a.vocab - piece * PIECE;
    const uint32_t *const mask = o.mask;
    float *const row = a.logits + (size_t)output * a.stride;
    auto publish = [&](int field, Rank value) {
        if (lane_index() == 0) a.summaries_of(output, field)[group] = value;
    };

    block.load(a, row);
    NO_UNROLL for (int i = threadIdx.x; i < a.exact_count; i += SUMMARY_THREADS) {
        const int token = __ldg(a.exact_ids + i);
        const float exact = __ldcg(a.exact + (size_t)output * a.exact_stride + i);
        if (float *logit = block.find(a, token)) *logit = row[token] = exact;
    }
    __syncthreads();
    Piece logits = block.own();
    bool finite = true;
    UNROLL for (int i = 0; i < PIECE; i++) finite &= i >= count || isfinite(logits.v[i]);
    Rank best = group_best(logits, piece, a.vocab);
    if (__ballot_sync(ALL_LANES, !finite)) best = NOT_FINITE;
    publish(SUMMARY_BEST, best);

    if (logprobs >= 0 && best != NOT_FINITE) {
        const float max_logit = sampling_rank_value(best);
        float sum = 0;
        UNROLL for (int i = 0; i < PIECE; i++) sum += i < count ? __expf(logits.v[i] - max_logit) : 0.0F;
        publish(SUMMARY_MASS, (Rank)(warp_sum(sum) * (float)SAMPLING_FULL_MASS));
    }
    if (adjustments || mask) {
        __syncthreads();
        NO_UNROLL for (int i = threadIdx.x; i < adjustments; i += SUMMARY_THREADS) {
            if (float *logit = block.find(a, o.adjustments[i].token))
                *logit = sampling_adjust(*logit, o.adjustments + i, &o.sampling);
        }
        __syncthreads();
        logits = block.own();
        UNROLL for (int i = 0; i < PIECE; i++) {
            if (mask && i < count && !sampling_allows(mask, piece * PIECE + i)) logits.v[i] = -INFINITY;
        }
        logits.store(a.adjusted + (size_t)output * a.stride, a.vocab, piece);
        best = group_best(logits, piece, a.vocab);
    }
    publish(SUMMARY_ADJUSTED_BEST, best);
    if (sampling_draws_from_all(&o.sampling))
        publish(SUMMARY_WINNER,
                isfinite(sampling_rank_value(best)) ? group_winner(logits, piece, a.vocab, best, o) : 0);
}

/* Ranks, in no order. Each thread holds one of the first THREADS, and the rest are in device memory. */
struct List {
    Rank own;
    const Rank *ranks;
    int count;

    DEVICE static List load(const Rank *ranks, int count) {
        return {(int)threadIdx.x < count ? __ldcg(ranks + threadIdx.x) : 0, ranks, count};
    }
    DEVICE Rank at(int i) const {
        return i < THREADS ? own : __ldcg(ranks + i);
    }
    template <class Visit> DEVICE void each(Visit visit) const {
        NO_UNROLL for (int i = threadIdx.x; i < count; i += THREADS) visit(at(i));
    }
    DEVICE Rank best() const {
        Rank so_far = 0;
        each([&](Rank rank) { so_far = MAX(so_far, rank); });
        return block_max(so_far);
    }
};

/* What a token weighs: its mass at a temperature, or 1 if that is 0. */
struct Weigh {
    float max_logit;
    float temperature;

    DEVICE Rank operator()(Rank rank) const {
        return temperature == 0 ? 1 : sampling_mass(sampling_rank_value(rank), max_logit, temperature);
    }
};

/* Finds select's threshold a byte at a time, until its bin has one candidate. */
OUT_OF_LINE Rank radix_select(List list, Rank target, Weigh weigh) {
    constexpr int BINS = 256, LANE_BINS = BINS / WARP;
    __shared__ Rank weights[BINS], above;
    __shared__ int members[BINS], edge, edge_members;
    Rank threshold = 0;
    for (int shift = 56; shift >= 0; shift -= 8) {
        if (threadIdx.x < BINS) weights[threadIdx.x] = 0, members[threadIdx.x] = 0;
        __syncthreads();
        list.each([&](Rank rank) {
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

/* The threshold that keeps the fewest best ranks whose weights reach `target`, which must be above zero and
 * within reach. In a short list, four threads add up the weights from each candidate up. */
OUT_OF_LINE Rank select(List list, Rank target, Weigh weigh) {
    __shared__ __align__(16) Rank entries[SHORT_LIST][2];
    if (list.count > SHORT_LIST) return radix_select(list, target, weigh);
    if ((int)threadIdx.x < list.count)
        entries[threadIdx.x][0] = list.own, entries[threadIdx.x][1] = weigh(list.own);
    __syncthreads();
    const int entry = threadIdx.x / 4, count = entry < list.count ? list.count : 0;
    const Rank rank = count ? entries[entry][0] : 0;
    Rank sum = 0;
    NO_UNROLL for (int i = threadIdx.x % 4; i < count; i += 4) {
        sum += entries[i][0] >= rank ? entries[i][1] : 0;
    }
    return block_max(warp_sum(sum, 4) >= target ? rank : 0);
}

DEVICE Rank top_k_threshold(const List &list, int k) {
    return k >= list.count ? 0 : select(list, k, {});
}

/* One output's logits, adjusted or not, with the best of each group. */
struct Logits {
    const Args &a;
    const float *values;
    List groups;

    /* At least k tokens reach it, or all do. Groups are pooled in 2k classes, which are quicker to rank, and
     * about 1.4k tokens reach the best of the k-th. A rank's high word is enough for that. */
    DEVICE Rank top_k_bound(int k) const {
        __shared__ uint32_t classes[SHORT_LIST];
        if (k > SHORT_LIST / 2) return top_k_threshold(groups, k);
        if (threadIdx.x < SHORT_LIST) classes[threadIdx.x] = 0;
        __syncthreads();
        groups.each([&](Rank rank) { atomicMax(classes + threadIdx.x % (2 * k), (uint32_t)(rank >> 32)); });
        __syncthreads();
        const List pooled = {(Rank)classes[threadIdx.x % SHORT_LIST] << 32, nullptr, 2 * k};
        return top_k_threshold(pooled, k);
    }

    DEVICE Rank total_mass(float max_logit, float temperature) const {
        Rank sum = 0;
        UNROLL_BY(8) for (int i = threadIdx.x; i < a.vocab; i += THREADS) {
            sum += sampling_mass(__ldcg(values + i), max_logit, temperature);
        }
        return block_sum(sum);
    }

    /* Every token at or above `threshold`. A warp searches each group that has any. */
    DEVICE List gather(Rank threshold) const {
        __shared__ int count, live_count;
        __shared__ uint16_t live[MAX_VOCAB / SAMPLE_GROUP];
        __shared__ Rank first[THREADS];
        Rank *const rest = (Rank *)a.candidates + (size_t)blockIdx.x * a.stride;
        __syncthreads();
        if (threadIdx.x == 0) count = live_count = 0;
        __syncthreads();
        NO_UNROLL for (int i = threadIdx.x; i < groups.count; i += THREADS) if (groups.at(i) >= threshold)
            live[atomicAdd(&live_count, 1)] = i;
        __syncthreads();

        const float min_logit = threshold ? sampling_rank_value(threshold) : -INFINITY;
        NO_UNROLL for (int n = threadIdx.x / WARP; n < live_count; n += THREADS / WARP) {
            const int piece = a.lane_piece(live[n]);
            const Piece logits = Piece::load(values, a.vocab, piece);
            uint32_t likely = 0;
            UNROLL for (int i = 0; i < PIECE; i++) likely |= (logits.v[i] >= min_logit) << i;
            NO_UNROLL for (; likely; likely &= likely - 1) {
                const int i = __ffs(likely) - 1;
                float logit = logits.v[0];
                UNROLL for (int k = 1; k < PIECE; k++) logit = k == i ? logits.v[k] : logit;
                const Rank rank = sampling_rank(logit, piece * PIECE + i);
                if (piece * PIECE + i >= a.vocab || rank < threshold) continue;
                const int place = atomicAdd(&count, 1);
                (place < THREADS ? first : rest)[place] = rank;
            }
        }
        __syncthreads();
        return {(int)threadIdx.x < count ? first[threadIdx.x] : 0, rest, count};
    }
};

/* `first` is the best of the logits. */
DEVICE int32_t draw(const Logits &logits, Rank first, const sample_request &o) {
    const sampling_params p = o.sampling;
    const float max_logit = sampling_rank_value(first);
    if (p.temperature == 0 || !isfinite(max_logit)) return sampling_rank_token(first);
    const Weigh mass = {max_logit, p.temperature};
    auto threshold_at = [&](float share) {
        return (Rank)sampling_rank(nextafterf(max_logit - sampling_gap(share) * p.temperature, -INFINITY),
                                   INT32_MAX);
    };

    Rank threshold = threshold_at(0), total = 0;
    if (p.top_k > 0) {
        const Rank bound = logits.top_k_bound(p.top_k);
        threshold = MAX(threshold, bound);
    } else if (p.top_p < 1) {
        /* Tokens this light cannot, all together, make up what top_p leaves out. */
        total = logits.total_mass(max_logit, p.temperature);
        threshold = threshold_at((1 - p.top_p) / logits.a.vocab);
    } else {
        threshold = threshold_at(p.min_p);
    }
    const List list = sampling_draws_from_all(&p)
                          ? List::load(logits.a.summaries_of(blockIdx.x, SUMMARY_WINNER), logits.groups.count)
                          : logits.gather(threshold);
    if (p.top_k > 0) threshold = top_k_threshold(list, p.top_k);
    if (p.top_p < 1) {
        if (p.top_k > 0) {
            list.each([&](Rank rank) { total += rank >= threshold ? mass(rank) : 0; });
            total = block_sum(total);
        }
        const Rank nucleus = select(list, MAX(sampling_share(total, p.top_p), 1), mass);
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

/* At temperature 1. A group's mass is relative to its own best token. */
DEVICE Rank total_group_mass(const Logits &logits, float max_logit) {
    const Rank *masses = logits.a.summaries_of(blockIdx.x, SUMMARY_MASS);
    Rank sum = 0;
    NO_UNROLL for (int i = threadIdx.x; i < logits.groups.count; i += THREADS) {
        if (const Rank best = logits.groups.at(i))
            sum += sampling_share(__ldcg(masses + i), expf(sampling_rank_value(best) - max_logit));
    }
    return block_sum(sum);
}

/* The first threads each report one of the top tokens, and the one after them `token`. */
DEVICE void report_logprobs(const Logits &logits, float max_logit, int32_t token, int count,
                            sample_result *result) {
    __shared__ Rank top[MAX_TOP_LOGPROBS];
    __shared__ int found;
    const float chosen = __ldcg(logits.values + token);
    if (threadIdx.x == 0) found = 0;
    const Rank total = total_group_mass(logits, max_logit);
    if (count > 0) {
        const List list = logits.gather(logits.top_k_bound(count));
        const Rank threshold = top_k_threshold(list, count);
        list.each([&](Rank rank) {
            if (rank >= threshold) top[atomicAdd(&found, 1)] = rank;
        });
        __syncthreads();
    }
    const int own = threadIdx.x;
    if (own > found) return;
    const float logprob =
        sampling_logprob(own < found ? sampling_rank_value(top[own]) : chosen, max_logit, total);
    if (own == found) {
        result->logprob = logprob;
        return;
    }
    int place = 0;
    for (int i = 0; i < found; i++) place += top[i] > top[own];
    result->top[place] = {sampling_rank_token(top[own]), logprob};
}

/* Grid: outputs. */
__global__ void __launch_bounds__(THREADS) sample(ARGUMENTS(Args) a) {
    const sample_request o = a.outputs[blockIdx.x];
    const size_t offset = (size_t)blockIdx.x * a.stride;
    const bool adjusts = o.adjustment_count || o.mask;
    sample_result *result = a.results + blockIdx.x;
    pdl_wait(a);

    auto groups = [&](int field) { return List::load(a.summaries_of(blockIdx.x, field), a.groups); };
    const Logits unadjusted = {a, a.logits + offset, groups(SUMMARY_BEST)};
    const Logits adjusted = {a, (adjusts ? a.adjusted : a.logits) + offset, groups(SUMMARY_ADJUSTED_BEST)};
    const Rank best = unadjusted.groups.best();
    const int32_t token = best == NOT_FINITE ? -1
                          : o.forced >= 0    ? o.forced
                                             : draw(adjusted, adjusts ? adjusted.groups.best() : best, o);
    if (threadIdx.x == 0) result->token = a.sampled[blockIdx.x] = token;
    if (token >= 0 && o.logprobs >= 0)
        report_logprobs(unadjusted, sampling_rank_value(best), token, o.logprobs, result);
}

} // namespace

void launch_sample(const device_queue *q, int outputs, const sample_args *a) {
    const Args args = {*a, sample_groups(a->stride)};
    /* Serial, or its blocks would crowd on the first SMs that the head leaves. */
    launch_serial<summarize>(q, dim3(args.groups / BLOCK_GROUPS, outputs), SUMMARY_THREADS, 0, args);
    launch<sample>(q, outputs, THREADS, 0, args);
}
