// A coded product with few inputs. A workgroup decodes one strip of tiles into its registers, with every load
// in flight at once, and runs the job's inputs past it.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "product.glsl"
#include "trellis.glsl"

layout(constant_id = 2) const uint PIECES = 4; // for each thread; together they cover a strip

shared int sums[FEW_INPUTS * 16];

uint column_of(uint k) {
    return (k * THREADS + THREAD) / 8;
}

void main() {
    product_job job = own_job(FEW_INPUTS);
    if (job.count == 0) return;
    block b = own_block(job.expert, 16);
    uint last_column = args.w.width / 16 - 1;

    piece pieces[PIECES];
    uvec4 x[PIECES];
    UNROLLED(k, PIECES) pieces[k] = load_piece(b, b.first / 16, min(column_of(k), last_column));
    address inputs = input_at(args.w, args.inputs, slot_of(job, 0), b.member);
    UNROLLED(k, PIECES) x[k] = load_uvec4(inputs, min(column_of(k), last_column));
    uint slot = slot_of(job, THREAD / 16);
    float scale = result_scale(b, slot);
    load_book();
    STRIDED(i, 16 * job.count) sums[i] = 0;
    barrier();

    uvec4 upper[PIECES], lower[PIECES];
    UNROLLED(k, PIECES) decode(pieces[k], upper[k], lower[k]);
    for (uint i = 0; i < job.count; i++) {
        ivec2 sum = ivec2(0);
        UNROLLED(k, PIECES) {
            int gamma = column_of(k) > last_column ? 0 : EXPERT ? int(pieces[k].last) : 1;
            sum += gamma * ivec2(dot_row(upper[k], x[k], 0), dot_row(lower[k], x[k], 0));
        }
        if (i + 1 < job.count) {
            inputs = input_at(args.w, args.inputs, slot_of(job, i + 1), b.member);
            UNROLLED(k, PIECES) x[k] = load_uvec4(inputs, min(column_of(k), last_column));
        }
        atomicAdd(sums[16 * i + THREAD % 8 * 2], sum.x);
        atomicAdd(sums[16 * i + THREAD % 8 * 2 + 1], sum.y);
    }
    barrier();

    STRIDED(i, 16 * job.count) {
        if (i != THREAD) {
            slot = slot_of(job, i / 16);
            scale = result_scale(b, slot);
        }
        precise float result = float(sums[i]) * scale;
        store_float(results_at(b, slot), i % 16, result);
    }
}
