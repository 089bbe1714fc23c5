/* The files that hold a model's layers: the spine with its codebook, and the tensors that stay as they are.
 */
#include <math.h>
#include <stdio.h>

#include "checkpoint/pack.h"
#include "convert/codebook.h"
#include "convert/columns.h"
#include "convert/part.h"

#define CODE_PARAMETERS "{\"K\": 4, \"L\": 16, \"V\": 2, \"tlut_bits\": 9, \"td_x\": 16, \"td_y\": 16}"

static int just_one(const inventory *stock) {
    (void)stock;
    return 1;
}

static part_file extras_declare(const inventory *stock, int index, layout *l) {
    (void)index;
    for (size_t i = 0; i < stock->extra_count; i++) layout_add_like(l, &stock->extras[i]);
    return (part_file){"extras.safetensors", 0};
}

static mach_status extras_fill(conversion *c, int index, arena *memory, writer *w, mach_error *err) {
    (void)index, (void)memory;
    for (const tensor *t = c->stock->extras; t < c->stock->extras + c->stock->extra_count; t++) {
        for (size_t i = 0; tensor_is_float(t) && i < t->count; i++)
            if (!isfinite(tensor_value(t, i))) return FAIL(err, MACH_ERR_FORMAT, NOT_FINITE, t->name);
        TRY(writer_append(w, t->data, t->bytes, err));
    }
    return MACH_OK;
}

const part extras_part = {just_one, extras_declare, extras_fill};

static part_file codebook_declare(const inventory *stock, int index, layout *l) {
    (void)stock, (void)index;
    layout_add(l, "tlut", "", TENSOR_F32, SPINE_ENTRIES, SPINE_WIDTH);
    return (part_file){"packed/ne/tlut.safetensors", 0};
}

static mach_status codebook_fill(conversion *c, int index, arena *memory, writer *w, mach_error *err) {
    (void)c, (void)index, (void)memory;
    float values[SPINE_ENTRIES * SPINE_WIDTH];
    codebook_values(values);
    return writer_append(w, values, sizeof values, err);
}

const part codebook_part = {just_one, codebook_declare, codebook_fill};

static int layer_count(const inventory *stock) {
    return stock->model->config.layers;
}

/* The scales come last, so that every matrix's tiles start on a cache line. */
static part_file layer_declare(const inventory *stock, int layer, layout *l) {
    const matrix_list *list = &stock->layers[layer];
    part_file file = {0};
    snprintf(file.name, sizeof file.name, "packed/ne/L%02d.safetensors", layer);
    layout_note(l, "codec", BLOCK_CODEC);
    layout_note(l, "cb_params", CODE_PARAMETERS);
    buffer dims = {0};
    for (int i = 0; i < list->count; i++) {
        const char *name = list->items[i].name;
        int rows = list->items[i].w->rows, cols = list->items[i].w->cols;
        int m = spine_padded(rows), n = spine_padded(cols);
        layout_add(l, name, "|trellis", TENSOR_I16, (int64_t)m * n / TILE_WEIGHTS, SPINE_WORDS);
        layout_add(l, name, "|SU", TENSOR_F16, n, 0);
        layout_add(l, name, "|SV", TENSOR_F16, m, 0);
        buffer_printf(&dims, "%s\"%s\": [%d, %d, %d, %d]", i ? ", " : "{", name, rows, cols, m, n);
        file.weights += (uint64_t)rows * (uint64_t)cols;
    }
    for (int i = 0; i < list->count; i++) layout_add(l, list->items[i].name, "|Wscale", TENSOR_F32, 1, 0);
    buffer_puts(&dims, "}");
    layout_note(l, "dims", dims.failed ? NULL : dims.data);
    buffer_free(&dims);
    return file;
}

static mach_status matrix_write(conversion *c, named_matrix source, uint64_t seed, arena *memory, writer *w,
                                float *scale, mach_error *err) {
    float *power = arena_alloc(memory, (size_t)source.w->cols, sizeof *power);
    if (!power) return FAIL_MEMORY(err);
    TRY(columns_measure(c->encoder.threads, source.w, source.name, power, err));
    trellis_matrix coded;
    TRY(spine_encode(&c->encoder, source.w, power, seed, memory, &coded, err));
    TRY(conversion_advance(c, source.w, err));
    size_t m = (size_t)coded.m, n = (size_t)coded.n;
    *scale = coded.scale;
    TRY(writer_append(w, coded.tiles, m * n / TILE_WEIGHTS * SPINE_WORDS * sizeof(uint16_t), err));
    TRY(writer_append(w, coded.su, n * sizeof(f16), err));
    return writer_append(w, coded.sv, m * sizeof(f16), err);
}

static mach_status layer_fill(conversion *c, int layer, arena *memory, writer *w, mach_error *err) {
    const matrix_list *list = &c->stock->layers[layer];
    float *scales = arena_alloc(memory, (size_t)list->count, sizeof *scales);
    if (!scales) return FAIL_MEMORY(err);
    for (int i = 0; i < list->count; i++) {
        arena scratch = {0};
        uint64_t seed = (uint64_t)layer << 32 | (uint64_t)i;
        mach_status status = matrix_write(c, list->items[i], seed, &scratch, w, &scales[i], err);
        arena_free(&scratch);
        TRY(status);
    }
    return writer_append(w, scales, (size_t)list->count * sizeof *scales, err);
}

const part layer_part = {layer_count, layer_declare, layer_fill};
