/* The encoder's heavy arithmetic on an NVIDIA GPU, with the bits that the CPU gives. Nothing stays there from
 * one call to the next, so whatever a GPU cannot do, the CPU can do in its place. */
#pragma once

#include "base/error.h"
#include "base/pool.h"
#include "convert/encoder/gemm.h"
#include "convert/encoder/ldlq.h"

/* One thread at a time may use it. The work of several overlaps. */
typedef struct encoder_gpu encoder_gpu;

/* It borrows both arguments, and copies operands with `threads`. Fails with MACH_ERR_NOT_FOUND if this build
 * or machine has no GPU. */
mach_status encoder_gpu_open(const shape_table *shapes, pool *threads, encoder_gpu **out, mach_err *err);
void encoder_gpu_close(encoder_gpu *g); /* takes NULL */

/* These return false, and write nothing, if `g` is NULL or has ever failed. A first failure gets a warning.
 */

bool encoder_gpu_ldlq(encoder_gpu *g, const ldlq_args *s);                 /* for the experts' code */
bool encoder_gpu_gemm(encoder_gpu *g, const gemm_args *p, bool from_zero); /* which takes c to be zero */
