/* Where a text stands in a grammar, and how one byte moves it.
 *
 * A *thread* is one reading of the text so far: a stack of frames, the innermost rule last. Every thread can
 * be completed. A *state* is all the threads, one after another, each behind a frame that holds its length.
 * It points to nothing, so a copy of it is a point to rewind to. */
#pragma once

#include "grammar/match/frame.h"

enum {
    MAX_THREADS = 256, /* readings past these limits are forgotten, which narrows what may come next */
    MAX_STATE_FRAMES = 4096,
    END_OF_TEXT = 256, /* as a byte */
};

typedef struct frames {
    const frame *items;
    uint32_t count;
} frames;

typedef struct state {
    uint32_t count; /* of frames; 0 if the text does not match */
    frame items[MAX_STATE_FRAMES];
} state;

static inline frames frames_of(const state *s) {
    return (frames){s->items, s->count};
}

/* Returns a measure of the work done, about one for each frame visited. */
uint32_t state_step(const rule *rules, frames from, int byte, state *to);

/* A state, with the space to move it. */
typedef struct position {
    const rule *rules;
    state now, spare[2];
} position;

/* `nesting` is the count of arrays and objects that the rule stands inside. */
void position_start(position *p, const rule *rules, rule_id start, uint32_t nesting);
bool position_feed(position *p, const char *bytes, size_t size); /* false leaves it where it was */
bool position_may_end(position *p);
