/* Gated DeltaNet's kernels: delta_step decodes, delta_verify takes draft tokens, delta_commit replays those
 * that are accepted, and delta_scan prefills.
 *
 * A sequence's state holds, for each head, the matrix as of the last full chunk and the inputs since. So a
 * decoded token reads half of the matrix's bits, and only every sixteenth needs the rest and writes it. */
#include "backend/cuda/conv1d.cuh"
#include "backend/cuda/delta_rule.cuh"

namespace {

constexpr int THREADS = DELTA_CHUNK * HEAD_PIECES;
static_assert(THREADS == SLICE_THREADS && sizeof(DeltaChunk) - offsetof(DeltaChunk, k) == OPEN_CHUNK_BYTES);

/* One thread's part of a DeltaChunk: number 16r + p is piece p of row r. */
struct Cell {
    int r;
    int p;
    int slot;

    DEVICE Cell(unsigned number = threadIdx.x)
        : r(number / HEAD_PIECES), p(number % HEAD_PIECES), slot(p ^ r % 8) {}
};

/* One head of one span. */
struct Head {
    const deltanet_args &a;
    const device_span span;
    const int warp = warp_index(); /* which sixteen of the values are the warp's */
    const int index = blockIdx.x;
    const int key_head = materialize(index / (a.value_heads / a.key_heads));
    const int end = span.position + span.rows;
    const int width = a.value_heads * a.value_dim;
    uint8_t *const memory = span.state + a.state_offset + index * head_state_bytes(a.value_dim);
    const bool has_values = warp * 16 < a.value_dim;

    /* The state holds no matrix until its first chunk is full. */
    DEVICE bool has_matrix() const {
        return has_values && span.position >= DELTA_CHUNK;
    }
    DEVICE bool fills_chunk() const {
        return end / DELTA_CHUNK > span.position / DELTA_CHUNK;
    }

    /* Where the state has the lane's part of the warp's tile i. */
    DEVICE uint4 *rounded(int i) const {
        return (uint4 *)(memory + OPEN_CHUNK_BYTES) + ((has_values ? warp : 0) * KEY_TILES + i) * WARP +
               lane_index();
    }
    DEVICE uint4 *remainders(int i) const {
        return rounded(i) + a.value_dim * HEAD_PIECES;
    }
    DEVICE uint4 fetch_remainders(int i) const {
        return has_matrix() && fills_chunk() ? __ldcg(remainders(i)) : uint4{};
    }
    DEVICE StoredTile fetch_tile(int i) const {
        return {has_matrix() ? __ldcg(rounded(i)) : uint4{}, fetch_remainders(i)};
    }
    DEVICE void store_tile(int i, const Tile16 &x) const {
        const StoredTile split = StoredTile::of(x);
        *rounded(i) = split.rounded, *remainders(i) = split.remainders;
    }

    /* Where the state has a part of the open chunk. */
    DEVICE uint4 *stored_at(const DeltaChunk &chunk, const void *part) const {
        return (uint4 *)(memory + (int)((const uint8_t *)part - (const uint8_t *)chunk.k));
    }

    /* The first piece of the head's query (0), key (1) or value (2) among the channels. */
    DEVICE int first_piece(int which) const {
        return (unsigned)(which * a.key_heads * a.key_dim +
                          (which < 2 ? key_head * a.key_dim : index * a.value_dim)) /
               PIECE;
    }

    /* Of the heads that share a query and a key, the first stores them. */
    DEVICE bool owns(int which) const {
        return which == 2 || index * a.key_heads == key_head * a.value_heads;
    }

    /* Starts loading a cell of the chunk at position `first`. Rows before the span come from the state,
     * those up to `known` from conv_out, and the rest are zeros. */
    DEVICE void load(DeltaChunk &chunk, int first, int known, Cell cell = {}) const {
        const auto [r, p, slot] = cell;
        if (first + r < span.position) {
            chunk.q[r][slot] = {};
            cp_async(&chunk.k[r][slot], stored_at(chunk, &chunk.k[r][slot]));
            cp_async(&chunk.v[r][slot], stored_at(chunk, &chunk.v[r][slot]));
            if (p == 0) cp_async(&chunk.g_beta[r], stored_at(chunk, &chunk.g_beta[r]));
            return;
        }
        const bool fresh = first + r < known, keys = fresh && p * PIECE < a.key_dim;
        const unsigned row = fresh ? first_input(a, span) + first + r - span.position : 0,
                       piece = row * (a.channels / PIECE) + p;
        const uint4 *channels = (const uint4 *)a.conv_out;
        cp_async(&chunk.q[r][slot], channels + (piece + first_piece(0)), keys);
        cp_async(&chunk.k[r][slot], channels + (piece + first_piece(1)), keys);
        cp_async(&chunk.v[r][slot], channels + (piece + first_piece(2)), fresh && p * PIECE < a.value_dim);
        if (p == 0)
            cp_async(&chunk.g_beta[r], (const float4 *)a.g_beta + (row * a.value_heads + index), fresh);
    }

    /* Stores a cell to the state, if it is in one of the span's rows and the span leaves the chunk open. */
    DEVICE void store_open(const DeltaChunk &chunk, int first, Cell cell = {}) const {
        const auto [r, p, slot] = cell;
        if (first + DELTA_CHUNK <= end || first + r < span.position || first + r >= end) return;
        *stored_at(chunk, &chunk.k[r][slot]) = chunk.k[r][slot];
        *stored_at(chunk, &chunk.v[r][slot]) = chunk.v[r][slot];
        if (p == 0) *(float4 *)stored_at(chunk, &chunk.g_beta[r]) = chunk.g_beta[r];
    }

    /* The warp's outputs for the chunk at position `first`. If the span fills it, `state` moves past it. */
    DEVICE Tile16 run_chunk(const DeltaChunk &chunk, const ChunkMatrices &matrices,
                            Tile16 (&state)[KEY_TILES], int first) const {
        ChunkStep chunk_step = {chunk};
        UNROLL for (int i = 0; i < KEY_TILES; i++) chunk_step.read(i, state[i].as_a());
        chunk_step.solve(matrices, warp);
        if (first + DELTA_CHUNK <= end) {
            const StateUpdate advance(chunk_step, matrices);
            UNROLL for (int i = 0; i < KEY_TILES; i++) state[i] = advance(i, state[i]);
        }
        return chunk_step.out;
    }

    /* Where the lane's outputs go, for the span's first row. */
    DEVICE float *outputs() const {
        return materialize(a.mixer_out + ((size_t)span.first_row * width + index * a.value_dim + warp * 16 +
                                          Tile16::row(0)));
    }
    DEVICE void store(float *outputs, Tile16 &out, int first) const {
        UNROLL for (int e = 0; e < 8; e++) {
            const unsigned row = first + Tile16::column(e) - span.position;
            store_if(row < (unsigned)span.rows, outputs + row * width + e / 2 % 2 * 8,
                     out[e] * a.query_scale);
        }
    }
};

/* ---- Decoding: one row for each span ---- */

SHARED_INLINE int staging_pieces(const deltanet_args &a) {
    int pieces = RowStager::PIECES;
    while (pieces * PIECE < a.qkv.m) pieces *= 2;
    return pieces;
}

/* Puts a head's new row in its open chunk. Three warps convolve the 256 channels around its query, key and
 * value, and the others have none. The matrix is requested last, and is not needed until the end. */
template <class LoadState>
DEVICE void conv1d_head(const deltanet_args &a, const Head &head, DeltaChunk &chunk, int slots,
                        LoadState load_matrix) {
    const int row = blockIdx.y, position = head.span.position, r = position % DELTA_CHUNK;
    const int which = head.warp,
              first_piece = which < 3 ? head.first_piece(which) : ROUND_UP(a.channels, CHUNK) / PIECE;
    const int piece = (first_piece & -WARP) + lane_index(), p = piece - first_piece;
    const bool in_head = p >= 0 && p * PIECE < (which < 2 ? a.key_dim : a.value_dim);
    const bool writes_state = head.owns(which);
    const GBeta g_beta = {a, head.index};
    __shared__ GBeta::Constants constants; /* there are no registers to spare */
    if (threadIdx.x == 3 * WARP) constants = g_beta.constants();
    Conv1d conv(a, head.span, piece);
    conv.load_state(position);
    head.load(chunk, position - r, position);
    cp_async_commit();
    load_matrix();
    cp_async_commit();
    const uint4 past_sum = materialize(conv.past_sum());
    const Unrotation from(a.qkv, piece, slots);
    const uint4 sv = from.signs(0);
    const RowStager stage(from, row, 0, slots);
    pdl_wait(a);

    const float2 ab = which == 3 ? g_beta.fetch(row) : float2{};
    stage.run();
    NO_UNROLL for (int first = RowStager::PIECES; first * PIECE < a.qkv.m; first += RowStager::PIECES) {
        RowStager(from, row, first, slots).run();
    }
    cp_async_wait<1>();
    __syncthreads();
    if (which < 3) {
        const uint4 x = from.finish(staging_at(0), row, sv).halves(), y = conv.apply(past_sum, x);
        if (in_head) (which == 0 ? chunk.q : which == 1 ? chunk.k : chunk.v)[r][p ^ r % 8] = y;
        if (in_head && writes_state) *conv.state_at(position) = x;
    }
    if (threadIdx.x == 3 * WARP) chunk.g_beta[r] = GBeta::derive(constants, ab);
}

/* Grid: heads, spans. The matrix waits in shared memory, in FP16. */
__global__ void __launch_bounds__(THREADS, 4) delta_step(ARGUMENTS(deltanet_args) a) {
    __shared__ DeltaChunk chunk;
    __shared__ ChunkMatrices matrices;
    pdl_launch_dependents();
    const Head head = {a, a.spans[blockIdx.y]};
    const int position = head.span.position, r = position % DELTA_CHUNK, slots = staging_pieces(a);
    uint4 *const state = &staging_at(0)[slots + threadIdx.x];
    conv1d_head(a, head, chunk, slots, [&] {
        UNROLL for (int i = 0; i < KEY_TILES; i++)
            cp_async(&state[i * THREADS], head.rounded(i), head.has_matrix());
        if (head.has_matrix() && head.fills_chunk())
            warp_prefetch(head.remainders(0) - lane_index(), KEY_TILES * WARP * sizeof(uint4));
    });
    cp_async_wait<0>();
    __syncthreads();

    /* While the first warps derive the matrices, the next ones read the state for them too. */
    constexpr int PARTS = ChunkMatrices::PARTS;
    ChunkStep chunk_step = {chunk};
    float4 *const handed = (float4 *)staging_at(0) + threadIdx.x % (PARTS * WARP);
    if (head.warp < PARTS) {
        matrices.derive(chunk, head.warp);
    } else {
        NO_UNROLL for (int back = head.warp < 2 * PARTS ? PARTS * WARP : 0; back >= 0; back -= PARTS * WARP) {
            chunk_step.error = chunk_step.out = {};
            UNROLL for (int i = 0; i < KEY_TILES; i++) chunk_step.read(i, state[i * THREADS - back]);
            if (back)
                chunk_step.error.store(handed, THREADS), chunk_step.out.store(handed + PARTS * WARP, THREADS);
        }
    }
    __syncthreads();
    if (head.warp < PARTS)
        chunk_step.error.load(handed, THREADS), chunk_step.out.load(handed + PARTS * WARP, THREADS);
    if (head.has_values) {
        chunk_step.solve(matrices, head.warp);
        float *const outputs = head.outputs();
        UNROLL for (int h = 0; h < 2; h++) store_if(lane_index() % 4 == r % 8 / 2, outputs + h * 8,
                                                    chunk_step.out.in_column(r, h) * a.query_scale);
    }
    if (!head.fills_chunk()) return head.store_open(chunk, position - r);
    if (!head.has_values) return;

    const StateUpdate advance(chunk_step, matrices);
    uint4 next = head.fetch_remainders(0);
    NO_UNROLL for (int i = 0; i < KEY_TILES; i++) {
        const StoredTile stored = {state[i * THREADS], next};
        if (i + 1 < KEY_TILES) next = head.fetch_remainders(i + 1);
        head.store_tile(i, advance(i, stored.joined()));
    }
}

/* ---- Verification: spans of up to a chunk's length, which so lie in one chunk or two ---- */

/* The convolution for a head's query, key and value. */
struct HeadConv {
    uint4 taps[3][CONV_TAPS][HEAD_PIECES];
    uint4 inputs[3][CONV_STATE_ROWS + DELTA_CHUNK][HEAD_PIECES];

    DEVICE static bool has(const deltanet_args &a, int which, int p) {
        return p * PIECE < (which < 2 ? a.key_dim : a.value_dim);
    }

    /* Starts loading the taps, and the inputs before the span. */
    DEVICE void load_past(const Head &head, Cell cell = {}) {
        const deltanet_args &a = head.a;
        const int which = cell.r / CONV_TAPS, i = cell.r % CONV_TAPS,
                  position = head.span.position - CONV_STATE_ROWS + i;
        if (which >= 3) return;
        const bool present = has(a, which, cell.p);
        const int piece = present ? head.first_piece(which) + cell.p : 0;
        cp_async(&taps[which][i][cell.p], (const uint4 *)(a.conv + i * a.channels) + piece, present);
        if (i < CONV_STATE_ROWS)
            cp_async(&inputs[which][i][cell.p], ConvState(a, head.span, piece).state_at(max(position, 0)),
                     present && position >= 0);
    }
    /* `row` is where the inputs of the span's row cell.r are. */
    DEVICE void load_row(const Head &head, const uint4 *row, Cell cell = {}) {
        uint4 x[3];
        UNROLL for (int which = 0; which < 3; which++) {
            x[which] = cell.r < head.span.rows && has(head.a, which, cell.p)
                           ? __ldcg(row + head.first_piece(which))
                           : uint4{};
        }
        UNROLL for (int which = 0; which < 3; which++) {
            inputs[which][CONV_STATE_ROWS + cell.r][cell.p] = x[which];
        }
    }

    /* Puts the span's rows in their chunks, and in their replay records. Half a warp takes a row's q, k or v.
     */
    DEVICE void run(const Head &head, DeltaChunk *chunks, Cell cell = {}) const {
        const deltanet_args &a = head.a;
        NO_UNROLL for (int item = cell.r; (item & ~1) < 3 * head.span.rows; item += DELTA_CHUNK) {
            const int which = item % 3, row = item / 3, r = head.span.position % DELTA_CHUNK + row;
            uint4 y = {};
            UNROLL for (int i = 0; i < CONV_TAPS; i++) {
                y = add_tap(y, taps[which][i][cell.p], inputs[which][row + i][cell.p]);
            }
            y = activate(a, y, which == 2);
            if (row >= head.span.rows || !has(a, which, cell.p)) continue;
            DeltaChunk &chunk = chunks[r / DELTA_CHUNK];
            (which == 0 ? chunk.q : which == 1 ? chunk.k : chunk.v)[r % DELTA_CHUNK][cell.p ^ r % 8] = y;
            if (head.span.replay_row >= 0 && head.owns(which))
                ((uint4 *)(a.conv_out + (size_t)(first_input(a, head.span) + row) *
                                            a.channels))[head.first_piece(which) + cell.p] = y;
        }
    }
};

struct VerifyShared {
    DeltaChunk chunks[2];
    ChunkMatrices matrices[2];
    device_span span;
    uint4 rounded[KEY_TILES][THREADS];
    union {
        HeadConv conv;
        uint4 remainders[KEY_TILES][THREADS];
    };
};

/* One head of a span that verifies, or that has one row and advances the state. */
struct ShortHead : Head {
    const int first = span.position & -DELTA_CHUNK;
    const bool crosses = end > first + DELTA_CHUNK; /* into a second chunk */
    const bool commits = span.replay_row < 0;
    const bool advances = crosses || (commits && fills_chunk());
};

/* Fills the chunks. As in delta_step, all that comes from the state is loaded while earlier kernels run. */
DEVICE void conv1d_span(const deltanet_args &a, const ShortHead &head, VerifyShared &shared) {
    const Cell cell;
    const int position = head.span.position, first = head.first;
    if (threadIdx.x == 0) shared.span = head.span;
    head.load(shared.chunks[0], first, position);
    if (head.crosses) head.load(shared.chunks[1], first + DELTA_CHUNK, position);
    shared.conv.load_past(head);
    cp_async_commit();
    UNROLL for (int i = 0; i < KEY_TILES; i++)
        cp_async(&shared.rounded[i][threadIdx.x], head.rounded(i), head.has_matrix());
    cp_async_commit();
    if (head.advances && head.has_matrix())
        warp_prefetch(head.remainders(0) - lane_index(), KEY_TILES * WARP * sizeof(uint4));

    /* The last warp has the least to convolve, so its lanes take the rows' g and beta. */
    const GBeta g_beta = {a, head.index};
    const GBeta::Constants constants = g_beta.constants();
    const unsigned gate_row = threadIdx.x - (THREADS - WARP);
    const bool has_gates = gate_row < (unsigned)head.span.rows;
    const uint4 *const inputs = materialize(kept_input(a, head.span, cell.r, cell.p));
    pdl_wait(a);

    const float2 ab = has_gates ? g_beta.fetch(head.span.first_row + gate_row) : float2{};
    shared.conv.load_row(head, inputs);
    cp_async_wait<1>();
    __syncthreads();
    shared.conv.run(head, shared.chunks);
    if (has_gates) {
        const int r = position - first + gate_row;
        const float4 gates = shared.chunks[r / DELTA_CHUNK].g_beta[r % DELTA_CHUNK] =
            GBeta::derive(constants, ab);
        if (!head.commits)
            ((float4 *)a.g_beta)[(first_input(a, head.span) + gate_row) * a.value_heads + head.index] = gates;
    }
}

/* Grid: heads, spans. */
__global__ void __launch_bounds__(THREADS, 4) delta_verify(ARGUMENTS(deltanet_args) a) {
    auto &shared = *(VerifyShared *)shared_memory();
    pdl_launch_dependents();
    conv1d_span(a, {{a, a.spans[blockIdx.y]}}, shared);
    __syncthreads();

    const ShortHead head = {{a, shared.span}}; /* afresh, or registers would spill */
    if (head.advances) {
        UNROLL for (int i = 0; i < KEY_TILES; i++)
            cp_async(&shared.remainders[i][threadIdx.x], head.remainders(i), head.has_matrix());
    }
    cp_async_commit();
    const int derived = head.warp / ChunkMatrices::PARTS;
    if (derived <= head.crosses)
        shared.matrices[derived].derive(shared.chunks[derived], head.warp % ChunkMatrices::PARTS);
    cp_async_wait<1>();
    ChunkStep step = {shared.chunks[0]};
    UNROLL for (int i = 0; i < KEY_TILES; i++) step.read(i, shared.rounded[i][threadIdx.x]);
    __syncthreads();
    if (head.commits) head.store_open(shared.chunks[0], head.first);
    cp_async_wait<0>();
    if (!head.has_values) return;

    step.solve(shared.matrices[0], head.warp);
    head.store(head.outputs(), step.out, head.first);
    if (!head.advances) return;

    const StateUpdate advance(step, shared.matrices[0]);
    auto advanced = [&](int i) {
        return advance(
            i, StoredTile{shared.rounded[i][threadIdx.x], shared.remainders[i][threadIdx.x]}.joined());
    };
    if (head.commits) {
        NO_UNROLL for (int i = 0; i < KEY_TILES; i++) head.store_tile(i, advanced(i));
        return;
    }
    ChunkStep next = {shared.chunks[1]};
    UNROLL_BY(2) for (int i = 0; i < KEY_TILES; i++) next.read(i, advanced(i).as_a());
    next.solve(shared.matrices[1], head.warp);
    head.store(head.outputs(), next.out, head.first + DELTA_CHUNK);
}

/* ---- Prefill, and any other spans in its step ---- */

/* What a producer warp hands to the consumers. */
struct alignas(128) Prepared {
    DeltaChunk chunk;
    ChunkMatrices matrices;
};
constexpr int VALUE_WARPS = THREADS / WARP, SCAN_WARPS = 12, SCAN_THREADS = SCAN_WARPS * WARP;

/* Grid: heads, spans, and one or two parts of the values. Warps are specialised: while the consumers,
 * which hold the state, run one batch of chunks, each producer prepares a chunk of the next batch. */
__global__ void __launch_bounds__(SCAN_THREADS, 1) delta_scan(ARGUMENTS(deltanet_args) a) {
    __shared__ bool is_last;
    Prepared *const prepared = (Prepared *)shared_memory();
    pdl_launch_dependents();
    const int consumers = VALUE_WARPS / gridDim.z, batch = blockDim.x / WARP - consumers,
              producer = warp_index() - consumers;
    const Head head = {a, a.spans[blockIdx.y], (int)blockIdx.z * consumers + warp_index()};
    const int start = head.span.position & -DELTA_CHUNK;
    if (producer >= 0) {
        pdl_wait();
        NO_UNROLL for (int first = start, stage = 0; first < head.end;
                       first += batch * DELTA_CHUNK, stage ^= batch) {
            Prepared &own = prepared[stage + producer];
            if (first + producer * DELTA_CHUNK < head.end) {
                UNROLL_BY(2) for (int cell = lane_index(); cell < THREADS; cell += WARP) {
                    head.load(own.chunk, first + producer * DELTA_CHUNK, head.end, cell);
                }
                cp_async_commit();
                cp_async_wait<0>();
                __syncwarp();
                UNROLL for (int part = 0; part < ChunkMatrices::PARTS; part++)
                    own.matrices.derive(own.chunk, part);
            }
            block_barrier();
        }
        return block_barrier();
    }

    float *const outputs = head.outputs();
    Tile16 state[KEY_TILES];
    UNROLL for (int i = 0; i < KEY_TILES; i++) state[i] = head.fetch_tile(i).joined();
    pdl_wait();
    const Prepared *now = nullptr;
    int first = start;
    NO_UNROLL for (int stage = 0; first < head.end; stage ^= batch) {
        block_barrier();
        NO_UNROLL for (int i = 0; i < batch && first < head.end; i++, first += DELTA_CHUNK) {
            now = &prepared[stage + i];
            if (!head.has_values) continue;
            Tile16 out = head.run_chunk(now->chunk, now->matrices, state, first);
            head.store(outputs, out, first);
        }
    }
    if (head.span.replay_row >= 0) return block_barrier();
    if (head.has_values && head.fills_chunk()) {
        UNROLL for (int i = 0; i < KEY_TILES; i++) head.store_tile(i, state[i]);
    }

    /* Both of a head's blocks begin by reading the open chunk, so the later one to finish writes it. */
    if (threadIdx.x == 0)
        is_last = gridDim.z == 1 || atomicAdd(a.tickets + blockIdx.y * gridDim.x + blockIdx.x, 1U) % 2;
    block_barrier();
    NO_UNROLL for (int cell = threadIdx.x; is_last && cell < THREADS; cell += consumers * WARP) {
        head.store_open(now->chunk, first - DELTA_CHUNK, cell);
    }
}

/* ---- Committing draft tokens ---- */

/* Grid: heads, spans, layers. A verified span is no longer than a chunk, so it fills one at most. */
__global__ void __launch_bounds__(THREADS, 2) delta_commit(ARGUMENTS(commit_args) all) {
    __shared__ DeltaChunk chunk;
    __shared__ ChunkMatrices matrices;
    deltanet_args a = all.first_layer;
    a.state_offset += blockIdx.z * all.layer_bytes;
    a.first_replay_row += blockIdx.z * all.layer_replay_rows;
    a.replay_qkv += (size_t)blockIdx.z * all.layer_replay_rows * a.channels;
    device_span span = a.spans[blockIdx.y];
    if (span.replay_row < 0) return;
    span.rows = all.accepted[span.replay_row];
    const Head head = {a, span};
    int first = span.position & -DELTA_CHUNK;
    auto load = [&] {
        head.load(chunk, first, head.end);
        cp_async_commit();
    };

    load();
    const int pieces = a.channels / PIECE, rows = min(span.rows, CONV_STATE_ROWS);
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < rows * pieces; i += gridDim.x * THREADS) {
        const int row = span.rows - 1 - i / pieces;
        *ConvState(a, span, i % pieces).state_at(span.position + row) =
            *replay_record(a, span, row, i % pieces);
    }
    if (head.fills_chunk()) {
        StoredTile state[KEY_TILES];
        UNROLL for (int i = 0; i < KEY_TILES; i++) state[i] = head.fetch_tile(i);
        cp_async_wait<0>();
        __syncthreads();
        if (head.warp < ChunkMatrices::PARTS) matrices.derive(chunk, head.warp);
        __syncthreads();
        if (head.has_values) {
            ChunkStep chunk_step = {chunk};
            UNROLL for (int i = 0; i < KEY_TILES; i++) chunk_step.read(i, state[i].rounded);
            chunk_step.solve(matrices, head.warp);
            const StateUpdate advance(chunk_step, matrices);
            UNROLL for (int i = 0; i < KEY_TILES; i++) head.store_tile(i, advance(i, state[i].joined()));
        }
        __syncthreads();
        first += DELTA_CHUNK;
        load();
    }
    cp_async_wait<0>();
    head.store_open(chunk, first);
}

} // namespace

void launch_commit(const device_queue *q, int spans, int layers, const commit_args *a) {
    launch_serial<delta_commit>(q, dim3(a->first_layer.value_heads, spans, layers), THREADS, 0, *a);
}

void launch_deltanet(const device_queue *q, int rows, int spans, const deltanet_args *a) {
    const dim3 heads(a->value_heads, spans);
    const int state_bytes = KEY_TILES * THREADS * sizeof(uint4);
    const bool heads_within_chunks = 2 * a->key_heads * a->key_dim % a->value_dim == 0;
    if (rows == spans && heads_within_chunks) {
        const int shared = staging_pieces(*a) * sizeof(uint4) + state_bytes;
        /* Any more, and the persistent kernel could not start beside it. */
        const int spread = shared_to_spread(q, heads) - (int)(sizeof(DeltaChunk) + sizeof(ChunkMatrices));
        return launch<delta_step>(q, heads, THREADS, MAX(shared, spread), *a);
    }
    launch_conv1d(q, rows, spans, a);
    if (a->max_span_rows <= 1) return launch<delta_verify>(q, heads, THREADS, sizeof(VerifyShared), *a);

    /* Two blocks share a head if the longest span would otherwise outlast all the rest. */
    const int parts =
        a->max_span_rows > 2 * DELTA_CHUNK && a->max_span_rows * q->sm_count >= 2 * rows * a->value_heads ? 2
                                                                                                          : 1;
    const int consumers = VALUE_WARPS / parts;
    const int producers = MIN((q->shared_limit - 1024) / (2 * (int)sizeof(Prepared)), SCAN_WARPS - consumers);
    launch<delta_scan>(q, dim3(a->value_heads, spans, parts), (consumers + producers) * WARP,
                       2 * producers * sizeof(Prepared), *a);
}
