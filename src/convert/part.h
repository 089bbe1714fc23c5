/* The kinds of safetensors file in a pack, and the work that they share. See docs/pack-format.md. */
#pragma once

#include "base/progress.h"
#include "convert/inventory.h"
#include "convert/spine.h"
#include "convert/writer.h"

typedef struct conversion {
    const inventory *stock;
    spine_encoder encoder; /* its pool and its test for an interrupt serve every part */
    progress bar;          /* counts coded weights */
} conversion;

typedef struct part_file {
    char name[64];    /* within the pack */
    uint64_t weights; /* that it codes */
} part_file;

/* `index` is below count(). `fill` writes what `declare` announced, and takes its scratch from `memory`. */
typedef struct part {
    int (*count)(const inventory *stock);
    part_file (*declare)(const inventory *stock, int index, layout *l);
    mach_status (*fill)(conversion *c, int index, arena *memory, writer *w, mach_error *err);
} part;

extern const part extras_part, codebook_part, layer_part; /* layers.c */
extern const part head_part, embedding_part;              /* vocabulary.c */

/* Ends the coding of a matrix: it drops its pages, moves the bar, and reports an interrupt. */
mach_status conversion_advance(conversion *c, const matrix *done, mach_error *err);
