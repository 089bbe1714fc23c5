/* Loads and saves have a worker each, so that a request never waits behind a write. */
#include "engine/disk/tier.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/platform.h"
#include "engine/disk/fingerprint.h"
#include "engine/disk/store.h"

enum { FILE_TIME_STEP = 1000 }; /* nanoseconds that most file systems tell apart */

typedef struct job {
    transfer transfer;
    int outcome; /* of a load, as in disk_outcome */

    /* For the engine's thread only. */
    struct job *next;
    void *owner;
    block_table table;
    int32_t storage[]; /* the tokens, then the page ids */
} job;

typedef struct io_worker {
    disk_tier *tier;
    pthread_t thread;
    char *staging; /* not NULL once the thread runs */
    job *queue;    /* for the engine's thread only; the worker has the first */

    /* Under the tier's lock. */
    pthread_cond_t changed;
    job *current;             /* NULL again once it has ended */
    const block_run *pending; /* that the thread waits to have copied */
} io_worker;

struct disk_tier {
    store store;
    kv_cache *blocks;
    weights_guard *guard;
    waker waker;
    io_worker loads;
    io_worker saves;
    int64_t oldest;          /* the time that disk_save_older last gave; for the engine's thread only */
    double saves_rest_until; /* in platform_seconds; likewise */
    bool failing;            /* the last save failed, and said why; for its worker only */

    pthread_mutex_t lock;
    disk_stats stats;
    bool closing;
};

/* ---- On a worker's thread ---- */

static void request_copy(void *context, const block_run *p) {
    io_worker *w = context;
    disk_tier *d = w->tier;
    pthread_mutex_lock(&d->lock);
    w->pending = p;
    pthread_mutex_unlock(&d->lock);
    d->waker.wake(d->waker.self);
    pthread_mutex_lock(&d->lock);
    while (w->pending && !d->closing) pthread_cond_wait(&w->changed, &d->lock);
    pthread_mutex_unlock(&d->lock);
}

static void run_load(disk_tier *d, job *j) {
    mach_err err;
    transfer *t = &j->transfer;
    mach_status status = store_load(&d->store, t, &err);
    j->outcome = status == MACH_OK ? t->length : 0;
    if (status == MACH_OK || status == MACH_ERR_CANCELLED) return;
    log_warning("disk cache: a miss of %d tokens: %s", t->length, err.message);
    j->outcome = store_find(&d->store, t->tokens, t->length - 1);
    pthread_mutex_lock(&d->lock);
    d->stats.failed_reads++;
    pthread_mutex_unlock(&d->lock);
}

static void run_save(disk_tier *d, job *j) {
    mach_err err;
    disk_stats done = {0};
    mach_status status = store_save(&d->store, &j->transfer, &done, &err);
    bool failed = status != MACH_OK && status != MACH_ERR_CANCELLED;
    if (failed && !d->failing) log_warning("disk cache: %s", err.message);
    d->failing = failed || (d->failing && !done.writes);
    store_measure(&d->store, &done.held);

    pthread_mutex_lock(&d->lock);
    done.held.evictions += d->stats.held.evictions;
    d->stats.held = done.held;
    d->stats.writes += done.writes;
    d->stats.failed_writes += failed;
    pthread_mutex_unlock(&d->lock);
}

static void *worker_main(void *self) {
    io_worker *w = self;
    disk_tier *d = w->tier;
    sigset_t all; /* so that a limit on file size fails the write and not the process */
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);

    pthread_mutex_lock(&d->lock);
    while (!d->closing) {
        job *j = w->current;
        if (!j) {
            pthread_cond_wait(&w->changed, &d->lock);
            continue;
        }
        pthread_mutex_unlock(&d->lock);
        (w == &d->loads ? run_load : run_save)(d, j);
        pthread_mutex_lock(&d->lock);
        w->current = NULL;
        pthread_mutex_unlock(&d->lock);
        d->waker.wake(d->waker.self);
        pthread_mutex_lock(&d->lock);
    }
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

/* ---- Queueing ---- */

static void resume_worker(io_worker *w) {
    pthread_mutex_lock(&w->tier->lock);
    w->current = w->queue;
    w->pending = NULL;
    pthread_cond_signal(&w->changed);
    pthread_mutex_unlock(&w->tier->lock);
}

static bool enqueue(io_worker *w, const block_table *table, const int32_t *tokens, int first_page,
                    void *owner, int64_t last_used) {
    job *j = malloc(sizeof *j + (size_t)(table->length + pages_for(table->length)) * sizeof *tokens);
    if (!j) return false;
    *j = (job){.transfer = {.tokens = j->storage,
                            .length = table->length,
                            .first_page = first_page,
                            .staging = w->staging,
                            .context = w,
                            .copy = request_copy,
                            .last_used = last_used},
               .owner = owner,
               .table.pages = j->storage + table->length};
    memcpy(j->storage, tokens, (size_t)table->length * sizeof *tokens);
    block_table_share(w->tier->blocks, &j->table, table);
    job **end = &w->queue;
    while (*end) end = &(*end)->next;
    *end = j;
    if (j == w->queue) resume_worker(w);
    return true;
}

static void remove_job(io_worker *w, job **link) {
    job *j = *link;
    *link = j->next;
    block_table_clear(w->tier->blocks, &j->table);
    free(j);
}

/* Cancels the jobs of one owner, and counts them. The first stays queued until its thread lets go of it. */
static int cancel(io_worker *w, const void *owner) {
    int count = 0;
    for (job **link = &w->queue, *j; (j = *link);) {
        bool chosen = j->owner == owner && j->table.length;
        count += chosen;
        if (chosen && j != w->queue) {
            remove_job(w, link);
            continue;
        }
        if (chosen) {
            j->transfer.cancelled = true;
            j->owner = NULL;
            block_table_clear(w->tier->blocks, &j->table);
        }
        link = &j->next;
    }
    return count;
}

static void count_dropped(disk_tier *d, int saves) {
    pthread_mutex_lock(&d->lock);
    d->stats.dropped_writes += (uint64_t)saves;
    pthread_mutex_unlock(&d->lock);
}

static bool save(disk_tier *d, const block_table *table, const int32_t *tokens, int64_t last_used) {
    int queued = 0;
    for (const job *j = d->saves.queue; j; j = j->next) queued++;
    if (queued < MAX_QUEUED_SAVES && enqueue(&d->saves, table, tokens, 0, NULL, last_used)) return true;
    count_dropped(d, 1);
    return false;
}

bool disk_save(disk_tier *d, const block_table *table, const int32_t *tokens) {
    return save(d, table, tokens, 0);
}

bool disk_save_older(disk_tier *d, const block_table *table, const int32_t *tokens) {
    d->oldest = d->oldest ? d->oldest - FILE_TIME_STEP : cache_dir_now();
    return save(d, table, tokens, d->oldest);
}

bool disk_load(disk_tier *d, const block_table *into, const int32_t *tokens, int first_page, void *owner) {
    return enqueue(&d->loads, into, tokens, first_page, owner, 0);
}

void disk_cancel_load(disk_tier *d, const void *owner) {
    cancel(&d->loads, owner);
}

bool disk_drop_saves(disk_tier *d) {
    int dropped = cancel(&d->saves, NULL);
    count_dropped(d, dropped);
    return dropped > 0;
}

/* ---- Serving the workers ---- */

static bool copy_block(const io_worker *w, block_kind kind, int32_t id, char *bytes) {
    backend *b = w->tier->blocks->backend;
    if (b->block_bytes[kind] == 0) return true;
    if (w == &w->tier->loads) return b->ops->write(b, kind, id, bytes, NULL) == MACH_OK;
    return b->ops->read(b, kind, id, bytes, NULL) == MACH_OK;
}

static bool copy_run(const io_worker *w, const block_table *table, const block_run *p) {
    char *bytes = p->bytes;
    for (int i = 0; i < p->pages; i++, bytes += w->tier->store.block_bytes[BLOCK_PAGE])
        if (!copy_block(w, BLOCK_PAGE, table->pages[p->first_page + i], bytes)) return false;
    if (p->state && !copy_block(w, BLOCK_STATE, table->state, bytes)) return false;
    /* Reading a page can finish deferred work on it, and so read weights. */
    return weights_guard_check(w->tier->guard, NULL) == MACH_OK;
}

/* Returns the outcome of a job that has ended. It has no owner if none has, or if nobody waits for it. */
static disk_outcome serve(io_worker *w) {
    job *j = w->queue;
    disk_outcome outcome = {0};
    if (!j) return outcome;
    pthread_mutex_lock(&w->tier->lock);
    const block_run *p = w->pending;
    bool ended = !w->current;
    pthread_mutex_unlock(&w->tier->lock);

    if (p && !j->transfer.cancelled && !copy_run(w, &j->table, p)) j->transfer.cancelled = true;
    if (ended) {
        outcome = (disk_outcome){.owner = j->owner, .length = j->outcome};
        remove_job(w, &w->queue);
    }
    if (p || ended) resume_worker(w);
    return outcome;
}

bool disk_serve_loads(disk_tier *d, disk_outcome *load) {
    *load = serve(&d->loads);
    return load->owner != NULL;
}

bool disk_save_is_due(disk_tier *d) {
    if (!d->saves.queue || platform_seconds() < d->saves_rest_until) return false;
    pthread_mutex_lock(&d->lock);
    bool waits = d->saves.pending || !d->saves.current;
    pthread_mutex_unlock(&d->lock);
    return waits;
}

void disk_serve_saves(disk_tier *d, bool busy) {
    if (!busy) d->saves_rest_until = 0;
    if (!disk_save_is_due(d)) return;
    double start = platform_seconds();
    serve(&d->saves);
    d->saves_rest_until = start + (1 + SAVE_REST_FACTOR) * (platform_seconds() - start);
}

bool disk_busy(const disk_tier *d) {
    return d->loads.queue || d->saves.queue;
}

int disk_find(const disk_tier *d, const int32_t *tokens, int count) {
    return store_find(&d->store, tokens, count);
}

disk_stats disk_statistics(disk_tier *d) {
    pthread_mutex_lock(&d->lock);
    disk_stats stats = d->stats;
    pthread_mutex_unlock(&d->lock);
    return stats;
}

/* ---- Opening and closing ---- */

static mach_status worker_open(io_worker *w, mach_err *err) {
    size_t bytes = store_staging_bytes(&w->tier->store);
    w->staging = platform_reserve(bytes);
    if (!w->staging) return FAIL_MEMORY(err);
    if (pthread_create(&w->thread, NULL, worker_main, w) == 0) return MACH_OK;
    platform_release(w->staging, bytes);
    w->staging = NULL;
    return FAIL(err, MACH_ERR_IO, "cannot start the disk cache's threads; raise the limit on processes");
}

static void worker_close(io_worker *w) {
    if (w->staging) {
        pthread_join(w->thread, NULL);
        platform_release(w->staging, store_staging_bytes(&w->tier->store));
    }
    while (w->queue) remove_job(w, &w->queue);
    pthread_cond_destroy(&w->changed);
}

static mach_status tier_start(disk_tier *d, const cache_options *options, const char *draft_folder,
                              mach_err *err) {
    store *s = &d->store;
    const backend *b = d->blocks->backend;
    if (!digest_available)
        return FAIL(err, MACH_ERR_UNSUPPORTED, "a build of the engine alone has no disk cache");
    if (!*options->folder) return FAIL(err, MACH_ERR_ARGUMENT, "the disk cache's folder has an empty name");
    TRY(path_format(&s->folder, err, "%s", options->folder));
    for (char *last = strchr(s->folder.text, '\0') - 1; last > s->folder.text && *last == '/'; last--)
        *last = '\0';
    s->budget = options->disk_bytes ? options->disk_bytes : (uint64_t)DEFAULT_DISK_GB * 1000000000;
    memcpy(s->block_bytes, b->block_bytes, sizeof s->block_bytes);

    mach_err trouble;
    d->failing = cache_dir_create(s->folder.text, &trouble) != MACH_OK;
    if (d->failing) log_warning("disk cache: %s", trouble.message);
    TRY(fingerprint_make(b, options->model_folder, draft_folder, s->folder.text, &s->fingerprint, &s->model,
                         err));
    int foreign = store_measure(s, &d->stats.held);
    if (foreign)
        log_warning(
            "disk cache: %d snapshots in %s are of another model, draft, device or build, and will miss",
            foreign, s->folder.text);
    TRY(worker_open(&d->loads, err));
    return worker_open(&d->saves, err);
}

mach_status disk_open(const cache_options *options, const char *draft_folder, kv_cache *blocks,
                      weights_guard *guard, waker wake_engine, disk_tier **out, mach_err *err) {
    disk_tier *d = malloc(sizeof *d);
    if (!d) return FAIL_MEMORY(err);
    *d = (disk_tier){.blocks = blocks,
                     .guard = guard,
                     .waker = wake_engine,
                     .loads = {.tier = d, .changed = PTHREAD_COND_INITIALIZER},
                     .saves = {.tier = d, .changed = PTHREAD_COND_INITIALIZER},
                     .lock = PTHREAD_MUTEX_INITIALIZER};
    mach_status status = tier_start(d, options, draft_folder, err);
    if (status == MACH_OK)
        *out = d;
    else
        disk_close(d);
    return status;
}

void disk_close(disk_tier *d) {
    if (!d) return;
    io_worker *workers[] = {&d->loads, &d->saves};
    pthread_mutex_lock(&d->lock);
    d->closing = true;
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        if (workers[i]->queue) workers[i]->queue->transfer.cancelled = true;
        pthread_cond_signal(&workers[i]->changed);
    }
    pthread_mutex_unlock(&d->lock);
    for (size_t i = 0; i < COUNT_OF(workers); i++) worker_close(workers[i]);
    pthread_mutex_destroy(&d->lock);
    free(d);
}
