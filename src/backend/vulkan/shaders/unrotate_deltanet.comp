// unrotate.comp and deltanet.comp in one, for spans of up to MAX_FUSED_ROWS. A workgroup of 512 has a whole
// head.
//
// A head needs only 128 outputs each of q, k, v and z. Each of those *parts* has four teams, which fold the
// part's Hadamard block down to them, and so do only the butterflies that lead there.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "hadamard.glsl"

layout(push_constant) uniform Arguments {
    deltanet_args args;
    gpu_ptr in_proj; // its weights
};

const uint SLOTS = MAX_FUSED_ROWS;

#include "deltanet.glsl"

const uint Z = 3, PART_THREADS = 4 * QUADS, MAX_LOADS = 16;

shared vec4 exchange[MAX_THREADS];
shared vec4 raw[CONV_ROWS + MAX_FUSED_ROWS][4][QUADS]; // each part, by raw_input's rows

// The butterflies of strides from PART_THREADS up that lead to quad `target` of the `dim` outputs at `at`.
vec4 fold(gpu_ptr at, uint dim, uint target) {
    uint block = hadamard_block(dim), first = target / block * block + THREAD % min(PART_THREADS, block);
    vec4 x[MAX_LOADS];
    UNROLLED (i, MAX_LOADS)
        if (i * PART_THREADS < block) x[i] = load_vec4(at, first + i * PART_THREADS);
    HALVING (s, MAX_LOADS / 2)
        UNROLLED (i, MAX_LOADS / 2)
            if (i < s && s * PART_THREADS < block) x[i] = butterfly(x[i], x[i + s], target, s * PART_THREADS);
    return x[0];
}

// The other butterflies. All four teams get the result.
vec4 finish_transform(vec4 x, uint dim, uint target) {
    exchange[THREAD] = x;
    barrier();
    vec4 teams[4];
    UNROLLED (i, 4) teams[i] = exchange[THREAD / PART_THREADS * PART_THREADS + i * QUADS + lane];
    if (2 * QUADS < hadamard_block(dim))
        UNROLLED (i, 2) teams[i] = butterfly(teams[i], teams[i + 2], target, 2 * QUADS);
    x = QUADS < hadamard_block(dim) ? butterfly(teams[0], teams[1], target, QUADS) : teams[0];
    ROLLED (uint s = QUADS / 2; s > 0; s /= 2) {
        if (s >= SUBGROUP) {
            barrier();
            exchange[THREAD] = x;
            barrier();
        }
        x = own_butterfly(x, s >= SUBGROUP ? exchange[THREAD ^ s] : subgroupShuffleXor(x, s), lane, s);
    }
    return quad_butterflies(x);
}

void main() {
    begin_head();
    fused_matrix w = fused_matrix(in_proj, MATRIX_IN_DIM, MATRIX_FIRST_OUT, MATRIX_OTHER_OUT, MATRIX_KIND);
    uint part = THREAD / PART_THREADS, team = THREAD / QUADS % 4;
    uint target = part == Z ? head * QUADS + lane : channel_quad(part);
    uvec2 sv = load_uvec2(trellis_part_at(w, 0, part / Z) + sv_offset(w), target);
    mat4 taps = load_taps(min(part, V));
    vec4 norm = load_vec4(args.norm, lane), gates = load_gates(min(team, span.rows - 1));
    vec4 past = raw_input(min(team, CONV_ROWS - 1), min(part, V));
    state_column column = load_column(THREAD / 4);

    ROLLED (uint row = 0; row < span.rows; row++) {
        gpu_ptr at = row_at(args.qkvz, span.first + row, args.qkvz_stride);
        vec4 x = part == Z ? fold(at + 4 * w.first_out_dim, w.other_out_dim, target)
                           : fold(at, w.first_out_dim, target);
        x = times(finish_transform(x, part_out_dim(w, part / Z), target), unpack_halves(sv));
        if (team == 0) raw[CONV_ROWS + row][part][lane] = x;
        if (row == 0 && team < CONV_ROWS) raw[team][part][lane] = past;
        barrier();
    }

    // From here on, a part's teams each have a token.
    bool has_token = team < span.rows;
    if (has_token && part != Z) {
        mat4 window;
        UNROLLED (i, 4) window[i] = raw[team + i][part][lane];
        convolve(team, part, taps, window);
        if (verifies()) record(team, part, window[3], gates);
    }
    if (!verifies() && team < CONV_ROWS && part != Z)
        store_vec4(conv_state, conv_state_quad(team, part), raw[span.rows + team][part][lane]);
    barrier();
    if (has_token && part == Z) set_factors(team, gates);
    barrier();
    ROLLED (uint t = 0; t < span.rows; t++) {
        float o = delta_rule(t, column);
        if (THREAD % 4 == 0) outputs[t][column.index] = o;
    }
    if (!verifies()) store_column(column);
    barrier();
    if (has_token && part == Z) store_gated(team, team, raw[CONV_ROWS + team][Z][lane], norm);
}
