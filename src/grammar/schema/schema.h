/* What a JSON Schema allows, as a list of shapes.
 *
 * A *shape* is a set of values of one type, with no choice left in it at its own level. Whatever an array or
 * an object holds is a *node*: some subschemas, each of which a value must satisfy or must not. A node's own
 * shapes are worked out only when they are needed, and equal nodes are one node. So `allOf`, `not` and
 * recursive references all come down to narrowing shapes, keyword by keyword, and that always ends.
 *
 * Shapes never change once they are made. */
#pragma once

#include "grammar/grammar.h"
#include "grammar/schema/document.h"
#include "grammar/sets/language.h"

enum {
    MAX_SHAPES = 256,       /* alternatives for one value */
    MAX_MEMBERS = 1024,     /* named properties of one object */
    MAX_SCHEMA_DEPTH = 256, /* references and combinations inside each other */
};

typedef enum {
    SHAPE_NULL,
    SHAPE_FALSE,
    SHAPE_TRUE,
    SHAPE_NUMBER,
    SHAPE_STRING,
    SHAPE_ARRAY,
    SHAPE_OBJECT,
    SHAPE_KINDS,
} shape_kind;

typedef struct node node;

typedef struct member {
    const char *name;
    node *value; /* a node that allows nothing forbids the member */
    bool required;
} member;

/* Properties that the schema does not name. No two of a shape share a key; members' names are to be left out.
 */
typedef struct extra {
    language keys;
    node *value;
} extra;

typedef struct shape {
    shape_kind kind;
    language text;        /* of a number or a string */
    uint32_t least, most; /* items or properties */
    LIST(node *) items;   /* the last stands for all the rest */
    LIST(member) members;
    LIST(extra) extras;
    bool lists_members, speaks_of_extras; /* the schema has `properties`; it has a keyword about others */
    json_object *counted_by;              /* the schema that set `least` */
} shape;

typedef LIST(const shape *) shapes;

/* A condition on a value. */
typedef struct term {
    json_object *json;
    uint32_t negated, literal; /* if `literal`, the value is to equal `json`, which is no schema */
} term;

struct node {
    const term *terms;
    uint32_t term_count;
    enum { NODE_UNSEEN, NODE_BUSY, NODE_KNOWN } progress;
    shapes shapes;
    bool partial;  /* the shapes may leave out valid values */
    uint32_t rule; /* for whoever makes rules of the shapes; at first 0 */
};

/* What the schemas of one grammar share. Starts as {.budget = ...}. */
typedef struct compiler {
    budget *budget;
    catalog patterns;
    char subject[96]; /* the schema in hand, for messages */
    int warnings;
} compiler;

typedef struct schema {
    compiler *compiler;
    budget *budget;
    bool strict;
    document document;
    catalog nodes, loosened;
    node *root, *anything, *nothing;
    shapes universe;

    /* The state of the narrowing in progress. */
    int depth, probes;
    const char *reason;                  /* why the last keyword to decline did so */
    uint64_t omissions;                  /* times that valid values were left out */
    const struct open_reference *inside; /* the references that led to the value in hand */
} schema;

void schema_open(schema *s, compiler *c, grammar_schema source);

shapes node_shapes(schema *s, node *n);

/* Says that a keyword goes unenforced: in the log, or by failing if the schema is strict. */
void schema_loosen(schema *s, json_object *where, const char *keyword, const char *reason);

/* regex_language, remembered. */
language compiler_pattern(compiler *c, const char *pattern, size_t size);
