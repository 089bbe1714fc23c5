/* A picture is encoded only when a sequence is to compute its rows, so one within a cached prefix costs
 * nothing. The tower takes turns with the steps, and the text before a picture is prefilled meanwhile. */
#include "engine/sight.h"

#include <stdlib.h>

#include "base/platform.h"
#include "engine/capacity.h"

enum { LEAST_CONTEXT = 8192 }; /* that the tower must leave, if none was asked for */

static mach_status set_aside(backend *b, const vision_options *o, int context, mach_error *why) {
    if (!o->weights || o->off) return FAIL(why, MACH_ERR_UNSUPPORTED, "images are switched off");
    if (!b->ops->open_tower)
        return FAIL(why, MACH_ERR_UNSUPPORTED, "the %s back end has no vision tower; use --device cpu",
                    b->device);
    size_t needed = tower_memory(o->weights, o->most_tokens * CELL_PATCHES);
    int tokens = MIN(context > 0 ? context : LEAST_CONTEXT, b->weights->config.max_positions);
    if (needed + capacity_for_one(b, tokens) > b->memory_for_blocks)
        return FAIL(why, MACH_ERR_MEMORY,
                    "the vision tower's %.2f GB do not fit beside a context of %d tokens; lower --context or "
                    "--max-image-tokens",
                    (double)needed / 1e9, tokens);
    b->memory_for_blocks -= needed;
    return MACH_OK;
}

mach_status sight_open(sight *s, backend *b, const engine_options *options, mach_error *err) {
    *s = (sight){.backend = b, .options = options->vision};
    if (!s->options.most_tokens) s->options.most_tokens = DEFAULT_IMAGE_TOKENS;
    if (s->options.most_tokens < LEAST_IMAGE_TOKENS || s->options.most_tokens > MOST_IMAGE_TOKENS)
        return FAIL(err, MACH_ERR_ARGUMENT, "the most tokens for an image must be from %d to %d",
                    LEAST_IMAGE_TOKENS, MOST_IMAGE_TOKENS);
    if (set_aside(b, &s->options, options->backend.context, &s->blind) != MACH_OK) {
        s->options.weights = NULL;
        return MACH_OK;
    }
    s->places = calloc(b->max_rows, sizeof *s->places);
    s->embeddings = (const float **)calloc(b->max_rows, sizeof *s->embeddings);
    return s->places && s->embeddings ? MACH_OK : FAIL_MEMORY(err);
}

static void put_down(sight *s) {
    picture_drop(s->in_hand);
    free(s->pass.embeddings);
    s->in_hand = NULL;
    s->pass = (tower_pass){0};
}

void sight_close(sight *s) {
    put_down(s);
    if (s->tower) s->tower->ops->close(s->tower);
    free((void *)s->embeddings);
    free(s->places);
}

mach_status sight_check(const sight *s, const engine_request *r, mach_error *err) {
    for (int i = 0; i < r->picture_count; i++) {
        int tokens = picture_tokens(r->pictures[i].picture);
        if (!s->options.weights) return FAIL(err, MACH_ERR_UNSUPPORTED, "%s", s->blind.message);
        if (tokens < DIGEST_WORDS || tokens > s->options.most_tokens)
            return FAIL(err, MACH_ERR_ARGUMENT, "a picture must have from %d to %d tokens", DIGEST_WORDS,
                        s->options.most_tokens);
    }
    return MACH_OK;
}

const placed_picture *sight_awaited(const sequence *q) {
    const engine_request *r = &q->generation->request;
    const placed_picture *first = NULL;
    for (int i = r->picture_count - 1; i >= 0 && picture_end(&r->pictures[i]) > q->history.length; i--)
        if (!r->pictures[i].picture->embeddings) first = &r->pictures[i];
    return first;
}

/* A picture that was begun is finished first, unless all who wanted it have left. */
sequence *sight_choose(sight *s, sequence *const *running, int count) {
    sequence *oldest = NULL;
    for (int i = 0; i < count; i++) {
        const placed_picture *awaited = sight_awaited(running[i]);
        if (awaited && awaited->picture == s->in_hand) return running[i];
        if (awaited && !oldest) oldest = running[i];
    }
    put_down(s);
    return oldest;
}

static mach_status take_up(sight *s, picture *p, mach_error *err) {
    backend *b = s->backend;
    if (!s->tower)
        TRY(b->ops->open_tower(b, s->options.weights, s->options.most_tokens * CELL_PATCHES, &s->tower, err));
    float *embeddings = malloc(sizeof(float) * picture_tokens(p) * b->weights->config.hidden);
    if (!embeddings) return FAIL_MEMORY(err);
    s->in_hand = picture_hold(p);
    s->pass = (tower_pass){p->pixels, p->rows, p->cols, .embeddings = embeddings};
    return MACH_OK;
}

mach_status sight_encode(sight *s, const sequence *q, double seconds, mach_error *err) {
    double deadline = platform_seconds() + seconds;
    picture *p = sight_awaited(q)->picture;
    if (!s->in_hand) TRY(take_up(s, p, err));
    mach_status status;
    while ((status = tower_advance(s->tower, &s->pass, err)) == MACH_OK &&
           !tower_finished(s->tower, &s->pass))
        if (platform_seconds() > deadline) return MACH_OK;
    if (status == MACH_OK) {
        s->encoded++;
        free(p->pixels);
        p->pixels = NULL;
        p->embeddings = s->pass.embeddings;
        s->pass.embeddings = NULL;
    }
    put_down(s);
    return status;
}

/* Text counts on in all three axes. A picture's cells count from its start down and across, and the text
 * after it goes on from the longer side. So places lag behind positions, by more after each picture. */
static void show_span(sight *s, batch *b, const engine_request *r, const step_span *span, int row) {
    int next = 0, lag = 0;
    for (int position = span->position; position < span->position + span->rows; position++, row++) {
        for (; next < r->picture_count && picture_end(&r->pictures[next]) <= position; next++) {
            const picture *passed = r->pictures[next].picture;
            lag += picture_tokens(passed) - MAX(passed->rows, passed->cols);
        }
        int cell = next < r->picture_count ? position - r->pictures[next].position : -1;
        int32_t *place = s->places[row];
        place[0] = place[1] = place[2] = position - MAX(cell, 0) - lag;
        s->embeddings[row] = NULL;
        if (cell < 0) continue;
        const picture *p = r->pictures[next].picture;
        place[1] += cell / p->cols;
        place[2] += cell % p->cols;
        s->embeddings[row] = p->embeddings + (size_t)cell * s->backend->weights->config.hidden;
        b->tokens[row] = s->options.weights->image_token;
    }
}

void sight_show(sight *s, batch *b) {
    bool any = false;
    for (int i = 0; i < b->step.span_count; i++)
        any |= b->chunks[i].sequence->generation->request.picture_count > 0;
    if (!any) return;
    for (int i = 0, row = 0; i < b->step.span_count; row += b->spans[i++].rows)
        show_span(s, b, &b->chunks[i].sequence->generation->request, &b->spans[i], row);
    for (int i = 0; i < b->step.output_count; i++)
        if (b->outputs[i].forced < -1) b->outputs[i].forced = s->options.weights->image_token;
    b->step.places = (const int32_t (*)[ROPE_AXES])s->places;
    b->step.embeddings = s->embeddings;
}

int sight_certain_length(const engine_request *r, int length) {
    for (int i = 0; i < r->picture_count; i++)
        if (length > r->pictures[i].position && length < r->pictures[i].position + DIGEST_WORDS)
            return r->pictures[i].position;
    return length;
}
