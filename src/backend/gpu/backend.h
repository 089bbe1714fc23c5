/* The state of a compute-shader back end, which this folder's files share. Drivers need only driver.h. */
#pragma once

#include "backend/common/step_buffer.h"
#include "backend/gpu/attention.h"
#include "backend/gpu/model.h"

/* A step as the kernels see it. */
typedef struct step_metadata {
    step_buffer buffer;   /* holds the arrays below */
    step_buffer requests; /* sample_request[output_count], and what they point at */

    gpu_ptr spans;              /* delta_span[span_count] */
    gpu_ptr rows[KV_HOMES];     /* attention_row[rows], with the block tables of pages or of rings */
    gpu_ptr tiles;              /* attention_tile[schedule.tile_count] */
    gpu_ptr rope_cos_sin;       /* [rows][2][rotary_dim / 2] */
    gpu_ptr draft_rope_cos_sin; /* the same for write_draft_kv */
    gpu_ptr output_rows;        /* uint[output_count] */

    attention_schedule schedule;
    delta_span *host_spans; /* `spans`, in the buffer's host copy */
    int span_count;
    int max_span_rows;
} step_metadata;

/* The last sublayer's output, which the next add_norm adds to the residual. */
typedef struct pending_output {
    fused_matrix w; /* whose outputs scratch.pending holds; absent if it holds none */
    uint top_k;     /* rows of scratch.pending_routed for each token */
    uint routed_stride;
    float residual_scale;
} pending_output;

/* An array that the host and the GPU both reach, with an item for each output. */
typedef struct shared_array {
    void *host;
    gpu_ptr device;
} shared_array;

typedef struct gpu_backend {
    backend base;
    gpu *gpu;
    gpu_model model;
    block_pool blocks[BLOCK_KINDS];
    bool force_gemm; /* only in the self-test */
    bool loaded;
    uint64_t timed_steps; /* for the driver's `tune` */

    /* The step that was begun last. */
    const step *step;
    const gpu_decoder *decoder; /* the target or the draft */
    step_metadata metadata;
    int residual; /* which of scratch.residual is current */
    pending_output pending;
    mach_err error; /* that kept the step from starting; its operations then do nothing */

    /* A chained step is held until the host has put these in place. */
    bool held;
    shared_array chained_embeddings; /* float[hidden] */
    shared_array chained_spans;      /* delta_span */

    /* The step that was sampled last. */
    shared_array results; /* sample_result */
    shared_array gates;   /* float[the selector's padded rank], if the draft has one */
    int result_count;
    mach_err result_error;
} gpu_backend;

static inline gpu_backend *gpu_backend_of(backend *b) {
    return (gpu_backend *)b;
}

/* ---- metadata.c ---- */

/* Close it even if this fails. */
mach_status gpu_metadata_open(step_metadata *m, int max_rows, mach_err *err);
void gpu_metadata_close(step_metadata *m);

/* Stages the current step's metadata, and its embeddings as the residual. A chained step is held. */
mach_status gpu_stage_step(gpu_backend *b, mach_err *err);
mach_status gpu_stage_requests(gpu_backend *b, mach_err *err);

/* Starts the held step, on the results of the one before; or halts all of it if those are NULL. */
void gpu_release_step(gpu_backend *b, const sample_result *results);

/* Replaces metadata.spans by the accepted rows of the spans that were verified, and returns their number. */
int gpu_stage_replay(gpu_backend *b, const int *accepted /* [span_count] */);

/* ---- sublayers.c: the backend_ops that launch kernels ---- */

void gpu_run(backend *base, const sublayer *s);
void gpu_save_aux_hidden(backend *base, int index);
void gpu_write_draft_kv(backend *base);
void gpu_logits(backend *base);
mach_status gpu_commit(backend *base, const int *accepted, mach_err *err);

void gpu_sample(gpu_backend *b); /* the staged requests, into scratch.results */

/* ---- self_test.c ---- */

mach_status gpu_self_test(gpu_backend *b, mach_err *err);

/* ---- tower.c ---- */

mach_status gpu_open_tower(backend *base, const vision_weights *v, int patches, tower **out, mach_err *err);
