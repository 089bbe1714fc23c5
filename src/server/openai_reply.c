/* The replies of chat and text completions, streamed and whole, and OpenAI's form of an error. */
#include <stdlib.h>

#include "server/openai.h"

buffer *list_next(buffer *list) {
    if (list->size) buffer_puts(list, ",");
    return list;
}

void list_add_tokens(buffer *list, const token_list *tokens) {
    for (size_t i = 0; i < tokens->count; i++) buffer_printf(list_next(list), "%d", tokens->ids[i]);
}

/* A token that is no whole text is spelled as OpenAI spells it, which keeps distinct tokens distinct. */
void openai_write_token(buffer *out, const mach_token *token) {
    if (utf8_is_valid(token->bytes, token->size)) {
        json_quote(out, token->bytes, token->size);
        return;
    }
    buffer_puts(out, "\"bytes:");
    for (size_t i = 0; i < token->size; i++) buffer_printf(out, "\\\\x%02x", (unsigned char)token->bytes[i]);
    buffer_puts(out, "\"");
}

/* Nine digits give back the same float. JSON has no infinity, and -9999 is OpenAI's word for "never". */
void openai_write_logprob(buffer *out, float logprob) {
    buffer_printf(out, "%#.9g", (double)fmaxf(logprob, -9999));
}

/* Empties a buffer whose content has been written. */
static void clear(buffer *b, buffer *out) {
    out->failed |= b->failed;
    buffer_truncate(b, 0);
}

static void write_list(buffer *out, const char *lead, const char *name, buffer *list) {
    buffer_printf(out, "%s\"%s\":[", lead, name);
    buffer_append(out, list->data, list->size);
    buffer_puts(out, "]");
    clear(list, out);
}

static void write_choice(exchange *x, int index) {
    openai_reply *r = x->state;
    openai_choice *c = &r->choices[index];
    buffer *out = &x->out;
    buffer_printf(out, "{\"index\":%d,", index);
    r->form->write_text(x, c);
    clear(&c->reasoning, out);
    clear(&c->text, out);
    c->announced = true;

    if (x->request->logprobs < 0 || (x->streamed && !c->logprobs[0].size && !c->logprobs[0].failed)) {
        buffer_puts(out, ",\"logprobs\":null");
    } else {
        for (int i = 0; i < LOGPROB_COLUMNS && r->form->columns[i]; i++)
            write_list(out, i ? "," : ",\"logprobs\":{", r->form->columns[i], &c->logprobs[i]);
        buffer_puts(out, "}");
    }
    if (r->return_token_ids) write_list(out, ",", "token_ids", &c->token_ids);
    if (c->prompt_ids.size || c->prompt_ids.failed) write_list(out, ",", "prompt_token_ids", &c->prompt_ids);
    if (c->finish_reason)
        buffer_printf(out, ",\"finish_reason\":\"%s\"}", c->finish_reason);
    else
        buffer_puts(out, ",\"finish_reason\":null}");
}

static void write_usage(buffer *out, const token_usage *u) {
    buffer_printf(out,
                  ",\"usage\":{\"prompt_tokens\":%d,\"completion_tokens\":%d,\"total_tokens\":%d,"
                  "\"prompt_tokens_details\":{\"cached_tokens\":%d},"
                  "\"completion_tokens_details\":{\"reasoning_tokens\":%d}}",
                  u->prompt, u->generated, u->prompt + u->generated, u->cached, u->reasoning);
}

/* A whole reply or a chunk, with the choices from `first` up to `end`. `usage` may be NULL. */
static void write_object(exchange *x, int first, int end, const token_usage *usage) {
    openai_reply *r = x->state;
    buffer *out = &x->out;
    buffer_printf(
        out, "%s{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%lld,\"model\":", x->streamed ? "data: " : "",
        r->form->id_prefix, x->id, x->streamed ? r->form->chunk_object : r->form->object, x->created);
    json_quote_text(out, x->service->model_id);
    buffer_puts(out, ",\"choices\":[");
    for (int i = first; i < end; i++) {
        if (i > first) buffer_puts(out, ",");
        write_choice(x, i);
    }
    buffer_puts(out, "]");
    if (r->prompt_ids.size || r->prompt_ids.failed) write_list(out, ",", "prompt_token_ids", &r->prompt_ids);
    if (usage)
        write_usage(out, usage);
    else if (r->include_usage)
        buffer_puts(out, ",\"usage\":null");
    buffer_puts(out, x->streamed ? "}\n\n" : "}\n");
}

void openai_write_chunk(exchange *x, int index) {
    write_object(x, index, index + 1, NULL);
}

void openai_write_event(exchange *x, const mach_event *event) {
    static const char *const reasons[] = {[MACH_FINISH_END] = "stop",
                                          [MACH_FINISH_STOP] = "stop",
                                          [MACH_FINISH_LENGTH] = "length",
                                          [MACH_FINISH_CALLS] = "tool_calls"};
    openai_reply *r = x->state;
    int index = x->current * x->request->choices + event->choice;
    openai_choice *c = &r->choices[index];
    switch (event->kind) {
    case MACH_EVENT_REASONING: buffer_append(&c->reasoning, event->text, event->size); break;
    case MACH_EVENT_TEXT: buffer_append(&c->text, event->text, event->size); break;
    case MACH_EVENT_CALL:
    case MACH_EVENT_ARGUMENTS:
        items_take(&c->calls, x, event);
        if (x->streamed) openai_write_chunk(x, index);
        break;
    case MACH_EVENT_PROMPT_TOKEN:
        c = &r->choices[index - event->choice];
        for (int i = 0; i < x->request->choices; i++) r->form->add_logprobs(x, &c[i], event);
        break;
    case MACH_EVENT_TOKEN:
        if (x->request->logprobs >= 0) r->form->add_logprobs(x, c, event);
        if (r->return_token_ids) buffer_printf(list_next(&c->token_ids), "%d", event->token.id);
        if (x->streamed && (c->reasoning.size || c->text.size || c->logprobs[0].size || c->token_ids.size))
            openai_write_chunk(x, index);
        break;
    case MACH_EVENT_FINISH:
        c->finish_reason = reasons[event->finish];
        if (x->streamed) openai_write_chunk(x, index);
        break;
    default: break;
    }
}

/* An empty chunk, since some clients do not count a comment as a sign of life. */
void openai_write_heartbeat(exchange *x) {
    const openai_reply *r = x->state;
    int index = 0;
    while (index < r->choice_count && r->choices[index].finish_reason) index++;
    if (index < r->choice_count) openai_write_chunk(x, index);
}

void openai_write_end(exchange *x) {
    const openai_reply *r = x->state;
    if (!x->streamed || r->include_usage) write_object(x, 0, x->streamed ? 0 : r->choice_count, &x->usage);
    if (x->streamed) buffer_puts(&x->out, "data: [DONE]\n\n");
}

static void write_optional(buffer *out, const char *name, const char *text) {
    buffer_printf(out, ",\"%s\":", name);
    if (text && *text)
        json_quote_text(out, text);
    else
        buffer_puts(out, "null");
}

void openai_write_error(exchange *x) {
    api_error e = x->error;
    /* Agents recognise an overflow, and compact their history, by this code and these very words. */
    if (e.cause.status == MACH_ERR_CONTEXT) {
        e.code = "context_length_exceeded";
        error_set(
            &e.cause, MACH_ERR_CONTEXT,
            "This model's maximum context length is %d tokens. However, your messages resulted in %d "
            "tokens. Shorten them to leave room for a reply, or start the server with a larger --context.",
            e.context, e.prompt_tokens);
    }
    unsigned status = api_error_status(&e);
    const char *type = status == 429 ? "rate_limit_error" : "invalid_request_error";
    buffer_puts(&x->out, x->streamed ? "data: {\"error\":{\"message\":" : "{\"error\":{\"message\":");
    json_quote_text(&x->out, e.cause.message);
    write_optional(&x->out, "type", status >= 500 ? "server_error" : type);
    write_optional(&x->out, "param", e.field);
    write_optional(&x->out, "code", e.code);
    buffer_puts(&x->out, x->streamed ? "}}\n\n" : "}}\n");
}

void openai_release(void *state) {
    openai_reply *r = state;
    for (openai_choice *c = r->choices; c < r->choices + r->choice_count; c++) {
        buffer_free(&c->reasoning);
        buffer_free(&c->text);
        items_free(&c->calls);
        buffer_free(&c->token_ids);
        buffer_free(&c->prompt_ids);
        for (int i = 0; i < LOGPROB_COLUMNS; i++) buffer_free(&c->logprobs[i]);
    }
    buffer_free(&r->prompt_ids);
    free(r);
}
