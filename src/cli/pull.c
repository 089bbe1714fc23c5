/* `mach pull`: downloads or updates a model, and prints the folder that holds it. */
#include <inttypes.h>
#include <stdio.h>

#include "base/progress.h"
#include "chat/json_text.h"
#include "cli/command.h"
#include "hub/hub.h"

static void begin_object(const char *key, const char *text) {
    buffer quoted = {0};
    json_quote_text(&quoted, text);
    printf("{\"%s\":%s", key, quoted.failed ? "null" : quoted.data);
    buffer_free(&quoted);
}

static void print_progress(const progress *p) {
    begin_object("task", p->label);
    printf(",\"done\":%" PRIu64 ",\"total\":%" PRIu64 "}\n", p->done, p->total);
    fflush(stdout);
}

mach_status command_pull(const cli_options *options, mach_error *err) {
    if (options->json) progress_redirect(print_progress);
    path directory;
    TRY(hub_pull(options->model, &directory, err));
    if (options->json) begin_object("directory", directory.text);
    puts(options->json ? "}" : directory.text);
    return MACH_OK;
}
