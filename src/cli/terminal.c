/* Most terminals bracket a paste, if asked to. In the others, text that comes faster than anyone types is
 * one. */
#include "cli/terminal.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "base/file.h"
#include "base/number.h"
#include "cli/interrupt.h"

#define BRACKETS_ON "\033[?2004h"
#define BRACKETS_OFF "\033[?2004l"
#define PASTE_START "\033[200~"
#define PASTE_END "\033[201~"

enum {
    WATCH_MS = 50,
    BURST_GAP_MS = 50,     /* a pause that ends a paste without brackets */
    MAX_TYPED_BYTES = 256, /* a longer burst is a paste even if it has one line */
};

/* ---- Modes. Signal handlers use these too. ---- */

static struct termios found_modes;
static int output = -1;

static void set_modes(const struct termios *modes, const char *sequence, size_t size) {
    tcsetattr(STDIN_FILENO, TCSANOW, modes);
    if (write(output, sequence, size) < 0) return; /* the terminal has gone */
}

void terminal_claim(void) {
    struct termios modes = found_modes;
    modes.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    modes.c_iflag &= ~(tcflag_t)ICRNL;
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    set_modes(&modes, BRACKETS_ON, sizeof BRACKETS_ON - 1);
}

static void release(void) {
    set_modes(&found_modes, BRACKETS_OFF, sizeof BRACKETS_OFF - 1);
}

static void on_signal(int number) {
    int saved = errno;
    if (number == SIGCONT) {
        terminal_claim();
    } else {
        release();
        if (number != SIGTSTP) signal(number, SIG_DFL);
        raise(number == SIGTSTP ? SIGSTOP : number);
    }
    errno = saved;
}

static void handle_signals(void (*handler)(int)) {
    static const int numbers[] = {SIGINT, SIGQUIT, SIGTERM, SIGPIPE, SIGTSTP, SIGCONT};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        sigaction(numbers[i], &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

mach_status terminal_open(terminal *t, mach_err *err) {
    if (tcgetattr(STDIN_FILENO, &found_modes) != 0) return file_error("read", "the terminal", err);
    const char *name = ttyname(STDIN_FILENO);
    output = isatty(STDERR_FILENO) ? dup(STDERR_FILENO) : open(name ? name : "/dev/tty", O_WRONLY);
    *t = (terminal){.out = output < 0 ? NULL : fdopen(output, "w")};
    if (!t->out) return file_error("open", "the terminal", err);
    handle_signals(on_signal);
    return MACH_OK;
}

void terminal_close(terminal *t) {
    if (!t->out) return;
    fflush(t->out);
    release();
    handle_signals(SIG_DFL);
    fclose(t->out);
    buffer_free(&t->pending);
}

/* ---- Input ---- */

static bool input_ready(int milliseconds) {
    return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, milliseconds) > 0;
}

/* Waits for at least one more byte. */
static mach_status receive(terminal *t, mach_err *err) {
    while (!interrupt_pending()) {
        if (!input_ready(WATCH_MS)) continue;
        char bytes[4096];
        ssize_t size = read(STDIN_FILENO, bytes, sizeof bytes);
        if (size <= 0) return FAIL(err, MACH_ERR_NOT_FOUND, "the terminal has gone");
        t->paused = false;
        buffer_append(&t->pending, bytes, (size_t)size);
        return t->pending.failed ? FAIL_MEMORY(err) : MACH_OK;
    }
    buffer_truncate(&t->pending, 0);
    return FAIL(err, MACH_ERR_CANCELLED, "interrupted");
}

/* Terminals send a line's end as CR. */
static mach_status take_paste(terminal *t, size_t size, buffer *pasted, mach_err *err) {
    const char *text = t->pending.data;
    buffer_puts(pasted, "");
    for (size_t i = 0; i < size; i++)
        if (text[i] != '\n' || !i || text[i - 1] != '\r')
            buffer_append(pasted, text[i] == '\r' ? "\n" : text + i, 1);
    buffer_consume(&t->pending, size);
    return pasted->failed ? FAIL_MEMORY(err) : MACH_OK;
}

static mach_status read_bracketed(terminal *t, buffer *pasted, mach_err *err) {
    const size_t mark = sizeof PASTE_END - 1;
    buffer *in = &t->pending;
    buffer_consume(in, sizeof PASTE_START - 1);
    const char *end;
    for (size_t from = 0; !(end = memmem(in->data + from, in->size - from, PASTE_END, mark));) {
        from = in->size - MIN(in->size, mark);
        TRY(receive(t, err));
    }
    TRY(take_paste(t, (size_t)(end - in->data), pasted, err));
    buffer_consume(in, mark);
    return MACH_OK;
}

static bool is_line_end(char byte) {
    return byte == '\r' || byte == '\n';
}

static bool is_text(char byte) {
    return ((unsigned char)byte >= ' ' && byte != 0x7F) || (byte >= '\t' && byte <= '\r' && byte != '\v');
}

/* The size of the unbracketed paste that the input starts with, or 0. A line end after it counts as Enter. */
static mach_status measure_burst(terminal *t, size_t *out, mach_err *err) {
    const buffer *in = &t->pending;
    size_t size = 0;
    for (;;) {
        while (size < in->size && is_text(in->data[size])) size++;
        bool may_go_on = size > MAX_TYPED_BYTES || (size > 1 && strpbrk(in->data, "\r\n"));
        if (size < in->size || t->paused || !may_go_on) break;
        t->paused = !input_ready(BURST_GAP_MS);
        if (!t->paused) TRY(receive(t, err));
    }
    while (size && is_line_end(in->data[size - 1])) size--;
    bool is_paste = size > MAX_TYPED_BYTES || memchr(in->data, '\r', size) || memchr(in->data, '\n', size);
    *out = is_paste ? size : 0;
    return MACH_OK;
}

static mach_status read_key(terminal *t, wchar_t *key, mach_err *err) {
    buffer *in = &t->pending;
    size_t size;
    while ((size = mbrtowc(key, in->data, in->size, &(mbstate_t){0})) == (size_t)-2) TRY(receive(t, err));
    if (size == (size_t)-1) *key = 0xFFFD;
    t->escaped = *key == 033;
    buffer_consume(in, size == 0 || size == (size_t)-1 ? 1 : size);
    return MACH_OK;
}

mach_status terminal_read(terminal *t, wchar_t *key, buffer *pasted, mach_err *err) {
    const buffer *in = &t->pending;
    if (!in->size) TRY(receive(t, err));
    while (in->size < sizeof PASTE_START - 1 && !memcmp(in->data, PASTE_START, in->size) &&
           input_ready(BURST_GAP_MS))
        TRY(receive(t, err));
    if (bytes_start_with(in->data, in->size, PASTE_START)) return read_bracketed(t, pasted, err);
    size_t size = 0;
    if (!t->escaped) TRY(measure_burst(t, &size, err));
    return size ? take_paste(t, size, pasted, err) : read_key(t, key, err);
}

size_t terminal_sequence_size(const terminal *t) {
    if (!t->escaped || !bytes_start_with(t->pending.data, t->pending.size, "[")) return 0;
    const size_t end = 1 + strspn(t->pending.data + 1, "0123456789;");
    return end > 1 && end < t->pending.size ? end + 1 : 0;
}

void terminal_drop_sequence(terminal *t) {
    buffer_consume(&t->pending, terminal_sequence_size(t));
    t->escaped = false;
}
