/* Stands in for gpu.c in a build without CUDA. */
#include "convert/encoder/sweep.h"

mach_status gpu_sweeper_open(const shape_table *shapes, gpu_sweeper **out, mach_error *err) {
    (void)shapes;
    *out = NULL;
    return gpu_sweep(NULL, NULL, err);
}

void gpu_sweeper_close(gpu_sweeper *g) {
    (void)g;
}

mach_status gpu_sweep(gpu_sweeper *g, const sweep *s, mach_error *err) {
    (void)g, (void)s;
    return FAIL(err, MACH_ERR_NOT_FOUND, "this build has no CUDA");
}
