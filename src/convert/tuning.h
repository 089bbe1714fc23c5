/* Codes a layer's routed experts at 1.5 bits, for the inputs that the pack will give them and towards the
 * original model's outputs. So they make up for some of the errors before them. See docs/convert.md. */
#pragma once

#include "convert/corpus.h"
#include "convert/ffn.h"

enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_MATRICES };

/* A model makes an attention sink of its first token, and of no later one. Experts at 1.5 bits keep the two
 * apart only if they are tuned on many beginnings. So the last eighth of each window is read as short ones.
 */
enum { SHORT_WINDOW = 4 };

/* As corpus_place, with those short windows cut off. */
window_place tuning_place(const corpus *text, int token);

/* Starts as {0}. */
typedef struct tuned_expert {
    trellis_matrix coded[EXPERT_MATRICES];
    arena memory;
} tuned_expert;

typedef struct tuning {
    const ffn_pass *pass; /* routed, on the pack's residual, which it takes through the sublayer */
    const corpus *text;
    float_rows target;    /* the original model's residual after the sublayer */
    const hessian *prior; /* of the sublayer's inputs over all tokens */
    encoder *workers;     /* [threads] of one thread each */
} tuning;

/* The memory that tuning a sublayer takes beside its pass, without each thread's few matrices. */
uint64_t tuning_bytes(const model_config *config, const sublayer *ffn, int tokens);

/* Fills out[experts], whose arenas the caller frees, even after a failure. Any pool gives the same result. */
mach_status tuning_run(const tuning *t, tuned_expert *out, mach_err *err);
