/* A table of warm-ups, from the oldest. */
#include "server/warmups.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "chat/request.h"

typedef struct entry {
    warmup warmup;
    mach_reply *reply; /* NULL once it has ended */
    model_hold hold;
} entry;

struct warmup_table {
    pthread_mutex_t lock;
    entry entries[MAX_WARMUPS];
    int count;
};

warmup_table *warmups_open(void) {
    warmup_table *t = calloc(1, sizeof *t);
    if (t) pthread_mutex_init(&t->lock, NULL);
    return t;
}

static void entry_end(entry *e) {
    mach_reply_close(e->reply);
    e->reply = NULL;
    hold_release(&e->hold);
}

void warmups_close(warmup_table *t) {
    if (!t) return;
    for (int i = 0; i < t->count; i++) entry_end(&t->entries[i]);
    pthread_mutex_destroy(&t->lock);
    free(t);
}

void warmup_observe(warmup *w, const mach_reply *reply, int cached_tokens) {
    int prefilled = reply_cache_report(reply).prefilled;
    w->state = prefilled < 0 ? WARMUP_QUEUED : WARMUP_RUNNING;
    w->cached_tokens = cached_tokens;
    w->done_tokens = MAX(prefilled, 0);
}

static void entry_update(entry *e) {
    warmup *w = &e->warmup;
    while (e->reply) {
        const mach_event *event;
        if (mach_reply_next(e->reply, 0, &event, &w->error) != MACH_OK) {
            w->state = WARMUP_ERROR;
            entry_end(e);
            return;
        }
        warmup_observe(w, e->reply, event->cached_tokens);
        if (event->kind == MACH_EVENT_TIMEOUT) return;
        if (event->kind != MACH_EVENT_DONE) continue;
        w->state = WARMUP_READY;
        entry_end(e);
    }
}

void warmups_tend(warmup_table *t) {
    pthread_mutex_lock(&t->lock);
    for (int i = 0; i < t->count; i++) entry_update(&t->entries[i]);
    pthread_mutex_unlock(&t->lock);
}

bool warmups_add(warmup_table *t, const warmup *w, mach_reply *reply, const model_hold *hold) {
    pthread_mutex_lock(&t->lock);
    for (int i = 0; t->count == MAX_WARMUPS && i < t->count; i++)
        if (!t->entries[i].reply)
            memmove(&t->entries[i], &t->entries[i + 1], (size_t)(--t->count - i) * sizeof(entry));
    bool room = t->count < MAX_WARMUPS;
    if (room)
        t->entries[t->count++] =
            (entry){.warmup = *w, .reply = reply, .hold = reply ? hold_copy(hold) : (model_hold){0}};
    pthread_mutex_unlock(&t->lock);
    return room;
}

warmup warmups_find(warmup_table *t, const char *hash) {
    warmup found = {.state = WARMUP_IDLE};
    snprintf(found.hash, sizeof found.hash, "%s", hash);
    pthread_mutex_lock(&t->lock);
    for (entry *e = t->entries; e < t->entries + t->count; e++) {
        if (*hash && strcmp(hash, e->warmup.hash) != 0) continue;
        entry_update(e);
        found = e->warmup;
    }
    pthread_mutex_unlock(&t->lock);
    return found;
}
