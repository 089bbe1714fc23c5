/* Calibrated rounding: its linear algebra, and what it gains on inputs that it has not seen. */
#include "convert/encoder/head.h"
#include "convert/encoder/ldl.h"
#include "convert/encoder_fixture.h"

enum { ROWS = 64, COLS = 256, FAMILY = 3 };

static float source[ROWS * COLS], decoded[ROWS * COLS];

static void products_take_their_terms_in_order(void **state) {
    (void)state;
    enum { SIDE = 112, HEIGHT = 32, WIDTH = 80, DEPTH = 101 };
    static float a[SIDE][SIDE], b[SIDE][SIDE], c[SIDE][SIDE], expected[SIDE][SIDE];
    gaussian_fill(1, 1, (float *)a, sizeof a / sizeof(float));
    gaussian_fill(2, 1, (float *)b, sizeof b / sizeof(float));
    for (int transposed = 0; transposed < 2; transposed++) {
        memcpy(expected, b, sizeof b);
        for (int i = 0; i < HEIGHT; i++)
            for (int j = 0; j < WIDTH; j++)
                for (int k = 0; k < DEPTH; k++)
                    expected[i][j] = fmaf(transposed ? a[k][i] : a[i][k], b[k][j], expected[i][j]);
        for (vector_width width = WIDTH_PORTABLE; width <= widest_vectors(); width++) {
            memcpy(c, b, sizeof b);
            gemm_add_with(width, &(gemm_args){{(float *)c, SIDE},
                                              {(float *)a, SIDE},
                                              {(float *)b, SIDE},
                                              transposed,
                                              HEIGHT,
                                              WIDTH,
                                              DEPTH});
            assert_memory_equal(c, expected, sizeof c);
        }
    }
}

/* An error in a column is best made up for when the changes that follow from it leave the cost with no slope
 * in any later block's columns. */
static void feedback_leaves_no_slope(void **state) {
    (void)state;
    enum { N = 144 };
    static float h[N][N], f[N][N];
    const float damping = 0.01F;
    arena memory = {0};
    hessian inputs = hessian_draw(FAMILY, 300, N, NULL, &memory);
    for (int first = 0; first < N; first += TILE) hessian_rows(&inputs, first, (float_rows){h[first], N});
    double mean = 0;
    for (int i = 0; i < N; i++) mean += h[i][i] / N;
    for (int block = 1; block <= TILE; block *= TILE) {
        memcpy(f, h, sizeof h);
        ldl_factor(coder.threads, (float_rows){(float *)f, N}, N, block, damping);
        for (int column = 0; column < N; column += 13) {
            double error[N] = {0};
            int later = (column / block + 1) * block;
            error[column] = 1;
            for (int j = later; j < N; j++)
                for (int k = 0; k < j / block * block; k++) error[j] -= f[j][k] * error[k];
            for (int j = later; j < N; j++) {
                double slope = damping * mean * error[j];
                for (int k = 0; k < N; k++) slope += h[j][k] * error[k];
                assert_true(fabs(slope) < 1e-5);
            }
        }
    }
    arena_free(&memory);
}

/* Of `decoded`, relative and squared, on fresh inputs. */
static double output_error(int cols) {
    double error = 0, power = 0;
    for (int t = 0; t < 64; t++) {
        float x[COLS];
        input_draw(FAMILY, 1000000 + t, cols, x);
        for (int i = 0; i < ROWS; i++) {
            double wanted = 0, got = 0;
            for (int j = 0; j < cols; j++) {
                wanted += source[i * cols + j] * x[j];
                got += decoded[i * cols + j] * x[j];
            }
            error += (got - wanted) * (got - wanted);
            power += wanted * wanted;
        }
    }
    return error / power;
}

static double coded_error(trellis_form form, int cols, const hessian *inputs) {
    gaussian_fill(5, 0.02F, source, COUNT_OF(source));
    round_trip(form, plain_of(source, ROWS, cols), inputs, decoded);
    return output_error(cols);
}

static void every_form_gains_from_calibration(void **state) {
    (void)state;
    static const int widths[] = {COLS, 185};
    for (size_t k = 0; k < COUNT_OF(widths); k++) {
        arena memory = {0};
        hessian inputs = hessian_draw(FAMILY, 1000, widths[k], NULL, &memory);
        for (trellis_form form = FORM_BLOCKS; form <= FORM_EXPERT; form++)
            assert_true(coded_error(form, widths[k], &inputs) < coded_error(form, widths[k], NULL) / 3);
        arena_free(&memory);
    }
}

/* The slope of the coded weights against the source's: what is left of an output, for an input of any kind.
 */
static double coded_slope(const hessian *inputs) {
    coded_error(FORM_EXPERT, COLS, inputs);
    double product = 0, power = 0;
    for (int i = 0; i < ROWS * COLS; i++) {
        product += decoded[i] * source[i];
        power += source[i] * source[i];
    }
    return product / power;
}

static void calibrated_experts_shrink_less(void **state) {
    (void)state;
    arena memory = {0};
    hessian inputs = hessian_draw(FAMILY, 1000, COLS, NULL, &memory);
    assert_true(fabs(coded_slope(NULL) - 0.85) < 0.01);
    assert_true(fabs(coded_slope(&inputs) - 1.1 * 0.85) < 0.03);
    arena_free(&memory);
}

static void the_head_gains_from_calibration(void **state) {
    (void)state;
    arena memory = {0};
    hessian inputs = hessian_draw(FAMILY, 1000, COLS, NULL, &memory);
    float norm[COLS];
    for (int j = 0; j < COLS; j++) norm[j] = 1;
    gaussian_fill(5, 0.02F, source, COUNT_OF(source));
    matrix w = plain_of(source, ROWS, COLS);
    double errors[2];
    for (int calibrated = 0; calibrated < 2; calibrated++) {
        row_run run;
        assert_int_equal(head_encode(&coder, &(head_rows){&w, norm, calibrated ? &inputs : NULL, false},
                                     &memory, &run, NULL),
                         MACH_OK);
        assert_true(matrix_expand(&(matrix){MATRIX_INT5, ROWS, COLS, .coded = {.runs = &run, .run_count = 1}},
                                  decoded));
        errors[calibrated] = output_error(COLS);
    }
    assert_true(errors[0] < 0.0025 && errors[1] < errors[0] / 5);
    arena_free(&memory);
}

static void a_rare_expert_leans_on_its_layer(void **state) {
    (void)state;
    arena memory = {0};
    hessian layer = hessian_draw(FAMILY, 1000, COLS, NULL, &memory);
    double blind = coded_error(FORM_EXPERT, COLS, NULL);
    static const int counts[] = {0, 1, 10};
    for (size_t k = 0; k < COUNT_OF(counts); k++) {
        hessian helped = hessian_draw(FAMILY, counts[k], COLS, &layer, &memory), alone = helped;
        alone.prior = NULL;
        assert_true(coded_error(FORM_EXPERT, COLS, &helped) < blind / 3);
        assert_true(coded_error(FORM_EXPERT, COLS, &alone) < blind * 1.1);
    }
    arena_free(&memory);
}

/* Every other row counts a hundred times as much. At best, that takes 40% off the weighed error. */
static void rows_that_matter_get_less_error(void **state) {
    (void)state;
    float importance[ROWS];
    for (int i = 0; i < ROWS; i++) importance[i] = i % 2 ? 2 : 0.02F;
    gaussian_fill(5, 0.02F, source, COUNT_OF(source));
    const matrix w = plain_of(source, ROWS, COLS);
    double errors[2] = {0};
    for (int told = 0; told < 2; told++) {
        arena memory = {0};
        matrix coded = {MATRIX_TRELLIS, ROWS, COLS, {{0}}};
        const sensitivity costs = {.outputs = told ? importance : NULL};
        assert_int_equal(trellis_encode(&coder, FORM_EXPERT, &w, costs, 7, &memory, &coded.trellis, NULL),
                         MACH_OK);
        assert_true(matrix_expand(&coded, decoded));
        for (int i = 0; i < ROWS * COLS; i++)
            errors[told] += importance[i / COLS] * (decoded[i] - source[i]) * (decoded[i] - source[i]);
        arena_free(&memory);
    }
    assert_true(errors[1] < 0.7 * errors[0]);
}

static void useless_inputs_are_ignored(void **state) {
    (void)state;
    static const float values[] = {0, 1e-25F, 1e25F, INFINITY, NAN};
    double blind = coded_error(FORM_BLOCKS, 64, NULL);
    for (size_t k = 0; k < COUNT_OF(values); k++) {
        arena memory = {0};
        hessian m;
        assert_true(hessian_init(&m, 64, NULL, &memory));
        hessian_add(&m, &coder, (float_rows){(float[64]){values[k]}, 64}, NULL, 1);
        hessian_finish(&m);
        assert_true(coded_error(FORM_BLOCKS, 64, &m) == blind);
        arena_free(&memory);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_take_their_terms_in_order),
        cmocka_unit_test(feedback_leaves_no_slope),
        cmocka_unit_test(every_form_gains_from_calibration),
        cmocka_unit_test(calibrated_experts_shrink_less),
        cmocka_unit_test(the_head_gains_from_calibration),
        cmocka_unit_test(a_rare_expert_leans_on_its_layer),
        cmocka_unit_test(rows_that_matter_get_less_error),
        cmocka_unit_test(useless_inputs_are_ignored),
    };
    return cmocka_run_group_tests(tests, fixture_open, fixture_close);
}
