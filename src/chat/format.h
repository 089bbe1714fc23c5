/* How a model writes a conversation: its chat template, and what probing that has shown. */
#pragma once

#include "chat/conversation.h"
#include "checkpoint/checkpoint.h"
#include "grammar/grammar.h"
#include "text/template.h"

/* One template. What it does not write of tools goes into the messages' text. */
typedef struct probed_template {
    chat_template *compiled; /* NULL if there is none */
    const chat_syntax *syntax;
    bool keeps_late_system;  /* it keeps a later system message where it stands */
    bool needs_user_message; /* it refuses a system message alone */
    bool needs_full_tools;   /* it refuses a tool without a description or parameters */
    bool renders_tools;
    bool renders_calls;
    bool renders_results;
    bool refuses_effort[EFFORT_LEVELS];
} probed_template;

/* Constant once open. */
typedef struct chat_format {
    probed_template standard;  /* without it the model cannot chat */
    probed_template tool_use;  /* for conversations with tools, if the model has one of that name */
    mach_err unusable;         /* why it cannot chat */
    json_object *variables;    /* bos_token, eos_token and the like */
    const chat_syntax *syntax; /* of the template that tools go through */
} chat_format;

/* A template that is absent or beyond the interpreter is no failure: the model can still continue text.
 * `templates` replace the model's own unless they are NULL or empty, and the standard one must work. Close
 * the format even if this fails. */
mach_status format_open(const char *directory, const chat_templates *templates, chat_format *f,
                        mach_err *err);
void format_close(chat_format *f);

/* The conversation, then the opening of the assistant's next turn. */
mach_status format_render(const chat_format *f, const conversation *c, rendered_text *out, mach_err *err);

/* The same through one template of the format. */
mach_status format_render_with(const chat_format *f, const probed_template *t, const conversation *c,
                               rendered_text *out, mach_err *err);
