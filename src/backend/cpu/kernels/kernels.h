/* The CPU back end's kernels, as one table for each instruction set. See docs/cpu.md.
 *
 * A kernel runs on the calling thread and allocates nothing. What it computes for one row of activations does
 * not depend on the other rows of the call, and every table gives the same bits. */
#pragma once

#include "backend/backend.h"
#include "backend/hadamard.h"
#include "base/unroll.h"

enum { CACHE_LINE = 64 };
enum { LANES = 16 };                 /* floats in a vector. A "padded" length is a multiple of it */
enum { KERNEL_SCRATCH = 256 << 10 }; /* bytes, for each thread */

/* ---- Matmul ---- */

/* The input of a trellis matmul: BLOCK_COLUMNS rotated activations as 8-bit integers under one scale.
 *
 * x86 multiplies unsigned bytes by signed ones, so weights are decoded with a zero point. The experts' is
 * half a nibble's range, so negating the nibble negates the weight. The biases are -zero point * sum(x),
 * which takes it out of a dot product again. */
enum { SPINE_ZERO_POINT = SPINE_REACH, EXPERT_ZERO_POINT = 8 };
enum { BLOCK_TILES = 16, BLOCK_COLUMNS = BLOCK_TILES * TILE };
typedef struct q8_block {
    int8_t x[BLOCK_COLUMNS];        /* within a tile, in the instruction set's own order */
    int32_t tile_bias[BLOCK_TILES]; /* in the form that the instruction set adds */
    int32_t bias;                   /* of all the tiles */
    float scale;
} q8_block;

enum { PANEL_STRIPS = 4 }; /* rows of tiles that are decoded together for several rows of activations */

/* An *expanded* spine matrix holds its lattice integers in place of their trellis code, as runs of up to
 * BLOCK_TILES tiles in the order that matmul_trellis.h visits them. A tile is the four quads of its
 * tile_weights at six bits a weight. The first three keep their bytes, whose top bits take the fourth:
 *
 *     bit                7             6   5             0
 *     byte 64q + i     | quad 3, bits 2q + 1 and 2q | quad q |
 *
 * With the zero point there are 65 values. The rare last one, an *exception*, is stored as 0 and listed. A
 * run with too many to list keeps its trellis code in `tiles`. */
enum { EXPANDED_TILE_BYTES = TILE_WEIGHTS * 6 / 8, MAX_RUN_EXCEPTIONS = CACHE_LINE / sizeof(uint16_t) - 1 };
typedef struct expanded_run {
    uint16_t exception_count;
    uint16_t exceptions[MAX_RUN_EXCEPTIONS]; /* offsets in the run's array of tile_weights */
    uint8_t tiles[][EXPANDED_TILE_BYTES];
} expanded_run;

static inline bool stays_coded(const expanded_run *run) {
    return run->exception_count > MAX_RUN_EXCEPTIONS;
}

static inline size_t expanded_run_bytes(int tiles) {
    return sizeof(expanded_run) + (size_t)tiles * EXPANDED_TILE_BYTES;
}

/* The size of Z's first `rows` rows, which are whole panels or all of it. */
static inline size_t expanded_bytes(const trellis_matrix *t, int rows) {
    size_t headers = CEIL_DIV(t->n, BLOCK_COLUMNS) * sizeof(expanded_run);
    return rows / TILE * (headers + (size_t)(t->n / TILE) * EXPANDED_TILE_BYTES);
}

/* The input of an INT5, W8 or W4 matmul: a row of activations as 16-bit integers under one scale. For INT5, a
 * group's columns are in the order that its codes are decoded in, and the groups are followed by their
 * biases: a padded array of floats, which take the codes' zero point out of a dot product. */
enum { INT5_ZERO_POINT = 16, INT5_GROUP_BYTES = 5 * QUANT_GROUP / 8 };
typedef struct q16_group {
    _Alignas(CACHE_LINE) int16_t x[QUANT_GROUP];
} q16_group;

typedef struct q16_row {
    float scale;
    q16_group groups[];
} q16_row;

static inline size_t q16_row_bytes(int n) {
    size_t groups = n / QUANT_GROUP;
    return sizeof(q16_row) + groups * sizeof(q16_group) + ROUND_UP(groups, LANES) * sizeof(float);
}

/* The two codebooks as look-up tables of lattice integers, each plus its zero point. An entry of
 * expert_nibbles holds a step's eight weights:
 *
 *     bit      31   27   23   19   15   11   7    3    0
 *     weight   | 7  | 3  | 6  | 2  | 5  | 1  | 4  | 0  |
 */
typedef struct lattice_tables {
    _Alignas(64) uint8_t spine_planes[SPINE_WIDTH][SPINE_ENTRIES]; /* [weight][entry % 4][entry / 4] */
    uint16_t spine_pairs[2 * SPINE_ENTRIES];                       /* by hash >> 6, with the sign applied */
    uint32_t expert_nibbles[EXPERT_ENTRIES / 2];                   /* by entry / 2, since hashes are even */
    const codebook *spine;                                         /* that the tables stand for, or NULL */
    const codebook *expert;                                        /* likewise */
} lattice_tables;

/* y[r][i] = (row first + i of w) . (row r of x), for i < count and r < rows. A trellis matrix stands for its
 * Z here, and then `first` and `count` are multiples of TILE. */
typedef struct matmul_slice {
    const matrix *w;
    int first;
    int count;
    int rows;
    const char
        *x; /* plain: padded floats [rows]. Integers: q16_row [rows]. Trellis: q8_block [blocks][rows] */
    size_t x_bytes; /* from one row to the next, in the first two cases */
    float *y;
    size_t y_stride;
    const lattice_tables *tables;
    const char *expanded;  /* the matrix's runs, for expanded_spine; `first` then starts a panel */
    const int32_t *gammas; /* the experts' code: tile (a, b) is multiplied by gammas[a + b] */
    void *scratch;         /* KERNEL_SCRATCH bytes, aligned to 64 */
} matmul_slice;

typedef void matmul_kernel(const matmul_slice *s);

/* ---- Attention ---- */

/* The bytes of one KV head in one page: FP16 keys and values, in the kernels' own order. */
static inline size_t kv_head_bytes(int head_dim) {
    return sizeof(f16) * 2 * PAGE_TOKENS * ROUND_UP((size_t)head_dim, LANES);
}

/* Paged attention for consecutive rows of one sequence, and query heads of one GQA group. */
enum { MAX_ATTENTION_ROWS = 8, MAX_ATTENTION_HEADS = 8 };
typedef struct attention_args {
    float *queries; /* [rows][heads][dim], already scaled; replaced by the outputs */
    size_t stride;  /* floats from one row to the next */
    int rows;
    int heads;
    int dim;
    int position;               /* of the first row */
    int window;                 /* as in attention_weights */
    int end;                    /* if not 0, a query also sees the later positions below this */
    char *const *pages;         /* addresses, by id */
    const int32_t *block_table; /* the sequence's page ids */
    size_t offset;              /* of this layer's KV head in a page */
    void *scratch;              /* KERNEL_SCRATCH bytes */
} attention_args;

/* The attention mask: the positions that one row sees. */
typedef struct key_range {
    int first;
    int end;
} key_range;

static inline key_range visible_keys(const attention_args *args, int row) {
    int position = args->position + row, end = MAX(args->end, position + 1);
    if (args->window == 0) return (key_range){0, end};
    return (key_range){MAX(position - args->window + 1, 0), MIN(end, position + args->window)};
}

/* ---- DeltaNet ---- */

/* The gated delta rule for one value head, over consecutive rows of one sequence. With S[value_dim][key_dim]:
 *
 *     S = alpha * S;  S += beta * (v - S k) k^T;  out = S q */
enum { DELTA_STRIP = 2 * LANES };
typedef struct delta_rule_args {
    float *state; /* key_dim * ROUND_UP(value_dim, DELTA_STRIP) floats, in the kernel's own order */
    int rows;
    int key_dim;
    int value_dim;
    const float *q;     /* [rows][key_dim] */
    const float *k;     /* likewise */
    const float *v;     /* [rows][value_dim] */
    const float *alpha; /* [rows]: the decay */
    const float *beta;  /* [rows] */
    float *out;         /* [rows][value_dim] */
    size_t qkv_stride;  /* floats from one row to the next */
    size_t gate_stride; /* likewise, of alpha and beta */
    size_t out_stride;
} delta_rule_args;

/* ---- The table ---- */

typedef struct cpu_kernels {
    const char *name; /* for people */

    float (*dot)(const float *a, const float *b, int n);
    void (*mul_sigmoid)(float *x, const float *g, int n); /* x *= sigmoid(g), which is SiLU if g is x */
    void (*mul_f16)(float *out, const float *x, const f16 *w, float scale, int n); /* out = x * w * scale */
    hadamard_kernel *hadamard;

    matmul_kernel *plain[3]; /* by float_type. BF16's input is what `deinterleave` writes */
    matmul_kernel *spine;
    matmul_kernel *expert;
    matmul_kernel *int5; /* ignores the protected rows */
    matmul_kernel *w8;
    matmul_kernel *w4;
    /* Both are NULL where expanding was not measured to pay. The second writes a slice's runs. */
    matmul_kernel *expanded_spine;
    void (*expand_spine)(const matmul_slice *s, char *out);
    /* Writes one row's blocks within out[blocks][rows]. n is padded. */
    void (*quantize_q8)(const float *x, int n, bool expert, q8_block *out, int rows);
    void (*quantize_q16)(const float *x, int n, bool int5, q16_row *out);
    void (*deinterleave)(const float *x, int n, float *out); /* pads to a multiple of 2 * LANES */

    /* Writes one token's key[dim] and value[dim] to one KV head of a page. */
    void (*write_kv)(void *kv_head, int slot, const float *key, const float *value, int dim);
    void (*attend)(const attention_args *args);

    void (*delta_rule)(const delta_rule_args *args);
} cpu_kernels;

extern const cpu_kernels portable_kernels;
extern const cpu_kernels avx2_kernels, avx_vnni_kernels, avx512_kernels; /* in builds for x86-64 */
extern const cpu_kernels neon_kernels, i8mm_kernels;                     /* in builds for 64-bit Arm */

/* The kernels of "avx512", "avxvnni", "avx2", "i8mm", "neon" or "portable", or for NULL the fastest that this
 * processor runs. */
mach_status cpu_kernels_find(const char *isa, const cpu_kernels **out, mach_err *err);

/* Adds a codebook to tables that start zeroed, if it is a lattice and the first of its code. */
void lattice_tables_add(lattice_tables *t, const codebook *book);

/* Writes a matrix's gammas as 16-bit integers, in the low halves of gammas[(m + n) / TILE], by antidiagonal.
 * Returns their scale. */
float quantize_gammas(const trellis_matrix *t, int32_t *gammas);
