/* A request inside the engine, with one sequence for each of its choices. The submitter's thread makes it.
 * From then on all but `events` and the atomic members belongs to the engine's thread. */
#pragma once

#include "base/buffer.h"
#include "engine/channel.h"
#include "engine/guesses.h"
#include "engine/history.h"
#include "engine/marks.h"
#include "engine/penalties.h"

enum { SCORED_ROWS = 64 }; /* prompt tokens that one step may score */

/*   FOLLOWING --> WAITING --> [LOADING] --> PREFILLING --> DECODING
 *                    ^------------'---------------'------------'
 *
 * Only the running states, LOADING, PREFILLING and DECODING, hold blocks. Any state may lead to FINISHED. */
typedef enum {
    SEQUENCE_FOLLOWING,  /* a later choice, whose first token will come from the first choice's prefill */
    SEQUENCE_WAITING,    /* for a stream and for memory: new, or paused */
    SEQUENCE_LOADING,    /* the disk tier is filling its history */
    SEQUENCE_PREFILLING, /* its history lags by several tokens: the prompt, and after a pause the reply too */
    SEQUENCE_DECODING,   /* its history lacks only the last token */
    SEQUENCE_FINISHED,
} sequence_state;

typedef struct sequence {
    generation *generation;
    int choice;
    sequence_state state;
    uint64_t arrival; /* earlier sequences are admitted first and paused last */
    int32_t *tokens;  /* the prompt, then the reply; during a step, then its guesses */
    int reply_count;
    history history;
    bool shuns_guesses; /* since one may have spoiled a trial */

    /* While it runs. */
    penalties penalties;
    marks marks;
    guesses guesses;
    int resumed; /* the position that it started from */
    int awaited; /* the furthest mark that another request waits for, or 0 */
} sequence;

struct generation {
    engine *engine;
    generation *next;       /* in the engine's inbox, and later among those that the scheduler has ended */
    engine_request request; /* a deep copy, with max_tokens clamped and its pictures spelled in the prompt */
    sequence *sequences;    /* [request.choices] */
    int unfinished;
    int unscored;      /* the first position whose next prompt token is still to be scored; else INT_MAX */
    history prompt;    /* kept while choices wait to start from it, if memory allows */
    double submitted;  /* a time */
    int stored, saved; /* tokens of the prompt that the disk tier had then, and that it was given since */
    bool started;      /* the next three are final */
    atomic_int cached_tokens, diverged_at;
    atomic_bool from_disk;
    channel events;
    atomic_int owners; /* the reader and the engine */
    arena storage;
};

/* Checks and copies a request. The result has two owners. */
mach_status generation_open(const engine_request *request, int context, int vocab, generation **out,
                            mach_error *err);
void generation_free(generation *g); /* one that was never shared */
void generation_drop(generation *g); /* the last owner to call this frees it */

static inline int sequence_length(const sequence *q) {
    return q->generation->request.prompt_count + q->reply_count;
}

/* How long its history must get for the next result. A token with nothing after it is never computed. */
static inline int sequence_goal(const sequence *q) {
    return sequence_length(q) - (q->generation->request.max_tokens == 0);
}

/* The choices whose next token comes from its last row. */
static inline int sequence_choices(const sequence *q) {
    return q->reply_count ? 1 : q->generation->request.choices;
}

static inline const controller *sequence_controller(const sequence *q) {
    const controller *all = q->generation->request.controllers;
    return all ? &all[q->choice] : NULL;
}

/* Copies of masks, since a controller's owner may leave while the step runs. */
typedef struct mask_list {
    uint32_t *words; /* [most draws][mask_words] */
    size_t mask_words, count;
} mask_list;

/* Plays the `count` guesses after the sequence's tokens through its controller, and takes them back. Returns
 * how many come before the first that is forbidden or would end the reply. `masks` gets one item more than
 * that: the mask of the next token, or NULL, and then of the token after each guess. */
int sequence_look_ahead(const sequence *q, int count, mask_list *copies, const uint32_t **masks);

int sequence_foretell(const sequence *q, int32_t *tokens, int most); /* as its controller does */

/* Each hands results to the reader, and returns whether the sequence goes on. */
bool sequence_accept_tokens(sequence *q, const sample_result *results, int count);
bool sequence_accept_scores(sequence *q, const sample_result *results, int count);
