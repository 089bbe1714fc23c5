/* Writing rules, and the rules for JSON values. */
#pragma once

#include "grammar/rules.h"
#include "grammar/schema/schema.h"

typedef LIST(rule_id) rule_list;
typedef LIST(phrase) phrase_list;

typedef struct writer {
    budget *budget;
    LIST(rule) rules;
    catalog texts;        /* their rules, so that each automaton is kept once */
    LIST(node *) waiting; /* nodes whose rules are still to be filled in */
    uint32_t settled;     /* the rules below this have their heights */
    rule_id space, colon; /* a space or nothing; and ":" before that */
} writer;

void writer_begin(writer *w, budget *b);

/* These copy the arrays, but the bytes of a phrase must last as long as the grammar. */
rule_id write_parts(writer *w, rule_kind kind, const rule_id *parts, size_t count);
rule_id write_phrases(writer *w, phrase_list phrases);
rule_id write_phrase(writer *w, const char *text, rule_id next);
rule_id write_text(writer *w, rule_kind kind, language text);

#define WRITE_PARTS(w, kind, ...)                                                                            \
    write_parts(w, kind, (rule_id[]){__VA_ARGS__}, sizeof((rule_id[]){__VA_ARGS__}) / sizeof(rule_id))

/* How an object's entries are written. */
typedef struct entry_syntax {
    rule_kind kind;
    phrase (*member)(void *context, const member *m);
    rule_id (*extra)(void *context, const extra *e); /* its keys no longer include the members' names */
    void *context;
} entry_syntax;

rule_id write_object(writer *w, schema *s, const shape *p, const entry_syntax *syntax);
rule_id write_shape(writer *w, schema *s, const shape *p);

/* The rule is filled in by writer_settle, which is how it can come to contain itself. */
rule_id write_node(writer *w, node *n);

/* Completes the rules written so far, whose nodes belong to `s`, and works out their heights. */
void writer_settle(writer *w, schema *s);

const char *write_quoted(budget *b, const char *text); /* as a JSON string, in scratch memory */
