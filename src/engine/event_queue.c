/* A ring of events under a lock. */
#include "engine/event_queue.h"

#include <assert.h>
#include <time.h>
#include <unistd.h>

#if defined(_POSIX_CLOCK_SELECTION) && _POSIX_CLOCK_SELECTION > 0
#define WAIT_CLOCK CLOCK_MONOTONIC
#define condattr_set_clock(attributes) pthread_condattr_setclock(attributes, WAIT_CLOCK)
#else
#define WAIT_CLOCK CLOCK_REALTIME
#define condattr_set_clock(attributes) ((void)0)
#endif

static const double LONGEST_WAIT_SECONDS = 1e9;

void event_queue_init(event_queue *c, engine_event *events, int size) {
    *c = (event_queue){.lock = PTHREAD_MUTEX_INITIALIZER, .events = events, .size = size};
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    condattr_set_clock(&attributes);
    pthread_cond_init(&c->changed, &attributes);
    pthread_condattr_destroy(&attributes);
}

void event_queue_destroy(event_queue *c) {
    pthread_cond_destroy(&c->changed);
    pthread_mutex_destroy(&c->lock);
}

bool event_queue_lock(event_queue *c) {
    pthread_mutex_lock(&c->lock);
    if (!c->abandoned) return true;
    pthread_mutex_unlock(&c->lock);
    return false;
}

void event_queue_push(event_queue *c, const engine_event *event) {
    assert(c->count < c->size);
    c->has_news = true;
    c->events[(c->first + c->count++) % c->size] = *event;
    if (c->count >= MAX_UNREAD_EVENTS) c->stalled = true;
}

void event_queue_unlock(event_queue *c) {
    bool news = c->has_news;
    c->has_news = false;
    pthread_mutex_unlock(&c->lock);
    if (news) pthread_cond_signal(&c->changed);
}

void event_queue_end(event_queue *c, const mach_err *failure) {
    if (!event_queue_lock(c)) return;
    c->ended = c->has_news = true;
    if (failure) c->failure = *failure;
    event_queue_unlock(c);
}

static struct timespec deadline_after(double seconds) {
    struct timespec t;
    clock_gettime(WAIT_CLOCK, &t);
    int64_t nanoseconds = t.tv_nsec + (int64_t)(MIN(seconds, LONGEST_WAIT_SECONDS) * 1e9);
    t.tv_sec += nanoseconds / 1000000000;
    t.tv_nsec = nanoseconds % 1000000000;
    return t;
}

static void event_queue_wait(event_queue *c, double seconds) {
    struct timespec deadline = deadline_after(MAX(seconds, 0));
    while (c->count == 0 && !c->ended) {
        if (seconds < 0)
            pthread_cond_wait(&c->changed, &c->lock);
        else if (pthread_cond_timedwait(&c->changed, &c->lock, &deadline) != 0)
            return;
    }
}

mach_status event_queue_pop(event_queue *c, double seconds, engine_event *event, bool *unstalled,
                            mach_err *err) {
    mach_status status = MACH_OK;
    pthread_mutex_lock(&c->lock);
    if (seconds != 0) event_queue_wait(c, seconds);
    if (c->count) {
        *event = c->events[c->first];
        c->first = (c->first + 1) % c->size;
        c->count--;
    } else if (c->failure.status != MACH_OK) {
        status = FAIL(err, c->failure.status, "%s", c->failure.message);
    } else {
        *event = (engine_event){.kind = c->ended ? EVENT_DONE : EVENT_TIMEOUT};
    }
    *unstalled = c->stalled && c->count <= MAX_UNREAD_EVENTS / 2;
    if (*unstalled) c->stalled = false;
    pthread_mutex_unlock(&c->lock);
    return status;
}

void event_queue_abandon(event_queue *c) {
    pthread_mutex_lock(&c->lock);
    c->abandoned = true;
    pthread_mutex_unlock(&c->lock);
}
