// Reads a matrix of floats, the 5-bit head, or a draft's integers, in *runs* of eight columns. For batch
// invariance, every shader gives an output a team of 32 threads, which take the runs in turn, and adds their
// sums in order.

// In a row of W8 or W4, as repacked.h draws it.
float group_scale(fused_matrix w, gpu_ptr weights, uint run) {
    uint pair = load_uint(weights, w.in_dim / 32 * matrix_quantized_bits(w) + run / 16);
    return uintBitsToFloat(run / 8 % 2 == 0 ? pair << 16 : pair & 0xFFFF0000u);
}

void load_weights(fused_matrix w, gpu_ptr weights, uint run, out vec4 low, out vec4 high) {
    uint format = matrix_format_id(w);
    if (format == FORMAT_F32) {
        low = load_vec4(weights, 2 * run);
        high = load_vec4(weights, 2 * run + 1);
    } else if (format == FORMAT_F16) {
        uvec4 bits = load_uvec4(weights, run);
        low = unpack_halves(bits.xy);
        high = unpack_halves(bits.zw);
    } else if (format == FORMAT_BF16) {
        uvec4 bits = load_uvec4(weights, run);
        low = uintBitsToFloat(bits.xxyy << uvec4(16, 0, 16, 0) & 0xFFFF0000u);
        high = uintBitsToFloat(bits.zzww << uvec4(16, 0, 16, 0) & 0xFFFF0000u);
    } else if (format == FORMAT_W8) {
        uvec2 bits = load_uvec2(weights, run);
        float scale = group_scale(w, weights, run);
        low = (vec4(bits.xxxx >> uvec4(0, 8, 16, 24) & 255u) - 128) * scale;
        high = (vec4(bits.yyyy >> uvec4(0, 8, 16, 24) & 255u) - 128) * scale;
    } else if (format == FORMAT_W4) {
        uvec4 bits = uvec4(load_uint(weights, run));
        float scale = group_scale(w, weights, run);
        low = (vec4(bits >> uvec4(0, 4, 8, 12) & 15u) - 8) * scale;
        high = (vec4(bits >> uvec4(16, 20, 24, 28) & 15u) - 8) * scale;
    } else { // INT5, as repacked.h draws it
        uint bits = load_uint(weights, run), rest = load_uint(weights, w.in_dim / 8 + run / 2);
        uint top = bits >> 20 | rest >> run % 2 * 8 << 12;
        // A code in the mantissa of 2^23 is a float without a conversion. Less 2^23 + 16, it is the weight.
        const uvec4 shifts = uvec4(0, 5, 10, 15);
        float scale = unpackHalf2x16(rest).y;
        precise vec4 first = uintBitsToFloat(uvec4(bits) >> shifts & 31u | 0x4B000000u) - 8388624.0;
        precise vec4 second = uintBitsToFloat(uvec4(top) >> shifts & 31u | 0x4B000000u) - 8388624.0;
        low = first * scale;
        high = second * scale;
    }
}

float dot4(vec4 w, vec4 x, float sum) {
    precise float result = fma(w.w, x.w, fma(w.z, x.z, fma(w.y, x.y, fma(w.x, x.x, sum))));
    return result;
}
