/* Chooses each shader's variant and grid. */
#include "backend/vulkan/launch.h"

#include "vulkan_shaders.h"

_Static_assert(sizeof(join_args) <= ARGUMENT_BYTES && sizeof(deltanet_args) <= ARGUMENT_BYTES &&
                   sizeof(attention_args) <= ARGUMENT_BYTES,
               "every device takes this many bytes of push constants");

enum {
    MANY_SLOTS = 256,     /* from here a dense product has enough tiles of inputs to fill a GPU */
    MANY_PER_EXPERT = 12, /* and from here an expert's decoding is worth sharing through workgroup memory */
    PLAIN_BATCH = 8,      /* inputs of a team in product_plain ... */
    SMALL_PLAIN = 8192,   /* ... but for products with up to this many results, which are bound by latency */
};

uint gpu_job_size(bundle w, uint slots, uint copies, product_style style) {
    bool many = style == PRODUCTS_MANY;
    if (style == PRODUCTS_BY_SIZE && bundle_coded(w))
        many = slots >= (copies > 1 ? copies * MANY_PER_EXPERT : MANY_SLOTS);
    if (style == PRODUCTS_BY_SIZE && !bundle_coded(w))
        many = slots > copies && (size_t)slots * bundle_height(w) > SMALL_PLAIN;
    if (bundle_coded(w)) return many ? MANY_INPUTS : FEW_INPUTS;
    return many ? PLAIN_BATCH : 1;
}

static variant with_shapes(variant v, bundle w, bundle before) {
    uint shapes[] = {w.width,      w.first_height,      w.other_height,      w.kind,
                     before.width, before.first_height, before.other_height, before.kind};
    memcpy(v.constants + OWN_CONSTANTS, shapes, sizeof shapes);
    return v;
}

static const bundle nothing;

static uint blocks_of(bundle b, uint height) {
    return CEIL_DIV(b.first_height, height) + (bundle_members(b) - 1) * CEIL_DIV(b.other_height, height);
}

void gpu_multiply(gpu *g, const gpu_matrix *w, product_args args, uint job_size, uint job_count) {
    bundle b = args.w = w->bundle;
    args.book = w->book;
    if (args.stride == 0) args.stride = bundle_height(b);
    grid groups = {.y = args.jobs ? job_count : CEIL_DIV(args.slots, job_size)};
    variant v;
    if (!bundle_coded(b)) {
        bool small = job_size == 1 && bundle_height(b) <= SMALL_PLAIN;
        uint height = small ? 1 : 4, ahead = small ? 8 : job_size == 1 ? 2 : 1;
        v = (variant){&product_plain_shader,
                      {32 * PLAIN_TEAMS, height, job_size, ahead, PLAIN_TEAMS * height * job_size * 33}};
        groups.x = CEIL_DIV(bundle_height(b), PLAIN_TEAMS * height);
    } else if (job_size == MANY_INPUTS) {
        v = (variant){g->integer_dot ? &product_many_dot_shader : &product_many_shader, {256}};
        groups.x = blocks_of(b, MANY_HEIGHT);
    } else {
        uint all = b.width / TILE * 8, pieces = all > 4 * MAX_THREADS ? 8 : 4;
        v = (variant){g->integer_dot ? &product_few_dot_shader : &product_few_shader,
                      {ROUND_UP(CEIL_DIV(all, pieces), 32), pieces}};
        groups.x = blocks_of(b, TILE);
    }
    gpu_dispatch(g, with_shapes(v, b, nothing), groups, &args, sizeof args);
}

variant gpu_row_variant(const shader *s, uint width) {
    uint quads = 64, threads;
    while (4 * quads < width) quads *= 2;
    threads = MIN(quads / 2, MAX_THREADS);
    return (variant){s, {threads, quads / threads, MIN(quads, MAX_ROTATION / 4)}};
}

static uint tallest(bundle b) {
    return MAX(b.first_height, b.other_height);
}

void gpu_join(gpu *g, const join_args *args, uint rows, uint width, uint routed) {
    variant v = gpu_row_variant(&join_shader, MAX(width, MAX(tallest(args->before), args->w.width)));
    v.constants[3] = width;
    v.constants[4] = routed;
    gpu_dispatch(g, with_shapes(v, args->w, args->before), (grid){input_count(args->w), rows, 1}, args,
                 sizeof *args);
}

void gpu_leave(gpu *g, const leave_args *args, uint slots) {
    gpu_dispatch(g, with_shapes(gpu_row_variant(&leave_shader, tallest(args->w)), args->w, nothing),
                 (grid){bundle_members(args->w), slots, 1}, args, sizeof *args);
}

void gpu_route(gpu *g, const route_args *args, uint rows) {
    gpu_dispatch(g, with_shapes(gpu_row_variant(&route_shader, args->w.width), args->w, nothing),
                 (grid){input_count(args->w), args->chosen, rows}, args, sizeof *args);
}

void gpu_group(gpu *g, const group_args *args) {
    gpu_dispatch(g, (variant){&group_shader, {256}}, (grid){1, 1, 1}, args, sizeof *args);
}

static uint middle_width(const middle_args *args) {
    return MAX(tallest(args->before), args->w.width);
}

void gpu_middle(gpu *g, const middle_args *args, uint slots) {
    gpu_dispatch(g, with_shapes(gpu_row_variant(&middle_shader, middle_width(args)), args->w, args->before),
                 (grid){1, slots, 1}, args, sizeof *args);
}

bool gpu_takes_lone(const middle_args *args) {
    return bundle_coded(args->w) && middle_width(args) <= 8 * MAX_THREADS;
}

void gpu_multiply_lone(gpu *g, const middle_args *args, uint slots) {
    variant v =
        gpu_row_variant(g->integer_dot ? &product_lone_dot_shader : &product_lone_shader, middle_width(args));
    v.constants[3] = 2 * v.constants[1];
    gpu_dispatch(g, with_shapes(v, args->w, args->before), (grid){blocks_of(args->w, TILE), slots, 1}, args,
                 sizeof *args);
}

void gpu_deltanet(gpu *g, const deltanet_args *args, uint spans) {
    gpu_dispatch(g, (variant){&deltanet_shader, {256}}, (grid){args->value_heads, spans, 1}, args,
                 sizeof *args);
}

void gpu_sample(gpu *g, const sample_args *args, uint outputs) {
    grid chunks = {CEIL_DIV(args->vocab, CHUNK_TOKENS), outputs, 1};
    gpu_dispatch(g, (variant){&survey_shader, {CHUNK_TOKENS}}, chunks, args, sizeof *args);
    gpu_barrier(g);
    gpu_dispatch(g, (variant){&sample_shader, {CHUNK_TOKENS}}, (grid){outputs, 1, 1}, args, sizeof *args);
}
