/* libedit takes a key at a time and redraws the line for each, so pastes go around it. A short one is
 * inserted whole. A long one is kept here, and the line gets a label in its place. */
#include "cli/line_editor.h"

#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include "base/file.h"
#include "base/number.h"
#include "base/progress.h"
#include "cli/terminal.h"

enum {
    HISTORY_LINES = 1000,
    MAX_SHOWN_BYTES = 1000, /* of a paste that is inserted whole ... */
    MAX_SHOWN_LINES = 10,   /* ... and stays on the screen, as libedit needs */
    INSERT_KEY = 0x1D,      /* Ctrl-], by which libedit is made to take `staged` */
};

#ifdef __APPLE__
#define UTF8_LOCALE "UTF-8"
#else
#define UTF8_LOCALE "C.UTF-8"
#endif

static const struct {
    const char *keys;
    const char *action;
} bindings[] = {
    {"^]", "insert-staged"},           {"\\e\\r", "insert-newline"},
    {"\\e\\n", "insert-newline"},      {"^I", "ed-insert"},
    {"^R", "em-inc-search-prev"},      {"^W", "ed-delete-prev-word"},
    {"\\e[3~", "ed-delete-next-char"}, {"\\e[1~", "ed-move-to-beg"},
    {"\\e[4~", "ed-move-to-end"},      {"\\e[7~", "ed-move-to-beg"},
    {"\\e[8~", "ed-move-to-end"},      {"\\e[1;5C", "em-next-word"},
    {"\\e[1;3C", "em-next-word"},      {"\\e[1;5D", "ed-prev-word"},
    {"\\e[1;3D", "ed-prev-word"},
};

typedef struct paste {
    char label[64];
    buffer text;
} paste;

struct line_editor {
    terminal terminal;
    locale_t utf8;
    EditLine *edit;
    History *history;
    const char *prompt;
    wchar_t staged[MAX_SHOWN_BYTES + 1];
    paste *pastes; /* of the whole session, since the history has their labels */
    size_t paste_count;
    size_t paste_capacity;
    mach_err fault; /* why the line ended without Enter */
};

static line_editor *editor_of(EditLine *edit) {
    void *e;
    el_get(edit, EL_CLIENTDATA, &e);
    return e;
}

static bool stage_whole(line_editor *e, const buffer *text) {
    int lines = 1;
    if (text->size > MAX_SHOWN_BYTES || strlen(text->data) != text->size) return false;
    for (size_t i = 0; i < text->size; i++) lines += text->data[i] == '\n';
    return lines <= MAX_SHOWN_LINES && mbstowcs(e->staged, text->data, MAX_SHOWN_BYTES + 1) != (size_t)-1;
}

/* Takes the text over. */
static mach_status stage(line_editor *e, buffer *text, mach_err *err) {
    if (stage_whole(e, text)) return MACH_OK;
    *e->staged = L'\0';
    if (!array_reserve(&e->pastes, &e->paste_capacity, e->paste_count + 1, sizeof *e->pastes))
        return FAIL_MEMORY(err);
    paste *p = &e->pastes[e->paste_count++];
    snprintf(p->label, sizeof p->label, "[paste %zu: %s]", e->paste_count, bytes_text(text->size).text);
    p->text = *text;
    *text = (buffer){0};
    mbstowcs(e->staged, p->label, MAX_SHOWN_BYTES);
    return MACH_OK;
}

/* libedit would insert the end of a control sequence that it does not know. */
static bool is_unbound_sequence(const terminal *t) {
    const size_t size = terminal_sequence_size(t);
    for (size_t i = 0; size && i < COUNT_OF(bindings); i++)
        if (strncmp(bindings[i].keys + strlen("\\e"), t->pending.data, size) == 0) return false;
    return size > 0;
}

/* After a failure it gives Enter, for libedit to leave the line tidily. */
static int next_key(EditLine *edit, wchar_t *key) {
    line_editor *e = editor_of(edit);
    buffer pasted = {0};
    while (e->fault.status == MACH_OK && terminal_read(&e->terminal, key, &pasted, &e->fault) == MACH_OK &&
           !pasted.data && is_unbound_sequence(&e->terminal))
        terminal_drop_sequence(&e->terminal);
    if (e->fault.status == MACH_OK && pasted.data && stage(e, &pasted, &e->fault) == MACH_OK)
        *key = INSERT_KEY;
    if (e->fault.status != MACH_OK) *key = L'\r';
    buffer_free(&pasted);
    return 1;
}

static unsigned char insert_staged(EditLine *edit, int key) {
    (void)key;
    line_editor *e = editor_of(edit);
    el_winsertstr(edit, e->staged);
    *e->staged = L'\0';
    return CC_REFRESH;
}

static unsigned char insert_newline(EditLine *edit, int key) {
    (void)key;
    el_winsertstr(edit, L"\n");
    return CC_REFRESH;
}

static char *current_prompt(EditLine *edit) {
    return (char *)editor_of(edit)->prompt;
}

static void configure(line_editor *e) {
    HistEvent event;
    history(e->history, &event, H_SETSIZE, HISTORY_LINES);
    history(e->history, &event, H_SETUNIQUE, 1);
    el_set(e->edit, EL_CLIENTDATA, e);
    el_set(e->edit, EL_EDITOR, "emacs");
    el_set(e->edit, EL_HIST, history, e->history);
    el_set(e->edit, EL_PROMPT, current_prompt);
    el_wset(e->edit, EL_GETCFN, next_key);
    el_wset(e->edit, EL_ADDFN, L"insert-staged", L"Insert a paste", insert_staged);
    el_wset(e->edit, EL_ADDFN, L"insert-newline", L"Start another line", insert_newline);
    for (size_t i = 0; i < COUNT_OF(bindings); i++)
        el_set(e->edit, EL_BIND, bindings[i].keys, bindings[i].action, NULL);
    el_set(e->edit, EL_SETTY, "-d", "-icrnl", "-inlcr", NULL);
    el_set(e->edit, EL_SETTY, "-x", "-icrnl", "-icanon", "-echo", NULL);
}

/* Text is UTF-8 whatever the user's locale. Only this thread, inside libedit, is told so. */
static mach_status start(line_editor *e, mach_err *err) {
    TRY(terminal_open(&e->terminal, err));
    e->utf8 = newlocale(LC_CTYPE_MASK, UTF8_LOCALE, (locale_t)0);
    locale_t before = uselocale(e->utf8);
    e->history = history_init();
    e->edit = el_init("mach", stdin, e->terminal.out, e->terminal.out);
    if (e->history && e->edit) configure(e);
    uselocale(before);
    terminal_claim();
    return e->history && e->edit ? MACH_OK : FAIL_MEMORY(err);
}

mach_status line_editor_open(line_editor **out, mach_err *err) {
    line_editor *e = calloc(1, sizeof *e);
    if (!e) return FAIL_MEMORY(err);
    mach_status status = start(e, err);
    if (status == MACH_OK)
        *out = e;
    else
        line_editor_close(e);
    return status;
}

void line_editor_close(line_editor *e) {
    if (!e) return;
    if (e->edit) el_end(e->edit);
    if (e->history) history_end(e->history);
    if (e->utf8) freelocale(e->utf8);
    terminal_close(&e->terminal);
    for (size_t i = 0; i < e->paste_count; i++) buffer_free(&e->pastes[i].text);
    free(e->pastes);
    free(e);
}

/* A label is known by its start, "[paste N:", so that a stray key cannot lose its text in silence. */
static const paste *paste_at(const line_editor *e, const char *text) {
    for (size_t i = 0; i < e->paste_count; i++)
        if (strncmp(text, e->pastes[i].label, strcspn(e->pastes[i].label, ":") + 1) == 0)
            return &e->pastes[i];
    return NULL;
}

static mach_status append_with_pastes(const line_editor *e, const char *line, buffer *out, mach_err *err) {
    while (*line) {
        const paste *p = paste_at(e, line);
        if (p && strncmp(line, p->label, strlen(p->label)) != 0)
            return FAIL(err, MACH_ERR_ARGUMENT, "%s was changed; press Up, and mend it or delete all of it",
                        p->label);
        buffer_append(out, p ? p->text.data : line, p ? p->text.size : 1);
        line += p ? strlen(p->label) : 1;
    }
    return out->failed ? FAIL_MEMORY(err) : MACH_OK;
}

/* Without its line end. False at the end of the input. */
static bool edit_line(line_editor *e, buffer *line) {
    int count;
    const wchar_t *typed = el_wgets(e->edit, &count);
    buffer_puts(line, "");
    for (int i = 0; typed && i < count - 1; i++) {
        char bytes[16];
        size_t size = wcrtomb(bytes, typed[i], &(mbstate_t){0});
        if (size != (size_t)-1) buffer_append(line, bytes, size);
    }
    HistEvent event;
    if (line->size && e->fault.status == MACH_OK) history(e->history, &event, H_ENTER, line->data);
    return typed != NULL;
}

mach_status line_editor_read(line_editor *e, const char *prompt, buffer *out, mach_err *err) {
    e->prompt = prompt;
    e->fault.status = MACH_OK;
    buffer line = {0};
    locale_t before = uselocale(e->utf8);
    bool entered = edit_line(e, &line);
    uselocale(before);
    mach_status status = line.failed ? FAIL_MEMORY(err) : MACH_OK;
    if (e->fault.status != MACH_OK) {
        status = FAIL(err, e->fault.status, "%s", e->fault.message);
    } else if (!entered) {
        fputc('\n', e->terminal.out);
        status = FAIL(err, MACH_ERR_NOT_FOUND, "the input has ended");
    }
    if (status == MACH_OK) status = append_with_pastes(e, line.data, out, err);
    buffer_free(&line);
    return status;
}
