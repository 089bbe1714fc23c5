/* The batch of one step: chunks of sequences, laid out as the back end's rows, spans and outputs. */
#pragma once

#include "engine/generation.h"

/* One sequence's part of a batch. Its results start at `first_output`: the scores, then the samples, then one
 * after each draft token. */
typedef struct chunk {
    sequence *sequence;
    int rows; /* without the draft tokens */
    int first_output;
    int scores;          /* prompt tokens whose log-probabilities are wanted */
    int samples;         /* sequence_choices(), if the chunk reaches the sequence's end; else 0 */
    int drafted;         /* draft tokens to verify */
    int accepted;        /* of those; set by batch_verify */
    int32_t saved_state; /* the backup, during a step that may be cancelled */
    bool discarded;      /* it was chained to a token from which its sequence does not go on */
} chunk;

typedef struct batch {
    step step;
    int scores;    /* over all chunks */
    int drafted;   /* over all chunks */
    chunk *chunks; /* [step.span_count] */
    sample_result *results;
    int32_t *tokens;
    step_span *spans;
    step_output *outputs;
    int *committed_rows; /* [step.span_count] */
    mask_list masks;
    token_adjustment *adjustments; /* the penalties of the rows that follow draft tokens */
    int adjustment_count;
    arena storage;
} batch;

/* The last request to be admitted may sample all its choices, whether or not they will find slots. */
static inline int batch_max_outputs(int slots) {
    return slots + MAX_CHOICES - 1 + MAX_SCORED_ROWS;
}

/* Close the batch even if this fails. */
mach_status batch_open(batch *b, const backend *device, int slots, int vocab, mach_err *err);
void batch_close(batch *b);
void batch_clear(batch *b);

/* Adds a prefill chunk: the next `rows` tokens of a sequence that is not in the batch, or fewer if the step
 * can score no more. Returns how many it took. */
int batch_add_prefill(batch *b, sequence *q, int rows);

/* Adds the last token of a decoding sequence, and those of its draft tokens that could be accepted. */
void batch_add_decoding(batch *b, sequence *q);

/* Turns a batch of decoding chunks with no draft tokens into the step that is chained to it. The chunks and
 * the results stay those of the step before, until batch_resample. */
void batch_chain(batch *b);

/* Lays out the outputs of that step, once its sequences have taken their tokens. */
void batch_resample(batch *b);

/* The rows that are neither a span's first nor draft tokens. */
static inline int batch_prefill_rows(const batch *b) {
    return b->step.rows - b->step.span_count - b->drafted;
}

/* Must follow the step at once. Counts the accepted draft tokens, commits them on the device, and rolls back
 * the rest. */
mach_status batch_verify(batch *b, backend *device, mach_err *err);
