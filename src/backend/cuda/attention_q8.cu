/* Attention for tiles of 8 queries, such as one decoded row's GQA group. The queries are the 8
 * columns of `mma`, and keys its rows. Four warps each score 16 of the keys. Then every warp finds the
 * softmax for itself, and sums its own dimensions of the values. */
#include "backend/cuda/attention.cuh"
#include "backend/cuda/mailbox.cuh"

namespace {

constexpr int KEY_TILES = PAGE_KEYS / 16;
static_assert(Q8_QUERIES == WARPS);

/* Piece `piece` of a row, in panels that are swizzled by row % 8. */
template <class Panels> DEVICE auto piece_at(Panels *tile, int row, int piece) {
    return &tile[piece / 8][row][(piece ^ row) % 8U];
}

/* It lies in shared memory. */
template <int DIM> struct Scorer {
    PanelRow queries[DIM / QUAD][Q8_QUERIES];
    float scores[Q8_QUERIES][PAGE_KEYS + 8]; /* padded against bank conflicts */

    /* With t = lane % 4, masks[i] is that of query 2t + i. */
    DEVICE void score(const Panel *keys, int key, const Softmax (&masks)[2], float scale) {
        const int warp = threadIdx.x / WARP, lane = lane_index();
        if (warp >= KEY_TILES) return;
        float dots[4] = {};
        UNROLL for (int piece = 0; piece < DIM / 8; piece += 4) {
            const uint4 b = ldmatrix(piece_at(queries, lane % 8, piece + lane / 8));
            mma(dots, ldmatrix(piece_at(keys, warp * 16 + lane % 16, piece + lane / 16)), b.x, b.y);
            mma(dots, ldmatrix(piece_at(keys, warp * 16 + lane % 16, piece + 2 + lane / 16)), b.z, b.w);
        }
        UNROLL for (int e = 0; e < 4; e++) {
            const int row = warp * 16 + e / 2 * 8 + lane / 4;
            scores[lane % 4 * 2 + e % 2][row] = masks[e % 2].masked(dots[e], key + row, scale);
        }
    }
};

/* A warp's dimensions of every query's sum of values. With lane 4g + t, `softmax` is that of query g, and the
 * rest belongs to queries 2t and 2t + 1. */
template <int DIM> struct ValueSums {
    static constexpr int TILES = CEIL_DIV(DIM / 16, WARPS);
    Softmax softmax = {};
    Progress progress[2];
    float split[TILES][4] = {};
    float section[TILES][4] = {};

    /* What the lanes that have the softmax of query 2t + i pass in. */
    DEVICE static float of_query(int i, float x) {
        return __shfl_sync(ALL_LANES, x, (lane_index() % 4 * 2 + i) * 4);
    }

    DEVICE void add_page(const Scorer<DIM> &scorer, const Panel *values) {
        const int lane = lane_index();
        float2 scores[PAGE_KEYS / 8];
        float max_score = softmax.split.max_score, halves[2][2] = {};
        UNROLL for (int k = 0; k < PAGE_KEYS / 8; k++) {
            scores[k] = ((const float2 *)scorer.scores[lane / 4])[k * 4 + lane % 4];
            max_score = fmaxf(max_score, fmaxf(scores[k].x, scores[k].y));
        }
        UNROLL for (int lanes = 1; lanes < 4; lanes *= 2) {
            max_score = fmaxf(max_score, __shfl_xor_sync(ALL_LANES, max_score, lanes));
        }
        uint32_t probs[PAGE_KEYS / 8];
        UNROLL for (int k = 0; k < PAGE_KEYS / 8; k++) {
            const float x = fast_exp2(scores[k].x - max_score), y = fast_exp2(scores[k].y - max_score);
            halves[k / KEY_TILES][0] += x, halves[k / KEY_TILES][1] += y;
            probs[k] = half2_pack(x, y);
        }
        const float rescale = softmax.add(
            max_score, warp_sum((halves[0][0] + halves[1][0]) + (halves[0][1] + halves[1][1]), 4));
        const float factors[] = {of_query(0, rescale), of_query(1, rescale)};
        UNROLL for (int e = 0; e < TILES * 4; e++) split[e / 4][e % 4] *= factors[e % 2];
        UNROLL for (int k = 0; k < KEY_TILES; k++) {
            UNROLL for (int i = 0; i < TILES; i++) {
                const int row = k * 16 + lane / 16 * 8 + lane % 8,
                          piece = (threadIdx.x / WARP * TILES + i) * 2 + lane / 8 % 2;
                mma(split[i], ldmatrix_trans(piece_at(values, row, piece)), probs[k * 2], probs[k * 2 + 1]);
            }
        }
    }

    DEVICE void end_split() {
        const float2 own = softmax.end_split();
        const float2 factors[] = {{of_query(0, own.x), of_query(0, own.y)},
                                  {of_query(1, own.x), of_query(1, own.y)}};
        UNROLL for (int e = 0; e < TILES * 4; e++) {
            float &sum = split[e / 4][e % 4], &so_far = section[e / 4][e % 4];
            so_far = SoftmaxStats::blend(so_far, sum, factors[e % 2]);
            sum = 0;
        }
    }

    DEVICE void end_section(const attention_args &a, bool last) {
        const int first_dim = threadIdx.x / WARP * TILES * 16 + lane_index() / 4;
        const SoftmaxStats own = softmax.section;
        softmax.section = {};
        UNROLL for (int i = 0; i < 2; i++) {
            const Output out = progress[i].end_section(a, {of_query(i, own.max_score), of_query(i, own.sum)},
                                                       last, first_dim == 0);
            if (!out.sums || first_dim >= a.shape.head_dim) continue;
            float *const to = out.sums + first_dim, earlier[TILES * 2] = {};
            if (out.resumed) {
                UNROLL for (int k = 0; k < TILES * 2; k++) earlier[k] = __ldcg(to + k * 8);
            }
            UNROLL for (int k = 0; k < TILES * 2; k++) {
                float &sum = section[k / 2][k % 2 * 2 + i];
                __stcg(to + k * 8, out.merged(earlier[k], sum));
                sum = 0;
            }
        }
    }
};

template <int DIM, int SLOTS> struct Shared {
    Panel ring[SLOTS][DIM / QUAD];
    Scorer<DIM> scorer;
};

/* A task of one row and one page reads nothing else that this step writes, so it can poll for that row.
 * Returns the lane's piece of its warp's query. The first two warps put the key and the value in the ring. */
template <int DIM> DEVICE uint4 receive_row(const Task &task, Panel (*ring)[DIM / QUAD]) {
    const attention_shape &s = task.a.shape;
    const int warp = threadIdx.x / WARP, lane = lane_index(), key = task.sequence.position - task.start;
    auto piece_of = [&](int head) {
        return (const uint4 *)task.a.posted_qkv +
               ((task.sequence.first_row * qkv_heads(&s) + head) * DIM / 8 + lane);
    };
    const bool has_query = lane < DIM / 8, has_kv = has_query && warp < 2 && key < PAGE_KEYS;
    uint4 *const to = piece_at(ring[warp % 2], key % PAGE_KEYS, lane % (DIM / 8));
    uint4 fetched[2];
    scheduling_barrier(touch(task.a));
    receive(fetched, {has_query ? piece_of(task.head_of(warp)) : nullptr,
                      has_kv ? piece_of(s.heads + warp * s.kv_heads + task.kv_head) : nullptr});
    if (has_kv) *to = fetched[1];
    return fetched[0];
}

template <int DIM, int SLOTS> DEVICE void run_task(const Task &task) {
    auto &shared = *(Shared<DIM, SLOTS> *)shared_memory();
    const int t = lane_index() % 4, query = threadIdx.x / WARP; /* which the warp fetches */
    Ring<DIM, SLOTS, false> ring = {shared.ring, task};
    ring.start();
    ValueSums<DIM> sums;
    UNROLL for (int i = 0; i < 2; i++) sums.progress[i] = Progress::start(task, t * 2 + i);
    const Softmax masks[] = {task.softmax_of(t * 2), task.softmax_of(t * 2 + 1)};
    const uint4 *const source =
        materialize((const uint4 *)(task.a.queries + task.index_of(query) * DIM) + lane_index());
    uint4 piece;
    if (ring.EARLY == 2 && task.a.posted_qkv && task.sequence.rows == 1 &&
        task.end_key - task.start <= PAGE_KEYS) {
        piece = receive_row<DIM>(task, shared.ring);
    } else {
        pdl_wait(task.a);
        piece = lane_index() < DIM / 8 ? __ldcg(source) : uint4{};
        ring.resume();
    }
    if (lane_index() < DIM / 8) *piece_at(shared.scorer.queries, query, lane_index()) = piece;
    NO_UNROLL for (int key = task.start; key < task.end_key; key += PAGE_KEYS) {
        shared.scorer.score(ring.next(), key, masks, task.scale);
        const Panel *values = ring.next();
        if (threadIdx.x / WARP >= DIM / 16) continue;
        sums.add_page(shared.scorer, values);
        if (task.ends_split(key)) sums.end_split();
        if (task.ends_section(key)) sums.end_section(task.a, key + PAGE_KEYS >= task.end_key);
    }
    __syncthreads();
}

template <int DIM, int SLOTS>
__global__ void __launch_bounds__(THREADS, DIM < MAX_HEAD_DIM ? 3 : 2)
    attention_q8(ARGUMENTS(attention_args) a) {
    run_tasks(a, TILE_Q8, [](const Task &task) { run_task<DIM, SLOTS>(task); });
}

template <int DIM, int SLOTS = 3>
void launch_with(const device_queue *q, int blocks, const attention_args &a) {
    launch<attention_q8<DIM, SLOTS>>(q, blocks, THREADS, sizeof(Shared<DIM, SLOTS>), a);
}

} // namespace

int attention_q8_blocks(int padded_dim) {
    return padded_dim < MAX_HEAD_DIM ? 3 : 2;
}

void launch_attention_q8(const device_queue *q, int blocks, const attention_args *a) {
    const int dim = a->shape.padded_dim;
    const auto widest =
        (int)sizeof(Shared<256, 3>) <= q->shared_limit ? launch_with<256> : launch_with<256, 2>;
    (dim == 64 ? launch_with<64> : dim == 128 ? launch_with<128> : widest)(q, blocks, *a);
}
