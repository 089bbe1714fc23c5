/* The files of routed experts at 1.5 bits, and the goldens that show one of them decoded. */
#include <stdio.h>

#include "checkpoint/pack_format.h"
#include "checkpoint/pack_layout.h"
#include "convert/part.h"

enum { PROJECTIONS = EXPERT_MATRICES, CHUNK_MATRICES = PROJECTIONS * CHUNK_EXPERTS };
static const char *const projections[PROJECTIONS] = {"gate", "up", "down"};

static const matrix *projection_of(const weights *model, int layer, int expert, int projection) {
    const mlp_weights *w = &layer_ffn(model, layer)->moe.experts[expert];
    return projection == 0 ? &w->gate : projection == 1 ? &w->up : &w->down;
}

static int experts_count(const inventory *inv) {
    return inv->published_layout ? inv->model->config.layers : 0;
}

/* The tensors that a chunk has for each projection, all of 16-bit numbers. */
enum { FIELDS = 4 };
typedef struct field {
    const char *name;
    tensor_type type;
    int64_t rows; /* of one expert */
    int64_t cols; /* 0 for a vector */
    const uint16_t *data;
} field;

static field field_of(const trellis_matrix *t, int index) {
    const field fields[FIELDS] = {
        {"trellis", TENSOR_I16, (int64_t)t->m * t->n / TILE_WEIGHTS, EXPERT_WORDS, t->tiles},
        {"su", TENSOR_F16, t->n, 0, t->su},
        {"sv", TENSOR_F16, t->m, 0, t->sv},
        {"wave_gamma", TENSOR_F16, (t->m + t->n) / TILE, 0, t->gamma},
    };
    return fields[index];
}

static size_t field_bytes(field f) {
    return (size_t)(f.rows * MAX(f.cols, 1)) * sizeof *f.data;
}

static bool rotated_in_blocks(int dimension) {
    return form_padded(FORM_EXPERT, dimension) != pack_expert_padded(dimension, false);
}

static part_file experts_declare(const inventory *inv, int layer, layout *l) {
    part_file file = {0};
    snprintf(file.name, sizeof file.name, LAYER_FILE_FORMAT, EXPERT_FOLDER, layer);
    layout_add_metadata(l, "fields", "trellis,su,sv,wave_gamma");
    const matrix *gate = projection_of(inv->model, layer, 0, 0);
    if (rotated_in_blocks(gate->rows) || rotated_in_blocks(gate->cols))
        layout_add_metadata(l, "codec", EXPERT_BLOCK_CODEC);
    for (int first = 0; first < inv->model->config.experts; first += CHUNK_EXPERTS) {
        int count = MIN(CHUNK_EXPERTS, inv->model->config.experts - first);
        for (int p = 0; p < PROJECTIONS; p++) {
            const matrix *w = projection_of(inv->model, layer, first, p);
            trellis_matrix sized = {.m = form_padded(FORM_EXPERT, w->rows),
                                    .n = form_padded(FORM_EXPERT, w->cols)};
            file.weights += (uint64_t)count * (uint64_t)w->rows * (uint64_t)w->cols;
            for (int i = 0; i < FIELDS; i++) {
                field f = field_of(&sized, i);
                char name[48];
                snprintf(name, sizeof name, "e%d.%s.%s", first, projections[p], f.name);
                layout_add_like(l, &(tensor){.name = name,
                                             .type_name = tensor_type_name(f.type),
                                             .rank = f.cols ? 3 : 2,
                                             .shape = {count, f.rows, f.cols},
                                             .bytes = (size_t)count * field_bytes(f)});
            }
        }
    }
    return file;
}

/* An expert's matrices are too small to share out, so each thread takes whole ones. With calibration, they
 * are coded already. */
typedef struct chunk {
    const conversion *c;
    int layer;
    int first;
    int count;
    struct {
        trellis_matrix coded;
        arena memory;
        mach_err err;
        mach_status status;
    } tasks[CHUNK_MATRICES]; /* [projection][expert] */
} chunk;

static const matrix *task_matrix(const chunk *k, int task) {
    return projection_of(k->c->inv->model, k->layer, k->first + task % k->count, task / k->count);
}

static void matrix_code(void *context, int task, int thread) {
    chunk *k = context;
    if (k->c->encoder.cancelled()) return;
    if (k->c->calibration) {
        k->tasks[task].coded =
            calibration_expert(k->c->calibration, k->first + task % k->count)->coded[task / k->count];
        return;
    }
    uint64_t seed = random_word((uint64_t)k->layer, (uint64_t)k->first * PROJECTIONS + (uint64_t)task);
    k->tasks[task].status =
        trellis_encode(&k->c->workers[thread], FORM_EXPERT, task_matrix(k, task), (sensitivity){0}, seed,
                       &k->tasks[task].memory, &k->tasks[task].coded, &k->tasks[task].err);
}

static mach_status chunk_write(conversion *c, const chunk *k, writer *w, mach_err *err) {
    for (int task = 0; task < PROJECTIONS * k->count; task++) {
        if (k->tasks[task].status != MACH_OK)
            return FAIL(err, k->tasks[task].status, "%s", k->tasks[task].err.message);
        TRY(conversion_advance(c, task_matrix(k, task), err));
    }
    for (int p = 0; p < PROJECTIONS; p++)
        for (int i = 0; i < FIELDS; i++)
            for (int e = 0; e < k->count; e++) {
                field f = field_of(&k->tasks[p * k->count + e].coded, i);
                TRY(writer_append(w, f.data, field_bytes(f), err));
            }
    return MACH_OK;
}

static mach_status experts_fill(conversion *c, int layer, arena *memory, writer *w, mach_err *err) {
    chunk *k = arena_alloc(memory, 1, sizeof *k);
    if (!k) return FAIL_MEMORY(err);
    TRY(calibration_measure(c->calibration, layer, err));
    int experts = c->inv->model->config.experts;
    for (int first = 0; first < experts; first += CHUNK_EXPERTS) {
        *k = (chunk){.c = c, .layer = layer, .first = first, .count = MIN(CHUNK_EXPERTS, experts - first)};
        pool_run(c->encoder.threads, PROJECTIONS * k->count, matrix_code, k);
        mach_status status = chunk_write(c, k, w, err);
        for (int task = 0; task < CHUNK_MATRICES; task++) arena_free(&k->tasks[task].memory);
        TRY(status);
    }
    return MACH_OK;
}

const part experts_part = {.count = experts_count, .declare = experts_declare, .fill = experts_fill};

/* They are Mach's own decoding, and so worth their bytes only where another reader can be held to them. */
static int goldens_count(const inventory *inv) {
    return inventory_for_original(inv);
}

static part_file goldens_declare(const inventory *inv, int index, layout *l) {
    (void)index;
    for (int p = 0; p < PROJECTIONS; p++) {
        const matrix *w = projection_of(inv->model, 0, 0, p);
        layout_add(l, projections[p], "", TENSOR_F32, w->rows, w->cols);
    }
    return (part_file){.name = GOLDENS_FILE};
}

static mach_status goldens_fill(conversion *c, int index, arena *memory, writer *w, mach_err *err) {
    (void)index;
    checkpoint *written;
    TRY(checkpoint_open(c->directory, &written, err));
    mach_status status = MACH_OK;
    for (int p = 0; status == MACH_OK && p < PROJECTIONS; p++) {
        const matrix *coded = projection_of(checkpoint_weights(written), 0, 0, p);
        size_t count = (size_t)coded->rows * (size_t)coded->cols;
        float *values = arena_alloc(memory, count, sizeof *values);
        status = values && matrix_expand(coded, values)
                     ? writer_append(w, values, count * sizeof *values, err)
                     : FAIL_MEMORY(err);
    }
    checkpoint_close(written);
    return status;
}

const part goldens_part = {.count = goldens_count, .declare = goldens_declare, .fill = goldens_fill};
