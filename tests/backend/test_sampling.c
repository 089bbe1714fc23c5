/* Each back end's sampling against a plain statement of the rule, on the logits that it reports itself.
 *
 * The model is the tiny pack with a larger head, in which many rows are alike so that logits tie. --long
 * gives it the published vocabulary. */
#include <stdlib.h>

#include "backend/harness.h"

enum { ROWS = 4, OUTPUTS = 24, MAX_ADJUSTMENTS = 300, PADDING = 243, PUBLISHED_VOCAB = 248320 };

typedef struct fixture {
    checkpoint *pack;
    weights model;
    bf16 *head;
    backend *b;
    int vocab; /* without the padding */
    uint64_t seed;
    step_output outputs[OUTPUTS];
    token_adjustment adjustments[OUTPUTS][MAX_ADJUSTMENTS];
    uint32_t masks[OUTPUTS][PUBLISHED_VOCAB / 32];
    sample_result results[OUTPUTS];
} fixture;

typedef struct ranked {
    float logit;
    int32_t token;
} ranked;

/* Padding rows are large enough to win whenever they wrongly take part. Row `broken` gives NaN. */
static fixture *fixture_open(const subject *s, int broken) {
    fixture *f = allocate(1, sizeof *f);
    f->pack = open_checkpoint(TINY_PACK);
    f->model = *checkpoint_weights(f->pack);
    int rows = s->is_long ? PUBLISHED_VOCAB : 5003, cols = f->model.config.hidden;
    f->vocab = rows - PADDING;
    f->head = allocate((size_t)rows * cols, sizeof *f->head);
    for (int row = 0; row < rows; row++) {
        uint64_t seed = (uint64_t)(row % 2 ? random_below(&f->seed, rows / 8) : row) * cols;
        float amplitude = row < f->vocab ? 0.25F : 10;
        for (int i = 0; i < cols; i++)
            f->head[(size_t)row * cols + i] = bf16_from_float(random_between(&seed, -amplitude, amplitude));
    }
    f->head[(size_t)(f->vocab + broken) * cols] = 0x7FC0;
    f->model.config.vocab = rows;
    f->model.head =
        (matrix){.format = MATRIX_PLAIN, .rows = rows, .cols = cols, .plain = {f->head, FLOAT_BF16}};
    f->model.embedding = f->model.head;
    f->model.bytes += matrix_bytes(&f->model.head);
    f->model.mapped = false;
    f->b = open_backend(s, &f->model,
                        (backend_options){.context = ROWS, .max_outputs = OUTPUTS, .vocab = f->vocab});
    MUST(f->b->ops->reserve(f->b, BLOCK_PAGE, 1, &err));
    MUST(f->b->ops->reserve(f->b, BLOCK_STATE, 1, &err));
    return f;
}

static void fixture_close(fixture *f) {
    f->b->ops->close(f->b);
    free(f->head);
    checkpoint_close(f->pack);
    free(f);
}

static void run_step(fixture *f, const int32_t *tokens) {
    step_span span = {.rows = ROWS, .block_table = (int32_t[]){0}};
    MUST(decoder_step(f->b,
                      &(step){.tokens = tokens,
                              .spans = &span,
                              .outputs = f->outputs,
                              .rows = ROWS,
                              .span_count = 1,
                              .output_count = OUTPUTS},
                      f->results, &err));
}

static int compare_ranked(const void *a, const void *b) {
    const ranked *x = a, *y = b;
    if (x->logit != y->logit) return x->logit > y->logit ? -1 : 1;
    return x->token - y->token;
}

/* The caller frees the list. */
static ranked *sorted(const float *logits, int vocab) {
    ranked *list = allocate(vocab, sizeof *list);
    for (int i = 0; i < vocab; i++) list[i] = (ranked){logits[i], i};
    qsort(list, vocab, sizeof *list, compare_ranked);
    return list;
}

static int32_t expected_draw(const ranked *list, int vocab, const step_output *o) {
    const sampling_params *p = &o->sampling;
    if (p->temperature == 0) return list[0].token;
    float max_logit = list[0].logit;
    int count = p->top_k > 0 ? MIN(p->top_k, vocab) : vocab, kept = 0;
    uint64_t total = 0, running = 0, winner = 0;
    for (int i = 0; i < count; i++) total += sampling_mass(list[i].logit, max_logit, p->temperature);
    do running += sampling_mass(list[kept++].logit, max_logit, p->temperature);
    while (kept < count && running < sampling_share(total, p->top_p));
    for (int i = 0; i < kept; i++) {
        if (sampling_mass(list[i].logit, max_logit, p->temperature) <
            sampling_share(SAMPLING_FULL_MASS, p->min_p))
            break;
        float score = sampling_score(list[i].logit, max_logit, p->temperature, o->draw, list[i].token);
        winner = MAX(winner, sampling_rank(score, list[i].token));
    }
    return sampling_rank_token(winner);
}

static int32_t expected_token(const float *logits, int vocab, const step_output *o) {
    if (o->forced >= 0) return o->forced;
    float *adjusted = memcpy(allocate(vocab, sizeof *logits), logits, vocab * sizeof *logits);
    for (const token_adjustment *a = o->adjustments; a < o->adjustments + o->adjustment_count; a++)
        adjusted[a->token] = sampling_adjust(logits[a->token], a, &o->sampling);
    for (int i = 0; o->mask && i < vocab; i++)
        if (!(o->mask[i / 32] & 1U << i % 32)) adjusted[i] = -INFINITY;
    ranked *list = sorted(adjusted, vocab);
    int32_t token = expected_draw(list, vocab, o);
    free(list);
    free(adjusted);
    return token;
}

static void check_logprobs(const float *logits, int vocab, int count, const sample_result *result) {
    ranked *list = sorted(logits, vocab);
    double total = 0;
    for (int i = 0; i < vocab; i++) total += exp((double)logits[i] - list[0].logit);
    double shift = list[0].logit + log(total);
    assert_true(fabs(result->logprob - (logits[result->token] - shift)) < 1e-5);
    for (int i = 0; i < count; i++) {
        assert_int_equal(result->top[i].token, list[i].token);
        assert_true(fabs(result->top[i].logprob - (list[i].logit - shift)) < 1e-5);
    }
    free(list);
}

#define PICK(seed, ...) ((const float[]){__VA_ARGS__})[random_below(seed, COUNT_OF(((float[]){__VA_ARGS__})))]

/* Allows one token in `spacing`, and at least one. The bits past the vocabulary are set, and must not count.
 */
static const uint32_t *random_mask(fixture *f, uint32_t *mask, int spacing) {
    int words = CEIL_DIV(f->vocab, 32),
        sure = random_below(&f->seed, 4) ? random_below(&f->seed, f->vocab) : f->vocab - 1;
    memset(mask, 0, words * sizeof *mask);
    for (int i = 0; i < 32 * words; i++)
        if (i == sure || i >= f->vocab || random_below(&f->seed, spacing) == 0) mask[i / 32] |= 1U << i % 32;
    return mask;
}

/* Biases of 2^24 round logits to even numbers, which makes wide ties at the top. */
static void random_output(fixture *f, int index) {
    uint64_t *seed = &f->seed;
    step_output *o = &f->outputs[index];
    *o = (step_output){.row = random_below(seed, ROWS), .adjustments = f->adjustments[index]};
    o->draw = random_word(1, *seed);
    o->sampling.temperature = PICK(seed, 0, 1e-30F, 0.05F, 0.7F, 1, 1, 1, 2, 2, 100);
    o->sampling.top_k = (int)PICK(seed, 0, 0, 0, 0, 1, 2, 3, 20, 20, 65, 128, 129, 1000, 4000, 1e6F);
    o->sampling.top_p = PICK(seed, 1, 1, 1, 0, 1e-6F, 0.3F, 0.8F, 0.95F, 0.9999F);
    o->sampling.min_p = PICK(seed, 0, 0, 0, 0, 1e-4F, 0.05F, 0.5F, 1);
    o->sampling.repetition_penalty = PICK(seed, 1, 1.3F, 0.5F);
    o->sampling.presence_penalty = PICK(seed, 0, 1.5F, -2);
    o->sampling.frequency_penalty = PICK(seed, 0, 0.25F, -1);
    o->forced = random_below(seed, 10) ? -1 : random_below(seed, f->vocab);
    o->logprobs = (int)PICK(seed, -1, -1, -1, 0, 1, 5, MAX_TOP_LOGPROBS);
    o->adjustment_count = (int)PICK(seed, 0, 0, 1, 40, MAX_ADJUSTMENTS);
    if (random_below(seed, 3) == 0)
        o->mask = random_mask(f, f->masks[index], (int)PICK(seed, 1, 2, 50, 1000, 1e9F));

    float bias = PICK(seed, 0, 0, 5, -100, 0x1p24F);
    int spacing = f->vocab / MAX(o->adjustment_count, 1);
    for (int i = 0; i < o->adjustment_count; i++) {
        token_adjustment *a = &f->adjustments[index][i];
        a->token = f->vocab - 1 - i * spacing - random_below(seed, spacing);
        a->generated = (int)PICK(seed, 0, 0, 1, 3);
        a->seen = a->generated || random_below(seed, 2);
        a->bias = random_below(seed, 2) ? bias : 0;
    }
}

/* Runs the outputs on random tokens. */
static void check_outputs(fixture *f) {
    float *logits = allocate(f->model.config.vocab, sizeof *logits);
    int32_t tokens[ROWS];
    for (int i = 0; i < ROWS; i++) tokens[i] = random_below(&f->seed, f->vocab);
    run_step(f, tokens);
    for (int i = 0; i < OUTPUTS; i++) {
        const step_output *o = &f->outputs[i];
        const sampling_params *p = &o->sampling;
        MUST(f->b->ops->read_logits(f->b, i, logits, &err));
        int32_t expected = expected_token(logits, f->vocab, o);
        if (f->results[i].token != expected)
            fail_msg("token %d, not %d, at temperature %g, top_k %d, top_p %g, min_p %g, %d adjustments, "
                     "%s mask",
                     f->results[i].token, expected, p->temperature, p->top_k, p->top_p, p->min_p,
                     o->adjustment_count, o->mask ? "a" : "no");
        if (o->logprobs >= 0) check_logprobs(logits, f->vocab, o->logprobs, &f->results[i]);
    }
    free(logits);
}

static void tokens_and_logprobs_follow_the_rule(void **state) {
    fixture *f = fixture_open(subject_of(state), PADDING / 2);
    for (int round = 0; round < 16; round++) {
        for (int i = 0; i < OUTPUTS; i++) random_output(f, i);
        check_outputs(f);
    }
    fixture_close(f);
}

/* GPUs have a short cut for each of these: no cut-off, min-p alone, and top-p, whose total must still take in
 * the tokens that min-p drops. */
static void so_do_draws_without_top_k(void **state) {
    static const struct {
        float top_p, min_p;
    } cutoffs[] = {{1, 0}, {1, 0.1F}, {0.1F, 0.3F}};
    fixture *f = fixture_open(subject_of(state), PADDING / 2);
    for (size_t c = 0; c < COUNT_OF(cutoffs); c++) {
        for (int i = 0; i < OUTPUTS; i++) {
            random_output(f, i);
            sampling_params *p = &f->outputs[i].sampling;
            p->temperature = PICK(&f->seed, 0.7F, 1, 2);
            p->top_k = 0, p->top_p = cutoffs[c].top_p, p->min_p = cutoffs[c].min_p;
        }
        check_outputs(f);
    }
    fixture_close(f);
}

/* The rule itself: draws among the three likeliest tokens must follow the softmax, to four standard errors.
 */
static void draws_follow_the_distribution(void **state) {
    enum { TOP = 3, ROUNDS = 20 };
    fixture *f = fixture_open(subject_of(state), 0);
    int counts[TOP] = {0}, draws = ROUNDS * OUTPUTS;
    const token_logprob *top = f->results[0].top;
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < OUTPUTS; i++) {
            f->outputs[i] =
                (step_output){.sampling = NEUTRAL_SAMPLING, .forced = -1, .logprobs = i ? -1 : TOP};
            f->outputs[i].sampling.temperature = 0.5F;
            f->outputs[i].sampling.top_k = TOP;
            f->outputs[i].draw = random_word(2, f->seed++);
        }
        run_step(f, (int32_t[ROWS]){7});
        for (int i = 0; i < OUTPUTS; i++)
            for (int k = 0; k < TOP; k++) counts[k] += f->results[i].token == top[k].token;
    }
    assert_int_equal(counts[0] + counts[1] + counts[2], draws);
    double total = 0;
    for (int k = 0; k < TOP; k++) total += exp(2.0 * top[k].logprob);
    for (int k = 0; k < TOP; k++) {
        double p = exp(2.0 * top[k].logprob) / total;
        assert_true(fabs(counts[k] - p * draws) < 4 * sqrt(p * (1 - p) * draws) + 1);
    }
    fixture_close(f);
}

static void logits_that_are_not_finite_give_no_token(void **state) {
    fixture *f = fixture_open(subject_of(state), -1);
    for (int i = 0; i < OUTPUTS; i++) random_output(f, i);
    run_step(f, (int32_t[ROWS]){0});
    for (int i = 0; i < OUTPUTS; i++) assert_int_equal(f->results[i].token, -1);
    fixture_close(f);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_and_logprobs_follow_the_rule),
        cmocka_unit_test(so_do_draws_without_top_k),
        cmocka_unit_test(draws_follow_the_distribution),
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
    };
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
