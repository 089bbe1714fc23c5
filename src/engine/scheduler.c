/* A step: find pages for what is running, admit what is waiting, plan, run, and hand out the results.
 *
 * Admission is in order of arrival, and takes the blocks for the tokens that a sequence has, not for those it
 * may generate. When pages run out, the youngest sequence is paused: it gives up its blocks and keeps its
 * tokens. Prefilling them again restores the same bits, so nobody can tell. The oldest sequence always has
 * room to reach the end of the context, so everything finishes. */
#include "engine/scheduler.h"

#include "base/platform.h"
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
    if (state == SEQUENCE_PREFILLING || state == SEQUENCE_DECODING) return &s->running;
    return state == SEQUENCE_WAITING ? &s->waiting : NULL;
}

/* Every change of state goes through here. A sequence that stops running lets go of all that it holds. */
static void set_state(scheduler *s, sequence *q, sequence_state state) {
    sequence_list *from = list_for(s, q->state), *to = list_for(s, state);
    q->state = state;
    if (from == to) return;
    if (from) list_remove(from, q);
    if (to) list_insert(to, q);
    if (from == &s->running) {
        history_clear(&s->blocks, &q->history);
        penalties_close(&q->penalties);
    }
}

static void finish_sequence(scheduler *s, sequence *q, const mach_error *failure) {
    generation *g = q->generation;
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
    s->pauses++;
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

static void grow_running(scheduler *s) {
    for (int i = 0; i < s->running.count;) {
        sequence *q = s->running.items[i++];
        mach_error err;
        mach_status status = history_grow(&s->blocks, &q->history, sequence_goal(q), 0, &err);
        if (status == MACH_OK) continue;
        bool eased =
            status == MACH_ERR_MEMORY && (evict_prompt(s, NULL) || pause_stalled(s) || pause_youngest(s));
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

/* Leaves a page for each running sequence, or the newcomer would soon be paused again. */
static mach_status start_sequence(scheduler *s, sequence *q, mach_error *err) {
    generation *g = q->generation;
    int goal = sequence_goal(q), spare = s->running.count;
    TRY(g->prompt.length ? history_fork(&s->blocks, &q->history, &g->prompt, goal, spare, err)
                         : history_grow(&s->blocks, &q->history, goal, spare, err));
    mach_status status = penalties_open(&q->penalties, &g->request, q->reply, q->reply_count, s->vocab, err);
    if (status != MACH_OK) {
        history_clear(&s->blocks, &q->history);
        return status;
    }
    set_state(s, q,
              q->reply_count && q->history.length == goal - 1 ? SEQUENCE_DECODING : SEQUENCE_PREFILLING);
    release_unwanted_prompt(s, g);
    return MACH_OK;
}

static sequence *next_waiting(const scheduler *s) {
    for (int i = 0; i < s->waiting.count; i++)
        if (!s->waiting.items[i]->generation->events.stalled) return s->waiting.items[i];
    return NULL;
}

static void admit_waiting(scheduler *s) {
    for (sequence *q; (q = next_waiting(s));) {
        if (!has_free_stream(s)) {
            if (!pause_stalled(s)) return;
            continue;
        }
        mach_error err;
        mach_status status = start_sequence(s, q, &err);
        if (status == MACH_OK) continue;
        if (status == MACH_ERR_MEMORY) {
            if (evict_prompt(s, q->generation) || pause_stalled(s)) continue;
            if (s->running.count) return;
            if (evict_prompt(s, NULL)) continue;
        }
        end_generation(s, q->generation, &err);
    }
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

static mach_status accept_chunk(scheduler *s, const chunk *c, mach_error *err) {
    sequence *q = c->sequence;
    const sample_result *scores = s->batch.results + c->first_output, *draws = scores + c->scores;
    TRY(check_results(scores, c->scores + c->draws, err));
    q->history.length += c->rows;
    if (c->scores && !sequence_accept_scores(q, scores, c->scores)) {
        end_generation(s, q->generation, NULL);
        return MACH_OK;
    }
    if (c->draws > 1) TRY(keep_prompt(s, q, err));
    for (int i = 0; i < c->draws; i++) {
        if (sequence_accept_token(&q[i], &draws[i]))
            set_state(s, &q[i], i == 0 ? SEQUENCE_DECODING : SEQUENCE_WAITING);
        else
            finish_sequence(s, &q[i], NULL);
    }
    if (c->draws > 1) release_unwanted_prompt(s, q->generation);
    return MACH_OK;
}

static void run_batch(scheduler *s) {
    batch *b = &s->batch;
    mach_error err;
    double start = platform_seconds();
    mach_status status = decoder_step(s->backend, &b->step, b->results, &err);
    planner_observe(&s->planner, &b->step, platform_seconds() - start);
    s->steps++;
    s->rows += (uint64_t)b->step.rows;

    for (const chunk *c = b->chunks; c < b->chunks + b->step.span_count; c++) {
        if (c->sequence->state == SEQUENCE_FINISHED) continue; /* with a choice that failed */
        if (status != MACH_OK || accept_chunk(s, c, &err) != MACH_OK)
            end_generation(s, c->sequence->generation, &err);
    }
}

bool scheduler_step(scheduler *s) {
    grow_running(s);
    admit_waiting(s);
    planner_fill(&s->planner, &s->batch, s->running.items, s->running.count, s->scratch);
    bool busy = s->batch.step.rows > 0 && s->fault.status == MACH_OK;
    if (busy) run_batch(s);
    if (s->fault.status != MACH_OK) fail_everything(s, s->fault);
    drop_ended(s);
    return busy;
}

void scheduler_add(scheduler *s, generation *g) {
    sequence *first = g->sequences;
    for (int i = 0; i < g->request.choices; i++) g->sequences[i].arrival = s->arrivals++;
    s->unfinished += g->request.choices;
    if (s->fault.status != MACH_OK)
        end_generation(s, g, &s->fault);
    else if (g->request.max_tokens == 0 && !sequence_accept_scores(first, NULL, 0))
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
    return (engine_stats){
        .running = s->running.count,
        .waiting = s->unfinished - s->running.count,
        .blocks_used = {block_store_used(&s->blocks, BLOCK_PAGE), block_store_used(&s->blocks, BLOCK_STATE)},
        .steps = s->steps,
        .rows = s->rows,
        .pauses = s->pauses,
    };
}

mach_status scheduler_open(scheduler *s, backend *b, const capacity *c, int vocab, mach_error *err) {
    s->backend = b;
    s->streams = c->streams;
    s->vocab = vocab;
    s->planner = planner_make(b);
    TRY(block_store_open(&s->blocks, b, c->blocks, err));
    return batch_open(&s->batch, b->max_rows, c->streams, vocab, err);
}

void scheduler_close(scheduler *s) {
    fail_everything(s, (mach_error){MACH_ERR_CANCELLED, "the model is closing"});
    drop_ended(s);
    batch_close(&s->batch);
    block_store_close(&s->blocks);
}
