// qk_norm_rope.glsl, for the pages that cooperative matrices load.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "../common.glsl"

#include "../attention.glsl"

ACCESSORS(float16_t, 2)

void store_key_value(gpu_ptr keys, uint index, uint quad, uvec2 key, uvec2 value) {
    store_uvec2(keys, (quad / 4 * PAGE_KEYS + index) * 4 + quad % 4, key);
    UNROLLED (i, 4)
        store_float16_t(values_of(keys), (index / 16 * args.head_dim + 4 * quad + i) * 16 + index % 16,
                        unpackFloat2x16(value[i / 2])[i % 2]);
}

#include "../qk_norm_rope.glsl"
