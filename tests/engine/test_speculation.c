/* Speculation on real back ends: whatever is drafted, a reply has the bits of plain decoding.
 *
 *     test_speculation [DEVICE...] [--brief | --long]
 *
 * The default is cpu. --brief has short blocks and no crowd, for sanitizers.
 * --long sends more and longer requests, to a model of the real width. */
#include <limits.h>
#include <stdlib.h>

#include "checkpoint/draft.h"
#include "engine/disk/digest.h"
#include "engine/script.h"

enum { CONTEXT = 6 * PAGE_TOKENS, KINDS = 4 };

static int block_of(const subject *s) {
    return s->is_brief ? 4 : MAX_VERIFY_SPAN;
}

/* In a round that fails at each draft token in turn, and one that does not fail. */
static int accepted_tokens(int block) {
    return block * (block - 1) / 2;
}

static job jobs[KINDS];

typedef struct rig {
    checkpoint *model;
    draft_model *draft;
    engine *plain;
    engine *speculating;
} rig;

static engine *open_engine(const subject *s, const rig *r, speculation_options speculation, bool scripted) {
    const weights *w = checkpoint_weights(r->model);
    engine_options options = {
        {.context = CONTEXT, .vocab = TINY_VOCAB, .draft = draft_model_weights(r->draft)},
        .max_streams = 6,
        .cache.off = speculation.off,
        .speculation = speculation};
    backend *b = open_backend(s, w, engine_backend_options(w, &options));
    if (scripted) script_attach(b);
    engine *e;
    MUST(engine_start(b, &options, &e, &err));
    return e;
}

typedef struct draft_choice {
    bool dflash2;
    draft_quant quant;
} draft_choice;

static const draft_choice FIRST_DFLASH = {.quant = DRAFT_QUANT_W4};

static rig rig_open(const subject *s, draft_choice draft, int block, bool scripted) {
    rig r = {.model = scripted ? open_model(s) : open_checkpoint(NULL)};
    const weights *w = checkpoint_weights(r.model);
    if (scripted && (s->is_long || s->folder))
        MUST(draft_synthesize(&(synthetic_draft_options){.layers = 2, .dflash2 = draft.dflash2}, w,
                              draft.quant, &r.draft, &err));
    else
        MUST(draft_open(draft.dflash2 ? TINY_DRAFT2 : TINY_DRAFT, w, draft.quant, &r.draft, &err));
    script_forget();
    r.plain = open_engine(s, &r, (speculation_options){.off = true}, scripted);
    r.speculating = open_engine(s, &r, (speculation_options){.block = block}, scripted);
    return r;
}

static void rig_close(rig *r) {
    assert_idle(r->speculating);
    engine_close(r->speculating);
    engine_close(r->plain);
    draft_close(r->draft);
    checkpoint_close(r->model);
}

static proposer_stats drafted(engine *e) {
    engine_wait_idle(e);
    return engine_statistics(e).proposers[PROPOSER_DRAFT];
}

static transcript reply_of(engine *e, job *j) {
    transcript t = {0};
    job_rewind(j);
    expect_alone(e, &j->request, &t);
    job_rewind(j);
    engine_wait_idle(e);
    return t;
}

/* Greedy; sampled with penalties; with several choices; and under a controller. */
static void job_of_kind(job *j, int kind, int block) {
    int every_failure = 1 + block + accepted_tokens(block);
    job_init(j, (uint64_t)kind, 3 * block + kind, kind < 2 ? every_failure : MIN(every_failure, 24),
             TINY_VOCAB);
    engine_request *r = &j->request;
    r->logprobs = 3;
    if (kind == 0) r->sampling.temperature = 0;
    if (kind == 1) r->sampling = (sampling_params){0.8F, 20, 0.95F, 0, 1.3F, 1, 0.5F};
    if (kind == 2) r->choices = 3;
    if (kind == 3) job_constrain(j);
}

static void scripted_drafts_that_fail_at_every_position_change_no_bit(void **state) {
    const subject *s = subject_of(state);
    int block = block_of(s), right = accepted_tokens(block);
    rig r = rig_open(s, FIRST_DFLASH, block, true);
    transcript expected[KINDS];
    for (int kind = 0; kind < KINDS; kind++) {
        job *j = &jobs[kind];
        job_of_kind(j, kind, block);
        expected[kind] = reply_of(r.plain, j);
        for (int cached = 0; cached < 2; cached++) {
            proposer_stats before = drafted(r.speculating);
            script_restart();
            transcript got = reply_of(r.speculating, j);
            assert_same_transcript(&got, &expected[kind]);
            assert_int_equal(got.cached_tokens, cached ? j->request.prompt_count - 1 : 0);
            uint64_t accepted = drafted(r.speculating).accepted - before.accepted;
            assert_in_range(accepted, kind < 2 ? right : 1, (kind == 2 ? 3 : 1) * right);
        }
    }

    engine_clear_cache(r.speculating);
    for (int cached = 0; cached < 2; cached++) {
        proposer_stats before = drafted(r.speculating);
        uint64_t passes = engine_statistics(r.speculating).draft_passes;
        for (int kind = 0; kind < KINDS; kind++) job_of_kind(&jobs[kind], kind, block);
        passes = run_together(r.speculating, jobs, KINDS).draft_passes - passes;
        for (int kind = 0; kind < KINDS; kind++) {
            job_finish(&jobs[kind]);
            assert_same_transcript(&jobs[kind].transcript, &expected[kind]);
            assert_int_equal(jobs[kind].transcript.cached_tokens > 0, cached);
        }
        assert_true(drafted(r.speculating).verifications - before.verifications > 3 * passes / 2);
        assert_true(drafted(r.speculating).accepted - before.accepted > (uint64_t)right);
    }
    rig_close(&r);
}

/* The snapshot at a reply's end holds the state that the last verification committed. */
static void the_next_turn_resumes_after_a_reply_that_ended_inside_a_block(void **state) {
    const subject *s = subject_of(state);
    rig r = rig_open(s, FIRST_DFLASH, block_of(s), true);
    job *j = &jobs[0];
    for (int reply = 12; reply <= (s->is_brief ? 12 : 16); reply++) {
        job_init(j, (uint64_t)reply, PAGE_TOKENS - 14, 24, TINY_VOCAB);
        j->end_tokens[0] = reply_of(r.plain, j).reply[reply - 1];
        j->request.end_count = 1;
        script_restart();
        j->transcript = reply_of(r.speculating, j);
        assert_int_equal(j->transcript.choices[0].reason, FINISH_END_TOKEN);

        job_take_reply(j, j->transcript.choices[0].count);
        j->request.max_tokens = 3;
        transcript expected = reply_of(r.plain, j), got = reply_of(r.speculating, j);
        assert_same_transcript(&got, &expected);
        assert_int_equal(got.cached_tokens, j->request.prompt_count - 1);
    }
    rig_close(&r);
}

static void check_mix(const subject *s, draft_choice draft, int block, uint64_t seed) {
    rig r = rig_open(s, draft, block, true);
    mix m = {seed, 9, 3, 2 * PAGE_TOKENS, 16, TINY_VOCAB, expect_alone, r.plain};
    if (s->is_long) m.jobs = 48, m.clients = 12, m.longest_prompt = CONTEXT - 80, m.longest_reply = 80;
    mix_run(&m, r.speculating); /* which teaches the script */
    mix_run(&m, r.speculating);
    assert_true(drafted(r.speculating).accepted > 0 || !block);
    rig_close(&r);
}

static void random_mixes_give_the_replies_of_plain_decoding(void **state) {
    const subject *s = subject_of(state);
    if (s->is_brief) skip();
    for (int dflash2 = 0; dflash2 < 2; dflash2++) {
        check_mix(s, (draft_choice){.dflash2 = dflash2, .quant = DRAFT_QUANT_W4}, 0, (uint64_t)dflash2);
        for (draft_quant quant = 0; quant < DRAFT_QUANTS; quant++)
            check_mix(s, (draft_choice){.dflash2 = dflash2, .quant = quant}, 5,
                      5 + 10 * quant + (uint64_t)dflash2);
    }
}

static uint64_t accepted_in(json_object *example) {
    json_object *rounds = json_member(example, "draft_rounds");
    uint64_t accepted = 0;
    for (size_t n = 0; n < json_object_array_length(rounds); n++)
        accepted += json_object_get_uint64(json_member(json_object_array_get_idx(rounds, n), "accepted"));
    return accepted;
}

/* Its context must have come with the prefix, or it would draft worse the second time. */
static void check_fixtures_draft(const subject *s, bool dflash2) {
    const int block = dflash2 ? 8 : MAX_VERIFY_SPAN;
    rig r = rig_open(s, (draft_choice){.dflash2 = dflash2, .quant = DRAFT_QUANT_NONE}, block, false);
    json_object *examples = json_object_from_file(EXPECTED "greedy.json");
    json_object *rounds = json_object_from_file(dflash2 ? EXPECTED "draft2.json" : EXPECTED "greedy.json");
    assert_true(examples && rounds);
    uint64_t accepted[2] = {0}, published = 0;
    for (size_t i = 0; i < json_object_array_length(examples); i++) {
        published += accepted_in(json_object_array_get_idx(rounds, i));
        job *j = &jobs[0];
        job_init(j, 0, 0, 32 + block, TINY_VOCAB); /* it knows 32 tokens, and only whole blocks */
        j->request.prompt_count = read_tokens(json_object_array_get_idx(examples, i), "prompt", j->prompt);
        j->request.sampling.temperature = 0;
        transcript expected = reply_of(r.plain, j);
        for (int cached = 0; cached < 2; cached++) {
            uint64_t before = drafted(r.speculating).accepted;
            transcript got = reply_of(r.speculating, j);
            assert_same_transcript(&got, &expected);
            assert_int_equal(got.cached_tokens > 0, cached);
            accepted[cached] += drafted(r.speculating).accepted - before;
        }
    }
    print_message("%d draft tokens were right\n", (int)accepted[0]);
    assert_true(accepted[0] > 0); /* a device that rounds soon leaves the text that the draft knows */
    if (s->is_reference) assert_int_equal(accepted[0], published);
    assert_int_equal(accepted[1], accepted[0]);
    json_object_put(rounds);
    json_object_put(examples);
    rig_close(&r);
}

static void the_fixtures_drafts_save_as_many_steps_from_the_cache_as_cold(void **state) {
    const subject *s = subject_of(state);
    if (s->is_brief) skip();
    check_fixtures_draft(s, false);
    check_fixtures_draft(s, true);
}

/* ---- The ring ----
 *
 * No reply shows what a draft has lost of its window, so these tests compare the draft's own results. */

enum {
    LAPPING_PROMPT = 3 * PAGE_TOKENS - 4, /* longer than the fixture's ring, and half of the device's pages */
    SHORT_REPLY = 14,                     /* the window of 24 never leaves the prompt */
    COMPARED_PASSES = 4,
};

/* A device with pages for just one whole context. */
static struct {
    const backend_ops *real;
    backend_ops ops;
    const step *begun;
    const step *sampled;
    uint64_t passes[COMPARED_PASSES]; /* hashes of the draft's latest candidates, the newest first */
} spy;

static mach_status spy_reserve(backend *b, block_kind kind, int count, mach_err *err) {
    if (kind == BLOCK_PAGE && count > CONTEXT / PAGE_TOKENS) return FAIL_MEMORY(err);
    return spy.real->reserve(b, kind, count, err);
}

static void spy_begin(backend *b, const step *s) {
    spy.begun = s;
    spy.real->begin(b, s);
}

static void spy_sample(backend *b) {
    spy.sampled = spy.begun;
    spy.real->sample(b);
}

static mach_status spy_finish(backend *b, sample_result *results, mach_err *err) {
    TRY(spy.real->finish(b, results, err));
    if (!spy.sampled->draft) return MACH_OK;
    uint64_t hash = 0;
    for (const sample_result *r = results; r < results + spy.sampled->output_count; r++)
        for (const token_logprob *top = r->top; top < r->top + b->draft->selector.candidates; top++)
            hash = random_word(hash, (uint64_t)top->token << 32 | float_to_bits(top->logprob));
    memmove(spy.passes + 1, spy.passes, sizeof spy.passes - sizeof *spy.passes);
    spy.passes[0] = hash;
    return MACH_OK;
}

static engine *open_spied_engine(const subject *s, const rig *r, cache_options cache) {
    const weights *w = checkpoint_weights(r->model);
    engine_options options = {
        .backend = {.context = CONTEXT, .vocab = TINY_VOCAB, .draft = draft_model_weights(r->draft)},
        .max_streams = 2,
        .cache = cache,
        .speculation.block = 4};
    backend *b = open_backend(s, w, engine_backend_options(w, &options));
    const size_t *without_draft = engine_backend(r->plain)->block_bytes;
    assert_int_equal(b->block_bytes[BLOCK_PAGE], without_draft[BLOCK_PAGE]);
    assert_true(b->block_bytes[BLOCK_STATE] > without_draft[BLOCK_STATE]);

    spy.real = b->ops;
    spy.ops = *b->ops;
    spy.ops.reserve = spy_reserve;
    spy.ops.begin = spy_begin;
    spy.ops.sample = spy_sample;
    spy.ops.finish = spy_finish;
    b->ops = &spy.ops;
    engine *e;
    MUST(engine_start(b, &options, &e, &err));
    return e;
}

static rig ring_rig_open(const subject *s, cache_options cache) {
    rig r = {.model = open_checkpoint(NULL)};
    MUST(draft_open(TINY_DRAFT2, checkpoint_weights(r.model), DRAFT_QUANT_W4, &r.draft, &err));
    r.plain = open_engine(s, &r, (speculation_options){.off = true}, false);
    r.speculating = open_spied_engine(s, &r, cache);
    return r;
}

/* For an idle engine. */
static void take_passes(uint64_t passes[COMPARED_PASSES]) {
    assert_int_not_equal(spy.passes[COMPARED_PASSES - 1], 0);
    memcpy(passes, spy.passes, sizeof spy.passes);
    memset(spy.passes, 0, sizeof spy.passes);
}

/* The younger sequence gives way at its fourth page, and so is the last to draft. */
static void preemption_rebuilds_the_drafts_ring(void **state) {
    const subject *s = subject_of(state);
    if (s->is_reference) skip(); /* it has no ring */
    rig r = ring_rig_open(s, (cache_options){.off = true});
    for (int i = 0; i < 2; i++) job_init(&jobs[i], (uint64_t)i, LAPPING_PROMPT, SHORT_REPLY, TINY_VOCAB);
    uint64_t alone[COMPARED_PASSES], resumed[COMPARED_PASSES];
    reply_of(r.speculating, &jobs[1]);
    take_passes(alone);

    assert_int_equal(run_together(r.speculating, jobs, 2).preemptions, 1);
    take_passes(resumed);
    assert_memory_equal(resumed, alone, sizeof alone);
    for (int i = 0; i < 2; i++) {
        job_finish(&jobs[i]);
        transcript expected = reply_of(r.plain, &jobs[i]);
        assert_same_transcript(&jobs[i].transcript, &expected);
    }
    rig_close(&r);
}

static void the_drafts_ring_comes_back_from_disk(void **state) {
    const subject *s = subject_of(state);
    if (!digest_available || s->is_reference) skip();
    const path folder = temporary_folder();
    const cache_options cache = {.folder = folder.text, .model_folder = TINY_PACK};
    rig r = ring_rig_open(s, cache);
    job *j = &jobs[0];
    job_init(j, 0, LAPPING_PROMPT, SHORT_REPLY, TINY_VOCAB);
    uint64_t cold[COMPARED_PASSES], restored[COMPARED_PASSES];
    reply_of(r.speculating, j);
    take_passes(cold);

    engine_close(r.speculating);
    r.speculating = open_spied_engine(s, &r, cache);
    transcript expected = reply_of(r.plain, j), got = reply_of(r.speculating, j);
    assert_same_transcript(&got, &expected);
    assert_int_equal(got.cached_tokens, LAPPING_PROMPT - 1);
    take_passes(restored);
    assert_memory_equal(restored, cold, sizeof cold);
    rig_close(&r);
    MUST(directory_remove(folder.text, &err));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scripted_drafts_that_fail_at_every_position_change_no_bit),
        cmocka_unit_test(the_next_turn_resumes_after_a_reply_that_ended_inside_a_block),
        cmocka_unit_test(random_mixes_give_the_replies_of_plain_decoding),
        cmocka_unit_test(the_fixtures_drafts_save_as_many_steps_from_the_cache_as_cold),
        cmocka_unit_test(preemption_rebuilds_the_drafts_ring),
        cmocka_unit_test(the_drafts_ring_comes_back_from_disk),
    };
    if (argc < 2) return harness_main(2, (char *[]){argv[0], "cpu"}, tests, COUNT_OF(tests));
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
