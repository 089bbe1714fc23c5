/* The parser of flags, and the table against docs/configuration.md. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/file.h"
#include "base/number.h"
#include "cli/parse.h"

static const command serve = {"serve", COMMAND_SERVE, MODEL_DEFAULTED, .operands = "[MODEL]"},
                     run = {"run", COMMAND_RUN, MODEL_DEFAULTED, .operands = "[MODEL]"},
                     pull = {"pull", COMMAND_PULL, MODEL_REQUIRED, .operands = "MODEL"},
                     list = {"list", COMMAND_LIST, MODEL_NONE, .operands = ""},
                     bench = {"bench", COMMAND_BENCH, MODEL_OPTIONAL, .operands = "MODEL|--synthetic"};

static cli_options parsed;
static mach_err error;

#define WORDS(...) ((char *[]){__VA_ARGS__, NULL})

static mach_status parse(const command *c, char *const *arguments) {
    options_free(&parsed);
    return options_parse(c, arguments, &parsed, &error);
}

static void accepts(const command *c, char *const *arguments) {
    if (parse(c, arguments) != MACH_OK) fail_msg("%s", error.message);
}

static void refuses(const command *c, char *const *arguments, const char *words) {
    assert_int_equal(parse(c, arguments), MACH_ERR_ARGUMENT);
    if (!strstr(error.message, words)) fail_msg("\"%s\" does not say \"%s\"", error.message, words);
}

static int reset(void **state) {
    (void)state;
    options_free(&parsed);
    for (size_t i = 0; i < option_count; i++) {
        variable_name name = option_variable(&option_table[i]);
        if (*name.text) unsetenv(name.text);
    }
    return 0;
}

static void defaults_are_those_of_the_interface(void **state) {
    (void)state;
    accepts(&serve, WORDS(NULL));
    assert_string_equal(parsed.model, "SyzygyResearch/Mach-1-Additive-35B");
    assert_string_equal(parsed.host, "127.0.0.1");
    assert_string_equal(parsed.device, "auto");
    assert_int_equal(parsed.port, 8080);
    assert_int_equal(parsed.threads + parsed.context + parsed.max_streams + parsed.allow_origins.count, 0);
    assert_null(parsed.api_key);
    assert_true(parsed.temperature < 0 && parsed.seed < 0);
    accepts(&bench, WORDS(NULL));
    assert_null(parsed.model);
}

static void flags_and_the_model_come_in_any_order_and_form(void **state) {
    (void)state;
    accepts(&serve, WORDS("--port", "1", "my model", "--port=0", "--api-key=a=b", "--target-only"));
    assert_string_equal(parsed.model, "my model");
    assert_string_equal(parsed.api_key, "a=b");
    assert_int_equal(parsed.port, 0);
    assert_true(parsed.target_only);
    accepts(&run, WORDS("--prompt", "- a list, --of things", "--temperature", "0.5", "--", "--folder"));
    assert_string_equal(parsed.prompt, "- a list, --of things");
    assert_string_equal(parsed.model, "--folder");
    assert_true(parsed.temperature == 0.5F);

    assert_true(options_mention(&run, WORDS("--seed", "--help"), "--help"));
    assert_false(options_mention(&run, WORDS("--prompt", "--help"), "--help"));
    assert_false(options_mention(&run, WORDS("--", "--help"), "--help"));
}

static void lists_take_commas_and_repeats(void **state) {
    (void)state;
    accepts(&bench, WORDS("--streams", "1,4", "--streams=16", "--prompt", "7"));
    assert_int_equal(parsed.streams.count, 3);
    assert_memory_equal(parsed.streams.items, ((int[]){1, 4, 16}), 3 * sizeof(int));
    assert_int_equal(parsed.prompt_lengths.count, 1);
    assert_int_equal(parsed.depths.count, 1);

    char many[2 * MAX_LIST_ITEMS + 1] = "";
    for (size_t i = 0; i < MAX_LIST_ITEMS; i++) many[2 * i] = '1', many[2 * i + 1] = ',';
    accepts(&bench, WORDS("--depth", many));
    refuses(&bench, WORDS("--depth", many, "--depth", "1"), "at most 64");
}

static void variables_count_unless_a_flag_is_given(void **state) {
    (void)state;
    setenv("MACH_PORT", "9000\r", 1);
    setenv("MACH_HOST", "", 1);
    setenv("MACH_ALLOW_HOST", "a.test, b.test", 1);
    setenv("MACH_NO_CONTINUOUS_BATCHING", "True", 1);
    accepts(&serve, WORDS("--max-streams", "4"));
    assert_int_equal(parsed.port, 9000);
    assert_string_equal(parsed.host, "127.0.0.1");
    assert_int_equal(parsed.allow_hosts.count, 2);
    assert_string_equal(parsed.allow_hosts.items[1], "b.test");
    assert_int_equal(parsed.max_streams, 1);

    setenv("MACH_PORT", "http", 1);
    refuses(&serve, WORDS(NULL), "MACH_PORT must be a whole number from 0 to 65535, not 'http'");
    accepts(&run, WORDS(NULL));
    accepts(&serve, WORDS("--port", "1", "--allow-host", "c.test", "--continuous-batching"));
    assert_int_equal(parsed.allow_hosts.count, 1);
    assert_int_equal(parsed.max_streams, 0);

    setenv("MACH_NO_CONTINUOUS_BATCHING", "0", 1);
    accepts(&run, WORDS(NULL));
    assert_int_equal(parsed.max_streams, 0);
    setenv("MACH_TARGET_ONLY", "maybe", 1);
    refuses(&run, WORDS(NULL), "MACH_TARGET_ONLY must be 1 or 0");
}

static void mistakes_are_named_with_their_remedy(void **state) {
    (void)state;
    refuses(&serve, WORDS("--prot", "80"), "did you mean --port?");
    refuses(&serve, WORDS("-port", "80"), "did you mean --port?");
    refuses(&serve, WORDS("--max_streams=2"), "did you mean --max-streams?");
    refuses(&serve, WORDS("--context-size", "2"), "did you mean --context?");
    refuses(&serve, WORDS("--model", "x"), "mach serve [MODEL]");
    refuses(&serve, WORDS("--prompt", "x"), "see 'mach serve --help'");
    refuses(&serve, WORDS("--port"), "--port needs a value");
    refuses(&serve, WORDS("--api-key", "--port", "80"), "--api-key needs a value");
    refuses(&serve, WORDS("--api-key", ""), "empty");
    refuses(&serve, WORDS("--allow-host", ","), "needs a value");
    refuses(&serve, WORDS("--device", "cp"), "one of auto|cpu|cuda|metal|vulkan|reference, not 'cp'");
    refuses(&serve, WORDS("a", "b"), "unexpected 'b'");
    refuses(&serve, WORDS(""), "MODEL is empty");
    refuses(&list, WORDS("a"), "unexpected 'a'");
    refuses(&pull, WORDS(NULL), "mach pull MODEL");

    char *numbers[] = {"-1", "65536", "8k", "1.5", "0x10", "99999999999999999999999"};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) refuses(&serve, WORDS("--port", numbers[i]), "0 to 65535");
    char *reals[] = {"-1", "nan", "inf", "0,7", "3"};
    for (size_t i = 0; i < COUNT_OF(reals); i++) refuses(&run, WORDS("--temperature", reals[i]), "0 to 2");

    refuses(&serve, WORDS("--apikey=secret"), "did you mean --api-key?");
    assert_null(strstr(error.message, "secret"));
}

static void counts_of_tokens_take_a_k(void **state) {
    (void)state;
    accepts(&run, WORDS("--context", "32k", "--max-tokens=2K", "--max-image-tokens", "16k"));
    assert_int_equal(parsed.context, 32768);
    assert_int_equal(parsed.max_tokens, 2048);
    assert_int_equal(parsed.max_image_tokens, 16384);
    accepts(&bench, WORDS("--depth", "0,8k"));
    assert_int_equal(parsed.depths.items[1], 8192);
    char *wrong[] = {"k", "32kb", "1.5k", "16385k", "-1k"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) refuses(&run, WORDS("--context", wrong[i]), "whole number");
}

static void the_originals_flags_set_ours(void **state) {
    (void)state;
    accepts(&serve, WORDS("--checkpoint", "a/b", "--block-size", "6", "--context-length", "2k", "--log-level",
                          "WARNING", "--no-prefix-cache", "--prefix-cache", "--no-enforce-tool-grammar"));
    assert_string_equal(parsed.model, "a/b");
    assert_string_equal(parsed.log_level, "warning");
    assert_int_equal(parsed.draft_block, 6);
    assert_int_equal(parsed.context, 2048);
    assert_true(!parsed.no_prefix_cache && parsed.no_tool_grammar);

    setenv("MACH_ENFORCE_TOOL_GRAMMAR", "0", 1);
    setenv("MACH1_VISION_ALLOW_REMOTE_URLS", "1", 1);
    setenv("MACH1_VISION_MAX_PIXELS", "1048576", 1);
    accepts(&serve, WORDS(NULL));
    assert_true(parsed.no_tool_grammar && parsed.allow_remote_images);
    assert_int_equal(parsed.max_image_tokens, 1024);
    accepts(&serve, WORDS("--enforce-tool-grammar", "--max-image-tokens", "100"));
    assert_false(parsed.no_tool_grammar);
    assert_int_equal(parsed.max_image_tokens, 100);
}

static void append_row(buffer *row, const option *o) {
    buffer_printf(row, "| `--%s%s", o->name, o->value ? " " : "");
    for (const char *c = o->value; c && *c; c++) buffer_printf(row, "%s%c", *c == '|' ? "\\" : "", *c);
    buffer_printf(row, "` | %s | %s |\n", o->help, option_default(o) ? option_default(o) : "");
}

static void the_documentation_has_every_flag_and_no_other(void **state) {
    (void)state;
    buffer page = {0}, row = {0};
    assert_int_equal(file_read_text("docs/configuration.md", 1 << 20, &page, NULL), MACH_OK);
    size_t missing = 0, documented = 0, shown = 0;
    for (size_t i = 0; i < option_count; i++) {
        if (option_table[i].hidden) continue;
        shown++;
        buffer_truncate(&row, 0);
        append_row(&row, &option_table[i]);
        if (strstr(page.data, row.data)) continue;
        print_error("docs/configuration.md lacks: %s", row.data);
        missing++;
    }
    for (const char *c = page.data; (c = strstr(c, "\n| `--")); c++) documented++;
    buffer_free(&row);
    buffer_free(&page);
    assert_int_equal(missing, 0);
    assert_int_equal(documented, shown);
}

static void the_guide_names_every_hidden_flag(void **state) {
    (void)state;
    buffer page = {0};
    assert_int_equal(file_read_text("docs/guide.md", 1 << 20, &page, NULL), MACH_OK);
    for (const option *o = option_table; o < option_table + option_count; o++)
        if (o->hidden && !strstr(page.data, o->variable ? o->variable : o->name))
            fail_msg("docs/guide.md lacks --%s", o->name);
    buffer_free(&page);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(defaults_are_those_of_the_interface, reset),
        cmocka_unit_test_setup(flags_and_the_model_come_in_any_order_and_form, reset),
        cmocka_unit_test_setup(lists_take_commas_and_repeats, reset),
        cmocka_unit_test_setup(variables_count_unless_a_flag_is_given, reset),
        cmocka_unit_test_setup(mistakes_are_named_with_their_remedy, reset),
        cmocka_unit_test_setup(counts_of_tokens_take_a_k, reset),
        cmocka_unit_test_setup(the_originals_flags_set_ours, reset),
        cmocka_unit_test(the_guide_names_every_hidden_flag),
        cmocka_unit_test(the_documentation_has_every_flag_and_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, reset);
}
