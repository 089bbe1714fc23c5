// The kernels between matmuls, which hold a row in a threadgroup. gemv.metal runs the same steps fused.

// ---- add_norm ----

// RMSNorm(residual + what is pending). Several threadgroups may compute a row, of which one `stores`.
template <uint Q>
INLINE row_values<Q> normed_row(constant add_norm_launch &l, context t, gpu_ptr previous_sv, uint row,
                                bool stores) {
    constant add_norm_args &a = l.args;
    uint source = a.gather != 0 ? at<uint>(a.gather)[row] : row;
    row_values<Q> x = load_row<Q>(t, row_at(a.residual, source, l.hidden), l.hidden);
    row_values<Q> weight = load_row<Q>(t, a.norm, a.norm != 0 ? l.hidden : 0);
    rotated_output<Q> pending = load_output<Q>(t, shape_of(a.previous), previous_sv, a.pending, source, 0);
    float4 scale = float4(a.residual_scale);

    const uint together = Q <= 2 ? 4 : 1; // routed rows whose loads are in flight
    for (uint first = 0; first < l.top_k; first += together) {
        row_values<Q> routed[together];
        UNROLLED (i, together)
            routed[i] =
                load_row<Q>(t, row_at(a.pending_routed, source * l.top_k + first + i, a.routed_stride),
                            first + i < l.top_k ? l.hidden : 0);
        UNROLLED (i, together)
            UNROLLED (k, Q) x.quads[k] = fma(routed[i].quads[k], scale, x.quads[k]);
    }
    row_values<Q> y = unrotated(t, pending);
    UNROLLED (k, Q) x.quads[k] = fma(y.quads[k], scale, x.quads[k]);
    if (stores && a.sum != 0) store_row(t, row_at(a.sum, row, a.sum_stride), l.hidden, x);

    if (a.norm != 0) {
        float inverse = inverse_rms(t, l.hidden, x, a.epsilon);
        UNROLLED (k, Q) x.quads[k] = x.quads[k] * inverse * weight.quads[k];
    }
    if (stores && a.normed != 0) store_row(t, row_at(a.normed, row, l.hidden), l.hidden, x);
    return x;
}

// The grid is (input of the next matmul, row).
template <uint Q> INLINE void add_norm_rows(constant add_norm_launch &l, context t) {
    fused_matrix w = shape_of(l.args.w);
    uint part = t.group.x, row = t.group.y;
    matrix_part previous = load_part(shape_of(l.args.previous), 0, 0), next = load_part(w, 0, part);
    row_scales<Q> su = load_scales<Q>(t, next.su, w.in_dim);
    row_values<Q> x = normed_row<Q>(l, t, previous.sv, row, part == 0);
    if (matrix_parts(w) > 0) store_input(t, w, input_at(w, l.args.inputs, row, part), su, x);
}

INLINE void add_norm(constant add_norm_launch &l, context t) {
    add_norm_rows<2>(l, t);
}

INLINE void add_norm_wide(constant add_norm_launch &l, context t) {
    add_norm_rows<8>(l, t);
}

// ---- unrotate. The grid is (part, row) ----

template <uint Q> INLINE void unrotate_rows(constant unrotate_args &a, context t) {
    fused_matrix w = shape_of(a.w);
    uint part = t.group.x, row = t.group.y;
    uint expert = a.routes != 0 ? at<expert_route>(a.routes)[row].expert : 0;
    rotated_output<Q> y = load_output<Q>(t, w, load_part(w, expert, part).sv, a.outputs, row, part);
    store_row(t, output_at(w, a.outputs, row, part), y.dim, unrotated(t, y));
}

INLINE void unrotate(constant unrotate_args &a, context t) {
    unrotate_rows<2>(a, t);
}

INLINE void unrotate_wide(constant unrotate_args &a, context t) {
    unrotate_rows<8>(a, t);
}

// ---- swiglu_rotate ----

struct swiglu_source {
    uint expert;  // 0 in a dense MLP
    float weight; // the routed expert's, the shared expert's gate, or 1
    gpu_ptr gate_sv;
    gpu_ptr up_sv;
};

INLINE swiglu_source source_of(constant swiglu_rotate_args &a, uint row) {
    swiglu_source s = {0, 1.0f, 0, 0};
    if (a.routes != 0) {
        s.expert = at<expert_route>(a.routes)[row].expert;
        s.weight = at<expert_route>(a.routes)[row].weight;
    } else if (a.gate_logits != 0) {
        s.weight = sigmoid(*at<float>(row_at(a.gate_logits, row, a.gate_stride)));
    }
    s.gate_sv = load_part(shape_of(a.previous), s.expert, 0).sv;
    s.up_sv = load_part(shape_of(a.previous), s.expert, 1).sv;
    return s;
}

// SiLU(gate) * up * weight, or a mixer's output. The weight can go in here, since a down projection is
// linear.
template <uint Q>
INLINE row_values<Q> swiglu_row(constant swiglu_rotate_args &a, context t, swiglu_source s, uint row) {
    fused_matrix w = shape_of(a.previous);
    if (matrix_parts(w) == 0) return load_row<Q>(t, row_at(a.source, row, a.source_dim), a.source_dim);
    rotated_output<Q> rotated_gate = load_output<Q>(t, w, s.gate_sv, a.source, row, 0);
    rotated_output<Q> rotated_up = load_output<Q>(t, w, s.up_sv, a.source, row, 1);
    row_values<Q> gate = unrotated(t, rotated_gate), x = unrotated(t, rotated_up);
    UNROLLED (k, Q)
        if (simdgroup_has(t, k, rotated_gate.dim))
            x.quads[k] *= gate.quads[k] * sigmoid(gate.quads[k]) * s.weight;
    return x;
}

// The grid is (row).
template <uint Q> INLINE void swiglu_rotate_rows(constant swiglu_rotate_args &a, context t) {
    fused_matrix w = shape_of(a.w);
    uint row = t.group.x;
    swiglu_source s = source_of(a, row);
    row_scales<Q> su = load_scales<Q>(t, load_part(w, s.expert, 0).su, w.in_dim);
    store_input(t, w, input_at(w, a.inputs, row, 0), su, swiglu_row<Q>(a, t, s, row));
}

INLINE void swiglu_rotate(constant swiglu_rotate_args &a, context t) {
    swiglu_rotate_rows<2>(a, t);
}

INLINE void swiglu_rotate_wide(constant swiglu_rotate_args &a, context t) {
    swiglu_rotate_rows<8>(a, t);
}

INLINE void swiglu_rotate_widest(constant swiglu_rotate_args &a, context t) {
    swiglu_rotate_rows<16>(a, t);
}

// ---- DFlash 2's convolution. The grid is (run of channels, row of the block, block) ----

INLINE void convolve_blocks(constant block_conv_args &a, context t) {
    delta_span span = at<delta_span>(a.spans)[t.group.z];
    uint channel = t.group.x * t.threads + t.index, offset = t.group.y, row = span.first + offset;
    if (channel >= a.hidden || offset >= span.rows) return;
    const device float *dynamic = at<float>(row_at(a.dynamic, row, a.dynamic_stride));
    float sum = 0.0f;
    for (uint lag = 0; lag < min(a.taps, offset + 1); lag++) {
        uint tap = lag * a.hidden + channel;
        sum = fma(at<float>(a.base)[tap] + dynamic[tap / a.group],
                  at<float>(row_at(a.inputs, row - lag, a.hidden))[channel], sum);
    }
    at<float>(row_at(a.outputs, row, a.hidden))[channel] = sum;
}

// ---- The vision tower's. The grid is (row) ----

template <uint Q> INLINE void layer_norm_rows(constant layer_norm_args &a, context t) {
    gpu_ptr residual = row_at(a.residual, t.group.x, a.hidden);
    row_values<Q> x = load_row<Q>(t, residual, a.hidden);
    row_values<Q> pending = load_row<Q>(t, row_at(a.pending, t.group.x, a.hidden), a.hidden);
    UNROLLED (k, Q) x.quads[k] += pending.quads[k];
    store_row(t, residual, a.hidden, x);

    float mean = row_sum(t, a.hidden, x) / float(a.hidden);
    UNROLLED (k, Q)
        if (quad_index(t, k) < a.hidden / 4) x.quads[k] -= mean;
    float inverse = inverse_rms(t, a.hidden, x, a.epsilon);
    row_values<Q> weight = load_row<Q>(t, a.weight, a.hidden), bias = load_row<Q>(t, a.bias, a.hidden);
    UNROLLED (k, Q) x.quads[k] = fma(x.quads[k] * inverse, weight.quads[k], bias.quads[k]);
    store_row(t, row_at(a.normed, t.group.x, a.hidden), a.hidden, x);
}

INLINE void layer_norm(constant layer_norm_args &a, context t) {
    layer_norm_rows<2>(a, t);
}

INLINE void layer_norm_wide(constant layer_norm_args &a, context t) {
    layer_norm_rows<8>(a, t);
}

// Metal has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is good to 1.5e-7.
INLINE float normal_cdf(float x) {
    float u = 1.0f / (1.0f + 0.3275911f * 0.70710678f * abs(x));
    float series = u * (0.254829592f +
                        u * (-0.284496736f + u * (1.421413741f + u * (-1.453152027f + u * 1.061405429f))));
    float tail = 0.5f * series * exp(-0.5f * x * x);
    return x < 0.0f ? tail : 1.0f - tail;
}

INLINE void gelu(constant gelu_args &a, context t) {
    device float *values = at<float>(row_at(a.values, t.group.x, a.dim));
    for (uint i = t.index; i < a.dim; i += t.threads) {
        float x = values[i]; // 0.5 * (1 + tanh(y)) is sigmoid(2 * y)
        values[i] = x * (a.exact != 0 ? normal_cdf(x) : sigmoid(1.5957691f * (x + 0.044715f * x * x * x)));
    }
}

INLINE void add_bias(constant add_bias_args &a, context t) {
    device float *values = at<float>(row_at(a.values, t.group.x, a.stride));
    for (uint i = t.index; i < a.dim; i += t.threads) values[i] += at<float>(a.bias)[i];
}
