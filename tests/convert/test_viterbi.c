/* The tile search, against the decoder, its own portable kernel and a search of all 65,536 states. */
#include <float.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "checkpoint/weights.h"
#include "convert/encoder/codebook.h"
#include "convert/encoder/viterbi.h"
#include "convert/gaussian.h"

enum { STEPS = TILE_WEIGHTS / SPINE_WIDTH, BYTES = 256 };

static float values[SPINE_ENTRIES * SPINE_WIDTH];
static const codebook book = {SPINE_WORDS, SPINE_STRIDE, SPINE_WIDTH, SPINE_ENTRIES, .values = values};
static viterbi *fastest, *portable;

/* The squared error of the tile as the engine decodes it, which must be what the search says it is. */
static double round_trip(const float *targets) {
    uint16_t tile[SPINE_WORDS];
    float decoded[TILE_WEIGHTS];
    double claimed = viterbi_encode(fastest, targets, tile), error = 0;
    trellis_tile(&book, tile, decoded);
    for (int i = 0; i < TILE_WEIGHTS; i++) error += pow(decoded[i] - targets[i], 2);
    assert_true(fabs(claimed - error) <= 1e-4 * error);
    return error;
}

/* The plain search: every state, in floats. */

static float state_x[BYTES][BYTES], state_y[BYTES][BYTES], costs[STEPS + 1][BYTES];

static void states_decode(void) {
    for (uint32_t state = 0; state < BYTES * BYTES; state++) {
        uint32_t hash = trellis_hash(state);
        const float *entry = &values[(size_t)trellis_entry(hash, SPINE_ENTRIES) * SPINE_WIDTH];
        state_x[state / BYTES][state % BYTES] = hash >> 15 ? -entry[0] : entry[0];
        state_y[state / BYTES][state % BYTES] = entry[1];
    }
}

static float path_cost(int t, int a, int b, float x, float y) {
    float dx = state_x[a][b] - x, dy = state_y[a][b] - y;
    return costs[t][a] + dx * dx + dy * dy;
}

/* Once round the ring from step `first`, starting at byte `start` or, if that is negative, anywhere. */
static void costs_fill(const float *targets, int first, int start) {
    for (int b = 0; b < BYTES; b++) costs[0][b] = start < 0 || b == start ? 0 : INFINITY;
    for (int t = 0; t < STEPS; t++) {
        const float *target = &targets[(size_t)((first + t) % STEPS) * SPINE_WIDTH];
        float next[BYTES];
        for (int b = 0; b < BYTES; b++) next[b] = INFINITY;
        for (int a = 0; a < BYTES; a++)
            for (int b = 0; b < BYTES; b++) next[b] = MIN(next[b], path_cost(t, a, b, target[0], target[1]));
        memcpy(costs[t + 1], next, sizeof next);
    }
}

/* QTIP's two passes: the first, turned by half the ring, finds the byte at the seam. */
static double plain_error(const float *targets) {
    costs_fill(targets, STEPS / 2, -1);
    int byte = 0;
    for (int b = 0; b < BYTES; b++)
        if (costs[STEPS][b] < costs[STEPS][byte]) byte = b;
    for (int t = STEPS - 1; t >= STEPS / 2; t--) {
        const float *target = &targets[(size_t)(t - STEPS / 2) * SPINE_WIDTH];
        int from = 0;
        for (int a = 0; a < BYTES; a++)
            if (path_cost(t, a, byte, target[0], target[1]) < path_cost(t, from, byte, target[0], target[1]))
                from = a;
        byte = from;
    }
    costs_fill(targets, 0, byte);
    return costs[STEPS][byte];
}

static int searches_open(void **state) {
    (void)state;
    codebook_values(values);
    states_decode();
    return viterbi_open(values, VITERBI_FASTEST, &fastest, NULL) != MACH_OK ||
           viterbi_open(values, VITERBI_PORTABLE, &portable, NULL) != MACH_OK;
}

static int searches_close(void **state) {
    (void)state;
    viterbi_close(portable);
    viterbi_close(fastest);
    return 0;
}

static void the_codebook_is_a_lattice_that_fp16_holds(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        float z = values[i] / CODEBOOK_UNIT;
        assert_true(z == roundf(z) && z >= -SPINE_REACH && z < SPINE_REACH);
        assert_true(f16_to_float(f16_from_float(values[i])) == values[i]);
    }
}

static void gaussian_error_is_near_the_bound(void **state) {
    (void)state;
    enum { TILES = 8000 };
    double total = 0, worst = 0;
    for (uint64_t seed = 0; seed < TILES; seed++) {
        float targets[TILE_WEIGHTS];
        gaussian_fill(seed, 1, targets, TILE_WEIGHTS);
        double error = round_trip(targets) / TILE_WEIGHTS;
        total += error;
        worst = fmax(worst, error);
    }
    print_message("mean squared error %.5f, worst tile %.5f, bound %.5f\n", total / TILES, worst, 0x1p-8);
    assert_true(total / TILES > 0x1p-8 && total / TILES < 0.0052);
    assert_true(worst < 0.03);
}

static void pruning_loses_little_to_the_plain_search(void **state) {
    (void)state;
    static const struct {
        float deviation;
        int tiles;
    } cases[] = {{1, 24}, {0.5F, 4}, {1.5F, 4}, {4, 4}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        double pruned = 0, plain = 0;
        for (int seed = 0; seed < cases[i].tiles; seed++) {
            float targets[TILE_WEIGHTS];
            gaussian_fill((uint64_t)seed, cases[i].deviation, targets, TILE_WEIGHTS);
            pruned += round_trip(targets);
            plain += plain_error(targets);
        }
        print_message("deviation %.1f: %.4f times the plain search's error\n", cases[i].deviation,
                      pruned / plain);
        assert_true(pruned < 1.02 * plain);
    }
}

/* Random bits close their ring both straight and twisted, and only that one ring has no error. */
static void a_decoded_tile_is_found_again(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 500; seed++) {
        uint16_t tile[SPINE_WORDS];
        float targets[TILE_WEIGHTS];
        for (uint64_t i = 0; i < SPINE_WORDS; i++) tile[i] = (uint16_t)random_word(seed, i);
        trellis_tile(&book, tile, targets);
        assert_true(round_trip(targets) / TILE_WEIGHTS < 1e-3);
    }
}

static void flat_and_spiky_tiles_are_coded(void **state) {
    (void)state;
    float targets[TILE_WEIGHTS] = {0};
    for (int level = -7; level <= 7; level++) {
        for (int i = 0; i < TILE_WEIGHTS; i++) targets[i] = (float)level / 4;
        assert_true(round_trip(targets) <= 1.02 * plain_error(targets)); /* zeros cost both nothing */
    }
    gaussian_fill(1, 1, targets, TILE_WEIGHTS);
    targets[0] = 100;
    assert_true(round_trip(targets) < 97.2 * 97.2);
    targets[1] = -1e9F;
    assert_true(round_trip(targets) < 1.001e18);
}

static void the_kernels_give_the_same_tiles(void **state) {
    (void)state;
    if (strcmp(viterbi_kernel_name(fastest), viterbi_kernel_name(portable)) == 0) skip();
    static const float deviations[] = {0, 0.01F, 0.3F, 1, 1, 1, 2, 30};
    for (uint64_t seed = 0; seed < 800; seed++) {
        float targets[TILE_WEIGHTS];
        uint16_t got[SPINE_WORDS], expected[SPINE_WORDS];
        gaussian_fill(seed, deviations[seed % COUNT_OF(deviations)], targets, TILE_WEIGHTS);
        viterbi_encode(fastest, targets, got);
        viterbi_encode(portable, targets, expected);
        assert_memory_equal(got, expected, sizeof got);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_codebook_is_a_lattice_that_fp16_holds),
        cmocka_unit_test(gaussian_error_is_near_the_bound),
        cmocka_unit_test(pruning_loses_little_to_the_plain_search),
        cmocka_unit_test(a_decoded_tile_is_found_again),
        cmocka_unit_test(flat_and_spiky_tiles_are_coded),
        cmocka_unit_test(the_kernels_give_the_same_tiles),
    };
    return cmocka_run_group_tests(tests, searches_open, searches_close);
}
