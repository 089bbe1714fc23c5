// Chooses a row's experts, and makes their inputs. A workgroup is (member, which of the chosen, row); each
// ranks the scores for itself. Every slot becomes a job of its own, unless group.comp follows.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"

ACCESSORS(expert_route, 4)
ACCESSORS(product_job, 4)
ARGUMENTS(route_args);

const uint MAX_EXPERTS = 512, MAX_CHOSEN = 16;

shared float scores[MAX_EXPERTS];
shared uint candidates[MAX_EXPERTS], candidate_count;
shared uint class_best[MAX_CHOSEN], ranking[MAX_CHOSEN];

// The best of `chosen` classes of experts are that many, so the worst of them is a floor that few reach.
void rank_experts(address row_scores) {
    if (THREAD < MAX_CHOSEN) class_best[THREAD] = 0;
    if (THREAD == 0) candidate_count = 0;
    barrier();
    STRIDED (e, args.experts) {
        scores[e] = load_float(row_scores, e);
        atomicMax(class_best[e % args.chosen], ordered_bits(scores[e]));
    }
    barrier();
    uint least = ~0u;
    for (uint i = 0; i < args.chosen; i++) least = min(least, class_best[i]);
    STRIDED (e, args.experts)
        if (ordered_bits(scores[e]) >= least) candidates[atomicAdd(candidate_count, 1)] = e;
    barrier();
    STRIDED (i, candidate_count) {
        uint e = candidates[i], own = ordered_bits(scores[e]), rank = 0;
        for (uint j = 0; j < candidate_count; j++) {
            uint other = ordered_bits(scores[candidates[j]]);
            rank += uint(other > own || (other == own && candidates[j] < e));
        }
        if (rank < args.chosen) ranking[rank] = e;
    }
    barrier();
}

void main() {
    uint member = gl_WorkGroupID.x, source = gl_WorkGroupID.z, slot = source * args.chosen + gl_WorkGroupID.y;
    UNROLLED (k, HELD) row[k] = load_quad(row_at(args.normed, source, args.hidden), k, args.hidden);
    rank_experts(row_at(args.scores, source, args.score_stride));
    uint expert = ranking[gl_WorkGroupID.y];
    expect_input(MATRIX, expert, member);

    if (member == 0 && THREAD == 0) {
        precise float best = scores[ranking[0]], total = 0;
        for (uint i = 0; i < args.chosen; i++) total += exp(scores[ranking[i]] - best);
        store_expert_route(args.routes, slot, expert_route(expert, exp(scores[expert] - best) / total));
        store_product_job(args.jobs, slot, product_job(expert, slot, 1));
    }
    give_input(MATRIX, args.inputs, slot, member);
}
