/* The arithmetic of the CPU back ends, as one table for each instruction set. See docs/cpu.md.
 *
 * A kernel runs on the calling thread and allocates nothing. What it computes for one row does not depend on
 * the other rows of the call, and every table but the reference gives the same bits. */
#pragma once

#include "backend/backend.h"

/* Inlined into callers that pass constants, which lets loops unroll and arrays live in registers. */
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* which would unroll by a count before inlining has made the length known */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define KEEP_ROLLED _Pragma("GCC unroll 1")

enum { CACHE_LINE = 64 };
enum { LANES = 16 }; /* floats that the fast kernels take at once. A "padded" length is a multiple of it */

/* BLOCK_COLUMNS rotated activations as 8-bit integers under one scale. Lattice weights are decoded unsigned,
 * lifted by their code's REACH; the biases take that lift out of a sum again. */
enum { BLOCK_TILES = 16, BLOCK_COLUMNS = BLOCK_TILES * TILE };
typedef struct input_block {
    int8_t x[BLOCK_COLUMNS];        /* within a tile, in the instruction set's own order */
    int32_t tile_bias[BLOCK_TILES]; /* in the form that the instruction set adds */
    int32_t bias;                   /* of all the tiles */
    float scale;
} input_block;

enum { PANEL_STRIPS = 4 }; /* rows of tiles that are decoded together for several rows of activations */

/* A row for the head, as 16-bit integers under one scale. A group's products go to LANES sums, columns 2i
 * and 2i + 1 of every 32 to sum i. A weight is its code less HEAD_LIFT. */
enum { HEAD_LIFT = 16, HEAD_GROUP_BYTES = 5 * QUANT_GROUP / 8 };
typedef struct head_group {
    _Alignas(CACHE_LINE) int16_t x[QUANT_GROUP];
} head_group;

typedef struct head_input {
    float scale;
    head_group groups[];
} head_input;

/* The two lattices in the forms that kernels look up. Each value is lifted by its code's REACH. */
typedef struct lattice_tables {
    _Alignas(64) uint8_t spine_planes[SPINE_WIDTH][SPINE_ENTRIES]; /* [component][entry % 4][entry / 4] */
    uint16_t spine_pairs[2 * SPINE_ENTRIES];                       /* by hash >> 6, with the sign applied */
    uint32_t expert_nibbles[EXPERT_ENTRIES / 2]; /* by entry / 2; byte i holds components i (low) and i + 4 */
    const codebook *spine, *expert;              /* that they stand for, or NULL */
} lattice_tables;

/* y[r][i] = (row first + i of w) . (row r of x), for i < count and r < rows. A trellis matrix stands for its
 * Z here, and then `first` and `count` are multiples of TILE. */
typedef struct slice {
    const matrix *w;
    int first, count, rows;
    const char *x; /* rows of padded floats or head_inputs, x_bytes apart; or input_blocks
                      [block][row] */
    size_t x_bytes;
    float *y;
    size_t y_stride;
    const lattice_tables *tables;
    const int32_t *waves; /* the experts' code: tile (a, b) is multiplied by waves[a + b] */
    void *scratch;        /* KERNEL_SCRATCH bytes, aligned to 64 */
} slice;

typedef void multiply_kernel(const slice *s);

/* Attention of consecutive rows of one sequence, for query heads that share their keys and values. */
enum { ATTENTION_ROWS = 8, ATTENTION_HEADS = 8 }; /* at most */
typedef struct attention_job {
    float *queries; /* [rows][heads][dim], already scaled; replaced by the results */
    size_t stride;
    int rows, heads, dim, position;
    int window;           /* as in attention_weights */
    int end;              /* if not 0, a query also sees the later positions below this */
    char *const *blocks;  /* by page id */
    const int32_t *pages; /* the sequence's ids */
    size_t offset;        /* of this layer's and head's part of a page */
    void *scratch;        /* KERNEL_SCRATCH bytes, and no less than a float for each key */
} attention_job;

/* The positions that one row of a job sees. */
typedef struct key_range {
    int first, end;
} key_range;

static inline key_range visible_keys(const attention_job *job, int row) {
    int position = job->position + row, end = MAX(job->end, position + 1);
    if (job->window == 0) return (key_range){0, end};
    return (key_range){MAX(position - job->window + 1, 0), MIN(end, position + job->window)};
}

enum { KERNEL_SCRATCH = 256 << 10 };

/* One value head of DeltaNet over consecutive rows of one sequence. */
enum { DELTA_STRIP = 2 * LANES };
typedef struct delta_job {
    float *state; /* key_dim * ROUND_UP(value_dim, DELTA_STRIP) floats, in the kernel's own order */
    int rows, key_dim, value_dim;
    const float *q, *k, *v;
    const float *keep,
        *beta; /* one of each a row: the share of the state that lasts, and the rate of writing */
    float *out;
    size_t qkv_stride, gate_stride, out_stride;
} delta_job;

typedef struct kernels {
    const char *name; /* for people */

    float (*dot)(const float *a, const float *b, int n);
    void (*gate)(float *x, const float *g, int n); /* x *= sigmoid(g); they may be one array */
    void (*weigh)(float *out, const float *x, const f16 *w, float scale, int n); /* out = x * w * scale */
    void (*hadamard)(float *x, int n);                                           /* n is padded */

    /* Any of these but plain[FLOAT_F32] may be NULL. Such a matrix is decoded to floats, TILE rows at a time.
     */
    multiply_kernel *plain[3];       /* by float_type; reads floats, or for BF16 what `unzip` writes */
    multiply_kernel *spine, *expert; /* read what `quantize` writes */
    multiply_kernel *head;           /* reads what `quantize_head` writes; ignores the protected rows */
    /* Writes one row's blocks among those of `rows` rows. n is padded. */
    void (*quantize)(const float *x, int n, bool expert, input_block *out, int rows);
    void (*quantize_head)(const float *x, int n, head_input *out);
    void (*unzip)(const float *x, int n, float *out); /* pads to a multiple of 2 * LANES */

    /* A head's part of a page is 2 * PAGE_TOKENS * (padded dim) numbers, in the kernels' own order. */
    size_t cache_number_bytes;
    void (*cache)(void *part, int slot, const float *key, const float *value, int dim);
    void (*attend)(const attention_job *job);

    void (*delta_rule)(const delta_job *job);
} kernels;

extern const kernels reference_kernels, portable_kernels;
extern const kernels avx2_kernels, avx512_kernels; /* in builds for x86-64 */
extern const kernels neon_kernels, i8mm_kernels;   /* in builds for 64-bit Arm */

/* The fast kernels of "avx512", "avx2", "i8mm", "neon" or "portable", or for NULL the fastest
 * that this processor runs. */
mach_status kernels_find(const char *isa, const kernels **out, mach_error *err);

/* Adds a codebook to tables that start zeroed, if it is a lattice and the first of its code. */
void lattice_tables_add(lattice_tables *t, const codebook *book);

/* Writes a slice's waves, which are the gammas as 16-bit integers in the low halves, and returns their unit.
 */
float lattice_waves(const trellis_matrix *t, int32_t *waves /* [(m + n) / TILE] */);
