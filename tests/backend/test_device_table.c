/* The device table, and the order in which `auto` tries its rows. */
#include "backend/harness.h"

static void the_help_names_every_device_and_no_other(void **state) {
    (void)state;
    size_t length = strlen("auto");
    for (const device_type *type = device_table; type < device_table + device_count; type++) {
        assert_non_null(strstr(DEVICE_NAMES, type->name));
        length += strlen("|") + strlen(type->name);
    }
    assert_int_equal(strlen(DEVICE_NAMES), length);
}

static void an_unknown_name_is_an_error(void **state) {
    (void)state;
    checkpoint *c = open_checkpoint(NULL);
    const char *const names[] = {"", "tpu", "CPU", "cp", "cpu "};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        backend *b;
        mach_err err;
        backend_options options = {.device = names[i]};
        assert_int_equal(backend_open(checkpoint_weights(c), &options, &b, &err), MACH_ERR_NOT_FOUND);
        assert_non_null(strstr(err.message, "there is no device"));
    }
    checkpoint_close(c);
}

typedef struct attempts {
    const device_type *types[MAX_DEVICE_TYPES];
    int count;
} attempts;

static mach_status refuse(void *context, const device_info *device, mach_err *err) {
    attempts *a = context;
    a->types[a->count++] = device->type;
    return FAIL(err, MACH_ERR_MEMORY, "refused");
}

static void auto_tries_the_listed_devices_and_ends_with_the_cpu(void **state) {
    (void)state;
    attempts tried = {0};
    device_info listed[MAX_DEVICE_TYPES];
    assert_int_equal(device_choose((device_choice){0}, refuse, &tried, NULL), MACH_ERR_MEMORY);
    assert_int_equal(tried.count, device_list(listed));
    for (int i = 0; i < tried.count; i++) {
        assert_ptr_equal(tried.types[i], listed[i].type);
        assert_int_equal(listed[i].type->is_gpu, i < tried.count - 1);
        assert_false(listed[i].type->is_reference);
    }
}

static void after_a_lost_gpu_auto_tries_only_later_devices(void **state) {
    (void)state;
    for (const device_type *lost = device_table; lost->is_gpu; lost++) {
        attempts tried = {0};
        assert_int_equal(device_choose((device_choice){.lost = lost}, refuse, &tried, NULL), MACH_ERR_MEMORY);
        assert_true(tried.types[0] > lost);
        assert_string_equal(tried.types[tried.count - 1]->name, "cpu");
    }
}

static bool plugged_in;

static bool has_card(void) {
    return plugged_in;
}

static void nothing_is_to_be_installed_for_hardware_that_is_not_there(void **state) {
    (void)state;
    const device_type type = {
        .label = "CUDA", .build_needs = "the toolkit", .has_hardware = has_card, .hardware = "such card"};
    for (int i = 0; i < 4; i++) {
        const device_query query = {.by_name = i / 2};
        plugged_in = i % 2;
        device_info device;
        mach_err err;
        assert_int_equal(device_type_probe(&type, &query, &device, &err), MACH_ERR_NOT_FOUND);
        assert_non_null(strstr(err.message, i ? "install the toolkit" : "this machine has no such card"));
    }
}

static void a_cap_covers_the_drivers_share_and_only_gpus(void **state) {
    (void)state;
    static const device_type gpu = {.is_gpu = true}, cpu = {0};
    device_info device = {.type = &gpu, .memory_free = 1000, .driver_bytes = 100};
    const size_t cases[][2] = {{0, 1000}, {1100, 1000}, {1099, 999}, {101, 1}, {99, 0}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const device_info capped = device_capped(&device, cases[i][0]);
        assert_int_equal(capped.memory_free, cases[i][1]);
        assert_int_equal(capped.is_capped, cases[i][1] < 1000);
    }
    device.type = &cpu;
    assert_int_equal(device_capped(&device, 1).memory_free, 1000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_help_names_every_device_and_no_other),
        cmocka_unit_test(an_unknown_name_is_an_error),
        cmocka_unit_test(auto_tries_the_listed_devices_and_ends_with_the_cpu),
        cmocka_unit_test(after_a_lost_gpu_auto_tries_only_later_devices),
        cmocka_unit_test(nothing_is_to_be_installed_for_hardware_that_is_not_there),
        cmocka_unit_test(a_cap_covers_the_drivers_share_and_only_gpus),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
