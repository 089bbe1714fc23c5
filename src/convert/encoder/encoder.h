/* Codes a matrix in a trellis form: see trellis_matrix in checkpoint/weights.h, and docs/convert.md. */
#pragma once

#include "convert/encoder/groups.h"
#include "convert/encoder/moments.h"

typedef enum {
    FORM_BLOCKS, /* 4 bits, rotated in blocks, with free scales: a converted pack's spine */
    FORM_SIGNS,  /* 4 bits, rotated whole, with signs for scales: the published spine */
    FORM_EXPERT, /* 1.5 bits, rotated whole, with free scales and gammas: the published experts */
} trellis_form;

/* A dimension of Z. */
int form_padded(trellis_form form, int dimension);

/* Our two codebooks, and the tables of their searches. Read-only once open, so any thread may use them. */
typedef struct codes {
    codebook spine, expert;
    struct viterbi *spine_search;
    struct shape_table *shapes;
    arena memory;
} codes;

mach_status codes_open(codes *out, mach_error *err); /* the caller closes `out`, even after a failure */
void codes_close(codes *c);

/* Starts with the first four members set. One thread at a time may use it. */
typedef struct encoder {
    const codes *codes;
    pool *threads;
    bool (*cancelled)(void); /* once it says so, encoding returns early, and its result is of no use */
    struct gpu_sweeper *gpu; /* for the experts' code, or NULL; borrowed */
    float *scratch;          /* kept from one matrix to the next: four bytes for each entry of Z and of H */
    size_t scratch_floats;
} encoder;

void encoder_trim(encoder *e); /* frees the scratch */

/* `w` is plain, and within +-MAX_WEIGHT. `inputs` may be NULL, and then the error of the weights themselves
 * is minimised. `seed` chooses the rotation's signs. The arrays of `out` come from `memory`. The result
 * depends neither on the pool nor on the device. */
mach_status trellis_encode(encoder *e, trellis_form form, const matrix *w, const moments *inputs,
                           uint64_t seed, arena *memory, trellis_matrix *out, mach_error *err);
