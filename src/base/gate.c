/* Waiters wake now and then to ask whether they are still wanted. */
#include "base/gate.h"

#include <time.h>

#include "base/cancel.h"

enum { WAKE_NANOSECONDS = 25000000, NANOSECONDS = 1000000000 };

void gate_init(gate *g, size_t capacity) {
    pthread_mutex_init(&g->lock, NULL);
    pthread_cond_init(&g->freed, NULL);
    g->capacity = capacity;
    g->taken = 0;
}

void gate_resize(gate *g, size_t capacity) {
    pthread_mutex_lock(&g->lock);
    g->capacity = capacity;
    pthread_mutex_unlock(&g->lock);
}

void gate_destroy(gate *g) {
    pthread_cond_destroy(&g->freed);
    pthread_mutex_destroy(&g->lock);
}

mach_status gate_enter(gate *g, size_t weight, mach_err *err) {
    pthread_mutex_lock(&g->lock);
    bool cancelled;
    while (!(cancelled = cancel_requested()) && g->taken && g->taken + weight > g->capacity) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += (until.tv_nsec + WAKE_NANOSECONDS) / NANOSECONDS;
        until.tv_nsec = (until.tv_nsec + WAKE_NANOSECONDS) % NANOSECONDS;
        pthread_cond_timedwait(&g->freed, &g->lock, &until);
    }
    if (!cancelled) g->taken += weight;
    pthread_mutex_unlock(&g->lock);
    return cancelled ? FAIL_CANCELLED(err) : MACH_OK;
}

void gate_leave(gate *g, size_t weight) {
    pthread_mutex_lock(&g->lock);
    g->taken -= weight;
    pthread_cond_broadcast(&g->freed);
    pthread_mutex_unlock(&g->lock);
}
