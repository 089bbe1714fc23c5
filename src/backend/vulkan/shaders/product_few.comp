// A coded product with few inputs. A workgroup decodes one strip of tiles, and runs the job's inputs past it.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "product.glsl"
#include "trellis.glsl"

layout(constant_id = 1) const uint PIECES = 4;

#include "strip.glsl"

shared int sums[FEW_INPUTS * 16];

void load_values(block b, uint slot) {
    address inputs = input_at(MATRIX, args.inputs, slot, b.member);
    UNROLLED (k, PIECES) values[k] = load_uvec4(inputs, column_of(k));
}

void main() {
    product_job job = own_job(FEW_INPUTS);
    if (job.count == 0) return;
    block b = own_block(job.expert, 16);
    uint slot = slot_of(job, THREAD / 16);
    load_values(b, slot_of(job, 0));
    vec2 scales = load_scales(b, slot);
    load_strip(b);
    STRIDED (i, 16 * job.count) sums[i] = 0;
    barrier();

    decode_strip();
    for (uint i = 0; i < job.count; i++) {
        ivec2 part = multiply_strip();
        if (i + 1 < job.count) load_values(b, slot_of(job, i + 1));
        UNROLLED (r, 2) atomicAdd(sums[16 * i + THREAD % 8 * 2 + r], part[r]);
    }
    barrier();

    STRIDED (i, 16 * job.count) {
        if (i != THREAD) {
            slot = slot_of(job, i / 16);
            scales = load_scales(b, slot);
        }
        store_float(results_at(b, slot), i % 16, scaled(sums[i], scales));
    }
}
