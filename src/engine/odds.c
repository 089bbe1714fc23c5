/* Running means that forget. */
#include "engine/odds.h"

static const float ASSUMED_EVIDENCE = 4, INHERITED_EVIDENCE = 6, MOST_EVIDENCE = 32;

static const struct {
    int from;
    float assumed;
} repeats[REPEAT_CLUES] = {{0, 0.4F}, {5, 0.55F}, {8, 0.7F}, {16, 0.85F}, {32, 0.95F}};

static const struct {
    float from, assumed;
} confidences[CONFIDENCE_CLUES] = {{0, 0.15F},   {0.2F, 0.3F},  {0.4F, 0.5F},
                                   {0.6F, 0.7F}, {0.8F, 0.85F}, {0.95F, 0.95F}};

static const float ASSUMED_FORCED = 0.9F, ASSUMED_AT_ANY_DEPTH = 0.8F;

clue clue_of_repeat(int tokens) {
    int i = REPEAT_CLUES - 1;
    while (i > 0 && tokens < repeats[i].from) i--;
    return CLUE_REPEAT + i;
}

clue clue_of_confidence(float logprob) {
    float probability = expf(logprob);
    int i = CONFIDENCE_CLUES - 1;
    while (i > 0 && probability < confidences[i].from) i--;
    return CLUE_CONFIDENCE + i;
}

odds odds_assumed(void) {
    odds o = {.chance[CLUE_FORCED] = ASSUMED_FORCED};
    for (int i = 0; i < REPEAT_CLUES; i++) o.chance[CLUE_REPEAT + i] = repeats[i].assumed;
    for (int i = 0; i < CONFIDENCE_CLUES; i++) o.chance[CLUE_CONFIDENCE + i] = confidences[i].assumed;
    for (int i = 0; i < MAX_GUESSES; i++) o.chance[CLUE_DEPTH + i] = ASSUMED_AT_ANY_DEPTH;
    for (clue c = 0; c < CLUES; c++) o.evidence[c] = ASSUMED_EVIDENCE;
    return o;
}

odds odds_inherited(const odds *from) {
    odds o = *from;
    for (clue c = 0; c < CLUES; c++) o.evidence[c] = MIN(o.evidence[c], INHERITED_EVIDENCE);
    return o;
}

void odds_learn(odds *o, clue c, bool right) {
    o->evidence[c] = MIN(o->evidence[c] + 1, MOST_EVIDENCE);
    o->chance[c] += ((right ? 1.0F : 0.0F) - o->chance[c]) / o->evidence[c];
}
