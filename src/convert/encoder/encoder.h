/* Trellis-coded quantisation of one matrix, as in QTIP (Tseng et al., 2024). See trellis_matrix in
 * checkpoint/weights.h, and docs/convert.md. */
#pragma once

#include "convert/encoder/groups.h"
#include "convert/encoder/hessian.h"

typedef enum {
    FORM_BLOCKS, /* 4 bits, rotated in blocks, with free scales: a converted pack's spine */
    FORM_SIGNS,  /* 4 bits, rotated whole, with signs for scales: the published spine */
    FORM_EXPERT, /* 1.5 bits, with free scales and gammas: the published experts */
} trellis_form;

/* A dimension of Z. */
int form_padded(trellis_form form, int dimension);

/* Our two codebooks, and the tables of their searches. Read-only once open, so any thread may use them. */
typedef struct codebooks {
    codebook spine;
    codebook expert;
    struct viterbi *spine_search;
    struct shape_table *shapes; /* what `expert` is expanded from */
    arena memory;
} codebooks;

mach_status codebooks_open(codebooks *out, mach_err *err); /* the caller closes `out`, even after a failure */
void codebooks_close(codebooks *c);

/* One thread at a time may use it. */
typedef struct encoder {
    const codebooks *books;
    pool *threads;
    bool (*cancelled)(void); /* once it says so, encoding returns early, and its result is of no use */
    struct encoder_gpu *gpu; /* or NULL. The owner may set it, and it closes with the encoder */
    float *scratch;          /* Z and H, kept from one matrix to the next */
    size_t scratch_floats;
} encoder;

/* With a pool of its own. It borrows `books`. The caller closes `out`, even after a failure. */
mach_status encoder_open(const codebooks *books, int threads, bool (*cancelled)(void), encoder *out,
                         mach_err *err);
void encoder_close(encoder *e); /* takes one that is all zero */

/* What an error in a matrix costs. With neither, the error of the weights themselves is minimised. */
typedef struct sensitivity {
    const hessian *inputs; /* or NULL */
    const float *outputs;  /* [rows]: the weight of each one's squared error, about 1 on average; or NULL */
} sensitivity;

/* `w` is plain, and within +-MAX_WEIGHT. `seed` chooses the rotation's signs. The arrays of `out` come from
 * `memory`. The result depends neither on the pool nor on the device. */
mach_status trellis_encode(encoder *e, trellis_form form, const matrix *w, sensitivity costs, uint64_t seed,
                           arena *memory, trellis_matrix *out, mach_err *err);
