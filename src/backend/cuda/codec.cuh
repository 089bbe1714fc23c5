/* Dequantising weights straight into tensor-core fragments. kernels.h defines strips, chunks and quads,
 * and checkpoint/trellis.h the trellis codes and their rings.
 *
 * A warp decodes one quad of a strip at a time. A matmul may visit rows and columns in any order, and this
 * one makes a lane's bits consecutive in one tile's ring. The lane that decodes each part of a quad is:
 *
 *                   tile 0   tile 1   tile 2   tile 3
 *     rows 0, 1    |   0    |   1    |   2    |   3    |    In the experts' code a strip has 32 rows,
 *     rows 2, 3    |   4    |   5    |   6    |   7    |    and a lane has four of them.
 *     ...
 *     rows 14, 15  |   28   |   29   |   30   |   31   |
 *
 * Each format is a Codec, a struct with these members:
 *
 *     PAIRS           the pairs of rows that a lane has
 *     CHUNK_BYTES     of one chunk of a strip
 *     Raw             the registers that hold a lane's part of a chunk
 *     load_codebook   CODEBOOK_THREADS threads bring it to shared memory
 *     decode          one pair of rows of quad q, from a Raw
 *     fetch           starts loading those of a Raw's words that decoding quad q frees; all four q fill it
 */
#pragma once

#include "backend/cuda/device.cuh"

constexpr int CODEBOOK_BYTES = 64 << 10; /* at the start of shared memory; twice that, if SIGNED */
constexpr int CODEBOOK_THREADS = 256;    /* that load it */

/* 16 columns of one row, as 8 half2. */
struct Pairs {
    uint32_t at[8];
};

/* A lane's two rows of a tile, which are its part of the A operands of four `mma`. */
struct Fragment {
    Pairs row[2];

    DEVICE uint4 mma_operand(int k) const {
        return {row[0].at[2 * k], row[1].at[2 * k], row[0].at[2 * k + 1], row[1].at[2 * k + 1]};
    }
};

/* A lane's pointers into a matrix. */
struct Cursor {
    const uint4 *data;
    const uint2 *gamma; /* used by the experts' code alone */

    template <class Codec> DEVICE void move(const device_matrix &w, int strips, int chunks) {
        data =
            (const uint4 *)((const uint8_t *)data + (strips * w.strip_bytes + chunks * Codec::CHUNK_BYTES));
        gamma += strips * Codec::PAIRS + chunks * (CHUNK / TILE);
    }
    /* The lane's cursor at a chunk of a strip, if this one is at the start of the matrix. */
    template <class Codec> DEVICE Cursor of_lane(const device_matrix &w, int strip, int chunk) const {
        const int lane = lane_index();
        Cursor at = {data + lane, gamma + (lane / 16 + lane % 4)};
        at.move<Codec>(w, strip, chunk);
        return at;
    }
};

DEVICE const uint8_t *strip_data(const device_matrix &w, int expert, int strip) {
    return w.data + (size_t)(expert * w.strips + strip) * w.strip_bytes;
}

DEVICE Cursor start_of_matrix(const device_matrix &w, int expert) {
    return {(const uint4 *)strip_data(w, expert, 0), (const uint2 *)w.gamma + expert * w.diagonals};
}

template <class Codec> DEVICE Cursor cursor_at(const device_matrix &w, int expert, int strip, int chunk) {
    Cursor at = {(const uint4 *)strip_data(w, expert, strip),
                 (const uint2 *)w.gamma + (expert * w.diagonals + strip * Codec::PAIRS)};
    return at.of_lane<Codec>(w, 0, chunk);
}

template <class Codec> DEVICE void fetch_chunk(typename Codec::Raw &raw, const Cursor &at) {
    UNROLL for (int q = 0; q < CHUNK_QUADS; q++) Codec::fetch(raw, at, q);
}

DEVICE uint32_t codebook_word(uint32_t byte_offset) {
    return *(const uint32_t *)(shared_memory() + byte_offset);
}

/* FP16. A chunk is uint4 [quads][4 operands of `mma`][32 lanes]. */
struct Plain {
    static constexpr int PAIRS = 1;
    static constexpr int CHUNK_BYTES = CHUNK_QUADS * PLAIN_QUAD_BYTES;
    struct Raw {
        uint4 operands[CHUNK_QUADS][4];
    };

    DEVICE static void load_codebook(const device_matrix &) {}
    DEVICE static void fetch(Raw &raw, const Cursor &at, int q) {
        UNROLL for (int k = 0; k < 4; k++) raw.operands[q][k] = __ldg(at.data + (q * 4 + k) * WARP);
    }
    DEVICE static Fragment decode(const void *, const Raw &raw, int q, int) {
        Fragment f;
        UNROLL for (int i = 0; i < 16; i++) f.row[i % 2].at[i / 2] = word_of(raw.operands[q][i / 4], i % 4);
        return f;
    }
};

/* Either trellis code. LANES lanes, four apart, share a tile's ring, and each has WORDS consecutive 32-bit
 * words of it. A chunk is uint4 [WORDS][32 lanes]. The quad that each of a lane's words belongs to is:
 *
 *     load       0         1         2         3
 *     spine    | 0 0 0 0 | 1 1 1 1 | 2 2 2 2 | 3 3 3 3 |
 *     experts  | 0 0 0 1 | 1 1 2 2 | 2 3 3 3 |
 */
template <int WORDS, int STRIDE, int LANES> struct Rings {
    static constexpr int CHUNK_BYTES = WORDS * WARP * 16;
    struct Bits {
        uint4 words[WORDS];
    };

    DEVICE static void fetch_bits(Bits &bits, const Cursor &at, int q) {
        const int consumed = (q + 1) * WORDS / 4;
        if (consumed > q * WORDS / 4) bits.words[consumed - 1] = __ldg(at.data + (consumed - 1) * WARP);
    }

    /* Word i of the lane's part of quad q's ring. Past its own, a state runs on into the next lane's. */
    DEVICE static uint32_t word(const Bits &bits, int q, int i) {
        const int index = q * WORDS + i % WORDS;
        const uint32_t own = word_of(bits.words[index / 4], index % 4);
        return i < WORDS ? own : __shfl_sync(ALL_LANES, own, lane_index() + 4, LANES * 4);
    }

    /* Only a state's low 16 bits reach those of its hash, so what lies above them need not be masked. */
    DEVICE static uint32_t hash(const Bits &bits, int q, int step) {
        const int i = step * STRIDE / 32, end = step * STRIDE % 32 + 16;
        const uint32_t state = end <= 32 ? word(bits, q, i) >> (32 - end)
                                         : __funnelshift_r(word(bits, q, i + 1), word(bits, q, i), 64 - end);
        return state * state + state;
    }
};

/* The 4-bit code. A trellis step gives one half2. The codebook in shared memory is [entries][32 lanes], a
 * copy for each bank, so lookups never conflict. */
struct Spine : Rings<4, SPINE_STRIDE, 8> {
    static constexpr int PAIRS = 1;
    using Raw = Bits;

    DEVICE static void load_codebook(const device_matrix &w) {
        static_assert(SPINE_ENTRIES == 2 * CODEBOOK_THREADS);
        const uint2 entries = __ldg((const uint2 *)w.codebook + threadIdx.x);
        UNROLL_BY(2) for (int i = 0; i < 16; i++) {
            const uint32_t pair = i < 8 ? entries.x : entries.y;
            ((uint4 *)shared_memory())[threadIdx.x * 16 + (i ^ threadIdx.x % 8)] = {pair, pair, pair, pair};
        }
    }
    DEVICE static void fetch(Raw &raw, const Cursor &at, int q) {
        fetch_bits(raw, at, q);
    }
    DEVICE static Fragment decode(const void *, const Raw &raw, int q, int) {
        Fragment f;
        UNROLL for (int i = 0; i < 16; i++) {
            const uint32_t h = hash(raw, q, i);
            f.row[i / 8].at[i % 8] =
                codebook_word(mask_and_set(h * 2, 0xFF80, lane_index() * 4)) ^ (h & 0x8000);
        }
        return f;
    }
};

/* The 1.5-bit code. A strip is two tiles high, a trellis step gives eight weights, and each tile has a
 * scale, its gamma. */
struct ExpertRings : Rings<3, EXPERT_STRIDE, 4> {
    static constexpr int PAIRS = 2;
    struct Raw : Bits {
        uint32_t gammas[2];
    };

    DEVICE static void fetch(Raw &raw, const Cursor &at, int q) {
        fetch_bits(raw, at, q);
        if (q % 2) raw.gammas[q / 2] = __ldg((const uint32_t *)at.gamma + q / 2);
    }
};

constexpr uint32_t half2_splat(uint32_t half) {
    return half << 16 | half;
}

/* Small integers become FP16 by a mask alone: a field n at the bottom of a half is the subnormal n *
 * 2^-24. One multiply-add then scales it and removes its zero point. Scales are stored near 2^15, so that
 * all but the smallest results are normal. */
constexpr uint32_t ONE_16TH = half2_splat(0x2C00), ONE_32ND = half2_splat(0x2800);
constexpr uint32_t MINUS_8_UNITS = half2_splat(0x8008), MINUS_16_UNITS = half2_splat(0x8010);

/* The 1.5-bit code with a lattice codebook. The hash is always even, so only even entries are stored. Each
 * is one word, of eight weights' integers plus 8:
 *
 *     bit  31             16   15              0
 *         | w7 | w5 | w3 | w1 | w6 | w4 | w2 | w0 |
 *
 * A SIGNED codebook is twice the size. Its second half has w0 negated, which saves two instructions in a
 * step. */
template <bool SIGNED> struct LatticeOf : ExpertRings {
    DEVICE static void load_codebook(const device_matrix &w) {
        UNROLL_BY(2) for (int i = 0; i < (1 + SIGNED) * CODEBOOK_BYTES / 16; i += CODEBOOK_THREADS) {
            cp_async((uint4 *)shared_memory() + i + threadIdx.x, (const uint4 *)w.codebook + i + threadIdx.x);
        }
    }
    DEVICE static Fragment decode(const void *, const Raw &raw, int q, int pair) {
        const uint32_t both = raw.gammas[q / 2], gamma = half2_broadcast(both, q % 2);
        const uint32_t gamma_high = half2_broadcast(half2_mul(both, ONE_16TH), q % 2);
        const uint32_t offset = half2_broadcast(half2_mul(both, MINUS_8_UNITS), q % 2);
        Fragment f;
        UNROLL for (int i = 0; i < 4; i++) {
            const uint32_t h = hash(raw, q, pair * 4 + i);
            const uint32_t entry = codebook_word(SIGNED ? low_half_times<2>(h) : h * 2 & 0xFFFC);
            uint32_t *pairs = f.row[i / 2].at + i % 2 * 4;
            pairs[0] = half2_fma(entry & 0x000F000F, gamma, offset) ^ (SIGNED ? 0 : h & 0x8000);
            pairs[1] = half2_fma(entry & 0x00F000F0, gamma_high, offset);
            pairs[2] = half2_fma(entry >> 8 & 0x000F000F, gamma, offset);
            pairs[3] = half2_fma(entry >> 8 & 0x00F000F0, gamma_high, offset);
        }
        return f;
    }
};

using Lattice = LatticeOf<false>;
using SignedLattice = LatticeOf<true>;

/* The same without a lattice. An entry is eight FP16 values, so the codebook stays in global memory. */
struct Expert : ExpertRings {
    DEVICE static void load_codebook(const device_matrix &) {}
    DEVICE static Fragment decode(const void *codebook, const Raw &raw, int q, int pair) {
        const uint32_t gamma = half2_broadcast(raw.gammas[q / 2], q % 2);
        Fragment f;
        UNROLL for (int i = 0; i < 4; i++) {
            const uint32_t h = hash(raw, q, pair * 4 + i);
            const uint4 entry = __ldg((const uint4 *)codebook + (h & 0x7FFF) / 2);
            uint32_t *pairs = f.row[i / 2].at + i % 2 * 4;
            UNROLL for (int k = 0; k < 4; k++) pairs[k] = half2_mul(word_of(entry, k), gamma);
            pairs[0] ^= h & 0x8000;
        }
        return f;
    }
};

/* The head's INT5. A lane's 16 half2 of a quad take five words, with a half2's two weights in the two
 * halves of a word. Each half of word i is:
 *
 *     bit         15           14 ... 10      9 ... 5       4 ... 0
 *          | bit i of no. 15 | no. 3i + 2 | no. 3i + 1 |   no. 3i   |
 *
 * And a chunk is:
 *
 *     | words 0 to 3 [quads][32 lanes] | word 4 [32 lanes][quads] | scales, half2 [8 pairs of rows][quads] |
 */
struct Int5 {
    static constexpr int PAIRS = 1;
    static constexpr int CHUNK_BYTES = INT5_CHUNK_BYTES;
    struct Raw {
        uint4 words[CHUNK_QUADS], fifth, scales;
    };

    DEVICE static void load_codebook(const device_matrix &) {}
    DEVICE static void fetch(Raw &raw, const Cursor &at, int q) {
        raw.words[q] = __ldg(at.data + q * WARP);
        if (q < CHUNK_QUADS - 1) return;
        raw.fifth = __ldg(at.data + 4 * WARP);
        raw.scales = __ldg(at.data + 5 * WARP - lane_index() + lane_index() / 4);
    }
    DEVICE static Fragment decode(const void *, const Raw &raw, int q, int) {
        auto word = [&](int i) { return i < 4 ? word_of(raw.words[q], i) : word_of(raw.fifth, q); };
        const uint32_t scales = word_of(raw.scales, q), scales_high = half2_mul(scales, ONE_32ND);
        const uint32_t offsets = half2_mul(scales, MINUS_16_UNITS);
        uint32_t last = 0;
        UNROLL for (int i = 0; i < 5; i++) last |= word(i) >> (15 - i) & 0x10001U << i;
        Fragment f;
        UNROLL for (int i = 0; i < 16; i++) {
            const uint32_t field = i == 15      ? last
                                   : i % 3 == 0 ? word(i / 3) & 0x001F001F
                                   : i % 3 == 1 ? word(i / 3) & 0x03E003E0
                                                : word(i / 3) >> 10 & 0x001F001F;
            const uint32_t scale = half2_broadcast(i % 3 == 1 ? scales_high : scales, i / 8);
            f.row[i / 8].at[i % 8] = half2_fma(field, scale, half2_broadcast(offsets, i / 8));
        }
        return f;
    }
};

/* A quantised draft's W8 and W4. A lane's 16 half2 of a quad take BITS words, with a half2's two weights in
 * the two halves of a word, and the lowest-numbered half2 in the lowest bits. A chunk is:
 *
 *     | uint4 [quads][BITS / 4][32 lanes] | scales, half2 [8 pairs of rows][quads] |
 */
template <int BITS> struct Quantized {
    static constexpr int PAIRS = 1;
    static constexpr int LOADS = BITS / 4; /* for each quad */
    static constexpr int CHUNK_BYTES = TILE * CHUNK * BITS / 8 + SCALE_CHUNK_BYTES;
    struct Raw {
        uint4 words[CHUNK_QUADS][LOADS], scales;
    };

    DEVICE static void load_codebook(const device_matrix &) {}
    DEVICE static void fetch(Raw &raw, const Cursor &at, int q) {
        UNROLL for (int k = 0; k < LOADS; k++) raw.words[q][k] = __ldg(at.data + (q * LOADS + k) * WARP);
        if (q == CHUNK_QUADS - 1)
            raw.scales = __ldg(at.data + CHUNK_QUADS * LOADS * WARP - lane_index() + lane_index() / 4);
    }
    DEVICE static Fragment decode(const void *, const Raw &raw, int q, int) {
        constexpr uint32_t MASK = half2_splat((1 << BITS) - 1),
                           MINUS_ZERO_POINT = half2_splat(0x8000 | 1 << (BITS - 1));
        const uint32_t scales = word_of(raw.scales, q), scales_high = half2_mul(scales, ONE_16TH);
        const uint32_t offsets = half2_mul(scales, MINUS_ZERO_POINT);
        Fragment f;
        UNROLL for (int i = 0; i < 16; i++) {
            const int bit = i * BITS % 16, index = i * BITS / 16;
            const uint32_t word = word_of(raw.words[q][index / 4], index % 4);
            const uint32_t scale = half2_broadcast(bit % 8 ? scales_high : scales, i / 8);
            f.row[i / 8].at[i % 8] =
                half2_fma(word >> bit / 8 * 8 & MASK << bit % 8, scale, half2_broadcast(offsets, i / 8));
        }
        return f;
    }
};

using W8 = Quantized<8>;
using W4 = Quantized<4>;
