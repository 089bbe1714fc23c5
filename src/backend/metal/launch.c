/* Metal's gpu_kernels: chooses the kernel, the threadgroups and the grid for each launch. docs/metal.md lists
 * the thresholds. */
#include "backend/metal/device.h"

enum {
    GEMM_MIN_ROWS = 3,            /* from here a dense GEMM takes fewer operations than a GEMV for each row */
    GEMM_MIN_ROWS_PER_EXPERT = 4, /* likewise, in the experts' code */
    GEMM_MIN_THREADGROUPS = 256,  /* with fewer, simdgroups share out a strip's columns */
    MAX_THIN_OUTPUTS = 520,       /* a router's, with the shared expert's gate */
    THIN_GEMV_MAX_ROWS = 16, /* up to here a thin matmul is bound by latency, so each sum gets a simdgroup */
    SMALL_IN_PROJ_WEIGHTS = 1
        << 22, /* up to here a GEMV is bound by latency, and always takes on its add_norm */
};

#define DISPATCH(g, kernel, args, ...)                                                                       \
    metal_dispatch(metal_of(g), kernel, (dispatch_shape){__VA_ARGS__}, args, sizeof *(args))

/* Blocks of `size` outputs, of which none spans two parts. */
static uint output_blocks(fused_matrix w, uint size) {
    if (matrix_parts(w) == 0) return 0;
    return CEIL_DIV(w.first_out_dim, size) + (matrix_parts(w) - 1) * CEIL_DIV(w.other_out_dim, size);
}

/* ---- Kernels that hold a row of up to `dim` values in a threadgroup ---- */

static uint row_memory(uint dim) {
    return MAX(MIN(dim, MAX_ROTATION) * (uint)sizeof(float), MIN_ROW_MEMORY);
}

static uint row_simdgroups(uint dim) {
    return MIN(CEIL_DIV(dim, 4 * LANES), ROW_THREADS / LANES);
}

#define DISPATCH_ROWS(g, name, dim, args, ...)                                                               \
    DISPATCH(g, (dim) <= NARROW_ROW ? KERNEL_##name : KERNEL_##name##_wide, args, .grid = {__VA_ARGS__},     \
             .simdgroups = row_simdgroups(dim), .memory_bytes = row_memory(dim))

static void add_norm(gpu *g, const add_norm_args *args, uint rows, uint hidden, uint top_k) {
    add_norm_launch launch = {.args = *args, .hidden = hidden, .top_k = top_k};
    DISPATCH_ROWS(g, add_norm, add_norm_dim(args, hidden), &launch, input_count(args->w), rows);
}

static void unrotate(gpu *g, const unrotate_args *args, uint rows) {
    DISPATCH_ROWS(g, unrotate, max_part_dim(args->w), args, matrix_parts(args->w), rows);
}

static void swiglu_rotate(gpu *g, const swiglu_rotate_args *args, uint rows) {
    const uint dim = swiglu_dim(args);
    if (dim <= WIDE_ROW)
        DISPATCH_ROWS(g, swiglu_rotate, dim, args, rows);
    else
        DISPATCH(g, KERNEL_swiglu_rotate_widest, args, .grid = {rows}, .simdgroups = row_simdgroups(dim),
                 .memory_bytes = row_memory(dim));
}

static void add_layer_norm(gpu *g, const layer_norm_args *args, uint rows) {
    DISPATCH_ROWS(g, layer_norm, args->hidden, args, rows);
}

static void route(gpu *g, const route_args *args, uint tokens) {
    DISPATCH(g, KERNEL_route, args, .grid = {input_count(args->w), args->top_k, tokens},
             .simdgroups = row_simdgroups(args->w.in_dim), .memory_bytes = row_memory(args->w.in_dim));
}

/* ---- GEMV ---- */

/* For a kernel that first holds a row of `dim` values, which may be 0. */
static gemv_shape shape_for(gpu *g, gemv_role role, uint dim) {
    gemv_shape shape = metal_of(g)->shapes[role];
    while (shape.simdgroups * LANES * 8 < dim) shape.simdgroups *= 2;
    return shape;
}

static trellis_job job_of(matmul_args args, uint strips) {
    return (trellis_job){
        .args = args, .strip_bits = __builtin_ctz(strips), .blocks = output_blocks(args.w, TILE * strips)};
}

/* A strip gets no more simdgroups than it has work for. */
static trellis_job gemv_job(matmul_args args, gemv_shape shape) {
    uint iterations = MAX(CEIL_DIV(args.w.in_dim, 8 * TILE), 1);
    while (shape.simdgroups / shape.strips > iterations) shape.strips *= 2;
    return job_of(args, shape.strips);
}

/* `side` may be absent, and so may the launch's own matrix. */
static uint gemv_blocks(const gemv_launch *launch, gemv_shape shape) {
    return launch->job.blocks + CEIL_DIV(matrix_out_dim(launch->side.w), shape.simdgroups);
}

static void gemv(gpu *g, gemv_role role, const matmul_args *args, const matmul_args *side, uint groups) {
    gemv_shape shape = shape_for(g, role, 0);
    gemv_launch launch = {.job = gemv_job(*args, shape), .side = *side};
    DISPATCH(g, KERNEL_gemv, &launch, .grid = {gemv_blocks(&launch, shape), groups},
             .simdgroups = shape.simdgroups,
             .memory_bytes = GEMV_MEMORY + MIN(args->w.in_dim, GEMV_COLUMNS) * sizeof(f16));
}

static bool is_thin(fused_matrix w) {
    return matrix_format_id(w) < FORMAT_INT5 && matrix_out_dim(w) <= MAX_THIN_OUTPUTS;
}

static bool fused_in_proj(gpu *g, const add_norm_args *norm, uint hidden, uint top_k, const matmul_args *in,
                          const matmul_args *side) {
    if ((in->w.data && !matrix_is_trellis(in->w)) || !is_thin(side->w)) return false;
    bool small = (size_t)in->w.in_dim * matrix_out_dim(in->w) <= SMALL_IN_PROJ_WEIGHTS;
    gemv_role role = small ? GEMV_SMALL_IN_PROJ : GEMV_IN_PROJ;
    uint dim = add_norm_dim(norm, hidden);
    if (dim > NARROW_ROW || !(small || metal_of(g)->shapes[role].fuses_norm)) {
        add_norm(g, norm, in->rows, hidden, top_k);
        gpu_barrier(g);
        gemv(g, role, in, side, in->rows);
        return true;
    }
    gemv_shape shape = shape_for(g, role, dim);
    norm_gemv_launch launch = {.norm = {.args = *norm, .hidden = hidden, .top_k = top_k},
                               .gemv = {.job = gemv_job(*in, shape), .side = *side}};
    DISPATCH(g, KERNEL_norm_gemv, &launch, .grid = {gemv_blocks(&launch.gemv, shape), in->rows},
             .simdgroups = shape.simdgroups, .memory_bytes = GEMV_MEMORY + row_memory(dim));
    return true;
}

/* The second of `sources` may be absent, with no rows. */
static void swiglu_gemv(gpu *g, gemv_role role, const swiglu_rotate_args sources[2], const uint rows[2]) {
    uint dim = MAX(swiglu_dim(&sources[0]), swiglu_dim(&sources[1]));
    gemv_shape shape = shape_for(g, role, dim);
    swiglu_gemv_launch launch;
    for (int i = 0; i < 2; i++) {
        const swiglu_rotate_args *s = &sources[i];
        launch.sources[i] = *s;
        launch.jobs[i] = gemv_job(
            (matmul_args){.w = s->w, .outputs = s->outputs, .codebook = s->codebook, .rows = rows[i]}, shape);
    }
    DISPATCH(g, KERNEL_swiglu_gemv, &launch,
             .grid = {MAX(launch.jobs[0].blocks, launch.jobs[1].blocks), rows[0] + rows[1]},
             .simdgroups = shape.simdgroups, .memory_bytes = GEMV_MEMORY + row_memory(dim));
}

static void fused_gemv(gpu *g, const swiglu_rotate_args *args, uint rows) {
    swiglu_gemv(g, GEMV_OUT_PROJ, (swiglu_rotate_args[2]){*args}, (uint[2]){rows});
}

static void fused_experts(gpu *g, const route_args *routing, const matmul_args *gate_up,
                          const swiglu_rotate_args *down, const swiglu_rotate_args *shared, uint tokens) {
    gemv_shape shape = shape_for(g, GEMV_EXPERTS_GATE_UP, gate_up->w.in_dim);
    route_gemv_launch launch = {.route = *routing, .job = gemv_job(*gate_up, shape)};
    DISPATCH(g, KERNEL_route_gemv, &launch, .grid = {launch.job.blocks, routing->top_k, tokens},
             .simdgroups = shape.simdgroups, .memory_bytes = GEMV_MEMORY + row_memory(gate_up->w.in_dim));
    gpu_barrier(g);
    swiglu_gemv(g, GEMV_EXPERTS_DOWN, (swiglu_rotate_args[2]){*down, *shared},
                (uint[2]){tokens * routing->top_k, shared->w.data ? tokens : 0});
}

/* ---- Matmul ---- */

static uint matmul_group_size(gpu *g, fused_matrix w, uint rows, uint experts, bool force_gemm) {
    (void)g;
    if (matrix_is_trellis(w)) {
        uint min_rows = experts > 1 ? experts * GEMM_MIN_ROWS_PER_EXPERT : GEMM_MIN_ROWS;
        return force_gemm || rows >= min_rows ? GEMM_ROWS : 1;
    }
    if (is_thin(w)) return force_gemm || experts > 1 || rows > THIN_GEMV_MAX_ROWS ? THIN_ROWS : 1;
    if (matrix_format_id(w) == FORMAT_INT5) return force_gemm || rows > 4 ? 8 : rows > 1 ? 4 : 1;
    return force_gemm || rows > 8 * experts ? 32 : 8;
}

static void trellis_gemm(gpu *g, const matmul_args *args, uint groups) {
    uint strips = GEMM_SIMDGROUPS, min_strips = GEMM_SIMDGROUPS / (GEMM_COLUMNS / (4 * TILE));
    while (strips > min_strips && output_blocks(args->w, TILE * strips) * groups < GEMM_MIN_THREADGROUPS)
        strips /= 2;
    trellis_job job = job_of(*args, strips);
    DISPATCH(g, matrix_format_id(args->w) == FORMAT_EXPERT ? KERNEL_expert_gemm : KERNEL_spine_gemm, &job,
             .grid = {job.blocks, groups}, .simdgroups = GEMM_SIMDGROUPS, .memory_bytes = GEMM_MEMORY);
}

static void plain_gemm(gpu *g, const matmul_args *args, uint rows, uint groups) {
    static const metal_kernel kernels[2][2] = {{KERNEL_float_gemm_8, KERNEL_float_gemm_32},
                                               {KERNEL_quantized_gemm_8, KERNEL_quantized_gemm_32}};
    DISPATCH(g, kernels[matrix_quantized_bits(args->w) != 0][rows == 32], args,
             .grid = {output_blocks(args->w, PLAIN_OUTPUTS), groups}, .simdgroups = PLAIN_SIMDGROUPS,
             .memory_bytes = sizeof(float) * PLAIN_SIMDGROUPS * rows * PLAIN_OUTPUTS);
}

static void int5_gemv(gpu *g, const matmul_args *args, uint rows, uint groups) {
    static const metal_kernel kernels[] = {
        [1] = KERNEL_int5_gemv_1, [4] = KERNEL_int5_gemv_4, [8] = KERNEL_int5_gemv_8};
    DISPATCH(g, kernels[rows], args, .grid = {output_blocks(args->w, INT5_SIMDGROUPS * INT5_OUTPUTS), groups},
             .simdgroups = INT5_SIMDGROUPS, .memory_bytes = sizeof(float) * rows * INT5_COLUMNS);
}

static void matmul(gpu *g, const matmul_args *args, uint group_size, uint groups) {
    if (is_thin(args->w) && group_size == 1)
        gemv(g, GEMV_SMALL_IN_PROJ, &(matmul_args){0}, args, groups);
    else if (is_thin(args->w))
        DISPATCH(g, KERNEL_thin_matmul, args,
                 .grid = {output_blocks(args->w, PLAIN_SIMDGROUPS * THIN_OUTPUTS), groups},
                 .simdgroups = PLAIN_SIMDGROUPS);
    else if (matrix_format_id(args->w) == FORMAT_INT5)
        int5_gemv(g, args, group_size, groups);
    else if (!matrix_is_trellis(args->w))
        plain_gemm(g, args, group_size, groups);
    else if (group_size == GEMM_ROWS)
        trellis_gemm(g, args, groups);
    else
        gemv(g, args->groups ? GEMV_EXPERTS_GATE_UP : GEMV_IN_PROJ, args, &(matmul_args){0}, groups);
}

/* ---- The rest ---- */

static void sort_by_expert(gpu *g, const sort_by_expert_args *args) {
    DISPATCH(g, KERNEL_sort_by_expert, args, .simdgroups = CEIL_DIV(args->experts, LANES),
             .memory_bytes = SORT_MEMORY);
}

static void deltanet(gpu *g, const deltanet_args *args, uint spans, uint span_rows) {
    (void)span_rows;
    DISPATCH(g, KERNEL_deltanet, args, .grid = {args->value_heads, spans},
             .simdgroups = DELTA_THREADS / LANES, .memory_bytes = DELTA_MEMORY);
}

/* Four simdgroups share out the vectors of a Hadamard block. */
static bool fused_deltanet(gpu *g, fused_matrix in, const deltanet_args *args, uint spans) {
    if (!matrix_is_trellis(in) || (in.first_out_dim | in.other_out_dim) % (4 * DELTA_DIM) != 0) return false;
    unrotate_deltanet_launch launch = {.args = *args, .w = in};
    DISPATCH(g, KERNEL_unrotate_deltanet, &launch, .grid = {args->value_heads, spans},
             .simdgroups = DELTA_THREADS / LANES, .memory_bytes = DELTA_MEMORY);
    return true;
}

static void add_bias(gpu *g, const add_bias_args *args, uint rows) {
    DISPATCH(g, KERNEL_add_bias, args, .grid = {rows}, .simdgroups = 8);
}

static void qk_norm_rope(gpu *g, const attention_args *args, uint rows) {
    DISPATCH(g, KERNEL_qk_norm_rope, args,
             .grid = {CEIL_DIV(args->kv_heads + args->heads, ROPE_SIMDGROUPS), rows},
             .simdgroups = ROPE_SIMDGROUPS);
}

static uint attention_tile_queries(gpu *g, uint head_dim, uint queries) {
    (void)g;
    (void)head_dim;
    return queries <= 8 ? 8 : 16;
}

static void attention(gpu *g, const attention_args *args, const attention_pass *pass, uint tile_queries) {
    uint slices = CEIL_DIV(args->heads / args->kv_heads, tile_queries); /* of a GQA group */
    DISPATCH(g, tile_queries == 8 ? KERNEL_attention_8 : KERNEL_attention_16, args,
             .grid = {pass->max_splits, pass->tiles, args->kv_heads * slices},
             .simdgroups = ATTENTION_SIMDGROUPS,
             .memory_bytes = attention_memory(tile_queries, args->head_dim));
    gpu_barrier(g);
    DISPATCH(g, KERNEL_attention_merge, args, .grid = {args->heads, pass->rows},
             .simdgroups = MERGE_SIMDGROUPS, .memory_bytes = MERGE_MEMORY);
}

static void convolve_blocks(gpu *g, const block_conv_args *args, uint spans, uint span_rows) {
    DISPATCH(g, KERNEL_convolve_blocks, args, .grid = {CEIL_DIV(args->hidden, 8 * LANES), span_rows, spans},
             .simdgroups = 8);
}

static void sample(gpu *g, const sample_args *args, uint outputs) {
    uint simdgroups = SAMPLE_THREADS / LANES;
    DISPATCH(g, KERNEL_sample_chunks, args,
             .grid = {CEIL_DIV(args->vocab, simdgroups * CHUNK_TOKENS), outputs}, .simdgroups = simdgroups,
             .memory_bytes = SAMPLE_MEMORY);
    gpu_barrier(g);
    DISPATCH(g, KERNEL_sample_draw, args, .grid = {outputs}, .simdgroups = simdgroups,
             .memory_bytes = SAMPLE_MEMORY);
}

static void gelu(gpu *g, const gelu_args *args, uint rows) {
    DISPATCH(g, KERNEL_gelu, args, .grid = {rows}, .simdgroups = 8);
}

const gpu_kernels metal_kernels = {
    .matmul_group_size = matmul_group_size,
    .matmul = matmul,
    .add_norm = add_norm,
    .unrotate = unrotate,
    .swiglu_rotate = swiglu_rotate,
    .fused_gemv = fused_gemv,
    .fused_in_proj = fused_in_proj,
    .fused_experts = fused_experts,
    .route = route,
    .sort_by_expert = sort_by_expert,
    .deltanet = deltanet,
    .fused_deltanet = fused_deltanet,
    .add_bias = add_bias,
    .qk_norm_rope = qk_norm_rope,
    .attention_tile_queries = attention_tile_queries,
    .attention = attention,
    .block_conv = convolve_blocks,
    .sample = sample,
    .layer_norm = add_layer_norm,
    .gelu = gelu,
};
