/* Fits a line through each octave of log time against log rows, with a Kalman filter that takes the octaves
 * to be independent. */
#include "engine/costs.h"

#include <math.h>

#include "base/number.h"

/* A mixture of experts on a GPU is about here, and a CPU above. Erring low means that trials get timed. */
static const double ASSUMED_GROWTH = 0.45, ASSUMED_DRAFT = 0.4;

static const double MOST_GROWTH = 1.25;

/* Variances, of an octave's growth and of one comparison of times. The least keeps the filter learning. */
static const double FIRST_VARIANCE = 0.1, UNSURE_VARIANCE = 0.02, LEAST_VARIANCE = 0.005, NOISE = 0.1;

static const double LARGEST_ERROR = 0.7; /* in octaves of time. Beyond it, something else held the step up */

static double clamp(double x, double low, double high) {
    return MAX(low, MIN(x, high));
}

void costs_init(costs *c) {
    *c = (costs){0};
    for (int i = 0; i < COST_OCTAVES; i++) c->growth[i] = ASSUMED_GROWTH, c->variance[i] = FIRST_VARIANCE;
}

/* How much of an octave lies below so many octaves of rows. */
static double share_of(int octave, double octaves) {
    return clamp(octaves - octave, 0, 1);
}

double cost_of_step(const costs *c, int rows) {
    double octaves = log2(rows), sum = 0;
    for (int i = 0; i < octaves; i++) sum += c->growth[i] * share_of(i, octaves);
    return exp2(sum);
}

static int octave_above(int rows) {
    int octave = 0;
    while (1 << octave < rows) octave++;
    return octave;
}

double cost_of_draft(const costs *c, int rows) {
    for (int i = octave_above(rows); i >= 0; i--)
        if (c->draft[i] > 0) return c->draft[i];
    return ASSUMED_DRAFT;
}

bool costs_know_draft(const costs *c) {
    for (int i = 0; i <= COST_OCTAVES; i++)
        if (c->draft[i] > 0) return true;
    return false;
}

bool costs_are_unsure(const costs *c, int streams) {
    if (c->last_streams != streams) return false;
    double to = log2(c->last_rows), from = log2(streams);
    for (int i = 0; i < COST_OCTAVES; i++) {
        double share = share_of(i, to) - share_of(i, from);
        if (share * share * c->variance[i] > UNSURE_VARIANCE) return true;
    }
    return false;
}

static void learn_growth(costs *c, int rows, double seconds) {
    double expected = c->last_seconds * cost_of_step(c, rows) / cost_of_step(c, c->last_rows);
    double error = clamp(log2(seconds / expected), -LARGEST_ERROR, LARGEST_ERROR);
    double to = log2(rows), from = log2(c->last_rows), shares[COST_OCTAVES], spread = NOISE;
    for (int i = 0; i < COST_OCTAVES; i++) {
        shares[i] = share_of(i, to) - share_of(i, from);
        spread += shares[i] * shares[i] * c->variance[i];
    }
    for (int i = 0; i < COST_OCTAVES; i++) {
        double gain = shares[i] * c->variance[i] / spread;
        c->growth[i] = clamp(c->growth[i] + gain * error, 0, MOST_GROWTH);
        c->variance[i] = MAX(c->variance[i] * (1 - gain * shares[i]), LEAST_VARIANCE);
    }
}

/* A delay only ever adds time, so a low timing is believed sooner than a high one. */
static void learn_draft(costs *c, int rows, double cost) {
    double *known = &c->draft[octave_above(rows)];
    cost = MIN(cost, 2 * cost_of_draft(c, rows));
    *known = *known > 0 ? *known + (cost < *known ? 0.4 : 0.25) * (cost - *known) : cost;
}

void costs_learn(costs *c, const round_timing *t) {
    bool step_counts = c->step_seen[t->rows] && t->seconds > 0;
    bool draft_counts = t->draft_rows && c->draft_seen[t->draft_rows];
    c->step_seen[t->rows] = c->draft_seen[t->draft_rows] = true;
    if (!step_counts) return;

    if (t->streams == c->last_streams && t->rows != c->last_rows) learn_growth(c, t->rows, t->seconds);
    if (draft_counts) learn_draft(c, t->draft_rows, t->draft_seconds / t->seconds * cost_of_step(c, t->rows));
    c->last_streams = t->streams;
    c->last_rows = t->rows;
    c->last_seconds = t->seconds;
}
