/* DeltaNet's inputs: the short convolution with its history, and the rates of each row. */
#pragma once

#include "backend/cuda/transform.cuh"

constexpr int HISTORY = CONV_TAPS - 1;

/* Where a span's rows start in `convolved` and `rates`. */
DEVICE int first_input(const deltanet_args &a, const device_span &span) {
    return span.record < 0 ? span.first_row : a.first_record + span.record;
}

/* A span's last inputs to the convolution, which its state keeps by position % 4. */
struct History {
    const deltanet_args &a;
    const int piece;
    uint4 *const history;

    DEVICE History(const deltanet_args &a, const device_span &span, int piece)
        : a(a), piece(piece),
          history((uint4 *)(span.state + a.state_offset + a.value_heads * head_state_bytes(a.value_dim)) +
                  piece) {}
    DEVICE uint4 *remembered(int position) const {
        return history + position % CONV_TAPS * (a.channels / PIECE);
    }
};

DEVICE uint4 *recorded(const deltanet_args &a, const device_span &span, int row, int piece) {
    return (uint4 *)(a.unconvolved + (size_t)(span.record + row) * a.channels) + piece;
}

/* A piece of the channels, its taps, and its last inputs. */
struct Convolution : History {
    uint4 taps[CONV_TAPS], past[HISTORY] = {};

    DEVICE Convolution(const deltanet_args &a, const device_span &span, int piece) : History(a, span, piece) {
        UNROLL for (int i = 0; i < CONV_TAPS; i++) taps[i] = load_halves(a.conv, i, a.channels, piece);
    }

    /* The taps can wait in CONV_TAPS relays, when there are no registers for them. */
    DEVICE static uint4 &parked(int relay, int i) {
        return relay_at(relay)[(threadIdx.x / WARP * CONV_TAPS + i) * WARP + lane_index()];
    }
    DEVICE void park(int relay) const {
        UNROLL for (int i = 0; i < CONV_TAPS; i++) parked(relay, i) = taps[i];
    }
    DEVICE void unpark(int relay) {
        UNROLL for (int i = 0; i < CONV_TAPS; i++) taps[i] = parked(relay, i);
    }

    DEVICE bool present() const {
        return piece * PIECE < a.channels;
    }
    /* Here and below, the last `skipped` inputs are left out. */
    DEVICE void recall(int position, int skipped = 0) {
        UNROLL for (int i = 1; i < CONV_TAPS; i++) {
            if (present() && position >= i && i > skipped)
                past[HISTORY - i] = __ldcg(remembered(position - i));
        }
    }
    DEVICE void remember(int position) const {
        UNROLL for (int i = 1; i < CONV_TAPS; i++) {
            if (present() && position >= i) *remembered(position - i) = past[HISTORY - i];
        }
    }
    DEVICE void push(uint4 x) {
        past[0] = past[1], past[1] = past[2], past[2] = x;
    }

    DEVICE uint4 add_tap(uint4 sum, int i, uint4 x) const {
        return {pair_fma(taps[i].x, x.x, sum.x), pair_fma(taps[i].y, x.y, sum.y),
                pair_fma(taps[i].z, x.z, sum.z), pair_fma(taps[i].w, x.w, sum.w)};
    }
    /* What the last inputs add to the next output. */
    DEVICE uint4 echo(int skipped = 0) const {
        uint4 sum = {};
        UNROLL for (int i = 0; i < HISTORY; i++) {
            if (i + skipped < HISTORY) sum = add_tap(sum, i, past[i]);
        }
        return sum;
    }

    /* Each head of the queries and keys gets unit length. */
    DEVICE uint4 apply(uint4 echo, uint4 x) const {
        Piece y = Piece::from_halves(add_tap(echo, HISTORY, x));
        UNROLL for (float &value : y.v) value = silu(value);
        const float unit = rsqrtf(y.squares(a.key_dim / PIECE) + 1e-6F);
        y *= piece * PIECE < 2 * a.key_heads * a.key_dim ? unit : 1.0F;
        return y.halves();
    }
    DEVICE void store(int row, uint4 echo, uint4 x) const {
        const uint4 y = apply(echo, x);
        if (present()) ((uint4 *)(a.convolved + (size_t)row * a.channels))[piece] = y;
    }
};

/* log(1 + e), for e below 0.02. */
DEVICE float small_softplus(float e) {
    return e * fmaf(e, fmaf(e, 1.0F / 3, -0.5F), 1.0F);
}

struct Rates {
    const deltanet_args &a;
    const int head;

    struct Constants {
        float decay, bias;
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
