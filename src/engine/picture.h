/* An image at the size that the model sees, shared by all the requests that show it. It serves one engine,
 * which encodes it once and leaves the result in it. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum { DIGEST_WORDS = 8 };

typedef struct picture {
    atomic_int owners;
    int rows, cols;                /* of cells, each of which is a token; DIGEST_WORDS or more in all */
    uint32_t digest[DIGEST_WORDS]; /* of that size and the pixels; pictures that differ never share one */

    /* Once it is submitted, only the engine's thread uses these. The first gives way to the second. */
    uint8_t *pixels;   /* as in tower_pass */
    float *embeddings; /* [rows * cols][hidden] */
} picture;

/* In a prompt, a picture stands in place of as many tokens as it has cells. */
typedef struct placed_picture {
    picture *picture;
    int position;
} placed_picture;

static inline int picture_tokens(const picture *p) {
    return p->rows * p->cols;
}

static inline int picture_end(const placed_picture *p) {
    return p->position + picture_tokens(p->picture);
}

/* Any thread may call these. The last owner to drop a picture frees it and its arrays; NULL is no picture. */
picture *picture_hold(picture *p);
void picture_drop(picture *p);

/* Writes what the engine knows a picture's cells by, in place of tokens: numbers below -1 that spell the
 * digest. So whatever compares tokens, as every tier of the cache does, also compares pictures. */
void picture_spell(const picture *p, int32_t *tokens);
