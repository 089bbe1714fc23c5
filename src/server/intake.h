/* Bounds the memory that all connections together take for requests that have not reached the engine yet:
 * first their bodies, and then the work of preparing them. Any thread may use it. */
#pragma once

#include <stdatomic.h>

#include "base/buffer.h"
#include "base/gate.h"

typedef struct intake {
    atomic_size_t max_body_bytes;
    atomic_size_t body_bytes;
    atomic_size_t max_small_cost;
    gate large;
    gate small;
} intake;

void intake_init(intake *in, size_t bytes);
void intake_resize(intake *in, size_t bytes);
void intake_destroy(intake *in);

/* Counts `more` bytes of a body that has `size` so far. Waiting here would let a slow upload hold up the
 * others, so without room it fails with MACH_ERR_BUSY, and counts nothing. */
mach_status intake_receive(intake *in, size_t size, size_t more, mach_err *err);
void intake_release(intake *in, size_t size);

/* The memory that parsing, rendering and tokenizing a body may take, and the gate to enter for it. */
typedef struct intake_claim {
    gate *gate;
    size_t cost;
} intake_claim;

intake_claim intake_claim_for(intake *in, const buffer *body);
