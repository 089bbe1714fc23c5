/* The draft model is a block-diffusion one (DFlash): it proposes a whole block in one pass. A block is a
 * sequence's last token and then mask tokens, and the row of each mask token predicts the token at its own
 * position. In DFlash 2 a selector then chooses among each row's likeliest tokens. */
#include "engine/drafter.h"

#include "backend/decoder.h"
#include "base/log.h"
#include "model/selector.h"

static size_t gate_floats(const backend *b) {
    return (size_t)b->draft->selector.projection.rows;
}

mach_status drafter_open(drafter *d, backend *b, int max_rows, mach_err *err) {
    size_t rows = (size_t)max_rows;
    *d = (drafter){.backend = b};
    d->sequences = arena_alloc(&d->storage, rows, sizeof(sequence *));
    d->tokens = arena_alloc(&d->storage, rows, sizeof *d->tokens);
    d->spans = arena_alloc(&d->storage, rows, sizeof *d->spans);
    d->outputs = arena_alloc(&d->storage, rows, sizeof *d->outputs);
    d->results = arena_alloc(&d->storage, rows, sizeof *d->results);
    d->gates = arena_alloc(&d->storage, rows, has_selector(b->draft) ? gate_floats(b) * sizeof(float) : 1);
    return d->sequences && d->tokens && d->spans && d->outputs && d->results && d->gates ? MACH_OK
                                                                                         : FAIL_MEMORY(err);
}

void drafter_close(drafter *d) {
    arena_free(&d->storage);
}

void drafter_clear(drafter *d) {
    d->step =
        (step){.tokens = d->tokens, .spans = d->spans, .outputs = d->outputs, .draft = d->backend->draft};
}

void drafter_add(drafter *d, sequence *q, int rows) {
    step *s = &d->step;
    d->sequences[s->span_count] = q;
    d->spans[s->span_count++] = block_table_span(&q->table, rows);
    d->tokens[s->rows++] = q->tokens[q->table.length];
    for (int i = 1; i < rows; i++) {
        d->outputs[s->output_count++] = (step_output){.row = s->rows,
                                                      .sampling = {.top_p = 1, .repetition_penalty = 1},
                                                      .forced = -1,
                                                      .logprobs = d->backend->draft->selector.candidates};
        d->tokens[s->rows++] = d->backend->draft->mask_token;
    }
}

void drafter_chain(drafter *d, const batch *verifying) {
    d->step.chained = true;
    for (int i = 0; i < d->step.span_count; i++) d->spans[i].position += verifying->spans[i].rows;
}

mach_status drafter_begin(drafter *d, mach_err *err) {
    return decoder_forward(d->backend, &d->step, (step_watch){0}, err);
}

/* The sequence's outputs start at `first`. */
static void propose(drafter *d, sequence *q, int first, int count) {
    const backend *b = d->backend;
    sample_result *results = d->results + first;
    if (has_selector(b->draft))
        selector_walk(&b->draft->selector, q->tokens[q->table.length],
                      d->gates + (size_t)first * gate_floats(b), results, count);
    for (int i = 0; i < count && !d->broken; i++) {
        if (results[i].token >= 0) continue;
        d->broken = true;
        log_warning(WITHOUT_DRAFT
                    "its logits are not finite, so its weights may be damaged; download it again");
    }
    proposals_from_draft(&q->proposals, results, count);
}

mach_status drafter_finish(drafter *d, mach_err *err) {
    backend *b = d->backend;
    decoder_sample(b, &d->step);
    TRY(b->ops->finish(b, d->results, err));
    if (has_selector(b->draft)) TRY(b->ops->read_gates(b, d->step.output_count, d->gates, err));
    for (int i = 0, first = 0; i < d->step.span_count; first += d->spans[i++].rows - 1)
        if (d->sequences[i]->state == SEQUENCE_DECODING)
            propose(d, d->sequences[i], first, d->spans[i].rows - 1);
    return MACH_OK;
}
