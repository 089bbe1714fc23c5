/* Vulkan's gpu_kernels: chooses the shader, the specialization constants and the grid for each launch.
 * docs/vulkan.md lists the thresholds. */
#include "backend/vulkan/device.h"
#include "backend/vulkan/shaders/workgroups.h"
#include "vulkan_shaders.h"

_Static_assert(sizeof(add_norm_args) <= PUSH_CONSTANT_BYTES && sizeof(deltanet_args) <= PUSH_CONSTANT_BYTES &&
                   sizeof(attention_args) <= PUSH_CONSTANT_BYTES,
               "arguments must fit in the push constants that every device has");
_Static_assert(MAX_TILE_QUERIES == 4 * TEAM_QUERIES, "attention_split has up to four teams");

enum {
    GEMM_MIN_ROWS = 256,           /* from here a dense trellis GEMM has enough workgroups to fill a GPU */
    GEMM_MIN_ROWS_PER_EXPERT = 12, /* from here it pays to decode an expert into workgroup memory */
    PLAIN_GEMM_ROWS = 8,           /* in a row group of plain_matmul, unless the matmul is small */
    SMALL_PLAIN_OUTPUTS = 8192,    /* a plain matmul with up to this many outputs is bound by latency */
};

static const fused_matrix no_matrix;

#define DISPATCH(g, variant, groups, args)                                                                   \
    vulkan_dispatch(vulkan_of(g), variant, groups, args, sizeof *(args))

/* Adds the constants behind the shaders' MATRIX and PREVIOUS. */
static shader_variant with_shapes(shader_variant v, fused_matrix w, fused_matrix previous) {
    uint shapes[] = {w.in_dim,        w.first_out_dim,        w.other_out_dim,        w.kind,
                     previous.in_dim, previous.first_out_dim, previous.other_out_dim, previous.kind};
    memcpy(v.constants + OWN_CONSTANTS, shapes, sizeof shapes);
    return v;
}

/* ---- Matmul ---- */

static uint matmul_group_size(gpu *g, fused_matrix w, uint rows, uint experts, bool force_gemm) {
    (void)g;
    if (matrix_is_trellis(w)) {
        uint min_rows = experts > 1 ? experts * GEMM_MIN_ROWS_PER_EXPERT : GEMM_MIN_ROWS;
        return force_gemm || rows >= min_rows ? GEMM_ROWS : GEMV_ROWS;
    }
    bool large = rows > experts && (size_t)rows * matrix_out_dim(w) > SMALL_PLAIN_OUTPUTS;
    return force_gemm || large ? PLAIN_GEMM_ROWS : 1;
}

/* Blocks of `size` outputs, of which none spans two parts. */
static uint output_blocks(fused_matrix w, uint size) {
    return CEIL_DIV(w.first_out_dim, size) + (matrix_parts(w) - 1) * CEIL_DIV(w.other_out_dim, size);
}

/* The fewer sums a thread has, the more loads it keeps in flight. */
static void plain_matmul(gpu *g, const matmul_args *args, uint rows, uint groups) {
    uint out_dim = matrix_out_dim(args->w);
    bool small = rows == 1 && out_dim <= SMALL_PLAIN_OUTPUTS;
    uint outputs = small ? 1 : 4, runs_in_flight = small ? 8 : rows == 1 ? 2 : 1;
    uint partials = PLAIN_TEAMS * outputs * rows * 33;
    shader_variant v = {&plain_matmul_shader, {32 * PLAIN_TEAMS, outputs, rows, runs_in_flight, partials}};
    DISPATCH(g, with_shapes(v, args->w, no_matrix),
             grid_of(CEIL_DIV(out_dim, PLAIN_TEAMS * outputs), groups, 1), args);
}

static void trellis_gemm(gpu *g, const matmul_args *args, uint groups) {
    shader_variant v = {vulkan_of(g)->use_integer_dot ? &trellis_gemm_dot_shader : &trellis_gemm_shader,
                        {256}};
    DISPATCH(g, with_shapes(v, args->w, no_matrix), grid_of(output_blocks(args->w, GEMM_OUTPUTS), groups, 1),
             args);
}

static void trellis_gemv(gpu *g, const matmul_args *args, uint groups) {
    uint strip_fragments = args->w.in_dim / TILE * 8;
    uint fragments = 4, passes = CEIL_DIV(strip_fragments, fragments * MAX_THREADS);
    uint threads = ROUND_UP(CEIL_DIV(strip_fragments, fragments * passes), 32);
    shader_variant v = {vulkan_of(g)->use_integer_dot ? &trellis_gemv_dot_shader : &trellis_gemv_shader,
                        {threads, fragments}};
    DISPATCH(g, with_shapes(v, args->w, no_matrix), grid_of(output_blocks(args->w, TILE), groups, 1), args);
}

static void matmul(gpu *g, const matmul_args *args, uint group_size, uint groups) {
    if (!matrix_is_trellis(args->w))
        plain_matmul(g, args, group_size, groups);
    else if (group_size == GEMM_ROWS)
        trellis_gemm(g, args, groups);
    else
        trellis_gemv(g, args, groups);
}

/* ---- Shaders that hold a row in a workgroup, through row.glsl ---- */

/* For rows of up to `dim` values, rounded up to a power of two, or to a multiple of the longest rotation. A
 * thread has two quads of them or more. */
static shader_variant row_variant(const shader *s, uint dim) {
    uint quads = 64;
    while (4 * quads < dim) quads += MIN(quads, MAX_ROTATION_DIM / 4);
    uint threads = MIN(quads / 2, MAX_THREADS), exchange_quads = MIN(quads, MAX_ROTATION_DIM / 4);
    return (shader_variant){s, {threads, quads / threads, exchange_quads}};
}

static uint max_part_dim(fused_matrix w) {
    return MAX(w.first_out_dim, w.other_out_dim);
}

static void add_norm(gpu *g, const add_norm_args *args, uint rows, uint hidden, uint top_k) {
    uint dim = MAX(hidden, MAX(max_part_dim(args->previous), args->w.in_dim));
    shader_variant v = row_variant(&add_norm_shader, dim);
    v.constants[3] = hidden;
    v.constants[4] = top_k;
    DISPATCH(g, with_shapes(v, args->w, args->previous), grid_of(input_count(args->w), rows, 1), args);
}

static void unrotate(gpu *g, const unrotate_args *args, uint rows) {
    shader_variant v = row_variant(&unrotate_shader, max_part_dim(args->w));
    DISPATCH(g, with_shapes(v, args->w, no_matrix), grid_of(matrix_parts(args->w), rows, 1), args);
}

static uint swiglu_dim(const swiglu_rotate_args *args) {
    return MAX(max_part_dim(args->previous), args->w.in_dim);
}

static void swiglu_rotate(gpu *g, const swiglu_rotate_args *args, uint rows) {
    shader_variant v = row_variant(&swiglu_rotate_shader, swiglu_dim(args));
    DISPATCH(g, with_shapes(v, args->w, args->previous), grid_of(1, rows, 1), args);
}

static bool fused_gemv(gpu *g, const swiglu_rotate_args *args, uint rows) {
    if (!matrix_is_trellis(args->w) || swiglu_dim(args) > 8 * MAX_THREADS) return false;
    const shader *s =
        vulkan_of(g)->use_integer_dot ? &trellis_gemv_fused_dot_shader : &trellis_gemv_fused_shader;
    shader_variant v = row_variant(s, swiglu_dim(args));
    v.constants[3] = 2 * v.constants[1]; /* a strip has two fragments for each quad of the row */
    DISPATCH(g, with_shapes(v, args->w, args->previous), grid_of(output_blocks(args->w, TILE), rows, 1),
             args);
    return true;
}

static void route(gpu *g, const route_args *args, uint tokens) {
    shader_variant v = row_variant(&route_shader, args->w.in_dim);
    DISPATCH(g, with_shapes(v, args->w, no_matrix), grid_of(input_count(args->w), args->top_k, tokens), args);
}

static void add_layer_norm(gpu *g, const layer_norm_args *args, uint rows) {
    DISPATCH(g, row_variant(&layer_norm_shader, args->hidden), grid_of(rows, 1, 1), args);
}

/* ---- The rest ---- */

static shader_variant with_threads(const shader *s, uint threads) {
    return (shader_variant){s, {threads}};
}

static void sort_by_expert(gpu *g, const sort_by_expert_args *args) {
    DISPATCH(g, with_threads(&sort_by_expert_shader, 256), grid_of(1, 1, 1), args);
}

static void deltanet(gpu *g, const deltanet_args *args, uint spans) {
    DISPATCH(g, with_threads(&deltanet_shader, 256), grid_of(args->value_heads, spans, 1), args);
}

static void add_bias(gpu *g, const add_bias_args *args, uint rows) {
    DISPATCH(g, with_threads(&add_bias_shader, 128), grid_of(rows, 1, 1), args);
}

static void qk_norm_rope(gpu *g, const attention_args *args, uint rows) {
    DISPATCH(g, with_threads(&qk_norm_rope_shader, MAX_HEAD_DIM / 4),
             grid_of(args->kv_heads + args->heads, rows, 1), args);
}

static uint attention_tile_queries(gpu *g, uint queries) {
    (void)g;
    return queries <= MAX_TILE_QUERIES / 2 ? MAX_TILE_QUERIES / 2 : MAX_TILE_QUERIES;
}

static void attention(gpu *g, const attention_args *args, const attention_pass *pass, uint tile_queries) {
    /* Small tiles leave the GPU idle, so they spend registers on more loads in flight. */
    bool small = tile_queries < MAX_TILE_QUERIES;
    uint keys_in_flight = MIN(small ? 16 : 8, hadamard_block((int)args->head_dim / 8));
    uint values_in_flight = small ? 32 : 8, teams = tile_queries / TEAM_QUERIES;
    shader_variant split = {
        &attention_split_shader,
        {teams * PAGE_KEYS, args->head_dim, teams * args->head_dim, keys_in_flight, values_in_flight}};
    uint slices = CEIL_DIV(args->heads / args->kv_heads, tile_queries); /* of a GQA group */
    DISPATCH(g, split, grid_of(pass->max_splits, pass->tiles, args->kv_heads * slices), args);
    gpu_barrier(g);
    DISPATCH(g, with_threads(&attention_merge_shader, 256), grid_of(args->heads, pass->rows, 1), args);
}

static void convolve_blocks(gpu *g, const block_conv_args *args, uint spans, uint span_rows) {
    DISPATCH(g, with_threads(&block_conv_shader, 256), grid_of(CEIL_DIV(args->hidden, 256), span_rows, spans),
             args);
}

static void sample(gpu *g, const sample_args *args, uint outputs) {
    uint chunks = CEIL_DIV(args->vocab, CHUNK_TOKENS);
    DISPATCH(g, with_threads(&sample_chunks_shader, CHUNK_TOKENS), grid_of(chunks, outputs, 1), args);
    gpu_barrier(g);
    DISPATCH(g, with_threads(&sample_shader, CHUNK_TOKENS), grid_of(outputs, 1, 1), args);
}

static void gelu(gpu *g, const gelu_args *args, uint rows) {
    DISPATCH(g, with_threads(&gelu_shader, 128), grid_of(rows, 1, 1), args);
}

const gpu_kernels vulkan_kernels = {
    .matmul_group_size = matmul_group_size,
    .matmul = matmul,
    .add_norm = add_norm,
    .unrotate = unrotate,
    .swiglu_rotate = swiglu_rotate,
    .fused_gemv = fused_gemv,
    .route = route,
    .sort_by_expert = sort_by_expert,
    .deltanet = deltanet,
    .add_bias = add_bias,
    .qk_norm_rope = qk_norm_rope,
    .attention_tile_queries = attention_tile_queries,
    .attention = attention,
    .block_conv = convolve_blocks,
    .sample = sample,
    .layer_norm = add_layer_norm,
    .gelu = gelu,
};
