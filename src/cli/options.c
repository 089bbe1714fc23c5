/* The table of flags. */
#include "cli/options.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>

#include "base/number.h"

#define FIELD(name) offsetof(cli_options, name)

enum {
    ENGINE_COMMANDS = COMMAND_SERVE | COMMAND_RUN | COMMAND_BENCH,
    SAMPLING_COMMANDS = COMMAND_SERVE | COMMAND_RUN,
    MODEL_COMMANDS = ENGINE_COMMANDS | COMMAND_PULL | COMMAND_CHECK | COMMAND_CONVERT | COMMAND_EVAL |
        COMMAND_DOCTOR,
    ORIGINAL_COMMANDS = COMMAND_SERVE | COMMAND_RUN | COMMAND_CHECK,
    TOKEN_LIMIT = 1 << 24,
    STREAM_LIMIT = 256,
    THREAD_LIMIT = 1024,
    GB_LIMIT = 100000,
};

const option option_table[] = {
    {"host", "ADDRESS", OPTION_TEXT, COMMAND_SERVE, FIELD(host), .help = "The address to listen on",
     .initial = "127.0.0.1"},
    {"port", "N", OPTION_INTEGER, COMMAND_SERVE, FIELD(port),
     .help = "The port to listen on; 0 picks a free one", .initial = "8080", .max = 65535},
    {"api-key", "KEY", OPTION_TEXT, COMMAND_SERVE | COMMAND_RUN, FIELD(api_key),
     .help = "The key that clients must send", .fallback = "any key or none passes"},
    {"allow-origin", "ORIGIN,...", OPTION_TEXTS, COMMAND_SERVE, FIELD(allow_origins),
     .help = "Web origins whose pages may call the server", .fallback = "no foreign origin"},
    {"allow-host", "NAME,...", OPTION_TEXTS, COMMAND_SERVE, FIELD(allow_hosts),
     .help = "Further names by which clients may reach the server"},
    {"served-model-name", "NAME", OPTION_TEXT, COMMAND_SERVE, FIELD(served_model_name),
     .help = "The model id that replies carry", .fallback = "from MODEL"},
    {"no-tool-grammar", NULL, OPTION_ON, COMMAND_SERVE, FIELD(no_tool_grammar),
     .help = "Do not hold tool calls to their schemas, unless they are forced or strict"},
    {"allow-remote-images", NULL, OPTION_ON, COMMAND_SERVE, FIELD(allow_remote_images),
     .help = "Fetch images from the public HTTP and HTTPS URLs that requests name"},
    {"idle-unload", "SECONDS", OPTION_REAL, COMMAND_SERVE, FIELD(idle_unload),
     .help = "Free the model's memory after so long without a request; 0 never does", .initial = "0",
     .max = 1e6},
    {"log-prompts", "DIR", OPTION_TEXT, COMMAND_SERVE, FIELD(log_prompts),
     .help = "Write each rendered prompt and its reply there"},
    {"log-level", "debug|info|warning|error|critical", OPTION_CHOICE, ORIGINAL_COMMANDS, FIELD(log_level),
     .help = "The least that is logged", .initial = "info"},

    {"port", "N", OPTION_INTEGER, COMMAND_STOP, FIELD(stop_port), .help = "The port of the server to stop",
     .fallback = "the only one", .min = 1, .max = 65535},

    {"model", "MODEL", OPTION_TEXT, COMMAND_LAUNCH, FIELD(model), .help = "The model that the agent uses",
     .fallback = "the running server's, or the default model"},

    {"port", "N", OPTION_INTEGER, COMMAND_STUDIO, FIELD(studio_port),
     .help = "The port of Studio's page; 0, or one that is taken, picks a free one", .initial = "8079",
     .max = 65535},
    {"no-browser", NULL, OPTION_ON, COMMAND_STUDIO, FIELD(no_browser),
     .help = "Only print the page's address"},

    {"prompt", "TEXT", OPTION_TEXT, COMMAND_RUN, FIELD(prompt),
     .help = "Answer this, after any text that is piped in, and exit", .fallback = "chat in the terminal",
     .letter = 'p'},
    {"image", "FILE", OPTION_TEXTS, COMMAND_RUN, FIELD(images),
     .help = "An image to ask about; repeat it for several"},
    {"system", "TEXT", OPTION_TEXT, COMMAND_RUN, FIELD(system), .help = "The system prompt"},
    {"raw-prompt", NULL, OPTION_ON, COMMAND_RUN, FIELD(raw_prompt),
     .help = "Continue the text, with no chat template"},
    {"verbose", NULL, OPTION_ON, COMMAND_RUN, FIELD(verbose),
     .help = "Show tokens a second after each reply"},
    {"chat-template", "FILE", OPTION_TEXT, SAMPLING_COMMANDS, FIELD(chat_template),
     .help = "A chat template, as Jinja or in JSON such as tokenizer_config.json", .fallback = "the model's"},
    {"thinking", "on|off", OPTION_CHOICE, SAMPLING_COMMANDS, FIELD(thinking),
     .help = "Whether a reasoning model thinks before it answers", .fallback = "the model's"},
    {"max-tokens", "N", OPTION_INTEGER, COMMAND_RUN, FIELD(max_tokens),
     .help = "The longest reply, in tokens", .fallback = "what the context leaves", .min = 1,
     .max = TOKEN_LIMIT},

    {"reclaim", "DEVICE=BYTES[+PINNED]", OPTION_TEXT, COMMAND_CHECK | COMMAND_DEVICES, FIELD(reclaim),
     .help = "Plan as if this much more were free, as it will be when a running server stops"},

    {"out", "DIR", OPTION_TEXT, COMMAND_CONVERT, FIELD(out),
     .help = "The folder to write the pack to; required"},
    {"calibration", "FILE", OPTION_TEXT, COMMAND_CONVERT, FIELD(calibration),
     .help = "Text like that which the pack will read", .fallback = "text that the model writes"},
    {"calibration-tokens", "N", OPTION_INTEGER, COMMAND_CONVERT, FIELD(tokens),
     .help = "The most tokens to calibrate on", .fallback = "32768, or 131072 for a model with experts",
     .min = 2, .max = TOKEN_LIMIT},
    {"no-calibration", NULL, OPTION_ON, COMMAND_CONVERT, FIELD(no_calibration),
     .help = "Code the weights without a text, which is faster and worse"},
    {"expert-bits", "auto|1.5|4", OPTION_CHOICE, COMMAND_CONVERT, FIELD(expert_bits),
     .help = "Bits for each weight of a routed expert; auto takes 4 where 1.5 lose too much",
     .initial = "auto"},

    {"text", "FILE", OPTION_TEXT, COMMAND_EVAL, FIELD(text), .help = "The text to score; required"},
    {"against", "MODEL", OPTION_TEXT, COMMAND_EVAL, FIELD(against),
     .help = "The model to compare with, such as a pack's source"},
    {"window", "N", OPTION_INTEGER, COMMAND_EVAL, FIELD(window),
     .help = "Tokens in each piece of the text that is read by itself", .initial = "1024", .min = 2,
     .max = TOKEN_LIMIT},
    {"tokens", "N", OPTION_INTEGER, COMMAND_EVAL, FIELD(tokens),
     .help = "Read only this many tokens, in windows from all over the text", .fallback = "all", .min = 2,
     .max = TOKEN_LIMIT},

    {"synthetic", NULL, OPTION_ON, COMMAND_BENCH, FIELD(synthetic),
     .help = "In place of MODEL, the 35B geometry with random weights made in memory"},
    {"synthetic-config", "FILE", OPTION_TEXT, COMMAND_BENCH, FIELD(synthetic_config),
     .help = "With --synthetic, a model's config.json in place of that geometry"},
    {"synthetic-bits", "1.5|4", OPTION_CHOICE, COMMAND_BENCH, FIELD(synthetic_bits),
     .help = "With --synthetic, bits for each weight of a routed expert", .fallback = "1.5"},
    {"synthetic-draft", NULL, OPTION_ON, COMMAND_BENCH, FIELD(synthetic_draft),
     .help = "In place of --draft-dir, a draft of the published size with random weights"},
    {"draft-kind", "dflash|dflash2", OPTION_CHOICE, COMMAND_BENCH, FIELD(draft_kind),
     .help = "The kind of a draft with random weights", .initial = "dflash"},
    {"prompt", "N,...", OPTION_INTEGERS, COMMAND_BENCH, FIELD(prompt_lengths),
     .help = "Prompt tokens for each stream", .initial = "512", .min = 1, .max = TOKEN_LIMIT},
    {"generate", "N", OPTION_INTEGER, COMMAND_BENCH, FIELD(generate),
     .help = "Tokens that each stream decodes; 0 times only the prefill", .initial = "128",
     .max = TOKEN_LIMIT},
    {"streams", "N,...", OPTION_INTEGERS, COMMAND_BENCH, FIELD(streams), .help = "Requests that run together",
     .initial = "1", .min = 1, .max = STREAM_LIMIT},
    {"depth", "N,...", OPTION_INTEGERS, COMMAND_BENCH, FIELD(depths),
     .help = "Untimed tokens of context before each prompt", .initial = "0", .max = TOKEN_LIMIT},
    {"json", NULL, OPTION_ON,
     COMMAND_PULL | COMMAND_CHECK | COMMAND_EVAL | COMMAND_BENCH | COMMAND_DEVICES | COMMAND_LIST |
         COMMAND_PS,
     FIELD(json), .help = "Print one JSON object for each result"},

    {"temperature", "X", OPTION_REAL, SAMPLING_COMMANDS | COMMAND_BENCH, FIELD(temperature),
     .help = "The sampling temperature; 0 is greedy", .fallback = "the model's", .max = 2},
    {"top-k", "N", OPTION_INTEGER, SAMPLING_COMMANDS, FIELD(top_k),
     .help = "Sample among the N likeliest tokens; 0 keeps all", .fallback = "the model's", .max = INT_MAX},
    {"top-p", "X", OPTION_REAL, SAMPLING_COMMANDS, FIELD(top_p),
     .help = "Sample among the likeliest tokens that hold this share of the probability",
     .fallback = "the model's", .max = 1},
    {"seed", "N", OPTION_INTEGER, COMMAND_RUN, FIELD(seed), .help = "The same seed gives the same reply",
     .fallback = "random", .max = INT_MAX},

    {"device", DEVICE_NAMES, OPTION_CHOICE,
     ENGINE_COMMANDS | COMMAND_CHECK | COMMAND_CONVERT | COMMAND_EVAL | COMMAND_DOCTOR, FIELD(device),
     .help = "Where the model runs; auto takes the fastest", .initial = "auto"},
    {"isa", "NAME", OPTION_TEXT, COMMAND_BENCH, FIELD(isa),
     .help = "The CPU's kernels: avx512, avxvnni, avx2, i8mm, neon or portable",
     .fallback = "the fastest that it runs"},
    {"threads", "N", OPTION_INTEGER, ENGINE_COMMANDS | COMMAND_CONVERT | COMMAND_EVAL | COMMAND_DOCTOR,
     FIELD(threads), .help = "CPU threads", .fallback = "one for each core", .min = 1, .max = THREAD_LIMIT},
    {"context", "N", OPTION_INTEGER, ENGINE_COMMANDS | COMMAND_CHECK, FIELD(context),
     .help = "The most tokens in a prompt and its reply together", .fallback = "the most that fits", .min = 2,
     .max = TOKEN_LIMIT},
    {"gpu-memory-gb", "X", OPTION_REAL, ENGINE_COMMANDS | COMMAND_CHECK | COMMAND_DEVICES,
     FIELD(gpu_memory_gb),
     .help = "The most GPU memory to take; weights that then have no room lie in host memory",
     .fallback = "what is free", .min = 0.001, .max = GB_LIMIT},
    {"max-streams", "N", OPTION_INTEGER, ENGINE_COMMANDS | COMMAND_CHECK, FIELD(max_streams),
     .help = "Replies that are generated together; more wait their turn", .fallback = "32", .min = 1,
     .max = STREAM_LIMIT},
    {"continuous-batching", NULL, OPTION_ON, ENGINE_COMMANDS, FIELD(continuous_batching),
     .help = "Let requests share steps, which changes no output", .initial = "on"},
    {"no-continuous-batching", NULL, OPTION_OFF, ENGINE_COMMANDS, FIELD(continuous_batching),
     .help = "Generate one reply at a time, whatever --max-streams says"},
    {"max-image-tokens", "N", OPTION_INTEGER, COMMAND_SERVE | COMMAND_RUN | COMMAND_CHECK,
     FIELD(max_image_tokens), .help = "A larger image is scaled down; a token is 32 x 32 pixels",
     .initial = "2048", .min = MIN_IMAGE_TOKENS, .max = MAX_IMAGE_TOKENS},
    {"no-images", NULL, OPTION_ON, COMMAND_SERVE | COMMAND_RUN | COMMAND_CHECK, FIELD(no_images),
     .help = "Take no images, and set no memory aside for the vision tower"},
    {"no-prefix-cache", NULL, OPTION_ON, ENGINE_COMMANDS, FIELD(no_prefix_cache),
     .help = "Compute every prompt from its start"},
    {"prefix-cache-max-gb", "X", OPTION_REAL, ENGINE_COMMANDS, FIELD(prefix_cache_max_gb),
     .help = "The device memory that the prefix cache may hold; 0 turns it off",
     .fallback = "half of what is free", .max = GB_LIMIT},
    {"disk-kv-dir", "DIR", OPTION_TEXT, ENGINE_COMMANDS, FIELD(disk_kv_dir),
     .help = "A folder that keeps cached prefixes across restarts", .fallback = "in memory only"},
    {"disk-kv-budget-gb", "X", OPTION_REAL, ENGINE_COMMANDS, FIELD(disk_kv_budget_gb),
     .help = "The most that this folder may hold; 0 leaves it unused", .initial = "20", .max = GB_LIMIT},
    {"draft-dir", "DIR_OR_ID", OPTION_TEXT, ENGINE_COMMANDS | COMMAND_CHECK, FIELD(draft_dir),
     .help = "A DFlash or DFlash 2 draft, which speeds decoding up and changes no output",
     .fallback = "the model's published draft, if it is downloaded"},
    {"draft-quant", "none|w8|w4", OPTION_CHOICE, ENGINE_COMMANDS | COMMAND_CHECK, FIELD(draft_quant),
     .help = "The precision of the draft's weights: as stored, 8 bits or 4", .initial = "w4"},
    {"draft-block", "N", OPTION_INTEGER, ENGINE_COMMANDS, FIELD(draft_block),
     .help = "Verify draft tokens in blocks of this many rows", .fallback = "what pays best, step by step",
     .min = 2, .max = MAX_VERIFY_SPAN},
    {"target-only", NULL, OPTION_ON, ENGINE_COMMANDS | COMMAND_CHECK, FIELD(target_only),
     .help = "Do not speculate: no draft model, no prompt lookup and no jump-forward"},

    /* The original Mach's. */
    {"checkpoint", "MODEL", OPTION_TEXT, MODEL_COMMANDS, FIELD(model), .hidden = true},
    {"revision", "REV", OPTION_TEXT, MODEL_COMMANDS, FIELD(revision), .hidden = true},
    {"cache-dir", "DIR", OPTION_TEXT, MODEL_COMMANDS | COMMAND_LIST | COMMAND_REMOVE, FIELD(cache_dir),
     .hidden = true},
    {"local-only", NULL, OPTION_ON, MODEL_COMMANDS, FIELD(local_only), .hidden = true},
    {"context-length", "N", OPTION_INTEGER, ORIGINAL_COMMANDS, FIELD(context), .min = 2, .max = TOKEN_LIMIT,
     .hidden = true},
    {"min-p", "X", OPTION_REAL, COMMAND_RUN, FIELD(min_p), .max = 1, .hidden = true},
    {"repetition-penalty", "X", OPTION_REAL, COMMAND_RUN, FIELD(repetition_penalty), .max = 100,
     .hidden = true},
    {"presence-penalty", "X", OPTION_REAL, COMMAND_RUN, FIELD(presence_penalty), .min = -2, .max = 2,
     .hidden = true},
    {"model-id", "ID", OPTION_TEXT, COMMAND_SERVE, FIELD(served_model_name), .hidden = true},
    {"default-top-k", "N", OPTION_INTEGER, COMMAND_SERVE, FIELD(top_k), .max = INT_MAX, .hidden = true},
    {"max-tokens-cap", "N", OPTION_INTEGER, COMMAND_SERVE, FIELD(max_tokens_cap), .max = TOKEN_LIMIT,
     .hidden = true},
    {"disable-thinking-for-tools", NULL, OPTION_ON, COMMAND_SERVE, FIELD(no_thinking_with_tools),
     .hidden = true},
    {"enforce-tool-grammar", NULL, OPTION_OFF, COMMAND_SERVE, FIELD(no_tool_grammar), .hidden = true,
     .variable = "MACH_ENFORCE_TOOL_GRAMMAR"},
    {"no-enforce-tool-grammar", NULL, OPTION_ON, COMMAND_SERVE, FIELD(no_tool_grammar), .hidden = true},
    {"block-size", "N", OPTION_INTEGER, SAMPLING_COMMANDS, FIELD(draft_block), .min = 2,
     .max = MAX_VERIFY_SPAN, .hidden = true},
    {"prefix-cache", NULL, OPTION_OFF, COMMAND_SERVE, FIELD(no_prefix_cache), .hidden = true},
    {"startup-progress-jsonl", NULL, OPTION_ON, COMMAND_SERVE, FIELD(startup_progress), .hidden = true},
    {"vision-allow-remote-urls", NULL, OPTION_ON, COMMAND_SERVE, FIELD(allow_remote_images), .hidden = true,
     .variable = "MACH1_VISION_ALLOW_REMOTE_URLS"},
    {"vision-max-pixels", "N", OPTION_INTEGER, ORIGINAL_COMMANDS, FIELD(max_image_pixels), .min = 1,
     .max = INT_MAX, .hidden = true, .variable = "MACH1_VISION_MAX_PIXELS"},
    {"backend", "NAME", OPTION_IGNORED, ORIGINAL_COMMANDS, .help = "--device chooses where the model runs",
     .hidden = true},
    {"profile", "NAME", OPTION_IGNORED, ORIGINAL_COMMANDS,
     .help = "there is one set of kernels for each device", .hidden = true},
    {"wired-gb", "X", OPTION_IGNORED, ORIGINAL_COMMANDS, .help = "memory is planned from what is free",
     .hidden = true},
    {"prefill-chunk-size", "N", OPTION_IGNORED, ORIGINAL_COMMANDS,
     .help = "chunks follow the device's measured speed", .hidden = true},
    {"prefix-cache-max-entries", "N", OPTION_IGNORED, COMMAND_SERVE,
     .help = "--prefix-cache-max-gb bounds the cache", .hidden = true},
    {"turboquant-bits", "N", OPTION_IGNORED, SAMPLING_COMMANDS, .help = "the KV cache is not quantised",
     .hidden = true},
    {"turboquant-kv", NULL, OPTION_REFUSED, SAMPLING_COMMANDS, .help = "quantising the KV cache",
     .hidden = true},
    {"suppress-duplicate-failed-tool-calls", NULL, OPTION_REFUSED, COMMAND_SERVE,
     .help = "replacing a model's call with a fixed text", .hidden = true},
};

const size_t option_count = COUNT_OF(option_table);

variable_name option_variable(const option *o) {
    variable_name name = {""};
    if (o->variable) snprintf(name.text, sizeof name.text, "%s", o->variable);
    if (o->hidden || !(o->commands & COMMAND_SERVE)) return name;
    snprintf(name.text, sizeof name.text, "MACH_%s", o->name);
    for (char *c = name.text; *c; c++) *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
    return name;
}

const char *option_default(const option *o) {
    return o->initial ? o->initial : o->fallback;
}

bool option_counts_tokens(const option *o) {
    return o->max == TOKEN_LIMIT || o->max == MAX_IMAGE_TOKENS;
}

static uint64_t gigabytes(float count) {
    return count > 0 ? (uint64_t)ceil(count * 1e9) : 0;
}

static draft_quant draft_quant_of(const char *name) {
    if (!name || strcmp(name, "w4") == 0) return DRAFT_QUANT_W4;
    return strcmp(name, "w8") == 0 ? DRAFT_QUANT_W8 : DRAFT_QUANT_NONE;
}

engine_options options_for_engine(const cli_options *o) {
    return (engine_options){
        .backend = {.device = o->device, .isa = o->isa, .threads = o->threads, .context = o->context},
        .max_streams = o->max_streams,
        .gpu_memory_bytes = gigabytes(o->gpu_memory_gb),
        .vision = {.max_tokens = o->max_image_tokens, .off = o->no_images},
        .cache = {.off = o->no_prefix_cache || o->prefix_cache_max_gb == 0,
                  .memory_bytes = gigabytes(o->prefix_cache_max_gb),
                  .folder = o->disk_kv_budget_gb > 0 ? o->disk_kv_dir : NULL,
                  .disk_bytes = gigabytes(o->disk_kv_budget_gb)},
        .speculation = {.off = o->target_only,
                        .block = o->draft_block,
                        .draft_quant = draft_quant_of(o->draft_quant)},
    };
}
