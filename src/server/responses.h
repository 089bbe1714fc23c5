/* OpenAI's Responses API. Nothing is stored, so each request brings its whole history. */
#pragma once

#include "server/dialect.h"

/* Reads all of a request into the exchange's own. */
mach_status responses_read(exchange *x, field body);
