/* A back end whose model is a hash. */
#include "engine/fake_device.h"

#include <stdio.h>
#include <stdlib.h>

#include "engine/script.h"

static fake_device *fake_of(backend *b) {
    return (fake_device *)b;
}

static uint64_t adjustment_hash(const token_adjustment *a) {
    uint64_t counts = (uint64_t)a->generated << 1 | (a->seen != 0);
    return counts || a->bias != 0 ? random_word(random_word(counts, a->token), float_to_bits(a->bias)) : 0;
}

/* `text` is the hash of the tokens so far. */
static sample_result fake_sample(uint64_t text, const step_output *o) {
    uint64_t word = o->forced < 0 && o->sampling.temperature > 0 ? random_word(text, o->draw) : text;
    for (int i = 0; i < o->adjustment_count; i++) word += adjustment_hash(&o->adjustments[i]);
    sample_result s = {.token = o->forced < 0 ? (int32_t)(word % FAKE_VOCAB) : o->forced};
    while (o->mask && !sampling_allows(o->mask, s.token)) s.token = (s.token + 1) % FAKE_VOCAB;
    if (o->logprobs >= 0) s.logprob = -random_unit(text);
    for (int i = 0; i < o->logprobs; i++) s.top[i] = (token_logprob){i, -random_unit(random_word(text, i))};
    return s;
}

static int32_t usable(fake_device *d, block_kind kind, int32_t id) {
    bool valid = id >= 0 && id < d->reserved[kind];
    d->misuses += !valid || d->commit_due;
    return valid ? id : 0;
}

static uint64_t *cell(fake_device *d, const step_span *span, int position) {
    return &d->pages[usable(d, BLOCK_PAGE, span->block_table[position / PAGE_TOKENS])]
                    [position % PAGE_TOKENS];
}

/* A page holds its tokens and a state their hash. A span reads all of its pages, and they must agree. */
static void run_span(fake_device *d, const step_span *span, int first_row) {
    uint64_t text = 0;
    for (int i = 0; i < span->position; i++) text = random_word(text, *cell(d, span, i));
    uint64_t *state =
        d->base.block_bytes[BLOCK_STATE] ? &d->states[usable(d, BLOCK_STATE, span->state)] : NULL;
    d->misuses += span->rows < 1 || (state && span->position > 0 && *state != text);
    for (int i = 0; i < span->rows; i++) {
        uint64_t token = *cell(d, span, span->position + i) = (uint64_t)d->tokens[first_row + i];
        d->rows[first_row + i] = text = random_word(text, token);
    }
    bool halts = d->step->chained && span_halts(span, d->tokens[first_row]);
    if (halts) *cell(d, span, span->position) = UINT64_MAX;
    if (state && !span->verify && !halts) *state = text;
}

static mach_status fake_commit(backend *b, const int *rows, mach_err *err) {
    (void)err;
    fake_device *d = fake_of(b);
    d->misuses += !d->commit_due;
    d->commit_due = false;
    for (int i = 0, first = 0; i < d->verifying->span_count; first += d->verifying->spans[i++].rows) {
        const step_span *span = &d->verifying->spans[i];
        if (!span->verify) continue;
        d->misuses += rows[i] < 1 || rows[i] > span->rows;
        if (b->block_bytes[BLOCK_STATE])
            d->states[usable(d, BLOCK_STATE, span->state)] = d->rows[first + rows[i] - 1];
    }
    return MACH_OK;
}

/* Where a chained draft's span starts: after the rows that the step before accepted. */
static int chained_position(fake_device *d, int index) {
    const step_span *verified = d->verifying->spans;
    int row = 0, accepted = 0;
    while (verified < d->verifying->spans + index) row += verified++->rows;
    while (accepted + 1 < verified->rows && d->results[row + accepted].token == d->tokens[row + accepted + 1])
        accepted++;
    d->misuses += !verified->verify || d->step->spans[index].position != verified->position + verified->rows;
    return verified->position + accepted + 1;
}

/* It spoils the cells of its blocks, as a real draft does. */
static void run_draft(fake_device *d) {
    const step *s = d->step;
    const bool commit_due = d->commit_due;
    d->misuses += s->rows > FAKE_VERIFY_ROWS;
    if (s->chained) {
        d->chained_drafts++;
        d->misuses += !d->base.chains_drafts;
        if (d->result_failure.status != MACH_OK) return;
        d->misuses += !commit_due || s->span_count != d->verifying->span_count;
        d->commit_due = false;
    }
    for (int n = 0; n < s->span_count; n++) {
        const step_span *span = &s->spans[n];
        d->misuses +=
            span->rows < 2 || span->rows > MAX_VERIFY_SPAN || span->position + span->rows > d->context;
        const int position = s->chained ? chained_position(d, n) : span->position;
        for (int i = 0; i < span->rows; i++) *cell(d, span, position + i) = UINT64_MAX;
    }
    d->commit_due = commit_due;
}

static bool is_poisoned(const fake_device *d, int row) {
    const step_span *span = d->step->spans;
    int end = span->rows;
    while (end <= row) end += (++span)->rows;
    return d->poison >= 0 &&
           tokens_contain(d->poison, d->tokens + row, span->verify && d->poison_spreads ? end - row : 1);
}

static void run_target(fake_device *d) {
    const step *s = d->step;
    int rows = 0, longest = 0, verify_rows = 0;
    for (int i = 0; i < s->rows; i++) d->tokens[i] = s->chained ? d->results[i].token : s->tokens[i];
    for (const step_span *span = s->spans; span < s->spans + s->span_count; rows += span++->rows) {
        run_span(d, span, rows);
        longest = MAX(longest, span->rows);
        verify_rows += span->verify ? span->rows : 0;
        d->misuses +=
            span->position + span->rows > d->context || (span->verify && span->rows > MAX_VERIFY_SPAN);
    }
    d->misuses += rows != s->rows || verify_rows > d->base.max_verify_rows;
    d->misuses += s->chained && (rows > d->base.max_chained_rows || verify_rows || rows != s->span_count ||
                                 rows != s->output_count || rows != d->result_count);
    d->commit_due = verify_rows > 0;
    d->verifying = s;
    if (d->steps < FAKE_LOG) d->log[d->steps] = (fake_step){rows, longest, s->output_count, 0};
    d->steps++;
}

static void fake_logits(backend *b) {
    fake_device *d = fake_of(b);
    d->misuses += d->step->chained != d->unfinished;
    if (d->step->draft) {
        run_draft(d);
        d->forward_failure = d->draft_failure;
        return;
    }
    if (d->during_step) d->during_step(d->steps);
    d->forward_failure = d->step_failure;
    d->step_failure = MACH_OK;
    if (d->forward_failure == MACH_OK) run_target(d);
}

static void fake_sample_step(backend *b) {
    fake_device *d = fake_of(b);
    const step *s = d->step;
    d->misuses += d->unfinished;
    d->unfinished = true;
    d->result_count = s->output_count;
    d->result_failure = (mach_err){0};
    if (d->forward_failure != MACH_OK)
        error_set(&d->result_failure, d->forward_failure, "the %s failed", s->draft ? "draft" : "step");
    for (int i = 0; i < s->output_count; i++) {
        const step_output *o = &s->outputs[i];
        d->results[i] = (sample_result){.token = -1};
        if (s->draft || d->forward_failure != MACH_OK) continue;
        if (!is_poisoned(d, o->row)) d->results[i] = fake_sample(d->rows[o->row], o);
        if (d->steps <= FAKE_LOG) d->log[d->steps - 1].adjustments += o->adjustment_count;
    }
}

static mach_status fake_finish(backend *b, sample_result *results, mach_err *err) {
    fake_device *d = fake_of(b);
    d->misuses += !d->unfinished;
    d->unfinished = false;
    if (d->result_failure.status != MACH_OK)
        return FAIL(err, d->result_failure.status, "%s", d->result_failure.message);
    for (int i = 0; i < d->result_count; i++) results[i] = d->results[i];
    return MACH_OK;
}

static mach_status fake_reserve(backend *b, block_kind kind, int count, mach_err *err) {
    fake_device *d = fake_of(b);
    size_t bytes = (size_t)count * b->block_bytes[kind] + (size_t)d->reserved[!kind] * b->block_bytes[!kind];
    d->misuses += !b->block_bytes[kind] || bytes > b->memory_for_blocks;
    if (bytes > d->real_memory || count > FAKE_BLOCKS)
        return FAIL(err, MACH_ERR_MEMORY, "the device is full");
    d->reserved[kind] = MAX(d->reserved[kind], count);
    return MACH_OK;
}

static uint64_t *contents(fake_device *d, block_kind kind, int32_t id) {
    return kind == BLOCK_STATE ? &d->states[usable(d, kind, id)] : d->pages[usable(d, kind, id)];
}

static size_t contents_size(block_kind kind) {
    return (kind == BLOCK_STATE ? 1 : PAGE_TOKENS) * sizeof(uint64_t);
}

static mach_status fake_copy(backend *b, block_kind kind, int32_t to, int32_t from, mach_err *err) {
    fake_device *d = fake_of(b);
    if (d->copy_failure != MACH_OK) return FAIL(err, d->copy_failure, "the copy failed");
    d->misuses += to == from;
    memmove(contents(d, kind, to), contents(d, kind, from), contents_size(kind));
    return MACH_OK;
}

static mach_status fake_read(backend *b, block_kind kind, int32_t id, void *bytes, mach_err *err) {
    fake_device *d = fake_of(b);
    if (d->copy_failure != MACH_OK) return FAIL(err, d->copy_failure, "the read failed");
    memset(bytes, 0, b->block_bytes[kind]);
    memcpy(bytes, contents(d, kind, id), contents_size(kind));
    return MACH_OK;
}

static mach_status fake_write(backend *b, block_kind kind, int32_t id, const void *bytes, mach_err *err) {
    (void)err;
    fake_device *d = fake_of(b);
    memcpy(contents(d, kind, id), bytes, contents_size(kind));
    return MACH_OK;
}

static void fake_begin(backend *b, const step *s) {
    fake_of(b)->step = s;
}

static void fake_nothing(backend *b) {
    (void)b;
}

static size_t fake_peak_memory(backend *b) {
    return (size_t)fake_of(b)->reserved[BLOCK_PAGE] * FAKE_PAGE_BYTES;
}

static void fake_close(backend *b) {
    free(b);
}

static const backend_ops fake_ops = {
    .close = fake_close,
    .reserve = fake_reserve,
    .copy = fake_copy,
    .read = fake_read,
    .write = fake_write,
    .begin = fake_begin,
    .embed = fake_nothing,
    .logits = fake_logits,
    .sample = fake_sample_step,
    .finish = fake_finish,
    .commit = fake_commit,
    .write_draft_kv = fake_nothing,
    .peak_memory = fake_peak_memory,
};

static engine_options engine_options_of(fake_options options) {
    options.cache.off = !options.caches;
    return (engine_options){.backend.context = options.context,
                            .max_streams = options.slots,
                            .cache = options.cache,
                            .speculation.block = options.block};
}

fake_device *fake_open(fake_options options) {
    fake_device *d = allocate(1, sizeof *d);
    engine_options wanted = engine_options_of(options);
    size_t shrink = options.small ? FAKE_SHRINK : 1;
    d->weights.config = (model_config){.vocab = FAKE_VOCAB, .max_positions = JOB_TOKENS};
    d->draft.block = MAX_VERIFY_SPAN;
    d->context = options.context ? options.context : JOB_TOKENS;
    int verify_rows = options.speculative ? FAKE_VERIFY_ROWS : 0;
    static const device_type fake_type = {.name = "fake"};
    size_t memory = options.memory ? options.memory / shrink : SIZE_MAX;
    d->base = (backend){
        .ops = &fake_ops,
        .weights = &d->weights,
        .draft = options.drafts || options.scripted ? &d->draft : NULL,
        .device = {.type = &fake_type, .memory_free = memory},
        .max_chained_rows = options.chains ? FAKE_ROWS : 0,
        .chains_drafts = options.chains,
        .max_rows = FAKE_ROWS,
        .max_outputs = engine_backend_options(&d->weights, &wanted).max_outputs + verify_rows,
        .max_verify_rows = verify_rows,
        .block_bytes = {FAKE_PAGE_BYTES / shrink, options.stateless ? 0 : FAKE_STATE_BYTES / shrink},
        .memory_for_blocks = memory,
    };
    if (options.arithmetic_id)
        snprintf(d->base.device.arithmetic_id, sizeof d->base.device.arithmetic_id, "%s",
                 options.arithmetic_id);
    d->real_memory = SIZE_MAX;
    d->poison = -1;
    if (options.scripted) script_attach(&d->base);
    return d;
}

engine *fake_engine(fake_options options, fake_device **device) {
    engine *e;
    engine_options wanted = engine_options_of(options);
    *device = fake_open(options);
    MUST(engine_start(&(*device)->base, &wanted, &e, &err));
    engine_wait_idle(e);
    return e;
}

void fake_engine_close(engine *e, const fake_device *device) {
    assert_idle(e);
    assert_int_equal(device->misuses, 0);
    engine_close(e);
}

static void expect_choice(const engine_request *r, int choice, uint64_t text, transcript *t) {
    const sampling_params *p = &r->sampling;
    bool repeats = p->repetition_penalty != 1,
         counts = repeats || p->presence_penalty || p->frequency_penalty;
    token_adjustment all[FAKE_VOCAB];
    for (int i = 0; i < FAKE_VOCAB; i++) all[i] = (token_adjustment){.token = i};
    for (int i = 0; i < r->bias_count; i++) all[r->biases[i].token].bias += r->biases[i].bias;
    for (int i = 0; i < r->prompt_count; i++) all[r->prompt[i]].seen = repeats;

    finish_reason reason = FINISH_LENGTH;
    controller_state last = {.last_token = choice};
    for (int n = 0; n < r->max_tokens && reason == FINISH_LENGTH; n++) {
        uint64_t draw = random_word(random_word(r->seed, choice), r->prompt_count + n);
        const uint32_t *mask = r->controllers ? r->controllers[choice].mask(&last) : NULL;
        sample_result s =
            fake_sample(text, &(step_output){0, *p, draw, all, FAKE_VOCAB, mask, -1, r->logprobs});
        transcript_add(t, r, &(engine_event){.kind = EVENT_TOKEN, .choice = choice, .sample = s});
        text = random_word(text, s.token);
        all[s.token].seen |= counts;
        all[s.token].generated += counts;
        if (r->controllers && !r->controllers[choice].advance(&last, s.token)) reason = FINISH_CONTROLLER;
        for (int i = 0; i < r->end_count; i++)
            if (r->end_tokens[i] == s.token) reason = FINISH_END_TOKEN;
    }
    transcript_add(t, r, &(engine_event){.kind = EVENT_FINISH, .choice = choice, .reason = reason});
}

void fake_expect(void *unused, const engine_request *r, transcript *t) {
    (void)unused;
    uint64_t text = 0;
    for (int i = 0; i < r->prompt_count; i++) {
        step_output score = {.forced = r->prompt[i], .logprobs = MAX(r->logprobs, 0)};
        if (r->score_prompt && i > 0)
            transcript_add(t, r,
                           &(engine_event){.kind = EVENT_PROMPT_TOKEN, .sample = fake_sample(text, &score)});
        text = random_word(text, r->prompt[i]);
    }
    for (int choice = 0; choice < r->choices; choice++) expect_choice(r, choice, text, t);
}

void fake_check(job *j) {
    transcript expected = {0};
    job_finish(j);
    fake_expect(NULL, &j->request, &expected);
    assert_same_transcript(&j->transcript, &expected);
}

int fake_ask(engine *e, job *j) {
    j->transcript = (transcript){0};
    job_submit(j, e);
    fake_check(j);
    engine_wait_idle(e);
    return j->transcript.cached_tokens;
}
