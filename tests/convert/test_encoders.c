/* The matrix and group encoders, against the engine's own decoders. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "convert/codebook.h"
#include "convert/columns.h"
#include "convert/gaussian.h"
#include "convert/groups.h"
#include "convert/spine.h"

enum { MOST_WEIGHTS = 192 * 320 };

static float source[MOST_WEIGHTS], decoded[MOST_WEIGHTS];

static double relative_error(size_t count) {
    double error = 0, power = 0;
    for (size_t i = 0; i < count; i++) {
        error += pow((double)decoded[i] - source[i], 2);
        power += pow(source[i], 2);
    }
    return error == 0 ? 0 : error / power;
}

static bool never(void) {
    return false;
}

static double spine_error(int rows, int cols) {
    float values[SPINE_ENTRIES * SPINE_WIDTH];
    codebook_values(values);
    pool *threads;
    viterbi *search;
    assert_int_equal(pool_open(2, &threads, NULL), MACH_OK);
    assert_int_equal(viterbi_open(values, VITERBI_FASTEST, &search, NULL), MACH_OK);

    arena memory = {0};
    float *power = arena_alloc(&memory, (size_t)cols, sizeof *power);
    matrix w = {MATRIX_PLAIN, rows, cols, .plain = {source, FLOAT_F32}},
           coded = {MATRIX_TRELLIS, rows, cols, {{0}}};
    assert_int_equal(columns_measure(threads, &w, "w", power, NULL), MACH_OK);
    assert_int_equal(
        spine_encode(&(spine_encoder){threads, search, never}, &w, power, 7, &memory, &coded.trellis, NULL),
        MACH_OK);
    codebook book = {SPINE_WORDS, SPINE_STRIDE, SPINE_WIDTH, SPINE_ENTRIES, .values = values};
    coded.trellis.book = &book;
    assert_true(matrix_expand(&coded, decoded));
    arena_free(&memory);
    viterbi_close(search);
    pool_close(threads);
    return relative_error((size_t)rows * (size_t)cols);
}

static void any_shape_is_coded(void **state) {
    (void)state;
    static const int shapes[][2] = {{64, 64}, {128, 256}, {192, 320}, {65, 191}, {130, 7}, {1, 200}, {1, 1}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        gaussian_fill(i, 0.02F, source, MOST_WEIGHTS);
        assert_true(spine_error(shapes[i][0], shapes[i][1]) < 0.006);
    }
}

static void any_magnitude_is_coded(void **state) {
    (void)state;
    static const float deviations[] = {0, 1e-18F, 1e-6F, 1e4F};
    for (size_t i = 0; i < COUNT_OF(deviations); i++) {
        gaussian_fill(i, deviations[i], source, MOST_WEIGHTS);
        assert_true(spine_error(128, 192) < 0.006);
    }
    gaussian_fill(0, 1e-42F, source, MOST_WEIGHTS); /* too small to measure, so it becomes zero */
    assert_true(spine_error(64, 64) == 1);
}

/* Rows and columns of many sizes, with whole blocks loud or empty. Rotation alone would leave over 0.005. */
static void uneven_matrices_gain_from_their_scales(void **state) {
    (void)state;
    enum { ROWS = 192, COLS = 320 };
    float row_logs[ROWS], column_logs[COLS];
    gaussian_fill(1, 0.7F, row_logs, ROWS);
    gaussian_fill(2, 0.7F, column_logs, COLS);
    gaussian_fill(3, 1, source, MOST_WEIGHTS);
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < COLS; j++)
            source[i * COLS + j] *=
                expf(row_logs[i] + column_logs[j]) * (i < 64 ? 8.0F : 1) * (float)(j >= 64);
    assert_true(spine_error(ROWS, COLS) < 0.003);
}

static void one_weight_alone_is_coded(void **state) {
    (void)state;
    memset(source, 0, sizeof source);
    source[1000] = -MAX_WEIGHT;
    assert_true(spine_error(192, 320) < 0.02);
}

/* The groups are read as one long row. */
enum { GROUPS = 500, ROW = GROUPS * QUANT_GROUP };

static double int5_error(const float *importance) {
    static uint8_t codes[GROUPS][INT5_GROUP_BYTES];
    static f16 scales[GROUPS];
    for (size_t g = 0; g < GROUPS; g++)
        group_encode_int5(source + g * QUANT_GROUP, importance, codes[g], &scales[g]);
    row_run run = {.rows = 1, .codes = (const uint8_t *)codes, .scales = scales};
    matrix_row(&(matrix){MATRIX_INT5, 1, ROW, .coded = {.runs = &run, .run_count = 1}}, 0, decoded);
    return relative_error(ROW);
}

static double int4_error(void) {
    static uint8_t codes[GROUPS][INT4_GROUP_BYTES];
    static f16 low[GROUPS], high[GROUPS];
    for (size_t g = 0; g < GROUPS; g++)
        group_encode_int4(source + g * QUANT_GROUP, codes[g], &low[g], &high[g]);
    matrix_row(&(matrix){MATRIX_INT4, 1, ROW, .int4 = {(const uint8_t *)codes, low, high, 0, NULL, NULL}}, 0,
               decoded);
    return relative_error(ROW);
}

/* Grids fitted to the extremes give 0.0022 and 0.0080. */
static void groups_beat_their_extremes(void **state) {
    (void)state;
    float even[QUANT_GROUP];
    for (int j = 0; j < QUANT_GROUP; j++) even[j] = 1;
    static const float deviations[] = {0, 1e-3F, 1, 1e4F};
    for (size_t i = 0; i < COUNT_OF(deviations); i++) {
        gaussian_fill(i, deviations[i], source, ROW);
        assert_true(int5_error(even) < 0.0021);
        assert_true(int4_error() < 0.0068);
    }
    for (int i = 0; i < ROW; i++) source[i] = i < ROW / 2 ? MAX_WEIGHT : i % 2 ? MAX_WEIGHT : -MAX_WEIGHT;
    assert_true(int5_error(even) < 1e-6 && int4_error() < 1e-6);
}

static void an_important_column_is_favoured(void **state) {
    (void)state;
    float importance[QUANT_GROUP];
    for (int j = 0; j < QUANT_GROUP; j++) importance[j] = j == 5 ? 1 : 0.01F;
    gaussian_fill(1, 1, source, ROW);
    double overall = int5_error(importance), favoured = 0;
    for (int i = 5; i < ROW; i += QUANT_GROUP) favoured += pow(decoded[i] - source[i], 2) / GROUPS;
    assert_true(favoured < overall / 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_shape_is_coded),
        cmocka_unit_test(any_magnitude_is_coded),
        cmocka_unit_test(uneven_matrices_gain_from_their_scales),
        cmocka_unit_test(one_weight_alone_is_coded),
        cmocka_unit_test(groups_beat_their_extremes),
        cmocka_unit_test(an_important_column_is_favoured),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
