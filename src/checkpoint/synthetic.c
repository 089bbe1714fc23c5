/* The source of random weights. Any bits are a valid trellis, so they cost what the published pack costs. The
 * embedding dominates the residual stream, which keeps the routing close to uniform. */
#include "checkpoint/synthetic.h"

#include <math.h>
#include <stdio.h>

#include "base/platform.h"
#include "base/pool.h"
#include "checkpoint/assemble.h"
#include "checkpoint/codebook.h"
#include "checkpoint/pack_format.h"

enum { PUBLISHED_LAYERS = 40, PUBLISHED_EXPERTS = 256, PUBLISHED_ACTIVE = 8, PUBLISHED_VOCAB = 248320 };
enum { HEAD_RUNS = 8, RESERVED_IDS = 276 /* from the first added token to the end of the vocabulary */ };
enum { LARGEST_VOCAB = 1 << 20 /* whose exceptions an int32_t can index */, TASK_BYTES = 1 << 21 };

static const float residual_gain = 0.15F; /* scales what a sublayer adds to the stream */

/* Numbers `centre + spread * x`, where x is standard normal or uniform in (-1, 1). */
typedef struct distribution {
    enum { NORMAL, UNIFORM } shape;
    float centre, spread;
    bool random_sign;
} distribution;

typedef enum { FILL_BITS, FILL_F16, FILL_BF16 } fill_kind;

struct random_array {
    random_array *next;
    void *data;
    size_t bytes;
    fill_kind kind;
    distribution numbers;
    uint64_t seed;
};

typedef struct synthetic {
    tensor_reader base;
    random_array **arrays;
    synthetic_format format;
    uint64_t streams; /* handed out so far */
    const codebook *spine_book, *expert_book;
} synthetic;

static uint64_t next_seed(synthetic *s) {
    return random_word(1, s->streams++);
}

static float draw(const distribution *d, uint64_t seed, size_t index) {
    uint64_t word = random_word(seed, index);
    /* The sum of five 12-bit fields is normal enough, and far cheaper than a logarithm. */
    int sum = 0;
    for (int i = 0; i < 5; i++) sum += (int)(word >> (4 + 12 * i) & 0xFFF);
    float x = d->shape == UNIFORM ? 2 * random_unit(word) - 1 : ((float)sum - 5 * 2047.5F) / 2643.96F;
    uint32_t sign = (uint32_t)(d->random_sign & word) << 31;
    return float_from_bits(float_to_bits(d->centre + d->spread * x) ^ sign);
}

/* Up to TASK_BYTES of an array. */
typedef struct piece {
    const random_array *of;
    size_t start;
} piece;

static void piece_fill(void *pieces, int index, int thread) {
    (void)thread;
    const piece *p = (const piece *)pieces + index;
    const random_array a = *p->of;
    const size_t start = p->start, end = MIN(a.bytes, start + TASK_BYTES);
    if (a.kind == FILL_BITS) {
        for (size_t i = start / 8; i < end / 8; i++) ((uint64_t *)a.data)[i] = random_word(a.seed, i);
        return;
    }
    for (size_t i = start / 2; i < end / 2; i++) {
        float x = draw(&a.numbers, a.seed, i);
        ((uint16_t *)a.data)[i] = a.kind == FILL_F16 ? f16_from_float(x) : bf16_from_float(x);
    }
}

/* Reserves an array. It is filled only once the whole model is known to fit. */
static void *plan_array(synthetic *s, size_t bytes, fill_kind kind, distribution numbers) {
    random_array *a = allocate(s->base.memory, 1, sizeof *a, s->base.fault);
    if (!a) return NULL;
    *a = (random_array){*s->arrays, platform_reserve(bytes), bytes, kind, numbers, next_seed(s)};
    if (a->data)
        *s->arrays = a;
    else
        FAULT(s->base.fault, MACH_ERR_MEMORY, "no memory for the synthetic model; close other programs");
    return a->data;
}

static void *random_bits(synthetic *s, size_t bytes) {
    return plan_array(s, bytes, FILL_BITS, (distribution){0});
}

static f16 *random_halves(synthetic *s, size_t count, distribution numbers) {
    return plan_array(s, count * sizeof(f16), FILL_F16, numbers);
}

static void fill_arrays(const random_array *arrays, arena *memory, mach_err *fault) {
    size_t needed = 0, count = 0, available = platform_memory_available();
    for (const random_array *a = arrays; a; a = a->next) {
        needed += a->bytes;
        count += CEIL_DIV(a->bytes, TASK_BYTES);
    }
    if (needed > available)
        FAULT(fault, MACH_ERR_MEMORY,
              "the synthetic model needs %.1f GB of memory, but %.1f GB is free; close other programs, or "
              "time a smaller model",
              (double)needed / 1e9, (double)available / 1e9);
    piece *pieces = allocate(memory, count, sizeof *pieces, fault), *next = pieces;
    pool *workers = NULL;
    if (!pieces || pool_open(platform_cores(), &workers, fault) != MACH_OK) return;
    for (const random_array *a = arrays; a; a = a->next)
        for (size_t start = 0; start < a->bytes; start += TASK_BYTES) *next++ = (piece){a, start};
    pool_run(workers, (int)count, piece_fill, pieces);
    pool_close(workers);
}

static const codebook *make_codebook(synthetic *s, const trellis_code *code, float spread, float low,
                                     float high) {
    size_t count = (size_t)code->entries * (size_t)code->width;
    float *values = allocate(s->base.memory, count, sizeof *values, s->base.fault);
    if (!values) return NULL;
    uint64_t seed = next_seed(s);
    for (size_t i = 0; i < count; i++) {
        float z = draw(&(distribution){NORMAL, .spread = spread}, seed, i);
        if (s->format != SYNTHETIC_OFF_LATTICE) z = rintf(z);
        values[i] = fminf(fmaxf(z, low), high) / spread;
    }
    values[0] = low / spread; /* so that kernels meet both ends of the range */
    values[1] = high / spread;
    return codebook_make(code, values, s->base.memory, s->base.fault);
}

static float *make_floats(tensor_reader *base, const char *name, int planes, int rows, int cols) {
    static const struct {
        const char *part;
        distribution numbers;
    } kinds[] = {
        {".bias", {NORMAL, -1, 0.5F, false}},
        {"A_log", {UNIFORM, -1.5F, 1.5F, false}},
        {"dt_bias", {UNIFORM, -1.5F, 1.5F, false}},
        {"conv1d", {NORMAL, 0, 0.5F, false}},
        {"linear_attn.norm", {NORMAL, 1, 0.2F, false}},
        {"self_attn.", {NORMAL, 0.4F, 0.2F, false}},
        {"", {NORMAL, 0, 0.2F, false}},
    };
    size_t kind = 0, count = (size_t)planes * (size_t)rows * (size_t)cols;
    while (!strstr(name, kinds[kind].part)) kind++;
    distribution numbers = kinds[kind].numbers;
    if (!base->plan->centred_norm) numbers.centre += 1; /* a draft's are norms, or convolutions' kernels */
    float *values = allocate(base->memory, count, sizeof *values, base->fault);
    uint64_t seed = next_seed((synthetic *)base);
    for (size_t i = 0; values && i < count; i++) values[i] = draw(&numbers, seed, i);
    return values;
}

static matrix make_normal(synthetic *s, int rows, int cols, float deviation) {
    const void *data = plan_array(s, (size_t)rows * (size_t)cols * sizeof(bf16), FILL_BF16,
                                  (distribution){NORMAL, .spread = deviation});
    return (matrix){MATRIX_PLAIN, rows, cols, .plain = {data, FLOAT_BF16}};
}

static matrix make_plain(tensor_reader *base, const char *name, int rows, int cols) {
    bool router = strstr(name, "mlp.gate.") || strstr(name, ".router.");
    return make_normal((synthetic *)base, rows, cols, (router ? 2.0F : 1.0F) / sqrtf((float)cols));
}

/* A matrix whose outputs are `gain` times as large as its inputs, plain or in the spine's code. */
static matrix make_matrix(synthetic *s, int rows, int cols, float gain) {
    float scale = gain / sqrtf((float)cols);
    if (s->format == SYNTHETIC_PLAIN) return make_normal(s, rows, cols, scale);
    bool blocks = s->format == SYNTHETIC_CONVERTED;
    const distribution signs = {UNIFORM, .centre = 1, .spread = blocks ? 0.3F : 0, .random_sign = true};
    trellis_matrix w = {s->spine_book, pack_padded(rows, blocks), pack_padded(cols, blocks), .scale = scale};
    w.tiles = random_bits(s, (size_t)w.m * (size_t)w.n / TILE_WEIGHTS * SPINE_WORDS * sizeof(uint16_t));
    w.su = random_halves(s, (size_t)w.n, signs);
    w.sv = random_halves(s, (size_t)w.m, signs);
    return (matrix){MATRIX_TRELLIS, rows, cols, .trellis = w};
}

static matrix make_projection(tensor_reader *base, const char *name, int rows, int cols) {
    bool output = strstr(name, ".o_proj") || strstr(name, ".out_proj") || strstr(name, ".down_proj");
    return make_matrix((synthetic *)base, rows, cols, output ? residual_gain : 1);
}

/* One projection of every expert in the 1.5-bit code, laid end to end. Returns the first. */
static matrix make_expert_stack(synthetic *s, int rows, int cols, float gain) {
    trellis_matrix w = {s->expert_book, pack_expert_padded(rows, true), pack_expert_padded(cols, true),
                        .scale = 1};
    size_t count = (size_t)s->base.plan->config.experts, m = (size_t)w.m, n = (size_t)w.n;
    float scale = gain / sqrtf((float)cols);
    w.tiles = random_bits(s, count * m * n / TILE_WEIGHTS * EXPERT_WORDS * sizeof(uint16_t));
    w.su = random_halves(s, count * n, (distribution){NORMAL, 1, 0.15F, true});
    w.sv = random_halves(s, count * m, (distribution){NORMAL, scale, 0.15F * scale, true});
    w.gamma = random_halves(s, count * (m + n) / TILE, (distribution){UNIFORM, 1, 0.4F, false});
    return (matrix){MATRIX_TRELLIS, rows, cols, .trellis = w};
}

static matrix next_expert(matrix previous) {
    trellis_matrix *w = &previous.trellis;
    w->tiles += (size_t)w->m * (size_t)w->n / TILE_WEIGHTS * EXPERT_WORDS;
    w->su += w->n;
    w->sv += w->m;
    w->gamma += (w->m + w->n) / TILE;
    return previous;
}

static void make_experts(tensor_reader *base, int layer, mlp_weights *out) {
    (void)layer;
    synthetic *s = (synthetic *)base;
    int width = base->plan->expert_width, hidden = base->plan->config.hidden;
    bool stacked = s->format == SYNTHETIC_PUBLISHED || s->format == SYNTHETIC_OFF_LATTICE;
    matrix (*make)(synthetic *, int, int, float) = stacked ? make_expert_stack : make_matrix;
    for (int e = 0; e < base->plan->config.experts && !failed(base->fault); e++) {
        bool follows = stacked && e > 0;
        out[e].gate = follows ? next_expert(out[e - 1].gate) : make(s, width, hidden, 1);
        out[e].up = follows ? next_expert(out[e - 1].up) : make(s, width, hidden, 1);
        out[e].down = follows ? next_expert(out[e - 1].down) : make(s, hidden, width, 2 * residual_gain);
    }
}

static matrix make_embedding(synthetic *s, int rows, int cols) {
    size_t cells = (size_t)rows * (size_t)cols;
    int4_matrix w = {.exception_count = rows / 2};
    w.codes = random_bits(s, cells / 2);
    w.low = random_halves(s, cells / QUANT_GROUP, (distribution){UNIFORM, -1.65F, 0.35F, false});
    w.high = random_halves(s, cells / QUANT_GROUP, (distribution){UNIFORM, 1.65F, 0.35F, false});
    w.exception_value = plan_array(s, (size_t)w.exception_count * sizeof(bf16), FILL_BF16,
                                   (distribution){NORMAL, .spread = 2});

    int32_t *index = allocate(s->base.memory, (size_t)w.exception_count, sizeof *index, s->base.fault);
    uint64_t seed = next_seed(s), pair = 2 * (uint64_t)cols; /* one exception in each pair of rows */
    for (uint64_t i = 0; index && i < (uint64_t)w.exception_count; i++)
        index[i] = (int32_t)(i * pair + random_word(seed, i) % pair);
    w.exception_index = index;
    return (matrix){MATRIX_INT4, rows, cols, .int4 = w};
}

static matrix make_head(synthetic *s, int rows, int cols) {
    float scale = 0.3F / sqrtf((float)cols);
    row_run *runs = allocate(s->base.memory, HEAD_RUNS, sizeof *runs, s->base.fault);
    for (int i = 0; runs && i < HEAD_RUNS; i++) {
        runs[i].first = rows * i / HEAD_RUNS;
        runs[i].rows = rows * (i + 1) / HEAD_RUNS - runs[i].first;
        size_t cells = (size_t)runs[i].rows * (size_t)cols;
        runs[i].codes = random_bits(s, cells / 8 * 5);
        runs[i].scales =
            random_halves(s, cells / QUANT_GROUP, (distribution){UNIFORM, scale, 0.3F * scale, false});
    }
    return (matrix){MATRIX_INT5, rows, cols, .coded = {.runs = runs, .run_count = HEAD_RUNS}};
}

static void make_vocabulary(tensor_reader *base, matrix *embedding, matrix *head) {
    const model_config *c = &base->plan->config;
    synthetic *s = (synthetic *)base;
    bool coded = s->format != SYNTHETIC_PLAIN && c->hidden % QUANT_GROUP == 0, tied = base->plan->tied;
    if (!tied)
        *embedding = coded ? make_embedding(s, c->vocab, c->hidden) : make_normal(s, c->vocab, c->hidden, 1);
    *head = coded ? make_head(s, c->vocab, c->hidden)
                  : make_normal(s, c->vocab, c->hidden, 2 / sqrtf((float)c->hidden));
    if (tied) *embedding = *head;
}

/* One object serves as config.json and generation_config.json. */
static void plan_model(const char *text, model_plan *plan, generation_defaults *defaults, mach_err *fault) {
    settings_file settings = {"the synthetic model", NULL};
    if (json_parse(text, strlen(text), &settings.root, fault) != MACH_OK) return;
    config_read(&settings, plan, fault);
    config_read_defaults(&settings, &settings, plan->config.vocab, defaults, fault);
    json_object_put(settings.root);
}

/* What the text omits is the architecture's default. */
static void plan_published(const synthetic_options *options, model_plan *plan, generation_defaults *defaults,
                           mach_err *fault) {
    int layers = options->layers ? options->layers : PUBLISHED_LAYERS;
    int experts = options->experts ? options->experts : PUBLISHED_EXPERTS;
    int vocab = options->vocab ? options->vocab : PUBLISHED_VOCAB;
    if (layers < 1 || layers > MAX_LAYERS || experts < 1 || experts > MAX_EXPERTS || vocab < HEAD_RUNS ||
        vocab > LARGEST_VOCAB) {
        FAULT(fault, MACH_ERR_ARGUMENT,
              "a synthetic model has 1 to %d layers, 1 to %d experts and %d to %d tokens", MAX_LAYERS,
              MAX_EXPERTS, HEAD_RUNS, LARGEST_VOCAB);
        return;
    }
    char text[512];
    snprintf(text, sizeof text,
             "{\"model_type\": \"qwen3_5_moe\", \"hidden_size\": 2048, \"num_attention_heads\": 16,"
             " \"max_position_embeddings\": 262144, \"rope_theta\": 1e7, \"num_hidden_layers\": %d,"
             " \"num_experts\": %d, \"num_experts_per_tok\": %d, \"vocab_size\": %d,"
             " \"top_k\": 20, \"top_p\": 0.95, \"eos_token_id\": [%d, %d]}",
             layers, experts, MIN(experts, PUBLISHED_ACTIVE), vocab, vocab - RESERVED_IDS + 2,
             vocab - RESERVED_IDS);
    plan_model(text, plan, defaults, fault);
}

void synthetic_make(const synthetic_options *options, arena *memory, random_array **arrays, weights *out,
                    generation_defaults *defaults, mach_err *fault) {
    model_plan plan = {0};
    if (options->config)
        plan_model(options->config, &plan, defaults, fault);
    else
        plan_published(options, &plan, defaults, fault);
    synthetic s = {
        .base = {&plan, memory, fault, make_floats, make_plain, make_projection, make_experts,
                 make_vocabulary},
        .arrays = arrays,
        .format = options->format,
    };
    s.spine_book = make_codebook(&s, &spine_code, 10.3F, -32, 31);
    s.expert_book = make_codebook(&s, &expert_code, 1.45F, -5, 4);
    weights_assemble(&s.base, out);
    fill_arrays(*arrays, memory, fault);
}

void synthetic_make_draft(const model_plan *plan, arena *memory, random_array **arrays, draft_weights *out,
                          mach_err *fault) {
    synthetic s = {.base = {plan, memory, fault, make_floats, make_plain, .projection = make_plain},
                   .arrays = arrays};
    draft_assemble(&s.base, out);
    fill_arrays(*arrays, memory, fault);
}

void synthetic_release(random_array *arrays) {
    for (; arrays; arrays = arrays->next) platform_release(arrays->data, arrays->bytes);
}
