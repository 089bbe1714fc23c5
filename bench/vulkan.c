/* Where a step's time goes on the Vulkan back end, by timestamps on the GPU. gpu_steps.h explains the cases.
 *
 *     bench_vulkan [--no-matrices | --no-integer-dot] [--layers N] STREAMSxROWS@DEPTH...
 *
 * The first does without cooperative matrices, and the second without the integer dot product too. */
#include "backend/vulkan/vulkan.h"

#include "gpu_steps.h"

static void avoid_integer_dot(backend *b) {
    vulkan_avoid_matrices(b);
    vulkan_use_integer_dot(b, false);
}

int main(int argc, char **argv) {
    gpu_bench bench = {.device = "vulkan", .profile = vulkan_profile};
    if (argc > 1 && strcmp(argv[1], "--no-matrices") == 0) bench.prepare = vulkan_avoid_matrices;
    if (argc > 1 && strcmp(argv[1], "--no-integer-dot") == 0) bench.prepare = avoid_integer_dot;
    return gpu_bench_main(&bench, argv + 1 + (bench.prepare != NULL));
}
