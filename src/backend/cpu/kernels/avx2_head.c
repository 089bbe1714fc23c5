/* The 5-bit head with AVX2: sixteen codes at a time, in 16-bit lanes. */
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/x86.h"

enum { HEAD_ROWS = 4, PREFETCH_BYTES = 2048 };

/* Code j starts at bit 5j. A lane takes the two bytes that hold it, and a product moves it to the top. */
#define FOUR_CODES(of, j) of(j), of((j) + 1), of((j) + 2), of((j) + 3)
#define SIXTEEN_CODES(of) FOUR_CODES(of, 0), FOUR_CODES(of, 4), FOUR_CODES(of, 8), FOUR_CODES(of, 12)
#define CODE_BYTES(j) (5 * (j) / 8 * 0x101 + 0x100)
#define CODE_RAISE(j) (1 << (11 - 5 * (j) % 8))

/* Codes 16i to 16i + 15 of a group. The last ten bytes are loaded with the six before them, not the six
 * after. */
static inline __m256i sixteen_codes(const uint8_t *group, size_t i) {
    __m256i pick = _mm256_setr_epi16(SIXTEEN_CODES(CODE_BYTES));
    if (i == 3) pick = _mm256_add_epi8(pick, _mm256_set1_epi8(6));
    __m256i bytes = _mm256_broadcastsi128_si256(load_128(group + 10 * i - (i == 3 ? 6 : 0)));
    __m256i raise = _mm256_setr_epi16(SIXTEEN_CODES(CODE_RAISE));
    return _mm256_srli_epi16(_mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, pick), raise), 11);
}

/* `rows` rows of activations from `row` on, with the whole slice. */
static inline __attribute__((always_inline)) void head_rows(const slice *s, int row, int rows) {
    size_t groups = s->w->cols / QUANT_GROUP;
    const head_input *x[HEAD_ROWS];
    for (int r = 0; r < rows; r++) x[r] = (const head_input *)(s->x + (row + r) * s->x_bytes);
    const row_run *run = head_run(s->w, s->first);
    for (int i = 0; i < s->count; i++) {
        if (s->first + i == run->first + run->rows) run = head_run(s->w, s->first + i);
        const uint8_t *codes = run->codes + (s->first + i - run->first) * groups * HEAD_GROUP_BYTES;
        const f16 *scales = run->scales + (s->first + i - run->first) * groups;
        __builtin_prefetch(scales + 4 * groups);
        __m256 sums[HEAD_ROWS] = {{0}};
        for (size_t g = 0; g < groups; g++, codes += HEAD_GROUP_BYTES) {
            __builtin_prefetch(codes + PREFETCH_BYTES);
            __m256 scale = _mm256_cvtph_ps(_mm_set1_epi16((short)scales[g]));
            __m256i w[4] = {sixteen_codes(codes, 0), sixteen_codes(codes, 1), sixteen_codes(codes, 2),
                            sixteen_codes(codes, 3)};
            for (int r = 0; r < rows; r++) {
                const head_group *in = &x[r]->groups[g];
                __m256i exact = load_256(in->bias);
                for (size_t j = 0; j < 4; j++)
                    exact = _mm256_add_epi32(exact, _mm256_madd_epi16(w[j], load_256(in->x + 16 * j)));
                sums[r] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(exact), scale, sums[r]);
            }
        }
        for (int r = 0; r < rows; r++)
            s->y[(row + r) * s->y_stride + i] = sum_of_eight(sums[r]) * x[r]->scale;
    }
}

void avx2_head(const slice *s) {
    int row = 0;
    for (; row + HEAD_ROWS <= s->rows; row += HEAD_ROWS) head_rows(s, row, HEAD_ROWS);
    for (; row + 2 <= s->rows; row += 2) head_rows(s, row, 2);
    if (row < s->rows) head_rows(s, row, 1);
}
