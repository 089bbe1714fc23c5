/* Counts rows and draft tokens, and sorts latencies into buckets. */
#include "engine/statistics.h"

#include "base/platform.h"

const double latency_bounds[LATENCY_BUCKETS - 1] = {0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600};

const char *const proposer_names[PROPOSERS] = {"draft", "lookup", "grammar"};

void statistics_note_step(engine_stats *totals, const batch *b, double seconds) {
    totals->steps++;
    for (const chunk *c = b->chunks; c < b->chunks + b->step.span_count; c++) {
        if (c->discarded) continue;
        work_stats *work = c->sequence->state == SEQUENCE_DECODING ? &totals->decode : &totals->prefill;
        work->rows += (uint64_t)c->rows + (uint64_t)c->accepted;
        work->seconds += seconds * (c->rows + c->drafted) / b->step.rows;

        proposer_stats *by = &totals->proposers[c->sequence->proposals.chosen];
        by->verifications += c->drafted > 0;
        by->drafted += (uint64_t)c->drafted;
        by->accepted += (uint64_t)c->accepted;
    }
}

proposer_stats engine_total_proposals(const engine_stats *stats) {
    proposer_stats all = {0};
    for (const proposer_stats *p = stats->proposers; p < stats->proposers + PROPOSERS; p++) {
        all.verifications += p->verifications;
        all.drafted += p->drafted;
        all.accepted += p->accepted;
    }
    return all;
}

void statistics_note_latency(latency_histogram *histogram, double since) {
    double seconds = platform_seconds() - since;
    int bucket = 0;
    while (bucket < LATENCY_BUCKETS - 1 && seconds > latency_bounds[bucket]) bucket++;
    histogram->buckets[bucket]++;
    histogram->count++;
    histogram->seconds += seconds;
    histogram->last_seconds = seconds;
}

static void add_work(work_stats *totals, const work_stats *earlier) {
    totals->rows += earlier->rows;
    totals->seconds += earlier->seconds;
}

static void add_latencies(latency_histogram *totals, const latency_histogram *earlier) {
    if (!totals->count) totals->last_seconds = earlier->last_seconds;
    totals->count += earlier->count;
    totals->seconds += earlier->seconds;
    for (int i = 0; i < LATENCY_BUCKETS; i++) totals->buckets[i] += earlier->buckets[i];
}

static void add_cache(cache_stats *totals, const cache_stats *earlier) {
    totals->hits += earlier->hits;
    totals->disk_hits += earlier->disk_hits;
    totals->misses += earlier->misses;
    totals->cached_tokens += earlier->cached_tokens;
    totals->memory.evictions += earlier->memory.evictions;
    totals->disk.held.evictions += earlier->disk.held.evictions;
    totals->disk.writes += earlier->disk.writes;
    totals->disk.failed_writes += earlier->disk.failed_writes;
    totals->disk.dropped_writes += earlier->disk.dropped_writes;
    totals->disk.failed_reads += earlier->disk.failed_reads;
}

void statistics_add_counters(engine_stats *totals, const engine_stats *earlier) {
    totals->requests += earlier->requests;
    totals->refusals += earlier->refusals;
    totals->prompt_tokens += earlier->prompt_tokens;
    totals->generated_tokens += earlier->generated_tokens;
    totals->steps += earlier->steps;
    totals->chained_steps += earlier->chained_steps;
    totals->images_encoded += earlier->images_encoded;
    totals->preemptions += earlier->preemptions;
    totals->draft_passes += earlier->draft_passes;
    for (proposer which = 0; which < PROPOSERS; which++) {
        totals->proposers[which].verifications += earlier->proposers[which].verifications;
        totals->proposers[which].drafted += earlier->proposers[which].drafted;
        totals->proposers[which].accepted += earlier->proposers[which].accepted;
    }
    add_work(&totals->prefill, &earlier->prefill);
    add_work(&totals->decode, &earlier->decode);
    add_latencies(&totals->first_token, &earlier->first_token);
    add_cache(&totals->cache, &earlier->cache);
}
