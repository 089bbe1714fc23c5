/* Checks a matrix's weights and measures its columns. */
#include "convert/columns.h"

#include <math.h>
#include <stdlib.h>

enum { BANDS = 16 }; /* runs of rows, summed apart and then in order */

typedef struct survey {
    const matrix *w;
    float *rows;  /* [BANDS][cols] scratch */
    double *sums; /* [BANDS][cols] */
    bool wild[BANDS];
} survey;

static void band_measure(void *context, int band, int thread) {
    (void)thread;
    survey *s = context;
    size_t cols = (size_t)s->w->cols;
    float *row = s->rows + (size_t)band * cols;
    double *sums = s->sums + (size_t)band * cols;
    int wild = 0;
    for (int i = s->w->rows * band / BANDS; i < s->w->rows * (band + 1) / BANDS; i++) {
        matrix_row(s->w, i, row);
        for (size_t j = 0; j < cols; j++) {
            wild |= !(fabsf(row[j]) <= MAX_WEIGHT);
            sums[j] += (double)row[j] * row[j];
        }
    }
    s->wild[band] = wild;
}

static mach_status survey_sum(const survey *s, const char *name, float *power, mach_error *err) {
    size_t cols = (size_t)s->w->cols;
    for (size_t j = 0; j < cols; j++) {
        double sum = 0;
        for (size_t band = 0; band < BANDS; band++) sum += s->sums[band * cols + j];
        if (!isfinite(sum)) return FAIL(err, MACH_ERR_FORMAT, NOT_FINITE, name);
        power[j] = (float)fmin(sum / s->w->rows, (double)MAX_WEIGHT * MAX_WEIGHT);
    }
    for (int band = 0; band < BANDS; band++)
        if (s->wild[band])
            return FAIL(
                err, MACH_ERR_FORMAT,
                "tensor %.200s holds a weight beyond +-%d, which a pack cannot store; is the model damaged?",
                name, MAX_WEIGHT);
    return MACH_OK;
}

mach_status columns_measure(pool *threads, const matrix *w, const char *name, float *power, mach_error *err) {
    size_t count = BANDS * (size_t)w->cols;
    survey s = {.w = w, .rows = calloc(count, sizeof(float)), .sums = calloc(count, sizeof(double))};
    mach_status status = s.rows && s.sums ? MACH_OK : FAIL_MEMORY(err);
    if (status == MACH_OK) {
        pool_run(threads, BANDS, band_measure, &s);
        status = survey_sum(&s, name, power, err);
    }
    free(s.sums);
    free(s.rows);
    return status;
}
