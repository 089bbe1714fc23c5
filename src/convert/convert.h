/* Packs a plain checkpoint. See docs/convert.md. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define ALREADY_PACKED "%s is already packed; serve it as it is, or convert the plain model it came from"

typedef struct convert_options {
    const char *source, *target; /* folders; the second must be absent or empty */
    int threads;                 /* 0 for one a core. The pack's bytes do not depend on it */
    bool (*cancelled)(void);     /* asked often, by any thread */
} convert_options;

typedef struct convert_report {
    uint64_t weights, bytes; /* that were coded, and of the whole pack */
} convert_report;

/* After a failure the target holds nothing new. */
mach_status convert_run(const convert_options *options, convert_report *report, mach_error *err);
