/* One step in the making: chunks of sequences laid out as the back end's rows, spans and outputs. */
#pragma once

#include "engine/generation.h"

/* One sequence's part. Its results are the scores, the draws, and one after each guess, from `first_output`
 * on. */
typedef struct chunk {
    sequence *sequence;
    int rows; /* without the guesses */
    int first_output;
    int scores;          /* of prompt tokens */
    int draws;           /* one for each of sequence_choices, if the chunk reaches the sequence's end */
    int guesses, right;  /* the latter once the step has run */
    int32_t saved_state; /* during a step that may be called off */
} chunk;

typedef struct batch {
    step step;
    int scores, guesses;
    chunk *chunks; /* [step.span_count] */
    sample_result *results;
    int32_t *tokens;
    step_span *spans;
    step_output *outputs;
    int *kept_rows; /* [step.span_count] */
    mask_list masks;
    token_adjustment *adjustments; /* the lists of the rows after guesses */
    int adjustment_count;
    arena storage;
} batch;

/* The last request to be admitted may bring all its choices, whether or not they will find streams. */
static inline int batch_most_outputs(int streams) {
    return streams + MAX_CHOICES - 1 + SCORED_ROWS;
}

/* Close the batch even if this fails. */
mach_status batch_open(batch *b, const backend *device, int streams, int vocab, mach_error *err);
void batch_close(batch *b);
void batch_clear(batch *b);

/* Adds the next `rows` tokens of a sequence that is not in the batch, or fewer if the step can score no more.
 * Returns how many it took. */
int batch_add(batch *b, sequence *q, int rows);

/* Adds the last token of a decoding sequence, and as many of its guesses as could be right. */
void batch_add_decoding(batch *b, sequence *q);

/* The rows that are neither a span's first nor guesses. */
static inline int batch_prefill_rows(const batch *b) {
    return b->step.rows - b->step.span_count - b->guesses;
}

/* Must follow the step at once: counts the guesses that were right, and has the device forget the others. */
mach_status batch_verify(batch *b, backend *device, mach_error *err);
