/* One-line messages on standard error. Any thread may call these. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

typedef enum { LOG_INFO, LOG_WARNING, LOG_ERROR } log_level;

/* Messages below `level` are dropped. The default is LOG_WARNING, which suits a library. */
void log_set_level(log_level level);
bool log_enabled(log_level level);

void log_info(const char *format, ...) PRINTF_LIKE(1);
void log_warning(const char *format, ...) PRINTF_LIKE(1);
void log_error(const char *format, ...) PRINTF_LIKE(1);
