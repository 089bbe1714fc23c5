// What the two halves of sampling share.
ACCESSORS(sample_request, 8)
ARGUMENTS(sample_args);

// In temperatures, and negative.
float scaled_gap(float logit, float best, float temperature) {
    return logit == best ? 0 : (logit - best) / temperature;
}

float gumbel(uint64_t draw, uint token) {
    uint64_t x = draw + uint64_t(token + 1) * 0x9E3779B97F4A7C15ul;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ul;
    x = (x ^ x >> 27) * 0x94D049BB133111EBul;
    precise float u = (float(uint((x ^ x >> 31) >> 41)) + 0.5) / 8388608.0;
    // Winners have u near 1, where a GPU's logarithm is coarse; there, -log u = 2 atanh z.
    precise float z = (1 - u) / (1 + u), series = 0;
    UNROLLED (i, 8) series = series * (z * z) + 2.0 / float(15 - 2 * i);
    return -log(u > 0.5 ? z * series : -log(u));
}
