/* Lays out a step, and verifies its draft tokens by exact match. The row after a draft token is sampled as
 * if that token ended the reply so far: with that position's random draw, penalties and mask. So a draft
 * token is accepted only if plain decoding would have given it, and the results up to the first rejection
 * are plain decoding's. */
#include "engine/batch.h"

enum { MAX_DRAFT_ADJUSTMENTS = 1 << 17 }; /* in one step; draft tokens that need more are left out */

mach_status batch_open(batch *b, const backend *device, int slots, int vocab, mach_err *err) {
    size_t outputs = (size_t)batch_max_outputs(slots) + (size_t)device->max_verify_rows;
    arena *a = &b->storage;
    *b = (batch){.masks.mask_words = (size_t)CEIL_DIV(vocab, 32)};
    b->chunks = arena_alloc(a, (size_t)slots, sizeof *b->chunks);
    b->results = arena_alloc(a, outputs, sizeof *b->results);
    b->tokens = arena_alloc(a, (size_t)device->max_rows, sizeof *b->tokens);
    b->spans = arena_alloc(a, (size_t)slots, sizeof *b->spans);
    b->outputs = arena_alloc(a, outputs, sizeof *b->outputs);
    b->committed_rows = arena_alloc(a, (size_t)slots, sizeof *b->committed_rows);
    b->masks.words =
        arena_alloc(a, (outputs - MAX_SCORED_ROWS) * b->masks.mask_words, sizeof *b->masks.words);
    b->adjustments =
        arena_alloc(a, device->max_verify_rows ? MAX_DRAFT_ADJUSTMENTS : 1, sizeof *b->adjustments);
    bool ok = b->chunks && b->results && b->tokens && b->spans && b->outputs && b->committed_rows &&
              b->masks.words && b->adjustments;
    return ok ? MACH_OK : FAIL_MEMORY(err);
}

void batch_close(batch *b) {
    arena_free(&b->storage);
}

void batch_clear(batch *b) {
    b->step = (step){.tokens = b->tokens, .spans = b->spans, .outputs = b->outputs};
    b->scores = b->drafted = b->adjustment_count = 0;
    b->masks.count = 0;
}

static void add_score(batch *b, int row, const engine_request *r, int32_t token) {
    b->outputs[b->step.output_count++] = (step_output){
        .row = row,
        .sampling = {.top_p = 1, .repetition_penalty = 1},
        .forced = token,
        .logprobs = MAX(r->logprobs, 0),
    };
}

/* Samples the token that comes `ahead` positions after the sequence's next. */
static void add_sample(batch *b, int row, const sequence *q, int ahead, const penalties *p,
                       const uint32_t *mask) {
    const engine_request *r = &q->generation->request;
    int position = sequence_length(q) + ahead;
    b->outputs[b->step.output_count++] = (step_output){
        .row = row,
        .sampling = r->sampling,
        .draw = random_word(random_word(r->seed, (uint64_t)q->choice), (uint64_t)position),
        .adjustments = p->list,
        .adjustment_count = p->count,
        .mask = mask,
        .forced = -1,
        .logprobs = r->logprobs,
    };
}

/* Those of the sequence's next token. */
static penalties next_penalties(sequence *q) {
    penalties *p = &q->penalties;
    if (!p->next) return *p;
    return (penalties){
        .list = p->next,
        .count = penalties_at(p, &q->generation->request, q->tokens, sequence_length(q), 0, p->next)};
}

static void add_chunk(batch *b, const chunk *c) {
    step_span span = block_table_span(&c->sequence->table, c->rows + c->drafted);
    span.verify = c->drafted > 0;
    b->chunks[b->step.span_count] = *c;
    b->spans[b->step.span_count++] = span;
    b->step.rows += span.rows;
    b->scores += c->scores;
    b->drafted += c->drafted;
}

int batch_add_prefill(batch *b, sequence *q, int rows) {
    const generation *g = q->generation;
    const engine_request *r = &g->request;
    chunk c = {.sequence = q, .first_output = b->step.output_count};
    int start = q->table.length, first_row = b->step.rows;

    for (int position = start; c.rows < rows; position++, c.rows++) {
        if (position >= g->unscored && position + 1 < r->prompt_count) {
            if (b->scores + c.scores == MAX_SCORED_ROWS) break;
            add_score(b, first_row + c.rows, r, r->prompt[position + 1]);
            c.scores++;
        }
        b->tokens[first_row + c.rows] = q->tokens[position];
    }
    if (c.rows == 0) return 0;
    if (start + c.rows == sequence_length(q)) c.samples = sequence_choices(q);

    /* Before their first token all choices have the same penalties, so those of `q` serve for each. */
    penalties shared = c.samples ? next_penalties(q) : q->penalties;
    for (int i = 0; i < c.samples; i++) {
        const uint32_t *mask;
        sequence_check_draft(&q[i], 0, &b->masks, &mask);
        add_sample(b, first_row + c.rows - 1, &q[i], 0, &shared, mask);
    }
    add_chunk(b, &c);
    return c.rows;
}

void batch_add_decoding(batch *b, sequence *q) {
    penalties *own = &q->penalties;
    int count = q->proposals.count;
    if (penalties_follow_reply(own))
        count = MIN(count, (MAX_DRAFT_ADJUSTMENTS - b->adjustment_count) /
                               penalties_max_count(own, MAX_DRAFT_TOKENS));
    int32_t *tokens = q->tokens + q->table.length;
    memcpy(tokens + 1, proposals_chosen_tokens(&q->proposals), (size_t)count * sizeof *tokens);
    const uint32_t *masks[MAX_VERIFY_SPAN];
    count = sequence_check_draft(q, count, &b->masks, masks);

    chunk c = {
        .sequence = q, .rows = 1, .first_output = b->step.output_count, .samples = 1, .drafted = count};
    penalties previewed = next_penalties(q);
    for (int i = 0; i <= count; i++) {
        if (i > 0 && penalties_follow_reply(own)) {
            token_adjustment *list = b->adjustments + b->adjustment_count;
            previewed.count =
                penalties_at(own, &q->generation->request, q->tokens, sequence_length(q) + i, i, list);
            previewed.list = list;
            b->adjustment_count += previewed.count;
        }
        b->tokens[b->step.rows + i] = tokens[i];
        add_sample(b, b->step.rows + i, q, i, &previewed, masks[i]);
    }
    add_chunk(b, &c);
}

void batch_chain(batch *b) {
    b->step.chained = true;
    for (int i = 0; i < b->step.span_count; i++) {
        const engine_request *r = &b->chunks[i].sequence->generation->request;
        b->spans[i].position++;
        b->spans[i].end_tokens = r->end_tokens;
        b->spans[i].end_count = r->end_count;
    }
}

void batch_resample(batch *b) {
    b->step.output_count = 0;
    b->masks.count = 0;
    for (int i = 0; i < b->step.span_count; i++) {
        sequence *q = b->chunks[i].sequence;
        b->chunks[i].discarded |= q->state != SEQUENCE_DECODING;
        if (b->chunks[i].discarded) {
            b->outputs[b->step.output_count++] = (step_output){.row = i, .forced = 0, .logprobs = -1};
            continue;
        }
        const uint32_t *mask;
        sequence_check_draft(q, 0, &b->masks, &mask);
        penalties next = next_penalties(q);
        add_sample(b, i, q, 0, &next, mask);
    }
}

mach_status batch_verify(batch *b, backend *device, mach_err *err) {
    if (!b->drafted) return MACH_OK;
    for (int i = 0; i < b->step.span_count; i++) {
        chunk *c = &b->chunks[i];
        const int32_t *draft = c->sequence->tokens + sequence_length(c->sequence);
        while (c->accepted < c->drafted &&
               b->results[c->first_output + c->accepted].token == draft[c->accepted])
            c->accepted++;
        b->committed_rows[i] = c->rows + c->accepted;
    }
    return device->ops->commit(device, b->committed_rows, err);
}
