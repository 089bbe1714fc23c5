// Decodes trellis tiles (docs/pack-format.md) to 8-bit lattice integers. Their dot products with 8-bit
// activations are exact, so any order of summing gives the same bits.
//
// A tile is 16 outputs by 16 inputs, and a *strip* is one row of a matrix's tiles. Eight threads share a
// tile, and each decodes a *fragment*: two of its rows.

const bool EXPERT = MATRIX_KIND % 256 == FORMAT_EXPERT; // or else the spine's code

#ifdef INTEGER_DOT
#extension GL_EXT_spirv_intrinsics : require
// OpSDot, with the capabilities DotProduct and DotProductInput4x8BitPacked.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [ 6019, 6018 ],
                  id = 4450) int packed_dot(uint a, uint b, spirv_literal int format);

int dot_bytes(uint a, uint b) {
    return packed_dot(a, b, 0);
}
#else
vec4 unpack_bytes(uint x) {
    return vec4(ivec4(x << 24, x << 16, x << 8, x) >> 24);
}
#endif

// sum + w . x, over 16 signed bytes.
int dot16(uvec4 w, uvec4 x, int sum) {
#ifdef INTEGER_DOT
    return sum + dot_bytes(w.x, x.x) + dot_bytes(w.y, x.y) + dot_bytes(w.z, x.z) + dot_bytes(w.w, x.w);
#else
    // GPUs without the instruction multiply floats faster than integers. These are small enough to be exact.
    vec4 sums = unpack_bytes(w.x) * unpack_bytes(x.x) + unpack_bytes(w.y) * unpack_bytes(x.y) +
                unpack_bytes(w.z) * unpack_bytes(x.z) + unpack_bytes(w.w) * unpack_bytes(x.w);
    return sum + int(sums.x + sums.y + sums.z + sums.w);
#endif
}

// The outputs that a workgroup computes, which lie in one part of the matrix.
struct output_block {
    gpu_ptr data; // the part's
    uint part;
    uint out_dim; // the part's
    uint first;   // within the part
};

output_block own_block(uint expert, uint block_size) {
    uint index = gl_WorkGroupID.x, part = 0;
    uint first_blocks = (MATRIX.first_out_dim + block_size - 1) / block_size;
    if (index >= first_blocks) {
        uint other_blocks = (MATRIX.other_out_dim + block_size - 1) / block_size;
        part = 1 + (index - first_blocks) / other_blocks;
        index = (index - first_blocks) % other_blocks;
    }
    return output_block(trellis_part_at(MATRIX, expert, part), part, part_out_dim(MATRIX, part),
                        index * block_size);
}

float dequantize(int sum, vec2 scales) {
    precise float result = float(sum) * (scales.x * scales.y);
    return result;
}

gpu_ptr outputs_at(output_block b, uint row) {
    return row_at(args.outputs, row, matrix_out_dim(MATRIX)) + 4 * (part_start(MATRIX, b.part) + b.first);
}

// repacked.h draws both codebooks. The experts' is too large for workgroup memory.
shared uint spine_codebook[1024];

// A barrier must follow.
void load_codebook() {
    if (EXPERT) return;
    STRIDED (i, 256) {
        uvec4 entries = load_uvec4(args.codebook, i);
        UNROLLED (k, 4) spine_codebook[4 * i + k] = entries[k];
    }
}

struct fragment {
    uvec4 words; // of the tile's ring of bits
    uint extra;  // spine: the ring's next word, which the last window reaches into. Experts: the tile's gamma
};

// This thread's fragment of the tile at (strip, column).
fragment load_fragment(output_block b, uint strip, uint column) {
    gpu_ptr tiles = b.data + tiles_offset(MATRIX, b.out_dim);
    uint tile = strip * (MATRIX.in_dim / 16) + column, eighth = THREAD % 8;
    if (!EXPERT)
        return fragment(load_uvec4(tiles, 8 * tile + eighth),
                        load_uint(tiles, 32 * tile + (4 * eighth + 4) % 32));
    uint word = 3 * eighth / 2;
    uvec3 at = 12 * tile + uvec3(word, word + 1, eighth == 7 ? 0 : word + 2);
    return fragment(uvec4(load_uint(tiles, at.x), load_uint(tiles, at.y), load_uint(tiles, at.z), 0),
                    load_uint(b.data + gamma_offset(MATRIX, b.out_dim), strip + column));
}

// trellis_hash, in the low 16 bits. They depend only on the state's low 16 bits, so no caller masks it.
uint hash(uint state) {
    return state * state + state;
}

// The four weights of two steps.
uint spine_pairs(uint state0, uint state1) {
    return spine_codebook[hash(state0) >> 6 & 1023] + (spine_codebook[hash(state1) >> 6 & 1023] << 16);
}

// The eight weights of the four steps that start in a word. The ring is little-endian 16-bit words, read from
// the top bit, so with its bytes in the order a b c d e, the states are ab, bc, cd and de:
//
//     word = | c d | a b |     next = | . . | e . |
uvec2 spine_weights(uint word, uint next) {
    return uvec2(spine_pairs(word, word << 8 | word >> 24),
                 spine_pairs(word >> 16, (word & 0xFF0000u | next & 0xFF00u) >> 8));
}

// An expert's fragment has four steps. Their entries come from global memory, so a shader may look them up
// early.
struct expert_steps {
    uvec4 hashes;
    uvec4 entries;
};

expert_steps look_up(fragment f) {
    // 64 bits of the ring, the earliest highest, in which the four states start at bits 0, 12, 24 and 36.
    // A fragment is 48 bits, so the odd ones start in the middle of a word.
    uvec4 w = f.words;
    uvec2 bits = THREAD % 2 == 0 ? w.xy << 16 | w.xy >> 16 : w.xy & 0xFFFF0000u | w.yz & 0xFFFFu;
    uvec4 states = uvec4(bits.x >> 16, bits.x >> 4, bits.x << 8 | bits.y >> 24, bits.y >> 12);
    expert_steps s;
    UNROLLED (i, 4) {
        s.hashes[i] = hash(states[i]);
        s.entries[i] = load_uint(args.codebook, s.hashes[i] >> 1 & 16383);
    }
    return s;
}

// The eight weights of one step.
uvec2 expert_weights(expert_steps s, uint i) {
    uint entry = s.entries[i];
    if ((s.hashes[i] & 0x8000) != 0) entry += 16 - 2 * (entry & 15);               // negates the first weight
    return ((uvec2(entry, entry >> 4) & 0x0F0F0F0Fu) + 0x78787878u) ^ 0x80808080u; // each byte less 8
}

void expand(expert_steps s, out uvec4 upper, out uvec4 lower) {
    upper = uvec4(expert_weights(s, 0), expert_weights(s, 1));
    lower = uvec4(expert_weights(s, 2), expert_weights(s, 3));
}

void decode(fragment f, out uvec4 upper, out uvec4 lower) {
    uvec4 w = f.words;
    if (EXPERT) {
        expand(look_up(f), upper, lower);
    } else {
        upper = uvec4(spine_weights(w.x, w.y), spine_weights(w.y, w.z));
        lower = uvec4(spine_weights(w.z, w.w), spine_weights(w.w, f.extra));
    }
}
