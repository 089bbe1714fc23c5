/* Following a call's arguments as they grow, for clients that close unfinished JSON by themselves. Those drop
 * half a string, but would take half a number or half a list for the whole. */
#pragma once

#include "base/buffer.h"

/* Starts as {0}. The first three count bytes. */
typedef struct arguments_scan {
    size_t finished; /* up to the end of the last whole argument; a brace would close the object there */
    size_t safe;     /* up to here, such a client sees those arguments and no other */
    size_t seen;
    int depth;
    bool quoted, escaped, in_value;
} arguments_scan;

/* Reads what `text` has gained since the last call. */
void arguments_advance(arguments_scan *s, const buffer *text);
