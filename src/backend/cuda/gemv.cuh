/* A block's part in a GEMV, a matmul with so few inputs that the time goes to fetching and decoding
 * weights.
 *
 * The block takes a *run* of strips at a time, and each warp one segment of them. A warp keeps a chunk of
 * the inputs in registers and multiplies it by strip after strip, fetching each while it decodes the one
 * before. The segments' partial sums are then reduced through shared memory. */
#pragma once

#include "backend/cuda/matmul.cuh"

namespace {

constexpr int PREFETCH_BYTES = 104 << 10;   /* of each SM's first run, which must all fit in L2 */
constexpr int MIN_PARTIAL_BYTES = 32 << 10; /* of shared memory for the partial sums */

/* A whole chunk of plain weights would not fit beside the inputs, so the second half is loaded when it is
 * used. */
struct HalfPlain : Plain {
    struct Raw : Plain::Raw {
        Cursor at;
    };

    DEVICE static void fetch(Raw &raw, const Cursor &at, int q) {
        if (q < CHUNK_QUADS / 2) Plain::fetch(raw, raw.at = at, q);
    }
    DEVICE static Fragment decode(const void *codebook, Raw raw, int q, int pair) {
        if (q >= CHUNK_QUADS / 2) Plain::fetch(raw, raw.at, q);
        return Plain::decode(codebook, raw, q, pair);
    }
};

/* How a job is divided among blocks. Its strips are numbered through all its groups of inputs. */
struct Partition {
    int first_block;
    int blocks;
    int block_strips; /* strips for each block */
    int stride;       /* strips to a group of inputs, perhaps with padding */
    int chunks;       /* in a segment */
    int segments;     /* in a row */
    int segment_bits; /* a strip takes 2^segment_bits warps */
    int run;          /* the most strips in a run */
    int prefetch_bytes;

    /* For a dense job. A block with few strips keeps to one group, since a second would double its time. */
    void assign(const device_matrix &w, int groups, int strips_each) {
        block_strips = strips_each;
        stride = block_strips * 4 <= w.strips ? ROUND_UP(w.strips, block_strips) : w.strips;
        blocks = CEIL_DIV(groups * stride, block_strips);
    }
    /* The partition with the next smaller number of strips for each block, evened out. */
    Partition faster(const device_matrix &w, int groups) const {
        Partition next = *this;
        next.assign(w, groups,
                    CEIL_DIV(groups * w.strips, CEIL_DIV(groups * w.strips, MAX(block_strips - 1, 1))));
        return next;
    }

    void split_k(const device_matrix &w) {
        chunks = segment_chunks(w.width);
        segments = CEIL_DIV(w.width, chunks * CHUNK);
        for (segment_bits = 0; 1 << segment_bits < segments;) segment_bits++;
    }
    /* For a dense job. False if a strip takes more warps than there are. */
    bool fit(const device_matrix &w, int inputs, int warps, int partial_bytes, int blocks_per_sm) {
        split_k(w);
        prefetch_bytes = PREFETCH_BYTES / blocks_per_sm;
        const int concurrent_strips = warps >> segment_bits;
        const int max_strips = partial_bytes / (segments * inputs * strip_rows(w.codec) * (int)sizeof(float));
        if (concurrent_strips) run = MAX(max_strips / concurrent_strips, 1) * concurrent_strips;
        return concurrent_strips;
    }
};

/* Roughly the cycles that a block takes over some strips: decoding and multiplying, then reading inputs. */
inline int64_t cycles(const device_matrix &w, int64_t strips, int inputs) {
    const int chunks = w.width / CHUNK, pairs = strip_rows(w.codec) / TILE;
    const int decoding = w.codec == CODEC_SPINE ? 140 : w.codec == CODEC_PLAIN ? 250 : 90 * pairs;
    return strips * chunks * (decoding + inputs * pairs * 2) +
           CEIL_DIV(strips, w.strips) * chunks * inputs * 20;
}

/* A lane's part of one chunk of 8 * PARTS inputs, as B operands. */
template <int PARTS> struct Inputs {
    uint4 pieces[PARTS][CHUNK_QUADS][2];

    /* Through L1, since several warps may want the same. */
    DEVICE void fetch(int octet, const f16 *chunk) {
        UNROLL for (int i = 0; i < 8; i++) {
            pieces[octet][i / 2][i % 2] = __ldca((const uint4 *)chunk + lane_index() % 4 + i * 4);
        }
    }

    /* Waits for the loads. Inside a loop, that wait would also wait for the weights that were just
     * requested. */
    DEVICE void wait() const {
        uint32_t needed = 0;
        UNROLL for (int i = 0; i < PARTS * 8; i++) needed |= pieces[i / 8][i / 2 % 4][i % 2].x;
        scheduling_barrier(needed);
    }

    /* Multiplies by the chunk in `weights` and, if there is `more`, starts loading the one at `next`.
     * Codes are replaced as they are consumed: double buffering would take the registers that hide the
     * codebook's latency. */
    template <class Codec>
    DEVICE void multiply(float (&sums)[PARTS * Codec::PAIRS][4], const void *codebook,
                         typename Codec::Raw &weights, const Cursor &next, bool more) const {

        UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
            UNROLL for (int pair = 0; pair < Codec::PAIRS; pair++) {
                const Fragment f = Codec::decode(codebook, weights, q, pair);
                UNROLL for (int i = 0; i < 4 * PARTS; i++) {
                    const int k = i / PARTS, octet = i % PARTS;
                    const uint4 b = pieces[octet][q][k / 2];
                    mma(sums[octet * Codec::PAIRS + pair], f.mma_operand(k), k % 2 ? b.z : b.x,
                        k % 2 ? b.w : b.y);
                }
            }
            if (CODED<Codec> && more) Codec::fetch(weights, next, q);
        }
        if (!CODED<Codec> && more) fetch_chunk<Codec>(weights, next);
    }
};

/* A dense job without a codebook in shared memory has that room for partial sums too. */
template <class Codec>
constexpr bool HAS_CODEBOOK = std::is_same_v<Codec, Spine> || std::is_same_v<Codec, Lattice>;

inline int codebook_bytes(const device_matrix &w) {
    return w.codec == CODEC_SPINE || w.codec == CODEC_LATTICE ? CODEBOOK_BYTES : 0;
}

DEVICE float4 *partial_sums() {
    return (float4 *)(shared_memory() + CODEBOOK_BYTES);
}

/* Consecutive strips, against one group of inputs. */
struct Run {
    int group;
    int first;
    int count;
};

/* One warp's state. `concurrent_strips` strips are in progress in the block at once. */
template <class Codec, int INPUTS, int WARPS> struct DenseWorker {
    static constexpr int PARTS = INPUTS / 8;
    static constexpr int SUMS = PARTS * Codec::PAIRS;

    /* The warp's first weights in one chunk of a run, and where the inputs for them are. */
    struct Start {
        bool exists;
        Cursor weights;
        int first_input, column;
    };

    const matmul_job &job;
    const Partition &part;
    const int rows;
    const int warp = warp_index();
    const int concurrent_strips = WARPS >> part.segment_bits;
    const int first_strip = warp >> part.segment_bits;
    const int segment = warp - (first_strip << part.segment_bits);
    typename Codec::Raw raw;
    Inputs<PARTS> in;

    DEVICE DenseWorker(const matmul_job &job, const Partition &part, int rows)
        : job(job), part(part), rows(rows) {}

    DEVICE Start start_of(Run run, int chunk) const {
        chunk += segment * part.chunks;
        return {first_strip < run.count && chunk * CHUNK < job.w.width,
                cursor_at<Codec>(job.w, 0, run.first + first_strip, chunk), run.group * INPUTS,
                chunk * CHUNK};
    }

    /* Past the last row, this repeats it. */
    DEVICE void fetch_inputs(const Start &start) {
        UNROLL for (int octet = 0; octet < PARTS; octet++) {
            const int row = min(start.first_input + octet * 8 + lane_index() / 4, rows - 1);
            in.fetch(octet, job.in + (unsigned)(row * job.w.width + start.column));
        }
    }

    /* Partial sums are float4 [strips][segments][PARTS][pairs of rows][WARP]. */
    DEVICE float4 *partials(int strip, int of_segment) const {
        return (HAS_CODEBOOK<Codec> ? partial_sums() : (float4 *)shared_memory()) +
               (strip * part.segments + of_segment) * SUMS * WARP + lane_index();
    }

    /* Multiplies one chunk of columns, which begins at `now`, through a run's strips, and starts loading
     * from `next_start`. Between its chunks, a segment's accumulators rest in shared memory. */
    DEVICE void multiply(Run run, bool resumed, const Start &now, const Start &next_start, bool same_inputs) {
        const int count = rows - run.group * INPUTS - lane_index() % 4 * 2;
        if (!now.exists && next_start.exists) fetch_chunk<Codec>(raw, next_start.weights);

        Cursor cursor = now.weights;

        NO_UNROLL for (int strip = first_strip; now.exists && strip < run.count; strip += concurrent_strips) {
            const bool last = strip + concurrent_strips >= run.count, more = !last || next_start.exists;

            cursor.move<Codec>(job.w, concurrent_strips, 0);
            if (last) cursor = next_start.weights;

            float4 *partial = partials(strip, segment);
            float sums[SUMS][4];
            UNROLL for (int i = 0; i < SUMS; i++) unpack(resumed ? partial[i * WARP] : float4{}, sums[i]);
            in.template multiply<Codec>(sums, job.w.codebook, raw, cursor, more);

            UNROLL for (int i = 0; i < SUMS; i++) {
                if (i / Codec::PAIRS * 8 < count)
                    partial[i * WARP] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
            }
        }
        if (next_start.exists && !(same_inputs && now.exists)) fetch_inputs(next_start);
    }

    /* Reduces the segments and stores the results. A warp takes one fragment after another. */
    DEVICE void write(Run run, float scale) const {
        const int i = warp % SUMS, input = run.group * INPUTS + i / Codec::PAIRS * 8 + lane_index() % 4 * 2;
        if (input >= rows || warp >= WARPS / SUMS * SUMS) return;
        NO_UNROLL for (int strip = warp / SUMS; strip < run.count; strip += WARPS / SUMS) {
            const float4 sum = add_segments(partials(strip, 0) + i * WARP, SUMS * WARP, part.segments);
            const int row =
                (((run.first + strip) * 8 + lane_index() / 4) * Codec::PAIRS + i % Codec::PAIRS) * 2;
            if (row >= job.w.m) return;
            const unsigned at = input * job.w.m + output_index<Codec>(job.w.m, row);
            store_rows<Codec>(job.out, at, sum.x * scale, sum.z * scale);
            if (input + 1 < rows) store_rows<Codec>(job.out, at + job.w.m, sum.y * scale, sum.w * scale);
        }
    }
};

template <class Codec, int INPUTS, int WARPS>
DEVICE void dense_gemv_as(const matmul_job &job, const Partition &part, int rows) {
    const device_matrix &w = job.w;
    const unsigned begin = (blockIdx.x - part.first_block) * part.block_strips,
                   first_group = begin / part.stride, first_strip = begin - first_group * part.stride;
    const int groups = part.stride == w.strips ? CEIL_DIV(rows, INPUTS) - first_group : 1;
    int left = min(part.block_strips, groups * w.strips - (int)first_strip);
    auto take_run = [&](int group, int first) {
        const Run run = {group, first, min(min(left, w.strips - first), part.run)};
        left -= run.count;
        return run;
    };

    DenseWorker<Codec, INPUTS, WARPS> worker(job, part, rows);
    Run run = take_run(first_group, first_strip);
    auto now = worker.start_of(run, 0);
    const float scale = __ldg(w.scale) * stored_gain<Codec>(w);
    if (now.exists) fetch_chunk<Codec>(worker.raw, now.weights);
    if (threadIdx.x < CODEBOOK_THREADS) Codec::load_codebook(w);
    cp_async_commit();
    prefetch(strip_data(w, 0, run.first), min(run.count * w.strip_bytes, part.prefetch_bytes));

    for (bool first = true; run.count;) {
        const int end = run.first + run.count;
        const Run next = end == w.strips ? take_run(run.group + 1, 0) : take_run(run.group, end);
        NO_UNROLL for (int chunk = 0; chunk < part.chunks; chunk++) {
            const bool last = chunk + 1 == part.chunks;
            const auto next_start = last ? worker.start_of(next, 0) : worker.start_of(run, chunk + 1);
            if (first) {
                pdl_wait();
                if (now.exists) worker.fetch_inputs(now);
                pdl_launch_dependents();
                cp_async_wait<0>();
                first = false;
            }
            if (chunk == 0) __syncthreads();
            worker.multiply(run, chunk > 0, now, next_start, part.chunks == 1 && next.group == run.group);
            now = next_start;
        }
        __syncthreads();
        worker.write(run, scale);
        run = next;
    }
}

/* FITS_PLAIN: the registers hold a chunk of plain weights beside the inputs. */
template <int INPUTS, int WARPS, bool FITS_PLAIN>
DEVICE void dense_gemv(const matmul_job &job, const Partition &part, int rows) {
    switch (job.w.codec) {
    case CODEC_PLAIN:
        return dense_gemv_as<std::conditional_t<FITS_PLAIN, Plain, HalfPlain>, INPUTS, WARPS>(job, part,
                                                                                              rows);
    case CODEC_SPINE: return dense_gemv_as<Spine, INPUTS, WARPS>(job, part, rows);
    case CODEC_INT5: return dense_gemv_as<Int5, INPUTS, WARPS>(job, part, rows);
    case CODEC_LATTICE: return dense_gemv_as<Lattice, INPUTS, WARPS>(job, part, rows);
    case CODEC_EXPERT: return dense_gemv_as<Expert, INPUTS, WARPS>(job, part, rows);
    default: return;
    }
}

} // namespace
