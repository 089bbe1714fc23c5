/* Constrained decoding: which tokens may come next in a reply that is JSON of some schema, or tool calls.
 *
 * A grammar describes the bytes of the answer, which is what follows the reasoning, however they are cut
 * into tokens. syntax.h shows how a call is written. In free text, one begins wherever the syntax's
 * `call_open` stands. Up to two newlines may open an answer and follow each call; no other text follows a
 * call.
 *
 * schema/ turns a schema into shapes, whose strings and numbers are the automata of sets/. compile.c writes
 * those as rules, and match/ follows the rules to make masks. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "grammar/syntax.h"
#include "text/tokenizer.h"

typedef struct grammar_cache grammar_cache; /* any thread may use it */
typedef struct grammar grammar;             /* constant, so any thread may use it */
typedef struct matcher matcher;             /* one thread at a time */

/* The tokenizer must outlive the cache, and the cache its grammars. The end tokens are copied. Opening is
 * cheap: the vocabulary is indexed when the first matcher needs it. */
mach_status grammar_cache_open(const tokenizer *t, const int32_t *end_tokens, int end_count,
                               grammar_cache **out, mach_err *err);
void grammar_cache_close(grammar_cache *cache);

typedef struct grammar_tool {
    const char *name;
    json_object *parameters; /* NULL if it has none */
    bool strict; /* what cannot be enforced of them is refused, as in an answer; else it is left out and
                    logged */
} grammar_tool;

typedef enum {
    GRAMMAR_MAY_CALL,  /* free text and then perhaps calls; or, given `answer`, either that or calls */
    GRAMMAR_MUST_CALL, /* calls and nothing else; to name the tool, list no other */
    GRAMMAR_NO_CALL,   /* `answer`, or else free text that opens no call; also what no tools means */
} grammar_calling;

/* Borrowed for the length of grammar_compile, during which no other thread may use its JSON. */
typedef struct grammar_spec {
    json_object *answer;       /* NULL means free text; JSON mode is {"type": "object"} */
    const grammar_tool *tools; /* of two with one name, the first counts */
    size_t tool_count;
    const chat_syntax *syntax;
    grammar_calling calling;
    bool parallel; /* more than one call may be made */
} grammar_spec;

/* Finds the grammar in the cache or compiles it, in bounded time and memory, but not for the engine's thread.
 * MACH_ERR_ARGUMENT names the tool, the path and the keyword that is refused, or the limit passed. */
mach_status grammar_compile(grammar_cache *cache, const grammar_spec *spec, grammar **out, mach_err *err);
void grammar_release(grammar *g); /* NULL is fine */

/* Whether a tool that may be called has this name or, unless it must be `whole`, one that starts so. */
bool grammar_names_tool(const grammar *g, const char *name, size_t size, bool whole);

/* The XML format writes a string bare and any other value as JSON, so only the schema tells `7` from "7".
 * These read a VALUE by the schema, and serve just as well for a reply that no matcher constrained. The key
 * and the value are valid UTF-8. */

/* Whether the VALUE is a string whatever it holds, so that it can be passed on before it is complete. */
bool grammar_argument_is_string(const grammar *g, const char *tool, const char *key);

/* Whether the schema takes no string there, so that under a matcher the VALUE is never one. */
bool grammar_argument_is_json(const grammar *g, const char *tool, const char *key);

/* Appends the JSON for a whole VALUE: itself if the schema takes it as something other than a
 * string (True, False and None become JSON's words), else a string. A failure shows in the buffer. */
void grammar_read_argument(const grammar *g, const char *tool, const char *key, const char *value,
                           size_t size, buffer *json);

/* A position in a grammar, at first its start. The grammar must outlive it. Only opening allocates; the
 * rest takes bounded time, and suits the engine's thread. */
mach_status matcher_open(const grammar *g, matcher **out, mach_err *err);
void matcher_close(matcher *m); /* NULL is fine */

/* Fills mask[(tokenizer_size + 31) / 32] with a bit for each token that may come next: always at least one.
 * The end tokens are among them where the answer may end, and alone where it must. Other control tokens never
 * are. */
void matcher_mask(matcher *m, uint32_t *mask);

/* Moves past a token; an end token changes nothing. False, and no move, if the grammar does not allow it. */
bool matcher_advance(matcher *m, int32_t token);

bool matcher_feed(matcher *m, const char *bytes, size_t size); /* the same for bytes */

/* Goes back to the grammar's start. */
void matcher_restart(matcher *m);

/* Saves one position, and rolls back to it. */
void matcher_save(matcher *m);
void matcher_restore(matcher *m);
