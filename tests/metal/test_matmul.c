/* Every matmul kernel against the expanded matrix, and against the others bit for bit. --brief leaves out the
 * largest shapes. */
#include "backend/gpu_matmul.h"
#include "backend/metal/device.h"

static void open_fixture(fixture *f) {
    metal *m;
    MUST(metal_create(&m, &err));
    start_fixture(f, &m->base);
}

/* Rounding the inputs to 8 bits costs about 1%, and more where short rotations spread an outlier less. */
static void trellis_matmuls_are_right(void **state) {
    const subject *s = subject_of(state);
    static const struct {
        int rows;
        int cols;
        int m;
        int n;
        double tolerance;
    } shapes[] = {{136, 232, 144, 240, 0.03},
                  {64, 4352, 64, 4352, 0.02},
                  {8192, 512, 8192, 512, 0.015},
                  {256, 8192, 256, 8192, 0.015}};
    fixture f;
    open_fixture(&f);
    for (size_t i = 0; i < (s->is_brief ? 2 : COUNT_OF(shapes)); i++)
        for (int expert = 0; expert < 2; expert++)
            check_matmul(&f, expert ? "experts' code" : "spine's code",
                         random_trellis(&f, expert, shapes[i].rows, shapes[i].cols, shapes[i].m, shapes[i].n),
                         shapes[i].tolerance);
    close_fixture(&f);
}

static void rows_longer_than_a_rotation_are_right(void **state) {
    subject_of(state);
    fixture f;
    open_fixture(&f);
    check_long_rows(&f);
    close_fixture(&f);
}

/* One input rotates to 127 in every column, and every weight is the lattice's largest odd integer. So the
 * spine's sums pass what FP32 holds exactly, and the experts' come near the end of 32 bits. */
static void the_largest_sums_are_exact(void **state) {
    subject_of(state);
    fixture f;
    open_fixture(&f);
    for (int expert = 0; expert < 2; expert++) {
        matrix w = random_trellis(&f, expert, TILE, MAX_ROTATION, TILE, MAX_ROTATION);
        codebook book = *w.trellis.book;
        size_t count = (size_t)book.entries * book.width;
        int reach = expert ? EXPERT_REACH : SPINE_REACH - 1;
        book.lattice = memset(host_alloc(&f, count, 1), reach, count);
        book.unit = 1;
        f16 *ones = host_alloc(&f, MAX_ROTATION, sizeof *ones);
        for (uint i = 0; i < MAX_ROTATION; i++) ones[i] = f16_from_float(1);
        w.trellis.book = &book;
        w.trellis.tiles = host_alloc(&f, MAX_ROTATION / TILE, book.words * sizeof(uint16_t));
        w.trellis.su = w.trellis.sv = ones;
        w.trellis.gamma = expert ? ones : NULL;
        float *input = host_alloc(&f, MAX_ROTATION, sizeof *input);
        input[0] = 1;

        const float *by_gemv = run_matmul(&f, &w, input, 1, false);
        assert_memory_equal(run_matmul(&f, &w, input, 1, true), by_gemv, TILE * sizeof(float));
        float expected[TILE] = {w.trellis.scale * (float)reach * sqrtf((float)TILE * MAX_ROTATION)};
        assert_true(relative_error(by_gemv, expected, TILE) < 1e-6);
    }
    close_fixture(&f);
}

/* A matrix of up to 520 outputs is thin. */
static void plain_matmuls_are_right_in_every_format(void **state) {
    const subject *s = subject_of(state);
    fixture f;
    open_fixture(&f);
    check_plain_formats(&f, 21, 11 * QUANT_GROUP);
    check_plain_formats(&f, 520, QUANT_GROUP);
    check_plain_formats(&f, 521, 3 * QUANT_GROUP);
    if (!s->is_brief) check_plain_formats(&f, 4001, 33 * QUANT_GROUP);
    close_fixture(&f);
}

/* The head's kernel changes after 1 and 4 rows, and a thin matrix's after 16. The head's inputs take a second
 * pass. */
static void no_number_of_rows_changes_a_bit(void **state) {
    enum { OUTPUTS = 40, COLUMNS = INT5_COLUMNS + QUANT_GROUP, CELLS = OUTPUTS * COLUMNS, ROWS = 17 };
    subject_of(state);
    fixture f;
    open_fixture(&f);
    row_run run = {.rows = OUTPUTS,
                   .codes = random_bytes(&f, CELLS / 8 * 5),
                   .scales = random_halves(&f, CELLS / QUANT_GROUP)};
    const matrix matrices[] = {
        {MATRIX_INT5, OUTPUTS, COLUMNS, .coded = {&run, .run_count = 1}},
        {MATRIX_PLAIN, OUTPUTS, COLUMNS, .plain = {random_halves(&f, CELLS), FLOAT_F16}}};
    float *inputs = host_alloc(&f, (size_t)ROWS * COLUMNS, sizeof *inputs);
    for (int i = 0; i < ROWS * COLUMNS; i++) inputs[i] = random_between(&f.seed, -1, 1);
    check_matmul(&f, "5 bits", matrices[0], 1e-5);
    for (const matrix *w = matrices; w < matrices + COUNT_OF(matrices); w++) {
        const float *all = run_matmul(&f, w, inputs, ROWS, true);
        for (uint rows = 1; rows <= ROWS; rows++)
            assert_memory_equal(run_matmul(&f, w, inputs, rows, false), all, sizeof(float) * rows * OUTPUTS);
    }
    close_fixture(&f);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(trellis_matmuls_are_right),
        cmocka_unit_test(the_largest_sums_are_exact),
        cmocka_unit_test(rows_longer_than_a_rotation_are_right),
        cmocka_unit_test(plain_matmuls_are_right_in_every_format),
        cmocka_unit_test(no_number_of_rows_changes_a_bit),
    };
    return harness_main_on("metal", argc, argv, tests, COUNT_OF(tests));
}
