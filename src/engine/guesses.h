/* One sequence's guesses at its next tokens. Every proposal is judged by the tokens that then come, whether
 * or not a step checked it, so learning what works costs no rows. */
#pragma once

#include "engine/engine.h"
#include "engine/lookup.h"
#include "engine/odds.h"

/* Those before `next` have come true, and the rest are still open. */
typedef struct proposal {
    int32_t tokens[MAX_GUESSES];
    clue clues[MAX_GUESSES];
    int next, count;
} proposal;

/* For each of a run of guesses, the chance that it and all before it are right. */
typedef struct outlook {
    float chances[MAX_GUESSES];
    int count;
    float tokens; /* their sum */
} outlook;

/* All zero if the sequence never guesses. */
typedef struct guesses {
    lookup lookup;
    odds own, *usual; /* the latter are borrowed, and shared by all sequences */
    proposal proposals[PROPOSERS];

    /* For the next step. */
    int room;        /* for so many guesses */
    proposer chosen; /* the most promising ... */
    outlook outlook; /* ... and what it promises */
    int count;       /* of its guesses, those that are worth a row */
} guesses;

mach_status guesses_open(guesses *g, odds *usual, int longest, mach_error *err);
void guesses_close(guesses *g);

/* Each replaces one proposal. */
void guesses_look_up(guesses *g, const int32_t *tokens, int length);
void guesses_take_forced(guesses *g, const int32_t *tokens, int count);
void guesses_take_draft(guesses *g, const sample_result *results, int count);

/* Sets `chosen` and `outlook`. */
void guesses_choose(guesses *g, proposer which);
void guesses_choose_best(guesses *g);

/* What a draft of `count` guesses would promise. */
outlook guesses_expect_draft(const guesses *g, int count);

/* Whether the draft's last proposal began with so many right guesses, against the odds. */
bool guesses_draft_surprised(const guesses *g, int count);

static inline const int32_t *guesses_tokens(const guesses *g) {
    return g->proposals[g->chosen].tokens + g->proposals[g->chosen].next;
}

/* Judges every proposal by the sequence's next token. */
void guesses_judge(guesses *g, int32_t token);
