/* The latest requests to warm the prefix cache, which go on after their clients have had an answer. Any
 * thread may call these. */
#pragma once

#include "server/residency.h"

enum { MAX_WARMUPS = 64 };

typedef struct warmup_table warmup_table;

typedef enum { WARMUP_IDLE, WARMUP_QUEUED, WARMUP_RUNNING, WARMUP_READY, WARMUP_ERROR } warmup_state;

typedef struct warmup {
    char hash[33];
    warmup_state state;
    int prompt_tokens;
    int cached_tokens;
    int done_tokens; /* with the cached ones */
    mach_err error;
} warmup;

warmup_table *warmups_open(void); /* NULL without memory */
void warmups_close(warmup_table *t);

/* Remembers `w` in place of the oldest that has ended. If `reply` is not NULL, the table takes it over with a
 * copy of `hold`, and keeps `w` up to date. False, and nothing taken, if all are still running. */
bool warmups_add(warmup_table *t, const warmup *w, mach_reply *reply, const model_hold *hold);

/* The latest with that hash, or the latest of all if it is "". One that is not known is idle. */
warmup warmups_find(warmup_table *t, const char *hash);

/* Closes the replies that have ended, so that the model can be unloaded. */
void warmups_tend(warmup_table *t);

/* Sets the state and the counts of one that has not ended. */
void warmup_observe(warmup *w, const mach_reply *reply, int cached_tokens);
