/* Calibration runs a model in its own way. It must compute what the reference back end does, and the same
 * bits on any device. */
#include <stdio.h>
#include <unistd.h>

#include "backend/decoder.h"
#include "base/scratch.h"
#include "checkpoint/checkpoint.h"
#include "convert/calibration.h"
#include "convert/encoder_fixture.h"
#include "convert/runner.h"

enum { VOCAB = 16, WINDOW = 100, MAX_TOKENS = FFN_BLOCK + 70 };

static int32_t ids[MAX_TOKENS];

/* Two layers, of which a hybrid's first is DeltaNet, and qwen3_moe's dense. */
static checkpoint *model_make(const char *family, int hidden, int width) {
    char config[1024];
    snprintf(
        config, sizeof config,
        "{\"model_type\": \"%s\", \"hidden_size\": %d, \"intermediate_size\": %d, \"moe_intermediate_size\": "
        "%d,"
        " \"shared_expert_intermediate_size\": 20, \"num_attention_heads\": 2, \"num_key_value_heads\": 1,"
        " \"head_dim\": 32, \"num_experts\": 3, \"num_local_experts\": 3, \"num_experts_per_tok\": 2,"
        " \"linear_num_key_heads\": 1, \"linear_num_value_heads\": 1, \"linear_key_head_dim\": 16,"
        " \"linear_value_head_dim\": 24, \"vocab_size\": %d, \"num_hidden_layers\": 2, "
        "\"full_attention_interval\": 2,"
        " \"embedding_multiplier\": 0.3, \"residual_multiplier\": 3, \"norm_topk_prob\": true, "
        "\"mlp_only_layers\": [%s]}",
        family, hidden, width, width, VOCAB, strcmp(family, "qwen3_moe") ? "" : "0");
    checkpoint *c;
    mach_err err;
    if (checkpoint_synthesize(&(synthetic_options){.config = config, .format = SYNTHETIC_PLAIN}, &c, &err) !=
        MACH_OK)
        fail_msg("%s", err.message);
    for (size_t i = 0; i < MAX_TOKENS; i++) ids[i] = (int32_t)(random_word(1, i) % VOCAB);
    return c;
}

/* Of each token's logit, summed over the text. */
static void reference_squares(const weights *w, const corpus *text, double squares[VOCAB]) {
    runner run;
    assert_int_equal(runner_open(w, (backend_options){.device = "reference", .threads = 1, .context = WINDOW},
                                 1, &run, NULL),
                     MACH_OK);
    for (int at = 0; at < text->count; at++) {
        const step_span span = runner_span(&run, 0, at % WINDOW, 1);
        const step_output output = {.forced = 0, .logprobs = -1};
        float logits[VOCAB];
        assert_int_equal(decoder_step(run.b,
                                      &(step){.tokens = ids + at,
                                              .spans = &span,
                                              .outputs = &output,
                                              .rows = 1,
                                              .span_count = 1,
                                              .output_count = 1},
                                      &(sample_result){0}, NULL),
                         MACH_OK);
        assert_int_equal(run.b->ops->read_logits(run.b, 0, logits, NULL), MACH_OK);
        for (int v = 0; v < VOCAB; v++) squares[v] += (double)logits[v] * logits[v];
    }
    runner_close(&run);
}

static calibration *calibrate(const weights *w, const corpus *text, encoder *worker, int layer) {
    static const char file[] = "residual";
    calibration *c;
    assert_int_equal(calibration_open(w, text, file, &coder, worker, &c, NULL), MACH_OK);
    assert_int_equal(calibration_measure(c, layer, NULL), MACH_OK);
    unlink(file);
    return c;
}

/* For a row w of the head, w H w' is the sum of its logit's squares. */
static void the_heads_hessian_gives_the_references_logits(void **state) {
    (void)state;
    enum { HIDDEN = 40 };
    static const char *const families[] = {"qwen2", "granitemoe", "qwen3_moe", "qwen3_5_moe"};
    for (size_t k = 0; k < COUNT_OF(families); k++) {
        checkpoint *source = model_make(families[k], HIDDEN, 24);
        const weights *w = checkpoint_weights(source);
        const corpus text = {
            .ids = ids, .count = k + 1 < COUNT_OF(families) ? 130 : MAX_TOKENS, .window = WINDOW};
        double expected[VOCAB] = {0};
        reference_squares(w, &text, expected);
        calibration *c = calibrate(w, &text, NULL, w->config.layers);
        const hessian *h = calibration_hessian(c, &w->head);
        for (int v = 0; v < VOCAB; v++) {
            float row[HIDDEN];
            matrix_row(&w->head, v, row);
            double sum = 0;
            for (int i = 0; i < HIDDEN; i++)
                for (int j = 0; j < HIDDEN; j++)
                    sum += (double)row[i] * row[j] * row_at(h->sum, MAX(i, j))[MIN(i, j)];
            if (fabs(sum / expected[v] - 1) > 1e-3)
                fail_msg("%s: %g is not %g", families[k], sum, expected[v]);
        }
        calibration_close(c);
        checkpoint_close(source);
    }
}

/* Adds the diagonal of the last router's Hessian, which is of the original model's stream. */
static void router_squares_add(const weights *w, const corpus *text, encoder *workers, double *squares) {
    calibration *c = calibrate(w, text, workers, 1);
    const hessian *h = calibration_hessian(c, &layer_ffn(w, 1)->moe.router);
    for (int i = 0; i < w->config.hidden; i++) squares[i] += row_at(h->sum, i)[i];
    calibration_close(c);
}

static void tuning_reads_the_end_of_a_window_as_short_ones(void **state) {
    (void)state;
    enum { HIDDEN = 64 };
    static const struct {
        int tokens;
        int whole;
    } cases[] = {{31, 31}, {32, 28}, {70, 62}, {512, 448}};
    encoder workers[FIXTURE_THREADS];
    for (int i = 0; i < FIXTURE_THREADS; i++)
        assert_int_equal(encoder_open(&books, 1, never, &workers[i], NULL), MACH_OK);
    checkpoint *source = model_make("qwen3_5_moe", HIDDEN, 24);
    const weights *w = checkpoint_weights(source);
    for (size_t k = 0; k < COUNT_OF(cases); k++) {
        const int tokens = cases[k].tokens, whole = cases[k].whole;
        double got[HIDDEN] = {0}, expected[HIDDEN] = {0};
        router_squares_add(w, &(corpus){ids, tokens, 512}, workers, got);
        router_squares_add(w, &(corpus){ids, whole, 512}, NULL, expected);
        if (tokens > whole)
            router_squares_add(w, &(corpus){ids + whole, tokens - whole, SHORT_WINDOW}, NULL, expected);
        for (int i = 0; i < HIDDEN; i++) assert_true(fabs(got[i] / expected[i] - 1) < 1e-4);
    }
    checkpoint_close(source);
    for (int i = 0; i < FIXTURE_THREADS; i++) encoder_close(&workers[i]);
}

/* The head's inputs in the pack depend on every tuned expert. */
static void the_gpu_tunes_to_the_same_bits(void **state) {
    (void)state;
    enum { HIDDEN = 128 };
    encoder workers[FIXTURE_THREADS];
    gpu_attach(&coder);
    for (int i = 0; i < FIXTURE_THREADS; i++) {
        assert_int_equal(encoder_open(&books, 1, never, &workers[i], NULL), MACH_OK);
        gpu_attach(&workers[i]);
    }
    checkpoint *source = model_make("qwen3_5_moe", HIDDEN, 80);
    const weights *w = checkpoint_weights(source);
    const corpus text = {.ids = ids, .count = MAX_TOKENS, .window = WINDOW};
    calibration *with = calibrate(w, &text, workers, w->config.layers);
    gpu_detach(&coder);
    for (int i = 0; i < FIXTURE_THREADS; i++) gpu_detach(&workers[i]);
    calibration *without = calibrate(w, &text, workers, w->config.layers);
    for (int i = 0; i < HIDDEN; i++)
        assert_memory_equal(row_at(calibration_hessian(with, &w->head)->sum, i),
                            row_at(calibration_hessian(without, &w->head)->sum, i),
                            (size_t)(i + 1) * sizeof(float));
    calibration_close(without);
    calibration_close(with);
    checkpoint_close(source);
    for (int i = 0; i < FIXTURE_THREADS; i++) encoder_close(&workers[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(the_heads_hessian_gives_the_references_logits),
        scratch_test(tuning_reads_the_end_of_a_window_as_short_ones),
        scratch_test(the_gpu_tunes_to_the_same_bits),
    };
    return cmocka_run_group_tests(tests, fixture_open, fixture_close);
}
