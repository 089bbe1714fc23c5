/* The prefix cache as the scheduler sees it, over its tiers in memory and on disk: where a sequence resumes,
 * and the snapshots that it leaves. For the engine's thread only. */
#pragma once

#include "engine/disk/tier.h"
#include "engine/generation.h"
#include "engine/radix_cache.h"

typedef struct prefix_cache {
    radix_cache memory;
    disk_tier *disk; /* owned; NULL unless one is attached */
    uint64_t hits;
    uint64_t disk_hits;
    uint64_t misses;
    uint64_t cached_tokens;
} prefix_cache;

/* `budget` is in bytes of device memory, and 0 turns the cache off. */
void prefix_cache_init(prefix_cache *cache, kv_cache *kv, size_t budget);

/* Gives the disk tier a few seconds to write the latest snapshots, closes it, and empties the cache. */
void prefix_cache_close(prefix_cache *cache);

/* Drops every snapshot in memory, written or not: what a lost device holds must never reach the disk. */
void prefix_cache_discard(prefix_cache *cache);

/* Where a sequence would resume now. Valid until the cache changes. */
typedef struct resume_point {
    prefix_match match; /* in memory */
    int disk_tokens;    /* the prefix on disk, if that is longer; else 0 */
} resume_point;

resume_point prefix_cache_find(prefix_cache *cache, const sequence *q);

/* Whether `q` should wait, because a running sequence is about to compute or load much more of its prompt. If
 * so, that sequence is made to leave a snapshot where the two diverge. */
bool prefix_cache_await_shared(prefix_cache *cache, const sequence *q, const resume_point *from,
                               sequence *const *running, int count);

/* Gives the sequence the blocks for all its tokens, as block_table_fork does. If `from->disk_tokens`, the
 * disk tier then fills them, and the sequence must not run until prefix_cache_poll returns it. */
mach_status prefix_cache_start(prefix_cache *cache, sequence *q, const resume_point *from, int headroom,
                               mach_err *err);

/* Lets the disk tier use the device, and returns a sequence whose load has ended, or NULL. If the load
 * failed, its table is empty and it must start again. */
sequence *prefix_cache_poll(prefix_cache *cache);

/* Takes a snapshot at each snapshot point that the sequence has reached. */
mach_status prefix_cache_take_snapshots(prefix_cache *cache, sequence *q, mach_err *err);

/* For a sequence that stops running: caches what it has computed, and clears its table. */
void prefix_cache_release(prefix_cache *cache, sequence *q);

cache_stats prefix_cache_statistics(const prefix_cache *cache);
