/* One-line messages on standard error. */
#include "base/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

static atomic_int threshold = LOG_WARNING;

void log_set_level(log_level level) {
    threshold = (int)level;
}

bool log_enabled(log_level level) {
    return (int)level >= threshold;
}

__attribute__((format(printf, 2, 0))) static void log_line(log_level level, const char *format,
                                                           va_list args) {
    static const char *const labels[] = {
        [LOG_INFO] = "", [LOG_WARNING] = "warning: ", [LOG_ERROR] = "error: "};
    if (!log_enabled(level)) return;
    char line[5000];
    vsnprintf(line, sizeof line, format, args);
    for (char *c = line; *c; c++) /* quoted text can neither forge a line nor steer the terminal */
        if ((unsigned char)*c < ' ' || *c == 0x7F) *c = ' ';
    fprintf(stderr, "%s%s\n", labels[level], line);
}

void log_info(const char *format, ...) {
    va_list args;
    va_start(args, format);
    log_line(LOG_INFO, format, args);
    va_end(args);
}

void log_warning(const char *format, ...) {
    va_list args;
    va_start(args, format);
    log_line(LOG_WARNING, format, args);
    va_end(args);
}

void log_error(const char *format, ...) {
    va_list args;
    va_start(args, format);
    log_line(LOG_ERROR, format, args);
    va_end(args);
}
