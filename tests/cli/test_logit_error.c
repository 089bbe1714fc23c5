/* What `mach doctor` makes of two devices' logits. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "cli/device_test.h"

/* Against a judge whose one logit is always 1, with `count` rows from `first` off by a half. */
static logit_error error_with_wrong_rows(int first, int count) {
    float tested[TESTED_ROWS], judge[TESTED_ROWS];
    for (int row = 0; row < TESTED_ROWS; row++) {
        judge[row] = 1;
        tested[row] = row >= first && row < first + count ? 1.5F : 1;
    }
    return device_test_compare(&(device_test){.logits = tested}, &(device_test){.logits = judge}, 1);
}

static void a_fault_of_one_phase_shows_in_its_median(void **state) {
    (void)state;
    logit_error e = error_with_wrong_rows(0, PHASE_ROWS / 2);
    assert_true(e.prefill_median == 0.5 && e.decode_median == 0 && e.worst == 0.5);
    e = error_with_wrong_rows(PHASE_ROWS, PHASE_ROWS / 2);
    assert_true(e.prefill_median == 0 && e.decode_median == 0.5 && e.worst == 0.5);
}

static void a_few_outliers_show_only_in_the_worst_row(void **state) {
    (void)state;
    const int few = PHASE_ROWS / 2 - 1;
    const logit_error e = error_with_wrong_rows(PHASE_ROWS - few, 2 * few);
    assert_true(e.prefill_median == 0 && e.decode_median == 0 && e.worst == 0.5);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fault_of_one_phase_shows_in_its_median),
        cmocka_unit_test(a_few_outliers_show_only_in_the_worst_row),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
