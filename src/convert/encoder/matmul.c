/* A matmul is cut into blocks, which bounds the GPU's memory. One that stays on the CPU is cut again, into
 * tasks. */
#include "convert/encoder/matmul.h"

#include "convert/encoder/encoder.h"
#include "convert/encoder/gpu.h"

enum { BLOCK_SIDE = 2048, TASK_SIDE = 2 * GEMM_PANEL };
enum { MIN_GPU_SIDE = 64 }; /* a thinner block takes longer to move than to multiply */

typedef struct block {
    gemm_args p;
    bool from_zero;
    bool lower;
} block;

/* The part of a matmul that starts at c[row][col] and at a term. Its sides of c are at most `side`. */
static gemm_args gemm_part(const gemm_args *p, int row, int col, int term, int side) {
    return (gemm_args){.c = submatrix(p->c, row, col),
                       .a = p->transposed ? submatrix(p->a, term, row) : submatrix(p->a, row, term),
                       .b = submatrix(p->b, term, col),
                       .transposed = p->transposed,
                       .rows = MIN(side, p->rows - row),
                       .cols = MIN(side, p->cols - col),
                       .depth = MIN(BLOCK_SIDE, p->depth - term)};
}

static void block_task(void *context, int task, int thread) {
    (void)thread;
    const block *b = context;
    const int down = CEIL_DIV(b->p.rows, TASK_SIDE);
    const int row = task % down * TASK_SIDE, col = task / down * TASK_SIDE;
    if (b->lower && col > row) return;
    const gemm_args p = gemm_part(&b->p, row, col, 0, TASK_SIDE);
    for (int i = 0; b->from_zero && i < p.rows; i++)
        memset(row_at(p.c, i), 0, (size_t)p.cols * sizeof(float));
    gemm_add(&p);
}

static void block_run(const encoder *e, block *b) {
    const gemm_args *p = &b->p;
    if (MIN(MIN(p->rows, p->cols), p->depth) >= MIN_GPU_SIDE && encoder_gpu_gemm(e->gpu, p, b->from_zero))
        return;
    pool_run(e->threads, CEIL_DIV(p->rows, TASK_SIDE) * CEIL_DIV(p->cols, TASK_SIDE), block_task, b);
}

void gemm_run(const encoder *e, gemm_mode mode, const gemm_args *p) {
    const bool lower = mode == GEMM_ADD_LOWER;
    for (int row = 0; row < p->rows; row += BLOCK_SIDE)
        for (int col = 0; col < (lower ? row + 1 : p->cols); col += BLOCK_SIDE)
            for (int term = 0; term < p->depth; term += BLOCK_SIDE)
                block_run(e, &(block){.p = gemm_part(p, row, col, term, BLOCK_SIDE),
                                      .from_zero = mode == GEMM_SET && term == 0,
                                      .lower = lower && col == row});
}

typedef struct load_job {
    const matrix *w;
    float_rows strips; /* [threads][TILE][cols] */
    float_rows to;
} load_job;

static void strip_load(void *context, int index, int thread) {
    const load_job *j = context;
    const float_rows strip = submatrix(j->strips, thread * TILE, 0);
    const int first = index * TILE, rows = MIN(TILE, j->w->rows - first);
    for (int i = 0; i < rows; i++) matrix_row(j->w, first + i, row_at(strip, i));
    transpose(strip, rows, j->w->cols, submatrix(j->to, 0, first));
}

bool linear_load(const linear *l, pool *threads, const matrix *w, int first) {
    if (!l->transposed.data) return false;
    arena scratch = {0};
    load_job j = {.w = w,
                  .strips = gemm_alloc(pool_threads(threads) * TILE, w->cols, &scratch),
                  .to = submatrix(l->transposed, 0, first)};
    matrix expanded;
    bool loaded = j.strips.data != NULL;
    if (!format_table[w->format].decode_row) {
        float *values = arena_alloc(&scratch, (size_t)w->rows, (size_t)w->cols * sizeof(float));
        loaded = loaded && values && matrix_expand(w, values);
        expanded = (matrix){MATRIX_PLAIN, w->rows, w->cols, .plain = {values, FLOAT_F32}};
        j.w = &expanded;
    }
    if (loaded) pool_run(threads, CEIL_DIV(w->rows, TILE), strip_load, &j);
    arena_free(&scratch);
    return loaded;
}

void linear_apply(const linear *l, const encoder *e, float_rows x, int count, float_rows y) {
    gemm_run(e, GEMM_SET,
             &(gemm_args){.c = y,
                          .a = x,
                          .b = l->transposed,
                          .rows = ROUND_UP(count, TILE),
                          .cols = ROUND_UP(l->rows, TILE),
                          .depth = l->cols});
}
