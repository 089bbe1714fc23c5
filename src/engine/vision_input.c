/* An image is encoded only when a sequence is about to compute its rows, so one within a cached prefix
 * costs nothing. The tower alternates with the steps, which meanwhile prefill the text before the image. */
#include "engine/vision_input.h"

#include <stdlib.h>

#include "base/platform.h"

mach_status vision_input_open(vision_input *v, backend *b, const vision_options *options,
                              const memory_plan *plan, mach_err *err) {
    *v = (vision_input){.backend = b, .options = *options, .disabled = plan->no_tower};
    v->options.max_tokens = engine_image_tokens(options);
    if (!plan->uses_tower) {
        v->options.weights = NULL;
        return MACH_OK;
    }
    v->position_ids = calloc(b->max_rows, sizeof *v->position_ids);
    v->embeddings = (const float **)calloc(b->max_rows, sizeof *v->embeddings);
    return v->position_ids && v->embeddings ? MACH_OK : FAIL_MEMORY(err);
}

static void end_encoding(vision_input *v) {
    pixel_loader_reset(&v->loader);
    input_image_unref(v->current);
    free(v->pass.embeddings);
    v->current = NULL;
    v->pass = (tower_pass){0};
}

void vision_input_close(vision_input *v) {
    end_encoding(v);
    if (v->tower) v->tower->ops->close(v->tower);
    free((void *)v->embeddings);
    free(v->position_ids);
}

mach_status vision_input_check(const vision_input *v, const engine_request *r, mach_err *err) {
    for (int i = 0; i < r->image_count; i++) {
        int tokens = input_image_tokens(r->images[i].image);
        if (!v->options.weights) return FAIL(err, MACH_ERR_UNSUPPORTED, "%s", v->disabled.message);
        if (tokens < DIGEST_WORDS || tokens > v->options.max_tokens)
            return FAIL(err, MACH_ERR_ARGUMENT, "an image must have from %d to %d tokens", DIGEST_WORDS,
                        v->options.max_tokens);
    }
    return MACH_OK;
}

const image_placeholder *next_unencoded_image(const sequence *q) {
    const engine_request *r = &q->generation->request;
    const image_placeholder *first = NULL;
    for (int i = r->image_count - 1; i >= 0 && image_placeholder_end(&r->images[i]) > q->table.length; i--)
        if (!r->images[i].image->embeddings) first = &r->images[i];
    return first;
}

/* An image that was begun is finished first, unless all who wanted it have left. */
sequence *vision_input_choose(vision_input *v, sequence *const *running, int count) {
    sequence *oldest = NULL;
    for (int i = 0; i < count; i++) {
        const image_placeholder *next = next_unencoded_image(running[i]);
        if (next && next->image == v->current) return running[i];
        if (next && !oldest) oldest = running[i];
    }
    end_encoding(v);
    return oldest;
}

static mach_status begin_encoding(vision_input *v, input_image *p, mach_err *err) {
    backend *b = v->backend;
    if (!v->tower)
        TRY(b->ops->open_tower(b, v->options.weights, v->options.max_tokens * CELL_PATCHES, &v->tower, err));
    float *embeddings = malloc(sizeof(float) * input_image_tokens(p) * b->weights->config.hidden);
    if (!embeddings) return FAIL_MEMORY(err);
    v->current = input_image_ref(p);
    v->pass = tower_pass_make(p->pixels, p->rows, p->cols, embeddings);
    mach_status status = p->pixels ? MACH_OK : pixel_loader_start(&v->loader, p, err);
    if (status != MACH_OK) end_encoding(v);
    return status;
}

mach_status vision_input_encode(vision_input *v, const sequence *q, double seconds, mach_err *err) {
    double deadline = platform_seconds() + seconds;
    input_image *p = next_unencoded_image(q)->image;
    if (!v->current) TRY(begin_encoding(v, p, err));
    mach_status status = v->pass.pixels ? MACH_OK : pixel_loader_poll(&v->loader, &v->pass.pixels, err);
    if (status == MACH_OK && !v->pass.pixels) return MACH_OK;
    while (status == MACH_OK && (status = tower_advance(v->tower, &v->pass, err)) == MACH_OK &&
           !tower_finished(v->tower, &v->pass))
        if (platform_seconds() > deadline) return MACH_OK;
    if (status == MACH_OK) {
        v->encoded++;
        free(p->pixels);
        p->pixels = NULL;
        buffer_free(&p->file);
        p->embeddings = v->pass.embeddings;
        v->pass.embeddings = NULL;
    }
    end_encoding(v);
    return status;
}

/* M-RoPE (Qwen2-VL): a text token has the same id on all three axes. An image's tokens have the id of its
 * start, plus their row on axis 1 and their column on axis 2. The text after it goes on from its longer
 * side, so ids lag behind positions by more after each image. */
static void fill_span(vision_input *v, batch *b, const engine_request *r, const step_span *span, int row) {
    int next = 0, lag = 0;
    for (int position = span->position; position < span->position + span->rows; position++, row++) {
        for (; next < r->image_count && image_placeholder_end(&r->images[next]) <= position; next++) {
            const input_image *passed = r->images[next].image;
            lag += input_image_tokens(passed) - MAX(passed->rows, passed->cols);
        }
        int index = next < r->image_count ? position - r->images[next].position : -1;
        int32_t *ids = v->position_ids[row];
        ids[0] = ids[1] = ids[2] = position - MAX(index, 0) - lag;
        v->embeddings[row] = NULL;
        if (index < 0) continue;
        const input_image *p = r->images[next].image;
        ids[1] += index / p->cols;
        ids[2] += index % p->cols;
        v->embeddings[row] = p->embeddings + (size_t)index * v->backend->weights->config.hidden;
        b->tokens[row] = v->options.weights->image_token;
    }
}

void vision_input_fill_step(vision_input *v, batch *b) {
    bool any = false;
    for (int i = 0; i < b->step.span_count; i++)
        any |= b->chunks[i].sequence->generation->request.image_count > 0;
    if (!any) return;
    for (int i = 0, row = 0; i < b->step.span_count; row += b->spans[i++].rows)
        fill_span(v, b, &b->chunks[i].sequence->generation->request, &b->spans[i], row);
    for (int i = 0; i < b->step.output_count; i++)
        if (b->outputs[i].forced < -1) b->outputs[i].forced = v->options.weights->image_token;
    b->step.position_ids = (const int32_t (*)[ROPE_AXES])v->position_ids;
    b->step.embeddings = v->embeddings;
}

int unambiguous_prefix_length(const engine_request *r, int length) {
    if (r->cache.salted && length < DIGEST_WORDS) return 0;
    for (int i = 0; i < r->image_count; i++)
        if (length > r->images[i].position && length < r->images[i].position + DIGEST_WORDS)
            return r->images[i].position;
    return length;
}
