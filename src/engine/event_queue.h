/* The bounded queue of one request's events, from the engine's thread to its reader. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "engine/engine.h"

typedef struct event_queue {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    engine_event *events; /* [size], a ring */
    int size;
    int first;
    int count;
    bool ended;
    bool has_news;    /* since the writer locked it */
    mach_err failure; /* once ended; its status is MACH_OK if all went well */

    /* Written under the lock, and read without it. */
    atomic_bool stalled;   /* set at MAX_UNREAD_EVENTS by the writer, cleared at half of that by the reader */
    atomic_bool abandoned; /* the reader has gone */
} event_queue;

/* `events` must hold all that a writer can leave unread if it stops when `stalled` is set. */
void event_queue_init(event_queue *c, engine_event *events, int size);
void event_queue_destroy(event_queue *c);

/* The writer's side. Locking fails if the reader has gone. Otherwise the reader cannot leave until the
 * queue is unlocked, which wakes it if there is news. */
bool event_queue_lock(event_queue *c);
void event_queue_push(event_queue *c, const engine_event *event);
void event_queue_unlock(event_queue *c);
void event_queue_end(event_queue *c, const mach_err *failure /* or NULL */);

/* The reader's side: as generation_next. `*unstalled` says that the writer should be woken. */
mach_status event_queue_pop(event_queue *c, double seconds, engine_event *event, bool *unstalled,
                            mach_err *err);
void event_queue_abandon(event_queue *c);
