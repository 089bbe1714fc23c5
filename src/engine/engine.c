/* The engine's thread, and what other threads share with it. The lock is never held during a step. */
#include "engine/engine.h"

#include <limits.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/folder.h"
#include "engine/scheduler.h"

struct engine {
    backend *backend;
    draft_model *draft; /* if the engine opened one */
    weights_guard guard;
    memory_plan plan;
    int vocab;
    disk_tier *disk; /* the scheduler's, for what any thread may ask of it; or NULL */
    vision_input vision;
    pthread_t thread;
    scheduler scheduler; /* the thread's alone */

    atomic_bool has_arrivals; /* the inbox is not empty; a step reads this without the lock */

    pthread_mutex_t lock;    /* over all that follows */
    pthread_cond_t asked;    /* the thread waits on this */
    pthread_cond_t answered; /* other threads wait on this, for `idle` or `peak_memory` */

    /* To the thread. */
    generation *inbox;
    generation **inbox_end;
    int inbox_sequences;
    int horizon;
    bool woken;
    bool released; /* a reader has gone */
    bool clears_cache;
    bool wants_memory;
    bool closing;

    /* From the thread. */
    engine_stats stats;
    mach_err fault;
    size_t peak_memory;
    bool idle;

    uint64_t refusals;
};

static void wake_and_unlock(engine *e) {
    e->woken = true;
    e->idle = false;
    pthread_cond_signal(&e->asked);
    pthread_mutex_unlock(&e->lock);
}

static void wake(void *self) {
    engine *e = self;
    pthread_mutex_lock(&e->lock);
    wake_and_unlock(e);
}

/* Copies the scheduler's statistics to where other threads read them. The lock is held. */
static void publish(engine *e) {
    e->stats = scheduler_statistics(&e->scheduler);
    if (e->scheduler.fault.status != MACH_OK) e->fault = e->scheduler.fault;
}

/* Hands what other threads have asked for to the scheduler. The lock is held. */
static void collect(engine *e) {
    while (e->inbox) {
        generation *g = e->inbox;
        e->inbox = g->next;
        scheduler_add(&e->scheduler, g);
    }
    e->inbox_end = &e->inbox;
    e->inbox_sequences = 0;
    e->has_arrivals = false;
    if (e->released) scheduler_sweep(&e->scheduler);
    if (e->clears_cache) radix_cache_clear(&e->scheduler.prefix_cache.memory);
    if (e->wants_memory) {
        e->peak_memory = e->backend->ops->peak_memory(e->backend);
        pthread_cond_broadcast(&e->answered);
    }
    e->scheduler.planner.horizon = e->horizon;
    e->woken = e->released = e->clears_cache = e->wants_memory = false;
    publish(e);
}

/* They go on until another thread asks for something. The lock is held, but for the steps. */
static void run_chained_steps(engine *e) {
    while (e->scheduler.in_flight) {
        publish(e);
        bool woken = e->woken;
        pthread_mutex_unlock(&e->lock);
        scheduler_continue(&e->scheduler, woken);
        pthread_mutex_lock(&e->lock);
    }
}

static void *engine_main(void *self) {
    engine *e = self;
    pthread_mutex_lock(&e->lock);
    for (collect(e); !e->closing; collect(e)) {
        pthread_mutex_unlock(&e->lock);
        bool busy = scheduler_step(&e->scheduler);
        pthread_mutex_lock(&e->lock);
        run_chained_steps(e);
        if (busy || e->woken) continue;
        publish(e);
        e->idle = !e->disk || !disk_busy(e->disk);
        pthread_cond_broadcast(&e->answered);
        while (!e->woken) pthread_cond_wait(&e->asked, &e->lock);
    }
    pthread_mutex_unlock(&e->lock);
    return NULL;
}

backend_options engine_backend_options(const weights *w, const engine_options *options) {
    backend_options b = options->backend;
    if (b.context <= 0 || b.context > w->config.max_positions) b.context = w->config.max_positions;
    if (b.vocab <= 0 || b.vocab > w->config.vocab) b.vocab = w->config.vocab;
    b.max_outputs = batch_max_outputs(engine_wanted_streams(options));
    b.speculative = !options->speculation.off;
    if (!b.speculative) b.draft = NULL;
    return b;
}

static void engine_free(engine *e) {
    scheduler_close(&e->scheduler);
    vision_input_close(&e->vision);
    e->backend->ops->close(e->backend);
    draft_close(e->draft);
    pthread_cond_destroy(&e->answered);
    pthread_cond_destroy(&e->asked);
    pthread_mutex_destroy(&e->lock);
    free(e);
}

/* The tier is keyed by the files as it reads them now. If they are not the ones that were loaded, it would
 * store this model's blocks under another's key. */
static mach_status open_disk_tier(engine *e, const engine_options *options, mach_err *err) {
    const char *draft_folder = e->backend->draft ? options->speculation.draft_folder : NULL;
    disk_tier *disk;
    TRY(disk_open(&options->cache, draft_folder, &e->scheduler.kv, &e->guard,
                  (waker){.self = e, .wake = wake}, &disk, err));
    if (weights_guard_paths_current(&e->guard)) {
        e->disk = e->scheduler.prefix_cache.disk = disk;
    } else {
        log_warning("going on without the disk cache: the model's files changed while it was loading");
        disk_close(disk);
    }
    return MACH_OK;
}

static mach_status engine_run(engine *e, const engine_options *options, mach_err *err) {
    scheduler *s = &e->scheduler;
    e->backend->memory_for_blocks = e->plan.memory_for_blocks;
    TRY(vision_input_open(&e->vision, e->backend, &options->vision, &e->plan, err));
    TRY(scheduler_open(s,
                       &(scheduler_options){.backend = e->backend,
                                            .plan = &e->plan,
                                            .speculation = &options->speculation,
                                            .vision = &e->vision,
                                            .guard = &e->guard,
                                            .has_arrivals = &e->has_arrivals,
                                            .vocab = e->vocab},
                       err));
    if (options->cache.folder && !options->cache.off) TRY(open_disk_tier(e, options, err));
    TRY(weights_guard_check(&e->guard, err));
    publish(e);
    if (pthread_create(&e->thread, NULL, engine_main, e) == 0) return MACH_OK;
    return FAIL(err, MACH_ERR_IO, "cannot start the engine's thread; raise the limit on processes");
}

/* Takes over a back end that is loaded. `draft` is the model that it drafts with, if that has files. */
static mach_status engine_create(backend *b, const draft_model *draft, const memory_plan *plan,
                                 const engine_options *options, engine **out, mach_err *err) {
    engine *e = calloc(1, sizeof *e);
    if (!e) {
        b->ops->close(b);
        return FAIL_MEMORY(err);
    }
    e->backend = b;
    e->guard.target = options->files;
    e->guard.draft = draft ? draft_model_files(draft) : NULL;
    e->plan = *plan;
    e->vocab = engine_backend_options(b->weights, options).vocab;
    e->inbox_end = &e->inbox;
    e->horizon = INT_MAX;

    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->asked, NULL);
    pthread_cond_init(&e->answered, NULL);

    mach_status status = engine_run(e, options, err);
    if (status != MACH_OK) {
        engine_free(e);
        return status;
    }
    *out = e;
    return MACH_OK;
}

mach_status engine_start(backend *b, const engine_options *options, engine **out, mach_err *err) {
    memory_plan plan;
    mach_status status = memory_plan_for_backend(b, options, &plan, err);
    if (status == MACH_OK) return engine_create(b, NULL, &plan, options, out, err);
    b->ops->close(b);
    return status;
}

static mach_status check_options(const engine_options *options, mach_err *err) {
    int block = options->speculation.block, image_tokens = engine_image_tokens(&options->vision);
    if (block < 0 || block == 1 || block > MAX_VERIFY_SPAN)
        return FAIL(err, MACH_ERR_ARGUMENT, "the draft's block must be from 2 to %d, or 0 to adapt",
                    MAX_VERIFY_SPAN);
    if (image_tokens < MIN_IMAGE_TOKENS || image_tokens > MAX_IMAGE_TOKENS)
        return FAIL(err, MACH_ERR_ARGUMENT, "the most tokens for an image must be from %d to %d",
                    MIN_IMAGE_TOKENS, MAX_IMAGE_TOKENS);
    return MACH_OK;
}

/* The search for a device. */
typedef struct device_search {
    const weights *weights;
    const engine_options *options;
    memory_plan plan;
    backend *backend; /* loaded; or NULL ... */
    mach_err refusal; /* ... if the device holds the model, but not the context that was asked for */
} device_search;

/* Only trying tells how much a system lets a process pin, which under WSL can be far less than is free. After
 * such a failure this lowers device->pinnable_bytes, with a margin for the back end's own pinned buffers. */
static mach_status load_planned(device_search *p, device_info *device, mach_err *err) {
    backend_options wanted = engine_backend_options(p->weights, p->options);
    wanted.spine = p->plan.spine;
    wanted.placement = p->plan.placement;
    if (!p->plan.uses_draft) wanted.draft = NULL;
    backend *b;
    TRY(backend_create(device, p->weights, &wanted, &b, err));
    const mach_status status = backend_load(b, err);
    if (status == MACH_OK) {
        p->backend = b;
        return MACH_OK;
    }
    if (b->pinning_failed) {
        log_warning("the system pinned only %s of the %s of host memory that the model was to take; planning "
                    "with less",
                    bytes_text(b->pinned_before_failure).text, bytes_text(p->plan.host.pinned_bytes).text);
        device->pinnable_bytes = b->pinned_before_failure / 8 * 7;
    }
    b->ops->close(b);
    return status;
}

/* Too long a context is no reason to try a slower device: the user would rather shorten it. */
static mach_status place_on(void *context, const device_info *found, mach_err *err) {
    device_search *p = context;
    device_info device = device_capped(found, p->options->gpu_memory_bytes);
    model_needs needs;
    TRY(model_needs_measure(&device, p->weights, p->options, &needs, err));
    for (;;) {
        const size_t pinnable = device.pinnable_bytes;
        if (memory_plan_make(&needs, &device, p->options, &p->plan, &p->refusal) != MACH_OK)
            return p->plan.weights_fit ? MACH_OK : FAIL(err, p->refusal.status, "%s", p->refusal.message);
        const mach_status status = load_planned(p, &device, err);
        if (device.pinnable_bytes == pinnable) return status;
    }
}

static mach_status open_on_best_device(const weights *w, const draft_model *draft,
                                       const engine_options *options, engine **out, mach_err *err) {
    device_search p = {.weights = w, .options = options};
    const device_choice choice = {
        .name = options->backend.device, .isa = options->backend.isa, .lost = options->lost_device};
    mach_status status = device_choose(choice, place_on, &p, err);
    if (status != MACH_OK && options->files) TRY(folder_check_unchanged(options->files, err));
    TRY(status);
    if (!p.backend) return FAIL(err, p.refusal.status, "%s", p.refusal.message);
    if (p.plan.host.pinned_bytes)
        log_info("to fit the %s, %s", p.backend->device.hardware, host_weights_text(&p.plan.host).text);
    return engine_create(p.backend, p.plan.uses_draft ? draft : NULL, &p.plan, options, out, err);
}

mach_status engine_open(const weights *w, const engine_options *options, engine **out, mach_err *err) {
    TRY(check_options(options, err));
    if (options->backend.context > w->config.max_positions)
        log_warning("the model takes %d tokens at most, so that is the context", w->config.max_positions);

    engine_options with_draft = *options;
    draft_model *draft = NULL;
    mach_err no_draft = {0};
    const char *directory = options->speculation.off ? NULL : options->speculation.draft_folder;
    if (directory && draft_open(directory, w, options->speculation.draft_quant, &draft, &no_draft) == MACH_OK)
        with_draft.backend.draft = draft_model_weights(draft);

    mach_status status = open_on_best_device(w, draft, &with_draft, out, err);
    if (status == MACH_OK && (*out)->plan.uses_draft) {
        (*out)->draft = draft;
        return MACH_OK;
    }
    draft_close(draft);
    TRY(status);
    if (no_draft.status == MACH_OK) no_draft = (*out)->plan.no_draft;
    if (no_draft.status != MACH_OK) log_warning(WITHOUT_DRAFT "%s", no_draft.message);
    return MACH_OK;
}

void engine_close(engine *e) {
    if (!e) return;
    pthread_mutex_lock(&e->lock);
    e->closing = true;
    wake_and_unlock(e);
    pthread_join(e->thread, NULL);
    engine_free(e);
}

const backend *engine_backend(const engine *e) {
    return e->backend;
}

int engine_context(const engine *e) {
    return e->plan.context;
}

size_t engine_request_bytes(const engine *e) {
    return e->plan.request_bytes;
}

int engine_max_streams(const engine *e) {
    return e->plan.streams;
}

bool engine_proposes(const engine *e, proposer which) {
    const speculator *s = &e->scheduler.speculator;
    return s->max_rows > 0 && (which != PROPOSER_DRAFT || drafter_is_usable(&s->drafter));
}

int engine_fixed_block(const engine *e) {
    return e->scheduler.speculator.block;
}

const vision_options *engine_vision(const engine *e, mach_err *why) {
    const vision_input *s = &e->vision;
    if (s->options.weights) return &s->options;
    if (why) *why = s->disabled;
    return NULL;
}

size_t engine_peak_memory(engine *e) {
    pthread_mutex_lock(&e->lock);
    e->wants_memory = true;
    wake_and_unlock(e);

    pthread_mutex_lock(&e->lock);
    while (e->wants_memory) pthread_cond_wait(&e->answered, &e->lock);
    size_t bytes = e->peak_memory;
    pthread_mutex_unlock(&e->lock);
    return bytes;
}

engine_stats engine_statistics(engine *e) {
    pthread_mutex_lock(&e->lock);
    engine_stats stats = e->stats;
    stats.waiting += e->inbox_sequences;
    stats.refusals = e->refusals;
    pthread_mutex_unlock(&e->lock);
    if (e->disk) stats.cache.disk = disk_statistics(e->disk);
    return stats;
}

void engine_set_horizon(engine *e, int position) {
    pthread_mutex_lock(&e->lock);
    e->horizon = position;
    wake_and_unlock(e);
}

void engine_clear_cache(engine *e) {
    pthread_mutex_lock(&e->lock);
    e->clears_cache = true;
    wake_and_unlock(e);
}

void engine_wait_idle(engine *e) {
    pthread_mutex_lock(&e->lock);
    while (!e->idle) pthread_cond_wait(&e->answered, &e->lock);
    pthread_mutex_unlock(&e->lock);
}

mach_status engine_health(engine *e, mach_err *err) {
    pthread_mutex_lock(&e->lock);
    mach_status status = e->fault.status;
    if (status != MACH_OK) error_set(err, status, "%s", e->fault.message);
    pthread_mutex_unlock(&e->lock);
    return status == MACH_OK ? weights_guard_check(&e->guard, err) : status;
}

bool engine_blames_device(engine *e, const mach_err *failure) {
    return failure->status == MACH_ERR_DEVICE && weights_guard_check(&e->guard, NULL) == MACH_OK;
}

static mach_status enqueue(engine *e, generation *g, mach_err *err) {
    pthread_mutex_lock(&e->lock);
    int sequences = e->stats.running + e->stats.waiting + e->inbox_sequences;
    if (sequences + g->request.choices > MAX_SEQUENCES) {
        e->refusals++;
        pthread_mutex_unlock(&e->lock);
        return FAIL(err, MACH_ERR_BUSY, "the queue is full, with %d replies to make; try again shortly",
                    sequences);
    }
    e->inbox_sequences += g->request.choices;
    *e->inbox_end = g;
    e->inbox_end = &g->next;
    e->has_arrivals = true;
    wake_and_unlock(e);
    return MACH_OK;
}

mach_status engine_submit(engine *e, const engine_request *request, generation **out, mach_err *err) {
    generation *g;
    TRY(engine_health(e, err));
    TRY(vision_input_check(&e->vision, request, err));
    TRY(generation_open(request, e->plan.context, e->vocab, &g, err));
    g->engine = e;
    g->prefilled = -1;
    if (e->disk && request_is_cacheable(request))
        g->disk_tokens = disk_find(e->disk, g->sequences[0].keys, request->prompt_count - 1);
    mach_status status = enqueue(e, g, err);
    if (status == MACH_OK)
        *out = g;
    else
        generation_free(g);
    return status;
}

mach_status generation_next(generation *g, double seconds, engine_event *event, mach_err *err) {
    bool unstalled;
    mach_status status = event_queue_pop(&g->events, seconds, event, &unstalled, err);
    if (unstalled) wake(g->engine);
    event->cached_tokens = g->cached_tokens;
    return status;
}

cache_report generation_cache_report(const generation *g) {
    return (cache_report){
        .prefilled = g->prefilled, .from_disk = g->from_disk, .diverged_at = g->diverged_at};
}

void generation_release(generation *g) {
    if (!g) return;
    engine *e = g->engine;
    event_queue_abandon(&g->events);
    generation_unref(g);
    pthread_mutex_lock(&e->lock);
    e->released = true;
    wake_and_unlock(e);
}
