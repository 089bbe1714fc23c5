/* Speculation on the fake device: verification in heavy traffic, their limits and faults, and the lookup. */
#include <limits.h>

#include "engine/fake_device.h"
#include "engine/prompt_lookup.h"
#include "engine/script.h"

static job jobs[8];

static engine *scripted_engine(fake_options options, fake_device **d) {
    options.speculative = options.scripted = true;
    script_forget();
    script_restart();
    return fake_engine(options, d);
}

/* The script learns from plain steps, so the reply is held to a token a step. */
static void teach(engine *e, job *j) {
    engine_set_horizon(e, j->request.prompt_count);
    j->transcript = (transcript){0};
    job_rewind(j);
    job_submit(j, e);
    for (int i = 1; i <= j->request.max_tokens; i++) {
        engine_wait_idle(e);
        engine_set_horizon(e, j->request.prompt_count + i);
    }
    engine_set_horizon(e, INT_MAX);
    fake_check(j);
    engine_wait_idle(e);
    job_rewind(j);
    script_restart();
}

static proposer_stats proposed(engine *e, proposer which) {
    engine_wait_idle(e);
    return engine_statistics(e).proposers[which];
}

static void random_mixes_are_answered_as_without_speculation(void **state) {
    (void)state;
    uint64_t accepted[PROPOSERS] = {0}, preemptions = 0;
    for (int round = 0; round < 8; round++) {
        fake_device *d;
        fake_options options = {.slots = 2 + 2 * round,
                                .context = 6 * PAGE_TOKENS,
                                .stateless = round % 4 == 3,
                                .chains = round > 1,
                                .caches = round != 0,
                                .block = round % 2 ? 0 : 2 + 2 * round};
        engine *e = scripted_engine(options, &d);
        if (round == 1 || round == 4) {
            MUST(d->base.ops->reserve(&d->base, BLOCK_STATE, 4, &err));
            d->real_memory = 4 * (size_t)FAKE_STATE_BYTES + 7 * (size_t)FAKE_PAGE_BYTES;
        }
        mix m = {(uint64_t)round, 45, 8, 5 * PAGE_TOKENS, 60, FAKE_VOCAB, fake_expect, NULL};
        for (int again = 0; again < 2; again++) mix_run(&m, e);
        for (proposer which = 0; which < PROPOSERS; which++) accepted[which] += proposed(e, which).accepted;
        preemptions += engine_statistics(e).preemptions;
        fake_engine_close(e, d);
    }
    assert_in_range(accepted[PROPOSER_DRAFT], 1000, INT_MAX);
    assert_in_range(accepted[PROPOSER_GRAMMAR], 1, INT_MAX);
    assert_in_range(preemptions, 1, INT_MAX);
}

static void draft_tokens_stop_at_the_end_of_the_reply_and_of_the_context(void **state) {
    (void)state;
    fake_device *d;
    engine *e = scripted_engine((fake_options){.context = 2 * PAGE_TOKENS, .block = MAX_VERIFY_SPAN}, &d);
    for (int reply = 1; reply <= 20; reply++) {
        job_init(&jobs[0], 1, 2 * PAGE_TOKENS - reply, reply, FAKE_VOCAB);
        teach(e, &jobs[0]);
        fake_ask(e, &jobs[0]);
    }
    assert_true(proposed(e, PROPOSER_DRAFT).accepted > 0);
    fake_engine_close(e, d);
}

static void a_reader_that_lags_loses_nothing(void **state) {
    (void)state;
    fake_device *d;
    engine *e = scripted_engine((fake_options){.block = MAX_VERIFY_SPAN}, &d);
    job_init(&jobs[0], 1, 5, 400, FAKE_VOCAB);
    jobs[0].request.choices = 4;
    jobs[0].request.sampling.temperature = 0;
    fake_ask(e, &jobs[0]);
    jobs[0].transcript = (transcript){0};
    assert_int_equal(run_together(e, jobs, 1).running, 4);
    fake_check(&jobs[0]);
    assert_true(proposed(e, PROPOSER_DRAFT).accepted > MAX_UNREAD_EVENTS);
    fake_engine_close(e, d);
}

static void logits_that_are_not_finite_end_a_reply_as_in_plain_decoding(void **state) {
    (void)state;
    fake_device *d;
    engine *e = scripted_engine((fake_options){.block = MAX_VERIFY_SPAN}, &d);
    job *j = &jobs[0];
    job_init(j, 1, 5, 20, FAKE_VOCAB);
    teach(e, j);
    transcript whole = j->transcript;
    for (int round = 0; round < 24; round++) {
        int first = 0, last = round / 2;
        d->poison_spreads = round % 2;
        while (whole.reply[first] != whole.reply[last]) first++;
        d->poison = whole.reply[last];
        j->transcript = (transcript){0};
        script_restart();
        job_submit(j, e);
        job_finish(j);
        engine_wait_idle(e);
        assert_int_equal(j->transcript.error.status, MACH_ERR_FORMAT);
        assert_int_equal(j->transcript.choices[0].count, first + 1);
    }
    fake_engine_close(e, d);
}

/* The script's wrong draft token is the token below the right one. */
static void a_rejected_token_that_is_not_finite_changes_no_reply(void **state) {
    (void)state;
    fake_device *d;
    engine *e = scripted_engine((fake_options){.block = MAX_VERIFY_SPAN, .caches = true}, &d);
    job *j = &jobs[0];
    job_init(j, 1, 5, 20, FAKE_VOCAB);
    teach(e, j);
    transcript whole = j->transcript;
    d->poison_spreads = true;
    for (int i = 1; i < 19; i++) {
        d->poison = whole.reply[i] - 1;
        if (tokens_contain(d->poison, whole.reply, 20) || tokens_contain(d->poison, j->prompt, 5)) continue;
        script_restart();
        fake_ask(e, j);
    }
    assert_in_range(engine_statistics(e).preemptions, 3, INT_MAX);
    fake_engine_close(e, d);
}

static void a_draft_whose_logits_are_not_finite_runs_once(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){.speculative = true, .drafts = true, .block = 4}, &d);
    assert_true(engine_proposes(e, PROPOSER_DRAFT));
    job_init(&jobs[0], 1, 5, 20, FAKE_VOCAB);
    fake_ask(e, &jobs[0]);
    assert_int_equal(engine_statistics(e).draft_passes, 1);
    assert_int_equal(proposed(e, PROPOSER_DRAFT).drafted, 0);
    assert_false(engine_proposes(e, PROPOSER_DRAFT));
    fake_engine_close(e, d);
}

static void a_draft_that_fails_fails_no_request_unless_the_device_is_lost(void **state) {
    (void)state;
    fake_device *d;
    engine *e = fake_engine((fake_options){.speculative = true, .drafts = true, .block = 4}, &d);
    job_init(&jobs[0], 1, 5, 20, FAKE_VOCAB);
    d->draft_failure = MACH_ERR_MEMORY;
    fake_ask(e, &jobs[0]);
    d->draft_failure = MACH_ERR_DEVICE;
    jobs[0].transcript = (transcript){0};
    job_submit(&jobs[0], e);
    job_finish(&jobs[0]);
    assert_int_equal(jobs[0].transcript.error.status, MACH_ERR_DEVICE);
    fake_engine_close(e, d);
}

static void a_controller_that_cannot_roll_back_does_not_speculate(void **state) {
    (void)state;
    fake_device *d;
    engine *e = scripted_engine((fake_options){.block = MAX_VERIFY_SPAN}, &d);
    job_init(&jobs[0], 2, 5, 20, FAKE_VOCAB);
    job_constrain(&jobs[0]);
    jobs[0].controllers[0].restore = NULL;
    fake_ask(e, &jobs[0]);
    assert_true(jobs[0].transcript.choices[0].count > 2);
    assert_int_equal(engine_statistics(e).draft_passes, 0);
    fake_engine_close(e, d);
}

static void sequences_share_one_draft_pass_and_one_step(void **state) {
    (void)state;
    enum { SLOTS = COUNT_OF(jobs), BLOCK = FAKE_VERIFY_ROWS / SLOTS };
    fake_device *d;
    engine *e = scripted_engine((fake_options){.block = BLOCK}, &d);
    for (int i = 0; i < SLOTS; i++) job_init(&jobs[i], (uint64_t)i, 5, 40, FAKE_VOCAB);
    engine_stats stats = run_together(e, jobs, SLOTS);
    assert_true(stats.draft_passes < stats.steps && stats.steps <= 40);
    assert_int_equal(d->log[1].rows, FAKE_VERIFY_ROWS);
    assert_int_equal(d->log[1].longest_span, BLOCK);
    for (int i = 0; i < SLOTS; i++) fake_check(&jobs[i]);
    fake_engine_close(e, d);
}

static int longest_repeat(const int32_t *tokens, int length) {
    int longest = 0;
    for (int source = 1; source < length; source++) {
        int count = 0;
        while (count < MIN(source, MAX_MATCH) && tokens[source - 1 - count] == tokens[length - 1 - count])
            count++;
        longest = MAX(longest, count);
    }
    return longest >= MIN_MATCH ? longest : 0;
}

/* The text is random, but for stretches that are copied from earlier in it. */
static void prompt_lookup_finds_the_longest_match(void **state) {
    (void)state;
    enum { LENGTH = 600 };
    int32_t tokens[LENGTH];
    int repeats = 0, missed = 0;
    for (uint64_t round = 0, seed = 1; round < 10; round++) {
        for (int i = 0, from = 0, copies = 0; i < LENGTH; i++) {
            if (i > 0 && random_below(&seed, 30) == 0)
                from = random_below(&seed, i), copies = random_below(&seed, 50);
            tokens[i] = copies-- > 0 ? tokens[from++] : random_below(&seed, 8) * 30000;
        }
        prompt_lookup l;
        MUST(prompt_lookup_open(&l, LENGTH, &err));
        for (int length = 1; length <= LENGTH; length += 1 + random_below(&seed, 4)) {
            prompt_lookup_update(&l, tokens, length);
            int longest = longest_repeat(tokens, length);
            repeats += longest > 0, missed += l.match_length != longest;
            if (!l.match_length) continue;
            assert_in_range(l.source, l.match_length, length - 1);
            assert_memory_equal(tokens + l.source - l.match_length, tokens + length - l.match_length,
                                (size_t)l.match_length * sizeof *tokens);
        }
        prompt_lookup_close(&l);
    }
    assert_in_range(missed, 0, repeats / 100); /* it tries only the latest candidates */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_mixes_are_answered_as_without_speculation),
        cmocka_unit_test(draft_tokens_stop_at_the_end_of_the_reply_and_of_the_context),
        cmocka_unit_test(a_reader_that_lags_loses_nothing),
        cmocka_unit_test(logits_that_are_not_finite_end_a_reply_as_in_plain_decoding),
        cmocka_unit_test(a_rejected_token_that_is_not_finite_changes_no_reply),
        cmocka_unit_test(a_draft_whose_logits_are_not_finite_runs_once),
        cmocka_unit_test(a_draft_that_fails_fails_no_request_unless_the_device_is_lost),
        cmocka_unit_test(a_controller_that_cannot_roll_back_does_not_speculate),
        cmocka_unit_test(sequences_share_one_draft_pass_and_one_step),
        cmocka_unit_test(prompt_lookup_finds_the_longest_match),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
