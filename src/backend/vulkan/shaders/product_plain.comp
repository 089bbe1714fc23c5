// A product with a matrix of floats, or with the 5-bit head. A team of 32 threads takes HEIGHT rows and BATCH
// inputs. Whatever those are, a thread sums the same columns in the same order, and the team's sums are added
// in order, so the bits are the same.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "product.glsl"

layout(constant_id = 1) const uint HEIGHT = 1;
layout(constant_id = 2) const uint BATCH = 1;
layout(constant_id = 3) const uint AHEAD = 1; // runs of eight columns whose loads are in flight together
layout(constant_id = 4) const uint ROOM = 1;  // PLAIN_TEAMS * HEIGHT * BATCH * PITCH

const uint FORMAT = KIND_0 % 256, PITCH = 33;

shared float partial[ROOM];

void load_weights(address row, uint run, out vec4 low, out vec4 high) {
    if (FORMAT == FORMAT_F32) {
        low = load_vec4(row, 2 * run);
        high = load_vec4(row, 2 * run + 1);
    } else if (FORMAT == FORMAT_F16) {
        uvec4 bits = load_uvec4(row, run);
        low = unpack_halves(bits.xy);
        high = unpack_halves(bits.zw);
    } else if (FORMAT == FORMAT_BF16) {
        uvec4 bits = load_uvec4(row, run);
        low = uintBitsToFloat(bits.xxyy << uvec4(16, 0, 16, 0) & 0xFFFF0000u);
        high = uintBitsToFloat(bits.zzww << uvec4(16, 0, 16, 0) & 0xFFFF0000u);
    } else {
        uint bits = load_uint(row, run), rest = load_uint(row, MATRIX.width / 8 + run / 2);
        uint top = bits >> 20 | rest >> run % 2 * 8 << 12;
        // A code in the low bits of 2^23 is a float without a conversion.
        const uvec4 shifts = uvec4(0, 5, 10, 15);
        float scale = unpackHalf2x16(rest).y;
        precise vec4 first = uintBitsToFloat(uvec4(bits) >> shifts & 31u | 0x4B000000u) - 8388624.0;
        precise vec4 second = uintBitsToFloat(uvec4(top) >> shifts & 31u | 0x4B000000u) - 8388624.0;
        low = first * scale;
        high = second * scale;
    }
}

float add_products(vec4 w, vec4 x, float sum) {
    precise float result = fma(w.w, x.w, fma(w.z, x.z, fma(w.y, x.y, fma(w.x, x.x, sum))));
    return result;
}

void main() {
    product_job job = own_job(BATCH);
    if (job.count == 0) return;
    uint lane = THREAD % 32, team = THREAD / 32, height = bundle_height(MATRIX), runs = MATRIX.width / 8;
    uint first_row = gl_WorkGroupID.x * PLAIN_TEAMS * HEIGHT;

    address rows[HEIGHT], inputs[BATCH];
    float sums[BATCH][HEIGHT];
    UNROLLED (r, HEIGHT) {
        uint row = job.expert * height + min(first_row + team * HEIGHT + r, height - 1);
        rows[r] = row_at(MATRIX.at, row, row_bytes(MATRIX) / 4);
    }
    UNROLLED (i, BATCH) {
        inputs[i] = row_at(args.inputs, slot_of(job, i), MATRIX.width);
        UNROLLED (r, HEIGHT) sums[i][r] = 0;
    }

    for (uint first = lane; first < runs; first += 32 * AHEAD) {
        UNROLLED (k, AHEAD) {
            uint run = min(first + 32 * k, runs - 1);
            vec4 low[HEIGHT], high[HEIGHT];
            UNROLLED (r, HEIGHT) load_weights(rows[r], run, low[r], high[r]);
            UNROLLED (i, BATCH) {
                vec4 x = load_vec4(inputs[i], 2 * run), y = load_vec4(inputs[i], 2 * run + 1);
                UNROLLED (r, HEIGHT) {
                    float sum = add_products(high[r], y, add_products(low[r], x, sums[i][r]));
                    sums[i][r] = k == 0 || first + 32 * k < runs ? sum : sums[i][r];
                }
            }
        }
    }

    UNROLLED (i, BATCH)
        UNROLLED (r, HEIGHT) partial[((i * PLAIN_TEAMS + team) * HEIGHT + r) * PITCH + lane] = sums[i][r];
    barrier();
    uint i = THREAD / (PLAIN_TEAMS * HEIGHT), row = first_row + THREAD % (PLAIN_TEAMS * HEIGHT);
    if (i >= job.count || row >= height) return;
    precise float sum = args.bias != 0 ? load_float(args.bias, row) : 0;
    for (uint k = 0; k < 32; k++) sum += partial[THREAD * PITCH + k];
    if (args.scatter != 0) row = load_uint(args.scatter, row);
    if (row < args.stride) store_float(row_at(args.results, slot_of(job, i), args.stride), row, sum);
}
