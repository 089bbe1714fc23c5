/* Who runs when, on the fake device: batching, chunks, forks, preemption and slow readers. */
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "base/platform.h"
#include "engine/fake_device.h"
#include "engine/planner.h"

static job jobs[8];

static job *plain_job(int index, int prompt_count, int max_tokens) {
    job_init(&jobs[index], (uint64_t)index, prompt_count, max_tokens, FAKE_VOCAB);
    return &jobs[index];
}

static void check_all(engine *e, fake_device *d, int count) {
    for (int i = 0; i < count; i++) fake_check(&jobs[i]);
    fake_engine_close(e, d);
}

static void random_mixes_give_the_replies_of_a_plain_loop(void **state) {
    (void)state;
    uint64_t preemptions = 0, hits = 0, evictions = 0, chained = 0;
    for (uint64_t round = 0; round < 120; round++) {
        uint64_t seed = round << 32;
        fake_device *d;
        fake_options options = {.slots = 1 + random_below(&seed, 8),
                                .context = 448,
                                .stateless = round % 3 == 0,
                                .chains = round % 7 > 1};
        size_t states = options.stateless ? 0 : 1 + (size_t)random_below(&seed, options.slots + 1);
        options.memory =
            states * (FAKE_STATE_BYTES + 7 * FAKE_PAGE_BYTES) + (size_t)(states ? 0 : 9) * FAKE_PAGE_BYTES;
        options.caches = round % 5 > 0;
        if (round % 5 == 1) options.cache.memory_bytes = (size_t)(1 + random_below(&seed, 100)) << 20;
        if (round % 4 == 2) options.memory *= 4;
        engine *e = fake_engine(options, &d);
        /* Every other device has less than it promised, though enough for the longest sequence. */
        if (round % 2 && states > 1) d->real_memory = options.memory - (states - 1) * 5 * FAKE_PAGE_BYTES;
        if (d->real_memory != SIZE_MAX) MUST(d->base.ops->reserve(&d->base, BLOCK_STATE, (int)states, &err));
        mix_run(&(mix){round, 40, 6, 320, 128, FAKE_VOCAB, fake_expect, NULL}, e);
        engine_stats stats = engine_statistics(e);
        preemptions += stats.preemptions, hits += stats.cache.hits, evictions += stats.cache.memory.evictions;
        chained += stats.chained_steps;
        fake_engine_close(e, d);
    }
    assert_true(preemptions > 0 && hits > 0 && evictions > 0 && chained > 0);
}

static void a_prompt_alone_takes_whole_steps(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){0}, &d);
    plain_job(0, 2 * FAKE_ROWS + 5, 2);
    assert_int_equal(run_together(e, jobs, 1).steps, 4);
    const fake_step expected[] = {
        {FAKE_ROWS, FAKE_ROWS, 0, 0}, {FAKE_ROWS, FAKE_ROWS, 0, 0}, {5, 5, 1, 0}, {1, 1, 1, 0}};
    assert_memory_equal(d->log, expected, sizeof expected);
    check_all(e, d, 1);
}

static void prompts_that_arrive_together_share_steps(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){0}, &d);
    for (int i = 0; i < 8; i++) plain_job(i, FAKE_ROWS / 8, 10);
    assert_int_equal(run_together(e, jobs, 8).steps, 10);
    assert_int_equal(d->log[0].rows, FAKE_ROWS);
    assert_int_equal(d->log[9].rows, 8);
    check_all(e, d, 8);
}

static void take_long(int steps_done) {
    if (steps_done < 2) nanosleep(&(struct timespec){.tv_nsec = 260000000}, NULL);
}

static void a_short_request_neither_waits_behind_a_long_prompt_nor_freezes(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){0}, &d);
    d->during_step = take_long;
    plain_job(0, 4000, 1);
    plain_job(1, 10, 3);
    run_together(e, jobs, 2);
    assert_int_equal(d->log[0].rows, 128);
    assert_int_equal(d->log[0].outputs, 1);
    assert_in_range(d->log[1].longest_span, 16, 64); /* what it did in an eighth of a second */
    assert_in_range(d->log[2].longest_span, 16, 32);
    assert_int_equal(d->log[3].rows, FAKE_ROWS);
    check_all(e, d, 2);
}

static int slow_masks_made;

static const uint32_t *slow_mask(void *self) {
    static uint32_t all[CEIL_DIV(FAKE_VOCAB, 32)];
    (void)self;
    slow_masks_made++;
    for (double end = platform_thread_seconds() + 0.01; platform_thread_seconds() < end;)
        memset(all, 0xFF, sizeof all);
    return all;
}

static bool go_on(void *self, int32_t token) {
    (void)self, (void)token;
    return true;
}

/* In lockstep, the first request would share every one of its steps. */
static void slow_masks_sit_out_the_steps_of_others(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){0}, &d);
    plain_job(0, 10, 12);
    plain_job(1, 10, 12)->request.controllers = &(controller){.advance = go_on, .mask = slow_mask};
    assert_in_range(run_together(e, jobs, 2).steps, 18, 23);
    assert_int_equal(slow_masks_made, 12);
    check_all(e, d, 2);
}

static void the_token_budget_follows_the_device(void **state) {
    (void)state;
    planner p = planner_make(&(backend){.max_rows = 4096});
    planner_observe(&p, &(batch){.step = {.rows = 1000, .span_count = 2}}, 0.1);
    assert_in_range(p.token_budget, 1249, 1250);
    planner_observe(&p, &(batch){.step = {.rows = 100, .span_count = 100}}, 0.02);
    assert_in_range(p.token_budget, 1249, 1250);
    planner_observe(&p, &(batch){.step = {.rows = 1000, .span_count = 2}}, 1e-12);
    assert_int_equal(p.token_budget, 4096);
    planner_observe(&p, &(batch){.step = {.rows = 1000, .span_count = 2}}, 60);
    assert_int_equal(p.token_budget, 16);

    /* Where decoding itself is slow, sequences are made to wait longer. */
    for (int i = 0; i < 20; i++) planner_observe(&p, &(batch){.step = {.rows = 1, .span_count = 1}}, 0.125);
    planner_observe(&p, &(batch){.step = {.rows = 64, .span_count = 2}}, 1);
    assert_int_equal(p.token_budget, 48);
}

/* The rows of a step with a long prompt, and another in the given state. */
static int rows_beside(const planner *p, sequence_state state, int prompt_count) {
    generation *g[2];
    batch b;
    MUST(batch_open(&b, &(backend){.max_rows = p->max_rows}, 2, FAKE_VOCAB, &err));
    for (int i = 0; i < 2; i++)
        MUST(generation_open(&plain_job(i, i ? prompt_count : 4000, 1)->request, JOB_TOKENS, FAKE_VOCAB,
                             &g[i], &err));
    sequence *running[] = {g[0]->sequences, g[1]->sequences}, *scratch[2];
    running[0]->state = SEQUENCE_PREFILLING;
    running[1]->state = state;
    planner_fill(p, &b, running, 2, scratch);
    int rows = b.step.rows;
    for (int i = 0; i < 2; i++) generation_free(g[i]);
    batch_close(&b);
    return rows;
}

static void a_load_from_disk_does_not_wait_out_whole_steps(void **state) {
    (void)state;
    planner p = planner_make(&(backend){.max_rows = 2048});
    assert_int_equal(rows_beside(&p, SEQUENCE_PREFILLING, 4000), 2048);
    assert_int_equal(rows_beside(&p, SEQUENCE_LOADING, 4000), p.token_budget);
}

static void a_short_prompt_ends_in_a_short_step_even_on_a_slow_device(void **state) {
    (void)state;
    planner p = planner_make(&(backend){.max_rows = 512});
    planner_observe(&p, &(batch){.step = {.rows = 512, .span_count = 1}}, 10);
    for (int rows = 2 * p.token_budget; rows <= 256; rows++)
        assert_in_range(rows_beside(&p, SEQUENCE_PREFILLING, rows), rows * 4 / 3, rows * 4 / 3 + 1);
}

static void shorter_prompts_do_not_starve_the_oldest(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){0}, &d);
    plain_job(0, 4000, 1);
    for (int i = 1; i < 8; i++) plain_job(i, 100, 1);
    run_together(e, jobs, 8);
    assert_int_equal(d->log[0].rows, FAKE_ROWS);
    assert_int_equal(d->log[0].longest_span, FAKE_ROWS / 4);
    check_all(e, d, 8);
}

static void choices_prefill_once_and_share_full_pages(void **state) {
    (void)state;
    for (int slots = 1; slots <= 6; slots++) {
        fake_device *d;
        engine *e = fake_engine((fake_options){.slots = slots}, &d);
        plain_job(0, 3 * PAGE_TOKENS + 10, 20)->request.choices = 5;
        engine_set_horizon(e, 3 * PAGE_TOKENS + 10);
        job_submit(&jobs[0], e);
        engine_wait_idle(e);
        engine_stats forked = engine_statistics(e);
        int copies = MIN(slots + 1, 5); /* one is kept for the choices that wait */
        assert_int_equal(forked.running, MIN(slots, 5));
        assert_int_equal(forked.blocks_used[BLOCK_PAGE], 3 + copies);
        assert_int_equal(forked.blocks_used[BLOCK_STATE], copies);

        engine_set_horizon(e, INT_MAX);
        engine_wait_idle(e);
        assert_int_equal(rows_of(engine_statistics(e)), 3 * PAGE_TOKENS + 10 + 5 * 19);
        check_all(e, d, 1);
    }
}

static void the_context_is_a_limit_and_not_a_reservation(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){.memory = (size_t)64 * FAKE_PAGE_BYTES, .stateless = true}, &d);
    assert_int_equal(engine_context(e), JOB_TOKENS);
    assert_int_equal(engine_peak_memory(e), 0);
    engine_set_horizon(e, 10);
    for (int i = 0; i < 8; i++) job_submit(plain_job(i, 10, INT_MAX), e);
    engine_wait_idle(e);
    assert_int_equal(engine_statistics(e).running, 8);
    assert_int_equal(engine_statistics(e).blocks_used[BLOCK_PAGE], 8);
    assert_in_range(engine_peak_memory(e), 8 * FAKE_PAGE_BYTES, 63 * FAKE_PAGE_BYTES);
    for (int i = 0; i < 8; i++) generation_release(jobs[i].generation);
    fake_engine_close(e, d);
}

static void short_memory_preempts_the_youngest(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){.memory = (size_t)4 * FAKE_PAGE_BYTES, .stateless = true}, &d);
    for (int i = 0; i < 2; i++) plain_job(i, 10, 200)->request.sampling.frequency_penalty = 1;
    engine_stats stats = run_together(e, jobs, 2);
    assert_int_equal(stats.preemptions, 1);
    assert_int_equal(rows_of(stats), 2 * 209 + 2 * PAGE_TOKENS);
    check_all(e, d, 2);
}

static void a_slow_reader_holds_up_only_itself(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){.slots = 1}, &d);
    plain_job(0, 10, 3 * MAX_UNREAD_EVENTS);
    assert_int_equal(run_together(e, jobs, 1).steps, MAX_UNREAD_EVENTS);
    job_submit(plain_job(1, 10, 50), e);
    fake_check(&jobs[1]);
    assert_int_equal(engine_statistics(e).preemptions, 1);
    check_all(e, d, 1);
}

static void scoring_goes_in_bounded_chunks_and_survives_preemption(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){.slots = 1}, &d);
    plain_job(0, 3000, 5)->request.score_prompt = true;
    jobs[0].request.choices = MAX_CHOICES;
    assert_int_equal(rows_of(run_together(e, jobs, 1)), MAX_UNREAD_EVENTS);
    assert_int_equal(d->log[0].outputs, MAX_SCORED_ROWS);
    job_submit(plain_job(1, 10, 1), e);
    fake_check(&jobs[1]);
    check_all(e, d, 1);
}

static void release_in_second_step(int steps_done) {
    if (steps_done == 1) generation_release(jobs[0].generation);
}

static bool count_call(void *self, int32_t token) {
    (void)token;
    ++*(int *)self;
    return true;
}

static void cancelling_takes_effect_within_the_step(void **state) {
    (void)state;
    const int prompts[] = {4000, 10};
    for (int i = 0; i < 2; i++) {
        fake_device *d;
        engine *e = fake_engine((fake_options){0}, &d);
        int calls = 0;
        plain_job(0, prompts[i], 50)->request.controllers =
            &(controller){.self = &calls, .advance = count_call};
        d->during_step = release_in_second_step;
        assert_int_equal(run_together(e, jobs, 1).steps, 2);
        assert_int_equal(calls, i);
        fake_engine_close(e, d);
    }
}

static void a_request_cancelled_in_the_queue_costs_nothing(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){.slots = 1}, &d);
    engine_set_horizon(e, 0);
    for (int i = 0; i < 2; i++) job_submit(plain_job(i, 10, 5), e);
    generation_release(jobs[1].generation);
    engine_set_horizon(e, INT_MAX);
    engine_wait_idle(e);
    assert_int_equal(rows_of(engine_statistics(e)), 14);
    check_all(e, d, 1);
}

static void neutral_sampling_adjusts_nothing(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){0}, &d);
    plain_job(0, 100, 20);
    plain_job(1, 100, 20)->request.bias_count = 2;
    jobs[1].biases[0] = jobs[1].biases[1] = (token_bias){7, 1};
    run_together(e, jobs, 2);
    assert_int_equal(d->log[19].adjustments, 1);
    check_all(e, d, 2);
}

static atomic_int allocations;

#ifdef WRAPS_MALLOC
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names
void *__real_malloc(size_t size), *__real_calloc(size_t count, size_t size),
    *__real_realloc(void *p, size_t size);

void *__wrap_malloc(size_t size) {
    allocations++;
    return __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
    allocations++;
    return __real_calloc(count, size);
}

void *__wrap_realloc(void *p, size_t size) {
    allocations++;
    return __real_realloc(p, size);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#endif

static void decoding_allocates_nothing(void **state) {
    (void)state;
    if (allocations == 0) skip(); /* this linker cannot count them */
    fake_device *d;
    engine *e = fake_engine((fake_options){.speculative = true, .scripted = true, .block = 4}, &d);
    engine_set_horizon(e, 0);
    for (int i = 0; i < 4; i++) {
        plain_job(i, 10, 500)->request.sampling.repetition_penalty = 1.5F;
        job_submit(&jobs[i], e);
    }
    engine_set_horizon(e, 10);
    engine_wait_idle(e);
    int before = allocations;
    engine_set_horizon(e, INT_MAX);
    engine_wait_idle(e);
    assert_int_equal(allocations, before);
    assert_true(d->steps > 400 && engine_statistics(e).proposers[PROPOSER_DRAFT].drafted > 0);
    check_all(e, d, 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_mixes_give_the_replies_of_a_plain_loop),
        cmocka_unit_test(a_prompt_alone_takes_whole_steps),
        cmocka_unit_test(prompts_that_arrive_together_share_steps),
        cmocka_unit_test(a_short_request_neither_waits_behind_a_long_prompt_nor_freezes),
        cmocka_unit_test(slow_masks_sit_out_the_steps_of_others),
        cmocka_unit_test(the_token_budget_follows_the_device),
        cmocka_unit_test(a_load_from_disk_does_not_wait_out_whole_steps),
        cmocka_unit_test(a_short_prompt_ends_in_a_short_step_even_on_a_slow_device),
        cmocka_unit_test(shorter_prompts_do_not_starve_the_oldest),
        cmocka_unit_test(choices_prefill_once_and_share_full_pages),
        cmocka_unit_test(the_context_is_a_limit_and_not_a_reservation),
        cmocka_unit_test(short_memory_preempts_the_youngest),
        cmocka_unit_test(a_slow_reader_holds_up_only_itself),
        cmocka_unit_test(scoring_goes_in_bounded_chunks_and_survives_preemption),
        cmocka_unit_test(cancelling_takes_effect_within_the_step),
        cmocka_unit_test(a_request_cancelled_in_the_queue_costs_nothing),
        cmocka_unit_test(neutral_sampling_adjusts_nothing),
        cmocka_unit_test(decoding_allocates_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
