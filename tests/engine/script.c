/* Stands between the engine and a back end's `begin`, `sample` and `finish`. */
#include "engine/script.h"

enum { SCRIPT_POSITIONS = 1024, SCRIPT_VOCAB = 1024, SCRIPT_OUTPUTS = 1024 };

static struct {
    const backend_ops *real;
    backend_ops ops;
    const step *step;
    int16_t next[SCRIPT_POSITIONS][SCRIPT_VOCAB]; /* what was drawn after a token at a position */
    int blocks;

    const step *sampled;
    const step *target; /* the last of those that was no draft's */

    /* For each output of the step that was sampled last. */
    int16_t *lessons[SCRIPT_OUTPUTS]; /* its item of `next`, or NULL */
    int32_t results[SCRIPT_OUTPUTS];
    int outputs;
} script;

static int16_t *next_after(int position, int32_t token) {
    return &script.next[position % SCRIPT_POSITIONS][token % SCRIPT_VOCAB];
}

static void script_sample(backend *b) {
    const step *s = script.step;
    script.sampled = s;
    if (!s->draft) script.target = s;
    script.outputs = s->output_count;
    for (int i = 0; i < s->output_count && !s->draft; i++) {
        const step_span *span = s->spans;
        int row = s->outputs[i].row, offset = row;
        while (offset >= span->rows) offset -= span++->rows;
        bool drawn = (!span->verify || offset == 0) && s->outputs[i].forced < 0;
        int32_t token = s->chained ? script.results[row] : s->tokens[row];
        script.lessons[i] = drawn ? next_after(span->position + offset, token) : NULL;
    }
    script.real->sample(b);
}

static void watch(const sample_result *results) {
    for (int i = 0; i < script.outputs; i++) {
        script.results[i] = results[i].token;
        if (script.lessons[i] && results[i].token >= 0) *script.lessons[i] = (int16_t)results[i].token;
    }
}

/* A selector has no other choice. */
static sample_result only_candidate(int32_t token) {
    sample_result result = {.token = token, .top = {{.token = token}}};
    for (int i = 1; i < MAX_TOP_LOGPROBS; i++)
        result.top[i] = (token_logprob){.token = -1, .logprob = -INFINITY};
    return result;
}

/* After the wrong draft token come the right ones again, which must not count. */
static void propose(const step *s, sample_result *results) {
    const int32_t *block = s->tokens;
    int verified = 0; /* the row of the target's step that a chained span follows */
    for (const step_span *span = s->spans; span < s->spans + s->span_count; block += span++->rows) {
        int wrong = script.blocks++ % span->rows, position = span->position;
        int32_t token = block[0];
        if (s->chained) {
            const int end = verified + script.target->spans[span - s->spans].rows;
            while (verified + 1 < end && script.results[verified] == script.target->tokens[verified + 1])
                verified++;
            token = script.results[verified];
            position -= end - 1 - verified;
            verified = end;
        }
        for (int i = 0; i < span->rows - 1; i++) {
            if (token < 0) { /* what spoilt the target's logits has spoilt the draft's context */
                *results++ = only_candidate(-1);
                continue;
            }
            token = *next_after(position + i, token);
            *results++ = only_candidate(i == wrong ? (token ? token - 1 : 1) : token);
        }
    }
}

static void script_begin(backend *b, const step *s) {
    script.step = s;
    script.real->begin(b, s);
}

static mach_status script_finish(backend *b, sample_result *results, mach_err *err) {
    TRY(script.real->finish(b, results, err));
    if (script.sampled->draft)
        propose(script.sampled, results);
    else
        watch(results);
    return MACH_OK;
}

void script_attach(backend *b) {
    script.real = b->ops;
    script.ops = *b->ops;
    script.ops.begin = script_begin;
    script.ops.sample = script_sample;
    script.ops.finish = script_finish;
    b->ops = &script.ops;
}

void script_forget(void) {
    memset(script.next, 0, sizeof script.next);
}

void script_restart(void) {
    script.blocks = 0;
}
