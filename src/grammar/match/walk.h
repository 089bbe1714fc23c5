/* Finding the tokens of a trie that may follow a state. */
#pragma once

#include "grammar/match/state.h"
#include "grammar/match/vocabulary.h"

enum {
    WALK_STATES = 1024,
    WALK_FRAMES = 1 << 16,
    WALK_MAX_WORK = 4000000, /* after this much, as state_step counts it, a walk tries only single bytes */
};

/* Thousands of tokens pass through the same few states. So a walk numbers the states that it meets and
 * remembers where each byte leads, which makes most nodes of the trie one look-up. It needs no initialising.
 */
typedef struct walk {
    const rule *rules;
    uint32_t state_count, frame_count, work;
    frames states[WALK_STATES];
    uint16_t slots[2 * WALK_STATES]; /* a hash table of their numbers */
    uint16_t moves[WALK_STATES][256];
    frame store[WALK_FRAMES];
    state next;
} walk;

/* Forgets all else, so that a mask depends on its state alone. `from` must last until the walks are done. */
void walk_start(walk *w, const rule *rules, frames from);

void walk_trie(walk *w, const trie *t, uint32_t *mask); /* adds to the mask */
