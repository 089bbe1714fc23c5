// Decodes trellis tiles to 8-bit integers. Sums of their products are exact, so any order gives the same
// bits.
//
// Eight threads share a tile, and each takes a *piece*: two of its rows.

const bool EXPERT = KIND_0 % 256 == FORMAT_EXPERT; // or else the spine's code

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

int dot_row(uvec4 w, uvec4 x, int sum) {
#ifdef INTEGER_DOT
    return sum + dot_bytes(w.x, x.x) + dot_bytes(w.y, x.y) + dot_bytes(w.z, x.z) + dot_bytes(w.w, x.w);
#else
    // GPUs without the instruction multiply floats faster than integers, and these are small enough to be
    // exact.
    vec4 sums = unpack_bytes(w.x) * unpack_bytes(x.x) + unpack_bytes(w.y) * unpack_bytes(x.y) +
                unpack_bytes(w.z) * unpack_bytes(x.z) + unpack_bytes(w.w) * unpack_bytes(x.w);
    return sum + int(sums.x + sums.y + sums.z + sums.w);
#endif
}

// The rows of one member that a workgroup multiplies.
struct block {
    address at; // the member's
    uint member, height;
    uint first;
};

block own_block(uint expert, uint block_height) {
    uint index = gl_WorkGroupID.x, member = 0;
    uint first_blocks = (MATRIX.first_height + block_height - 1) / block_height;
    if (index >= first_blocks) {
        uint other_blocks = (MATRIX.other_height + block_height - 1) / block_height;
        member = 1 + (index - first_blocks) / other_blocks;
        index = (index - first_blocks) % other_blocks;
    }
    return block(member_at(MATRIX, expert, member), member, member_height(MATRIX, member),
                 index * block_height);
}

// The matrix's scale, and the input's.
vec2 load_scales(block b, uint slot) {
    return vec2(load_float(b.at, 0),
                load_float(input_at(MATRIX, args.inputs, slot, b.member), MATRIX.width / 4));
}

float scaled(int sum, vec2 scales) {
    precise float result = float(sum) * (scales.x * scales.y);
    return result;
}

address results_at(block b, uint slot) {
    return row_at(args.results, slot, bundle_height(MATRIX)) + 4 * (member_start(MATRIX, b.member) + b.first);
}

// The spine's table has two bytes for each value of a hash's top ten bits.
shared uint spine_book[1024];

// A barrier must follow.
void load_book() {
    if (EXPERT) return;
    STRIDED (i, 256) {
        uvec4 entries = load_uvec4(args.book, i);
        UNROLLED (k, 4) spine_book[4 * i + k] = entries[k];
    }
}

struct piece {
    uvec4 words;
    uint last; // the spine's: the next word of the ring. The experts': the tile's gamma
};

// This thread's piece of the tile at (strip, column) of the member's grid.
piece load_piece(block b, uint strip, uint column) {
    address tiles = b.at + tiles_offset(MATRIX, b.height);
    uint tile = strip * (MATRIX.width / 16) + column, part = THREAD % 8;
    if (!EXPERT)
        return piece(load_uvec4(tiles, 8 * tile + part), load_uint(tiles, 32 * tile + (4 * part + 4) % 32));
    uint word = 3 * part / 2;
    uvec3 at = 12 * tile + uvec3(word, word + 1, part == 7 ? 0 : word + 2);
    return piece(uvec4(load_uint(tiles, at.x), load_uint(tiles, at.y), load_uint(tiles, at.z), 0),
                 load_uint(b.at + gamma_offset(MATRIX, b.height), strip + column));
}

// A state is the low half of its word. The high half does not reach the low half of the hash.
uint hash(uint state) {
    return state * state + state;
}

uint spine_pairs(uint state0, uint state1) {
    return spine_book[hash(state0) >> 6 & 1023] + (spine_book[hash(state1) >> 6 & 1023] << 16);
}

// The eight weights of the four steps that start in a word.
uvec2 spine_weights(uint word, uint next) {
    return uvec2(spine_pairs(word, word << 8 | word >> 24),
                 spine_pairs(word >> 16, (word & 0xFF0000u | next & 0xFF00u) >> 8));
}

// The experts' table is too large for workgroup memory. An entry has eight nibbles, each a weight plus 8: the
// low ones of its bytes, and then the high ones.
uvec2 expert_weights(uint state) {
    uint p = hash(state), entry = load_uint(args.book, p >> 1 & 16383);
    if ((p & 0x8000) != 0) entry += 16 - 2 * (entry & 15);
    return ((uvec2(entry, entry >> 4) & 0x0F0F0F0Fu) + 0x78787878u) ^ 0x80808080u;
}

void decode(piece p, out uvec4 upper, out uvec4 lower) {
    uvec4 w = p.words;
    if (EXPERT) {
        // Four 16-bit words of the ring, the earliest in the highest bits. Odd pieces start in mid-word.
        uvec2 bits = THREAD % 2 == 0 ? w.xy << 16 | w.xy >> 16 : w.xy & 0xFFFF0000u | w.yz & 0xFFFFu;
        upper = uvec4(expert_weights(bits.x >> 16), expert_weights(bits.x >> 4));
        lower = uvec4(expert_weights(bits.x << 8 | bits.y >> 24), expert_weights(bits.y >> 12));
    } else {
        upper = uvec4(spine_weights(w.x, w.y), spine_weights(w.y, w.z));
        lower = uvec4(spine_weights(w.z, w.w), spine_weights(w.w, p.last));
    }
}
