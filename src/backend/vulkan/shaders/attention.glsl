// What the three shaders of attention share.

ACCESSORS(uint64_t, 8)
ACCESSORS(attention_row, 8)
ARGUMENTS(attention_args);

address keys_at(attention_row row, uint position, uint kv_head) {
    return load_uint64_t(row.pages, position / PAGE_KEYS) + args.page_offset +
           kv_head * 4 * PAGE_KEYS * args.dim;
}

address values_of(address keys) {
    return keys + 2 * PAGE_KEYS * args.dim;
}

address mixed_at(uint row, uint head) {
    return row_at(args.mixed, row * args.heads + head, args.dim);
}

address partial_at(attention_row row, uint split, uint head) {
    return row_at(args.partials, (row.partial + split) * args.heads + head, args.dim + 4);
}

// A head's query as it was projected. Its gate follows, if it has one.
address projected_query(uint row, uint head) {
    return row_at(args.projected, row, args.stride) + 4 * head * args.dim * (1 + args.gated);
}

// A row sees the keys from first_key up to end_key.
uint first_key(attention_row row) {
    return args.window != 0 && row.position >= args.window ? row.position - args.window + 1 : 0;
}

uint end_key(attention_row row) {
    uint end = args.bidirectional != 0 ? row.end : row.position + 1;
    return args.window != 0 ? min(end, row.position + args.window) : end;
}
