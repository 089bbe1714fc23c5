// qk_norm_rope.glsl, for the pages that attention.comp reads.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "attention.glsl"

void store_key_value(gpu_ptr keys, uint index, uint quad, uvec2 key, uvec2 value) {
    store_uvec2(keys, (quad / 2 * PAGE_KEYS + index) * 2 + quad % 2, key);
    store_uvec2(values_of(keys), index * args.head_dim / 4 + quad, value);
}

#include "qk_norm_rope.glsl"
