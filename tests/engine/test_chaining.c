/* Chained steps, on the fake device: when they are taken, and what becomes of one whose sequence has ended.
 */
#include <limits.h>

#include "engine/fake_device.h"
#include "engine/script.h"

enum { PROMPT = 100, REPLY = 40 };

static job jobs[2];

static job *plain_job(int index, int max_tokens) {
    job_init(&jobs[index], (uint64_t)index, PROMPT, max_tokens, FAKE_VOCAB);
    return &jobs[index];
}

static engine *chaining_engine(fake_device **d) {
    return fake_engine((fake_options){.chains = true, .caches = true}, d);
}

/* The reply of plain_job(0, ...). */
static transcript plain_reply(void) {
    transcript t = {0};
    fake_expect(NULL, &plain_job(0, REMEMBERED_TOKENS)->request, &t);
    return t;
}

/* Sends the job's prompt again with the first `count` tokens of its reply, and one more. */
static int cached_in_next_turn(engine *e, job *j, const transcript *t, int count) {
    j->transcript = *t;
    job_take_reply(j, count);
    job_append(j, 99, 1, FAKE_VOCAB);
    j->request.controllers = NULL;
    return fake_ask(e, j);
}

static void every_decoding_step_but_the_first_is_chained(void **state) {
    (void)state;
    for (int reply = 1; reply <= 2 * PAGE_TOKENS; reply++) {
        fake_device *d;
        engine *e = fake_engine((fake_options){.chains = true, .context = PROMPT + reply}, &d);
        plain_job(0, reply)->request.sampling.frequency_penalty = 1;
        engine_stats stats = run_together(e, jobs, 1);
        assert_int_equal(stats.steps, reply);
        assert_int_equal(stats.chained_steps, MAX(reply - 2, 0));
        fake_check(&jobs[0]);
        fake_engine_close(e, d);
    }
}

static void only_as_many_rows_are_chained_as_the_device_takes(void **state) {
    (void)state;
    for (int count = 1; count <= 2; count++) {
        fake_device *d;
        engine *e = fake_engine((fake_options){0}, &d);
        d->base.max_chained_rows = 1;
        for (int i = 0; i < count; i++) plain_job(i, REPLY);
        assert_int_equal(run_together(e, jobs, count).chained_steps, count == 1 ? REPLY - 2 : 0);
        for (int i = 0; i < count; i++) fake_check(&jobs[i]);
        fake_engine_close(e, d);
    }
}

static void an_end_token_leaves_the_cache_as_it_would_be_without_chaining(void **state) {
    (void)state;
    const transcript plain = plain_reply();
    for (int last = 0; last < REPLY; last++) {
        if (tokens_contain(plain.reply[last], plain.reply, last)) continue;
        fake_device *d;
        engine *e = chaining_engine(&d);
        plain_job(0, 2 * REPLY)->request.end_count = 1;
        jobs[0].end_tokens[0] = plain.reply[last];
        plain_job(1, 2 * REPLY);
        engine_stats stats = run_together(e, jobs, 2);
        assert_int_equal(rows_of(stats), 2 * PROMPT + last + 2 * REPLY - 1);
        assert_in_range(stats.chained_steps, 2 * REPLY - 5, 2 * REPLY);
        for (int i = 0; i < 2; i++) fake_check(&jobs[i]);
        assert_int_equal(cached_in_next_turn(e, &jobs[0], &plain, last + 1), PROMPT + last);
        fake_engine_close(e, d);
    }
}

/* A controller that acts on one token of the reply. */
enum { TURNING_POINT = 10, STAND_IN = 7 };
static int advanced;

static bool go_on(void *self, int32_t token) {
    (void)self, (void)token;
    advanced++;
    return true;
}

static bool stop_at_turning_point(void *self, int32_t token) {
    return go_on(self, token) && advanced <= TURNING_POINT;
}

static int32_t replace_at_turning_point(void *self, int32_t token) {
    (void)self;
    return advanced == TURNING_POINT ? STAND_IN : token;
}

static bool is_at_turning_point(void *self) {
    (void)self;
    return advanced == TURNING_POINT;
}

static void a_controller_that_stops_unannounced_costs_only_the_state(void **state) {
    (void)state;
    const transcript plain = plain_reply();
    for (int round = 0; round < 4; round++) {
        const bool announces = round & 1, stateless = round & 2;
        fake_device *d;
        engine *e = fake_engine((fake_options){.chains = true, .caches = true, .stateless = stateless}, &d);
        job *j = plain_job(0, REPLY);
        j->request.controllers = &(controller){.advance = stop_at_turning_point,
                                               .may_stop = announces ? is_at_turning_point : NULL};
        advanced = 0;
        assert_int_equal(run_together(e, j, 1).generated_tokens, TURNING_POINT + 1);
        job_finish(j);
        assert_memory_equal(j->transcript.reply, plain.reply, (TURNING_POINT + 1) * sizeof *plain.reply);
        assert_int_equal(cached_in_next_turn(e, j, &plain, TURNING_POINT + 1),
                         announces || stateless ? PROMPT + TURNING_POINT : PROMPT);
        fake_engine_close(e, d);
    }
}

static void a_reply_goes_on_from_the_token_that_replaced_a_sampled_one(void **state) {
    (void)state;
    enum { UNCHAINED, UNANNOUNCED, ANNOUNCED, END_TOKEN, CASES };
    const transcript plain = plain_reply();
    transcript expected = {0};
    for (int which = 0; which < CASES; which++) {
        fake_device *d;
        engine *e = fake_engine((fake_options){.chains = which != UNCHAINED}, &d);
        job *j = plain_job(0, REPLY);
        j->request.controllers = &(controller){.replace = replace_at_turning_point,
                                               .advance = go_on,
                                               .may_stop = which == ANNOUNCED ? is_at_turning_point : NULL};
        j->request.end_count = which == END_TOKEN;
        j->end_tokens[0] = plain.reply[TURNING_POINT];
        advanced = 0;
        assert_int_equal(run_together(e, j, 1).preemptions, which == UNANNOUNCED);
        job_finish(j);
        if (which == UNCHAINED) expected = j->transcript;
        assert_int_equal(j->transcript.reply[TURNING_POINT], STAND_IN);
        assert_same_transcript(&j->transcript, &expected);
        fake_engine_close(e, d);
    }
}

/* Things that happen as the step with the row of the reply's token TURNING_POINT is enqueued. */
static engine *hooked;
static fake_device *hooked_device;
static void (*happening)(void);

static void happen(int steps_done) {
    static int first_decoding_step;
    if (hooked_device->step->spans->position == PROMPT) first_decoding_step = steps_done;
    if (first_decoding_step && steps_done == first_decoding_step + TURNING_POINT && happening) {
        hooked_device->misuses += !hooked_device->step->chained;
        happening();
        happening = NULL;
    }
}

static engine_stats run_with(void (*what)(void), int count) {
    hooked = chaining_engine(&hooked_device);
    hooked_device->during_step = happen;
    happening = what;
    for (int i = 0; i < count; i++) plain_job(i, REPLY);
    return run_together(hooked, jobs, count);
}

static void hang_up(void) {
    generation_release(jobs[0].generation);
}

static void a_cancelled_sequence_keeps_its_state(void **state) {
    (void)state;
    const transcript plain = plain_reply();
    assert_int_equal(rows_of(run_with(hang_up, 1)), PROMPT + TURNING_POINT + 1);
    assert_int_equal(cached_in_next_turn(hooked, &jobs[0], &plain, REPLY), PROMPT + TURNING_POINT + 1);
    fake_engine_close(hooked, hooked_device);
}

static void arrive(void) {
    job_submit(plain_job(1, REPLY), hooked);
}

static void an_arrival_waits_only_for_the_steps_that_are_enqueued(void **state) {
    (void)state;
    run_with(arrive, 1);
    const fake_step *next = &hooked_device->log[2 + TURNING_POINT + 1]; /* the prompt took two steps */
    assert_int_equal(next[-1].rows, 1);
    assert_true(next->longest_span > 1);
    for (int i = 0; i < 2; i++) fake_check(&jobs[i]);
    fake_engine_close(hooked, hooked_device);
}

static void fail_step(void) {
    hooked_device->step_failure = MACH_ERR_MEMORY;
}

static void a_failed_step_ends_its_requests_and_caches_nothing(void **state) {
    (void)state;
    const transcript plain = plain_reply();
    run_with(fail_step, 2);
    for (int i = 0; i < 2; i++) {
        job_finish(&jobs[i]);
        assert_string_equal(jobs[i].transcript.error.message, "the step failed");
        assert_int_equal(jobs[i].transcript.events, TURNING_POINT + 1);
    }
    hooked_device->misuses = 0; /* the step after it ran on a state that it had not written */
    assert_int_equal(cached_in_next_turn(hooked, &jobs[0], &plain, REPLY), PROMPT);
    fake_engine_close(hooked, hooked_device);
}

static void logits_that_are_not_finite_end_only_their_own_request(void **state) {
    (void)state;
    const transcript plain = plain_reply();
    fake_device *d;
    engine *e = chaining_engine(&d);
    d->poison = plain.reply[TURNING_POINT];
    for (int i = 0; i < 2; i++) plain_job(i, REPLY);
    run_together(e, jobs, 2);
    job_finish(&jobs[0]);
    assert_int_equal(jobs[0].transcript.error.status, MACH_ERR_FORMAT);
    assert_int_equal(jobs[0].transcript.events, TURNING_POINT + 1);
    fake_check(&jobs[1]);
    fake_engine_close(e, d);
}

static void a_slow_reader_stops_the_chain(void **state) {
    (void)state;
    fake_device *d;
    engine *e = chaining_engine(&d);
    plain_job(0, 3 * MAX_UNREAD_EVENTS);
    assert_int_equal(run_together(e, jobs, 1).generated_tokens, MAX_UNREAD_EVENTS + 1);
    fake_check(&jobs[0]);
    fake_engine_close(e, d);
}

static void no_step_is_chained_past_the_horizon(void **state) {
    (void)state;
    fake_device *d;
    engine *e = chaining_engine(&d);
    engine_set_horizon(e, PROMPT + TURNING_POINT);
    job_submit(plain_job(0, REPLY), e);
    engine_wait_idle(e);
    assert_int_equal(rows_of(engine_statistics(e)), PROMPT + TURNING_POINT);
    engine_set_horizon(e, INT_MAX);
    fake_check(&jobs[0]);
    fake_engine_close(e, d);
}

/* Every token from the turning point on is STAND_IN, which prompt lookup soon predicts. */
static const uint32_t *repeat_after_turning_point(void *self) {
    static const uint32_t only[CEIL_DIV(FAKE_VOCAB, 32)] = {1U << STAND_IN};
    (void)self;
    return advanced >= TURNING_POINT ? only : NULL;
}

static void save_count(void *self) {
    *(int *)self = advanced;
}

static void restore_count(void *self) {
    advanced = *(int *)self;
}

static void the_chain_gives_way_to_speculation(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){.chains = true, .speculative = true, .block = 4}, &d);
    int saved;
    plain_job(0, 3 * REPLY)->request.controllers = &(controller){.self = &saved,
                                                                 .advance = go_on,
                                                                 .mask = repeat_after_turning_point,
                                                                 .save = save_count,
                                                                 .restore = restore_count};
    advanced = 0;
    engine_stats stats = run_together(e, jobs, 1);
    assert_in_range(stats.chained_steps, TURNING_POINT / 2, 2 * TURNING_POINT);
    assert_in_range(stats.proposers[PROPOSER_LOOKUP].accepted, REPLY, 3 * REPLY);
    job_finish(&jobs[0]);
    assert_int_equal(jobs[0].transcript.choices[0].count, 3 * REPLY);
    fake_engine_close(e, d);
}

/* The script learns the reply from a first request, and then drafts it for a second. */
static engine_stats draft_reply(bool chains, int *chained_drafts) {
    fake_device *d;
    engine *e = fake_engine((fake_options){.speculative = true, .scripted = true, .block = 4}, &d);
    script_forget();
    fake_ask(e, plain_job(0, 2 * REPLY));
    d->base.chains_drafts = chains;
    script_restart();
    engine_stats stats = engine_statistics(e);
    fake_ask(e, plain_job(0, 2 * REPLY));
    stats.draft_passes = engine_statistics(e).draft_passes - stats.draft_passes;
    stats.proposers[PROPOSER_DRAFT] = engine_statistics(e).proposers[PROPOSER_DRAFT];
    *chained_drafts = d->chained_drafts;
    fake_engine_close(e, d);
    return stats;
}

static void drafts_are_chained_but_at_the_ends_of_a_reply_and_yield_the_same(void **state) {
    (void)state;
    int chained;
    const engine_stats plain = draft_reply(false, &chained);
    assert_int_equal(chained, 0);
    const engine_stats stats = draft_reply(true, &chained);
    assert_int_equal(stats.draft_passes, plain.draft_passes);
    assert_true(plain.proposers[PROPOSER_DRAFT].accepted > REPLY);
    assert_int_equal(stats.proposers[PROPOSER_DRAFT].accepted, plain.proposers[PROPOSER_DRAFT].accepted);
    assert_in_range(chained, stats.draft_passes - 5, stats.draft_passes - 1);
}

/* An engine whose script knows the reply of plain_job(0, ...), from steps that drafted nothing. */
static engine *drafting_engine(fake_options options, fake_device **d) {
    script_forget();
    engine *teacher = fake_engine((fake_options){.scripted = true}, d);
    fake_ask(teacher, plain_job(0, 2 * REPLY));
    fake_engine_close(teacher, *d);
    script_restart();
    options.speculative = options.scripted = options.chains = true;
    options.block = 4;
    return fake_engine(options, d);
}

/* The replies cross a page's edge, so the draft also writes to a page that is then freed. */
static void a_draft_chained_to_the_last_step_spoils_nothing_in_the_cache(void **state) {
    (void)state;
    const transcript plain = plain_reply();
    for (int round = 2 * TURNING_POINT; round < 2 * REPLY; round++) {
        const int last = round / 2;
        if (tokens_contain(plain.reply[last], plain.reply, last)) continue;
        fake_device *d;
        engine *e = drafting_engine((fake_options){.caches = true, .stateless = round % 2}, &d);
        plain_job(0, 2 * REPLY)->request.end_count = 1;
        jobs[0].end_tokens[0] = plain.reply[last];
        fake_ask(e, &jobs[0]);
        assert_true(d->chained_drafts > 0);
        assert_int_equal(cached_in_next_turn(e, &jobs[0], &plain, last + 1), PROMPT + last);
        fake_engine_close(e, d);
    }
}

static void no_draft_is_chained_past_the_horizon(void **state) {
    (void)state;
    for (int horizon = PROMPT + 2 * TURNING_POINT; horizon < PROMPT + REPLY; horizon++) {
        fake_device *d;
        engine *e = drafting_engine((fake_options){0}, &d);
        d->context = horizon; /* a row beyond it is a misuse */
        engine_set_horizon(e, horizon);
        job_submit(plain_job(0, 2 * REPLY), e);
        engine_wait_idle(e);
        assert_true(d->chained_drafts > 0);
        assert_int_equal(engine_statistics(e).generated_tokens, horizon - PROMPT + 1);
        d->context = JOB_TOKENS;
        engine_set_horizon(e, INT_MAX);
        fake_check(&jobs[0]);
        fake_engine_close(e, d);
    }
}

static void the_targets_logits_that_are_not_finite_do_not_switch_the_draft_off(void **state) {
    (void)state;
    const transcript plain = plain_reply();
    fake_device *d;
    engine *e = drafting_engine((fake_options){0}, &d);
    d->poison = plain.reply[TURNING_POINT];
    job_submit(plain_job(0, REPLY), e);
    job_finish(&jobs[0]);
    engine_wait_idle(e);
    assert_int_equal(jobs[0].transcript.error.status, MACH_ERR_FORMAT);
    assert_int_equal(jobs[0].transcript.events, TURNING_POINT + 1);
    assert_true(d->chained_drafts > 0 && engine_proposes(e, PROPOSER_DRAFT));
    fake_engine_close(e, d);
}

static mach_status *failing, failure;

static void fail_at_the_second_chained_draft(int steps_done) {
    (void)steps_done;
    if (hooked_device->chained_drafts == 1) *failing = failure;
}

static void a_chained_draft_fails_a_request_only_with_its_step_or_the_device(void **state) {
    (void)state;
    for (int round = 0; round < 4; round++) {
        const bool in_step = round & 1, lost = round & 2;
        engine *e = drafting_engine((fake_options){.caches = true}, &hooked_device);
        fake_device *d = hooked_device;
        failing = in_step ? &d->step_failure : &d->draft_failure;
        failure = lost ? MACH_ERR_DEVICE : MACH_ERR_MEMORY;
        d->during_step = fail_at_the_second_chained_draft;
        job_submit(plain_job(0, REPLY), e);
        if (in_step || lost) {
            job_finish(&jobs[0]);
            assert_int_equal(jobs[0].transcript.error.status, failure);
        } else {
            fake_check(&jobs[0]);
        }
        engine_wait_idle(e);
        assert_true(d->chained_drafts >= 2);
        d->draft_failure = MACH_OK;
        if (!lost) fake_ask(e, plain_job(0, REPLY));
        fake_engine_close(e, d);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_decoding_step_but_the_first_is_chained),
        cmocka_unit_test(only_as_many_rows_are_chained_as_the_device_takes),
        cmocka_unit_test(an_end_token_leaves_the_cache_as_it_would_be_without_chaining),
        cmocka_unit_test(a_controller_that_stops_unannounced_costs_only_the_state),
        cmocka_unit_test(a_reply_goes_on_from_the_token_that_replaced_a_sampled_one),
        cmocka_unit_test(a_cancelled_sequence_keeps_its_state),
        cmocka_unit_test(an_arrival_waits_only_for_the_steps_that_are_enqueued),
        cmocka_unit_test(a_failed_step_ends_its_requests_and_caches_nothing),
        cmocka_unit_test(logits_that_are_not_finite_end_only_their_own_request),
        cmocka_unit_test(a_slow_reader_stops_the_chain),
        cmocka_unit_test(no_step_is_chained_past_the_horizon),
        cmocka_unit_test(the_chain_gives_way_to_speculation),
        cmocka_unit_test(drafts_are_chained_but_at_the_ends_of_a_reply_and_yield_the_same),
        cmocka_unit_test(a_draft_chained_to_the_last_step_spoils_nothing_in_the_cache),
        cmocka_unit_test(no_draft_is_chained_past_the_horizon),
        cmocka_unit_test(the_targets_logits_that_are_not_finite_do_not_switch_the_draft_off),
        cmocka_unit_test(a_chained_draft_fails_a_request_only_with_its_step_or_the_device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
