/* Every flag of every command, in one table that yields the parser, the help and the environment variables.
 * To add a flag, give it a field here, a row in options.c and a row in docs/configuration.md. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"
#include "engine/engine.h"

/* One bit a command. */
enum {
    COMMAND_SERVE = 1 << 0,
    COMMAND_RUN = 1 << 1,
    COMMAND_PULL = 1 << 2,
    COMMAND_LIST = 1 << 3,
    COMMAND_REMOVE = 1 << 4,
    COMMAND_CHECK = 1 << 5,
    COMMAND_CONVERT = 1 << 6,
    COMMAND_BENCH = 1 << 7,
    COMMAND_LAUNCH = 1 << 8,
    COMMAND_STUDIO = 1 << 9,
    COMMAND_DEVICES = 1 << 10,
    COMMAND_EVAL = 1 << 11,
    COMMAND_DOCTOR = 1 << 12,
    COMMAND_PS = 1 << 13,
    COMMAND_STOP = 1 << 14,
};

enum { MAX_LIST_ITEMS = 64 };

typedef struct text_list {
    int count;
    const char *items[MAX_LIST_ITEMS];
} text_list;

typedef struct integer_list {
    int count;
    int items[MAX_LIST_ITEMS];
} integer_list;

/* What a command line said, checked for type and range. A text that was not given is NULL. Texts belong to
 * argv, to the table or to `storage`. */
/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): there is one, and its fields go by command */
typedef struct cli_options {
    char *const *arguments; /* as they were given, after the command's name; they end with NULL */
    const char *model;      /* the MODEL operand, or the default for a command that has one */
    const char *revision;
    const char *cache_dir;
    bool local_only;
    const char *log_level;

    /* Engine. The numbers are 0 when the choice is left to it. */
    const char *device;
    const char *isa;
    int threads;
    int context;
    float gpu_memory_gb;
    int max_streams; /* 1 if batching is off */
    bool continuous_batching;
    bool no_prefix_cache;
    bool target_only;
    float prefix_cache_max_gb; /* negative when not given */
    float disk_kv_budget_gb;
    const char *disk_kv_dir;
    const char *draft_dir;
    const char *draft_quant;
    int draft_block;
    bool fetch_draft; /* the published one, where it pays. No flag: a launch sets it */
    int max_image_tokens;
    int max_image_pixels;
    bool no_images;
    const char *chat_template;

    /* serve */
    const char *host;
    const char *api_key;
    const char *served_model_name;
    int port;
    text_list allow_origins;
    text_list allow_hosts;
    bool no_tool_grammar;
    bool allow_remote_images;
    float idle_unload; /* seconds; 0 for never */
    const char *log_prompts;
    int max_tokens_cap;
    bool no_thinking_with_tools;
    bool startup_progress;

    /* stop */
    int stop_port; /* 0 when not given */

    /* check and devices */
    const char *reclaim;

    /* launch */
    const char *agent;
    char *const *agent_arguments; /* end with NULL, or are NULL */

    /* studio */
    int studio_port;
    bool no_browser;

    /* run, and for serve the defaults of requests. The numbers are negative when not given. */
    const char *prompt;
    const char *system;
    const char *thinking;
    text_list images;
    float temperature; /* for bench too */
    float top_p;
    float min_p;
    float repetition_penalty;
    float presence_penalty; /* NaN when not given */
    int top_k;
    int seed;
    int max_tokens;
    bool raw_prompt;
    bool verbose;

    /* convert and eval. `tokens` is 0 when not given. */
    const char *out;
    const char *calibration;
    const char *expert_bits;
    const char *text;
    const char *against;
    int tokens;
    int window;
    bool no_calibration;

    /* bench */
    integer_list prompt_lengths;
    integer_list streams;
    integer_list depths;
    int generate;
    bool synthetic;
    const char *synthetic_config;
    const char *synthetic_bits;
    bool synthetic_draft;
    const char *draft_kind;
    bool json;

    arena storage;
} cli_options;

engine_options options_for_engine(const cli_options *o);

typedef enum {
    OPTION_ON,       /* bool; takes no value */
    OPTION_OFF,      /* the same, and clears it */
    OPTION_TEXT,     /* const char *, not empty */
    OPTION_CHOICE,   /* const char *, one of the words in `value` */
    OPTION_INTEGER,  /* int. One that counts tokens may end in "k", for 1,024 */
    OPTION_REAL,     /* float */
    OPTION_TEXTS,    /* text_list: by repeating the flag or, if `value` has one, separated by commas */
    OPTION_INTEGERS, /* integer_list, likewise */
    OPTION_IGNORED,  /* no field: it has no effect here, and `help` says why */
    OPTION_REFUSED,  /* no field: Mach lacks the feature that `help` names */
} option_kind;

typedef struct option {
    const char *name;  /* without its dashes */
    const char *value; /* what the help calls its value; NULL for a switch */
    option_kind kind;
    unsigned commands; /* that take it */
    size_t field;      /* its offset in cli_options */
    const char *help;
    const char *initial;  /* the default, parsed like any value; or NULL */
    const char *fallback; /* without `initial`, words for what happens by default; or NULL */
    double min;           /* of a number */
    double max;
    char letter;          /* as in -p; or 0 */
    bool hidden;          /* it is there for the scripts of other programs, and only docs/guide.md has it */
    const char *variable; /* of a hidden one, or NULL */
} option;

extern const option option_table[];
extern const size_t option_count;

/* The flags that `serve` shows are also environment variables, for every command that takes them. */
typedef struct variable_name {
    char text[64]; /* empty if there is none */
} variable_name;
variable_name option_variable(const option *o);

/* The default as the help shows it, or NULL. */
const char *option_default(const option *o);

bool option_counts_tokens(const option *o);
