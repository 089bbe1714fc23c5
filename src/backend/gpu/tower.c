/* The vision tower, on the decoder's kernels for plain matmuls and attention. An image is one span with
 * bidirectional attention. As in the decoder, a sublayer's output is pending until the next one's norm. */
#include "backend/tower.h"

#include <stdlib.h>

#include "backend/gpu/backend.h"
#include "backend/gpu/matmul.h"

enum {
    CHUNK_ROWS = 2048, /* patches that go through a sublayer's matmuls together, which bounds the scratch */
    PARTIALS_PER_ROW = 3, /* of attention, for each of a chunk's rows; this keeps within tower_memory */
};

typedef struct gpu_linear {
    gpu_matrix weight;
    gpu_ptr bias;
} gpu_linear;

typedef struct gpu_layer_norm {
    gpu_ptr weight;
    gpu_ptr bias;
} gpu_layer_norm;

typedef struct gpu_vision_block {
    gpu_layer_norm attention_norm;
    gpu_linear qkv;
    gpu_linear out;
    gpu_layer_norm mlp_norm;
    gpu_linear up;
    gpu_linear down;
} gpu_vision_block;

typedef struct gpu_tower {
    tower base;
    gpu *gpu;
    gpu_arena arena;

    gpu_linear patch;
    gpu_vision_block *blocks; /* [depth] */
    gpu_layer_norm merge_norm;
    gpu_linear merge_up;
    gpu_linear merge_down;

    /* For the whole image. */
    uint patches;
    gpu_ptr residual;     /* [patches][hidden] */
    gpu_ptr pending;      /* [patches][hidden] */
    gpu_ptr mixer_out;    /* [patches][hidden] */
    gpu_ptr rope_cos_sin; /* [patches][head_dim] */

    /* For one chunk. */
    gpu_ptr normed;       /* [rows][hidden] */
    gpu_ptr intermediate; /* the patches' pixels, QKV, or an MLP's hidden layer */
    gpu_ptr merged;       /* [cells][merge_down's outputs] */

    /* Attention. */
    gpu_ptr kv_cache; /* pages of one layer, which each block overwrites */
    gpu_ptr block_table;
    gpu_ptr rows;
    gpu_ptr tiles;
    gpu_ptr partials;
    uint max_partials;
    attention_schedule schedule; /* empty until the image's first attention */
} gpu_tower;

/* ---- Running ---- */

static void linear(gpu_tower *t, const gpu_linear *l, gpu_ptr inputs, gpu_ptr outputs, uint rows) {
    matmul_args args = {.inputs = inputs, .outputs = outputs, .bias = l->bias, .rows = rows};
    gpu_matmul(t->gpu, &l->weight, args, true);
    gpu_barrier(t->gpu);
}

/* In an array of [patches][hidden]. */
static gpu_ptr patch_at(const gpu_tower *t, gpu_ptr array, size_t patch) {
    return array + patch * t->base.weights->hidden * sizeof(float);
}

static uint chunk_rows(const gpu_tower *t, uint first) {
    return MIN(CHUNK_ROWS, t->patches - first);
}

/* residual += pending; normed = LayerNorm(residual), for the chunk that starts at `first`. */
static void add_norm(gpu_tower *t, gpu_layer_norm norm, uint first) {
    layer_norm_args args = {.residual = patch_at(t, t->residual, first),
                            .pending = patch_at(t, t->pending, first),
                            .weight = norm.weight,
                            .bias = norm.bias,
                            .normed = t->normed,
                            .hidden = t->base.weights->hidden,
                            .epsilon = TOWER_NORM_EPS};
    t->gpu->kernels->layer_norm(t->gpu, &args, chunk_rows(t, first));
    gpu_barrier(t->gpu);
}

/* outputs = down(gelu(up(normed))) */
static void feed_forward(gpu_tower *t, const gpu_linear *up, const gpu_linear *down, gpu_ptr outputs,
                         uint rows, bool exact_gelu) {
    linear(t, up, t->normed, t->intermediate, rows);
    gelu_args args = {.values = t->intermediate, .dim = matrix_out_dim(up->weight.w), .exact = exact_gelu};
    t->gpu->kernels->gelu(t->gpu, &args, rows);
    gpu_barrier(t->gpu);
    linear(t, down, t->intermediate, outputs, rows);
}

/* The position embeddings start the residual, and the patch embeddings are pending. */
static void tower_embed(tower *base, const tower_band *band) {
    gpu_tower *t = (gpu_tower *)base;
    size_t row_bytes = base->weights->hidden * sizeof(float),
           rope_bytes = base->weights->head_dim * sizeof(float);
    gpu_write(t->gpu, patch_at(t, t->residual, band->first), band->positions, band->rows * row_bytes);
    gpu_write(t->gpu, t->rope_cos_sin + band->first * rope_bytes, band->rope_cos_sin,
              band->rows * rope_bytes);
    gpu_write(t->gpu, t->intermediate, band->values, sizeof(float) * band->rows * PATCH_VALUES);
    linear(t, &t->patch, t->intermediate, patch_at(t, t->pending, band->first), band->rows);
    t->patches = band->first + band->rows;
    t->schedule.row_count = 0;
}

static void schedule_image(gpu_tower *t) {
    attention_schedule *s = &t->schedule;
    gpu_schedule_begin(s, t->gpu, t->base.weights->head_dim, 1, t->patches, t->max_partials);
    gpu_schedule_span(s, t->block_table, 0, t->patches);
    gpu_write(t->gpu, t->rows, s->rows, s->row_count * sizeof *s->rows);
    gpu_write(t->gpu, t->tiles, s->tiles, s->tile_count * sizeof *s->tiles);
}

static void tower_attention(tower *base, int block) {
    gpu_tower *t = (gpu_tower *)base;
    const vision_weights *v = base->weights;
    const gpu_vision_block *w = &t->blocks[block];
    if (t->schedule.row_count == 0) schedule_image(t);
    const attention_args image = {.rows = t->rows,
                                  .tiles = t->tiles,
                                  .qkv = t->intermediate,
                                  .mixer_out = t->mixer_out,
                                  .partials = t->partials,
                                  .qkv_stride = 3 * v->hidden,
                                  .k_start = v->hidden,
                                  .v_start = 2 * v->hidden,
                                  .heads = v->heads,
                                  .kv_heads = v->heads,
                                  .head_dim = v->head_dim,
                                  .rotary_dim = v->head_dim,
                                  .bidirectional = true,
                                  .query_gain = 1};
    for (uint first = 0; first < t->patches; first += CHUNK_ROWS) {
        add_norm(t, w->attention_norm, first);
        linear(t, &w->qkv, t->normed, t->intermediate, chunk_rows(t, first));
        attention_args chunk = image;
        chunk.rows += first * sizeof(attention_row);
        chunk.rope_cos_sin = t->rope_cos_sin + sizeof(float) * first * v->head_dim;
        chunk.mixer_out = patch_at(t, t->mixer_out, first);
        t->gpu->kernels->qk_norm_rope(t->gpu, &chunk, chunk_rows(t, first));
        gpu_barrier(t->gpu);
    }
    gpu_attend(t->gpu, &t->schedule, image);
    for (uint first = 0; first < t->patches; first += CHUNK_ROWS)
        linear(t, &w->out, patch_at(t, t->mixer_out, first), patch_at(t, t->pending, first),
               chunk_rows(t, first));
}

static void tower_mlp(tower *base, int block) {
    gpu_tower *t = (gpu_tower *)base;
    const gpu_vision_block *w = &t->blocks[block];
    for (uint first = 0; first < t->patches; first += CHUNK_ROWS) {
        add_norm(t, w->mlp_norm, first);
        feed_forward(t, &w->up, &w->down, patch_at(t, t->pending, first), chunk_rows(t, first), false);
    }
}

static mach_status tower_wait(tower *base, mach_err *err) {
    return gpu_wait(((gpu_tower *)base)->gpu, err);
}

/* A cell's patches are consecutive, so `normed` is also [cells][CELL_PATCHES * hidden]. */
static mach_status tower_merge(tower *base, float *embeddings, mach_err *err) {
    gpu_tower *t = (gpu_tower *)base;
    size_t dim = base->weights->merge_down.w.rows;
    for (uint first = 0; first < t->patches; first += CHUNK_ROWS) {
        uint cells = chunk_rows(t, first) / CELL_PATCHES;
        add_norm(t, t->merge_norm, first);
        feed_forward(t, &t->merge_up, &t->merge_down, t->merged, cells, true);
        TRY(gpu_read(t->gpu, embeddings + first / CELL_PATCHES * dim, t->merged, cells * dim * sizeof(float),
                     err));
    }
    return MACH_OK;
}

/* ---- Opening and closing ---- */

static void tower_close(tower *base) {
    gpu_tower *t = (gpu_tower *)base;
    t->gpu->driver->release(t->gpu, &t->arena);
    gpu_schedule_close(&t->schedule);
    free(t->blocks);
    free(t);
}

static gpu_linear load_linear(gpu_loader *l, const affine *a) {
    gpu_matrix weight = GPU_LOAD_MATRIX(l, &a->w);
    return (gpu_linear){.weight = weight, .bias = gpu_load_vector(l, a->bias, a->w.rows)};
}

static gpu_layer_norm load_norm(gpu_loader *l, const layer_norm *norm, int dim) {
    gpu_ptr weight = gpu_load_vector(l, norm->weight, dim);
    return (gpu_layer_norm){.weight = weight, .bias = gpu_load_vector(l, norm->bias, dim)};
}

static void load_weights(gpu_tower *t, const vision_weights *v) {
    gpu_loader l = gpu_loader_make(&t->arena, v->mapped);
    t->patch = load_linear(&l, &v->patch);
    for (int i = 0; i < v->depth; i++) {
        const vision_block *from = &v->blocks[i];
        gpu_vision_block *to = &t->blocks[i];
        to->attention_norm = load_norm(&l, &from->attention_norm, v->hidden);
        to->mlp_norm = load_norm(&l, &from->mlp_norm, v->hidden);
        to->qkv = load_linear(&l, &from->qkv);
        to->out = load_linear(&l, &from->out);
        to->up = load_linear(&l, &from->up);
        to->down = load_linear(&l, &from->down);
    }
    t->merge_norm = load_norm(&l, &v->merge_norm, v->hidden);
    t->merge_up = load_linear(&l, &v->merge_up);
    t->merge_down = load_linear(&l, &v->merge_down);
}

static void alloc_scratch(gpu_tower *t, const vision_weights *v, size_t patches) {
    gpu_arena *a = &t->arena;
    size_t row_bytes = v->hidden * sizeof(float);
    size_t chunk = MIN(patches, CHUNK_ROWS), cells = CEIL_DIV(chunk, CELL_PATCHES);
    size_t pages = CEIL_DIV(patches, PAGE_KEYS),
           page_bytes = kv_layer_bytes(v->heads, v->head_dim, sizeof(f16));
    size_t intermediate = MAX(chunk * MAX(3 * (uint)v->hidden, matrix_out_dim(t->blocks->up.weight.w)),
                              cells * matrix_out_dim(t->merge_up.weight.w));
    size_t tile_partials = (size_t)t->gpu->caps.max_tile_queries * (split_of(patches) + 1);
    t->residual = gpu_arena_alloc(a, patches, row_bytes);
    t->pending = gpu_arena_alloc(a, patches, row_bytes);
    t->normed = gpu_arena_alloc(a, chunk, row_bytes);
    t->intermediate = gpu_arena_alloc(a, MAX(intermediate, (size_t)TOWER_BAND * PATCH_VALUES), sizeof(float));
    t->merged = gpu_arena_alloc(a, cells * v->merge_down.w.rows, sizeof(float));
    t->mixer_out = gpu_arena_alloc(a, patches, row_bytes);
    t->rope_cos_sin = gpu_arena_alloc(a, patches * v->head_dim, sizeof(float));
    t->rows = gpu_arena_alloc(a, patches, sizeof(attention_row));
    t->tiles = gpu_arena_alloc(a, patches, sizeof(attention_tile));
    t->max_partials = MAX(PARTIALS_PER_ROW * chunk, tile_partials);
    t->partials = gpu_arena_alloc(a, t->max_partials, attention_partial_bytes(v->heads, v->head_dim));
    t->kv_cache = gpu_arena_alloc(a, pages, page_bytes);
    t->block_table = gpu_arena_alloc(a, pages, sizeof(gpu_ptr));
    if (a->error.status != MACH_OK) return;
    for (size_t i = 0; i < pages; i++) {
        gpu_ptr page = t->kv_cache + i * page_bytes;
        gpu_write(t->gpu, t->block_table + i * sizeof page, &page, sizeof page);
    }
}

static mach_status load_tower(gpu_tower *t, const vision_weights *v, int patches, mach_err *err) {
    if (!(t->blocks = calloc(v->depth, sizeof *t->blocks))) return FAIL_MEMORY(err);
    TRY(gpu_schedule_open(&t->schedule, patches, err));
    load_weights(t, v); /* a driver that maps weights must see them all first */
    TRY(gpu_arena_status(&t->arena, err));
    t->arena = gpu_arena_make(t->gpu, false);
    load_weights(t, v);
    alloc_scratch(t, v, patches);
    TRY(gpu_arena_status(&t->arena, err));
    return gpu_wait(t->gpu, err);
}

mach_status gpu_open_tower(backend *base, const vision_weights *v, int patches, tower **out, mach_err *err) {
    static const tower_ops ops = {.close = tower_close,
                                  .embed = tower_embed,
                                  .attention = tower_attention,
                                  .mlp = tower_mlp,
                                  .wait = tower_wait,
                                  .merge = tower_merge};
    gpu_tower *t = malloc(sizeof *t);
    if (!t) return FAIL_MEMORY(err);
    gpu *g = gpu_backend_device(base);
    *t = (gpu_tower){.base = {.ops = &ops, .weights = v}, .gpu = g, .arena = gpu_arena_make(g, true)};
    mach_status status = load_tower(t, v, patches, err);
    if (status == MACH_OK)
        *out = &t->base;
    else
        tower_close(&t->base);
    return status;
}
