/* The decoder of every supported architecture, written once against the back-end interface. */
#pragma once

#include "backend/backend.h"

/* Runs one step, and fills results[s->output_count]. It allocates nothing. */
mach_status decoder_step(backend *b, const step *s, sample_result *results, mach_error *err);
