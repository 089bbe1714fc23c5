/* The controller of one choice: it ends the choice at a stop string, closes its reasoning at the budget, and
 * holds its answer to the grammar. */
#pragma once

#include "chat/request.h"

enum { MAX_CLOSING_TOKENS = 4 };

/* What the choices of a reply share. Starts as {0}; constant once open. */
typedef struct reply_rules {
    const mach_model *model;
    int end_count;           /* of the model's end tokens: all or none */
    grammar *grammar;        /* NULL without tools and schema */
    grammar_calling calling; /* GRAMMAR_NO_CALL if no tool can be called */
    bool constrained;        /* the grammar is enforced, and does not just tell the types of arguments */
    bool owes_answer;        /* the reply may not end inside its reasoning */
    bool parallel_calls;
    int budget;                          /* of reasoning tokens */
    int32_t closing[MAX_CLOSING_TOKENS]; /* what is said when that runs out */
    int closing_count;
} reply_rules;

/* Close the rules even after a failure. */
mach_status rules_open(reply_rules *r, const mach_request *request, int prompt_tokens, mach_error *err);
void rules_close(reply_rules *r);

/* Hands a token to a parser. Control tokens and end tokens have no text. */
void rules_parse(const reply_rules *r, reply_parser *p, int32_t token, parser_output *out);

/* How far a choice has come, but for its matcher. */
typedef struct steering_place {
    reply_parser parser;
    int thought; /* tokens of reasoning */
    int forced;  /* the last so many tokens of `closing` are still to be said */
} steering_place;

/* Once it is submitted, only the engine's thread uses it. */
typedef struct steering {
    const reply_rules *rules;
    steering_place now, marked;
    matcher *matcher; /* NULL if the answer is free */
    uint32_t *mask;
} steering;

/* The rules must outlive it. Close it even after a failure; closing {0} is fine too. */
mach_status steering_open(steering *s, const reply_rules *rules, const reply_parser *start, mach_error *err);
void steering_close(steering *s);

controller steering_controller(steering *s);
