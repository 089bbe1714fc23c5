/* Whether the served model is in memory, and who needs it there. Requests hold it, and the server's owner
 * takes it away when none has for a while, and brings it back when one does. A *failover* is the same, but
 * that the model goes because its GPU is lost, and comes back on the next device. Any thread may call these.
 */
#pragma once

#include "chat/model.h"

typedef struct residency residency;

/* What the server tells of its model, which must not need the model to be loaded. */
typedef struct model_facts {
    char architecture[64];
    char packing[64];
    char kernels[256];
    const char *device; /* its name in the device table */
    bool can_fail_over; /* `auto` chose it, and has a later one */
    int context;
    int max_streams;
    int fixed_block;
    bool proposes[PROPOSERS];
    bool chat;
    bool reasons;
    bool vision;
    size_t block_bytes[BLOCK_KINDS];
    size_t request_bytes;

    bool loaded; /* if not, the rest are 0 */
    size_t weight_bytes;
    size_t memory_for_blocks;
    host_weights host; /* those of a GPU's weights that are not on it */
} model_facts;

/* Takes over the model, even if it fails. `any_device` allows failovers. */
mach_status residency_open(mach_model *model, bool any_device, residency **out, mach_err *err);
void residency_close(residency *r); /* and the model; nobody may hold it */

/* One request's claim on the model. All zero is none. */
typedef struct model_hold {
    residency *residency;
    uint64_t failed_loads;     /* when it was made */
    struct resident *resident; /* what hold_get gave; or NULL */
} model_hold;

model_hold residency_hold(residency *r);
model_hold hold_copy(const model_hold *h); /* of one that has its model */
void hold_release(model_hold *h);

/* Does not wait: `*model` is NULL until it is loaded, and then lasts as long as the hold. Fails if loading
 * did. */
mach_status hold_get(model_hold *h, mach_model **model, mach_err *err);

/* Whether this failure of the holder's request means a failover. If so, no later hold gets the same model. */
bool hold_fails_over(const model_hold *h, const mach_err *failure);

model_facts residency_facts(residency *r);
engine_stats residency_statistics(residency *r); /* the counters run on through unloads */

/* Fails as engine_health does, and goes on doing so until a failover is complete. */
mach_status residency_health(residency *r, mach_err *err);

/* ---- For the owner's thread ---- */

/* Closes the model if nobody has held it for this long, and says whether it did. */
bool residency_unload_if_idle(residency *r, double seconds);

/* Closes the models of lost GPUs that nobody holds any more, and says whether none is left. */
bool residency_close_lost(residency *r);

/* Whether a load is due: on the next device, or on the same for a request that waits. Answer with one of the
 * two functions that follow. */
bool residency_is_failing_over(residency *r);
bool residency_is_awaited(residency *r);
void residency_restore(residency *r, mach_model *model);
void residency_refuse(residency *r, const mach_err *why);
