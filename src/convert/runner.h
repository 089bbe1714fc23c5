/* A back end with room for a few short sequences, for work that needs no scheduler and no cache. */
#pragma once

#include "model/decoder.h"

typedef struct runner {
    backend *b;
    int streams;
    int32_t *pages; /* [streams][stream_pages] */
    int stream_pages;
} runner;

/* Sequences have up to `options.context` tokens. There may be fewer `streams` than wanted, but at least one.
 * The caller closes `out`, even after a failure. */
mach_status runner_open(const weights *w, backend_options options, int streams, runner *out, mach_error *err);
void runner_close(runner *r);

static inline step_span runner_span(const runner *r, int stream, int position, int rows) {
    return (step_span){.rows = rows,
                       .position = position,
                       .state = stream,
                       .pages = r->pages + (size_t)stream * r->stream_pages};
}
