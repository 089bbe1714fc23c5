/* From attention's products to its inputs: norms and rotary positions, then queries and the cache in FP16. */
#include "backend/cuda/transform.cuh"

namespace {

constexpr int SLICE = SLICE_THREADS * PIECE;

/* Turns the first rotary_dim values of each head. */
DEVICE void turn(Piece &x, const float2 *turns, int dim, int rotary_dim) {
    __shared__ __align__(16) float values[SLICE];
    const int half = rotary_dim / 2;
    x.store(values, SLICE, threadIdx.x);
    __syncwarp();
    UNROLL for (int i = 0; i < PIECE; i++) {
        const bool turned = dim + i < rotary_dim, second = dim + i >= half;
        const float2 by = turned ? turns[dim + i - second * half] : float2{1, 0};
        const float other = values[threadIdx.x * PIECE + i + (!turned ? 0 : second ? -half : half)];
        x.v[i] = fmaf(x.v[i], by.x, other * (second ? by.y : -by.y));
    }
}

/* Grid: rows; the slices of q, of k and of v. A head lies within a warp. */
__global__ void __launch_bounds__(SLICE_THREADS, 4) rope(ARGUMENTS(rope_args) a) {
    __shared__ float2 turns[MAX_HEAD_DIM / 2];
    admit_next_kernel();
    const attention_shape &s = a.shape;
    const device_row &row = a.rows[blockIdx.x];
    int which = 0, slice = blockIdx.y;
    while (slice * SLICE >= a.qkv[which].m) slice -= CEIL_DIV(a.qkv[which++].m, SLICE);
    if ((int)threadIdx.x < a.rotary_dim / 2) {
        const float angle = (float)(a.axis ? row.places[__ldg(a.axis + threadIdx.x)] : row.position) *
                            __ldg(a.frequency + threadIdx.x);
        const double turns_made = angle * (0.5 / M_PI); /* reduced here, since sincosf would need a stack */
        float sine, cosine;
        sincospif((float)(2 * (turns_made - rint(turns_made))), &sine, &cosine);
        turns[threadIdx.x] = {cosine * a.gain, sine * a.gain};
    }

    /* Where there are gates, each follows its head's query. */
    const int piece = own_piece(slice), lanes = s.head_dim / PIECE, dim = piece % lanes * PIECE;
    const int parts = which == 0 && a.gates ? 2 : 1, head = piece / lanes / parts;
    const bool is_gate = piece / lanes % parts;
    const float *weights = which == 0 ? a.q_norm : which == 1 ? a.k_norm : nullptr;
    const bool present = which ? head * s.head_dim < a.qkv[which].m : head < s.heads;
    const Piece norm = Piece::load(weights + (weights && which ? head / s.kv_heads * s.head_dim : 0),
                                   weights && present ? s.head_dim : 0, dim / PIECE);
    f16 *to = which == 0 ? a.queries + ((size_t)blockIdx.x * s.heads + head) * s.padded_dim
                         : (f16 *)(a.spans[row.span].pages[row.position / PAGE_KEYS] + s.page_offset) +
                               (((which - 1) * s.page_heads + head) * PAGE_KEYS + row.position % PAGE_KEYS) *
                                   s.padded_dim;
    const Unrotation from(a.qkv[which], piece, WideStage::PIECES);
    const WideStage stage(from, blockIdx.x, piece & -WideStage::PIECES, WideStage::PIECES);
    const uint4 sv = from.signs(0);
    await_previous_kernel(a);

    stage.run();
    __syncthreads();
    const Piece projected = from.finish(relay_at(0), blockIdx.x, sv);
    Piece x = projected;
    if (weights) {
        x *= rsqrtf(__fdividef(x.squares(lanes), s.head_dim) + a.eps);
        x *= norm;
    }
    if (which < 2) turn(x, turns, dim, a.rotary_dim);

    if (!present) return;
    if (is_gate) {
        projected.store(a.gates + ((size_t)blockIdx.x * s.heads + head) * s.head_dim, s.head_dim,
                        dim / PIECE);
    } else {
        ROLLED for (int d = dim; d < s.padded_dim; d += s.head_dim) {
            *(uint4 *)(to + d) = d == dim ? x.halves() : uint4{};
        }
    }
}

} // namespace

void launch_rope(const device_queue *q, int rows, const rope_args *a) {
    int slices = 0;
    for (const product &p : a->qkv) slices += CEIL_DIV(p.m, SLICE);
    launch<rope>(q, dim3(rows, slices), SLICE_THREADS, MAX_TRANSFORM * sizeof(f16), *a);
}
