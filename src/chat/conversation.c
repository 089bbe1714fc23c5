/* Building a conversation, and handing it to a chat template in the shape that templates expect. */
#include "chat/conversation.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/number.h"

static const char *const role_names[] = {
    [ROLE_SYSTEM] = "system", [ROLE_USER] = "user", [ROLE_ASSISTANT] = "assistant"};

mach_status conversation_add(conversation *c, const char *role, chat_message **out, mach_error *err) {
    if (strcmp(role, "developer") == 0) role = "system";
    for (size_t i = 0; i < COUNT_OF(role_names); i++) {
        if (strcmp(role, role_names[i]) != 0) continue;
        if (!array_reserve(&c->messages, &c->capacity, c->count + 1, sizeof *c->messages))
            return FAIL_MEMORY(err);
        *out = &c->messages[c->count++];
        **out = (chat_message){.role = (chat_role)i};
        return MACH_OK;
    }
    return FAIL(err, MACH_ERR_ARGUMENT, "role must be system, developer, user or assistant");
}

/* Gives `value`, which is NULL if it could not be made, to `object`. */
static bool put(json_object *object, const char *key, json_object *value) {
    if (value && json_object_object_add(object, key, value) == 0) return true;
    json_object_put(value);
    return false;
}

/* json-c's reference counts are not atomic, so trees are copied instead of shared. */
static bool put_copy(json_object *object, const char *key, json_object *value) {
    json_object *copy = NULL;
    return json_object_deep_copy(value, &copy, NULL) == 0 && put(object, key, copy);
}

static bool put_text(json_object *object, const char *key, const buffer *text) {
    if (text->failed || text->size > INT_MAX) return false;
    return put(object, key, json_object_new_string_len(text->size ? text->data : "", (int)text->size));
}

mach_status conversation_set(conversation *c, const char *name, json_object *value, mach_error *err) {
    static const char *const reserved[] = {"messages", "tools", "add_generation_prompt"};
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        if (strcmp(name, reserved[i]) == 0)
            return FAIL(err, MACH_ERR_ARGUMENT, "%s is not a switch of the chat template; leave it out",
                        name);
    if (!c->switches) c->switches = json_object_new_object();
    return c->switches && put_copy(c->switches, name, value) ? MACH_OK : FAIL_MEMORY(err);
}

mach_status conversation_set_thinking(conversation *c, bool enabled, mach_error *err) {
    json_object *value = json_object_new_boolean(enabled);
    mach_status status = value ? conversation_set(c, "enable_thinking", value, err) : FAIL_MEMORY(err);
    json_object_put(value);
    return status;
}

void conversation_truncate(conversation *c, size_t count) {
    while (c->count > count) {
        chat_message *last = &c->messages[--c->count];
        buffer_free(&last->text);
        buffer_free(&last->reasoning);
    }
}

void conversation_free(conversation *c) {
    conversation_truncate(c, 0);
    free(c->messages);
    json_object_put(c->switches);
}

static bool append_message(json_object *list, const chat_message *m) {
    json_object *object = json_object_new_object();
    if (!object || json_object_array_add(list, object) != 0) {
        json_object_put(object);
        return false;
    }
    bool reasoned = m->role == ROLE_ASSISTANT && (m->reasoning.data || m->reasoning.failed);
    return put(object, "role", json_object_new_string(role_names[m->role])) &&
           put_text(object, "content", &m->text) &&
           (!reasoned || put_text(object, "reasoning_content", &m->reasoning));
}

/* Templates want at most one system message, in first place. The leading ones become that. A later one stays
 * where it is, as the user's if need be, so that a longer conversation only ever appends to the prompt. */
static bool append_messages(json_object *list, const conversation *c, bool late_system) {
    chat_message first = {.role = ROLE_SYSTEM};
    size_t i = 0;
    for (; i < c->count && c->messages[i].role == ROLE_SYSTEM; i++) {
        const buffer *text = &c->messages[i].text;
        first.text.failed |= text->failed;
        if (first.text.size && text->size) buffer_puts(&first.text, "\n\n");
        if (text->size) buffer_append(&first.text, text->data, text->size);
    }
    bool ok = i == 0 || append_message(list, &first);
    buffer_free(&first.text);

    for (; ok && i < c->count; i++) {
        chat_message m = c->messages[i];
        if (m.role == ROLE_SYSTEM && !late_system) m.role = ROLE_USER;
        ok = append_message(list, &m);
    }
    return ok;
}

static bool put_variables(json_object *variables, const conversation *c, bool late_system) {
    /* Without preserve_thinking, each new question would rewrite the turns before it. */
    bool ok = put(variables, "preserve_thinking", json_object_new_boolean(true)) &&
              put(variables, "add_generation_prompt", json_object_new_boolean(true)) &&
              put(variables, "messages", json_object_new_array()) &&
              append_messages(json_member(variables, "messages"), c, late_system);
    if (c->switches) {
        json_object_object_foreach(c->switches, name, value) ok = ok && put_copy(variables, name, value);
    }
    return ok;
}

mach_status conversation_render(const conversation *c, const chat_format *f, rendered_text *out,
                                mach_error *err) {
    if (!f->compiled) return FAIL(err, MACH_ERR_UNSUPPORTED, "%s", f->unusable.message);
    if (!c->count) return FAIL(err, MACH_ERR_ARGUMENT, "messages must hold at least one message");
    json_object *variables = json_object_new_object();
    mach_status status = variables && put_variables(variables, c, f->late_system)
                             ? template_render(f->compiled, f->variables, variables, out, err)
                             : FAIL_MEMORY(err);
    json_object_put(variables);
    return status;
}
