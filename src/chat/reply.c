/* A running request: the engine's tokens, turned into the one stream of events that every caller reads. */
#include <limits.h>
#include <stdlib.h>
#include <sys/random.h>

#include "chat/boundaries.h"
#include "chat/request.h"

/* Each choice is parsed twice, to the same result: by `ahead` on the engine's thread, which only wants to
 * know when a stop string is complete, and by `parser` on the reader's. So the two threads share nothing. */
typedef struct choice {
    const mach_reply *reply;
    reply_parser ahead, parser;
} choice;

struct mach_reply {
    const mach_model *model;
    generation *generation;
    int end_count, top_count;
    choice choices[MAX_CHOICES];

    /* An event of the engine is handed out in up to three steps: its reasoning, its answer, and `own`. */
    parsed_text text;
    mach_event own, piece;
    enum { STEP_FETCH, STEP_REASONING, STEP_ANSWER } step;
    mach_token top[MAX_TOP_LOGPROBS];

    stop_string stops[];
};

static void parse_token(const mach_reply *r, reply_parser *p, int32_t token, parsed_text *out) {
    size_t size;
    const char *bytes = tokenizer_bytes(r->model->tokenizer, token, &size);
    bool hidden = tokenizer_is_special(r->model->tokenizer, token);
    for (int i = 0; i < r->end_count; i++) hidden |= token == r->model->end_tokens[i];
    parser_feed(p, token, bytes, hidden ? 0 : size, out);
}

static bool choice_advance(void *self, int32_t token) {
    choice *c = self;
    parse_token(c->reply, &c->ahead, token, NULL);
    return !c->ahead.stopped;
}

/* A template may end the prompt with a think block opened, or opened and closed, or leave it to the model. */
static reply_part first_part(const mach_model *m, const token_list *prompt) {
    if (m->think_open < 0) return PART_ANSWER;
    for (size_t i = prompt->count; i-- > 0;) {
        if (prompt->ids[i] == m->think_open) return PART_REASONING;
        if (prompt->ids[i] == m->think_close) return PART_ANSWER;
        size_t size;
        const char *bytes = tokenizer_bytes(m->tokenizer, prompt->ids[i], &size);
        while (size && (bytes[size - 1] == '\n' || bytes[size - 1] == ' ')) size--;
        if (size) break;
    }
    return PART_OPENING;
}

static mach_status start(mach_reply *r, const mach_request *request, const token_list *prompt,
                         mach_error *err) {
    const mach_model *m = r->model;
    reply_parser parser = {
        .part = request->conversation.count ? first_part(m, prompt) : PART_ANSWER,
        .think_open = m->think_open,
        .think_close = m->think_close,
        .stops = r->stops,
        .stop_count = (int)request->stop_count,
    };
    controller controllers[MAX_CHOICES];
    for (int i = 0; i < request->choices; i++) {
        r->choices[i] = (choice){r, parser, parser};
        controllers[i] = (controller){.self = &r->choices[i], .advance = choice_advance};
    }
    engine_request work = {
        .prompt = prompt->ids,
        .prompt_count = r->own.prompt_tokens,
        .max_tokens = request->max_tokens,
        .choices = request->choices,
        .sampling = request->sampling,
        .seed = request->seed,
        .biases = request->biases,
        .bias_count = (int)request->bias_count,
        .end_tokens = m->end_tokens,
        .end_count = r->end_count,
        .logprobs = request->logprobs,
        .score_prompt = request->score_prompt,
        .controllers = request->stop_count ? controllers : NULL,
    };
    if (!request->seeded && getentropy(&work.seed, sizeof work.seed) != 0)
        return FAIL(err, MACH_ERR_IO, "the system gives no random numbers; set a seed");
    boundary_list boundaries = {0};
    mach_status status = boundaries_find(m, prompt, &boundaries, err);
    work.boundaries = boundaries.items;
    work.boundary_count = (int)boundaries.count;
    if (status == MACH_OK) status = engine_submit(m->engine, &work, &r->generation, err);
    free(boundaries.items);
    return status;
}

mach_status reply_open(const mach_request *request, const token_list *prompt, mach_reply **out,
                       mach_error *err) {
    mach_reply *r = calloc(1, sizeof *r + request->stop_count * sizeof *r->stops);
    if (!r) return FAIL_MEMORY(err);
    r->model = request->model;
    r->end_count = request->ignore_eos ? 0 : r->model->end_count;
    r->top_count = MAX(request->logprobs, 0);
    r->own.prompt_tokens = (int)MIN(prompt->count, INT_MAX);
    for (size_t i = 0; i < request->stop_count; i++) r->stops[i] = request->stops[i];

    mach_status status = start(r, request, prompt, err);
    if (status == MACH_OK)
        *out = r;
    else
        free(r);
    return status;
}

void mach_reply_close(mach_reply *reply) {
    if (!reply) return;
    generation_release(reply->generation);
    buffer_free(&reply->text.reasoning);
    buffer_free(&reply->text.answer);
    free(reply);
}

static mach_token describe_token(const mach_reply *r, int32_t id, float logprob) {
    mach_token token = {.id = id, .logprob = logprob};
    token.bytes = tokenizer_bytes(r->model->tokenizer, id, &token.size);
    return token;
}

static void describe_sample(mach_reply *r, mach_event_kind kind, const sample_result *sample) {
    r->own.kind = kind;
    r->own.token = describe_token(r, sample->token, sample->logprob);
    r->own.top = r->top;
    r->own.top_count = r->top_count;
    for (int i = 0; i < r->top_count; i++)
        r->top[i] = describe_token(r, sample->top[i].token, sample->top[i].logprob);
}

/* A token counts as reasoning from the tag that opens the block to the one that closes it. */
static void take_token(mach_reply *r, reply_parser *p, const sample_result *sample) {
    bool was_reasoning = p->part == PART_REASONING;
    parse_token(r, p, sample->token, &r->text);
    describe_sample(r, MACH_EVENT_TOKEN, sample);
    r->own.generated_tokens++;
    r->own.reasoning_tokens += was_reasoning || p->part == PART_REASONING;
}

static void take_finish(mach_reply *r, reply_parser *p, finish_reason reason) {
    parser_finish(p, &r->text);
    r->own.kind = MACH_EVENT_FINISH;
    r->own.finish = reason == FINISH_LENGTH ? MACH_FINISH_LENGTH : MACH_FINISH_END;
    if (!p->stopped) return;
    r->own.finish = MACH_FINISH_STOP;
    r->own.text = p->stopped->text;
    r->own.size = p->stopped->size;
}

static mach_status fetch(mach_reply *r, double seconds, mach_error *err) {
    engine_event e;
    TRY(generation_next(r->generation, seconds, &e, err));
    buffer_truncate(&r->text.reasoning, 0);
    buffer_truncate(&r->text.answer, 0);
    r->own = (mach_event){.choice = e.choice,
                          .text = "",
                          .prompt_tokens = r->own.prompt_tokens,
                          .cached_tokens = e.cached_tokens,
                          .generated_tokens = r->own.generated_tokens,
                          .reasoning_tokens = r->own.reasoning_tokens};
    switch (e.kind) {
    case EVENT_TIMEOUT: r->own.kind = MACH_EVENT_TIMEOUT; break;
    case EVENT_PROMPT_TOKEN: describe_sample(r, MACH_EVENT_PROMPT_TOKEN, &e.sample); break;
    case EVENT_TOKEN: take_token(r, &r->choices[e.choice].parser, &e.sample); break;
    case EVENT_FINISH: take_finish(r, &r->choices[e.choice].parser, e.reason); break;
    case EVENT_DONE: r->own.kind = MACH_EVENT_DONE; break;
    }
    return r->text.reasoning.failed || r->text.answer.failed ? FAIL_MEMORY(err) : MACH_OK;
}

static const mach_event *piece(mach_reply *r, mach_event_kind kind, const buffer *text) {
    r->piece = r->own;
    r->piece.kind = kind;
    r->piece.text = text->data;
    r->piece.size = text->size;
    return &r->piece;
}

mach_status mach_reply_next(mach_reply *reply, double seconds, const mach_event **event, mach_error *err) {
    if (reply->step == STEP_FETCH) TRY(fetch(reply, seconds, err));
    if (reply->step < STEP_REASONING && reply->text.reasoning.size) {
        reply->step = STEP_REASONING;
        *event = piece(reply, MACH_EVENT_REASONING, &reply->text.reasoning);
    } else if (reply->step < STEP_ANSWER && reply->text.answer.size) {
        reply->step = STEP_ANSWER;
        *event = piece(reply, MACH_EVENT_TEXT, &reply->text.answer);
    } else {
        reply->step = STEP_FETCH;
        *event = &reply->own;
    }
    return MACH_OK;
}
