/* A generation is a request inside the engine, with one sequence for each of its choices (vLLM's sequence
 * group). The submitter's thread makes it. From then on, all but `events` and the atomic members belong to
 * the engine's thread. */
#pragma once

#include "base/buffer.h"
#include "engine/event_queue.h"
#include "engine/kv_cache.h"
#include "engine/penalties.h"
#include "engine/proposals.h"
#include "engine/snapshot_points.h"

enum { MAX_SCORED_ROWS = 64 }; /* prompt tokens that one step may score */

/*   FOLLOWING --> WAITING --> [LOADING] --> PREFILLING --> DECODING
 *                    ^------------'---------------'------------'
 *
 * Only the running states, LOADING, PREFILLING and DECODING, hold blocks. Any state may lead to FINISHED. */
typedef enum {
    SEQUENCE_FOLLOWING,  /* a later choice, whose first token will come from the first choice's prefill */
    SEQUENCE_WAITING,    /* for a slot and for memory: new, or preempted */
    SEQUENCE_LOADING,    /* the disk tier is filling its blocks */
    SEQUENCE_PREFILLING, /* the prompt, and after a preemption the reply too */
    SEQUENCE_DECODING,   /* only its last token is not yet in the KV cache */
    SEQUENCE_FINISHED,
} sequence_state;

typedef struct sequence {
    generation *generation;
    int choice;
    sequence_state state;
    uint64_t arrival; /* earlier sequences are admitted first and preempted last */
    int32_t *tokens;  /* the prompt, then the reply, and during a step then its draft tokens */
    int32_t
        *keys; /* what the prefix cache knows the prompt and the reply by: `tokens`, unless they are salted */
    int reply_count;
    block_table table;
    bool speculation_disabled; /* since a verification gave logits that were not finite */

    /* While it runs. */
    penalties penalties;
    snapshot_points snapshot_points;
    proposals proposals;
    int resumed_at;       /* the position that it started from */
    int awaited_position; /* the furthest snapshot point that another request waits for, or 0 */
} sequence;

struct generation {
    engine *engine;
    generation *next;       /* in the engine's inbox, and later in the scheduler's list of ended ones */
    engine_request request; /* a deep copy, with max_tokens clamped and pseudo-tokens for its images */
    sequence *sequences;    /* [request.choices] */
    int unfinished;         /* of its sequences */
    int unscored;       /* the first position whose next prompt token is still to be scored; else INT_MAX */
    block_table prompt; /* the prefilled prompt, kept while choices wait to fork it, if memory allows */
    double submitted;   /* in platform_seconds */
    int disk_tokens;    /* the length of the prompt's prefix that the disk tier had at submission */
    int saved_tokens;   /* the length of the longest prefix that was given to the disk tier since */

    /* Masks are made between steps, so slow ones would hold up every other request. */
    bool slow_masks;    /* its last one was, so it does not speculate */
    double rests_until; /* till then it joins no step that others are waiting for; in platform_seconds */

    /* Its hit or miss in the prefix cache, which is final once `started` is set. */
    bool started;
    atomic_int cached_tokens;
    atomic_int diverged_at;
    atomic_bool from_disk;

    atomic_int prefilled; /* as in cache_report */

    event_queue events;
    atomic_int refcount;
    arena storage;
};

/* Checks and copies a request. The result has two references: the reader's and the engine's. */
mach_status generation_open(const engine_request *request, int context, int vocab, generation **out,
                            mach_err *err);
void generation_free(generation *g); /* one that was never shared */
void generation_unref(generation *g);

/* Scoring needs every row, and texts that are scored do not come again. */
static inline bool request_is_cacheable(const engine_request *r) {
    return !r->cache.off && !r->score_prompt;
}

static inline int sequence_length(const sequence *q) {
    return q->generation->request.prompt_count + q->reply_count;
}

/* The length that its block table must reach for the next result. A last token from which nothing is
 * sampled is never computed. */
static inline int sequence_target_length(const sequence *q) {
    return sequence_length(q) - (q->generation->request.max_tokens == 0);
}

/* The number of choices whose next token is sampled from its last row. */
static inline int sequence_choices(const sequence *q) {
    return q->reply_count ? 1 : q->generation->request.choices;
}

static inline const controller *sequence_controller(const sequence *q) {
    const controller *all = q->generation->request.controllers;
    return all ? &all[q->choice] : NULL;
}

/* Copies of masks, since a controller's owner may leave while the step runs. */
typedef struct mask_list {
    uint32_t *words; /* [samples in a step][mask_words] */
    size_t mask_words;
    size_t count;
} mask_list;

/* Runs the `count` draft tokens that follow the sequence's tokens through its controller, and rolls it
 * back. Returns how many come before the first that is forbidden or would end the reply. `masks` gets one
 * item more than that: the mask (or NULL) of the next token, and then of the token after each draft token. */
int sequence_check_draft(const sequence *q, int count, mask_list *copies, const uint32_t **masks);

/* As its controller does. A sequence whose reader has gone may stop. */
int sequence_jump_forward(const sequence *q, int32_t *tokens, int max);
bool sequence_may_stop(const sequence *q);

void sequence_append(sequence *q, int32_t token); /* to the reply, without telling the reader */

/* Each sends results to the reader, and returns whether the sequence goes on. */
bool sequence_emit_tokens(sequence *q, const sample_result *results, int count);
bool sequence_emit_scores(sequence *q, const sample_result *results, int count);
