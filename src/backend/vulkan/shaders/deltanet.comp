// Gated DeltaNet from the convolution to the gate. A workgroup of 256 is (value head, span), and keeps the
// head's matrix in registers: four neighbouring threads share two of its columns. It takes a token at a time,
// so prefill, decoding and the replay of a trial are one recurrence.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ACCESSORS(delta_span, 8)
ARGUMENTS(deltanet_args);

const uint QUADS = DELTA_DIM / 4, OWN = QUADS / 4, HISTORY = 3;
const uint TOKENS = 8; // that are prepared together, by QUADS threads each
const uint Q = 0, K = 1, V = 2;

shared vec4 convolved[TOKENS][3][QUADS];
shared vec4 factors[TOKENS]; // what q and k are scaled by, the share of the state that stays, and beta
shared vec2 answers[TOKENS][2 * QUADS];

delta_span span;
address history; // [HISTORY][3][QUADS]
uint head, lane;

// Which quad of a row of q, k and v is this thread's.
uint channel_quad(uint part) {
    uint key_head = head / (args.value_heads / args.key_heads);
    return (part * args.key_heads + (part == V ? head : key_head)) * QUADS + lane;
}

// Before the convolution. Rows 0 to HISTORY - 1 come before the span.
vec4 raw_input(uint row, uint part) {
    bool past = row < HISTORY;
    address at = past ? history : row_at(args.projected, span.first + row - HISTORY, args.stride);
    vec4 x = load_vec4(at, past ? (row * 3 + part) * QUADS + lane : channel_quad(part));
    return past && span.fresh != 0 ? vec4(0) : x;
}

float softplus(float x) {
    float e = exp(min(x, 20));
    return x > 20 ? x : e < 0.02 ? e * (1 - e * (0.5 - e / 3)) : log(1 + e); // log is coarse near 1
}

// Fills convolved[token], and the last two of its factors. A trial's inputs are saved for its replay.
vec2 prepare(uint token, uint row) {
    address rates = row_at(args.rates, span.first + row, args.rate_stride);
    address saved = row_at(args.saved, span.saved + row, args.saved_stride);
    float a = load_float(rates, head), b = load_float(rates, args.b_start + head);
    float decay = load_float(args.decay, head), dt_bias = load_float(args.dt_bias, head);
    vec4 newest[3];
    UNROLLED (part, 3) {
        mat4 taps, window;
        UNROLLED (i, 4) {
            taps[i] = load_vec4(args.conv, 4 * channel_quad(part) + i);
            window[i] = raw_input(row + i, part);
        }
        taps = transpose(taps);
        precise vec4 x =
            fma(taps[3], window[3], fma(taps[2], window[2], fma(taps[1], window[1], taps[0] * window[0])));
        convolved[token][part][lane] = x * sigmoid(x);
        newest[part] = window[3];
    }
    if (span.saved >= 0) {
        bool first_sharer = head % (args.value_heads / args.key_heads) == 0;
        UNROLLED (part, 3)
            if (part == V || first_sharer) store_vec4(saved, channel_quad(part), newest[part]);
        uint channels = (2 * args.key_heads + args.value_heads) * DELTA_DIM;
        if (lane < 2) store_float(saved, channels + lane * args.b_start + head, lane == 0 ? a : b);
    }
    return vec2(exp(decay * softplus(a + dt_bias)), sigmoid(b));
}

// The sum over four neighbouring threads, which all get the same bits.
vec2 share(vec2 x) {
    precise vec2 sum = x + subgroupShuffleXor(x, 1);
    sum += subgroupShuffleXor(sum, 2);
    return sum;
}

vec4 left[OWN], right[OWN];

// The matrix fades, moves what it recalls for k towards v, and answers q.
void advance(uint token) {
    uint quarter = THREAD % 4, pair = THREAD / 4;
    vec4 f = factors[token], keys[OWN], values = convolved[token][V][pair / 2];
    precise vec4 first = vec4(0), second = vec4(0);
    UNROLLED (i, OWN) {
        keys[i] = convolved[token][K][4 * i + quarter];
        first = fma(left[i], keys[i], first);
        second = fma(right[i], keys[i], second);
    }
    precise vec2 recalled = share(vec2(sum_of(first), sum_of(second))) * (f.y * f.z);
    precise vec2 change = ((pair % 2 == 0 ? values.xy : values.zw) - recalled) * (f.y * f.w);
    first = second = vec4(0);
    UNROLLED (i, OWN) {
        vec4 query = convolved[token][Q][4 * i + quarter];
        left[i] = fma(keys[i], change.xxxx, left[i] * f.z);
        right[i] = fma(keys[i], change.yyyy, right[i] * f.z);
        first = fma(left[i], query, first);
        second = fma(right[i], query, second);
    }
    vec2 answer = share(vec2(sum_of(first), sum_of(second))) * f.x;
    if (quarter == 0) answers[token][pair] = answer;
}

// The inverse lengths of a token's q and k. Four neighbouring threads share the work.
vec2 inverse_lengths(uint token) {
    precise vec4 q = vec4(0), k = vec4(0);
    for (uint i = lane % 4; i < QUADS; i += 4) {
        q = fma(convolved[token][Q][i], convolved[token][Q][i], q);
        k = fma(convolved[token][K][i], convolved[token][K][i], k);
    }
    return inversesqrt(share(vec2(sum_of(q), sum_of(k))) + 1e-6);
}

vec4 normed_answer(uint token) {
    precise vec2 squares = vec2(0);
    for (uint i = lane % 4; i < 2 * QUADS; i += 4)
        squares = fma(answers[token][i], answers[token][i], squares);
    squares = share(squares);
    float scale = inversesqrt((squares.x + squares.y) / DELTA_DIM + args.epsilon);
    return vec4(answers[token][2 * lane], answers[token][2 * lane + 1]) * scale;
}

void main() {
    span = load_delta_span(args.spans, gl_WorkGroupID.y);
    head = gl_WorkGroupID.x;
    lane = THREAD % QUADS;
    uint token = THREAD / QUADS;
    address state = span.state + args.state_offset + head * delta_head_bytes();
    history = state + 4 * DELTA_DIM * DELTA_DIM;
    vec4 norm = load_vec4(args.norm, lane);
    UNROLLED (i, OWN) left[i] = right[i] = vec4(0);
    if (span.fresh == 0) {
        UNROLLED (i, OWN) {
            left[i] = load_vec4(state, 2 * i * THREADS + THREAD);
            right[i] = load_vec4(state, (2 * i + 1) * THREADS + THREAD);
        }
    }

    for (uint done = 0; done < span.rows; done += TOKENS) {
        uint count = min(TOKENS, span.rows - done), row = span.first + done + token;
        bool answering = token < count && args.mixed != 0;
        vec4 z = vec4(0);
        vec2 rates = vec2(0);
        if (answering)
            z = load_vec4(row_at(args.projected, row, args.stride), args.z_start / 4 + head * QUADS + lane);
        if (token < count) rates = prepare(token, done + token);
        barrier();
        if (token < count) {
            vec2 inverses = inverse_lengths(token);
            if (lane == 0)
                factors[token] = vec4(inverses.x * inversesqrt(float(DELTA_DIM)), inverses.y, rates);
        }
        barrier();
        for (uint t = 0; t < count; t++) advance(t);
        barrier();
        if (answering) {
            vec4 gated = normed_answer(token) * norm * z * sigmoid(z);
            store_vec4(row_at(args.mixed, row, args.value_heads * DELTA_DIM), head * QUADS + lane, gated);
        }
    }
    if (span.saved >= 0) return;

    vec4 latest[3];
    if (token < HISTORY)
        UNROLLED (part, 3) latest[part] = raw_input(span.rows + token, part);
    memoryBarrierBuffer();
    barrier();
    if (token < HISTORY)
        UNROLLED (part, 3) store_vec4(history, (token * 3 + part) * QUADS + lane, latest[part]);
    UNROLLED (i, OWN) {
        store_vec4(state, 2 * i * THREADS + THREAD, left[i]);
        store_vec4(state, (2 * i + 1) * THREADS + THREAD, right[i]);
    }
}
