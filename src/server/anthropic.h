/* Anthropic's Messages API. */
#pragma once

#include "server/dialect.h"

/* Reads all of a request into the exchange's own. */
mach_status anthropic_read(exchange *x, field body);
