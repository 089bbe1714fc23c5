/* A progress bar on standard error. */
#include "base/progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/number.h"
#include "base/platform.h"

enum { BAR_WIDTH = 20 };
static const double REDRAW_SECONDS = 0.1, LINE_SECONDS = 10;

static void (*redirection)(const progress *p);

void progress_redirect(void (*listener)(const progress *p)) {
    redirection = listener;
}

short_text bytes_text(uint64_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double value = (double)bytes;
    size_t unit = 0;
    while (value >= 999.95 && unit + 1 < COUNT_OF(units)) value /= 1000, unit++;
    short_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit > 0, value, units[unit]);
    return out;
}

static void describe(const progress *p, double now, buffer *out) {
    double share = p->done < p->total ? (double)p->done / (double)p->total : 1;
    if (p->terminal) {
        buffer_puts(out, " [");
        for (int i = 0; i < BAR_WIDTH; i++) buffer_puts(out, i < (int)(share * BAR_WIDTH) ? "#" : "-");
        buffer_puts(out, "]");
    }
    buffer_printf(out, " %d%%", (int)(share * 100));
    if (p->unit == PROGRESS_BYTES) buffer_printf(out, " of %s", bytes_text(p->total).text);
    if (p->done <= p->done_at_start || now - p->started < 1) return;

    double rate = (double)(p->done - p->done_at_start) / (now - p->started);
    if (p->unit == PROGRESS_BYTES) buffer_printf(out, ", %s/s", bytes_text((uint64_t)rate).text);
    if (p->done >= p->total) return;
    int left = (int)MIN((double)(p->total - p->done) / rate, 1e8);
    buffer_printf(out, ", %d:%02d left", left / 60, left % 60);
}

/* A line that wrapped could not be redrawn, so the label gives way first and the figures next. */
static void redraw(const char *label, const buffer *figures) {
    struct winsize window = {0};
    int width = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col - 1 : 79;
    int room = MAX(width - (int)figures->size, 0);
    fprintf(stderr, "\r%.*s%.*s\033[K", room, label, width, figures->data);
}

static void show(progress *p, double now) {
    buffer figures = {0};
    describe(p, now, &figures);
    if (redirection) {
        redirection(p);
    } else if (!figures.failed) {
        if (p->terminal)
            redraw(p->label, &figures);
        else
            log_info("%s:%s", p->label, figures.data);
    }
    buffer_free(&figures);
    p->shown = now;
    p->visible = true;
}

progress progress_start(const char *label, progress_unit unit, uint64_t done, uint64_t total) {
    const char *kind = getenv("TERM");
    double now = platform_seconds();
    return (progress){.label = label,
                      .unit = unit,
                      .total = total,
                      .done = done,
                      .done_at_start = done,
                      .started = now,
                      .shown = now - LINE_SECONDS,
                      .terminal =
                          !redirection && isatty(STDERR_FILENO) && !(kind && strcmp(kind, "dumb") == 0)};
}

void progress_update(progress *p, uint64_t done) {
    p->done = done;
    double now = platform_seconds();
    double pause = p->terminal || redirection ? REDRAW_SECONDS : LINE_SECONDS;
    if (log_enabled(LOG_INFO) && now - p->shown >= pause) show(p, now);
}

void progress_finish(progress *p) {
    if (!p->visible) return;
    if (p->terminal || p->done >= p->total) show(p, platform_seconds());
    if (p->terminal) fputc('\n', stderr);
    p->visible = false;
}
