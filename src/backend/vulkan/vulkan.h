/* The Vulkan back end. See docs/vulkan.md. */
#pragma once

#include <stdio.h>

#include "backend/backend.h"

/* A software renderer is far slower than the CPU back end, and serves only tests. */
typedef enum { VULKAN_ANY_DEVICE, VULKAN_REAL_GPU } vulkan_choice;

mach_status vulkan_probe(vulkan_choice choice, size_t *memory_free, mach_error *err);

/* Measures the model. `load` then uploads it, and fails if the self-test does. */
mach_status vulkan_open(const weights *w, const backend_options *options, backend **out, mach_error *err);

/* For tests and benchmarks, between vulkan_open and `load`: whether shaders use the integer dot product.
 * False if the device has none. */
bool vulkan_use_integer_dot(backend *b, bool use);

/* For benchmarks. One call starts timing, and the next prints the mean of the `steps` between them. */
mach_status vulkan_profile(backend *b, FILE *out, int steps, mach_error *err);
