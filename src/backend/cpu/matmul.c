/* A matmul has three phases, each spread over the threads:
 *
 *     prepare    each row of x: scale by su, Hadamard transform, quantise
 *     multiply   slices of the matrix's rows by all of those
 *     finish     each row of y: Hadamard transform, scale by sv
 *
 * Only trellis matrices have transforms. */
#include "backend/cpu/matmul.h"

#include <stdlib.h>

enum {
    SLICES_PER_THREAD = 8,     /* so that threads end together */
    SLICE_WEIGHTS = 1 << 19,   /* in a slice, at most */
    ROW_TASK_VALUES = 1 << 15, /* in one task that prepares or finishes rows */
};

/* The matmuls of one call, whose tasks are numbered consecutively. */
typedef struct matmul_group {
    const matmul_context *m;
    matmul *matmuls;
    int count;
} matmul_group;

/* The shape that is multiplied: Z's, for a trellis matrix. */
static int stored_rows(const matrix *w) {
    return w->format == MATRIX_TRELLIS ? w->trellis.m : w->rows;
}

static int stored_cols(const matrix *w) {
    return w->format == MATRIX_TRELLIS ? w->trellis.n : w->cols;
}

static size_t float_row_bytes(const matrix *w) {
    return (size_t)ROUND_UP(stored_cols(w), LANES) * sizeof(float);
}

static size_t gammas_bytes(const matrix *w) {
    return ROUND_UP(
        (size_t)(stored_rows(w) + ROUND_UP(stored_cols(w), BLOCK_COLUMNS)) / TILE * sizeof(int32_t), 64);
}

size_t matmul_output_stride(const matrix *w) {
    return (size_t)ROUND_UP(stored_rows(w), LANES) + LANES;
}

size_t matmul_input_bytes(const matrix *w, int rows) {
    return gammas_bytes(w) + rows * MAX(float_row_bytes(w) + 64, ROUND_UP(sizeof(q8_block), 64));
}

size_t matmul_scratch_bytes(const matrix *w) {
    return MAX(TILE * float_row_bytes(w), KERNEL_SCRATCH);
}

int expanded_matrix_compare(const void *a, const void *b) {
    uintptr_t left = (uintptr_t)((const expanded_matrix *)a)->w,
              right = (uintptr_t)((const expanded_matrix *)b)->w;
    return (left > right) - (left < right);
}

static const char *expanded_runs(const matmul_context *m, const matrix *w) {
    if (m->expanded_count == 0 || w->format != MATRIX_TRELLIS || w->trellis.book != m->tables->spine)
        return NULL;
    const expanded_matrix key = {.w = w};
    const expanded_matrix *found =
        bsearch(&key, m->expanded, m->expanded_count, sizeof key, expanded_matrix_compare);
    return found ? found->runs : NULL;
}

static matmul_kernel *kernel_for(const matmul_context *m, const matrix *w) {
    const cpu_kernels *k = m->kernels;
    if (w->format == MATRIX_PLAIN) return k->plain[w->plain.type];
    if (w->format == MATRIX_INT5) return k->int5;
    if (w->format == MATRIX_FP8) return NULL;
    if (matrix_is_quantized(w)) return w->format == MATRIX_W8 ? k->w8 : k->w4;
    if (w->trellis.book == m->tables->spine) return k->spine;
    if (w->trellis.book == m->tables->expert && w->trellis.gamma) return k->expert;
    return NULL;
}

static bool takes_q16(const matrix *w) {
    return w->format == MATRIX_INT5 || matrix_is_quantized(w);
}

/* Chooses the kernel and lays out its input at `memory`. Returns the bytes taken. */
static size_t matmul_plan(const matmul_context *m, matmul *p, char *memory) {
    const matrix *w = p->w;
    p->expanded = expanded_runs(m, w);
    p->kernel = p->expanded ? m->kernels->expanded_spine : kernel_for(m, w);
    p->scale = 1;
    p->gammas = (int32_t *)memory;
    p->input = memory + gammas_bytes(w);
    if (!p->kernel || w->format == MATRIX_PLAIN)
        p->input_bytes = float_row_bytes(w) + 64;
    else if (takes_q16(w))
        p->input_bytes = q16_row_bytes(w->cols);
    else
        p->input_bytes = CEIL_DIV(stored_cols(w), BLOCK_COLUMNS) * sizeof(q8_block);
    return gammas_bytes(w) + ROUND_UP(p->rows * p->input_bytes, 64);
}

static const float *input_row(const matmul *p, int row) {
    return row_at(p->x, p->gather ? p->gather[row] : row);
}

/* The matmul that a task belongs to, by binary search, and the task's first row. */
static matmul *task_matmul(const matmul_group *group, int task, int *first) {
    matmul *p = group->matmuls;
    for (int count = group->count; count > 1; count -= count / 2)
        if (p[count / 2].first_task <= task) p += count / 2;
    *first = (task - p->first_task) * p->task_rows;
    return p;
}

static void prepare_row(const cpu_kernels *k, const matmul *p, int row, float *scratch) {
    const matrix *w = p->w;
    const float *x = input_row(p, row);
    void *input = p->input + row * p->input_bytes;
    size_t used = w->cols * sizeof *x, padding = float_row_bytes(w) - used;
    if (w->format == MATRIX_TRELLIS) {
        const trellis_matrix *t = &w->trellis;
        float *rotated = p->kernel ? scratch : input;
        k->mul_f16(rotated, x, t->su, 1, w->cols);
        memset(rotated + w->cols, 0, padding);
        k->hadamard(rotated, t->n);
        if (p->kernel)
            k->quantize_q8(rotated, t->n, p->kernel == k->expert, (q8_block *)p->input + row, p->rows);
    } else if (takes_q16(w)) {
        k->quantize_q16(x, w->cols, w->format == MATRIX_INT5, input);
    } else if (w->format == MATRIX_PLAIN && w->plain.type == FLOAT_BF16) {
        k->deinterleave(x, w->cols, input);
    } else {
        memcpy(input, x, used);
        memset((char *)input + used, 0, padding);
    }
}

static void prefetch_halves(const f16 *values, int count) {
    for (int i = 0; i < count; i += CACHE_LINE / sizeof *values) __builtin_prefetch(values + i);
}

/* A matrix's scales are too short for the hardware prefetcher, and each set would wait for memory in turn. */
static void prefetch_scales(const matrix *w) {
    const trellis_matrix *t = &w->trellis;
    if (t->gamma) prefetch_halves(t->gamma, (t->m + t->n) / TILE);
    __builtin_prefetch(t->tiles);
    prefetch_halves(t->su, w->cols);
    prefetch_halves(t->sv, w->rows);
}

static void prepare_rows(const matmul_group *group, matmul *p, int first, int count, int thread) {
    const cpu_kernels *k = group->m->kernels;
    if (first == 0 && p->kernel && p->w->format == MATRIX_TRELLIS) {
        const trellis_matrix *t = &p->w->trellis;
        prefetch_scales(p->w);
        p->scale = t->book->unit * (p->kernel == k->expert ? quantize_gammas(t, p->gammas) : 1);
    }
    for (int row = first; row < MIN(first + count, p->rows); row++)
        prepare_row(k, p, row, thread_scratch(group->m, thread));
}

static void prepare_task(void *context, int task, int thread) {
    int first;
    matmul *p = task_matmul(context, task, &first);
    prepare_rows(context, p, first, p->task_rows, thread);
}

/* For FP8, and a codebook that is no lattice: decodes TILE rows to floats, and multiplies those. */
static void multiply_decoded(const cpu_kernels *k, const matmul_slice *s) {
    const matrix *w = s->w;
    for (int i = 0; i < s->count; i += TILE) {
        const matrix strip = {.format = MATRIX_PLAIN,
                              .rows = MIN(TILE, s->count - i),
                              .cols = stored_cols(w),
                              .plain = {s->scratch, FLOAT_F32}};
        matmul_slice part = *s;
        part.w = &strip;
        part.first = 0;
        part.count = strip.rows;
        part.y += i;
        if (w->format == MATRIX_TRELLIS)
            trellis_strip(&w->trellis, (s->first + i) / TILE, 1, s->scratch);
        else
            for (int row = 0; row < strip.rows; row++)
                matrix_row(w, s->first + i + row, (float *)s->scratch + (size_t)row * w->cols);
        k->plain[FLOAT_F32](&part);
    }
}

static void multiply_slice(const matmul_group *group, const matmul *p, int first, int count, int thread) {
    matmul_slice s = {.w = p->w,
                      .first = first,
                      .count = MIN(count, stored_rows(p->w) - first),
                      .rows = p->rows,
                      .x = p->input,
                      .x_bytes = p->input_bytes,
                      .y = p->y.data + first,
                      .y_stride = p->y.stride,
                      .tables = group->m->tables,
                      .expanded = p->expanded,
                      .gammas = p->gammas,
                      .scratch = thread_scratch(group->m, thread)};
    if (p->kernel)
        p->kernel(&s);
    else
        multiply_decoded(group->m->kernels, &s);
}

static void multiply_task(void *context, int task, int thread) {
    int first;
    const matmul *p = task_matmul(context, task, &first);
    multiply_slice(context, p, first, p->task_rows, thread);
}

static bool needs_finishing(const matmul *p) {
    const matrix *w = p->w;
    return w->format == MATRIX_TRELLIS || (w->format == MATRIX_INT5 && w->coded.exact_count > 0);
}

/* An INT5 matrix's protected rows are multiplied here, in FP32. */
static void finish_row(const cpu_kernels *k, const matmul *p, int row) {
    const matrix *w = p->w;
    float *y = row_at(p->y, row);
    if (w->format == MATRIX_TRELLIS) {
        k->hadamard(y, w->trellis.m);
        k->mul_f16(y, y, w->trellis.sv, w->trellis.scale * p->scale, w->rows);
        return;
    }
    const run_matrix *head = &w->coded;
    for (int i = 0; i < head->exact_count; i++)
        y[head->exact_rows[i]] = k->dot(head->exact_values + (size_t)i * w->cols, input_row(p, row), w->cols);
}

static void finish_task(void *context, int task, int thread) {
    (void)thread;
    const matmul_group *group = context;
    int first;
    const matmul *p = task_matmul(group, task, &first);
    for (int row = first; row < MIN(first + p->task_rows, p->rows); row++)
        finish_row(group->m->kernels, p, row);
}

/* All three phases of one matmul, whose rows then never leave the thread's own cache. */
static void whole_task(void *context, int task, int thread) {
    const matmul_group *group = context;
    matmul *p = &group->matmuls[task];
    prepare_rows(group, p, 0, p->rows, thread);
    multiply_slice(group, p, 0, stored_rows(p->w), thread);
    for (int row = 0; row < p->rows && needs_finishing(p); row++) finish_row(group->m->kernels, p, row);
}

/* Whether there are enough small matmuls, as a batch of experts has, to keep the threads evenly busy with one
 * task each. Decoding a matrix costs as much as multiplying DECODING_ROWS rows. */
static bool one_task_each(const matmul_group *group) {
    enum { DECODING_ROWS = 8 };
    size_t total = 0, largest = 0;
    for (const matmul *p = group->matmuls; p < group->matmuls + group->count; p++) {
        size_t work = (size_t)stored_rows(p->w) * stored_cols(p->w) * (p->rows + DECODING_ROWS);
        total += work;
        largest = MAX(largest, work);
    }
    return largest * SLICES_PER_THREAD * pool_threads(group->m->pool) <= total;
}

/* A slice's height is a multiple of this: whole panels, where several rows share them or they are stored
 * together. */
static int slice_step(const matmul *p) {
    return p->expanded || (p->rows > 1 && p->w->format == MATRIX_TRELLIS) ? PANEL_STRIPS * TILE : TILE;
}

/* Cuts a matmul's `rows` of the next phase into tasks, which it numbers from `*tasks` on. */
static void split_into_tasks(matmul *p, int rows, int task_rows, int *tasks) {
    p->task_rows = task_rows;
    p->first_task = *tasks;
    *tasks += CEIL_DIV(rows, task_rows);
}

void matmul_run(const matmul_context *m, matmul *matmuls, int count) {
    matmul_group group = {.m = m, .matmuls = matmuls, .count = count};
    matmul *end = matmuls + count;
    if (m->hook) {
        for (matmul *p = matmuls; p < end; p++)
            m->hook->multiply(m->hook->context, p->w, p->x, p->rows, p->y);
        return;
    }
    size_t input_bytes = 0, all_weights = 0;
    int tasks = 0;
    for (matmul *p = matmuls; p < end; p++) {
        input_bytes += matmul_plan(m, p, m->inputs + input_bytes);
        all_weights += (size_t)stored_rows(p->w) * stored_cols(p->w);
        split_into_tasks(p, p->rows, CEIL_DIV(ROW_TASK_VALUES, stored_cols(p->w)), &tasks);
    }
    if (one_task_each(&group)) {
        pool_run(m->pool, count, whole_task, &group);
        return;
    }
    pool_run(m->pool, tasks, prepare_task, &group);

    int slice_weights = (int)MIN(all_weights / pool_threads(m->pool) / SLICES_PER_THREAD + 1, SLICE_WEIGHTS);
    tasks = 0;
    for (matmul *p = matmuls; p < end; p++)
        split_into_tasks(p, stored_rows(p->w),
                         ROUND_UP(CEIL_DIV(slice_weights, stored_cols(p->w)), slice_step(p)), &tasks);
    pool_run(m->pool, tasks, multiply_task, &group);

    tasks = 0;
    for (matmul *p = matmuls; p < end; p++)
        split_into_tasks(p, needs_finishing(p) ? p->rows : 0, CEIL_DIV(ROW_TASK_VALUES, stored_rows(p->w)),
                         &tasks);
    pool_run(m->pool, tasks, finish_task, &group);
}
