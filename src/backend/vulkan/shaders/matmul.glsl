// What the matmuls share: which rows a workgroup takes. Their grid is (block of outputs, row group).

ACCESSORS(row_group, 4)
ARGUMENTS(matmul_args);

row_group own_group(uint size) {
    if (HAS(GROUPS)) return load_row_group(args.groups, gl_WorkGroupID.y);
    uint first = gl_WorkGroupID.y * size;
    return row_group(0, first, min(size, args.rows - first));
}

// The group's i-th row. Past its end the last row repeats, so that loads need no guard.
uint row_of(row_group group, uint i) {
    uint index = group.first + min(i, group.count - 1);
    return HAS(SORTED_ROWS) ? load_uint(args.sorted_rows, index) : index;
}

// A trellis part's scale, and that of its input row.
vec2 load_scales(gpu_ptr data, uint part, uint row) {
    return vec2(load_float(data, 0), load_float(input_at(MATRIX, args.inputs, row, part), MATRIX.in_dim / 4));
}
