/* Factors H as R'R with R lower triangular, a panel of rows at a time from the last. An error e then costs
 * |R e|^2, and block b of R e is R[b][b] (e[b] + F[b] e), with F[b] = inverse(R[b][b]) R[b] left of the
 * block. */
#include "convert/encoder/feedback.h"

#include <math.h>

typedef struct factoring {
    float_rows h;
    int n, block;
    float least;    /* no pivot is smaller, but for rounding */
    int first, end; /* the panel's rows */
} factoring;

static void row_subtract(float *restrict row, float times, const float *restrict other, int count) {
    for (int j = 0; j < count; j++) row[j] -= times * other[j];
}

static void row_scale(float *row, float times, int count) {
    for (int j = 0; j < count; j++) row[j] *= times;
}

/* Takes from some of the panel's columns what the finished rows below it explain. */
static void panel_reduce(const factoring *f, int col, int cols) {
    for (int i = f->first; i < f->end; i++) row_scale(row_at(f->h, i) + col, -1, cols);
    if (f->end < f->n)
        dense_add(&(dense_product){dense_from(f->h, f->first, col), dense_from(f->h, f->end, f->first),
                                   dense_from(f->h, f->end, col), true, f->end - f->first, cols,
                                   f->n - f->end});
    for (int i = f->first; i < f->end; i++) row_scale(row_at(f->h, i) + col, -1, cols);
}

static void corner_factor(const factoring *f) {
    panel_reduce(f, f->first, f->end - f->first);
    for (int i = f->end - 1; i >= f->first; i--) {
        float *row = row_at(f->h, i);
        for (int k = i + 1; k < f->end; k++)
            row_subtract(row + f->first, row_at(f->h, k)[i], row_at(f->h, k) + f->first, i + 1 - f->first);
        row[i] = sqrtf(fmaxf(row[i], f->least));
        row_scale(row + f->first, 1 / row[i], i - f->first);
    }
}

/* One run of the panel's columns, left of its corner. */
static void side_solve(void *context, int run, int thread) {
    (void)thread;
    const factoring *f = context;
    int col = run * DENSE_PANEL;
    panel_reduce(f, col, DENSE_PANEL);
    for (int i = f->end - 1; i >= f->first; i--) {
        float *row = row_at(f->h, i);
        for (int k = i + 1; k < f->end; k++)
            row_subtract(row + col, row_at(f->h, k)[i], row_at(f->h, k) + col, DENSE_PANEL);
        row_scale(row + col, 1 / row[i], DENSE_PANEL);
    }
}

static void block_divide(void *context, int index, int thread) {
    (void)thread;
    const factoring *f = context;
    int first = index * f->block;
    for (int i = first; i < first + f->block; i++) {
        float *row = row_at(f->h, i);
        for (int k = first; k < i; k++) row_subtract(row, row[k], row_at(f->h, k), first);
        row_scale(row, 1 / row[i], first);
    }
}

void feedback_factor(pool *threads, float_rows h, int n, int block, float damping) {
    double trace = 0;
    for (int i = 0; i < n; i++) trace += row_at(h, i)[i];
    factoring f = {h, n, block, damping * (float)(trace / n), .end = n};
    for (int i = 0; i < n; i++) row_at(h, i)[i] += f.least;
    for (; f.end > 0; f.end = f.first) {
        f.first = (f.end - 1) / DENSE_PANEL * DENSE_PANEL;
        corner_factor(&f);
        pool_run(threads, f.first / DENSE_PANEL, side_solve, &f);
    }
    pool_run(threads, n / block, block_divide, &f);
}
