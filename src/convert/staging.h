/* The output folder. A pack is built in a hidden folder inside it, so on the same disk even if the output is
 * a mount point, and is renamed into place when whole. Nothing that the user put there is ever replaced. */
#pragma once

#include <stdint.h>

#include "base/file.h"

typedef struct staging {
    const char *target; /* borrowed */
    path folder;        /* where to write */
    int lock;           /* held on the target, against another conversion */
    bool made_target;
} staging;

/* Fails unless `target` is absent or an empty folder. It changes nothing. */
mach_status staging_check(const char *target, mach_error *err);

/* Makes the folders, and sees that the disk has room for `bytes`. What a killed conversion left is removed.
 */
mach_status staging_open(const char *target, uint64_t bytes, staging *out, mach_error *err);

/* Publishes the pack if `status`, that of the work, is MACH_OK, and otherwise removes it. */
mach_status staging_close(staging *s, mach_status status, mach_error *err);
