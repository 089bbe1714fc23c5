/* Clients of the engine. */
#include "engine/traffic.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

static void record_sample(struct choice_record *c, const sample_result *s, int logprobs) {
    c->count++;
    c->digest = random_word(c->digest, (uint64_t)s->token);
    if (logprobs >= 0) c->digest = random_word(c->digest, float_to_bits(s->logprob));
    for (int i = 0; i < logprobs; i++)
        c->digest =
            random_word(c->digest, (uint64_t)s->top[i].token << 32 | float_to_bits(s->top[i].logprob));
}

void transcript_add(transcript *t, const engine_request *r, const engine_event *event) {
    struct choice_record *c = &t->choices[event->choice];
    bool scoring = r->score_prompt && t->prompt.count < r->prompt_count - 1;
    t->events++;
    t->disordered |= c->finished || scoring != (event->kind == EVENT_PROMPT_TOKEN);
    if (event->kind == EVENT_PROMPT_TOKEN) record_sample(&t->prompt, &event->sample, MAX(r->logprobs, 0));
    if (event->kind == EVENT_TOKEN) record_sample(c, &event->sample, r->logprobs);
    if (event->kind == EVENT_FINISH) {
        c->finished = true;
        c->reason = event->reason;
    }
}

static void assert_same_record(const struct choice_record *got, const struct choice_record *expected) {
    assert_int_equal(got->count, expected->count);
    assert_int_equal(got->digest, expected->digest);
    assert_int_equal(got->finished, expected->finished);
    assert_int_equal(got->reason, expected->reason);
}

void assert_same_transcript(const transcript *got, const transcript *expected) {
    assert_string_equal(got->error.message, "");
    assert_false(got->disordered);
    assert_same_record(&got->prompt, &expected->prompt);
    for (int i = 0; i < MAX_CHOICES; i++) assert_same_record(&got->choices[i], &expected->choices[i]);
}

void transcript_read(transcript *t, const engine_request *r, generation *g, int most) {
    engine_event event;
    while (t->events < most && generation_next(g, -1, &event, &t->error) == MACH_OK &&
           event.kind != EVENT_DONE)
        transcript_add(t, r, &event);
}

void job_init(job *j, uint64_t seed, int prompt_count, int max_tokens, int vocab) {
    *j = (job){.request = {
                   .prompt = j->prompt,
                   .prompt_count = prompt_count,
                   .max_tokens = max_tokens,
                   .choices = 1,
                   .sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
                   .seed = seed,
                   .biases = j->biases,
                   .end_tokens = j->end_tokens,
               }};
    for (int i = 0; i < prompt_count; i++) j->prompt[i] = (int32_t)(random_word(seed, i) % (uint64_t)vocab);
}

static void job_rewind(job *j) {
    for (int i = 0; i < MAX_CHOICES; i++) j->last_tokens[i] = i;
}

void job_submit(job *j, engine *e) {
    MUST(engine_submit(e, &j->request, &j->generation, &err));
}

void job_finish(job *j) {
    transcript_read(&j->transcript, &j->request, j->generation, INT_MAX);
    generation_release(j->generation);
}

void assert_idle(engine *e) {
    engine_settle(e);
    engine_stats stats = engine_statistics(e);
    assert_int_equal(stats.running, 0);
    assert_int_equal(stats.waiting, 0);
    assert_int_equal(stats.blocks_used[BLOCK_PAGE], 0);
    assert_int_equal(stats.blocks_used[BLOCK_STATE], 0);
}

static bool one_in(uint64_t *seed, int n) {
    return random_below(seed, n) == 0;
}

/* A controller whose state is the last token. */
static bool stop_at_some_tokens(void *self, int32_t token) {
    *(int32_t *)self = token;
    return token % 37 != 0;
}

static const uint32_t *allow_some_tokens(void *self) {
    static const uint32_t masks[][MAX_VOCAB / 32] = {{1U << 7}, {0xAAAAAAAA, 0, 0xF0F0F0F0}};
    int kind = *(int32_t *)self % 3;
    return kind < 2 ? masks[kind] : NULL;
}

static void random_sampling(sampling_params *p, uint64_t *seed) {
    p->temperature = one_in(seed, 3) ? 0 : random_between(seed, 0.5F, 1.5F);
    if (one_in(seed, 2)) p->top_k = 2 + random_below(seed, 40);
    if (one_in(seed, 2)) p->top_p = random_between(seed, 0.5F, 1);
    if (one_in(seed, 4)) p->min_p = random_between(seed, 0, 0.1F);
    if (one_in(seed, 4)) p->repetition_penalty = random_between(seed, 1, 2);
    if (one_in(seed, 4)) p->presence_penalty = random_between(seed, -1, 2);
    if (one_in(seed, 4)) p->frequency_penalty = random_between(seed, -1, 2);
}

/* Half the prompts end at a page's edge or just before it, where forks and new pages are at their hardest. */
static void job_randomise(job *j, const mix *m, uint64_t *seed) {
    int length = 1 + random_below(seed, m->longest_prompt);
    if (one_in(seed, 2))
        length = MIN(ROUND_UP(length, PAGE_TOKENS) - random_below(seed, 4), m->longest_prompt);
    job_init(j, *seed, length, one_in(seed, 10) ? 0 : 1 + random_below(seed, m->longest_reply), m->vocab);
    job_rewind(j);
    engine_request *r = &j->request;
    random_sampling(&r->sampling, seed);
    r->logprobs = random_below(seed, 5) - 1;
    r->score_prompt = one_in(seed, 5);
    if (one_in(seed, 3)) r->choices = 2 + random_below(seed, one_in(seed, 5) ? MAX_CHOICES - 1 : 3);
    if (one_in(seed, 3)) r->end_count = COUNT_OF(j->end_tokens);
    if (one_in(seed, 3)) r->bias_count = COUNT_OF(j->biases);
    if (one_in(seed, 4)) r->controllers = j->controllers;
    for (int i = 0; i < r->end_count; i++) j->end_tokens[i] = random_below(seed, m->vocab);
    for (int i = 0; i < r->bias_count; i++)
        j->biases[i] = (token_bias){random_below(seed, 8), (float)random_below(seed, 9) - 2};
    for (int i = 0; i < r->choices; i++)
        j->controllers[i] = (controller){&j->last_tokens[i], stop_at_some_tokens, allow_some_tokens};
}

typedef struct crowd {
    engine *engine;
    job *jobs;
    int *patience; /* events after which each job's client hangs up */
    int count;
    atomic_int next;
} crowd;

static void *client_main(void *self) {
    crowd *c = self;
    for (int i; (i = c->next++) < c->count;) {
        job *j = &c->jobs[i];
        if (engine_submit(c->engine, &j->request, &j->generation, &j->transcript.error) != MACH_OK) continue;
        transcript_read(&j->transcript, &j->request, j->generation, c->patience[i]);
        generation_release(j->generation);
    }
    return NULL;
}

void mix_run(const mix *m, engine *e) {
    uint64_t seed = m->seed << 32;
    crowd c = {e, allocate(m->jobs, sizeof(job)), allocate(m->jobs, sizeof(int)), m->jobs, 0};
    for (int i = 0; i < m->jobs; i++) {
        job_randomise(&c.jobs[i], m, &seed);
        c.patience[i] = one_in(&seed, 5) ? random_below(&seed, 6) : INT_MAX;
    }
    pthread_t *clients = allocate(m->clients, sizeof *clients);
    for (int i = 0; i < m->clients; i++)
        assert_int_equal(pthread_create(&clients[i], NULL, client_main, &c), 0);
    for (int i = 0; i < m->clients; i++) pthread_join(clients[i], NULL);
    assert_idle(e);

    for (int i = 0; i < m->jobs; i++) {
        if (c.patience[i] != INT_MAX) continue;
        transcript expected = {0};
        job_rewind(&c.jobs[i]);
        m->expect(m->self, &c.jobs[i].request, &expected);
        assert_same_transcript(&c.jobs[i].transcript, &expected);
    }
    free(clients);
    free(c.patience);
    free(c.jobs);
}
