/* The speed of each CPU kernel on one thread, at the published model's sizes, with random weights.
 *
 *     bench_kernels [avx512|avxvnni|avx2|i8mm|neon|portable [NAME]]
 *
 * Matmuls include their rotations, and take a different matrix each time, so that weights come from memory.
 * A figure is the best of many rounds of the thread's own CPU time, which bears a busy machine. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "backend/cpu/expansion.h"
#include "base/platform.h"
#include "checkpoint/checkpoint.h"

enum { LAYERS = 16, EXPERTS = 32, VOCAB = 65536, MAX_ROWS = 512, DEPTH = 8192, STATES = 1024 };
enum { STRIDE = 8192 + LANES, ARENA_BYTES = 128 << 20 };

typedef struct fixture {
    const weights *model;
    matmul_context m;
    matmul_context expanded; /* the same, with the spine as its lattice integers */
    float *x;
    float *y;
    char *blocks; /* zeroed keys, values and states */
} fixture;

/* Does some work with `rows` rows, and returns the multiply-adds that it took. */
typedef double workload(const fixture *r, int rows, int iteration);

static double multiply(const fixture *r, const matrix *w, int rows) {
    matmul p = {.w = w, .rows = rows, .x = {r->x, STRIDE}, .y = {r->y, matmul_output_stride(w)}};
    matmul_run(&r->m, &p, 1);
    return (double)w->rows * w->cols * rows;
}

static double spine(const fixture *r, int rows, int iteration) {
    const sublayer *l = layer_mixer(r->model, iteration % LAYERS);
    return multiply(r, l->kind == SUBLAYER_DELTANET ? &l->deltanet.qkv : &l->attention.q, rows);
}

static double expanded(const fixture *r, int rows, int iteration) {
    fixture other = *r;
    other.m = r->expanded;
    return spine(&other, rows, iteration);
}

static double expert(const fixture *r, int rows, int iteration) {
    const mlp_weights *w =
        &layer_ffn(r->model, iteration % LAYERS)->moe.experts[iteration / LAYERS % EXPERTS];
    return multiply(r, &w->gate, rows) + multiply(r, &w->up, rows) + multiply(r, &w->down, rows);
}

static double head(const fixture *r, int rows, int iteration) {
    (void)iteration;
    return multiply(r, &r->model->head, rows);
}

static double plain(const fixture *r, int rows, int iteration) {
    enum { SIDE = 2048, BYTES = sizeof(bf16[SIDE][SIDE]) };
    const char *data = r->blocks + (size_t)(iteration % (ARENA_BYTES / BYTES)) * BYTES;
    return multiply(r, &(matrix){MATRIX_PLAIN, SIDE, SIDE, .plain = {data, FLOAT_BF16}}, rows);
}

static double attention(const fixture *r, int rows, int iteration) {
    enum { PAGES = DEPTH / PAGE_TOKENS, DIM = 256, KV_HEAD_BYTES = sizeof(f16[2][PAGE_TOKENS][DIM]) };
    enum { KV_HEADS = ARENA_BYTES / PAGES / KV_HEAD_BYTES };
    char *pages[PAGES];
    int32_t block_table[PAGES];
    for (int i = 0; i < PAGES; i++)
        pages[block_table[i] = i] = r->blocks + (size_t)i * KV_HEADS * KV_HEAD_BYTES;
    memcpy(r->y, r->x, (size_t)rows * STRIDE * sizeof(float));
    r->m.kernels->attend(&(attention_args){.queries = r->y,
                                           .stride = STRIDE,
                                           .rows = rows,
                                           .heads = MAX_ATTENTION_HEADS,
                                           .dim = DIM,
                                           .position = DEPTH - rows,
                                           .pages = pages,
                                           .block_table = block_table,
                                           .offset = (size_t)(iteration % KV_HEADS) * KV_HEAD_BYTES,
                                           .scratch = r->m.scratch});
    return 2.0 * rows * MAX_ATTENTION_HEADS * DIM * DEPTH;
}

static double deltanet(const fixture *r, int rows, int iteration) {
    enum { DIM = 128 };
    float *state = (float *)r->blocks + (size_t)(iteration % STATES) * DIM * DIM, half = 0.5F;
    r->m.kernels->delta_rule(&(delta_rule_args){.state = state,
                                                .rows = rows,
                                                .key_dim = DIM,
                                                .value_dim = DIM,
                                                .q = r->x,
                                                .k = r->x,
                                                .v = r->x,
                                                .alpha = &half,
                                                .beta = &half,
                                                .out = r->y,
                                                .qkv_stride = STRIDE,
                                                .out_stride = STRIDE});
    return 3.0 * rows * DIM * DIM;
}

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static double best_rate(const fixture *r, workload *work, int rows) {
    static int iteration;
    double best = 0;
    for (double end = cpu_seconds() + 0.3, start; (start = cpu_seconds()) < end;) {
        double done = 0;
        while (done < 3e6) done += work(r, rows, iteration++);
        double rate = done / (cpu_seconds() - start);
        best = MAX(best, rate);
    }
    return best;
}

static void report(const fixture *r, const char *only) {
    static const struct {
        const char *name;
        workload *work;
        int rows[6];
    } table[] = {
        {"spine", spine, {1, 2, 4, 8, 16, MAX_ROWS}}, {"expanded", expanded, {1, 2, 4, 8, 16, MAX_ROWS}},
        {"expert", expert, {1, 2, 4, 8, 16, 64}},     {"head", head, {1, 2, 4, 8, 16}},
        {"plain", plain, {1, 2, 4, 8, 16, 64}},       {"attention", attention, {1, MAX_ATTENTION_ROWS}},
        {"deltanet", deltanet, {1, 8, MAX_ROWS}}};
    printf("%s: billions of multiply-adds a second, by rows\n", r->m.kernels->name);
    for (size_t i = 0; i < COUNT_OF(table); i++) {
        if (only && strcmp(only, table[i].name) != 0) continue;
        if (table[i].work == expanded && r->expanded.expanded_count == 0) continue;
        printf("%-10s", table[i].name);
        for (size_t j = 0; j < COUNT_OF(table[i].rows) && table[i].rows[j]; j++)
            printf("  %3d: %6.1f", table[i].rows[j], best_rate(r, table[i].work, table[i].rows[j]) / 1e9);
        printf("\n");
    }
}

int main(int argc, char **argv) {
    static lattice_tables tables;
    mach_err err;
    checkpoint *c;
    fixture r = {.m.tables = &tables};
    if (cpu_kernels_find(argc > 1 ? argv[1] : NULL, &r.m.kernels, &err) != MACH_OK ||
        pool_open(1, &r.m.pool, &err) != MACH_OK ||
        checkpoint_synthesize(&(synthetic_options){.layers = LAYERS, .experts = EXPERTS, .vocab = VOCAB}, &c,
                              &err) != MACH_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    r.model = checkpoint_weights(c);
    lattice_tables_add(&tables, layer_mixer(r.model, 0)->deltanet.qkv.trellis.book);
    lattice_tables_add(&tables, layer_ffn(r.model, 0)->moe.experts->gate.trellis.book);

    char *memory = platform_reserve((size_t)5 * ARENA_BYTES);
    if (!memory) return 1;
    r.blocks = memset(memory, 0, ARENA_BYTES);
    r.x = (float *)(memory += ARENA_BYTES);
    r.y = (float *)(memory += ARENA_BYTES);
    r.m.inputs = memory += ARENA_BYTES;
    r.m.scratch = memory + ARENA_BYTES;
    for (int i = 0; i < MAX_ROWS * STRIDE; i++) r.x[i] = (random_unit(random_word(0, i)) - 0.5F) / 4;
    r.expanded = r.m;
    spine_expansion expansion = spine_expansion_measure(&r.expanded, r.model);
    if (expansion.count > 0 && spine_expansion_open(&expansion, &r.expanded, r.model, &err) != MACH_OK)
        return 1;
    spine_expansion_fill(&expansion, &r.expanded);
    report(&r, argc > 2 ? argv[2] : NULL);
    spine_expansion_close(&expansion, &r.expanded);
    checkpoint_close(c);
    pool_close(r.m.pool);
    return 0;
}
