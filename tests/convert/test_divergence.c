/* A back end's mean KL divergence from the reference, on the prose and code that conversions are checked on.
 * It takes the folder of a model with real weights.
 *
 * Text that the model samples would not do. It differs between back ends, and a damaged model's falls into
 * runs of one token, where the reference itself moves by up to 2 nats under noise of a rounding's size. */
#include <stdlib.h>

#include "backend/harness.h"
#include "convert/held_out.h"

enum { DECODED_TOKENS = 8 }; /* that end each window; the rest is prefilled */

static double log_partition(const float *logits, size_t n) {
    double max = -INFINITY, total = 0;
    for (size_t i = 0; i < n; i++) max = MAX(max, logits[i]);
    for (size_t i = 0; i < n; i++) total += exp(logits[i] - max);
    return max + log(total);
}

static double kl_divergence(const float *got, const float *expected, size_t n) {
    double got_shift = log_partition(got, n), expected_shift = log_partition(expected, n), total = 0;
    for (size_t i = 0; i < n; i++)
        total += exp(expected[i] - expected_shift) * (expected[i] - expected_shift - (got[i] - got_shift));
    return total;
}

static corpus read_text(const char *folder, const model_config *config) {
    tokenizer *t;
    corpus text;
    MUST(tokenizer_open(folder, &t, &err));
    MUST(held_out_read(t, config, &text, &err));
    tokenizer_close(t);
    return text;
}

static void the_mean_divergence_is_small(void **state) {
    const subject *s = subject_of(state);
    if (!s->folder) harness_fail("the command line", "it names no model's folder");
    checkpoint *c = open_checkpoint(s->folder);
    const weights *w = checkpoint_weights(c);
    const corpus text = read_text(s->folder, &w->config);
    const backend_options options = {.context = text.window, .max_outputs = text.window};
    backend *b = open_backend(s, w, options), *reference = open_backend(&REFERENCE, w, options);
    const size_t vocab = w->config.vocab;
    float *got = allocate(text.window * vocab, sizeof *got),
          *expected = allocate(text.window * vocab, sizeof *expected);
    double mean = 0, worst = 0;
    for (int first = 0; first < text.count; first += text.window) {
        const int32_t *tokens = text.ids + first;
        const int count = corpus_window_at(&text, first), prompt = MAX(count - DECODED_TOKENS, 1);
        feed(reference, tokens, 0, count, GREEDY_OUTPUT, NULL, expected);
        feed(b, tokens, 0, prompt, GREEDY_OUTPUT, NULL, got);
        for (int i = prompt; i < count; i++) feed(b, tokens, i, i + 1, GREEDY_OUTPUT, NULL, got + i * vocab);
        for (int i = 0; i < count; i++) {
            const double divergence = kl_divergence(got + i * vocab, expected + i * vocab, vocab);
            mean += divergence / text.count;
            worst = fmax(worst, divergence);
        }
    }
    print_message("mean KL divergence %.2g over %d positions, and at worst %.2g\n", mean, text.count, worst);
    free(expected);
    free(got);
    free(text.ids);
    reference->ops->close(reference);
    b->ops->close(b);
    checkpoint_close(c);
    assert_true(mean < 0.005);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_mean_divergence_is_small)};
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
