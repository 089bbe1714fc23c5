/* Products in three phases, each spread over the threads: prepare the input rows (rotate, quantise), multiply
 * them by slices of the matrix, and finish the result rows (rotate back). */
#include "backend/cpu/product.h"

#include "backend/cpu/probe.h"

enum {
    SLICES_PER_THREAD = 8,     /* so that threads end together ... */
    SLICE_WEIGHTS = 1 << 19,   /* ... which also bounds a slice */
    ROW_TASK_VALUES = 1 << 15, /* in one task that prepares or finishes rows */
};

typedef struct run {
    const multiplier *m;
    product *products;
    int count;
} run;

/* The shape that is multiplied: Z's, for a trellis matrix. */
static int height(const matrix *w) {
    return w->format == MATRIX_TRELLIS ? w->trellis.m : w->rows;
}

static int width(const matrix *w) {
    return w->format == MATRIX_TRELLIS ? w->trellis.n : w->cols;
}

static size_t float_row_bytes(const matrix *w) {
    return (size_t)ROUND_UP(width(w), LANES) * sizeof(float);
}

static size_t waves_bytes(const matrix *w) {
    return ROUND_UP((size_t)(height(w) + width(w)) / TILE * sizeof(int32_t), 64);
}

size_t product_stride(const matrix *w) {
    return (size_t)ROUND_UP(height(w), LANES) + LANES;
}

size_t product_input_bytes(const matrix *w, int rows) {
    return waves_bytes(w) + rows * MAX(float_row_bytes(w) + 64, ROUND_UP(sizeof(input_block), 64));
}

size_t product_scratch_bytes(const matrix *w) {
    return MAX(TILE * float_row_bytes(w), KERNEL_SCRATCH);
}

static multiply_kernel *kernel_for(const multiplier *m, const matrix *w) {
    const kernels *k = m->kernels;
    if (w->format == MATRIX_PLAIN) return k->plain[w->plain.type];
    if (w->format == MATRIX_INT5) return k->head;
    if (w->trellis.book == m->tables->spine) return k->spine;
    if (w->trellis.book == m->tables->expert && w->trellis.gamma) return k->expert;
    return NULL;
}

/* Chooses the kernel and lays out its input at `memory`. Returns the bytes taken. */
static size_t product_plan(const multiplier *m, product *p, char *memory) {
    const matrix *w = p->w;
    p->kernel = kernel_for(m, w);
    p->unit = 1;
    p->waves = (int32_t *)memory;
    p->input = memory + waves_bytes(w);
    if (!p->kernel || w->format == MATRIX_PLAIN)
        p->input_bytes = float_row_bytes(w) + 64;
    else if (w->format == MATRIX_INT5)
        p->input_bytes = sizeof(head_input) + w->cols / QUANT_GROUP * sizeof(head_group);
    else
        p->input_bytes = CEIL_DIV(width(w), BLOCK_COLUMNS) * sizeof(input_block);
    return waves_bytes(w) + ROUND_UP(p->rows * p->input_bytes, 64);
}

static const float *input_row(const product *p, int row) {
    return row_at(p->x, p->pick ? p->pick[row] : row);
}

/* The product that holds a task, and the first of that task's rows. */
static product *task_product(const run *r, int task, int *first) {
    product *p = r->products;
    for (int count = r->count; count > 1; count -= count / 2)
        if (p[count / 2].first_task <= task) p += count / 2;
    *first = (task - p->first_task) * p->grain;
    return p;
}

static void *thread_scratch(const run *r, int thread) {
    return r->m->scratch + thread * r->m->scratch_bytes;
}

static void prepare_row(const kernels *k, const product *p, int row, float *scratch) {
    const matrix *w = p->w;
    const float *x = input_row(p, row);
    void *input = p->input + row * p->input_bytes;
    size_t used = w->cols * sizeof *x, padding = float_row_bytes(w) - used;
    if (w->format == MATRIX_TRELLIS) {
        const trellis_matrix *t = &w->trellis;
        float *rotated = p->kernel ? scratch : input;
        k->weigh(rotated, x, t->su, 1, w->cols);
        memset(rotated + w->cols, 0, padding);
        k->hadamard(rotated, t->n);
        if (p->kernel)
            k->quantize(rotated, t->n, p->kernel == k->expert, (input_block *)p->input + row, p->rows);
    } else if (w->format == MATRIX_INT5 && p->kernel) {
        k->quantize_head(x, w->cols, input);
    } else if (p->kernel && p->kernel == k->plain[FLOAT_BF16]) {
        k->unzip(x, w->cols, input);
    } else {
        memcpy(input, x, used);
        memset((char *)input + used, 0, padding);
    }
}

static void prepare_rows(const run *r, product *p, int first, int count, int thread) {
    const kernels *k = r->m->kernels;
    if (first == 0 && p->kernel && p->w->format == MATRIX_TRELLIS) {
        const trellis_matrix *t = &p->w->trellis;
        p->unit = t->book->unit * (p->kernel == k->expert ? lattice_waves(t, p->waves) : 1);
    }
    for (int row = first; row < MIN(first + count, p->rows); row++)
        prepare_row(k, p, row, thread_scratch(r, thread));
}

static void prepare_task(void *context, int task, int thread) {
    int first;
    product *p = task_product(context, task, &first);
    prepare_rows(context, p, first, p->grain, thread);
}

/* Row `a` of the grid of tiles, with its gammas, as out[TILE][n]. */
static void decode_tiles(const trellis_matrix *t, int a, float *out) {
    int down = t->m / TILE, across = t->n / TILE;
    for (int b = 0; b < across; b++) {
        float tile[TILE][TILE];
        trellis_tile(t->book, t->tiles + ((size_t)a * across + b) * t->book->words, tile[0]);
        float gamma = t->gamma ? f16_to_float(t->gamma[trellis_wave(a, b, down, across)]) : 1;
        for (int i = 0; i < TILE; i++)
            for (int j = 0; j < TILE; j++) out[i * t->n + b * TILE + j] = gamma * tile[i][j];
    }
}

/* The path that serves every format: decode a few rows to floats, and multiply those. */
static void multiply_decoded(const kernels *k, const slice *s) {
    const matrix *w = s->w;
    float *floats = s->scratch;
    matrix panel = {.format = MATRIX_PLAIN, .rows = TILE, .cols = width(w), .plain = {floats, FLOAT_F32}};
    for (int i = 0; i < s->count; i += TILE) {
        slice part = *s;
        part.w = &panel;
        part.first = 0;
        part.count = MIN(TILE, s->count - i);
        part.y += i;
        if (w->format == MATRIX_TRELLIS)
            decode_tiles(&w->trellis, (s->first + i) / TILE, floats);
        else
            for (int j = 0; j < part.count; j++)
                matrix_row(w, s->first + i + j, floats + (size_t)j * w->cols);
        k->plain[FLOAT_F32](&part);
    }
}

static void multiply_slice(const run *r, const product *p, int first, int count, int thread) {
    slice s = {.w = p->w,
               .first = first,
               .count = MIN(count, height(p->w) - first),
               .rows = p->rows,
               .x = p->input,
               .x_bytes = p->input_bytes,
               .y = p->y.data + first,
               .y_stride = p->y.stride,
               .tables = r->m->tables,
               .waves = p->waves,
               .scratch = thread_scratch(r, thread)};
    if (p->kernel)
        p->kernel(&s);
    else
        multiply_decoded(r->m->kernels, &s);
}

static void multiply_task(void *context, int task, int thread) {
    int first;
    const product *p = task_product(context, task, &first);
    multiply_slice(context, p, first, p->grain, thread);
}

static bool needs_finishing(const product *p) {
    const matrix *w = p->w;
    return w->format == MATRIX_TRELLIS || (w->format == MATRIX_INT5 && p->kernel && w->coded.exact_count > 0);
}

static void finish_row(const kernels *k, const product *p, int row) {
    const matrix *w = p->w;
    float *y = row_at(p->y, row);
    if (w->format == MATRIX_TRELLIS) {
        k->hadamard(y, w->trellis.m);
        k->weigh(y, y, w->trellis.sv, w->trellis.scale * p->unit, w->rows);
        return;
    }
    const run_matrix *head = &w->coded;
    for (int i = 0; i < head->exact_count; i++)
        y[head->exact_rows[i]] = k->dot(head->exact_values + (size_t)i * w->cols, input_row(p, row), w->cols);
}

static void finish_task(void *context, int task, int thread) {
    (void)thread;
    const run *r = context;
    int first;
    const product *p = task_product(r, task, &first);
    for (int row = first; row < MIN(first + p->grain, p->rows); row++) finish_row(r->m->kernels, p, row);
}

/* All three phases of one product, whose rows then never leave the thread's own cache. */
static void whole_task(void *context, int task, int thread) {
    const run *r = context;
    product *p = &r->products[task];
    prepare_rows(r, p, 0, p->rows, thread);
    multiply_slice(r, p, 0, height(p->w), thread);
    for (int row = 0; row < p->rows && needs_finishing(p); row++) finish_row(r->m->kernels, p, row);
}

/* Whether whole products are small enough to share out evenly. Decoding costs as much as DECODING_ROWS rows.
 */
static bool are_many(const run *r) {
    enum { DECODING_ROWS = 8 };
    size_t total = 0, largest = 0;
    for (const product *p = r->products; p < r->products + r->count; p++) {
        size_t work = (size_t)height(p->w) * width(p->w) * (p->rows + DECODING_ROWS);
        total += work;
        largest = MAX(largest, work);
    }
    return largest * SLICES_PER_THREAD * pool_threads(r->m->pool) <= total;
}

/* A slice's height is a multiple of this: whole panels, where several rows share them. */
static int slice_step(const product *p) {
    return p->rows > 1 && p->w->format == MATRIX_TRELLIS ? PANEL_STRIPS * TILE : TILE;
}

/* Cuts a product's `rows` of the next phase into tasks, after the `tasks` that there are. */
static void product_split(product *p, int rows, int grain, int *tasks) {
    p->grain = grain;
    p->first_task = *tasks;
    *tasks += CEIL_DIV(rows, grain);
}

void products_run(const multiplier *m, product *products, int count) {
    run r = {m, products, count};
    product *end = products + count;
    size_t taken = 0, all_weights = 0;
    int tasks = 0;
    for (product *p = products; p < end; p++) {
        if (m->probe) probe_show(m->probe, p);
        taken += product_plan(m, p, m->inputs + taken);
        all_weights += (size_t)height(p->w) * width(p->w);
        product_split(p, p->rows, CEIL_DIV(ROW_TASK_VALUES, width(p->w)), &tasks);
    }
    if (are_many(&r)) {
        pool_run(m->pool, count, whole_task, &r);
        return;
    }
    pool_run(m->pool, tasks, prepare_task, &r);

    int slice_weights = (int)MIN(all_weights / pool_threads(m->pool) / SLICES_PER_THREAD + 1, SLICE_WEIGHTS);
    tasks = 0;
    for (product *p = products; p < end; p++)
        product_split(p, height(p->w), ROUND_UP(CEIL_DIV(slice_weights, width(p->w)), slice_step(p)), &tasks);
    pool_run(m->pool, tasks, multiply_task, &r);

    tasks = 0;
    for (product *p = products; p < end; p++)
        product_split(p, needs_finishing(p) ? p->rows : 0, CEIL_DIV(ROW_TASK_VALUES, height(p->w)), &tasks);
    pool_run(m->pool, tasks, finish_task, &r);
}
