/* Following a call's arguments as they grow. */
#include "server/arguments.h"

static void take_quoted(arguments_scan *s, char byte) {
    s->quoted = s->escaped || byte != '"';
    s->escaped = !s->escaped && byte == '\\';
    if (s->depth != 1) return;
    s->safe = s->seen;
    if (!s->quoted && s->in_value) s->finished = s->seen;
}

static void take_bare(arguments_scan *s, char byte) {
    bool opens = byte == '{' || byte == '[', closes = byte == '}' || byte == ']';
    s->depth += opens - closes;
    s->quoted = byte == '"';
    if ((opens || closes) && s->depth == 1) s->finished = s->safe = s->seen;
    if ((byte == ',' && s->depth == 1) || (closes && s->depth == 0)) {
        s->finished = s->seen - 1;
        s->safe = s->seen;
        s->in_value = false;
    }
    s->in_value |= byte == ':' && s->depth == 1;
}

void arguments_advance(arguments_scan *s, const buffer *text) {
    while (s->seen < text->size) (s->quoted ? take_quoted : take_bare)(s, text->data[s->seen++]);
}
