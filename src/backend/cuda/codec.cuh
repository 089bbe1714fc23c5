/* Decoding weights straight into tensor-core fragments.
 *
 * A warp works on a strip of 16 rows, one quad of 64 columns at a time. Lane 4g + t owns rows 2g and 2g + 1
 * of the quad's tile t. A product may visit rows and columns in any order, and this one suits the trellis:
 * the lane's bits are one run of one ring, so both codes are read just as the pack stores them.
 *
 * A codec's `load` starts fetching a quad near a cursor, and its `decode` later turns that into FP16. */
#pragma once

#include "backend/cuda/device.cuh"

constexpr int TABLE_BYTES = 64 << 10; /* at the start of a product's shared memory */

/* A lane's 16 columns, as 8 pairs. */
struct Pairs {
    uint32_t at[8];

    DEVICE static Pairs join(uint4 a, uint4 b) {
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
};

struct Fragment {
    Pairs row[2];

    /* sum[2 * r + i] += (row 2g + r) . (input 2t + i); the lane gives its columns of input g. */
    DEVICE void multiply(float (&sum)[4], const Pairs &input) const {
        UNROLL for (int k = 0; k < 8; k += 2) {
            mma(sum, {row[0].at[k], row[1].at[k], row[0].at[k + 1], row[1].at[k + 1]}, input.at[k],
                input.at[k + 1]);
        }
    }
};

DEVICE const uint8_t *strip_data(const device_matrix &w, int expert, int strip) {
    return w.data + (size_t)(expert * (w.m / TILE) + strip) * w.strip_bytes;
}

/* A lane's place in a matrix. */
struct Cursor {
    const uint8_t *data;
    const f16 *gamma; /* used by the experts' code alone */

    template <class Codec> DEVICE void move(const device_matrix &w, int strips, int quads) {
        data += strips * w.strip_bytes + quads * Codec::QUAD_BYTES;
        gamma += strips + quads * 4;
    }
    template <class T> DEVICE T read(int offset) const {
        return __ldg((const T *)(data + offset));
    }
};

template <class Codec> DEVICE Cursor cursor_at(const device_matrix &w, int expert, int strip, int quad) {
    const int g = lane_index() / 4, t = lane_index() % 4;
    Cursor at = {strip_data(w, expert, strip) + Codec::lane_offset(g, t),
                 w.gamma + expert * ((w.m + w.width) / TILE) + strip + t};
    at.move<Codec>(w, 0, quad);
    return at;
}

DEVICE uint32_t table_word(uint32_t byte_offset) {
    return *(const uint32_t *)(shared_memory() + byte_offset);
}

/* Only the low 16 bits of a state reach those of its hash, so what lies above them need not be masked. */
DEVICE uint32_t loose_hash(uint32_t state) {
    return state * state + state;
}

/* FP16: a quad is four `mma` operands for each lane. Too much to hold ahead, so it is fetched when used. */
struct Plain {
    static constexpr int QUAD_BYTES = PLAIN_QUAD_BYTES;
    using Raw = const uint4 *;

    DEVICE static int lane_offset(int g, int t) {
        return (g * 4 + t) * 16;
    }
    DEVICE static void fill_table(const device_matrix &) {}
    DEVICE static Raw load(const Cursor &at, int quad) {
        return (const uint4 *)(at.data + quad * QUAD_BYTES);
    }
    DEVICE static Fragment decode(const device_matrix &, Raw raw) {
        Fragment f;
        UNROLL for (int k = 0; k < 8; k += 2) {
            const uint4 a = __ldg(raw + k / 2 * WARP);
            f.row[0].at[k] = a.x, f.row[1].at[k] = a.y, f.row[0].at[k + 1] = a.z, f.row[1].at[k + 1] = a.w;
        }
        return f;
    }
};

/* The 4-bit code. A step is one pair, found in a table that has a copy for each lane and so for each bank. */
struct Spine {
    static constexpr int QUAD_BYTES = 4 * SPINE_WORDS * 2;
    using Raw = uint4;

    DEVICE static int lane_offset(int g, int t) {
        return t * SPINE_WORDS * 2 + g * 16;
    }
    DEVICE static void fill_table(const device_matrix &w) {
        _Pragma("unroll 8") for (int i = threadIdx.x; i < TABLE_BYTES / 16; i += blockDim.x) {
            uint32_t pair = __ldg((const uint32_t *)w.table + i / 8);
            ((uint4 *)shared_memory())[i] = {pair, pair, pair, pair};
        }
    }
    DEVICE static Raw load(const Cursor &at, int quad) {
        return at.read<uint4>(quad * QUAD_BYTES);
    }
    DEVICE static uint32_t step(uint32_t state) {
        uint32_t hash = loose_hash(state);
        return table_word(mask_and_set(hash * 2, 0xFF80, lane_index() * 4)) ^ (hash & 0x8000);
    }
    DEVICE static Fragment decode(const device_matrix &, Raw raw) {
        uint32_t words[] = {raw.x, raw.y, raw.z, raw.w, __shfl_sync(ALL_LANES, raw.x, lane_index() + 4)};
        Fragment f;
        UNROLL for (int i = 0; i < 4; i++) {
            uint32_t *pairs = f.row[i / 2].at + i % 2 * 4;
            pairs[0] = step(words[i]);
            pairs[1] = step(__byte_perm(words[i], 0, 0x03));
            pairs[2] = step(words[i] >> 16);
            pairs[3] = step(__byte_perm(words[i], words[i + 1], 0x25));
        }
        return f;
    }
};

/* The 1.5-bit code. A lane's four steps span words 3g to 3g + 3 of its ring, which has one gamma. */
struct ExpertRings {
    static constexpr int QUAD_BYTES = 4 * EXPERT_WORDS * 2;
    struct Raw {
        uint32_t low, high, gamma;
    };

    DEVICE static int lane_offset(int g, int t) {
        return t * EXPERT_WORDS * 2 + g * 3 / 2 * 4;
    }
    DEVICE static Raw load(const Cursor &at, int quad) {
        return {at.read<uint32_t>(quad * QUAD_BYTES), at.read<uint32_t>(quad * QUAD_BYTES + 4),
                __ldg(at.gamma + quad * 4)};
    }
    DEVICE static void hashes(Raw raw, uint32_t (&hash)[4]) {
        /* Where g is odd the loads begin a word early, and the next lane holds the missing one. */
        uint32_t after = __shfl_sync(ALL_LANES, raw.low, lane_index() + 4),
                 order = lane_index() & 4 ? 0x3254 : 0x1032;
        uint32_t head = __byte_perm(raw.low, raw.high, order), tail = __byte_perm(raw.high, after, order);
        hash[0] = loose_hash(head >> 16);
        hash[1] = loose_hash(head >> 4);
        hash[2] = loose_hash(__funnelshift_r(tail, head, 24));
        hash[3] = loose_hash(tail >> 12);
    }
};

constexpr uint32_t pair_of(uint32_t half) {
    return half << 16 | half;
}

/* Small integers become FP16 by a mask alone: a field at the bottom of the word is a subnormal, n * 2^-24.
 * One multiply-add then scales it and removes its offset. Scales are stored near 2^15, so the result is
 * normal. */
constexpr uint32_t ONE_16TH = pair_of(0x2C00), ONE_32ND = pair_of(0x2800);
constexpr uint32_t MINUS_8_UNITS = pair_of(0x8008), MINUS_16_UNITS = pair_of(0x8010);

/* With a lattice: an entry is eight nibbles z + 8, pair i in bits 4i and 16 + 4i. Only even entries are kept.
 */
struct Lattice : ExpertRings {
    DEVICE static void fill_table(const device_matrix &w) {
        for (int i = threadIdx.x * 16; i < TABLE_BYTES; i += blockDim.x * 16)
            copy_async(shared_memory() + i, (const uint8_t *)w.table + i);
    }
    DEVICE static Fragment decode(const device_matrix &, Raw raw) {
        uint32_t hash[4], gamma = raw.gamma * 0x10001;
        uint32_t gamma_high = pair_multiply(gamma, ONE_16TH), offset = pair_multiply(gamma, MINUS_8_UNITS);
        hashes(raw, hash);
        Fragment f;
        UNROLL for (int i = 0; i < 4; i++) {
            uint32_t entry = table_word(hash[i] * 2 & 0xFFFC), *pairs = f.row[i / 2].at + i % 2 * 4;
            pairs[0] = pair_fma(entry & 0x000F000F, gamma, offset) ^ (hash[i] & 0x8000);
            pairs[1] = pair_fma(entry & 0x00F000F0, gamma_high, offset);
            pairs[2] = pair_fma(entry >> 8 & 0x000F000F, gamma, offset);
            pairs[3] = pair_fma(entry >> 8 & 0x00F000F0, gamma_high, offset);
        }
        return f;
    }
};

/* Without one: the even entries in FP16, too many for shared memory. */
struct Expert : ExpertRings {
    DEVICE static void fill_table(const device_matrix &) {}
    DEVICE static Fragment decode(const device_matrix &w, Raw raw) {
        uint32_t hash[4], gamma = raw.gamma * 0x10001;
        hashes(raw, hash);
        Fragment f;
        UNROLL for (int i = 0; i < 4; i++) {
            uint4 entry = __ldg((const uint4 *)w.table + (hash[i] & 0x7FFF) / 2);
            uint32_t *pairs = f.row[i / 2].at + i % 2 * 4;
            pairs[0] = pair_multiply(entry.x, gamma) ^ (hash[i] & 0x8000);
            pairs[1] = pair_multiply(entry.y, gamma);
            pairs[2] = pair_multiply(entry.z, gamma);
            pairs[3] = pair_multiply(entry.w, gamma);
        }
        return f;
    }
};

/* The head. A lane's 16 pairs are five words: word i has pairs 3i to 3i + 2 in bits 0, 5 and 10 of each half,
 * and bit i of the last pair in bit 15. A quad is every lane's first four words, their fifth, then 16 scales.
 */
struct Int5 {
    static constexpr int QUAD_BYTES = INT5_QUAD_BYTES;
    struct Raw {
        uint4 words;
        uint32_t fifth, scales;
    };

    DEVICE static int lane_offset(int, int) {
        return 0;
    }
    DEVICE static void fill_table(const device_matrix &) {}
    DEVICE static Raw load(const Cursor &at, int quad) {
        const int first = quad * QUAD_BYTES, lane = lane_index();
        return {at.read<uint4>(first + lane * 16), at.read<uint32_t>(first + 16 * WARP + lane * 4),
                at.read<uint32_t>(first + 20 * WARP + lane / 4 * 4)};
    }
    DEVICE static Fragment decode(const device_matrix &, Raw raw) {
        uint32_t words[] = {raw.words.x, raw.words.y, raw.words.z, raw.words.w, raw.fifth}, last = 0;
        UNROLL for (int i = 0; i < 5; i++) last |= words[i] >> (15 - i) & 0x10001U << i;
        Fragment f;
        UNROLL for (int i = 0; i < 16; i++) {
            uint32_t scale = __byte_perm(raw.scales, 0, i < 8 ? 0x1010 : 0x3232);
            uint32_t field = i == 15      ? last
                             : i % 3 == 0 ? words[i / 3] & 0x001F001F
                             : i % 3 == 1 ? words[i / 3] & 0x03E003E0
                                          : words[i / 3] >> 10 & 0x001F001F;
            f.row[i / 8].at[i % 8] = pair_fma(field, i % 3 == 1 ? pair_multiply(scale, ONE_32ND) : scale,
                                              pair_multiply(scale, MINUS_16_UNITS));
        }
        return f;
    }
};
