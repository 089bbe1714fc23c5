/* The Vulkan back end. See docs/vulkan.md. */
#pragma once

#include <stdio.h>

#include "backend/backend.h"

/* A software renderer is far slower than the CPU back end, and serves only tests. */
typedef enum { VULKAN_ANY_DEVICE, VULKAN_REAL_GPU } vulkan_choice;

/* Its entry points in the device table. `load` fails if the self-test does. */
mach_status vulkan_probe(const device_query *query, device_info *out, mach_err *err);
mach_status vulkan_open(const backend_options *options, backend **out, mach_err *err);

/* For tests and benchmarks, between backend_create and backend_load: whether shaders use the integer dot
 * product. False if the device has none. */
bool vulkan_use_integer_dot(backend *b, bool use);

/* Likewise: makes shaders do without cooperative matrices. */
void vulkan_avoid_matrices(backend *b);

/* For benchmarks. One call starts timing, and the next prints the mean of the `steps` between them. */
mach_status vulkan_profile(backend *b, FILE *out, int steps, mach_err *err);
