/* `mach pull`: downloads or updates a model, and prints the folder that holds it. */
#include <stdio.h>

#include "cli/command.h"
#include "hub/hub.h"

mach_status command_pull(const cli_options *options, mach_error *err) {
    path directory;
    TRY(hub_pull(options->model, &directory, err));
    puts(directory.text);
    return MACH_OK;
}
