/* mach run: one answer, or a chat in the terminal. And mach generate, which gives only the one answer. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/interrupt.h"
#include "cli/repl.h"
#include "text/unicode.h"

enum {
    MAX_INPUT_BYTES = 32 << 20,
    SILENT_PIPE_MS = 2000, /* after which the user is told what the command waits for */
    GENERATE_TOKENS = 64,
};

static mach_status read_piped(buffer *text, bool exact, mach_err *err) {
    if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, SILENT_PIPE_MS) == 0)
        log_info("waiting for standard input; if there is none to come, add </dev/null");
    for (ssize_t size = 1; size != 0;) {
        char bytes[1 << 16];
        size = read(STDIN_FILENO, bytes, sizeof bytes);
        if (size < 0 && errno == EBADF) break; /* it is closed, or open only for writing as nohup leaves it */
        if (size < 0 && errno != EINTR) return file_error("read", "standard input", err);
        if (size > 0) buffer_append(text, bytes, (size_t)size);
        if (text->size > MAX_INPUT_BYTES)
            return FAIL(err, MACH_ERR_ARGUMENT, "the input is longer than %d MiB; send less",
                        MAX_INPUT_BYTES >> 20);
    }
    return text->failed ? FAIL_MEMORY(err) : input_tidy(text, exact, err);
}

static mach_status check_text(const char *text, const char *name, mach_err *err) {
    if (!text || utf8_is_valid(text, strlen(text))) return MACH_OK;
    return FAIL(err, MACH_ERR_ARGUMENT, "%s is not valid UTF-8; convert it first", name);
}

/* What is piped in, a blank line, and then the prompt. A raw prompt gets no blank line, and keeps the line
 * ends that close it. */
static mach_status compose(const cli_options *o, bool piped, buffer *text, mach_err *err) {
    if (piped) TRY(read_piped(text, o->raw_prompt, err));
    if (o->prompt) buffer_printf(text, "%s%s", text->size && !o->raw_prompt ? "\n\n" : "", o->prompt);
    if (text->failed) return FAIL_MEMORY(err);
    if (text->size) return MACH_OK;
    return FAIL(err, MACH_ERR_ARGUMENT,
                "standard input is empty; pipe a prompt in, or give one with --prompt");
}

static mach_status run(const cli_options *o, bool piped, mach_err *err) {
    TRY(check_text(o->prompt, "the prompt", err));
    TRY(check_text(o->system, "the system prompt", err));
    for (int i = 0; i < o->images.count; i++) /* a wrong name should not cost a download */
        TRY(file_check(o->images.items[i], err));

    buffer text = {0};
    line_editor *editor = NULL;
    session s = {0};
    mach_status status = piped || o->prompt ? compose(o, piped, &text, err) : line_editor_open(&editor, err);
    if (status == MACH_OK) status = session_open(&s, o, err);
    if (status == MACH_OK) {
        interrupt_catch(SIGINT);
        status = editor ? repl_run(&s, editor, err) : session_ask(&s, text.data, err);
    }
    line_editor_close(editor);
    session_close(&s);
    buffer_free(&text);
    return status;
}

mach_status command_run(const cli_options *options, mach_err *err) {
    return run(options, !isatty(STDIN_FILENO), err);
}

/* With a prompt it leaves standard input alone, which in a script often feeds the loop around it. */
mach_status command_generate(const cli_options *options, mach_err *err) {
    cli_options o = *options;
    if (o.temperature < 0) o.temperature = 0;
    if (o.max_tokens < 0) o.max_tokens = GENERATE_TOKENS;
    if (o.prompt || !isatty(STDIN_FILENO)) return run(&o, !o.prompt, err);
    return FAIL(err, MACH_ERR_ARGUMENT, "give a prompt: mach generate MODEL -p TEXT");
}
