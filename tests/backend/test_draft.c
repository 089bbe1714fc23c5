/* A draft on each back end: against the fixture's rounds, and against the reference back end. The reference
 * is held to numpy in test_draft_folders.py. --brief takes one prompt of the fixture, for emulators. */
#include <stdlib.h>

#include "backend/drafting.h"

enum { BLOCK = 16 };

static void draft_block(backend *b, int32_t anchor, int position, float *logits) {
    const step_span span = own_span(position, BLOCK);
    draft_blocks(b, anchor, &span, 1, logits);
}

static void check_first_round(const subject *s, backend *b, json_object *example) {
    static float logits[BLOCK][VOCAB], expected[BLOCK - 1][VOCAB];
    double errors[BLOCK - 1];
    int32_t text[CONTEXT];
    const int position = read_tokens(example, "prompt", text);
    read_tokens(example, "greedy", text + position);
    prefill(b, text, own_span(0, position));
    draft_block(b, text[position], position, logits[0]);
    read_expected("draft.safetensors", "first_round_logits", expected, sizeof expected);
    for (int r = 1; r < BLOCK; r++) errors[r - 1] = relative_error(logits[r], expected[r - 1], VOCAB);
    double error = median(errors, BLOCK - 1);
    print_message("first round: median error %.2g, worst %.2g\n", error, errors[BLOCK - 2]);
    assert_true(s->is_reference ? errors[BLOCK - 2] < 1e-4 : error < 0.06);
}

static void rounds_are_the_expected_ones(void **state) {
    const subject *s = subject_of(state);
    json_object *examples = json_object_from_file(EXPECTED "greedy.json");
    assert_non_null(examples);
    checkpoint *c = open_checkpoint(TINY_PACK);
    draft_model *d;
    MUST(draft_open(TINY_DRAFT, checkpoint_weights(c), DRAFT_QUANT_NONE, &d, &err));
    backend *b = open_drafting(s, checkpoint_weights(c), draft_model_weights(d), VOCAB, CONTEXT);
    check_first_round(s, b, json_object_array_get_idx(examples, 0));
    tally t = {0};
    size_t count = s->is_brief || subject_is(s, "portable") ? 1 : json_object_array_length(examples);
    for (size_t i = 0; i < count; i++) {
        json_object *example = json_object_array_get_idx(examples, i);
        replay_rounds(b, example, json_member(example, "draft_rounds"), &t);
    }
    b->ops->close(b);
    draft_close(d);
    checkpoint_close(c);
    json_object_put(examples);
    assert_rounds_agree(s, &t);
}

/* The draft reads the last layer's output too, where a back end may otherwise leave out rows that have no
 * output. */
static void a_draft_changes_nothing_in_the_target(void **state) {
    const subject *s = subject_of(state);
    enum { PROMPT = PAGE_TOKENS - 4, LENGTH = PROMPT + 2 * BLOCK };
    static float logits[2][LENGTH - PROMPT][VOCAB];
    int32_t text[CONTEXT];
    random_text(text);
    checkpoint *c = open_checkpoint(TINY_PACK);
    draft_model *d = small_draft(checkpoint_weights(c), (synthetic_draft_options){.layers = 2, .window = 9},
                                 DRAFT_QUANT_W4);
    for (int drafted = 0; drafted < 2; drafted++) {
        backend *b =
            open_drafting(s, checkpoint_weights(c), drafted ? draft_model_weights(d) : NULL, VOCAB, CONTEXT);
        feed(b, text, 0, PROMPT, GREEDY_OUTPUT, NULL, NULL);
        for (int p = PROMPT; p < LENGTH; p += BLOCK) {
            if (drafted) draft_block(b, text[p], p, NULL);
            feed(b, text, p, p + BLOCK, GREEDY_OUTPUT, NULL, logits[drafted][p - PROMPT]);
        }
        b->ops->close(b);
    }
    assert_true(relative_error(logits[1][0], logits[0][0], (size_t)(LENGTH - PROMPT) * VOCAB) == 0);
    draft_close(d);
    checkpoint_close(c);
}

/* A back end may put off making the draft's keys and values. The state is copied first, as the engine does.
 */
static void a_copy_has_the_context_of_the_latest_rows(void **state) {
    const subject *s = subject_of(state);
    enum { LENGTH = 5 };
    static float logits[2][BLOCK * VOCAB];
    int32_t text[CONTEXT];
    random_text(text);
    checkpoint *c = open_checkpoint(TINY_PACK);
    draft_model *d = small_draft(checkpoint_weights(c), (synthetic_draft_options){.layers = 2, .window = 9},
                                 DRAFT_QUANT_NONE);
    const step_span blocks[] = {own_span(LENGTH, BLOCK), other_span(LENGTH, BLOCK)};
    for (int copied = 0; copied < 2; copied++) {
        backend *b = open_drafting(s, checkpoint_weights(c), draft_model_weights(d), VOCAB, CONTEXT);
        if (copied) feed(b, text + 1, 0, LENGTH, GREEDY_OUTPUT, NULL, NULL); /* which is then replaced */
        feed(b, text, 0, LENGTH, GREEDY_OUTPUT, NULL, NULL);
        if (copied) MUST(b->ops->copy(b, BLOCK_STATE, blocks[1].state, blocks[0].state, &err));
        if (copied) MUST(b->ops->copy(b, BLOCK_PAGE, *blocks[1].block_table, *blocks[0].block_table, &err));
        draft_blocks(b, text[LENGTH], &blocks[copied], 1, logits[copied]);
        b->ops->close(b);
    }
    assert_true(relative_error(logits[1], logits[0], (size_t)BLOCK * VOCAB) == 0);
    draft_close(d);
    checkpoint_close(c);
}

/* ---- Against the reference ---- */

enum { WINDOW = 11, DRAFT_LAYERS = 3, EARLY = 5, LATE = 2 * PAGE_TOKENS - 7, SHORT_BLOCK = 3 };
typedef struct plain_pair {
    plain_target target;
    draft_model *draft_model;
    draft_weights draft;
    sublayer sublayers[DRAFT_LAYERS * LAYER_SUBLAYERS];
} plain_pair;

/* Its layers are causal with a window, bidirectional with one, and bidirectional without. */
static void pair_open(plain_pair *p, draft_quant quant, int mlp_width) {
    plain_target_open(&p->target, 1);
    const synthetic_draft_options sizes = {.layers = DRAFT_LAYERS, .mlp_width = mlp_width, .window = WINDOW};
    p->draft_model = small_draft(&p->target.weights, sizes, quant);
    p->draft = *draft_model_weights(p->draft_model);
    p->draft.decoder.sublayers = memcpy(p->sublayers, p->draft.decoder.sublayers, sizeof p->sublayers);
    p->sublayers[LAYER_SUBLAYERS].attention.bidirectional = true;
}

static void pair_close(plain_pair *p) {
    draft_close(p->draft_model);
    plain_target_close(&p->target);
}

/* Two sequences of one text: one has a whole block across a page's end, and one a short block within the
 * first window. Apart, their context is made in short steps, and so by other kernels. */
enum { PAIR_ROWS = BLOCK + SHORT_BLOCK };
static void pair_run(const subject *s, const plain_pair *p, bool together, float *logits) {
    int32_t text[CONTEXT];
    random_text(text);
    backend *b = open_drafting(s, &p->target.weights, &p->draft, VOCAB, CONTEXT);
    prefill(b, text, other_span(0, EARLY));
    int cut = together ? LATE : LATE - 2;
    prefill(b, text, own_span(0, cut));
    if (cut < LATE) draft_block(b, 0, cut, NULL);
    feed(b, text, cut, LATE, GREEDY_OUTPUT, NULL, NULL);

    step_span blocks[] = {own_span(LATE, BLOCK), other_span(EARLY, SHORT_BLOCK)};
    draft_blocks(b, text[LATE], blocks, together ? 2 : 1, logits);
    if (!together) draft_blocks(b, text[LATE], blocks + 1, 1, logits + (size_t)BLOCK * VOCAB);
    b->ops->close(b);
}

/* The worst row's distance from the reference back end's. */
static double pair_error(const plain_pair *p, const float *logits) {
    static float expected[PAIR_ROWS][VOCAB];
    pair_run(&REFERENCE, p, true, expected[0]);
    return worst_error(logits, expected[0], PAIR_ROWS, VOCAB);
}

static void check_pair(const subject *s, draft_quant quant, int mlp_width) {
    static float logits[PAIR_ROWS][VOCAB], apart[PAIR_ROWS][VOCAB];
    plain_pair p;
    pair_open(&p, quant, mlp_width);
    pair_run(s, &p, true, logits[0]);
    pair_run(s, &p, false, apart[0]);
    double error = pair_error(&p, logits[0]);
    pair_close(&p);
    print_message("worst error %.2g\n", error);
    assert_true(relative_error(apart[0], logits[0], (size_t)PAIR_ROWS * VOCAB) == 0);
    assert_true(error < DRAFT_TOLERANCE);
}

static void masks_windows_and_yarn_agree_with_the_reference(void **state) {
    check_pair(subject_of(state), DRAFT_QUANT_NONE, 128);
}

/* The reference has the same codes. Rows of 320 end within a GPU's chunk, and those of 136 stay plain. The
 * last two have several chunks to each of CUDA's segments. */
static void quantised_drafts_agree_with_the_reference(void **state) {
    const subject *s = subject_of(state);
    check_pair(s, DRAFT_QUANT_W4, 320);
    check_pair(s, DRAFT_QUANT_W8, 320);
    if (s->is_brief || s->is_slow) return;
    check_pair(s, DRAFT_QUANT_W4, 136);
    check_pair(s, DRAFT_QUANT_W4, 6144);
    check_pair(s, DRAFT_QUANT_W8, 6144);
}

static void that_tolerance_would_catch_a_wrong_mask(void **state) {
    if (!subject_of(state)->is_reference) skip();
    static float logits[PAIR_ROWS][VOCAB];
    plain_pair p;
    pair_open(&p, DRAFT_QUANT_NONE, 128);
    pair_run(&REFERENCE, &p, true, logits[0]);
    for (int i = 0; i < 2 * DRAFT_LAYERS; i++) {
        attention_weights *w = &p.sublayers[(size_t)i / 2 * LAYER_SUBLAYERS].attention, original = *w;
        if (i % 2)
            w->bidirectional = !w->bidirectional;
        else
            w->window = WINDOW + 1;
        assert_true(pair_error(&p, logits[0]) > 2 * DRAFT_TOLERANCE);
        *w = original;
    }
    p.draft.decoder.config.rope_gain = 1;
    assert_true(pair_error(&p, logits[0]) > 2 * DRAFT_TOLERANCE);
    pair_close(&p);
}

/* ---- The ring ---- */

typedef struct ring_run {
    int window;
    int length; /* of the text */
    int context;
    bool chunks;
} ring_run;

/* Drafts after a text. It comes in one step, of which a ring keeps only the last pages; or in `chunks` of
 * growing size, each followed by a block and by rows that are rejected. Returns whether there was a ring. */
static bool draft_after_text(const subject *s, const plain_target *target, ring_run run, float *logits) {
    int32_t text[CONTEXT], wrong[CONTEXT] = {0};
    random_text(text);
    const synthetic_draft_options sizes = {
        .layers = 1, .heads = 1, .kv_heads = 1, .window = run.window, .dflash2 = true};
    draft_model *d = small_draft(&target->weights, sizes, DRAFT_QUANT_W4);
    backend *b = open_drafting(s, &target->weights, draft_model_weights(d), VOCAB, run.context);
    const bool has_ring = b->block_bytes[BLOCK_STATE] > 0;
    for (int done = 0, rows = run.chunks ? 47 : run.length; done < run.length; done += rows, rows += 13) {
        rows = MIN(rows, run.length - done);
        prefill(b, text, own_span(done, rows));
        if (run.chunks) draft_block(b, 0, done + rows, NULL);
        if (run.chunks) prefill(b, wrong, own_span(done + rows, BLOCK));
    }
    draft_block(b, text[run.length], run.length, logits);
    b->ops->close(b);
    draft_close(d);
    return has_ring;
}

/* The text is the longest whose window can also lie in the pages, and it laps the ring.
 *
 * A ring must give the very bits of the pages. How far rounding moves a row depends on the text, and so does
 * how far one key does, so the reference is also run with a key less and a key more. */
static void check_ring(const subject *s, const plain_target *target, int window, int ring_pages) {
    static float paged[BLOCK * VOCAB], other[BLOCK * VOCAB];
    const int short_context = (ring_pages + 1) * PAGE_TOKENS - 1, length = short_context - BLOCK;
    const bool ring_if_short =
        draft_after_text(s, target, (ring_run){window, length, short_context, false}, paged);
    for (int chunks = 0; chunks < 2; chunks++) {
        assert_true(draft_after_text(s, target, (ring_run){window, length, CONTEXT, chunks}, other));
        assert_true(same_bits(other, paged, sizeof paged));
    }
    assert_false(ring_if_short);

    double errors[3];
    for (int i = 0; i < 3; i++) {
        draft_after_text(&REFERENCE, target, (ring_run){window - 1 + i, length, CONTEXT, false}, other);
        errors[i] = worst_error(paged, other, BLOCK, VOCAB);
    }
    print_message("window %d: error %.2g; with a key less %.2g, and one more %.2g\n", window, errors[1],
                  errors[0], errors[2]);
    assert_true(errors[1] < DRAFT_TOLERANCE / 4 && errors[1] < fmin(errors[0], errors[2]) / 4);
}

static void a_ring_holds_the_whole_window(void **state) {
    const subject *s = subject_of(state);
    if (s->is_reference) skip(); /* it has no ring */
    plain_target target;
    plain_target_open(&target, 1);
    check_ring(s, &target, PAGE_TOKENS, 2);
    if (!s->is_brief) check_ring(s, &target, PAGE_TOKENS + 1, 3);
    plain_target_close(&target);
}

/* A window of 64 takes two pages and the sink. */
static void a_window_leaves_the_pages_only_if_the_ring_is_no_larger(void **state) {
    const subject *s = subject_of(state);
    if (s->is_reference) skip();
    plain_target target;
    plain_target_open(&target, 1);
    const synthetic_draft_options sizes = {
        .layers = 2, .heads = 1, .kv_heads = 1, .window = PAGE_TOKENS, .dflash2 = true};
    draft_model *d = small_draft(&target.weights, sizes, DRAFT_QUANT_W4);
    const size_t layer = kv_layer_bytes(1, 128, sizeof(f16));
    for (int context = 3 * PAGE_TOKENS - 1; context <= 3 * PAGE_TOKENS; context++) {
        const bool ring = context == 3 * PAGE_TOKENS;
        backend *b = open_drafting(s, &target.weights, draft_model_weights(d), VOCAB, context);
        assert_int_equal(b->block_bytes[BLOCK_PAGE], (ring ? 1 : 3) * layer);
        assert_int_equal(b->block_bytes[BLOCK_STATE], ring ? 6 * layer : 0);
        b->ops->close(b);
    }
    draft_close(d);
    plain_target_close(&target);
}

/* ---- Chaining ---- */

/* A short sequence, and a deep one that verifies from LEAD rows before an edge. As its block moves back, both
 * ends of that cross the edge. Only if every draft token is rejected does its window reach across the edge
 * that is four pages earlier. */
enum { SHALLOW, DEEP, CHAINED_SPANS };
enum { LEAD = 12, CHAINED_WINDOW = 4 * PAGE_TOKENS + 3 - LEAD, CHAINED_ROWS = 2 * MAX_VERIFY_SPAN };
static const int VERIFIED_ROWS[CHAINED_SPANS] = {3, MAX_VERIFY_SPAN}, BLOCK_ROWS[CHAINED_SPANS] = {2, 8};

typedef struct chained_step {
    step step;
    int32_t tokens[CHAINED_ROWS];
    step_span spans[CHAINED_SPANS];
    step_output outputs[CHAINED_ROWS];
} chained_step;

static void add_row(chained_step *c, int32_t token, int32_t forced) {
    const int row = c->step.rows++;
    c->tokens[row] = token;
    c->outputs[row] = GREEDY_OUTPUT;
    c->outputs[row].row = row;
    c->outputs[row].forced = forced;
    c->step = (step){.tokens = c->tokens,
                     .spans = c->spans,
                     .outputs = c->outputs,
                     .rows = row + 1,
                     .span_count = CHAINED_SPANS,
                     .output_count = row + 1};
}

/* Forced outputs decide how many rows are `kept`. The draft tokens after the rejected one match again. */
static void verify_and_draft(backend *b, const int32_t *text, const step_span *spans, const int *kept,
                             bool chained, float *logits) {
    chained_step verifying = {0}, drafting = {0};
    sample_result results[CHAINED_ROWS];
    for (int i = 0; i < CHAINED_SPANS; i++, text += BLOCK) {
        verifying.spans[i] = drafting.spans[i] = spans[i];
        verifying.spans[i].verify = true;
        for (int r = 0; r < spans[i].rows; r++)
            add_row(&verifying, (text[r] + (r == kept[i])) % VOCAB, text[r + 1]);
        drafting.spans[i].position += chained ? spans[i].rows : kept[i];
        drafting.spans[i].rows = BLOCK_ROWS[i];
        for (int r = 0; r < BLOCK_ROWS[i]; r++)
            add_row(&drafting, r || chained ? b->draft->mask_token : text[kept[i]], -1);
    }
    drafting.step.draft = b->draft;
    drafting.step.chained = chained;

    MUST(decoder_forward(b, &verifying.step, (step_watch){0}, &err));
    decoder_sample(b, &verifying.step);
    if (chained) MUST(decoder_forward(b, &drafting.step, (step_watch){0}, &err));
    MUST(b->ops->finish(b, results, &err));
    MUST(b->ops->commit(b, kept, &err));
    if (!chained) MUST(decoder_forward(b, &drafting.step, (step_watch){0}, &err));
    decoder_sample(b, &drafting.step);
    MUST(b->ops->finish(b, results, &err));
    for (int i = 0; i < drafting.step.rows; i++)
        MUST(b->ops->read_logits(b, i, logits + (size_t)i * VOCAB, &err));
}

/* The deep sequence was never prefilled so far. Its first pages recur, up to the two that are written, of
 * which the last is still poisoned. */
static void check_chaining_at(const subject *s, backend *b, const int32_t *text, int edge) {
    static float logits[2][CHAINED_ROWS * VOCAB];
    const int last_page = edge / PAGE_TOKENS;
    int32_t *pages = allocate((size_t)last_page + 1, sizeof *pages);
    for (int i = 0; i < last_page - 1; i++) pages[i] = i % (PAGES - 1);
    pages[last_page - 1] = PAGES - 1;
    pages[last_page] = PAGES;
    const step_span spans[] = {other_span(EARLY, VERIFIED_ROWS[SHALLOW]),
                               {.rows = VERIFIED_ROWS[DEEP], .position = edge - LEAD, .block_table = pages}};
    for (int rows = 1; rows <= spans[DEEP].rows; rows += s->is_brief ? 5 : 1) {
        const int kept[] = {spans[SHALLOW].rows - rows / 2 % spans[SHALLOW].rows, rows};
        for (int chained = 1; chained >= 0; chained--)
            verify_and_draft(b, text, spans, kept, chained, logits[chained]);
        if (relative_error(logits[1], logits[0], COUNT_OF(logits[0])) != 0)
            fail_msg("the logits differ after %d rows from position %d", rows, spans[DEEP].position);
    }
    free(pages);
}

/* The edges are of pages, and of CUDA's splits and sections. DFlash has a layer without a window, and
 * DFlash 2 only the ring. With one head a block always takes splits; with more, the plan varies. */
static void a_chained_draft_starts_after_the_accepted_tokens(void **state) {
    const subject *s = subject_of(state);
    static const int edges[] = {CONTEXT, 2048, 2048 + 256, 6144, 34816, 34816 + 256, 34816 + 8192};
    const size_t count = s->is_brief ? 1 : COUNT_OF(edges);
    int32_t text[CONTEXT];
    random_text(text);
    plain_target target;
    plain_target_open(&target, 1);
    bool chains = true;
    for (int round = 0; round < (s->is_brief ? 2 : 4) && chains; round++) {
        const bool dflash2 = round % 2;
        const synthetic_draft_options sizes = {.layers = dflash2 ? 1 : 2,
                                               .heads = round < 2 ? 1 : 4,
                                               .kv_heads = 1,
                                               .window = CHAINED_WINDOW,
                                               .dflash2 = dflash2};
        draft_model *d = small_draft(&target.weights, sizes, DRAFT_QUANT_W4);
        backend *b =
            open_drafting(s, &target.weights, draft_model_weights(d), VOCAB, edges[count - 1] + PAGE_TOKENS);
        chains = b->chains_drafts;
        if (chains) prefill(b, text, own_span(0, CONTEXT)), prefill(b, text, other_span(0, EARLY));
        for (size_t i = 0; i < count && chains; i++) check_chaining_at(s, b, text, edges[i]);
        b->ops->close(b);
        draft_close(d);
    }
    plain_target_close(&target);
    if (!chains) skip();
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rounds_are_the_expected_ones),
        cmocka_unit_test(a_draft_changes_nothing_in_the_target),
        cmocka_unit_test(a_copy_has_the_context_of_the_latest_rows),
        cmocka_unit_test(masks_windows_and_yarn_agree_with_the_reference),
        cmocka_unit_test(quantised_drafts_agree_with_the_reference),
        cmocka_unit_test(that_tolerance_would_catch_a_wrong_mask),
        cmocka_unit_test(a_ring_holds_the_whole_window),
        cmocka_unit_test(a_window_leaves_the_pages_only_if_the_ring_is_no_larger),
        cmocka_unit_test(a_chained_draft_starts_after_the_accepted_tokens),
    };
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
