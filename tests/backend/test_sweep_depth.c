/* Attention over head sizes, GQA groups and depths, on both sides of each depth at which a back end splits
 * its keys differently. Prefill is held to the reference, and every other kind of step to prefill, bit for
 * bit.
 *
 * The models have one layer, so a token's keys and values follow from it and its position alone. Any row can
 * then be computed again, in any batch, over the pages that prefill has left. --long takes every shape and
 * depth. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/harness.h"

enum { VOCAB = 256, MAX_OUTPUTS = 96, MAX_PROBES = 64 };

typedef struct depth_case {
    int heads;
    int kv_heads;
    int head_dim;
    int depth;
} depth_case;

static const depth_case brief_cases[] = {{2, 2, 16, 70}, {6, 2, 64, 200}, {9, 1, 32, 130}, {2, 1, 128, 70}};

static const depth_case usual_cases[] = {
    {8, 2, 64, 2310}, {3, 1, 32, 600}, {4, 4, 128, 300}, {8, 1, 256, 300}};

static const depth_case long_cases[] = {
    {8, 2, 64, 4200},  {8, 2, 32, 4200},   {9, 3, 64, 9000},   {16, 8, 64, 35900},  {16, 16, 16, 4200},
    {7, 1, 128, 9000}, {32, 4, 128, 4200}, {2, 1, 128, 66700}, {16, 2, 256, 35900}, {4, 4, 256, 4200},
    {17, 1, 64, 4200}, {1, 1, 256, 9000},  {32, 1, 32, 2400},  {10, 2, 128, 2400},  {4, 1, 64, 140000}};

/* Where a page ends, and where some back end's splits grow or its sections end. Rows on both sides of each
 * are probed. */
static const int edges[] = {1, 64, 128, 256, 2048, 2304, 6144, 8192, 8448, 34816, 35840, 43008, 65536, 66560};

/* The rows of a span, and the spans of a step, on both sides of every change of kernel or tile. */
static const int brief_counts[] = {1, 3, 9, 65},
                 counts[] = {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 129};

typedef struct sweep {
    backend *b;
    int depth;
    int32_t *tokens; /* [depth] */
    int32_t *pages;  /* in reverse */
    int probes[MAX_PROBES];
    int probe_count;
} sweep;

static void choose_probes(sweep *s, uint64_t seed) {
    for (const int *edge = edges; edge < edges + COUNT_OF(edges) && *edge < s->depth; edge++) {
        s->probes[s->probe_count++] = *edge - 1;
        s->probes[s->probe_count++] = *edge;
    }
    for (int i = 0; i < 8; i++) s->probes[s->probe_count++] = random_below(&seed, s->depth);
    s->probes[s->probe_count++] = s->depth - 1;
}

/* Runs the rows from `first` to `end`, and keeps the logits of the probes among them. */
static void run_span(const sweep *s, int first, int end, float (*logits)[VOCAB]) {
    step_output outputs[MAX_PROBES];
    sample_result results[MAX_PROBES];
    int probe_of[MAX_PROBES] = {0};
    const step_span span = {.rows = end - first, .position = first, .block_table = s->pages};
    step one = {
        .tokens = s->tokens + first, .spans = &span, .outputs = outputs, .rows = span.rows, .span_count = 1};
    for (int i = 0; i < s->probe_count; i++) {
        if (s->probes[i] < first || s->probes[i] >= end) continue;
        probe_of[one.output_count] = i;
        outputs[one.output_count] = GREEDY_OUTPUT;
        outputs[one.output_count++].row = s->probes[i] - first;
    }
    MUST(decoder_step(s->b, &one, results, &err));
    for (int i = 0; i < one.output_count; i++)
        MUST(s->b->ops->read_logits(s->b, i, logits[probe_of[i]], &err));
}

/* The reference would take hours over a long prefill. So it takes each page as a sequence of its own, rotated
 * to its position, and then the probes alone. */
static void run_reference(const sweep *s, float (*logits)[VOCAB]) {
    for (int first = 0; first < s->depth; first += PAGE_TOKENS) {
        int32_t position_ids[PAGE_TOKENS][ROPE_AXES];
        for (int i = 0; i < PAGE_TOKENS * ROPE_AXES; i++)
            position_ids[i / ROPE_AXES][i % ROPE_AXES] = first + i / ROPE_AXES;
        const step_span span = {.rows = MIN(PAGE_TOKENS, s->depth - first),
                                .block_table = s->pages + first / PAGE_TOKENS};
        const step page = {.tokens = s->tokens + first,
                           .spans = &span,
                           .rows = span.rows,
                           .span_count = 1,
                           .position_ids = position_ids};
        MUST(decoder_step(s->b, &page, NULL, &err));
    }
    for (int i = 0; i < s->probe_count; i++) run_span(s, s->probes[i], s->probes[i] + 1, logits);
}

static void expect_same_bits(const sweep *s, int probe, const float *got, const float *prefilled,
                             const char *kind, int count) {
    if (same_bits(got, prefilled, VOCAB * sizeof *got)) return;
    fail_msg("position %d differs from prefill by %.2g in %s of %d", s->probes[probe],
             relative_error(got, prefilled, VOCAB), kind, count);
}

/* Each count takes its turn at some of the probes, the deepest always. */
static void check_spans(const sweep *s, int rows, int offset, float (*prefilled)[VOCAB]) {
    float again[MAX_PROBES][VOCAB] = {0};
    for (int i = s->probe_count - 1; i >= 0; i -= rows == 1 ? 1 : 1 + (offset + i) % 7) {
        const int end = MIN(s->probes[i] + 1 + i % rows, s->depth);
        run_span(s, MAX(end - rows, 0), end, again);
        expect_same_bits(s, i, again[i], prefilled[i], "a span", rows);
    }
}

/* Sequences decode together, the deepest first. They share pages, to which they write what is there. */
static void check_batch(const sweep *s, int size, float (*prefilled)[VOCAB]) {
    step_span spans[MAX_OUTPUTS];
    int32_t tokens[MAX_OUTPUTS];
    float again[MAX_OUTPUTS][VOCAB];
    for (int i = 0; i < size; i++) {
        const int position = s->probes[s->probe_count - 1 - i / 2 % s->probe_count];
        spans[i] = (step_span){.rows = 1, .position = position, .block_table = s->pages};
        tokens[i] = s->tokens[position];
    }
    step_greedily(s->b, (step){.tokens = tokens, .spans = spans, .rows = size, .span_count = size}, NULL,
                  again[0]);
    for (int i = 0; i < size; i++) {
        const int probe = s->probe_count - 1 - i / 2 % s->probe_count;
        expect_same_bits(s, probe, again[i], prefilled[probe], "a batch", size);
    }
}

/* Sharp attention, whose output is as large as the embedding at any depth. */
static checkpoint *make_model(const depth_case *c) {
    char config[512];
    snprintf(config, sizeof config,
             "{\"model_type\": \"llama\", \"hidden_size\": 64, \"intermediate_size\": 16, \"vocab_size\": %d,"
             " \"num_hidden_layers\": 1, \"num_attention_heads\": %d, \"num_key_value_heads\": %d, "
             "\"head_dim\": %d}",
             VOCAB, c->heads, c->kv_heads, c->head_dim);
    checkpoint *model = synthesize(config, SYNTHETIC_PLAIN);
    ((sublayer *)checkpoint_weights(model)->sublayers)->attention.scale *= 2;
    return model;
}

static void check_case(const subject *device, const depth_case *c, uint64_t seed) {
    checkpoint *model = make_model(c);
    const weights *w = checkpoint_weights(model);
    const backend_options options = {.context = c->depth, .max_outputs = MAX_OUTPUTS};
    const int pages = CEIL_DIV(c->depth, PAGE_TOKENS);
    sweep s = {.depth = c->depth,
               .tokens = allocate(c->depth, sizeof *s.tokens),
               .pages = allocate(pages, sizeof *s.pages)};
    for (int i = 0; i < pages; i++) s.pages[i] = pages - 1 - i;
    /* The text drifts, so that no stretch of keys can stand in for another. */
    for (int i = 0; i < c->depth; i++)
        s.tokens[i] = ((int)((int64_t)i * VOCAB / c->depth) + random_below(&seed, 16)) % VOCAB;
    choose_probes(&s, seed);

    float expected[MAX_PROBES][VOCAB] = {0}, prefilled[MAX_PROBES][VOCAB] = {0};
    s.b = open_backend(&REFERENCE, w, options);
    poison_blocks(s.b, BLOCK_PAGE, pages);
    run_reference(&s, expected);
    s.b->ops->close(s.b);

    s.b = open_backend(device, w, options);
    poison_blocks(s.b, BLOCK_PAGE, pages);
    for (int first = 0; first < c->depth; first += s.b->max_rows)
        run_span(&s, first, MIN(first + s.b->max_rows, c->depth), prefilled);
    const double error = worst_error(prefilled[0], expected[0], s.probe_count, VOCAB);
    print_message("%d heads of %d over %d, depth %d: worst error %.2g\n", c->heads, c->head_dim, c->kv_heads,
                  c->depth, error);
    assert_true(error <= sublayer_tolerance(device, w));

    for (size_t i = 0; i < (device->is_brief ? COUNT_OF(brief_counts) : COUNT_OF(counts)); i++) {
        const int count = (device->is_brief ? brief_counts : counts)[i];
        check_spans(&s, count, (int)i, prefilled);
        if (count <= (device->is_brief ? 16 : MAX_OUTPUTS)) check_batch(&s, count, prefilled);
    }
    s.b->ops->close(s.b);
    free(s.pages);
    free(s.tokens);
    checkpoint_close(model);
}

static void attention_agrees_at_every_depth(void **state) {
    const subject *s = subject_of(state);
    const depth_case *cases = s->is_long ? long_cases : s->is_brief ? brief_cases : usual_cases;
    const int count = s->is_long    ? COUNT_OF(long_cases)
                      : s->is_brief ? COUNT_OF(brief_cases)
                                    : COUNT_OF(usual_cases);
    for (int i = s->shard; i < count; i += s->shards) check_case(s, &cases[i], (uint64_t)i << 32);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(attention_agrees_at_every_depth)};
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
