/* Runs a plain MLP, or a mixture of experts, over the whole calibration text an expert at a time. So each
 * matrix is read once, and its matmuls are tall enough for a GPU. */
#pragma once

#include <math.h>

#include "checkpoint/weights.h"
#include "convert/encoder/encoder.h"
#include "convert/encoder/matmul.h"

enum { FFN_BLOCK = 2048 }; /* tokens that are multiplied at once */

/* Shown the inputs x[count][w->cols] of a router, a gate or a down matrix, always in the same order. */
typedef struct input_observer {
    void (*observe)(void *context, const matrix *w, float_rows x, int count); /* or NULL */
    void *context;
} input_observer;

typedef struct route {
    int token;
    int expert;
    float weight;
} route;

/* An expert, and the tokens that take it. A dense MLP counts as a shared expert. */
typedef struct expert_routes {
    const mlp_weights *w;
    route *routes; /* [count], by ascending token */
    int count;
} expert_routes;

/* The caller sets the first part, and frees `memory`. */
typedef struct ffn_pass {
    const model_config *config;
    const sublayer *ffn;
    const encoder *encoder;
    int tokens;
    float_rows residual; /* [tokens][hidden] */
    input_observer observer;

    /* Set by ffn_route. */
    float_rows normed;      /* [tokens][hidden]: the sublayer's input */
    float *sizes;           /* [tokens]: the root mean square of the residual before the sublayer */
    int routed;             /* experts */
    int expert_count;       /* with the shared one, which is the last */
    expert_routes *experts; /* [expert_count] */
    float_rows outputs;     /* [FFN_BLOCK][hidden] scratch */
    arena memory;
} ffn_pass;

/* The memory that a pass takes. */
uint64_t ffn_bytes(const model_config *config, const sublayer *ffn, int tokens);

/* Those that return a bool fail only for lack of memory. All return early once the encoder is cancelled. */

/* Normalises the residual, and chooses each token's experts. The others come after it. */
bool ffn_route(ffn_pass *f);

/* Adds the outputs of the experts from `first` on to the residual, in order. */
bool ffn_run(const ffn_pass *f, int first);

/* Adds `down` times activations[count] to the residual, for an expert's routes. */
void ffn_add(const ffn_pass *f, const route *routes, int count, const linear *down, float_rows activations);

/* An expert's gate and up, with room for a block of routes. Any thread may use one with an encoder of its
 * own. */
typedef struct projector {
    const ffn_pass *f;
    const encoder *encoder;
    int width;
    linear gate_up;
    float_rows x;    /* [routes][hidden] */
    float_rows gate; /* [routes][width] */
    float_rows up;   /* likewise, beside it */
} projector;

bool projector_init(projector *p, const ffn_pass *f, const encoder *e, int width, int routes, arena *memory);
bool projector_load(const projector *p, const matrix *gate, const matrix *up);

/* Sets x to the inputs of `count` routes that lie `spacing` apart. The second then sets gate and up too. */
void projector_gather(const projector *p, const route *routes, int count, int spacing);
void projector_run(const projector *p, const route *routes, int count, int spacing);

/* out[count][width] = SiLU(gate) * up. `out` may be the gate. */
void projector_activate(const projector *p, int count, float_rows out);

static inline float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* RMSNorm of x[hidden]. Returns what it divided by. */
float rms_normalize(const model_config *config, const float *x, const float *norm, float *out);
