/* Trellis codes go up as they are. Plain matrices become FP16, and the 5-bit head has its bits reordered. */
#include "backend/cuda/upload.h"

#include <stdlib.h>

#include "base/platform.h"

enum { STAGING_BYTES = 16 << 20 };

static void forget(const uploader *u, const void *mapped, size_t bytes) {
    if (u->mapped && device_filling(u->arena)) platform_evict(mapped, bytes);
}

static const matrix *stack_part(const matrix *first, size_t stride, int index) {
    return (const matrix *)((const char *)first + (size_t)index * stride);
}

/* The power of two that brings the largest of some magnitudes into [2^exponent, 2^(exponent + 1)). */
static float gain_for(const f16 *values, size_t count, int exponent) {
    f16 largest = 0;
    for (size_t i = 0; i < count; i++) largest = MAX(largest, values[i] & 0x7FFF);
    return largest == 0 || largest >= 0x7C00 ? 1.0F : ldexpf(1, exponent - ilogbf(f16_to_float(largest)));
}

static f16 amplify(f16 value, float gain) {
    return f16_from_float(f16_to_float(value) * gain);
}

/* ---- Matrices that are laid out anew, a strip at a time ---- */

typedef struct relayout {
    const matrix *upper, *lower; /* the second may be NULL */
    int width, strip_bytes;
    float gain;       /* of the head's scales */
    int first_strip;  /* of those in `staging` */
    uint8_t *staging; /* zeroed */
    float *scratch;   /* [threads][width] */
} relayout;

static void plain_strip(void *context, int index, int thread) {
    const relayout *r = context;
    f16 *to = (f16 *)(r->staging + (size_t)index * r->strip_bytes);
    float *values = r->scratch + (size_t)thread * r->width;
    for (int i = 0; i < TILE; i++) {
        int row = (r->first_strip + index) * TILE + i;
        const matrix *w = row < r->upper->rows ? r->upper : r->lower;
        if (row >= r->upper->rows) row -= r->upper->rows;
        if (!w || row >= w->rows) return;
        matrix_row(w, row, values);
        for (int column = 0; column < w->cols; column++)
            to[plain_offset(i, column)] = f16_from_float(values[column]);
    }
}

/* Adds 16 weights of one row, ten bytes, to a lane's five words. */
static void int5_insert(uint32_t words[5], int first_pair, const uint8_t *codes) {
    uint64_t halves[2] = {0};
    memcpy(&halves[0], codes, 5);
    memcpy(&halves[1], codes + 5, 5);
    for (int i = 0; i < 8; i++) {
        uint32_t bits = (uint32_t)(halves[i / 4] >> i % 4 * 10), pair = (bits & 31) | (bits >> 5 & 31) << 16;
        int index = first_pair + i;
        if (index < 15) {
            words[index / 3] |= pair << index % 3 * 5;
        } else {
            for (int bit = 0; bit < 5; bit++) words[bit] |= (pair >> bit & 0x10001) << 15;
        }
    }
}

static void int5_strip(void *context, int index, int thread) {
    (void)thread;
    const relayout *r = context;
    const row_run *run = r->upper->coded.runs;
    const int first_row = (r->first_strip + index) * TILE, quads = r->upper->cols / QUAD;
    for (int i = 0; i < MIN(TILE, r->upper->rows - first_row); i++) {
        while (first_row + i >= run->first + run->rows) run++;
        size_t group = (size_t)(first_row + i - run->first) * quads;
        for (int quad = 0; quad < quads; quad++, group++) {
            uint32_t *to =
                (uint32_t *)(r->staging + (size_t)index * r->strip_bytes + (size_t)quad * INT5_QUAD_BYTES);
            for (size_t t = 0; t < 4; t++) {
                size_t lane = (size_t)i / 2 * 4 + t;
                uint32_t words[5] = {0};
                int5_insert(words, i % 2 * 8, run->codes + group * 40 + t * 10);
                for (size_t k = 0; k < 4; k++) to[lane * 4 + k] |= words[k];
                to[128 + lane] |= words[4];
            }
            to[160 + i / 2] |= (uint32_t)amplify(run->scales[group], r->gain) << i % 2 * 16;
        }
    }
}

static void write_strips(uploader *u, const device_matrix *to, int part, relayout r, pool_task *fill) {
    const int strips = to->m / TILE, batch = MIN(strips, CEIL_DIV(STAGING_BYTES, to->strip_bytes));
    r.width = to->width;
    r.strip_bytes = to->strip_bytes;
    r.staging = device_staging(u->arena, batch, r.strip_bytes);
    r.scratch = device_staging(u->arena, (size_t)pool_threads(u->pool) * r.width, sizeof(float));
    for (r.first_strip = 0; r.first_strip < strips && device_filling(u->arena); r.first_strip += batch) {
        int count = MIN(batch, strips - r.first_strip);
        size_t bytes = (size_t)count * r.strip_bytes;
        memset(r.staging, 0, bytes);
        pool_run(u->pool, count, fill, &r);
        device_write(u->arena, to->data, ((size_t)part * strips + r.first_strip) * r.strip_bytes, r.staging,
                     bytes);
    }
    free(r.scratch);
    free(r.staging);
}

static device_matrix carve_matrix(uploader *u, codec_kind codec, int rows, int cols, int quad_bytes,
                                  int count) {
    device_matrix to = {
        .codec = codec, .m = ROUND_UP(rows, TILE), .n = ROUND_UP(cols, TILE), .width = ROUND_UP(cols, CHUNK)};
    to.strip_bytes = to.width / QUAD * quad_bytes;
    to.data = device_carve(u->arena, (size_t)count * (to.m / TILE), to.strip_bytes);
    return to;
}

static device_matrix upload_plain(uploader *u, const matrix *first, int count, size_t stride,
                                  const matrix *lower) {
    int rows = first->rows + (lower ? lower->rows : 0);
    device_matrix to = carve_matrix(u, CODEC_PLAIN, rows, first->cols, PLAIN_QUAD_BYTES, count);
    float ones[MAX_EXPERTS];
    for (int i = 0; i < count; i++) {
        write_strips(u, &to, i, (relayout){.upper = stack_part(first, stride, i), .lower = lower},
                     plain_strip);
        ones[i] = 1;
    }
    to.scale = device_clone(u->arena, ones, count, sizeof(float));
    return to;
}

static device_matrix upload_int5(uploader *u, const matrix *w) {
    device_matrix to = carve_matrix(u, CODEC_INT5, w->rows, w->cols, INT5_QUAD_BYTES, 1);
    const row_run *runs = w->coded.runs;
    float gain = 0x1p40F;
    for (int i = 0; i < w->coded.run_count && device_filling(u->arena); i++)
        gain = fminf(gain, gain_for(runs[i].scales, (size_t)runs[i].rows * w->cols / QUANT_GROUP, 14));
    write_strips(u, &to, 0, (relayout){.upper = w, .gain = gain}, int5_strip);
    for (int i = 0; i < w->coded.run_count; i++)
        forget(u, runs[i].codes, (size_t)runs[i].rows * w->cols / 8 * 5);
    to.scale = device_clone(u->arena, &(float){0x1p24F / gain}, 1, sizeof(float));
    return to;
}

/* ---- Trellis codes ---- */

static codec_kind codec_of(const codebook *book) {
    return book->width == SPINE_WIDTH ? CODEC_SPINE : book->lattice ? CODEC_LATTICE : CODEC_EXPERT;
}

static const void *upload_table(uploader *u, const codebook *book) {
    const codec_kind codec = codec_of(book);
    const int slot = codec != CODEC_SPINE;
    if (u->tables[slot].book == book) return u->tables[slot].table;

    /* The experts' hash is even, so their odd entries are left out. */
    const size_t skip = codec == CODEC_SPINE ? 1 : 2, entries = book->entries / skip, width = book->width;
    const size_t entry_halves = codec == CODEC_LATTICE ? 2 : width;
    void *table = device_carve(u->arena, entries * entry_halves, sizeof(f16));
    uint16_t *staging = device_staging(u->arena, entries * entry_halves, sizeof(f16));
    for (size_t i = 0; staging && i < entries * width; i++) {
        size_t entry = i / width, k = i % width, from = entry * skip * width + k;
        if (codec == CODEC_LATTICE)
            staging[entry * 2 + k % 2] |= (uint16_t)((book->lattice[from] + 8) << k / 2 * 4);
        else
            staging[i] = f16_from_float(book->values[from]);
    }
    device_write(u->arena, table, 0, staging, entries * entry_halves * sizeof(f16));
    free(staging);
    u->tables[slot].book = book;
    return u->tables[slot].table = table;
}

/* Fills one matrix's zeroed vectors, brought by powers of two into FP16's best range. Returns its scale. */
static float trellis_vectors(const matrix *w, f16 *su, f16 *sv, f16 *gamma) {
    const trellis_matrix *t = &w->trellis;
    const bool lattice = codec_of(t->book) == CODEC_LATTICE;
    const int down = t->m / TILE, across = t->n / TILE;
    const float su_gain = gain_for(t->su, w->cols, 0);
    const float gamma_gain = t->gamma ? gain_for(t->gamma, down + across, lattice ? 14 : 0) : 1;
    for (int i = 0; i < w->cols; i++) su[i] = amplify(t->su[i], su_gain);
    memcpy(sv, t->sv, w->rows * sizeof(f16));
    for (int i = 0; t->gamma && i < down + across - 1; i++)
        gamma[i] = amplify(t->gamma[trellis_wave(i, 0, down, across)], gamma_gain);

    const float scale = t->scale / sqrtf((float)hadamard_block(t->m)) / su_gain / gamma_gain;
    return lattice ? scale * t->book->unit * 0x1p24F : scale;
}

static device_matrix upload_trellis(uploader *u, const matrix *first, int count, size_t stride) {
    const trellis_matrix *t = &first->trellis;
    device_arena *arena = u->arena;
    if (arena->status == MACH_OK && MAX(hadamard_block(t->m), hadamard_block(t->n)) > MAX_TRANSFORM)
        arena->status = FAIL(
            arena->err, MACH_ERR_UNSUPPORTED,
            "the CUDA back end cannot multiply by a coded matrix of %d x %d; use --device cpu", t->m, t->n);

    const int quad_bytes = QUAD / TILE * t->book->words * (int)sizeof(uint16_t);
    device_matrix to = carve_matrix(u, codec_of(t->book), t->m, t->n, quad_bytes, count);
    const size_t n = t->n, m = t->m, waves = t->gamma ? (m + to.width) / TILE : 0;
    const size_t strips = m / TILE, stored_strip = n / TILE * t->book->words * sizeof(uint16_t);
    const size_t sv_at = count * n, gamma_at = sv_at + count * m, halves = gamma_at + count * waves;
    f16 *vectors = device_carve(arena, halves, sizeof(f16)),
        *staging = device_staging(arena, halves, sizeof(f16));
    float scales[MAX_EXPERTS];
    for (int i = 0; i < count && device_filling(arena); i++) {
        const matrix *w = stack_part(first, stride, i);
        scales[i] =
            trellis_vectors(w, staging + i * n, staging + sv_at + i * m, staging + gamma_at + i * waves);
        const uint8_t *tiles = (const uint8_t *)w->trellis.tiles;
        const size_t together = to.n == to.width ? strips : 1;
        for (size_t s = 0; s < strips; s += together)
            device_write(arena, to.data, (i * strips + s) * to.strip_bytes, tiles + s * stored_strip,
                         together * stored_strip);
        forget(u, tiles, strips * stored_strip);
    }
    device_write(arena, vectors, 0, staging, halves * sizeof(f16));
    free(staging);

    to.scale = device_clone(arena, scales, count, sizeof(float));
    to.table = upload_table(u, t->book);
    if (vectors) {
        to.su = vectors;
        to.sv = vectors + sv_at;
        to.gamma = vectors + gamma_at;
    }
    return to;
}

device_matrix upload_stack(uploader *u, const matrix *first, int count, size_t stride) {
    if (first->format == MATRIX_TRELLIS) return upload_trellis(u, first, count, stride);
    return upload_plain(u, first, count, stride, NULL);
}

device_matrix upload_matrix(uploader *u, const matrix *w) {
    return w->format == MATRIX_INT5 ? upload_int5(u, w) : upload_stack(u, w, 1, 0);
}

device_matrix upload_joined(uploader *u, const matrix *upper, const matrix *lower) {
    return upload_plain(u, upper, 1, 0, lower);
}

/* ---- The embedding ---- */

/* INT4's exceptions, or every value of INT5's protected rows, with an index by row. */
static void upload_exceptions(uploader *u, const matrix *w, device_embedding *to) {
    const bool int4 = w->format == MATRIX_INT4;
    const size_t cols = w->cols, count = int4 ? (size_t)w->int4.exception_count : w->coded.exact_count * cols;
    if (count == 0) return;
    int32_t *first = device_staging(u->arena, w->rows + 1, sizeof *first);
    int32_t *columns = device_staging(u->arena, count, sizeof *columns);
    float *values = device_staging(u->arena, count, sizeof *values);
    if (device_filling(u->arena)) {
        for (size_t i = 0; i < count; i++) {
            size_t at =
                int4 ? (size_t)w->int4.exception_index[i] : w->coded.exact_rows[i / cols] * cols + i % cols;
            first[at / cols + 1]++;
            columns[i] = (int32_t)(at % cols);
            values[i] = int4 ? bf16_to_float(w->int4.exception_value[i]) : w->coded.exact_values[i];
        }
        for (int row = 0; row < w->rows; row++) first[row + 1] += first[row];
    }
    to->first_exception = device_carve(u->arena, w->rows + 1, sizeof *first);
    to->exception_column = device_carve(u->arena, count, sizeof *columns);
    to->exception_value = device_carve(u->arena, count, sizeof *values);
    device_write(u->arena, to->first_exception, 0, first, (w->rows + 1) * sizeof *first);
    device_write(u->arena, to->exception_column, 0, columns, count * sizeof *columns);
    device_write(u->arena, to->exception_value, 0, values, count * sizeof *values);
    free(values);
    free(columns);
    free(first);
}

/* The runs become one. They may differ in group, so each table is repeated to suit the finest. */
static void upload_lut4(uploader *u, const matrix *w, device_embedding *to) {
    enum { TABLE = 16 };
    const size_t cols = w->cols;
    size_t group = w->coded.runs[0].group;
    for (int i = 1; i < w->coded.run_count; i++)
        for (size_t other = w->coded.runs[i].group, rest; other; group = other, other = rest)
            rest = group % other;
    to->group = (int)group;
    to->codes = device_carve(u->arena, w->rows, cols / 2);
    to->tables = device_carve(u->arena, w->rows * cols / group, sizeof(bf16[TABLE]));

    for (int i = 0; i < w->coded.run_count; i++) {
        const row_run *run = &w->coded.runs[i];
        const size_t tables = run->rows * cols / group, size = sizeof(bf16[TABLE]);
        bf16 *staging = device_staging(u->arena, tables, size);
        for (size_t k = 0; staging && k < tables; k++)
            memcpy(staging + k * TABLE, run->scales + k * group / run->group * TABLE, size);
        device_write(u->arena, to->tables, run->first * cols / group * size, staging, tables * size);
        device_write(u->arena, to->codes, run->first * cols / 2, run->codes, run->rows * cols / 2);
        free(staging);
    }
}

device_embedding upload_embedding(uploader *u, const weights *w, const device_matrix *head) {
    const matrix *e = &w->embedding;
    const size_t size = (size_t)e->rows * e->cols;
    device_embedding to = {.format = e->format};
    switch (e->format) {
    case MATRIX_INT4:
        to.codes = device_clone(u->arena, e->int4.codes, size / 2, 1);
        to.low = device_clone(u->arena, e->int4.low, size / QUANT_GROUP, sizeof(f16));
        to.high = device_clone(u->arena, e->int4.high, size / QUANT_GROUP, sizeof(f16));
        forget(u, e->int4.codes, size / 2);
        upload_exceptions(u, e, &to);
        break;
    case MATRIX_LUT4: upload_lut4(u, e, &to); break;
    case MATRIX_INT5:
        to.matrix = *head;
        upload_exceptions(u, e, &to);
        break;
    default:
        to.matrix = w->head.format == MATRIX_PLAIN && w->head.plain.data == e->plain.data
                        ? *head
                        : upload_matrix(u, e);
    }
    return to;
}
