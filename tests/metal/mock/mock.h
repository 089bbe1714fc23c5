/* A strict mock of the Objective-C runtime and of Metal, which the back end opens in their place. It ends the
 * process at anything that Apple's documentation forbids, and at exit if an object has leaked. Behind it is a
 * GPU (executor.h): the emulator, or NVIDIA's.
 *
 * Below is what tests and benchmarks may ask of it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

/* The Mac that it pretends to be. All zero is a sound one, with macOS 15. */
typedef struct mock_mac {
    bool has_no_gpu;
    bool is_intel;
    int macos;                /* the major version */
    size_t working_set_bytes; /* if not the GPU's own */
    size_t max_buffer_bytes;
    size_t memory_bytes; /* allocations fail beyond it */
    bool refuses_no_copy;
    const char *compiler_log; /* the kernels do not compile, with this log */
    const char *bad_pipeline; /* the function of this name makes no pipeline */
    unsigned max_threads;     /* of every pipeline */
    const char *idle_kernel;  /* the function of this name does nothing, as if miscompiled */
    bool is_idle;             /* no kernel does anything, for tests that only count */
    int kill_error;           /* every command buffer ends with this MTLCommandBufferError */
} mock_mac;

/* Tests may change it between calls. A whole program takes `compiler_log` from MOCK_METAL_COMPILER_LOG, and
 * has a `kill_error` once the file that MOCK_METAL_KILL_FILE names is there. */
extern mock_mac mock;

typedef struct mock_counts {
    size_t dispatches;
    size_t barriers;
    size_t command_buffers;
    size_t allocated_bytes; /* of the buffers that exist, but for the mapped */
    size_t mapped_bytes;
    size_t mapped_buffers;
} mock_counts;

mock_counts mock_count(void);

/* One call starts timing each kernel, and the next prints the mean of the `steps` between them. */
void mock_profile(FILE *out, int steps);
