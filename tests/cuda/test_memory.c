/* What does not fit the GPU moves to host memory, or is refused before anything is loaded. The linker puts
 * this file between the back end and the CUDA runtime, so that any GPU can seem small, or old. */
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "backend/drafting.h"
#include "backend/large_model.h"
#include "checkpoint/draft.h"
#include "engine/memory_plan.h"

static size_t memory_free, allocated;
static size_t host_free;                    /* 0 leaves nothing to pin */
static size_t pin_limit = SIZE_MAX, pinned; /* since the last failure */
static int driver_version = 13000;
static enum { AS_IT_IS, TURING, INTEGRATED, DRIVER_TOO_OLD } pretence;

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names
cudaError_t __real_cudaMalloc(void **memory, size_t bytes);

cudaError_t __wrap_cudaMalloc(void **memory, size_t bytes) {
    allocated += bytes;
    return __real_cudaMalloc(memory, bytes);
}

cudaError_t __real_cudaMallocHost(void **memory, size_t bytes);

cudaError_t __wrap_cudaMallocHost(void **memory, size_t bytes) {
    pinned += bytes;
    if (pinned <= pin_limit) return __real_cudaMallocHost(memory, bytes);
    pinned = 0;
    return cudaErrorMemoryAllocation;
}

size_t __wrap_platform_memory_available(void) {
    return host_free;
}

/* CUDA 12's header renames it. */
#define PASTE(prefix, name) prefix##name
#define LINKED_AS(prefix, name) PASTE(prefix, name)
cudaError_t LINKED_AS(__real_, cudaGetDeviceProperties)(struct cudaDeviceProp *gpu, int device);

cudaError_t LINKED_AS(__wrap_, cudaGetDeviceProperties)(struct cudaDeviceProp *gpu, int device) {
    const cudaError_t result = LINKED_AS(__real_, cudaGetDeviceProperties)(gpu, device);
    if (pretence == TURING) gpu->major = 7;
    gpu->integrated = pretence == INTEGRATED;
    return pretence == DRIVER_TOO_OLD ? cudaErrorInsufficientDriver : result;
}

cudaError_t __wrap_cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = memory_free;
    *total = pretence == INTEGRATED ? 2 * host_free : memory_free;
    return cudaSuccess;
}

cudaError_t __wrap_cudaDriverGetVersion(int *version) {
    *version = driver_version;
    return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

static const device_info *probed(void) {
    static device_info device;
    MUST(device_probe("cuda", &device, &err));
    return &device;
}

static mach_status try_context(const weights *w, int context, mach_err *err) {
    const engine_options options = {.backend = {.device = "cuda", .context = context}, .max_streams = 1};
    engine *e;
    allocated = 0;
    TRY(engine_open(w, &options, &e, err));
    assert_int_equal(engine_context(e), context);
    engine_close(e);
    return MACH_OK;
}

static void a_refusal_comes_first_and_says_what_would_fit(void **state) {
    enum { PAGES_LEFT = 5 };
    memory_free = (size_t)1 << 33;
    const subject *s = subject_of(state);
    checkpoint *c = open_model(s);
    const weights *w = checkpoint_weights(c);
    const int longest = w->config.max_positions;
    const backend_options wanted =
        engine_backend_options(w, &(engine_options){.backend.device = "cuda", .max_streams = 1});
    backend *b;
    MUST(backend_create(probed(), w, &wanted, &b, &err));
    const size_t page = b->block_bytes[BLOCK_PAGE], model = memory_free - b->memory_for_blocks;
    memory_free = model + b->block_bytes[BLOCK_STATE] + PAGES_LEFT * page;
    b->ops->close(b);

    mach_err refusal;
    assert_int_equal(try_context(w, longest, &refusal), MACH_ERR_MEMORY);
    assert_int_equal(allocated, 0);
    const char *advice = strstr(refusal.message, "lower the context to ");
    assert_non_null(advice);
    const int fitting = (int)strtol(advice + strlen("lower the context to "), NULL, 10);
    assert_int_equal(fitting, PAGES_LEFT * PAGE_TOKENS);
    MUST(try_context(w, fitting, &err));
    assert_in_range(allocated, 1, memory_free);

    memory_free = model - 1;
    assert_int_equal(try_context(w, longest, &refusal), MACH_ERR_MEMORY);
    assert_int_equal(allocated, 0);
    assert_non_null(strstr(refusal.message, "the model needs"));
    checkpoint_close(c);
}

static size_t bytes_of(const weights *w, const draft_weights *draft) {
    backend *b;
    memory_free = (size_t)1 << 33;
    const backend_options wanted = engine_backend_options(
        w, &(engine_options){.backend = {.device = "cuda", .draft = draft}, .max_streams = 1});
    MUST(backend_create(probed(), w, &wanted, &b, &err));
    const size_t bytes = memory_free - b->memory_for_blocks;
    b->ops->close(b);
    return bytes;
}

/* On a large GPU, where a draft also brings more rows to verify. */
static void the_published_dflash2_costs_little_at_any_context(void **state) {
    (void)state;
    memory_free = host_free = (size_t)78 << 30;
    large_model *m = large_model_open();
    draft_model *d;
    MUST(
        draft_synthesize(&(synthetic_draft_options){.dflash2 = true}, &m->weights, DRAFT_QUANT_W4, &d, &err));
    const draft_weights *draft = draft_model_weights(d);
    model_needs needs;
    MUST(model_needs_measure(probed(), &m->weights,
                             &(engine_options){.backend = {.context = 131072, .draft = draft}}, &needs,
                             &err));
    assert_int_equal(needs.draft_fault.status, MACH_OK);
    const size_t more = needs.with_draft.load_bytes + sequence_bytes(&needs.with_draft, 131072) -
                        needs.alone.load_bytes - sequence_bytes(&needs.alone, 131072);
    print_message("%.0f MB of weights, %.0f MB in a state, and %.0f MB more in all\n",
                  (double)draft->decoder.bytes / 1e6,
                  (double)(needs.with_draft.block_bytes[BLOCK_STATE] - needs.alone.block_bytes[BLOCK_STATE]) /
                      1e6,
                  (double)more / 1e6);
    assert_int_equal(needs.with_draft.block_bytes[BLOCK_PAGE], needs.alone.block_bytes[BLOCK_PAGE]);
    assert_in_range(draft->decoder.bytes, 2e8, 45e7);
    assert_in_range(more, draft->decoder.bytes, 8e8);
    draft_close(d);
    large_model_close(m);
    host_free = 0;
}

static void a_draft_that_does_not_fit_leaves_the_model_on_the_gpu(void **state) {
    (void)state;
    checkpoint *c = open_checkpoint(TINY_PACK);
    const weights *w = checkpoint_weights(c);
    draft_model *d;
    MUST(draft_open(TINY_DRAFT, w, DRAFT_QUANT_W4, &d, &err));
    memory_free = bytes_of(w, draft_model_weights(d)) - 1;
    draft_close(d);

    engine *e;
    MUST(engine_open(w, &(engine_options){.max_streams = 1, .speculation.draft_folder = TINY_DRAFT}, &e,
                     &err));
    assert_true(engine_backend(e)->device.type->is_gpu);
    assert_false(engine_proposes(e, PROPOSER_DRAFT));
    engine_close(e);
    checkpoint_close(c);
}

/* Such a step leaves no metadata on the device for a draft to start from. */
static void a_draft_chained_to_a_step_without_memory_fails_with_it(void **state) {
    memory_free = (size_t)1 << 33;
    const subject *s = subject_of(state);
    checkpoint *c = open_checkpoint(TINY_PACK);
    draft_model *d;
    MUST(draft_open(TINY_DRAFT, checkpoint_weights(c), DRAFT_QUANT_W4, &d, &err));
    backend *b = open_drafting(s, checkpoint_weights(c), draft_model_weights(d), VOCAB, CONTEXT);
    const int32_t tokens[2] = {0};
    step_span spans[] = {own_span(0, 2), own_span(2, 2)};
    spans[0].verify = true;
    const step verifying = {.tokens = tokens, .spans = &spans[0], .rows = 2, .span_count = 1};
    const step drafting = {
        .tokens = tokens, .spans = &spans[1], .rows = 2, .span_count = 1, .chained = true, .draft = b->draft};

    pin_limit = 0;
    MUST(decoder_forward(b, &verifying, (step_watch){0}, &err));
    decoder_sample(b, &verifying);
    pin_limit = SIZE_MAX;
    MUST(decoder_forward(b, &drafting, (step_watch){0}, &err));
    assert_int_equal(b->ops->finish(b, NULL, NULL), MACH_ERR_MEMORY);
    decoder_sample(b, &drafting);
    assert_int_equal(b->ops->finish(b, NULL, NULL), MACH_ERR_MEMORY);
    prefill(b, tokens, own_span(0, 2));
    b->ops->close(b);
    draft_close(d);
    checkpoint_close(c);
}

static void another_driver_is_another_arithmetic(void **state) {
    subject_of(state);
    const device_info before = *probed();
    assert_string_equal(probed()->arithmetic_id, before.arithmetic_id);
    driver_version = 13010;
    assert_string_not_equal(probed()->arithmetic_id, before.arithmetic_id);
    assert_non_null(strstr(probed()->driver, "CUDA 13.1"));
}

/* The engine's placement with so much free; none if it does not open. */
static host_weights placed_with(const weights *w, size_t free_bytes, size_t cap, mach_status expected) {
    const engine_options options = {.backend = {.device = "cuda", .context = PAGE_TOKENS},
                                    .max_streams = 1,
                                    .gpu_memory_bytes = cap,
                                    .cache.off = true};
    memory_free = free_bytes;
    allocated = pinned = 0;
    engine *e;
    assert_int_equal(engine_open(w, &options, &e, NULL), expected);
    if (expected != MACH_OK) return (host_weights){0};
    const host_weights host = placement_measure(&engine_backend(e)->placement, &engine_backend(e)->movable);
    engine_close(e);
    assert_in_range(allocated + probed()->driver_bytes, 1, cap ? cap : free_bytes);
    return host;
}

static void weights_move_to_host_memory_as_far_as_it_can_be_pinned(void **state) {
    subject_of(state);
    checkpoint *c = open_checkpoint(TINY_PACK);
    const weights *w = checkpoint_weights(c);
    const size_t plenty = (size_t)1 << 33;
    memory_free = host_free = plenty;
    model_needs needs;
    MUST(model_needs_measure(probed(), w, &(engine_options){.backend.context = PAGE_TOKENS, .max_streams = 1},
                             &needs, &err));
    const movable_weights *m = &needs.alone.movable;
    const size_t enough =
        probed()->driver_bytes + needs.alone.load_bytes + sequence_bytes(&needs.alone, PAGE_TOKENS);
    const size_t tight = enough - m->embedding_bytes - 1;

    assert_int_equal(placed_with(w, enough, 0, MACH_OK).pinned_bytes, 0);
    assert_int_equal(placed_with(w, enough - 1, 0, MACH_OK).pinned_bytes, m->embedding_bytes);
    assert_int_equal(placed_with(w, tight, 0, MACH_OK).expert_layers, 2);
    assert_int_equal(placed_with(w, plenty, tight, MACH_OK).expert_layers, 2);
    pin_limit = m->embedding_bytes + m->expert_bytes[0];
    placed_with(w, tight, 0, MACH_ERR_MEMORY);
    assert_int_equal(allocated, 0);

    /* Where nothing can be pinned, `auto` shortens the context, and at last takes another device. */
    const engine_options options = {.max_streams = 1};
    memory_free = plenty;
    MUST(model_needs_measure(probed(), w, &options, &needs, &err));
    const size_t least = probed()->driver_bytes + needs.alone.load_bytes + sequence_bytes(&needs.alone, 1);
    pin_limit = m->embedding_bytes - 1;
    for (memory_free = least - 1; memory_free <= least; memory_free++) {
        engine *e;
        pinned = 0;
        MUST(engine_open(w, &options, &e, &err));
        assert_int_equal(strcmp(engine_backend(e)->device.type->name, "cuda") == 0, memory_free == least);
        assert_int_equal(engine_context(e) == PAGE_TOKENS, memory_free == least);
        engine_close(e);
    }
    pin_limit = SIZE_MAX;
    host_free = 0;
    checkpoint_close(c);
}

static void a_gpu_in_the_hosts_memory_may_take_the_page_cache(void **state) {
    subject_of(state);
    memory_free = (size_t)1 << 30;
    host_free = (size_t)100 << 30;
    const device_info discrete = *probed();
    assert_true(discrete.memory_free < memory_free && !discrete.shares_host_memory);
    assert_in_range(discrete.pinnable_bytes, host_free / 2, host_free - 1);
    pretence = INTEGRATED;
    assert_int_equal(probed()->memory_free - discrete.memory_free, host_free - memory_free);
    assert_true(probed()->shares_host_memory && probed()->pinnable_bytes == 0);
    pretence = AS_IT_IS;
    host_free = 0;
}

static void assert_passed_over(const char *words) {
    device_info device;
    mach_err err;
    assert_int_equal(device_probe("cuda", &device, &err), MACH_ERR_NOT_FOUND);
    if (!strstr(err.message, words)) fail_msg("\"%s\" does not say \"%s\"", err.message, words);
}

static void an_old_card_or_driver_is_named(void **state) {
    subject_of(state);
    pretence = TURING;
    assert_passed_over("older than Ampere");
    pretence = DRIVER_TOO_OLD;
    driver_version = 11080;
    assert_passed_over("the NVIDIA driver is for CUDA 11.8");
    driver_version = 0;
    assert_passed_over("there is no NVIDIA driver");
    pretence = AS_IT_IS;
    driver_version = 13000;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_refusal_comes_first_and_says_what_would_fit),
        cmocka_unit_test(weights_move_to_host_memory_as_far_as_it_can_be_pinned),
        cmocka_unit_test(a_gpu_in_the_hosts_memory_may_take_the_page_cache),
        cmocka_unit_test(an_old_card_or_driver_is_named),
        cmocka_unit_test(another_driver_is_another_arithmetic),
        cmocka_unit_test(the_published_dflash2_costs_little_at_any_context),
        cmocka_unit_test(a_draft_chained_to_a_step_without_memory_fails_with_it),
        cmocka_unit_test(a_draft_that_does_not_fit_leaves_the_model_on_the_gpu)};
    return harness_main_on("cuda", argc, argv, tests, COUNT_OF(tests));
}
