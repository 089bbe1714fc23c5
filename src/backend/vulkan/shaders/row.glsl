// One row of activations in a workgroup's registers, and the rotations on either side of a trellis matmul:
//
//     y = sv * H(scale * Z H(su * x))
//                        '- rotate -'  and then quantise to 8 bits
//         '-- unrotate
//
// H is the Walsh-Hadamard transform, and Z the matrix's lattice integers.
#include "hadamard.glsl"

layout(constant_id = 1) const uint THREAD_QUADS = 1;    // of the row, in each thread
layout(constant_id = 2) const uint EXCHANGE_QUADS = 64; // a multiple of THREADS that divides the row's quads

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

// A sum, or the maximum of magnitudes. Those are compared as integers, so that a NaN wins.
float combine(float a, float b, bool is_max) {
    precise float sum = a + b;
    return is_max ? uintBitsToFloat(max(floatBitsToUint(a), floatBitsToUint(b))) : sum;
}

// Combines a value from each thread, and gives all of them the result. It is the same binary tree whatever
// the size of a subgroup.
float reduce(float x, bool is_max) {
    ROLLED (uint count = THREADS; count > 1; count /= SUBGROUP) {
        ROLLED (uint stride = 1; stride < min(count, SUBGROUP); stride *= 2)
            x = combine(x, subgroupShuffleXor(x, stride), is_max);
        if (count <= SUBGROUP) break;
        barrier();
        if (THREAD % SUBGROUP == 0) exchange[THREAD / SUBGROUP].x = x;
        barrier();
        x = exchange[THREAD % (count / SUBGROUP)].x;
    }
    return x;
}

float mean_square(uint dim) {
    precise vec4 squares = vec4(0);
    UNROLLED (k, THREAD_QUADS) squares = fma(values[k], values[k], squares);
    precise float mean = reduce(sum_of(squares), false) * (1 / float(dim));
    return mean;
}

// The butterflies of the stride `far`, and of the next unless it is within a subgroup, for the quads from
// this thread's `first` that fill `exchange`.
void exchange_butterflies(uint first, uint far) {
    barrier();
    UNROLLED (k, EXCHANGE_QUADS / THREADS) exchange[quad(k)] = values[first + k];
    barrier();
    UNROLLED (k, EXCHANGE_QUADS / THREADS) {
        uint i = quad(k), near = far / 2;
        vec4 x = own_butterfly(values[first + k], exchange[i ^ far], i, far);
        if (near >= SUBGROUP)
            x = own_butterfly(x, own_butterfly(exchange[i ^ near], exchange[i ^ near ^ far], i, far), i,
                              near);
        values[first + k] = x;
    }
}

// Transforms the row. The matrix's scale normalises it. The butterflies are within threads, then through
// `exchange`, two strides at a time, then within subgroups, and then within quads.
void hadamard(uint dim) {
    uint block = hadamard_block(dim);
    HALVING (s, (THREAD_QUADS & -THREAD_QUADS) / 2)
        UNROLLED (k, THREAD_QUADS) {
            if ((k & s) != 0 || s * THREADS >= block) continue;
            vec4 low = values[k], high = values[k | s];
            values[k] = butterfly(low, high, 0, 1);
            values[k | s] = butterfly(low, high, 1, 1);
        }
    ROLLED (uint far = min(block, THREADS) / 2; far >= SUBGROUP; far /= 4)
        UNROLLED (slice, THREAD_QUADS * THREADS / EXCHANGE_QUADS)
            exchange_butterflies(slice * EXCHANGE_QUADS / THREADS, far);
    ROLLED (uint s = min(block, min(SUBGROUP, THREADS)) / 2; s > 0; s /= 2)
        UNROLLED (k, THREAD_QUADS)
            values[k] = own_butterfly(values[k], subgroupShuffleXor(values[k], s), THREAD, s);
    UNROLLED (k, THREAD_QUADS) values[k] = quad_butterflies(values[k]);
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

// Does that for the parts that the grid's x deals to this workgroup, and keeps the row. prefetch_su must have
// come for the first.
void store_inputs(fused_matrix w, gpu_ptr inputs, uint row, uint expert) {
    vec4 kept[THREAD_QUADS];
    UNROLLED (k, THREAD_QUADS) kept[k] = values[k];
    ROLLED (uint part = gl_WorkGroupID.x; part < input_count(w); part += gl_NumWorkGroups.x) {
        if (part != gl_WorkGroupID.x) prefetch_su(w, expert, part);
        store_input(w, inputs, row, part);
        UNROLLED (k, THREAD_QUADS) values[k] = kept[k];
    }
}
