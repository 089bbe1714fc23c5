/* Compiles a model's chat template, and finds what it supports by rendering small conversations. */
#include "chat/format.h"

#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "base/number.h"

/* A special token is a string, or an object that has the string as its `content`. */
static mach_status read_variables(json_object *config, chat_format *f, mach_err *err) {
    static const char *const names[] = {"bos_token", "eos_token", "pad_token", "unk_token"};
    f->variables = json_object_new_object();
    if (!f->variables) return FAIL_MEMORY(err);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        json_object *token = json_member(config, names[i]);
        if (json_object_is_type(token, json_type_object)) token = json_member(token, "content");
        if (!json_object_is_type(token, json_type_string)) continue;
        if (json_object_object_add(f->variables, names[i], token) != 0) return FAIL_MEMORY(err);
        json_object_get(token);
    }
    return MACH_OK;
}

static void add_message(conversation *c, const char *role, const char *text) {
    chat_message *m;
    if (conversation_add(c, role, &m, NULL) == MACH_OK) buffer_puts(&m->text, text);
}

/* Whether the prompt of `probe` holds these texts, in this order. */
static bool renders(const chat_format *f, const probed_template *t, const conversation *probe,
                    const char *const *texts) {
    rendered_text out = {0};
    const char *at = format_render_with(f, t, probe, &out, NULL) == MACH_OK ? out.text.data : NULL;
    for (; at && *texts; texts++) at = strstr(at, *texts);
    bool found = at != NULL;
    buffer_free(&out.text);
    buffer_free(&out.quoted);
    return found;
}

/* Some templates refuse a late system message, and others drop it or move it up. */
static void probe_late_system(const chat_format *f, probed_template *t) {
    conversation probe = conversation_make(NULL);
    add_message(&probe, "user", "the-question");
    add_message(&probe, "system", "the-reminder");
    t->keeps_late_system = true;
    t->keeps_late_system = renders(f, t, &probe, (const char *[]){"the-question", "the-reminder", NULL});
    conversation_free(&probe);
}

static void probe_system_alone(const chat_format *f, probed_template *t) {
    conversation probe = conversation_make(NULL);
    add_message(&probe, "system", "the-rules");
    t->needs_user_message = !renders(f, t, &probe, (const char *[]){"the-rules", NULL});
    conversation_free(&probe);
}

/* Some templates refuse the words that their model was not trained on. */
static void probe_efforts(const chat_format *f, probed_template *t) {
    conversation probe = conversation_make(NULL);
    add_message(&probe, "user", "the-question");
    bool refused[EFFORT_LEVELS];
    for (int level = 0; level < EFFORT_LEVELS; level++) {
        json_object *word = json_object_new_string(effort_words[level]);
        conversation_set_kwarg(&probe, "reasoning_effort", word, NULL);
        conversation_set_thinking(&probe, true, NULL);
        json_object_put(word);
        refused[level] = !renders(f, t, &probe, (const char *[]){NULL});
    }
    memcpy(t->refuses_effort, refused, sizeof refused);
    conversation_free(&probe);
}

/* A question, a call and its result. The tool is as templates expect one, unless it is `bare`. */
static conversation tool_round(bool bare) {
    static const char SCHEMA[] = "{\"type\": \"object\", \"required\": [\"key\"], \"properties\": "
                                 "{\"key\": {\"type\": \"string\", \"description\": \"the-key\"}}}";
    conversation probe = conversation_make(NULL);
    char words[] = "the-purpose";
    const buffer description = {.data = words, .size = sizeof words - 1};
    json_object *schema = bare ? NULL : json_tokener_parse(SCHEMA);
    json_object *arguments = json_tokener_parse("{\"key\": \"the-value\"}");
    chat_tool *tool;
    conversation_add_tool(&probe, "", "the-tool", bare ? NULL : &description, schema, &tool, NULL);
    add_message(&probe, "user", "the-question");
    add_message(&probe, "assistant", "");
    if (probe.count) message_add_call(conversation_last(&probe), "", "", "the-tool", arguments, NULL);
    add_message(&probe, "tool", "the-result");
    json_object_put(arguments);
    json_object_put(schema);
    return probe;
}

/* Whether the template writes calls in its `syntax` or, failing that, tells the model of its marker. */
static bool probe_syntax(const chat_format *f, probed_template *t, const conversation *probe) {
    const chat_syntax *syntax = t->syntax;
    char call[4 * MAX_MARKER_BYTES];
    snprintf(call, sizeof call, "%s%sthe-tool%s", syntax->call_open, syntax->name_open, syntax->name_close);
    t->renders_tools = t->renders_calls = t->renders_results = true;
    if (renders(f, t, probe, (const char *[]){"the-tool", call, "the-result", NULL})) return true;

    conversation question = *probe;
    question.count = MIN(question.count, 1);
    if (!*syntax->call_open || !renders(f, t, &question, (const char *[]){syntax->call_open, NULL}) ||
        !renders(f, t, &question, (const char *[]){"the-tool", NULL}))
        return false;
    t->renders_calls = false;
    t->renders_results = renders(f, t, probe, (const char *[]){"the-result", NULL});
    return true;
}

/* A template that knows none of the syntaxes is treated like one that has no tools. */
static void probe_tools(const chat_format *f, probed_template *t) {
    conversation full = tool_round(false), bare = tool_round(true);
    probed_template found = *t;
    for (const chat_syntax *const *known = chat_syntaxes; *known && !found.renders_calls; known++) {
        probed_template tried = *t;
        tried.syntax = *known;
        if (probe_syntax(f, &tried, &full)) found = tried;
    }
    *t = found;
    t->needs_full_tools = !renders(f, t, &bare, (const char *[]){NULL});
    conversation_free(&bare);
    conversation_free(&full);
}

static mach_status compile(const chat_format *f, const buffer *source, probed_template *t, mach_err *err) {
    TRY(template_compile(source->data, source->size, &t->compiled, err));
    t->syntax = &hermes_syntax;
    probe_late_system(f, t);
    probe_system_alone(f, t);
    probe_efforts(f, t);
    probe_tools(f, t);
    return MACH_OK;
}

static void compile_all(const chat_templates *sources, chat_format *f) {
    if (!sources->standard.size)
        error_set(&f->unusable, MACH_ERR_UNSUPPORTED,
                  "this model has no chat template, so it can only continue a plain prompt; send one, or use "
                  "an instruction-tuned model");
    else if (compile(f, &sources->standard, &f->standard, &f->unusable) != MACH_OK)
        error_prefix(&f->unusable, "this model can only continue a plain prompt");
    if (!f->standard.compiled) return;

    mach_err why;
    if (sources->tool_use.size && compile(f, &sources->tool_use, &f->tool_use, &why) != MACH_OK)
        log_warning("going on without the tool_use template: %s", why.message);
    f->syntax = f->tool_use.compiled ? f->tool_use.syntax : f->standard.syntax;
}

/* Another program's template may be good Jinja, and yet look for the conversation in another variable. */
static mach_status check_given(const chat_format *f, mach_err *err) {
    if (f->unusable.status != MACH_OK)
        return FAIL(err, MACH_ERR_FORMAT, "with the given chat template, %s", f->unusable.message);
    conversation probe = conversation_make(NULL);
    add_message(&probe, "user", "271828"); /* which no filter of case changes */
    const bool drops = renders(f, &f->standard, &probe, (const char *[]){NULL}) &&
                       !renders(f, &f->standard, &probe, (const char *[]){"271828", NULL});
    conversation_free(&probe);
    if (!drops) return MACH_OK;
    return FAIL(err, MACH_ERR_FORMAT,
                "the given chat template leaves out what the user says; it must write out `messages`");
}

mach_status format_open(const char *directory, const chat_templates *templates, chat_format *f,
                        mach_err *err) {
    *f = (chat_format){.syntax = &hermes_syntax};
    json_object *config = NULL;
    chat_templates own = {0};
    mach_status status = checkpoint_chat_templates(directory, &config, &own, err);
    if (status == MACH_OK) status = read_variables(config, f, err);
    const bool given = templates && templates->standard.size;
    if (status == MACH_OK) compile_all(given ? templates : &own, f);
    if (status == MACH_OK && given) status = check_given(f, err);
    chat_templates_free(&own);
    json_object_put(config);
    return status;
}

void format_close(chat_format *f) {
    template_free(f->standard.compiled);
    template_free(f->tool_use.compiled);
    json_object_put(f->variables);
}
