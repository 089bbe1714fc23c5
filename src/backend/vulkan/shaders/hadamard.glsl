// The butterflies of the Walsh-Hadamard transform. A *quad* is four values, a vec4. For batch invariance
// every shader takes the strides from the longest to the shortest, however it spreads the quads over its
// threads.

// The output at quad i, from the inputs `low` and `high`, which are `stride` apart.
vec4 butterfly(vec4 low, vec4 high, uint i, uint stride) {
    precise vec4 x = fma(high, vec4((i & stride) == 0 ? 1 : -1), low);
    return x;
}

// The same, from the input at quad i and the other one.
vec4 own_butterfly(vec4 own, vec4 other, uint i, uint stride) {
    precise vec4 x = fma(own, vec4((i & stride) == 0 ? 1 : -1), other);
    return x;
}

// The last two strides.
vec4 quad_butterflies(vec4 quad) {
    precise vec4 x = fma(quad.zwzw, vec4(1, 1, -1, -1), quad.xyxy);
    x = fma(x.yyww, vec4(1, -1, 1, -1), x.xxzz);
    return x;
}

// In quads: the transform acts on each run of this many of a row's.
uint hadamard_block(uint dim) {
    return (dim & -dim) / 4;
}
