// A trellis matmul of the row that is in row.glsl's `values`, for steps of a row or two, whose time goes to
// latency. Every workgroup makes that row for itself, between begin_gemv and finish_gemv, while its first
// tiles are on their way from memory. The grid's x is the block of STRIPS strips, each of which has a team of
// threads.
#include "trellis.glsl"

layout(constant_id = 5) const uint STRIPS = 1;

const uint MAX_IN_FLIGHT = 4; // fragments that a thread loads together
const uint IN_FLIGHT = EXPERT ? MAX_IN_FLIGHT : 2;
const uint TEAM_TILES = THREADS / 8 / STRIPS, COLUMNS = MATRIX_IN_DIM / 16;

shared uint quantized_row[EXCHANGE_QUADS];
shared int sums[16 * MAX_STRIPS];

output_block block;
float matrix_scale;
fragment next[MAX_IN_FLIGHT];
uint warmed = 0; // some entries of the experts' codebook, none of which is 0

uint own_strip() {
    return THREAD / 8 / TEAM_TILES;
}

// Of this thread's i-th fragment.
uint column_of(uint i) {
    return i * TEAM_TILES + THREAD / 8 % TEAM_TILES;
}

// Past the part's end, its last strip or column repeats.
void load_fragments(uint first) {
    uint strip = min(block.first / 16 + own_strip(), block.out_dim / 16 - 1);
    UNROLLED (k, IN_FLIGHT) next[k] = load_fragment(block, strip, min(column_of(first + k), COLUMNS - 1));
}

// Brings the experts' codebook into the nearest cache, by a load from every 32 bytes, while there is nothing
// else to load.
void warm_codebook() {
    if (EXPERT)
        UNROLLED (i, 2048 / MAX_THREADS) warmed |= load_uint(args.codebook, 8 * (i * THREADS + THREAD));
}

void begin_gemv(uint expert) {
    block = own_block(expert, 16 * STRIPS);
    matrix_scale = load_float(block.data, 0);
    prefetch_su(MATRIX, expert, block.part);
    load_fragments(0);
    load_codebook();
}

// This thread's share of its strip's outputs 2 * (THREAD % 8) and the next.
ivec2 multiply(fragment f, uint column) {
    uvec4 upper, lower, x;
    decode(f, upper, lower);
    UNROLLED (i, 4) x[i] = quantized_row[4 * min(column, COLUMNS - 1) + i];
    int gamma = COLUMNS % TEAM_TILES != 0 && column >= COLUMNS ? 0 : EXPERT ? int(f.extra) : 1;
    return gamma * ivec2(dot16(upper, x, 0), dot16(lower, x, 0));
}

void finish_gemv(uint row) {
    float input_scale = rotate_quantize(MATRIX);
    UNROLLED (k, THREAD_QUADS) quantized_row[quad(k)] = quantized[k];
    if (THREAD < 16 * STRIPS) sums[THREAD] = int(EXPERT && warmed == 0); // 0, in a way that keeps those loads
    barrier();

    uint count = (COLUMNS + TEAM_TILES - 1) / TEAM_TILES;
    ivec2 partial = ivec2(0);
    ROLLED (uint first = 0; first < count; first += IN_FLIGHT) {
        fragment queue[MAX_IN_FLIGHT];
        UNROLLED (k, IN_FLIGHT) queue[k] = next[k];
        if (first + IN_FLIGHT < count) load_fragments(first + IN_FLIGHT);
        ROLLED (uint i = first; i < min(first + IN_FLIGHT, count); i++) {
            partial += multiply(queue[0], column_of(i));
            UNROLLED (k, IN_FLIGHT - 1) queue[k] = queue[k + 1];
        }
    }
    if (own_strip() < STRIPS)
        UNROLLED (r, 2) atomicAdd(sums[16 * own_strip() + THREAD % 8 * 2 + r], partial[r]);
    barrier();
    if (THREAD < min(16 * STRIPS, block.out_dim - block.first))
        store_float(outputs_at(block, row), THREAD,
                    dequantize(sums[THREAD], vec2(matrix_scale, input_scale)));
}
