/* How often guesses of each kind have lately been right, given that the guesses before them were. */
#pragma once

#include "backend/backend.h"

enum { MAX_GUESSES = MAX_TRIAL - 1, REPEAT_CLUES = 5, CONFIDENCE_CLUES = 6 };

/* What is known about a guess before it is checked. */
typedef enum {
    CLUE_FORCED,                                     /* a grammar leaves no other text */
    CLUE_REPEAT,                                     /* by the length of the repeat that it continues */
    CLUE_CONFIDENCE = CLUE_REPEAT + REPEAT_CLUES,    /* by the draft's own probability for it */
    CLUE_DEPTH = CLUE_CONFIDENCE + CONFIDENCE_CLUES, /* by its place in a block, before the draft has run */
    CLUES = CLUE_DEPTH + MAX_GUESSES,
} clue;

clue clue_of_repeat(int tokens);
clue clue_of_confidence(float logprob);

typedef struct odds {
    float chance[CLUES];
    float evidence[CLUES]; /* the guesses that each chance rests on, older ones counting for less */
} odds;

odds odds_assumed(void);

/* The same chances on little evidence, for a new sequence, whose text may be of another kind. */
odds odds_inherited(const odds *from);

void odds_learn(odds *o, clue c, bool right);
