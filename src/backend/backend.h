/* The interface between the decoder and a device.
 *
 * A step is one forward pass over a batch of tokens, its rows, from any mix of sequences: prefill chunks,
 * decoded tokens and draft tokens to verify. Its operations act on a residual stream that the back end holds.
 * They may be deferred, recorded or fused, so only `finish` reports results and failures.
 *
 * A decoding step may be *chained* to the one before it: its tokens are that step's results, which the caller
 * has not seen. Its forward pass then overlaps the caller's work on them, and is sampled once that is done:
 *
 *     forward 1, sample 1,    forward 2, finish 1, sample 2,    forward 3, finish 2, sample 3,    finish 3
 *
 * So may a draft's step be, to the one that verified. Where it starts then depends on those results too:
 *
 *     forward 1, sample 1,    forward draft, finish 1, commit 1, sample draft, finish draft
 *
 * Every back end is batch invariant: a row's logits depend on the tokens before it and on nothing else. Not
 * on the other rows of the step, on how its sequence was cut into steps, on page ids, on what free memory
 * holds, or on threads.
 *
 * One thread at a time may use a back end. The weights must outlive it. */
#pragma once

#include "backend/common/placement.h"
#include "backend/device.h"
#include "backend/sampling.h"
#include "base/error.h"
#include "base/float_rows.h"
#include "checkpoint/vision.h"
#include "checkpoint/weights.h"

enum { PAGE_TOKENS = 64, MAX_VERIFY_SPAN = 16 /* rows of one span that is verified, or drafted */ };

/* A sequence's cache is made of blocks, whose ids the caller hands out. A page is the KV cache of PAGE_TOKENS
 * tokens for every attention layer, the draft's included. A state has every DeltaNet layer's recurrent and
 * convolution state. A back end may keep a draft's sliding-window layers there too; see common/kv_layout.h.
 */
typedef enum { BLOCK_PAGE, BLOCK_STATE, BLOCK_KINDS } block_kind;

/* Consecutive tokens of one sequence. Spans follow each other in the step's rows, and share no state. */
typedef struct step_span {
    int rows;
    int position;  /* of the first row. At 0 the state starts afresh, whatever it held */
    int32_t state; /* ignored if a state has no bytes */
    bool verify;   /* its rows after the first are draft tokens, so its state waits for `commit` */
    const int32_t *block_table; /* page ids, enough for position + rows tokens */

    /* A chained span *halts* at one of these, and at the -1 of logits that were not finite. It then leaves
     * its recurrent state alone, and its result, keys and values mean nothing. */
    const int32_t *end_tokens;
    int end_count;
} step_span;

static inline bool span_halts(const step_span *span, int32_t token) {
    return sampling_halts(token, span->end_tokens, span->end_count);
}

/* A token to sample from one row's logits. Several outputs may name one row. */
typedef struct step_output {
    int row;
    sampling_params sampling;
    uint64_t draw; /* the random bits: a function of the seed, the choice and the position */
    const token_adjustment *adjustments; /* no token twice, and each below `vocab` */
    int adjustment_count;
    const uint32_t *mask; /* [(vocab + 31) / 32], a bit for each token that may be sampled; NULL for all */
    int32_t forced;       /* the token to score instead of sampling one, or -1 */
    int logprobs; /* -1 for none; else how many of the likeliest tokens to report besides the result's own */
} step_output;

typedef struct step {
    const int32_t *tokens; /* [rows] */
    const step_span *spans;
    const step_output *outputs;
    int rows;
    int span_count;
    int output_count; /* may be 0 */

    /* Each span is one row with one output, and row i's token is result i of the step before.
     *
     * In a draft's step, span i follows that step's span i, which verified and had an output for each row.
     * `position` takes all its draft tokens for accepted. The back end moves it back to the first that
     * differs from the result before it, and takes that result for the span's first token. */
    bool chained;

    /* For images. Both have an item for each row, or are NULL. */
    const int32_t (*position_ids)[ROPE_AXES]; /* M-RoPE's, in place of the token's position */
    const float *const *embeddings;           /* [hidden] in place of the token's, or NULL */

    /* If not NULL, the back end's draft, whose sublayers then run in place of the target's. Each span is a
     * token and then mask tokens, two rows or more. Their keys and values go to the KV cache, where
     * the target's next steps replace them. */
    const draft_weights *draft;
} step;

/* Multiplies in the back end's place, on the caller's thread: y[rows][w->rows] = x[rows][w->cols] w'. Both
 * have room for their rows and columns rounded up to TILE. */
typedef struct matmul_hook {
    void (*multiply)(void *context, const matrix *w, float_rows x, int rows, float_rows y);
    void *context;
} matmul_hook;

typedef struct backend backend;
typedef struct backend_options backend_options;
typedef struct tower tower; /* see tower.h */

typedef struct backend_ops {
    /* The formats for which it has kernels, and whether it can run a sublayer of a model with these sizes.
     * The second fails through backend_refuse, and may be NULL. */
    format_set sublayer_formats;
    format_set head_formats;
    format_set embedding_formats;
    mach_status (*supports)(const backend *b, const model_config *c, const sublayer *s, mach_err *err);

    /* Fills the limits of a step, block_bytes, load_bytes and the bytes in `movable`, for a model that it
     * supports. Takes no device memory. */
    mach_status (*measure)(backend *b, const backend_options *options, mach_err *err);
    /* Brings the weights to the device, unless they are there. NULL where there is nothing to do. */
    mach_status (*load)(backend *b, mach_err *err);
    void (*close)(backend *b);

    /* Makes ids below `count` usable, keeping what blocks hold. After a failure the earlier ids still are. */
    mach_status (*reserve)(backend *b, block_kind kind, int count, mach_err *err);
    mach_status (*copy)(backend *b, block_kind kind, int32_t to, int32_t from, mach_err *err);
    /* A whole block, as block_bytes[kind] bytes in the back end's own layout. */
    mach_status (*read)(backend *b, block_kind kind, int32_t id, void *bytes, mach_err *err);
    mach_status (*write)(backend *b, block_kind kind, int32_t id, const void *bytes, mach_err *err);

    /* A step's forward pass, in the order of decoder.c. It reads only the `row` of each output. `s` stays
     * valid until `finish`, or until a step is chained to it. */
    void (*begin)(backend *b, const step *s);
    void (*embed)(backend *b);
    void (*run)(backend *b, const sublayer *s);     /* an item of step_decoder's array */
    void (*save_aux_hidden)(backend *b, int index); /* keeps the target's residual, for its draft */
    void (*logits)(backend *b); /* the final norm, the head and a draft's gates, for the outputs' rows */

    void (*sample)(backend *b);
    /* Makes every draft layer's keys and values from the auxiliary hidden states. No result waits for it. */
    void (*write_draft_kv)(backend *b);
    /* Waits for the step that was sampled last. It must follow a chained forward pass at once. */
    mach_status (*finish)(backend *b, sample_result *results /* [output_count] */, mach_err *err);

    /* Must follow a finished step that verified, before any other call but read_logits. Leaves the state of
     * each verified span as a span of its first accepted[i] rows, at least one, would have. Other spans'
     * items are ignored. Blocks may then be copied, even before a chained draft is sampled. */
    mach_status (*commit)(backend *b, const int *accepted /* [span_count] */, mach_err *err);

    /* The unadjusted logits [config.vocab] of one output of the last step. */
    mach_status (*read_logits)(backend *b, int output, float *logits, mach_err *err);

    /* The selector's gates for the outputs of the last step, which ran a draft that has one. */
    mach_status (*read_gates)(backend *b, int outputs, float *gates /* [outputs][rank] */, mach_err *err);

    /* For calibration; may be NULL. In place of a whole step, which has no outputs, takes
     * residual[rows][hidden] through one of the target's mixers, in place. */
    void (*run_mixer)(backend *b, const step *s, const sublayer *mixer, float *residual,
                      const matmul_hook *hook);

    /* The most memory that the device has held for this process. */
    size_t (*peak_memory)(backend *b);

    /* Loads a vision tower for images of up to `patches`. NULL if the device has none. */
    mach_status (*open_tower)(backend *b, const vision_weights *v, int patches, tower **out, mach_err *err);
} backend_ops;

/* The head of each back end's own struct. Constant once it is measured, but that loading may add to the
 * description. */
struct backend {
    const backend_ops *ops;
    const weights *weights;
    const draft_weights *draft; /* or NULL */
    device_info device;
    char description[96]; /* for people: "AVX2, 8 threads" */
    bool interruptible;   /* it defers nothing, and steps are slow enough to be cancelled between layers */
    int max_rows;         /* in one step */
    int max_outputs;      /* likewise; there may be as many spans */
    int max_chained_rows; /* in a chained step; 0 if it takes none */
    bool chains_drafts;   /* it can, since the host need not look up their embeddings */
    int max_verify_rows;  /* of all spans that one step verifies, or drafts; max_outputs has room for them */
    size_t block_bytes[BLOCK_KINDS]; /* 0 for a kind that the model does not have */
    size_t load_bytes;               /* what weights and scratch take of the device's free memory */
    size_t memory_for_blocks;        /* what they leave */
    size_t expansion_bytes; /* what expanding a coded spine would add to load_bytes; 0 if it cannot */
    placement placement;    /* load_bytes counts only what that leaves on the device */
    movable_weights movable;

    /* Set by a `load` that failed because no more host memory could be pinned. */
    bool pinning_failed;
    size_t pinned_before_failure;
};

/* Whose sublayers a step runs. */
static inline const weights *step_decoder(const backend *b, const step *s) {
    return s->draft ? &s->draft->decoder : b->weights;
}

/* Fails with MACH_ERR_UNSUPPORTED and "the CUDA back end takes no <what>". */
mach_status backend_refuse(const backend *b, mach_err *err, const char *what, ...) PRINTF_LIKE(3);

/* A back end may offer to hold the spine *expanded*, as its lattice integers. That changes no result. */
typedef enum {
    SPINE_CODED,
    SPINE_FASTEST, /* expanded if that proves faster on this machine; load_bytes counts it either way */
    SPINE_EXPANDED
} spine_storage;

struct backend_options {
    const char *device;         /* a name in the device table, or "auto" or NULL */
    const char *isa;            /* cpu: a name for cpu_kernels_find, or NULL for the best */
    int threads;                /* 0 for the cores */
    int context;                /* no sequence gets longer */
    int max_outputs;            /* at least this many outputs, and spans, in a step */
    int vocab;                  /* ids from here up are padding, and never sampled; 0 if there is none */
    bool speculative;           /* leave room to verify draft tokens */
    const draft_weights *draft; /* or NULL; it needs `speculative` */
    placement placement;
    spine_storage spine;
};

/* Fails with MACH_ERR_NOT_FOUND if this build or machine lacks the device or instruction set, and with
 * MACH_ERR_MEMORY, before loading anything, if the weights do not fit. */
mach_status backend_open(const weights *w, const backend_options *options, backend **out, mach_err *err);

/* The same, on a device that was probed. */
mach_status backend_open_on(const device_info *device, const weights *w, const backend_options *options,
                            backend **out, mach_err *err);

/* That in two halves. The first only measures: the constant fields then
 * tell whether the rest is worth its time, and the back end may only be loaded or closed. */
mach_status backend_create(const device_info *device, const weights *w, const backend_options *options,
                           backend **out, mach_err *err);
mach_status backend_load(backend *b, mach_err *err);

/* Fails with MACH_ERR_MEMORY, and a message for users, if a model of this size does not fit. */
mach_status backend_check_fit(const device_info *device, size_t load_bytes, mach_err *err);

/* Likewise, if blocks of this size in all exceed memory_for_blocks. */
mach_status backend_check_blocks_fit(const backend *b, size_t bytes, mach_err *err);

/* A page holds keys and values: [attention_layers][kv_heads][2][PAGE_TOKENS][head_dim], in some order. */
static inline size_t kv_layer_bytes(int kv_heads, int padded_head_dim, size_t element_bytes) {
    return element_bytes * kv_heads * 2 * PAGE_TOKENS * padded_head_dim;
}

static inline size_t kv_page_bytes(const model_config *c, int padded_head_dim, size_t element_bytes) {
    return c->attention_layers * kv_layer_bytes(c->kv_heads, padded_head_dim, element_bytes);
}
