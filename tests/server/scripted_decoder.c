/* A decoder that says what a test tells it to. Linked ahead of the real one, it makes `mach-scripted`, in
 * which everything from the scheduler up is the product's own code.
 *
 * Each prompt reads the JSON file that MACH_TEST_SCRIPT names:
 *     tokens   what to say, one a row; the last repeats for ever. -1 loses the device, and -2 stands for
 *              logits that are not finite
 *     cues     tokens: if the uncached part of the prompt holds one, `on_cue` is said instead of `tokens`
 *     on_gpu   if it is there, what a GPU says instead of `tokens`
 *     record   a file to which the tokens of the prompt are appended, as they are computed
 *     step_ms  how long each step takes
 *
 * Masks are obeyed. A token that one forbids waits, and the allowed token with the lowest id is said. In a
 * verification, it speaks for as long as the draft tokens match. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/decoder.h"
#include "base/json.h"

enum { MAX_STATES = 4096, MAX_OUTPUTS = 4096 };

/* One sequence, which its state's id identifies. */
typedef struct voice {
    json_object *script;
    size_t said;
    int position; /* of the row that continues it */
    int32_t last; /* the token that it said in its last step, or -1 */
    bool cued;
} voice;

static voice voices[MAX_STATES];
static bool is_gpu;

static mach_status listen(voice *v, const step_span *span, const int32_t *tokens, mach_err *err) {
    bool follows = span->position > 0 && span->position == v->position;
    int known = span->verify ? 1 : span->rows;
    v->position = span->position + known;
    if (follows && known == 1 && v->last >= 0) return MACH_OK; /* even if its token was replaced */

    const char *file = getenv("MACH_TEST_SCRIPT");
    json_object_put(v->script);
    *v = (voice){.position = v->position, .last = -1, .cued = v->cued && follows && v->last < 0};
    TRY(json_load(file ? file : "script.json", &v->script, err));
    json_object *cues = json_member(v->script, "cues");
    for (size_t cue = 0; cues && cue < json_object_array_length(cues); cue++)
        for (int i = 0; i < span->rows; i++)
            v->cued |= tokens[i] == json_object_get_int(json_object_array_get_idx(cues, cue));

    const char *name = json_string(v->script, "record");
    FILE *record = name ? fopen(name, "a") : NULL;
    for (int i = 0; record && i < span->rows; i++) fprintf(record, "%d\n", tokens[i]);
    if (record) fclose(record);
    return MACH_OK;
}

static int32_t speak(voice *v, const uint32_t *mask) {
    const char *uncued = is_gpu && json_member(v->script, "on_gpu") ? "on_gpu" : "tokens";
    json_object *tokens = json_member(v->script, v->cued ? "on_cue" : uncued);
    v->last = json_object_get_int(json_object_array_get_idx(tokens, v->said));
    if (v->last < 0 || !mask || sampling_allows(mask, v->last))
        v->said += v->said + 1 < json_object_array_length(tokens);
    else
        for (v->last = 0; !sampling_allows(mask, v->last);) v->last++;
    return v->last;
}

static mach_status keep_nothing(backend *b, const int *rows, mach_err *err) {
    (void)b, (void)rows, (void)err;
    return MACH_OK;
}

static void do_nothing(backend *b) {
    (void)b;
}

static const step *current;

/* The step that was sampled last. */
static struct {
    sample_result results[MAX_OUTPUTS];
    int count;
    int milliseconds;
    mach_err failure;
} sampled;

static mach_status recite(const step *s, sample_result *results, mach_err *err) {
    for (int i = 0, row = 0; i < s->span_count; row += s->spans[i++].rows) {
        const step_span *span = &s->spans[i];
        voice *v = &voices[span->state % MAX_STATES];
        if (s->chained && s->outputs[i].forced >= 0) continue; /* the engine has discarded it */
        TRY(listen(v, span, s->tokens + row, err));
        sampled.milliseconds = json_object_get_int(json_member(v->script, "step_ms"));

        bool spoken = false;
        for (int j = 0; j < s->output_count; j++) {
            const step_output *o = &s->outputs[j];
            if (o->row < row || o->row >= row + span->rows) continue;
            if (span->verify && o->row > row) {
                if (s->tokens[o->row] != v->last) break;
                v->position++;
                spoken = false;
            }
            results[j] = (sample_result){.token = spoken ? v->last : speak(v, o->mask)};
            spoken = true;
            if (v->last == -1) return FAIL(err, MACH_ERR_DEVICE, "the scripted device is lost");
        }
    }
    return MACH_OK;
}

static void sample(backend *b) {
    (void)b;
    sampled.count = current->output_count;
    sampled.failure.status = recite(current, sampled.results, &sampled.failure);
}

static mach_status finish(backend *b, sample_result *results, mach_err *err) {
    (void)b;
    if (sampled.failure.status != MACH_OK)
        return FAIL(err, sampled.failure.status, "%s", sampled.failure.message);
    memcpy(results, sampled.results, (size_t)sampled.count * sizeof *results);
    poll(NULL, 0, sampled.milliseconds);
    return MACH_OK;
}

/* The back end sees no step. */
mach_status decoder_forward(backend *b, const step *s, step_watch watch, mach_err *err) {
    (void)watch, (void)err;
    static backend_ops ops;
    current = s;
    is_gpu = b->device.type->is_gpu;
    if (b->ops == &ops) return MACH_OK;
    ops = *b->ops;
    ops.sample = sample;
    ops.write_draft_kv = do_nothing;
    ops.finish = finish;
    ops.commit = keep_nothing;
    b->ops = &ops;
    return MACH_OK;
}
