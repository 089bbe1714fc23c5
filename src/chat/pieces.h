/* What a parser has released: runs of text, each of one kind of event, in order. */
#pragma once

#include "base/buffer.h"
#include "mach/mach.h"

typedef struct piece {
    mach_event_kind kind;
    size_t start, size; /* in `text`, where a NUL follows it */
} piece;

/* Starts as {0}. A failed allocation shows in `text`. */
typedef struct piece_list {
    piece *items;
    size_t count, capacity;
    buffer text;
} piece_list;

/* Text joins the last piece if that is of its kind; a call's name or end is always a new one. `list` may be
 * NULL. */
void pieces_add(piece_list *list, mach_event_kind kind, const char *text, size_t size);

void pieces_clear(piece_list *list);
void pieces_free(piece_list *list);
