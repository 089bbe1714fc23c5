/* The files of the two matrices that have a row for each token: the 5-bit head and the 4-bit embedding. */
#include <stdio.h>

#include "checkpoint/pack_layout.h"
#include "convert/encoder/groups.h"
#include "convert/encoder/head.h"
#include "convert/part.h"

enum { HEAD_FILES = 8, RUN_ALIGNMENT = 64 };

/* Byte-pair encoding numbers tokens from the commonest down, so the first rows make most predictions. One
 * row in EXACT_SHARE is protected, up to MAX_EXACT_ROWS; they all fall in the first file. Not every reader
 * of the published layout knows protected rows, so it has none. */
enum { EXACT_SHARE = 32, MAX_EXACT_ROWS = 1024 };

typedef struct head_run {
    int first;
    int rows;
    int exact_rows;
} head_run;

/* The head */

static int run_rows(const matrix *head) {
    return ROUND_UP(CEIL_DIV(head->rows, HEAD_FILES), RUN_ALIGNMENT);
}

static head_run run_at(const inventory *inv, int index) {
    const matrix *head = inv->head;
    int first = index * run_rows(head);
    return (head_run){.first = first,
                      .rows = MIN(run_rows(head), head->rows - first),
                      .exact_rows = index == 0 && !inv->published_layout
                                        ? MIN(head->rows / EXACT_SHARE, MAX_EXACT_ROWS)
                                        : 0};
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

static int head_count(const inventory *inv) {
    return inv->head ? CEIL_DIV(inv->head->rows, run_rows(inv->head)) : 0;
}

static part_file head_declare(const inventory *inv, int index, layout *l) {
    const matrix *head = inv->head;
    head_run run = run_at(inv, index);
    int64_t groups = head->cols / QUANT_GROUP;
    char stem[48];
    snprintf(stem, sizeof stem, "LMHEADCHUNK:%d:%d", run.first, run.first + run.rows);
    if (run.exact_rows > 0) layout_add(l, stem, "|prot_dense", type_of(head), run.exact_rows, head->cols);
    layout_add(l, stem, "|qp", TENSOR_U8, run.rows, groups * INT5_GROUP_BYTES);
    if (run.exact_rows > 0) layout_add(l, stem, "|prot_rows", TENSOR_I32, run.exact_rows, 0);
    layout_add(l, stem, "|gscale", TENSOR_F16, run.rows, groups);
    part_file file = {.weights = (uint64_t)run.rows * (uint64_t)head->cols};
    snprintf(file.name, sizeof file.name, HEAD_FILE_FORMAT, HEAD_FOLDER, index, head_count(inv));
    return file;
}

static mach_status head_fill(conversion *c, int index, arena *memory, writer *w, mach_err *err) {
    const inventory *inv = c->inv;
    head_run run = run_at(inv, index);
    matrix piece = matrix_rows(inv->head, run.first, run.rows),
           exact = matrix_rows(inv->head, 0, run.exact_rows);
    TRY(calibration_measure(c->calibration, inv->model->config.layers, err));
    matrix fitted = piece; /* as it must stay if it is the embedding too */
    if (inv->embedding && !calibration_fit_head(c->calibration, &piece, memory, &fitted))
        return FAIL_MEMORY(err);
    head_rows rows = {.w = &fitted,
                      .norm = inv->model->final_norm,
                      .inputs = calibration_hessian(c->calibration, inv->head),
                      .tied = !inv->embedding};
    row_run coded;
    TRY(head_encode(&c->encoder, &rows, memory, &coded, err));

    int32_t exact_rows[MAX_EXACT_ROWS];
    for (int i = 0; i < run.exact_rows; i++) exact_rows[i] = i;
    size_t groups = (size_t)run.rows * (size_t)piece.cols / QUANT_GROUP;
    TRY(writer_append(w, exact.plain.data, matrix_bytes(&exact), err));
    TRY(writer_append(w, coded.codes, groups * INT5_GROUP_BYTES, err));
    TRY(writer_append(w, exact_rows, (size_t)run.exact_rows * sizeof *exact_rows, err));
    TRY(writer_append(w, coded.scales, groups * sizeof(f16), err));
    return conversion_advance(c, &piece, err);
}

const part head_part = {.count = head_count, .declare = head_declare, .fill = head_fill};

/* The embedding */

static int embedding_count(const inventory *inv) {
    return inv->embedding ? 1 : 0;
}

static part_file embedding_declare(const inventory *inv, int index, layout *l) {
    (void)index;
    const matrix *table = inv->embedding;
    layout_add(l, "q_packed", "", TENSOR_U8, table->rows, table->cols / 2);
    layout_add(l, "mn", "", TENSOR_F16, table->rows, table->cols / QUANT_GROUP);
    layout_add(l, "mx", "", TENSOR_F16, table->rows, table->cols / QUANT_GROUP);
    if (inv->published_layout) { /* no exceptions, but some readers look for them */
        layout_add(l, "exc_idx", "", TENSOR_I32, 0, 0);
        layout_add(l, "exc_bits", "", TENSOR_I16, 0, 0);
    }
    return (part_file){.name = INT4_EMBEDDING_FILE, .weights = (uint64_t)table->rows * (uint64_t)table->cols};
}

/* The table as it is being coded, one row a task. */
typedef struct table_job {
    const encoder *e;
    const matrix *w;
    size_t groups;
    float *rows;    /* [threads][cols] scratch */
    uint8_t *codes; /* [groups][INT4_GROUP_BYTES] */
    f16 *low;       /* [groups] */
    f16 *high;      /* [groups] */
} table_job;

static void embedding_row(void *context, int index, int thread) {
    const table_job *job = context;
    if (job->e->cancelled()) return;
    size_t cols = (size_t)job->w->cols, at = (size_t)index * cols / QUANT_GROUP;
    float *row = job->rows + (size_t)thread * cols;
    matrix_row(job->w, index, row);
    for (size_t j = 0; j < cols; j += QUANT_GROUP, at++)
        group_encode_int4(row + j, job->codes + at * INT4_GROUP_BYTES, &job->low[at], &job->high[at]);
}

static mach_status embedding_encode(conversion *c, arena *memory, table_job *out, mach_err *err) {
    *out = (table_job){.e = &c->encoder, .w = c->inv->embedding};
    size_t cols = (size_t)out->w->cols;
    out->groups = (size_t)out->w->rows * cols / QUANT_GROUP;
    out->rows = arena_alloc(memory, (size_t)pool_threads(out->e->threads) * cols, sizeof(float));
    out->codes = arena_alloc(memory, out->groups, INT4_GROUP_BYTES);
    out->low = arena_alloc(memory, 2 * out->groups, sizeof(f16));
    if (!out->rows || !out->codes || !out->low) return FAIL_MEMORY(err);
    out->high = out->low + out->groups;
    pool_run(out->e->threads, out->w->rows, embedding_row, out);
    return out->e->cancelled() ? FAIL(err, MACH_ERR_CANCELLED, INTERRUPTED) : MACH_OK;
}

static mach_status embedding_fill(conversion *c, int index, arena *memory, writer *w, mach_err *err) {
    (void)index;
    table_job job;
    TRY(embedding_encode(c, memory, &job, err));
    TRY(writer_append(w, job.codes, job.groups * INT4_GROUP_BYTES, err));
    TRY(writer_append(w, job.low, 2 * job.groups * sizeof(f16), err));
    return conversion_advance(c, job.w, err);
}

const part embedding_part = {.count = embedding_count, .declare = embedding_declare, .fill = embedding_fill};

/* The same embedding with each group's levels as a table, which is the only form that the original Mach
 * reads. It is nearly twice as large, so it is written only for the one family that the original runs. */

static int lut4_count(const inventory *inv) {
    return inv->embedding && inventory_for_original(inv);
}

static part_file lut4_declare(const inventory *inv, int index, layout *l) {
    (void)index;
    const matrix *table = inv->embedding;
    char stem[32], group[16];
    snprintf(stem, sizeof stem, "EMBEDCHUNK:0:%d", table->rows);
    snprintf(group, sizeof group, "%d", QUANT_GROUP);
    layout_add_metadata(l, "group", group);
    layout_add(l, stem, ".lut", TENSOR_BF16, (int64_t)table->rows * table->cols / QUANT_GROUP, INT4_LEVELS);
    layout_add(l, stem, ".codes", TENSOR_U8, table->rows, table->cols / 2);
    return (part_file){.name = LUT4_EMBEDDING_FILE}; /* its weights are counted with the other form */
}

static mach_status lut4_fill(conversion *c, int index, arena *memory, writer *w, mach_err *err) {
    (void)index;
    table_job job;
    TRY(embedding_encode(c, memory, &job, err));
    bf16 *tables = arena_alloc(memory, job.groups * INT4_LEVELS, sizeof *tables);
    if (!tables) return FAIL_MEMORY(err);
    for (size_t g = 0; g < job.groups; g++) {
        float low = f16_to_float(job.low[g]), spacing = (f16_to_float(job.high[g]) - low) / (INT4_LEVELS - 1);
        for (int level = 0; level < INT4_LEVELS; level++)
            tables[g * INT4_LEVELS + level] = bf16_from_float(low + (float)level * spacing);
    }
    for (size_t i = 0; i < job.groups * INT4_GROUP_BYTES; i++) /* here the low nibble comes first */
        job.codes[i] = (uint8_t)(job.codes[i] << 4 | job.codes[i] >> 4);
    TRY(writer_append(w, tables, job.groups * INT4_LEVELS * sizeof *tables, err));
    return writer_append(w, job.codes, job.groups * INT4_GROUP_BYTES, err);
}

const part lut4_part = {.count = lut4_count, .declare = lut4_declare, .fill = lut4_fill};
