/* How often guesses of each kind have lately been right, given that the guesses before them were. */
#pragma once

#include "backend/backend.h"

enum { MAX_GUESSES = MAX_TRIAL - 1, REPEAT_CLUES = 5, CONFIDENCE_CLUES = 6 };

/* What is known about a guess before it is checked. */
typedef int clue;
enum {
    CLUE_FORCED = 0,                                 /* a grammar leaves no other text */
    CLUE_REPEAT = 1,                                 /* by the length of the repeat that it continues */
    CLUE_CONFIDENCE = CLUE_REPEAT + REPEAT_CLUES,    /* by the draft's own probability for it */
    CLUE_DEPTH = CLUE_CONFIDENCE + CONFIDENCE_CLUES, /* by its place in a block, before the draft has run */
    CLUES = CLUE_DEPTH + MAX_GUESSES,
};

clue clue_of_repeat(int tokens);
clue clue_of_confidence(float logprob);

/* Starts as {0}. */
typedef struct odds {
    float right[CLUES], judged[CLUES]; /* counts of guesses, in which older ones fade */
} odds;

void odds_learn(odds *o, clue c, bool right);

/* For one sequence. Until its `own` odds say much, it is taken to be like the `usual` ones. */
float odds_chance(const odds *own, const odds *usual, clue c);
