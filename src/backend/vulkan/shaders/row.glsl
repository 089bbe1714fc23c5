// One row of values in a workgroup's registers, and the two ends of a coded product that act on it.

layout(constant_id = 1) const uint HELD = 1;      // quads of values in each thread
layout(constant_id = 2) const uint ROOM = 64;     // quads in `exchange`: a coded row's, and THREADS + 16
layout(constant_id = 14) const uint SUBGROUP = 4; // its least size; gl_SubgroupSize may overstate it

vec4 row[HELD];
vec4 next_results[2][HELD];
uvec2 next_sv[2][HELD], next_su[HELD];
uint rounded[HELD];
shared vec4 exchange[ROOM];

// Which of the row's quads is this thread's k-th.
uint quad(uint k) {
    return k * THREADS + THREAD;
}

// Zero past the row's `width`. No branch guards the load, so that several can be in flight.
vec4 load_quad(address at, uint k, uint width) {
    vec4 x = load_vec4(at, min(quad(k), width / 4 - 1));
    return quad(k) < width / 4 ? x : vec4(0);
}

uvec2 load_half_quad(address at, uint k, uint width) {
    return load_uvec2(at, min(quad(k), width / 4 - 1));
}

void store_row(address at, uint width) {
    UNROLLED (k, HELD)
        if (quad(k) < width / 4) store_vec4(at, quad(k), row[k]);
}

// Several shaders work the same row out, so no compiler may regroup its products.
vec4 times(vec4 a, vec4 b) {
    precise vec4 product = a * b;
    return product;
}

// Magnitudes are compared as integers, so that a NaN wins.
float combine(float a, float b, bool largest) {
    precise float sum = a + b;
    return largest ? uintBitsToFloat(max(floatBitsToUint(a), floatBitsToUint(b))) : sum;
}

// The sum, or the largest, of a value from each thread.
float reduce(float x, bool largest) {
    barrier();
    exchange[THREAD] = vec4(x);
    barrier();
    if (THREAD < 16) {
        for (uint i = 16; i < THREADS; i += 16) x = combine(x, exchange[THREAD + i].x, largest);
        exchange[THREADS + THREAD] = vec4(x);
    }
    barrier();
    x = 0;
    for (uint i = 0; i < 16; i++) x = combine(x, exchange[THREADS + i].x, largest);
    return x;
}

float mean_square(uint width) {
    precise vec4 squares = vec4(0);
    UNROLLED (k, HELD) squares = fma(row[k], row[k], squares);
    return reduce(sum_of(squares), false) / float(width);
}

// One output of a butterfly: that of the side which `i` is on.
vec4 butterfly(vec4 own, vec4 other, uint i, uint stride) {
    precise vec4 x = fma(own, vec4((i & stride) == 0 ? 1 : -1), other);
    return x;
}

// The Walsh-Hadamard transform of each run of hadamard_block(width) values. The matrix's scale normalises it.
// The butterflies are within quads, then within subgroups, and then through `exchange`, two strides at a
// time. They are the same ones whatever the size of a subgroup.
void hadamard(uint width) {
    uint quads = width / 4, block = quads & -quads, stride = 1;
    UNROLLED (k, HELD) {
        precise vec4 x = fma(row[k].yyww, vec4(1, -1, 1, -1), row[k].xxzz);
        x = fma(x.zwzw, vec4(1, 1, -1, -1), x.xyxy);
        row[k] = x;
    }
    for (; stride < min(block, min(SUBGROUP, THREADS)); stride *= 2)
        UNROLLED (k, HELD) row[k] = butterfly(row[k], subgroupShuffleXor(row[k], stride), THREAD, stride);
    for (; stride < block; stride *= 4) {
        barrier();
        UNROLLED (k, HELD) exchange[quad(k)] = row[k];
        barrier();
        UNROLLED (k, HELD) {
            uint i = quad(k), far = i ^ 2 * stride;
            row[k] = butterfly(row[k], exchange[i ^ stride], i, stride);
            if (2 * stride < block)
                row[k] = butterfly(row[k], butterfly(exchange[far], exchange[far ^ stride], i, stride), i,
                                   2 * stride);
        }
    }
}

// Starts the loads of one member's results for a slot, into place 0 or 1. Call it early.
void expect_results(uint place, bundle b, address results, uint slot, uint expert, uint member) {
    uint height = member_height(b, member);
    address at = row_at(results, slot, bundle_height(b)) + 4 * member_start(b, member);
    UNROLLED (k, HELD) next_results[place][k] = load_vec4(at, min(quad(k), height / 4 - 1));
    if (!bundle_coded(b)) return;
    UNROLLED (k, HELD)
        next_sv[place][k] = load_half_quad(member_at(b, expert, member) + sv_offset(b), k, height);
}

// Makes the row those results, rotated back.
void take_results(uint place, bundle b, uint member) {
    uint height = member_height(b, member);
    UNROLLED (k, HELD) row[k] = quad(k) < height / 4 ? next_results[place][k] : vec4(0);
    if (!bundle_coded(b)) return;
    hadamard(height);
    UNROLLED (k, HELD) row[k] = times(row[k], unpack_halves(next_sv[place][k]));
}

// Starts the load that round_input needs. Call it early.
void expect_input(bundle b, uint expert, uint member) {
    if (!bundle_coded(b)) return;
    UNROLLED (k, HELD) next_su[k] = load_half_quad(member_at(b, expert, member) + SU_OFFSET, k, b.width);
}

// Rotates the row, and rounds it to 8 bits in `rounded`. Returns their scale.
float round_input(bundle b) {
    UNROLLED (k, HELD) row[k] = times(row[k], unpack_halves(next_su[k]));
    hadamard(b.width);
    float reach = 0;
    UNROLLED (k, HELD)
        UNROLLED (i, 4) reach = combine(reach, abs(row[k][i]), true);
    reach = reduce(reach, true);
    precise float inverse = 1 / max(reach, 1e-30), scale = reach * (1.0 / 127);
    UNROLLED (k, HELD) rounded[k] = packSnorm4x8(times(row[k], vec4(inverse)));
    return scale;
}

// Makes the row one member's input for a slot.
void give_input(bundle b, address inputs, uint slot, uint member) {
    address at = input_at(b, inputs, slot, member);
    if (!bundle_coded(b)) {
        store_row(at, b.width);
        return;
    }
    float scale = round_input(b);
    UNROLLED (k, HELD)
        if (quad(k) < b.width / 4) store_uint(at, quad(k), rounded[k]);
    if (THREAD == 0) store_float(at, b.width / 4, scale);
}
