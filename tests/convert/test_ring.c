/* The search over the experts' code: against the decoder, a search of all 65,536 states, and the GPU's. */
#include "checkpoint/codebook.h"
#include "convert/encoder/ldlq.h"
#include "convert/encoder/ring.h"
#include "convert/encoder_fixture.h"

static double distance(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)(a[i] - b[i]) * (a[i] - b[i]);
    return sum;
}

static double tile_error(const float *targets) {
    uint16_t tile[EXPERT_WORDS];
    float decoded[TILE_WEIGHTS];
    ring_encode(books.shapes, widest_vectors(), targets, tile);
    trellis_tile(&books.expert, tile, decoded);
    return distance(decoded, targets, TILE_WEIGHTS);
}

static void gaussian_weights_lose_little(void **state) {
    (void)state;
    enum { TILES = 2000 };
    double error = 0;
    for (int i = 0; i < TILES; i++) {
        float targets[TILE_WEIGHTS];
        gaussian_fill(random_word(77, (uint64_t)i), 1, targets, TILE_WEIGHTS);
        error += tile_error(targets) / TILES / TILE_WEIGHTS;
    }
    print_message("mean squared error %.5f\n", error);
    assert_true(error > 0.125 && error <= 0.15);
}

static void the_codebook_is_a_lattice(void **state) {
    (void)state;
    static float values[EXPERT_ENTRIES * EXPERT_WIDTH];
    memcpy(values, books.expert.values, sizeof values);
    arena memory = {0};
    mach_err fault = {0};
    const codebook *read = codebook_make(&expert_code, values, &memory, &fault);
    assert_true(read->lattice && read->unit == SHAPE_UNIT);
    assert_memory_equal(values, books.expert.values, sizeof values);
    arena_free(&memory);
}

/* The least error of any tile, by the format's rule alone. */
static double least_error(const float *targets) {
    double paths[RING_NODES][RING_NODES], least = INFINITY; /* [start][end] */
    for (int i = 0; i < RING_NODES * RING_NODES; i++)
        paths[i / RING_NODES][i % RING_NODES] = i % (RING_NODES + 1) ? INFINITY : 0;
    for (int t = 0; t < RING_STEPS; t++, targets += EXPERT_WIDTH) {
        double edges[RING_NODES][RING_NODES], next[RING_NODES][RING_NODES];
        for (int i = 0; i < RING_NODES * RING_NODES; i++)
            edges[i / RING_NODES][i % RING_NODES] = next[i / RING_NODES][i % RING_NODES] = INFINITY;
        for (uint32_t s = 0; s <= UINT16_MAX; s++) {
            uint32_t hash = trellis_hash(s);
            const float *entry =
                books.expert.values + (size_t)trellis_entry(hash, EXPERT_ENTRIES) * EXPERT_WIDTH;
            float first = hash >> 15 ? -entry[0] : entry[0];
            double error = distance(&first, targets, 1) + distance(entry + 1, targets + 1, EXPERT_WIDTH - 1);
            edges[s >> 12][s & 15] = MIN(edges[s >> 12][s & 15], error);
        }
        for (int start = 0; start < RING_NODES; start++)
            for (int from = 0; from < RING_NODES; from++)
                for (int to = 0; to < RING_NODES; to++)
                    next[start][to] = MIN(next[start][to], paths[start][from] + edges[from][to]);
        memcpy(paths, next, sizeof paths);
    }
    for (int start = 0; start < RING_NODES; start++) least = MIN(least, paths[start][start]);
    return least;
}

static void no_tile_is_better(void **state) {
    (void)state;
    static const float deviations[] = {0.3F, 1, 6};
    for (size_t k = 0; k < COUNT_OF(deviations); k++) {
        float targets[TILE_WEIGHTS];
        gaussian_fill(k, deviations[k], targets, TILE_WEIGHTS);
        for (int i = 0; i < TILE_WEIGHTS; i++)
            targets[i] = (float)quantize_target(targets[i]) * SHAPE_UNIT / TARGET_STEPS;
        assert_true(fabs(tile_error(targets) - least_error(targets)) < 1e-9);
    }
}

static void every_width_gives_one_tile(void **state) {
    (void)state;
    static const float deviations[] = {0, 1e-3F, 1, 1, 1, 3, 1e30F};
    for (size_t k = 0; k < COUNT_OF(deviations); k++) {
        float targets[TILE_WEIGHTS];
        uint16_t tiles[WIDTHS][EXPERT_WORDS];
        gaussian_fill(k, deviations[k], targets, TILE_WEIGHTS);
        for (vector_width width = WIDTH_PORTABLE; width <= widest_vectors(); width++) {
            ring_encode(books.shapes, width, targets, tiles[width]);
            assert_memory_equal(tiles[width], tiles[WIDTH_PORTABLE], sizeof *tiles);
        }
    }
}

static void the_gpu_gives_the_same_tiles(void **state) {
    (void)state;
    enum { ROWS = 30, COLS = 120 };
    static float source[ROWS * COLS], decoded[2][ROWS * COLS];
    gpu_attach(&coder);
    encoder_gpu *gpu = coder.gpu;
    arena memory = {0};
    hessian inputs = hessian_draw(1, 200, COLS, NULL, &memory);
    gaussian_fill(1, 0.02F, source, COUNT_OF(source));
    for (int calibrated = 0; calibrated < 2; calibrated++) {
        for (int device = 0; device < 2; device++) {
            coder.gpu = device ? gpu : NULL;
            round_trip(FORM_EXPERT, plain_of(source, ROWS, COLS), calibrated ? &inputs : NULL,
                       decoded[device]);
        }
        assert_memory_equal(decoded[0], decoded[1], sizeof source);
    }
    assert_true(encoder_gpu_ldlq(
        gpu, &(ldlq_args){.m = TILE,
                          .n = TILE,
                          .z = source,
                          .z_stride = TILE,
                          .gamma = (f16[]){f16_from_float(1), f16_from_float(1)},
                          .tiles = (uint16_t[EXPERT_WORDS]){0}})); /* so it has never failed */
    gpu_detach(&coder);
    arena_free(&memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gaussian_weights_lose_little),
        cmocka_unit_test(the_codebook_is_a_lattice),
        cmocka_unit_test(no_tile_is_better),
        cmocka_unit_test(every_width_gives_one_tile),
        cmocka_unit_test(the_gpu_gives_the_same_tiles),
    };
    return cmocka_run_group_tests(tests, fixture_open, fixture_close);
}
