/* Which matrices are expanded, where they lie, and whether this machine gains by it. */
#include "backend/cpu/expansion.h"

#include <stdlib.h>

#include "backend/common/arena.h"
#include "base/platform.h"

enum { TASK_ROWS = PANEL_STRIPS * TILE };
enum { TRIAL_SHARE = 8 }; /* one in this many matrices is expanded to learn whether that pays */
#define LEAST_GAIN 1.1    /* in a GEMV's speed, that is worth the memory */

/* Walks the model twice, as a device_arena asks. */
typedef struct layout {
    const codebook *book;
    device_arena arena;
    spine_expansion expansion;
} layout;

static size_t tile_bytes(const trellis_matrix *t) {
    return (size_t)t->m * t->n / TILE_WEIGHTS * SPINE_WORDS * sizeof *t->tiles;
}

static void place_matrix(void *context, const matrix_site *site) {
    layout *l = context;
    const trellis_matrix *t = &site->w->trellis;
    if (site->expert >= 0 || site->w->format != MATRIX_TRELLIS || t->book != l->book) return;
    spine_expansion *e = &l->expansion;
    char *runs = device_arena_alloc(&l->arena, 1, expanded_bytes(t, t->m));
    if (runs) e->matrices[e->count] = (expanded_matrix){.w = site->w, .runs = runs};
    e->count++;
    e->coded_bytes += tile_bytes(t);
}

static spine_expansion lay_out(const matmul_context *m, const weights *w, void *memory, int count) {
    layout l = {.book = m->tables->spine, .arena = device_arena_make(memory, CACHE_LINE)};
    l.expansion.matrices = device_arena_alloc(&l.arena, count, sizeof(expanded_matrix));
    for_each_matrix(w->sublayers, w->sublayer_count, place_matrix, &l);
    l.expansion.bytes = l.arena.used;
    return l.expansion;
}

spine_expansion spine_expansion_measure(const matmul_context *m, const weights *w) {
    if (!m->kernels->expand_spine) return (spine_expansion){0};
    return lay_out(m, w, NULL, lay_out(m, w, NULL, 0).count);
}

typedef struct expanding {
    const matmul_context *m;
    const expanded_matrix *matrix;
} expanding;

static void expand_task(void *context, int task, int thread) {
    const expanding *job = context;
    const trellis_matrix *t = &job->matrix->w->trellis;
    const matmul_slice s = {.w = job->matrix->w,
                            .first = task * TASK_ROWS,
                            .count = MIN(TASK_ROWS, t->m - task * TASK_ROWS),
                            .tables = job->m->tables,
                            .scratch = thread_scratch(job->m, thread)};
    job->m->kernels->expand_spine(&s, job->matrix->runs + expanded_bytes(t, s.first));
}

void matrix_expand_spine(const matmul_context *m, const expanded_matrix *e) {
    pool_run(m->pool, CEIL_DIV(e->w->trellis.m, TASK_ROWS), expand_task, &(expanding){.m = m, .matrix = e});
}

mach_status spine_expansion_open(spine_expansion *e, matmul_context *m, const weights *w, mach_err *err) {
    void *memory = platform_reserve(e->bytes);
    if (!memory) return FAIL_MEMORY(err);
    *e = lay_out(m, w, memory, e->count);
    qsort(e->matrices, e->count, sizeof *e->matrices, expanded_matrix_compare);
    m->expanded = e->matrices;
    return MACH_OK;
}

static void fill_up_to(matmul_context *m, int count) {
    for (; m->expanded_count < count; m->expanded_count++)
        matrix_expand_spine(m, &m->expanded[m->expanded_count]);
}

void spine_expansion_fill(const spine_expansion *e, matmul_context *m) {
    fill_up_to(m, e->count);
}

static double gemv_seconds(const matmul_context *m, const matrix *w, float_rows x, float_rows y) {
    double start = platform_seconds();
    matmul_run(m, &(matmul){.w = w, .x = x, .y = y, .rows = 1}, 1);
    return platform_seconds() - start;
}

/* Decoding the trellis gets faster with every core, while reading integers soon meets the memory's bandwidth,
 * so the instruction set alone does not tell. A pass over the other matrices leaves those on trial in the
 * caches as a step would. Each votes with its size, so that an interruption spoils one vote and not the
 * total. */
bool spine_expansion_pays(const spine_expansion *e, matmul_context *m, float_rows x, float_rows y) {
    const matmul_context coded = *m;
    const int on_trial = CEIL_DIV(e->count, TRIAL_SHARE);
    fill_up_to(m, on_trial);
    for (int i = on_trial; i < e->count; i++) gemv_seconds(&coded, e->matrices[i].w, x, y);

    size_t votes = 0, in_favour = 0;
    for (int i = 0; i < on_trial; i++) {
        const matrix *w = e->matrices[i].w;
        double before = gemv_seconds(&coded, w, x, y);
        votes += tile_bytes(&w->trellis);
        if (gemv_seconds(m, w, x, y) * LEAST_GAIN < before) in_favour += tile_bytes(&w->trellis);
    }
    return in_favour > votes / 2;
}

void spine_expansion_evict_code(const spine_expansion *e) {
    for (int i = 0; i < e->count; i++) {
        const trellis_matrix *t = &e->matrices[i].w->trellis;
        platform_evict(t->tiles, tile_bytes(t));
    }
}

void spine_expansion_close(spine_expansion *e, matmul_context *m) {
    platform_release(e->matrices, e->bytes);
    *e = (spine_expansion){0};
    m->expanded_count = 0;
}
