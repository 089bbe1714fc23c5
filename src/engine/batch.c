/* Lays out a step. */
#include "engine/batch.h"

mach_status batch_open(batch *b, int max_rows, int streams, int vocab, mach_error *err) {
    size_t outputs = (size_t)batch_most_outputs(streams);
    *b = (batch){.mask_words = (size_t)CEIL_DIV(vocab, 32)};
    b->chunks = arena_alloc(&b->storage, (size_t)streams, sizeof *b->chunks);
    b->results = arena_alloc(&b->storage, outputs, sizeof *b->results);
    b->tokens = arena_alloc(&b->storage, (size_t)max_rows, sizeof *b->tokens);
    b->spans = arena_alloc(&b->storage, (size_t)streams, sizeof *b->spans);
    b->outputs = arena_alloc(&b->storage, outputs, sizeof *b->outputs);
    b->masks = arena_alloc(&b->storage, (outputs - SCORED_ROWS) * b->mask_words, sizeof *b->masks);
    return b->masks && b->chunks && b->results && b->tokens && b->spans && b->outputs ? MACH_OK
                                                                                      : FAIL_MEMORY(err);
}

void batch_close(batch *b) {
    arena_free(&b->storage);
}

void batch_clear(batch *b) {
    b->step = (step){.tokens = b->tokens, .spans = b->spans, .outputs = b->outputs};
    b->scores = b->mask_count = 0;
}

static void add_score(batch *b, int row, const engine_request *r, int32_t token) {
    b->outputs[b->step.output_count++] = (step_output){
        .row = row,
        .sampling = {.top_p = 1, .repetition_penalty = 1},
        .forced = token,
        .logprobs = MAX(r->logprobs, 0),
    };
}

/* Before their first token all choices have the same penalties, so those of `q` serve for each. */
static void add_draw(batch *b, int row, const sequence *q, int choice) {
    const engine_request *r = &q->generation->request;
    uint32_t *mask = b->masks + (size_t)b->mask_count * b->mask_words;
    bool masked = generation_copy_mask(q->generation, choice, mask, b->mask_words);
    b->mask_count += masked;
    b->outputs[b->step.output_count++] = (step_output){
        .row = row,
        .sampling = r->sampling,
        .draw = random_word(random_word(r->seed, (uint64_t)choice), (uint64_t)sequence_length(q)),
        .adjustments = q->penalties.list,
        .adjustment_count = q->penalties.count,
        .mask = masked ? mask : NULL,
        .forced = -1,
        .logprobs = r->logprobs,
    };
}

int batch_add(batch *b, sequence *q, int rows) {
    const generation *g = q->generation;
    const engine_request *r = &g->request;
    chunk c = {.sequence = q, .first_output = b->step.output_count};
    int start = q->history.length, first_row = b->step.rows;

    for (int position = start; c.rows < rows; position++, c.rows++) {
        if (position >= g->unscored && position + 1 < r->prompt_count) {
            if (b->scores + c.scores == SCORED_ROWS) break;
            add_score(b, first_row + c.rows, r, r->prompt[position + 1]);
            c.scores++;
        }
        b->tokens[first_row + c.rows] = q->tokens[position];
    }
    if (c.rows == 0) return 0;
    if (start + c.rows == sequence_length(q)) c.draws = sequence_choices(q);
    for (int i = 0; i < c.draws; i++) add_draw(b, first_row + c.rows - 1, q, q->choice + i);

    b->chunks[b->step.span_count] = c;
    b->spans[b->step.span_count++] =
        (step_span){.rows = c.rows, .position = start, .state = q->history.state, .pages = q->history.pages};
    b->step.rows += c.rows;
    b->scores += c.scores;
    return c.rows;
}
