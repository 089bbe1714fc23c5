// Chooses a token's top_k experts, and weights them by a softmax over those.

ACCESSORS(expert_route, 4)
ARGUMENTS(route_args);

layout(constant_id = 3) const uint EXPERTS = 1;
layout(constant_id = 4) const uint TOP_K = 1;

shared float logits[EXPERTS];
shared uint candidates[EXPERTS], candidate_count;
shared uint bucket_max[TOP_K], ranking[TOP_K];

// Fills ranking[0..top_k), with ties to the lower id. The experts are dealt into top_k buckets. At least
// top_k experts reach the lowest of the buckets' maxima, and seldom many more, so only those are compared.
void rank_experts(gpu_ptr token_logits) {
    if (THREAD < TOP_K) bucket_max[THREAD] = 0;
    if (THREAD == 0) candidate_count = 0;
    barrier();
    STRIDED (e, EXPERTS) {
        logits[e] = load_float(token_logits, e);
        atomicMax(bucket_max[e % TOP_K], ordered_bits(logits[e]));
    }
    barrier();
    uint threshold = ~0u;
    for (uint i = 0; i < TOP_K; i++) threshold = min(threshold, bucket_max[i]);
    STRIDED (e, EXPERTS)
        if (ordered_bits(logits[e]) >= threshold) candidates[atomicAdd(candidate_count, 1)] = e;
    barrier();
    STRIDED (i, candidate_count) {
        uint e = candidates[i], own = ordered_bits(logits[e]), rank = 0;
        ROLLED (uint j = 0; j < candidate_count; j++) {
            uint other = ordered_bits(logits[candidates[j]]);
            rank += uint(other > own || (other == own && candidates[j] < e));
        }
        if (rank < TOP_K) ranking[rank] = e;
    }
    barrier();
}

// Also loads the token's normed row into `values`.
void route(uint token) {
    UNROLLED (k, THREAD_QUADS) values[k] = load_quad(row_at(args.normed, token, args.hidden), k, args.hidden);
    rank_experts(row_at(args.router_logits, token, args.router_stride));
}

// Only the token's first workgroup does.
void store_routes(uint token) {
    if (gl_WorkGroupID.x > 0 || gl_WorkGroupID.y > 0 || THREAD >= TOP_K) return;
    precise float max_logit = logits[ranking[0]], total = 0;
    ROLLED (uint i = 0; i < TOP_K; i++) total += exp(logits[ranking[i]] - max_logit);
    precise float weight = exp(logits[ranking[THREAD]] - max_logit) / total;
    store_expert_route(args.routes, token * TOP_K + THREAD, expert_route(ranking[THREAD], weight));
}
