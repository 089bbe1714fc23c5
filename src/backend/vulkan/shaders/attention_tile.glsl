// Which queries and keys a workgroup of attention takes. The grid is (split, tile, KV head and slice of its
// GQA group). Without HAS_PARTIALS, it has one split, which stands for them all.
//
// A tile is [rows][heads] queries. A GQA group that is larger than a tile is cut into slices. The shader
// defines its size, GQA_GROUP.

ACCESSORS(attention_tile, 4)

attention_tile tile;
attention_row top; // its first row
uint tile_heads, kv_head, slice;
uint start, end; // of the keys; `start` begins a page

struct tile_query {
    bool exists; // those past the tile's last repeat it, and are not stored
    uint index;  // of its row
    uint head;
    attention_row row;
};

// A later row of the tile, without loading it.
attention_row later_row(uint by) {
    attention_row row = top;
    row.position += by;
    row.first_partial += by * (split_of(row.span_end - 1) + 1);
    return row;
}

// False if the tile sees no key of the split.
bool begin_tile(uint queries) {
    tile = load_attention_tile(args.tiles, gl_WorkGroupID.y);
    top = load_attention_row(args.rows, tile.first);
    uint slices = (GQA_GROUP + queries - 1) / queries;
    tile_heads = min(GQA_GROUP, queries);
    kv_head = gl_WorkGroupID.z / slices;
    slice = gl_WorkGroupID.z % slices;
    start = max(split_start(gl_WorkGroupID.x), first_key(top) / PAGE_KEYS * PAGE_KEYS);
    end = min(HAS(PARTIALS) ? split_start(gl_WorkGroupID.x + 1) : ~0u, end_key(later_row(tile.rows - 1)));
    return start < end;
}

tile_query query_at(uint i) {
    uint in_group = slice * tile_heads + i % tile_heads;
    uint row = min(i / tile_heads, tile.rows - 1);
    return tile_query(i / tile_heads < tile.rows && in_group < GQA_GROUP, tile.first + row,
                      kv_head * GQA_GROUP + min(in_group, GQA_GROUP - 1), later_row(row));
}

bool ends_split(uint page) {
    return page + PAGE_KEYS >= end || split_of(page + PAGE_KEYS) != split_of(page);
}

// Four dimensions of a query's partial or, if there are no splits, of its result.
void store_quad(tile_query query, uint quad, vec4 sum, float max_score, float total) {
    if (HAS(PARTIALS)) {
        gpu_ptr partial = partial_at(query.row, gl_WorkGroupID.x, query.head);
        store_vec4(partial, quad, sum);
        if (quad == 0) store_vec4(partial, args.head_dim / 4, vec4(max_score, total, 0, 0));
        return;
    }
    UNROLLED (i, 4)
        sum[i] = attention_result(sum[i], total, load_gate(query.index, query.head, 4 * quad + i));
    store_vec4(out_at(query.index, query.head), quad, sum);
}
