// Gated DeltaNet (Yang et al., 2024), from the causal convolution to the output gate. For each token:
//
//     S = alpha * S;   S += k * beta * (v - S^T k)^T;   o = S^T q
//
// A head's state S stays in registers, where four neighbouring threads share a column. Every shader takes a
// token at a time with these functions, so prefill, decoding and the replay of accepted draft tokens have the
// same bits. A team of QUADS threads prepares a token, in a *slot* of workgroup memory; the shader defines
// how many SLOTS. The grid's x is the value head, and its y the span.

ACCESSORS(delta_span, 8)

const uint QUADS = DELTA_DIM / 4;    // vec4s in a head
const uint THREAD_QUADS = QUADS / 4; // of a column of S, in each thread
const uint CONV_ROWS = 3;            // earlier rows that the convolution reads
const uint Q = 0, K = 1, V = 2;

layout(constant_id = 1) const uint GROUP = 1; // value heads that share a key head

// Each slot has | q | k | v | (q's scale, k's scale, alpha, beta) |
shared vec4 prepared[SLOTS * PREPARED_QUADS];
#define convolved(slot, part, quad) prepared[(slot) * PREPARED_QUADS + (part) * QUADS + (quad)]
#define factors(slot) convolved(slot, 3, 0)

shared float outputs[DELTA_TOKENS][DELTA_DIM];

delta_span span;
gpu_ptr state;      // [THREAD_QUADS][DELTA_DIM][4]
gpu_ptr conv_state; // [CONV_ROWS][3][QUADS]
uint head, lane;

void begin_head() {
    span = load_delta_span(args.spans, gl_WorkGroupID.y);
    head = gl_WorkGroupID.x;
    lane = THREAD % QUADS;
    state = span.state + args.state_offset + head * delta_head_bytes();
    conv_state = state + 4 * DELTA_DIM * DELTA_DIM;
}

// Such a span leaves the state alone, and writes its inputs to replay records. The commit will advance the
// state.
bool verifies() {
    return span.replay_row >= 0;
}

// The sum over four neighbouring threads, which all get the same bits.
float sum_neighbours(vec4 x) {
    precise float sum = sum_of(x);
    sum += subgroupShuffleXor(sum, 1);
    sum += subgroupShuffleXor(sum, 2);
    return sum;
}

// ---- Preparing a token ----

// Which quad of a row of q, k and v is this thread's.
uint channel_quad(uint part) {
    uint key_head = head / GROUP;
    return (part * args.key_heads + (part == V ? head : key_head)) * QUADS + lane;
}

uint conv_state_quad(uint row, uint part) {
    return (row * 3 + part) * QUADS + lane;
}

// q, k or v before the convolution. Rows below CONV_ROWS come before the span, from conv_state.
vec4 raw_input(uint row, uint part) {
    bool past = row < CONV_ROWS;
    gpu_ptr at = past ? conv_state : row_at(args.qkvz, span.first + row - CONV_ROWS, args.qkvz_stride);
    vec4 x = load_vec4(at, past ? conv_state_quad(row, part) : channel_quad(part));
    return past && span.fresh != 0 ? vec4(0) : x;
}

mat4 load_taps(uint part) {
    mat4 taps;
    UNROLLED (i, 4) taps[i] = load_vec4(args.conv, 4 * channel_quad(part) + i);
    return transpose(taps);
}

void convolve(uint slot, uint part, mat4 taps, mat4 window) {
    precise vec4 x =
        fma(taps[3], window[3], fma(taps[2], window[2], fma(taps[1], window[1], taps[0] * window[0])));
    convolved(slot, part, lane) = times(x, sigmoid(x));
}

// (a, b, the head's decay, its dt_bias)
vec4 load_gates(uint row) {
    gpu_ptr ab = row_at(args.ab, span.first + row, args.ab_stride);
    return vec4(load_float(ab, head), load_float(ab, args.b_start + head), load_float(args.decay, head),
                load_float(args.dt_bias, head));
}

// Writes one part of a replay record. The gates go with V.
void record(uint row, uint part, vec4 raw, vec4 gates) {
    gpu_ptr at = row_at(args.replay, span.replay_row + row, args.replay_stride);
    bool first_of_key_head = head % GROUP == 0;
    if (part == V || first_of_key_head) store_vec4(at, channel_quad(part), raw);
    uint channels = (2 * args.key_heads + args.value_heads) * DELTA_DIM;
    if (part == V && lane < 2)
        store_float(at, channels + lane * args.b_start + head, lane == 0 ? gates.x : gates.y);
}

// Convolves q, k and v, and returns load_gates.
vec4 prepare(uint slot, uint row) {
    vec4 gates = load_gates(row);
    mat4 windows[3];
    UNROLLED (part, 3)
        UNROLLED (i, 4) windows[part][i] = raw_input(row + i, part);
    UNROLLED (part, 3) convolve(slot, part, load_taps(part), windows[part]);
    if (verifies())
        UNROLLED (part, 3) record(row, part, windows[part][3], gates);
    return gates;
}

float softplus(float x) {
    precise float e = exp(min(x, 20));
    precise float y = x > 20     ? x
                      : e < 0.02 ? e * (1 - e * (0.5 - e / 3))
                                 : log(1 + e); // log is coarse near 1
    return y;
}

// A barrier must come between convolve and this.
void set_factors(uint slot, vec4 gates) {
    precise vec4 q = vec4(0), k = vec4(0);
    ROLLED (uint i = 0; i < THREAD_QUADS; i++) {
        vec4 query = convolved(slot, Q, 4 * i + lane % 4), key = convolved(slot, K, 4 * i + lane % 4);
        q = fma(query, query, q);
        k = fma(key, key, k);
    }
    precise vec2 inverse_norms = inversesqrt(vec2(sum_neighbours(q), sum_neighbours(k)) + 1e-6);
    precise float alpha = exp(gates.z * softplus(gates.x + gates.w));
    if (lane == 0)
        factors(slot) =
            vec4(inverse_norms.x * inversesqrt(float(DELTA_DIM)), inverse_norms.y, alpha, sigmoid(gates.y));
}

// ---- The recurrence ----

// This thread's quarter of a column of S.
struct state_column {
    uint index;
    vec4 quads[THREAD_QUADS];
};

state_column load_column(uint index) {
    state_column s;
    s.index = index;
    UNROLLED (i, THREAD_QUADS) s.quads[i] = vec4(0);
    if (span.fresh == 0)
        UNROLLED (i, THREAD_QUADS) s.quads[i] = load_vec4(state, (i * DELTA_DIM + index) * 4 + THREAD % 4);
    return s;
}

void store_column(state_column s) {
    UNROLLED (i, THREAD_QUADS) store_vec4(state, (i * DELTA_DIM + s.index) * 4 + THREAD % 4, s.quads[i]);
}

// Advances a column by one token, and returns its output. The scales of q and k, and alpha, are applied to
// the dot products.
float delta_rule(uint slot, inout state_column s) {
    vec4 f = factors(slot), keys[THREAD_QUADS];
    precise vec4 sum = vec4(0);
    UNROLLED (i, THREAD_QUADS) {
        keys[i] = convolved(slot, K, 4 * i + THREAD % 4);
        sum = fma(s.quads[i], keys[i], sum);
    }
    precise float predicted = sum_neighbours(sum) * (f.y * f.z);
    precise float delta = (convolved(slot, V, s.index / 4)[s.index % 4] - predicted) * (f.y * f.w);
    sum = vec4(0);
    UNROLLED (i, THREAD_QUADS) {
        s.quads[i] = fma(keys[i], vec4(delta), times(s.quads[i], f.zzzz));
        sum = fma(s.quads[i], convolved(slot, Q, 4 * i + THREAD % 4), sum);
    }
    return sum_neighbours(sum) * f.x;
}

// ---- The ends of a span ----

gpu_ptr mixer_out_at(uint row) {
    return row_at(args.mixer_out, (span.first + row) * args.value_heads + head, DELTA_DIM);
}

// A head's slots for a span's rows lie end to end, in the order of the spans.
gpu_ptr prepared_at(uint row) {
    return row_at(args.prepared, span.first * args.value_heads + head * span.rows + row, 4 * PREPARED_QUADS);
}

vec4 load_z(uint row) {
    return load_vec4(row_at(args.qkvz, span.first + row, args.qkvz_stride),
                     args.z_start / 4 + head * QUADS + lane);
}

vec4 output_quad(uint token, uint quad) {
    vec4 x;
    UNROLLED (i, 4) x[i] = outputs[token][4 * quad + i];
    return x;
}

// Stores RMSNorm(outputs[token]) * SiLU(z).
void store_gated(uint token, uint row, vec4 z, vec4 norm) {
    precise vec4 squares = vec4(0);
    ROLLED (uint i = 0; i < THREAD_QUADS; i++) {
        vec4 x = output_quad(token, 4 * i + lane % 4);
        squares = fma(x, x, squares);
    }
    precise float scale = inversesqrt(sum_neighbours(squares) / DELTA_DIM + args.epsilon);
    precise vec4 gated = output_quad(token, lane) * scale * norm * (z * sigmoid(z));
    store_vec4(mixer_out_at(row), lane, gated);
}

// For the whole workgroup.
void store_conv_state() {
    uint row = THREAD / QUADS;
    vec4 latest[3];
    if (row < CONV_ROWS)
        UNROLLED (part, 3) latest[part] = raw_input(span.rows + row, part);
    memoryBarrierBuffer();
    barrier();
    if (row < CONV_ROWS)
        UNROLLED (part, 3) store_vec4(conv_state, conv_state_quad(row, part), latest[part]);
}
