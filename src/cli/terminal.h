/* The terminal on standard input: its modes, and telling keys from pastes. There is one at a time. */
#pragma once

#include <stdio.h>
#include <wchar.h>

#include "base/buffer.h"

/* All zero is a closed one. */
typedef struct terminal {
    FILE *out;      /* the same terminal, for writing */
    buffer pending; /* read, and not yet handed out */
    bool escaped;   /* the last key was Escape, so the next byte belongs to it */
    bool paused;    /* nothing followed `pending` at once */
} terminal;

/* Remembers the terminal's modes, which closing it puts back, as does a signal that ends the process. */
mach_status terminal_open(terminal *t, mach_err *err);
void terminal_close(terminal *t);

/* Turns off its echo and its line buffer, and asks it to mark pastes. */
void terminal_claim(void);

/* Waits for a key, or else for a paste, which goes to the empty `pasted` with LF for its line ends. The
 * thread's locale must be UTF-8. Fails as line_editor_read does. */
mach_status terminal_read(terminal *t, wchar_t *key, buffer *pasted, mach_err *err);

/* If the last key was an Escape that begins a control sequence with parameters, as Page Up's does, the size
 * of the rest, with which `pending` starts. Otherwise 0. */
size_t terminal_sequence_size(const terminal *t);
void terminal_drop_sequence(terminal *t);
