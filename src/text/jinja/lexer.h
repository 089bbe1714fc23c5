/* Cuts a template into tokens, and applies its whitespace control with trim_blocks and lstrip_blocks on. */
#pragma once

#include "text/jinja/value.h"

typedef enum {
    LEXEME_END,
    LEXEME_TEXT,    /* outside the tags */
    LEXEME_LITERAL, /* a string or a number */
    LEXEME_WORD,    /* a name or a keyword */
    LEXEME_SIGN,    /* an operator, a bracket, or one of {{ }} {% %} */
} lexeme_kind;

typedef struct lexeme {
    lexeme_kind kind;
    int line;
    string spelling;
    value value; /* of text and literals */
} lexeme;

/* The last lexeme is LEXEME_END. They point into the sandbox, not into `source`, which may be any bytes. */
const lexeme *lexer_run(sandbox *box, const char *source, size_t size);
