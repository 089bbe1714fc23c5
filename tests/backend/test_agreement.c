/* Each back end against the reference on any model, on text that the model writes itself. */
#include <stdlib.h>

#include "backend/judge.h"

enum { TEXT_TOKENS = 2 * PAGE_TOKENS };

static const subject portable = {.device = "cpu", .isa = "portable"};
static const backend_options options = {.context = TEXT_TOKENS, .max_outputs = TEXT_TOKENS};

/* Samples tokens one by one, keeping the logits of each step. */
static void generate_text(backend *b, int32_t *tokens, float *logits) {
    int vocab = b->weights->config.vocab;
    step_output output = GREEDY_OUTPUT;
    output.sampling.temperature = 1;
    uint64_t seed = 0;
    tokens[0] = random_below(&seed, vocab);
    for (int i = 0; i < TEXT_TOKENS; i++) {
        sample_result result;
        feed(b, tokens, i, i + 1, output, &result, logits + (size_t)i * vocab);
        assert_in_range(result.token, 0, vocab - 1);
        tokens[i + 1] = result.token;
    }
}

static void logits_agree_with_the_reference(void **state) {
    const subject *s = subject_of(state);
    checkpoint *c = open_checkpoint(s->folder);
    const weights *w = checkpoint_weights(c);
    backend *b = open_backend(s, w, options);
    float *got = allocate((size_t)TEXT_TOKENS * w->config.vocab, sizeof *got);
    int32_t tokens[TEXT_TOKENS + 1];
    generate_text(b, tokens, got);
    const comparison text = {.weights = w,
                             .options = options,
                             .run = run_tokens,
                             .context = &(token_run){tokens, TEXT_TOKENS},
                             .rows = TEXT_TOKENS,
                             .stride = 1,
                             .got = got,
                             .tolerance = tolerance_for(s, w)};
    const double typical = sublayer_tolerance(s, w) * (w->head.format == MATRIX_PLAIN ? 1 : 3);
    const verdict v = judge(&text);
    print_message("median error %.2g, worst %.2g, after %d near-ties\n", v.median_error, v.worst_error,
                  v.near_ties);
    free(got);
    b->ops->close(b);
    checkpoint_close(c);
    assert_true(v.worst_error <= text.tolerance);
    assert_true(v.median_error <= typical);
}

static void instruction_sets_give_the_same_bits(void **state) {
    const subject *s = subject_of(state);
    if (!subject_has_cpu_kernels(s) || s->is_slow) skip();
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

/* A prompt's chunk and then single tokens, which take different kernels. */
static void expanding_the_spine_changes_no_bit(void **state) {
    const subject *s = subject_of(state);
    if (!subject_has_cpu_kernels(s) || s->is_slow) skip();
    enum { PROMPT = 20, TOKENS = PROMPT + 4 };
    checkpoint *c = open_checkpoint(s->folder);
    const weights *w = checkpoint_weights(c);
    size_t vocab = w->config.vocab, size = TOKENS * vocab, load_bytes = 0, expansion_bytes = 0;
    float *logits = allocate((SPINE_EXPANDED + 1) * size, sizeof *logits);
    int32_t tokens[TOKENS];
    uint64_t seed = 0;
    for (int i = 0; i < TOKENS; i++) tokens[i] = random_below(&seed, w->config.vocab);
    backend_options with_form = options;
    for (with_form.spine = SPINE_CODED; with_form.spine <= SPINE_EXPANDED; with_form.spine++) {
        backend *b = open_backend(s, w, with_form);
        float *got = logits + with_form.spine * size;
        feed(b, tokens, 0, PROMPT, GREEDY_OUTPUT, NULL, got);
        for (int i = PROMPT; i < TOKENS; i++) feed(b, tokens, i, i + 1, GREEDY_OUTPUT, NULL, got + i * vocab);
        assert_memory_equal(got, logits, size * sizeof *logits);

        if (with_form.spine == SPINE_CODED) load_bytes = b->load_bytes, expansion_bytes = b->expansion_bytes;
        assert_int_equal(b->load_bytes + b->expansion_bytes, load_bytes + expansion_bytes);
        if (with_form.spine != SPINE_FASTEST)
            assert_int_equal(strstr(b->description, "spine expanded") != NULL, b->load_bytes > load_bytes);
        if (!s->folder) assert_int_equal(expansion_bytes > 0, strncmp(b->description, "AVX", 3) == 0);
        b->ops->close(b);
    }
    free(logits);
    checkpoint_close(c);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(logits_agree_with_the_reference),
        cmocka_unit_test(instruction_sets_give_the_same_bits),
        cmocka_unit_test(expanding_the_spine_changes_no_bit),
    };
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
