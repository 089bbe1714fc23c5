// What the attention shaders share. In a page of the KV cache, each layer has, for each KV head and in FP16:
//
//     | keys [head_dim / 8][PAGE_KEYS][8] | values [PAGE_KEYS][head_dim] |
//
// so that loads coalesce both when a thread has one key, and when it has four dimensions of the values. For
// cooperative matrices, which load fastest along the dimension that they sum over, it is:
//
//     | keys [head_dim / 16][PAGE_KEYS][16] | values [PAGE_KEYS / 16][head_dim][16] |

ACCESSORS(uint64_t, 8)
ACCESSORS(attention_row, 8)
ARGUMENTS(attention_args);

// The keys of the page that holds `position`.
gpu_ptr keys_at(attention_row row, uint position, uint kv_head) {
    return load_uint64_t(row.block_table, position / PAGE_KEYS) + args.page_offset +
           kv_head * 4 * PAGE_KEYS * args.head_dim;
}

gpu_ptr values_of(gpu_ptr keys) {
    return keys + 2 * PAGE_KEYS * args.head_dim;
}

gpu_ptr out_at(uint row, uint head) {
    return row_at(args.mixer_out, row * args.heads + head, args.head_dim);
}

gpu_ptr partial_at(attention_row row, uint split, uint head) {
    return row_at(args.partials, (row.first_partial + split) * args.heads + head, args.head_dim + 4);
}

// A head's query before its norm and RoPE. Its gate follows, if it has one.
gpu_ptr projected_query(uint row, uint head) {
    return row_at(args.qkv, row, args.qkv_stride) + 4 * head * args.head_dim * (1 + args.gated);
}

// A row sees the keys from first_key up to, but not including, end_key.
uint first_key(attention_row row) {
    return args.window != 0 && row.position >= args.window ? row.position - args.window + 1 : 0;
}

uint end_key(attention_row row) {
    uint end = args.bidirectional != 0 ? row.span_end : row.position + 1;
    return args.window != 0 ? min(end, row.position + args.window) : end;
}

// ---- Merging splits ----
//
// A query's splits are merged one after another. These functions give the same bits in the workgroup that
// computed them all, and in attention_merge.

const float MASKED = -1e30; // the score of a key that a query does not see

// What brings a sum that is relative to the score `from` to the higher one `to`.
float rescale(float from, float to) {
    precise float difference = from - to;
    return from == to ? 1 : exp(difference);
}

// Raises max_score to cover another split, and returns the factors of the earlier sums and of the split's.
vec2 merge_factors(inout float max_score, float split_max) {
    bool higher = split_max > max_score;
    float factor = rescale(higher ? max_score : split_max, higher ? split_max : max_score);
    max_score = higher ? split_max : max_score;
    return higher ? vec2(factor, 1) : vec2(1, factor);
}

float merged(float sum, float split_sum, vec2 factors) {
    precise float result = fma(split_sum, factors.y, sum * factors.x);
    return result;
}

float load_gate(uint row, uint head, uint dimension) {
    return args.gated != 0 ? load_float(projected_query(row, head), args.head_dim + dimension) : 0;
}

float attention_result(float sum, float total, float gate) {
    precise float result = sum / total * (args.gated != 0 ? sigmoid(gate) : 1);
    return result;
}
