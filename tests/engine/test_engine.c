/* The engine on real back ends: a reply has the same bits in a crowd, and from the cache, as alone and cold.
 *
 *     test_engine [DEVICE...] [--long] [MODEL_FOLDER]
 *
 * The defaults are cpu and the tiny pack. --long sends more and longer requests. */
#include <limits.h>
#include <poll.h>
#include <stdlib.h>

#include "engine/disk/digest.h"
#include "engine/traffic.h"

enum { CONTEXT = 6 * PAGE_TOKENS };

static job jobs[2];

static const backend_ops *real_ops;
static backend_ops cramped_ops;

static mach_status reserve_one_context(backend *b, block_kind kind, int count, mach_err *err) {
    if (kind == BLOCK_PAGE && count > CONTEXT / PAGE_TOKENS) return FAIL_MEMORY(err);
    return real_ops->reserve(b, kind, count, err);
}

static const cache_options NO_CACHE = {.off = true};

/* A cramped device has pages for just one whole context. The cache's budget is given in snapshots. */
static engine *open_engine(const subject *s, const checkpoint *c, int slots, bool cramped,
                           cache_options cache) {
    const weights *w = checkpoint_weights(c);
    engine_options options = {{.context = CONTEXT, .vocab = TINY_VOCAB}, slots, .cache = cache};
    backend *b = open_backend(s, w, engine_backend_options(w, &options));
    if (cramped) {
        real_ops = b->ops;
        cramped_ops = *b->ops;
        cramped_ops.reserve = reserve_one_context;
        b->ops = &cramped_ops;
    }
    if (cache.memory_bytes)
        options.cache.memory_bytes *= b->block_bytes[BLOCK_STATE] + 2 * b->block_bytes[BLOCK_PAGE];
    engine *e;
    MUST(engine_start(b, &options, &e, &err));
    return e;
}

/* The rounds take turns at a cramped device, a small cache, a tiny one over a disk tier, and ample room.
 */
static void random_mixes_give_the_replies_of_a_cold_and_idle_engine(void **state) {
    const subject *s = subject_of(state);
    checkpoint *c = open_checkpoint(s->folder);
    engine *alone = open_engine(s, c, MAX_CHOICES, false, NO_CACHE);
    uint64_t hits = 0, evictions = 0;
    for (int round = 0; round < (s->is_long ? 8 : 3); round++) {
        path folder = temporary_folder();
        const size_t snapshots[] = {0, 10, 3, 0};
        cache_options cache = {.memory_bytes = snapshots[round % 4], .model_folder = TINY_PACK};
        if (round % 4 == 2 && digest_available) cache.folder = folder.text;
        engine *e = open_engine(s, c, 3 + round, round % 4 == 0, cache);
        mix m = {(uint64_t)round, 15, 4, 3 * PAGE_TOKENS, 12, TINY_VOCAB, expect_alone, alone};
        if (s->is_long) m.jobs = 60, m.clients = 12, m.longest_prompt = CONTEXT - 80, m.longest_reply = 80;
        mix_run(&m, e);
        if (cache.folder) mix_run(&m, e); /* now that memory is empty */

        engine_stats stats = engine_statistics(e);
        print_message("%d rows in %d steps, %d preemption, %d hits (%d on disk), %d evictions\n",
                      (int)rows_of(stats), (int)stats.steps, (int)stats.preemptions, (int)stats.cache.hits,
                      (int)stats.cache.disk_hits, (int)stats.cache.memory.evictions);
        hits += stats.cache.hits, evictions += stats.cache.memory.evictions;
        assert_int_equal(stats.cache.disk_hits > 0, cache.folder != NULL);
        engine_close(e);
        MUST(directory_remove(folder.text, &err));
    }
    assert_true(hits > 0 && evictions > 0);
    engine_close(alone);
    checkpoint_close(c);
}

static void a_preempted_sequence_resumes_with_the_same_bits(void **state) {
    const subject *s = subject_of(state);
    checkpoint *c = open_checkpoint(s->folder);
    engine *e = open_engine(s, c, 2, true, NO_CACHE);
    engine_set_horizon(e, 0);
    /* They take three pages each, and then need one more. */
    for (int i = 0; i < 2; i++) {
        job_init(&jobs[i], (uint64_t)i, 3 * PAGE_TOKENS - 4, 10, TINY_VOCAB);
        jobs[i].request.logprobs = 3;
        jobs[i].request.sampling.presence_penalty = 1;
        job_submit(&jobs[i], e);
    }
    engine_set_horizon(e, INT_MAX);
    engine_wait_idle(e);
    assert_int_equal(engine_statistics(e).preemptions, 1);
    for (int i = 0; i < 2; i++) {
        transcript expected = {0};
        job_finish(&jobs[i]);
        expect_alone(e, &jobs[i].request, &expected);
        assert_same_transcript(&jobs[i].transcript, &expected);
    }
    assert_idle(e);
    engine_close(e);
    checkpoint_close(c);
}

/* A device whose first two steps are slow, and on which something happens as the second begins. */
static struct {
    backend_ops ops;
    engine *engine;
    bool cancels;
    int begun;
} slow;

static void begin_slowly(backend *b, const step *s) {
    if (slow.begun == 1 && slow.cancels) generation_release(jobs[0].generation);
    if (slow.begun == 1 && !slow.cancels) job_submit(&jobs[1], slow.engine);
    if (slow.begun++ < 2) poll(NULL, 0, 510);
    real_ops->begin(b, s);
}

static void a_long_step_on_the_cpu_is_cancelled_and_changes_no_bit(void **state) {
    const subject *s = subject_of(state);
    if (!subject_has_cpu_kernels(s)) skip();
    enum { FIRST_STEP = 100 };
    checkpoint *c = open_checkpoint(s->folder);
    engine *alone = open_engine(s, c, 1, false, NO_CACHE);
    assert_true(engine_backend(alone)->interruptible);
    for (int cancels = 0; cancels < 2; cancels++) {
        engine_options options = {.backend = {.context = CONTEXT, .vocab = TINY_VOCAB}};
        backend *b =
            open_backend(s, checkpoint_weights(c), engine_backend_options(checkpoint_weights(c), &options));
        real_ops = b->ops;
        slow.ops = *b->ops;
        slow.ops.begin = begin_slowly;
        slow.cancels = cancels;
        slow.begun = 0;
        b->ops = &slow.ops;
        MUST(engine_start(b, &options, &slow.engine, &err));
        job_init(&jobs[0], 0, 3 * FIRST_STEP, 4, TINY_VOCAB);
        job_init(&jobs[1], cancels ? 0 : 1, cancels ? 3 * FIRST_STEP : 10, 4, TINY_VOCAB);
        engine_set_horizon(slow.engine, FIRST_STEP);
        job_submit(&jobs[0], slow.engine);
        engine_wait_idle(slow.engine);
        engine_set_horizon(slow.engine, INT_MAX);
        engine_wait_idle(slow.engine);
        assert_int_equal(engine_statistics(slow.engine).steps, slow.begun - 1);
        if (cancels) job_submit(&jobs[1], slow.engine);
        for (int i = cancels; i < 2; i++) {
            transcript expected = {0};
            job_finish(&jobs[i]);
            expect_alone(alone, &jobs[i].request, &expected);
            assert_same_transcript(&jobs[i].transcript, &expected);
        }
        assert_int_equal(jobs[1].transcript.cached_tokens, cancels ? FIRST_STEP : 0);
        assert_idle(slow.engine);
        engine_close(slow.engine);
    }
    engine_close(alone);
    checkpoint_close(c);
}

static void forks_go_on_as_the_sequence_that_they_copy(void **state) {
    const subject *s = subject_of(state);
    checkpoint *c = open_checkpoint(s->folder);
    engine *e = open_engine(s, c, 2, false, NO_CACHE);
    for (int length = PAGE_TOKENS; length <= PAGE_TOKENS + 1; length++) {
        job_init(&jobs[0], 1, length, 6, TINY_VOCAB);
        engine_request *r = &jobs[0].request;
        r->choices = 3;
        transcript sampled = {0}, greedy = {0};
        expect_alone(e, r, &sampled);
        r->sampling.temperature = 0;
        expect_alone(e, r, &greedy);
        for (int i = 1; i < r->choices; i++) {
            assert_int_equal(greedy.choices[i].digest, greedy.choices[0].digest);
            assert_int_not_equal(sampled.choices[i].digest, sampled.choices[i - 1].digest);
        }
    }
    assert_idle(e);
    engine_close(e);
    checkpoint_close(c);
}

static void scores_are_the_log_probabilities_that_decoding_gave(void **state) {
    const subject *s = subject_of(state);
    enum { PROMPT = PAGE_TOKENS - 4, REPLY = 8 };
    checkpoint *c = open_checkpoint(s->folder);
    engine *e = open_engine(s, c, 1, false, NO_CACHE);
    job *j = &jobs[0];
    engine_event drawn[REPLY], scored;
    job_init(j, 1, PROMPT, REPLY, TINY_VOCAB);
    j->request.sampling.repetition_penalty = 2;
    job_submit(j, e);
    for (int i = 0; i < REPLY; i++) {
        MUST(generation_next(j->generation, -1, &drawn[i], &err));
        j->prompt[j->request.prompt_count++] = drawn[i].sample.token;
    }
    generation_release(j->generation);

    j->request.score_prompt = true;
    j->request.max_tokens = 0;
    job_submit(j, e);
    for (int position = 1; position < PROMPT + REPLY; position++) {
        MUST(generation_next(j->generation, -1, &scored, &err));
        assert_int_equal(scored.sample.token, j->prompt[position]);
        if (position >= PROMPT)
            assert_memory_equal(&scored.sample.logprob, &drawn[position - PROMPT].sample.logprob,
                                sizeof(float));
    }
    generation_release(j->generation);
    engine_close(e);
    checkpoint_close(c);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_mixes_give_the_replies_of_a_cold_and_idle_engine),
        cmocka_unit_test(a_preempted_sequence_resumes_with_the_same_bits),
        cmocka_unit_test(a_long_step_on_the_cpu_is_cancelled_and_changes_no_bit),
        cmocka_unit_test(forks_go_on_as_the_sequence_that_they_copy),
        cmocka_unit_test(scores_are_the_log_probabilities_that_decoding_gave),
    };
    if (argc < 2) return harness_main(2, (char *[]){argv[0], "cpu"}, tests, COUNT_OF(tests));
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
