/* Each CPU kernel against its plain twin, and bit for bit against the portable one.
 *
 * Sizes lie round the edges of vectors, tiles, panels and pages. Inputs are chosen so that quantising them
 * loses nothing, which leaves the tolerances tight enough to show one wrong weight. */
#include <stdlib.h>

#include "backend/cpu/expansion.h"
#include "backend/harness.h"
#include "backend/plain_kernels.h"

/* The plain twin, the portable kernels, and the kernels under test. */
enum { TWIN, PORTABLE, TESTED, TABLES };

typedef struct fixture {
    const cpu_kernels *tables[TABLES];
    uint64_t seed;
    void *owned[1 << 14];
    size_t owned_count;
} fixture;

static fixture *fixture_open(void **state) {
    const subject *s = subject_of(state);
    if (!subject_has_cpu_kernels(s)) skip();
    fixture *f = allocate(1, sizeof *f);
    f->tables[TWIN] = &plain_kernels;
    f->tables[PORTABLE] = &portable_kernels;
    MUST(cpu_kernels_find(s->isa, &f->tables[TESTED], &err));
#ifdef VNNI_AS_EVEX
    f->tables[TESTED] = &avx_vnni_kernels;
#endif
    return f;
}

static void fixture_close(fixture *f) {
    while (f->owned_count > 0) free(f->owned[--f->owned_count]);
    free(f);
}

/* Each array is an allocation of its own, so that a sanitizer sees a kernel read past it. */
static void *own(fixture *f, void *memory) {
    assert_non_null(memory);
    assert_true(f->owned_count < COUNT_OF(f->owned));
    return f->owned[f->owned_count++] = memory;
}

/* Filled with NaN, in every floating-point type. */
static void *workspace(fixture *f, size_t bytes) {
    return memset(own(f, aligned_alloc(64, ROUND_UP(bytes, 64))), 0xFF, bytes);
}

static void *random_bytes(fixture *f, size_t count) {
    uint8_t *bytes = own(f, malloc(count));
    for (size_t i = 0; i < count; i++) bytes[i] = (uint8_t)random_below(&f->seed, 256);
    return bytes;
}

static float *random_floats(fixture *f, size_t count, float low, float high) {
    float *x = own(f, malloc(count * sizeof *x));
    for (size_t i = 0; i < count; i++) x[i] = random_between(&f->seed, low, high);
    return x;
}

static f16 *random_halves(fixture *f, size_t count, float low, float high) {
    f16 *x = own(f, malloc(count * sizeof *x));
    for (size_t i = 0; i < count; i++) x[i] = f16_from_float(random_between(&f->seed, low, high));
    return x;
}

static float *copy_of(fixture *f, const float *x, size_t count) {
    return memcpy(own(f, malloc(count * sizeof *x)), x, count * sizeof *x);
}

/* results[table] has `rows` rows of n values. */
static void compare(const char *what, float *const *results, int rows, int n, size_t stride,
                    double tolerance) {
    for (size_t at = 0; at < rows * stride; at += stride) {
        double error = relative_error(results[TESTED] + at, results[TWIN] + at, n);
        if (error > tolerance) fail_msg("%s, %d rows of %d: the error is %.2g", what, rows, n, error);
        if (memcmp((char *)(results[TESTED] + at), (char *)(results[PORTABLE] + at), n * sizeof(float)) != 0)
            fail_msg("%s, %d rows of %d: the bits are not the portable kernel's", what, rows, n);
    }
}

static void elementwise_kernels_match(void **state) {
    fixture *f = fixture_open(state);
    static const int sizes[] = {1, 15, 16, 17, 63, 64, 200, 2048};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        int n = sizes[i];
        float *x = random_floats(f, n, 0.1F, 2), *g = random_floats(f, n, -12, 12);
        const f16 *w = random_halves(f, n, -2, 2);
        float *dots[TABLES], *gated[TABLES], *scaled[TABLES];
        if (n > 2) g[1] = 200, g[2] = -200;
        for (int t = 0; t < TABLES; t++) {
            *(dots[t] = copy_of(f, x, 1)) = f->tables[t]->dot(x, x, n);
            f->tables[t]->mul_sigmoid(gated[t] = copy_of(f, x, n), g, n);
            f->tables[t]->mul_f16(scaled[t] = copy_of(f, g, n), x, w, 0.3F, n);
        }
        compare("dot", dots, 1, 1, 1, 1e-6);
        compare("mul_sigmoid", gated, 1, n, n, 1e-6);
        compare("mul_f16", scaled, 1, n, n, 1e-7);
    }
    fixture_close(f);
}

static void hadamard_transforms_match(void **state) {
    fixture *f = fixture_open(state);
    static const int sizes[] = {16, 32, 48, 64, 96, 128, 256, 512, 576, 1024, 1536, 2048, 4096, 8192};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        float *x = random_floats(f, sizes[i], -1, 1), *results[TABLES];
        for (int t = 0; t < TABLES; t++)
            f->tables[t]->hadamard(results[t] = copy_of(f, x, sizes[i]), sizes[i]);
        compare("hadamard", results, 1, sizes[i], sizes[i], 1e-6);
    }
    fixture_close(f);
}

static const int row_counts[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 40, 41};
enum { MAX_ROWS = 41 };

/* x is [MAX_ROWS][cols]. Unless `expanded` is NULL, the kernels under test expand `w` into it, and use that.
 */
static void compare_matmuls_from(fixture *f, const char *what, const matrix *w,
                                 const expanded_matrix *expanded, float *x, double tolerance) {
    lattice_tables *tables = memset(workspace(f, sizeof *tables), 0, sizeof *tables);
    if (w->format == MATRIX_TRELLIS) lattice_tables_add(tables, w->trellis.book);
    matmul_context m = {.kernels = f->tables[TESTED],
                        .tables = tables,
                        .expanded = expanded,
                        .inputs = workspace(f, matmul_input_bytes(w, MAX_ROWS)),
                        .scratch = workspace(f, matmul_scratch_bytes(w))};
    MUST(pool_open(1, &m.pool, &err));
    if (expanded) matrix_expand_spine(&m, expanded);
    size_t stride = matmul_output_stride(w);
    float *results[TABLES];
    for (int t = 0; t < TABLES; t++) results[t] = workspace(f, MAX_ROWS * stride * sizeof(float));
    float *decoded = workspace(f, sizeof(float) * w->rows * w->cols);
    assert_true(matrix_expand(w, decoded));
    for (size_t row = 0; row < MAX_ROWS; row++)
        for (size_t i = 0; i < (size_t)w->rows; i++)
            results[TWIN][row * stride + i] =
                f->tables[TWIN]->dot(decoded + i * w->cols, x + row * w->cols, w->cols);
    for (int i = COUNT_OF(row_counts) - 1; i >= 0; i--) {
        for (int t = row_counts[i] == MAX_ROWS ? PORTABLE : TESTED; t < TABLES; t++) {
            m.kernels = f->tables[t];
            m.expanded_count = expanded && t == TESTED;
            memset(results[t], 0xFF, MAX_ROWS * stride * sizeof(float));
            matmul p = {.w = w, .rows = row_counts[i], .x = {x, w->cols}, .y = {results[t], stride}};
            matmul_run(&m, &p, 1);
        }
        compare(what, results, row_counts[i], w->rows, stride, tolerance);
    }
    pool_close(m.pool);
}

static void compare_matmuls(fixture *f, const char *what, const matrix *w, float *x, double tolerance) {
    compare_matmuls_from(f, what, w, NULL, x, tolerance);
}

static void plain_matmuls_match(void **state) {
    fixture *f = fixture_open(state);
    static const int shapes[][2] = {{1, 7}, {2, 16}, {7, 33}, {67, 100}, {130, 576}, {9, 2100}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        int rows = shapes[i][0], cols = shapes[i][1];
        size_t count = (size_t)rows * cols;
        float *x = random_floats(f, (size_t)MAX_ROWS * cols, -0.5F, 1),
              *wide = random_floats(f, count, -0.5F, 1);
        bf16 *as_bf16 = random_bytes(f, count * sizeof *as_bf16);
        for (size_t j = 0; j < count; j++) as_bf16[j] = bf16_from_float(wide[j]);
        const plain_matrix forms[] = {
            {wide, FLOAT_F32}, {random_halves(f, count, -0.5F, 1), FLOAT_F16}, {as_bf16, FLOAT_BF16}};
        for (size_t j = 0; j < COUNT_OF(forms); j++)
            compare_matmuls(f, "plain", &(matrix){MATRIX_PLAIN, rows, cols, .plain = forms[j]}, x, 1e-5);
    }
    fixture_close(f);
}

/* A random lattice that reaches both ends of its range, or if `extreme` one that has only its top. */
static codebook make_lattice(fixture *f, bool expert, bool extreme) {
    codebook book = {SPINE_WORDS, SPINE_STRIDE, SPINE_WIDTH, .entries = SPINE_ENTRIES};
    if (expert) book = (codebook){EXPERT_WORDS, EXPERT_STRIDE, EXPERT_WIDTH, .entries = EXPERT_ENTRIES};
    int reach = expert ? EXPERT_REACH : SPINE_REACH, count = book.entries * book.width;
    int8_t *lattice = random_bytes(f, count);
    float *values = own(f, malloc(count * sizeof *values));
    book.unit = 0.125F;
    for (int i = 0; i < count; i++) {
        lattice[i] = (int8_t)(extreme ? reach : (uint8_t)lattice[i] % (2 * reach + 1) - reach);
        values[i] = book.unit * (float)lattice[i];
    }
    book.lattice = lattice;
    book.values = values;
    return book;
}

/* Rows that rotate to integers, with 127 in each tile. The first two are +-127 throughout. */
static float *unrotated_integers(fixture *f, const trellis_matrix *t) {
    float *x = own(f, malloc((size_t)MAX_ROWS * t->n * sizeof *x));
    for (int row = 0; row < MAX_ROWS; row++) {
        float *out = x + (size_t)row * t->n, peak = row % 2 ? -127 : 127;
        for (int i = 0; i < t->n; i++)
            out[i] = row < 2 || i % TILE == row % TILE ? peak : (float)(random_below(&f->seed, 255) - 127);
        hadamard(out, t->n);
        for (int i = 0; i < t->n; i++) out[i] /= f16_to_float(t->su[i]);
    }
    return x;
}

static const int trellis_shapes[][2] = {{16, 16}, {32, 48}, {48, 256}, {80, 272}, {144, 576}, {64, 2048}};

static matrix random_trellis(fixture *f, const codebook *book, const int *shape) {
    int m = shape[0], n = shape[1];
    trellis_matrix t = {book, m, n, .scale = 0.01F};
    t.tiles = random_bytes(f, (size_t)m * n / TILE_WEIGHTS * book->words * sizeof *t.tiles);
    t.su = random_halves(f, n, 0.5F, 2);
    t.sv = random_halves(f, m, -2, 2);
    return (matrix){MATRIX_TRELLIS, m - 3, n, .trellis = t};
}

static void compare_trellis(void **state, bool expert) {
    fixture *f = fixture_open(state);
    codebook books[] = {make_lattice(f, expert, false), make_lattice(f, expert, true)};
    for (size_t i = 0; i < 2 * COUNT_OF(trellis_shapes); i++) {
        matrix w = random_trellis(f, &books[i % 2], trellis_shapes[i / 2]);
        trellis_matrix *t = &w.trellis;
        if (expert) t->gamma = random_halves(f, (t->m + t->n) / TILE, i % 2 ? 1.99F : 0.5F, 1.999F);
        compare_matmuls(f, expert ? "expert" : "spine", &w, unrotated_integers(f, t), 1e-5);
    }
    fixture_close(f);
}

static void spine_matmuls_match(void **state) {
    compare_trellis(state, false);
}

static void expert_matmuls_match(void **state) {
    compare_trellis(state, true);
}

/* A spine lattice that gives a whole run `mean` exceptions on average, in both weights of a step. */
static codebook lattice_with_exceptions(fixture *f, int mean) {
    codebook book = make_lattice(f, false, false);
    int8_t *lattice = (int8_t *)book.lattice;
    const int count = SPINE_ENTRIES * SPINE_WIDTH, tops = mean * count / (BLOCK_TILES * TILE_WEIGHTS);
    for (int i = 0; i < count; i++) {
        if (abs(lattice[i]) == SPINE_REACH) lattice[i] = 0;
        /* A first weight is negated half of the time, so two of them count as one. */
        if (i < tops) lattice[i] = SPINE_REACH;
        if (i >= tops && i < 2 * tops && i % SPINE_WIDTH == 0) lattice[i] = -SPINE_REACH;
        ((float *)book.values)[i] = book.unit * (float)lattice[i];
    }
    return book;
}

static const char *compare_expanded(fixture *f, const codebook *book, const int *shape) {
    const matrix w = random_trellis(f, book, shape);
    const expanded_matrix e = {.w = &w, .runs = workspace(f, expanded_bytes(&w.trellis, shape[0]))};
    compare_matmuls_from(f, "expanded", &w, &e, unrotated_integers(f, &w.trellis), 1e-5);
    return e.runs;
}

static void expanded_matmuls_match(void **state) {
    fixture *f = fixture_open(state);
    if (!f->tables[TESTED]->expand_spine) {
        print_message("these kernels do not expand the spine\n");
        fixture_close(f);
        skip();
        return;
    }
    const codebook books[] = {lattice_with_exceptions(f, 0), lattice_with_exceptions(f, 8),
                              make_lattice(f, false, true)};
    for (size_t i = 0; i < COUNT_OF(books); i++)
        for (size_t j = 0; j < COUNT_OF(trellis_shapes); j++)
            compare_expanded(f, &books[i], trellis_shapes[j]);

    /* Runs on both sides of the most exceptions that can be listed. */
    enum { RUNS = 64 };
    const codebook crowded = lattice_with_exceptions(f, MAX_RUN_EXCEPTIONS + 1);
    const char *runs = compare_expanded(f, &crowded, (int[]){RUNS * TILE, BLOCK_COLUMNS});
    bool seen[BLOCK_TILES * TILE_WEIGHTS + 1] = {0};
    for (int i = 0; i < RUNS; i++, runs += expanded_run_bytes(BLOCK_TILES))
        seen[((const expanded_run *)runs)->exception_count] = true;
    assert_true(seen[MAX_RUN_EXCEPTIONS] && seen[MAX_RUN_EXCEPTIONS + 1]);
    fixture_close(f);
}

static void a_trial_expands_an_eighth_of_the_spine(void **state) {
    fixture *f = fixture_open(state);
    if (!f->tables[TESTED]->expand_spine) {
        fixture_close(f);
        skip();
        return;
    }
    enum { AMPLE_BYTES = 1 << 20 };
    checkpoint *c = open_checkpoint(NULL);
    const weights *w = checkpoint_weights(c);
    lattice_tables *tables = memset(workspace(f, sizeof *tables), 0, sizeof *tables);
    lattice_tables_add(tables, layer_mixer(w, 0)->deltanet.qkv.trellis.book);
    matmul_context m = {.kernels = f->tables[TESTED],
                        .tables = tables,
                        .inputs = workspace(f, AMPLE_BYTES),
                        .scratch = workspace(f, AMPLE_BYTES)};
    const float_rows x = {.data = workspace(f, AMPLE_BYTES)}, y = {.data = workspace(f, AMPLE_BYTES)};
    MUST(pool_open(1, &m.pool, &err));
    spine_expansion e = spine_expansion_measure(&m, w);
    assert_true(e.count > 8);

    MUST(spine_expansion_open(&e, &m, w, &err));
    spine_expansion_pays(&e, &m, x, y);
    assert_int_equal(m.expanded_count, CEIL_DIV(e.count, 8));
    spine_expansion_fill(&e, &m);
    assert_int_equal(m.expanded_count, e.count);

    spine_expansion_close(&e, &m);
    pool_close(m.pool);
    checkpoint_close(c);
    fixture_close(f);
}

static void a_codebook_that_is_no_lattice_matches(void **state) {
    fixture *f = fixture_open(state);
    enum { M = 48, N = 96, COLS = 90 };
    codebook book = make_lattice(f, false, false);
    book.lattice = NULL;
    book.values = random_floats(f, (size_t)SPINE_ENTRIES * SPINE_WIDTH, -1, 1);
    trellis_matrix t = {
        &book,     M, N, random_bytes(f, M * N / 2), random_halves(f, N, -2, 2), random_halves(f, M, -2, 2),
        .scale = 1};
    compare_matmuls(f, "no lattice", &(matrix){MATRIX_TRELLIS, M, COLS, .trellis = t},
                    random_floats(f, (size_t)MAX_ROWS * COLS, -1, 1), 1e-5);
    fixture_close(f);
}

static void quantized_matmuls_match(void **state) {
    fixture *f = fixture_open(state);
    static const int shapes[][2] = {{3, 64}, {7, 192}, {67, 576}, {9, 2048}};
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        const matrix_format format = i % 2 ? MATRIX_W4 : MATRIX_W8;
        const int rows = shapes[i / 2][0], cols = shapes[i / 2][1];
        const size_t count = (size_t)rows * cols;
        bf16 *scales = random_bytes(f, count / QUANT_GROUP * sizeof *scales);
        for (size_t g = 0; g < count / QUANT_GROUP; g++)
            scales[g] = bf16_from_float(random_between(&f->seed, -0.1F, 0.1F));
        float *x = own(f, malloc((size_t)MAX_ROWS * cols * sizeof *x));
        for (int k = 0; k < MAX_ROWS * cols; k++)
            x[k] = k % cols ? (float)(random_below(&f->seed, 2 * INT16_MAX) - INT16_MAX) : INT16_MAX;
        const quantized_matrix q = {random_bytes(f, count * quantized_bits(format) / 8), scales};
        compare_matmuls(f, format_table[format].name, &(matrix){format, rows, cols, .quantized = q}, x, 1e-5);
    }
    fixture_close(f);
}

/* The head has runs of odd lengths, and two protected rows. */
static void int5_matmuls_match(void **state) {
    fixture *f = fixture_open(state);
    static const int widths[] = {64, 192, 576, 1088, 2048}, heights[] = {1, 70, 5, 77};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        size_t cols = widths[i];
        row_run runs[COUNT_OF(heights)];
        int rows = 0;
        for (size_t j = 0; j < COUNT_OF(runs); rows += heights[j++])
            runs[j] = (row_run){rows, heights[j], random_bytes(f, heights[j] * cols / 8 * 5),
                                random_halves(f, heights[j] * cols / QUANT_GROUP, 0.01F, 0.1F), 0};
        run_matrix head = {runs, COUNT_OF(runs), 2, (int32_t[]){3, 71}, random_floats(f, 2 * cols, -1, 1)};
        compare_matmuls(f, "head", &(matrix){MATRIX_INT5, rows, widths[i], .coded = head},
                        random_floats(f, MAX_ROWS * cols, -3, 3), 1e-4);
    }
    fixture_close(f);
}

/* Values that the FP16 cache keeps exactly. */
static float *cacheable_floats(fixture *f, size_t count) {
    float *x = random_floats(f, count, -1, 1);
    for (size_t i = 0; i < count; i++) x[i] = f16_to_float(f16_from_float(x[i]));
    return x;
}

/* Unless `later` is negative, the rows see each other and that many more. */
static void compare_attention(fixture *f, attention_args args, int later) {
    enum { PAGES = 5 };
    static const int32_t block_table[PAGES] = {3, 0, 4, 1, 2};
    args.end = later < 0 ? 0 : args.position + args.rows + later;
    size_t dim = args.dim, tokens = MAX(args.position + args.rows, args.end);
    args.stride = args.heads * dim;
    args.block_table = block_table;
    args.scratch = workspace(f, KERNEL_SCRATCH);
    float *keys = cacheable_floats(f, tokens * dim), *values = cacheable_floats(f, tokens * dim);
    float *queries = random_floats(f, args.rows * args.stride, -0.5F, 0.5F), *results[TABLES];
    for (int t = 0; t < TABLES; t++) {
        const cpu_kernels *k = f->tables[t];
        char *pages[PAGES];
        for (int i = 0; i < PAGES; i++)
            pages[i] = workspace(f, kv_head_bytes(args.dim) * (t == TWIN ? 2 : 1));
        for (size_t i = 0; i < tokens; i++)
            k->write_kv(pages[block_table[i / PAGE_TOKENS]], (int)i % PAGE_TOKENS, keys + i * dim,
                        values + i * dim, args.dim);
        args.pages = pages;
        args.queries = results[t] = copy_of(f, queries, args.rows * args.stride);
        k->attend(&args);
    }
    compare("attention", results, args.rows * args.heads, args.dim, dim, 1e-5);
}

static void attention_matches(void **state) {
    fixture *f = fixture_open(state);
    static const int positions[] = {0, 14, 60, 63, 64, 300}, dims[] = {8, 64, 72, 128, 256};
    static const int windows[] = {0, 0, 1, 5, 70};
    for (int i = 0; i < 60; i++)
        compare_attention(f,
                          (attention_args){.rows = i % 3 ? 1 + random_below(&f->seed, MAX_ATTENTION_ROWS) : 1,
                                           .heads = 1 + i % MAX_ATTENTION_HEADS,
                                           .dim = dims[i % COUNT_OF(dims)],
                                           .position = positions[random_below(&f->seed, COUNT_OF(positions))],
                                           .window = windows[random_below(&f->seed, COUNT_OF(windows))]},
                          i % 2 ? random_below(&f->seed, MAX_VERIFY_SPAN / 2) : -1);
    fixture_close(f);
}

/* The rows go in two calls, so that the state is carried over. */
static void delta_rules_match(void **state) {
    fixture *f = fixture_open(state);
    enum { ROWS = 11, FIRST_CALL = 7 };
    static const int shapes[][2] = {{1, 1}, {7, 20}, {32, 33}, {128, 128}, {256, 70}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        int key_dim = shapes[i][0], value_dim = shapes[i][1];
        size_t stride = MAX(key_dim, value_dim),
               state_floats = (size_t)key_dim * ROUND_UP((size_t)value_dim, DELTA_STRIP);
        float length = 1 / sqrtf((float)key_dim), *results[TABLES];
        const float *q = random_floats(f, ROWS * stride, 0, 1),
                    *k = random_floats(f, ROWS * stride, 0, length);
        const float *v = random_floats(f, ROWS * stride, 0, 1);
        const float *alpha = random_floats(f, ROWS, 0.5F, 1), *beta = random_floats(f, ROWS, 0, 1);
        for (int t = 0; t < TABLES; t++) {
            float *recurrent = own(f, calloc(state_floats, sizeof *recurrent));
            results[t] = workspace(f, ROWS * stride * sizeof(float));
            for (int row = 0; row < ROWS; row += FIRST_CALL) {
                size_t at = row * stride;
                f->tables[t]->delta_rule(&(delta_rule_args){.state = recurrent,
                                                            .rows = MIN(FIRST_CALL, ROWS - row),
                                                            .key_dim = key_dim,
                                                            .value_dim = value_dim,
                                                            .q = q + at,
                                                            .k = k + at,
                                                            .v = v + at,
                                                            .alpha = alpha + row,
                                                            .beta = beta + row,
                                                            .out = results[t] + at,
                                                            .qkv_stride = stride,
                                                            .gate_stride = 1,
                                                            .out_stride = stride});
            }
        }
        compare("delta rule", results, ROWS, value_dim, stride, 1e-5);
    }
    fixture_close(f);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(elementwise_kernels_match), cmocka_unit_test(hadamard_transforms_match),
        cmocka_unit_test(plain_matmuls_match),       cmocka_unit_test(spine_matmuls_match),
        cmocka_unit_test(expert_matmuls_match),      cmocka_unit_test(a_codebook_that_is_no_lattice_matches),
        cmocka_unit_test(int5_matmuls_match),        cmocka_unit_test(attention_matches),
        cmocka_unit_test(delta_rules_match),         cmocka_unit_test(expanded_matmuls_match),
        cmocka_unit_test(quantized_matmuls_match),   cmocka_unit_test(a_trial_expands_an_eighth_of_the_spine),
    };
#ifdef VNNI_AS_EVEX
    return harness_main_on("avx512", argc, argv, tests, COUNT_OF(tests));
#else
    return harness_main(argc, argv, tests, COUNT_OF(tests));
#endif
}
