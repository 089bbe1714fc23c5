// A tile's queries against one split of the keys. A workgroup is (split, tile, heads that share keys). A team
// of 64 threads takes four queries, as the components of its vectors: a thread has one key while scoring, and
// then four dimensions of the values. No sum depends on which queries go together.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "attention.glsl"

ACCESSORS(attention_tile, 4)

layout(constant_id = 1) const uint DIM = 256;
layout(constant_id = 2) const uint ROOM = 1;         // DIM for each team
layout(constant_id = 3) const uint KEYS_AHEAD = 1;   // loads in flight together: a divisor of DIM / 8 ...
layout(constant_id = 4) const uint VALUES_AHEAD = 1; // ... and one of PAGE_KEYS

const uint MAX_TEAMS = 4;
const float NO_SCORE = -1e30;

shared vec4 queries[ROOM];
shared vec4 weights[MAX_TEAMS][PAGE_KEYS], eighths[MAX_TEAMS][8];

uint lane, team;

vec4 score(address keys) {
    precise vec4 sum = vec4(0);
    for (uint first = 0; first < DIM / 8; first += KEYS_AHEAD) {
        uvec4 bits[KEYS_AHEAD];
        UNROLLED (k, KEYS_AHEAD) bits[k] = load_uvec4(keys, (first + k) * PAGE_KEYS + lane);
        UNROLLED (k, KEYS_AHEAD)
            UNROLLED (i, 4) {
                vec2 pair = unpackHalf2x16(bits[k][i]);
                uint at = team * DIM + 8 * (first + k) + 2 * i;
                sum = fma(queries[at + 1], pair.yyyy, fma(queries[at], pair.xxxx, sum));
            }
    }
    return sum;
}

// Of the same tile.
attention_row later_row(attention_row row, uint by) {
    row.position += by;
    row.partial += by * (split_of(row.end - 1) + 1);
    return row;
}

vec4 team_best(vec4 scores) {
    barrier();
    weights[team][lane] = scores;
    barrier();
    if (lane < 8) {
        for (uint i = 8; i < PAGE_KEYS; i += 8) scores = max(scores, weights[team][lane + i]);
        eighths[team][lane] = scores;
    }
    barrier();
    for (uint i = 0; i < 8; i++) scores = max(scores, eighths[team][i]);
    return scores;
}

void main() {
    lane = THREAD % PAGE_KEYS;
    team = THREAD / PAGE_KEYS;
    attention_tile tile = load_attention_tile(args.tiles, gl_WorkGroupID.y);
    attention_row top = load_attention_row(args.rows, tile.first);
    attention_row bottom = later_row(top, tile.rows - 1);
    uint split = gl_WorkGroupID.x;
    uint start = max(split_start(split), first_key(top) / PAGE_KEYS * PAGE_KEYS);
    uint end = min(split_start(split + 1), end_key(bottom));
    if (start >= end) return;

    uint sharers = args.heads / args.kv_heads, together = min(sharers, THREADS / PAGE_KEYS * TEAM_QUERIES);
    uint parts = (sharers + together - 1) / together, kv_head = gl_WorkGroupID.z / parts;
    uvec4 query = team * TEAM_QUERIES + uvec4(0, 1, 2, 3);
    uvec4 sharer = gl_WorkGroupID.z % parts * together + query % together;
    uvec4 rows = tile.first + min(query / together, tile.rows - 1);
    uvec4 heads = kv_head * sharers + min(sharer, sharers - 1), firsts, ends;
    UNROLLED (q, TEAM_QUERIES) {
        attention_row row = later_row(top, rows[q] - tile.first);
        firsts[q] = first_key(row);
        ends[q] = end_key(row);
    }
    UNROLLED (k, (DIM + PAGE_KEYS - 1) / PAGE_KEYS) {
        uint i = min(k * PAGE_KEYS + lane, DIM - 1);
        vec4 x;
        UNROLLED (q, TEAM_QUERIES) x[q] = load_float(mixed_at(rows[q], heads[q]), i);
        if (i == k * PAGE_KEYS + lane) queries[team * DIM + i] = x;
    }
    barrier();

    uint quad = min(lane, DIM / 4 - 1);
    precise vec4 best = vec4(NO_SCORE), total = vec4(0), sums[TEAM_QUERIES];
    UNROLLED (q, TEAM_QUERIES) sums[q] = vec4(0);
    for (uint page = start; page < end; page += PAGE_KEYS) {
        address keys = keys_at(top, page, kv_head);
        bvec4 seen = lessThan(page + lane - firsts, ends - firsts);
        vec4 scores = mix(vec4(NO_SCORE), score(keys), seen), better = max(best, team_best(scores));
        vec4 fade = mix(exp(best - better), vec4(1), equal(best, better));
        best = better;
        weights[team][lane] = mix(vec4(0), exp(scores - best), seen);
        barrier();

        total *= fade;
        UNROLLED (q, TEAM_QUERIES) sums[q] *= fade[q];
        uint count = min(PAGE_KEYS, end - page); // later values may be stale, and are never read
        for (uint first = 0; first < count; first += VALUES_AHEAD) {
            uvec2 bits[VALUES_AHEAD];
            UNROLLED (k, VALUES_AHEAD)
                bits[k] = load_uvec2(values_of(keys), min(first + k, count - 1) * (DIM / 4) + quad);
            UNROLLED (k, VALUES_AHEAD) {
                vec4 weight = weights[team][first + k], value = unpack_halves(bits[k]);
                total += weight;
                UNROLLED (q, TEAM_QUERIES) sums[q] = fma(value, vec4(weight[q]), sums[q]);
            }
        }
    }

    UNROLLED (q, TEAM_QUERIES) {
        if (query[q] / together >= tile.rows || sharer[q] >= sharers || lane != quad) continue;
        address partial = partial_at(later_row(top, rows[q] - tile.first), split, heads[q]);
        store_vec4(partial, quad, sums[q]);
        if (lane == 0) store_vec4(partial, DIM / 4, vec4(best[q], total[q], 0, 0));
    }
}
