/* The memory plan. */
#include "engine/memory_plan.h"
#include "engine/traffic.h"

/* The sizes of the 35B geometry. */
static const size_t PAGE_BYTES = (size_t)20480 * PAGE_TOKENS, STATE_BYTES = (size_t)63 << 20;
static const size_t LOAD_BYTES = 8000000000, DRAFT_BYTES = 800000000, TOWER_BYTES = 1000000000;
enum { MAX_CONTEXT = 262144 };

static model_needs large_model(void) {
    footprint alone = {.load_bytes = LOAD_BYTES,
                       .block_bytes = {PAGE_BYTES, STATE_BYTES},
                       .max_rows = 512,
                       .runs_tower = true};
    model_needs needs = {.max_positions = MAX_CONTEXT, .alone = alone, .with_draft = alone};
    needs.with_draft.load_bytes += DRAFT_BYTES;
    needs.with_draft.block_bytes[BLOCK_PAGE] *= 2;
    return needs;
}

/* `spare` is what the weights leave. */
static mach_status plan_for(const model_needs *needs, size_t spare, engine_options options, memory_plan *out,
                            mach_err *err) {
    static const device_type type = {.name = "fake"};
    return memory_plan_make(needs, &(device_info){.type = &type, .memory_free = LOAD_BYTES + spare}, &options,
                            out, err);
}

static engine_options with_context(int context) {
    return (engine_options){.backend.context = context};
}

static void plenty_of_memory_gives_all_that_the_model_takes(void **state) {
    (void)state;
    model_needs needs = large_model();
    const int contexts[] = {0, 1 << 20};
    for (int i = 0; i < 2; i++) {
        memory_plan p;
        MUST(plan_for(&needs, (size_t)70e9, with_context(contexts[i]), &p, &err));
        assert_int_equal(p.context, MAX_CONTEXT);
        assert_int_equal(p.streams, DEFAULT_MAX_STREAMS);
    }
}

static void a_context_that_does_not_fit_names_one_that_does(void **state) {
    (void)state;
    model_needs needs = large_model();
    size_t spare = STATE_BYTES + 100 * PAGE_BYTES;
    memory_plan p;
    mach_err error;
    assert_int_equal(plan_for(&needs, spare, with_context(6401), &p, &error), MACH_ERR_MEMORY);
    assert_non_null(strstr(error.message, "to 6400 or less"));
    MUST(plan_for(&needs, spare, with_context(6400), &p, &err));
    assert_int_equal(p.streams, 1);

    MUST(plan_for(&needs, STATE_BYTES + PAGE_BYTES, with_context(0), &p, &err));
    assert_int_equal(plan_for(&needs, STATE_BYTES + PAGE_BYTES - 1, with_context(0), &p, &error),
                     MACH_ERR_MEMORY);
    assert_non_null(strstr(error.message, "smaller model"));
}

static void the_cache_gets_half_of_the_memory_or_the_longest_conversation(void **state) {
    (void)state;
    model_needs needs = large_model();
    const size_t memories[] = {(size_t)70e9, (size_t)8e9};
    for (int i = 0; i < 2; i++) {
        memory_plan p;
        MUST(plan_for(&needs, memories[i], with_context(0), &p, &err));
        assert_int_equal(p.cache_bytes, i == 0 ? memories[i] / 2 : 4096 * PAGE_BYTES + 4 * STATE_BYTES);
    }
}

static void a_draft_gives_way_to_the_context_unless_that_was_chosen(void **state) {
    (void)state;
    enum { FITS = 2 * PAGE_TOKENS };
    model_needs needs = large_model();
    needs.has_draft = true;
    const size_t spare = DRAFT_BYTES + sequence_bytes(&needs.with_draft, FITS);
    const struct {
        size_t spare;
        int context, min_context;
        const char *no_draft;
    } cases[] = {
        {spare, 0, FITS, NULL},
        {spare, 0, FITS + 1, "only 128 tokens"},
        {spare, FITS, FITS + 1, NULL},
        {spare, FITS + 1, 0, "to 128 or less"},
        {DRAFT_BYTES, 0, 0, "the model needs"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        engine_options options = with_context(cases[i].context);
        options.speculation.min_context = cases[i].min_context;
        memory_plan p;
        MUST(plan_for(&needs, cases[i].spare, options, &p, &err));
        assert_int_equal(p.uses_draft, !cases[i].no_draft);
        assert_int_equal(p.footprint.load_bytes, LOAD_BYTES + (p.uses_draft ? DRAFT_BYTES : 0));
        if (cases[i].no_draft) assert_non_null(strstr(p.no_draft.message, cases[i].no_draft));
    }
}

static void the_spine_is_expanded_only_with_memory_that_nothing_needs_more(void **state) {
    (void)state;
    enum { EXPANSION_BYTES = 370000000, ASKED = 4096, USEFUL = 32768 };
    const model_needs model = large_model();
    const size_t asked = sequence_bytes(&model.alone, ASKED),
                 with_draft = sequence_bytes(&model.with_draft, ASKED);
    const struct {
        size_t spare; /* without the expansion; a byte less, and it is left out */
        int context;
        bool draft;
        bool tower;
    } cases[] = {
        {.spare = asked, .context = ASKED},
        {.spare = sequence_bytes(&model.alone, USEFUL) + STATE_BYTES}, /* one stream's spare state */
        {.spare = DRAFT_BYTES + with_draft, .context = ASKED, .draft = true},
        {.spare = TOWER_BYTES + asked, .context = ASKED, .tower = true},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        const bool fits = i % 2;
        model_needs needs = model;
        needs.alone.expansion_bytes = needs.with_draft.expansion_bytes = EXPANSION_BYTES;
        needs.has_draft = cases[i / 2].draft;
        needs.tower_bytes = cases[i / 2].tower ? TOWER_BYTES : 0;
        engine_options options = with_context(cases[i / 2].context);
        options.max_streams = 1;
        memory_plan p;
        MUST(plan_for(&needs, cases[i / 2].spare + EXPANSION_BYTES - !fits, options, &p, &err));
        assert_int_equal(p.spine, fits ? SPINE_FASTEST : SPINE_CODED);
        assert_int_equal(p.uses_draft, needs.has_draft);
        assert_int_equal(p.uses_tower, needs.tower_bytes > 0);
        assert_int_equal(p.footprint.load_bytes,
                         LOAD_BYTES + p.uses_draft * DRAFT_BYTES + (fits ? EXPANSION_BYTES : 0));
    }
}

static void the_tower_must_leave_a_useful_context(void **state) {
    (void)state;
    model_needs needs = large_model();
    needs.tower_bytes = TOWER_BYTES;
    const size_t enough = TOWER_BYTES + sequence_bytes(&needs.alone, 8192);
    for (size_t spare = enough - 1; spare <= enough; spare++) {
        memory_plan p;
        MUST(plan_for(&needs, spare, with_context(0), &p, &err));
        assert_int_equal(p.uses_tower, spare == enough);
        assert_int_equal(p.memory_for_blocks, p.uses_tower ? spare - TOWER_BYTES : spare);
    }
}

static void every_plan_fits_and_holds_one_whole_context(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        model_needs needs = large_model();
        needs.has_draft = random_below(&seed, 2);
        needs.tower_bytes = TOWER_BYTES * random_below(&seed, 2);
        if (round % 5 < BLOCK_KINDS)
            needs.alone.block_bytes[round % 5] = needs.with_draft.block_bytes[round % 5] = 0;
        size_t spare = (size_t)random_below(&seed, 1 << 20) << random_below(&seed, 16);
        int context = round % 2 ? 0 : 1 + random_below(&seed, 100000);
        engine_options options = with_context(context);
        options.max_streams = 1 + random_below(&seed, 256);
        options.cache.off = round % 3 == 0;
        if (round % 3 == 1) options.cache.memory_bytes = (size_t)1 << random_below(&seed, 40);

        memory_plan p;
        bool fits = sequence_bytes(&needs.alone, MAX(context, 1)) <= spare;
        assert_int_equal(plan_for(&needs, spare, options, &p, NULL), fits ? MACH_OK : MACH_ERR_MEMORY);
        if (!fits) continue;
        size_t taken = p.footprint.load_bytes + (p.uses_tower ? TOWER_BYTES : 0);
        for (int kind = 0; kind < BLOCK_KINDS; kind++)
            taken += p.blocks[kind] * p.footprint.block_bytes[kind];
        assert_true(taken <= LOAD_BYTES + spare);
        assert_int_equal(p.cache_bytes == 0, options.cache.off || p.memory_for_blocks == 0);
        assert_in_range(p.context, 1, p.blocks[BLOCK_PAGE] * PAGE_TOKENS);
        assert_in_range(p.streams, 1, MIN(options.max_streams, p.blocks[BLOCK_STATE]));
        if (context) assert_int_equal(p.context, context);
    }
}

static void an_estimate_has_the_blocks_that_a_back_end_measures(void **state) {
    (void)state;
    checkpoint *c = open_checkpoint(NULL);
    const weights *w = checkpoint_weights(c);
    for (const device_type *type = device_table; type < device_table + device_count; type++) {
        device_info device;
        model_needs measured;
        if (device_type_probe(type, &(device_query){0}, &device, NULL) != MACH_OK) continue;
        MUST(model_needs_measure(&device, w, &(engine_options){0}, &measured, &err));
        model_needs estimated = model_needs_estimate(&device, &w->config, w->bytes);
        for (int kind = 0; kind < BLOCK_KINDS; kind++) {
            size_t bytes = measured.alone.block_bytes[kind];
            assert_in_range(estimated.alone.block_bytes[kind], bytes - bytes / 20, bytes + bytes / 20);
        }
    }
    checkpoint_close(c);
}

static void requests_get_a_share_of_the_hosts_memory(void **state) {
    (void)state;
    static const device_type type = {.name = "fake"};
    const size_t most = (size_t)512 << 20, spare = (size_t)900 << 20;
    model_needs needs = large_model();
    device_info host = {.type = &type, .memory_free = LOAD_BYTES + spare, .shares_host_memory = true};
    memory_plan p;
    MUST(plan_for(&needs, spare, with_context(0), &p, &err));
    assert_true(p.request_bytes == most && p.memory_for_blocks == spare);
    MUST(memory_plan_make(&needs, &host, &(engine_options){0}, &p, &err));
    assert_true(p.request_bytes == spare / 3 && p.memory_for_blocks == spare - spare / 3);
    MUST(memory_plan_make(&needs, &host, &(engine_options){.backend.context = 40000}, &p, &err));
    assert_true(p.context == 40000 && p.request_bytes == spare - sequence_bytes(&needs.alone, 40000));
    host.memory_free += 9 * spare;
    MUST(memory_plan_make(&needs, &host, &(engine_options){0}, &p, &err));
    assert_int_equal(p.request_bytes, most);
}

/* ---- Placement ---- */

enum { LAYERS = 40 };
static const size_t EMBEDDING_BYTES = 286000000, LAYER_BYTES = 151000000, PLENTY = (size_t)64e9;

static model_needs movable_model(void) {
    model_needs needs = large_model();
    movable_weights m = {
        .embedding_bytes = EMBEDDING_BYTES, .staging_bytes = LAYER_BYTES, .active_share = 8.0 / 256};
    for (int layer = 0; layer < LAYERS; layer++) m.expert_bytes[layer] = LAYER_BYTES;
    needs.alone.movable = needs.with_draft.movable = m;
    return needs;
}

static device_info card(size_t memory_free, size_t pinnable) {
    static const device_type type = {.name = "fake", .is_gpu = true};
    return (device_info){.type = &type, .memory_free = memory_free, .pinnable_bytes = pinnable};
}

static memory_plan plan_on(const model_needs *needs, device_info device, engine_options options) {
    memory_plan p;
    MUST(memory_plan_make(needs, &device, &options, &p, &err));
    return p;
}

/* With four snapshots. */
static size_t conversation_bytes(int tokens) {
    return tokens / PAGE_TOKENS * PAGE_BYTES + 5 * STATE_BYTES;
}

/* What the embedding and so many layers free. */
static size_t freed_by(int layers) {
    return EMBEDDING_BYTES + (layers ? layers - 1 : 0) * LAYER_BYTES;
}

static void each_byte_too_few_moves_the_next_layer(void **state) {
    (void)state;
    const model_needs needs = movable_model();
    for (int asked = 0; asked <= 65536; asked += 65536) {
        const int context = asked ? asked : AGENT_CONTEXT;
        const size_t enough = LOAD_BYTES + conversation_bytes(context);
        assert_int_equal(plan_on(&needs, card(enough, PLENTY), with_context(asked)).host.pinned_bytes, 0);
        assert_int_equal(plan_on(&needs, card(enough - 1, PLENTY), with_context(asked)).host.pinned_bytes,
                         EMBEDDING_BYTES);

        /* One layer would free no more than its staging buffer takes. */
        for (int layers = 0, next = 2; layers < LAYERS; layers = next++)
            for (size_t missing = 0; missing < 2; missing++) {
                const device_info device = card(enough - freed_by(layers) - missing, PLENTY);
                const memory_plan p = plan_on(&needs, device, with_context(asked));
                assert_true(p.placement.embedding && p.context >= context);
                assert_int_equal(p.host.expert_layers, missing ? next : layers);
                assert_int_equal(p.host.bus_bytes_per_token, p.host.expert_layers * LAYER_BYTES / 32);
                assert_true(p.blocks[BLOCK_STATE] >= 5 && !p.placement.unstaged);
            }
        for (size_t missing = 0; missing < 2; missing++) {
            const device_info device = card(enough - freed_by(LAYERS) - missing, PLENTY);
            const memory_plan p = plan_on(&needs, device, with_context(asked));
            assert_true(p.host.expert_layers == LAYERS && p.placement.unstaged == missing);
        }
    }
}

static void layers_in_host_memory_are_spread_evenly(void **state) {
    (void)state;
    const model_needs needs = movable_model();
    const size_t memory = LOAD_BYTES + conversation_bytes(AGENT_CONTEXT) - freed_by(10);
    const memory_plan p = plan_on(&needs, card(memory, PLENTY), with_context(0));
    for (int layer = 0; layer < MAX_LAYERS; layer++)
        assert_int_equal(p.placement.experts[layer], layer < LAYERS && layer % 4 == 3);
}

static void the_host_limits_what_moves(void **state) {
    (void)state;
    const model_needs needs = movable_model();
    const size_t pinned = EMBEDDING_BYTES + 10 * LAYER_BYTES;
    const size_t memory = LOAD_BYTES - pinned + STATE_BYTES + 100 * PAGE_BYTES;
    device_info device = card(memory, pinned);
    memory_plan p = plan_on(&needs, device, with_context(0));
    assert_true(p.host.pinned_bytes == pinned && p.context == 6400 && p.placement.unstaged);
    mach_err error;
    assert_int_equal(
        memory_plan_make(&needs, &device, &(engine_options){.backend.context = 6401}, &p, &error),
        MACH_ERR_MEMORY);
    assert_non_null(strstr(error.message, "to 6400 or less"));
    assert_true(p.weights_fit);

    device.pinnable_bytes--;
    assert_int_equal(memory_plan_make(&needs, &device, &(engine_options){0}, &p, &error), MACH_ERR_MEMORY);
    assert_false(p.weights_fit);
    assert_non_null(strstr(error.message, "even with 1.65 GB in host memory"));
}

static void weights_move_for_the_tower_but_never_for_a_draft(void **state) {
    (void)state;
    model_needs needs = movable_model();
    needs.tower_bytes = TOWER_BYTES;
    needs.has_draft = true;
    const device_info roomy = card(LOAD_BYTES + conversation_bytes(AGENT_CONTEXT), PLENTY);
    engine_options options = {.speculation.min_context = 65536};
    memory_plan p = plan_on(&needs, roomy, options);
    assert_true(p.uses_tower && !p.uses_draft && p.host.expert_layers == 6);

    const size_t least = LOAD_BYTES - freed_by(LAYERS) - LAYER_BYTES + TOWER_BYTES +
                         sequence_bytes(&needs.alone, AGENT_CONTEXT);
    for (size_t memory = least - 1; memory <= least; memory++) {
        p = plan_on(&needs, card(memory, PLENTY), options);
        assert_int_equal(p.uses_tower, memory == least);
        assert_int_equal(p.host.expert_layers == LAYERS, memory == least);
        assert_true(p.context >= AGENT_CONTEXT);
    }
    options.vision.off = true;
    assert_int_equal(plan_on(&needs, roomy, options).host.pinned_bytes, 0);
}

static void assert_same_division(const memory_plan *a, const memory_plan *b) {
    assert_true(a->uses_draft == b->uses_draft && a->uses_tower == b->uses_tower);
    assert_true(a->context == b->context && a->streams == b->streams && a->cache_bytes == b->cache_bytes);
    assert_memory_equal(a->blocks, b->blocks, sizeof a->blocks);
}

static void every_placement_fits_both_memories_and_loses_nothing(void **state) {
    (void)state;
    uint64_t seed = 2;
    int moved = 0, unchanged = 0;
    for (int round = 0; round < 2000; round++) {
        model_needs needs = movable_model();
        movable_weights *m = &needs.alone.movable;
        needs.tower_bytes = TOWER_BYTES * random_below(&seed, 2);
        if (round % 3 == 0) m->embedding_bytes = 0;
        for (int layer = 0; round % 4 == 0 && layer < LAYERS; layer++)
            m->expert_bytes[layer] = LAYER_BYTES / 2 * random_below(&seed, 3);
        engine_options options = with_context(round % 2 ? 0 : 1 + random_below(&seed, 100000));
        options.max_streams = 1 + random_below(&seed, 64);
        options.cache.off = round % 5 == 0;
        const device_info device =
            card((size_t)random_below(&seed, 14000) << 20, (size_t)random_below(&seed, 9000) << 20);
        const device_info alone = card(device.memory_free, 0);

        memory_plan p, before;
        const bool fitted = memory_plan_make(&needs, &alone, &options, &before, NULL) == MACH_OK;
        if (memory_plan_make(&needs, &device, &options, &p, NULL) != MACH_OK) {
            assert_false(fitted);
            continue;
        }
        const host_weights host = placement_measure(&p.placement, m);
        size_t taken = LOAD_BYTES + host.staging_bytes - host.pinned_bytes + (p.uses_tower ? TOWER_BYTES : 0);
        for (int kind = 0; kind < BLOCK_KINDS; kind++)
            taken += p.blocks[kind] * p.footprint.block_bytes[kind];
        assert_true(taken <= device.memory_free && host.pinned_bytes <= device.pinnable_bytes);
        assert_in_range(p.context, 1, p.blocks[BLOCK_PAGE] * PAGE_TOKENS);
        assert_in_range(p.streams, 1, p.blocks[BLOCK_STATE]);
        moved += host.pinned_bytes > 0;
        if (!fitted) continue;

        assert_true(p.context >= MIN(before.context, AGENT_CONTEXT));
        const int wanted = options.backend.context ? options.backend.context : AGENT_CONTEXT;
        const size_t everything = LOAD_BYTES + needs.tower_bytes + conversation_bytes(wanted) + PAGE_BYTES;
        if (before.context < wanted || device.memory_free < everything) continue;
        assert_int_equal(host.pinned_bytes, 0);
        assert_same_division(&p, &before);
        unchanged++;
    }
    assert_true(moved > 200 && unchanged > 200);
}

static void an_estimate_lets_a_mixture_fit_a_small_card(void **state) {
    (void)state;
    checkpoint *c = open_checkpoint(NULL);
    model_config config = checkpoint_weights(c)->config;
    const device_info device = card(LOAD_BYTES * 3 / 4, PLENTY);
    model_needs needs = model_needs_estimate(&device, &config, LOAD_BYTES);
    assert_true(plan_on(&needs, device, with_context(0)).host.expert_layers > 0);
    config.experts = 0;
    needs = model_needs_estimate(&device, &config, LOAD_BYTES);
    memory_plan refused;
    assert_int_equal(memory_plan_make(&needs, &device, &(engine_options){0}, &refused, NULL),
                     MACH_ERR_MEMORY);
    assert_false(refused.weights_fit);
    checkpoint_close(c);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plenty_of_memory_gives_all_that_the_model_takes),
        cmocka_unit_test(a_context_that_does_not_fit_names_one_that_does),
        cmocka_unit_test(the_cache_gets_half_of_the_memory_or_the_longest_conversation),
        cmocka_unit_test(a_draft_gives_way_to_the_context_unless_that_was_chosen),
        cmocka_unit_test(the_spine_is_expanded_only_with_memory_that_nothing_needs_more),
        cmocka_unit_test(the_tower_must_leave_a_useful_context),
        cmocka_unit_test(every_plan_fits_and_holds_one_whole_context),
        cmocka_unit_test(an_estimate_has_the_blocks_that_a_back_end_measures),
        cmocka_unit_test(requests_get_a_share_of_the_hosts_memory),
        cmocka_unit_test(each_byte_too_few_moves_the_next_layer),
        cmocka_unit_test(layers_in_host_memory_are_spread_evenly),
        cmocka_unit_test(the_host_limits_what_moves),
        cmocka_unit_test(weights_move_for_the_tower_but_never_for_a_draft),
        cmocka_unit_test(every_placement_fits_both_memories_and_loses_nothing),
        cmocka_unit_test(an_estimate_lets_a_mixture_fit_a_small_card),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
