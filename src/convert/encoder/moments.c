/* Sums the outer products of input rows, and makes a usable estimate of however few there were.
 *
 * With fewer rows than columns the sum is singular, and rounding would push its errors into directions that
 * merely were not seen. So the sum is topped up with imaginary rows from a prior: for an expert, the inputs
 * of its whole layer, and otherwise its own diagonal. An expert that is often chosen hardly notices them. */
#include "convert/encoder/moments.h"

#include <math.h>

enum { BATCH = 192 };
enum { COLUMNS_PER_IMAGINED_ROW = 4, EVEN_ROWS = 8 /* imagined too, with one power in every column */ };

static int padded(int cols) {
    return ROUND_UP(cols, DENSE_PANEL);
}

size_t moments_bytes(int cols) {
    return (size_t)(padded(cols) + BATCH) * dense_stride(padded(cols)) * sizeof(float);
}

bool moments_start(moments *m, int cols, const moments *prior, arena *memory) {
    float_rows all = {arena_alloc(memory, moments_bytes(cols), 1), dense_stride(padded(cols))};
    if (!all.data) return false;
    *m = (moments){.cols = cols, .prior = prior, .sum = all, .waiting = dense_from(all, padded(cols), 0)};
    return true;
}

static void panel_add(void *context, int panel, int thread) {
    (void)thread;
    const moments *m = context;
    int first = padded(m->cols) - (panel + 1) * DENSE_PANEL; /* the longest first */
    dense_add(&(dense_product){dense_from(m->sum, first, 0), dense_from(m->waiting, 0, first), m->waiting,
                               true, DENSE_PANEL, first + DENSE_PANEL, m->waiting_count});
}

static void waiting_add(moments *m, pool *threads) {
    pool_run(threads, padded(m->cols) / DENSE_PANEL, panel_add, m);
    m->waiting_count = 0;
}

void moments_add(moments *m, pool *threads, const float *x) {
    memcpy(row_at(m->waiting, m->waiting_count++), x, (size_t)m->cols * sizeof *x);
    m->count++;
    if (m->waiting_count == BATCH) waiting_add(m, threads);
}

void moments_finish(moments *m, pool *threads) {
    waiting_add(m, threads);
    double trace = 0;
    for (int i = 0; i < m->cols; i++) trace += row_at(m->sum, i)[i];
    m->mean = trace > 1e-30 && trace < 1e30 ? (float)(trace / m->cols) : 0;
}

const moments *moments_usable(const moments *m) {
    return !m || m->mean > 0 ? m : moments_usable(m->prior);
}

/* The estimate is own * sum + lent * the prior's sum, and more on the diagonal. Its diagonal averages
 * about 1. */
typedef struct blend {
    const moments *prior;
    float own, lent, diagonal, even;
} blend;

static blend blend_of(const moments *m) {
    const moments *prior = moments_usable(m->prior);
    float seen = (float)m->count, imagined = (float)m->cols / COLUMNS_PER_IMAGINED_ROW;
    float trust = seen / (seen + EVEN_ROWS), own = seen / (seen + imagined + EVEN_ROWS);
    if (prior) return (blend){prior, own / m->mean, .lent = (1 - own) / prior->mean};
    return (blend){m, own / m->mean, .diagonal = (trust - own) / m->mean, .even = 1 - trust};
}

float moments_diagonal(const moments *m, int i) {
    blend b = blend_of(m);
    return (b.own + b.diagonal) * row_at(m->sum, i)[i] + b.lent * row_at(b.prior->sum, i)[i] + b.even;
}

void moments_rows(const moments *m, int first, float_rows out) {
    blend b = blend_of(m);
    for (int i = 0; i < TILE; i++) {
        const float *own = row_at(m->sum, first + i), *lent = row_at(b.prior->sum, first + i);
        for (int j = 0; j < first + TILE; j++) row_at(out, i)[j] = b.own * own[j] + b.lent * lent[j];
        if (first + i < m->cols) row_at(out, i)[first + i] = moments_diagonal(m, first + i);
    }
    for (int j = first + TILE; j < ROUND_UP(m->cols, TILE); j++) {
        const float *own = row_at(m->sum, j) + first, *lent = row_at(b.prior->sum, j) + first;
        for (int i = 0; i < TILE; i++) row_at(out, i)[j] = b.own * own[i] + b.lent * lent[i];
    }
}
