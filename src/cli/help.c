/* Lays out --help from the tables of commands and flags. */
#include "cli/help.h"

#include <stdio.h>
#include <string.h>

enum { HELP_COLUMN = 28, LINE_WIDTH = 100 };

static const char MODEL_NOTE[] = "MODEL is a folder, or a Hugging Face id or address.";

/* Adds a piece that must not be broken to the right-hand column, and returns the new width of the line. */
static int print_piece(int width, const char *piece, int size) {
    if (width + 1 + size > LINE_WIDTH) {
        putchar('\n');
        width = 0;
    }
    return width + printf("%*s%.*s", width < HELP_COLUMN ? HELP_COLUMN - width : 1, "", size, piece);
}

static int print_note(int width, const char *label, const char *text) {
    if (!text || !*text) return width;
    char note[LINE_WIDTH];
    snprintf(note, sizeof note, "[%s: %s]", label, text);
    return print_piece(width, note, (int)strlen(note));
}

static void print_option(const option *o) {
    int width = printf("  ");
    if (o->letter) width += printf("-%c, ", o->letter);
    width += printf("--%s%s%s", o->name, o->value ? " " : "", o->value ? o->value : "");
    if (width > HELP_COLUMN - 2) width = LINE_WIDTH;
    for (const char *word = o->help; *word;) {
        size_t size = strcspn(word, " ");
        width = print_piece(width, word, (int)size);
        word += size + (word[size] == ' ');
    }
    width = print_note(width, "default", option_default(o));
    variable_name variable = option_variable(o);
    print_note(width, "env", variable.text);
    putchar('\n');
}

void help_print_command(const command *c) {
    printf("%s.\n\nUsage: mach %s [FLAGS] %s\n\n", c->summary, c->name, c->operands);
    if (c->model == MODEL_DEFAULTED)
        printf("%s The default is %s.\n\n", MODEL_NOTE, DEFAULT_MODEL);
    else if (c->model != MODEL_NONE)
        printf("%s\n\n", MODEL_NOTE);
    puts("Flags:");
    for (const option *o = option_table; o < option_table + option_count; o++)
        if (o->commands & c->bit && !o->hidden) print_option(o);
    print_option(&(option){.name = "help", .help = "Show this text"});
    print_option(&(option){.name = "version", .help = "Show the version"});
}

void help_print_overview(const command *commands, size_t count) {
    puts("Mach runs language models on your own machine.\n\nUsage: mach COMMAND [FLAGS]\n\nCommands:");
    for (const command *c = commands; c < commands + count; c++) {
        if (c->hidden) continue;
        int width = printf("  %s %s", c->name, c->operands);
        if (width > HELP_COLUMN - 2) width = LINE_WIDTH;
        print_piece(width, c->summary, (int)strlen(c->summary));
        putchar('\n');
    }
    printf("\n%s\n'mach COMMAND --help' lists a command's flags, and 'mach --version' shows the version.\n",
           MODEL_NOTE);
}
