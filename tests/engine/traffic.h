/* Requests for the engine's tests, and clients that send them. */
#pragma once

#include "backend/harness.h"
#include "engine/engine.h"

/* What a reader saw. Tokens and their log-probabilities are folded into digests, bit for bit. */
typedef struct transcript {
    struct choice_record {
        int count;
        uint64_t digest;
        bool finished;
        finish_reason reason;
    } choices[MAX_CHOICES], prompt;
    int events;
    bool disordered; /* an event came where engine.h rules it out */
    mach_error error;
} transcript;

void transcript_add(transcript *t, const engine_request *r, const engine_event *event);
void assert_same_transcript(const transcript *got, const transcript *expected);

/* Reads until the end, a failure, or `most` events in all. It asserts nothing, so any thread may call it. */
void transcript_read(transcript *t, const engine_request *r, generation *g, int most);

enum { JOB_TOKENS = 4096 };

/* A request with its arrays, so it must not be moved. */
typedef struct job {
    engine_request request;
    int32_t prompt[JOB_TOKENS], end_tokens[8];
    token_bias biases[4];
    controller controllers[MAX_CHOICES];
    int32_t last_tokens[MAX_CHOICES]; /* their states */
    generation *generation;
    transcript transcript;
} job;

/* A sampled request for one choice, with a prompt that follows from `seed`. */
void job_init(job *j, uint64_t seed, int prompt_count, int max_tokens, int vocab);
void job_submit(job *j, engine *e);
void job_finish(job *j); /* reads what is left, and releases the generation */

/* Fails unless nothing runs or waits, and every block is free. */
void assert_idle(engine *e);

typedef struct mix {
    uint64_t seed;
    int jobs, clients;
    int longest_prompt, longest_reply, vocab;
    /* Fills in what a request must yield. */
    void (*expect)(void *self, const engine_request *r, transcript *t);
    void *self;
} mix;

/* Has several threads send random requests and cancel some, and checks every reply that was read whole. */
void mix_run(const mix *m, engine *e);
