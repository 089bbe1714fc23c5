/* Decoding weights straight into tensor-core fragments.
 *
 * A warp works on a strip of rows, one quad of 64 columns at a time. Lane 4g + t owns PAIRS consecutive pairs
 * of rows of the quad's tile t. A product may visit rows and columns in any order, and this one suits the
 * trellis: a lane's bits are one run of one ring.
 *
 * A codec's Raw holds a lane's share of a chunk. Once `decode` has been through quad q, `fetch` starts
 * loading, from the next chunk, whatever that made room for. Fetching all four quads fills a Raw. */
#pragma once

#include "backend/cuda/device.cuh"

constexpr int TABLE_BYTES = 64 << 10; /* at the start of a product's shared memory; twice, if SIGNED */
constexpr int TABLE_THREADS = 256;    /* that fill it */

/* A lane's 16 columns, as 8 pairs. */
struct Pairs {
    uint32_t at[8];
};

/* Two rows. It takes four `mma` to use them. */
struct Fragment {
    Pairs row[2];

    DEVICE uint4 operand(int k) const {
        return {row[0].at[2 * k], row[1].at[2 * k], row[0].at[2 * k + 1], row[1].at[2 * k + 1]};
    }
};

/* A lane's place in a matrix. */
struct Cursor {
    const uint4 *data;
    const uint2 *gamma; /* used by the experts' code alone */

    template <class Codec> DEVICE void move(const device_matrix &w, int strips, int chunks) {
        data =
            (const uint4 *)((const uint8_t *)data + (strips * w.strip_bytes + chunks * Codec::CHUNK_BYTES));
        gamma += strips * Codec::PAIRS + chunks * (CHUNK / TILE);
    }
    /* From the start of a matrix. */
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

DEVICE uint32_t table_word(uint32_t byte_offset) {
    return *(const uint32_t *)(shared_memory() + byte_offset);
}

/* FP16: a quad is four `mma` operands for each lane. */
struct Plain {
    static constexpr int PAIRS = 1, CHUNK_BYTES = CHUNK_QUADS * PLAIN_QUAD_BYTES;
    struct Raw {
        uint4 operands[CHUNK_QUADS][4];
    };

    DEVICE static void fill_table(const device_matrix &) {}
    DEVICE static void fetch(Raw &raw, const Cursor &at, int q) {
        UNROLL for (int k = 0; k < 4; k++) raw.operands[q][k] = __ldg(at.data + (q * 4 + k) * WARP);
    }
    DEVICE static Fragment decode(const void *, const Raw &raw, int q, int) {
        Fragment f;
        UNROLL for (int i = 0; i < 16; i++) f.row[i % 2].at[i / 2] = word_of(raw.operands[q][i / 4], i % 4);
        return f;
    }
};

/* Either trellis code. A lane has WORDS 32-bit words of each ring, and LANES lanes, four apart, share one. */
template <int WORDS, int STRIDE, int LANES> struct Rings {
    static constexpr int CHUNK_BYTES = WORDS * WARP * 16;
    struct Bits {
        uint4 words[WORDS];
    };

    DEVICE static void fetch_bits(Bits &bits, const Cursor &at, int q) {
        const int spent = (q + 1) * WORDS / 4;
        if (spent > q * WORDS / 4) bits.words[spent - 1] = __ldg(at.data + (spent - 1) * WARP);
    }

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

/* The 4-bit code. A step is one pair, found in a table that has a copy for each lane and so for each bank. */
struct Spine : Rings<4, SPINE_STRIDE, 8> {
    static constexpr int PAIRS = 1;
    using Raw = Bits;

    DEVICE static void fill_table(const device_matrix &w) {
        static_assert(SPINE_ENTRIES == 2 * TABLE_THREADS);
        const uint2 entries = __ldg((const uint2 *)w.table + threadIdx.x);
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
            f.row[i / 8].at[i % 8] = table_word(mask_and_set(h * 2, 0xFF80, lane_index() * 4)) ^ (h & 0x8000);
        }
        return f;
    }
};

/* The 1.5-bit code. A strip is two tiles high, and a step is half a row of a tile. */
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

constexpr uint32_t pair_of(uint32_t half) {
    return half << 16 | half;
}

/* Small integers become FP16 by a mask alone: a field at the bottom of the word is a subnormal, n * 2^-24.
 * One multiply-add then scales it and removes its offset. Scales are stored near 2^15, so that the
 * result is normal for all but the faintest. */
constexpr uint32_t ONE_16TH = pair_of(0x2C00), ONE_32ND = pair_of(0x2800);
constexpr uint32_t MINUS_8_UNITS = pair_of(0x8008), MINUS_16_UNITS = pair_of(0x8010);

/* With a lattice, an even entry is eight nibbles z + 8, pair i in bits 4i and 16 + 4i. A SIGNED table is
 * twice the size: its second half has the first weight negated, which saves two instructions in a step. */
template <int TABLE_AT, bool SIGNED = false> struct LatticeAt : ExpertRings {
    DEVICE static void fill_table(const device_matrix &w) {
        UNROLL_BY(2) for (int i = 0; i < (1 + SIGNED) * TABLE_BYTES / 16; i += TABLE_THREADS) {
            copy_async((uint4 *)(shared_memory() + TABLE_AT) + i + threadIdx.x,
                       (const uint4 *)w.table + i + threadIdx.x);
        }
    }
    DEVICE static Fragment decode(const void *, const Raw &raw, int q, int pair) {
        const uint32_t both = raw.gammas[q / 2], gamma = pair_spread(both, q % 2);
        const uint32_t gamma_high = pair_spread(pair_multiply(both, ONE_16TH), q % 2);
        const uint32_t offset = pair_spread(pair_multiply(both, MINUS_8_UNITS), q % 2);
        Fragment f;
        UNROLL for (int i = 0; i < 4; i++) {
            const uint32_t h = hash(raw, q, pair * 4 + i);
            const uint32_t entry = table_word(TABLE_AT + (SIGNED ? low_half_times<2>(h) : h * 2 & 0xFFFC));
            uint32_t *pairs = f.row[i / 2].at + i % 2 * 4;
            pairs[0] = pair_fma(entry & 0x000F000F, gamma, offset) ^ (SIGNED ? 0 : h & 0x8000);
            pairs[1] = pair_fma(entry & 0x00F000F0, gamma_high, offset);
            pairs[2] = pair_fma(entry >> 8 & 0x000F000F, gamma, offset);
            pairs[3] = pair_fma(entry >> 8 & 0x00F000F0, gamma_high, offset);
        }
        return f;
    }
};

using Lattice = LatticeAt<0>;
using SignedLattice = LatticeAt<0, true>;

/* Without one: the even entries in FP16, too many for shared memory. */
struct Expert : ExpertRings {
    DEVICE static void fill_table(const device_matrix &) {}
    DEVICE static Fragment decode(const void *table, const Raw &raw, int q, int pair) {
        const uint32_t gamma = pair_spread(raw.gammas[q / 2], q % 2);
        Fragment f;
        UNROLL for (int i = 0; i < 4; i++) {
            const uint32_t h = hash(raw, q, pair * 4 + i);
            const uint4 entry = __ldg((const uint4 *)table + (h & 0x7FFF) / 2);
            uint32_t *pairs = f.row[i / 2].at + i % 2 * 4;
            UNROLL for (int k = 0; k < 4; k++) pairs[k] = pair_multiply(word_of(entry, k), gamma);
            pairs[0] ^= h & 0x8000;
        }
        return f;
    }
};

/* The head. A lane's 16 pairs are five words: word i has pairs 3i to 3i + 2 in bits 0, 5 and 10 of each half,
 * and bit i of the last pair in bit 15. A chunk is every lane's first four words for each quad, then their
 * fifth words, then the scales of each pair of rows. */
struct Int5 {
    static constexpr int PAIRS = 1, CHUNK_BYTES = INT5_CHUNK_BYTES;
    struct Raw {
        uint4 words[CHUNK_QUADS], fifth, scales;
    };

    DEVICE static void fill_table(const device_matrix &) {}
    DEVICE static void fetch(Raw &raw, const Cursor &at, int q) {
        raw.words[q] = __ldg(at.data + q * WARP);
        if (q < CHUNK_QUADS - 1) return;
        raw.fifth = __ldg(at.data + 4 * WARP);
        raw.scales = __ldg(at.data + 5 * WARP - lane_index() + lane_index() / 4);
    }
    DEVICE static Fragment decode(const void *, const Raw &raw, int q, int) {
        auto word = [&](int i) { return i < 4 ? word_of(raw.words[q], i) : word_of(raw.fifth, q); };
        const uint32_t scales = word_of(raw.scales, q), scales_high = pair_multiply(scales, ONE_32ND);
        const uint32_t offsets = pair_multiply(scales, MINUS_16_UNITS);
        uint32_t last = 0;
        UNROLL for (int i = 0; i < 5; i++) last |= word(i) >> (15 - i) & 0x10001U << i;
        Fragment f;
        UNROLL for (int i = 0; i < 16; i++) {
            const uint32_t field = i == 15      ? last
                                   : i % 3 == 0 ? word(i / 3) & 0x001F001F
                                   : i % 3 == 1 ? word(i / 3) & 0x03E003E0
                                                : word(i / 3) >> 10 & 0x001F001F;
            const uint32_t scale = pair_spread(i % 3 == 1 ? scales_high : scales, i / 8);
            f.row[i / 8].at[i % 8] = pair_fma(field, scale, pair_spread(offsets, i / 8));
        }
        return f;
    }
};
