/* The reply parser: one choice's tokens to reasoning and answer, in whole characters, up to a stop string.
 *
 * Its state is a plain value that points to no storage of its own: what it holds back is always a count of
 * newlines, the start of a character or the start of a stop string. So it can run on the engine's thread
 * without allocating, and a copy of it is a point to rewind to. */
#pragma once

#include "base/buffer.h"
#include "chat/utf8.h"

enum { MAX_STOPS = 32, MAX_STOP_BYTES = 1024 };

typedef struct stop_string {
    size_t size; /* 1 to MAX_STOP_BYTES */
    char text[MAX_STOP_BYTES + 1];
    uint16_t border[MAX_STOP_BYTES]; /* [i]: the longest proper prefix of text[0..i] that also ends it */
} stop_string;

void stop_prepare(stop_string *stop, const char *text, size_t size); /* of valid UTF-8 */

typedef enum {
    PART_OPENING, /* nothing but newlines so far, so the model may yet open a think block */
    PART_REASONING,
    PART_ANSWER, /* from here on, think tags are text */
} reply_part;

/* Set the first five fields, and leave the others zero. */
typedef struct reply_parser {
    reply_part part;
    int32_t think_open, think_close; /* or -1 */
    const stop_string *stops;        /* borrowed */
    int stop_count;

    const stop_string *stopped; /* the one that ended the answer; nothing is parsed after it */
    utf8_decoder decoder;
    bool said;     /* the reasoning has more than newlines */
    bool framing;  /* the newlines that follow a think block are being dropped */
    size_t blanks; /* newlines that are held back, since those beside a think tag only frame it */
    uint16_t matched[MAX_STOPS];
} reply_parser;

typedef struct parsed_text {
    buffer reasoning, answer;
} parsed_text;

/* Appends the text that this token releases to `out`, which may be NULL. */
void parser_feed(reply_parser *p, int32_t token, const char *bytes, size_t size, parsed_text *out);

/* Releases what is still held back, when no more tokens will come. */
void parser_finish(reply_parser *p, parsed_text *out);
