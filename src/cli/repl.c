/* Reads a message or a slash command, acts on it, and goes round again. */
#include "cli/repl.h"

#include <signal.h>
#include <string.h>

#include "base/encoding.h"
#include "base/log.h"
#include "base/number.h"
#include "cli/interrupt.h"
#include "cli/parse.h"

#define QUOTES "\"\"\""
enum { QUOTES_SIZE = sizeof QUOTES - 1 };

typedef enum { SLASH_HELP, SLASH_CLEAR, SLASH_SYSTEM, SLASH_THINK, SLASH_STATS, SLASH_BYE } slash_action;

static const struct slash_command {
    const char *name;
    slash_action action;
    const char *usage; /* NULL for another name of the row above */
} slash_commands[] = {
    {"/clear", SLASH_CLEAR, "/clear          Forget the conversation and its images"},
    {"/system", SLASH_SYSTEM, "/system TEXT    Set the system prompt; without TEXT, drop it"},
    {"/think", SLASH_THINK, "/think on|off   Whether a reasoning model thinks before it answers"},
    {"/stats", SLASH_STATS, "/stats          Show tokens a second after each reply, or stop that"},
    {"/verbose", SLASH_STATS, NULL},
    {"/help", SLASH_HELP, "/help           Show this text"},
    {"/?", SLASH_HELP, NULL},
    {"/bye", SLASH_BYE, "/bye            Leave, as Ctrl-D does"},
    {"/exit", SLASH_BYE, NULL},
    {"/quit", SLASH_BYE, NULL},
};

mach_status input_tidy(buffer *text, bool exact, mach_err *err) {
    if (text_decode(text, "the input", err) != MACH_OK) return err->status = MACH_ERR_ARGUMENT;
    while (!exact && text->size && text->data[text->size - 1] == '\n') buffer_truncate(text, text->size - 1);
    return MACH_OK;
}

static void print_help(void) {
    for (size_t i = 0; i < COUNT_OF(slash_commands); i++)
        if (slash_commands[i].usage) fprintf(stderr, "%s\n", slash_commands[i].usage);
    fputs("\nAlt-Enter starts another line, and " QUOTES " begins and ends a message of several.\n"
          "Up and Ctrl-R find earlier messages. Ctrl-C drops a line, or stops a reply.\n",
          stderr);
}

/* MACH_ERR_NOT_FOUND to leave. */
static mach_status act(session *s, slash_action action, const char *argument, mach_err *err) {
    switch (action) {
    case SLASH_HELP: print_help(); break;
    case SLASH_CLEAR: session_clear(s); break;
    case SLASH_SYSTEM:
        if (s->raw) return FAIL(err, MACH_ERR_ARGUMENT, "without a chat template there is no system prompt");
        buffer_truncate(&s->system, 0);
        buffer_puts(&s->system, argument);
        break;
    case SLASH_THINK:
        if (strcmp(argument, "on") != 0 && strcmp(argument, "off") != 0)
            return FAIL(err, MACH_ERR_ARGUMENT, "say /think on, or /think off");
        s->thinking = strcmp(argument, "on") == 0;
        break;
    case SLASH_STATS:
        s->verbose = !s->verbose;
        fprintf(stderr, "Tokens a second are %s.\n", s->verbose ? "shown from now on" : "no longer shown");
        break;
    case SLASH_BYE: return FAIL(err, MACH_ERR_NOT_FOUND, "the user has left");
    }
    return MACH_OK;
}

/* The size of the command's name that `text` starts with, or 0. A path such as /etc/hosts is a message. */
static size_t command_size(const char *text) {
    size_t size = *text == '/' ? 1 + strspn(text + 1, "abcdefghijklmnopqrstuvwxyz?") : 0;
    return size > 1 && (text[size] == ' ' || !text[size + strspn(text + size, "\n")]) ? size : 0;
}

/* A message that only begins like a command must not end or clear the chat. */
static mach_status run_command(session *s, char *text, mach_err *err) {
    char *argument = text + command_size(text);
    if (*argument) *argument++ = '\0';
    argument += strspn(argument, " ");
    suggestion near = suggestion_for(text);
    for (const struct slash_command *c = slash_commands; c < slash_commands + COUNT_OF(slash_commands); c++) {
        suggestion_offer(&near, c->name);
        if (strcmp(text, c->name) != 0) continue;
        if (!*argument || c->action == SLASH_SYSTEM || c->action == SLASH_THINK)
            return act(s, c->action, argument, err);
        return FAIL(err, MACH_ERR_ARGUMENT, "%s takes no text; put a space before a message", text);
    }
    if (near.best)
        return FAIL(err, MACH_ERR_ARGUMENT, "there is no command %s; did you mean %s?", text, near.best);
    return FAIL(err, MACH_ERR_ARGUMENT, "there is no command %s; see /help, or put a space before a message",
                text);
}

static size_t count_quotes(const char *text) {
    size_t count = 0;
    for (; (text = strstr(text, QUOTES)); text += QUOTES_SIZE) count++;
    return count;
}

/* The text has opening quotes at `start`. Reads on until all quotes are in pairs, since Python's docstrings
 * have the same ones. The outer pair comes off if it ends the text, unless one entry had several. */
static mach_status read_quoted(line_editor *editor, buffer *text, size_t start, mach_err *err) {
    const bool only_docstrings =
        count_quotes(text->data + start) > 2 && count_quotes(text->data + start) % 2 == 0;
    while (count_quotes(text->data + start) % 2) {
        buffer_puts(text, "\n");
        TRY(line_editor_read(editor, "... ", text, err));
    }
    const size_t end = text->size - QUOTES_SIZE;
    if (only_docstrings || memcmp(text->data + end, QUOTES, QUOTES_SIZE) != 0) return MACH_OK;
    const size_t first = start + QUOTES_SIZE + (text->data[start + QUOTES_SIZE] == '\n');
    memmove(text->data + start, text->data + first, end - first);
    buffer_truncate(text, start + end - first);
    return MACH_OK;
}

static mach_status take_entry(session *s, line_editor *editor, buffer *text, mach_err *err) {
    buffer_truncate(text, 0);
    fputc('\n', stderr);
    mach_status status = line_editor_read(editor, "> ", text, err);
    if (status == MACH_ERR_CANCELLED) log_info("/bye or Ctrl-D leaves.");
    TRY(status);
    if (!text->size) return MACH_OK;
    const size_t name = command_size(text->data), start = name ? name + strspn(text->data + name, " ") : 0;
    if (bytes_start_with(text->data + start, text->size - start, QUOTES))
        TRY(read_quoted(editor, text, start, err));
    TRY(input_tidy(text, false, err));
    if (!text->size) return MACH_OK;
    return name ? run_command(s, text->data, err) : session_ask(s, text->data, err);
}

mach_status repl_run(session *s, line_editor *editor, mach_err *err) {
    log_info("/help lists the commands. Ctrl-C stops a reply, and /bye or Ctrl-D leaves.");
    buffer text = {0};
    mach_status status;
    do {
        interrupt_catch(SIGINT);
        status = take_entry(s, editor, &text, err);
        bool passing = status == MACH_ERR_CONTEXT || status == MACH_ERR_ARGUMENT ||
                       status == MACH_ERR_NETWORK || status == MACH_ERR_BUSY;
        if (passing) log_error("%s", err->message);
        if (passing || status == MACH_ERR_CANCELLED) status = MACH_OK;
    } while (status == MACH_OK);
    buffer_free(&text);
    return status == MACH_ERR_NOT_FOUND ? MACH_OK : status;
}
