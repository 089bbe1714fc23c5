/* Calls off a long step between two layers, when a new request or a cancellation would otherwise wait for it.
 * On a CPU such a step takes seconds, and shorter ones would cost much of the speed, since each decodes every
 * expert. The states are copied first and put back, so only the time is lost. For the engine's thread only.
 */
#pragma once

#include "engine/batch.h"

/* Starts as all zero but for the first two members. */
typedef struct recall {
    block_store *blocks;
    const atomic_bool *arrival; /* a request has come since the step was planned */
    bool spent;                 /* an arrival called off the last long step, so the next is finished */

    /* During a step. */
    const batch *batch;
    bool admits;
    double start;
} recall;

/* As decoder_step, but fails with MACH_ERR_CANCELLED if it called the step off, which leaves every history as
 * it was. `admits` says whether a new request could start at once. */
mach_status recall_run(recall *r, batch *b, bool admits, mach_error *err);
