// Merges a query's splits, and applies the output gate. The grid is (run of dimensions, head, row). A thread
// has one split while the workgroup works out their factors, and then one dimension.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "attention.glsl"

layout(constant_id = 1) const uint BATCH = 1; // of splits; at most MERGE_THREADS

shared float split_max[MERGE_THREADS];
shared vec4 splits[MERGE_THREADS]; // (merge_factors, the sum of its weights, the max score so far)

void main() {
    uint head = gl_WorkGroupID.y, index = args.first_row + gl_WorkGroupID.z;
    uint dimension = min(gl_GlobalInvocationID.x, args.head_dim - 1);
    attention_row row = load_attention_row(args.rows, index);
    float gate = load_gate(index, head, dimension), max_score = MASKED, sum = 0, total = 0;
    uint last = split_of(end_key(row) - 1), stride = args.heads * (args.head_dim + 4);
    ROLLED (uint first = split_of(first_key(row)); first <= last; first += BATCH) {
        uint count = min(BATCH, last + 1 - first);
        vec2 own = uintBitsToFloat(
            load_uvec2(partial_at(row, first + min(THREAD, count - 1), head), args.head_dim / 2));
        float sums[BATCH];
        UNROLLED (k, BATCH)
            sums[k] = load_float(partial_at(row, first, head), min(k, count - 1) * stride + dimension);
        split_max[THREAD] = own.x;
        barrier();
        for (uint i = 0; i < min(THREAD, count); i++)
            max_score = split_max[i] > max_score ? split_max[i] : max_score;
        vec2 factors = merge_factors(max_score, own.x);
        splits[THREAD] = THREAD < count ? vec4(factors, own.y, max_score) : vec4(1, 0, 0, max_score);
        barrier();
        UNROLLED (k, BATCH) {
            sum = merged(sum, k < count ? sums[k] : 0, splits[k].xy);
            total = merged(total, splits[k].z, splits[k].xy);
        }
        max_score = splits[count - 1].w;
    }
    if (dimension == gl_GlobalInvocationID.x)
        store_float(out_at(index, head), dimension, attention_result(sum, total, gate));
}
