/* The format table: each matrix format decoded in plain FP32, which every fast kernel must agree with. */
#include <math.h>
#include <stdlib.h>

#include "checkpoint/matrix.h"

static size_t float_size(float_type type) {
    return type == FLOAT_F32 ? sizeof(float) : sizeof(uint16_t);
}

static void plain_row(const matrix *whole, int row, float *out) {
    const plain_matrix *w = &whole->plain;
    const int cols = whole->cols;
    const size_t start = (size_t)row * (size_t)cols;
    if (w->type == FLOAT_F32) {
        memcpy(out, (const float *)w->data + start, (size_t)cols * sizeof *out);
        return;
    }
    const uint16_t *halves = (const uint16_t *)w->data + start;
    if (w->type == FLOAT_F16)
        for (int j = 0; j < cols; j++) out[j] = f16_to_float(halves[j]);
    else
        for (int j = 0; j < cols; j++) out[j] = bf16_to_float(halves[j]);
}

/* Without a branch, so that a row vectorises. */
static float e4m3_to_float(uint8_t code) {
    const uint32_t magnitude = code & 0x7FU;
    const uint32_t normal = (magnitude << 20) + ((127U - 7) << 23),
                   subnormal = float_to_bits((float)(int)magnitude * 0x1p-9F);
    const uint32_t is_subnormal = -(uint32_t)(magnitude < 8), is_nan = -(uint32_t)(magnitude == FP8_NAN);
    return float_from_bits((code & 0x80U) << 24 | (normal & ~is_subnormal) | (subnormal & is_subnormal) |
                           is_nan);
}

static void fp8_row(const matrix *w, int row, float *restrict out) {
    const uint8_t *codes = w->fp8.codes + (size_t)row * (size_t)w->cols;
    const float *scale = w->fp8.scales + (size_t)(row / FP8_BLOCK) * (size_t)CEIL_DIV(w->cols, FP8_BLOCK);
    for (int first = 0; first < w->cols; first += FP8_BLOCK, scale++)
        for (int j = first; j < MIN(first + FP8_BLOCK, w->cols); j++)
            out[j] = e4m3_to_float(codes[j]) * *scale;
}

/* Where `value` is, or would be, in an ascending array. */
static int lower_bound(const int32_t *array, int count, int64_t value) {
    int low = 0, high = count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (array[middle] < value)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const row_run *run_of(const run_matrix *w, int row) {
    const row_run *run = w->runs;
    while (row >= run->first + run->rows) run++;
    return run;
}

static void int5_row(const matrix *whole, int row, float *out) {
    const run_matrix *w = &whole->coded;
    const size_t cols = (size_t)whole->cols;
    int exact = lower_bound(w->exact_rows, w->exact_count, row);
    if (exact < w->exact_count && w->exact_rows[exact] == row) {
        memcpy(out, w->exact_values + (size_t)exact * cols, cols * sizeof *out);
        return;
    }
    const row_run *run = run_of(w, row);
    size_t start = (size_t)(row - run->first) * cols;
    for (size_t j = 0; j < cols; j += 8) {
        uint64_t bits = 0; /* eight weights fill five bytes */
        memcpy(&bits, run->codes + (start + j) / 8 * 5, 5);
        float scale = f16_to_float(run->scales[(start + j) / QUANT_GROUP]);
        for (size_t k = 0; k < 8; k++) out[j + k] = (float)((int)(bits >> 5 * k & 31) - 16) * scale;
    }
}

static void lut4_row(const matrix *w, int row, float *out) {
    const row_run *run = run_of(&w->coded, row);
    const size_t cols = (size_t)w->cols;
    size_t start = (size_t)(row - run->first) * cols;
    const size_t group = (size_t)run->group;
    for (size_t at = start; at < start + cols;) {
        float table[16];
        for (size_t code = 0; code < 16; code++)
            table[code] = bf16_to_float(run->scales[at / group * 16 + code]);
        for (size_t end = MIN(at - at % group + group, start + cols); at < end; at++)
            *out++ = table[run->codes[at / 2] >> at % 2 * 4 & 15];
    }
}

static void int4_row(const matrix *whole, int row, float *out) {
    const int4_matrix *w = &whole->int4;
    const int cols = whole->cols;
    const int64_t start = (int64_t)row * cols;
    for (int j = 0; j < cols; j += QUANT_GROUP) {
        int64_t group = (start + j) / QUANT_GROUP;
        const uint8_t *codes = w->codes + (start + j) / 2;
        float low = f16_to_float(w->low[group]);
        float step = fmaxf(f16_to_float(w->high[group]) - low, 1e-8F) / 15;
        uint8_t bytes[QUANT_GROUP / 2]; /* `out` cannot alias a copy, so the loop is vectorised */
        memcpy(bytes, codes, sizeof bytes);
        float *to = out + j;
        for (size_t k = 0; k < sizeof bytes; k++) {
            to[2 * k] = low + (float)(bytes[k] >> 4) * step;
            to[2 * k + 1] = low + (float)(bytes[k] & 15) * step;
        }
    }
    for (int i = lower_bound(w->exception_index, w->exception_count, start);
         i < w->exception_count && w->exception_index[i] < start + cols; i++)
        out[w->exception_index[i] - start] = bf16_to_float(w->exception_value[i]);
}

static void quantized_row(const matrix *w, int row, float *out) {
    const int bits = quantized_bits(w->format), groups = w->cols / QUANT_GROUP;
    for (size_t group = (size_t)row * groups; group < (size_t)(row + 1) * groups; group++) {
        const uint8_t *codes = w->quantized.codes + group * QUANT_GROUP / 8 * bits;
        const float scale = bf16_to_float(w->quantized.scales[group]);
        for (int k = 0; k < QUANT_GROUP; k++)
            *out++ = (float)(quantized_code(w->format, codes, k) - (1 << (bits - 1))) * scale;
    }
}

void trellis_tile(const codebook *book, const uint16_t *tile, float *out) {
    for (int step = 0; step < TILE_WEIGHTS / book->width; step++, out += book->width) {
        uint32_t hash = trellis_hash(trellis_state(tile, book->words, step * book->stride));
        const float *entry = book->values + (size_t)trellis_entry(hash, book->entries) * (size_t)book->width;
        for (int k = 0; k < book->width; k++) out[k] = entry[k];
        if (hash >> 15) out[0] = -out[0];
    }
}

void hadamard(float *x, int n) {
    int block = hadamard_block(n);
    for (int half = 1; half < block; half *= 2)
        for (int start = 0; start < n; start += 2 * half)
            for (int i = start; i < start + half; i++) {
                float a = x[i], b = x[i + half];
                x[i] = a + b;
                x[i + half] = a - b;
            }
    float scale = 1 / sqrtf((float)block);
    for (int i = 0; i < n; i++) x[i] *= scale;
}

void trellis_strip(const trellis_matrix *w, int a, float scale, float *out) {
    const int tile_rows = w->m / TILE, tile_cols = w->n / TILE;
    const uint16_t *tile = w->tiles + (size_t)a * (size_t)tile_cols * (size_t)w->book->words;
    for (int b = 0; b < tile_cols; b++, tile += w->book->words, out += TILE) {
        float values[TILE][TILE] = {{0}};
        trellis_tile(w->book, tile, (float *)values);
        const float factor =
            scale * (w->gamma ? f16_to_float(w->gamma[trellis_wave(a, b, tile_rows, tile_cols)]) : 1);
        for (int i = 0; i < TILE; i++)
            for (int j = 0; j < TILE; j++) out[i * w->n + j] = values[i][j] * factor;
    }
}

static bool trellis_expand(const matrix *whole, float *out) {
    const trellis_matrix *w = &whole->trellis;
    size_t rows = (size_t)whole->rows, cols = (size_t)whole->cols;
    size_t m = (size_t)w->m, n = (size_t)w->n;
    float *z = calloc(m * n + m, sizeof *z);
    if (!z) return false;
    float *column = z + m * n;
    for (size_t i = 0; i < m; i += TILE) trellis_strip(w, (int)(i / TILE), w->scale, z + i * n);
    for (size_t i = 0; i < m; i++) hadamard(z + i * n, w->n);
    for (size_t j = 0; j < cols; j++) {
        for (size_t i = 0; i < m; i++) column[i] = z[i * n + j] * f16_to_float(w->su[j]);
        hadamard(column, w->m);
        for (size_t i = 0; i < rows; i++) out[i * cols + j] = column[i] * f16_to_float(w->sv[i]);
    }
    free(z);
    return true;
}

static size_t weight_count(const matrix *w) {
    return (size_t)w->rows * (size_t)w->cols;
}

static size_t no_bytes(const matrix *w) {
    (void)w;
    return 0;
}

static size_t plain_bytes(const matrix *w) {
    return weight_count(w) * float_size(w->plain.type);
}

static size_t trellis_bytes(const matrix *w) {
    const trellis_matrix *t = &w->trellis;
    size_t m = (size_t)t->m, n = (size_t)t->n;
    size_t words = m * n / TILE_WEIGHTS * (size_t)t->book->words;
    return (words + m + n + (t->gamma ? (m + n) / TILE : 0)) * sizeof(uint16_t);
}

static size_t int5_bytes(const matrix *w) {
    return weight_count(w) / 8 * 5 + weight_count(w) / QUANT_GROUP * sizeof(f16) +
           (size_t)w->coded.exact_count * (sizeof(int32_t) + (size_t)w->cols * sizeof(float));
}

static size_t int4_bytes(const matrix *w) {
    return weight_count(w) / 2 + weight_count(w) / QUANT_GROUP * 2 * sizeof(f16) +
           (size_t)w->int4.exception_count * (sizeof(int32_t) + sizeof(bf16));
}

static size_t lut4_bytes(const matrix *w) {
    size_t bytes = 0;
    for (const row_run *run = w->coded.runs; run < w->coded.runs + w->coded.run_count; run++) {
        size_t count = (size_t)run->rows * (size_t)w->cols;
        bytes += count / 2 + count / (size_t)run->group * 16 * sizeof(bf16);
    }
    return bytes;
}

static size_t fp8_bytes(const matrix *w) {
    return weight_count(w) +
           (size_t)CEIL_DIV(w->rows, FP8_BLOCK) * (size_t)CEIL_DIV(w->cols, FP8_BLOCK) * sizeof(float);
}

static size_t quantized_bytes(const matrix *w) {
    return weight_count(w) / 8 * quantized_bits(w->format) + weight_count(w) / QUANT_GROUP * sizeof(bf16);
}

const format_info format_table[MATRIX_FORMATS] = {
    [MATRIX_ABSENT] = {.name = "absent", .block_cols = 1, .bytes = no_bytes},
    [MATRIX_PLAIN] = {.name = "plain", .block_cols = 1, .bytes = plain_bytes, .decode_row = plain_row},
    [MATRIX_TRELLIS] = {.name = "trellis",
                        .block_cols = 1,
                        .bytes = trellis_bytes,
                        .decode_all = trellis_expand},
    [MATRIX_INT5] = {.name = "INT5", .block_cols = QUANT_GROUP, .bytes = int5_bytes, .decode_row = int5_row},
    [MATRIX_INT4] = {.name = "INT4", .block_cols = QUANT_GROUP, .bytes = int4_bytes, .decode_row = int4_row},
    [MATRIX_LUT4] = {.name = "LUT4", .block_cols = 2, .bytes = lut4_bytes, .decode_row = lut4_row},
    [MATRIX_FP8] = {.name = "FP8", .block_cols = 1, .bytes = fp8_bytes, .decode_row = fp8_row},
    [MATRIX_W8] = {.name = "W8",
                   .block_cols = QUANT_GROUP,
                   .bytes = quantized_bytes,
                   .decode_row = quantized_row},
    [MATRIX_W4] = {.name = "W4",
                   .block_cols = QUANT_GROUP,
                   .bytes = quantized_bytes,
                   .decode_row = quantized_row},
};

void matrix_row(const matrix *w, int row, float *out) {
    format_table[w->format].decode_row(w, row, out);
}

bool matrix_expand(const matrix *w, float *out) {
    if (format_table[w->format].decode_all) return format_table[w->format].decode_all(w, out);
    for (int row = 0; row < w->rows; row++) matrix_row(w, row, out + (size_t)row * (size_t)w->cols);
    return true;
}

size_t matrix_bytes(const matrix *w) {
    return format_table[w->format].bytes(w);
}
