/* Finds where a sequence has said its last few tokens before. Agents copy files and edits all day, so what
 * followed there is a good guess at what follows now. */
#pragma once

#include "base/error.h"
#include "base/number.h"

enum { SHORTEST_REPEAT = 3, LONG_REPEAT = 32 /* no longer one is looked for */ };

/* A hash table of every run of SHORTEST_REPEAT tokens. A run is known by the position after it. */
typedef struct lookup {
    int32_t *latest;  /* [buckets]: a run, or 0 */
    int32_t *earlier; /* [positions]: the run before it in its bucket, or 0 */
    uint32_t buckets; /* a power of two */
    int length;       /* of the sequence, when it was last asked about */
    int source;       /* then, the tokens before this position repeated its end ... */
    int repeated;     /* ... and so many of them; 0 if there were too few */
} lookup;

/* For a sequence of up to `longest` tokens. On failure `l` is all zero. */
mach_status lookup_open(lookup *l, int longest, mach_error *err);
void lookup_close(lookup *l);

/* Brings `source` and `repeated` up to date with a sequence that has only grown. It allocates nothing. */
void lookup_update(lookup *l, const int32_t *tokens, int length);
