/* The kinds of safetensors file in a pack, and the work that they share. See docs/pack-format.md. */
#pragma once

#include "base/progress.h"
#include "convert/calibration.h"
#include "convert/encoder/encoder.h"
#include "convert/inventory.h"
#include "convert/writer.h"

typedef struct conversion {
    const inventory *inv;
    encoder encoder;          /* for calibration, the spine and the head; every part uses its pool */
    encoder *workers;         /* [threads] of one thread each, for routed experts */
    calibration *calibration; /* or NULL */
    const char *directory;    /* of the pack being written */
    progress bar;             /* counts quantised weights */
} conversion;

typedef struct part_file {
    char name[64];    /* within the pack */
    uint64_t weights; /* that it quantises */
} part_file;

/* `index` is below count(). `fill` writes what `declare` announced, and takes its scratch from `memory`. */
typedef struct part {
    int (*count)(const inventory *inv);
    part_file (*declare)(const inventory *inv, int index, layout *l);
    mach_status (*fill)(conversion *c, int index, arena *memory, writer *w, mach_err *err);
} part;

extern const part extras_part, tower_part, codebook_part, spine_part; /* layers.c */
extern const part experts_part, goldens_part;                         /* experts.c */
extern const part head_part, embedding_part, lut4_part;               /* vocabulary.c */

/* Call after quantising a matrix. It evicts the source's pages, moves the bar, and reports an interrupt. */
mach_status conversion_advance(conversion *c, const matrix *done, mach_err *err);

/* pack.c */

typedef struct pack_size {
    uint64_t weights;
    uint64_t bytes;
} pack_size;

/* Of the whole pack, and of what `directory` has of it. */
mach_status pack_measure(const inventory *inv, const char *directory, pack_size *whole, pack_size *written,
                         mach_err *err);

/* Writes the files that `directory` lacks. Each appears whole, or not at all. */
mach_status pack_write(conversion *c, const char *directory, const char *label, mach_err *err);
