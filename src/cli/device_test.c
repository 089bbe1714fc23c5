/* The tokens are random, and the same on every device. */
#include "cli/device_test.h"

#include <stdlib.h>

#include "base/platform.h"
#include "convert/runner.h"

enum {
    TESTED_PREFILL = 20, /* tokens; more than a GPU's smallest tile of rows */
    TIMED_PREFILL = 128,
    TIMED_DECODE = 16,
    CONTEXT = TIMED_PREFILL + TIMED_DECODE,
};

/* Computes `rows` tokens from `position` on, with outputs for the last `scored`. `logits` may be NULL. */
static mach_status run_rows(const runner *r, int position, int rows, int scored, float *logits,
                            mach_err *err) {
    const int vocab = r->b->weights->config.vocab;
    int32_t tokens[CONTEXT];
    step_output outputs[PHASE_ROWS];
    sample_result results[PHASE_ROWS];
    for (int i = 0; i < rows; i++)
        tokens[i] = (int32_t)(random_word(0, (uint64_t)position + i) % (uint64_t)vocab);
    for (int i = 0; i < scored; i++)
        outputs[i] = (step_output){.row = rows - scored + i,
                                   .sampling = {.top_p = 1, .repetition_penalty = 1},
                                   .forced = -1,
                                   .logprobs = -1};
    step_span span = runner_span(r, 0, position, rows);
    step s = {.tokens = tokens,
              .spans = &span,
              .outputs = outputs,
              .rows = rows,
              .span_count = 1,
              .output_count = scored};
    TRY(decoder_step(r->b, &s, results, err));
    for (int i = 0; i < scored; i++) {
        if (results[i].token < 0) return FAIL(err, MACH_ERR_DEVICE, "its logits are not finite");
        if (logits) TRY(r->b->ops->read_logits(r->b, i, logits + (size_t)i * vocab, err));
    }
    return MACH_OK;
}

static mach_status collect_logits(const runner *r, float *logits, mach_err *err) {
    const size_t vocab = (size_t)r->b->weights->config.vocab;
    TRY(run_rows(r, 0, TESTED_PREFILL, PHASE_ROWS, logits, err));
    for (int i = 0; i < PHASE_ROWS; i++)
        TRY(run_rows(r, TESTED_PREFILL + i, 1, 1, logits + (PHASE_ROWS + i) * vocab, err));
    return MACH_OK;
}

static mach_status time_sequence(const runner *r, device_test *out, mach_err *err) {
    double start = platform_seconds();
    TRY(run_rows(r, 0, TIMED_PREFILL, 1, NULL, err));
    double prefilled = platform_seconds();
    for (int position = TIMED_PREFILL; position < CONTEXT; position++)
        TRY(run_rows(r, position, 1, 1, NULL, err));
    out->prefill_rate = TIMED_PREFILL / (prefilled - start);
    out->decode_rate = TIMED_DECODE / (platform_seconds() - prefilled);
    return MACH_OK;
}

mach_status device_test_run(const weights *w, const device_type *device, int threads, bool timed,
                            device_test *out, mach_err *err) {
    *out = (device_test){.logits = calloc((size_t)TESTED_ROWS * w->config.vocab, sizeof(float))};
    if (!out->logits) return FAIL_MEMORY(err);
    runner r;
    backend_options options = {
        .device = device->name, .threads = threads, .context = CONTEXT, .max_outputs = PHASE_ROWS};
    mach_status status = runner_open(w, options, 1, &r, err);
    if (status == MACH_OK) status = collect_logits(&r, out->logits, err);
    /* The first run faults pages in and compiles shaders, so the second is the one that counts. */
    for (int run = 0; timed && run < 2 && status == MACH_OK; run++) status = time_sequence(&r, out, err);
    runner_close(&r);
    return status;
}

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

logit_error device_test_compare(const device_test *tested, const device_test *judge, int vocab) {
    double errors[TESTED_ROWS];
    for (size_t row = 0; row < TESTED_ROWS; row++) {
        double difference = 0, size = 0;
        for (size_t i = row * vocab; i < (row + 1) * vocab; i++) {
            difference += pow((double)tested->logits[i] - judge->logits[i], 2);
            size += pow(judge->logits[i], 2);
        }
        errors[row] = difference > 0 ? sqrt(difference / size) : 0;
    }
    double *prefill = errors, *decode = errors + PHASE_ROWS;
    qsort(prefill, PHASE_ROWS, sizeof *errors, compare_doubles);
    qsort(decode, PHASE_ROWS, sizeof *errors, compare_doubles);
    return (logit_error){.prefill_median = prefill[PHASE_ROWS / 2],
                         .decode_median = decode[PHASE_ROWS / 2],
                         .worst = fmax(prefill[PHASE_ROWS - 1], decode[PHASE_ROWS - 1])};
}
