/* What the log and the progress bar write when standard error is no terminal. */
#include <fcntl.h>

#include "base/log.h"
#include "base/progress.h"
#include "scratch.h"

static void assert_writes(log_level level, void (*action)(void), const char *expected) {
    int saved = dup(STDERR_FILENO), file = open("stderr", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (saved < 0 || file < 0) abort();
    dup2(file, STDERR_FILENO);
    log_set_level(level);
    action();
    dup2(saved, STDERR_FILENO);
    close(saved);
    close(file);
    buffer text = {0};
    assert_int_equal(file_read_text("stderr", 1000, &text, NULL), MACH_OK);
    assert_string_equal(text.data, expected);
    buffer_free(&text);
}

static void log_each_level(void) {
    log_info("a");
    log_warning("%s", "b\nerror: forged");
    log_error("c");
}

static void log_has_levels_and_single_lines(void **state) {
    (void)state;
    assert_writes(LOG_INFO, log_each_level, "a\nwarning: b error: forged\nerror: c\n");
    assert_writes(LOG_ERROR, log_each_level, "error: c\n");
}

static void count_to_the_end(void) {
    progress bar = progress_start("packing", PROGRESS_PERCENT, 25, 100);
    for (uint64_t done = 25; done <= 100; done++) progress_update(&bar, done);
    progress_finish(&bar);
}

static void bar_is_a_few_lines_and_silent_in_a_library(void **state) {
    (void)state;
    assert_writes(LOG_INFO, count_to_the_end, "packing: 25%\npacking: 100%\n");
    assert_writes(LOG_WARNING, count_to_the_end, "");
}

static void sizes_read_well(void **state) {
    (void)state;
    assert_string_equal(bytes_text(999).text, "999 B");
    assert_string_equal(bytes_text(999999).text, "1.0 MB");
    assert_string_equal(bytes_text(7600000000).text, "7.6 GB");
    assert_string_equal(bytes_text(UINT64_MAX).text, "18.4 EB");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(log_has_levels_and_single_lines),
        scratch_test(bar_is_a_few_lines_and_silent_in_a_library),
        cmocka_unit_test(sizes_read_well),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
