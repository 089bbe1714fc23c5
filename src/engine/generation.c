/* Checks and copies a request, and turns its results into events. */
#include "engine/generation.h"

#include <limits.h>
#include <stdlib.h>

#include "base/platform.h"

#define REFUSE(...) FAIL(err, MACH_ERR_ARGUMENT, __VA_ARGS__)

static bool is_share(float x) {
    return x >= 0 && x <= 1;
}

static mach_status sampling_check(const sampling_params *p, mach_error *err) {
    if (!isfinite(p->temperature) || p->temperature < 0) return REFUSE("temperature must be 0 or more");
    if (p->top_k < 0) return REFUSE("top_k must be 0 or more");
    if (!is_share(p->top_p)) return REFUSE("top_p must be from 0 to 1");
    if (!is_share(p->min_p)) return REFUSE("min_p must be from 0 to 1");
    if (!isfinite(p->repetition_penalty) || p->repetition_penalty <= 0)
        return REFUSE("repetition_penalty must be more than 0");
    if (!isfinite(p->presence_penalty)) return REFUSE("presence_penalty must be finite");
    if (!isfinite(p->frequency_penalty)) return REFUSE("frequency_penalty must be finite");
    return MACH_OK;
}

static mach_status pictures_check(const engine_request *r, mach_error *err) {
    for (int i = 0, end = 0; i < r->picture_count; i++) {
        const placed_picture *p = &r->pictures[i];
        if (p->position < end || p->position >= r->prompt_count - picture_tokens(p->picture))
            return REFUSE("the pictures must ascend within the prompt");
        end = picture_end(p);
    }
    return MACH_OK;
}

static mach_status request_check(const engine_request *r, int context, int vocab, mach_error *err) {
    if (r->prompt_count < 1) return REFUSE("the prompt is empty");
    if (r->max_tokens < 0) return REFUSE("max_tokens must be 0 or more");
    if (r->choices < 1 || r->choices > MAX_CHOICES) return REFUSE("n must be from 1 to %d", MAX_CHOICES);
    if (r->logprobs < -1 || r->logprobs > MAX_TOP_LOGPROBS)
        return REFUSE("logprobs must be from 0 to %d", MAX_TOP_LOGPROBS);
    if (r->bias_count < 0 || r->end_count < 0 || r->boundary_count < 0)
        return REFUSE("a list has a negative length");
    for (int i = 0, last = 0; i < r->boundary_count; last = r->boundaries[i++].position)
        if (r->boundaries[i].position < last || r->boundaries[i].position > r->prompt_count)
            return REFUSE("the boundaries must ascend within the prompt");
    TRY(pictures_check(r, err));
    TRY(sampling_check(&r->sampling, err));
    for (const token_bias *b = r->biases; b && b < r->biases + r->bias_count; b++) {
        if (b->token < 0 || b->token >= vocab)
            return REFUSE("logit_bias names token %d, but ids run from 0 to %d", b->token, vocab - 1);
        if (!isfinite(b->bias)) return REFUSE("logit_bias for token %d must be finite", b->token);
    }
    if (r->prompt_count > context - (r->max_tokens > 0))
        return FAIL(err, MACH_ERR_CONTEXT,
                    "the prompt has %d tokens, but the context holds %d with the reply; shorten it or raise "
                    "--context",
                    r->prompt_count, context);
    for (int i = 0; i < r->prompt_count; i++)
        if (r->prompt[i] < 0 || r->prompt[i] >= vocab)
            return REFUSE("the prompt holds token %d, but ids run from 0 to %d", r->prompt[i], vocab - 1);
    return MACH_OK;
}

/* Allocations for a generation, with one check for all of them. */
typedef struct allocator {
    arena *storage;
    bool failed;
} allocator;

static void *allocate(allocator *a, const void *contents /* or NULL */, int count, size_t size) {
    if (count == 0) return NULL;
    void *items = arena_alloc(a->storage, (size_t)count, size);
    a->failed |= !items;
    return items && contents ? memcpy(items, contents, (size_t)count * size) : items;
}

static void request_copy(engine_request *r, const engine_request *from, int context, int vocab,
                         allocator *a) {
    *r = *from;
    r->max_tokens = MIN(r->max_tokens, context - r->prompt_count);
    r->boundaries = allocate(a, r->boundaries, r->boundary_count, sizeof *r->boundaries);
    r->pictures = allocate(a, r->pictures, r->picture_count, sizeof *r->pictures);
    if (!r->pictures) r->picture_count = 0;
    for (int i = 0; i < r->picture_count; i++) picture_hold(r->pictures[i].picture);
    r->biases = allocate(a, r->biases, r->bias_count, sizeof *r->biases);
    r->end_tokens = allocate(a, r->end_tokens, r->end_count, sizeof *r->end_tokens);
    r->controllers = allocate(a, r->controllers, r->controllers ? r->choices : 0, sizeof *r->controllers);
    if (r->sampling.top_k >= vocab) r->sampling.top_k = 0;
    if (r->sampling.top_p == 0) r->sampling.temperature = 0; /* both keep only the likeliest token */
}

/* A stalled request joins no further step, so it overshoots by one step's events at most. */
static int most_unread_events(const engine_request *r) {
    int64_t all = (r->score_prompt ? r->prompt_count : 0) + r->choices * ((int64_t)r->max_tokens + 1);
    return (int)MIN(all, MAX_UNREAD_EVENTS + SCORED_ROWS + (MAX_TRIAL + 1) * r->choices);
}

static void spell_prompt(const engine_request *r, int32_t *tokens) {
    memcpy(tokens, r->prompt, (size_t)r->prompt_count * sizeof *tokens);
    for (int i = 0; i < r->picture_count; i++)
        picture_spell(r->pictures[i].picture, tokens + r->pictures[i].position);
}

mach_status generation_open(const engine_request *request, int context, int vocab, generation **out,
                            mach_error *err) {
    TRY(request_check(request, context, vocab, err));
    generation *g = calloc(1, sizeof *g);
    if (!g) return FAIL_MEMORY(err);
    allocator a = {.storage = &g->storage};
    const engine_request *r = &g->request;
    request_copy(&g->request, request, context, vocab, &a);

    int pages = pages_for(r->prompt_count + r->max_tokens), events = most_unread_events(r);
    channel_init(&g->events, allocate(&a, NULL, events, sizeof(engine_event)), events);
    g->unfinished = r->choices;
    g->submitted = platform_seconds();
    g->diverged_at = -1;
    g->unscored = r->score_prompt && r->prompt_count > 1 ? 0 : INT_MAX;
    g->prompt.pages = allocate(&a, NULL, pages, sizeof(int32_t));
    g->sequences = allocate(&a, NULL, r->choices, sizeof *g->sequences);
    for (int i = 0; i < r->choices && !a.failed; i++) {
        g->sequences[i] = (sequence){
            .generation = g,
            .choice = i,
            .state = SEQUENCE_FOLLOWING,
            .tokens = allocate(&a, NULL, r->prompt_count + r->max_tokens, sizeof(int32_t)),
            .history.pages = allocate(&a, NULL, pages, sizeof(int32_t)),
        };
    }
    atomic_init(&g->owners, 2);
    if (a.failed) {
        generation_free(g);
        return FAIL_MEMORY(err);
    }
    for (int i = 0; i < r->choices; i++) spell_prompt(request, g->sequences[i].tokens);
    g->request.prompt = g->sequences[0].tokens;
    *out = g;
    return MACH_OK;
}

void generation_free(generation *g) {
    for (int i = 0; i < g->request.picture_count; i++) picture_drop(g->request.pictures[i].picture);
    channel_destroy(&g->events);
    arena_free(&g->storage);
    free(g);
}

void generation_drop(generation *g) {
    if (atomic_fetch_sub(&g->owners, 1) == 1) generation_free(g);
}

static const uint32_t *copy_mask(const controller *c, mask_list *copies) {
    const uint32_t *allowed = c->mask ? c->mask(c->self) : NULL;
    if (!allowed) return NULL;
    return memcpy(copies->words + copies->count++ * copies->mask_words, allowed,
                  copies->mask_words * sizeof *allowed);
}

/* A controller runs inside the channel, so that its owner cannot leave meanwhile. */
int sequence_look_ahead(const sequence *q, int count, mask_list *copies, const uint32_t **masks) {
    const controller *c = sequence_controller(q);
    const int32_t *ahead = q->tokens + sequence_length(q);
    for (int i = count - 1; i >= 0; i--)
        if (is_among(ahead[i], q->generation->request.end_tokens, q->generation->request.end_count))
            count = i;
    for (int i = 0; i <= count; i++) masks[i] = NULL;
    if (!c) return count;
    if (!channel_begin(&q->generation->events)) return 0;

    bool moves = count && c->advance;
    if (moves) c->mark(c->self);
    int passed = 0;
    for (;; passed++) {
        masks[passed] = copy_mask(c, copies);
        if (passed == count || (masks[passed] && !sampling_allows(masks[passed], ahead[passed]))) break;
        if (moves && !c->advance(c->self, ahead[passed])) break;
    }
    if (moves) c->rewind(c->self);
    channel_commit(&q->generation->events);
    return passed;
}

int sequence_foretell(const sequence *q, int32_t *tokens, int most) {
    const controller *c = sequence_controller(q);
    if (!c || !c->foretell || !channel_begin(&q->generation->events)) return 0;
    int count = c->foretell(c->self, tokens, most);
    channel_commit(&q->generation->events);
    return count;
}

/* Inside the channel. */
static bool accept_token(sequence *q, const sample_result *result) {
    const engine_request *r = &q->generation->request;
    channel *events = &q->generation->events;
    q->tokens[r->prompt_count + q->reply_count++] = result->token;
    penalties_add(&q->penalties, result->token);

    const controller *c = sequence_controller(q);
    bool stopped = c && c->advance && !c->advance(c->self, result->token);
    bool ended = is_among(result->token, r->end_tokens, r->end_count);
    bool last = ended || stopped || q->reply_count == r->max_tokens;
    channel_put(events, &(engine_event){.kind = EVENT_TOKEN, .choice = q->choice, .sample = *result});
    if (last) {
        finish_reason reason = ended ? FINISH_END_TOKEN : stopped ? FINISH_CONTROLLER : FINISH_LENGTH;
        channel_put(events, &(engine_event){.kind = EVENT_FINISH, .choice = q->choice, .reason = reason});
    }
    return !last;
}

bool sequence_accept_tokens(sequence *q, const sample_result *results, int count) {
    if (!channel_begin(&q->generation->events)) return false;
    bool goes_on = true;
    for (int i = 0; i < count && goes_on; i++) goes_on = accept_token(q, &results[i]);
    channel_commit(&q->generation->events);
    return goes_on;
}

bool sequence_accept_scores(sequence *q, const sample_result *results, int count) {
    generation *g = q->generation;
    if (count)
        g->unscored = g->unscored + count < g->request.prompt_count - 1 ? g->unscored + count : INT_MAX;
    bool last = g->unscored == INT_MAX && g->request.max_tokens == 0;

    if (!channel_begin(&g->events)) return false;
    for (int i = 0; i < count; i++)
        channel_put(&g->events, &(engine_event){.kind = EVENT_PROMPT_TOKEN, .sample = results[i]});
    for (int i = 0; last && i < g->request.choices; i++)
        channel_put(&g->events, &(engine_event){.kind = EVENT_FINISH, .choice = i, .reason = FINISH_LENGTH});
    channel_commit(&g->events);
    return !last;
}
