// Trellis matmuls of one row. The grid is (block of strips, row). Four lanes share a tile, and each decodes
// four of its rows inside their dot products, so a simdgroup takes eight tiles at a time.
//
// The fused kernels make their own input, each threadgroup for itself, while its first tiles are on their way
// from memory. Threadgroup memory is:
//
//     | the spine's table | each simdgroup's 16 sums | room for row.metal, and then the input as halves |

INLINE context row_context(context t) {
    t.memory += GEMV_MEMORY / 16;
    return t;
}

// A lane's quarter of a tile's ring, and the word after it. The experts' has 3 + 1 words, and then its gamma.
struct quarter {
    uint words[9];
};

INLINE quarter load_quarter(strip s, context t, bool expert, uint column) {
    uint q = t.lane % 4;
    if (expert) {
        const device uint *ring = at<uint>(tile_at(s, column, 48));
        uint gamma = as_type<ushort>(gamma_at(s, column));
        return quarter{{ring[3 * q], ring[3 * q + 1], ring[3 * q + 2], ring[q == 3 ? 0 : 3 * q + 3], gamma}};
    }
    gpu_ptr ring = tile_at(s, column, 128);
    uint4 a = at<uint4>(ring)[2 * q], b = at<uint4>(ring)[2 * q + 1];
    return quarter{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, at<uint>(ring)[(8 * q + 8) % 32]}};
}

// The 16 activations that a tile meets.
struct tile_input {
    float4 quads[4];
};

INLINE tile_input input_of(context t, uint column) {
    const threadgroup uint4 *halves = memory_as<uint4>(t, GEMV_MEMORY) + 2 * (column % (GEMV_COLUMNS / 16));
    uint4 a = halves[0], b = halves[1];
    return tile_input{
        {widen(uint2(a.x, a.y)), widen(uint2(a.z, a.w)), widen(uint2(b.x, b.y)), widen(uint2(b.z, b.w))}};
}

INLINE float4 spine_dots(context t, quarter q, tile_input x, float4 sums) {
    UNROLLED (step, 8)
        UNROLLED (row, 4) {
            uint word = 2 * row + step / 4;
            half2 z = spine_pair(t, q.words[word], q.words[word + 1], step % 4);
            float4 quad = x.quads[step / 2];
            sums[row] =
                fma(float(z.y), quad[step % 2 * 2 + 1], fma(float(z.x), quad[step % 2 * 2], sums[row]));
        }
    return sums;
}

// One step's eight weights times `low` and `high`. All but the first, which has the sign, keep their bias.
INLINE float expert_step(uint hash, uint entry, float4 low, float4 high, float sum) {
    half2 a = low_nibbles(entry), b = high_nibbles(entry);
    half2 c = low_nibbles(entry >> 8), d = high_nibbles(entry >> 8);
    float first = float(a.x) - LOW_BIAS;
    sum =
        dot_add(float4((hash & 0x8000) != 0 ? -first : first, float(b.x), float(c.x), float(d.x)), low, sum);
    return dot_add(float4(float(a.y), float(b.y), float(c.y), float(d.y)), high, sum);
}

INLINE int4 expert_dots(const device uint *table, quarter q, tile_input x, float gamma_gain) {
    uint w[4]; // the ring with its earliest bit highest
    UNROLLED (i, 4) w[i] = q.words[i] << 16 | q.words[i] >> 16;
    uint hashes[8] = {w[0] >> 16,
                      w[0] >> 4,
                      w[0] << 8 | w[1] >> 24,
                      w[1] >> 12,
                      w[1],
                      w[1] << 12 | w[2] >> 20,
                      w[2] >> 8,
                      w[2] << 4 | w[3] >> 28};
    uint entries[8];
    UNROLLED (i, 8) {
        hashes[i] = hash_of(hashes[i]);
        entries[i] = table[hashes[i] >> 1 & 16383];
    }
    float4 firsts = x.quads[0] + x.quads[2], all = firsts + (x.quads[1] + x.quads[3]);
    float bias = fma(all.x - firsts.x + all.z, LOW_BIAS, (all.y + all.w) * HIGH_BIAS);
    float gamma = float(as_type<half>(ushort(q.words[4]))) * gamma_gain;
    int4 sums;
    UNROLLED (row, 4) {
        float sum = expert_step(hashes[2 * row], entries[2 * row], x.quads[0], x.quads[1], -bias);
        sum = expert_step(hashes[2 * row + 1], entries[2 * row + 1], x.quads[2], x.quads[3], sum);
        sums[row] = weighted_tile(sum, gamma);
    }
    return sums;
}

struct gemv_state {
    strip s;
    bool expert; // the code, or else the spine's
    uint column;
    quarter codes;
};

INLINE bool has_expert_code(constant trellis_job &job) {
    return matrix_format_id(shape_of(job.args.w)) == FORMAT_EXPERT;
}

// Starts the first loads.
INLINE gemv_state begin_gemv(constant trellis_job &job, context t, uint block, uint expert) {
    gemv_state g;
    g.s = strip_at(job, t, block, expert);
    g.expert = has_expert_code(job);
    if (!g.expert) load_spine_table(t, job.args.codebook);
    g.column = 8 * g.s.slice + t.lane / 4;
    g.codes = load_quarter(g.s, t, g.expert, min(g.column, g.s.columns - 1));
    return g;
}

// Up to column `end`. Each iteration loads the next tiles before it multiplies.
template <bool EXPERT>
INLINE int4 strip_dots(constant trellis_job &job, context t, thread gemv_state &g, uint end) {
    float4 exact = float4(0.0f); // a lane has at most an eighth of GEMV_COLUMNS terms
    int4 sums = int4(0);
    while (g.column < end) {
        quarter codes = g.codes;
        tile_input x = input_of(t, g.column);
        g.column += 8 * g.s.slices;
        if (g.column < g.s.columns) g.codes = load_quarter(g.s, t, EXPERT, g.column);
        if (EXPERT)
            sums += expert_dots(at<uint>(job.args.codebook), codes, x, g.s.part.gamma_gain);
        else
            exact = spine_dots(t, codes, x, exact);
    }
    return EXPERT ? sums : int4(exact);
}

// The caller has written the input, up to column `end`, to threadgroup memory.
INLINE int4 gemv_dots(constant trellis_job &job, context t, thread gemv_state &g, uint end) {
    sync_threads();
    return g.expert ? strip_dots<true>(job, t, g, end) : strip_dots<false>(job, t, g, end);
}

INLINE void finish_gemv(constant trellis_job &job, context t, gemv_state g, int4 sums, uint row,
                        float input_scale) {
    UNROLLED_STRIDES (stride, 4, LANES) sums += simd_shuffle_xor(sums, ushort(stride));
    if (t.lane < 4) memory_as<int4>(t, SPINE_TABLE_BYTES)[4 * t.simdgroup + t.lane] = sums;
    sync_threads();
    if (t.index < 16u << job.strip_bits)
        store_trellis(job, g.s, row, t.index, memory_as<int>(t, SPINE_TABLE_BYTES), 16, input_scale);
}

// The dot products too, for a row that is still to be rotated.
INLINE void rotate_and_finish(constant trellis_job &job, context t, gemv_state g, uint row, row_scales<2> su,
                              row_values<2> x) {
    quantized_row<2> q = rotated(row_context(t), job.args.w.in_dim, su, x);
    sync_threads();
    UNROLLED (k, 2)
        if (quad_index(t, k) < job.args.w.in_dim / 4)
            memory_as<half4>(t, GEMV_MEMORY)[quad_index(t, k)] = integers_of(q.quads[k]);
    int4 sums = gemv_dots(job, t, g, g.s.columns);
    finish_gemv(job, t, g, sums, row, q.scale);
}

INLINE uint side_index(constant gemv_launch &l, context t) {
    return (t.group.x - l.job.blocks) * t.simdgroups + t.simdgroup;
}

INLINE void gemv(constant gemv_launch &l, context t) {
    if (t.group.x >= l.job.blocks) {
        const device float4 *x = at<float4>(row_at(l.side.inputs, t.group.y, l.side.w.in_dim));
        side_output(l.side, t, side_index(l, t), t.group.y, x);
        return;
    }
    constant matmul_args &a = l.job.args;
    row_group group = group_at(a, t.group.y, 1);
    if (group.count == 0) return;
    uint row = row_of(a, group, 0);
    gemv_state g = begin_gemv(l.job, t, t.group.x, group.expert);
    gpu_ptr input = input_at(shape_of(a.w), a.inputs, row, g.s.block.part);
    float input_scale = *at<float>(input + a.w.in_dim);
    int4 sums = int4(0);
    for (uint first = 0; first < g.s.columns; first += GEMV_COLUMNS / 16) {
        uint count = min(g.s.columns - first, GEMV_COLUMNS / 16);
        if (first > 0) sync_threads();
        for (uint column = t.index; column < count; column += t.threads) {
            uint4 bytes = at<uint4>(input)[first + column];
            UNROLLED (i, 4) memory_as<half4>(t, GEMV_MEMORY)[4 * column + i] = integers_of(bytes[i]);
        }
        sums += gemv_dots(l.job, t, g, first + count);
    }
    finish_gemv(l.job, t, g, sums, row, input_scale);
}

// add_norm, and gemv.
INLINE void norm_gemv(constant norm_gemv_launch &l, context t) {
    constant trellis_job &job = l.gemv.job;
    uint row = t.group.y;
    bool is_side = t.group.x >= job.blocks;
    gpu_ptr previous_sv = load_part(shape_of(l.norm.args.previous), 0, 0).sv;
    gemv_state g = {};
    if (!is_side) g = begin_gemv(job, t, t.group.x, 0);
    row_scales<2> su = load_scales<2>(t, g.s.part.su, job.args.w.in_dim);
    row_values<2> x = normed_row<2>(l.norm, row_context(t), previous_sv, row, t.group.x == 0);
    if (is_side) {
        share_row(row_context(t), l.norm.hidden, x);
        sync_threads();
        side_output(l.gemv.side, t, side_index(l.gemv, t), row, row_context(t).memory);
    } else {
        rotate_and_finish(job, t, g, row, su, x);
    }
}

// route, and the experts' gate-up. The grid is (block of strips, rank of the expert, token).
INLINE void route_gemv(constant route_gemv_launch &l, context t) {
    constant route_args &a = l.route;
    uint rank = t.group.y, token = t.group.z;
    row_values<2> x = load_row<2>(t, row_at(a.normed, token, a.hidden), a.hidden);
    uint expert = routed_expert(a, row_context(t), token, rank, t.group.x == 0);
    gemv_state g = begin_gemv(l.job, t, t.group.x, expert);
    rotate_and_finish(l.job, t, g, token * a.top_k + rank, load_scales<2>(t, g.s.part.su, a.w.in_dim), x);
}

// swiglu_rotate, and a down or output projection. The second job's rows follow the first's in the grid.
INLINE void swiglu_gemv(constant swiglu_gemv_launch &l, context t) {
    uint which = uint(t.group.y >= l.jobs[0].args.rows), row = t.group.y - which * l.jobs[0].args.rows;
    constant swiglu_rotate_args &a = l.sources[which];
    constant trellis_job &job = l.jobs[which];
    if (t.group.x >= job.blocks) return;
    swiglu_source source = source_of(a, row);
    gemv_state g = begin_gemv(job, t, t.group.x, source.expert);
    row_scales<2> su = load_scales<2>(t, g.s.part.su, a.w.in_dim);
    rotate_and_finish(job, t, g, row, su, swiglu_row<2>(a, row_context(t), source, row));
}
