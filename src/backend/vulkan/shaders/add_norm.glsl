// Ends one sublayer and begins the next, for a shader whose `args` have add_norm_args' fields.

layout(constant_id = 3) const uint HIDDEN = 4;
layout(constant_id = 4) const uint TOP_K = 0; // routed experts' outputs that are pending, for each row

// values = RMSNorm(residual + pending), of the row `source`. One workgroup `stores` them, and the sum, at
// `row`.
void add_norm(uint source, uint row, bool stores) {
    if (matrix_parts(PREVIOUS) > 0) prefetch_output(0, PREVIOUS, args.pending, source, 0, 0);
    vec4 norm[THREAD_QUADS];
    precise vec4 sum[THREAD_QUADS];
    if (args.norm != 0)
        UNROLLED (k, THREAD_QUADS) norm[k] = load_vec4(args.norm, min(quad(k), HIDDEN / 4 - 1));
    UNROLLED (k, THREAD_QUADS) {
        sum[k] = load_quad(row_at(args.residual, source, HIDDEN), k, HIDDEN);
        UNROLLED (i, TOP_K)
            sum[k] =
                fma(load_quad(row_at(args.pending_routed, source * TOP_K + i, args.routed_stride), k, HIDDEN),
                    vec4(args.residual_scale), sum[k]);
    }
    if (matrix_parts(PREVIOUS) > 0) {
        unrotate(0, PREVIOUS, 0);
        UNROLLED (k, THREAD_QUADS) sum[k] = fma(values[k], vec4(args.residual_scale), sum[k]);
    }
    UNROLLED (k, THREAD_QUADS) values[k] = sum[k];
    if (stores && args.sum != 0) store_row(row_at(args.sum, row, args.sum_stride), HIDDEN);

    if (args.norm != 0) {
        precise float scale = inversesqrt(mean_square(HIDDEN) + args.epsilon);
        UNROLLED (k, THREAD_QUADS) values[k] = times(times(values[k], vec4(scale)), norm[k]);
    }
    if (stores && args.normed != 0) store_row(row_at(args.normed, row, HIDDEN), HIDDEN);
}
