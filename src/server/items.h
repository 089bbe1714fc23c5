/* A reply as a list of items, each a run of reasoning, a run of text or one call: Anthropic's content blocks,
 * and the output of a response. A stream writes each change as it happens, and a whole reply writes the list
 * at the end, so the two cannot disagree. */
#pragma once

#include "server/exchange.h"

typedef struct item {
    mach_event_kind kind; /* MACH_EVENT_REASONING, MACH_EVENT_TEXT or MACH_EVENT_CALL */
    size_t index;
    buffer name, text; /* a call's text is its arguments */
    enum { ITEM_OPEN, ITEM_COMPLETE, ITEM_CUT } state;
} item;

/* How a stream writes the changes. */
typedef struct item_writer {
    void (*open)(exchange *x, const item *it);
    void (*add)(exchange *x, const item *it, const char *text, size_t size);
    void (*close)(exchange *x, const item *it);
} item_writer;

/* Starts as {0}, with a writer if it is streamed. A failed allocation shows in the exchange's `out`. */
typedef struct item_list {
    const item_writer *writer;
    item *items;
    size_t count, capacity;
    mach_finish finish;
    buffer stop; /* the string that ended the reply */
} item_list;

void items_take(item_list *list, exchange *x, const mach_event *event);

/* Closes the open item, and opens an empty one. */
void items_open(item_list *list, exchange *x, mach_event_kind kind, const char *name, size_t size);

item *items_current(const item_list *list); /* the open one, or NULL */
void items_free(item_list *list);

/* Starts a server-sent event whose data repeats its name as `type`, and leaves that object open. */
void event_begin(buffer *out, const char *type);
void event_end(buffer *out);
