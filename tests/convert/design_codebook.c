/* Designs the table in src/convert/encoder/codebook.c, and prints it. Seeded; it takes about half a minute.
 *
 * It starts from a square grid, stretched to a Gaussian density, whose four cosets are the trellis's four
 * classes. Lloyd's iteration then moves each entry towards the mean of the weights that the real search gives
 * it. Rounding all at once would cost 2% more, so the lattice captures the entries little by little, the
 * nearest first, while the others adapt. */
#include <stdio.h>
#include <stdlib.h>

#include "convert/encoder/codebook.h"
#include "convert/encoder/viterbi.h"
#include "convert/gaussian.h"

enum { VALUES = SPINE_ENTRIES * SPINE_WIDTH, FREE_ROUNDS = 40, CAPTURE_ROUNDS = 80, ROUND_TILES = 6000 };

typedef struct site {
    int x, y; /* odd */
} site;

static int site_norm(site s) {
    return s.x * s.x + s.y * s.y;
}

static int site_compare(const void *a, const void *b) {
    site p = *(const site *)a, q = *(const site *)b;
    return site_norm(p) != site_norm(q) ? site_norm(p) - site_norm(q) : p.y - q.y;
}

/* Only x > 0: the code's sign bit mirrors it. */
static void values_start(float *values) {
    enum { SIDE = 12, COSETS = 4 };
    const double rim = 37.5, spread = 1.2; /* the rim lies just beyond the last site taken */
    for (int c = 0; c < COSETS; c++) {
        site sites[2 * SIDE * SIDE];
        for (int i = 0; i < 2 * SIDE * SIDE; i++)
            sites[i] = (site){4 * (i % SIDE) + 2 * (c % 2) + 1, 4 * (i / SIDE - SIDE) + 2 * (c / 2) + 1};
        qsort(sites, COUNT_OF(sites), sizeof *sites, site_compare);
        for (size_t i = 0; i < SPINE_ENTRIES / COSETS; i++) {
            double norm = site_norm(sites[i]),
                   stretch = spread * sqrt(-2 * log(1 - norm / (rim * rim)) / norm);
            values[2 * (COSETS * i + c)] = (float)(stretch * sites[i].x);
            values[2 * (COSETS * i + c) + 1] = (float)(stretch * sites[i].y);
        }
    }
}

/* Returns the mean squared error before the move. */
static double values_improve(float *values, int round) {
    const double overshoot = 1.7;
    double pull[VALUES] = {0}, uses[SPINE_ENTRIES] = {0}, error = 0;
    viterbi *search;
    if (viterbi_open(values, VITERBI_FASTEST, &search, NULL) != MACH_OK) abort();
    for (int i = 0; i < ROUND_TILES; i++) {
        float weights[TILE_WEIGHTS];
        uint16_t tile[SPINE_WORDS];
        gaussian_fill(random_word((uint64_t)round, (uint64_t)i), 1, weights, TILE_WEIGHTS);
        error += viterbi_encode(search, weights, tile);
        for (size_t t = 0; t < TILE_WEIGHTS / SPINE_WIDTH; t++) {
            uint32_t hash = trellis_hash(trellis_state(tile, SPINE_WORDS, (int)t * SPINE_STRIDE));
            size_t entry = (size_t)trellis_entry(hash, SPINE_ENTRIES);
            pull[2 * entry] += (hash >> 15 ? -weights[2 * t] : weights[2 * t]) - values[2 * entry];
            pull[2 * entry + 1] += weights[2 * t + 1] - values[2 * entry + 1];
            uses[entry]++;
        }
    }
    viterbi_close(search);
    for (int i = 0; i < VALUES; i++) values[i] += (float)(overshoot * pull[i] / (uses[i >> 1] + 1));
    return error / ROUND_TILES / TILE_WEIGHTS;
}

/* Moves onto the lattice each value that is within `reach` units of it. */
static void values_capture(float *values, float reach) {
    for (int i = 0; i < VALUES; i++) {
        float z = fminf(fmaxf(values[i] / CODEBOOK_UNIT, -SPINE_REACH), SPINE_REACH - 1);
        values[i] = CODEBOOK_UNIT * (fabsf(z - roundf(z)) <= reach ? roundf(z) : z);
    }
}

int main(void) {
    float values[VALUES];
    values_start(values);
    for (int round = 1; round <= FREE_ROUNDS + CAPTURE_ROUNDS; round++) {
        fprintf(stderr, "round %d: mean squared error %.6f\n", round, values_improve(values, round));
        values_capture(values, 0.5F * (float)(round - FREE_ROUNDS) / CAPTURE_ROUNDS);
    }
    for (int i = 0; i < VALUES; i += 2)
        printf("{%ld, %ld},%c", lroundf(values[i] / CODEBOOK_UNIT), lroundf(values[i + 1] / CODEBOOK_UNIT),
               i % 16 == 14 ? '\n' : ' ');
    return 0;
}
