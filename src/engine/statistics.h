/* Keeps the engine's running totals. */
#pragma once

#include "engine/batch.h"

/* For a batch that has run, before its results are handed out. */
void statistics_note_step(engine_stats *totals, const batch *b, double seconds);

/* For a wait that began at the time `since`, and ends now. */
void statistics_note_wait(wait_stats *waits, double since);
