/* Counts rows, and sorts waits into buckets. */
#include "engine/statistics.h"

#include "base/platform.h"

const double wait_bounds[WAIT_BUCKETS - 1] = {0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600};

const char *const proposer_names[PROPOSERS] = {"draft", "lookup", "grammar"};

void statistics_note_step(engine_stats *totals, const batch *b, double seconds) {
    totals->steps++;
    for (const chunk *c = b->chunks; c < b->chunks + b->step.span_count; c++) {
        work_stats *work = c->sequence->state == SEQUENCE_DECODING ? &totals->decode : &totals->prefill;
        work->rows += (uint64_t)c->rows + (uint64_t)c->right;
        work->seconds += seconds * (c->rows + c->guesses) / b->step.rows;

        proposer_stats *by = &totals->proposers[c->sequence->guesses.chosen];
        by->trials += c->guesses > 0;
        by->guesses += (uint64_t)c->guesses;
        by->accepted += (uint64_t)c->right;
    }
}

proposer_stats engine_all_guesses(const engine_stats *stats) {
    proposer_stats all = {0};
    for (const proposer_stats *p = stats->proposers; p < stats->proposers + PROPOSERS; p++)
        all = (proposer_stats){all.trials + p->trials, all.guesses + p->guesses, all.accepted + p->accepted};
    return all;
}

void statistics_note_wait(wait_stats *waits, double since) {
    double seconds = platform_seconds() - since;
    int bucket = 0;
    while (bucket < WAIT_BUCKETS - 1 && seconds > wait_bounds[bucket]) bucket++;
    waits->buckets[bucket]++;
    waits->count++;
    waits->seconds += seconds;
    waits->last_seconds = seconds;
}
