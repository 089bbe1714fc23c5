/* One iteration: allocate pages for running sequences, admit waiting ones, encode an image, propose draft
 * tokens, fill the batch, run it, and send out the results.
 *
 * Admission is first come, first served, and allocates blocks for the tokens that a sequence has, not for
 * those it may generate. When blocks run out, the prefix cache is evicted first. Then the youngest
 * sequence is preempted, by recomputation: it frees its blocks and keeps its tokens. Steps are
 * batch-invariant, so its output does not change. The oldest sequence always has room to reach the end of
 * the context, so everything finishes.
 *
 * While a batch only decodes and nothing changes, each step is *chained* to the one before (backend.h), and
 * so runs while that one's results are sent out. This is vLLM's asynchronous scheduling, and SGLang's
 * overlap. Likewise, the draft model's pass is chained to the step that verifies its last proposals.
 *
 * A *generation* is a request, with a sequence for each of its `n` *choices*; its *reader* is the thread that
 * takes its tokens. A *block* is a page of the KV cache or a recurrent state, and a *snapshot* is an entry of
 * the prefix cache. A *chunk* is one sequence's rows in a batch. *Scores* are prompt log-probabilities. */
#include "engine/scheduler.h"

#include "backend/decoder.h"
#include "base/platform.h"
#include "engine/statistics.h"

static void list_insert(sequence_list *list, sequence *q) {
    int i = list->count++;
    for (; i > 0 && list->items[i - 1]->arrival > q->arrival; i--) list->items[i] = list->items[i - 1];
    list->items[i] = q;
}

static void list_remove(sequence_list *list, const sequence *q) {
    int i = 0;
    while (list->items[i] != q) i++;
    for (list->count--; i < list->count; i++) list->items[i] = list->items[i + 1];
}

static sequence_list *list_for(scheduler *s, sequence_state state) {
    if (state == SEQUENCE_LOADING || state == SEQUENCE_PREFILLING || state == SEQUENCE_DECODING)
        return &s->running;
    return state == SEQUENCE_WAITING ? &s->waiting : NULL;
}

/* Every change of state goes through here. A sequence that stops running lets go of all that it holds. */
static void set_state(scheduler *s, sequence *q, sequence_state state) {
    sequence_list *from = list_for(s, q->state), *to = list_for(s, state);
    if (from == &s->running && to != from) {
        prefix_cache_release(&s->prefix_cache, q);
        penalties_close(&q->penalties);
        proposals_close(&q->proposals);
    }
    s->changed |= q->state != state;
    q->state = state;
    if (from == to) return;
    if (from) list_remove(from, q);
    if (to) list_insert(to, q);
}

static void finish_sequence(scheduler *s, sequence *q, const mach_err *failure) {
    generation *g = q->generation;
    if (failure) block_table_clear(&s->kv, &q->table); /* what a failed step left must not be cached */
    set_state(s, q, SEQUENCE_FINISHED);
    s->unfinished--;
    if (--g->unfinished > 0) return;
    block_table_clear(&s->kv, &g->prompt);
    event_queue_end(&g->events, failure);
    g->next = s->ended;
    s->ended = g;
}

/* Finishes every choice that is left. `failure` is NULL if the reader knows why. */
static void end_generation(scheduler *s, generation *g, const mach_err *failure) {
    if (failure && failure->status == MACH_ERR_DEVICE) s->fault = *failure;
    for (sequence *q = g->sequences; q < g->sequences + g->request.choices; q++)
        if (q->state != SEQUENCE_FINISHED) finish_sequence(s, q, failure);
}

static void fail_everything(scheduler *s, mach_err failure) {
    while (s->running.count) end_generation(s, s->running.items[0]->generation, &failure);
    while (s->waiting.count) end_generation(s, s->waiting.items[0]->generation, &failure);
}

static void drop_ended(scheduler *s) {
    while (s->ended) {
        generation *g = s->ended;
        s->ended = g->next;
        generation_unref(g);
    }
}

/* ---- Eviction and preemption. Each function returns whether it freed anything. ---- */

static bool preempt(scheduler *s, sequence *q) {
    set_state(s, q, SEQUENCE_WAITING);
    s->totals.preemptions++;
    return true;
}

/* A sequence is stalled while its reader lags MAX_UNREAD_EVENTS behind. */
static bool preempt_stalled(scheduler *s) {
    for (int i = s->running.count - 1; i >= 0; i--)
        if (s->running.items[i]->generation->events.stalled) return preempt(s, s->running.items[i]);
    return false;
}

static bool preempt_youngest(scheduler *s) {
    return s->running.count > 1 && preempt(s, s->running.items[s->running.count - 1]);
}

/* Frees a prompt that was kept for a request's waiting choices, other than that of `keep`. */
static bool evict_prompt(scheduler *s, const generation *keep) {
    for (int i = s->waiting.count - 1; i >= 0; i--) {
        generation *g = s->waiting.items[i]->generation;
        if (g == keep || g->prompt.length == 0) continue;
        block_table_clear(&s->kv, &g->prompt);
        return true;
    }
    return false;
}

/* Frees blocks without preempting anybody. The prompt of `g` and the snapshot `keep`, which may be NULL,
 * stay. */
static bool evict(scheduler *s, const generation *g, const snapshot *keep) {
    return radix_cache_make_room(&s->prefix_cache.memory, keep) ||
           (s->prefix_cache.disk && disk_drop_saves(s->prefix_cache.disk)) || evict_prompt(s, g);
}

/* Allocates each running sequence's next page. A failure changes the list, so the loop then starts over. */
static void grow_running(scheduler *s) {
    for (int i = 0; i < s->running.count;) {
        sequence *q = s->running.items[i++];
        mach_err err;
        mach_status status = block_table_grow(&s->kv, &q->table, sequence_target_length(q), 0, &err);
        if (status == MACH_OK) continue;
        bool freed =
            status == MACH_ERR_MEMORY && (evict(s, NULL, NULL) || preempt_stalled(s) || preempt_youngest(s));
        if (!freed) end_generation(s, q->generation, &err);
        i = 0;
    }
}

/* ---- Admission ---- */

static void release_unwanted_prompt(scheduler *s, generation *g) {
    for (int i = 0; i < g->request.choices; i++)
        if (g->sequences[i].state == SEQUENCE_WAITING) return;
    block_table_clear(&s->kv, &g->prompt);
}

/* Choices that wait for a running prefill have their slots reserved. */
static bool has_free_slot(const scheduler *s) {
    int taken = 0;
    for (int i = 0; i < s->running.count; i++) taken += sequence_choices(s->running.items[i]);
    return taken < s->slots;
}

/* For a sequence whose table is in place or has just grown: takes the snapshots that are due, and ends a
 * request that only warms the cache. */
static mach_status finish_chunk(scheduler *s, sequence *q, mach_err *err) {
    TRY(prefix_cache_take_snapshots(&s->prefix_cache, q, err));
    const engine_request *r = &q->generation->request;
    q->generation->prefilled = MAX(q->generation->prefilled, MIN(q->table.length, r->prompt_count));
    if (r->max_tokens == 0 && !r->score_prompt && q->table.length == sequence_target_length(q)) {
        sequence_emit_scores(q, NULL, 0);
        end_generation(s, q->generation, NULL);
    }
    return MACH_OK;
}

/* Leaves a page of headroom for each running sequence, or the newcomer would soon be preempted. */
static mach_status start_sequence(scheduler *s, sequence *q, const resume_point *from, mach_err *err) {
    generation *g = q->generation;
    TRY(prefix_cache_start(&s->prefix_cache, q, from, s->running.count, err));
    bool caught_up = q->reply_count && q->table.length == sequence_target_length(q) - 1;
    set_state(s, q,
              from->disk_tokens ? SEQUENCE_LOADING
              : caught_up       ? SEQUENCE_DECODING
                                : SEQUENCE_PREFILLING);
    release_unwanted_prompt(s, g);

    mach_status status = penalties_open(&q->penalties, &g->request, q->tokens + g->request.prompt_count,
                                        q->reply_count, s->vocab, err);
    if (status == MACH_OK) status = speculator_admit(&s->speculator, q, err);
    if (status == MACH_OK && !from->disk_tokens) status = finish_chunk(s, q, err);
    if (status != MACH_OK) end_generation(s, g, err);
    return MACH_OK;
}

typedef enum { ADMISSION_RETRY, ADMISSION_SKIPPED, ADMISSION_BLOCKED } admission;

/* ADMISSION_RETRY means that something has changed: the sequence started or failed, or blocks were freed. */
static admission admit(scheduler *s, sequence *q) {
    generation *g = q->generation;
    if (g->events.stalled) return ADMISSION_SKIPPED;
    if (!has_free_slot(s)) return preempt_stalled(s) ? ADMISSION_RETRY : ADMISSION_BLOCKED;
    resume_point from = prefix_cache_find(&s->prefix_cache, q);
    if (prefix_cache_await_shared(&s->prefix_cache, q, &from, s->running.items, s->running.count))
        return ADMISSION_SKIPPED;

    mach_err err;
    mach_status status = start_sequence(s, q, &from, &err);
    if (status == MACH_ERR_MEMORY) {
        if (evict(s, g, from.match.snapshot) || preempt_stalled(s)) return ADMISSION_RETRY;
        if (s->running.count) return ADMISSION_BLOCKED;
        if (evict(s, NULL, NULL)) return ADMISSION_RETRY;
    }
    if (status != MACH_OK) end_generation(s, g, &err);
    return ADMISSION_RETRY;
}

static void admit_waiting(scheduler *s) {
    for (int i = 0; i < s->waiting.count;) {
        admission outcome = admit(s, s->waiting.items[i]);
        if (outcome == ADMISSION_BLOCKED) return;
        i += outcome == ADMISSION_SKIPPED;
    }
}

static void collect_loaded(scheduler *s) {
    for (sequence *q; (q = prefix_cache_poll(&s->prefix_cache));) {
        mach_err err;
        set_state(s, q, q->table.length ? SEQUENCE_PREFILLING : SEQUENCE_WAITING);
        if (q->table.length && finish_chunk(s, q, &err) != MACH_OK) end_generation(s, q->generation, &err);
    }
}

/* The vision tower gets half of the target latency between two steps. Returns whether there was anything
 * to do. */
static bool encode_image(scheduler *s) {
    sequence *q = vision_input_choose(s->vision, s->running.items, s->running.count);
    mach_err err;
    if (!q) return false;
    mach_status status = vision_input_encode(s->vision, q, s->planner.target_latency / 2, &err);
    if (weights_guard_check(s->guard, &err) != MACH_OK || status != MACH_OK)
        end_generation(s, q->generation, &err);
    return true;
}

/* ---- Speculation ---- */

/* Returns how many draft tokens the sequence has pages for, after `ahead` more tokens. The prefix cache is
 * evicted for them, as it would be for the same tokens a few steps later, but nobody is preempted. */
static int reserve_draft_pages(scheduler *s, sequence *q, int ahead) {
    int length = sequence_length(q) + ahead,
        room = MIN(speculator_max_draft_tokens(&s->speculator, q, ahead), s->planner.horizon - length);
    while (block_table_grow(&s->kv, &q->table, length + room, 0, NULL) == MACH_ERR_MEMORY)
        if (!radix_cache_make_room(&s->prefix_cache.memory, NULL)) break;
    return MIN(room, q->table.page_count * PAGE_TOKENS - length);
}

/* Unless the device is lost, the step can do without a draft that failed. */
static void propose(scheduler *s) {
    int count = 0;
    for (int i = 0; i < s->running.count; i++) {
        sequence *q = s->running.items[i];
        q->proposals.count = 0;
        if (!planner_decodes(&s->planner, q)) continue;
        q->proposals.max_count = reserve_draft_pages(s, q, 0);
        s->scratch[count++] = q;
    }
    mach_err err;
    if (speculator_propose(&s->speculator, s->scratch, count, &err) == MACH_ERR_DEVICE) s->fault = err;
    if (!s->speculator.draft_rows) return;
    s->totals.draft_passes++;
    s->totals.decode.seconds += s->speculator.draft_seconds;
}

/* ---- Running a batch ---- */

static mach_status check_results(const sample_result *results, int count, mach_err *err) {
    for (int i = 0; i < count; i++)
        if (results[i].token < 0)
            return FAIL(
                err, MACH_ERR_FORMAT,
                "the model's logits are not finite; its weights may be damaged, so try 'mach check' or "
                "download it again");
    return MACH_OK;
}

/* Keeps the prefilled prompt for the choices that follow. Without room for it, each will prefill its own. */
static mach_status keep_prompt(scheduler *s, const sequence *first, mach_err *err) {
    generation *g = first->generation;
    if (g->request.max_tokens == 1) return MACH_OK;
    mach_status status = block_table_fork(&s->kv, &g->prompt, &first->table, first->table.length, 0, err);
    return status == MACH_ERR_MEMORY ? MACH_OK : status;
}

static bool emit_tokens(scheduler *s, sequence *q, const sample_result *results, int count) {
    s->totals.generated_tokens += (uint64_t)count;
    for (int i = 0; i < count; i++) proposals_observe(&q->proposals, results[i].token);
    return sequence_emit_tokens(q, results, count);
}

static bool append_tokens(scheduler *s, sequence *q, const sample_result *results, int count) {
    if (emit_tokens(s, q, results, count)) return true;
    finish_sequence(s, q, NULL);
    return false;
}

/* Logits that are not finite may be the fault of a later, rejected draft token: a GPU's causal mask
 * multiplies by zero, which lets a NaN through. So the sequence is recomputed without speculation before it
 * may fail. */
static void process_verified_chunk(scheduler *s, const chunk *c) {
    sequence *q = c->sequence;
    const sample_result *results = s->batch.results + c->first_output;
    q->table.length += c->rows + c->accepted;
    if (results[c->accepted].token >= 0) {
        append_tokens(s, q, results, c->accepted + 1);
        return;
    }
    q->speculation_disabled = true;
    block_table_clear(&s->kv, &q->table);
    if (append_tokens(s, q, results, c->accepted)) preempt(s, q);
}

/* The step in flight has the sampled token for its row, unless that made it halt. If the reply does not go on
 * from that token after all, the row is discarded, and a recurrent state that it advanced is lost. But if the
 * reader has gone, the sequence takes the token and ends a step later, with a state that can be cached. */
static mach_status process_overtaken_chunk(scheduler *s, chunk *c, mach_err *err) {
    sequence *q = c->sequence;
    const sample_result *result = &s->batch.results[c->first_output];
    TRY(check_results(result, 1, err));
    q->table.length++;
    bool halted = span_halts(&s->batch.spans[c - s->batch.chunks], result->token);
    bool goes_on = emit_tokens(s, q, result, 1);
    if (goes_on && !halted && q->tokens[q->table.length] == result->token) return MACH_OK;

    s->changed = true;
    if (!halted && sequence_length(q) == q->table.length) {
        sequence_append(q, result->token);
        return MACH_OK;
    }
    c->discarded = true;
    if (!halted && !kv_cache_can_truncate(&s->kv)) block_table_clear(&s->kv, &q->table);
    if (!goes_on)
        finish_sequence(s, q, NULL);
    else if (q->table.length == 0)
        preempt(s, q);
    return MACH_OK;
}

static mach_status process_chunk(scheduler *s, chunk *c, mach_err *err) {
    if (s->in_flight) return process_overtaken_chunk(s, c, err);
    if (c->drafted) {
        process_verified_chunk(s, c);
        return MACH_OK;
    }
    sequence *q = c->sequence;
    const sample_result *scores = s->batch.results + c->first_output, *samples = scores + c->scores;
    TRY(check_results(scores, c->scores + c->samples, err));
    q->table.length += c->rows;
    if (c->scores && !sequence_emit_scores(q, scores, c->scores)) {
        end_generation(s, q->generation, NULL);
        return MACH_OK;
    }
    TRY(finish_chunk(s, q, err));
    if (c->samples && q->reply_count == 0)
        statistics_note_latency(&s->totals.first_token, q->generation->submitted);
    if (c->samples > 1) TRY(keep_prompt(s, q, err));
    for (int i = 0; i < c->samples; i++)
        if (append_tokens(s, &q[i], &samples[i], 1))
            set_state(s, &q[i], i == 0 ? SEQUENCE_DECODING : SEQUENCE_WAITING);
    if (c->samples > 1) release_unwanted_prompt(s, q->generation);
    return MACH_OK;
}

/* Whether the next step can be chained to the batch, which has yet to finish. It gets its pages here. */
static bool can_chain(scheduler *s) {
    const batch *b = &s->batch;
    if (b->step.rows > s->backend->max_chained_rows || s->changed ||
        (s->prefix_cache.disk && disk_save_is_due(s->prefix_cache.disk)) ||
        !planner_repeats(&s->planner, b, s->running.items, s->running.count))
        return false;
    for (int i = 0; i < b->step.span_count; i++) {
        sequence *q = s->scratch[i] = b->chunks[i].sequence;
        if (!kv_cache_can_truncate(&s->kv) && sequence_may_stop(q)) return false;
        if (block_table_grow(&s->kv, &q->table, sequence_length(q) + 1, 0, NULL) != MACH_OK) return false;
        q->proposals.max_count = reserve_draft_pages(s, q, 0);
    }
    return speculator_skip_round(&s->speculator, s->scratch, b->step.span_count);
}

static bool chain_next_step(scheduler *s) {
    if (!can_chain(s)) return false;
    batch_chain(&s->batch);
    vision_input_fill_step(s->vision, &s->batch);
    s->totals.chained_steps++;
    return decoder_forward(s->backend, &s->batch.step, (step_watch){0}, NULL) == MACH_OK;
}

/* Near the end of a reply or of its pages, the next block would depend on the tokens that are accepted. */
static bool chain_draft(scheduler *s) {
    const batch *b = &s->batch;
    if (!s->backend->chains_drafts) return false;
    for (int i = 0; i < b->step.span_count; i++) {
        sequence *q = s->scratch[i] = b->chunks[i].sequence;
        if (!b->chunks[i].drafted || q->proposals.chosen != PROPOSER_DRAFT ||
            reserve_draft_pages(s, q, b->spans[i].rows) < q->proposals.max_count)
            return false;
    }
    return speculator_chain_draft(&s->speculator, b, s->scratch);
}

static mach_status run_step(scheduler *s, mach_err *err) {
    batch *b = &s->batch;
    backend *device = s->backend;
    if (device->interruptible && batch_prefill_rows(b) > s->planner.token_budget) {
        TRY(step_canceller_run(&s->canceller, b, !s->waiting.count && has_free_slot(s), err));
    } else {
        if (!s->in_flight) {
            TRY(decoder_forward(device, &b->step, (step_watch){0}, err));
            decoder_sample(device, &b->step);
        }
        s->in_flight = chain_next_step(s);
        s->drafting = chain_draft(s);
        TRY(device->ops->finish(device, b->results, err));
    }
    TRY(batch_verify(b, device, err));
    return device->device.type->copies_weights ? MACH_OK : weights_guard_check(s->guard, err);
}

static void run_batch(scheduler *s) {
    batch *b = &s->batch;
    mach_err err;
    mach_status status = run_step(s, &err);
    if (status == MACH_ERR_CANCELLED) return;
    double seconds = platform_seconds() - s->step_start;
    s->step_start += seconds;
    planner_observe(&s->planner, b, seconds);
    if (status == MACH_OK && batch_prefill_rows(b) == 0)
        speculator_observe(&s->speculator, &b->step, seconds);
    statistics_note_step(&s->totals, b, seconds);

    if (status == MACH_ERR_DEVICE) s->fault = err;
    for (chunk *c = b->chunks; c < b->chunks + b->step.span_count; c++) {
        if (c->discarded) continue;
        if (c->sequence->state == SEQUENCE_FINISHED) continue; /* another of its request's choices failed */
        if (status != MACH_OK || process_chunk(s, c, &err) != MACH_OK)
            end_generation(s, c->sequence->generation, &err);
    }
    if (s->drafting && speculator_finish_draft(&s->speculator, s->step_start, &err) == MACH_ERR_DEVICE)
        s->fault = err;
    s->drafting = false;
    if (!s->in_flight) return;
    batch_resample(b);
    decoder_sample(s->backend, &b->step);
}

static void end_iteration(scheduler *s, bool busy) {
    if (s->in_flight) return;
    if (s->fault.status != MACH_OK) {
        fail_everything(s, s->fault);
        prefix_cache_discard(&s->prefix_cache);
    }
    if (s->prefix_cache.disk) disk_serve_saves(s->prefix_cache.disk, busy);
    drop_ended(s);
    radix_cache_trim(&s->prefix_cache.memory);
}

bool scheduler_step(scheduler *s) {
    s->changed = false;
    collect_loaded(s);
    grow_running(s);
    admit_waiting(s);
    bool encoded = encode_image(s);
    propose(s);
    s->step_start = platform_seconds(); /* before the grammars' token masks are made */
    planner_fill(&s->planner, &s->batch, s->running.items, s->running.count, s->scratch);
    vision_input_fill_step(s->vision, &s->batch);
    bool busy = s->batch.step.rows > 0 && s->fault.status == MACH_OK;
    if (busy) run_batch(s);
    end_iteration(s, busy);
    return busy || encoded;
}

void scheduler_continue(scheduler *s, bool drain) {
    s->changed |= drain;
    run_batch(s);
    end_iteration(s, true);
}

void scheduler_add(scheduler *s, generation *g) {
    sequence *first = g->sequences;
    for (int i = 0; i < g->request.choices; i++) g->sequences[i].arrival = s->arrivals++;
    s->unfinished += g->request.choices;
    s->totals.requests++;
    s->totals.prompt_tokens += (uint64_t)g->request.prompt_count;
    bool warms_cache = s->prefix_cache.memory.budget && request_is_cacheable(&g->request) &&
                       sequence_target_length(first) > 0;
    if (s->fault.status != MACH_OK)
        end_generation(s, g, &s->fault);
    else if (g->request.max_tokens == 0 && !warms_cache && !sequence_emit_scores(first, NULL, 0))
        end_generation(s, g, NULL);
    else
        set_state(s, first, SEQUENCE_WAITING);
}

static void sweep_list(scheduler *s, sequence_list *list) {
    for (int i = 0; i < list->count;) {
        generation *g = list->items[i]->generation;
        if (g->events.abandoned) {
            end_generation(s, g, NULL);
            i = MAX(0, i - MAX_CHOICES); /* earlier choices of it may have left the list too */
        } else {
            i++;
        }
    }
}

void scheduler_sweep(scheduler *s) {
    sweep_list(s, &s->running);
    sweep_list(s, &s->waiting);
}

engine_stats scheduler_statistics(const scheduler *s) {
    engine_stats stats = s->totals;
    stats.images_encoded = s->vision->encoded;
    stats.running = s->running.count;
    stats.waiting = s->unfinished - s->running.count;
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        stats.blocks_used[kind] = s->kv.pools[kind].pinned;
        stats.blocks_cached[kind] = kv_cache_unpinned(&s->kv, kind);
        stats.blocks_reserved[kind] = s->kv.pools[kind].reserved;
    }
    stats.cache = prefix_cache_statistics(&s->prefix_cache);
    return stats;
}

mach_status scheduler_open(scheduler *s, const scheduler_options *options, mach_err *err) {
    backend *b = options->backend;
    const memory_plan *plan = options->plan;
    *s = (scheduler){
        .backend = b,
        .slots = plan->streams,
        .vocab = options->vocab,
        .planner = planner_make(b),
        .vision = options->vision,
        .guard = options->guard,
    };
    prefix_cache_init(&s->prefix_cache, &s->kv, plan->cache_bytes);
    step_canceller_init(&s->canceller, &s->kv, options->has_arrivals);
    TRY(kv_cache_open(&s->kv, b, plan->blocks, err));
    TRY(speculator_open(&s->speculator, b, options->speculation, s->slots, err));
    return batch_open(&s->batch, b, s->slots, s->vocab, err);
}

void scheduler_close(scheduler *s) {
    fail_everything(s, (mach_err){MACH_ERR_CANCELLED, "the model is closing"});
    drop_ended(s);
    prefix_cache_close(&s->prefix_cache);
    batch_close(&s->batch);
    speculator_close(&s->speculator);
    kv_cache_close(&s->kv);
}
