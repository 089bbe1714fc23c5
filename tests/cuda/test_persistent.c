/* The persistent kernel gives the bits of the separate kernels, for every number of rows and on GPUs of any
 * size. The linker puts this file between the back end and the runtime, so that all kernels see fewer SMs,
 * and this one less memory too. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/kernels.h"
#include "backend/harness.h"

enum { MAX_ROWS = PERSISTENT_ROWS + 1, STEPS = 2, GEFORCE_SHARED_BYTES = 99 << 10 };

static int sm_limit = INT32_MAX;
static bool is_geforce, under_mps, withheld;
static int launches;

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names
bool __real_launch_persistent(const device_queue *q, const persistent_args *a);

bool __wrap_launch_persistent(const device_queue *q, const persistent_args *a) {
    device_queue smaller = *q;
    if (is_geforce)
        smaller.shared_limit = MIN(q->shared_limit, GEFORCE_SHARED_BYTES), smaller.l2_bytes = 4 << 20;
    const bool launched = !withheld && __real_launch_persistent(&smaller, a);
    launches += launched;
    return launched;
}

mach_status __real_device_queue_open(device_queue *q, mach_err *err);

mach_status __wrap_device_queue_open(device_queue *q, mach_err *err) {
    TRY(__real_device_queue_open(q, err));
    q->sm_count = MIN(q->sm_count, sm_limit);
    return MACH_OK;
}

cudaError_t __real_cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device);

cudaError_t __wrap_cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    const cudaError_t result = __real_cudaDeviceGetAttribute(value, attribute, device);
    if (attribute == cudaDevAttrMpsEnabled) *value |= under_mps;
    return result;
}
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

/* Decodes some steps of `rows` sequences, and returns the last step's logits. A back end keeps its graphs, so
 * each call opens its own. */
static float *decode(const subject *s, const weights *w, int rows) {
    backend *b = open_backend(s, w, (backend_options){.context = PAGE_TOKENS, .max_outputs = MAX_ROWS});
    float *logits = allocate((size_t)rows * w->config.vocab, sizeof *logits);
    poison_blocks(b, BLOCK_PAGE, rows);
    poison_blocks(b, BLOCK_STATE, rows);
    launches = 0;
    for (int position = 0; position < STEPS; position++) {
        int32_t tokens[MAX_ROWS], pages[MAX_ROWS];
        step_span spans[MAX_ROWS];
        for (int i = 0; i < rows; i++) {
            pages[i] = i;
            spans[i] = (step_span){.rows = 1, .position = position, .state = i, .block_table = &pages[i]};
            tokens[i] = (int32_t)(random_word(position, i) % TINY_VOCAB);
        }
        step_greedily(b, (step){.tokens = tokens, .spans = spans, .rows = rows, .span_count = rows}, NULL,
                      logits);
    }
    b->ops->close(b);
    return logits;
}

typedef struct trial {
    int sms;
    bool is_geforce;
    int rows;
} trial;

/* Closes the checkpoint. */
static void check(const subject *s, checkpoint *c, const trial *trials, size_t count, bool runs) {
    const weights *w = checkpoint_weights(c);
    for (const trial *t = trials; t < trials + count; t++) {
        print_message("%d rows on up to %d SMs%s\n", t->rows, t->sms, t->is_geforce ? " of 99 KiB" : "");
        sm_limit = t->sms, is_geforce = t->is_geforce, withheld = true;
        float *separate = decode(s, w, t->rows);
        withheld = false;
        float *persistent = decode(s, w, t->rows);
        assert_true(isfinite(separate[0]) && separate[0] != 0);
        assert_int_equal(launches > 0, runs);
        assert_int_equal(launches % w->config.layers, 0);
        assert_memory_equal(persistent, separate, (size_t)t->rows * w->config.vocab * sizeof *separate);
        free(persistent);
        free(separate);
    }
    checkpoint_close(c);
}

/* The first launch fixes the most shared memory that any may have, so this comes first. */
static void it_takes_one_to_four_rows(void **state) {
    const trial trials[] = {{132, false, 1}, {132, false, 3}, {132, false, 2}, {132, false, 4}};
    const subject *s = subject_of(state);
    check(s, open_model(s), trials, s->is_brief ? 1 : COUNT_OF(trials), true);
}

/* Blocks are spared for the rows from 16 SMs to a row, and more join the shared expert's from 128. */
static void it_runs_on_small_gpus(void **state) {
    const trial trials[] = {{24, true, 4}, {24, true, 1}, {24, true, 2}, {16, true, 4},  {20, true, 3},
                            {31, true, 2}, {32, true, 2}, {82, true, 4}, {127, true, 1}, {128, true, 1}};
    const subject *s = subject_of(state);
    check(s, open_model(s), trials, s->is_brief ? 1 : COUNT_OF(trials), true);
}

/* The tiny pack is too narrow for a block's threads to hold the results of more than four rows. With four
 * experts, most have more pairs than fit in a group; and with 64, most have one. */
static checkpoint *open_wider_model(const subject *s, int experts, int top_k) {
    char config[512];
    snprintf(config, sizeof config,
             "{\"model_type\": \"qwen3_moe\", \"hidden_size\": 512, \"vocab_size\": 1024, \"head_dim\": 128,"
             " \"num_hidden_layers\": 2, \"num_attention_heads\": 2, \"num_key_value_heads\": 1,"
             " \"num_experts\": %d, \"num_experts_per_tok\": %d, \"moe_intermediate_size\": 64,"
             " \"norm_topk_prob\": true}",
             experts, top_k);
    return s->is_long ? open_model(s) : synthesize(config, SYNTHETIC_PUBLISHED);
}

/* From five rows, pairs are grouped. That form has its own first launch. */
static void it_takes_eight_rows_on_any_gpu(void **state) {
    const trial large[] = {{132, false, 8}, {132, false, 7}, {132, false, 6}, {132, false, 5}, {128, true, 8},
                           {127, true, 8},  {96, true, 6},   {80, true, 5},   {79, true, 5},   {46, true, 7}},
                small[] = {{20, true, 8}, {16, true, 8}, {24, true, 5}, {24, true, 8}};
    const subject *s = subject_of(state);
    const size_t count = s->is_brief ? 1 : COUNT_OF(small);
    check(s, open_wider_model(s, 4, 3), large, s->is_brief ? 1 : COUNT_OF(large), true);
    check(s, open_wider_model(s, 64, 8), small, count, true);
    if (!s->is_long) check(s, open_model(s), small, count, true);
}

/* All of an RTX 5090's SMs, where the GPU or EMULATE_SMS gives so many. */
static void it_runs_on_large_gpus(void **state) {
    const trial trials[] = {{170, true, 1}, {170, true, 4}};
    const subject *s = subject_of(state);
    if (s->is_brief) skip();
    check(s, open_model(s), trials, COUNT_OF(trials), true);
}

/* As in Qwen3-Coder-30B, no expert is shared, and the others' width is no power of two. */
static void it_takes_experts_of_either_code_alone(void **state) {
    static const char config[] =
        "{\"model_type\": \"qwen3_moe\", \"hidden_size\": 256, \"vocab_size\": 1024, \"num_hidden_layers\": "
        "2,"
        " \"num_attention_heads\": 2, \"num_key_value_heads\": 1, \"head_dim\": 128, \"num_experts\": 4,"
        " \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 768, \"norm_topk_prob\": true}";
    const trial trials[] = {{20, true, 3}, {20, true, 1}, {46, true, 4}, {132, false, 1}, {20, true, 8}};
    const subject *s = subject_of(state);
    const size_t count = s->is_brief ? 1 : COUNT_OF(trials);
    check(s, synthesize(config, SYNTHETIC_PUBLISHED), trials, count, true);
    check(s, synthesize(config, SYNTHETIC_CONVERTED), trials, count, true);
}

/* The mailbox takes one NaN for a word that is not yet posted, and would wait for ever for that one. */
static void a_nan_goes_through_it(void **state) {
    const subject *s = subject_of(state);
    checkpoint *c = open_model(s);
    const weights *w = checkpoint_weights(c);
    ((float *)layer_ffn(w, 0)->norm)[0] = -NAN;
    sm_limit = 24;
    float *logits = decode(s, w, 1);
    assert_true(launches > 0 && isnan(logits[0]));
    free(logits);
    checkpoint_close(c);
}

static void it_leaves_more_rows_and_fewer_sms_to_the_separate_kernels(void **state) {
    const trial trials[] = {{15, true, 1}, {132, false, MAX_ROWS}};
    const subject *s = subject_of(state);
    check(s, open_model(s), trials, COUNT_OF(trials), false);
}

static void it_does_not_run_under_mps(void **state) {
    const subject *s = subject_of(state);
    under_mps = true;
    check(s, open_model(s), &(trial){132, false, 1}, 1, false);
    under_mps = false;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_takes_one_to_four_rows),
        cmocka_unit_test(it_runs_on_small_gpus),
        cmocka_unit_test(it_takes_eight_rows_on_any_gpu),
        cmocka_unit_test(it_runs_on_large_gpus),
        cmocka_unit_test(it_takes_experts_of_either_code_alone),
        cmocka_unit_test(a_nan_goes_through_it),
        cmocka_unit_test(it_leaves_more_rows_and_fewer_sms_to_the_separate_kernels),
        cmocka_unit_test(it_does_not_run_under_mps),
    };
    return harness_main_on("cuda", argc, argv, tests, COUNT_OF(tests));
}
