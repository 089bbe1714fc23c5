/* The state of the reference back end, and the operations that its files give to backend_ops. */
#pragma once

#include "backend/reference/ops.h"
#include "backend/reference/reference.h"
#include "base/buffer.h"

/* Where one of a step's rows belongs. */
typedef struct row_info {
    const step_span *span;
    int position;
    int32_t token;
    bool halts;
} row_info;

/* Buffers have room for max_rows rows. Where no shape is given, a row has room for any matmul's. */
typedef struct reference {
    backend base;
    int vocab; /* without padding */
    router_hook router_hook;
    float *blocks[BLOCK_KINDS]; /* [block_count][block_bytes] */
    int block_count[BLOCK_KINDS];
    arena memory; /* of all that follows */
    matmul_scratch scratch;

    /* The step. */
    const step *step;
    const weights *decoder; /* the target, or its draft */
    row_info *rows;
    float *residual; /* [rows][hidden] */
    float *normed;   /* [rows][hidden]: a sublayer's input */
    float *branch;   /* [rows][hidden]: its output, before it is added to the residual */
    float *mixed;    /* the input of its last matmul */

    /* Attention. */
    float *q;
    float *k;
    float *v;
    const float **visible; /* [context]: the cached tokens that one row sees */
    float *scores;         /* [context] */

    /* DeltaNet. */
    float *qkv;
    float *z;
    float *a;
    float *b;
    float *convolved; /* [channels] */

    /* MLPs and experts. */
    float *up;
    float *router_logits;  /* [rows][experts] */
    float *expert_weights; /* [rows][experts]: 0 where a row does not take an expert */
    float *expert_in;      /* [rows][hidden]: the rows that take one expert */
    float *expert_out;     /* likewise */

    /* Speculative decoding. */
    float *dynamic;          /* [rows][CONV_SIDES][taps][hidden / group]: see block_conv */
    float *convolved_branch; /* [rows][hidden] */
    float *gates;            /* [outputs][the selector's rank] */
    float *aux_hidden;       /* [rows][aux_count][hidden] */
    float *spare_state;      /* one layer's, for a span that is verified */
    float *replay_records;   /* [deltanet_layers][max_verify_rows][qkv, a, b] */
    step_span *spans;        /* [span_count]: a copy that lasts until `commit` */
    int span_count;

    float *logits;   /* [outputs][config.vocab] */
    uint64_t *ranks; /* [vocab]: scratch for sampling */
    sample_result *results;
    int result_count;
} reference;

static inline reference *reference_of(backend *b) {
    return (reference *)b;
}

static inline float *block_at(const reference *m, block_kind kind, int32_t id) {
    return m->blocks[kind] + id * (m->base.block_bytes[kind] / sizeof(float));
}

/* A page is [attention_layers][PAGE_TOKENS][keys, values][kv_heads][head_dim] for the target, and then the
 * same for its draft. */
static inline size_t page_floats(const model_config *c) {
    return kv_page_bytes(c, c->head_dim, 1);
}

/* Of DeltaNet's q, k and v together. */
static inline size_t conv_channels(const model_config *c) {
    return (size_t)2 * c->key_heads * c->key_dim + (size_t)c->value_heads * c->value_dim;
}

/* For each DeltaNet layer, a state has the convolution's last inputs [CONV_TAPS - 1][channels], oldest first,
 * and then the recurrent state [value_heads][value_dim][key_dim]. */
static inline size_t layer_state_floats(const model_config *c) {
    return (CONV_TAPS - 1) * conv_channels(c) + (size_t)c->value_heads * c->value_dim * c->key_dim;
}

static inline size_t replay_record_floats(const model_config *c) {
    return conv_channels(c) + (size_t)2 * c->value_heads;
}

/* forward.c */
void reference_begin(backend *b, const step *s);
void reference_embed(backend *b);
void reference_run(backend *b, const sublayer *s);
void reference_logits(backend *b);
void reference_save_aux_hidden(backend *b, int index);
void reference_write_draft_kv(backend *b);
mach_status reference_commit(backend *b, const int *accepted, mach_err *err);

/* sample.c */
void reference_sample(backend *b);

/* tower.c */
mach_status reference_open_tower(backend *b, const vision_weights *v, int patches, tower **out,
                                 mach_err *err);
