/* Turns the conversation into requests, and keeps it within the context. */
#include "cli/session.h"

#include <limits.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/number.h"
#include "cli/reply_printer.h"
#include "text/json_writer.h"

/* ---- Requests ---- */

static void write_message(buffer *out, const char *role, const buffer *text, const buffer *reasoning) {
    json_begin_object(out, NULL);
    json_write_string(out, "role", role);
    json_write_buffer(out, "content", text);
    if (reasoning && reasoning->size) json_write_buffer(out, "reasoning_content", reasoning);
    json_end_object(out);
}

/* Images come before the words about them, as in the model's training. */
static void write_question(buffer *out, const buffer *images, const char *text) {
    json_begin_object(out, NULL);
    json_write_string(out, "role", "user");
    json_begin_array(out, "content");
    if (images) json_write_fragment(out, images);
    json_begin_object(out, NULL);
    json_write_string(out, "type", "text");
    json_write_string(out, "text", text);
    json_end_object(out);
    json_end_array(out);
    json_end_object(out);
}

/* Opens a body with the turns from `first` on, and then `text`. The first question has the images. */
static void begin_chat(buffer *out, const session *s, size_t first, const char *text) {
    json_begin_object(out, NULL);
    json_begin_array(out, "messages");
    if (s->system.size) write_message(out, "system", &s->system, NULL);
    for (size_t i = first; i < s->count; i++) {
        write_question(out, i == first ? &s->images : NULL, s->turns[i].question.data);
        write_message(out, "assistant", &s->turns[i].answer, &s->turns[i].reasoning);
    }
    write_question(out, first == s->count ? &s->images : NULL, text);
    json_end_array(out);
    if (s->thinking >= 0) json_write_bool(out, "enable_thinking", s->thinking);
}

static void write_settings(buffer *out, const cli_options *o) {
    const struct {
        const char *name;
        double value;
        bool given;
    } settings[] = {
        {"temperature", o->temperature, o->temperature >= 0},
        {"top_k", o->top_k, o->top_k >= 0},
        {"top_p", o->top_p, o->top_p >= 0},
        {"min_p", o->min_p, o->min_p >= 0},
        {"repetition_penalty", o->repetition_penalty, o->repetition_penalty > 0},
        {"presence_penalty", o->presence_penalty, !isnan(o->presence_penalty)},
        {"seed", o->seed, o->seed >= 0},
        {"max_tokens", o->max_tokens > 0 ? o->max_tokens : INT_MAX, true},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (settings[i].given) json_write_number(out, settings[i].name, settings[i].value, 15);
    json_write_bool(out, "stream", true);
    json_write_raw(out, "stream_options", "{\"include_usage\":true}");
}

static mach_status read_count(void *count, json_object *reply, mach_err *err) {
    (void)err;
    *(int *)count = json_object_get_int(json_member(reply, "count"));
    return MACH_OK;
}

static mach_status read_capabilities(void *self, json_object *reply, mach_err *err) {
    (void)err;
    session *s = self;
    json_object *serving = json_member(reply, "serving");
    s->context = json_object_get_int(json_member(serving, "context_length"));
    s->raw = s->options->raw_prompt || !json_object_get_boolean(json_member(serving, "chat"));
    return MACH_OK;
}

/* The tokens of the prompt that begin_chat writes; INT_MAX if they are too many to count. */
static mach_status measure(const session *s, size_t first, const char *text, int *count, mach_err *err) {
    buffer body = {0};
    *count = INT_MAX;
    begin_chat(&body, s, first, text);
    json_end_object(&body);
    mach_status status = client_ask(s->client, ASK_TOKENIZE, &body, read_count, count, err);
    buffer_free(&body);
    return status == MACH_ERR_CONTEXT ? MACH_OK : status;
}

/* ---- Turns ---- */

static void turn_free(turn *t) {
    buffer_free(&t->question);
    buffer_free(&t->reasoning);
    buffer_free(&t->answer);
}

static void forget(session *s, size_t count) {
    if (!count) return;
    for (size_t i = 0; i < count; i++) turn_free(&s->turns[i]);
    s->count -= count;
    memmove(s->turns, s->turns + count, s->count * sizeof *s->turns);
}

void session_clear(session *s) {
    forget(s, s->count);
    buffer_free(&s->images);
}

/* Keeps up to a quarter of the context for the reply. Forgetting costs the prefix cache, so it goes down to
 * half the context at once. Nothing is forgotten for a message that would not fit alone. */
static mach_status make_room(session *s, const char *text, mach_err *err) {
    int tokens, limit = s->options->max_tokens > 0 ? s->options->max_tokens : INT_MAX;
    if (!s->count) return MACH_OK;
    TRY(measure(s, 0, text, &tokens, err));
    /* That may have waited for a load, which may have changed the context. */
    TRY(client_ask(s->client, ASK_CAPABILITIES, NULL, read_capabilities, s, err));
    if (tokens <= s->context - MIN(s->context / 4, limit)) return MACH_OK;
    TRY(measure(s, s->count, text, &tokens, err));
    if (tokens >= s->context) return MACH_OK;

    size_t too_few = 0, enough = s->count;
    while (enough - too_few > 1) {
        size_t middle = (too_few + enough) / 2;
        TRY(measure(s, middle, text, &tokens, err));
        *(tokens <= s->context / 2 ? &enough : &too_few) = middle;
    }
    log_warning("the context of %d tokens is full, so the model forgets the first %zu of %zu turns",
                s->context, enough, s->count);
    forget(s, enough);
    return MACH_OK;
}

static void keep_turn(session *s, const char *text, reply_printer *p) {
    turn t = {.reasoning = p->reasoning.written, .answer = p->answer.written};
    buffer_puts(&t.question, text);
    if (!s->raw && t.answer.size && !t.question.failed &&
        array_reserve(&s->turns, &s->capacity, s->count + 1, sizeof t))
        s->turns[s->count++] = t;
    else
        turn_free(&t);
}

static mach_status ask_once(session *s, const char *text, bool *shown, mach_err *err) {
    TRY(make_room(s, text, err));
    buffer body = {0};
    if (s->raw) {
        json_begin_object(&body, NULL);
        json_write_string(&body, "prompt", text);
    } else {
        begin_chat(&body, s, 0, text);
    }
    write_settings(&body, s->options);
    json_end_object(&body);

    reply_printer printer = reply_printer_make(s->verbose);
    mach_status status =
        client_ask(s->client, s->raw ? ASK_COMPLETION : ASK_CHAT, &body, reply_printer_show, &printer, err);
    reply_printer_finish(&printer);
    *shown = printer.answer.written.size > 0;
    keep_turn(s, text, &printer);
    buffer_free(&body);
    return status;
}

/* When a GPU is lost, the next device begins afresh, unless that would repeat part of an answer. */
mach_status session_ask(session *s, const char *text, mach_err *err) {
    bool shown = false;
    mach_status status;
    do status = ask_once(s, text, &shown, err);
    while (status == MACH_ERR_BUSY && !shown);
    if (status != MACH_ERR_CONTEXT) return status;
    return FAIL(err, status,
                "the message does not fit in a context of %d tokens; send less, or raise the context",
                s->context);
}

/* ---- Opening ---- */

static mach_status write_image(buffer *out, const char *name, mach_err *err) {
    mapping file;
    TRY(file_map(name, &file, err));
    unsigned char *base64 = file.size <= INT_MAX / 2 ? malloc(CEIL_DIV(file.size, 3) * 4 + 1) : NULL;
    if (base64) {
        EVP_EncodeBlock(base64, file.data, (int)file.size);
        json_begin_object(out, NULL);
        json_write_string(out, "type", "image_url");
        json_begin_object(out, "image_url");
        json_write_format(out, "url", "data:;base64,%s", (const char *)base64);
        json_end_object(out);
        json_end_object(out);
    }
    mach_status status = base64 && !out->failed ? MACH_OK : FAIL_MEMORY(err);
    free(base64);
    file_unmap(&file);
    return status;
}

/* A refusal has the image's place in the request, which gives way to the file's name. */
static mach_status add_image(session *s, const char *name, mach_err *err) {
    int tokens;
    mach_err why;
    TRY(write_image(&s->images, name, err));
    mach_status status = measure(s, 0, "", &tokens, &why);
    if (status == MACH_OK) return MACH_OK;
    const char *place = strstr(why.message, " at messages["),
               *rest = place ? strchr(place + strlen(" at "), ' ') : NULL;
    if (!rest) return FAIL(err, status, "%s: %s", name, why.message);
    return FAIL(err, status, "%s: %.*s%s", name, (int)(place - why.message), why.message, rest);
}

/* The refusal of a chat says why the model has no template. */
static mach_status explain_raw(const session *s, mach_err *err) {
    const cli_options *o = s->options;
    mach_err why = {.message = "--raw-prompt applies no chat template"};
    if (!o->raw_prompt) measure(s, 0, "", &(int){0}, &why);
    if (o->system || o->images.count)
        return FAIL(err, MACH_ERR_ARGUMENT, "--%s cannot be used: %s", o->system ? "system" : "image",
                    why.message);
    if (!o->raw_prompt) log_warning("%s", why.message);
    return MACH_OK;
}

mach_status session_open(session *s, const cli_options *options, mach_err *err) {
    *s = (session){.options = options,
                   .thinking = options->thinking ? strcmp(options->thinking, "on") == 0 : -1,
                   .verbose = options->verbose};
    if (options->system) buffer_puts(&s->system, options->system);
    TRY(client_open(options, &s->client, err));
    TRY(client_ask(s->client, ASK_CAPABILITIES, NULL, read_capabilities, s, err));
    if (s->raw) return explain_raw(s, err);
    for (int i = 0; i < options->images.count; i++) TRY(add_image(s, options->images.items[i], err));
    return MACH_OK;
}

void session_close(session *s) {
    session_clear(s);
    free(s->turns);
    buffer_free(&s->system);
    client_close(s->client);
}
