/* The bounded queue of one request's events, from the engine's thread to its reader. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "engine/engine.h"

typedef struct channel {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    engine_event *events; /* [size], a ring */
    int size, first, count;
    bool ended;
    mach_error failure; /* once ended; its status is MACH_OK if all went well */

    /* Written under the lock, and read without it. */
    atomic_bool stalled;   /* set at MAX_UNREAD_EVENTS by the writer, cleared at half of that by the reader */
    atomic_bool abandoned; /* the reader has gone */
} channel;

/* `events` must hold all that a writer who heeds `stalled` can leave unread. */
void channel_init(channel *c, engine_event *events, int size);
void channel_destroy(channel *c);

/* The writer's side. If channel_begin returns true, the reader cannot leave until channel_commit. */
bool channel_begin(channel *c);
void channel_put(channel *c, const engine_event *event);
void channel_commit(channel *c);
void channel_end(channel *c, const mach_error *failure /* or NULL */);

/* The reader's side: as generation_next. `*unstalled` says that the writer should be told to go on. */
mach_status channel_take(channel *c, double seconds, engine_event *event, bool *unstalled, mach_error *err);
void channel_abandon(channel *c);
