/* The feed-forward sublayers: a mixture of experts, and a dense MLP as its simplest case.
 *
 * Expert 0 is the one that every row takes (the shared expert, or the dense MLP), if there is one, and routed
 * expert e is number e + 1. Routes are sorted by expert, so that a matrix is decoded once for all the rows
 * that need it. A row adds its experts' outputs in the order of their numbers, whichever other rows there
 * are. */
#include <math.h>

#include "backend/cpu/backend.h"

enum { GATE, UP, DOWN };
enum { ROUTER, SHARED_GATE, ROUTER_PROJECTIONS };

typedef struct mlp_pass {
    cpu *c;
    const mlp_weights *shared_expert; /* or the dense MLP, or NULL */
    const mlp_weights *routed;
    int experts;                                  /* in the layer, counting expert 0 even if it is absent */
    int routes;                                   /* of each row */
    float_rows router_logits[ROUTER_PROJECTIONS]; /* [rows][routed experts], and [rows][1] */
    int first_slot[MAX_EXPERTS + 2];              /* of each expert in `sorted_rows`, and then the end */

    /* The current batch: the experts from `first` up to `end`. */
    int first;
    int end;
    float_rows outputs[3]; /* of GATE, UP and DOWN, with a row for each of the batch's slots */
} mlp_pass;

static const mlp_weights *expert_weights(const mlp_pass *pass, int expert) {
    return expert == 0 ? pass->shared_expert : &pass->routed[expert - 1];
}

static route *row_routes(const mlp_pass *pass, int row) {
    return pass->c->routes + (size_t)row * pass->routes;
}

/* The `count` experts with the largest logits, by ascending number, weighed by a softmax over those alone. */
static void top_k_softmax(const float *router_logits, int experts, int count, route *out) {
    uint64_t top[MAX_ACTIVE_EXPERTS] = {0};
    for (int e = 0; e < experts; e++) {
        uint64_t rank = sampling_rank(router_logits[e], e);
        if (rank < top[count - 1]) continue;
        int i = count - 1;
        for (; i > 0 && top[i - 1] < rank; i--) top[i] = top[i - 1];
        top[i] = rank;
    }
    float total = 0;
    for (int n = 0; n < count; n++) {
        int e = sampling_rank_token(top[n]), i = n;
        for (; i > 0 && out[i - 1].expert > e + 1; i--) out[i] = out[i - 1];
        out[i] = (route){.expert = e + 1, .weight = expf(router_logits[e] - sampling_rank_value(top[0]))};
        total += out[i].weight;
    }
    for (int n = 0; n < count; n++) out[n].weight /= total;
}

static void route_task(void *context, int group, int thread) {
    (void)thread;
    const mlp_pass *pass = context;
    const row_group *g = &pass->c->groups[group];
    for (int row = g->first; row < g->first + g->rows; row++) {
        route *routes = row_routes(pass, row);
        if (pass->shared_expert)
            *routes++ = (route){.weight = 1 / (1 + expf(-*row_at(pass->router_logits[SHARED_GATE], row)))};
        top_k_softmax(row_at(pass->router_logits[ROUTER], row), pass->experts - 1,
                      pass->c->config->active_experts, routes);
    }
}

/* A counting sort, which gives each route its slot. */
static void sort_routes(mlp_pass *pass) {
    cpu *c = pass->c;
    int *slots = pass->first_slot;
    for (const row_group *g = c->groups; g < c->groups + c->group_count; g++)
        for (int i = 0; i < g->rows * pass->routes; i++) slots[row_routes(pass, g->first)[i].expert]++;
    for (int e = 0; e < pass->experts; e++) slots[e + 1] += slots[e];
    for (const row_group *g = c->groups; g < c->groups + c->group_count; g++)
        for (int i = 0; i < g->rows * pass->routes; i++) {
            route *r = row_routes(pass, g->first) + i;
            r->slot = --slots[r->expert];
            c->sorted_rows[r->slot] = g->first + i / pass->routes;
        }
}

static int batch_slots(const mlp_pass *pass) {
    return pass->first_slot[pass->end] - pass->first_slot[pass->first];
}

/* One expert's rows of the batch's outputs. */
static float_rows expert_outputs(const mlp_pass *pass, int which, int expert) {
    float_rows all = pass->outputs[which];
    return (float_rows){row_at(all, pass->first_slot[expert] - pass->first_slot[pass->first]), all.stride};
}

/* gate = SiLU(gate) * up */
static void swiglu_task(void *context, int index, int thread) {
    (void)thread;
    const mlp_pass *pass = context;
    int slot = pass->first_slot[pass->first] + index;
    int n = expert_weights(pass, slot >= pass->first_slot[1])->gate.rows;
    float *gate = row_at(pass->outputs[GATE], index);
    const float *up = row_at(pass->outputs[UP], index);
    pass->c->kernels->mul_sigmoid(gate, gate, n);
    for (int i = 0; i < n; i++) gate[i] *= up[i];
}

/* Adds the batch's weighted outputs to the residual. */
static void combine_task(void *context, int group, int thread) {
    (void)thread;
    const mlp_pass *pass = context;
    const cpu *c = pass->c;
    const row_group *g = &c->groups[group];
    for (int row = g->first; row < g->first + g->rows; row++) {
        float *x = row_at(c->residual, row);
        for (int k = 0; k < pass->routes; k++) {
            route r = row_routes(pass, row)[k];
            if (r.expert < pass->first || r.expert >= pass->end) continue;
            const float *y = row_at(pass->outputs[DOWN], r.slot - pass->first_slot[pass->first]);
            float weight = r.weight * c->sublayer->residual_scale;
            for (int i = 0; i < c->config->hidden; i++) x[i] += weight * y[i];
        }
    }
}

static void run_batch(mlp_pass *pass) {
    cpu *c = pass->c;
    matmul *gate_up = c->expert_matmuls, *down = c->expert_matmuls + (size_t)2 * pass->experts;
    int active = 0;
    for (int e = pass->first; e < pass->end; e++) {
        const mlp_weights *w = expert_weights(pass, e);
        int rows = pass->first_slot[e + 1] - pass->first_slot[e];
        if (rows == 0) continue;
        const int *gather = c->sorted_rows + pass->first_slot[e];
        float_rows gate = expert_outputs(pass, GATE, e), up = expert_outputs(pass, UP, e);
        *gate_up++ = (matmul){.w = &w->gate, .rows = rows, .x = c->normed, .y = gate, .gather = gather};
        *gate_up++ = (matmul){.w = &w->up, .rows = rows, .x = c->normed, .y = up, .gather = gather};
        down[active++] = (matmul){.w = &w->down, .rows = rows, .x = gate, .y = expert_outputs(pass, DOWN, e)};
    }
    if (active == 0) return;
    matmul_run(&c->matmul, c->expert_matmuls, 2 * active);
    pool_run(c->pool, batch_slots(pass), swiglu_task, pass);
    matmul_run(&c->matmul, down, active);
    cpu_convolve_blocks(c, pass->outputs[DOWN], c->routes, CONV_OUTPUT);
    pool_run(c->pool, c->group_count, combine_task, pass);
}

/* Takes as many experts at once as have max_rows rows between them, which keeps the outputs in cache. */
static void run_experts(mlp_pass *pass) {
    cpu *c = pass->c;
    const mlp_weights *a = expert_weights(pass, !pass->shared_expert),
                      *b = expert_weights(pass, pass->experts - 1);
    size_t strides[] = {[GATE] = MAX(matmul_output_stride(&a->gate), matmul_output_stride(&b->gate)),
                        [UP] = MAX(matmul_output_stride(&a->up), matmul_output_stride(&b->up)),
                        [DOWN] = MAX(matmul_output_stride(&a->down), matmul_output_stride(&b->down))};
    for (int i = GATE; i <= DOWN; i++) pass->outputs[i] = (float_rows){c->projected[i], strides[i]};

    sort_routes(pass);
    for (pass->first = 0; pass->first < pass->experts; pass->first = pass->end) {
        int limit = pass->first_slot[pass->first] + c->base.max_rows;
        while (pass->end < pass->experts && pass->first_slot[pass->end + 1] <= limit) pass->end++;
        run_batch(pass);
    }
}

/* Only the head reads the last sublayer's output, unless it is an auxiliary hidden state or is convolved.
 * So that sublayer leaves out the rows that have no output. */
static void normalize_input(cpu *c, const sublayer *s) {
    const bool is_last = s == &c->decoder->sublayers[c->decoder->sublayer_count - 1];
    const draft_weights *draft = c->step->draft ? NULL : c->base.draft;
    bool is_aux = draft && draft->aux_layers[draft->aux_count - 1] == s->layer;
    if (is_last && !is_aux && !has_block_conv(s)) cpu_drop_rows_without_outputs(c);
    cpu_begin_sublayer(c);
}

void cpu_mlp(cpu *c, const sublayer *s) {
    normalize_input(c, s);
    for (int row = 0; row < c->step->rows; row++) c->routes[row] = (route){.weight = 1};
    run_experts(&(mlp_pass){.c = c, .shared_expert = &s->mlp, .experts = 1, .routes = 1});
}

void cpu_moe(cpu *c, const sublayer *s) {
    bool shared = has_shared_expert(&s->moe);
    mlp_pass pass = {.c = c,
                     .shared_expert = shared ? &s->moe.shared : NULL,
                     .routed = s->moe.experts,
                     .experts = c->config->experts + 1,
                     .routes = c->config->active_experts + shared};
    normalize_input(c, s);
    cpu_project(c, c->normed, (const matrix *[]){&s->moe.router, &s->moe.shared_gate}, 1 + shared,
                pass.router_logits);
    pool_run(c->pool, c->group_count, route_task, &pass);
    run_experts(&pass);
}
