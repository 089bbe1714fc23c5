/* The text of --help, on standard output. */
#pragma once

#include "cli/command.h"

void help_print_overview(const command *commands, size_t count);
void help_print_command(const command *c);
