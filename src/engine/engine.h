/* The engine: tokens in, tokens out. Its one thread owns the back end and every sequence, and batches
 * whatever is running into steps. Any thread may submit a request and read its events; a slow reader stalls
 * nobody. */
#pragma once

#include "backend/backend.h"
#include "checkpoint/draft.h"
#include "engine/input_image.h"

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

/* Speculative decoding. It changes no output. All zero gives the defaults. */
typedef struct speculation_options {
    bool off;
    int block; /* the rows that each verification has, from 2 to MAX_VERIFY_SPAN; 0 adapts them */
    const char *draft_folder; /* or NULL. A draft that cannot be used is left out, with a warning */
    draft_quant draft_quant;  /* of the draft in that folder */
    int min_context;          /* a draft that would leave room for less context is left out too */
} speculation_options;

#define WITHOUT_DRAFT "going on without the draft: " /* how that warning begins */

typedef enum { PROPOSER_DRAFT, PROPOSER_LOOKUP, PROPOSER_GRAMMAR, PROPOSERS } proposer;
extern const char *const proposer_names[PROPOSERS];

enum { MIN_IMAGE_TOKENS = 64, DEFAULT_IMAGE_TOKENS = 2048, MAX_IMAGE_TOKENS = 16384 };

typedef struct vision_options {
    const vision_weights *weights; /* NULL for none. They must outlive the engine */
    int max_tokens;                /* of one image; 0 for the default */
    bool off;
} vision_options;

typedef struct engine_options {
    /* A context of 0 is the longest that fits. The engine sets what sizes a step and the placement, and
     * `draft` is for a draft model that has no folder. */
    backend_options backend;
    int max_streams;         /* sequence slots: how many sequences run together; 0 for the default */
    size_t gpu_memory_bytes; /* the most to take of a GPU; 0 for what is free */
    cache_options cache;
    speculation_options speculation;
    vision_options vision;
    const struct folder *files;     /* that the weights are mapped from, to be watched for changes; or NULL */
    const device_type *lost_device; /* as in device_choice */
} engine_options;

/* A logits processor and stopping criterion for one choice. It sees every token, an end token too, on the
 * engine's thread and before the token's event can be read. It must not call the engine or wait for the
 * generation's reader. Any function may be NULL. */
typedef struct controller {
    void *self;
    /* Gives the token that stands in for a sampled one, before `advance` gets it. */
    int32_t (*replace)(void *self, int32_t token);
    bool (*advance)(void *self, int32_t token); /* false makes this token the last */
    /* Asked before each token: a bit for each of the back end's `vocab` ids that may come next, at least one,
     * or NULL for all. The engine copies it at once, and may ask again about the same token. */
    const uint32_t *(*mask)(void *self);
    /* Whether the next token might be replaced, or be the last, without being an end token. No step is then
     * chained to it. Failing to say so changes no reply, but the sequence's state is lost. */
    bool (*may_stop)(void *self);

    /* Draft tokens are passed to `advance` after `save`, and `restore` rolls them back. A choice whose
     * controller has `advance` but no `restore` does not speculate. */
    void (*save)(void *self);
    void (*restore)(void *self);
    /* Jump-forward: writes up to `max` tokens of text that must come next, and returns how many. It may call
     * `save`. */
    int (*jump_forward)(void *self, int32_t *tokens, int max);
} controller;

/* A position at which a later prompt is likely to diverge from this one, such as the end of a message. The
 * prefix cache takes snapshots at some of them. They change no output. */
typedef struct boundary {
    int position;   /* the number of tokens before it */
    bool is_branch; /* other conversations share what precedes it, as they do a system prompt */
} boundary;

typedef struct token_bias {
    int32_t token;
    float bias;
} token_bias;

/* The penalties that look at the last tokens of the prompt and the reply together. A range is their number,
 * and 0 is all of them. {0} changes nothing. */
typedef struct window_penalties {
    int repetition_range; /* for sampling_params.repetition_penalty */

    /* DRY, "don't repeat yourself": where the last L tokens occur earlier in the range too, the token that
     * followed them loses multiplier * base^(L - allowed_length). */
    float dry_multiplier;
    float dry_base;
    int dry_allowed_length; /* at least 1 */
    int dry_range;
} window_penalties;

/* Whom a request shares cached prefixes with. {0} is every other request that has no salt. */
typedef struct cache_scope {
    bool off; /* nobody: it neither reads the cache nor adds to it */
    bool salted;
    uint32_t salt[DIGEST_WORDS]; /* a cryptographic digest */
} cache_scope;

/* engine_submit copies all of it. The controllers' `self` must outlive the generation. */
typedef struct engine_request {
    const int32_t *prompt;
    int prompt_count;
    const boundary *boundaries; /* ascending, and within the prompt or at its end */
    int boundary_count;
    const image_placeholder *images; /* ascending, disjoint, and before the last token; not copied */
    int image_count;
    int max_tokens; /* clamped to what the context leaves; 0 only caches or scores the prompt */
    int choices;    /* 1 to MAX_CHOICES */
    sampling_params sampling;
    window_penalties windows;
    cache_scope cache;
    uint64_t seed;
    const token_bias *biases;
    int bias_count;
    const int32_t *end_tokens;
    int end_count;
    int logprobs;                  /* as in step_output */
    bool score_prompt;             /* report each prompt token after the first, with its log-probabilities */
    const controller *controllers; /* [choices], or NULL */
} engine_request;

static inline bool tokens_contain(int32_t token, const int32_t *tokens, int count) {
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
mach_status engine_open(const weights *w, const engine_options *options, engine **out, mach_err *err);
void engine_close(engine *e);

/* engine_open in two halves, for a caller that brings its own back end and draft model. The back end is
 * opened with engine_backend_options, and engine_start takes it over even if it fails. */
backend_options engine_backend_options(const weights *w, const engine_options *options);
mach_status engine_start(backend *b, const engine_options *options, engine **out, mach_err *err);

/* Two options, with their defaults filled in. */
static inline int engine_wanted_streams(const engine_options *options) {
    return options->max_streams > 0 ? MIN(options->max_streams, MAX_SEQUENCES) : DEFAULT_MAX_STREAMS;
}

static inline int engine_image_tokens(const vision_options *options) {
    return options->max_tokens ? options->max_tokens : DEFAULT_IMAGE_TOKENS;
}

const backend *engine_backend(const engine *e); /* for its constant fields */
int engine_context(const engine *e);
int engine_max_streams(const engine *e);      /* fewer than were asked for, if memory holds no more */
size_t engine_request_bytes(const engine *e); /* what the memory plan leaves for preparing requests */

/* NULL, with the reason in `why`, if the engine takes no images. */
const vision_options *engine_vision(const engine *e, mach_err *why);

size_t engine_peak_memory(engine *e); /* waits for the step in progress */

bool engine_proposes(const engine *e, proposer which);
int engine_fixed_block(const engine *e); /* 0 if the number of draft tokens adapts */

typedef struct tier_stats {
    uint64_t snapshots;
    uint64_t tokens; /* those that snapshots share count once */
    uint64_t bytes;  /* in memory, without the blocks that running sequences share */
    uint64_t budget;
    uint64_t evictions;
} tier_stats;

typedef struct disk_stats {
    tier_stats held;
    uint64_t writes; /* of snapshots */
    uint64_t failed_writes;
    uint64_t dropped_writes; /* the queue or memory was full */
    uint64_t failed_reads;
} disk_stats;

typedef struct cache_stats {
    uint64_t hits;      /* requests */
    uint64_t disk_hits; /* included in `hits` */
    uint64_t misses;
    uint64_t cached_tokens;
    tier_stats memory; /* all zero if the cache is off */
    disk_stats disk;   /* all zero without a disk tier */
} cache_stats;

/* Bucket i counts latencies above bound i - 1, up to bound i. The last bucket has no upper bound. */
enum { LATENCY_BUCKETS = 12 };
extern const double latency_bounds[LATENCY_BUCKETS - 1];
typedef struct latency_histogram {
    uint64_t count;
    uint64_t buckets[LATENCY_BUCKETS];
    double seconds; /* the sum */
    double last_seconds;
} latency_histogram;

/* Prefill or decoding. A mixed step's time is divided by its rows. */
typedef struct work_stats {
    uint64_t rows;  /* without rejected draft tokens */
    double seconds; /* with the draft model's */
} work_stats;

typedef struct proposer_stats {
    uint64_t verifications;
    uint64_t drafted; /* draft tokens that were verified */
    uint64_t accepted;
} proposer_stats;

/* As of the last step. */
typedef struct engine_stats {
    int running; /* sequences */
    int waiting;
    int blocks_used[BLOCK_KINDS];   /* pinned; 0 in an idle, empty engine */
    int blocks_cached[BLOCK_KINDS]; /* held only by the prefix cache */
    int blocks_reserved[BLOCK_KINDS];
    uint64_t requests;
    uint64_t refusals; /* for a full queue */
    uint64_t prompt_tokens;
    uint64_t generated_tokens;
    uint64_t steps;
    uint64_t chained_steps; /* of those, begun before the results of the one before were read */
    uint64_t images_encoded;
    uint64_t preemptions;
    work_stats prefill;
    work_stats decode;
    proposer_stats proposers[PROPOSERS];
    uint64_t draft_passes;
    latency_histogram first_token; /* the time to first token, from engine_submit */
    cache_stats cache;
} engine_stats;
engine_stats engine_statistics(engine *e);
proposer_stats engine_total_proposals(const engine_stats *stats);

/* For timing one phase of several requests: no token from `position` on is computed until a later call raises
 * it. It starts at INT_MAX. */
void engine_set_horizon(engine *e, int position);

/* Empties the prefix cache in memory, before the next step. */
void engine_clear_cache(engine *e);

/* Waits until every request has finished, reached the horizon or waits for its reader, and the disk tier
 * is idle. */
void engine_wait_idle(engine *e);

/* Fails once the device is lost or a weights file has changed, after which every request fails too. */
mach_status engine_health(engine *e, mach_err *err);

/* Whether a failure of that, or of a request, is the first of the two, which another device would not have.
 */
bool engine_blames_device(engine *e, const mach_err *failure);

/* Fails at once with MACH_ERR_ARGUMENT, MACH_ERR_CONTEXT or MACH_ERR_BUSY, or as engine_health does. */
mach_status engine_submit(engine *e, const engine_request *request, generation **out, mach_err *err);

/* Waits for the next event, for ever if `seconds` is negative. Fails if the request did, after its earlier
 * events. One reader only. */
mach_status generation_next(generation *g, double seconds, engine_event *event, mach_err *err);

/* The prompt's hit or miss in the prefix cache, for the log. Final when an event's `cached_tokens` is, but
 * for `prefilled`. */
typedef struct cache_report {
    int prefilled; /* the prompt's tokens that are cached or computed so far; -1 until it has a slot */
    bool from_disk;
    int diverged_at; /* the position of the first token that differs from a cached one in memory; or -1 */
} cache_report;
cache_report generation_cache_report(const generation *g);

/* Cancels whatever is left. When it returns, no controller is called again. */
void generation_release(generation *g);
