/* Images in the engine, on real back ends and the tiny pack's tower.
 *
 *     test_image_prompts [DEVICE...]
 *
 * The default is cpu. */
#include <limits.h>
#include <poll.h>
#include <stdlib.h>

#include "backend/harness.h"
#include "backend/tower.h"
#include "engine/engine.h"

enum { CONTEXT = 4 * PAGE_TOKENS, PROMPT = 80, REPLY = 12, SLOW_STAGE_MS = 70 };

/* What the tower was asked to do. Only the engine's thread writes it. */
typedef struct witness {
    const backend_ops *backend_ops;
    const tower_ops *tower_ops;
    int opened;
    int steps;
    int steps_between_stages;
    int steps_at_last_stage;
    bool slow;
    bool failing;
} witness;

static witness seen;

static void counted_begin(backend *b, const step *s) {
    seen.steps++;
    seen.backend_ops->begin(b, s);
}

static mach_status watched_wait(tower *t, mach_err *err) {
    if (seen.failing) return FAIL_MEMORY(err);
    if (seen.slow) poll(NULL, 0, SLOW_STAGE_MS);
    seen.steps_between_stages += seen.steps > seen.steps_at_last_stage;
    seen.steps_at_last_stage = seen.steps;
    return seen.tower_ops->wait(t, err);
}

static mach_status watched_open(backend *b, const vision_weights *v, int patches, tower **out,
                                mach_err *err) {
    static tower_ops ops;
    TRY(seen.backend_ops->open_tower(b, v, patches, out, err));
    seen.opened++;
    ops = *(seen.tower_ops = (*out)->ops);
    ops.wait = watched_wait;
    (*out)->ops = &ops;
    return MACH_OK;
}

static checkpoint *model;

/* `spare` is the memory beyond what the tower and one context need. */
static engine *open_engine(const subject *s, engine_options options, ptrdiff_t spare) {
    static backend_ops ops;
    const weights *w = checkpoint_weights(model);
    options.backend.context = CONTEXT;
    options.backend.vocab = TINY_VOCAB;
    options.vision.max_tokens = MIN_IMAGE_TOKENS;
    MUST(checkpoint_vision(model, &options.vision.weights, &err));
    backend *b = open_backend(s, w, engine_backend_options(w, &options));
    seen = (witness){.backend_ops = b->ops};
    ops = *b->ops;
    ops.begin = counted_begin;
    ops.open_tower = watched_open;
    b->ops = &ops;
    b->device.memory_free = b->load_bytes +
                            tower_memory(options.vision.weights, MIN_IMAGE_TOKENS * CELL_PATCHES) + spare +
                            CONTEXT / PAGE_TOKENS * b->block_bytes[BLOCK_PAGE] + b->block_bytes[BLOCK_STATE];
    engine *e;
    MUST(engine_start(b, &options, &e, &err));
    return e;
}

enum { AMPLE = 64 << 20 };
static const engine_options PLAIN = {.cache.off = true, .speculation.off = true};

static input_image *make_image(uint64_t seed, int rows, int cols) {
    size_t size = (size_t)rows * cols * CELL_SIDE * CELL_SIDE * COLOURS;
    input_image *p = allocate(1, sizeof *p);
    *p = (input_image){.refcount = 1, .rows = rows, .cols = cols, .pixels = allocate(size, 1)};
    for (size_t i = 0; i < size; i++) p->pixels[i] = (uint8_t)random_word(seed, i);
    for (int i = 0; i < DIGEST_WORDS; i++) p->digest[i] = (uint32_t)random_word(seed, i);
    return p;
}

typedef struct answer {
    generation *generation;
    int32_t tokens[2][REPLY];
    float logprobs[2][REPLY];
    int cached;
} answer;

/* The text repeats itself, so that the engine has draft tokens. The second image straddles a page's end. */
static mach_status submit(engine *e, input_image *first, input_image *second, int choices, answer *out) {
    int32_t prompt[PROMPT];
    for (int i = 0; i < PROMPT; i++) prompt[i] = 100 + i % 3;
    token_bias biases[] = {{100, 30}, {101, 30}, {102, 30}};
    engine_request r = {.prompt = prompt,
                        .prompt_count = PROMPT,
                        .max_tokens = REPLY,
                        .choices = choices,
                        .images = (image_placeholder[]){{first, 20}, {second, 55}},
                        .image_count = first ? 2 : 0,
                        .biases = biases,
                        .bias_count = 3,
                        .sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1.1F}};
    *out = (answer){0};
    return engine_submit(e, &r, &out->generation, NULL);
}

static mach_status collect(answer *a) {
    int counts[2] = {0};
    engine_event event;
    mach_status status;
    while ((status = generation_next(a->generation, -1, &event, NULL)) == MACH_OK &&
           event.kind != EVENT_DONE) {
        if (event.kind != EVENT_TOKEN) continue;
        a->tokens[event.choice][counts[event.choice]] = event.sample.token;
        a->logprobs[event.choice][counts[event.choice]++] = event.sample.logprob;
        a->cached = event.cached_tokens;
    }
    generation_release(a->generation);
    return status;
}

static answer ask(engine *e, input_image *first, input_image *second, int choices) {
    answer a;
    assert_int_equal(submit(e, first, second, choices, &a), MACH_OK);
    assert_int_equal(collect(&a), MACH_OK);
    return a;
}

static bool same(const answer *a, const answer *b) {
    bool alike = true;
    for (int i = 0; i < 2 * REPLY; i++)
        alike &= a->tokens[i % 2][i / 2] == b->tokens[i % 2][i / 2] &&
                 a->logprobs[i % 2][i / 2] == b->logprobs[i % 2][i / 2];
    return alike;
}

/* The fourth request has no images. Each engine gets images of its own. */
static void make_images(input_image *p[5]) {
    for (int i = 0; i < 5; i++) p[i] = i < 3 ? make_image(i + 1, 3 + i % 2, 5 - i % 2) : NULL;
}

static void replies_are_invariant_to_batching_caching_and_speculation(void **state) {
    const subject *s = subject_of(state);
    enum { REQUESTS = 4 };
    answer alone[REQUESTS], got[REQUESTS];
    input_image *p[5];
    make_images(p);
    engine *e = open_engine(s, PLAIN, AMPLE);
    for (int i = REQUESTS - 1; i >= 0; i--) {
        alone[i] = ask(e, p[i], p[(i + 1) % 3], 1 + i % 2);
        assert_int_equal(seen.opened, p[i] != NULL);
    }
    assert_false(same(&alone[0], &alone[2])); /* whose first images are of one size */
    engine_close(e);
    for (int i = 0; i < 3; i++) input_image_unref(p[i]);

    make_images(p);
    e = open_engine(s, (engine_options){.speculation.block = 4}, AMPLE);
    for (int round = 0; round < 2; round++) {
        engine_set_horizon(e, 0);
        for (int i = 0; i < REQUESTS; i++)
            assert_int_equal(submit(e, p[i], p[(i + 1) % 3], 1 + i % 2, &got[i]), MACH_OK);
        for (int horizon = 23; horizon < PROMPT; horizon += 19)
            engine_set_horizon(e, horizon), engine_wait_idle(e);
        engine_set_horizon(e, INT_MAX);
        for (int i = 0; i < REQUESTS; i++) {
            assert_int_equal(collect(&got[i]), MACH_OK);
            assert_true(same(&got[i], &alone[i]));
            assert_in_range(got[i].cached, round ? PROMPT - 1 : 0, round ? PROMPT - 1 : 20);
        }
    }
    engine_wait_idle(e);
    engine_stats stats = engine_statistics(e);
    assert_int_equal(stats.images_encoded, 3);
    assert_true(stats.proposers[PROPOSER_LOOKUP].accepted > 0);
    engine_close(e);
    for (int i = 0; i < 3; i++) input_image_unref(p[i]);
}

/* Cold, and then from the cache. */
static void check_draft(const subject *s, const char *folder, const answer *expected) {
    draft_model *d;
    MUST(draft_open(folder, checkpoint_weights(model), DRAFT_QUANT_W4, &d, &err));
    input_image *p = make_image(1, 3, 5);
    engine *e = open_engine(
        s, (engine_options){.backend.draft = draft_model_weights(d), .speculation.block = 4}, AMPLE);
    uint64_t verifications = 0;
    for (int cached = 0; cached < 2; cached++) {
        answer got = ask(e, p, p, 1);
        assert_true(same(&got, expected));
        assert_int_equal(got.cached, cached ? PROMPT - 1 : 0);
        engine_wait_idle(e);
        const uint64_t before = verifications;
        verifications = engine_statistics(e).proposers[PROPOSER_DRAFT].verifications;
        assert_true(verifications - before >= (REPLY - 1) / 4);
    }
    assert_true(engine_proposes(e, PROPOSER_DRAFT)); /* so its logits were finite */
    engine_close(e);
    input_image_unref(p);
    draft_close(d);
}

static void a_draft_model_runs_after_an_image_and_changes_no_bit(void **state) {
    const subject *s = subject_of(state);
    input_image *p = make_image(1, 3, 5);
    engine *e = open_engine(s, PLAIN, AMPLE);
    const answer expected = ask(e, p, p, 1);
    engine_close(e);
    input_image_unref(p);
    check_draft(s, TINY_DRAFT, &expected);
    check_draft(s, TINY_DRAFT2, &expected);
}

/* A request that is cancelled leaves its state to the cache, wherever it was. */
static void a_shared_start_of_the_digest_is_no_hit(void **state) {
    const subject *s = subject_of(state);
    input_image *first = make_image(1, 3, 5), *twin = make_image(2, 3, 5);
    memcpy(twin->digest, first->digest, sizeof first->digest - sizeof *first->digest);
    engine *e = open_engine(s, (engine_options){0}, AMPLE);
    answer cancelled;
    engine_set_horizon(e, 20 + DIGEST_WORDS - 1);
    assert_int_equal(submit(e, first, first, 1, &cancelled), MACH_OK);
    engine_wait_idle(e);
    generation_release(cancelled.generation);
    engine_wait_idle(e);
    assert_int_equal(engine_statistics(e).cache.memory.tokens, 20 + DIGEST_WORDS - 1);
    engine_set_horizon(e, INT_MAX);
    assert_int_equal(ask(e, twin, twin, 1).cached, 0);
    engine_close(e);
    input_image_unref(twin);
    input_image_unref(first);
}

static void others_go_on_while_an_image_is_encoded_or_fails(void **state) {
    const subject *s = subject_of(state);
    input_image *p = make_image(1, 3, 5);
    engine *e = open_engine(s, PLAIN, AMPLE);
    answer text, image_job;
    seen.failing = true;
    assert_int_equal(submit(e, p, p, 1, &image_job), MACH_OK);
    assert_int_equal(collect(&image_job), MACH_ERR_MEMORY);
    engine_wait_idle(e);

    seen.failing = false, seen.slow = true;
    assert_int_equal(submit(e, p, p, 1, &image_job), MACH_OK);
    assert_int_equal(submit(e, NULL, NULL, 1, &text), MACH_OK);
    assert_int_equal(collect(&text), MACH_OK);
    assert_int_equal(collect(&image_job), MACH_OK);
    engine_close(e);
    assert_true(seen.steps_between_stages >= 2);
    input_image_unref(p);
}

static void the_tower_has_its_share_of_memory_or_is_left_out(void **state) {
    const subject *s = subject_of(state);
    input_image *p = make_image(1, 3, 5);
    engine *e = open_engine(s, PLAIN, 0);
    assert_non_null(engine_vision(e, NULL));
    assert_int_equal(engine_max_streams(e), 1);
    engine_close(e);

    e = open_engine(s, PLAIN, -1);
    mach_err why;
    assert_null(engine_vision(e, &why));
    assert_non_null(strstr(why.message, "do not fit beside a context of 256 tokens"));
    assert_true(engine_max_streams(e) > 1);
    assert_int_equal(submit(e, p, p, 1, &(answer){0}), MACH_ERR_UNSUPPORTED);
    engine_close(e);
    input_image_unref(p);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(replies_are_invariant_to_batching_caching_and_speculation),
        cmocka_unit_test(a_draft_model_runs_after_an_image_and_changes_no_bit),
        cmocka_unit_test(a_shared_start_of_the_digest_is_no_hit),
        cmocka_unit_test(others_go_on_while_an_image_is_encoded_or_fails),
        cmocka_unit_test(the_tower_has_its_share_of_memory_or_is_left_out),
    };
    model = open_checkpoint("tests/fixtures/tiny-multimodal");
    int failed = argc > 1 ? harness_main(argc, argv, tests, COUNT_OF(tests))
                          : harness_main(2, (char *[]){argv[0], "cpu"}, tests, COUNT_OF(tests));
    checkpoint_close(model);
    return failed;
}
