// Computes the row that goes into a down or output projection: an MLP's SwiGLU, or a mixer's output as it is.

ACCESSORS(expert_route, 4)
ARGUMENTS(swiglu_rotate_args);

// A dense MLP counts as expert 0 with weight 1, and a shared expert has its gate's weight.
expert_route route_of(uint row) {
    if (HAS(ROUTES)) return load_expert_route(args.routes, row);
    return expert_route(0,
                        HAS(GATE_LOGITS) ? sigmoid(load_float(args.gate_logits, row * args.gate_stride)) : 1);
}

void prefetch_source(uint row, uint expert) {
    if (matrix_parts(PREVIOUS) > 0)
        UNROLLED (part, 2) prefetch_output(part, PREVIOUS, args.source, row, expert, part);
    else
        UNROLLED (k, THREAD_QUADS)
            values[k] = load_quad(row_at(args.source, row, args.source_dim), k, args.source_dim);
}

// values = SiLU(gate) * up * weight. An expert's weight can go in here, since the down projection is linear.
void swiglu(float weight) {
    if (matrix_parts(PREVIOUS) == 0) return;
    precise vec4 gate[THREAD_QUADS];
    unrotate(0, PREVIOUS, 0);
    UNROLLED (k, THREAD_QUADS) gate[k] = values[k] * sigmoid(values[k]) * weight;
    unrotate(1, PREVIOUS, 1);
    UNROLLED (k, THREAD_QUADS) values[k] = times(values[k], gate[k]);
}
