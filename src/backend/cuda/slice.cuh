/* Vectors spread over a block's registers, and the Hadamard transforms on either side of a product.
 *
 * A block of a power of two of threads holds a slice of eight values for each. A warp holds 256 consecutive
 * ones, and a lane four from each half, so that every access is coalesced. Lengths are multiples of four, and
 * values past a vector's end read as zero. Block sizes follow from shapes alone, so each sum has one order.
 */
#pragma once

#include "backend/cuda/device.cuh"

constexpr int SLICE = 8, SLICE_THREADS = 256;

/* The threads that hold `length` values. */
inline int slice_threads(int length) {
    int threads = WARP;
    while (threads * SLICE < length) threads *= 2;
    return threads;
}

/* The threads that take a vector in slices: a block of the usual size, unless a transform needs more. */
inline int slice_threads(int length, const f16 *signs) {
    return slice_threads(MAX(MIN(length, SLICE_THREADS * SLICE), signs ? hadamard_block(length) : 0));
}

template <auto KERNEL, class Args>
void launch_slices(const device_queue *q, dim3 grid, int threads, const Args &a) {
    launch<KERNEL>(q, grid, threads, threads * SLICE * sizeof(float), a);
}

/* The index of the first of this thread's four values in `half`, 0 or 1, of the given slice. */
DEVICE int slice_index(int slice, int half) {
    return (slice * blockDim.x + threadIdx.x / WARP * WARP) * SLICE + half * 128 + lane_index() * 4;
}

/* Values that wait in FP16 for their turn. */
struct Scales {
    uint2 half[2];

    DEVICE static Scales load(const f16 *stack, int part, int length, int slice) {
        Scales s = {};
        UNROLL for (int h = 0; h < 2; h++) {
            int i = slice_index(slice, h);
            if (stack && i < length) s.half[h] = __ldg((const uint2 *)(stack + (size_t)part * length + i));
        }
        return s;
    }
};

struct Slice {
    float v[SLICE];

    DEVICE void set(int half, float4 x) {
        v[half * 4] = x.x, v[half * 4 + 1] = x.y, v[half * 4 + 2] = x.z, v[half * 4 + 3] = x.w;
    }
    DEVICE float4 get(int half) const {
        return {v[half * 4], v[half * 4 + 1], v[half * 4 + 2], v[half * 4 + 3]};
    }
    DEVICE float squares(int half) const {
        const float *x = v + half * 4;
        return fmaf(x[0], x[0], x[1] * x[1]) + fmaf(x[2], x[2], x[3] * x[3]);
    }

    /* `place` says where in `vector` a value lies. */
    template <class Place>
    DEVICE static Slice gather(const float *vector, int length, int slice, Place place) {
        Slice x;
        UNROLL for (int h = 0; h < 2; h++) {
            int i = slice_index(slice, h);
            x.set(h, i < length ? __ldcg((const float4 *)(vector + place(i))) : float4{});
        }
        return x;
    }
    DEVICE static Slice load(const float *vector, int length, int slice = 0) {
        return gather(vector, length, slice, [](int i) { return i; });
    }
    DEVICE void store(float *vector, int length, int slice = 0) const {
        UNROLL for (int h = 0; h < 2; h++) {
            int i = slice_index(slice, h);
            if (i < length) *(float4 *)(vector + i) = get(h);
        }
    }

    DEVICE void operator+=(const Slice &other) {
        UNROLL for (int i = 0; i < SLICE; i++) v[i] += other.v[i];
    }
    DEVICE void operator*=(float factor) {
        UNROLL for (int i = 0; i < SLICE; i++) v[i] *= factor;
    }
    DEVICE void operator*=(const Slice &other) {
        UNROLL for (int i = 0; i < SLICE; i++) v[i] *= other.v[i];
    }
    DEVICE void operator*=(const Scales &s) {
        UNROLL for (int i = 0; i < SLICE; i += 2) {
            float2 factors = pair_to_floats(i % 4 ? s.half[i / 4].y : s.half[i / 4].x);
            v[i] *= factors.x, v[i + 1] *= factors.y;
        }
    }
};

/* Butterflies between the values whose indices differ in the bit `distance`. */
template <int COUNT> DEVICE void butterflies(float (&v)[COUNT], int distance) {
    UNROLL for (int i = 0; i < COUNT; i++) {
        if (i & distance) continue;
        float a = v[i], b = v[i + distance];
        v[i] = a + b, v[i + distance] = a - b;
    }
}

/* The stages of distances `stride` to `stride * RADIX / 2`, on a slice in shared memory. */
template <int RADIX> DEVICE void shared_stages(float *x, int stride) {
    UNROLL for (int turn = 0; turn < SLICE / RADIX; turn++) {
        int i = turn * blockDim.x + threadIdx.x, first = (i & -stride) * RADIX + (i & (stride - 1));
        float v[RADIX];
        UNROLL for (int r = 0; r < RADIX; r++) v[r] = x[first + r * stride];
        UNROLL for (int distance = 1; distance < RADIX; distance *= 2) butterflies(v, distance);
        UNROLL for (int r = 0; r < RADIX; r++) x[first + r * stride] = v[r];
    }
    __syncthreads();
}

/* The Walsh-Hadamard transform, not normalised, of each run of `run` values: 16 at least, the slice at most.
 */
DEVICE void hadamard(Slice &x, int run) {
    butterflies(x.v, 1);
    butterflies(x.v, 2);
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        if (distance * 4 >= run) return;
        float sign = lane_index() & distance ? -1.0F : 1.0F;
        UNROLL for (float &v : x.v) v = fmaf(v, sign, __shfl_xor_sync(ALL_LANES, v, distance));
    }
    if (run == 128) return;
    butterflies(x.v, 4);
    if (run == 256) return;

    /* A thread ends by reading just what it first wrote, so transforms may follow each other with no barrier.
     */
    float *shared = (float *)shared_memory();
    UNROLL for (int h = 0; h < 2; h++) * (float4 *)(shared + slice_index(0, h)) = x.get(h);
    __syncthreads();
    for (int stride = 256; stride < run; stride *= 8) {
        if (run == stride * 2)
            shared_stages<2>(shared, stride);
        else if (run == stride * 4)
            shared_stages<4>(shared, stride);
        else
            shared_stages<8>(shared, stride);
    }
    UNROLL for (int h = 0; h < 2; h++) x.set(h, *(const float4 *)(shared + slice_index(0, h)));
}

/* The output transform of a slice of a product. Its normalisation is in the matrix's scale. */
DEVICE void unrotate(Slice &x, const product &p, const Scales &sv) {
    if (!p.sv) return;
    hadamard(x, min(hadamard_block(p.m), (int)blockDim.x * SLICE));
    x *= sv;
}

DEVICE Slice load_product(const product &p, int row, int slice) {
    return Slice::load(p.values + (size_t)row * p.stride, p.m, slice);
}

/* The same, where the transform may be longer than a slice: H(ab) = H(a) x H(b), so a signed sum of the run's
 * slices does the long stages. */
DEVICE Slice load_folded(const product &p, int row, int slice) {
    const int slices = p.sv ? max(hadamard_block(p.m) / ((int)blockDim.x * SLICE), 1) : 1;
    Slice x = {};
    for (int first = 0; first < slices; first += 4) {
        Slice parts[4] = {};
        UNROLL for (int i = 0; i < 4; i++) {
            if (first + i < slices) parts[i] = load_product(p, row, (slice & -slices) + first + i);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            float sign = __popc((first + i) & slice) % 2 ? -1.0F : 1.0F;
            UNROLL for (int k = 0; k < SLICE; k++) x.v[k] = fmaf(parts[i].v[k], sign, x.v[k]);
        }
    }
    return x;
}

/* The input transform of a slice, stored in FP16 as row `row` of an operand. */
DEVICE void store_operand(Slice x, const operand &to, const Scales &su, int row, int slice) {
    if (to.su) {
        x *= su;
        hadamard(x, hadamard_block(to.n));
        x *= rsqrtf((float)hadamard_block(to.n));
    }
    UNROLL for (int h = 0; h < 2; h++) {
        int i = slice_index(slice, h);
        float4 v = x.get(h);
        if (i < to.width)
            *(uint2 *)(to.values + (size_t)row * to.width + operand_offset(i)) = {pair_from_floats(v.x, v.y),
                                                                                  pair_from_floats(v.z, v.w)};
    }
}
