/* The engine: tokens in, tokens out. Its one thread owns the back end and every sequence, and batches
 * whatever is running into steps. Any thread may submit a request and read its events; a slow reader stalls
 * nobody. */
#pragma once

#include "backend/backend.h"

typedef struct engine engine;
typedef struct generation generation;

enum { MAX_CHOICES = 16 };

typedef struct engine_options {
    backend_options backend; /* a context of 0 is the most that fits; the engine sets max_outputs */
    int max_streams;         /* sequences that run together; 0 for the default */
} engine_options;

/* Acts on one choice, token by token, on the engine's thread. */
typedef struct controller {
    void *self;
    bool (*advance)(void *self, int32_t token); /* false makes this token the last; NULL never does */
} controller;

typedef struct token_bias {
    int32_t token;
    float bias;
} token_bias;

/* engine_submit copies all of it. The controllers' `self` must outlive the generation. */
typedef struct engine_request {
    const int32_t *prompt;
    int prompt_count;
    int max_tokens; /* clamped to what the context leaves; 0 generates nothing */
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
} engine_event;

/* The weights must outlive the engine. Release every generation before closing it. */
mach_status engine_open(const weights *w, const engine_options *options, engine **out, mach_error *err);
void engine_close(engine *e);

const backend *engine_backend(const engine *e); /* for its constant fields */
int engine_context(const engine *e);
int engine_max_streams(const engine *e);
size_t engine_peak_memory(engine *e);

/* Fails once the device is lost, after which every request fails too. */
mach_status engine_health(engine *e, mach_error *err);

/* Fails at once with MACH_ERR_ARGUMENT, MACH_ERR_CONTEXT or MACH_ERR_BUSY. */
mach_status engine_submit(engine *e, const engine_request *request, generation **out, mach_error *err);

/* Waits for the next event, for ever if `seconds` is negative. Fails if the request did. One reader only. */
mach_status generation_next(generation *g, double seconds, engine_event *event, mach_error *err);

/* Cancels whatever is left. When it returns, no controller is called again. */
void generation_release(generation *g);
