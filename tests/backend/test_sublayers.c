/* Each kind of sublayer by itself against the reference, which bounds its kernels' errors far more tightly
 * than a whole network can. Steps of several sizes reach every kernel, and must agree to the bit. --long
 * takes the real width. */
#include <stdlib.h>

#include "backend/judge.h"

enum { TOKENS = 266, REPEATS = 50, MAX_TOKENS = 602, PROBE_EVERY = 7, PROBES = TOKENS / PROBE_EVERY };
enum { PAGES = CEIL_DIV(MAX_TOKENS, PAGE_TOKENS), MAX_PROBES = MAX_TOKENS / PROBE_EVERY };

/* A step through the embedding, one sublayer or, for NULL, all of them, and the head. Keeps the logits of the
 * probes among its rows. */
static void run_step(backend *b, const sublayer *only, int position, int rows, float *logits) {
    static const int32_t pages[PAGES] = {2, 0, 4, 3, 1, 9, 5, 8, 6, 7};
    const backend_ops *ops = b->ops;
    const model_config *c = &b->weights->config;
    int32_t tokens[MAX_TOKENS];
    step_output outputs[MAX_PROBES];
    sample_result results[MAX_PROBES];
    const step_span span = {.rows = rows, .position = position, .block_table = pages};
    step s = {.tokens = tokens, .spans = &span, .outputs = outputs, .rows = rows, .span_count = 1};
    for (int row = 0; row < rows; row++) {
        /* DeltaNet's text ends in repeats. Their keys are alike, so a window's rows act on each other most.
         */
        const int word =
            only && only->kind == SUBLAYER_DELTANET ? MIN(position + row, TOKENS - REPEATS) : position + row;
        tokens[row] = (int32_t)(random_word(0, word) % (uint64_t)c->vocab);
        if ((position + row) % PROBE_EVERY) continue;
        outputs[s.output_count] = GREEDY_OUTPUT;
        outputs[s.output_count++].row = row;
    }
    MUST(only ? decoder_step_through(b, &s, &only, 1, results, &err) : decoder_step(b, &s, results, &err));
    for (int i = 0; i < s.output_count; i++)
        MUST(ops->read_logits(b, i, logits + (size_t)((position + outputs[i].row) / PROBE_EVERY) * c->vocab,
                              &err));
}

/* Steps of the given sizes in turn, up to `end`. */
typedef struct schedule {
    const sublayer *only;
    const int *sizes;
    size_t count;
    int end;
} schedule;

static const backend_options options = {.context = MAX_TOKENS, .max_outputs = MAX_PROBES};

static void run_schedule(backend *b, const void *context, float *logits) {
    const schedule *s = context;
    MUST(b->ops->reserve(b, BLOCK_PAGE, PAGES, &err));
    MUST(b->ops->reserve(b, BLOCK_STATE, 1, &err));
    for (int position = 0, iteration = 0, rows; position < s->end; position += rows, iteration++) {
        rows = MIN(MIN(s->sizes[iteration % s->count], b->max_rows), s->end - position);
        run_step(b, s->only, position, rows, logits);
    }
}

/* Returns the probes' logits. */
static float *run(const subject *s, const weights *w, const sublayer *only, const int *sizes, size_t count,
                  int end) {
    backend *b = open_backend(s, w, options);
    float *logits = allocate((size_t)MAX_PROBES * w->config.vocab, sizeof *logits);
    run_schedule(b, &(schedule){only, sizes, count, end}, logits);
    b->ops->close(b);
    return logits;
}

/* Skips the test if the model in a given folder lacks something. The usual models must have it. */
static void require(const subject *s, checkpoint *c, bool has, const char *what) {
    if (has) return;
    checkpoint_close(c);
    if (!s->folder) harness_fail(what, "the model lacks it");
    print_message("the model has no %s\n", what);
    skip();
}

/* An MLP stands in for experts. */
static const sublayer *first_of_kind(const subject *s, checkpoint *c, sublayer_kind kind) {
    const weights *w = checkpoint_weights(c);
    if (kind == SUBLAYER_MOE && w->config.experts == 0) kind = SUBLAYER_MLP;
    for (int i = 0; i < w->sublayer_count; i++)
        if (w->sublayers[i].kind == kind) return &w->sublayers[i];
    require(s, c, false, "such sublayer");
    abort();
}

static void check_sublayer(void **state, sublayer_kind kind) {
    static const int whole[] = {TOKENS}, mixture[] = {1, 2, 11, 1, 1, 1, 5, 33, 1, 100, 3};
    const subject *s = subject_of(state);
    checkpoint *c = open_model(s);
    const weights *w = checkpoint_weights(c);
    const sublayer *only = first_of_kind(s, c, kind);
    float *got = run(s, w, only, whole, 1, TOKENS),
          *chunked = run(s, w, only, mixture, COUNT_OF(mixture), TOKENS);
    const comparison probes = {.weights = w,
                               .options = options,
                               .run = run_schedule,
                               .context = &(schedule){only, whole, 1, TOKENS},
                               .rows = PROBES,
                               .stride = PROBE_EVERY,
                               .got = got,
                               .tolerance = sublayer_tolerance(s, w)};
    const verdict v = judge(&probes);
    print_message("median error %.2g, worst %.2g, after %d near-ties\n", v.median_error, v.worst_error,
                  v.near_ties);
    assert_true(v.worst_error <= probes.tolerance);
    assert_memory_equal(chunked, got, (size_t)PROBES * w->config.vocab * sizeof *got);
    free(chunked);
    free(got);
    checkpoint_close(c);
}

static void deltanet_matches_the_reference(void **state) {
    check_sublayer(state, SUBLAYER_DELTANET);
}

static void attention_matches_the_reference(void **state) {
    check_sublayer(state, SUBLAYER_ATTENTION);
}

static void experts_or_the_mlp_match_the_reference(void **state) {
    check_sublayer(state, SUBLAYER_MOE);
}

/* This span is long enough for attention's largest query tile on the emulator. On a GPU that takes the sweep.
 */
static void a_long_span_matches_its_halves(void **state) {
    const subject *s = subject_of(state);
    checkpoint *c = open_model(s);
    const weights *w = checkpoint_weights(c);
    const sublayer *only = first_of_kind(s, c, SUBLAYER_ATTENTION);
    float *whole = run(s, w, only, (int[]){5, MAX_TOKENS}, 2, MAX_TOKENS);
    float *halves = run(s, w, only, (int[]){MAX_TOKENS / 2}, 1, MAX_TOKENS);
    assert_memory_equal(whole, halves, (size_t)MAX_PROBES * w->config.vocab * sizeof *whole);
    free(halves);
    free(whole);
    checkpoint_close(c);
}

/* Kernels negate a lattice's weight in different ways, which must agree however small its tile's gamma is. */
static void small_gammas_are_batch_invariant(void **state) {
    const subject *s = subject_of(state);
    checkpoint *c = open_model(s);
    weights w = *checkpoint_weights(c);
    require(s, c, w.config.experts && layer_ffn(&w, 0)->moe.experts->gate.trellis.gamma, "1.5-bit experts");
    sublayer *sublayers = allocate(w.sublayer_count, sizeof *sublayers), *ffn = &sublayers[1];
    mlp_weights *experts = allocate(w.config.experts, sizeof *experts);
    f16 gammas[2 * 8192 / TILE];
    for (size_t i = 0; i < COUNT_OF(gammas); i++) gammas[i] = f16_from_float(i % 2 ? 1 : 0.0013F);
    memcpy(sublayers, w.sublayers, w.sublayer_count * sizeof *sublayers);
    for (int i = 0; i < w.config.experts; i++) {
        experts[i] = ffn->moe.experts[i];
        experts[i].gate.trellis.gamma = gammas;
    }
    ffn->moe.experts = experts;
    w.sublayers = sublayers, w.mapped = false;

    float *together = run(s, &w, ffn, (int[]){TOKENS}, 1, TOKENS);
    float *alone = run(s, &w, ffn, (int[]){2}, 1, 2);
    assert_memory_equal(alone, together, w.config.vocab * sizeof *alone);
    free(alone);
    free(together);
    free(experts);
    free(sublayers);
    checkpoint_close(c);
}

/* On CUDA, a step of a few rows runs most of a layer in the persistent kernel. */
static void batch_1_decoding_matches_prefill(void **state) {
    enum { END = 2 * PROBE_EVERY + 1 };
    const subject *s = subject_of(state);
    checkpoint *c = open_model(s);
    const weights *w = checkpoint_weights(c);
    float *together = run(s, w, NULL, (int[]){END}, 1, END);
    float *alone = run(s, w, NULL, (int[]){1}, 1, END);
    assert_true(together[0] != 0 && isfinite(together[0]));
    assert_memory_equal(alone, together, (size_t)PROBES * w->config.vocab * sizeof *alone);
    free(alone);
    free(together);
    checkpoint_close(c);
}

/* More sequences take wider matmul tiles, and more thread blocks than can run at once. */
static void large_batches_match_batch_1(void **state) {
    enum { SEQUENCES = 32, STEPS = 3, FIRST = 14 }; /* across the end of a window */
    static const int batch_sizes[STEPS] = {SEQUENCES - 1, 23, 15};
    const subject *s = subject_of(state);
    checkpoint *c = open_model(s);
    const weights *w = checkpoint_weights(c);
    const size_t vocab = w->config.vocab;
    backend *b = open_backend(s, w, (backend_options){.context = PAGE_TOKENS, .max_outputs = SEQUENCES});
    poison_blocks(b, BLOCK_PAGE, SEQUENCES);
    poison_blocks(b, BLOCK_STATE, SEQUENCES);
    int32_t text[FIRST + STEPS], tokens[SEQUENCES], ids[SEQUENCES];
    for (int i = 0; i < FIRST + STEPS; i++) text[i] = (int32_t)(random_word(1, i) % vocab);
    feed(b, text, 0, FIRST, GREEDY_OUTPUT, NULL, NULL);
    for (int i = 0; i < SEQUENCES; i++) {
        ids[i] = i;
        for (block_kind kind = 0; i && kind < BLOCK_KINDS; kind++) MUST(b->ops->copy(b, kind, i, 0, &err));
    }

    float *alone = allocate(STEPS * vocab, sizeof *alone),
          *batched = allocate(SEQUENCES * vocab, sizeof *batched);
    feed(b, text, FIRST, FIRST + STEPS, GREEDY_OUTPUT, NULL, alone);
    for (int position = FIRST; position < FIRST + STEPS; position++) {
        step_span spans[SEQUENCES - 1];
        for (int i = 1; i < SEQUENCES; i++) {
            spans[i - 1] = (step_span){.rows = 1, .position = position, .state = i, .block_table = &ids[i]};
            tokens[i - 1] = text[position];
        }
        const int batch_size = batch_sizes[position - FIRST];
        step_greedily(b,
                      (step){.tokens = tokens, .spans = spans, .rows = batch_size, .span_count = batch_size},
                      NULL, batched);
        for (int i = 0; i < batch_size; i++)
            assert_memory_equal(batched + i * vocab, alone + (position - FIRST) * vocab,
                                vocab * sizeof *alone);
    }
    free(batched);
    free(alone);
    b->ops->close(b);
    checkpoint_close(c);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(batch_1_decoding_matches_prefill),
        cmocka_unit_test(large_batches_match_batch_1),
        cmocka_unit_test(a_long_span_matches_its_halves),
        cmocka_unit_test(small_gammas_are_batch_invariant),
        cmocka_unit_test(deltanet_matches_the_reference),
        cmocka_unit_test(attention_matches_the_reference),
        cmocka_unit_test(experts_or_the_mlp_match_the_reference),
    };
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
