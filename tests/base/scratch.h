/* cmocka, and a fixture that runs a test inside an empty temporary folder. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/file.h"

#define scratch_test(function) cmocka_unit_test_setup_teardown(function, scratch_enter, scratch_leave)

#define assert_contains(text, part)                                                                          \
    do {                                                                                                     \
        if (!strstr(text, part)) fail_msg("\"%s\" lacks \"%s\"", text, part);                                \
    } while (0)

static inline int scratch_enter(void **state) {
    static path folder;
    const char *parent = getenv("TMPDIR");
    *state = folder.text;
    if (path_format(&folder, NULL, "%s/mach-XXXXXX", parent ? parent : "/tmp") != MACH_OK) return -1;
    return mkdtemp(folder.text) ? chdir(folder.text) : -1;
}

static inline int scratch_leave(void **state) {
    return chdir("/") == 0 && directory_remove(*state, NULL) == MACH_OK ? 0 : -1;
}

static inline void scratch_write(const char *name, const char *text) {
    assert_int_equal(directory_make_above(name, NULL), MACH_OK);
    assert_int_equal(file_write(name, text, strlen(text), NULL), MACH_OK);
}
