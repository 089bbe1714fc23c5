// attention.comp on cooperative matrices of FP16. Its bits differ from that shader's, so it serves decoding
// too. For each page:
//
//     scores = queries x keys     a subgroup has N of the keys, and half of their dimensions
//     weights = softmax(scores)   eight neighbouring threads share a query
//     sums += weights x values    a subgroup has some of the dimensions
#version 450
#extension GL_GOOGLE_include_directive : require
#include "matrices.glsl"

#include "../attention.glsl"

layout(constant_id = 4) const uint HEAD_DIM = 256;
layout(constant_id = 5) const uint QUERIES = 32; // in a tile
layout(constant_id = 6) const uint GQA_GROUP = 1;

#include "../attention_tile.glsl"

const uint LANES = 8;                           // of a query
const uint HALVES = HEAD_DIM % 32 == 0 ? 2 : 1; // of a key's dimensions, which each have a subgroup
const uint QUERY_MATRICES = QUERIES / M, KEY_MATRICES = PAGE_KEYS / N, KEY_STEPS = HEAD_DIM / K / HALVES;
const uint OWN_COLUMNS = (HEAD_DIM / N + SUBGROUPS - 1) / SUBGROUPS; // of matrices of values

// cooperative.c adds up the workgroup memory. Pitches count items of their arrays, and their padding avoids
// bank conflicts. In the end `queries` holds STORED_QUERIES of sums at a time.
const uint QUERY_PITCH = HEAD_DIM / 4 + 2, SCORE_PITCH = PAGE_KEYS / 4 + 1, WEIGHT_PITCH = PAGE_KEYS / 8 + 1;
const uint STORED_QUERIES = 16, SUM_PITCH = 2 * QUERY_PITCH;

shared uvec2 queries[STORED_QUERIES * SUM_PITCH];
shared vec4 scores[HALVES * QUERIES * SCORE_PITCH];
shared uvec4 weights[QUERIES * WEIGHT_PITCH];
shared float factors[3 * QUERIES]; // each query's, for the split's sums; and both of merge_factors
shared vec2 totals[QUERIES];       // (max score, sum of weights)

SUMS(float) sums[QUERY_MATRICES][OWN_COLUMNS], merged_sums[QUERY_MATRICES][OWN_COLUMNS];

// Keys and values wait in registers as they lie in the page. A matrix of them is N runs of K numbers, and a
// thread has PIECES of eight. NVIDIA's driver would load a matrix from the page two bytes at a time, so they
// pass through `staged`.
const uint PIECES = N * K / 8 / SUBGROUP, STAGED_PITCH = K / 8 | 1;

shared uvec4 staged[SUBGROUPS * N * STAGED_PITCH];

uvec4 keys[KEY_STEPS][PIECES], values[PAGE_KEYS / K][OWN_COLUMNS][PIECES];

// As (run, piece of the run).
uvec2 own_piece(uint p) {
    uint i = p * SUBGROUP + gl_SubgroupInvocationID;
    return uvec2(i % N, i / N);
}

// Of the s-th matrix along the dimension that is summed over, in an array of [][runs][16].
uvec4 load_piece(gpu_ptr at, uint runs, uint s, uint p) {
    return load_uvec4(at + 32 * own_piece(p).x + 16 * own_piece(p).y, s * K / 16 * runs * 2 + s * K / 8 % 2);
}

void stage(uint p, uvec4 piece) {
    staged[(gl_SubgroupID * N + own_piece(p).x) * STAGED_PITCH + own_piece(p).y] = piece;
}

RIGHT(float16_t) staged_matrix() {
    RIGHT(float16_t) matrix;
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
    coopMatLoad(matrix, staged, gl_SubgroupID * N * STAGED_PITCH, STAGED_PITCH, COLUMN_MAJOR);
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
    return matrix;
}

// Of this thread's query.
float unit; // of its FP16 numbers
uint first_visible, visible_count;
float max_score = MASKED, total = 0, merged_max = MASKED, merged_total = 0;

// A power of two brings the query's largest magnitude to 2^13 or a little more, so that it fits FP16.
void load_query(uint i, uint lane) {
    const uint OWN_QUADS = (HEAD_DIM / 4 + LANES - 1) / LANES;
    tile_query query = query_at(i);
    first_visible = first_key(query.row);
    visible_count = end_key(query.row) - first_visible;
    vec4 x[OWN_QUADS];
    uint exponent = 20;
    UNROLLED (k, OWN_QUADS) {
        x[k] = load_vec4(out_at(query.index, query.head), min(k * LANES + lane, HEAD_DIM / 4 - 1));
        UNROLLED (j, 4) exponent = max(exponent, floatBitsToUint(x[k][j]) >> 23 & 255);
    }
    UNROLLED (s, 3) exponent = max(exponent, subgroupShuffleXor(exponent, 1u << s));
    unit = uintBitsToFloat(exponent - 13 << 23);
    UNROLLED (k, OWN_QUADS)
        if (k * LANES + lane < HEAD_DIM / 4)
            queries[i * QUERY_PITCH + k * LANES + lane] =
                pack_halves(x[k] * uintBitsToFloat(267 - exponent << 23));
}

bool scores_keys() {
    return SUBGROUPS == HALVES * KEY_MATRICES || gl_SubgroupID < HALVES * KEY_MATRICES;
}

void load_keys(gpu_ptr at) {
    if (!scores_keys()) return;
    uint key = gl_SubgroupID % KEY_MATRICES * N, dimension = gl_SubgroupID / KEY_MATRICES * KEY_STEPS * K;
    at += 2 * (dimension * PAGE_KEYS + key * 16);
    UNROLLED (s, KEY_STEPS)
        UNROLLED (p, PIECES) keys[s][p] = load_piece(at, PAGE_KEYS, s, p);
}

// Idle subgroups come along, since lavapipe takes a subgroup's barrier for the workgroup's.
void score() {
    uint key = gl_SubgroupID % KEY_MATRICES * N, own_half = gl_SubgroupID / KEY_MATRICES;
    SUMS(float) products[QUERY_MATRICES];
    UNROLLED (q, QUERY_MATRICES) products[q] = SUMS(float)(0);
    UNROLLED (s, KEY_STEPS) {
        if (scores_keys())
            UNROLLED (p, PIECES) stage(p, keys[s][p]);
        RIGHT(float16_t) right = staged_matrix();
        if (!scores_keys()) continue;
        UNROLLED (q, QUERY_MATRICES) {
            LEFT(float16_t) left;
            coopMatLoad(left, queries, q * M * QUERY_PITCH + (own_half * KEY_STEPS + s) * (K / 4),
                        QUERY_PITCH, ROW_MAJOR);
            products[q] = coopMatMulAdd(left, right, products[q]);
        }
    }
    if (!scores_keys()) return;
    UNROLLED (q, QUERY_MATRICES)
        coopMatStore(products[q], scores, (own_half * QUERIES + q * M) * SCORE_PITCH + key / 4, SCORE_PITCH,
                     ROW_MAJOR);
}

// The first dimension of this subgroup's c-th column. Past the head's end, the last repeats.
uint own_dimension(uint c) {
    return min((c * SUBGROUPS + gl_SubgroupID) * N, HEAD_DIM - N);
}

void load_values(gpu_ptr at) {
    UNROLLED (s, PAGE_KEYS / K)
        UNROLLED (c, OWN_COLUMNS)
            UNROLLED (p, PIECES) values[s][c][p] = load_piece(at + 32 * own_dimension(c), HEAD_DIM, s, p);
}

// The values past a sequence's end have no weight, but may be NaNs.
void clear_values(uint written) {
    UNROLLED (s, PAGE_KEYS / K)
        UNROLLED (p, PIECES) {
            uvec4 key = s * K + 8 * own_piece(p).y + uvec4(0, 2, 4, 6);
            uvec4 mask = uvec4(lessThan(key, uvec4(written))) * 0xFFFFu +
                         uvec4(lessThan(key + 1, uvec4(written))) * 0xFFFF0000u;
            UNROLLED (c, OWN_COLUMNS) values[s][c][p] &= mask;
        }
}

void softmax(uint page, uint i, uint lane) {
    precise vec4 x[2];
    bvec4 visible[2];
    float new_max = max_score;
    UNROLLED (k, 2) {
        visible[k] =
            lessThan(page + 8 * lane + 4 * k + uvec4(0, 1, 2, 3) - first_visible, uvec4(visible_count));
        x[k] = scores[i * SCORE_PITCH + 2 * lane + k];
        if (HALVES == 2) x[k] += scores[(QUERIES + i) * SCORE_PITCH + 2 * lane + k];
        x[k] = mix(vec4(MASKED), x[k] * unit, visible[k]);
        new_max = max(new_max, max(max(x[k].x, x[k].y), max(x[k].z, x[k].w)));
    }
    UNROLLED (s, 3) new_max = max(new_max, subgroupShuffleXor(new_max, 1u << s));

    uvec2 halves[2];
    UNROLLED (k, 2) halves[k] = pack_halves(mix(vec4(0), exp(x[k] - new_max), visible[k]));
    weights[i * WEIGHT_PITCH + lane] = uvec4(halves[0], halves[1]);
    precise float sum = sum_of(unpack_halves(halves[0])) + sum_of(unpack_halves(halves[1]));
    UNROLLED (s, 3) sum += subgroupShuffleXor(sum, 1u << s);

    vec3 own_factors = vec3(rescale(max_score, new_max), 1, 0);
    max_score = new_max;
    total = merged(total, sum, vec2(own_factors.x, 1));
    if (ends_split(page)) {
        own_factors.yz = merge_factors(merged_max, max_score);
        merged_total = merged(merged_total, total, own_factors.yz);
        max_score = MASKED;
        total = 0;
    }
    if (lane < 3)
        factors[lane * QUERIES + i] = lane == 0 ? own_factors.x : lane == 1 ? own_factors.y : own_factors.z;
}

// Every column of the matrix has its rows' factors.
SUMS(float) load_factors(uint which, uint q) {
    SUMS(float) matrix;
    coopMatLoad(matrix, factors, which * QUERIES + q * M, 0, COLUMN_MAJOR);
    return matrix;
}

void add_values() {
    UNROLLED (q, QUERY_MATRICES) {
        SUMS(float) factor = load_factors(0, q);
        UNROLLED (c, OWN_COLUMNS)
            ELEMENTS (e, factor) sums[q][c][e] *= factor[e];
    }
    UNROLLED (s, PAGE_KEYS / K) {
        LEFT(float16_t) left[QUERY_MATRICES];
        UNROLLED (q, QUERY_MATRICES)
            coopMatLoad(left[q], weights, q * M * WEIGHT_PITCH + s * K / 8, WEIGHT_PITCH, ROW_MAJOR);
        UNROLLED (c, OWN_COLUMNS) {
            UNROLLED (p, PIECES) stage(p, values[s][c][p]);
            RIGHT(float16_t) right = staged_matrix();
            UNROLLED (q, QUERY_MATRICES) sums[q][c] = coopMatMulAdd(left[q], right, sums[q][c]);
        }
    }
}

void merge_split() {
    UNROLLED (q, QUERY_MATRICES) {
        SUMS(float) earlier = load_factors(1, q), later = load_factors(2, q);
        UNROLLED (c, OWN_COLUMNS) {
            ELEMENTS (e, earlier)
                merged_sums[q][c][e] =
                    merged(merged_sums[q][c][e], sums[q][c][e], vec2(earlier[e], later[e]));
            sums[q][c] = SUMS(float)(0);
        }
    }
}

void store_sums() {
    const uint TEAM = COOPERATIVE_THREADS / STORED_QUERIES;
    UNROLLED (turn, QUERIES / STORED_QUERIES) {
        if (turn > 0) barrier();
        UNROLLED (q, STORED_QUERIES / M)
            UNROLLED (c, OWN_COLUMNS)
                if ((c * SUBGROUPS + gl_SubgroupID) * N < HEAD_DIM)
                    coopMatStore(merged_sums[turn * STORED_QUERIES / M + q][c], queries,
                                 q * M * SUM_PITCH + own_dimension(c) / 2, SUM_PITCH, ROW_MAJOR);
        barrier();
        uint i = turn * STORED_QUERIES + THREAD / TEAM;
        tile_query query = query_at(i);
        ROLLED (uint quad = THREAD % TEAM; quad < HEAD_DIM / 4; quad += TEAM) {
            uint at = THREAD / TEAM * SUM_PITCH + 2 * quad;
            if (query.exists)
                store_quad(query, quad, uintBitsToFloat(uvec4(queries[at], queries[at + 1])), totals[i].x,
                           totals[i].y);
        }
    }
}

void main() {
    if (!begin_tile(QUERIES)) return;
    uint i = THREAD / LANES, lane = THREAD % LANES;
    gpu_ptr first_page = keys_at(top, start, kv_head),
            next_page = keys_at(top, min(start + PAGE_KEYS, end - 1), kv_head);
    load_keys(first_page);
    load_values(values_of(first_page));
    if (i < QUERIES) load_query(i, lane);
    UNROLLED (q, QUERY_MATRICES)
        UNROLLED (c, OWN_COLUMNS) merged_sums[q][c] = sums[q][c] = SUMS(float)(0);
    barrier();

    ROLLED (uint page = start; page < end; page += PAGE_KEYS) {
        bool more = page + PAGE_KEYS < end;
        gpu_ptr later_page = keys_at(top, min(page + 2 * PAGE_KEYS, end - 1), kv_head);
        score();
        if (more) load_keys(next_page);
        barrier();
        if (i < QUERIES) softmax(page, i, lane);
        barrier();
        if (page + PAGE_KEYS > top.span_end) clear_values(top.span_end - page);
        add_values();
        if (more) load_values(values_of(next_page));
        next_page = later_page;
        if (ends_split(page)) merge_split();
    }
    if (i < QUERIES && lane == 0) totals[i] = vec2(merged_max, merged_total);
    store_sums();
}
