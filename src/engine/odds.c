/* A sequence's odds lean on those of all sequences, and those on what is assumed here. */
#include "engine/odds.h"

/* In guesses. */
static const float ASSUMED_WEIGHT = 2, USUAL_WEIGHT = 12, MEMORY = 32;

static const struct {
    int from;
    float assumed;
} repeats[REPEAT_CLUES] = {{0, 0.4F}, {5, 0.55F}, {8, 0.7F}, {16, 0.85F}, {32, 0.95F}};

static const struct {
    float from, assumed;
} confidences[CONFIDENCE_CLUES] = {{0, 0.15F},   {0.2F, 0.3F},  {0.4F, 0.5F},
                                   {0.6F, 0.7F}, {0.8F, 0.85F}, {0.95F, 0.95F}};

static const float ASSUMED_FORCED = 0.9F, ASSUMED_AT_ANY_DEPTH = 0.75F;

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

void odds_learn(odds *o, clue c, bool right) {
    o->right[c] += (right ? 1.0F : 0.0F) - o->right[c] / MEMORY;
    o->judged[c] += 1 - o->judged[c] / MEMORY;
}

static float assumed(clue c) {
    if (c >= CLUE_DEPTH) return ASSUMED_AT_ANY_DEPTH;
    if (c >= CLUE_CONFIDENCE) return confidences[c - CLUE_CONFIDENCE].assumed;
    return c >= CLUE_REPEAT ? repeats[c - CLUE_REPEAT].assumed : ASSUMED_FORCED;
}

static float lean(const odds *o, clue c, float on, float weight) {
    return (o->right[c] + on * weight) / (o->judged[c] + weight);
}

float odds_chance(const odds *own, const odds *usual, clue c) {
    return lean(own, c, lean(usual, c, assumed(c), ASSUMED_WEIGHT), USUAL_WEIGHT);
}
