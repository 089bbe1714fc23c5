/* Chat templates: the subset of Jinja that they use, set up as transformers sets it up. A compiled template
 * is read-only, so any thread may render it. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

typedef struct chat_template chat_template;

/* Starts as {0}; the owner frees both buffers. */
typedef struct rendered_text {
    buffer text;
    buffer quoted; /* one byte for each of `text`: nonzero where it came from the request */
} rendered_text;

mach_status template_compile(const char *source, size_t size, chat_template **out, mach_error *err);
void template_free(chat_template *t);

/* The variables are the members of two objects, which are only read: `model` (bos_token and the like; may be
 * NULL) and `request` (messages, tools, switches), which cannot override the former. A template that calls
 * raise_exception, or cannot handle the request, fails with MACH_ERR_ARGUMENT and its message. */
mach_status template_render(const chat_template *t, json_object *model, json_object *request,
                            rendered_text *out, mach_error *err);
