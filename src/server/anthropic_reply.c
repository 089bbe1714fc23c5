/* POST /v1/messages and /v1/messages/count_tokens: their replies, events and errors. */
#include <stdlib.h>

#include "base/platform.h"
#include "server/anthropic.h"
#include "server/arguments.h"
#include "server/endpoints.h"
#include "server/items.h"

/* Clients only hand a signature back, so any will do. */
#define SIGNATURE "\"signature\":\"mach\""

enum { PING_SECONDS = 240 }; /* Claude Code gives up on a stream of pings alone after 600 s */

typedef struct message {
    item_list blocks;
    arguments_scan streamed; /* of the open block, if it is a call */
} message;

/* A call that was cut short has the arguments that were finished, which is what the SDKs make of its stream.
 */
static void write_input(buffer *out, const item *call) {
    arguments_scan scan = {0};
    arguments_advance(&scan, &call->text);
    buffer text = {0};
    buffer_append(&text, call->text.data, scan.finished);
    buffer_puts(&text, "}");
    json_object *input = json_parse_object(text.data, text.size);
    buffer_puts(out, input ? text.data : "{}");
    out->failed |= text.failed;
    json_object_put(input);
    buffer_free(&text);
}

static void write_block(exchange *x, const item *it) {
    buffer *out = &x->out;
    if (it->kind == MACH_EVENT_CALL) {
        buffer_printf(out, "{\"type\":\"tool_use\",\"id\":\"toolu_%s_%zu\",\"name\":", x->id, it->index);
        json_quote(out, it->name.data, it->name.size);
        buffer_puts(out, ",\"input\":");
        write_input(out, it);
    } else {
        bool thinking = it->kind == MACH_EVENT_REASONING;
        buffer_puts(out, thinking ? "{\"type\":\"thinking\",\"thinking\":" : "{\"type\":\"text\",\"text\":");
        json_quote(out, it->text.data, it->text.size);
        if (thinking) buffer_puts(out, x->streamed ? ",\"signature\":\"\"" : "," SIGNATURE);
    }
    buffer_puts(out, "}");
}

static void begin_block_event(buffer *out, const char *type, const item *it) {
    event_begin(out, type);
    buffer_printf(out, ",\"index\":%zu", it->index);
}

static void open_block(exchange *x, const item *it) {
    ((message *)x->state)->streamed = (arguments_scan){0};
    begin_block_event(&x->out, "content_block_start", it);
    buffer_puts(&x->out, ",\"content_block\":");
    write_block(x, it);
    event_end(&x->out);
}

static void write_delta(exchange *x, const item *it, const char *text, size_t size) {
    static const char *const deltas[] = {[MACH_EVENT_REASONING] = "\"thinking_delta\",\"thinking\"",
                                         [MACH_EVENT_TEXT] = "\"text_delta\",\"text\"",
                                         [MACH_EVENT_CALL] = "\"input_json_delta\",\"partial_json\""};
    begin_block_event(&x->out, "content_block_delta", it);
    buffer_printf(&x->out, ",\"delta\":{\"type\":%s:", deltas[it->kind]);
    json_quote(&x->out, text, size);
    buffer_puts(&x->out, "}");
    event_end(&x->out);
}

static void add_to_block(exchange *x, const item *it, const char *text, size_t size) {
    if (it->kind == MACH_EVENT_CALL) {
        arguments_scan *scan = &((message *)x->state)->streamed;
        size_t sent = scan->safe;
        arguments_advance(scan, &it->text);
        if (scan->safe > sent) write_delta(x, it, it->text.data + sent, scan->safe - sent);
    } else {
        write_delta(x, it, text, size);
    }
}

static void close_block(exchange *x, const item *it) {
    if (it->kind == MACH_EVENT_REASONING) {
        begin_block_event(&x->out, "content_block_delta", it);
        buffer_puts(&x->out, ",\"delta\":{\"type\":\"signature_delta\"," SIGNATURE "}");
        event_end(&x->out);
    }
    begin_block_event(&x->out, "content_block_stop", it);
    event_end(&x->out);
}

static const item_writer block_writer = {open_block, add_to_block, close_block};

static void write_stop(exchange *x) {
    static const char *const reasons[] = {[MACH_FINISH_END] = "end_turn",
                                          [MACH_FINISH_STOP] = "stop_sequence",
                                          [MACH_FINISH_LENGTH] = "max_tokens",
                                          [MACH_FINISH_CALLS] = "tool_use"};
    const item_list *blocks = x->state;
    const token_usage *u = &x->usage;
    bool full = blocks->finish == MACH_FINISH_LENGTH && u->generated < x->request->max_tokens &&
                u->prompt + u->generated >= engine_context(x->service->model->engine);
    buffer_printf(&x->out, "\"stop_reason\":\"%s\",\"stop_sequence\":",
                  full ? "model_context_window_exceeded" : reasons[blocks->finish]);
    if (blocks->stop.size)
        json_quote(&x->out, blocks->stop.data, blocks->stop.size);
    else
        buffer_puts(&x->out, "null");
}

/* The three counts of input add up to the prompt. */
static void write_usage(buffer *out, const token_usage *u) {
    buffer_printf(out,
                  ",\"usage\":{\"input_tokens\":%d,\"cache_creation_input_tokens\":0,"
                  "\"cache_read_input_tokens\":%d,\"output_tokens\":%d}",
                  u->prompt - u->cached, u->cached, u->generated);
}

static void write_message(exchange *x, const token_usage *usage) {
    const item_list *blocks = x->state;
    buffer *out = &x->out;
    buffer_printf(out, "{\"id\":\"msg_%s\",\"type\":\"message\",\"role\":\"assistant\",\"model\":", x->id);
    json_quote_text(out, x->service->model_id);
    buffer_puts(out, ",\"content\":[");
    for (size_t i = 0; i < blocks->count; i++) {
        if (i) buffer_puts(out, ",");
        write_block(x, &blocks->items[i]);
    }
    buffer_puts(out, "],");
    if (x->ended)
        write_stop(x);
    else
        buffer_puts(out, "\"stop_reason\":null,\"stop_sequence\":null");
    write_usage(out, usage);
    buffer_puts(out, "}");
}

/* A reply that starts in a think block has that block from the start, for heartbeats to go into. */
static mach_status begin(exchange *x, field body) {
    TRY(anthropic_read(x, body));
    item_list *blocks = x->state = calloc(1, sizeof(message));
    if (!blocks) return FAIL_MEMORY(&x->error.cause);
    chat_prompt prompt = {0};
    mach_status status = exchange_converse(x, x->request, field_member(body, "messages"), &prompt);
    prompt_free(&prompt);
    TRY(status);

    if (x->streamed) {
        blocks->writer = &block_writer;
        event_begin(&x->out, "message_start");
        buffer_puts(&x->out, ",\"message\":");
        write_message(x, &(token_usage){.prompt = (int)prompt.tokens.count});
        event_end(&x->out);
    }
    if (reply_is_reasoning(x->replies[0])) items_open(blocks, x, MACH_EVENT_REASONING, "", 0);
    return MACH_OK;
}

static void write_event(exchange *x, const mach_event *event) {
    items_take(x->state, x, event);
}

/* An empty delta is the one sign of life that every client heeds. It needs a block, and one that the reply
 * might not have had is opened only when pings will soon not do. */
static void write_heartbeat(exchange *x) {
    item_list *blocks = x->state;
    if (!blocks->count && platform_seconds() - x->began > PING_SECONDS)
        items_open(blocks, x, MACH_EVENT_REASONING, "", 0);
    if (items_current(blocks)) {
        write_delta(x, items_current(blocks), "", 0);
    } else {
        event_begin(&x->out, "ping");
        event_end(&x->out);
    }
}

static void write_end(exchange *x) {
    buffer *out = &x->out;
    if (!x->streamed) {
        write_message(x, &x->usage);
        buffer_puts(out, "\n");
        return;
    }
    event_begin(out, "message_delta");
    buffer_puts(out, ",\"delta\":{");
    write_stop(x);
    buffer_puts(out, "}");
    write_usage(out, &x->usage);
    event_end(out);
    event_begin(out, "message_stop");
    event_end(out);
}

static const char *error_type(unsigned status) {
    switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 429: return "rate_limit_error";
    case 503: return "overloaded_error";
    default: return status < 500 ? "invalid_request_error" : "api_error";
    }
}

static void write_error(exchange *x) {
    api_error e = x->error;
    /* Claude Code recognises an overflow, and compacts its history, by these very words. */
    if (e.cause.status == MACH_ERR_CONTEXT)
        error_set(&e.cause, MACH_ERR_CONTEXT, "prompt is too long: %d tokens > %d maximum", e.prompt_tokens,
                  MIN(e.context, e.prompt_tokens - 1));
    buffer_printf(&x->out, "%s{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":",
                  x->streamed ? "event: error\ndata: " : "", error_type(api_error_status(&e)));
    json_quote_text(&x->out, e.cause.message);
    buffer_puts(&x->out, x->streamed ? "}}\n\n" : "}}\n");
}

static void release(void *state) {
    items_free(state);
    free(state);
}

/* Counting needs no engine, so it never waits behind a generation. */
static mach_status count_tokens(exchange *x, field body) {
    TRY(anthropic_read(x, body));
    x->streamed = false;
    chat_prompt prompt = {0};
    mach_status status = prompt_encode(&x->request->conversation, &prompt, &x->error.cause);
    prompt_free(&prompt);
    buffer_printf(&x->out, "{\"input_tokens\":%zu}\n", prompt.tokens.count);
    return field_blame(field_member(body, "messages"), status);
}

const endpoint messages_endpoint = {begin, write_error, write_event, write_heartbeat, write_end, release};
const endpoint count_tokens_endpoint = {.begin = count_tokens, .write_error = write_error};
