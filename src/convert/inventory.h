/* A plain checkpoint's tensors, sorted by what becomes of them in a pack. */
#pragma once

#include <string.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/folder.h"
#include "convert/convert.h"

typedef struct named_matrix {
    const char *name; /* in full, as Hugging Face has it */
    const matrix *w;
} named_matrix;

typedef struct matrix_list {
    named_matrix *items;
    int count;
} matrix_list;

typedef struct tensor_list {
    tensor *items; /* the widest types first */
    size_t count;
} tensor_list;

/* It borrows from the checkpoint. */
typedef struct inventory {
    const weights *model;
    const folder *files;
    bool published_layout;   /* the routed experts take 1.5 bits */
    matrix_list *layers;     /* [config.layers]: to be trellis-coded at 4 bits */
    const matrix *head;      /* NULL if it stays plain */
    const matrix *embedding; /* NULL if it stays plain, or the head serves */
    tensor_list extras;      /* to be copied */
    tensor_list tower;       /* likewise */
    tensor_list coded;       /* the tensors behind all matrices that get quantised */
    arena memory;
} inventory;

/* Whether the pack is also for the original Mach, which runs only one family. */
static inline bool inventory_for_original(const inventory *v) {
    return v->published_layout && strcmp(v->model->config.architecture, "qwen3_5_moe") == 0;
}

/* The caller frees `out`, even after a failure. */
mach_status inventory_take(const checkpoint *c, expert_bits bits, inventory *out, mach_err *err);
void inventory_free(inventory *v);
