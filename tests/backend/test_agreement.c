/* Each back end against the reference on any model, on text that the model writes itself.
 *
 * --long is for a model with real weights: it takes more text, and bounds the mean KL divergence too. */
#include <stdlib.h>

#include "backend/harness.h"

enum { TEXT_TOKENS = 2 * PAGE_TOKENS, LONG_TEXTS = 8 };

static const subject reference = {.device = "reference"}, portable = {.device = "cpu", .isa = "portable"};
static const backend_options options = {.context = TEXT_TOKENS, .max_outputs = TEXT_TOKENS};

/* Samples tokens one by one, keeping the logits of each step. */
static void write_text(backend *b, uint64_t seed, int32_t *tokens, float *logits) {
    int vocab = b->weights->config.vocab;
    step_output output = GREEDY_OUTPUT;
    output.sampling.temperature = 1;
    output.draw = seed;
    tokens[0] = random_below(&seed, vocab);
    for (int i = 0; i < TEXT_TOKENS; i++) {
        sample_result result;
        feed(b, tokens, i, i + 1, output, &result, logits + (size_t)i * vocab);
        assert_in_range(result.token, 0, vocab - 1);
        tokens[i + 1] = result.token;
    }
}

static double log_partition(const float *logits, int n) {
    double best = -INFINITY, total = 0;
    for (int i = 0; i < n; i++) best = MAX(best, logits[i]);
    for (int i = 0; i < n; i++) total += exp(logits[i] - best);
    return best + log(total);
}

static double divergence(const float *got, const float *expected, int n) {
    double got_shift = log_partition(got, n), expected_shift = log_partition(expected, n), total = 0;
    for (int i = 0; i < n; i++)
        total += exp(expected[i] - expected_shift) * (expected[i] - expected_shift - (got[i] - got_shift));
    return total;
}

/* On a plain checkpoint the CPU rounds nothing but keys and values. */
static double tolerance(const subject *s, const weights *w) {
    const layer_weights *l = w->layers;
    const matrix *m = w->config.experts ? &l->moe.shared.down : &l->mlp.down;
    if (subject_is(s, "reference")) return 0;
    return m->format == MATRIX_PLAIN && !subject_is(s, "cuda") ? 2e-3 : 0.06;
}

static void logits_agree_with_the_reference(void **state) {
    const subject *s = subject_of(state);
    checkpoint *c = open_checkpoint(s->folder);
    const weights *w = checkpoint_weights(c);
    backend *b = open_backend(s, w, options), *judge = open_backend(&reference, w, options);
    size_t vocab = w->config.vocab;
    float *got = allocate(TEXT_TOKENS * vocab, sizeof *got),
          *expected = allocate(TEXT_TOKENS * vocab, sizeof *got);
    double errors[LONG_TEXTS * TEXT_TOKENS], mean_divergence = 0;
    int count = (s->is_long ? LONG_TEXTS : 1) * TEXT_TOKENS;
    for (int first = 0; first < count; first += TEXT_TOKENS) {
        int32_t tokens[TEXT_TOKENS + 1];
        write_text(b, first, tokens, got);
        feed(judge, tokens, 0, TEXT_TOKENS, GREEDY_OUTPUT, NULL, expected);
        for (int i = 0; i < TEXT_TOKENS; i++) {
            errors[first + i] = relative_error(got + i * vocab, expected + i * vocab, vocab);
            mean_divergence += divergence(got + i * vocab, expected + i * vocab, (int)vocab) / count;
        }
    }
    double error = median(errors, count), allowed = tolerance(s, w);
    print_message("%d positions: median error %.2g, worst %.2g, mean KL %.2g\n", count, error,
                  errors[count - 1], mean_divergence);
    free(expected);
    free(got);
    judge->ops->close(judge);
    b->ops->close(b);
    checkpoint_close(c);
    assert_true(error <= allowed);
    assert_true(errors[count - 1] < 1);
    if (s->is_long) assert_true(mean_divergence < 0.005);
}

static void instruction_sets_give_the_same_bits(void **state) {
    const subject *s = subject_of(state);
    if (strcmp(s->device, "cpu") != 0 || subject_is(s, "portable")) skip();
    enum { TOKENS = PAGE_TOKENS + 9 };
    checkpoint *c = open_checkpoint(s->folder);
    const weights *w = checkpoint_weights(c);
    size_t size = (size_t)TOKENS * w->config.vocab;
    float *logits = allocate(2 * size, sizeof *logits);
    int32_t tokens[TOKENS];
    uint64_t seed = 0;
    for (int i = 0; i < TOKENS; i++) tokens[i] = random_below(&seed, w->config.vocab);
    for (int i = 0; i < 2; i++) {
        backend *b = open_backend(i ? s : &portable, w, options);
        feed(b, tokens, 0, TOKENS, GREEDY_OUTPUT, NULL, logits + i * size);
        b->ops->close(b);
    }
    assert_memory_equal(logits, logits + size, size * sizeof *logits);
    free(logits);
    checkpoint_close(c);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(logits_agree_with_the_reference),
        cmocka_unit_test(instruction_sets_give_the_same_bits),
    };
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
