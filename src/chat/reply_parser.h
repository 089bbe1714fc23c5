/* The reply parser (vLLM's reasoning parser, tool parser and stop checker in one): it turns a choice's tokens
 * into deltas of reasoning, answer and calls, in whole characters, up to a stop string.
 *
 * A call begins at `call_open`. Models slip, so at the start of a line these open one too: `name_open` by
 * itself, or after a `call_open` without its newline, if it names a tool that can be called; and Granite's
 * list after a <tool_call> in plain text. grammar/value_end.h has the slips at a value's end.
 *
 * It is a plain value with no storage of its own: what it holds back is always a count of newlines, or a
 * prefix of a character, a call's opening or a stop string. So it runs on the engine's thread without
 * allocating, and a copy of it is a state to roll back to. */
#pragma once

#include "chat/call_parser.h"
#include "text/utf8_decoder.h"

enum { MAX_STOPS = 32, MAX_STOP_BYTES = 1024 };

typedef struct stop_string {
    size_t size; /* 1 to MAX_STOP_BYTES */
    char text[MAX_STOP_BYTES + 1];
    uint16_t failure[MAX_STOP_BYTES]; /* the Knuth-Morris-Pratt table */
} stop_string;

void stop_string_init(stop_string *stop, const char *text, size_t size); /* of valid UTF-8 */

typedef enum {
    PART_UNDECIDED, /* nothing but newlines so far, so the model may yet open a think block */
    PART_REASONING,
    PART_ANSWER, /* from here on, think tokens are text */
} reply_part;

/* Its pointers are borrowed. */
typedef struct reply_parser_options {
    const chat_syntax *syntax;
    int32_t think_open; /* tokens, or -1 */
    int32_t think_close;
    const stop_string *stops;
    int stop_count;
    const grammar *tools; /* names those that may be called. If NULL, the markers of calls are text */
    bool constrained;     /* the answer follows that grammar */
    bool trims_start; /* newlines that open the answer are dropped, as they always are after a think block */
    reply_part first_part; /* where the prompt leaves off */
} reply_parser_options;

typedef struct reply_parser {
    reply_parser_options options;
    reply_part part;
    bool trims_start; /* of this part */
    bool has_text;    /* this part has had more than newlines */

    /* What is held back. */
    utf8_decoder decoder;
    size_t held_newlines; /* those beside a marker are dropped */
    size_t held_size;     /* the bytes of `opening` that follow them */
    bool held_at_line_start;
    bool after_mention; /* the last line ended with a `call_open` that opened no call, so this one does not
                           either */
    uint16_t matched[MAX_STOPS]; /* the bytes of each stop string that end the answer */

    const stop_string *stopped; /* the one that ended the answer; nothing is parsed after it */
    bool in_call;               /* `call` gets the bytes, and `part` is where it began */
    call_parser call;
    int calls; /* that have ended */

    /* The text that may open a call. If the last token opened one where no grammar could, which is in the
     * reasoning or by a slip, it is the proper spelling of all of that call so far, and `catch_up_size` is
     * its size: the grammar's matcher has yet to see it. */
    char opening[3 * MAX_MARKER_BYTES + MAX_TOOL_NAME + 1];
    size_t catch_up_size;
} reply_parser;

reply_parser reply_parser_make(const reply_parser_options *options);

static inline bool is_reasoning(const reply_parser *p) {
    return p->part == PART_REASONING && !p->in_call;
}

/* Where a parser emits. The owner frees `emitter`. */
typedef struct parser_output {
    delta_list *deltas; /* borrowed */
    call_emitter emitter;
} parser_output;

/* Adds this token's deltas to `out`. With a NULL `out` it only tracks the state. */
void reply_parser_feed(reply_parser *p, int32_t token, const char *bytes, size_t size, parser_output *out);

/* The same for a control token, which is no text, but ends the answer if a stop string spells it. */
void reply_parser_feed_control(reply_parser *p, int32_t token, const char *bytes, size_t size,
                               parser_output *out);

/* Emits what is still held back, when no more tokens will come. False if that cuts a call short. */
bool reply_parser_finish(reply_parser *p, parser_output *out);
