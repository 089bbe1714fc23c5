/* The served model, its holders, and what outlives it when it is unloaded. */
#include "server/residency.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/platform.h"
#include "engine/statistics.h"

/* The model on one device. */
typedef struct resident {
    mach_model *model; /* NULL while it is unloaded */
    int users;         /* the holders that were given it */
} resident;

struct residency {
    bool any_device;
    pthread_mutex_t lock; /* over all that follows */

    /* Each failover moves on to the next. Those before `current` are lost, and last as long as their users,
     * whom a client that does not read can hold up for minutes. */
    resident residents[MAX_DEVICE_TYPES];
    resident *current;
    mach_err loss; /* during a failover, its cause */

    model_facts facts;
    engine_stats earlier; /* the counters of the models that were closed */
    int holders;
    double last_held; /* in platform_seconds */
    uint64_t failed_loads;
    mach_err failure; /* of the last of those */
};

static model_facts facts_of(const mach_model *model, bool any_device) {
    const engine *e = model_engine(model);
    const backend *b = engine_backend(e);
    const model_traits traits = model_describe(model);
    model_facts f = {
        .device = b->device.type->name,
        .can_fail_over = any_device && b->device.type->is_gpu,
        .context = engine_context(e),
        .max_streams = engine_max_streams(e),
        .request_bytes = engine_request_bytes(e),
        .fixed_block = engine_fixed_block(e),
        .chat = !traits.no_chat,
        .reasons = traits.reasons,
        .vision = !traits.no_chat && !traits.no_images,
        .loaded = true,
        .weight_bytes = b->weights->bytes + (b->draft ? b->draft->decoder.bytes : 0),
        .memory_for_blocks = b->memory_for_blocks,
        .host = placement_measure(&b->placement, &b->movable),
    };
    snprintf(f.architecture, sizeof f.architecture, "%s", traits.architecture);
    snprintf(f.packing, sizeof f.packing, "%s", traits.packing);
    snprintf(f.kernels, sizeof f.kernels, "%.255s", b->description);
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) f.block_bytes[kind] = b->block_bytes[kind];
    return f;
}

mach_status residency_open(mach_model *model, bool any_device, residency **out, mach_err *err) {
    residency *r = calloc(1, sizeof *r);
    if (!r) {
        mach_model_close(model);
        return FAIL_MEMORY(err);
    }
    r->any_device = any_device;
    r->current = r->residents;
    pthread_mutex_init(&r->lock, NULL);
    residency_restore(r, model);
    *out = r;
    return MACH_OK;
}

void residency_close(residency *r) {
    if (!r) return;
    for (const resident *each = r->residents; each <= r->current; each++) mach_model_close(each->model);
    pthread_mutex_destroy(&r->lock);
    free(r);
}

/* ---- With the lock held ---- */

/* A draft may be switched off while it serves. */
static void note_proposers(residency *r) {
    for (proposer which = 0; r->current->model && which < PROPOSERS; which++)
        r->facts.proposes[which] = engine_proposes(model_engine(r->current->model), which);
}

static engine_stats statistics_so_far(const residency *r) {
    if (!r->current->model) return r->earlier;
    engine_stats now = engine_statistics(model_engine(r->current->model));
    statistics_add_counters(&now, &r->earlier);
    return now;
}

static void keep_what_outlives_model(residency *r) {
    const engine_stats last = statistics_so_far(r);
    r->earlier = (engine_stats){.cache.disk.held = last.cache.disk.held};
    r->earlier.cache.disk.held.evictions = 0; /* a counter, which comes next */
    statistics_add_counters(&r->earlier, &last);
    note_proposers(r);
}

static void note_unloaded(residency *r) {
    r->facts.loaded = false;
    r->facts.weight_bytes = r->facts.memory_for_blocks = 0;
    r->facts.host = (host_weights){0};
}

/* Begins a failover, if that is the answer to this failure of the current model. */
static void note_failure(residency *r, const mach_err *failure) {
    if (!r->facts.can_fail_over || !engine_blames_device(model_engine(r->current->model), failure)) return;
    keep_what_outlives_model(r);
    note_unloaded(r);
    r->loss = *failure;
    r->current++;
}

static mach_err check_health(residency *r) {
    mach_err failure = r->loss;
    if (r->current->model && engine_health(model_engine(r->current->model), &failure) != MACH_OK)
        note_failure(r, &failure);
    return failure;
}

/* ---- Holds ---- */

model_hold residency_hold(residency *r) {
    pthread_mutex_lock(&r->lock);
    r->holders++;
    model_hold h = {.residency = r, .failed_loads = r->failed_loads};
    pthread_mutex_unlock(&r->lock);
    return h;
}

model_hold hold_copy(const model_hold *h) {
    residency *r = h->residency;
    pthread_mutex_lock(&r->lock);
    r->holders++;
    h->resident->users++;
    pthread_mutex_unlock(&r->lock);
    return *h;
}

void hold_release(model_hold *h) {
    residency *r = h->residency;
    if (!r) return;
    pthread_mutex_lock(&r->lock);
    r->holders--;
    if (h->resident) h->resident->users--;
    r->last_held = platform_seconds();
    pthread_mutex_unlock(&r->lock);
    *h = (model_hold){0};
}

mach_status hold_get(model_hold *h, mach_model **model, mach_err *err) {
    residency *r = h->residency;
    pthread_mutex_lock(&r->lock);
    check_health(r); /* so as not to hand out a lost model that no request has run into */
    if (!h->resident && r->current->model) {
        h->resident = r->current;
        h->resident->users++;
    }
    *model = h->resident ? h->resident->model : NULL;
    mach_status status = MACH_OK;
    if (!*model && r->failed_loads != h->failed_loads)
        status = FAIL(err, MACH_ERR_DEVICE, "the model could not be loaded again: %s", r->failure.message);
    pthread_mutex_unlock(&r->lock);
    return status;
}

bool hold_fails_over(const model_hold *h, const mach_err *failure) {
    residency *r = h->residency;
    if (!h->resident || failure->status != MACH_ERR_DEVICE) return false;
    pthread_mutex_lock(&r->lock);
    if (h->resident == r->current) note_failure(r, failure);
    bool is_lost = h->resident != r->current;
    pthread_mutex_unlock(&r->lock);
    return is_lost;
}

/* ---- What needs no hold ---- */

model_facts residency_facts(residency *r) {
    pthread_mutex_lock(&r->lock);
    note_proposers(r);
    model_facts facts = r->facts;
    pthread_mutex_unlock(&r->lock);
    return facts;
}

engine_stats residency_statistics(residency *r) {
    pthread_mutex_lock(&r->lock);
    engine_stats stats = statistics_so_far(r);
    pthread_mutex_unlock(&r->lock);
    return stats;
}

mach_status residency_health(residency *r, mach_err *err) {
    pthread_mutex_lock(&r->lock);
    const mach_err failure = check_health(r);
    pthread_mutex_unlock(&r->lock);
    return failure.status == MACH_OK ? MACH_OK : FAIL(err, failure.status, "%s", failure.message);
}

/* ---- Unloading and loading ---- */

bool residency_unload_if_idle(residency *r, double seconds) {
    pthread_mutex_lock(&r->lock);
    bool is_idle = !r->holders && platform_seconds() - r->last_held >= seconds;
    mach_model *idle = is_idle && check_health(r).status == MACH_OK ? r->current->model : NULL;
    if (idle) {
        keep_what_outlives_model(r);
        r->current->model = NULL;
    }
    pthread_mutex_unlock(&r->lock);
    if (!idle) return false;

    mach_model_close(idle); /* which may spend seconds on the disk cache */
    platform_trim();
    pthread_mutex_lock(&r->lock);
    note_unloaded(r);
    pthread_mutex_unlock(&r->lock);
    return true;
}

bool residency_close_lost(residency *r) {
    bool all_closed = true;
    pthread_mutex_lock(&r->lock);
    for (resident *lost = r->residents; lost < r->current; lost++) {
        all_closed &= !lost->users;
        if (lost->users || !lost->model) continue;
        mach_model *model = lost->model;
        lost->model = NULL;
        pthread_mutex_unlock(&r->lock);
        mach_model_close(model);
        platform_trim();
        pthread_mutex_lock(&r->lock);
    }
    pthread_mutex_unlock(&r->lock);
    return all_closed;
}

bool residency_is_failing_over(residency *r) {
    pthread_mutex_lock(&r->lock);
    bool failing_over = r->loss.status != MACH_OK;
    pthread_mutex_unlock(&r->lock);
    return failing_over;
}

bool residency_is_awaited(residency *r) {
    pthread_mutex_lock(&r->lock);
    bool awaited = r->holders && !r->current->model && r->loss.status == MACH_OK;
    pthread_mutex_unlock(&r->lock);
    return awaited;
}

void residency_restore(residency *r, mach_model *model) {
    pthread_mutex_lock(&r->lock);
    r->current->model = model;
    r->loss = (mach_err){0};
    r->facts = facts_of(model, r->any_device);
    r->last_held = platform_seconds();
    pthread_mutex_unlock(&r->lock);
}

void residency_refuse(residency *r, const mach_err *why) {
    pthread_mutex_lock(&r->lock);
    r->failed_loads++;
    r->failure = *why;
    pthread_mutex_unlock(&r->lock);
}
