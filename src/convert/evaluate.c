/* Both models read the same tokens side by side, and their whole distributions are compared. */
#include "convert/evaluate.h"

#include <stdlib.h>

#include "base/platform.h"
#include "base/pool.h"
#include "base/progress.h"
#include "checkpoint/checkpoint.h"
#include "convert/corpus.h"
#include "convert/runner.h"

enum { MODEL, REFERENCE, SIDES };
enum { ROWS = 64 }; /* in a step */

typedef struct contender {
    const char *directory;
    checkpoint *checkpoint;
    tokenizer *tokenizer;
    runner run;
    float *logits; /* [ROWS][config.vocab] */
} contender;

/* Of one token, or summed over many. */
typedef struct tally {
    double surprise[SIDES], divergence, squares, agreements;
} tally;

typedef struct contest {
    contender sides[SIDES];
    int side_count, vocab;
    corpus text;
    pool *threads;
    const int32_t *next; /* [ROWS]: the tokens that the step's rows should predict */
    tally rows[ROWS], total;
    int tokens;
} contest;

static const model_config *config_of(const contender *s) {
    return &checkpoint_weights(s->checkpoint)->config;
}

static float *logits_of(const contender *s, int row) {
    return s->logits + (size_t)row * (size_t)config_of(s)->vocab;
}

static void row_score(void *context, int row, int thread) {
    (void)thread;
    contest *c = context;
    const float *own = logits_of(&c->sides[MODEL], row);
    tally t = {0};
    int favourite[SIDES] = {0};
    double log_total[SIDES] = {0}, lead = 0; /* the last side's mean lead in logits, by its own odds */
    for (int side = 0; side < c->side_count; side++) {
        const float *logits = logits_of(&c->sides[side], row);
        float best = logits[0];
        for (int i = 1; i < c->vocab; i++)
            if (logits[i] > best) best = logits[favourite[side] = i];
        double total = 0, weighted = 0;
        for (int i = 0; i < c->vocab; i++) {
            double mass = expf(logits[i] - best);
            total += mass;
            weighted += mass * ((double)logits[i] - own[i]);
        }
        lead = weighted / total;
        log_total[side] = best + log(total);
        t.surprise[side] = log_total[side] - logits[c->next[row]];
    }
    t.divergence = fmax(lead - log_total[REFERENCE] + log_total[MODEL], 0);
    t.agreements = favourite[MODEL] == favourite[REFERENCE];
    c->rows[row] = t;
}

static mach_status side_step(const contender *s, const int32_t *tokens, int position, int rows,
                             mach_error *err) {
    backend *b = s->run.b;
    step_span span = runner_span(&s->run, 0, position, rows);
    step_output outputs[ROWS];
    sample_result results[ROWS];
    for (int i = 0; i < rows; i++)
        outputs[i] = (step_output){.row = i, .forced = tokens[i + 1], .logprobs = -1};
    TRY(decoder_step(b,
                     &(step){.tokens = tokens,
                             .spans = &span,
                             .outputs = outputs,
                             .rows = rows,
                             .span_count = 1,
                             .output_count = rows},
                     results, err));
    for (int i = 0; i < rows; i++) TRY(b->ops->read_logits(b, i, logits_of(s, i), err));
    return MACH_OK;
}

static mach_status rows_score(contest *c, const int32_t *tokens, int position, int rows, mach_error *err) {
    for (int side = 0; side < c->side_count; side++)
        TRY(side_step(&c->sides[side], tokens, position, rows, err));
    c->next = tokens + 1;
    pool_run(c->threads, rows, row_score, c);
    for (const tally *t = c->rows; t < c->rows + rows; t++) {
        for (int side = 0; side < c->side_count; side++) {
            if (!isfinite(t->surprise[side]))
                return FAIL(err, MACH_ERR_FORMAT, "the logits of %s are not finite; is it damaged?",
                            c->sides[side].directory);
            c->total.surprise[side] += t->surprise[side];
        }
        c->total.divergence += t->divergence;
        c->total.squares += t->divergence * t->divergence;
        c->total.agreements += t->agreements;
    }
    c->tokens += rows;
    return MACH_OK;
}

static mach_status text_score(contest *c, mach_error *err) {
    progress bar = progress_start("scoring", PROGRESS_PERCENT, 0, (uint64_t)c->text.count);
    mach_status status = MACH_OK;
    for (int first = 0; first < c->text.count; first += c->text.window) {
        int scored = corpus_window_at(&c->text, first) - 1;
        for (int at = 0; status == MACH_OK && at < scored; at += ROWS) {
            int rows = MIN(ROWS, scored - at);
            status = rows_score(c, c->text.ids + first + at, at, rows, err);
            progress_update(&bar, (uint64_t)first + (uint64_t)at + (uint64_t)rows + 1);
        }
    }
    progress_finish(&bar);
    return status;
}

/* Sets the vocabulary to the ids that both have. */
static mach_status vocabulary_agree(contest *c, mach_error *err) {
    c->vocab = MAX_VOCAB;
    for (const contender *s = c->sides; s < c->sides + c->side_count; s++)
        c->vocab = MIN(c->vocab, MIN(tokenizer_size(s->tokenizer), config_of(s)->vocab));
    for (int32_t id = 0; c->side_count == SIDES && id < c->vocab; id++) {
        size_t size, other_size;
        const char *bytes = tokenizer_bytes(c->sides[MODEL].tokenizer, id, &size);
        const char *other = tokenizer_bytes(c->sides[REFERENCE].tokenizer, id, &other_size);
        if (size != other_size || (size && memcmp(bytes, other, size) != 0))
            return FAIL(err, MACH_ERR_UNSUPPORTED,
                        "%s and %s differ in token %d; compare models that have one tokenizer",
                        c->sides[MODEL].directory, c->sides[REFERENCE].directory, id);
    }
    return MACH_OK;
}

static mach_status contest_open(contest *c, const evaluate_options *o, mach_error *err) {
    backend_options device = o->backend;
    device.context = MIN(o->window, o->tokens);
    for (contender *s = c->sides; s < c->sides + c->side_count; s++) {
        TRY(checkpoint_open(s->directory, &s->checkpoint, err));
        TRY(tokenizer_open(s->directory, &s->tokenizer, err));
        device.context = MAX(MIN(device.context, config_of(s)->max_positions), 2);
    }
    TRY(vocabulary_agree(c, err));
    TRY(corpus_read(o->text, c->sides[MODEL].tokenizer, c->vocab, device.context, o->tokens, &c->text, err));
    device.context = corpus_window_at(&c->text, 0);
    device.max_outputs = ROWS;
    device.vocab = c->vocab;
    for (contender *s = c->sides; s < c->sides + c->side_count; s++) {
        TRY(runner_open(checkpoint_weights(s->checkpoint), device, 1, &s->run, err));
        if (!(s->logits = calloc((size_t)config_of(s)->vocab, ROWS * sizeof(float)))) return FAIL_MEMORY(err);
    }
    return pool_open(device.threads ? device.threads : platform_cores(), &c->threads, err);
}

static evaluation contest_result(const contest *c) {
    double n = c->tokens, mean = c->total.divergence / n;
    return (evaluation){.tokens = c->tokens,
                        .perplexity = exp(c->total.surprise[MODEL] / n),
                        .reference_perplexity = exp(c->total.surprise[REFERENCE] / n),
                        .divergence = mean,
                        .divergence_error =
                            sqrt(fmax(c->total.squares / n - mean * mean, 0) / fmax(n - 1, 1)),
                        .agreement = c->total.agreements / n};
}

mach_status evaluate_run(const evaluate_options *options, evaluation *out, mach_error *err) {
    contest c = {.sides = {{.directory = options->model}, {.directory = options->reference}},
                 .side_count = options->reference ? 2 : 1};
    mach_status status = contest_open(&c, options, err);
    if (status == MACH_OK) status = text_score(&c, err);
    if (status == MACH_OK) *out = contest_result(&c);
    pool_close(c.threads);
    free(c.text.ids);
    for (contender *s = c.sides; s < c.sides + SIDES; s++) {
        free(s->logits);
        runner_close(&s->run);
        tokenizer_close(s->tokenizer);
        checkpoint_close(s->checkpoint);
    }
    return status;
}
