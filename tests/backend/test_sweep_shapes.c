/* Whole models over families, formats, widths and expert counts, on both sides of each size at which a back
 * end changes kernel or tile. The first rows are held to the reference. Then prefill in chunks, decoding,
 * batches and verification are held to one long prefill, bit for bit.
 *
 * --long takes the widest shapes, and many more that are drawn from seeds. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/judge.h"

enum { VOCAB = 320, JUDGED_ROWS = 20, MAX_OUTPUTS = 132 };

typedef enum { LLAMA, QWEN3, GRANITE, HYBRID, HYBRID_MOE, QWEN3_MOE, QWEN2, FAMILIES } family;

/* Back ends that have limits. SHADERS are Vulkan and Metal. */
enum { CUDA = 1, SHADERS = 2 };

typedef struct shape {
    family family;
    synthetic_format format;
    int hidden;
    int heads;
    int kv_heads;
    int head_dim;
    int mlp_width; /* or the shared expert's */
    int experts;
    int active;
    int expert_width;
    int key_heads;
    int value_heads;
    int key_dim;
    int value_dim;
    bool tied;
    bool yarn;
    int refused_by;
} shape;

/* clang-format off */
static const shape brief_shapes[] = {
    {GRANITE,    SYNTHETIC_CONVERTED,    128,  2, 1,  64,     0,   8,  2,   48, .tied = true},
    {HYBRID_MOE, SYNTHETIC_PUBLISHED,    128,  2, 1,  32,    64,  16,  4,   32,  1,  2,  32,  32, .tied = false},
    /* Keys that are padded by a whole head, and a value head that lies in two chunks of 256 channels. */
    {HYBRID,     SYNTHETIC_PUBLISHED,     64,  3, 3,  16,    32,   0,  0,    0,  1,  2,  32, 128, .tied = false},
    {LLAMA,      SYNTHETIC_PLAIN,         40,  1, 1,  16,  8200, .tied = false},
    /* A dense layer before one of experts. */
    {QWEN3_MOE,  SYNTHETIC_PLAIN,         64,  2, 1,  32,    48,   6,  2,   24, .tied = false},
    /* Experts of 1.5 bits that are rotated in three blocks. */
    {GRANITE,    SYNTHETIC_PUBLISHED,     64,  1, 1,  64,     0,   2,  2,  768, .tied = true},
    /* Biases, on projections that are padded. */
    {QWEN2,      SYNTHETIC_CONVERTED,     64,  7, 1,  16,    64, .tied = true, .yarn = true},
    {QWEN2,      SYNTHETIC_PLAIN,         40,  2, 2,  32,    32, .tied = false},
};

static const shape long_shapes[] = {
    /* The published model's layers, and Granite's. */
    {HYBRID_MOE, SYNTHETIC_PUBLISHED,   2048, 16, 2, 256,   512, 256,  8,  512, 16, 32, 128, 128, .tied = false},
    {GRANITE,    SYNTHETIC_CONVERTED,   1024, 16, 8,  64,     0,  32,  8,  512, .tied = true},
    {GRANITE,    SYNTHETIC_PUBLISHED,   1024, 16, 8,  64,     0,  32,  8,  512, .tied = true},
    /* Just within the persistent kernel's limits, and just beyond each. */
    {HYBRID_MOE, SYNTHETIC_PUBLISHED,    256,  2, 2, 128,   256,   8,  8,  256,  2,  2, 128, 128, .tied = false},
    {HYBRID_MOE, SYNTHETIC_PUBLISHED,   1024,  4, 1,  64,  2048,  16,  1, 2048,  4,  8,  64,  64, .tied = false},
    {HYBRID_MOE, SYNTHETIC_PUBLISHED,    512,  4, 1,  64,   128, 264,  8,   64,  2,  4,  64,  64, .tied = false},
    {HYBRID_MOE, SYNTHETIC_PUBLISHED,    512,  4, 1,  64,   128,  32,  9,   64,  2,  4,  64,  64, .tied = false},
    {HYBRID_MOE, SYNTHETIC_PUBLISHED,   4096,  4, 1, 128,   128,  12,  3,  128,  2,  4, 128,  16, .tied = false},
    {HYBRID_MOE, SYNTHETIC_OFF_LATTICE,  512,  4, 2,  64,   256,  16,  4,  128,  2,  4,  16, 128, .tied = false},
    /* The most experts, and the longest rows. */
    {GRANITE,    SYNTHETIC_CONVERTED,    128,  2, 1,  64,     0, 512, 16,   32, .tied = false},
    {GRANITE,    SYNTHETIC_PLAIN,        136,  2, 1,  64,     0, 257,  5,   24, .tied = false},
    {HYBRID_MOE, SYNTHETIC_CONVERTED,   8192,  2, 1,  64,    64,  16, 16,   64,  1,  1,  64,  64, .refused_by = SHADERS},
    {LLAMA,      SYNTHETIC_CONVERTED,    192,  3, 1,  64,  4096, .tied = true},
    {LLAMA,      SYNTHETIC_CONVERTED,    192,  3, 1,  64,  4112, .tied = true},
    {LLAMA,      SYNTHETIC_PUBLISHED,    256, 32, 4, 256,  8192, .tied = false},
    {QWEN3,      SYNTHETIC_CONVERTED,    320, 40, 8, 256, 11008, .tied = false},
    {QWEN3,      SYNTHETIC_PLAIN,       2056,  4, 2, 128,  8200, .tied = true},
    {HYBRID,     SYNTHETIC_PLAIN,        264,  2, 1, 256,   520,   0,  0,    0, 16, 96, 128, 128, .tied = false},
    {HYBRID,     SYNTHETIC_CONVERTED,   2560, 24, 4, 256,  2304,   0,  0,    0, 16, 48, 128, 128, .tied = true},
    /* Qwen3-30B-A3B's layers, with fewer experts. */
    {QWEN3_MOE,  SYNTHETIC_CONVERTED,   2048, 32, 4, 128,  1024,  32,  8,  768, .tied = false},
    {QWEN3_MOE,  SYNTHETIC_PUBLISHED,   2048, 32, 4, 128,  1024,  32,  8,  768, .yarn = true},
    {HYBRID_MOE, SYNTHETIC_PUBLISHED,    768,  2, 1,  64,    64,   4,  2,  700,  1,  1,  64,  64, .tied = false},
    /* Qwen2.5-Coder-1.5B's layers; the MLPs of the 3B, 7B, 14B and 32B; and the last three's attention. */
    {QWEN2,      SYNTHETIC_CONVERTED,   1536, 12, 2, 128,  8960, .tied = true, .yarn = true},
    {QWEN2,      SYNTHETIC_CONVERTED,    128,  1, 1, 128, 11008, .tied = true},
    {QWEN2,      SYNTHETIC_CONVERTED,    128,  1, 1, 128, 18944, .tied = false},
    {QWEN2,      SYNTHETIC_CONVERTED,    128,  1, 1, 128, 13824, .tied = false},
    {QWEN2,      SYNTHETIC_CONVERTED,    128,  1, 1, 128, 27648, .tied = false},
    {QWEN2,      SYNTHETIC_PLAIN,       3584, 28, 4, 128,   512, .tied = false},
    {QWEN2,      SYNTHETIC_CONVERTED,   5120, 40, 8, 128,   512, .tied = false},
    /* Both sides of each limit. An MLP's width, where Metal changes kernel and where it ends: */
    {LLAMA,      SYNTHETIC_PLAIN,         64,  1, 1,  64, 16384, .tied = false},
    {LLAMA,      SYNTHETIC_CONVERTED,     64,  1, 1,  64, 16448, .tied = false},
    {LLAMA,      SYNTHETIC_CONVERTED,     64,  1, 1,  64, 32704, .tied = false},
    {LLAMA,      SYNTHETIC_PLAIN,         64,  1, 1,  64, 32768, .tied = false},
    {LLAMA,      SYNTHETIC_PLAIN,         64,  1, 1,  64, 32776, .refused_by = SHADERS},
    /* A rotation: three of 8,192, and one of 16,384. */
    {LLAMA,      SYNTHETIC_CONVERTED,     64,  1, 1,  64, 24576, .tied = false},
    {LLAMA,      SYNTHETIC_CONVERTED,     64,  1, 1,  64, 16384, .refused_by = CUDA | SHADERS},
    /* Experts of 1.5 bits. */
    {GRANITE,    SYNTHETIC_PUBLISHED,     64,  1, 1,  64,     0,   2,  1, 8192, .tied = false},
    {GRANITE,    SYNTHETIC_PUBLISHED,     64,  1, 1,  64,     0,   2,  1, 8448, .refused_by = SHADERS},
    /* Queries with their gates. */
    {HYBRID,     SYNTHETIC_CONVERTED,     64, 63, 9, 128,    64,   0,  0,    0,  1,  1, 128, 128, .tied = false},
    {HYBRID,     SYNTHETIC_CONVERTED,     64, 65, 5, 128,    64,   0,  0,    0,  1,  1, 128, 128, .refused_by = SHADERS},
    /* The hidden size. */
    {LLAMA,      SYNTHETIC_CONVERTED,  16128,  1, 1,  64,    64, .refused_by = CUDA},
    {LLAMA,      SYNTHETIC_PLAIN,      16392,  1, 1,  64,    64, .refused_by = CUDA | SHADERS},
};
/* clang-format on */

/* The rows of a span, and the spans of a step, on both sides of every change of kernel or tile. */
static const int brief_counts[] = {1, 2, 1, 5, 9, 33};
static const int usual_counts[] = {1, 2, 3, 4, 5, 8, 9, 16, 17, 1, 33, 65};
static const int long_counts[] = {1,  2, 3,  4,  5,  6,  7,  8,  9,   1,   12,  13,  16,  17, 24,  25,  32,
                                  33, 1, 48, 49, 64, 65, 80, 81, 128, 129, 255, 256, 257, 1,  384, 385, 513};

#define ONE_OF(seed, ...)                                                                                    \
    ((const int[]){__VA_ARGS__}[random_below(seed, COUNT_OF(((const int[]){__VA_ARGS__})))])

static shape draw_shape(uint64_t seed, int max_width) {
    shape s = {.family = random_below(&seed, HYBRID_MOE + 1),
               .format = random_below(&seed, SYNTHETIC_PLAIN + 1)};
    const int unit = ONE_OF(&seed, 8, 64, 128);
    s.hidden = unit * (1 + random_below(&seed, max_width / unit));
    s.hidden = MAX(s.hidden, 64);
    s.kv_heads = 1 + random_below(&seed, 3);
    s.heads = s.kv_heads * ONE_OF(&seed, 1, 2, 3, 4, 8);
    s.head_dim = 16 << random_below(&seed, max_width > 256 ? 5 : 3);
    s.mlp_width = 32 + random_below(&seed, 2 * max_width);
    s.experts = 2 + random_below(&seed, max_width / 16);
    s.active = 1 + random_below(&seed, MIN(s.experts, MAX_ACTIVE_EXPERTS));
    s.expert_width = 32 + random_below(&seed, max_width / 4);
    s.key_heads = 1 + random_below(&seed, 3);
    s.value_heads = s.key_heads * (1 + random_below(&seed, 3));
    s.key_dim = 16 << random_below(&seed, 4);
    s.value_dim = 16 << random_below(&seed, 4);
    s.tied = random_below(&seed, 2);
    return s;
}

/* Two layers, of which a hybrid's first is DeltaNet, and qwen3_moe's dense. A family ignores the keys that it
 * does not have. */
static checkpoint *make_model(const shape *s) {
    static const char *const names[FAMILIES] = {"llama",       "qwen3",     "granitemoe", "qwen3_5",
                                                "qwen3_5_moe", "qwen3_moe", "qwen2"};
    char config[1280];
    snprintf(config, sizeof config,
             "{\"model_type\": \"%s\", \"hidden_size\": %d, \"num_attention_heads\": %d, "
             "\"num_key_value_heads\": %d,"
             " \"head_dim\": %d, \"intermediate_size\": %d, \"shared_expert_intermediate_size\": %d,"
             " \"num_experts\": %d, \"num_local_experts\": %d, \"num_experts_per_tok\": %d, "
             "\"moe_intermediate_size\": %d,"
             " \"linear_num_key_heads\": %d, \"linear_num_value_heads\": %d, \"linear_key_head_dim\": %d,"
             " \"linear_value_head_dim\": %d, \"tie_word_embeddings\": %s, \"vocab_size\": %d,"
             " \"num_hidden_layers\": 2, \"full_attention_interval\": 2, \"embedding_multiplier\": 1.5,"
             " \"residual_multiplier\": 0.7, \"attention_multiplier\": 0.1, \"logits_scaling\": 3, "
             "\"norm_topk_prob\": true, \"mlp_only_layers\": [%s]%s}",
             names[s->family], s->hidden, s->heads, s->kv_heads, s->head_dim,
             s->family == GRANITE ? s->expert_width : s->mlp_width, s->mlp_width, s->experts, s->experts,
             s->active, s->expert_width, s->key_heads, s->value_heads, s->key_dim, s->value_dim,
             s->tied ? "true" : "false", VOCAB, s->family == QWEN3_MOE ? "0" : "",
             s->yarn ? ", \"rope_scaling\": {\"rope_type\": \"yarn\", \"factor\": 4, "
                       "\"original_max_position_embeddings\": 1024}"
                     : "");
    print_message("%s in format %d, hidden %d, %d heads of %d over %d, MLP %d, %d of %d experts of %d, "
                  "DeltaNet %d x %d, %d x %d\n",
                  names[s->family], s->format, s->hidden, s->heads, s->head_dim, s->kv_heads, s->mlp_width,
                  s->active, s->experts, s->expert_width, s->key_heads, s->key_dim, s->value_heads,
                  s->value_dim);
    return synthesize(config, s->format);
}

typedef struct sweep {
    backend *b;
    const int *counts;
    int count_total;
    int length;                /* of the text: the sum of the counts */
    int32_t *tokens;           /* [length] */
    int32_t *pages;            /* of sequence 0 */
    bool *probed;              /* [length]: the first rows, and each chunk's first and last */
    float (*prefilled)[VOCAB]; /* [length], at those */
} sweep;

static void expect_same_bits(const sweep *s, int position, const float *got, const char *kind, int count) {
    if (same_bits(got, s->prefilled[position], sizeof *s->prefilled)) return;
    fail_msg("position %d differs from prefill by %.2g in %s of %d", position,
             relative_error(got, s->prefilled[position], VOCAB), kind, count);
}

/* Runs a span of sequence 0. Its probes are kept if `kind` is NULL, and else compared. */
static void run_span(const sweep *s, int first, int rows, bool verify, const char *kind) {
    step_output outputs[MAX_OUTPUTS];
    sample_result results[MAX_OUTPUTS];
    const step_span span = {.rows = rows, .position = first, .verify = verify, .block_table = s->pages};
    step one = {
        .tokens = s->tokens + first, .spans = &span, .outputs = outputs, .rows = rows, .span_count = 1};
    for (int row = 0; row < rows; row++) {
        if (!s->probed[first + row]) continue;
        outputs[one.output_count] = GREEDY_OUTPUT;
        outputs[one.output_count++].row = row;
    }
    MUST(decoder_step(s->b, &one, results, &err));
    for (int i = 0; i < one.output_count; i++) {
        const int position = first + outputs[i].row;
        float logits[VOCAB];
        MUST(s->b->ops->read_logits(s->b, i, kind ? logits : s->prefilled[position], &err));
        if (kind) expect_same_bits(s, position, logits, kind, rows);
    }
}

static void check_chunks(const sweep *s) {
    for (int i = 0, first = 0; i < s->count_total; first += s->counts[i++]) {
        for (int done = 0; done < s->counts[i]; done += s->b->max_rows)
            run_span(s, first + done, MIN(s->counts[i] - done, s->b->max_rows), false, "a chunk");
    }
}

/* Each verification accepts some of its rows, and the next goes on from there. */
static void check_verification(const sweep *s) {
    for (int first = 0, rows = MAX_VERIFY_SPAN; first < JUDGED_ROWS; rows = MAX(rows / 2, 2)) {
        const int accepted = rows / 2 + 1;
        run_span(s, first, rows, true, "a verification");
        MUST(s->b->ops->commit(s->b, &accepted, &err));
        first += accepted;
    }
}

/* Sequence i has state i and page i. It is prefilled to a depth of its own, and then all decode a token. */
static void check_batch(const sweep *s, int size) {
    step_span spans[MAX_OUTPUTS];
    int32_t ids[MAX_OUTPUTS], tokens[MAX_OUTPUTS];
    float again[MAX_OUTPUTS][VOCAB];
    for (int i = 0; i < size; i++) {
        ids[i] = i;
        spans[i] = (step_span){
            .rows = (size + i * 7) % (size > 16 ? 3 : JUDGED_ROWS), .state = i, .block_table = &ids[i]};
        const step prompt = {.tokens = s->tokens, .spans = &spans[i], .rows = spans[i].rows, .span_count = 1};
        if (i >= 3 && size > 16) {
            for (block_kind kind = 0; kind < BLOCK_KINDS; kind++)
                MUST(s->b->ops->copy(s->b, kind, i, i % 3, &err));
        } else if (prompt.rows) {
            MUST(decoder_step(s->b, &prompt, NULL, &err));
        }
        spans[i].position = spans[i].rows;
        spans[i].rows = 1;
        tokens[i] = s->tokens[spans[i].position];
    }
    step_greedily(s->b, (step){.tokens = tokens, .spans = spans, .rows = size, .span_count = size}, NULL,
                  again[0]);
    for (int i = 0; i < size; i++) expect_same_bits(s, spans[i].position, again[i], "a batch", size);
}

static sweep plan_sweep(const subject *device, uint64_t seed) {
    sweep s = {.counts = device->is_long ? long_counts : device->is_brief ? brief_counts : usual_counts};
    s.count_total = device->is_long    ? COUNT_OF(long_counts)
                    : device->is_brief ? COUNT_OF(brief_counts)
                                       : COUNT_OF(usual_counts);
    for (int i = 0; i < s.count_total; i++) s.length += s.counts[i];
    s.tokens = allocate(s.length, sizeof *s.tokens);
    s.pages = allocate(s.length, sizeof *s.pages);
    s.probed = allocate(s.length, sizeof *s.probed);
    s.prefilled = allocate(s.length, sizeof *s.prefilled);
    for (int i = 0; i < s.length; i++) {
        s.tokens[i] = random_below(&seed, VOCAB);
        s.pages[i] = i;
        s.probed[i] = i < JUDGED_ROWS;
    }
    for (int i = 0, first = 0; i < s.count_total; first += s.counts[i++])
        s.probed[first] = s.probed[first + s.counts[i] - 1] = true;
    return s;
}

static void check_shape(const subject *device, const shape *sizes, uint64_t seed) {
    shape taken = *sizes;
    if (device->usual_shapes) taken.key_dim = taken.value_dim = 128;
    if (device->usual_shapes && taken.format == SYNTHETIC_OFF_LATTICE) taken.format = SYNTHETIC_PUBLISHED;
    checkpoint *model = make_model(&taken);
    const weights *w = checkpoint_weights(model);
    if (taken.refused_by & (device->usual_shapes ? SHADERS : subject_is(device, "cuda") ? CUDA : 0)) {
        backend *refused;
        assert_int_equal(backend_open(w, &(backend_options){.device = device->device}, &refused, NULL),
                         MACH_ERR_UNSUPPORTED);
        checkpoint_close(model);
        return;
    }
    sweep s = plan_sweep(device, seed);
    const int largest_batch = device->is_long ? MAX_OUTPUTS : device->is_brief ? 9 : 33;
    s.b = open_backend(
        device, w, (backend_options){.context = s.length, .max_outputs = MAX_OUTPUTS, .speculative = true});
    poison_blocks(s.b, BLOCK_PAGE, MAX(CEIL_DIV(s.length, PAGE_TOKENS), largest_batch));
    poison_blocks(s.b, BLOCK_STATE, largest_batch);
    for (int first = 0; first < s.length; first += s.b->max_rows)
        run_span(&s, first, MIN(s.b->max_rows, s.length - first), false, NULL);

    const comparison start = {.weights = w,
                              .options = {.context = JUDGED_ROWS, .max_outputs = JUDGED_ROWS},
                              .run = run_tokens,
                              .context = &(token_run){s.tokens, JUDGED_ROWS},
                              .rows = JUDGED_ROWS,
                              .stride = 1,
                              .got = s.prefilled[0],
                              .tolerance = tolerance_for(device, w),
                              .rounding = sublayer_tolerance(device, w) / 4};
    const verdict v = judge(&start);
    print_message("    worst error %.2g, after %d near-ties\n", v.worst_error, v.near_ties);
    assert_true(v.worst_error <= start.tolerance);

    print_digest(s.prefilled, s.length * sizeof *s.prefilled);
    check_chunks(&s);
    check_verification(&s);
    for (int i = 1; i < s.count_total; i++)
        if (s.counts[i] > 1 && s.counts[i] <= largest_batch) check_batch(&s, s.counts[i]);
    s.b->ops->close(s.b);
    free(s.prefilled);
    free(s.probed);
    free(s.pages);
    free(s.tokens);
    checkpoint_close(model);
}

static void shapes_at_the_thresholds_agree(void **state) {
    const subject *s = subject_of(state);
    const int count = s->is_long ? COUNT_OF(long_shapes) : COUNT_OF(brief_shapes);
    for (int i = s->shard; i < count; i += s->shards)
        check_shape(s, &(s->is_long ? long_shapes : brief_shapes)[i], (uint64_t)i << 32);
}

static void random_shapes_agree(void **state) {
    const subject *s = subject_of(state);
    for (int i = s->shard; i < (s->is_long ? 48 : s->is_brief ? 2 : 8); i += s->shards) {
        const shape drawn = draw_shape((uint64_t)(i + 1) << 40, s->is_long ? 1024 : s->is_brief ? 128 : 256);
        check_shape(s, &drawn, (uint64_t)i << 32);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shapes_at_the_thresholds_agree),
        cmocka_unit_test(random_shapes_agree),
    };
    return harness_main(argc, argv, tests, COUNT_OF(tests));
}
