/* How well the number of draft tokens adapts, on simulated devices and drafts. No real time is measured. */
#include "engine/fake_device.h"
#include "engine/speculator.h"

enum { MAX_SLOTS = 16, PROMPT = 4 };

/* Times, in steps of one row. */
typedef struct device_model {
    double second_row;
    double further_row;
    double draft;
    double draft_row;
} device_model;

static const device_model GPU = {0.33, 0.12, 0.4, 0.005}, CPU = {0.45, 0.45, 0.25, 0.1};

typedef struct scene {
    const device_model *device;
    int slots;
    int tokens;
    float skill;       /* the acceptance rate in the first half of the reply */
    float later_skill; /* in the second half */
    bool copies;       /* the text repeats itself, and there is no draft */
} scene;

static struct {
    scene scene;
    uint64_t seed;
    const step *step;
} world;

static int32_t token_at(int position) {
    return world.scene.copies ? position % 50 : position;
}

static void draft_begin(backend *b, const step *s) {
    (void)b;
    world.step = s;
}

static void skip_work(backend *b) {
    (void)b;
}

/* The draft is always sure of itself, which is the hardest case. */
static mach_status draft_finish(backend *b, sample_result *results, mach_err *err) {
    (void)b, (void)err;
    for (const step_span *span = world.step->spans; span < world.step->spans + world.step->span_count;
         span++) {
        float skill = span->position < world.scene.tokens / 2 ? world.scene.skill : world.scene.later_skill;
        for (int i = 1; i < span->rows; i++)
            *results++ = (sample_result){
                .token = random_between(&world.seed, 0, 1) < skill ? token_at(span->position + i) : 0};
    }
    return MACH_OK;
}

static double step_time(const device_model *d, int rows) {
    return rows == 1 ? 1 : 1 + d->second_row + (rows - 2) * d->further_row;
}

static double draft_time(const device_model *d, int rows) {
    return rows ? d->draft + rows * d->draft_row : 0;
}

/* What a clock would show: a little noise, and now and then a long delay. */
static double measured(double time) {
    return time * random_between(&world.seed, 0.95F, 1.05F) * (random_below(&world.seed, 30) ? 1 : 4);
}

static void say(sequence *q) {
    const int32_t *proposed = proposals_chosen_tokens(&q->proposals);
    for (int i = 0;; i++) {
        int32_t token = token_at(sequence_length(q));
        q->tokens[PROMPT + q->reply_count++] = token;
        proposals_observe(&q->proposals, token);
        if (i == q->proposals.count || proposed[i] != token) break;
    }
    q->table.length = sequence_length(q) - 1;
}

/* Plays until the first reply ends, and returns the speed as a multiple of plain decoding's. */
static double play(speculator *s, const scene *c, sequence *const *slots) {
    double time = 0;
    int tokens = 0;
    for (bool ended = false; !ended;) {
        for (int i = 0; i < c->slots; i++)
            slots[i]->proposals.max_count = speculator_max_draft_tokens(s, slots[i], 0);
        MUST(speculator_propose(s, slots, c->slots, &err));
        step decoded = {.rows = c->slots, .span_count = c->slots};
        for (int i = 0; i < c->slots; i++) {
            decoded.rows += slots[i]->proposals.count;
            say(slots[i]);
            ended |= slots[i]->reply_count == c->tokens;
        }
        double drafting = draft_time(c->device, s->drafter.step.rows),
               stepping = step_time(c->device, decoded.rows);
        s->draft_seconds = measured(drafting);
        speculator_observe(s, &decoded, measured(stepping));
        time += drafting + stepping;
    }
    for (int i = 0; i < c->slots; i++) tokens += slots[i]->reply_count - 1;
    return tokens / time / (c->slots / step_time(c->device, c->slots));
}

static double speed_of(scene c, int block) {
    static job j;
    world.scene = c;
    world.seed = 1;
    fake_device *d = fake_open((fake_options){.speculative = true, .drafts = !c.copies});
    backend_ops ops = *d->base.ops;
    ops.begin = draft_begin, ops.finish = draft_finish;
    ops.logits = ops.sample = skip_work;
    d->base.ops = &ops;

    speculator s;
    sequence *slots[MAX_SLOTS] = {0};
    MUST(speculator_open(&s, &d->base, &(speculation_options){.block = block}, c.slots, &err));
    job_init(&j, 0, PROMPT, c.tokens, FAKE_VOCAB);
    for (int i = 0; i < c.slots; i++) {
        generation *g;
        MUST(generation_open(&j.request, JOB_TOKENS, FAKE_VOCAB, &g, &err));
        MUST(speculator_admit(&s, slots[i] = g->sequences, &err));
        slots[i]->state = SEQUENCE_DECODING;
        say(slots[i]);
    }
    double speed = play(&s, &c, slots);
    for (int i = 0; i < c.slots; i++) {
        proposals_close(&slots[i]->proposals);
        generation_free(slots[i]->generation);
    }
    speculator_close(&s);
    ops.close(&d->base);
    return speed;
}

/* Against the best of plain decoding and the fixed blocks. */
static double share_of_best(scene c) {
    double best = 1, adaptive = speed_of(c, 0);
    for (int block = 2; block <= MAX_VERIFY_SPAN; block *= 2) best = fmax(best, speed_of(c, block));
    print_message("%s, %2d streams, skill %.2f then %.2f: %.3f times plain, and the best block %.3f\n",
                  c.device == &GPU ? "GPU" : "CPU", c.slots, c.skill, c.later_skill, adaptive, best);
    return adaptive / best;
}

static const device_model *const DEVICES[] = {&GPU, &CPU};

/* Its first tokens pay for finding that out. */
static void a_useless_draft_costs_little(void **state) {
    (void)state;
    for (size_t d = 0; d < COUNT_OF(DEVICES); d++) {
        for (int slots = 1; slots <= MAX_SLOTS; slots *= 4) {
            assert_true(speed_of((scene){DEVICES[d], slots, .tokens = 400}, 0) > 0.95);
            assert_true(speed_of((scene){DEVICES[d], slots, .tokens = 2000}, 0) > 0.98);
        }
    }
}

static void any_draft_does_nearly_as_well_as_with_its_best_block(void **state) {
    (void)state;
    static const float skills[] = {0.3F, 0.6F, 0.8F, 0.95F};
    for (size_t d = 0; d < COUNT_OF(DEVICES); d++)
        for (int slots = 1; slots <= MAX_SLOTS; slots *= 4)
            for (size_t i = 0; i < COUNT_OF(skills); i++)
                assert_true(share_of_best((scene){DEVICES[d], slots, 2000, skills[i], skills[i], false}) >
                            0.9);
}

/* Half of the reply at 2.3 times the speed would make 1.4. */
static void a_draft_that_was_given_up_is_taken_up_again(void **state) {
    (void)state;
    assert_true(speed_of((scene){&GPU, 1, 2000, 0, 0.9F, false}, 0) > 1.25);
}

static void a_lookup_match_gets_long_verifications(void **state) {
    (void)state;
    for (size_t d = 0; d < COUNT_OF(DEVICES); d++) {
        scene copying = {DEVICES[d], 1, 1000, .copies = true};
        assert_true(speed_of(copying, 0) > 1.5 && share_of_best(copying) > 0.95);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_useless_draft_costs_little),
        cmocka_unit_test(any_draft_does_nearly_as_well_as_with_its_best_block),
        cmocka_unit_test(a_draft_that_was_given_up_is_taken_up_again),
        cmocka_unit_test(a_lookup_match_gets_long_verifications),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
