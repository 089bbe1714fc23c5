/* What it means to sample a token. Every back end follows this rule, with the helpers below.
 *
 *  1. Only ids below the back end's `vocab` take part. Log-probabilities are taken here, before any change.
 *  2. The logits that `adjustments` names are changed by sampling_adjust, and those that `mask` leaves
 *     out become -infinity. A mask allows at least one token.
 *  3. Tokens are ranked by sampling_rank. At temperature 0 the first wins.
 *  4. top_k keeps the first k. Of those, top_p keeps the shortest prefix whose sampling_mass reaches
 *     sampling_share of their total. min_p then drops those under that share of the first one's mass.
 *  5. The kept token with the highest sampling_rank(sampling_score) wins: the Gumbel-max draw.
 *
 * Masses are integers and the draw is a maximum, so no step depends on the order of a sum. Where no token is
 * cut off, GPUs first draw within fixed groups, against each group's best logit. That changes only how a
 * near-tie rounds. */
#pragma once

#include <math.h>
#include <stdbool.h>

#include "base/number.h"

enum { MAX_TOP_LOGPROBS = 20 };

typedef struct sampling_params {
    float temperature; /* 0 is greedy */
    int top_k;         /* 0 keeps all */
    float top_p;
    float min_p;
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
} sampling_params;

/* What the penalties and logit_bias need to know of one token. */
typedef struct token_adjustment {
    int32_t token;
    int32_t generated; /* times that it occurs in the reply so far */
    int32_t seen;      /* nonzero if it occurs in the prompt or the reply */
    float bias;
} token_adjustment;

typedef struct token_logprob {
    int32_t token;
    float logprob;
} token_logprob;

typedef struct sample_result {
    int32_t token; /* -1 if the logits were not finite */
    float logprob; /* of `token`, if log-probabilities were asked for */
    token_logprob top[MAX_TOP_LOGPROBS];
} sample_result;

SHARED_INLINE float sampling_adjust(float logit, const token_adjustment *a, const sampling_params *p) {
    if (a->seen) logit = logit > 0 ? logit / p->repetition_penalty : logit * p->repetition_penalty;
    if (a->generated) logit -= p->presence_penalty + p->frequency_penalty * (float)a->generated;
    return logit + a->bias;
}

SHARED_INLINE bool sampling_allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

/* Whether nothing follows a result's token. */
SHARED_INLINE bool sampling_halts(int32_t token, const int32_t *end_tokens, int end_count) {
    for (int i = 0; i < end_count; i++)
        if (end_tokens[i] == token) return true;
    return token < 0;
}

/* A sort key that is greater for a greater value, and among equals for the lower id:
 *
 *     bit   63                                      31               0
 *           | the float's bits, flipped so that     |     ~token     |
 *           | they compare as an unsigned integer   |                |
 */
SHARED_INLINE uint64_t sampling_rank(float value, int32_t token) {
    uint32_t bits = float_to_bits(value + 0.0F); /* -0 ranks with +0 */
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000U) << 32 | ~(uint32_t)token;
}

SHARED_INLINE int32_t sampling_rank_token(uint64_t rank) {
    return (int32_t)(~(uint32_t)rank);
}

SHARED_INLINE float sampling_rank_value(uint64_t rank) {
    uint32_t bits = (uint32_t)(rank >> 32);
    return float_from_bits(bits >> 31 ? bits & 0x7FFFFFFFU : ~bits);
}

/* A token's *mass* is its unnormalised probability in fixed point. The likeliest token has this much. */
#define SAMPLING_FULL_MASS ((uint64_t)1 << 40)

SHARED_INLINE uint64_t sampling_mass(float logit, float max_logit, float temperature) {
    return (uint64_t)(expf((logit - max_logit) / temperature) * (float)SAMPLING_FULL_MASS);
}

/* A fraction of a mass, such as top_p of the total. */
SHARED_INLINE uint64_t sampling_share(uint64_t mass, float share) {
    return (uint64_t)((double)mass * (double)share);
}

/* How many temperatures under the best logit a token has less than this share of its mass, with a margin for
 * rounding. Beyond 28 it has no mass at all, and no noise can make it win. */
SHARED_INLINE float sampling_gap(float share) {
    const float massless = 28;
    return share > 0 ? fminf(1 - logf(share), massless) : massless;
}

/* Whether a token is drawn, and none is cut off. */
SHARED_INLINE bool sampling_draws_from_all(const sampling_params *p) {
    return p->temperature > 0 && p->top_k <= 0 && p->top_p >= 1 && p->min_p == 0;
}

/* `total` is the sum of every token's mass at temperature 1. */
SHARED_INLINE float sampling_logprob(float logit, float max_logit, uint64_t total) {
    return logit - max_logit - (float)log((double)total / (double)SAMPLING_FULL_MASS);
}

/* The scaled logit plus Gumbel noise, which depends only on `draw` and the token. */
SHARED_INLINE float sampling_score(float logit, float max_logit, float temperature, uint64_t draw,
                                   int32_t token) {
    return (logit - max_logit) / temperature - logf(-logf(random_unit(random_word(draw, (uint64_t)token))));
}
