/* Each back end against what transformers computes on the tiny pack. */
#include <stdlib.h>

#include "backend/harness.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"

#define EXPECTED "tests/fixtures/expected/"

enum { MAX_TOKENS = 300, VOCAB = 1024 };

static const backend_options options = {.context = MAX_TOKENS, .max_outputs = 128, .vocab = TINY_VOCAB};

static void read_tensor(const safetensors *file, const char *name, void *out, size_t bytes) {
    const tensor *t = safetensors_find(file, name);
    if (!t || t->bytes != bytes) harness_fail(name, "absent or of another size");
    memcpy(out, t->data, bytes);
}

static void logits_and_logprobs_are_within_tolerance(void **state) {
    const subject *s = subject_of(state);
    enum { ROWS = 48, SCORED = MAX_TOKENS - 1 };
    static int32_t tokens[MAX_TOKENS + 1], rows[ROWS];
    static float expected[ROWS][VOCAB], logprobs[SCORED], logits[MAX_TOKENS][VOCAB];
    static sample_result results[MAX_TOKENS];
    safetensors *file;
    MUST(safetensors_open(EXPECTED "text.safetensors", &file, &err));
    read_tensor(file, "tokens", tokens, MAX_TOKENS * sizeof *tokens);
    read_tensor(file, "logit_rows", rows, sizeof rows);
    read_tensor(file, "logits", expected, sizeof expected);
    read_tensor(file, "next_token_logprobs", logprobs, sizeof logprobs);
    safetensors_close(file);

    checkpoint *c = open_checkpoint(TINY_PACK);
    backend *b = open_backend(s, checkpoint_weights(c), options);
    feed(b, tokens, 0, MAX_TOKENS, (step_output){.sampling = NEUTRAL_SAMPLING}, results, logits[0]);
    b->ops->close(b);
    checkpoint_close(c);

    double errors[ROWS], gaps[SCORED];
    for (int i = 0; i < ROWS; i++) errors[i] = relative_error(logits[rows[i]], expected[i], VOCAB);
    for (int i = 0; i < SCORED; i++) {
        assert_int_equal(results[i].token, tokens[i + 1]);
        gaps[i] = fabsf(results[i].logprob - logprobs[i]);
    }
    double error = median(errors, ROWS), gap = median(gaps, SCORED);
    print_message("logits: median error %.2g, worst %.2g. log-probabilities: median gap %.2g, worst %.2g\n",
                  error, errors[ROWS - 1], gap, gaps[SCORED - 1]);
    if (subject_is(s, "reference")) {
        assert_true(errors[ROWS - 1] < 1e-4);
        assert_true(gaps[SCORED - 1] < 1e-3);
    } else {
        assert_true(error < 0.06);
        assert_true(errors[ROWS - 1] < 0.5); /* a near-tie in the router moves one position up to 0.3 */
        assert_true(gap < 0.2);
    }
}

static int read_tokens(json_object *example, const char *key, int32_t *out) {
    json_object *list = json_member(example, key);
    int count = (int)json_object_array_length(list);
    for (int i = 0; i < count; i++) out[i] = json_object_get_int(json_object_array_get_idx(list, i));
    return count;
}

/* Each step is fed the expected token, so one near-tie costs a rounding back end one token and not the rest.
 */
static void greedy_tokens_are_the_expected_ones(void **state) {
    const subject *s = subject_of(state);
    json_object *examples = json_object_from_file(EXPECTED "greedy.json");
    assert_non_null(examples);
    checkpoint *c = open_checkpoint(TINY_PACK);
    backend *b = open_backend(s, checkpoint_weights(c), options);
    int agreed = 0, total = 0;
    for (size_t i = 0; i < json_object_array_length(examples); i++) {
        int32_t tokens[MAX_TOKENS];
        int prompt = read_tokens(json_object_array_get_idx(examples, i), "prompt", tokens);
        int length = prompt + read_tokens(json_object_array_get_idx(examples, i), "greedy", tokens + prompt);
        feed(b, tokens, 0, prompt - 1, GREEDY_OUTPUT, NULL, NULL);
        for (int next = prompt; next < length; next++, total++) {
            sample_result result;
            feed(b, tokens, next - 1, next, GREEDY_OUTPUT, &result, NULL);
            agreed += result.token == tokens[next];
        }
    }
    b->ops->close(b);
    checkpoint_close(c);
    json_object_put(examples);
    print_message("%d of %d greedy tokens agree\n", agreed, total);
    assert_int_equal(total, 128);
    assert_in_range(agreed, subject_is(s, "reference") ? total : total * 9 / 10, total);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(logits_and_logprobs_are_within_tolerance),
        cmocka_unit_test(greedy_tokens_are_the_expected_ones),
    };
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
