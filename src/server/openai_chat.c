/* POST /v1/chat/completions. */
#include <stdlib.h>

#include "server/endpoints.h"
#include "server/openai.h"

static mach_status append_text(field f, buffer *out) {
    TRY(field_require(f, json_type_string));
    size_t size;
    const char *text = field_text(f, &size);
    buffer_append(out, text, size);
    return MACH_OK;
}

/* Parts are joined with nothing between them, as templates that take parts join them. */
static mach_status read_content(field content, chat_message *m) {
    if (field_is(content, json_type_string)) return append_text(content, &m->text);
    if (!content.value && m->role == ROLE_ASSISTANT) return MACH_OK;
    if (!field_is(content, json_type_array)) return REFUSE(content, "must be a string or an array of parts");
    for (size_t i = 0; i < field_count(content); i++) {
        field part = field_item(content, i), type = field_member(part, "type");
        TRY(field_require(part, json_type_object));
        if (!field_equals(type, "text") && !field_equals(type, "refusal"))
            return REFUSE(type, "must be \"text\": Mach does not support images, audio or files");
        TRY(append_text(field_member(part, field_word(type)), &m->text));
    }
    return MACH_OK;
}

static mach_status refuse_tool_use(field message) {
    field role = field_member(message, "role");
    if (field_equals(role, "tool") || field_equals(role, "function"))
        return REFUSE(role, "cannot be \"%s\": Mach does not support tool calls", field_word(role));
    field calls = field_member(message, "tool_calls");
    TRY(field_allow(calls, json_type_array));
    if (!field_count(calls)) calls = field_member(message, "function_call");
    return calls.value ? REFUSE(calls, "must be left out: Mach does not support tool calls") : MACH_OK;
}

static mach_status read_message(field message, conversation *c) {
    TRY(field_require(message, json_type_object));
    TRY(refuse_tool_use(message));
    field role = field_member(message, "role");
    chat_message *m;
    TRY(field_blame(role, conversation_add(c, field_word(role), &m, &role.error->cause)));
    TRY(read_content(field_member(message, "content"), m));

    static const char *const spellings[] = {"reasoning_content", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(spellings) && !m->reasoning.size; i++) {
        field reasoning = field_member(message, spellings[i]);
        if (reasoning.value) TRY(append_text(reasoning, &m->reasoning));
    }
    return MACH_OK;
}

static mach_status read_effort(field effort, conversation *c) {
    static const char *const levels[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    if (!effort.value) return MACH_OK;
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        if (!field_equals(effort, levels[i])) continue;
        TRY(conversation_set_thinking(c, i > 0, &effort.error->cause));
        return conversation_set(c, "reasoning_effort", effort.value, &effort.error->cause);
    }
    return REFUSE(effort, "must be none, minimal, low, medium, high, xhigh or max");
}

/* Templates test these with `is false`, so "false" or 0 would silently mean the opposite. */
static mach_status read_thinking(field object, conversation *c) {
    static const char *const names[] = {"enable_thinking", "preserve_thinking"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        field f = field_member(object, names[i]);
        TRY(field_allow(f, json_type_boolean));
        if (f.value) TRY(conversation_set(c, names[i], f.value, &f.error->cause));
    }
    return MACH_OK;
}

/* From the most general spelling to the most particular, which wins. */
static mach_status read_switches(field body, conversation *c) {
    TRY(read_effort(field_member(body, "reasoning_effort"), c));
    TRY(read_thinking(body, c));
    field kwargs = field_member(body, "chat_template_kwargs");
    TRY(field_allow(kwargs, json_type_object));
    if (!kwargs.value) return MACH_OK;
    json_object_object_foreach(kwargs.value, name, value) {
        if (value) TRY(field_blame(kwargs, conversation_set(c, name, value, &body.error->cause)));
    }
    return read_thinking(kwargs, c);
}

mach_status openai_read_conversation(field body, mach_request *request) {
    field messages = field_member(body, "messages");
    TRY(read_switches(body, &request->conversation));
    TRY(field_require(messages, json_type_array));
    for (size_t i = 0; i < field_count(messages); i++)
        TRY(read_message(field_item(messages, i), &request->conversation));
    return MACH_OK;
}

static mach_status read_logprobs(field body, mach_request *request) {
    bool wanted = false;
    TRY(field_flag(field_member(body, "logprobs"), &wanted));
    field top = field_member(body, "top_logprobs");
    request->logprobs = 0;
    TRY(openai_read_setting(top, "logprobs", request));
    if (!wanted && request->logprobs) return REFUSE(top, "needs logprobs to be true");
    if (!wanted) request->logprobs = -1;
    return MACH_OK;
}

/* Leaves the object open. */
static void write_entry(buffer *out, const mach_token *token) {
    buffer_puts(out, "{\"token\":");
    openai_write_token(out, token);
    buffer_puts(out, ",\"logprob\":");
    openai_write_logprob(out, token->logprob);
    buffer_puts(out, ",\"bytes\":[");
    for (size_t i = 0; i < token->size; i++)
        buffer_printf(out, "%s%d", i ? "," : "", (unsigned char)token->bytes[i]);
    buffer_puts(out, "]");
}

static void add_logprobs(const openai_reply *r, openai_choice *c, const mach_event *event) {
    (void)r;
    buffer *out = list_next(&c->logprobs[0]);
    write_entry(out, &event->token);
    buffer_puts(out, ",\"top_logprobs\":[");
    for (int i = 0; i < event->top_count; i++) {
        write_entry(out, &event->top[i]);
        buffer_puts(out, i + 1 < event->top_count ? "}," : "}");
    }
    buffer_puts(out, "]}");
}

/* A choice's first delta has the shape of a whole message. Later ones hold only what is new. */
static void write_text(exchange *x, const openai_choice *c) {
    buffer *out = &x->out;
    bool content = !c->announced || c->text.size;
    buffer_puts(out, x->streamed ? "\"delta\":{" : "\"message\":{");
    if (!c->announced) buffer_puts(out, "\"role\":\"assistant\",");
    if (c->reasoning.size) {
        buffer_puts(out, "\"reasoning_content\":");
        json_quote(out, c->reasoning.data, c->reasoning.size);
        if (content) buffer_puts(out, ",");
    }
    if (content) {
        buffer_puts(out, "\"content\":");
        json_quote(out, c->text.data, c->text.size);
    }
    buffer_puts(out, "}");
}

static const openai_form form = {
    .id_prefix = "chatcmpl",
    .object = "chat.completion",
    .chunk_object = "chat.completion.chunk",
    .columns = {"content"},
    .add_logprobs = add_logprobs,
    .write_text = write_text,
};

static mach_status submit(exchange *x, openai_reply *r, field messages) {
    token_list prompt = {0};
    mach_status status = exchange_converse(x, r->request, messages, &prompt);
    if (status == MACH_OK && r->return_token_ids) list_add_tokens(&r->prompt_ids, &prompt);
    free(prompt.ids);
    return status;
}

static mach_status begin(exchange *x, field body) {
    openai_reply *r;
    TRY(openai_begin(x, body, &form, 1, &r));
    TRY(read_logprobs(body, r->request));
    field echo = field_member(body, "echo"), messages = field_member(body, "messages");
    if (json_object_get_boolean(echo.value)) return REFUSE(echo, "works only on /v1/completions");
    TRY(openai_read_conversation(body, r->request));
    TRY(submit(x, r, messages));
    for (int i = 0; x->streamed && i < r->choice_count; i++) openai_write_chunk(x, i);
    return MACH_OK;
}

const endpoint chat_endpoint = {
    begin, openai_write_error, openai_write_event, openai_write_heartbeat, openai_write_end, openai_release};
