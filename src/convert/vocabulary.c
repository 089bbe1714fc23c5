/* The files of the two matrices that have a row for each token: the 5-bit head and the 4-bit embedding. */
#include <math.h>
#include <stdio.h>

#include "convert/columns.h"
#include "convert/groups.h"
#include "convert/part.h"

enum { HEAD_FILES = 8, RUN_ALIGNMENT = 64 };

/* Byte-pair encoding numbers tokens from the commonest down, so the first rows make most predictions. One
 * row in EXACT_SHARE is protected, up to MOST_EXACT_ROWS; they all fall in the first file. */
enum { EXACT_SHARE = 32, MOST_EXACT_ROWS = 1024 };

typedef struct head_run {
    int first, rows, exact_rows;
} head_run;

/* Rows that are being coded, one a task. */
typedef struct row_job {
    const conversion *c;
    const matrix *w;
    size_t groups;      /* in a row */
    float *scratch;     /* [threads][cols] */
    float *power;       /* [cols] */
    uint8_t *codes;     /* [rows][groups][a group's bytes] */
    f16 *scales, *high; /* [rows][groups]; the embedding has its low ends in `scales` */
} row_job;

/* Takes `c` and `w`, and sets the rest. */
static mach_status job_start(row_job *job, size_t group_bytes, const char *name, arena *memory,
                             mach_error *err) {
    size_t rows = (size_t)job->w->rows, cols = (size_t)job->w->cols;
    job->groups = cols / QUANT_GROUP;
    job->scratch = arena_alloc(memory, (size_t)pool_threads(job->c->encoder.threads) * cols, sizeof(float));
    job->power = arena_alloc(memory, cols, sizeof(float));
    job->codes = arena_alloc(memory, rows * job->groups, group_bytes);
    job->scales = arena_alloc(memory, 2 * rows * job->groups, sizeof(f16));
    if (!job->scratch || !job->power || !job->codes || !job->scales) return FAIL_MEMORY(err);
    job->high = job->scales + rows * job->groups;
    return columns_measure(job->c->encoder.threads, job->w, name, job->power, err);
}

/* NULL after an interrupt. */
static const float *job_row(const row_job *job, int index, int thread) {
    if (job->c->encoder.cancelled()) return NULL;
    float *row = job->scratch + (size_t)thread * (size_t)job->w->cols;
    matrix_row(job->w, index, row);
    return row;
}

/* The head */

static int run_rows(const matrix *head) {
    return ROUND_UP(CEIL_DIV(head->rows, HEAD_FILES), RUN_ALIGNMENT);
}

static head_run run_at(const matrix *head, int index) {
    int first = index * run_rows(head);
    return (head_run){first, MIN(run_rows(head), head->rows - first),
                      index == 0 ? MIN(head->rows / EXACT_SHARE, MOST_EXACT_ROWS) : 0};
}

static tensor_type type_of(const matrix *w) {
    return w->plain.type == FLOAT_F32 ? TENSOR_F32 : w->plain.type == FLOAT_F16 ? TENSOR_F16 : TENSOR_BF16;
}

static matrix matrix_rows(const matrix *w, int first, int rows) {
    matrix piece = *w;
    piece.rows = rows;
    piece.plain.data = (const char *)w->plain.data + matrix_bytes(w) / (size_t)w->rows * (size_t)first;
    return piece;
}

static int head_count(const inventory *stock) {
    return stock->head.w ? CEIL_DIV(stock->head.w->rows, run_rows(stock->head.w)) : 0;
}

static part_file head_declare(const inventory *stock, int index, layout *l) {
    const matrix *head = stock->head.w;
    head_run run = run_at(head, index);
    int64_t groups = head->cols / QUANT_GROUP;
    char stem[48];
    snprintf(stem, sizeof stem, "LMHEADCHUNK:%d:%d", run.first, run.first + run.rows);
    if (run.exact_rows > 0) layout_add(l, stem, "|prot_dense", type_of(head), run.exact_rows, head->cols);
    layout_add(l, stem, "|qp", TENSOR_U8, run.rows, groups * INT5_GROUP_BYTES);
    if (run.exact_rows > 0) layout_add(l, stem, "|prot_rows", TENSOR_I32, run.exact_rows, 0);
    layout_add(l, stem, "|gscale", TENSOR_F16, run.rows, groups);
    part_file file = {.weights = (uint64_t)run.rows * (uint64_t)head->cols};
    snprintf(file.name, sizeof file.name, "packed/head/head_c%dof%d.safetensors", index, head_count(stock));
    return file;
}

/* An error in column j costs as much as the head's input is large there. Two things foretell that without
 * running the model: the final norm's weight, and the column's own power. This turns power into importance.
 */
static void importance_guess(const float *norm, size_t cols, float *power) {
    double most = 0;
    for (size_t j = 0; j < cols; j++) most = fmax(most, (double)power[j] * norm[j] * norm[j]);
    for (size_t j = 0; j < cols; j++)
        power[j] = most > 0 ? (float)fmax((double)power[j] * norm[j] * norm[j] / most, 1e-6) : 1;
}

static void head_row(void *context, int index, int thread) {
    const row_job *job = context;
    const float *row = job_row(job, index, thread);
    for (size_t g = 0, at = (size_t)index * job->groups; row && g < job->groups; g++, at++)
        group_encode_int5(row + g * QUANT_GROUP, job->power + g * QUANT_GROUP,
                          job->codes + at * INT5_GROUP_BYTES, &job->scales[at]);
}

static mach_status head_fill(conversion *c, int index, arena *memory, writer *w, mach_error *err) {
    const matrix *head = c->stock->head.w;
    head_run run = run_at(head, index);
    matrix piece = matrix_rows(head, run.first, run.rows), exact = matrix_rows(head, 0, run.exact_rows);
    row_job job = {.c = c, .w = &piece};
    TRY(job_start(&job, INT5_GROUP_BYTES, c->stock->head.name, memory, err));
    importance_guess(c->stock->model->final_norm, (size_t)head->cols, job.power);
    pool_run(c->encoder.threads, run.rows, head_row, &job);

    int32_t exact_rows[MOST_EXACT_ROWS];
    for (int i = 0; i < run.exact_rows; i++) exact_rows[i] = i;
    size_t groups = (size_t)run.rows * job.groups;
    TRY(writer_append(w, exact.plain.data, matrix_bytes(&exact), err));
    TRY(writer_append(w, job.codes, groups * INT5_GROUP_BYTES, err));
    TRY(writer_append(w, exact_rows, (size_t)run.exact_rows * sizeof *exact_rows, err));
    TRY(writer_append(w, job.scales, groups * sizeof(f16), err));
    return conversion_advance(c, &piece, err);
}

const part head_part = {head_count, head_declare, head_fill};

/* The embedding */

static int embedding_count(const inventory *stock) {
    return stock->embedding.w ? 1 : 0;
}

static part_file embedding_declare(const inventory *stock, int index, layout *l) {
    (void)index;
    const matrix *table = stock->embedding.w;
    layout_add(l, "q_packed", "", TENSOR_U8, table->rows, table->cols / 2);
    layout_add(l, "mn", "", TENSOR_F16, table->rows, table->cols / QUANT_GROUP);
    layout_add(l, "mx", "", TENSOR_F16, table->rows, table->cols / QUANT_GROUP);
    return (part_file){"packed/ne/embed_int4.safetensors", (uint64_t)table->rows * (uint64_t)table->cols};
}

static void embedding_row(void *context, int index, int thread) {
    const row_job *job = context;
    const float *row = job_row(job, index, thread);
    for (size_t g = 0, at = (size_t)index * job->groups; row && g < job->groups; g++, at++)
        group_encode_int4(row + g * QUANT_GROUP, job->codes + at * INT4_GROUP_BYTES, &job->scales[at],
                          &job->high[at]);
}

static mach_status embedding_fill(conversion *c, int index, arena *memory, writer *w, mach_error *err) {
    (void)index;
    row_job job = {.c = c, .w = c->stock->embedding.w};
    TRY(job_start(&job, INT4_GROUP_BYTES, c->stock->embedding.name, memory, err));
    pool_run(c->encoder.threads, job.w->rows, embedding_row, &job);

    size_t groups = (size_t)job.w->rows * job.groups;
    TRY(writer_append(w, job.codes, groups * INT4_GROUP_BYTES, err));
    TRY(writer_append(w, job.scales, groups * sizeof(f16), err));
    TRY(writer_append(w, job.high, groups * sizeof(f16), err));
    return conversion_advance(c, job.w, err);
}

const part embedding_part = {embedding_count, embedding_declare, embedding_fill};
