/* Runs one short, seeded sequence on a device, for `mach doctor`: to compare its logits with another
 * device's, and to time it. */
#pragma once

#include "backend/backend.h"

/* The last rows of a prefill, and then as many that are decoded one at a time. */
enum { PHASE_ROWS = 8, TESTED_ROWS = 2 * PHASE_ROWS };

typedef struct device_test {
    float *logits;       /* [TESTED_ROWS][config.vocab]; the caller frees them, even after a failure */
    double prefill_rate; /* tokens a second; both 0 unless it was timed */
    double decode_rate;
} device_test;

/* Fails as backend_open does, or with MACH_ERR_DEVICE if a step fails or gives logits that are not finite. */
mach_status device_test_run(const weights *w, const device_type *device, int threads, bool timed,
                            device_test *out, mach_err *err);

/* Of the rows' relative errors, in the Euclidean norm. Each phase has its own kernels, and so its own median.
 */
typedef struct logit_error {
    double prefill_median;
    double decode_median;
    double worst;
} logit_error;

logit_error device_test_compare(const device_test *tested, const device_test *judge, int vocab);
