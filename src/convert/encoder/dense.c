/* The product, as patches whose sums stay in registers. */
#include "convert/encoder/dense.h"

#include <math.h>

enum { PATCH_ROWS = 4, RUN = 96 /* rows of b that stay in the nearest cache */ };

/* clang-format off */
/* Defines name(p, row, col, first), which adds a run's terms to PATCH_ROWS rows of `count` vectors. */
#define PATCH_KERNEL(name, vector, count, splat, fma) \
    void name(const dense_product *p, int row, int col, int first) { \
        size_t down = p->transposed ? 1 : p->a.stride, along = p->transposed ? p->a.stride : 1; \
        const float *a = p->a.data + row * down + first * along, *b = row_at(p->b, first) + col; \
        const size_t lanes = sizeof(vector) / sizeof(uint32_t); \
        vector sums[PATCH_ROWS][count], terms; \
        EACH_SUM(count) memcpy(&sums[i][j], row_at(p->c, row + i) + col + j * lanes, sizeof terms); \
        for (int left = MIN(RUN, p->depth - first); left > 0; left--, a += along, b += p->b.stride) { \
            EACH_SUM(count) { \
                memcpy(&terms, b + j * lanes, sizeof terms); \
                sums[i][j] = fma(splat(a[i * down]), terms, sums[i][j]); \
            } \
        } \
        EACH_SUM(count) memcpy(row_at(p->c, row + i) + col + j * lanes, &sums[i][j], sizeof terms); \
    }
#define EACH_SUM(count) UNROLLED for (int i = 0; i < PATCH_ROWS; i++) UNROLLED for (int j = 0; j < (count); j++)

typedef void patch_kernel(const dense_product *p, int row, int col, int first);

static PATCH_KERNEL(narrow_portable, float, TILE, (float), fmaf)

#ifdef __x86_64__
#include <immintrin.h>

FOR_AVX2 static PATCH_KERNEL(narrow_avx2, __m256, 2, _mm256_set1_ps, _mm256_fmadd_ps)
FOR_AVX512 static PATCH_KERNEL(wide_avx512, __m512, 4, _mm512_set1_ps, _mm512_fmadd_ps)
#else
#define narrow_avx2 narrow_portable
#define wide_avx512 NULL
#endif
    /* clang-format on */

    void dense_add_with(vector_width width, const dense_product *p) {
    patch_kernel *narrow = width == WIDTH_PORTABLE ? narrow_portable : narrow_avx2;
    patch_kernel *wide = width == WIDTH_AVX512 ? wide_avx512 : NULL;
    for (int first = 0; first < p->depth; first += RUN) {
        int col = 0;
        for (; wide && col + DENSE_PANEL <= p->cols; col += DENSE_PANEL)
            for (int row = 0; row < p->rows; row += PATCH_ROWS) wide(p, row, col, first);
        for (; col < p->cols; col += TILE)
            for (int row = 0; row < p->rows; row += PATCH_ROWS) narrow(p, row, col, first);
    }
}

void dense_add(const dense_product *p) {
    dense_add_with(widest_vectors(), p);
}
