/* A weighted semaphore whose waiters can be cancelled. Any thread may use it. */
#pragma once

#include <pthread.h>
#include <stddef.h>

#include "base/error.h"

typedef struct gate {
    pthread_mutex_t lock;
    pthread_cond_t freed;
    size_t capacity;
    size_t taken;
} gate;

void gate_init(gate *g, size_t capacity);
void gate_resize(gate *g, size_t capacity); /* those who are inside stay */
void gate_destroy(gate *g);

/* Waits until there is room for `weight`; one above the capacity enters alone. Fails only as cancel.h says.
 */
mach_status gate_enter(gate *g, size_t weight, mach_err *err);
void gate_leave(gate *g, size_t weight);
