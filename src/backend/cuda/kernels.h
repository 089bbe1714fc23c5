/* The CUDA kernels, as C sees them: their arguments, and a function that enqueues each. Every pointer in an
 * argument is device memory. Launch failures are left for cudaGetLastError. docs/cuda.md has an overview.
 *
 * A *row* is one token's activations. A trellis matrix is stored in a rotated basis, as in QuIP# and QTIP:
 * y = sv * H (W H (su * x)), where H is a Hadamard transform. So matmuls alternate with small kernels, which
 * *unrotate* the last matmul's output, apply a norm, gate or activation, and *rotate* the next one's input.
 */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>

#include "backend/sampling.h"
#include "checkpoint/weights.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { PAGE_KEYS = 64 };

/* A CUDA stream, and what launches need to know of its GPU. */
typedef struct device_queue {
    cudaStream_t stream;
    int sm_count;
    int shared_limit; /* bytes of shared memory that a block may have */
    int l2_bytes;
    bool pdl; /* programmatic dependent launch: kernels may overlap (Hopper and later) */
    bool mps; /* under NVIDIA's Multi-Process Service, other processes' kernels run beside ours */
} device_queue;

/* What this GPU's kernels were compiled for: 80 for Ampere, 90 for Hopper; 0 if they do not load. */
int kernels_architecture(void);

/* ---- Weights ---- */

/* A matrix is stored strip by strip, and a strip chunk by chunk. codec.cuh draws a chunk in each format.
 *
 *                |<-------------- chunk: 256 columns --------------->|
 *                |<- quad: 64 ->|
 *     strip: 16  | tile x 4     | tile x 4   | tile x 4   | tile x 4 | ...
 *     or 32 rows
 */
enum { QUAD = 4 * TILE };                             /* columns that a warp decodes at once */
enum { CHUNK_QUADS = 4, CHUNK = CHUNK_QUADS * QUAD }; /* rows are padded with zeros to whole chunks */
enum { MAX_TRANSFORM = 8192 }; /* the longest vector that one block holds in registers */

enum { PLAIN_QUAD_BYTES = TILE * QUAD * 2, INT5_CHUNK_BYTES = 2688 };
enum { SCALE_CHUNK_BYTES = TILE * CHUNK_QUADS * 2 }; /* a chunk's scales, in W8 and W4 */

typedef enum {
    CODEC_PLAIN,   /* FP16 */
    CODEC_SPINE,   /* the 4-bit trellis code */
    CODEC_LATTICE, /* the 1.5-bit trellis code, whose codebook is small integers */
    CODEC_EXPERT,  /* the same with any other codebook */
    CODEC_INT5,    /* the head's */
    CODEC_W8,      /* a quantised draft's two */
    CODEC_W4,
} codec_kind;

/* The rows that a warp decodes at once. */
SHARED_INLINE int strip_rows(codec_kind codec) {
    return codec == CODEC_LATTICE || codec == CODEC_EXPERT ? 2 * TILE : TILE;
}

/* A matmul's output is FP16 if it is still rotated, and else FP32. */
SHARED_INLINE size_t output_value_bytes(codec_kind codec) {
    return codec == CODEC_PLAIN || codec >= CODEC_INT5 ? sizeof(float) : sizeof(f16);
}

/* FP16's range. Models reach far beyond it, so whatever is stored in FP16 is scaled by a power of two, which
 * changes no digit:
 *
 *   plain weights         their largest lies in [2^PLAIN_EXPONENT, 2^(PLAIN_EXPONENT + 1))
 *   inputs after a norm   the norm's largest weight lies at 2^INPUT_EXPONENT, in that sense
 *   other inputs          each row's largest value lies there, or at 2^PLAIN_EXPONENT if it is not rotated
 *   matmul outputs        before the matrix's gain, no such input can bring one past 2^OUTPUT_EXPONENT
 *
 * A scale follows from the weights or from its own row, so batch invariance holds. */
enum { INPUT_EXPONENT = 4, PLAIN_EXPONENT = 14, OUTPUT_EXPONENT = 15 };

/* One matrix of m x n, or a stack of experts: every array but the codebook then has a part for each. */
typedef struct device_matrix {
    const uint8_t *data;  /* [strips][strip_bytes] */
    const void *codebook; /* in the codec's form */
    const f16 *su;        /* [n]: the input's signs and scales, zero in the padding; NULL if not rotated */
    const f16 *sv;        /* [m]: the output's, likewise */
    const f16 *gamma;   /* [diagonals][CHUNK_QUADS]: a tile's scale, then those of the tiles a quad further */
    const float *scale; /* brings the sums within 2^OUTPUT_EXPONENT */
    float gain;         /* and from there to the model's units. An FP16 output gets it only when it is read */
    int strips;
    int strip_bytes;
    int diagonals; /* tiles on one anti-diagonal share a gamma; 0 if there are none */
    int m;         /* outputs, padded to a multiple of TILE */
    int n;         /* inputs, likewise */
    int width;     /* n, padded to a multiple of CHUNK */
    codec_kind codec;
} device_matrix;

/* Where a weight lies in its strip of a plain matrix, which is [operands of `mma`][32 lanes][8]. */
SHARED_INLINE int plain_offset(int row, int column) {
    int operand = column / QUAD * 4 + column % TILE / 4, lane = row / 2 * 4 + column % QUAD / TILE;
    return (operand * 32 + lane) * 8 + column % 4 / 2 * 4 + row % 2 * 2 + column % 2;
}

typedef struct device_embedding {
    matrix_format format;
    device_matrix matrix;   /* PLAIN and INT5 */
    const uint8_t *codes;   /* INT4 and LUT4: [vocab][hidden / 2] */
    const f16 *low;         /* INT4: each group's minimum */
    const f16 *high;        /* INT4: each group's maximum */
    const uint16_t *tables; /* LUT4: [groups][16], in BF16 */
    int group;              /* LUT4: weights to a table */

    /* Values that replace decoded ones, as compressed sparse rows. */
    const int32_t *first_exception; /* [vocab + 1]; NULL if there are none */
    const int32_t *exception_column;
    const float *exception_value;
} device_embedding;

/* ---- Step metadata ---- */

/* Each size of query tile has its own kernel, and its own list of tasks. */
typedef enum { TILE_Q8, TILE_Q64, TILE_Q128, QUERY_TILES } query_tile;
enum { Q8_QUERIES = 8, Q64_QUERIES = 64, Q128_QUERIES = 128 };

/* How a span's attention is divided into tasks. Each takes a tile of its queries, and either all of the keys
 * or one *part* of them: a split or a section. A part leaves each row a partial sum, in a *slot*. */
typedef struct attention_plan {
    query_tile tile;
    int first_slot;
    int row_slots;  /* 0 if tasks take all of the keys */
    int first_part; /* which has a row's first slot. Its task takes the sections before it too */
    bool by_section;
} attention_plan;

/* Consecutive rows of one sequence. */
typedef struct device_span {
    uint8_t *state;              /* the sequence's DeltaNet state */
    uint8_t *const *block_table; /* its pages of the KV cache, or of its ring */
    int first_row;
    int rows;
    int position;   /* of the first row */
    int replay_row; /* if it verifies draft tokens, its first replay record, and the state stays. Else -1 */
    attention_plan attention;
} device_span;

typedef struct device_row {
    int32_t token;
    int32_t span;
    int32_t position;
    int32_t position_ids[ROPE_AXES];
    const float *embedding; /* [hidden] in place of the token's, or NULL */
} device_row;

/* A step_output, for the device. */
typedef struct sample_request {
    sampling_params sampling;
    uint64_t draw;
    const token_adjustment *adjustments;
    const uint32_t *mask; /* or NULL */
    int32_t adjustment_count;
    int32_t forced;
    int32_t logprobs;
} sample_request;

/* A tile of one span's queries against a range of its keys. For each KV head, a span has rows * gqa_group
 * queries, numbered row by row. */
typedef struct attention_task {
    int32_t span;
    int32_t first_query;
    int32_t queries;
    int32_t first_key;
    int32_t end_key;
    int32_t slot; /* of the span's first row, if the task leaves partial sums */
} attention_task;

typedef struct attention_tasks {
    const attention_task *tasks;
    int count;
} attention_tasks;

/* Keys are summed in splits, as in flash-decoding, and splits in sections. For batch invariance, both depend
 * on position alone. Short splits let one row fill the GPU at a short context, and long ones keep a long
 * context's partial sums few. Sections do the same for hundreds of rows.
 *
 *     position   0            2,048          34,816
 *     splits     | 32 of 64   | 128 of 256   | then of 1,024 keys
 *     sections   | 1 of 2,048 | 8 of 4,096   | then of 8,192
 */
enum { SPLIT_MEDIUM_FROM = 2048, SPLIT_LONG_FROM = 2048 + 32768 };

SHARED_INLINE int split_length(int key) {
    return key < SPLIT_MEDIUM_FROM ? 64 : key < SPLIT_LONG_FROM ? 256 : 1024;
}

/* Each range's formula is the least within that range. */
SHARED_INLINE int split_index(unsigned key) {
    return (int)MIN(MIN(key / 64, (key + 3 * SPLIT_MEDIUM_FROM) / 256),
                    (key + 12 * SPLIT_MEDIUM_FROM + 3 * SPLIT_LONG_FROM) / 1024);
}

SHARED_INLINE int section_length(int key) {
    return key < SPLIT_MEDIUM_FROM ? 2048 : key < SPLIT_LONG_FROM ? 4096 : 8192;
}

SHARED_INLINE int section_start(int key) {
    return key - ((key - SPLIT_MEDIUM_FROM) & (section_length(key) - 1));
}

SHARED_INLINE int section_index(unsigned key) {
    return (int)MIN((key + SPLIT_MEDIUM_FROM) / 4096, (key + 2 * SPLIT_MEDIUM_FROM + SPLIT_LONG_FROM) / 8192);
}

/* The splits in the section that has this one. Its first is a multiple of that. */
SHARED_INLINE int section_splits(int split) {
    return split < split_index(SPLIT_MEDIUM_FROM) ? 32 : split < split_index(SPLIT_LONG_FROM) ? 16 : 8;
}

/* The part whose task takes a key. */
SHARED_INLINE int part_index(const attention_plan *plan, int key) {
    return MAX(plan->by_section ? section_index(key) : split_index(key), plan->first_part);
}

/* ---- Matmul (gemv.cu, grouped_gemv.cu, gemm.cu) ---- */

enum { MAX_JOBS = 3 }; /* matrices in one launch, such as Q, K and V */

/* The inputs for which weights are decoded once: in GEMV, and in GEMM's narrow and wide forms. */
enum { GEMV_GROUP = 8, NARROW_GROUP = 24, GEMM_GROUP = 64 };

enum { UNGROUPED_ROWS = 4 }; /* so few seldom share an expert */

/* The router's choices. A *pair* is a row and one of its experts, numbered row * top_k + choice. With a group
 * size above 1, each expert's pairs are gathered into groups, in no particular order. */
typedef struct routing {
    int32_t *topk_ids;     /* [pairs] */
    float *topk_weights;   /* [pairs] */
    int32_t *counts;       /* [experts + 1]: each expert's pairs, then the number of groups */
    int32_t *sorted_pairs; /* [experts][capacity] */
    int32_t *groups;       /* each is (its number among its expert's groups) << 16 | expert */
    int experts;
    int top_k;
    int capacity;
    int group_size;
} routing;

typedef enum {
    JOB_DENSE,        /* one input for each row */
    JOB_ROUTED,       /* one for each pair */
    JOB_ROUTED_AGAIN, /* likewise, but not the first on this routing, so it may read that before pdl_wait */
} job_kind;

typedef struct matmul_job {
    device_matrix w;
    const f16 *in;     /* [inputs][w.width], as in matmul_input */
    void *out;         /* [inputs][w.m], as in matmul_output */
    float *row_scales; /* as in matmul_input */
    job_kind kind;
    bool use_gemm; /* and not a GEMV */
} matmul_job;

typedef struct matmul_args {
    matmul_job jobs[MAX_JOBS];
    routing route;
    int job_count;
    int rows;
    bool early_launch; /* the next kernel reads nothing that this step computes before its pdl_wait */
} matmul_args;

/* All three give the same bits. A launch has either a quantised draft's jobs, or none of them. */
void launch_gemv(const device_queue *q, const matmul_args *a); /* dense jobs */
/* A routed job in groups of at most GEMV_GROUP, and perhaps a second job of any kind. */
void launch_grouped_gemv(const device_queue *q, const matmul_args *a);
void launch_gemm(const device_queue *q, const matmul_args *a); /* any jobs, the routed ones first */

/* The size of group in which launch_gemm should take so many pairs. */
int gemm_group_size(const device_queue *q, int pairs, int experts);

/* ---- Between matmuls (chain.cu, embed.cu, add_norm.cu, make_input.cu) ---- */

/* A matmul's output, which its reader must unrotate. */
typedef struct matmul_output {
    const void *values;      /* [rows][m]: FP16 in stored_piece's order if rotated, else FP32 */
    const f16 *sv;           /* [m], or NULL if not rotated */
    int m;                   /* 0 if there is no output */
    float gain;              /* whatever of its matrix's gain is still to be applied */
    const float *row_scales; /* its input's, or NULL */
} matmul_output;

/* A matmul's input, which its writer must rotate. The order within a quad suits the kernel that reads it.
 * With a quad's four tiles called a to d, and 0 to 7 for a tile's pairs of columns:
 *
 *     GEMV   a0 a1 a2 a3  b0 b1 b2 b3  c0 ..  d0 ..  a4 a5 a6 a7  b4 ..  c4 ..  d4 ..
 *     GEMM   a0 b0 c0 d0  a1 b1 c1 d1  a2 ..  a3 ..  a4 b4 c4 d4  a5 ..  a6 ..  a7 ..
 */
typedef struct matmul_input {
    f16 *values;   /* [rows][width] */
    const f16 *su; /* [n], or NULL if not rotated */
    int n;
    int width;
    bool interleaved;  /* in GEMM's order */
    float *row_scales; /* [rows]: what each row was divided by, if no norm comes before it */
} matmul_input;

/* Where a column lies in its row. */
SHARED_INLINE int input_index(const matmul_input *in, int column) {
    const int tile = column % QUAD / TILE, pair = column % TILE / 2;
    const int place = in->interleaved ? pair * 4 + tile : pair / 4 * 16 + tile * 4 + pair % 4;
    return (column & -QUAD) + place * 2 + column % 2;
}

/* A span's end tokens. */
typedef struct end_list {
    const int32_t *tokens;
    int count;
} end_list;

/* Completes a chained step's metadata. A span that halts is given `sink` for its state. */
typedef struct chain_args {
    const int32_t *sampled; /* [rows]: by the step before */
    const end_list *ends;   /* [rows] */
    device_row *rows;
    device_span *spans;
    uint8_t *sink;
} chain_args;
void launch_chain(const device_queue *q, int rows, const chain_args *a);

/* The same for a draft's step, from the target's before it. */
typedef struct chain_draft_args {
    const int32_t *sampled; /* after each of `verified_rows` */
    const device_row *verified_rows;
    const device_span *verified_spans;
    device_row *rows;
    device_span *spans;
    device_span *ring_spans; /* or NULL */
} chain_draft_args;
void launch_chain_draft(const device_queue *q, int spans, const chain_draft_args *a);

typedef struct embed_args {
    device_embedding table;
    const device_row *rows;
    float *residual;  /* out: [rows][hidden] */
    uint8_t *mailbox; /* to clear for the persistent kernel, or NULL */
    int hidden;
    float scale; /* of a token's embedding */
} embed_args;
void launch_embed(const device_queue *q, int rows, const embed_args *a);

/* Concatenates each row's auxiliary hidden states, as the input of the draft's aux_proj. */
typedef struct concat_aux_args {
    const float *aux_hidden; /* [count][stride][hidden] */
    matmul_input next_input;
    int count;
    int stride;
    int hidden;
} concat_aux_args;
void launch_concat_aux(const device_queue *q, int rows, const concat_aux_args *a);

/* Fused residual add and RMSNorm: adds the last sublayer's pending output, and makes the next one's inputs.
 */
typedef struct add_norm_args {
    const float *residual;        /* [rows][hidden], or NULL for zeros */
    matmul_output pending;        /* [rows]; beside pending_routed, it is the shared expert's */
    matmul_output pending_routed; /* [pairs] */
    const float *pending_weight;  /* [rows]: the shared expert's gate, or NULL for 1 */
    routing route;
    const float *norm;    /* [hidden] */
    float *next_residual; /* out: [rows][hidden], or NULL */
    float *normed; /* out: [rows][hidden] if `route` runs next, whose counts are then cleared; or NULL */
    const int32_t *gather; /* if not NULL, row i is taken from row gather[i] */
    matmul_input next_inputs[MAX_JOBS];
    int next_input_count;
    int hidden;
    float eps;
} add_norm_args;
void launch_add_norm(const device_queue *q, int rows, const add_norm_args *a);

/* Makes the input of a mixer's output projection: attention's x * sigmoid(gate), or DeltaNet's gated RMSNorm,
 * RMSNorm(x) * SiLU(z), head by head. */
typedef struct output_gate_args {
    const float *mixer_out; /* [rows][width] */
    matmul_output gates;    /* absent in attention without gates */
    const float *norm;      /* [head_dim] for DeltaNet, else NULL */
    matmul_input next_input;
    int width;
    int head_dim;
    float eps;
} output_gate_args;
void launch_output_gate(const device_queue *q, int rows, const output_gate_args *a);

/* ---- MLPs and experts (route.cu, swiglu.cu) ---- */

/* Picks each row's top_k experts, and rotates the row for each one's gate and up matrices. */
typedef struct route_args {
    routing route;        /* out */
    matmul_output logits; /* the experts', then any shared expert's gate */
    const float *normed;  /* [rows][hidden] */
    matmul_input gate;    /* [pairs] */
    matmul_input up;      /* [pairs] */
    float *shared_weight; /* out: [rows]; NULL without a shared expert */
    int hidden;
} route_args;
void launch_route(const device_queue *q, int rows, const route_args *a);

typedef struct swiglu_io {
    matmul_output gate;
    matmul_output up;
    matmul_input down;
} swiglu_io;

/* down = SiLU(gate) * up. */
typedef struct swiglu_args {
    routing route;
    swiglu_io dense;  /* [rows]: the MLP or the shared expert, if there is one */
    swiglu_io routed; /* [pairs] */
} swiglu_args;
void launch_swiglu(const device_queue *q, int rows, const swiglu_args *a);

/* ---- The persistent kernel (persistent/) ---- */

/* Its matrices, in the order that it uses them. The shared expert's and the next mixer's may be absent. */
enum {
    W_OUT, /* the mixer's output projection */
    W_ROUTER,
    W_SHARED_GATE,
    W_SHARED_UP,
    W_SHARED_DOWN,
    W_GATE,
    W_UP,
    W_DOWN,
    W_NEXT, /* the first of the next mixer's three input projections */
};
enum { PERSISTENT_MATRICES = W_NEXT + 3, MAILBOX_ROW_BYTES = 160 << 10 };
enum { PERSISTENT_ROWS = 8 };
/* For each row, so much at the start of a mailbox is left to the next mixer. */
enum { MIXER_MAILBOX_BYTES = 40 << 10 };

typedef struct persistent_args {
    output_gate_args gate;
    device_matrix matrices[PERSISTENT_MATRICES];
    void *next_outputs[3];  /* out: those of the W_NEXT matrices */
    device_matrix next_out; /* the next mixer's output projection, only to prefetch it */
    const float *residual;  /* [rows][hidden] */
    const float *mlp_norm;  /* [hidden] */
    const float *next_norm; /* [hidden], or NULL without a next mixer */
    float *next_residual;   /* out: [rows][hidden] */
    uint8_t *mailbox;       /* for blocks to exchange results: rows * MAILBOX_ROW_BYTES, all bits set */
    uint8_t *next_mailbox;  /* is left so, for the next launch */
    bool posted;            /* gate.mixer_out and any gate.gates lie in the last launch's mailbox */
    int rows;
    int hidden;
    int experts;
    int top_k;
} persistent_args;

/* Gives the bits that the separate kernels would. False, with nothing launched, if the matrices or the GPU do
 * not suit it. */
bool launch_persistent(const device_queue *q, const persistent_args *a);

/* ---- Gated DeltaNet (conv1d.cu, deltanet.cu) ---- */

enum { STATE_KEYS = 128 };        /* a head's keys, and its values in a DeltaChunk, are padded to this many */
enum { MAX_CHANNELS = 2 * 8192 }; /* of the convolution, which must fit in shared memory */
enum { DELTA_CHUNK = 16 };        /* positions in a chunk of the chunked delta rule */
enum { OPEN_CHUNK_BYTES = DELTA_CHUNK * (2 * STATE_KEYS * 2 + 16) };

/* A layer's state is its value heads, then the convolution's state, FP16 [CONV_TAPS][channels]. A head has
 * its matrix as of the last full chunk, and the inputs of the *open* chunk after that:
 *
 *     | k, v, g and beta [DELTA_CHUNK] | matrix, rounded to FP16 | its 16-bit remainders |
 */
SHARED_INLINE int head_state_bytes(int value_dim) {
    return OPEN_CHUNK_BYTES + value_dim * STATE_KEYS * (int)sizeof(float);
}

/* A span that verifies draft tokens leaves the state alone. Its rows' inputs are kept as *replay records*, in
 * conv_out, g_beta and replay_qkv, and launch_commit replays those that are accepted. */
typedef struct deltanet_args {
    const device_row *rows;
    const device_span *spans;
    matmul_output qkv;
    matmul_output ab;
    const f16 *conv;      /* [CONV_TAPS][channels] */
    const float *decay;   /* [value_heads]: -exp(A_log) */
    const float *dt_bias; /* [value_heads] */
    f16 *conv_out;        /* [rows, then every layer's replay records][channels] */
    float *g_beta;        /* [likewise][value_heads][4]: the log of the decay, beta, and padding */
    uint32_t *tickets;    /* [spans][value_heads]: counts a head's finished blocks; even between kernels */
    f16 *replay_qkv;      /* [this layer's replay records][channels]: the convolution's inputs */
    int first_replay_row; /* this layer's, in conv_out and g_beta */
    float *mixer_out;     /* out: [rows][value_heads * value_dim] */
    size_t state_offset;  /* bytes from a sequence's state to this layer's */
    int key_heads;
    int value_heads;
    int key_dim;
    int value_dim;
    int channels;
    float query_scale;
    int max_span_rows; /* as in step_metadata */
} deltanet_args;
void launch_deltanet(const device_queue *q, int rows, int spans, const deltanet_args *a);

/* Its first part, unless it only decodes. If some span prefills, that is the whole convolution. Otherwise it
 * only unrotates QKV, to the replay records or the convolution's state. */
void launch_conv1d(const device_queue *q, int rows, int spans, const deltanet_args *a);

enum { MAX_VERIFY_ROWS = 192 }; /* in a step */

/* Advances every layer's state past the accepted rows of each verified span. */
typedef struct commit_args {
    deltanet_args first_layer;
    size_t layer_bytes;                /* of state */
    int layer_replay_rows;             /* replay records to a layer */
    uint8_t accepted[MAX_VERIFY_ROWS]; /* by a span's replay_row */
} commit_args;
void launch_commit(const device_queue *q, int spans, int layers, const commit_args *a);

/* ---- Attention (qk_norm_rope.cu, attention_*.cu) ---- */

/* A decoder's part of a page, or of a ring page, is [keys, values][layers][kv_heads][PAGE_KEYS][padded_dim]
 * in FP16. */
typedef struct attention_shape {
    size_t page_offset; /* bytes from a page to this layer's keys */
    int page_heads;     /* layers * kv_heads */
    int heads;
    int kv_heads;
    int head_dim;
    int padded_dim; /* 64, 128 or 256 */
} attention_shape;

SHARED_INLINE int qkv_heads(const attention_shape *s) {
    return s->heads + 2 * s->kv_heads;
}

/* Unrotates q, k and v, applies QK-norm and RoPE, and writes the queries and the KV cache. */
typedef struct qk_norm_rope_args {
    attention_shape shape;
    const device_row *rows;
    const device_span *spans;
    matmul_output qkv[3];
    int layers;          /* whose keys and values lie side by side: 1, or several of a draft's, with no q */
    float *gates;        /* out: [rows][heads][head_dim], or NULL if q has none */
    const float *q_norm; /* [head_dim], or NULL */
    const float *k_norm; /* [layers][head_dim], or NULL */
    const float *frequency; /* [rotary_dim / 2] */
    const uint8_t *axis;    /* [rotary_dim / 2]: M-RoPE's index into position_ids; NULL for the position */
    f16 *queries;           /* out: [rows][heads][padded_dim] */
    int rotary_dim;
    float eps;
    float gain;      /* on the cosine and the sine */
    bool posted;     /* qkv lie in a mailbox, and are rotated */
    f16 *posted_qkv; /* out, or NULL: [rows][qkv_heads][padded_dim], a copy of the results for attention_q8 */
} qk_norm_rope_args;
void launch_qk_norm_rope(const device_queue *q, int rows, const qk_norm_rope_args *a);

/* The same, but it first adds a bias to q, to k and to v, each in the units of its matmul's gain. */
void launch_biased_qk_norm_rope(const device_queue *q, int rows, const qk_norm_rope_args *a,
                                const float *const bias[3]);

typedef struct attention_args {
    attention_shape shape;
    const device_row *rows;
    const device_span *spans;
    const attention_tasks *lists; /* [QUERY_TILES] */
    const f16 *queries;           /* [rows][heads][padded_dim] */
    float *partial_sums;          /* [slots][heads][padded_dim]: a split's weighted sum of values */
    float *partial_stats;         /* [slots][heads][2]: its max score, and its sum of exponentials */
    float *mixer_out;             /* out: [rows][heads][head_dim] */
    const f16 *posted_qkv;        /* as in qk_norm_rope_args */
    float *posted_heads;          /* if not NULL, the merge posts its results there */
    matmul_input next_input;      /* if it has values, the merge writes them in place of mixer_out */
    float scale;                  /* of a score, times log2(e) */
    int window;                   /* as in attention_weights, but INT32_MAX for none */
    bool bidirectional;
} attention_args;

/* Any number of blocks runs all the list's tasks. */
void launch_attention_q8(const device_queue *q, int blocks, const attention_args *a);
void launch_attention_q64(const device_queue *q, int blocks, const attention_args *a);
int attention_q8_blocks(int padded_dim); /* that share an SM. The other kernels have one */

/* Needs a block for each task and KV head. */
void launch_attention_q128(const device_queue *q, int blocks, const attention_args *a);
bool supports_q128(const device_queue *q, int padded_dim);

/* Merges the partial sums of the rows that have them. A next_input must be unrotated and unpadded. It needs
 * no scaling, since a mean of FP16 values lies within their range. */
void launch_attention_merge(const device_queue *q, int rows, const attention_args *a);

/* ---- DFlash 2 (block_conv.cu) ---- */

/* A block_conv; see checkpoint/weights.h. */
typedef struct block_conv_args {
    const device_row *rows;
    const device_span *spans;
    const float *base; /* [sides][taps][hidden] */
    float *dynamic;    /* [rows][taps][hidden / group]: the output side's */
    int hidden;
    int taps;
    int group;
} block_conv_args;

/* Projects each row to both sides' dynamic kernels, and makes next_input = gain * conv(normed). */
typedef struct conv_input_args {
    block_conv_args conv;
    device_matrix projection;
    const f16 *projection_input; /* `normed`, as a GEMV's input */
    const float *normed;         /* [rows][hidden] */
    matmul_input next_input;
    float gain;
} conv_input_args;
void launch_conv_input(const device_queue *q, int rows, const conv_input_args *a);

/* As launch_add_norm, but it adds conv(pending). That is not rotated, and there is one next input. */
void launch_conv_add_norm(const device_queue *q, int rows, const add_norm_args *a,
                          const block_conv_args *conv);

/* ---- Sampling (sample.cu) ---- */

/* The vocabulary is summarised in groups of up to SAMPLE_GROUP tokens. */
enum { SAMPLE_GROUP = 256 };
enum { SUMMARY_BEST, SUMMARY_ADJUSTED_BEST, SUMMARY_WINNER, SUMMARY_MASS, SUMMARY_FIELDS };

SHARED_INLINE int sample_groups(int vocab) {
    int groups = 64;
    while (groups * SAMPLE_GROUP < vocab) groups *= 2;
    return groups;
}

typedef struct sample_args {
    const sample_request *outputs;
    float *logits;            /* [outputs][stride] */
    float *adjusted;          /* scratch: [outputs][stride], the logits after penalties and the mask */
    const float *exact;       /* [outputs][exact_stride]: the logits of the head's protected rows */
    const int32_t *exact_ids; /* [exact_count]: the tokens whose logits those replace */
    uint64_t *summaries;      /* scratch: [outputs][SUMMARY_FIELDS][groups] */
    uint64_t *candidates;     /* scratch: [outputs][stride] */
    sample_result *results;   /* out: [outputs], for the host */
    int32_t *sampled;         /* out: [outputs], their tokens, for a chained step */
    int vocab;
    int stride;
    int exact_count;
    int exact_stride;
} sample_args;
void launch_sample(const device_queue *q, int outputs, const sample_args *a);

#ifdef __cplusplus
}
#endif
