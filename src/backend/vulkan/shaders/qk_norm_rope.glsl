// Applies RMSNorm and RoPE to queries and keys, and writes keys and values to the KV cache. The grid is (KV
// heads and then query heads, row). Each of a workgroup's 64 threads has four dimensions.
//
// The shader defines store_key_value, for its layout of a page.

shared float head[4 * 64];

const uvec2 HALF_NANS = uvec2(0x7E007E00);

// Magnitudes are compared as integers, so that a NaN does not fit.
bool fits_half(vec4 x) {
    return all(lessThanEqual(floatBitsToUint(x) & 0x7FFFFFFFu, uvec4(floatBitsToUint(65504.0))));
}

void main() {
    uint index = gl_WorkGroupID.y, quad = min(THREAD, args.head_dim / 4 - 1), pairs = args.rotary_dim / 2;
    bool is_key = gl_WorkGroupID.x < args.kv_heads;
    uint h = is_key ? gl_WorkGroupID.x : gl_WorkGroupID.x - args.kv_heads;
    gpu_ptr projected = row_at(args.qkv, index, args.qkv_stride) + 4 * h * args.head_dim;
    gpu_ptr norm = is_key ? args.k_norm : args.q_norm,
            cos_sin = row_at(args.rope_cos_sin, index, args.rotary_dim);

    vec4 x = load_vec4(is_key ? projected + 4 * args.k_start : projected_query(index, h), quad);
    if (norm != 0) {
        vec4 weight = load_vec4(norm, quad);
        head[THREAD] = dot(x, x);
        barrier();
        precise float squares = 0;
        for (uint i = 0; i < args.head_dim / 4; i++) squares += head[i];
        x = x * inversesqrt(squares / float(args.head_dim) + args.epsilon) * weight;
        barrier();
    }

    // Dimension i pairs with i + rotary_dim / 2, as in GPT-NeoX.
    UNROLLED (k, 4) head[4 * THREAD + k] = x[k];
    barrier();
    if (THREAD != quad) return;
    UNROLLED (k, 4) {
        uint i = 4 * quad + k, pair = i < pairs ? i : i - pairs;
        if (pair >= pairs) continue;
        float other = i < pairs ? -head[i + pairs] : head[pair];
        x[k] = x[k] * load_float(cos_sin, pair) + other * load_float(cos_sin, pairs + pair);
    }

    if (!is_key) {
        store_vec4(out_at(index, h), quad, x * (inversesqrt(float(args.head_dim)) * args.query_gain));
        return;
    }
    attention_row row = load_attention_row(args.rows, index);
    gpu_ptr keys = keys_at(row, row.position, h);
    vec4 value = load_vec4(projected + 4 * args.v_start, quad);
    // An overflow makes the key NaN, and so the logits of every row that attends to it. The value stays
    // finite, since earlier rows of a tile multiply it by zero.
    bool fits = fits_half(x) && fits_half(value);
    store_key_value(keys, row.position % PAGE_KEYS, quad, fits ? pack_halves(x) : HALF_NANS,
                    fits ? pack_halves(value) : uvec2(0));
}
