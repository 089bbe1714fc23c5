/* How sequences use the prefix cache and its disk tier: where each starts, and what it leaves behind. For the
 * engine's thread only. */
#pragma once

#include "engine/cache.h"
#include "engine/disk/tier.h"
#include "engine/generation.h"

/* Starts as all zero but for the cache's first two members and `disk`. A budget of 0 turns it off. */
typedef struct reuse {
    cache cache;
    disk_tier *disk; /* or NULL */
    uint64_t hits, disk_hits, misses, cached_tokens;
} reuse;

/* Where a sequence would start now. Valid until the cache changes. */
typedef struct origin {
    cache_match match; /* in memory */
    int stored;        /* tokens on disk, if that is further; else 0 */
} origin;

origin reuse_find(reuse *r, const sequence *q);

/* Whether one of the running sequences is about to compute or load much more of this prompt. If so it will
 * leave a snapshot there, which is worth waiting for. */
bool reuse_follow(reuse *r, const sequence *q, const origin *from, sequence *const *running, int count);

/* Gives the sequence the blocks for all its tokens, as history_fork does. If `from->stored`, the disk tier
 * then fills them, and the sequence must not run until reuse_poll returns it. */
mach_status reuse_start(reuse *r, sequence *q, const origin *from, int spare, mach_error *err);

/* Lets the disk tier use the device, and returns a sequence whose loading has ended, or NULL. If the loading
 * failed, its history is empty and it must start again. */
sequence *reuse_poll(reuse *r);

/* Takes snapshots at the marks that the sequence has reached. */
mach_status reuse_advance(reuse *r, sequence *q, mach_error *err);

/* For a sequence that stops running: keeps what it has computed, and clears its history. */
void reuse_leave(reuse *r, sequence *q);

/* Gives the disk tier a few seconds to write the latest snapshots, closes it, and empties the cache. */
void reuse_close(reuse *r);

cache_stats reuse_statistics(const reuse *r);
