/* Opens a back end, and gives each sequence its own blocks for good. */
#include "convert/runner.h"

#include <stdlib.h>

mach_status runner_open(const weights *w, backend_options options, int streams, runner *out,
                        mach_error *err) {
    *out = (runner){.stream_pages = CEIL_DIV(options.context, PAGE_TOKENS)};
    TRY(backend_open(w, &options, &out->b, err));
    backend *b = out->b;
    size_t each = out->stream_pages * b->block_bytes[BLOCK_PAGE] + b->block_bytes[BLOCK_STATE];
    out->streams = (int)MAX(MIN(b->memory_for_blocks / 2 / each, (size_t)streams), 1);
    int pages = out->streams * out->stream_pages;
    if (!(out->pages = calloc((size_t)pages, sizeof *out->pages))) return FAIL_MEMORY(err);
    for (int i = 0; i < pages; i++) out->pages[i] = i;
    if (b->block_bytes[BLOCK_PAGE]) TRY(b->ops->reserve(b, BLOCK_PAGE, pages, err));
    return b->block_bytes[BLOCK_STATE] ? b->ops->reserve(b, BLOCK_STATE, out->streams, err) : MACH_OK;
}

void runner_close(runner *r) {
    if (r->b) r->b->ops->close(r->b);
    free(r->pages);
}
