/* The one conversation type that every dialect translates to, and how a model writes it as a prompt. */
#pragma once

#include "text/template.h"

typedef enum { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT } chat_role;

/* Buffers hold valid UTF-8. */
typedef struct chat_message {
    chat_role role;
    buffer text;
    buffer reasoning; /* its `data` is NULL if none was sent */
} chat_message;

/* Starts as {0}. */
typedef struct conversation {
    chat_message *messages;
    size_t count, capacity;
    json_object *switches; /* further variables for the template, such as enable_thinking */
} conversation;

/* Appends an empty message for the caller to fill, before adding another. */
mach_status conversation_add(conversation *c, const char *role, chat_message **out, mach_error *err);

/* Sets a switch to a copy of `value`, which is not NULL. */
mach_status conversation_set(conversation *c, const char *name, json_object *value, mach_error *err);
mach_status conversation_set_thinking(conversation *c, bool enabled, mach_error *err);

void conversation_truncate(conversation *c, size_t count);
void conversation_free(conversation *c);

/* A model's chat template, with what it needs to run. Starts as {0}; constant once open. */
typedef struct chat_format {
    chat_template *compiled; /* NULL if the model cannot chat ... */
    mach_error unusable;     /* ... for this reason */
    json_object *variables;  /* bos_token, eos_token and the like */
    bool late_system;        /* the template writes a system message where it stands */
} chat_format;

/* A template that is absent or beyond the interpreter is no failure: the model can still continue text. */
mach_status format_open(const char *directory, chat_format *f, mach_error *err);
void format_close(chat_format *f);

/* The conversation, then the opening of the assistant's next turn. */
mach_status conversation_render(const conversation *c, const chat_format *f, rendered_text *out,
                                mach_error *err);
