// The first half of sampling: applies penalties and the mask, and summarises each chunk of the vocabulary, so
// that sample.comp can skip most of them. The grid is (chunk, output), and a thread has one token.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "sample.glsl"

struct adjustment { // a token_adjustment
    uint token;
    int generated, seen;
    float bias;
};

ACCESSORS(adjustment, 4)

shared float values[CHUNK_TOKENS];
shared uint best_bits[3], best_token[3]; // [before adjustment, after, with Gumbel noise]
shared uint not_finite;

float adjust(float logit, adjustment a, sample_request r) {
    precise float x = logit;
    if (a.seen != 0) x = x > 0 ? x / r.repetition_penalty : x * r.repetition_penalty;
    if (a.generated != 0) x -= r.presence_penalty + r.frequency_penalty * float(a.generated);
    x += a.bias;
    return x;
}

// Leaves the chunk's winner in best_token[2]. `bits` are the token's adjusted logit, or 0 if it has no part.
void draw_in_chunk(sample_request r, uint token, uint bits) {
    float gap = scaled_gap(ordered_value(bits), ordered_value(best_bits[1]), r.temperature);
    uint score = bits == 0 ? 0 : ordered_bits(gap + gumbel(r.draw, token));
    atomicMax(best_bits[2], score);
    barrier();
    if (score == best_bits[2]) atomicMin(best_token[2], token);
}

void main() {
    uint chunk = gl_WorkGroupID.x, index = gl_WorkGroupID.y, token = chunk * CHUNK_TOKENS + THREAD;
    sample_request r = load_sample_request(args.requests, index);
    bool in_vocab = token < args.vocab;
    float logit = in_vocab ? load_float(row_at(args.logits, index, args.stride), token) : 0;
    values[THREAD] = logit;
    if (THREAD < 3) {
        best_bits[THREAD] = not_finite = 0;
        best_token[THREAD] = ~0u;
    }
    barrier();
    STRIDED (i, r.adjustment_count) {
        adjustment a = load_adjustment(r.adjustments, i);
        if (a.token / CHUNK_TOKENS == chunk)
            values[a.token % CHUNK_TOKENS] = adjust(values[a.token % CHUNK_TOKENS], a, r);
    }
    barrier();

    // The adjusted logits are kept as ordered bits, in which a masked token is 0.
    uvec2 bits = uvec2(ordered_bits(logit), ordered_bits(values[THREAD]));
    if (in_vocab) {
        if (r.mask != 0 && (load_uint(r.mask, token / 32) >> token % 32 & 1) == 0) bits.y = 0;
        store_uint(row_at(args.adjusted, index, args.stride), token, bits.y);
        if ((floatBitsToUint(logit) & 0x7F800000u) == 0x7F800000u) not_finite = 1;
        UNROLLED (i, 2) atomicMax(best_bits[i], bits[i]);
    }
    barrier();
    UNROLLED (i, 2)
        if (in_vocab && bits[i] == best_bits[i]) atomicMin(best_token[i], token);
    if (r.draws_from_all != 0) draw_in_chunk(r, token, in_vocab ? bits.y : 0);
    values[THREAD] = in_vocab ? exp(logit - ordered_value(best_bits[0])) : 0;
    barrier();

    // The chunk's mass is its sum of exp(logit - its best), or -1 if a logit is not finite.
    if (THREAD != 0) return;
    precise float mass = 0;
    for (uint i = 0; i < (r.logprobs >= 0 ? CHUNK_TOKENS : 0); i++) mass += values[i];
    uint chunks = (args.vocab + CHUNK_TOKENS - 1) / CHUNK_TOKENS;
    gpu_ptr summary = row_at(args.summaries, index, 3 * chunks);
    UNROLLED (i, 2) store_uint(summary, i * chunks + chunk, best_token[i]);
    store_float(summary, 2 * chunks + chunk, not_finite != 0 ? -1 : mass);
    if (r.draws_from_all != 0) store_uint(row_at(args.candidates, index, args.stride), chunk, best_token[2]);
}
