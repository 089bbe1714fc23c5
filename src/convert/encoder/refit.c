/* Sums the normal equations, and solves them with the shrunk Hessian of hessian.c. So few samples
 * give a small correction. */
#include "convert/encoder/refit.h"

#include <math.h>

#include "convert/encoder/groups.h"
#include "convert/encoder/ldl.h"

bool refit_init(refit *r, int rows, int cols, arena *memory) {
    *r = (refit){.rows = rows, .correction = gemm_alloc(cols, rows, memory)};
    return r->correction.data && hessian_init(&r->inputs, cols, NULL, memory);
}

void refit_add(refit *r, const struct encoder *e, float_rows x, float_rows errors, const float *factors,
               int count) {
    hessian_add(&r->inputs, e, x, factors, count);
    rows_weigh(errors, factors, count, r->rows);
    gemm_run(e, GEMM_ADD,
             &(gemm_args){.c = r->correction,
                          .a = x,
                          .b = errors,
                          .transposed = true,
                          .rows = ROUND_UP(r->inputs.cols, TILE),
                          .cols = ROUND_UP(r->rows, TILE),
                          .depth = count});
}

bool refit_solve(refit *r, pool *threads, float damping, float step, arena *memory) {
    const int n = ROUND_UP(r->inputs.cols, TILE);
    const size_t count = (size_t)n * r->correction.stride;
    hessian_finish(&r->inputs);
    if (!hessian_usable(&r->inputs)) {
        memset(r->correction.data, 0, count * sizeof(float));
        return true;
    }
    float_rows h = gemm_alloc(n, n, memory);
    if (!h.data) return false;
    for (int first = 0; first < n; first += TILE) hessian_rows(&r->inputs, first, submatrix(h, first, 0));
    const float factor = step * hessian_sum_factor(&r->inputs);
    for (size_t i = 0; i < count; i++) r->correction.data[i] *= factor;
    ldl_solve(threads, h, n, damping, r->correction, ROUND_UP(r->rows, TILE));
    return true;
}

static matrix codable_or(const matrix *w, const float *values) {
    for (size_t i = 0; i < (size_t)w->rows * (size_t)w->cols; i++)
        if (!(fabsf(values[i]) <= MAX_WEIGHT)) return *w;
    return (matrix){MATRIX_PLAIN, w->rows, w->cols, .plain = {values, FLOAT_F32}};
}

bool refit_apply(const refit *r, const matrix *w, arena *memory, matrix *out) {
    float_rows sum = {arena_alloc(memory, (size_t)w->rows, (size_t)w->cols * sizeof(float)), (size_t)w->cols};
    if (!sum.data) return false;
    for (int i = 0; i < w->rows; i++) {
        matrix_row(w, i, row_at(sum, i));
        for (int j = 0; j < w->cols; j++) row_at(sum, i)[j] += row_at(r->correction, j)[i];
    }
    *out = codable_or(w, sum.data);
    return true;
}

typedef struct fold_job {
    const matrix *w;
    float_rows correction; /* [cols][cols], not transposed */
    float_rows strips;     /* [threads][GEMM_PANEL][cols] */
    float_rows product;    /* [rows, rounded up to GEMM_PANEL][cols] */
} fold_job;

static void strip_fold(void *context, int index, int thread) {
    const fold_job *f = context;
    const int first = index * GEMM_PANEL, cols = f->w->cols;
    float_rows strip = submatrix(f->strips, thread * GEMM_PANEL, 0),
               product = submatrix(f->product, first, 0);
    for (int i = 0; i < MIN(GEMM_PANEL, f->w->rows - first); i++) {
        matrix_row(f->w, first + i, row_at(strip, i));
        memcpy(row_at(product, i), row_at(strip, i), (size_t)cols * sizeof(float));
    }
    gemm_add(&(gemm_args){
        .c = product, .a = strip, .b = f->correction, .rows = GEMM_PANEL, .cols = cols, .depth = cols});
}

bool refit_fold(const refit *r, pool *threads, const matrix *w, arena *memory, matrix *out) {
    const size_t cols = (size_t)w->cols;
    fold_job f = {
        .w = w,
        .correction = gemm_alloc(w->cols, w->cols, memory),
        .strips = gemm_alloc(pool_threads(threads) * GEMM_PANEL, w->cols, memory),
        .product = {arena_alloc(memory, (size_t)ROUND_UP(w->rows, GEMM_PANEL), cols * sizeof(float)), cols}};
    if (!f.correction.data || !f.strips.data || !f.product.data) return false;
    transpose(r->correction, w->cols, w->cols, f.correction);
    pool_run(threads, CEIL_DIV(w->rows, GEMM_PANEL), strip_fold, &f);
    *out = codable_or(w, f.product.data);
    return true;
}
