/* Chained steps give the bits of plain ones, and a span that halts keeps its state.
 *
 * Some sequences decode across the edge of a page, first in plain steps. Then they do so in a chain, in which
 * random ones meet an end token. A plain step then takes up each where it halted, or where the chain ended.
 *
 * --long takes four layers of the real width, and --brief one short chain, for emulators. */
#include <stdlib.h>

#include "backend/harness.h"

enum { MAX_SPANS = 9, PAGES = 2, MAX_STEPS = 40, BRIEF_STEPS = 3 };

typedef struct fixture {
    backend *b;
    uint64_t seed;
    int count;
    int steps;
    int prompts[MAX_SPANS];
    int32_t pages[MAX_SPANS][PAGES];
    int32_t prompt[PAGE_TOKENS];
    sample_result expected[MAX_STEPS + 1][MAX_SPANS];

    step step;
    int32_t tokens[MAX_SPANS];
    step_span spans[MAX_SPANS];
    step_output outputs[MAX_SPANS];
} fixture;

/* All but the last token of each prompt. */
static void prefill(fixture *f) {
    poison_blocks(f->b, BLOCK_PAGE, MAX_SPANS * PAGES);
    poison_blocks(f->b, BLOCK_STATE, MAX_SPANS);
    for (int i = 0; i < f->count; i++) {
        f->spans[i] = (step_span){.rows = f->prompts[i] - 1, .state = i, .block_table = f->pages[i]};
        step s = {.tokens = f->prompt, .spans = &f->spans[i], .rows = f->spans[i].rows, .span_count = 1};
        MUST(decoder_step(f->b, &s, NULL, &err));
    }
    f->step = (step){.tokens = f->tokens,
                     .spans = f->spans,
                     .outputs = f->outputs,
                     .rows = f->count,
                     .span_count = f->count,
                     .output_count = f->count};
}

/* Sets the span and the output of sequence `i` for its step `n`. */
static void lay_out(fixture *f, int i, int n) {
    f->spans[i].rows = 1;
    f->spans[i].position = f->prompts[i] - 1 + n;
    f->tokens[i] = f->step.chained ? 0 : n ? f->expected[n - 1][i].token : f->prompt[f->prompts[i] - 1];
    f->outputs[i] = GREEDY_OUTPUT;
    f->outputs[i].row = i;
    f->outputs[i].sampling.temperature = 2;
    f->outputs[i].draw = random_word((uint64_t)i, (uint64_t)n);
    f->outputs[i].logprobs = 0;
}

static void check(const fixture *f, int i, int n, const sample_result *results) {
    const sample_result *expected = &f->expected[n][i];
    if (results[i].token != expected->token ||
        !same_bits(&results[i].logprob, &expected->logprob, sizeof(float)))
        fail_msg("step %d of sequence %d of %d differs", n, i, f->count);
}

static void decode_plainly(fixture *f) {
    prefill(f);
    for (int n = 0; n <= f->steps; n++) {
        for (int i = 0; i < f->count; i++) lay_out(f, i, n);
        MUST(decoder_step(f->b, &f->step, f->expected[n], &err));
    }
}

/* The chain's last step is the only one in which spans halt, as in the engine: sequence i does if
 * that bit of `halting` is set. */
static void decode_in_a_chain(fixture *f, uint32_t halting) {
    sample_result results[MAX_SPANS];
    int32_t ends[MAX_SPANS][2];
    const int last = f->steps - 1;
    prefill(f);
    for (int n = 0; n <= last; n++) {
        f->step.chained = n > 0;
        for (int i = 0; i < f->count && n > 0; i++) {
            const int32_t token = f->expected[n - 1][i].token;
            ends[i][0] = token + 1;
            ends[i][1] = n == last && halting >> i & 1 ? token : token + 2;
            f->spans[i].end_tokens = ends[i];
            f->spans[i].end_count = 2;
        }
        for (int i = 0; i < f->count; i++) lay_out(f, i, n);
        MUST(decoder_forward(f->b, &f->step, (step_watch){0}, &err));
        if (n > 0) MUST(f->b->ops->finish(f->b, results, &err));
        for (int i = 0; i < f->count && n > 0; i++) check(f, i, n - 1, results);
        decoder_sample(f->b, &f->step);
    }
    MUST(f->b->ops->finish(f->b, results, &err));

    f->step.chained = false;
    for (int i = 0; i < f->count; i++) {
        if (!(halting >> i & 1)) check(f, i, last, results);
        lay_out(f, i, halting >> i & 1 ? last : last + 1);
    }
    MUST(decoder_step(f->b, &f->step, results, &err));
    for (int i = 0; i < f->count; i++) check(f, i, halting >> i & 1 ? last : last + 1, results);
}

static void chained_steps_change_no_bit_and_halted_spans_keep_their_states(void **state) {
    const subject *s = subject_of(state);
    if (subject_has_cpu_kernels(s)) {
        print_message("the CPU chains no steps\n");
        skip();
    }
    checkpoint *c = open_model(s);
    const weights *model = checkpoint_weights(c);
    fixture *f = allocate(1, sizeof *f);
    f->b =
        open_backend(s, model, (backend_options){.context = PAGES * PAGE_TOKENS, .max_outputs = MAX_SPANS});
    assert_true(f->b->max_chained_rows > 0);
    const bool brief = s->is_brief || !(s->is_fast || s->is_long || s->whole);
    for (int i = 0; i < PAGE_TOKENS; i++) f->prompt[i] = random_below(&f->seed, model->config.vocab);
    for (int i = 0; i < MAX_SPANS * PAGES; i++) f->pages[i % MAX_SPANS][i / MAX_SPANS] = i;

    for (int round = 0; round < (brief ? 1 : 3 * MAX_SPANS); round++) {
        f->count = brief ? 2 : 1 + round % MAX_SPANS;
        f->steps = brief ? BRIEF_STEPS : 2 + random_below(&f->seed, MAX_STEPS - 1);
        for (int i = 0; i < f->count; i++)
            f->prompts[i] = brief ? 2 + i : PAGE_TOKENS - random_below(&f->seed, f->steps);
        decode_plainly(f);
        decode_in_a_chain(f, brief ? 1 : (uint32_t)random_below(&f->seed, 1 << MAX_SPANS));
    }
    f->b->ops->close(f->b);
    free(f);
    checkpoint_close(c);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chained_steps_change_no_bit_and_halted_spans_keep_their_states)};
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
