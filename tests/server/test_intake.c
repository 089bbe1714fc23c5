/* The bound on what all connections hold and prepare at once. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/cancel.h"
#include "server/intake.h"

enum { MIB = 1 << 20 };

static void large_bodies_leave_room_for_small_ones(void **state) {
    (void)state;
    intake in;
    intake_init(&in, (size_t)512 * MIB);
    for (int i = 0; i < 4; i++) assert_int_equal(intake_receive(&in, 0, (size_t)30 * MIB, NULL), MACH_OK);
    assert_int_equal(intake_receive(&in, MIB, 1, NULL), MACH_ERR_BUSY);
    for (int i = 0; i < 8; i++) assert_int_equal(intake_receive(&in, 0, MIB, NULL), MACH_OK);
    assert_int_equal(intake_receive(&in, 0, 1, NULL), MACH_ERR_BUSY);
    intake_release(&in, (size_t)30 * MIB);
    assert_int_equal(intake_receive(&in, MIB, 1, NULL), MACH_OK);
    intake_destroy(&in);
}

/* Cancels only a request that had to wait. */
static bool at_second_asking(void *count) {
    return ++*(int *)count > 1;
}

static bool has_room(intake_claim claim) {
    cancel_watch(at_second_asking, &(int){0});
    const mach_status status = gate_enter(claim.gate, claim.cost, NULL);
    cancel_watch(NULL, NULL);
    return status == MACH_OK;
}

static char zeros[8 * MIB];

static void a_large_request_waits_for_another_and_a_small_one_does_not(void **state) {
    (void)state;
    intake in;
    intake_init(&in, 0);
    const intake_claim large = intake_claim_for(&in, &(buffer){.data = zeros, .size = sizeof zeros});
    assert_true(has_room(large));
    assert_true(has_room(intake_claim_for(&in, &(buffer){.data = zeros, .size = 100000})));
    assert_false(has_room(large));
    gate_leave(large.gate, large.cost);
    assert_true(has_room(large));
    intake_destroy(&in);
}

static void a_smaller_plan_holds_back_later_requests(void **state) {
    (void)state;
    intake in;
    intake_init(&in, (size_t)512 * MIB);
    const intake_claim large = intake_claim_for(&in, &(buffer){.data = zeros, .size = sizeof zeros});
    assert_true(has_room(large));
    assert_true(has_room(large));
    assert_int_equal(intake_receive(&in, 0, (size_t)30 * MIB, NULL), MACH_OK);
    intake_resize(&in, 0);
    assert_int_equal(intake_receive(&in, 0, (size_t)30 * MIB, NULL), MACH_ERR_BUSY);
    for (int i = 0; i < 2; i++) {
        assert_false(has_room(large));
        gate_leave(large.gate, large.cost);
    }
    assert_true(has_room(large));
    intake_destroy(&in);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(large_bodies_leave_room_for_small_ones),
        cmocka_unit_test(a_large_request_waits_for_another_and_a_small_one_does_not),
        cmocka_unit_test(a_smaller_plan_holds_back_later_requests),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
