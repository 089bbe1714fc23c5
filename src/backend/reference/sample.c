/* The rule of backend/sampling.h, step by step, on a sorted vocabulary. */
#include <stdlib.h>

#include "backend/reference/model.h"

static int descending(const void *a, const void *b) {
    const uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x < y) - (x > y);
}

/* The greatest of ranks[count] that is below `limit`, or 0. */
static uint64_t next_rank(const uint64_t *ranks, int count, uint64_t limit) {
    uint64_t next = 0;
    for (int i = 0; i < count; i++)
        if (ranks[i] < limit) next = MAX(next, ranks[i]);
    return next;
}

static uint64_t mass_of(uint64_t rank, float max, float temperature) {
    return sampling_mass(sampling_rank_value(rank), max, temperature);
}

/* ranks[vocab] is scratch. */
static int32_t sample_token(const float *logits, int vocab, const step_output *o, uint64_t *ranks) {
    const sampling_params *p = &o->sampling;
    for (int i = 0; i < vocab; i++) ranks[i] = sampling_rank(logits[i], i);
    for (const token_adjustment *a = o->adjustments; a < o->adjustments + o->adjustment_count; a++)
        ranks[a->token] = sampling_rank(sampling_adjust(logits[a->token], a, p), a->token);
    for (int i = 0; o->mask && i < vocab; i++)
        if (!sampling_allows(o->mask, i)) ranks[i] = sampling_rank(-INFINITY, i);

    const uint64_t first = next_rank(ranks, vocab, UINT64_MAX);
    const float max = sampling_rank_value(first);
    if (p->temperature == 0 || !isfinite(max)) return sampling_rank_token(first);

    qsort(ranks, vocab, sizeof *ranks, descending);
    const int top_k = p->top_k > 0 ? MIN(p->top_k, vocab) : vocab;
    uint64_t total = 0, cumulative = 0, winner = 0;
    for (int i = 0; i < top_k; i++) total += mass_of(ranks[i], max, p->temperature);
    for (int i = 0; i < top_k; i++) {
        const uint64_t mass = mass_of(ranks[i], max, p->temperature);
        const bool cut = cumulative >= sampling_share(total, p->top_p) ||
                         mass < sampling_share(SAMPLING_FULL_MASS, p->min_p);
        if (i > 0 && cut) break;
        cumulative += mass;
        const int32_t token = sampling_rank_token(ranks[i]);
        const float score =
            sampling_score(sampling_rank_value(ranks[i]), max, p->temperature, o->draw, token);
        winner = MAX(winner, sampling_rank(score, token));
    }
    return sampling_rank_token(winner);
}

static void write_logprobs(const float *logits, int vocab, int top, uint64_t *ranks, sample_result *result) {
    for (int i = 0; i < vocab; i++) ranks[i] = sampling_rank(logits[i], i);
    const float max = sampling_rank_value(next_rank(ranks, vocab, UINT64_MAX));
    uint64_t total = 0, rank = UINT64_MAX;
    for (int i = 0; i < vocab; i++) total += sampling_mass(logits[i], max, 1);
    result->logprob = sampling_logprob(logits[result->token], max, total);
    for (int i = 0; i < top; i++) {
        rank = next_rank(ranks, vocab, rank);
        const float logit = i < vocab ? sampling_rank_value(rank) : -INFINITY;
        result->top[i] = (token_logprob){.token = i < vocab ? sampling_rank_token(rank) : -1,
                                         .logprob = sampling_logprob(logit, max, total)};
    }
}

void reference_sample(backend *b) {
    reference *m = reference_of(b);
    m->result_count = m->step->output_count;
    for (int i = 0; i < m->step->output_count; i++) {
        const step_output *o = &m->step->outputs[i];
        const float *logits = m->logits + (size_t)i * m->decoder->config.vocab;
        sample_result *result = &m->results[i];
        *result = (sample_result){.token = -1};
        int finite = 0;
        while (finite < m->vocab && isfinite(logits[finite])) finite++;
        if (finite < m->vocab) continue;
        result->token = o->forced >= 0 ? o->forced : sample_token(logits, m->vocab, o, m->ranks);
        if (o->logprobs >= 0) write_logprobs(logits, m->vocab, o->logprobs, m->ranks, result);
    }
}
