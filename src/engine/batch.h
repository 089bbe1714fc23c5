/* One step in the making: chunks of sequences laid out as the back end's rows, spans and outputs. */
#pragma once

#include "engine/generation.h"

/* One sequence's part. Its results are the scores and then the draws, from `first_output` on. */
typedef struct chunk {
    sequence *sequence;
    int rows;
    int first_output;
    int scores;          /* of prompt tokens */
    int draws;           /* one for each of sequence_choices, if the chunk reaches the sequence's end */
    int32_t saved_state; /* during a step that may be called off */
} chunk;

typedef struct batch {
    step step;
    int scores;
    chunk *chunks; /* [step.span_count] */
    sample_result *results;
    int32_t *tokens;
    step_span *spans;
    step_output *outputs;
    uint32_t *masks; /* [most draws][mask_words] */
    size_t mask_words;
    int mask_count;
    arena storage;
} batch;

/* The last request to be admitted may bring all its choices, whether or not they will find streams. */
static inline int batch_most_outputs(int streams) {
    return streams + MAX_CHOICES - 1 + SCORED_ROWS;
}

/* Close the batch even if this fails. */
mach_status batch_open(batch *b, int max_rows, int streams, int vocab, mach_error *err);
void batch_close(batch *b);
void batch_clear(batch *b);

/* Adds the next `rows` tokens of a sequence that is not in the batch, or fewer if the step can score no more.
 * Returns how many it took. */
int batch_add(batch *b, sequence *q, int rows);
