/* What a template can call: functions (builtins.c), filters, tests (predicates.c) and methods. */
#pragma once

#include "text/jinja/value.h"

typedef struct arguments {
    sequence positional;
    const dict *keywords; /* or NULL */
} arguments;

/* The argument at this position, or else of this name; or absent. */
value arguments_get(sandbox *box, arguments given, size_t position, string name);

enum { BUILTIN_MAX_PARAMETERS = 4 };

typedef struct invocation {
    sandbox *box;
    value self;                         /* what is filtered or tested, or whose method it is */
    value args[BUILTIN_MAX_PARAMETERS]; /* in the order of the parameters; absent where not given */
    arguments rest;                     /* for a "*": the positional arguments left over, and all keywords */
    int variant;
} invocation;

typedef struct builtin {
    const char *name;
    const char *parameters; /* such as "old new count?" or "name *": "?" marks an optional one */
    value (*run)(const invocation *in);
    int variant; /* tells apart the entries that share `run` */
} builtin;

/* Tables end with an entry that has no name. Returns NULL if the name is not there. */
const builtin *builtin_find(const builtin *table, string name);
value builtin_call(sandbox *box, const builtin *function, value self, arguments given);

void builtin_define_functions(sandbox *box, dict *globals);
const builtin *method_find(value self, string name);      /* or NULL */
const builtin *filter_find(sandbox *box, string name);    /* fails if there is none */
const builtin *predicate_find(sandbox *box, string name); /* fails if there is none */

/* These serve as methods of strings, and as filters of any value's printed form. */
value method_recase(const invocation *in);  /* variant: a letter_case */
value method_strip(const invocation *in);   /* "chars?"; variant: a strip_sides */
value method_replace(const invocation *in); /* "old new count?" */

value method_join(sandbox *box, sequence items, string separator);
