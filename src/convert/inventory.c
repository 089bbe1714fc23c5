/* Decides which tensors are coded, which are copied, and which are left out: those of an MTP head, or
 * anything else outside the text model and its vision tower. */
#include "convert/inventory.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "checkpoint/plain_reader.h"
#include "checkpoint/vision_reader.h"

static const char *const expert_stems[] = {"mlp.experts.", "block_sparse_moe.input_linear.",
                                           "block_sparse_moe.output_linear."};

typedef struct listing {
    inventory *v;
    const char *prefix;
    bool out_of_memory;
} listing;

/* The published layout keeps routed experts in files of their own. */
static void list_matrix(void *context, const matrix_site *site) {
    listing *l = context;
    if (role_table[site->role].stays_plain || (site->expert >= 0 && l->v->published_layout)) return;
    char stem[MATRIX_NAME_BYTES];
    const size_t size = strlen(l->prefix) + sizeof stem;
    char *name = arena_alloc(&l->v->memory, size, 1);
    l->out_of_memory |= !name;
    if (!name) return;
    snprintf(name, size, "%s%s", l->prefix,
             matrix_name(site->role, site->sublayer->layer, site->expert, stem));
    matrix_list *list = &l->v->layers[site->sublayer->layer];
    list->items[list->count++] = (named_matrix){name, site->w};
}

static bool layer_list(inventory *v, const char *prefix, int layer) {
    size_t capacity = MATRIX_ROLES + 3 * (size_t)v->model->config.experts;
    if (!(v->layers[layer].items = arena_alloc(&v->memory, capacity, sizeof(named_matrix)))) return false;
    listing l = {.v = v, .prefix = prefix};
    for_each_matrix(layer_mixer(v->model, layer), LAYER_SUBLAYERS, list_matrix, &l);
    return !l.out_of_memory;
}

/* What follows `start` in `text`; NULL if `text` is NULL or does not begin with it. */
static const char *after(const char *text, const char *start) {
    return text && strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

/* Where a tensor of the text model belongs, by its name without the prefix; NULL if nowhere. */
static tensor_list *text_list_for(inventory *v, const char *name) {
    const char *number = after(name, "layers.");
    if (!number) return after(name, "norm.") ? &v->extras : NULL;
    char *rest;
    long layer = strtol(number, &rest, 10);
    if (layer >= v->model->config.layers) return NULL;
    if (strstr(rest, ".bias")) return &v->extras;
    for (const role_info *role = role_table; role < role_table + MATRIX_ROLES; role++)
        if (!role->stays_plain && !role->routed && after(after(rest, "."), role->name)) return &v->coded;
    for (size_t i = 0; i < COUNT_OF(expert_stems); i++)
        if (after(after(rest, "."), expert_stems[i])) return &v->coded;
    return &v->extras;
}

static tensor_list *list_for(inventory *v, const char *name, const char *prefix) {
    for (size_t i = 0; i < COUNT_OF(vision_prefixes); i++)
        if (after(name, vision_prefixes[i])) return &v->tower;
    return text_list_for(v, after(name, prefix));
}

/* A hidden size that the groups do not divide leaves both tables as they are. A tied table is stored once,
 * as the head, unless the original Mach is to read it. */
static void vocabulary_list(inventory *v, const char *prefix) {
    const weights *model = v->model;
    bool tied = weights_tied(model), coded = model->config.hidden % QUANT_GROUP == 0;
    const tensor *input = folder_find(v->files, NULL, prefix, EMBEDDING_NAME);
    const tensor *output = tied && input ? input : folder_find(v->files, NULL, "", HEAD_NAME);
    tensor_list *list = coded ? &v->coded : &v->extras;
    list->items[list->count++] = *output;
    if (!tied) list->items[list->count++] = *input;
    if (coded) v->head = &model->head;
    if (coded && (!tied || inventory_for_original(v))) v->embedding = &model->embedding;
}

static int tensors_compare(const void *a, const void *b) {
    const tensor *s = a, *t = b;
    int wider = (int)tensor_type_size(t->type) - (int)tensor_type_size(s->type);
    return wider ? wider : strcmp(s->name, t->name);
}

static bool tensors_list(inventory *v, const char *prefix) {
    const folder *files = v->files;
    tensor_list *lists[] = {&v->extras, &v->tower, &v->coded};
    size_t capacity = 0;
    for (size_t i = 0; i < files->file_count; i++) capacity += files->files[i]->count;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (!(lists[i]->items = arena_alloc(&v->memory, capacity, sizeof(tensor)))) return false;
    for (size_t i = 0; i < files->file_count; i++) {
        const safetensors *file = files->files[i];
        for (const tensor *t = file->tensors; t < file->tensors + file->count; t++) {
            tensor_list *list = list_for(v, t->name, prefix);
            if (list && folder_find(files, NULL, t->name, "") == t)
                list->items[list->count++] = *t; /* of two shards' copies, the one that the model uses */
        }
    }
    vocabulary_list(v, prefix);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        qsort(lists[i]->items, lists[i]->count, sizeof(tensor), tensors_compare);
    return true;
}

mach_status inventory_take(const checkpoint *c, expert_bits bits, inventory *out, mach_err *err) {
    const folder *files = checkpoint_files(c);
    *out = (inventory){.model = checkpoint_weights(c), .files = files};
    out->published_layout = out->model->config.experts > 0 && bits != EXPERT_BITS_4;
    if (checkpoint_is_packed(c)) return FAIL(err, MACH_ERR_UNSUPPORTED, ALREADY_PACKED, files->directory);
    for (int layer = 0; out->published_layout && layer < out->model->config.layers; layer++) {
        if (layer_ffn(out->model, layer)->kind == SUBLAYER_MOE) continue;
        if (bits == EXPERT_BITS_1_5)
            return FAIL(err, MACH_ERR_UNSUPPORTED,
                        "layer %d of %s has no experts, which a pack of 1.5-bit experts cannot hold; give "
                        "the experts 4 bits",
                        layer, files->directory);
        log_info("not using 1.5 bits for the experts: that layout cannot hold layer %d, which is dense; they "
                 "take 4",
                 layer);
        out->published_layout = false;
    }
    const char *prefix = plain_prefix(files);
    out->layers = arena_alloc(&out->memory, (size_t)out->model->config.layers, sizeof(matrix_list));
    if (!out->layers || !tensors_list(out, prefix)) return FAIL_MEMORY(err);
    for (int layer = 0; layer < out->model->config.layers; layer++)
        if (!layer_list(out, prefix, layer)) return FAIL_MEMORY(err);
    return MACH_OK;
}

void inventory_free(inventory *v) {
    arena_free(&v->memory);
}
