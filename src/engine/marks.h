/* The places in a prompt at which its prefill stops for a snapshot. A recurrent state cannot be rewound, so
 * a later prompt can resume only from one of them. */
#pragma once

#include "engine/engine.h"

typedef enum {
    SNAPSHOT_SPARE,   /* of use only if the history is edited */
    SNAPSHOT_TIP,     /* where the conversation's next turn, or a retry, will resume */
    SNAPSHOT_LASTING, /* where several prompts part */
} snapshot_role;

typedef struct mark {
    int position;
    snapshot_role role;
} mark;

enum {
    MAX_MARKS = 64,
    LEAST_GAIN = 32, /* fewer tokens are computed again sooner than a step is cut for them */
};

typedef struct marks {
    mark items[MAX_MARKS]; /* the nearest last */
    int count;
} marks;

/* Whether a snapshot at `position` earns its room between those at `before` and `after`, in a conversation of
 * `end` tokens. It does if, without it, an edit could cost half as much again as what follows the edit. */
static inline bool worth_a_snapshot(int before, int position, int after, int end) {
    return position - before >= LEAST_GAIN && after - before >= (end - after) / 2;
}

/* For a prefill that starts at position `start`. Spare marks are left out unless `spares`. */
void marks_plan(marks *m, const engine_request *r, int start, bool spares);

/* Returns false if there is no room for it. */
bool marks_add(marks *m, mark added);

static inline const mark *marks_next(const marks *m) {
    return m->count ? &m->items[m->count - 1] : NULL;
}
