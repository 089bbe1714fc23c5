/* Counts rows, and sorts waits into buckets. */
#include "engine/statistics.h"

#include "base/platform.h"

const double wait_bounds[WAIT_BUCKETS - 1] = {0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600};

void statistics_note_step(engine_stats *totals, const batch *b, double seconds) {
    totals->steps++;
    for (const chunk *c = b->chunks; c < b->chunks + b->step.span_count; c++) {
        work_stats *work = c->sequence->state == SEQUENCE_DECODING ? &totals->decode : &totals->prefill;
        work->rows += (uint64_t)c->rows;
        work->seconds += seconds * c->rows / b->step.rows;
    }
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
