/* Bytes that arrive in pieces, turned into whole, valid UTF-8. */
#pragma once

#include "text/unicode.h"

enum { UTF8_MAX_OUTPUT = 6 };

/* The start of an unfinished character. Starts as {0}. */
typedef struct utf8_decoder {
    uint8_t bytes[4], size;
} utf8_decoder;

/* Takes one byte, writes the characters that it completes, and returns their size. Each maximal run that
 * cannot become a character gives one U+FFFD, as the Unicode standard recommends. */
size_t utf8_push(utf8_decoder *d, char byte, char out[UTF8_MAX_OUTPUT]);

/* Ends the input: an unfinished character gives U+FFFD. */
size_t utf8_flush(utf8_decoder *d, char out[UTF8_MAX_OUTPUT]);

static inline bool utf8_is_valid(const char *text, size_t size) {
    return utf8_valid_prefix(text, size) == size;
}
