/* `mach convert`: packs a plain checkpoint. */
#include "convert/convert.h"

#include <signal.h>
#include <stdio.h>

#include "base/number.h"
#include "base/platform.h"
#include "base/progress.h"
#include "cli/command.h"
#include "convert/staging.h"
#include "hub/hub.h"

static atomic_bool interrupted;

static void on_signal(int signal_number) {
    (void)signal_number;
    interrupted = true;
}

/* The first signal lets the conversion clean up, and a second ends it at once. */
static void signals_catch(void) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND | SA_RESTART}, before;
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (sigaction(endings[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(endings[i], &action, NULL);
    signal(SIGXFSZ, SIG_IGN); /* the write then fails, with a message */
}

mach_status command_convert(const cli_options *options, mach_error *err) {
    if (!options->out) return FAIL(err, MACH_ERR_ARGUMENT, "name the folder for the pack with --out DIR");
    TRY(staging_check(options->out, err)); /* before a long download */
    path source;
    TRY(hub_resolve(options->model, &source, err));

    signals_catch();
    double started = platform_seconds();
    convert_report report;
    TRY(convert_run(&(convert_options){source.text, options->out, options->threads, &interrupted}, &report,
                    err));
    printf("wrote %s: %.1f million weights in %s, %.0f s\n", options->out, (double)report.weights / 1e6,
           bytes_text(report.bytes).text, platform_seconds() - started);
    return MACH_OK;
}
