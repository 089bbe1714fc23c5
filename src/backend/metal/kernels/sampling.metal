// Sampling, by the rule of backend/sampling.h and without a sort.

INLINE uint chunk_count(constant sample_args &a) {
    return ceil_div(a.vocab, CHUNK_TOKENS);
}

// In temperatures, and negative.
INLINE float scaled_gap(float logit, float best, float temperature) {
    return logit == best ? 0.0f : (logit - best) / temperature;
}

// From random_word and random_unit.
INLINE float gumbel(ulong draw, uint token) {
    ulong x = draw + ulong(token + 1) * 0x9E3779B97F4A7C15ul;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ul;
    x = (x ^ x >> 27) * 0x94D049BB133111EBul;
    return -log(-log((float(uint((x ^ x >> 31) >> 41)) + 0.5f) / 8388608.0f));
}

// ---- sample_chunks applies penalties and the mask, and summarises each chunk of the vocabulary, so that the
// draw can skip most of them. A simdgroup has a chunk, and the grid is (chunks, output) ----

static_assert(4 * CHUNK_TOKENS * (SAMPLE_THREADS / LANES) <= SAMPLE_MEMORY, "launch.h must allow for it");

// A token_adjustment is (token, generated, seen, bias).
INLINE float adjusted_logit(float x, uint4 adjustment, const device sample_request *r) {
    if (adjustment.z != 0) x = x > 0.0f ? x / r->repetition_penalty : x * r->repetition_penalty;
    if (adjustment.y != 0) x -= r->presence_penalty + r->frequency_penalty * float(adjustment.y);
    return x + as_type<float>(adjustment.w);
}

// The best of a lane's tokens so far, with ties to the lower id.
struct best_token {
    uint bits;
    uint token;
};

INLINE best_token better(best_token best, uint bits, uint token) {
    return bits > best.bits ? best_token{bits, token} : best;
}

INLINE best_token best_of_lanes(best_token own) {
    uint bits = simd_max(own.bits);
    return best_token{bits, simd_min(own.bits == bits ? own.token : ~0u)};
}

INLINE void sample_chunks(constant sample_args &a, context t) {
    const uint each = CHUNK_TOKENS / LANES;
    const device sample_request *r = at<sample_request>(a.requests) + t.group.y;
    const device float *logits = at<float>(row_at(a.logits, t.group.y, a.stride));
    threadgroup float *values = memory_as<float>(t);
    uint chunk = t.group.x * t.simdgroups + t.simdgroup, first = chunk * CHUNK_TOKENS + t.lane;
    uint start = t.group.x * t.simdgroups * CHUNK_TOKENS, chunks = chunk_count(a);
    gpu_ptr mask = r->mask;
    float own[each];
    UNROLLED (i, each) own[i] = logits[min(first + i * LANES, a.vocab - 1)];
    UNROLLED (i, each) values[first + i * LANES - start] = own[i];
    sync_threads();
    for (uint i = t.index; i < r->adjustment_count; i += t.threads) {
        uint4 adjustment = at<uint4>(r->adjustments)[i];
        uint index = adjustment.x - start;
        if (index < t.simdgroups * CHUNK_TOKENS) values[index] = adjusted_logit(values[index], adjustment, r);
    }
    sync_threads();
    if (chunk >= chunks) return;

    // The adjusted logits are kept as ordered bits, in which a masked token is 0.
    best_token raw = {0, first}, adjusted = {0, first};
    uint largest = 0, bits[each];
    UNROLLED (i, each) {
        uint token = first + i * LANES;
        bits[i] = 0;
        if (token >= a.vocab) continue;
        bool allowed = mask == 0 || (at<uint>(mask)[token / 32] >> t.lane & 1) != 0;
        if (allowed) bits[i] = ordered_bits(values[token - start]);
        at<uint>(row_at(a.adjusted, t.group.y, a.stride))[token] = bits[i];
        raw = better(raw, ordered_bits(own[i]), token);
        adjusted = better(adjusted, bits[i], token);
        largest = max(largest, magnitude_bits(own[i]));
    }
    raw = best_of_lanes(raw);
    adjusted = best_of_lanes(adjusted);

    if (r->draws_from_all != 0) {
        best_token winner = {0, first};
        UNROLLED (i, each) {
            uint token = first + i * LANES;
            float gap = scaled_gap(ordered_value(bits[i]), ordered_value(adjusted.bits), r->temperature);
            if (bits[i] != 0) winner = better(winner, ordered_bits(gap + gumbel(r->draw, token)), token);
        }
        winner = best_of_lanes(winner);
        if (t.lane == 0) at<uint>(row_at(a.candidates, t.group.y, a.stride))[chunk] = winner.token;
    }

    // The chunk's mass is its sum of exp(logit - its best), or -1 if a logit is not finite.
    float mass = 0.0f;
    UNROLLED (i, each)
        if (r->logprobs >= 0 && first + i * LANES < a.vocab) mass += exp(own[i] - ordered_value(raw.bits));
    mass = simd_sum(mass);
    if (!is_finite(as_type<float>(simd_max(largest)))) mass = -1.0f;
    device uint *summary = at<uint>(row_at(a.summaries, t.group.y, 3 * chunks));
    if (t.lane < 3)
        summary[t.lane * chunks + chunk] = t.lane == 0   ? raw.token
                                           : t.lane == 1 ? adjusted.token
                                                         : as_type<uint>(mass);
}

// ---- sample_draw lists the tokens that can matter, finds the cutoffs of top-k and top-p among them, and
// draws by Gumbel-max. The grid is (output). Tokens are compared by *rank*, which is greater for a better
// token:
//
//     | ordered_bits(logit) | TOKEN_MASK - token |
//      53                 22 21                 0

#define TOKEN_BITS 22U
#define TOKEN_MASK 0x3FFFFFU
#define RANK_BITS 54U
#define DIGIT_BITS 6U
#define DIGITS 64U
#define LIMBS 4U // Metal has no 64-bit atomic sum, so masses are summed in parts
#define LIMB_BITS 11U
#define MASS_BITS 40U
#define MAX_TOP 20U
#define RESULT_WORDS (2U + 2U * MAX_TOP) // of a sample_result

struct draw_memory {
    ulong ranks[SAMPLE_THREADS];
    ulong weights[SAMPLE_THREADS];
    ulong found;
    ulong still_needed;
    uint histogram[LIMBS][DIGITS];
    uint live[SAMPLE_THREADS]; // chunks that have a candidate
    uint live_count;
    uint list_size;
};

static_assert(sizeof(draw_memory) <= SAMPLE_MEMORY, "launch.h must allow for it");

// One ordering of the vocabulary: by the adjusted logits for the draw, or the raw ones for log-probabilities.
struct ranking {
    threadgroup draw_memory *m;
    const device uint *values;      // [vocab]
    const device uint *chunk_bests; // [chunks]
    device uint *list;              // of candidates
    bool is_raw;                    // the values are floats, and not yet ordered bits
    uint vocab;
    uint chunks;
    float temperature;
    float best;
};

INLINE ulong make_rank(uint bits, uint token) {
    return ulong(bits) << TOKEN_BITS | ulong(TOKEN_MASK - token);
}

INLINE ulong rank_of(ranking r, uint token) {
    return make_rank(r.is_raw ? ordered_bits(as_type<float>(r.values[token])) : r.values[token], token);
}

INLINE uint token_of(ulong rank) {
    return TOKEN_MASK - (uint(rank) & TOKEN_MASK);
}

INLINE float value_of(ulong rank) {
    return ordered_value(uint(rank >> TOKEN_BITS));
}

INLINE ulong higher(ulong a, ulong b) {
    return a > b ? a : b;
}

INLINE float below_best(ranking r, ulong rank) {
    return scaled_gap(value_of(rank), r.best, r.temperature);
}

// Under that of every token within `gap` temperatures of the best.
INLINE ulong rank_at_gap(ranking r, float gap) {
    return make_rank(ordered_bits(r.best - gap * r.temperature) - 1, TOKEN_MASK);
}

// sampling_mass, from the bits of the float.
INLINE ulong mass_of(ranking r, ulong rank) {
    float x = below_best(r, rank);
    uint bits = as_type<uint>(x == 0.0f ? 1.0f : min(exp(x), 1.0f)), shift = 127 - (bits >> 23);
    return shift > MASS_BITS ? 0 : ulong((bits & 0x7FFFFF) | 0x800000) << (MASS_BITS - 23) >> shift;
}

// The maximum, or the sum, of a value from each thread. Simdgroup functions take no 64-bit integers.
INLINE ulong reduce(ranking r, context t, ulong x, bool is_max) {
    UNROLLED_STRIDES (stride, 1, LANES) {
        ulong other = as_type<ulong>(simd_shuffle_xor(as_type<uint2>(x), ushort(stride)));
        x = is_max ? higher(x, other) : x + other;
    }
    sync_threads();
    if (t.lane == 0) r.m->ranks[t.simdgroup] = x;
    sync_threads();
    x = 0;
    UNROLLED (i, SAMPLE_THREADS / LANES) x = is_max ? higher(x, r.m->ranks[i]) : x + r.m->ranks[i];
    return x;
}

// A *cutoff* is the rank at which the tokens, taken from the best down, first reach `need`: in number for
// top-k, or in mass for top-p. It is `min_rank` if that is higher, or if they never do.
struct cutoff_rule {
    ulong min_rank;
    ulong need;
    bool by_mass;
};

INLINE ulong weight_of(ranking r, cutoff_rule rule, ulong rank) {
    return rank < rule.min_rank ? 0 : rule.by_mass ? mass_of(r, rank) : 1;
}

// Among `count` tokens, of which each of the first threads brings one.
INLINE ulong cutoff_of_threads(ranking r, context t, cutoff_rule rule, ulong rank, uint count) {
    ulong own = t.index < count ? weight_of(r, rule, rank) : 0, above = 0;
    sync_threads();
    r.m->ranks[t.index] = rank;
    r.m->weights[t.index] = own;
    if (t.index == 0) r.m->found = rule.min_rank;
    sync_threads();
    for (uint i = 0; own != 0 && i < count; i++) above += r.m->ranks[i] > rank ? r.m->weights[i] : 0;
    if (above < rule.need && above + own >= rule.need) r.m->found = rank;
    sync_threads();
    return r.m->found;
}

// Among the list's tokens. A long list takes radix selection, from the rank's top digit down.
INLINE ulong cutoff_of_list(ranking r, context t, cutoff_rule rule) {
    threadgroup draw_memory *m = r.m;
    uint count = m->list_size;
    if (count <= t.threads)
        return cutoff_of_threads(r, t, rule, t.index < count ? rank_of(r, r.list[t.index]) : 0, count);
    ulong cutoff = 0;
    for (uint shift = RANK_BITS; shift > 0;) {
        shift -= DIGIT_BITS;
        m->histogram[t.index / DIGITS][t.index % DIGITS] = 0;
        sync_threads();
        for (uint i = t.index; i < count; i += t.threads) {
            ulong rank = rank_of(r, r.list[i]);
            if ((rank ^ cutoff) >> shift >= DIGITS) continue;
            ulong weight = weight_of(r, rule, rank);
            UNROLLED (k, LIMBS) {
                uint limb = uint(weight >> k * LIMB_BITS) % (1u << LIMB_BITS);
                if (limb != 0) count_up(&m->histogram[k][uint(rank >> shift) % DIGITS], limb);
            }
        }
        sync_threads();
        ulong own = 0, above = 0;
        UNROLLED (k, LIMBS) own += ulong(m->histogram[k][t.index % DIGITS]) << k * LIMB_BITS;
        m->weights[t.index] = own;
        sync_threads();
        for (uint digit = t.index + 1; digit < DIGITS; digit++) above += m->weights[digit];
        if (t.index < DIGITS && above < rule.need && (above + own >= rule.need || t.index == 0)) {
            m->found = cutoff | ulong(t.index) << shift;
            m->still_needed = rule.need - above;
        }
        sync_threads();
        cutoff = m->found;
        rule.need = m->still_needed;
    }
    return higher(cutoff, rule.min_rank);
}

// Lists every token from `min_rank` up, in no order. A simdgroup searches a chunk.
INLINE void list_candidates(ranking r, context t, ulong min_rank) {
    threadgroup draw_memory *m = r.m;
    sync_threads();
    if (t.index == 0) m->list_size = 0;
    for (uint first = 0; first < r.chunks; first += t.threads) {
        if (t.index == 0) m->live_count = 0;
        sync_threads();
        uint chunk = first + t.index;
        if (chunk < r.chunks && rank_of(r, r.chunk_bests[chunk]) >= min_rank)
            m->live[count_up(&m->live_count, 1)] = chunk;
        sync_threads();
        for (uint i = t.simdgroup; i < m->live_count; i += t.simdgroups) {
            uint start = m->live[i] * CHUNK_TOKENS + t.lane;
            ulong ranks[CHUNK_TOKENS / LANES];
            UNROLLED (k, CHUNK_TOKENS / LANES) ranks[k] = rank_of(r, min(start + k * LANES, r.vocab - 1));
            UNROLLED (k, CHUNK_TOKENS / LANES)
                if (start + k * LANES < r.vocab && ranks[k] >= min_rank)
                    r.list[count_up(&m->list_size, 1)] = start + k * LANES;
        }
        sync_threads_and_device();
    }
}

// Lists at least the best k tokens from `min_rank` up, and returns their cutoff. At least k tokens reach the
// k-th best of the threads' own bests, and seldom many more, so only those are listed.
INLINE ulong list_top_k(ranking r, context t, ulong own_best, uint k, ulong min_rank) {
    cutoff_rule rule = {min_rank, k, false};
    rule.min_rank = cutoff_of_threads(r, t, rule, own_best, min(r.chunks, t.threads));
    list_candidates(r, t, rule.min_rank);
    return r.m->list_size > k ? cutoff_of_list(r, t, rule) : rule.min_rank;
}

// sampling_share, in integers. The share is below 1.
INLINE ulong share_of(ulong mass, float share) {
    uint bits = magnitude_bits(share), shift = 126 - (bits >> 23);
    ulong mantissa = (bits & 0x7FFFFF) | 0x800000;
    return shift >= 64 ? 0 : ((mass >> 24) * mantissa + ((mass & 0xFFFFFF) * mantissa >> 24)) >> shift;
}

// Applies top-p and min-p to the list's tokens from `min_rank` up, and returns the one that wins the draw.
INLINE uint draw_token(ranking r, context t, const device sample_request *request, ulong min_rank) {
    uint count = r.m->list_size;
    if (request->top_p < 1.0f) {
        cutoff_rule rule = {min_rank, 0, true};
        ulong total = 0;
        for (uint i = t.index; i < count; i += t.threads) total += weight_of(r, rule, rank_of(r, r.list[i]));
        rule.need = higher(share_of(reduce(r, t, total, false), request->top_p), 1);
        if (count > t.threads) list_candidates(r, t, higher(min_rank, rank_at_gap(r, request->top_p_gap)));
        min_rank = cutoff_of_list(r, t, rule);
        count = r.m->list_size;
    }
    ulong winner = 0;
    for (uint i = t.index; i < count; i += t.threads) {
        uint token = r.list[i];
        ulong rank = rank_of(r, token);
        if (rank < min_rank || mass_of(r, rank) < request->min_mass) continue;
        winner = higher(winner,
                        make_rank(ordered_bits(below_best(r, rank) + gumbel(request->draw, token)), token));
    }
    return token_of(reduce(r, t, winner, true));
}

// Writes the log-probabilities of `token`, and of the list's tokens from `min_rank` up, in order.
INLINE void report_logprobs(ranking r, context t, device uint *result, uint token, uint wanted,
                            ulong min_rank) {
    threadgroup draw_memory *m = r.m;
    sync_threads();
    if (t.index == 0) m->live_count = 0;
    sync_threads();
    for (uint i = t.index; i < m->list_size; i += t.threads) {
        ulong rank = rank_of(r, r.list[i]);
        if (rank >= min_rank) m->ranks[count_up(&m->live_count, 1)] = rank;
    }
    sync_threads();
    if (t.simdgroup != 0) return;

    float total = 0.0f;
    for (uint i = t.lane; i < r.chunks; i += LANES)
        total += as_type<float>(r.chunk_bests[2 * r.chunks + i]) *
                 exp(as_type<float>(r.values[r.chunk_bests[i]]) - r.best);
    float log_total = log(simd_sum(total));
    if (t.lane == 0) result[1] = as_type<uint>(as_type<float>(r.values[token]) - r.best - log_total);
    uint place = t.lane;
    uint2 entry = uint2(~0u, 0xFF800000u); // no token, at minus infinity
    if (t.lane < m->live_count) {
        ulong rank = m->ranks[t.lane];
        place = 0;
        for (uint i = 0; i < m->live_count; i++) place += uint(m->ranks[i] > rank);
        entry = uint2(token_of(rank), as_type<uint>(value_of(rank) - r.best - log_total));
    }
    if (place >= wanted) return;
    result[2 + 2 * place] = entry.x;
    result[3 + 2 * place] = entry.y;
}

INLINE void sample_draw(constant sample_args &a, context t) {
    const device sample_request *request = at<sample_request>(a.requests) + t.group.x;
    uint chunks = chunk_count(a);
    const device uint *summary = at<uint>(row_at(a.summaries, t.group.x, 3 * chunks));
    device uint *result = at<uint>(row_at(a.results, t.group.x, RESULT_WORDS));
    ranking r = {};
    r.m = memory_as<draw_memory>(t);
    r.list = at<uint>(row_at(a.candidates, t.group.x, a.stride));
    r.vocab = a.vocab;
    r.chunks = chunks;
    r.temperature = request->temperature;

    if (t.index < RESULT_WORDS) result[t.index] = t.index == 0 ? ~0u : 0u;
    if (t.index == 0) r.m->list_size = chunks; // if sample_chunks has listed their winners
    uint not_finite = 0;
    for (uint i = t.index; i < chunks; i += t.threads) not_finite |= summary[2 * chunks + i] >> 31;
    if (reduce(r, t, not_finite, true) != 0) return;

    // Round 0 draws from the adjusted logits. Round 1 reports log-probabilities of the raw ones.
    uint token = uint(request->forced);
    for (uint round = request->forced >= 0 ? 1 : 0; round < (request->logprobs >= 0 ? 2u : 1u); round++) {
        r.is_raw = round == 1;
        r.values = at<uint>(row_at(r.is_raw ? a.logits : a.adjusted, t.group.x, a.stride));
        r.chunk_bests = r.is_raw ? summary : summary + chunks;
        ulong own_best = 0, min_rank = 0;
        for (uint i = t.index; i < chunks; i += t.threads)
            own_best = higher(own_best, rank_of(r, r.chunk_bests[i]));
        ulong top = reduce(r, t, own_best, true);
        uint wanted = uint(max(request->logprobs, 1));
        r.best = value_of(top);
        if (!r.is_raw) {
            token = token_of(top);
            if (r.temperature == 0.0f || !is_finite(r.best)) continue;
            min_rank = rank_at_gap(r, request->max_gap);
            wanted = request->top_k > 0 ? request->top_k : a.vocab;
        }
        if (r.is_raw || request->draws_from_all == 0) min_rank = list_top_k(r, t, own_best, wanted, min_rank);
        if (r.is_raw)
            report_logprobs(r, t, result, token, uint(request->logprobs), min_rank);
        else
            token = draw_token(r, t, request, min_rank);
    }
    if (t.index == 0) result[0] = token;
}
