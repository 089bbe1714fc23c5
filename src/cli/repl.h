/* The chat in the terminal: messages, and commands that start with a slash. */
#pragma once

#include "cli/line_editor.h"
#include "cli/session.h"

/* Until the user leaves. A turn that is refused, or that a server fails, is reported, and the chat goes on.
 */
mach_status repl_run(session *s, line_editor *editor, mach_err *err);

/* Decodes text that a user gave, and unless it is `exact` drops the line ends that close it. A fault is
 * MACH_ERR_ARGUMENT. */
mach_status input_tidy(buffer *text, bool exact, mach_err *err);
