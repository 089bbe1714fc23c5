/* The tokens whose logits a sequence's penalties and biases change, kept up to date token by token. */
#pragma once

#include "engine/engine.h"

/* All zero if the request changes no logit. */
typedef struct penalties {
    token_adjustment *list; /* [count], with room for every token that the reply may add */
    int count;
    int32_t *places; /* [vocab]: 1 + a token's index in the list, or 0. NULL if the reply does not matter */
} penalties;

/* For a sequence of request `r` that has replied with `reply` so far. On failure `p` is all zero. */
mach_status penalties_open(penalties *p, const engine_request *r, const int32_t *reply, int reply_count,
                           int vocab, mach_error *err);
void penalties_close(penalties *p);

/* Notes one more token of the reply. It allocates nothing. */
void penalties_add(penalties *p, int32_t token);

static inline bool penalties_follow_reply(const penalties *p) {
    return p->places != NULL;
}

/* Writes to `out` the list as it would be after one more token, and returns its length. `list` is that of
 * penalties that follow the reply, or what this function has made of it. */
int penalties_suppose(const penalties *p, const token_adjustment *list, int count, int32_t token,
                      token_adjustment *out /* [count + 1] */);
