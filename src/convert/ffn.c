/* The loops over rows run on the pool, and the matmuls between them wherever gemm_run puts them. */
#include "convert/ffn.h"

#include "backend/sampling.h"

/* The expert that every token takes, or NULL. */
static const mlp_weights *shared_of(const sublayer *ffn) {
    if (ffn->kind == SUBLAYER_MLP) return &ffn->mlp;
    return has_shared_expert(&ffn->moe) ? &ffn->moe.shared : NULL;
}

uint64_t ffn_bytes(const model_config *config, const sublayer *ffn, int tokens) {
    const mlp_weights *shared = shared_of(ffn);
    const int width =
        MAX(shared ? shared->gate.rows : 0, ffn->kind == SUBLAYER_MOE ? ffn->moe.experts->gate.rows : 0);
    const uint64_t hidden = gemm_stride(config->hidden), block = (uint64_t)MIN(tokens, FFN_BLOCK);
    return (((uint64_t)tokens + 2 * block) * hidden + (3 * hidden + 2 * block) * gemm_stride(width)) *
           sizeof(float);
}

float rms_normalize(const model_config *config, const float *x, const float *norm, float *out) {
    float squares = 0;
    for (int i = 0; i < config->hidden; i++) squares += x[i] * x[i];
    const float rms = sqrtf(squares / (float)config->hidden + config->norm_eps);
    for (int i = 0; i < config->hidden; i++) out[i] = x[i] / rms * norm[i];
    return rms;
}

static void observe(const ffn_pass *f, const matrix *w, float_rows x, int count) {
    if (f->observer.observe) f->observer.observe(f->observer.context, w, x, count);
}

/* ---- Routing ---- */

typedef struct router {
    ffn_pass *f;
    int active;        /* routed experts of a token */
    int routes_each;   /* with the shared one */
    route *routes;     /* [tokens][routes_each] */
    int first;         /* token of the current block */
    float_rows logits; /* [FFN_BLOCK][expert_count] */
} router;

static void token_normalize(void *context, int token, int thread) {
    (void)thread;
    const ffn_pass *f = context;
    f->sizes[token] =
        rms_normalize(f->config, row_at(f->residual, token), f->ffn->norm, row_at(f->normed, token));
}

/* A softmax over the largest logits, and a sigmoid for the shared expert. */
static void token_route(void *context, int row, int thread) {
    (void)thread;
    const router *r = context;
    const int token = r->first + row, routed = r->f->routed;
    const float *logits = row_at(r->logits, row);
    route *out = r->routes + (size_t)token * (size_t)r->routes_each;
    uint64_t last = UINT64_MAX;
    float total = 0;
    for (int k = 0; k < r->active; k++) {
        uint64_t best = 0;
        for (int e = 0; e < routed; e++) {
            const uint64_t rank = sampling_rank(logits[e], e);
            if (rank < last) best = MAX(best, rank);
        }
        last = best;
        out[k] = (route){.token = token, .expert = sampling_rank_token(best)};
        total += out[k].weight = expf(logits[out[k].expert] - logits[out[0].expert]);
    }
    for (int k = 0; k < r->active; k++) out[k].weight /= total;
    if (r->routes_each > r->active)
        out[r->active] = (route){.token = token, .expert = routed, .weight = sigmoid(logits[routed])};
}

static bool routes_choose(router *r) {
    ffn_pass *f = r->f;
    const moe_weights *moe = &f->ffn->moe;
    pool *threads = f->encoder->threads;
    const linear gates = linear_alloc(f->expert_count, f->config->hidden, &f->memory);
    r->logits = gemm_alloc(FFN_BLOCK, f->expert_count, &f->memory);
    if (!r->logits.data || !linear_load(&gates, threads, &moe->router, 0) ||
        (has_shared_expert(moe) && !linear_load(&gates, threads, &moe->shared_gate, f->routed)))
        return false;
    for (r->first = 0; r->first < f->tokens && !f->encoder->cancelled(); r->first += FFN_BLOCK) {
        const int count = MIN(FFN_BLOCK, f->tokens - r->first);
        const float_rows x = submatrix(f->normed, r->first, 0);
        observe(f, &moe->router, x, count);
        linear_apply(&gates, f->encoder, x, count, r->logits);
        pool_run(threads, count, token_route, r);
    }
    return true;
}

static bool routes_sort(ffn_pass *f, const route *routes, size_t count) {
    for (const route *r = routes; r < routes + count; r++) f->experts[r->expert].count++;
    for (int i = 0; i < f->expert_count; i++) {
        expert_routes *e = &f->experts[i];
        *e = (expert_routes){.w = i < f->routed ? &f->ffn->moe.experts[i] : shared_of(f->ffn),
                             .routes = arena_alloc(&f->memory, (size_t)e->count + 1, sizeof *e->routes)};
        if (!e->routes) return false;
    }
    for (const route *r = routes; r < routes + count; r++) {
        expert_routes *e = &f->experts[r->expert];
        e->routes[e->count++] = *r;
    }
    return true;
}

bool ffn_route(ffn_pass *f) {
    const bool dense = f->ffn->kind == SUBLAYER_MLP, shared = shared_of(f->ffn) != NULL;
    router r = {.f = f, .active = dense ? 0 : f->config->active_experts};
    r.routes_each = r.active + shared;
    const size_t route_count = (size_t)f->tokens * (size_t)r.routes_each;
    r.routes = arena_alloc(&f->memory, route_count, sizeof *r.routes);
    f->routed = dense ? 0 : f->config->experts;
    f->expert_count = f->routed + shared;
    f->experts = arena_alloc(&f->memory, (size_t)f->expert_count, sizeof *f->experts);
    f->normed = gemm_alloc(f->tokens, f->config->hidden, &f->memory);
    f->sizes = arena_alloc(&f->memory, (size_t)f->tokens, sizeof *f->sizes);
    f->outputs = gemm_alloc(MIN(f->tokens, FFN_BLOCK), f->config->hidden, &f->memory);
    if (!r.routes || !f->experts || !f->normed.data || !f->sizes || !f->outputs.data) return false;

    pool_run(f->encoder->threads, f->tokens, token_normalize, f);
    for (int token = 0; dense && token < f->tokens; token++)
        r.routes[token] = (route){.token = token, .weight = 1};
    if (!dense && !routes_choose(&r)) return false;
    return routes_sort(f, r.routes, f->encoder->cancelled() ? 0 : route_count);
}

/* ---- Gate and up ---- */

/* A loop over the rows of a block. */
typedef struct row_loop {
    const ffn_pass *f;
    const projector *p;
    const route *routes;
    int spacing;
    float_rows out;
} row_loop;

bool projector_init(projector *p, const ffn_pass *f, const encoder *e, int width, int routes, arena *memory) {
    const int padded = ROUND_UP(width, TILE), rows = MAX(MIN(routes, FFN_BLOCK), 1);
    *p = (projector){.f = f,
                     .encoder = e,
                     .width = width,
                     .gate_up = linear_alloc(2 * padded, f->config->hidden, memory),
                     .x = gemm_alloc(rows, f->config->hidden, memory),
                     .gate = gemm_alloc(rows, 2 * padded, memory)};
    if (!p->x.data || !p->gate.data) return false;
    p->up = submatrix(p->gate, 0, padded);
    return true;
}

bool projector_load(const projector *p, const matrix *gate, const matrix *up) {
    return linear_load(&p->gate_up, p->encoder->threads, gate, 0) &&
           linear_load(&p->gate_up, p->encoder->threads, up, p->gate_up.rows / 2);
}

static void row_gather(void *context, int row, int thread) {
    (void)thread;
    const row_loop *l = context;
    memcpy(row_at(l->out, row), row_at(l->f->normed, l->routes[(size_t)row * (size_t)l->spacing].token),
           (size_t)l->f->config->hidden * sizeof(float));
}

void projector_gather(const projector *p, const route *routes, int count, int spacing) {
    pool_run(p->encoder->threads, count, row_gather,
             &(row_loop){.f = p->f, .routes = routes, .spacing = spacing, .out = p->x});
}

void projector_run(const projector *p, const route *routes, int count, int spacing) {
    projector_gather(p, routes, count, spacing);
    linear_apply(&p->gate_up, p->encoder, p->x, count, p->gate);
}

static void row_activate(void *context, int row, int thread) {
    (void)thread;
    const row_loop *l = context;
    const float *gate = row_at(l->p->gate, row), *up = row_at(l->p->up, row);
    float *out = row_at(l->out, row);
    for (int j = 0; j < l->p->width; j++) out[j] = gate[j] * sigmoid(gate[j]) * up[j];
}

void projector_activate(const projector *p, int count, float_rows out) {
    pool_run(p->encoder->threads, count, row_activate, &(row_loop){.p = p, .out = out});
}

/* ---- Down ---- */

static void row_add(void *context, int row, int thread) {
    (void)thread;
    const row_loop *l = context;
    const float weight = l->routes[row].weight * l->f->ffn->residual_scale,
                *output = row_at(l->f->outputs, row);
    float *residual = row_at(l->f->residual, l->routes[row].token);
    for (int j = 0; j < l->f->config->hidden; j++) residual[j] += weight * output[j];
}

void ffn_add(const ffn_pass *f, const route *routes, int count, const linear *down, float_rows activations) {
    for (int first = 0; first < count && !f->encoder->cancelled(); first += FFN_BLOCK) {
        const int rows = MIN(FFN_BLOCK, count - first);
        linear_apply(down, f->encoder, submatrix(activations, first, 0), rows, f->outputs);
        pool_run(f->encoder->threads, rows, row_add, &(row_loop){.f = f, .routes = routes + first});
    }
}

/* ---- Whole experts ---- */

static bool expert_run(const projector *p, const linear *down, const expert_routes *e) {
    const ffn_pass *f = p->f;
    if (e->count == 0 || f->encoder->cancelled()) return true;
    if (!projector_load(p, &e->w->gate, &e->w->up) || !linear_load(down, f->encoder->threads, &e->w->down, 0))
        return false;
    for (int first = 0; first < e->count && !f->encoder->cancelled(); first += FFN_BLOCK) {
        const int count = MIN(FFN_BLOCK, e->count - first);
        projector_run(p, e->routes + first, count, 1);
        observe(f, &e->w->gate, p->x, count);
        projector_activate(p, count, p->gate);
        observe(f, &e->w->down, p->gate, count);
        ffn_add(f, e->routes + first, count, down, p->gate);
    }
    return true;
}

/* They have one shape, and so share their buffers. */
static bool experts_run(const ffn_pass *f, int first, int end) {
    if (first >= end) return true;
    const int width = f->experts[first].w->gate.rows;
    arena scratch = {0};
    projector p;
    const linear down = linear_alloc(f->config->hidden, width, &scratch);
    bool done = projector_init(&p, f, f->encoder, width, f->tokens, &scratch);
    for (int i = first; done && i < end; i++) done = expert_run(&p, &down, &f->experts[i]);
    arena_free(&scratch);
    return done;
}

bool ffn_run(const ffn_pass *f, int first) {
    return experts_run(f, first, f->routed) && experts_run(f, f->routed, f->expert_count);
}
