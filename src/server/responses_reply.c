/* POST /v1/responses: its reply and its events. */
#include <stdlib.h>

#include "base/log.h"
#include "server/endpoints.h"
#include "server/items.h"
#include "server/openai.h"
#include "server/responses.h"

typedef struct response {
    item_list output;
    buffer settings; /* the members that repeat the request */
    int sequence;    /* the next event's number */
} response;

/* The words for each kind of item. */
static const struct {
    const char *type, *id_prefix, *part, *delta, *done;
} kinds[] = {
    [MACH_EVENT_REASONING] = {"reasoning", "rs", "reasoning_text", "response.reasoning_text.delta",
                              "response.reasoning_text.done"},
    [MACH_EVENT_TEXT] = {"message", "msg", "output_text", "response.output_text.delta",
                         "response.output_text.done"},
    [MACH_EVENT_CALL] = {"function_call", "fc", NULL, "response.function_call_arguments.delta",
                         "response.function_call_arguments.done"},
};

static void write_id(exchange *x, const char *key, const item *it) {
    buffer_printf(&x->out, ",\"%s\":\"%s_%s_%zu\"", key, kinds[it->kind].id_prefix, x->id, it->index);
}

static void write_text(buffer *out, const char *key, const char *text, size_t size) {
    buffer_printf(out, ",\"%s\":", key);
    json_quote(out, text, size);
}

static void write_part(buffer *out, const item *it) {
    buffer_printf(out, "{\"type\":\"%s\"", kinds[it->kind].part);
    write_text(out, "text", it->text.data, it->text.size);
    buffer_puts(out, it->kind == MACH_EVENT_TEXT ? ",\"annotations\":[],\"logprobs\":[]}" : "}");
}

/* The model knows a namespace's member by one dotted name, and the client by two. */
static void write_call(exchange *x, const item *it) {
    const chat_tool *tool = conversation_find_tool(&x->request->conversation, "", it->name.data);
    size_t prefix = tool ? tool->prefix : 0;
    buffer_printf(&x->out, ",\"call_id\":\"call_%s_%zu\"", x->id, it->index);
    if (prefix) write_text(&x->out, "namespace", it->name.data, prefix - 1);
    write_text(&x->out, "name", it->name.data + prefix, it->name.size - prefix);
    write_text(&x->out, "arguments", it->text.data, it->text.size);
}

static void write_item(exchange *x, const item *it) {
    static const char *const states[] = {
        [ITEM_OPEN] = "in_progress", [ITEM_COMPLETE] = "completed", [ITEM_CUT] = "incomplete"};
    buffer *out = &x->out;
    buffer_printf(out, "{\"type\":\"%s\",\"status\":\"%s\"", kinds[it->kind].type, states[it->state]);
    write_id(x, "id", it);
    if (it->kind == MACH_EVENT_CALL) {
        write_call(x, it);
    } else {
        buffer_puts(out, it->kind == MACH_EVENT_TEXT ? ",\"role\":\"assistant\"" : ",\"summary\":[]");
        buffer_puts(out, ",\"content\":[");
        if (it->text.size) write_part(out, it);
        buffer_puts(out, "]");
    }
    buffer_puts(out, "}");
}

static void begin_event(exchange *x, const char *type) {
    response *r = x->state;
    event_begin(&x->out, type);
    buffer_printf(&x->out, ",\"sequence_number\":%d", r->sequence++);
}

static void item_event(exchange *x, const char *type, const item *it) {
    begin_event(x, type);
    buffer_printf(&x->out, ",\"output_index\":%zu,\"item\":", it->index);
    write_item(x, it);
    event_end(&x->out);
}

static void begin_inner_event(exchange *x, const char *type, const item *it) {
    begin_event(x, type);
    write_id(x, "item_id", it);
    buffer_printf(&x->out, ",\"output_index\":%zu", it->index);
    if (it->kind != MACH_EVENT_CALL) buffer_puts(&x->out, ",\"content_index\":0");
}

static void part_event(exchange *x, const char *type, const item *it) {
    if (it->kind == MACH_EVENT_CALL) return;
    begin_inner_event(x, type, it);
    buffer_puts(&x->out, ",\"part\":");
    write_part(&x->out, it);
    event_end(&x->out);
}

static void text_event(exchange *x, const char *type, const item *it, const char *key, const char *text,
                       size_t size) {
    begin_inner_event(x, type, it);
    write_text(&x->out, key, text, size);
    if (it->kind == MACH_EVENT_TEXT) buffer_puts(&x->out, ",\"logprobs\":[]");
    event_end(&x->out);
}

static void open_item(exchange *x, const item *it) {
    item_event(x, "response.output_item.added", it);
    part_event(x, "response.content_part.added", it);
}

static void add_to_item(exchange *x, const item *it, const char *text, size_t size) {
    text_event(x, kinds[it->kind].delta, it, "delta", text, size);
}

static void close_item(exchange *x, const item *it) {
    const char *key = it->kind == MACH_EVENT_CALL ? "arguments" : "text";
    text_event(x, kinds[it->kind].done, it, key, it->text.data, it->text.size);
    part_event(x, "response.content_part.done", it);
    item_event(x, "response.output_item.done", it);
}

static const item_writer output_writer = {open_item, add_to_item, close_item};

static void write_usage(buffer *out, const token_usage *u) {
    buffer_printf(
        out,
        "{\"input_tokens\":%d,\"input_tokens_details\":{\"cached_tokens\":%d,\"cache_write_tokens\":0},"
        "\"output_tokens\":%d,\"output_tokens_details\":{\"reasoning_tokens\":%d},"
        "\"total_tokens\":%d}",
        u->prompt, u->cached, u->generated, u->reasoning, u->prompt + u->generated);
}

/* Until the end, the output is only in the events. */
static void write_response(exchange *x, const char *status) {
    const response *r = x->state;
    buffer *out = &x->out;
    buffer_printf(out, "{\"id\":\"resp_%s\",\"object\":\"response\",\"created_at\":%lld,\"status\":\"%s\"",
                  x->id, x->created, status);
    write_text(out, "model", x->service->model_id, strlen(x->service->model_id));
    buffer_append(out, r->settings.data, r->settings.size);
    buffer_puts(out, ",\"output\":[");
    for (size_t i = 0; x->ended && i < r->output.count; i++) {
        if (i) buffer_puts(out, ",");
        write_item(x, &r->output.items[i]);
    }
    bool cut = r->output.finish == MACH_FINISH_LENGTH && x->ended;
    buffer_printf(
        out, "],\"incomplete_details\":%s,\"usage\":", cut ? "{\"reason\":\"max_output_tokens\"}" : "null");
    if (x->ended)
        write_usage(out, &x->usage);
    else
        buffer_puts(out, "null");
    if (x->error.cause.status == MACH_OK) {
        buffer_puts(out, ",\"error\":null}");
    } else {
        buffer_puts(out, ",\"error\":{\"code\":\"server_error\"");
        write_text(out, "message", x->error.cause.message, strlen(x->error.cause.message));
        buffer_puts(out, "}}");
    }
}

static void response_event(exchange *x, const char *type, const char *status) {
    begin_event(x, type);
    buffer_puts(&x->out, ",\"response\":");
    write_response(x, status);
    event_end(&x->out);
}

static void repeat_settings(buffer *out, field body, const sampling_params *sampling) {
    static const char *const members[][2] = {
        {"instructions", "null"},    {"max_output_tokens", "null"},
        {"metadata", "{}"},          {"parallel_tool_calls", "true"},
        {"reasoning", "null"},       {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"tool_choice", "\"auto\""}, {"tools", "[]"},
    };
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        json_object *given = json_member(body.value, members[i][0]);
        buffer_printf(out, ",\"%s\":%s", members[i][0], given ? "" : members[i][1]);
        if (given) json_write(out, given);
    }
    buffer_printf(out, ",\"temperature\":%g,\"top_p\":%g,\"store\":false", (double)sampling->temperature,
                  (double)sampling->top_p);
}

/* Codex heeds neither comments nor pings. */
static void write_heartbeat(exchange *x) {
    response_event(x, "response.in_progress", "in_progress");
}

/* Without a turn of the assistant's, compacting has been tried or has nothing to remove. Without tools, this
 * is the request that compacts, which Codex does shorten on an error. */
static bool can_compact(const exchange *x) {
    const conversation *c = &x->request->conversation;
    bool answered = false;
    for (size_t i = 0; i < c->count; i++) answered |= c->messages[i].role == ROLE_ASSISTANT;
    return x->overflow_as_usage && x->streamed && answered && c->tool_count;
}

/* After an error for an overflow, Codex sends the same history for ever. It compacts and goes on after an
 * empty response that counts the prompt and leaves the turn open. */
static mach_status ask_to_compact(exchange *x) {
    response *r = x->state;
    log_info("asking the client to compact: %d tokens in a context of %d", x->error.prompt_tokens,
             x->error.context);
    int prompt = x->error.prompt_tokens;
    x->error = (api_error){0};
    response_event(x, "response.created", "in_progress");
    buffer_puts(&r->settings, ",\"end_turn\":false");
    x->usage.prompt = prompt;
    x->ended = true;
    response_event(x, "response.completed", "completed");
    x->usage.prompt = 0; /* none was computed */
    return r->settings.failed ? FAIL_MEMORY(&x->error.cause) : MACH_OK;
}

static mach_status begin(exchange *x, field body) {
    TRY(responses_read(x, body));
    response *r = x->state = calloc(1, sizeof *r);
    if (r) repeat_settings(&r->settings, body, &x->request->sampling);
    if (!r || r->settings.failed) return FAIL_MEMORY(&x->error.cause);
    mach_status status = exchange_converse(x, x->request, field_member(body, "input"), NULL);
    if (status == MACH_ERR_CONTEXT && can_compact(x)) return ask_to_compact(x);
    if (status != MACH_OK || !x->streamed) return status;
    r->output.writer = &output_writer;
    response_event(x, "response.created", "in_progress");
    write_heartbeat(x);
    return MACH_OK;
}

static void write_error(exchange *x) {
    if (x->streamed)
        response_event(x, "response.failed", "failed");
    else
        openai_write_error(x);
}

static void write_event(exchange *x, const mach_event *event) {
    items_take(&((response *)x->state)->output, x, event);
}

static void write_end(exchange *x) {
    const response *r = x->state;
    bool cut = r->output.finish == MACH_FINISH_LENGTH;
    const char *status = cut ? "incomplete" : "completed";
    if (x->streamed) {
        response_event(x, cut ? "response.incomplete" : "response.completed", status);
    } else {
        write_response(x, status);
        buffer_puts(&x->out, "\n");
    }
}

static void release(void *state) {
    response *r = state;
    items_free(&r->output);
    buffer_free(&r->settings);
    free(r);
}

const endpoint responses_endpoint = {begin, write_error, write_event, write_heartbeat, write_end, release};
