/* From the QKV matmuls' outputs to attention's inputs: unrotates, applies QK-norm and RoPE, and writes the
 * queries and the KV cache in FP16. */
#include "backend/cuda/hadamard.cuh"

namespace {

constexpr int SLICE = SLICE_THREADS * PIECE;

/* RoPE on the first rotary_dim values of each head, NeoX style. `dim` is where `x` starts in its head, and
 * `factors` are those of its values. */
DEVICE void apply_rope(Piece &x, const float2 *factors, int dim, int rotary_dim) {
    __shared__ float values[PIECE][SLICE_THREADS];
    const int half = rotary_dim / 2;
    UNROLL for (int i = 0; i < PIECE; i++) values[i][threadIdx.x] = x.v[i];
    __syncwarp();
    auto offset_of = [](int i) { return (i & (PIECE - 1)) * SLICE_THREADS + (i >> 3); };
    UNROLL for (int i = 0; i < PIECE; i++) {
        const float partner =
            (&values[0][threadIdx.x])[dim < half - i ? offset_of(i + half) : offset_of(i - half)];
        x.v[i] = fmaf(x.v[i], factors[i].x, partner * factors[i].y);
    }
}

/* What a head's value at `dim` is multiplied by, and what its partner is: a cosine, and a sine with its sign.
 */
DEVICE float2 rope_factors(const qk_norm_rope_args &a, const device_row &row, int dim) {
    if (dim >= a.rotary_dim) return {1, 0};
    const bool second = dim >= a.rotary_dim / 2;
    const int i = dim - second * (a.rotary_dim / 2);
    const float angle =
        (float)(a.axis ? row.position_ids[__ldg(a.axis + i)] : row.position) * __ldg(a.frequency + i);
    const double revolutions = angle * (0.5 / M_PI); /* reduced here, since sincosf would need a stack */
    float sine, cosine;
    sincospif((float)(2 * (revolutions - rint(revolutions))), &sine, &cosine);
    return {cosine * a.gain, (second ? sine : -sine) * a.gain};
}

struct Args : qk_norm_rope_args {
    static constexpr bool BIASED = false;
    int row_count;
};

struct BiasedArgs : qk_norm_rope_args {
    static constexpr bool BIASED = true;
    int row_count;
    const float *bias[3];
};

/* The blocks that share an SM. One that takes several rows needs more registers. */
constexpr int blocks_for(bool loops) {
    return loops ? 3 : 4;
}

/* Grid: rows, or fewer if each block LOOPS over several, and then nothing is posted; the slices of q, of k
 * and of v. A head lies within a warp. `which` is 0 for q, 1 for k and 2 for v. */
template <bool LOOPS, class A>
__global__ void __launch_bounds__(SLICE_THREADS, blocks_for(LOOPS)) qk_norm_rope(ARGUMENTS(A) a) {
    static_assert(MAX_HEAD_DIM <= SLICE_THREADS);
    __shared__ __align__(16) float2 factors[2][MAX_HEAD_DIM];
    pdl_launch_dependents();
    const attention_shape &s = a.shape;
    int which = 0, slice = blockIdx.y;
    while (slice * SLICE >= a.qkv[which].m) slice -= CEIL_DIV(a.qkv[which++].m, SLICE);

    /* Where there are gates, each follows its head's query. */
    const int piece = own_piece(slice), lanes = s.head_dim / PIECE, dim = (piece & (lanes - 1)) * PIECE;
    const int gated = which == 0 && a.gates, part = piece >> count_bits(lanes - 1), head = part >> gated;
    const bool present = head < (which ? a.layers * s.kv_heads : s.heads), is_gate = part & gated;
    const bool warp_has_heads = __ballot_sync(ALL_LANES, present),
               warp_has_qk = __ballot_sync(ALL_LANES, which < 2 && !is_gate);
    const float *weights = which == 0 ? a.q_norm : which == 1 ? a.k_norm : nullptr;
    const Piece norm = Piece::load(weights + (weights && which ? head / s.kv_heads * s.head_dim : 0),
                                   weights && present ? s.head_dim : 0, dim / PIECE);
    const Unrotation from(a.qkv[which], piece, RowStager::PIECES);
    const RowStager stage(from, LOOPS ? 0 : blockIdx.x, piece & -RowStager::PIECES, RowStager::PIECES);
    const uint4 sv = from.signs(0);

    NO_UNROLL for (int index = blockIdx.x, buffer = 0; index < a.row_count; index += gridDim.x, buffer ^= 1) {
        const device_row &row = a.rows[index];
        if (which < 2 && (int)threadIdx.x < s.head_dim)
            factors[buffer][threadIdx.x] = rope_factors(a, row, threadIdx.x);
        f16 *const to = materialize(
            which == 0 ? a.queries + (unsigned)((index * s.heads + head) * s.padded_dim)
                       : (f16 *)(a.spans[row.span].block_table[row.position / PAGE_KEYS] + s.page_offset) +
                             (((which - 1) * s.page_heads + head) * PAGE_KEYS + row.position % PAGE_KEYS) *
                                 s.padded_dim);
        const int qkv_head = index * qkv_heads(&s) + (which ? s.heads + (which - 1) * s.kv_heads : 0) + head;
        f16 *const posted = materialize(
            !LOOPS && a.posted_qkv ? a.posted_qkv + (unsigned)(qkv_head * s.padded_dim) : nullptr);
        uint4 *const staging = staging_at(buffer * RowStager::ITERS);
        const bool polls = !LOOPS && a.posted;
        if (!LOOPS) scheduling_barrier(touch(a));
        if (!polls) pdl_wait();

        stage.run(staging, LOOPS ? index : 0, polls);
        __syncthreads();
        if (warp_has_heads) {
            const Piece projected = from.finish(staging, index, sv);
            Piece x = projected;
            if constexpr (A::BIASED)
                x.add(Piece::load(a.bias[which], present ? a.qkv[which].m : 0, piece), 1);
            if (warp_has_qk && weights) {
                x *= rsqrtf(__fdividef(x.squares(lanes), s.head_dim) + a.eps);
                x *= norm;
            }
            if (warp_has_qk) apply_rope(x, &factors[buffer][dim], dim, a.rotary_dim);
            if (present && is_gate)
                projected.store(a.gates + (unsigned)((index * s.heads + head) * s.head_dim), s.head_dim,
                                dim / PIECE);
            NO_UNROLL for (int d = dim; present && !is_gate && d < s.padded_dim; d += s.head_dim) {
                const uint4 halves = d == dim ? x.halves() : uint4{};
                post_if(posted, (uint4 *)(posted + d), halves);
                *(uint4 *)(to + d) = halves;
            }
        }
        if (!LOOPS) break;
    }
    if (a.posted) pdl_wait();
}

template <class A> void launch_rows(const device_queue *q, const A &a) {
    int slices = 0;
    for (const matmul_output &p : a.qkv) slices += CEIL_DIV(p.m, SLICE);
    if (a.posted || a.row_count * slices <= blocks_for(false) * q->sm_count)
        return launch_slices<qk_norm_rope<false, A>>(q, dim3(a.row_count, slices), SLICE_THREADS,
                                                     RowStager::ITERS, a);
    const dim3 grid(MAX(blocks_for(true) * q->sm_count / slices, 1), slices);
    launch_slices<qk_norm_rope<true, A>>(q, grid, SLICE_THREADS, 2 * RowStager::ITERS, a);
}

} // namespace

void launch_qk_norm_rope(const device_queue *q, int rows, const qk_norm_rope_args *a) {
    launch_rows(q, Args{*a, rows});
}

void launch_biased_qk_norm_rope(const device_queue *q, int rows, const qk_norm_rope_args *a,
                                const float *const bias[3]) {
    launch_rows(q, BiasedArgs{*a, rows, {bias[0], bias[1], bias[2]}});
}
