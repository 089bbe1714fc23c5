// One row of activations in a workgroup's registers, and the rotations on either side of a trellis matmul:
//
//     y = sv * H(scale * Z H(su * x))
//                        '- rotate -'  and then quantise to 8 bits
//         '-- unrotate
//
// H is the Walsh-Hadamard transform, and Z the matrix's lattice integers. A *quad* is four values, a vec4.

layout(constant_id = 1) const uint THREAD_QUADS = 1;    // of the row, in each thread
layout(constant_id = 2) const uint EXCHANGE_QUADS = 64; // whole Hadamard blocks, and over THREADS + 16
layout(constant_id = 14) const uint SUBGROUP = 4;       // its minimum size; gl_SubgroupSize may overstate it

vec4 values[THREAD_QUADS]; // the row
vec4 fetched_outputs[2][THREAD_QUADS];
uvec2 fetched_sv[2][THREAD_QUADS], fetched_su[THREAD_QUADS];
uint quantized[THREAD_QUADS];
shared vec4 exchange[EXCHANGE_QUADS];

// Which of the row's quads is this thread's k-th.
uint quad(uint k) {
    return k * THREADS + THREAD;
}

// Zero past the row's `dim`. No branch guards the load, so that several can be in flight.
vec4 load_quad(gpu_ptr at, uint k, uint dim) {
    vec4 x = load_vec4(at, min(quad(k), dim / 4 - 1));
    return quad(k) < dim / 4 ? x : vec4(0);
}

uvec2 load_half_quad(gpu_ptr at, uint k, uint dim) {
    return load_uvec2(at, min(quad(k), dim / 4 - 1));
}

void store_row(gpu_ptr at, uint dim) {
    UNROLLED (k, THREAD_QUADS)
        if (quad(k) < dim / 4) store_vec4(at, quad(k), values[k]);
}

// Fused and unfused shaders must get the same bits, so no compiler may regroup these multiplications.
vec4 times(vec4 a, vec4 b) {
    precise vec4 product = a * b;
    return product;
}

// A sum, or the maximum of magnitudes. Those are compared as integers, so that a NaN wins.
float combine(float a, float b, bool is_max) {
    precise float sum = a + b;
    return is_max ? uintBitsToFloat(max(floatBitsToUint(a), floatBitsToUint(b))) : sum;
}

// Combines a value from each thread, and gives all of them the result.
float reduce(float x, bool is_max) {
    barrier();
    exchange[THREAD] = vec4(x);
    barrier();
    if (THREAD < 16) {
        for (uint i = 16; i < THREADS; i += 16) x = combine(x, exchange[THREAD + i].x, is_max);
        exchange[THREADS + THREAD] = vec4(x);
    }
    barrier();
    x = 0;
    for (uint i = 0; i < 16; i++) x = combine(x, exchange[THREADS + i].x, is_max);
    return x;
}

float mean_square(uint dim) {
    precise vec4 squares = vec4(0);
    UNROLLED (k, THREAD_QUADS) squares = fma(values[k], values[k], squares);
    return reduce(sum_of(squares), false) / float(dim);
}

// One output of a butterfly: that of the side which `i` is on.
vec4 butterfly(vec4 own, vec4 other, uint i, uint stride) {
    precise vec4 x = fma(own, vec4((i & stride) == 0 ? 1 : -1), other);
    return x;
}

// The butterflies of one stride, and of the next if a block has it, for the quads from this thread's `first`
// that fill `exchange`.
void exchange_butterflies(uint first, uint stride, uint block) {
    barrier();
    UNROLLED (k, EXCHANGE_QUADS / THREADS) exchange[quad(k)] = values[first + k];
    barrier();
    UNROLLED (k, EXCHANGE_QUADS / THREADS) {
        uint i = quad(k), far = i ^ 2 * stride;
        vec4 x = butterfly(values[first + k], exchange[i ^ stride], i, stride);
        if (2 * stride < block)
            x = butterfly(x, butterfly(exchange[far], exchange[far ^ stride], i, stride), i, 2 * stride);
        values[first + k] = x;
    }
}

// The Walsh-Hadamard transform of each run of hadamard_block(dim) values. The matrix's scale normalises it.
// The butterflies are within quads, then within subgroups, and then through `exchange`, two strides at a
// time. They are the same ones whatever the size of a subgroup.
void hadamard(uint dim) {
    uint quads = dim / 4, block = quads & -quads, stride = 1;
    UNROLLED (k, THREAD_QUADS) {
        precise vec4 x = fma(values[k].yyww, vec4(1, -1, 1, -1), values[k].xxzz);
        x = fma(x.zwzw, vec4(1, 1, -1, -1), x.xyxy);
        values[k] = x;
    }
    for (; stride < min(block, min(SUBGROUP, THREADS)); stride *= 2)
        UNROLLED (k, THREAD_QUADS)
            values[k] = butterfly(values[k], subgroupShuffleXor(values[k], stride), THREAD, stride);
    for (; stride < block; stride *= 4)
        UNROLLED (slice, THREAD_QUADS * THREADS / EXCHANGE_QUADS)
            exchange_butterflies(slice * EXCHANGE_QUADS / THREADS, stride, block);
}

// Starts loading one part of a matmul's output row, and its sv, into buffer 0 or 1. Call it early.
void prefetch_output(uint which, fused_matrix w, gpu_ptr outputs, uint row, uint expert, uint part) {
    uint dim = part_out_dim(w, part);
    gpu_ptr at = row_at(outputs, row, matrix_out_dim(w)) + 4 * part_start(w, part);
    UNROLLED (k, THREAD_QUADS) fetched_outputs[which][k] = load_vec4(at, min(quad(k), dim / 4 - 1));
    if (!matrix_is_trellis(w)) return;
    UNROLLED (k, THREAD_QUADS)
        fetched_sv[which][k] = load_half_quad(trellis_part_at(w, expert, part) + sv_offset(w), k, dim);
}

// values = sv * H(what prefetch_output loaded). A plain matrix's output is taken as it is.
void unrotate(uint which, fused_matrix w, uint part) {
    uint dim = part_out_dim(w, part);
    UNROLLED (k, THREAD_QUADS) values[k] = quad(k) < dim / 4 ? fetched_outputs[which][k] : vec4(0);
    if (!matrix_is_trellis(w)) return;
    hadamard(dim);
    UNROLLED (k, THREAD_QUADS) values[k] = times(values[k], unpack_halves(fetched_sv[which][k]));
}

// Starts the load that rotate_quantize needs. Call it early.
void prefetch_su(fused_matrix w, uint expert, uint part) {
    if (!matrix_is_trellis(w)) return;
    UNROLLED (k, THREAD_QUADS)
        fetched_su[k] = load_half_quad(trellis_part_at(w, expert, part) + SU_OFFSET, k, w.in_dim);
}

// quantized = H(su * values), rounded to 8 bits by its absolute maximum. Returns their scale.
float rotate_quantize(fused_matrix w) {
    UNROLLED (k, THREAD_QUADS) values[k] = times(values[k], unpack_halves(fetched_su[k]));
    hadamard(w.in_dim);
    float absmax = 0;
    UNROLLED (k, THREAD_QUADS)
        UNROLLED (i, 4) absmax = combine(absmax, abs(values[k][i]), true);
    absmax = reduce(absmax, true);
    precise float inverse = 1 / max(absmax, 1e-30), scale = absmax * (1.0 / 127);
    UNROLLED (k, THREAD_QUADS) quantized[k] = packSnorm4x8(times(values[k], vec4(inverse)));
    return scale;
}

// Stores the row as one part's input to a matmul with `w`. prefetch_su must have come first.
void store_input(fused_matrix w, gpu_ptr inputs, uint row, uint part) {
    gpu_ptr at = input_at(w, inputs, row, part);
    if (!matrix_is_trellis(w)) {
        store_row(at, w.in_dim);
        return;
    }
    float scale = rotate_quantize(w);
    UNROLLED (k, THREAD_QUADS)
        if (quad(k) < w.in_dim / 4) store_uint(at, quad(k), quantized[k]);
    if (THREAD == 0) store_float(at, w.in_dim / 4, scale);
}
