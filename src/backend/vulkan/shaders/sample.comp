// The second half of sampling, by the rule of backend/sampling.h and without a sort. The grid is (output),
// and a workgroup has 256 threads. It lists the tokens that can matter, finds the cutoffs of top-k and top-p
// among them, and draws by Gumbel-max. Tokens are compared by *rank*, which is greater for a better token:
//
//     | ordered_bits(logit) | TOKEN_MASK - token |
//      53                 22 21                 0
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "sample.glsl"

// The list of candidate tokens. It is coherent because one thread writes an item, and another reads it.
layout(buffer_reference, buffer_reference_align = 4) coherent buffer List {
    uint tokens[];
};

const uint TOKEN_BITS = 22, TOKEN_MASK = (1 << TOKEN_BITS) - 1, RANK_BITS = 32 + TOKEN_BITS;
const uint DIGIT_BITS = 6, DIGITS = 1 << DIGIT_BITS;
const uint MAX_TOP = 20, RESULT_WORDS = 2 + 2 * MAX_TOP; // of a sample_result
const uint MASS_BITS = 40;
const uint LIMBS = 4, LIMB_BITS = 11; // not every GPU has 64-bit atomics, so masses are summed in parts

shared uint limbs[LIMBS][DIGITS]; // radix selection's histogram
shared uint digit;                // that it chose
shared uint list_size;
shared uint live_count, live[256]; // chunks that have a candidate
shared uint not_finite;
shared uint64_t ranks[256], weights[256]; // one for each thread
shared uint64_t still_needed, found;
shared float masses[256];

sample_request request;
uint chunks;
gpu_ptr logits, summary, list;
bool adjusted; // whether tokens are ranked by their adjusted logits
float best;    // the top logit

uint64_t make_rank(uint bits, uint token) {
    return uint64_t(bits) << TOKEN_BITS | uint64_t(TOKEN_MASK - token);
}

uint64_t rank_of(uint token) {
    uint bits = load_uint(adjusted ? row_at(args.adjusted, gl_WorkGroupID.x, args.stride) : logits, token);
    return make_rank(adjusted ? bits : ordered_bits(uintBitsToFloat(bits)), token);
}

uint token_of(uint64_t rank) {
    return TOKEN_MASK - (uint(rank) & TOKEN_MASK);
}

float value_of(uint64_t rank) {
    return ordered_value(uint(rank >> TOKEN_BITS));
}

float below_best(uint64_t rank) {
    return scaled_gap(value_of(rank), best, request.temperature);
}

// Under that of every token within `gap` temperatures of the best.
uint64_t rank_at_gap(float gap) {
    return make_rank(ordered_bits(best - gap * request.temperature) - 1, TOKEN_MASK);
}

// sampling_mass, from the bits of the float.
uint64_t mass_of(uint64_t rank) {
    float x = below_best(rank);
    uint bits = floatBitsToUint(x == 0 ? 1 : min(exp(x), 1)), shift = 127 - (bits >> 23);
    return shift > MASS_BITS ? 0ul : uint64_t(bits & 0x7FFFFF | 0x800000) << MASS_BITS - 23 >> shift;
}

// The maximum, or the sum, of a value from each thread.
uint64_t reduce(uint64_t x, bool is_max) {
    barrier();
    ranks[THREAD] = x;
    for (uint stride = THREADS / 2; stride > 0; stride /= 2) {
        barrier();
        if (THREAD < stride) {
            uint64_t other = ranks[THREAD + stride];
            x = is_max ? max(x, other) : x + other;
            ranks[THREAD] = x;
        }
    }
    barrier();
    return ranks[0];
}

// Each chunk's best token.
gpu_ptr chunk_bests() {
    return row_at(summary, uint(adjusted), chunks);
}

// The rank of the best token in this thread's chunks; 0 if it has none.
uint64_t thread_best() {
    uint64_t top = 0;
    STRIDED (i, chunks) top = max(top, rank_of(load_uint(chunk_bests(), i)));
    return top;
}

// A *cutoff* is the rank at which the tokens, taken from the best down, first reach `need`: in number for
// top-k, or in mass for top-p. It is `min_rank` if that is higher, or if they never do.
//
// This finds it among `count` tokens, of which each of the first threads brings one.
uint64_t cutoff_of_threads(uint64_t rank, uint count, uint64_t min_rank, uint64_t need, bool by_mass) {
    uint64_t own = rank < min_rank || THREAD >= count ? 0ul : by_mass ? mass_of(rank) : 1ul, above = 0;
    barrier();
    ranks[THREAD] = rank;
    weights[THREAD] = own;
    if (THREAD == 0) found = min_rank;
    barrier();
    for (uint i = 0; i < count; i++) above += ranks[i] > rank ? weights[i] : 0ul;
    if (above < need && above + own >= need) found = rank;
    barrier();
    return found;
}

// The cutoff among the list's tokens. A long list takes radix selection, from the rank's top digit down.
uint64_t cutoff_of_list(uint64_t min_rank, uint64_t need, bool by_mass) {
    uint count = list_size;
    if (count <= THREADS)
        return cutoff_of_threads(THREAD < count ? rank_of(List(list).tokens[THREAD]) : 0ul, count, min_rank,
                                 need, by_mass);
    uint64_t cutoff = 0;
    for (int shift = int(RANK_BITS - DIGIT_BITS); shift >= 0; shift -= int(DIGIT_BITS)) {
        barrier();
        if (THREAD < DIGITS)
            UNROLLED (k, LIMBS) limbs[k][THREAD] = 0;
        barrier();
        STRIDED (i, count) {
            uint64_t rank = rank_of(List(list).tokens[i]);
            if (rank < min_rank || (rank ^ cutoff) >> shift >= DIGITS) continue;
            uint64_t weight = by_mass ? mass_of(rank) : 1ul;
            UNROLLED (k, LIMBS) {
                uint limb = uint(weight >> k * LIMB_BITS) % (1 << LIMB_BITS);
                if (limb != 0) atomicAdd(limbs[k][uint(rank >> shift) % DIGITS], limb);
            }
        }
        barrier();
        uint64_t own = 0, above = 0;
        if (THREAD < DIGITS)
            UNROLLED (k, LIMBS) own += uint64_t(limbs[k][THREAD]) << k * LIMB_BITS;
        weights[THREAD] = own;
        barrier();
        if (THREAD < DIGITS) {
            for (uint d = THREAD + 1; d < DIGITS; d++) above += weights[d];
            if (above < need && (above + own >= need || THREAD == 0)) {
                digit = THREAD;
                still_needed = need - above;
            }
        }
        barrier();
        cutoff |= uint64_t(digit) << shift;
        need = still_needed;
    }
    return max(cutoff, min_rank);
}

// Lists every token from the rank `min_rank` up, in no order.
void gather(uint64_t min_rank) {
    barrier();
    if (THREAD == 0) list_size = 0;
    for (uint first = 0; first < chunks; first += THREADS) {
        if (THREAD == 0) live_count = 0;
        barrier();
        uint chunk = first + THREAD;
        if (chunk < chunks && rank_of(load_uint(chunk_bests(), chunk)) >= min_rank)
            live[atomicAdd(live_count, 1)] = chunk;
        barrier();
        for (uint i = 0; i < live_count; i++) {
            uint token = live[i] * CHUNK_TOKENS + THREAD;
            if (token < args.vocab && rank_of(token) >= min_rank)
                List(list).tokens[atomicAdd(list_size, 1)] = token;
        }
        memoryBarrierBuffer();
        barrier();
    }
}

// Lists at least the best k tokens from `min_rank` up, and returns their cutoff. At least k tokens reach the
// k-th best of the threads' own bests, and seldom many more, so only those are listed.
uint64_t gather_top_k(uint64_t own_best, uint k, uint64_t min_rank) {
    min_rank = cutoff_of_threads(own_best, min(chunks, THREADS), min_rank, k, false);
    gather(min_rank);
    return list_size > k ? cutoff_of_list(min_rank, k, false) : min_rank;
}

// sampling_share, in integers. The share is below 1.
uint64_t share_of(uint64_t mass, float share) {
    uint bits = floatBitsToUint(share) & 0x7FFFFFFFu, shift = 126 - (bits >> 23);
    uint64_t mantissa = bits & 0x7FFFFF | 0x800000;
    return shift >= 64 ? 0ul : ((mass >> 24) * mantissa + ((mass & 0xFFFFFF) * mantissa >> 24)) >> shift;
}

// Applies top-p and min-p to the list's tokens from `min_rank` up, and returns the one that wins the draw.
uint draw(uint64_t min_rank) {
    if (request.top_p < 1) {
        uint64_t total = 0;
        STRIDED (i, list_size) {
            uint64_t rank = rank_of(List(list).tokens[i]);
            if (rank >= min_rank) total += mass_of(rank);
        }
        uint64_t need = share_of(reduce(total, false), request.top_p);
        if (list_size > THREADS) gather(max(min_rank, rank_at_gap(request.top_p_gap)));
        min_rank = cutoff_of_list(min_rank, max(need, 1ul), true);
    }
    uint64_t winner = 0;
    STRIDED (i, list_size) {
        uint64_t rank = rank_of(List(list).tokens[i]);
        if (rank < min_rank || mass_of(rank) < request.min_mass) continue;
        rank =
            make_rank(ordered_bits(below_best(rank) + gumbel(request.draw, token_of(rank))), token_of(rank));
        if (rank > winner) winner = rank;
    }
    return token_of(reduce(winner, true));
}

// Writes the log-probabilities of `token`, and of the list's tokens from `min_rank` up, in order.
void report_logprobs(gpu_ptr result, uint token, uint64_t min_rank) {
    precise float total = 0;
    STRIDED (i, chunks)
        total += load_float(summary, 2 * chunks + i) * exp(load_float(logits, load_uint(summary, i)) - best);
    barrier();
    masses[THREAD] = total;
    if (THREAD == 0) live_count = 0;
    barrier();
    STRIDED (i, list_size) {
        uint64_t rank = rank_of(List(list).tokens[i]);
        if (rank >= min_rank) ranks[atomicAdd(live_count, 1)] = rank;
    }
    barrier();
    if (THREAD >= MAX_TOP) return;

    total = 0;
    for (uint i = 0; i < THREADS; i++) total += masses[i];
    if (THREAD == 0) store_float(result, 1, load_float(logits, token) - best - log(total));
    uint index = THREAD;
    uvec2 entry = uvec2(~0u, 0xFF800000u); // no token, at minus infinity
    if (THREAD < live_count) {
        index = 0;
        for (uint i = 0; i < live_count; i++) index += uint(ranks[i] > ranks[THREAD]);
        entry = uvec2(token_of(ranks[THREAD]), floatBitsToUint(value_of(ranks[THREAD]) - best - log(total)));
    }
    if (index < request.logprobs) store_uvec2(result, 1 + index, entry);
}

void main() {
    request = load_sample_request(args.requests, gl_WorkGroupID.x);
    chunks = (args.vocab + CHUNK_TOKENS - 1) / CHUNK_TOKENS;
    logits = row_at(args.logits, gl_WorkGroupID.x, args.stride);
    list = row_at(args.candidates, gl_WorkGroupID.x, args.stride);
    summary = row_at(args.summaries, gl_WorkGroupID.x, 3 * chunks);
    gpu_ptr result = row_at(args.results, gl_WorkGroupID.x, RESULT_WORDS);

    if (THREAD == 0) {
        not_finite = 0;
        list_size = chunks; // if sample_chunks has listed their winners
    }
    if (THREAD < RESULT_WORDS) store_uint(result, THREAD, THREAD == 0 ? ~0u : 0);
    memoryBarrierBuffer();
    barrier();
    STRIDED (i, chunks)
        if (load_float(summary, 2 * chunks + i) < 0) not_finite = 1;
    barrier();
    if (not_finite != 0) return;

    // Round 0 draws from the adjusted logits. Round 1 reports log-probabilities of the unadjusted ones.
    uint token = request.forced;
    for (uint round = request.forced >= 0 ? 1 : 0; round < (request.logprobs >= 0 ? 2 : 1); round++) {
        adjusted = round == 0;
        uint64_t own_best = thread_best(), top = reduce(own_best, true), min_rank = 0;
        uint wanted = max(request.logprobs, 1);
        best = value_of(top);
        if (adjusted) {
            token = token_of(top);
            if (request.temperature == 0 || (floatBitsToUint(best) & 0x7F800000u) == 0x7F800000u) continue;
            min_rank = rank_at_gap(request.max_gap);
            wanted = request.top_k > 0 ? request.top_k : args.vocab;
        }
        if (!adjusted || request.draws_from_all == 0) min_rank = gather_top_k(own_best, wanted, min_rank);
        if (adjusted)
            token = draw(min_rank);
        else
            report_logprobs(result, token, min_rank);
    }
    if (THREAD == 0) store_uint(result, 0, token);
}
