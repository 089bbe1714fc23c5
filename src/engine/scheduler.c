/* A step: find pages for what is running, admit what is waiting, encode, guess, plan, run, and hand out the
 * results.
 *
 * Admission is in order of arrival, and takes the blocks for the tokens that a sequence has, not for those it
 * may generate. When blocks run out, the cache gives way first. Then the youngest sequence is paused: it
 * gives up its blocks and keeps its tokens. Prefilling them again restores the same bits, so nobody can tell.
 * The oldest sequence always has room to reach the end of the context, so everything finishes. */
#include "engine/scheduler.h"

#include "base/platform.h"
#include "engine/statistics.h"
#include "model/decoder.h"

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
        reuse_leave(&s->reuse, q);
        penalties_close(&q->penalties);
        guesses_close(&q->guesses);
    }
    q->state = state;
    if (from == to) return;
    if (from) list_remove(from, q);
    if (to) list_insert(to, q);
}

static void finish_sequence(scheduler *s, sequence *q, const mach_error *failure) {
    generation *g = q->generation;
    if (failure) history_clear(&s->blocks, &q->history); /* what a failed step left must not be cached */
    set_state(s, q, SEQUENCE_FINISHED);
    s->unfinished--;
    if (--g->unfinished > 0) return;
    history_clear(&s->blocks, &g->prompt);
    channel_end(&g->events, failure);
    g->next = s->ended;
    s->ended = g;
}

/* Finishes every choice that is left. `failure` is NULL if the reader knows why. */
static void end_generation(scheduler *s, generation *g, const mach_error *failure) {
    if (failure && failure->status == MACH_ERR_DEVICE) s->fault = *failure;
    for (sequence *q = g->sequences; q < g->sequences + g->request.choices; q++)
        if (q->state != SEQUENCE_FINISHED) finish_sequence(s, q, failure);
}

static void fail_everything(scheduler *s, mach_error failure) {
    while (s->running.count) end_generation(s, s->running.items[0]->generation, &failure);
    while (s->waiting.count) end_generation(s, s->waiting.items[0]->generation, &failure);
}

static void drop_ended(scheduler *s) {
    while (s->ended) {
        generation *g = s->ended;
        s->ended = g->next;
        generation_drop(g);
    }
}

/* Making room. Each returns whether it found anything to give up. */

static bool pause_sequence(scheduler *s, sequence *q) {
    set_state(s, q, SEQUENCE_WAITING);
    s->totals.pauses++;
    return true;
}

static bool pause_stalled(scheduler *s) {
    for (int i = s->running.count - 1; i >= 0; i--)
        if (s->running.items[i]->generation->events.stalled) return pause_sequence(s, s->running.items[i]);
    return false;
}

static bool pause_youngest(scheduler *s) {
    return s->running.count > 1 && pause_sequence(s, s->running.items[s->running.count - 1]);
}

static bool evict_prompt(scheduler *s, const generation *spared) {
    for (int i = s->waiting.count - 1; i >= 0; i--) {
        generation *g = s->waiting.items[i]->generation;
        if (g == spared || g->prompt.length == 0) continue;
        history_clear(&s->blocks, &g->prompt);
        return true;
    }
    return false;
}

/* Gives up what can be had again without pausing anybody. */
static bool evict(scheduler *s, const generation *g, const snapshot *spared) {
    return cache_make_room(&s->reuse.cache, spared) || (s->reuse.disk && disk_drop_saves(s->reuse.disk)) ||
           evict_prompt(s, g);
}

static void grow_running(scheduler *s) {
    for (int i = 0; i < s->running.count;) {
        sequence *q = s->running.items[i++];
        mach_error err;
        mach_status status = history_grow(&s->blocks, &q->history, sequence_goal(q), 0, &err);
        if (status == MACH_OK) continue;
        bool eased =
            status == MACH_ERR_MEMORY && (evict(s, NULL, NULL) || pause_stalled(s) || pause_youngest(s));
        if (!eased) end_generation(s, q->generation, &err);
        i = 0;
    }
}

/* Admission. */

static void release_unwanted_prompt(scheduler *s, generation *g) {
    for (int i = 0; i < g->request.choices; i++)
        if (g->sequences[i].state == SEQUENCE_WAITING) return;
    history_clear(&s->blocks, &g->prompt);
}

/* Choices that follow a running prefill have their streams set aside. */
static bool has_free_stream(const scheduler *s) {
    int taken = 0;
    for (int i = 0; i < s->running.count; i++) taken += sequence_choices(s->running.items[i]);
    return taken < s->streams;
}

/* Moves on a sequence whose history is in place or has just grown. */
static mach_status go_on(scheduler *s, sequence *q, mach_error *err) {
    TRY(reuse_advance(&s->reuse, q, err));
    const engine_request *r = &q->generation->request;
    if (r->max_tokens == 0 && !r->score_prompt && q->history.length == sequence_goal(q)) {
        sequence_accept_scores(q, NULL, 0);
        end_generation(s, q->generation, NULL);
    }
    return MACH_OK;
}

/* Leaves a page for each running sequence, or the newcomer would soon be paused again. */
static mach_status start_sequence(scheduler *s, sequence *q, const origin *from, mach_error *err) {
    generation *g = q->generation;
    TRY(reuse_start(&s->reuse, q, from, s->running.count, err));
    bool caught_up = q->reply_count && q->history.length == sequence_goal(q) - 1;
    set_state(s, q, from->stored ? SEQUENCE_LOADING : caught_up ? SEQUENCE_DECODING : SEQUENCE_PREFILLING);
    release_unwanted_prompt(s, g);

    mach_status status = penalties_open(&q->penalties, &g->request, q->tokens + g->request.prompt_count,
                                        q->reply_count, s->vocab, err);
    if (status == MACH_OK) status = speculator_admit(&s->speculator, q, err);
    if (status == MACH_OK && !from->stored) status = go_on(s, q, err);
    if (status != MACH_OK) end_generation(s, g, err);
    return MACH_OK;
}

typedef enum { ADMISSION_AGAIN, ADMISSION_PASSED_OVER, ADMISSION_BLOCKED } admission;

/* ADMISSION_AGAIN means that something has changed, be it that the sequence started or that room was made. */
static admission admit(scheduler *s, sequence *q) {
    generation *g = q->generation;
    if (g->events.stalled) return ADMISSION_PASSED_OVER;
    if (!has_free_stream(s)) return pause_stalled(s) ? ADMISSION_AGAIN : ADMISSION_BLOCKED;
    origin from = reuse_find(&s->reuse, q);
    if (reuse_follow(&s->reuse, q, &from, s->running.items, s->running.count)) return ADMISSION_PASSED_OVER;

    mach_error err;
    mach_status status = start_sequence(s, q, &from, &err);
    if (status == MACH_ERR_MEMORY) {
        if (evict(s, g, from.match.snapshot) || pause_stalled(s)) return ADMISSION_AGAIN;
        if (s->running.count) return ADMISSION_BLOCKED;
        if (evict(s, NULL, NULL)) return ADMISSION_AGAIN;
    }
    if (status != MACH_OK) end_generation(s, g, &err);
    return ADMISSION_AGAIN;
}

static void admit_waiting(scheduler *s) {
    for (int i = 0; i < s->waiting.count;) {
        admission outcome = admit(s, s->waiting.items[i]);
        if (outcome == ADMISSION_BLOCKED) return;
        i += outcome == ADMISSION_PASSED_OVER;
    }
}

static void collect_loaded(scheduler *s) {
    for (sequence *q; (q = reuse_poll(&s->reuse));) {
        mach_error err;
        set_state(s, q, q->history.length ? SEQUENCE_PREFILLING : SEQUENCE_WAITING);
        if (q->history.length && go_on(s, q, &err) != MACH_OK) end_generation(s, q->generation, &err);
    }
}

/* The tower gets half of the time that a stream may wait for a token. Returns whether there was anything to
 * do. */
static bool encode_picture(scheduler *s) {
    sequence *q = sight_choose(&s->sight, s->running.items, s->running.count);
    mach_error err;
    if (q && sight_encode(&s->sight, q, s->planner.gap / 2, &err) != MACH_OK)
        end_generation(s, q->generation, &err);
    return q != NULL;
}

/* Guessing. */

/* The cache gives way to guesses, as it would to the same tokens a few steps later. Nothing else does. */
static int make_room_for_guesses(scheduler *s, sequence *q) {
    int length = sequence_length(q),
        room = MIN(speculator_room(&s->speculator, q), s->planner.horizon - length);
    while (history_grow(&s->blocks, &q->history, length + room, 0, NULL) == MACH_ERR_MEMORY)
        if (!cache_make_room(&s->reuse.cache, NULL)) break;
    return MIN(room, q->history.page_count * PAGE_TOKENS - length);
}

/* Unless the device is lost, the step can do without a draft that failed. */
static void guess(scheduler *s) {
    int count = 0;
    for (int i = 0; i < s->running.count; i++) {
        sequence *q = s->running.items[i];
        q->guesses.count = 0;
        if (!planner_decodes(&s->planner, q)) continue;
        q->guesses.room = make_room_for_guesses(s, q);
        s->scratch[count++] = q;
    }
    mach_error err;
    if (speculator_guess(&s->speculator, s->scratch, count, &err) == MACH_ERR_DEVICE) s->fault = err;
    if (!s->speculator.drafter.step.rows) return;
    s->totals.draft_passes++;
    s->totals.decode.seconds += s->speculator.draft_seconds;
}

/* Results. */

static mach_status check_results(const sample_result *results, int count, mach_error *err) {
    for (int i = 0; i < count; i++)
        if (results[i].token < 0)
            return FAIL(
                err, MACH_ERR_FORMAT,
                "the model's logits are not finite; its weights may be damaged, so try 'mach check' or "
                "download it again");
    return MACH_OK;
}

/* Keeps the prefilled prompt for the choices that follow. Without room for it, each will prefill its own. */
static mach_status keep_prompt(scheduler *s, const sequence *first, mach_error *err) {
    generation *g = first->generation;
    if (g->request.max_tokens == 1) return MACH_OK;
    mach_status status = history_fork(&s->blocks, &g->prompt, &first->history, first->history.length, 0, err);
    return status == MACH_ERR_MEMORY ? MACH_OK : status;
}

static bool accept_tokens(scheduler *s, sequence *q, const sample_result *results, int count) {
    s->totals.generated_tokens += (uint64_t)count;
    for (int i = 0; i < count; i++) guesses_judge(&q->guesses, results[i].token);
    if (sequence_accept_tokens(q, results, count)) return true;
    finish_sequence(s, q, NULL);
    return false;
}

/* Logits that are not finite may be the fault of a later guess, since a GPU masks it by a weight of zero,
 * which lets a NaN through. So the sequence is computed again without guesses before it may fail. */
static void accept_trial(scheduler *s, const chunk *c) {
    sequence *q = c->sequence;
    const sample_result *results = s->batch.results + c->first_output;
    q->history.length += c->rows + c->right;
    if (results[c->right].token >= 0) {
        accept_tokens(s, q, results, c->right + 1);
        return;
    }
    q->shuns_guesses = true;
    history_clear(&s->blocks, &q->history);
    if (accept_tokens(s, q, results, c->right)) pause_sequence(s, q);
}

static mach_status accept_chunk(scheduler *s, const chunk *c, mach_error *err) {
    if (c->guesses) {
        accept_trial(s, c);
        return MACH_OK;
    }
    sequence *q = c->sequence;
    const sample_result *scores = s->batch.results + c->first_output, *draws = scores + c->scores;
    TRY(check_results(scores, c->scores + c->draws, err));
    q->history.length += c->rows;
    if (c->scores && !sequence_accept_scores(q, scores, c->scores)) {
        end_generation(s, q->generation, NULL);
        return MACH_OK;
    }
    TRY(go_on(s, q, err));
    if (c->draws && q->reply_count == 0)
        statistics_note_wait(&s->totals.first_token, q->generation->submitted);
    if (c->draws > 1) TRY(keep_prompt(s, q, err));
    for (int i = 0; i < c->draws; i++)
        if (accept_tokens(s, &q[i], &draws[i], 1))
            set_state(s, &q[i], i == 0 ? SEQUENCE_DECODING : SEQUENCE_WAITING);
    if (c->draws > 1) release_unwanted_prompt(s, q->generation);
    return MACH_OK;
}

static mach_status run_step(scheduler *s, mach_error *err) {
    batch *b = &s->batch;
    if (s->backend->interruptible && batch_prefill_rows(b) > s->planner.pace)
        TRY(recall_run(&s->recall, b, !s->waiting.count && has_free_stream(s), err));
    else
        TRY(decoder_step(s->backend, &b->step, b->results, err));
    return batch_verify(b, s->backend, err);
}

/* Its time counts from `start`, before the masks were made. */
static void run_batch(scheduler *s, double start) {
    batch *b = &s->batch;
    mach_error err;
    mach_status status = run_step(s, &err);
    if (status == MACH_ERR_CANCELLED) return;
    double seconds = platform_seconds() - start;
    planner_observe(&s->planner, b, seconds);
    if (status == MACH_OK && batch_prefill_rows(b) == 0)
        speculator_observe(&s->speculator, &b->step, seconds);
    statistics_note_step(&s->totals, b, seconds);

    for (const chunk *c = b->chunks; c < b->chunks + b->step.span_count; c++) {
        if (c->sequence->state == SEQUENCE_FINISHED) continue; /* with a choice that failed */
        if (status != MACH_OK || accept_chunk(s, c, &err) != MACH_OK)
            end_generation(s, c->sequence->generation, &err);
    }
}

bool scheduler_step(scheduler *s) {
    collect_loaded(s);
    grow_running(s);
    admit_waiting(s);
    bool encoded = encode_picture(s);
    guess(s);
    double start = platform_seconds();
    planner_fill(&s->planner, &s->batch, s->running.items, s->running.count, s->scratch);
    sight_show(&s->sight, &s->batch);
    bool busy = s->batch.step.rows > 0 && s->fault.status == MACH_OK;
    if (busy) run_batch(s, start);
    if (s->fault.status != MACH_OK) fail_everything(s, s->fault);
    drop_ended(s);
    cache_trim(&s->reuse.cache);
    return busy || encoded;
}

void scheduler_add(scheduler *s, generation *g) {
    sequence *first = g->sequences;
    for (int i = 0; i < g->request.choices; i++) g->sequences[i].arrival = s->arrivals++;
    s->unfinished += g->request.choices;
    s->totals.requests++;
    s->totals.prompt_tokens += (uint64_t)g->request.prompt_count;
    bool warms = s->reuse.cache.budget && !g->request.score_prompt && sequence_goal(first) > 0;
    if (s->fault.status != MACH_OK)
        end_generation(s, g, &s->fault);
    else if (g->request.max_tokens == 0 && !warms && !sequence_accept_scores(first, NULL, 0))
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
    stats.pictures_encoded = s->sight.encoded;
    stats.running = s->running.count;
    stats.waiting = s->unfinished - s->running.count;
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        stats.blocks_used[kind] = s->blocks.pools[kind].pinned;
        stats.blocks_cached[kind] = block_store_unpinned(&s->blocks, kind);
        stats.blocks_reserved[kind] = s->blocks.pools[kind].reserved;
    }
    stats.cache = reuse_statistics(&s->reuse);
    return stats;
}

mach_status scheduler_open(scheduler *s, backend *b, const capacity *c,
                           const speculation_options *speculation, int vocab, mach_error *err) {
    s->backend = b;
    s->streams = c->streams;
    s->vocab = vocab;
    s->planner = planner_make(b);
    s->recall.blocks = s->reuse.cache.blocks = &s->blocks;
    s->reuse.cache.budget = c->cache_bytes;
    TRY(block_store_open(&s->blocks, b, c->blocks, err));
    TRY(speculator_open(&s->speculator, b, speculation, c->streams, err));
    return batch_open(&s->batch, b, c->streams, vocab, err);
}

void scheduler_close(scheduler *s) {
    fail_everything(s, (mach_error){MACH_ERR_CANCELLED, "the model is closing"});
    drop_ended(s);
    reuse_close(&s->reuse);
    sight_close(&s->sight);
    batch_close(&s->batch);
    speculator_close(&s->speculator);
    block_store_close(&s->blocks);
}
