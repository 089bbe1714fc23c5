/* Embedding lookup, in any of its formats, which starts the residual. */
#include "backend/cuda/codec.cuh"

namespace {

constexpr int THREADS = 1024;

DEVICE float half_value(uint32_t bits) {
    return half2_unpack(bits).x;
}

/* A tied embedding is the head, in the matmuls' layout. This decodes the token's strip and keeps one row. */
DEVICE void embed_int5(const device_matrix &w, int token, int hidden, float factor, float *out) {
    const float scale = __ldg(w.scale) * w.gain * factor;
    for (int chunk = warp_index(); chunk * CHUNK < hidden; chunk += THREADS / WARP) {
        Int5::Raw raw;
        fetch_chunk<Int5>(raw, cursor_at<Int5>(w, 0, token / TILE, chunk));
        UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
            const Fragment f = Int5::decode(w.codebook, raw, q, 0);
            const int column = chunk * CHUNK + q * QUAD + lane_index() % 4 * TILE;
            if (lane_index() / 4 != token % TILE / 2 || column >= hidden) continue;
            UNROLL for (int i = 0; i < 8; i++) {
                const float2 pair = half2_unpack(token % 2 ? f.row[1].at[i] : f.row[0].at[i]);
                ((float2 *)(out + column))[i] = {pair.x * scale, pair.y * scale};
            }
        }
    }
}

DEVICE float embedding_value(const device_embedding &e, int token, int column, int hidden) {
    if (e.format == MATRIX_PLAIN) {
        const f16 *strip = (const f16 *)strip_data(e.matrix, 0, token / TILE);
        return half_value(__ldg(strip + plain_offset(token % TILE, column))) *
               (__ldg(e.matrix.scale) * e.matrix.gain);
    }
    const size_t at = (size_t)token * hidden + column;
    const uint32_t codes = __ldg(e.codes + at / 2);
    if (e.format == MATRIX_LUT4)
        return bf16_to_float(__ldg(e.tables + at / e.group * 16 + (codes >> at % 2 * 4 & 15)));
    const float low = half_value(__ldg(e.low + at / QUANT_GROUP)),
                high = half_value(__ldg(e.high + at / QUANT_GROUP));
    return low + (float)(at % 2 ? codes & 15 : codes >> 4) * (fmaxf(high - low, 1e-8F) / 15);
}

constexpr int MAILBOX_BLOCKS = MAILBOX_ROW_BYTES / (THREADS * sizeof(uint4));
static_assert(MAILBOX_BLOCKS * THREADS * sizeof(uint4) == MAILBOX_ROW_BYTES);

/* Grid: rows; one block, and more to clear a mailbox. It is a step's first kernel, so it has no pdl_wait. */
__global__ void __launch_bounds__(THREADS) embed(ARGUMENTS(embed_args) a) {
    pdl_launch_dependents();
    if (blockIdx.y) {
        ((uint4 *)a.mailbox)[(blockIdx.x * MAILBOX_BLOCKS + blockIdx.y - 1) * THREADS + threadIdx.x] = {
            ~0U, ~0U, ~0U, ~0U};
        return;
    }
    const device_embedding &e = a.table;
    const int token = a.rows[blockIdx.x].token;
    float *out = a.residual + (size_t)blockIdx.x * a.hidden;
    if (const float *given = a.rows[blockIdx.x].embedding) {
        for (int i = threadIdx.x; i < a.hidden; i += THREADS) out[i] = given[i];
        return;
    }
    const int first = e.first_exception ? __ldg(e.first_exception + token) : 0;
    const int end = e.first_exception ? __ldg(e.first_exception + token + 1) : 0;

    if (e.format == MATRIX_INT5) {
        embed_int5(e.matrix, token, a.hidden, a.scale, out);
    } else {
        UNROLL_BY(2) for (int i = threadIdx.x; i < a.hidden; i += THREADS) {
            out[i] = embedding_value(e, token, i, a.hidden) * a.scale;
        }
    }
    __syncthreads();
    for (int i = first + threadIdx.x; i < end; i += THREADS)
        out[__ldg(e.exception_column + i)] = __ldg(e.exception_value + i) * a.scale;
}

} // namespace

int kernels_architecture() {
    cudaFuncAttributes kernel = {};
    cudaFuncGetAttributes(&kernel, embed);
    return kernel.ptxVersion;
}

void launch_embed(const device_queue *q, int rows, const embed_args *a) {
    launch_serial<embed>(q, dim3(rows, a->mailbox ? 1 + MAILBOX_BLOCKS : 1), THREADS, 0, *a);
}
