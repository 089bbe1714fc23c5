/* Checks and copies a request, and turns its results into events. */
#include "engine/generation.h"

#include <limits.h>
#include <stdlib.h>

#include "base/platform.h"

#define REFUSE(...) FAIL(err, MACH_ERR_ARGUMENT, __VA_ARGS__)

static const double SLOW_MASK_SECONDS = 0.005;
enum { REST_FACTOR = 9 }; /* so slow masks take a tenth of the time while others wait */

static bool is_probability(float x) {
    return x >= 0 && x <= 1;
}

static mach_status sampling_check(const sampling_params *p, mach_err *err) {
    if (!isfinite(p->temperature) || p->temperature < 0) return REFUSE("temperature must be 0 or more");
    if (p->top_k < 0) return REFUSE("top_k must be 0 or more");
    if (!is_probability(p->top_p)) return REFUSE("top_p must be from 0 to 1");
    if (!is_probability(p->min_p)) return REFUSE("min_p must be from 0 to 1");
    if (!isfinite(p->repetition_penalty) || p->repetition_penalty <= 0)
        return REFUSE("repetition_penalty must be more than 0");
    if (!isfinite(p->presence_penalty)) return REFUSE("presence_penalty must be finite");
    if (!isfinite(p->frequency_penalty)) return REFUSE("frequency_penalty must be finite");
    return MACH_OK;
}

static mach_status dry_check(const window_penalties *w, mach_err *err) {
    bool valid = w->dry_multiplier > 0 && w->dry_multiplier <= 100 && w->dry_base >= 1 &&
                 w->dry_base <= 100 && w->dry_allowed_length >= 1;
    return valid || w->dry_multiplier == 0 ? MACH_OK : REFUSE("a setting of DRY is out of its range");
}

static mach_status images_check(const engine_request *r, mach_err *err) {
    for (int i = 0, end = 0; i < r->image_count; i++) {
        const image_placeholder *p = &r->images[i];
        if (p->position < end || p->position >= r->prompt_count - input_image_tokens(p->image))
            return REFUSE("the images must ascend within the prompt");
        end = image_placeholder_end(p);
    }
    return MACH_OK;
}

static mach_status request_check(const engine_request *r, int context, int vocab, mach_err *err) {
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
    TRY(images_check(r, err));
    TRY(sampling_check(&r->sampling, err));
    TRY(dry_check(&r->windows, err));
    for (const token_bias *b = r->biases; b && b < r->biases + r->bias_count; b++) {
        if (b->token < 0 || b->token >= vocab)
            return REFUSE("logit_bias names token %d, but ids run from 0 to %d", b->token, vocab - 1);
        if (!isfinite(b->bias)) return REFUSE("logit_bias for token %d must be finite", b->token);
    }
    if (r->prompt_count > context - (r->max_tokens > 0))
        return FAIL(err, MACH_ERR_CONTEXT,
                    "the prompt has %d tokens, but the context holds %d with the reply; shorten it or raise "
                    "the context",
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
    r->images = allocate(a, r->images, r->image_count, sizeof *r->images);
    if (!r->images) r->image_count = 0;
    for (int i = 0; i < r->image_count; i++) input_image_ref(r->images[i].image);
    r->biases = allocate(a, r->biases, r->bias_count, sizeof *r->biases);
    r->end_tokens = allocate(a, r->end_tokens, r->end_count, sizeof *r->end_tokens);
    r->controllers = allocate(a, r->controllers, r->controllers ? r->choices : 0, sizeof *r->controllers);
    if (r->sampling.top_k >= vocab) r->sampling.top_k = 0;
    if (r->sampling.top_p == 0) r->sampling.temperature = 0; /* both keep only the likeliest token */
}

/* A stalled request joins no further step, so it overshoots by one step's events at most, or by a token more
 * if another is chained to that. */
static int max_unread_events(const engine_request *r) {
    int64_t all = (r->score_prompt ? r->prompt_count : 0) + r->choices * ((int64_t)r->max_tokens + 1);
    return (int)MIN(all, MAX_UNREAD_EVENTS + MAX_SCORED_ROWS + (MAX_VERIFY_SPAN + 1) * r->choices);
}

/* Under one salt a position's keys differ just as its tokens do. Under two, or one and none, runs of
 * DIGEST_WORDS keys are never alike; so every tier of the prefix cache keeps salts apart by comparing keys.
 */
static int32_t cache_key(const cache_scope *scope, int position, int32_t token) {
    return scope->salted ? token ^ (INT32_MIN | (int32_t)(scope->salt[position % DIGEST_WORDS] >> 1)) : token;
}

static void copy_prompt(const engine_request *r, sequence *q) {
    memcpy(q->tokens, r->prompt, (size_t)r->prompt_count * sizeof *q->tokens);
    for (int i = 0; i < r->image_count; i++)
        input_image_pseudo_tokens(r->images[i].image, q->tokens + r->images[i].position);
    if (!q->keys) q->keys = q->tokens;
    for (int i = 0; i < r->prompt_count; i++) q->keys[i] = cache_key(&r->cache, i, q->tokens[i]);
}

mach_status generation_open(const engine_request *request, int context, int vocab, generation **out,
                            mach_err *err) {
    TRY(request_check(request, context, vocab, err));
    generation *g = calloc(1, sizeof *g);
    if (!g) return FAIL_MEMORY(err);
    allocator a = {.storage = &g->storage};
    const engine_request *r = &g->request;
    request_copy(&g->request, request, context, vocab, &a);

    int pages = pages_for(r->prompt_count + r->max_tokens), events = max_unread_events(r);
    event_queue_init(&g->events, allocate(&a, NULL, events, sizeof(engine_event)), events);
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
            .keys =
                allocate(&a, NULL, r->cache.salted ? r->prompt_count + r->max_tokens : 0, sizeof(int32_t)),
            .table.pages = allocate(&a, NULL, pages, sizeof(int32_t)),
        };
    }
    atomic_init(&g->refcount, 2);
    if (a.failed) {
        generation_free(g);
        return FAIL_MEMORY(err);
    }
    for (int i = 0; i < r->choices; i++) copy_prompt(request, &g->sequences[i]);
    g->request.prompt = g->sequences[0].tokens;
    *out = g;
    return MACH_OK;
}

void generation_free(generation *g) {
    for (int i = 0; i < g->request.image_count; i++) input_image_unref(g->request.images[i].image);
    event_queue_destroy(&g->events);
    arena_free(&g->storage);
    free(g);
}

void generation_unref(generation *g) {
    if (atomic_fetch_sub(&g->refcount, 1) == 1) generation_free(g);
}

static const uint32_t *copy_mask(generation *g, const controller *c, mask_list *copies) {
    double start = platform_thread_seconds();
    const uint32_t *allowed = c->mask ? c->mask(c->self) : NULL;
    double seconds = allowed ? platform_thread_seconds() - start : 0;
    g->slow_masks = seconds > SLOW_MASK_SECONDS;
    if (g->slow_masks) g->rests_until = platform_seconds() + REST_FACTOR * seconds;
    if (!allowed) return NULL;
    return memcpy(copies->words + copies->count++ * copies->mask_words, allowed,
                  copies->mask_words * sizeof *allowed);
}

static bool passes(const controller *c, int32_t token) {
    return (!c->replace || c->replace(c->self, token) == token) && c->advance(c->self, token);
}

/* A controller is called with the event queue locked, so that its owner cannot leave meanwhile. */
int sequence_check_draft(const sequence *q, int count, mask_list *copies, const uint32_t **masks) {
    const controller *c = sequence_controller(q);
    const int32_t *draft = q->tokens + sequence_length(q);
    for (int i = count - 1; i >= 0; i--)
        if (tokens_contain(draft[i], q->generation->request.end_tokens, q->generation->request.end_count))
            count = i;
    for (int i = 0; i <= count; i++) masks[i] = NULL;
    if (!c) return count;
    if (!event_queue_lock(&q->generation->events)) return 0;

    bool advances = count && c->advance;
    if (advances) c->save(c->self);
    int passed = 0;
    for (;; passed++) {
        masks[passed] = copy_mask(q->generation, c, copies);
        if (passed == count || q->generation->slow_masks ||
            (masks[passed] && !sampling_allows(masks[passed], draft[passed])))
            break;
        if (advances && !passes(c, draft[passed])) break;
    }
    if (advances) c->restore(c->self);
    event_queue_unlock(&q->generation->events);
    return passed;
}

int sequence_jump_forward(const sequence *q, int32_t *tokens, int max) {
    const controller *c = sequence_controller(q);
    if (!c || !c->jump_forward || !event_queue_lock(&q->generation->events)) return 0;
    int count = c->jump_forward(c->self, tokens, max);
    event_queue_unlock(&q->generation->events);
    return count;
}

bool sequence_may_stop(const sequence *q) {
    const controller *c = sequence_controller(q);
    if (!event_queue_lock(&q->generation->events)) return true;
    bool may = c && c->may_stop && c->may_stop(c->self);
    event_queue_unlock(&q->generation->events);
    return may;
}

void sequence_append(sequence *q, int32_t token) {
    int position = sequence_length(q);
    q->reply_count++;
    q->tokens[position] = token;
    q->keys[position] = cache_key(&q->generation->request.cache, position, token);
    penalties_add(&q->penalties, token);
}

/* The event queue is locked. */
static bool emit_token(sequence *q, sample_result result) {
    const engine_request *r = &q->generation->request;
    event_queue *events = &q->generation->events;
    const controller *c = sequence_controller(q);
    if (c && c->replace) result.token = c->replace(c->self, result.token);
    sequence_append(q, result.token);

    bool stopped = c && c->advance && !c->advance(c->self, result.token);
    bool ended = tokens_contain(result.token, r->end_tokens, r->end_count);
    bool last = ended || stopped || q->reply_count == r->max_tokens;
    event_queue_push(events, &(engine_event){.kind = EVENT_TOKEN, .choice = q->choice, .sample = result});
    if (last) {
        finish_reason reason = ended ? FINISH_END_TOKEN : stopped ? FINISH_CONTROLLER : FINISH_LENGTH;
        event_queue_push(events,
                         &(engine_event){.kind = EVENT_FINISH, .choice = q->choice, .reason = reason});
    }
    return !last;
}

bool sequence_emit_tokens(sequence *q, const sample_result *results, int count) {
    if (!event_queue_lock(&q->generation->events)) return false;
    bool continues = true;
    for (int i = 0; i < count && continues; i++) continues = emit_token(q, results[i]);
    event_queue_unlock(&q->generation->events);
    return continues;
}

bool sequence_emit_scores(sequence *q, const sample_result *results, int count) {
    generation *g = q->generation;
    if (count)
        g->unscored = g->unscored + count < g->request.prompt_count - 1 ? g->unscored + count : INT_MAX;
    bool last = g->unscored == INT_MAX && g->request.max_tokens == 0;

    if (!event_queue_lock(&g->events)) return false;
    for (int i = 0; i < count; i++)
        event_queue_push(&g->events, &(engine_event){.kind = EVENT_PROMPT_TOKEN, .sample = results[i]});
    for (int i = 0; last && i < g->request.choices; i++)
        event_queue_push(&g->events,
                         &(engine_event){.kind = EVENT_FINISH, .choice = i, .reason = FINISH_LENGTH});
    event_queue_unlock(&g->events);
    return !last;
}
