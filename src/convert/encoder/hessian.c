/* Accumulates a Hessian, and regularises it by shrinkage.
 *
 * With fewer samples than columns the sum is singular, and error feedback would push errors into directions
 * that merely were not seen. So pseudo-samples from a prior are added: for an expert, the Hessian of its
 * whole layer's inputs, and otherwise its own diagonal. They hardly change an expert that is often chosen. */
#include "convert/encoder/hessian.h"

#include <math.h>

enum { COLUMNS_PER_PRIOR_SAMPLE = 4 };
enum { ISOTROPIC_SAMPLES = 8 }; /* further pseudo-samples, with one variance in every column */

size_t hessian_bytes(int cols) {
    return (size_t)ROUND_UP(cols, TILE) * gemm_stride(cols) * sizeof(float);
}

bool hessian_init(hessian *h, int cols, const hessian *prior, arena *memory) {
    *h = (hessian){.cols = cols, .prior = prior, .sum = gemm_alloc(cols, cols, memory)};
    return h->sum.data != NULL;
}

void rows_weigh(float_rows x, const float *factors, int count, int cols) {
    for (int i = 0; factors && i < count; i++) {
        float *row = row_at(x, i);
        const float factor = factors[i];
        for (int j = 0; j < cols; j++) row[j] *= factor;
    }
}

void hessian_add(hessian *h, const struct encoder *e, float_rows x, const float *factors, int count) {
    for (int i = 0; i < count; i++) {
        const double mass = factors ? (double)factors[i] * factors[i] : 1;
        h->mass += mass;
        h->mass_squares += mass * mass;
    }
    rows_weigh(x, factors, count, h->cols);
    const int n = ROUND_UP(h->cols, TILE);
    gemm_run(
        e, GEMM_ADD_LOWER,
        &(gemm_args){.c = h->sum, .a = x, .b = x, .transposed = true, .rows = n, .cols = n, .depth = count});
}

/* It clears what the samples' padding added. */
void hessian_finish(hessian *h) {
    const int n = ROUND_UP(h->cols, TILE);
    for (int i = 0; i < n; i++)
        for (int j = i < h->cols ? h->cols : 0; j < n; j++) row_at(h->sum, i)[j] = 0;
    double trace = 0;
    for (int i = 0; i < h->cols; i++) trace += row_at(h->sum, i)[i];
    h->mean = trace > 1e-30 && trace < 1e30 ? (float)(trace / h->cols) : 0;
}

const hessian *hessian_usable(const hessian *h) {
    return !h || h->mean > 0 ? h : hessian_usable(h->prior);
}

/* The estimate, whose diagonal averages about 1, is
 *     own * sum + from_prior * prior->sum + diagonal * diag(sum) + isotropic * I. */
typedef struct shrinkage {
    const hessian *prior;
    float own;
    float from_prior;
    float diagonal;
    float isotropic;
} shrinkage;

static shrinkage shrinkage_of(const hessian *h) {
    const hessian *prior = hessian_usable(h->prior);
    float samples = (float)(h->mass * h->mass / h->mass_squares); /* Kish's effective sample size */
    float prior_samples = (float)h->cols / COLUMNS_PER_PRIOR_SAMPLE;
    float non_isotropic = samples / (samples + ISOTROPIC_SAMPLES),
          own = samples / (samples + prior_samples + ISOTROPIC_SAMPLES);
    if (prior)
        return (shrinkage){.prior = prior, .own = own / h->mean, .from_prior = (1 - own) / prior->mean};
    return (shrinkage){.prior = h,
                       .own = own / h->mean,
                       .diagonal = (non_isotropic - own) / h->mean,
                       .isotropic = 1 - non_isotropic};
}

float hessian_sum_factor(const hessian *h) {
    return shrinkage_of(h).own;
}

float hessian_diagonal(const hessian *h, int i) {
    shrinkage b = shrinkage_of(h);
    return (b.own + b.diagonal) * row_at(h->sum, i)[i] + b.from_prior * row_at(b.prior->sum, i)[i] +
           b.isotropic;
}

void hessian_rows(const hessian *h, int first, float_rows out) {
    shrinkage b = shrinkage_of(h);
    for (int i = 0; i < TILE; i++) {
        const float *own = row_at(h->sum, first + i), *from_prior = row_at(b.prior->sum, first + i);
        for (int j = 0; j < first + TILE; j++)
            row_at(out, i)[j] = b.own * own[j] + b.from_prior * from_prior[j];
        if (first + i < h->cols) row_at(out, i)[first + i] = hessian_diagonal(h, first + i);
    }
    for (int j = first + TILE; j < ROUND_UP(h->cols, TILE); j++) {
        const float *own = row_at(h->sum, j) + first, *from_prior = row_at(b.prior->sum, j) + first;
        for (int i = 0; i < TILE; i++) row_at(out, i)[j] = b.own * own[i] + b.from_prior * from_prior[i];
    }
}
