/* The output folder. A pack is built in a hidden folder inside it, so on the same disk even if the output is
 * a mount point, and is renamed into place when whole. Nothing that the user put there is ever replaced.
 * The hidden folder outlives an interruption, with a *recipe* that says which conversion may resume it. */
#pragma once

#include <stdint.h>

#include "base/file.h"

typedef struct staging {
    const char *target; /* borrowed */
    path folder;        /* the hidden one, which holds the four below */
    path pack;
    path rough;    /* an uncalibrated pack, which tries 1.5 bits and may generate the text */
    path tokens;   /* the calibration text, once that pack has done its work */
    path residual; /* the calibration's residual stream */
    int lock;      /* held on the target, against another conversion */
    bool made_target;
    bool resumable;      /* the folder has its recipe */
    bool second_attempt; /* the first was given up, and the four paths lie in a subfolder */
} staging;

/* Fails unless `target` is absent or an empty folder. It changes nothing. */
mach_status staging_check(const char *target, mach_err *err);

/* Makes the folders. What an earlier conversion left stays if it had the same `recipe`. Otherwise it is
 * removed, or refused if it has finished a layer. */
mach_status staging_open(const char *target, const char *recipe, staging *out, mach_err *err);

mach_status staging_room(const staging *s, uint64_t bytes, mach_err *err); /* fails if the disk has less */

/* Stores the recipe: from here on, the work can be resumed. */
mach_status staging_begin(staging *s, const char *recipe, mach_err *err);

/* Gives up the first attempt for good, and deletes its work. It may be called again, to finish deleting. */
mach_status staging_retry(staging *s, mach_err *err);

/* Publishes the pack if `status`, that of the work, is MACH_OK. Otherwise it keeps what is worth resuming. */
mach_status staging_close(staging *s, mach_status status, mach_err *err);
