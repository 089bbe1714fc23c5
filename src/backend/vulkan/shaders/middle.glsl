// What comes before a sublayer's last product.

ACCESSORS(expert_route, 4)
ARGUMENTS(middle_args);

expert_route route_of(uint slot) {
    if (args.routes != 0) return load_expert_route(args.routes, slot);
    return expert_route(0, args.gates != 0 ? sigmoid(load_float(args.gates, slot * args.gate_stride)) : 1);
}

void expect_middle(uint slot, uint expert) {
    if (bundle_members(BEFORE) > 0)
        UNROLLED (member, 2) expect_results(member, BEFORE, args.middle, slot, expert, member);
    else
        UNROLLED (k, HELD) row[k] = load_quad(row_at(args.middle, slot, args.width), k, args.width);
    expect_input(MATRIX, expert, 0);
}

// Makes the row SiLU(gate) * up, unless it is a mixer's. An expert's weight goes in here, since `down` is
// linear.
void take_middle(float weight) {
    if (bundle_members(BEFORE) == 0) return;
    precise vec4 gate[HELD];
    take_results(0, BEFORE, 0);
    UNROLLED (k, HELD) gate[k] = row[k] * sigmoid(row[k]) * weight;
    take_results(1, BEFORE, 1);
    UNROLLED (k, HELD) row[k] = times(row[k], gate[k]);
}
