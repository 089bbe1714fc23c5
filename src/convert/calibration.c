/* The residual stream of the whole text stays in memory, and one layer's weights are read at a time. The
 * Hessians for 4 bits come from the original model's stream. Tuning adds the pack's stream, which goes
 * through the coded experts; it takes the other matrices as they were, since their errors are far smaller.
 *
 * Mixers run on the CPU back end, and the rest in ffn.c. Every matmul is gemm_run's, so any device gives the
 * same bits. */
#include "convert/calibration.h"

#include <stdlib.h>

#include "base/file.h"
#include "convert/encoder/refit.h"
#include "convert/runner.h"

enum { MAX_CONSUMERS = 4, MAX_INPUTS = 4 + 2 * MAX_EXPERTS };
enum { MAX_SPANS = 17 }; /* in a step: a window of 512 tokens, and the short ones that are cut from it */

static const float HEAD_DAMPING = 0.03F;

/* An activation, and the matrices that it is the input of: Q, K and V share one Hessian. */
typedef struct shared_input {
    const matrix *consumers[MAX_CONSUMERS];
    const struct shared_input *prior; /* see hessian.h; or NULL */
    hessian hessian;
} shared_input;

/* The residual stream before a layer, in memory and in its file. The recipe (see staging.h) keeps another
 * conversion's file from being read. */
typedef struct residual {
    int64_t layer; /* that it is the input of */
    float rows[];  /* [tokens][hidden]; with tuning, the pack's follow */
} residual;

/* A mixer's matrices, which both streams go through. */
typedef struct mixer_weights {
    const matrix *w[MATRIX_ROLES]; /* NULL for the roles that it lacks */
    linear decoded[MATRIX_ROLES];
} mixer_weights;

struct calibration {
    weights model; /* paged */
    const corpus *text;
    const char *residual_file;
    const encoder *encoder;
    encoder *workers; /* NULL without tuning */
    runner run;
    residual *residual;
    size_t residual_bytes;

    int measured; /* the layer that `inputs` describe, or -1 */
    shared_input inputs[MAX_INPUTS];
    int input_count;
    mixer_weights mixer;
    bool recording; /* the running stream's inputs go to the Hessians */
    tuned_expert experts[MAX_EXPERTS];
    refit head; /* its inputs, and with tuning a map from those to the original's */
    arena memory;
};

typedef struct input_list {
    shared_input *items;
    int count;
    bool tunes;                 /* and so has no use for the routed experts' inputs */
    matrix_site last;           /* the matrix that was listed last ... */
    shared_input *sharing;      /* ... and the input that the next may share */
    int consumers;              /* that it has */
    const shared_input *router; /* which reads every token, and so is the prior of the routed experts */
} input_list;

/* Matrices that read a sublayer's normalised input share one Hessian, but each expert has its own. */
static void list_input(void *context, const matrix_site *site) {
    input_list *l = context;
    const role_info *role = &role_table[site->role];
    if (role->routed && l->tunes) return;
    if (role->is_output) {
        l->items[l->count++] = (shared_input){.consumers = {site->w}};
        return;
    }
    if (site->sublayer != l->last.sublayer || site->expert != l->last.expert) {
        l->sharing = &l->items[l->count++];
        *l->sharing = (shared_input){.prior = site->expert >= 0 ? l->router : NULL};
        l->consumers = 0;
    }
    l->sharing->consumers[l->consumers++] = site->w;
    if (site->role == ROLE_ROUTER) l->router = l->sharing;
    l->last = *site;
}

/* Returns their number. */
static int inputs_list(const weights *model, int layer, bool tunes, shared_input *out) {
    input_list list = {.items = out, .tunes = tunes};
    for_each_matrix(layer_mixer(model, layer), LAYER_SUBLAYERS, list_input, &list);
    return list.count;
}

static size_t residual_size(const weights *model, int tokens, bool tunes) {
    return sizeof(residual) + (tunes ? 2 : 1) * (size_t)tokens * (size_t)model->config.hidden * sizeof(float);
}

static void mixer_note(void *context, const matrix_site *site) {
    ((mixer_weights *)context)->w[site->role] = site->w;
}

static mixer_weights mixer_of(const weights *model, int layer) {
    mixer_weights m = {0};
    for_each_matrix(layer_mixer(model, layer), 1, mixer_note, &m);
    return m;
}

calibration_size calibration_needs(const weights *model, int tokens, bool tunes) {
    calibration_size size = {.residual = residual_size(model, tokens, tunes)};
    shared_input inputs[MAX_INPUTS];
    for (int layer = 0; layer < model->config.layers; layer++) {
        const sublayer *ffn = layer_ffn(model, layer);
        uint64_t bytes =
            ffn_bytes(&model->config, ffn, tokens) + (tunes ? tuning_bytes(&model->config, ffn, tokens) : 0);
        const mixer_weights m = mixer_of(model, layer);
        for (int role = 0; role < MATRIX_ROLES; role++)
            if (m.w[role]) bytes += (uint64_t)m.w[role]->cols * gemm_stride(m.w[role]->rows) * sizeof(float);
        for (int i = inputs_list(model, layer, tunes, inputs) - 1; i >= 0; i--)
            bytes += hessian_bytes(inputs[i].consumers[0]->cols);
        size.layer = MAX(size.layer, bytes);
    }
    return size;
}

static void residual_restore(calibration *c) {
    mapping file;
    if (file_map(c->residual_file, &file, NULL) != MACH_OK) return;
    if (file.size == c->residual_bytes) memcpy(c->residual, file.data, file.size);
    file_unmap(&file);
}

mach_status calibration_open(const weights *model, const corpus *text, const char *residual_file,
                             const encoder *e, encoder *workers, calibration **out, mach_err *err) {
    calibration *c = *out = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    c->model = weights_paged(model);
    c->model.config.deltanet_layers = MIN(model->config.deltanet_layers, 1); /* see mixer_run */
    c->text = text;
    c->residual_file = residual_file;
    c->encoder = e;
    c->workers = workers;
    c->measured = -1;
    c->residual_bytes = residual_size(model, text->count, workers != NULL);
    if (!(c->residual = calloc(1, c->residual_bytes))) return FAIL_MEMORY(err);
    residual_restore(c);
    const backend_options cpu = {.device = "cpu",
                                 .threads = pool_threads(e->threads),
                                 .context = text->window,
                                 .max_outputs = MAX_SPANS};
    return runner_open(&c->model, cpu, workers ? MAX_SPANS : 1, &c->run, err);
}

static void layer_forget(calibration *c) {
    for (int i = 0; i < c->model.config.experts; i++) arena_free(&c->experts[i].memory);
    arena_free(&c->memory);
    c->input_count = 0;
    c->measured = -1;
}

void calibration_close(calibration *c) {
    if (!c) return;
    runner_close(&c->run);
    layer_forget(c);
    free(c->residual);
    free(c);
}

/* The input that has `w` among its first `consumers` consumers, or -1. */
static int input_find(const calibration *c, const matrix *w, int consumers) {
    for (int i = 0; i < c->input_count; i++)
        for (int k = 0; k < consumers && c->inputs[i].consumers[k]; k++)
            if (c->inputs[i].consumers[k]->plain.data == w->plain.data) return i;
    return -1;
}

const hessian *calibration_hessian(const calibration *c, const matrix *w) {
    if (c && w->plain.data == c->model.head.plain.data) return &c->head.inputs;
    int found = c ? input_find(c, w, MAX_CONSUMERS) : -1;
    return found < 0 ? NULL : &c->inputs[found].hessian;
}

static void inputs_record(void *self, const matrix *w, float_rows x, int count) {
    calibration *c = self;
    const int found = c->recording ? input_find(c, w, 1) : -1;
    if (found >= 0) hessian_add(&c->inputs[found].hessian, c->encoder, x, NULL, count);
}

static void mixer_multiply(void *self, const matrix *w, float_rows x, int count, float_rows y) {
    calibration *c = self;
    int role = 0;
    while (!c->mixer.w[role] || c->mixer.w[role]->plain.data != w->plain.data) role++;
    inputs_record(c, w, x, count);
    linear_apply(&c->mixer.decoded[role], c->encoder, x, count, y);
}

typedef enum { ORIGINAL, PACK } stream;

static float_rows stream_rows(const calibration *c, stream which) {
    const size_t hidden = (size_t)c->model.config.hidden;
    return (float_rows){c->residual->rows + which * (size_t)c->text->count * hidden, hidden};
}

static mach_status interrupt_check(const calibration *c, mach_err *err) {
    return c->encoder->cancelled() ? FAIL(err, MACH_ERR_CANCELLED, INTERRUPTED) : MACH_OK;
}

static void token_embed(void *context, int token, int thread) {
    (void)thread;
    const calibration *c = context;
    const model_config *config = &c->model.config;
    float *row = row_at(stream_rows(c, ORIGINAL), token);
    matrix_row(&c->model.embedding, c->text->ids[token], row);
    for (int i = 0; i < config->hidden; i++) row[i] *= config->embedding_scale;
    if (c->workers) memcpy(row_at(stream_rows(c, PACK), token), row, (size_t)config->hidden * sizeof *row);
}

static bool mixer_load(calibration *c) {
    c->mixer = mixer_of(&c->model, (int)c->residual->layer);
    for (int role = 0; role < MATRIX_ROLES; role++) {
        const matrix *w = c->mixer.w[role];
        if (!w) continue;
        c->mixer.decoded[role] = linear_alloc(w->rows, w->cols, &c->memory);
        if (!linear_load(&c->mixer.decoded[role], c->encoder->threads, w, 0)) return false;
    }
    return true;
}

/* The span from the token `at` to the end of its window, or as much of that as a step takes. */
static step_span span_from(const calibration *c, int at, int slot) {
    const window_place p = c->workers ? tuning_place(c->text, at) : corpus_place(c->text, at);
    return runner_span(&c->run, slot, p.position, MIN(p.length - p.position, c->run.b->max_rows));
}

/* Short windows share a step with the one that they are cut from, since a GPU's matmul is slow to start. */
static mach_status mixer_run(calibration *c, stream which, mach_err *err) {
    const corpus *text = c->text;
    backend *b = c->run.b;
    sublayer mixer = *layer_mixer(&c->model, (int)c->residual->layer);
    if (mixer.kind == SUBLAYER_DELTANET) mixer.cache_index = 0; /* so a slot holds one layer's state */
    for (int at = 0; at < text->count;) {
        TRY(interrupt_check(c, err));
        step_span spans[MAX_SPANS];
        step s = {.tokens = text->ids + at, .spans = spans};
        float *rows = row_at(stream_rows(c, which), at);
        do {
            const step_span span = span_from(c, at, s.span_count);
            spans[s.span_count++] = span;
            s.rows += span.rows;
            at += span.rows;
        } while (at < text->count && at % text->window && s.span_count < c->run.slots &&
                 s.rows + SHORT_WINDOW <= b->max_rows);
        b->ops->run_mixer(b, &s, &mixer, rows, &(matmul_hook){.multiply = mixer_multiply, .context = c});
    }
    return MACH_OK;
}

/* Takes a stream through the current layer. The pack's comes second, since the original's is its target. */
static mach_status stream_advance(calibration *c, stream which, mach_err *err) {
    TRY(mixer_run(c, which, err));
    ffn_pass f = {.config = &c->model.config,
                  .ffn = layer_ffn(&c->model, (int)c->residual->layer),
                  .encoder = c->encoder,
                  .tokens = c->text->count,
                  .residual = stream_rows(c, which),
                  .observer = {.observe = inputs_record, .context = c}};
    mach_status status = ffn_route(&f) && (which == PACK || ffn_run(&f, 0)) ? MACH_OK : FAIL_MEMORY(err);
    if (status == MACH_OK && which == PACK)
        status = tuning_run(&(tuning){.pass = &f,
                                      .text = c->text,
                                      .target = stream_rows(c, ORIGINAL),
                                      .prior = calibration_hessian(c, &f.ffn->moe.router),
                                      .workers = c->workers},
                            c->experts, err);
    arena_free(&f.memory);
    return status == MACH_OK ? interrupt_check(c, err) : status;
}

static bool hessians_begin(calibration *c) {
    c->input_count = inputs_list(&c->model, (int)c->residual->layer, c->workers != NULL, c->inputs);
    for (shared_input *s = c->inputs; s < c->inputs + c->input_count; s++)
        if (!hessian_init(&s->hessian, s->consumers[0]->cols, s->prior ? &s->prior->hessian : NULL,
                          &c->memory))
            return false;
    return true;
}

/* A layer that is not `wanted` needs no Hessians, but the pack's stream still needs its coded experts. */
static mach_status layer_run(calibration *c, bool wanted, mach_err *err) {
    c->recording = wanted || c->workers;
    if (!mixer_load(c) || (c->recording && !hessians_begin(c))) return FAIL_MEMORY(err);
    if (c->residual->layer == 0) pool_run(c->encoder->threads, c->text->count, token_embed, c);
    TRY(stream_advance(c, ORIGINAL, err));
    for (int i = 0; i < c->input_count; i++) hessian_finish(&c->inputs[i].hessian);
    c->recording = false;
    return c->workers ? stream_advance(c, PACK, err) : MACH_OK;
}

/* The Hessian of the head's inputs. With tuning, those are the pack's, and are fitted to the original's. */
static mach_status head_run(calibration *c, mach_err *err) {
    const model_config *config = &c->model.config;
    const int block = MIN(c->text->count, FFN_BLOCK);
    const float_rows x = gemm_alloc(block, config->hidden, &c->memory),
                     errors = gemm_alloc(block, config->hidden, &c->memory);
    if (!x.data || !errors.data || !refit_init(&c->head, config->hidden, config->hidden, &c->memory))
        return FAIL_MEMORY(err);
    for (int first = 0; first < c->text->count; first += block) {
        TRY(interrupt_check(c, err));
        const int count = MIN(block, c->text->count - first);
        for (int i = 0; i < count; i++) {
            float *input = row_at(x, i), *error = row_at(errors, i);
            rms_normalize(config, row_at(stream_rows(c, c->workers ? PACK : ORIGINAL), first + i),
                          c->model.final_norm, input);
            if (!c->workers) continue;
            rms_normalize(config, row_at(stream_rows(c, ORIGINAL), first + i), c->model.final_norm, error);
            for (int j = 0; j < config->hidden; j++) error[j] -= input[j];
        }
        if (c->workers)
            refit_add(&c->head, c->encoder, x, errors, NULL, count);
        else
            hessian_add(&c->head.inputs, c->encoder, x, NULL, count);
    }
    if (c->workers)
        return refit_solve(&c->head, c->encoder->threads, HEAD_DAMPING, 1, &c->memory) ? MACH_OK
                                                                                       : FAIL_MEMORY(err);
    hessian_finish(&c->head.inputs);
    return MACH_OK;
}

static mach_status next_run(calibration *c, bool wanted, mach_err *err) {
    layer_forget(c);
    TRY(c->residual->layer < c->model.config.layers ? layer_run(c, wanted, err) : head_run(c, err));
    c->residual->layer++;
    return MACH_OK;
}

mach_status calibration_measure(calibration *c, int layer, mach_err *err) {
    if (!c || c->measured == layer) return MACH_OK;
    if (c->residual->layer > layer || c->residual->layer < 0) c->residual->layer = 0;
    while (c->residual->layer < layer) TRY(next_run(c, false, err));
    if (layer > 0) TRY(file_write(c->residual_file, c->residual, c->residual_bytes, err));
    TRY(next_run(c, true, err));
    c->measured = layer;
    return MACH_OK;
}

bool calibration_fit_head(const calibration *c, const matrix *rows, arena *memory, matrix *out) {
    *out = *rows;
    return !c || !c->workers || refit_fold(&c->head, c->encoder->threads, rows, memory, out);
}

const tuned_expert *calibration_expert(const calibration *c, int expert) {
    return &c->experts[expert];
}
