/* One sequence's draft tokens, from each proposer: the draft model, prompt lookup and a grammar's
 * jump-forward. Every proposal is compared with the tokens that then come, whether or not a step verified it,
 * so acceptance rates are learned without spending rows. */
#pragma once

#include "engine/acceptance.h"
#include "engine/engine.h"
#include "engine/prompt_lookup.h"

typedef struct proposal {
    int32_t tokens[MAX_DRAFT_TOKENS];
    acceptance_bucket buckets[MAX_DRAFT_TOKENS];
    int next; /* the tokens before this have matched the reply, and the rest are still open */
    int count;
} proposal;

/* What verifying a run of draft tokens is expected to yield. */
typedef struct forecast {
    float probabilities[MAX_DRAFT_TOKENS]; /* that this token and all before it are accepted */
    int count;
    float tokens; /* the expected number accepted: the sum of `probabilities` */
} forecast;

/* All zero if the sequence does not speculate. */
typedef struct proposals {
    prompt_lookup lookup;
    acceptance_stats own;
    acceptance_stats *global; /* borrowed; shared by all sequences */
    proposal by[PROPOSERS];

    /* For the next step. */
    int max_count;     /* of draft tokens, as the reply's length and the sequence's pages allow */
    proposer chosen;   /* the one with the best forecast */
    forecast forecast; /* for its proposal */
    int count;         /* of its tokens, those to verify */
} proposals;

mach_status proposals_open(proposals *set, acceptance_stats *global, int max_length, mach_err *err);
void proposals_close(proposals *set);

/* Each replaces one proposer's proposal. */
void proposals_from_lookup(proposals *set, const int32_t *tokens, int length);
void proposals_from_grammar(proposals *set, const int32_t *tokens, int count);
void proposals_from_draft(proposals *set, const sample_result *results, int count);

/* Each sets `chosen` and `forecast`. */
void proposals_choose(proposals *set, proposer which);
void proposals_choose_best(proposals *set);

/* The forecast for `count` tokens that the draft model has yet to propose. */
forecast proposals_forecast_draft(const proposals *set, int count);

/* Whether the draft model's last proposal began with `count` matching tokens, although its acceptance rate is
 * low. */
bool proposals_draft_beat_forecast(const proposals *set, int count);

static inline bool proposals_has_new_draft(const proposals *set) {
    return set->by[PROPOSER_DRAFT].next == 0 && set->by[PROPOSER_DRAFT].count > 0;
}

static inline const int32_t *proposals_chosen_tokens(const proposals *set) {
    return set->by[set->chosen].tokens + set->by[set->chosen].next;
}

/* Compares every proposal with the sequence's next token, and updates the acceptance rates. */
void proposals_observe(proposals *set, int32_t token);
