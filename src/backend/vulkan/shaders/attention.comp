// A tile's queries against the keys, with an online softmax a page at a time, as in FlashAttention.
//
// A team of 64 threads takes four queries, as the components of its vectors. A thread has one key while
// scoring, and then four dimensions of the values. No sum depends on which queries go together.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "attention.glsl"

#define GQA_GROUP (args.heads / args.kv_heads)
#include "attention_tile.glsl"

layout(constant_id = 1) const uint HEAD_DIM = 256;
layout(constant_id = 2) const uint QUERY_QUADS = 1;      // teams * HEAD_DIM
layout(constant_id = 3) const uint KEYS_IN_FLIGHT = 1;   // loads issued together; divides HEAD_DIM / 8
layout(constant_id = 4) const uint VALUES_IN_FLIGHT = 1; // loads issued together; divides PAGE_KEYS

const uint MAX_TEAMS = 4;

shared vec4 queries[QUERY_QUADS];
shared vec4 weights[MAX_TEAMS][PAGE_KEYS], partial_max[MAX_TEAMS][8];

uint lane, team;

// The team's four queries against this thread's key.
vec4 score(gpu_ptr keys) {
    precise vec4 sum = vec4(0);
    for (uint first = 0; first < HEAD_DIM / 8; first += KEYS_IN_FLIGHT) {
        uvec4 bits[KEYS_IN_FLIGHT];
        UNROLLED (k, KEYS_IN_FLIGHT) bits[k] = load_uvec4(keys, (first + k) * PAGE_KEYS + lane);
        UNROLLED (k, KEYS_IN_FLIGHT)
            UNROLLED (i, 4) {
                vec2 pair = unpackHalf2x16(bits[k][i]);
                uint at = team * HEAD_DIM + 8 * (first + k) + 2 * i;
                sum = fma(queries[at + 1], pair.yyyy, fma(queries[at], pair.xxxx, sum));
            }
    }
    return sum;
}

// The maximum over the team's threads.
vec4 team_max(vec4 scores) {
    barrier();
    weights[team][lane] = scores;
    barrier();
    if (lane < 8) {
        for (uint i = 8; i < PAGE_KEYS; i += 8) scores = max(scores, weights[team][lane + i]);
        partial_max[team][lane] = scores;
    }
    barrier();
    for (uint i = 0; i < 8; i++) scores = max(scores, partial_max[team][i]);
    return scores;
}

void main() {
    lane = THREAD % PAGE_KEYS;
    team = THREAD / PAGE_KEYS;
    if (!begin_tile(THREADS / PAGE_KEYS * TEAM_QUERIES)) return;
    tile_query own[TEAM_QUERIES];
    uvec4 firsts, ends;
    UNROLLED (q, TEAM_QUERIES) {
        own[q] = query_at(team * TEAM_QUERIES + q);
        firsts[q] = first_key(own[q].row);
        ends[q] = end_key(own[q].row);
    }
    UNROLLED (k, (HEAD_DIM + PAGE_KEYS - 1) / PAGE_KEYS) {
        uint i = min(k * PAGE_KEYS + lane, HEAD_DIM - 1);
        vec4 x;
        UNROLLED (q, TEAM_QUERIES) x[q] = load_float(out_at(own[q].index, own[q].head), i);
        if (i == k * PAGE_KEYS + lane) queries[team * HEAD_DIM + i] = x;
    }
    barrier();

    uint quad = min(lane, HEAD_DIM / 4 - 1);
    precise vec4 max_score = vec4(MASKED), total = vec4(0), sums[TEAM_QUERIES];
    vec4 merged_max = vec4(MASKED), merged_total = vec4(0), merged_sums[TEAM_QUERIES];
    UNROLLED (q, TEAM_QUERIES) merged_sums[q] = sums[q] = vec4(0);
    for (uint page = start; page < end; page += PAGE_KEYS) {
        gpu_ptr keys = keys_at(top, page, kv_head);
        bvec4 visible = lessThan(page + lane - firsts, ends - firsts); // firsts <= key < ends
        vec4 scores = mix(vec4(MASKED), score(keys), visible), new_max = max(max_score, team_max(scores));
        vec4 factor;
        UNROLLED (q, TEAM_QUERIES) factor[q] = rescale(max_score[q], new_max[q]);
        max_score = new_max;
        weights[team][lane] = mix(vec4(0), exp(scores - max_score), visible);
        barrier();

        total *= factor;
        UNROLLED (q, TEAM_QUERIES) sums[q] *= factor[q];
        uint count = min(PAGE_KEYS, end - page); // later values may be stale NaNs, and are never read
        for (uint first = 0; first < count; first += VALUES_IN_FLIGHT) {
            uvec2 bits[VALUES_IN_FLIGHT];
            UNROLLED (k, VALUES_IN_FLIGHT)
                bits[k] = load_uvec2(values_of(keys), min(first + k, count - 1) * (HEAD_DIM / 4) + quad);
            UNROLLED (k, VALUES_IN_FLIGHT) {
                vec4 weight = weights[team][first + k], value = unpack_halves(bits[k]);
                total += weight;
                UNROLLED (q, TEAM_QUERIES) sums[q] = fma(value, vec4(weight[q]), sums[q]);
            }
        }

        if (!ends_split(page)) continue;
        UNROLLED (q, TEAM_QUERIES) {
            vec2 factors = merge_factors(merged_max[q], max_score[q]);
            merged_total[q] = merged(merged_total[q], total[q], factors);
            UNROLLED (i, 4) merged_sums[q][i] = merged(merged_sums[q][i], sums[q][i], factors);
            sums[q] = vec4(0);
        }
        max_score = vec4(MASKED);
        total = vec4(0);
    }

    UNROLLED (q, TEAM_QUERIES)
        if (own[q].exists && lane == quad)
            store_quad(own[q], quad, merged_sums[q], merged_max[q], merged_total[q]);
}
