/* Follows a repeat for as long as it lasts, and otherwise takes the longest among the latest few. */
#include "engine/lookup.h"

#include <stdlib.h>

enum { MOST_BUCKETS = 1 << 17, MOST_CANDIDATES = 32 };

mach_status lookup_open(lookup *l, int longest, mach_error *err) {
    *l = (lookup){.buckets = 1};
    while (l->buckets < (uint32_t)MIN(longest, MOST_BUCKETS)) l->buckets *= 2;
    l->latest = calloc(l->buckets, sizeof *l->latest);
    l->earlier = malloc((size_t)longest * sizeof *l->earlier);
    if (l->latest && l->earlier) return MACH_OK;
    lookup_close(l);
    return FAIL_MEMORY(err);
}

void lookup_close(lookup *l) {
    free(l->latest);
    free(l->earlier);
    *l = (lookup){0};
}

static int32_t *bucket_of(const lookup *l, const int32_t *tokens, int run) {
    uint64_t key = 0;
    for (int i = run - SHORTEST_REPEAT; i < run; i++) key = key << 21 ^ (uint64_t)tokens[i];
    return &l->latest[random_word(key, 0) & (l->buckets - 1)];
}

static int repeat_before(const int32_t *tokens, int source, int length) {
    int count = 0;
    while (count < MIN(source, LONG_REPEAT) && tokens[source - 1 - count] == tokens[length - 1 - count])
        count++;
    return count >= SHORTEST_REPEAT ? count : 0;
}

void lookup_update(lookup *l, const int32_t *tokens, int length) {
    for (int run = MAX(l->length, SHORTEST_REPEAT); run < length; run++) {
        int32_t *latest = bucket_of(l, tokens, run);
        l->earlier[run] = *latest;
        *latest = run;
    }
    if (l->repeated) {
        l->source += length - l->length;
        l->repeated = repeat_before(tokens, l->source, length);
    }
    l->length = length;

    int run = length > SHORTEST_REPEAT ? *bucket_of(l, tokens, length) : 0;
    for (int tried = 0; run && tried < MOST_CANDIDATES && l->repeated < LONG_REPEAT; tried++) {
        int repeated = repeat_before(tokens, run, length);
        if (repeated > l->repeated) l->source = run, l->repeated = repeated;
        run = l->earlier[run];
    }
}
