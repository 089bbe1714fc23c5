/* For commands that run long: opening the model that the command line names, and noticing a signal. */
#pragma once

#include "chat/model.h"
#include "cli/options.h"

/* Downloads the model first, if need be. */
mach_status load_model(const cli_options *options, mach_model **out, mach_error *err);

/* From now on the signal is only remembered. A second one ends the process, unless this is called again. */
void interrupt_catch(int signal_number);

/* Whether a caught signal has come since the last interrupt_catch. */
bool interrupt_pending(void);
