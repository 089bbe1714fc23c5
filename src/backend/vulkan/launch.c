/* Vulkan's gpu_kernels: chooses the shader, the specialization constants and the grid for each launch.
 * No choice changes a bit of a row's results, but that of attends_cooperatively, which holds for a whole
 * model. */
#include "backend/vulkan/device.h"
#include "vulkan_shaders.h"

_Static_assert(sizeof(add_norm_args) <= PUSH_CONSTANT_BYTES &&
                   sizeof(norm_gemv_args) <= PUSH_CONSTANT_BYTES &&
                   sizeof(deltanet_args) + sizeof(gpu_ptr) <= PUSH_CONSTANT_BYTES &&
                   sizeof(attention_args) <= PUSH_CONSTANT_BYTES,
               "arguments must fit in the push constants that every device has");
_Static_assert(MAX_TILE_QUERIES * 8 == COOPERATIVE_THREADS,
               "cooperative_attention gives a query eight threads");

enum {
    GEMM_MIN_ROWS = 256,           /* from here a dense trellis GEMM has enough workgroups to fill a GPU */
    GEMM_MIN_ROWS_PER_EXPERT = 12, /* from here it pays to decode an expert into workgroup memory */
    COOPERATIVE_MIN_OUTPUTS = 1 << 18, /* of all rows; those two again, with cooperative matrices */
    COOPERATIVE_MIN_ROWS_PER_EXPERT = 6,
    PLAIN_GEMM_ROWS = 8,        /* in a row group of plain_matmul, unless the matmul is small */
    SMALL_PLAIN_OUTPUTS = 8192, /* a plain matmul with up to this many outputs is bound by latency */
    MANY_ROWS = 256,            /* from here rows fill a GPU, so no two workgroups share one */
    FUSED_WORKGROUPS = 128,     /* of a fused GEMV: enough for a large GPU, and each makes the input again */
    SOFTWARE_WORKGROUPS = 2,    /* the same on a software renderer */
    MAX_FUSED_SIDE = 520,       /* outputs: a router's, with the shared expert's gate */
    MAX_FOLDED_BLOCK = 8192,    /* of a Hadamard transform in unrotate_deltanet */
    LONG_PASS_SPLITS = 128,     /* beyond it, an unsplit pass of attention may outlast dozens of dispatches */
    MIN_SCAN_ROWS = 17,         /* from here deltanet_scan gains more than two more barriers cost */
};

static const fused_matrix no_matrix;

#define DISPATCH(g, variant, groups, args)                                                                   \
    vulkan_dispatch(vulkan_of(g), variant, groups, args, sizeof *(args))

#define TRELLIS_SHADER(g, name)                                                                              \
    (vulkan_of(g)->use_integer_dot ? &trellis_##name##_dot_shader : &trellis_##name##_shader)

/* Adds the constants behind the shaders' MATRIX and PREVIOUS. */
static shader_variant with_shapes(shader_variant v, fused_matrix w, fused_matrix previous) {
    uint shapes[] = {w.in_dim,        w.first_out_dim,        w.other_out_dim,        w.kind,
                     previous.in_dim, previous.first_out_dim, previous.other_out_dim, previous.kind};
    memcpy(v.constants + OWN_CONSTANTS, shapes, sizeof shapes);
    return v;
}

static shader_variant with_options(shader_variant v, uint options) {
    v.constants[OPTIONS_CONSTANT] = options;
    return v;
}

static shader_variant for_matmul(shader_variant v, const matmul_args *args) {
    return with_options(with_shapes(v, args->w, no_matrix),
                        (args->groups ? HAS_GROUPS : 0) | (args->sorted_rows ? HAS_SORTED_ROWS : 0));
}

static shader_variant for_swiglu(shader_variant v, const swiglu_rotate_args *args) {
    return with_options(with_shapes(v, args->w, args->previous),
                        (args->routes ? HAS_ROUTES : 0) | (args->gate_logits ? HAS_GATE_LOGITS : 0));
}

static shader_variant cooperative_variant(const shader *s, matrix_shape shape) {
    return (shader_variant){s, {COOPERATIVE_THREADS, shape.m, shape.n, shape.k}};
}

/* ---- Matmul ---- */

static bool gemm_pays(const vulkan *vk, fused_matrix w, uint rows, uint experts) {
    if (!vk->use_matrices) return rows >= (experts > 1 ? experts * GEMM_MIN_ROWS_PER_EXPERT : GEMM_MIN_ROWS);
    if (experts > 1) return rows >= experts * COOPERATIVE_MIN_ROWS_PER_EXPERT;
    return rows >= GEMM_MIN_ROWS ||
           (rows > GEMV_ROWS && (size_t)rows * matrix_out_dim(w) >= COOPERATIVE_MIN_OUTPUTS);
}

static uint matmul_group_size(gpu *g, fused_matrix w, uint rows, uint experts, bool force_gemm) {
    const vulkan *vk = vulkan_of(g);
    if (matrix_is_trellis(w)) {
        if (!force_gemm && !gemm_pays(vk, w, rows, experts)) return GEMV_ROWS;
        return vk->use_matrices && matrix_format_id(w) == FORMAT_SPINE ? COOPERATIVE_ROWS : GEMM_ROWS;
    }
    bool large = rows > experts && (size_t)rows * matrix_out_dim(w) > SMALL_PLAIN_OUTPUTS;
    return force_gemm || large ? PLAIN_GEMM_ROWS : 1;
}

/* The fewer sums a thread has, the more loads it keeps in flight. */
static void plain_matmul(gpu *g, const matmul_args *args, uint rows, uint groups) {
    uint out_dim = matrix_out_dim(args->w);
    bool small = rows == 1 && out_dim <= SMALL_PLAIN_OUTPUTS;
    uint outputs = small ? 1 : 4, runs_in_flight = small ? 8 : rows == 1 ? 2 : 1;
    uint partials = PLAIN_TEAMS * outputs * rows * 33;
    shader_variant v = {&plain_matmul_shader, {32 * PLAIN_TEAMS, outputs, rows, runs_in_flight, partials}};
    DISPATCH(g, for_matmul(v, args), grid_of(CEIL_DIV(out_dim, PLAIN_TEAMS * outputs), groups, 1), args);
}

static void trellis_gemm(gpu *g, const matmul_args *args, uint groups) {
    const vulkan *vk = vulkan_of(g);
    shader_variant v = {TRELLIS_SHADER(g, gemm), {256}};
    if (vk->use_matrices) v = cooperative_variant(&cooperative_gemm_shader, vk->integer_shape);
    DISPATCH(g, for_matmul(v, args), grid_of(output_blocks(args->w, GEMM_OUTPUTS), groups, 1), args);
}

static void trellis_gemv(gpu *g, const matmul_args *args, uint groups) {
    uint strip_fragments = args->w.in_dim / TILE * 8;
    uint fragments = 4, passes = CEIL_DIV(strip_fragments, fragments * MAX_THREADS);
    uint threads = ROUND_UP(CEIL_DIV(strip_fragments, fragments * passes), 32);
    shader_variant v = {TRELLIS_SHADER(g, gemv), {threads, fragments}};
    DISPATCH(g, for_matmul(v, args), grid_of(output_blocks(args->w, TILE), groups, 1), args);
}

static void matmul(gpu *g, const matmul_args *args, uint group_size, uint groups) {
    if (!matrix_is_trellis(args->w))
        plain_matmul(g, args, group_size, groups);
    else if (group_size > GEMV_ROWS)
        trellis_gemm(g, args, groups);
    else
        trellis_gemv(g, args, groups);
}

/* ---- Shaders that hold a row in a workgroup, through row.glsl ---- */

/* Of a row of `dim` values, rounded up to a power of two, or to a multiple of the longest rotation. */
static uint row_quads(uint dim) {
    uint quads = 64;
    while (4 * quads < dim) quads += MIN(quads, MAX_ROTATION_DIM / 4);
    return quads;
}

static shader_variant spread_row(const shader *s, uint quads, uint threads) {
    return (shader_variant){s, {threads, quads / threads, MIN(quads, MAX_ROTATION_DIM / 4)}};
}

/* A row finishes soonest on the most threads. A sum over it has the same bits only in this shape. */
static shader_variant row_variant(const shader *s, uint dim) {
    return spread_row(s, row_quads(dim), MIN(row_quads(dim), MAX_THREADS));
}

/* For shaders without such sums. Many rows finish soonest on fewer threads, which exchange less. */
static shader_variant rows_variant(const shader *s, uint dim, uint rows) {
    if (rows < MANY_ROWS) return row_variant(s, dim);
    return spread_row(s, row_quads(dim), MIN(MAX(row_quads(dim) / 4, 32), MAX_THREADS));
}

static shader_variant for_add_norm(shader_variant v, const add_norm_args *args, uint hidden, uint top_k) {
    v.constants[3] = hidden;
    v.constants[4] = top_k;
    return with_options(with_shapes(v, args->w, args->previous), args->gather ? HAS_GATHER : 0);
}

static void add_norm(gpu *g, const add_norm_args *args, uint rows, uint hidden, uint top_k) {
    shader_variant v =
        for_add_norm(row_variant(&add_norm_shader, add_norm_dim(args, hidden)), args, hidden, top_k);
    DISPATCH(g, v, grid_of(rows >= MANY_ROWS ? 1 : input_count(args->w), rows, 1), args);
}

static void unrotate(gpu *g, const unrotate_args *args, uint rows) {
    shader_variant v = with_options(rows_variant(&unrotate_shader, max_part_dim(args->w), rows),
                                    args->routes ? HAS_ROUTES : 0);
    DISPATCH(g, with_shapes(v, args->w, no_matrix), grid_of(matrix_parts(args->w), rows, 1), args);
}

static void swiglu_rotate(gpu *g, const swiglu_rotate_args *args, uint rows) {
    shader_variant v = rows_variant(&swiglu_rotate_shader, swiglu_dim(args), rows);
    DISPATCH(g, for_swiglu(v, args), grid_of(1, rows, 1), args);
}

static shader_variant for_route(shader_variant v, const route_args *args) {
    v.constants[3] = args->experts;
    v.constants[4] = args->top_k;
    return with_shapes(v, args->w, no_matrix);
}

static void route(gpu *g, const route_args *args, uint tokens) {
    shader_variant v = for_route(rows_variant(&route_shader, args->w.in_dim, tokens), args);
    DISPATCH(g, v,
             tokens >= MANY_ROWS ? grid_of(1, 1, tokens) : grid_of(input_count(args->w), args->top_k, tokens),
             args);
}

static void add_layer_norm(gpu *g, const layer_norm_args *args, uint rows) {
    DISPATCH(g, row_variant(&layer_norm_shader, args->hidden), grid_of(rows, 1, 1), args);
}

/* ---- GEMVs that make their own input, through fused_gemv.glsl ---- */

/* In each workgroup. A strip's team has at least 16 threads. */
static uint fused_strips(gpu *g, fused_matrix w, uint rows, uint threads) {
    bool software = vulkan_of(g)->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    uint strips = software ? CEIL_DIV(output_blocks(w, TILE), SOFTWARE_WORKGROUPS)
                           : CEIL_DIV(output_blocks(w, TILE) * rows, FUSED_WORKGROUPS);
    return MAX(MIN(strips, MIN(MAX_STRIPS, threads / TILE)), 1);
}

/* For shaders without a sum over the row: more threads than it needs, if the strips can use them. */
static shader_variant fused_variant(gpu *g, const shader *s, fused_matrix w, uint dim, uint rows) {
    uint quads = row_quads(dim), strips = fused_strips(g, w, rows, MAX_THREADS);
    while (quads < MAX_THREADS && quads < MAX(TILE, w.in_dim / 2) * strips) quads *= 2;
    shader_variant v = row_variant(s, 4 * quads);
    v.constants[5] = strips;
    return v;
}

static uint fused_blocks(const shader_variant *v, fused_matrix w) {
    return output_blocks(w, TILE * v->constants[5]);
}

static void fused_gemv(gpu *g, const swiglu_rotate_args *args, uint rows) {
    shader_variant v = fused_variant(g, TRELLIS_SHADER(g, swiglu_gemv), args->w, swiglu_dim(args), rows);
    DISPATCH(g, for_swiglu(v, args), grid_of(fused_blocks(&v, args->w), rows, 1), args);
}

static void fused_experts(gpu *g, const route_args *routing, const matmul_args *gate_up,
                          const swiglu_rotate_args *down, const swiglu_rotate_args *shared, uint tokens) {
    route_args args = *routing;
    args.codebook = gate_up->codebook;
    args.outputs = gate_up->outputs;
    shader_variant v =
        fused_variant(g, TRELLIS_SHADER(g, route_gemv), args.w, args.w.in_dim, tokens * args.top_k);
    DISPATCH(g, for_route(v, &args), grid_of(fused_blocks(&v, args.w), args.top_k, tokens), &args);
    if (shared->w.data) fused_gemv(g, shared, tokens);
    gpu_barrier(g);
    fused_gemv(g, down, tokens * args.top_k);
}

static bool fused_in_proj(gpu *g, const add_norm_args *norm, uint hidden, uint top_k, const matmul_args *in,
                          const matmul_args *side) {
    uint dim = add_norm_dim(norm, hidden), side_out_dim = matrix_out_dim(side->w);
    if ((in->w.data && !matrix_is_trellis(in->w)) || dim > g->caps.max_fused_dim ||
        side_out_dim > MAX_FUSED_SIDE)
        return false;
    shader_variant v = row_variant(TRELLIS_SHADER(g, norm_gemv), dim);
    const uint threads = v.constants[0];
    v.constants[5] = fused_strips(g, in->w, in->rows, threads);
    v.constants[6] = CEIL_DIV(hidden, 8 * 32);
    v.constants[7] = side->w.kind;
    norm_gemv_args args = {.previous = {norm->previous.data},
                           .w = {in->w.data},
                           .pending = norm->pending,
                           .pending_routed = norm->pending_routed,
                           .residual = norm->residual,
                           .sum = norm->sum,
                           .norm = norm->norm,
                           .normed = norm->normed,
                           .codebook = in->codebook,
                           .outputs = in->outputs,
                           .side = side->w.data,
                           .side_outputs = side->outputs,
                           .side_out_dim = side_out_dim,
                           .routed_stride = norm->routed_stride,
                           .sum_stride = norm->sum_stride,
                           .residual_scale = norm->residual_scale,
                           .epsilon = norm->epsilon};
    uint blocks = fused_blocks(&v, in->w) + CEIL_DIV(side_out_dim, threads / 32);
    DISPATCH(g, for_add_norm(v, norm, hidden, top_k), grid_of(blocks, in->rows, 1), &args);
    return true;
}

/* ---- The rest ---- */

static shader_variant with_threads(const shader *s, uint threads) {
    return (shader_variant){s, {threads}};
}

static void sort_by_expert(gpu *g, const sort_by_expert_args *args) {
    DISPATCH(g, with_threads(&sort_by_expert_shader, MAX_THREADS), grid_of(1, 1, 1), args);
}

static shader_variant deltanet_variant(const shader *s, uint threads, const deltanet_args *args) {
    return (shader_variant){s, {threads, args->value_heads / args->key_heads}};
}

static void deltanet(gpu *g, const deltanet_args *args, uint spans, uint span_rows) {
    const uint heads = args->value_heads, threads = DELTA_TOKENS * DELTA_DIM / 4;
    if (span_rows < MIN_SCAN_ROWS || !args->mixer_out) {
        DISPATCH(g, deltanet_variant(&deltanet_shader, threads, args), grid_of(heads, spans, 1), args);
        return;
    }
    grid runs = grid_of(heads, spans, CEIL_DIV(span_rows, DELTA_TOKENS));
    DISPATCH(g, deltanet_variant(&deltanet_prepare_shader, threads, args), runs, args);
    gpu_barrier(g);
    DISPATCH(g, deltanet_variant(&deltanet_scan_shader, 4 * SCAN_COLUMNS, args),
             grid_of(heads, spans, DELTA_DIM / SCAN_COLUMNS), args);
    gpu_barrier(g);
    DISPATCH(g, deltanet_variant(&deltanet_gate_shader, threads, args), runs, args);
}

static bool can_fold(uint dim) {
    return hadamard_block((int)dim) <= MAX_FOLDED_BLOCK;
}

static bool fused_deltanet(gpu *g, fused_matrix in, const deltanet_args *args, uint spans) {
    if (!matrix_is_trellis(in) || !can_fold(in.first_out_dim) || !can_fold(in.other_out_dim)) return false;
    struct {
        deltanet_args args;
        gpu_ptr in_proj;
    } both = {*args, in.data};
    DISPATCH(g, with_shapes(deltanet_variant(&unrotate_deltanet_shader, MAX_THREADS, args), in, no_matrix),
             grid_of(args->value_heads, spans, 1), &both);
    return true;
}

static void add_bias(gpu *g, const add_bias_args *args, uint rows) {
    DISPATCH(g, with_threads(&add_bias_shader, 128), grid_of(rows, 1, 1), args);
}

/* This also decides the layout of the pages. */
static bool attends_cooperatively(gpu *g, uint head_dim) {
    return vulkan_of(g)->use_matrices && head_dim % 16 == 0;
}

static void qk_norm_rope(gpu *g, const attention_args *args, uint rows) {
    const shader *s =
        attends_cooperatively(g, args->head_dim) ? &cooperative_qk_norm_rope_shader : &qk_norm_rope_shader;
    DISPATCH(g, with_threads(s, MAX_HEAD_DIM / 4), grid_of(args->kv_heads + args->heads, rows, 1), args);
}

static uint attention_tile_queries(gpu *g, uint head_dim, uint queries) {
    if (attends_cooperatively(g, head_dim))
        return queries <= MAX_TILE_QUERIES / 2 ? MAX_TILE_QUERIES / 2 : vulkan_of(g)->large_tile_queries;
    return queries <= 2 * TEAM_QUERIES ? 2 * TEAM_QUERIES : 4 * TEAM_QUERIES;
}

static shader_variant attention_variant(gpu *g, uint head_dim, uint gqa_group, uint tile_queries) {
    if (attends_cooperatively(g, head_dim)) {
        shader_variant v = cooperative_variant(&cooperative_attention_shader, vulkan_of(g)->half_shape);
        v.constants[4] = head_dim;
        v.constants[5] = tile_queries;
        v.constants[6] = gqa_group;
        return v;
    }
    /* Small tiles leave the GPU idle, so they spend registers on more loads in flight. */
    uint teams = tile_queries / TEAM_QUERIES;
    uint keys_in_flight = MIN(teams < 4 ? 16 : 8, hadamard_block((int)head_dim / 8)),
         values_in_flight = teams < 4 ? 32 : 8;
    return (shader_variant){
        &attention_shader, {teams * PAGE_KEYS, head_dim, teams * head_dim, keys_in_flight, values_in_flight}};
}

static void attention(gpu *g, const attention_args *args, const attention_pass *pass, uint tile_queries) {
    uint gqa_group = args->heads / args->kv_heads, slices = CEIL_DIV(gqa_group, tile_queries);
    shader_variant v = with_options(attention_variant(g, args->head_dim, gqa_group, tile_queries),
                                    pass->partials ? HAS_PARTIALS : 0);
    DISPATCH(g, v, grid_of(pass->partials ? pass->max_splits : 1, pass->tiles, args->kv_heads * slices),
             args);
    if (pass->partials == 0) {
        if (pass->max_splits > LONG_PASS_SPLITS) vulkan_submit_soon(vulkan_of(g));
        return;
    }
    gpu_barrier(g);
    shader_variant merge = {&attention_merge_shader, {MERGE_THREADS, pass->max_splits <= 8 ? 8 : 32}};
    DISPATCH(g, merge, grid_of(CEIL_DIV(args->head_dim, MERGE_THREADS), args->heads, pass->rows), args);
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
    .fused_in_proj = fused_in_proj,
    .fused_experts = fused_experts,
    .fused_deltanet = fused_deltanet,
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
