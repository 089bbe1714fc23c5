/* The disk tier as the engine sees it: queues of block tables to save and to load, each with a thread that
 * does the file work. Only the engine's thread may use the device, so they ask it for each run of blocks,
 * between steps. All but the last two functions are for that thread. */
#pragma once

#include "engine/engine.h"
#include "engine/kv_cache.h"
#include "engine/weights_guard.h"

typedef struct disk_tier disk_tier;

enum { MAX_QUEUED_SAVES = 16 }; /* a further one is dropped */

/* The device stands still while a save copies its blocks. So after each copy, steps have this many times as
 * long to themselves. */
enum { SAVE_REST_FACTOR = 50 };

/* Asks to be served. Called on the tier's threads, with no lock held. */
typedef struct waker {
    void *self;
    void (*wake)(void *self);
} waker;

/* A folder that cannot be written is no failure, only a warning. */
mach_status disk_open(const cache_options *options, const char *draft_folder /* or NULL */, kv_cache *blocks,
                      weights_guard *guard, waker wake_engine, disk_tier **out, mach_err *err);
void disk_close(disk_tier *d); /* drops what is queued; takes NULL */

/* Both pin the block table's blocks and copy its tokens, and return whether it was queued. */
bool disk_save(disk_tier *d, const block_table *table, const int32_t *tokens);
bool disk_load(disk_tier *d, const block_table *into, const int32_t *tokens, int first_page, void *owner);

/* As disk_save, for block tables that come the latest first: each counts as older than the one before, and
 * does not push it out. */
bool disk_save_older(disk_tier *d, const block_table *table, const int32_t *tokens);

/* Both unpin the blocks at once. The second returns whether there were any. */
void disk_cancel_load(disk_tier *d, const void *owner);
bool disk_drop_saves(disk_tier *d);

typedef struct disk_outcome {
    void *owner;
    int length; /* that of the block table; after a failure, that of a shorter snapshot to try, or 0 */
} disk_outcome;

/* Each copies the run of blocks that its thread has asked for, and never waits for the disk. The first
 * returns whether a load has ended. While the engine is `busy` with steps, the second waits until a save is
 * due. */
bool disk_serve_loads(disk_tier *d, disk_outcome *load);
void disk_serve_saves(disk_tier *d, bool busy);
bool disk_save_is_due(disk_tier *d);

bool disk_busy(const disk_tier *d);

/* For any thread. The first reads the folder, as store_find. */
int disk_find(const disk_tier *d, const int32_t *tokens, int count);
disk_stats disk_statistics(disk_tier *d);
