/* Opening and closing the CPU back end: its workspace, its blocks and its table of operations. */
#include "backend/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/backend.h"
#include "backend/decoder.h"
#include "base/platform.h"

/* A step decodes each expert once, so prefill gains from many rows; but sequences that are decoding wait for
 * the step. */
enum { STEP_ROWS = 512, STEP_OUTPUTS = 16, VERIFY_ROWS = 4 * MAX_VERIFY_SPAN };

/* The largest needs of any matrix that a layer holds. */
typedef struct matmul_maxima {
    size_t stride; /* of its output */
    size_t cols;
    size_t input_bytes;     /* whatever the rows */
    size_t row_input_bytes; /* and for each of them */
    size_t scratch_bytes;
} matmul_maxima;

static void update_maxima(void *context, const matrix_site *site) {
    matmul_maxima *max = context;
    const matrix *w = site->w;
    max->stride = MAX(max->stride, matmul_output_stride(w));
    max->cols = MAX(max->cols, (size_t)w->cols);
    max->input_bytes = MAX(max->input_bytes, matmul_input_bytes(w, 0));
    max->row_input_bytes = MAX(max->row_input_bytes, matmul_input_bytes(w, 1) - matmul_input_bytes(w, 0));
    max->scratch_bytes = MAX(max->scratch_bytes, matmul_scratch_bytes(w));
}

static void add_lattice(void *tables, const matrix_site *site) {
    if (site->w->format == MATRIX_TRELLIS) lattice_tables_add(tables, site->w->trellis.book);
}

static float_rows alloc_rows(device_arena *a, size_t rows, size_t cols) {
    size_t stride = ROUND_UP(cols, LANES) + LANES;
    return (float_rows){device_arena_alloc(a, rows * stride, sizeof(float)), stride};
}

/* `stride` has room for any of a layer's outputs. */
static void lay_out_draft(cpu *c, size_t stride) {
    const draft_weights *draft = c->base.draft;
    const size_t rows = c->base.max_rows, drafted = c->base.max_verify_rows;
    device_arena *a = &c->workspace;
    c->aux_hidden = alloc_rows(a, rows, draft->aux_proj.cols);
    c->draft_slots = device_arena_alloc(a, rows, sizeof *c->draft_slots);
    c->ring_pages = (char **)device_arena_alloc(a, drafted * c->draft_kv.ring_pages, sizeof *c->ring_pages);
    c->ring_table = device_arena_alloc(a, c->context_pages, sizeof *c->ring_table);
    for (int i = 0; c->ring_table && i < c->context_pages; i++) c->ring_table[i] = i % c->draft_kv.ring_pages;
    c->dynamic = alloc_rows(a, drafted, stride);
    c->gates = alloc_rows(a, drafted, draft->selector.projection.rows);
}

/* Run once to measure the workspace, and again to divide it. */
static void lay_out_workspace(cpu *c, void *memory) {
    const weights *w = c->base.weights;
    const draft_weights *draft = c->base.draft;
    const model_config *config = &w->config;
    size_t rows = c->base.max_rows, outputs = c->base.max_outputs, experts = (size_t)config->experts + 1;
    size_t routes = rows * (config->active_experts + 1);
    matmul_maxima max = {0};
    for_each_matrix(w->sublayers, w->sublayer_count, update_maxima, &max);
    if (draft) for_each_matrix(draft->decoder.sublayers, draft->decoder.sublayer_count, update_maxima, &max);
    c->workspace = device_arena_make(memory, 64);
    device_arena *a = &c->workspace;

    matmul_context *m = &c->matmul;
    lattice_tables *tables = device_arena_alloc(a, 1, sizeof *tables);
    if (tables) for_each_matrix(w->sublayers, w->sublayer_count, add_lattice, tables);
    m->tables = tables;
    size_t layer_inputs = MAX_PROJECTIONS * (experts * max.input_bytes + rows * max.row_input_bytes);
    if (draft) layer_inputs = MAX(layer_inputs, matmul_input_bytes(&draft->aux_proj, (int)rows));
    m->inputs = device_arena_alloc(a, 1, MAX(layer_inputs, matmul_input_bytes(&w->head, (int)outputs)));
    m->scratch_bytes = MAX(max.scratch_bytes, matmul_scratch_bytes(&w->head));
    if (draft) m->scratch_bytes = MAX(m->scratch_bytes, matmul_scratch_bytes(&draft->aux_proj));
    m->scratch_bytes = ROUND_UP(MAX(m->scratch_bytes, cpu_sample_scratch_bytes(c->vocab)), 64);
    m->scratch = device_arena_alloc(a, pool_threads(c->pool), m->scratch_bytes);

    c->span_first = device_arena_alloc(a, outputs, sizeof *c->span_first);
    c->groups = device_arena_alloc(a, rows, sizeof *c->groups);
    c->routes = device_arena_alloc(a, routes, sizeof *c->routes);
    c->sorted_rows = device_arena_alloc(a, routes, sizeof *c->sorted_rows);
    c->expert_matmuls = device_arena_alloc(a, 3 * experts, sizeof *c->expert_matmuls);
    c->logit_rows = device_arena_alloc(a, outputs, sizeof *c->logit_rows);
    c->output_logits = device_arena_alloc(a, outputs, sizeof *c->output_logits);
    c->results = device_arena_alloc(a, outputs, sizeof *c->results);
    c->verified = device_arena_alloc(a, outputs, sizeof *c->verified);

    c->rope_cos_sin =
        alloc_rows(a, rows, MAX(config->rotary_dim, draft ? draft->decoder.config.rotary_dim : 0));
    c->residual = alloc_rows(a, rows, config->hidden);
    c->normed = alloc_rows(a, rows, config->hidden);
    c->mixed = alloc_rows(a, rows, max.cols);
    for (int i = 0; i < MAX_PROJECTIONS; i++)
        c->projected[i] = device_arena_alloc(a, rows * max.stride, sizeof(float));
    c->logits = alloc_rows(a, outputs, config->vocab);
    c->replay_records = alloc_rows(a, (size_t)config->deltanet_layers * c->base.max_verify_rows,
                                   cpu_replay_record_floats(config));
    if (draft) lay_out_draft(c, max.stride);
}

static void cpu_close(backend *b) {
    cpu *c = cpu_of(b);
    for (int kind = 0; kind < BLOCK_KINDS; kind++) block_pool_close(&c->blocks[kind], platform_release);
    spine_expansion_close(&c->expansion, &c->matmul);
    platform_release(c->workspace.memory, c->workspace.used);
    pool_close(c->pool);
    free(c);
}

static mach_status alloc_slab(void *context, block_slab *slab, mach_err *err) {
    const cpu *c = context;
    size_t total = slab->bytes;
    for (int kind = 0; kind < BLOCK_KINDS; kind++) total += c->blocks[kind].count * c->base.block_bytes[kind];
    TRY(backend_check_blocks_fit(&c->base, total, err));
    slab->memory = platform_reserve(slab->bytes);
    return slab->memory ? MACH_OK : FAIL_MEMORY(err);
}

static mach_status cpu_reserve(backend *b, block_kind kind, int count, mach_err *err) {
    slab_allocator allocator = {.alloc = alloc_slab, .context = b};
    return block_pool_reserve(&cpu_of(b)->blocks[kind], count, b->block_bytes[kind], allocator, err);
}

static mach_status cpu_read(backend *b, block_kind kind, int32_t id, void *bytes, mach_err *err) {
    (void)err;
    cpu_flush_draft_kv(cpu_of(b));
    if (b->block_bytes[kind] > 0) memcpy(bytes, cpu_of(b)->blocks[kind].at[id], b->block_bytes[kind]);
    return MACH_OK;
}

static mach_status cpu_write(backend *b, block_kind kind, int32_t id, const void *bytes, mach_err *err) {
    (void)err;
    cpu_flush_draft_kv(cpu_of(b));
    if (b->block_bytes[kind] > 0) memmove(cpu_of(b)->blocks[kind].at[id], bytes, b->block_bytes[kind]);
    return MACH_OK;
}

static mach_status cpu_copy(backend *b, block_kind kind, int32_t to, int32_t from, mach_err *err) {
    if (b->block_bytes[kind] == 0) return MACH_OK;
    return cpu_write(b, kind, to, cpu_of(b)->blocks[kind].at[from], err);
}

static mach_status cpu_finish(backend *b, sample_result *results, mach_err *err) {
    (void)err;
    const cpu *c = cpu_of(b);
    for (int i = 0; i < c->step->output_count; i++) results[i] = c->results[i];
    return MACH_OK;
}

static mach_status cpu_read_logits(backend *b, int output, float *logits, mach_err *err) {
    (void)err;
    const cpu *c = cpu_of(b);
    memcpy(logits, row_at(c->logits, c->output_logits[output]), c->config->vocab * sizeof *logits);
    return MACH_OK;
}

static mach_status cpu_read_gates(backend *b, int outputs, float *gates, mach_err *err) {
    (void)err;
    const cpu *c = cpu_of(b);
    const size_t rank = b->draft->selector.projection.rows;
    for (int i = 0; i < outputs; i++)
        memcpy(gates + i * rank, row_at(c->gates, c->output_logits[i]), rank * sizeof *gates);
    return MACH_OK;
}

static size_t cpu_peak_memory(backend *b) {
    (void)b;
    return platform_memory_peak();
}

static void cpu_run(backend *b, const sublayer *s) {
    static void (*const run[SUBLAYER_KINDS])(cpu *, const sublayer *) = {[SUBLAYER_ATTENTION] = cpu_attention,
                                                                         [SUBLAYER_DELTANET] = cpu_deltanet,
                                                                         [SUBLAYER_MLP] = cpu_mlp,
                                                                         [SUBLAYER_MOE] = cpu_moe};
    cpu_of(b)->sublayer = s;
    run[s->kind](cpu_of(b), s);
}

static void cpu_run_mixer(backend *b, const step *s, const sublayer *mixer, float *residual,
                          const matmul_hook *hook) {
    _Static_assert(STEP_ROWS % TILE == 0 && LANES % TILE == 0, "the hook needs whole tiles");
    cpu *c = cpu_of(b);
    const float_rows own = c->residual;
    decoder_begin(b, s);
    c->residual = (float_rows){.data = residual, .stride = b->weights->config.hidden};
    c->matmul.hook = hook;
    cpu_run(b, mixer);
    c->matmul.hook = NULL;
    c->residual = own;
}

static void measure_expansion(cpu *c, spine_storage asked) {
    backend *b = &c->base;
    c->expansion = spine_expansion_measure(&c->matmul, b->weights);
    if (c->expansion.count == 0) return;
    c->spine = asked;
    size_t added = c->expansion.bytes - (b->weights->mapped ? c->expansion.coded_bytes : 0);
    *(asked == SPINE_CODED ? &b->expansion_bytes : &b->load_bytes) += added;
}

static mach_status cpu_load(backend *b, mach_err *err) {
    cpu *c = cpu_of(b);
    if (c->spine == SPINE_CODED) return MACH_OK;
    TRY(spine_expansion_open(&c->expansion, &c->matmul, b->weights, err));
    const float_rows y = {.data = c->projected[0]};
    if (c->spine == SPINE_FASTEST && !spine_expansion_pays(&c->expansion, &c->matmul, c->mixed, y)) {
        spine_expansion_close(&c->expansion, &c->matmul);
        return MACH_OK;
    }
    spine_expansion_fill(&c->expansion, &c->matmul);
    if (b->weights->mapped) spine_expansion_evict_code(&c->expansion);
    size_t length = strlen(b->description);
    snprintf(b->description + length, sizeof b->description - length, ", spine expanded to 6 bits");
    return MACH_OK;
}

static mach_status cpu_measure(backend *b, const backend_options *options, mach_err *err) {
    cpu *c = cpu_of(b);
    const weights *w = b->weights;
    cpu_select_decoder(c, w);
    c->vocab = options->vocab;
    TRY(pool_open(options->threads, &c->pool, err));
    c->matmul = (matmul_context){.kernels = c->kernels, .pool = c->pool};
    b->max_verify_rows = options->speculative ? VERIFY_ROWS : 0;
    b->max_rows = MAX(options->max_outputs + b->max_verify_rows, STEP_ROWS);
    b->max_outputs = MAX(options->max_outputs, STEP_OUTPUTS) + b->max_verify_rows;
    b->interruptible = true;
    b->block_bytes[BLOCK_STATE] = cpu_state_bytes(c->config);
    c->target_kv = kv_layout_make(w, cpu_kv_layer_bytes(w), options->context, b->block_bytes);
    if (b->draft)
        c->draft_kv = kv_layout_make(&b->draft->decoder, cpu_kv_layer_bytes(&b->draft->decoder),
                                     options->context, b->block_bytes);
    c->context_pages = CEIL_DIV(options->context + MAX_VERIFY_SPAN, PAGE_TOKENS);
    snprintf(b->description, sizeof b->description, "%s, %d thread%s", c->kernels->name, options->threads,
             options->threads == 1 ? "" : "s");

    lay_out_workspace(c, NULL);
    /* Mapped weights have yet to take their share of the available memory. Others already have. */
    b->load_bytes = c->workspace.used + w->mapped_bytes;
    if (b->draft) b->load_bytes += b->draft->decoder.mapped_bytes;
    void *memory = platform_reserve(c->workspace.used);
    if (!memory) return FAIL_MEMORY(err);
    lay_out_workspace(c, memory);
    measure_expansion(c, options->spine);
    return MACH_OK;
}

static const backend_ops cpu_ops = {
    .sublayer_formats =
        FORMAT_BIT(MATRIX_PLAIN) | FORMAT_BIT(MATRIX_FP8) | FORMAT_BIT(MATRIX_TRELLIS) | QUANTIZED_FORMATS,
    .head_formats = FORMAT_BIT(MATRIX_PLAIN) | FORMAT_BIT(MATRIX_INT5),
    .embedding_formats = ~FORMAT_BIT(MATRIX_TRELLIS), /* whatever matrix_row decodes */
    .measure = cpu_measure,
    .load = cpu_load,
    .close = cpu_close,
    .reserve = cpu_reserve,
    .copy = cpu_copy,
    .read = cpu_read,
    .write = cpu_write,
    .begin = cpu_begin,
    .embed = cpu_embed,
    .run = cpu_run,
    .save_aux_hidden = cpu_save_aux_hidden,
    .write_draft_kv = cpu_write_draft_kv,
    .logits = cpu_logits,
    .sample = cpu_sample,
    .finish = cpu_finish,
    .commit = cpu_commit,
    .read_logits = cpu_read_logits,
    .read_gates = cpu_read_gates,
    .run_mixer = cpu_run_mixer,
    .peak_memory = cpu_peak_memory,
    .open_tower = cpu_open_tower,
};

mach_status cpu_open(const backend_options *options, backend **out, mach_err *err) {
    const cpu_kernels *k;
    TRY(cpu_kernels_find(options->isa, &k, err));
    cpu *c = malloc(sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    *c = (cpu){.base.ops = &cpu_ops, .kernels = k};
    *out = &c->base;
    return MACH_OK;
}

/* The kernels alone decide the arithmetic: neither the processor's make nor the threads change a bit. */
mach_status cpu_probe(const device_query *query, device_info *out, mach_err *err) {
    const cpu_kernels *k;
    TRY(cpu_kernels_find(query->isa, &k, err));
    platform_processor(out->hardware, sizeof out->hardware);
    snprintf(out->driver, sizeof out->driver, "%s", k->name);
    snprintf(out->arithmetic_id, sizeof out->arithmetic_id, "%s", k->name);
    out->memory_free = platform_memory_available();
    out->shares_host_memory = true;
    return MACH_OK;
}
