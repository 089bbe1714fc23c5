/* Scales and rotates a matrix until it looks like unit Gaussian noise, and codes that tile by tile.
 *
 * The code's error is white in Z, so in W it is proportional to sv[i] su[j]. The total is least when each
 * scale is the square root of its row's or column's root mean square. A Hadamard transform mixes only within
 * its block, so a gain for each block of rows and of columns then brings all of Z to one variance. */
#include "convert/spine.h"

#include <math.h>

/* Added to a power whose mean is about 1, so that an empty row, column or block has a scale to divide by. */
static const float POWER_FLOOR = 1e-4F;

enum { GAIN_ROUNDS = 3 };

typedef struct side {
    int size, block, blocks; /* size = block * blocks */
    float *scale;            /* [size], signed */
    float *gain;             /* [blocks] */
} side;

typedef struct rotation {
    const spine_encoder *e;
    const matrix *w;
    float shrink; /* 1 / the matrix's root mean square; 0 for a matrix of zeros */
    side down, across;
    float *z;      /* [m][n], with its rows rotated */
    float *energy; /* [m][across.blocks]: mean squares of z */
    float *strips; /* [threads][TILE][m] scratch */
    uint16_t *tiles;
} rotation;

static float mean_square(const float *x, int count) {
    enum { LANES = 16 }; /* sums that the compiler may keep in vectors; they divide any padded size */
    float lanes[LANES] = {0}, sum = 0;
    for (int i = 0; i < count; i += LANES)
        for (int k = 0; k < LANES; k++) lanes[k] += x[i + k] * x[i + k];
    for (int k = 0; k < LANES; k++) sum += lanes[k];
    return sum / (float)count;
}

static float scale_for(float power) {
    return sqrtf(sqrtf(power + POWER_FLOOR));
}

/* Random signs, and gains of 1. */
static bool side_start(side *s, int dimension, uint64_t seed, arena *memory) {
    s->size = spine_padded(dimension);
    s->block = hadamard_block(s->size);
    s->blocks = s->size / s->block;
    s->scale = arena_alloc(memory, (size_t)s->size, sizeof(float));
    s->gain = arena_alloc(memory, (size_t)s->blocks, sizeof(float));
    if (!s->scale || !s->gain) return false;
    for (int i = 0; i < s->size; i++) s->scale[i] = random_word(seed, (uint64_t)i) >> 63 ? -1 : 1;
    for (int i = 0; i < s->blocks; i++) s->gain[i] = 1;
    return true;
}

/* A block's gain commutes with its transform, so it joins the scales. */
static f16 *side_store(const side *s, arena *memory) {
    f16 *stored = arena_alloc(memory, (size_t)s->size, sizeof *stored);
    for (int i = 0; stored && i < s->size; i++)
        stored[i] = f16_from_float(s->scale[i] * s->gain[i / s->block]);
    return stored;
}

/* Returns the matrix's root mean square. */
static float columns_scale(rotation *r, const float *power) {
    double mean = 0;
    for (int j = 0; j < r->w->cols; j++) mean += (double)power[j] / r->w->cols;
    if (mean == 0) return 0;
    for (int j = 0; j < r->w->cols; j++) r->across.scale[j] *= scale_for((float)(power[j] / mean));
    r->shrink = (float)(1 / sqrt(mean));
    return (float)sqrt(mean);
}

static void row_rotate(void *context, int i, int thread) {
    (void)thread;
    rotation *r = context;
    int n = r->across.size;
    float *row = r->z + (size_t)i * (size_t)n;
    matrix_row(r->w, i, row);
    for (int j = 0; j < n; j++) row[j] *= r->shrink / r->across.scale[j];
    float scale = r->down.scale[i] *= scale_for(mean_square(row, n));
    for (int j = 0; j < n; j++) row[j] /= scale;
    hadamard(row, n);
    float *energy = r->energy + (size_t)i * (size_t)r->across.blocks;
    for (int b = 0; b < r->across.blocks; b++, row += r->across.block)
        energy[b] = mean_square(row, r->across.block);
}

static double energy_at(const rotation *r, int i, int b) {
    return r->energy[(size_t)i * (size_t)r->across.blocks + (size_t)b];
}

/* Sinkhorn's iteration: sets each side's gains in turn, so that its blocks have a mean square of 1. */
static void gains_balance(rotation *r) {
    side *down = &r->down, *across = &r->across;
    for (int round = 0; round < GAIN_ROUNDS; round++) {
        for (int b = 0; b < across->blocks; b++) {
            double sum = 0;
            for (int i = 0; i < down->size; i++) {
                float gain = down->gain[i / down->block];
                sum += energy_at(r, i, b) / (gain * gain);
            }
            across->gain[b] = sqrtf((float)(sum / down->size) + POWER_FLOOR);
        }
        for (int a = 0; a < down->blocks; a++) {
            double sum = 0;
            for (int i = a * down->block; i < (a + 1) * down->block; i++)
                for (int b = 0; b < across->blocks; b++)
                    sum += energy_at(r, i, b) / (across->gain[b] * across->gain[b]);
            down->gain[a] = sqrtf((float)(sum / down->block / across->blocks) + POWER_FLOOR);
        }
    }
}

/* Rotates and codes the TILE columns from b * TILE. */
static void strip_encode(void *context, int b, int thread) {
    const rotation *r = context;
    if (r->e->cancelled()) return;
    size_t m = (size_t)r->down.size, n = (size_t)r->across.size, first = (size_t)b * TILE;
    float *strip = r->strips + (size_t)thread * TILE * m;
    for (size_t i = 0; i < m; i++)
        for (size_t j = 0; j < TILE; j++) strip[j * m + i] = r->z[i * n + first + j];
    for (size_t j = 0; j < TILE; j++) hadamard(strip + j * m, r->down.size);

    for (size_t a = 0; a < m / TILE; a++) {
        float gain =
            r->down.gain[a * TILE / (size_t)r->down.block] * r->across.gain[b * TILE / r->across.block];
        float target[TILE_WEIGHTS];
        for (size_t i = 0; i < TILE; i++)
            for (size_t j = 0; j < TILE; j++) target[i * TILE + j] = strip[j * m + a * TILE + i] / gain;
        viterbi_encode(r->e->search, target, r->tiles + (a * n + first) / TILE * SPINE_WORDS);
    }
}

mach_status spine_encode(const spine_encoder *e, const matrix *w, const float *power, uint64_t seed,
                         arena *memory, trellis_matrix *out, mach_error *err) {
    rotation r = {.e = e, .w = w};
    if (!side_start(&r.down, w->rows, random_word(seed, 0), memory) ||
        !side_start(&r.across, w->cols, random_word(seed, 1), memory))
        return FAIL_MEMORY(err);
    size_t m = (size_t)r.down.size, n = (size_t)r.across.size;
    r.z = arena_alloc(memory, m * n, sizeof(float));
    r.energy = arena_alloc(memory, m * (size_t)r.across.blocks, sizeof(float));
    r.strips = arena_alloc(memory, (size_t)pool_threads(e->threads) * TILE * m, sizeof(float));
    r.tiles = arena_alloc(memory, m * n / TILE_WEIGHTS * SPINE_WORDS, sizeof(uint16_t));
    if (!r.z || !r.energy || !r.strips || !r.tiles) return FAIL_MEMORY(err);

    *out = (trellis_matrix){.m = r.down.size, .n = r.across.size, .tiles = r.tiles};
    out->scale = columns_scale(&r, power);
    pool_run(e->threads, w->rows, row_rotate, &r);
    gains_balance(&r);
    pool_run(e->threads, r.across.size / TILE, strip_encode, &r);
    out->su = side_store(&r.across, memory);
    out->sv = side_store(&r.down, memory);
    return out->su && out->sv ? MACH_OK : FAIL_MEMORY(err);
}
