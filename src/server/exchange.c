/* One request, from its JSON to the last byte of its reply, apart from HTTP. */
#include "server/exchange.h"

#include <stdlib.h>

#include "base/encoding.h"
#include "base/platform.h"
#include "server/last_completion.h"

/* A body is often a file as an editor saved it. One without a byte-order mark needs no decoding: it is UTF-8,
 * which the parser checks. */
static mach_status parse_body(buffer *body, json_object **out, api_error *e) {
    static const json_limits limits = {.values = MAX_BODY_VALUES, .containers = MAX_BODY_CONTAINERS};
    if (body->failed) return FAIL_MEMORY(&e->cause);
    mach_err why;
    mach_status status = text_has_bom(body) ? text_decode(body, "it", &why) : MACH_OK;
    if (status == MACH_OK) status = json_parse_within(body->data, body->size, &limits, out, &why);
    if (status == MACH_ERR_MEMORY) return FAIL_MEMORY(&e->cause);
    if (status == MACH_ERR_ARGUMENT) {
        e->http_status = 413;
        return FAIL(&e->cause, status, "the request body has %s; send less", why.message);
    }
    if (status != MACH_OK)
        return FAIL(&e->cause, MACH_ERR_ARGUMENT, "the request body must be uncompressed JSON: %s",
                    why.message);
    if (json_object_is_type(*out, json_type_object)) return MACH_OK;
    return FAIL(&e->cause, MACH_ERR_ARGUMENT, "the request body must be a JSON object");
}

/* An SDK merges `extra_body` into the body, but a hand-written request may send it as it is. */
static mach_status merge_extra_body(field body) {
    field extra = field_unless_blank(field_member(body, "extra_body"));
    TRY(field_allow(extra, json_type_object));
    if (!extra.value) return MACH_OK;
    json_object_object_foreach(extra.value, name, value) {
        if (value && strcmp(name, "extra_body") != 0 && !json_put(body.value, name, json_object_get(value)))
            return FAIL_MEMORY(&body.error->cause);
    }
    return MACH_OK;
}

static void cancel(exchange *x) {
    prompt_log_write_replies(&x->prompt_log, x->current);
    while (x->reply_count > x->current) mach_reply_close(x->replies[--x->reply_count]);
}

/* For a reply that is complete. A body of JSON ends its line, for people who use curl. */
static void end_body(exchange *x) {
    if (!x->streamed && !x->content_type) buffer_puts(&x->out, "\n");
}

void exchange_fail(exchange *x) {
    cancel(x);
    if (hold_fails_over(&x->hold, &x->error.cause)) {
        error_prefix(&x->error.cause, "the GPU was lost, so ask again");
        x->error.http_status = 503;
        x->error.code = DEVICE_LOST_CODE;
    }
    if (!x->streamed || x->out.failed) buffer_free(&x->out);
    x->endpoint->write_error(x);
    end_body(x);
    x->ended = true;
}

static void check_memory(exchange *x) {
    if (!x->out.failed) return;
    error_set(&x->error.cause, MACH_ERR_MEMORY, "out of memory");
    exchange_fail(x);
}

bool exchange_is_ready(exchange *x) {
    if (x->endpoint->needs_no_model || x->model || x->error.cause.status != MACH_OK) return true;
    if (!x->hold.residency) x->hold = residency_hold(x->service->residency);
    if (hold_get(&x->hold, &x->model, &x->error.cause) == MACH_OK) return x->model != NULL;
    x->error.http_status = 503;
    return true;
}

void exchange_begin(exchange *x, buffer *body) {
    x->start_time = x->last_output = platform_seconds();
    field root = {.error = &x->error};
    mach_status status = exchange_is_ready(x)
                             ? x->error.cause.status
                             : FAIL(&x->error.cause, MACH_ERR_BUSY, "the model is not loaded yet");
    if (status == MACH_OK && body) status = parse_body(body, &root.value, &x->error);
    if (body) buffer_free(body);
    if (status == MACH_OK) status = merge_extra_body(root);
    if (status == MACH_OK) status = x->endpoint->begin(x, root);
    json_object_put(root.value);
    x->ended = x->reply_count == 0;
    if (status != MACH_OK) {
        x->streamed = false;
        exchange_fail(x);
    } else if (x->ended) {
        end_body(x);
    }
    check_memory(x);
}

/* A bad argument at submission is nearly always a schema, so the error names the field that held one. If
 * both the tools and the answer have schemas, only the message tells which. */
static mach_status attach_schema_error(exchange *x, const mach_request *request, field source) {
    bool tools = request->conversation.tool_count > 0, answer = x->schema_field.value != NULL;
    if (tools && answer) return MACH_ERR_ARGUMENT;
    if (tools) source = (field){.error = &x->error, .name = "tools"};
    return field_attach_error(answer ? x->schema_field : source, MACH_ERR_ARGUMENT);
}

static mach_status refuse_overflow(exchange *x, const chat_prompt *prompt, field source) {
    x->error.prompt_tokens = (int)prompt->tokens.count;
    x->error.context = engine_context(model_engine(x->model));
    return field_attach_error(source, MACH_ERR_CONTEXT);
}

mach_status exchange_submit(exchange *x, const mach_request *request, const chat_prompt *prompt,
                            field source) {
    prompt_log_write_prompt(&x->prompt_log, x->reply_count, model_tokenizer(x->model), &prompt->tokens);
    mach_status status = reply_open(request, prompt, &x->replies[x->reply_count], &x->error.cause);
    if (status == MACH_ERR_CONTEXT) return refuse_overflow(x, prompt, source);
    if (status == MACH_ERR_ARGUMENT) return attach_schema_error(x, request, source);
    x->reply_count += status == MACH_OK;
    return status;
}

mach_status exchange_submit_chat(exchange *x, const mach_request *request, field source,
                                 chat_prompt *prompt) {
    chat_prompt own = {0};
    if (!prompt) prompt = &own;
    mach_status status =
        prompt_encode(&request->conversation, prompt_max_tokens(request->model), prompt, &x->error.cause);
    status =
        status == MACH_ERR_CONTEXT ? refuse_overflow(x, prompt, source) : field_attach_error(source, status);
    if (status == MACH_OK) status = exchange_submit(x, request, prompt, source);
    prompt_free(&own);
    return status;
}

static void record_completion(const exchange *x, double now) {
    if (!x->usage.generated) return;
    completion_record_set(x->service->last_completion,
                          &(completion_figures){.prompt_tokens = x->usage.prompt,
                                                .completion_tokens = x->usage.generated,
                                                .seconds = now - x->start_time,
                                                .finish = x->finish});
}

static void process_event(exchange *x, const mach_event *event, double now) {
    const token_usage *before = &x->finished_usage;
    x->usage = (token_usage){
        .prompt = before->prompt + event->prompt_tokens,
        .cached = before->cached + event->cached_tokens,
        .generated = before->generated + event->generated_tokens,
        .reasoning = before->reasoning + event->reasoning_tokens,
    };
    x->cache = reply_cache_report(x->replies[x->current]);
    if (event->kind == MACH_EVENT_TOKEN) {
        if (x->usage.generated == 1) x->first_token_time = now;
        x->last_token_time = now;
        prompt_log_add_token(&x->prompt_log, event);
    }
    if (event->kind == MACH_EVENT_FINISH) x->finish = event->finish;
    if (event->kind == MACH_EVENT_DONE) {
        x->finished_usage = x->usage;
        prompt_log_write_replies(&x->prompt_log, x->current);
        mach_reply_close(x->replies[x->current++]);
        x->ended = x->current == x->reply_count;
        if (!x->ended) return;
        record_completion(x, now);
        x->endpoint->write_end(x);
        end_body(x);
    } else if (event->kind != MACH_EVENT_TIMEOUT) {
        if (event->kind != MACH_EVENT_REASONING || !x->hides_reasoning) x->endpoint->write_event(x, event);
    } else if (x->endpoint->while_waiting) {
        x->endpoint->while_waiting(x);
    }
}

void exchange_advance(exchange *x, double seconds) {
    const mach_event *event;
    if (mach_reply_next(x->replies[x->current], seconds, &event, &x->error.cause) != MACH_OK) {
        exchange_fail(x);
        return;
    }
    double now = platform_seconds();
    size_t size = x->out.size;
    process_event(x, event, now);
    if (x->streamed && x->out.size == size && now - x->last_output >= HEARTBEAT_SECONDS)
        x->endpoint->write_heartbeat(x);
    if (x->out.size > size) x->last_output = now;
    check_memory(x);
}

void exchange_summarize(const exchange *x, buffer *line) {
    const token_usage *u = &x->usage;
    if (u->prompt) {
        buffer_printf(line, ", %d prompt tokens, %d cached%s", u->prompt, u->cached,
                      x->cache.from_disk ? " on disk" : "");
        if (x->cache.diverged_at >= 0) buffer_printf(line, " (diverged at %d)", x->cache.diverged_at);
        buffer_printf(line, ", %d generated", u->generated);
    }
    if (u->generated) buffer_printf(line, ", first after %.3f s", x->first_token_time - x->start_time);
    if (x->last_token_time > x->first_token_time && x->reply_count == 1)
        buffer_printf(line, ", %.1f tokens/s",
                      (u->generated - 1) / (x->last_token_time - x->first_token_time));

    /* A message about the request may quote it, so only those about the server are logged. */
    const api_error *e = &x->error;
    if (e->cause.status == MACH_OK) return;
    if (api_error_status(e) >= 500 || e->cause.status == MACH_ERR_BUSY)
        buffer_printf(line, ", failed: %s", e->cause.message);
    else if (e->cause.status == MACH_ERR_CONTEXT)
        buffer_printf(line, ", refused: %d tokens in a context of %d", e->prompt_tokens, e->context);
    else if (*e->field || e->code)
        buffer_printf(line, ", refused: %s", *e->field ? e->field : e->code);
}

void exchange_close(exchange *x) {
    cancel(x);
    if (x->state) x->endpoint->release(x->state);
    mach_request_free(x->request);
    buffer_free(&x->out);
    hold_release(&x->hold);
}
