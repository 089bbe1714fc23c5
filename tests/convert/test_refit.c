/* The least-squares correction of a matrix, and the weights of its samples. */
#include "convert/encoder/ldl.h"
#include "convert/encoder/refit.h"
#include "convert/encoder_fixture.h"

enum { ROWS = 70, COLS = 80, FAMILY = 3 };

static float source[ROWS * COLS], hidden_map[COLS * COLS];

static void a_solution_satisfies_its_equations(void **state) {
    (void)state;
    enum { N = 144, WIDTH = 80 };
    static float h[N][N], spoiled[N][N], b[N][WIDTH], x[N][WIDTH];
    const float damping = 0.01F;
    arena memory = {0};
    hessian inputs = hessian_draw(FAMILY, 300, N, NULL, &memory);
    for (int first = 0; first < N; first += TILE) hessian_rows(&inputs, first, (float_rows){h[first], N});
    gaussian_fill(1, 1, (float *)b, sizeof b / sizeof(float));
    memcpy(spoiled, h, sizeof h);
    memcpy(x, b, sizeof b);
    ldl_solve(coder.threads, (float_rows){(float *)spoiled, N}, N, damping, (float_rows){(float *)x, WIDTH},
              WIDTH);
    double mean = 0;
    for (int i = 0; i < N; i++) mean += h[i][i] / N;
    for (int i = 0; i < N; i++)
        for (int j = 0; j < WIDTH; j++) {
            double sum = damping * mean * x[i][j];
            for (int k = 0; k < N; k++) sum += (double)h[i][k] * x[k][j];
            assert_true(fabs(sum - b[i][j]) < 1e-3);
        }
    arena_free(&memory);
}

/* The errors are `gain` times hidden_map x. Every other sample has the opposite error, and weighs `dissent`.
 */
static refit refit_draw(int rows, int samples, float gain, float dissent, float step, arena *memory) {
    refit r;
    gaussian_fill(2, 1, hidden_map, COUNT_OF(hidden_map));
    assert_true(refit_init(&r, rows, COLS, memory));
    const float_rows x = gemm_alloc(samples + 1, COLS, memory),
                     errors = gemm_alloc(samples + 1, rows, memory);
    float *factors = arena_alloc(memory, (size_t)samples + 1, sizeof *factors);
    for (int t = 0; t < samples; t++) {
        gaussian_fill(100 + (uint64_t)t / 2, 3, row_at(x, t), COLS);
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < COLS; j++)
                row_at(errors, t)[i] += (t % 2 ? -gain : gain) * hidden_map[i * COLS + j] * row_at(x, t)[j];
        factors[t] = t % 2 ? dissent : 1;
    }
    refit_add(&r, &coder, x, errors, factors, samples);
    assert_true(refit_solve(&r, coder.threads, 1e-4F, step, memory));
    return r;
}

/* Checks that `fitted` is `source` plus `factor` times `change`, to within 2% of the latter. */
static void assert_changed_by(const matrix *fitted, double factor, const float *change) {
    const float *values = fitted->plain.data;
    double error = 0, power = 0;
    for (int i = 0; i < ROWS * COLS; i++) {
        const double miss = values[i] - source[i] - factor * change[i];
        error += miss * miss;
        power += (double)change[i] * change[i];
    }
    assert_true(error < 0.02 * 0.02 * power);
}

/* Weights of 1 and d give (1 - d d) / (1 + d d) of the first side's correction. */
static void the_correction_is_the_weighed_least_squares_one(void **state) {
    (void)state;
    static const struct {
        float dissent;
        float step;
        double share;
    } cases[] = {{0, 1, 1}, {0.5F, 1, 0.6}, {1, 1, 0}, {0, 0.5F, 0.5}};
    gaussian_fill(5, 1, source, COUNT_OF(source));
    const matrix w = plain_of(source, ROWS, COLS);
    for (size_t k = 0; k < COUNT_OF(cases); k++) {
        arena memory = {0};
        const refit r = refit_draw(ROWS, 10000, 1, cases[k].dissent, cases[k].step, &memory);
        matrix fitted;
        assert_true(refit_apply(&r, &w, &memory, &fitted));
        assert_changed_by(&fitted, cases[k].share, hidden_map);
        arena_free(&memory);
    }
}

static void a_fitted_input_folds_into_its_matrix(void **state) {
    (void)state;
    static float product[ROWS * COLS];
    arena memory = {0};
    const refit r = refit_draw(COLS, 10000, 1, 0, 1, &memory);
    gaussian_fill(5, 1, source, COUNT_OF(source));
    for (int i = 0; i < ROWS * COLS; i++)
        for (int k = 0; k < COLS; k++)
            product[i] += source[i / COLS * COLS + k] * hidden_map[k * COLS + i % COLS];
    const matrix w = plain_of(source, ROWS, COLS);
    matrix fitted;
    assert_true(refit_fold(&r, coder.threads, &w, &memory, &fitted));
    assert_changed_by(&fitted, 1, product);
    arena_free(&memory);
}

static void no_samples_and_wild_ones_change_nothing(void **state) {
    (void)state;
    static const struct {
        int samples;
        float gain;
        bool changes;
    } cases[] = {{0, 1, false}, {200, 1e3F, true}, {200, 1e5F, false}, {200, NAN, false}};
    gaussian_fill(5, 1, source, COUNT_OF(source));
    const matrix w = plain_of(source, ROWS, COLS);
    for (size_t k = 0; k < COUNT_OF(cases); k++) {
        arena memory = {0};
        const refit r = refit_draw(ROWS, cases[k].samples, cases[k].gain, 0, 1, &memory);
        matrix fitted;
        assert_true(refit_apply(&r, &w, &memory, &fitted));
        const float *values = fitted.plain.data;
        bool changed = false;
        for (size_t i = 0; i < COUNT_OF(source); i++) changed |= values[i] != source[i];
        assert_int_equal(changed, cases[k].changes);
        arena_free(&memory);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_solution_satisfies_its_equations),
        cmocka_unit_test(the_correction_is_the_weighed_least_squares_one),
        cmocka_unit_test(a_fitted_input_folds_into_its_matrix),
        cmocka_unit_test(no_samples_and_wild_ones_change_nothing),
    };
    return cmocka_run_group_tests(tests, fixture_open, fixture_close);
}
