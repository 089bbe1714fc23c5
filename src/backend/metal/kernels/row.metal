// One row of activations in a threadgroup's registers, and the rotations on either side of a trellis matmul:
//
//     y = sv * H(scale * Z H(su * x))
//                        '- rotate -'  and then quantise to 8 bits
//         '-- unrotate
//
// H is the Walsh-Hadamard transform, and Z the matrix's lattice integers. A *quad* is four values, and each
// thread has Q of them. No result depends on Q, or on the number of threads.

template <uint Q> struct row_values {
    float4 quads[Q];
};

// su or sv, which stays in FP16 until it is used.
template <uint Q> struct row_scales {
    uint2 quads[Q];
};

// Which of the row's quads is this thread's k-th.
INLINE uint quad_index(context t, uint k) {
    return k * t.threads + t.index;
}

// Whether any lane of this simdgroup has a k-th quad.
INLINE bool simdgroup_has(context t, uint k, uint dim) {
    return k * t.threads + LANES * t.simdgroup < dim / 4;
}

// Zero past `dim`.
template <uint Q> INLINE row_values<Q> load_row(context t, gpu_ptr from, uint dim) {
    row_values<Q> x;
    UNROLLED (k, Q)
        x.quads[k] = quad_index(t, k) < dim / 4 ? at<float4>(from)[quad_index(t, k)] : float4(0.0f);
    return x;
}

template <uint Q> INLINE row_scales<Q> load_scales(context t, gpu_ptr from, uint dim) {
    row_scales<Q> s;
    UNROLLED (k, Q)
        s.quads[k] = from != 0 && quad_index(t, k) < dim / 4 ? at<uint2>(from)[quad_index(t, k)] : uint2(0u);
    return s;
}

template <uint Q> INLINE void store_row(context t, gpu_ptr to, uint dim, row_values<Q> x) {
    UNROLLED (k, Q)
        if (quad_index(t, k) < dim / 4) at<float4>(to)[quad_index(t, k)] = x.quads[k];
}

// A barrier must follow.
template <uint Q> INLINE void share_row(context t, uint dim, row_values<Q> x) {
    sync_threads();
    UNROLLED (k, Q)
        if (quad_index(t, k) < dim / 4) t.memory[quad_index(t, k)] = x.quads[k];
}

// ---- Reductions, whose result every thread gets ----

// Sums each run of 128 values, and then the runs.
template <uint Q> INLINE float row_sum(context t, uint dim, row_values<Q> x) {
    threadgroup float *runs = memory_as<float>(t);
    sync_threads();
    UNROLLED (k, Q) {
        if (!simdgroup_has(t, k, dim)) continue;
        float run = simd_sum(sum_of(x.quads[k]));
        if (t.lane == 0) runs[k * t.simdgroups + t.simdgroup] = run;
    }
    sync_threads();
    float sum = 0.0f;
    for (uint i = t.lane; i < ceil_div(dim, 4 * LANES); i += LANES) sum += runs[i];
    return simd_sum(sum);
}

// 1 / the root of the mean square.
template <uint Q> INLINE float inverse_rms(context t, uint dim, row_values<Q> x, float epsilon) {
    UNROLLED (k, Q) x.quads[k] *= x.quads[k];
    return rsqrt(row_sum(t, dim, x) / float(dim) + epsilon);
}

// NaN if any value is.
template <uint Q> INLINE float row_absmax(context t, row_values<Q> x) {
    threadgroup uint *maxima = memory_as<uint>(t);
    uint bits = 0;
    UNROLLED (i, 4 * Q) bits = max(bits, magnitude_bits(x.quads[i / 4][i % 4]));
    bits = simd_max(bits);
    sync_threads();
    if (t.lane == 0) maxima[t.simdgroup] = bits;
    sync_threads();
    return as_type<float>(simd_max(maxima[min(t.lane, t.simdgroups - 1)]));
}

// ---- The Walsh-Hadamard transform, which the matrix's scale normalises ----

// The butterflies within a quad, and then those between the lanes of each `block` quads.
INLINE float4 hadamard_in_simdgroup(context t, uint block, float4 x) {
    x = float4(x.x + x.y, x.x - x.y, x.z + x.w, x.z - x.w);
    x = float4(x.x + x.z, x.y + x.w, x.x - x.z, x.y - x.w);
    UNROLLED_STRIDES (stride, 1, LANES)
        if (stride < block)
            x = fma(x, float4((t.lane & stride) == 0 ? 1.0f : -1.0f), simd_shuffle_xor(x, ushort(stride)));
    return x;
}

// The butterflies between simdgroups, in place and two strides at a time. It starts and ends with a barrier.
INLINE void hadamard_in_memory(context t, uint quads, uint block) {
    for (uint stride = LANES; stride < block; stride *= 4) {
        sync_threads();
        bool twice = 2 * stride < block;
        for (uint i = t.index; i < (twice ? quads / 4 : quads / 2); i += t.threads) {
            uint low = i & (stride - 1);
            threadgroup float4 *x = t.memory + ((i - low) * (twice ? 4 : 2) + low);
            float4 a = x[0] + x[stride], b = x[0] - x[stride];
            if (twice) {
                float4 c = x[2 * stride] + x[3 * stride], d = x[2 * stride] - x[3 * stride];
                x[2 * stride] = a - c;
                x[3 * stride] = b - d;
                a += c;
                b += d;
            }
            x[0] = a;
            x[stride] = b;
        }
    }
    sync_threads();
}

// Of each run of hadamard_block(dim) values. The butterflies between simdgroups come first, so that
// unrotate_deltanet can get the same bits for a few outputs without computing the rest. They take a row in
// slices that fit threadgroup memory.
template <uint Q> INLINE row_values<Q> hadamard(context t, uint dim, row_values<Q> x) {
    uint quads = dim / 4, block = quads & (0 - quads);
    const uint most = MAX_ROTATION / 4 / ROW_THREADS, S = Q < most ? Q : most; // a thread's quads of a slice
    UNROLLED (slice, Q / S) {
        uint first = slice * S * t.threads, count = min(quads - first, S * t.threads);
        if (block <= LANES || first >= quads) continue;
        row_values<S> own;
        UNROLLED (k, S) own.quads[k] = x.quads[slice * S + k];
        share_row(t, 4 * count, own);
        hadamard_in_memory(t, count, block);
        UNROLLED (k, S)
            if (quad_index(t, k) < count) x.quads[slice * S + k] = t.memory[quad_index(t, k)];
    }
    UNROLLED (k, Q)
        if (simdgroup_has(t, k, dim)) x.quads[k] = hadamard_in_simdgroup(t, block, x.quads[k]);
    return x;
}

// ---- After a matmul ----

// One part of an output row. Loading it is a step of its own, so that a kernel's loads are in flight
// together.
template <uint Q> struct rotated_output {
    row_values<Q> values;
    row_scales<Q> sv;
    uint dim;
    bool trellis;
};

INLINE gpu_ptr output_at(fused_matrix w, gpu_ptr outputs, uint row, uint part) {
    return row_at(outputs, row, matrix_out_dim(w)) + 4 * part_start(w, part);
}

template <uint Q>
INLINE rotated_output<Q> load_output(context t, fused_matrix w, gpu_ptr sv, gpu_ptr outputs, uint row,
                                     uint part) {
    uint dim = part_out_dim(w, part);
    return rotated_output<Q>{load_row<Q>(t, output_at(w, outputs, row, part), dim),
                             load_scales<Q>(t, sv, dim), dim, matrix_is_trellis(w)};
}

// sv * H(the output). A plain matrix's is taken as it is.
template <uint Q> INLINE row_values<Q> unrotated(context t, rotated_output<Q> y) {
    if (!y.trellis) return y.values;
    row_values<Q> x = hadamard(t, y.dim, y.values);
    UNROLLED (k, Q) x.quads[k] *= widen(y.sv.quads[k]);
    return x;
}

// ---- Before a matmul ----

// Adding this to a float under 2^22 rounds it to an integer, and leaves that in the low bits: no conversion.
#define ROUNDER 12582912.0f

// A trellis part's input. A byte is its integer plus 128.
template <uint Q> struct quantized_row {
    uint quads[Q];
    float scale;
};

INLINE half4 integers_of(uint bytes) {
    half2 even = as_type<half2>((bytes & 0x00FF00FFu) | 0x64006400u); // 1024 + the byte
    half2 odd = as_type<half2>((bytes >> 8 & 0x00FF00FFu) | 0x64006400u);
    return half4(even.x, odd.x, even.y, odd.y) - half4(1152.0f);
}

// H(su * x), rounded to 8 bits by its absolute maximum.
template <uint Q> INLINE quantized_row<Q> rotated(context t, uint dim, row_scales<Q> su, row_values<Q> x) {
    UNROLLED (k, Q) x.quads[k] *= widen(su.quads[k]);
    x = hadamard(t, dim, x);
    float absmax = row_absmax(t, x), gain = 127.0f / max(absmax, 1e-30f);
    quantized_row<Q> q;
    q.scale = absmax * (1.0f / 127.0f);
    UNROLLED (k, Q) {
        uint4 b = as_type<uint4>(fma(x.quads[k], float4(gain), float4(ROUNDER + 128.0f))) & 255u;
        q.quads[k] = b.x | b.y << 8 | b.z << 16 | b.w << 24;
    }
    return q;
}

template <uint Q>
INLINE void store_input(context t, fused_matrix w, gpu_ptr to, row_scales<Q> su, row_values<Q> x) {
    if (!matrix_is_trellis(w)) {
        store_row(t, to, w.in_dim, x);
        return;
    }
    quantized_row<Q> q = rotated(t, w.in_dim, su, x);
    UNROLLED (k, Q)
        if (quad_index(t, k) < w.in_dim / 4) at<uint>(to)[quad_index(t, k)] = q.quads[k];
    if (t.index == 0) *at<float>(to + w.in_dim) = q.scale;
}
