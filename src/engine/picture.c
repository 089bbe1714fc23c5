/* Sharing pictures, and telling them apart. */
#include "engine/picture.h"

#include <stdlib.h>

picture *picture_hold(picture *p) {
    atomic_fetch_add(&p->owners, 1);
    return p;
}

void picture_drop(picture *p) {
    if (!p || atomic_fetch_sub(&p->owners, 1) > 1) return;
    free(p->embeddings);
    free(p->pixels);
    free(p);
}

void picture_spell(const picture *p, int32_t *tokens) {
    for (int i = 0; i < picture_tokens(p); i++)
        tokens[i] = INT32_MIN + (int32_t)(p->digest[i % DIGEST_WORDS] >> 2);
}
