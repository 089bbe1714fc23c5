/* Decides, before each step, whether the draft runs and how many of each sequence's guesses get a row. The
 * choice changes no output, only the speed. For the engine's thread only. */
#pragma once

#include "engine/costs.h"
#include "engine/drafter.h"

typedef struct speculator {
    int most_rows; /* of trials in one step; 0 if there is no speculation */
    int block;     /* the rows of every trial, or 0 to adapt */
    odds usual;    /* over all sequences */
    costs costs;
    drafter drafter;
    uint64_t rounds;
    double since_draft; /* the cost of the steps since the draft last ran */
    int probes;         /* that success has earned, since the last that was due */

    /* During a round. */
    double draft_seconds;
    double *prices;    /* [most_rows]: the cost of the step, by its number of guesses */
    outlook *outlooks; /* [streams] */
    int *shares;       /* [streams] */
    arena storage;
} speculator;

/* Close it even if this fails. */
mach_status speculator_open(speculator *s, backend *b, const speculation_options *options, int streams,
                            mach_error *err);
void speculator_close(speculator *s);

/* Readies the guesses of a sequence that starts to run, unless it can make none. */
mach_status speculator_admit(speculator *s, sequence *q, mach_error *err);

/* The most guesses that a decoding sequence could use. */
int speculator_room(const speculator *s, const sequence *q);

/* Sets `guesses.count` of the sequences that will decode, given their `guesses.room`. It fails only if the
 * draft's pass does. */
mach_status speculator_guess(speculator *s, sequence *const *decoding, int count, mach_error *err);

/* Learns from the step that followed, if it did nothing but decode. */
void speculator_observe(speculator *s, const step *decoded, double seconds);
