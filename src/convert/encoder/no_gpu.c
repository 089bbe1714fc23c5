/* Stands in for gpu.c in a build without CUDA. */
#include "convert/encoder/gpu.h"

mach_status encoder_gpu_open(const shape_table *shapes, pool *threads, encoder_gpu **out, mach_err *err) {
    (void)shapes, (void)threads;
    *out = NULL;
    return FAIL(err, MACH_ERR_NOT_FOUND, "this build has no CUDA");
}

void encoder_gpu_close(encoder_gpu *g) {
    (void)g;
}

bool encoder_gpu_ldlq(encoder_gpu *g, const ldlq_args *s) {
    (void)g, (void)s;
    return false;
}

bool encoder_gpu_gemm(encoder_gpu *g, const gemm_args *p, bool from_zero) {
    (void)g, (void)p, (void)from_zero;
    return false;
}
