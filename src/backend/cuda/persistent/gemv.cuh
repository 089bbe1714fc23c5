/* A run of the persistent kernel's GEMV. A warp's chunk is one segment, so sums have the order that
 * matmul.cuh gives them. The pool holds:
 *
 *     | inputs, uint4 [count][chunks * 32 + padding] | partial sums [inputs][rounds][warps][8 lanes] |
 *
 * Eight rows' inputs would leave no room for those. So with MANY rows, a dense run's warps *hold* the inputs
 * in registers, and the partial sums take their place. */
#pragma once

#include "backend/cuda/persistent/shared.cuh"

namespace {

/* Of the pool. */
DEVICE uint4 *input_at(const Job &job, int input) {
    return pool() + input * (job.chunks * WARP + INPUT_PADDING);
}

struct Run {
    const device_matrix &w;
    const Job &job;
    int count; /* of inputs */
    int count_bits;
    int max_rounds;
    int first_strip;
    int strips;
    uint4 *partial_sums;

    /* Takes what it can of the strips up to `end`. */
    DEVICE Run(const Schedule &s, int matrix, int count, int first, int end, bool holds = false)
        : w(s.args.matrices[matrix]), job(s.jobs[matrix]), count(count), count_bits(log2_of_count(count)),
          max_rounds(job.run_rounds[count - 1]), first_strip(first),
          strips(min(end - first, max_rounds * job.round_strips)),
          partial_sums(input_at(job, holds ? 0 : count)) {}
};

/* A lane's sums for one input: those of its two or four rows. */
template <class Codec> using Sums = std::conditional_t<Codec::PAIRS == 1, float2, float4>;

/* A warp's part in a run. */
template <class Codec> struct Worker {
    static constexpr int ROUND_SUMS = WARPS * 8;
    using Accumulators = float[Codec::PAIRS][4];
    using Inputs = uint4[2]; /* operand B, for a quad */

    const Run &run;
    const int strip = warp_index() * run.job.strips_per_warp >> RATIO_BITS; /* in each round */
    const int chunk = warp_index() - strip * run.job.chunks;
    int left = strip < run.job.round_strips ? run.strips - strip : 0; /* of the run's strips, from its next */
    Cursor at;
    typename Codec::Raw raw = {};
    const uint4 *const input = input_at(run.job, lane_index() / 4) + chunk * WARP + lane_index() % 4;
    Sums<Codec> *partial =
        (Sums<Codec> *)run.partial_sums +
        (lane_index() % 4 * 2 * run.max_rounds * ROUND_SUMS + warp_index() * 8 + lane_index() / 4);

    DEVICE Worker(const Run &run, int expert)
        : run(run), at(cursor_at<Codec>(run.w, expert, run.first_strip + strip, chunk)) {}

    DEVICE void fetch() {
        if (left > 0) fetch_chunk<Codec>(raw, at);
    }
    DEVICE void advance() {
        left -= run.job.round_strips, at.template move<Codec>(run.w, run.job.round_strips, 0);
    }

    /* Columns past the last input keep what they had, which spares shared memory's bandwidth. */
    DEVICE void load_inputs(Inputs &b, int q) const {
        if (lane_index() / 4 < run.count) b[0] = input[q * 8], b[1] = input[q * 8 + 4];
    }
    /* Here such columns read the first input, or `b` would take up registers from the start. */
    DEVICE void hold_inputs(Inputs &b, int q) const {
        const uint4 *const from = lane_index() / 4 < run.count ? input : pool();
        b[0] = from[q * 8], b[1] = from[q * 8 + 4];
    }
    DEVICE static void accumulate(float (&sum)[4], const Fragment &f, const Inputs &b) {
        UNROLL for (int k = 0; k < 4; k++)
            mma(sum, f.mma_operand(k), word_of(b[k / 2], k % 2 * 2), word_of(b[k / 2], k % 2 * 2 + 1));
    }
    DEVICE void store(const Accumulators &sums) {
        UNROLL for (int i = 0; i < 2; i++) {
            if (lane_index() % 4 * 2 + i >= run.count) continue;
            if constexpr (Codec::PAIRS == 1)
                partial[i * run.max_rounds * ROUND_SUMS] = {sums[0][i], sums[0][i + 2]};
            else
                partial[i * run.max_rounds * ROUND_SUMS] = {sums[0][i], sums[0][i + 2], sums[1][i],
                                                            sums[1][i + 2]};
        }
        partial += run.job.round_strips * run.job.chunks * 8;
    }

    /* The rounds that are left, of which `raw` holds the first. Codes are fetched a whole round ahead. */
    template <bool HOLDS = false> DEVICE void multiply(const Inputs *held = nullptr) {
        Inputs loaded = {};
        NO_UNROLL while (left > 0) {
            const typename Codec::Raw codes = raw;
            advance(), fetch();
            scheduling_barrier();
            Accumulators sums = {};
            UNROLL for (int q = 0; q < CHUNK_QUADS; q++) {
                if (!HOLDS) load_inputs(loaded, q);
                const Inputs &b = *(HOLDS ? &held[q] : &loaded);
                UNROLL for (int pair = 0; pair < Codec::PAIRS; pair++)
                    accumulate(sums[pair], Codec::decode(nullptr, codes, q, pair), b);
            }
            store(sums);
        }
    }
};

/* A thread's part in a run's results, which are numbered as [strips][2^count_bits inputs][8 lanes]. It is
 * worked out while the block waits for its inputs. */
template <class Codec> struct Result {
    int place = -1;   /* the word of the output where it goes, if the thread has one */
    int partials = 0; /* the offset of its first segment's sum in the pool */
    float scale = 0;

    /* `index_of` gives an input's row or pair. */
    template <class IndexOf> DEVICE Result(const Run &run, int expert, IndexOf index_of) {
        const unsigned g = threadIdx.x % 8, input = threadIdx.x / 8 & ((1 << run.count_bits) - 1),
                       strip = threadIdx.x / 8 >> run.count_bits;
        const unsigned row = ((run.first_strip + strip) * 8 + g) * Codec::PAIRS * 2;
        if ((int)strip >= run.strips || (int)input >= run.count || (int)row >= run.w.m) return;
        const unsigned start = index_of(input) * run.w.m;
        place = is_plain(run) ? start + row : (start + output_index<Codec>(run.w.m, row)) / 2;
        partials = (run.partial_sums - pool()) * sizeof(uint4) +
                   ((input * run.max_rounds * WARPS + strip * run.job.chunks) * 8 + g) * sizeof(Sums<Codec>);
        scale = __ldg(run.w.scale + expert);
    }
    DEVICE static bool is_plain(const Run &run) {
        return Codec::PAIRS == 1 && run.w.codec == CODEC_PLAIN;
    }

    /* After a barrier, adds up the segments and posts the result. */
    DEVICE void post(const Run &run) const {
        uint32_t *const out = materialize(run.job.out + place);
        const int segments = materialize(run.job.chunks);
        const bool plain = is_plain(run);
        const float factor = materialize(plain ? scale * run.w.gain : scale);
        __syncthreads();
        if (place < 0) return;
        const auto sum = add_segments((const Sums<Codec> *)((const uint8_t *)pool() + partials), 8, segments);
        const float x = sum.x * factor, y = sum.y * factor;
        store_relaxed(out, plain ? float_to_bits(x) : half2_pack(x, y));
        if constexpr (Codec::PAIRS == 2) store_relaxed(out + 1, half2_pack(sum.z * factor, sum.w * factor));
        if (plain) store_relaxed(out + 1, float_to_bits(y));
    }
};

} // namespace
