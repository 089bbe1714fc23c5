/* DeltaNet's inputs: the short causal convolution with its state, and each row's gates g and beta. */
#pragma once

#include "backend/cuda/hadamard.cuh"

constexpr int CONV_STATE_ROWS = CONV_TAPS - 1;

/* Where a span's rows start in `conv_out` and `g_beta`. */
DEVICE int first_input(const deltanet_args &a, const device_span &span) {
    return span.replay_row < 0 ? span.first_row : a.first_replay_row + span.replay_row;
}

/* One piece of a sequence's convolution state: its last inputs, in a ring by position % CONV_TAPS. */
struct ConvState {
    const deltanet_args &a;
    const int piece;
    uint4 *const conv_state;

    DEVICE ConvState(const deltanet_args &a, const device_span &span, int piece)
        : a(a), piece(piece),
          conv_state((uint4 *)(span.state + a.state_offset + a.value_heads * head_state_bytes(a.value_dim)) +
                     piece) {}
    DEVICE uint4 *state_at(int position) const {
        return conv_state + position % CONV_TAPS * (a.channels / PIECE);
    }
};

DEVICE uint4 *replay_record(const deltanet_args &a, const device_span &span, int row, int piece) {
    return (uint4 *)(a.replay_qkv + (size_t)(span.replay_row + row) * a.channels) + piece;
}

/* Where the input of a verified row is kept, or that of a span's only row. */
DEVICE uint4 *kept_input(const deltanet_args &a, const device_span &span, int row, int piece) {
    return span.replay_row < 0 ? ConvState(a, span, piece).state_at(span.position)
                               : replay_record(a, span, row, piece);
}

DEVICE uint4 add_tap(uint4 sum, uint4 tap, uint4 x) {
    return {half2_fma(tap.x, x.x, sum.x), half2_fma(tap.y, x.y, sum.y), half2_fma(tap.z, x.z, sum.z),
            half2_fma(tap.w, x.w, sum.w)};
}

/* Applies SiLU to a piece of the convolution, and L2-normalises each head of the queries and keys. */
DEVICE uint4 activate(const deltanet_args &a, uint4 convolved, bool is_value) {
    Piece y = Piece::from_halves(convolved);
    UNROLL for (float &value : y.v) value = silu(value);
    const float unit = rsqrtf(y.squares(a.key_dim / PIECE) + 1e-6F);
    y *= is_value ? 1.0F : unit;
    return y.halves();
}

/* A piece of the channels, its taps, and its last inputs. */
struct Conv1d : ConvState {
    uint4 taps[CONV_TAPS];
    uint4 past[CONV_STATE_ROWS] = {};

    DEVICE Conv1d(const deltanet_args &a, const device_span &span, int piece) : ConvState(a, span, piece) {
        UNROLL for (int i = 0; i < CONV_TAPS; i++) taps[i] = load_halves(a.conv, i, a.channels, piece);
    }

    /* The taps can be stashed in CONV_TAPS staging buffers, when there are no registers for them. */
    DEVICE static uint4 &stashed(int staging, int i) {
        return staging_at(staging)[(threadIdx.x / WARP * CONV_TAPS + i) * WARP + lane_index()];
    }
    DEVICE void stash(int staging) const {
        UNROLL for (int i = 0; i < CONV_TAPS; i++) stashed(staging, i) = taps[i];
    }
    DEVICE void unstash(int staging) {
        UNROLL for (int i = 0; i < CONV_TAPS; i++) taps[i] = stashed(staging, i);
    }

    DEVICE bool present() const {
        return piece * PIECE < a.channels;
    }
    DEVICE void load_state(int position) {
        UNROLL for (int i = 1; i < CONV_TAPS; i++) {
            if (present() && position >= i) past[CONV_STATE_ROWS - i] = __ldcg(state_at(position - i));
        }
    }
    DEVICE void store_state(int position) const {
        UNROLL for (int i = 1; i < CONV_TAPS; i++) {
            if (present() && position >= i) *state_at(position - i) = past[CONV_STATE_ROWS - i];
        }
    }
    DEVICE void push(uint4 x) {
        past[0] = past[1], past[1] = past[2], past[2] = x;
    }

    /* What the last inputs add to the next output. */
    DEVICE uint4 past_sum() const {
        uint4 sum = {};
        UNROLL for (int i = 0; i < CONV_STATE_ROWS; i++) sum = add_tap(sum, taps[i], past[i]);
        return sum;
    }
    DEVICE uint4 apply(uint4 past_sum, uint4 x) const {
        return activate(a, add_tap(past_sum, taps[CONV_STATE_ROWS], x),
                        piece * PIECE >= 2 * a.key_heads * a.key_dim);
    }
    DEVICE void store(int row, uint4 past_sum, uint4 x) const {
        const uint4 y = apply(past_sum, x);
        if (present()) ((uint4 *)(a.conv_out + (size_t)row * a.channels))[piece] = y;
    }
};

/* log(1 + e), for e below 0.02. */
DEVICE float small_softplus(float e) {
    return e * fmaf(e, fmaf(e, 1.0F / 3, -0.5F), 1.0F);
}

/* One head's g = -exp(A_log) softplus(a + dt_bias), which is the log of its decay, and beta = sigmoid(b). */
struct GBeta {
    const deltanet_args &a;
    const int head;

    struct Constants {
        float decay;
        float bias;
    };
    DEVICE Constants constants() const {
        return {__ldg(a.decay + head), __ldg(a.dt_bias + head)};
    }
    DEVICE float2 fetch(int row) const {
        const float *ab = (const float *)a.ab.values + (unsigned)(row * a.ab.m + head);
        return {__ldcg(ab), __ldcg(ab + a.value_heads)};
    }
    DEVICE static float4 derive(Constants c, float2 ab) {
        const float x = ab.x + c.bias;
        const float softplus = x > 20 ? x : x < -4 ? small_softplus(__expf(x)) : __logf(1 + __expf(x));
        return {fmaxf(c.decay * softplus, -100.0F), sigmoid(ab.y), 0, 0};
    }
};
