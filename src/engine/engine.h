/* The engine: tokens in, tokens out. Its one thread owns the back end and every sequence, and batches
 * whatever is running into steps. Any thread may submit a request and read its events; a slow reader stalls
 * nobody. */
#pragma once

#include "backend/backend.h"
#include "engine/picture.h"

typedef struct engine engine;
typedef struct generation generation;

enum {
    MAX_CHOICES = 16,
    DEFAULT_MAX_STREAMS = 32,
    MAX_SEQUENCES = 1024,     /* choices that run or wait; past that, engine_submit is refused */
    MAX_UNREAD_EVENTS = 1024, /* a request that gets this far ahead of its reader waits for it */
    MAX_SNAPSHOTS = 1024,     /* in memory */
    DEFAULT_DISK_GB = 20,
};

/* The prefix cache. All zero gives the defaults. */
typedef struct cache_options {
    bool off;
    size_t memory_bytes;      /* the most that it may hold besides what runs; 0 for a share of what is free */
    const char *folder;       /* of the disk tier, or NULL for none */
    uint64_t disk_bytes;      /* 0 for the default */
    const char *model_folder; /* the disk tier is keyed by what its files hold, and the draft's */
} cache_options;

/* Guessing tokens, so that one step can yield several. It changes no output. All zero gives the defaults. */
typedef struct speculation_options {
    bool off;
    int block;                /* the rows of every trial, from 2 to MAX_TRIAL; 0 adapts them */
    const char *draft_folder; /* or NULL. A draft that cannot be used is left out, with a warning ... */
    int least_context;        /* ... as is one with which the most that fits is less than this */
} speculation_options;

#define WITHOUT_DRAFT "going on without the draft: " /* how that warning begins */

typedef enum { PROPOSER_DRAFT, PROPOSER_LOOKUP, PROPOSER_GRAMMAR, PROPOSERS } proposer;
extern const char *const proposer_names[PROPOSERS];

enum { LEAST_IMAGE_TOKENS = 64, DEFAULT_IMAGE_TOKENS = 2048, MOST_IMAGE_TOKENS = 16384 };

typedef struct vision_options {
    const vision_weights *weights; /* NULL for none. They must outlive the engine */
    int most_tokens;               /* of one picture; 0 for the default */
    bool off;
} vision_options;

typedef struct engine_options {
    /* A context of 0 is the most that fits. The engine sets max_outputs and trials, and `draft` is for one
     * that has no folder. */
    backend_options backend;
    int max_streams; /* sequences that run together; 0 for the default */
    cache_options cache;
    speculation_options speculation;
    vision_options vision;
} engine_options;

/* Acts on one choice, token by token (an end token too), on the engine's thread. It is called before the
 * token's event can be read, and must not call the engine or wait for the generation's reader. Any
 * function may be NULL. */
typedef struct controller {
    void *self;
    bool (*advance)(void *self, int32_t token); /* false makes this token the last */
    /* Asked before each token: a bit for each of the back end's `vocab` ids that may come next, at least one,
     * or NULL for all. The engine copies it at once, and may ask again about the same token. */
    const uint32_t *(*mask)(void *self);

    /* Guesses are passed to `advance` between these two, and `rewind` undoes them. A choice whose controller
     * advances but cannot rewind goes a token at a time. */
    void (*mark)(void *self);
    void (*rewind)(void *self);
    /* Writes up to `most` tokens that spell text which must come next, and returns how many. It may `mark`.
     */
    int (*foretell)(void *self, int32_t *tokens, int most);
} controller;

/* A place where a later prompt is likely to part from this one, such as the end of a message. The cache keeps
 * the state at some of them. They change no output. */
typedef struct boundary {
    int position; /* the number of tokens before it */
    bool lasting; /* it stays useful however far the conversation moves on */
} boundary;

typedef struct token_bias {
    int32_t token;
    float bias;
} token_bias;

/* engine_submit copies all of it. The controllers' `self` must outlive the generation. */
typedef struct engine_request {
    const int32_t *prompt;
    int prompt_count;
    const boundary *boundaries; /* ascending, and within the prompt or at its end */
    int boundary_count;
    const placed_picture *pictures; /* ascending, apart, and before the last token; held, not copied */
    int picture_count;
    int max_tokens; /* clamped to what the context leaves; 0 only caches or scores the prompt */
    int choices;    /* 1 to MAX_CHOICES */
    sampling_params sampling;
    uint64_t seed;
    const token_bias *biases;
    int bias_count;
    const int32_t *end_tokens;
    int end_count;
    int logprobs;                  /* as in step_output */
    bool score_prompt;             /* report each prompt token after the first, with its log-probabilities */
    const controller *controllers; /* [choices], or NULL */
} engine_request;

static inline bool is_among(int32_t token, const int32_t *tokens, int count) {
    for (int i = 0; i < count; i++)
        if (tokens[i] == token) return true;
    return false;
}

typedef enum {
    EVENT_TIMEOUT,      /* nothing happened in time; ask again */
    EVENT_PROMPT_TOKEN, /* all come, in order and once for all choices, before the first EVENT_TOKEN */
    EVENT_TOKEN,        /* an end token is reported too */
    EVENT_FINISH,       /* one for each choice, after its tokens */
    EVENT_DONE,         /* every choice has finished */
} event_kind;

typedef enum { FINISH_END_TOKEN, FINISH_CONTROLLER, FINISH_LENGTH } finish_reason;

typedef struct engine_event {
    event_kind kind;
    int choice;
    sample_result sample; /* the two kinds of token */
    finish_reason reason; /* EVENT_FINISH */
    int cached_tokens;    /* of the prompt. In every event; final in all but EVENT_TIMEOUT */
} engine_event;

/* The weights must outlive the engine. Release every generation before closing it, which gives the disk
 * tier up to 8 seconds for its last writes. */
mach_status engine_open(const weights *w, const engine_options *options, engine **out, mach_error *err);
void engine_close(engine *e);

/* engine_open in two halves, for a caller that brings its own back end, opened with the options that the
 * first gives, and its own draft. The second takes the back end over, even if it fails. */
backend_options engine_backend_options(const weights *w, const engine_options *options);
mach_status engine_start(backend *b, const engine_options *options, engine **out, mach_error *err);

const backend *engine_backend(const engine *e); /* for its constant fields */
int engine_context(const engine *e);
int engine_max_streams(const engine *e); /* fewer than were asked for, if memory holds no more */

/* NULL, with the reason in `why`, if the engine takes no pictures. */
const vision_options *engine_vision(const engine *e, mach_error *why);

size_t engine_peak_memory(engine *e); /* waits for the step in progress */

bool engine_proposes(const engine *e, proposer which);
int engine_fixed_block(const engine *e); /* 0 if trials adapt */

typedef struct tier_stats {
    uint64_t snapshots, tokens; /* tokens that snapshots share count once */
    uint64_t bytes, budget;     /* in memory, without the blocks that running sequences share */
    uint64_t evictions;
} tier_stats;

typedef struct disk_stats {
    tier_stats held;
    uint64_t writes, failed_writes,
        dropped_writes; /* of snapshots; the last found the queue or memory full */
    uint64_t failed_reads;
} disk_stats;

typedef struct cache_stats {
    uint64_t hits, disk_hits, misses; /* requests; the second are among the first */
    uint64_t cached_tokens;
    tier_stats memory; /* all zero if the cache is off */
    disk_stats disk;   /* all zero without a disk tier */
} cache_stats;

/* Bucket i counts the waits that lie above the bound before it, up to its own. The last has no bound. */
enum { WAIT_BUCKETS = 12 };
extern const double wait_bounds[WAIT_BUCKETS - 1];
typedef struct wait_stats {
    uint64_t count, buckets[WAIT_BUCKETS];
    double seconds, last_seconds;
} wait_stats;

/* Rows of one kind, without wrong guesses, and the time of the steps that ran them, with the draft's. A mixed
 * step is shared out by its rows. */
typedef struct work_stats {
    uint64_t rows;
    double seconds;
} work_stats;

typedef struct proposer_stats {
    uint64_t trials, guesses, accepted; /* only guesses that got a row count */
} proposer_stats;

/* As of the last step. */
typedef struct engine_stats {
    int running, waiting;         /* sequences */
    int blocks_used[BLOCK_KINDS]; /* besides those that only the cache holds; 0 in a settled, empty engine */
    int blocks_cached[BLOCK_KINDS], blocks_reserved[BLOCK_KINDS];
    uint64_t requests, refusals; /* the latter for a full queue */
    uint64_t prompt_tokens, generated_tokens;
    uint64_t steps, pictures_encoded;
    uint64_t pauses; /* times that a sequence gave up its blocks, to be computed again later */
    work_stats prefill, decode;
    proposer_stats proposers[PROPOSERS];
    uint64_t draft_passes;
    wait_stats first_token; /* from engine_submit */
    cache_stats cache;
} engine_stats;
engine_stats engine_statistics(engine *e);
proposer_stats engine_all_guesses(const engine_stats *stats);

/* For timing one phase of several requests: no token from `position` on is computed until a later call raises
 * it. It starts at INT_MAX. */
void engine_hold(engine *e, int position);

/* Empties the prefix cache in memory, before the next step. */
void engine_forget(engine *e);

/* Waits until every request has finished, is held, or waits for its reader, and the disk tier is idle. */
void engine_settle(engine *e);

/* Fails once the device is lost, after which every request fails too. */
mach_status engine_health(engine *e, mach_error *err);

/* Fails at once with MACH_ERR_ARGUMENT, MACH_ERR_CONTEXT or MACH_ERR_BUSY, or as engine_health does. */
mach_status engine_submit(engine *e, const engine_request *request, generation **out, mach_error *err);

/* Waits for the next event, for ever if `seconds` is negative. Fails if the request did, after its earlier
 * events. One reader only. */
mach_status generation_next(generation *g, double seconds, engine_event *event, mach_error *err);

/* How the prompt met the cache, for the log. Final when an event's `cached_tokens` is. */
typedef struct cache_report {
    bool from_disk;
    int diverged_at; /* the position of the first token that differs from a cached one in memory; or -1 */
} cache_report;
cache_report generation_cache_report(const generation *g);

/* Cancels whatever is left. When it returns, no controller is called again. */
void generation_release(generation *g);
