/* Runs the sublayer over the whole text an expert at a time, in three passes:
 *
 *  1. Each expert's gate and up are coded, and give its activations.
 *  2. The plain down matrices add their outputs to the residual. What then parts it from the target is the
 *     error of the earlier layers, and of the first pass.
 *  3. Each down matrix is refitted to take some of that away, and is coded. The residual follows, so
 *     that later experts see what is left.
 *
 * A sample is weighed by what its error does to the residual: by its routing weight, over the residual's
 * size, and by SINK_WEIGHT if it begins a window. The shared expert stays plain, and runs in the second pass.
 */
#include "convert/tuning.h"

#include <float.h>

#include "convert/convert.h"
#include "convert/encoder/refit.h"

enum { IMPORTANCE_SAMPLES = 256 };
enum { CODED_BITS = 6 }; /* about what a coded weight holds, with the encoder's scratch beside it */

/* The experts of a round are refitted side by side, all to the same error. So each takes only a part of the
 * step that would suit it alone, which also keeps it from fitting the text's noise. */
enum { ROUNDS = 8 };
static const float REFIT_STEP = 0.5F, REFIT_DAMPING = 0.25F;

static const float SINK_WEIGHT = 2; /* of a window's first token, which all the others attend to */

/* Added to importances whose mean is 1, for the neurons that only another text excites. */
static const float IMPORTANCE_FLOOR = 0.1F;

typedef struct expert {
    const expert_routes *of;
    float *weights;         /* [of->count]: of its samples */
    float_rows activations; /* [of->count][width]: the inputs of `down` */
    linear change;          /* the coded down matrix, less the plain one */
    arena scratch;          /* of its current task, and for `change` */
    mach_status status;
    mach_err err;
} expert;

typedef struct tuner {
    tuning t;
    const ffn_pass *f;
    tuned_expert *out;
    int hidden;
    int width;
    expert *experts; /* [f->routed] */

    /* The current loop over experts. */
    mach_status (*task)(struct tuner *u, int index, encoder *worker);
    int first;
    arena memory;
} tuner;

window_place tuning_place(const corpus *text, int token) {
    const window_place whole = corpus_place(text, token);
    const int kept = whole.length - whole.length / 8 / SHORT_WINDOW * SHORT_WINDOW;
    if (whole.position < kept) return (window_place){.position = whole.position, .length = kept};
    return (window_place){.position = (whole.position - kept) % SHORT_WINDOW, .length = SHORT_WINDOW};
}

/* ---- Gate and up ---- */

/* Multiplies each slope by its column's power in `down`, and brings the mean to about 1. */
static void importance_finish(float *slopes, const float *powers, int count) {
    float mean = 0;
    for (int j = 0; j < count; j++) mean += (slopes[j] *= powers[j]) / (float)count;
    for (int j = 0; j < count; j++) slopes[j] = isnormal(mean) ? slopes[j] / mean + IMPORTANCE_FLOOR : 1;
}

/* What an error in each output of gate and up costs, as out[2][rows]: the mean square of the derivative of
 * the expert's output, over some of its routes. */
static bool importance_measure(const tuner *u, expert *e, const projector *p, float_rows out) {
    const mlp_weights *w = e->of->w;
    const int samples = MIN(e->of->count, IMPORTANCE_SAMPLES), spacing = e->of->count / MAX(samples, 1);
    float *powers = arena_alloc(&e->scratch, 2 * (size_t)u->width, sizeof(float));
    if (!powers || !projector_load(p, &w->gate, &w->up)) return false;
    projector_run(p, e->of->routes, samples, spacing);
    for (int i = 0; i < samples; i++) {
        const float weight = e->weights[(size_t)i * (size_t)spacing];
        for (int j = 0; j < u->width; j++) {
            const float gate = row_at(p->gate, i)[j], up = row_at(p->up, i)[j], s = sigmoid(gate);
            const float by_gate = weight * up * s * (1 + gate * (1 - s)), by_up = weight * gate * s;
            row_at(out, EXPERT_GATE)[j] += by_gate * by_gate;
            row_at(out, EXPERT_UP)[j] += by_up * by_up;
        }
    }
    float *row = powers + u->width;
    for (int i = 0; i < u->hidden; i++) {
        matrix_row(&w->down, i, row);
        for (int j = 0; j < u->width; j++) powers[j] += row[j] * row[j];
    }
    for (int k = EXPERT_GATE; k <= EXPERT_UP; k++) importance_finish(row_at(out, k), powers, u->width);
    return true;
}

/* Codes `w`, and replaces it by the result. */
static mach_status matrix_code(tuner *u, int index, int which, encoder *worker, sensitivity costs,
                               matrix *w) {
    tuned_expert *out = &u->out[index];
    expert *e = &u->experts[index];
    trellis_matrix *coded = &out->coded[which];
    const uint64_t seed =
        random_word((uint64_t)u->f->ffn->layer, (uint64_t)index * EXPERT_MATRICES + (uint64_t)which);
    TRY(trellis_encode(worker, FORM_EXPERT, w, costs, seed, &out->memory, coded, &e->err));
    *w = (matrix){MATRIX_TRELLIS, w->rows, w->cols, .trellis = *coded};
    return MACH_OK;
}

static mach_status gate_up_code(tuner *u, int index, encoder *worker, const projector *p, matrix w[2]) {
    expert *e = &u->experts[index];
    const float_rows importance = gemm_alloc(2, u->width, &e->scratch);
    hessian inputs;
    if (!importance.data || !importance_measure(u, e, p, importance) ||
        !hessian_init(&inputs, u->hidden, u->t.prior, &e->scratch))
        return FAIL_MEMORY(&e->err);
    for (int first = 0; first < e->of->count && !worker->cancelled(); first += FFN_BLOCK) {
        const int count = MIN(FFN_BLOCK, e->of->count - first);
        projector_gather(p, e->of->routes + first, count, 1);
        hessian_add(&inputs, worker, p->x, e->weights + first, count);
    }
    hessian_finish(&inputs);
    for (int k = EXPERT_GATE; k <= EXPERT_UP; k++)
        TRY(matrix_code(u, index, k, worker,
                        (sensitivity){.inputs = &inputs, .outputs = row_at(importance, k)}, &w[k]));
    return MACH_OK;
}

static float sample_weight(const tuner *u, const route *r) {
    const bool is_sink = tuning_place(u->t.text, r->token).position == 0;
    return r->weight / u->f->sizes[r->token] * (is_sink ? SINK_WEIGHT : 1);
}

static mach_status expert_activate(tuner *u, int index, encoder *worker) {
    expert *e = &u->experts[index];
    const expert_routes *of = e->of;
    for (int i = 0; i < of->count; i++) e->weights[i] = sample_weight(u, &of->routes[i]);
    matrix w[] = {[EXPERT_GATE] = of->w->gate, [EXPERT_UP] = of->w->up};
    projector p;
    if (!projector_init(&p, u->f, worker, u->width, of->count, &e->scratch)) return FAIL_MEMORY(&e->err);
    TRY(gate_up_code(u, index, worker, &p, w));
    if (!projector_load(&p, &w[EXPERT_GATE], &w[EXPERT_UP])) return FAIL_MEMORY(&e->err);
    for (int first = 0; first < of->count && !worker->cancelled(); first += FFN_BLOCK) {
        const int count = MIN(FFN_BLOCK, of->count - first);
        projector_run(&p, of->routes + first, count, 1);
        projector_activate(&p, count, submatrix(e->activations, first, 0));
    }
    arena_free(&e->scratch);
    return MACH_OK;
}

/* ---- Down ---- */

static bool plain_outputs_add(tuner *u) {
    const linear down = linear_alloc(u->hidden, u->width, &u->memory);
    for (const expert *e = u->experts; e < u->experts + u->f->routed && !u->f->encoder->cancelled(); e++) {
        if (!linear_load(&down, u->f->encoder->threads, &e->of->w->down, 0)) return false;
        ffn_add(u->f, e->of->routes, e->of->count, &down, e->activations);
    }
    return ffn_run(u->f, u->f->routed);
}

/* What the expert's output would have to gain, for the residual to meet the target. An error beyond the
 * residual's own size is cut to that, since an attention sink's can outweigh all the rest. */
static void output_error(const tuner *u, const route *r, float *out) {
    const float *target = row_at(u->t.target, r->token), *residual = row_at(u->f->residual, r->token);
    float squares[TILE] = {0}, sum = 0;
    for (int i = 0; i < u->hidden; i++) out[i] = target[i] - residual[i];
    for (int first = 0; first < u->hidden; first += TILE)
        for (int i = 0; i < TILE; i++) squares[i] += out[first + i] * out[first + i];
    for (int i = 0; i < TILE; i++) sum += squares[i];
    const float cut = fminf(1, u->f->sizes[r->token] / sqrtf(sum / (float)u->hidden));
    const float factor = cut / (fmaxf(r->weight, FLT_EPSILON) * u->f->ffn->residual_scale);
    for (int i = 0; i < u->hidden; i++) out[i] *= factor;
}

static bool down_refit(const tuner *u, expert *e, encoder *worker, refit *fit) {
    const int block = MIN(e->of->count + 1, FFN_BLOCK);
    const float_rows x = gemm_alloc(block, u->width, &e->scratch),
                     errors = gemm_alloc(block, u->hidden, &e->scratch);
    if (!x.data || !errors.data || !refit_init(fit, u->hidden, u->width, &e->scratch)) return false;
    for (int first = 0; first < e->of->count && !worker->cancelled(); first += block) {
        const int count = MIN(block, e->of->count - first);
        memcpy(x.data, row_at(e->activations, first), (size_t)count * x.stride * sizeof(float));
        for (int i = 0; i < count; i++) output_error(u, &e->of->routes[first + i], row_at(errors, i));
        refit_add(fit, worker, x, errors, e->weights + first, count);
    }
    return refit_solve(fit, worker->threads, REFIT_DAMPING, REFIT_STEP, &e->scratch);
}

static mach_status down_code(tuner *u, int index, encoder *worker) {
    expert *e = &u->experts[index];
    const matrix *plain = &e->of->w->down;
    refit fit;
    matrix w;
    if (!down_refit(u, e, worker, &fit) || !refit_apply(&fit, plain, &e->scratch, &w))
        return FAIL_MEMORY(&e->err);
    TRY(matrix_code(u, index, EXPERT_DOWN, worker, (sensitivity){.inputs = &fit.inputs}, &w));

    arena_free(&e->scratch);
    const linear added = linear_alloc(u->hidden, u->width, &e->scratch);
    e->change = linear_alloc(u->hidden, u->width, &e->scratch);
    if (!linear_load(&added, worker->threads, plain, 0) || !linear_load(&e->change, worker->threads, &w, 0))
        return FAIL_MEMORY(&e->err);
    for (size_t i = 0; i < (size_t)u->width * added.transposed.stride; i++)
        e->change.transposed.data[i] -= added.transposed.data[i];
    return MACH_OK;
}

/* ---- The passes ---- */

static void expert_task(void *context, int task, int thread) {
    tuner *u = context;
    encoder *worker = &u->t.workers[thread];
    if (!worker->cancelled()) u->experts[u->first + task].status = u->task(u, u->first + task, worker);
}

static mach_status experts_run(tuner *u, int first, int end, mach_err *err) {
    u->first = first;
    pool_run(u->f->encoder->threads, end - first, expert_task, u);
    if (u->t.workers->cancelled()) return FAIL(err, MACH_ERR_CANCELLED, INTERRUPTED);
    for (const expert *e = u->experts + first; e < u->experts + end; e++)
        if (e->status != MACH_OK) return FAIL(err, e->status, "%s", e->err.message);
    return MACH_OK;
}

/* The experts add to the residual one by one, so in the same order always. */
static mach_status rounds_run(tuner *u, mach_err *err) {
    const int size = CEIL_DIV(u->f->routed, ROUNDS);
    for (int first = 0; first < u->f->routed; first += size) {
        const int end = MIN(first + size, u->f->routed);
        TRY(experts_run(u, first, end, err));
        for (expert *e = u->experts + first; e < u->experts + end; e++) {
            ffn_add(u->f, e->of->routes, e->of->count, &e->change, e->activations);
            arena_free(&e->scratch);
        }
    }
    return MACH_OK;
}

static mach_status passes_run(tuner *u, mach_err *err) {
    if (!(u->experts = arena_alloc(&u->memory, (size_t)u->f->routed, sizeof *u->experts)))
        return FAIL_MEMORY(err);
    for (int i = 0; i < u->f->routed; i++) {
        const expert_routes *of = &u->f->experts[i];
        expert *e = &u->experts[i];
        *e = (expert){.of = of,
                      .weights = arena_alloc(&u->memory, (size_t)of->count + 1, sizeof(float)),
                      .activations = gemm_alloc(of->count + 1, u->width, &u->memory)};
        if (!e->weights || !e->activations.data) return FAIL_MEMORY(err);
    }
    u->task = expert_activate;
    TRY(experts_run(u, 0, u->f->routed, err));
    if (!plain_outputs_add(u)) return FAIL_MEMORY(err);
    u->task = down_code;
    return rounds_run(u, err);
}

uint64_t tuning_bytes(const model_config *config, const sublayer *ffn, int tokens) {
    const int width = ffn->moe.experts->gate.rows;
    const uint64_t count =
        (uint64_t)config->experts * EXPERT_MATRICES * (uint64_t)config->hidden * (uint64_t)width;
    return (uint64_t)tokens * (uint64_t)config->active_experts * gemm_stride(width) * sizeof(float) +
           count * CODED_BITS / 8;
}

mach_status tuning_run(const tuning *t, tuned_expert *out, mach_err *err) {
    const ffn_pass *f = t->pass;
    tuner u = {.t = *t, .f = f, .out = out, .hidden = f->config->hidden, .width = f->experts->w->gate.rows};
    const mach_status status = passes_run(&u, err);
    for (int i = 0; u.experts && i < f->routed; i++) arena_free(&u.experts[i].scratch);
    arena_free(&u.memory);
    return status;
}
