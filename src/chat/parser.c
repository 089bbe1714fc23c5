/* The reply parser: one choice's tokens to reasoning and answer, in whole characters, up to a stop string. */
#include "chat/parser.h"

#include <string.h>

/* How much of `stop` ends the text once `byte` is added, if `matched` bytes did before (Knuth-Morris-Pratt).
 */
static uint16_t stop_advance(const stop_string *stop, uint16_t matched, char byte) {
    while (matched && stop->text[matched] != byte) matched = stop->border[matched - 1];
    return matched + (stop->text[matched] == byte);
}

void stop_prepare(stop_string *stop, const char *text, size_t size) {
    *stop = (stop_string){.size = size};
    memcpy(stop->text, text, size);
    for (size_t i = 1; i < size; i++) stop->border[i] = stop_advance(stop, stop->border[i - 1], text[i]);
}

/* The answer's last bytes that may yet become a stop string. */
static const char *held_text(const reply_parser *p, size_t *size) {
    const char *text = "";
    *size = 0;
    for (int i = 0; i < p->stop_count; i++) {
        if (p->matched[i] <= *size) continue;
        text = p->stops[i].text;
        *size = p->matched[i];
    }
    return text;
}

/* The first stop string to be complete wins, and the longest of those that end together. */
static void take_answer(reply_parser *p, char byte, parsed_text *out) {
    if (p->stopped || (p->framing && byte == '\n')) return;
    p->framing = false;

    size_t before, after;
    const char *held = held_text(p, &before);
    for (int i = 0; i < p->stop_count; i++) {
        const stop_string *stop = &p->stops[i];
        p->matched[i] = stop_advance(stop, p->matched[i], byte);
        if (p->matched[i] == stop->size && (!p->stopped || stop->size > p->stopped->size)) p->stopped = stop;
    }
    if (!out) return;

    /* Of the held text and this byte, all is released but the last `after` bytes. */
    held_text(p, &after);
    if (p->stopped) after = p->stopped->size;
    buffer_append(&out->answer, held, after ? before + 1 - after : before);
    if (!after) buffer_append(&out->answer, &byte, 1);
}

static void take_reasoning(reply_parser *p, char byte, parsed_text *out) {
    if (byte == '\n') {
        p->blanks += p->said;
        return;
    }
    if (out) {
        for (size_t i = 0; i < p->blanks; i++) buffer_puts(&out->reasoning, "\n");
        buffer_append(&out->reasoning, &byte, 1);
    }
    p->blanks = 0;
    p->said = true;
}

/* No think block came, so the newlines before this point are the answer's. */
static void leave_opening(reply_parser *p, parsed_text *out) {
    if (p->part != PART_OPENING) return;
    p->part = PART_ANSWER;
    for (; p->blanks; p->blanks--) take_answer(p, '\n', out);
}

static void take(reply_parser *p, const char *text, size_t size, parsed_text *out) {
    for (size_t i = 0; i < size; i++) {
        if (text[i] != '\n') leave_opening(p, out);
        switch (p->part) {
        case PART_OPENING: p->blanks++; break;
        case PART_REASONING: take_reasoning(p, text[i], out); break;
        case PART_ANSWER: take_answer(p, text[i], out); break;
        }
    }
}

static void flush_character(reply_parser *p, parsed_text *out) {
    char text[UTF8_MAX_OUTPUT];
    take(p, text, utf8_flush(&p->decoder, text), out);
}

void parser_feed(reply_parser *p, int32_t token, const char *bytes, size_t size, parsed_text *out) {
    if (token == p->think_open || token == p->think_close) flush_character(p, out);
    if (p->part == PART_OPENING && token == p->think_open) {
        p->part = PART_REASONING;
        p->blanks = 0;
    } else if (p->part == PART_REASONING && token == p->think_close) {
        p->part = PART_ANSWER;
        p->framing = true;
    } else {
        char text[UTF8_MAX_OUTPUT];
        for (size_t i = 0; i < size; i++) take(p, text, utf8_push(&p->decoder, bytes[i], text), out);
    }
}

void parser_finish(reply_parser *p, parsed_text *out) {
    flush_character(p, out);
    leave_opening(p, out);
    size_t size;
    const char *held = held_text(p, &size);
    if (!p->stopped) buffer_append(&out->answer, held, size);
}
