/* The conversation of `mach run`. Answers go to standard output, and all else to standard error. */
#pragma once

#include "cli/client.h"

typedef struct turn {
    buffer question;
    buffer reasoning;
    buffer answer;
} turn;

typedef struct session {
    const cli_options *options;
    client *client;
    int context;
    bool raw;      /* the model only continues each text, and no turn is kept */
    buffer images; /* a fragment of JSON: the parts that go before the first question */

    /* Slash commands may change these. */
    buffer system;
    int thinking; /* 0 or 1; -1 leaves it to the model */
    bool verbose;

    turn *turns;
    size_t count;
    size_t capacity;
} session;

/* A bad image shows here, before anything is typed. Close the session even if this fails. */
mach_status session_open(session *s, const cli_options *options, mach_err *err);
void session_close(session *s);

/* Shows the reply to `text`, which is UTF-8. The conversation keeps both if the model answered anything, and
 * else neither. Its oldest turns make room when the context is full. */
mach_status session_ask(session *s, const char *text, mach_err *err);

/* Forgets the turns and the images. */
void session_clear(session *s);
