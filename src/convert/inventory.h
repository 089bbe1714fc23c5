/* A plain checkpoint's tensors, sorted by what becomes of them in a pack. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors.h"

typedef struct named_matrix {
    const char *name; /* in full, as Hugging Face has it */
    const matrix *w;
} named_matrix;

typedef struct matrix_list {
    named_matrix *items;
    int count;
} matrix_list;

/* It borrows from the checkpoint. */
typedef struct inventory {
    const weights *model;
    matrix_list *layers;          /* [config.layers]: to be trellis-coded */
    named_matrix head, embedding; /* `w` is NULL for one that gets no file */
    tensor *extras;               /* to be copied, the widest types first */
    size_t extra_count;
    arena memory;
} inventory;

/* The caller frees `out`, even after a failure. */
mach_status inventory_take(const checkpoint *c, inventory *out, mach_error *err);
void inventory_free(inventory *v);
