/* What each coding agent must be told in order to use a local server. It is all said in variables and
 * arguments, which outrank the user's own configuration and leave it as it is. */
#include <stdio.h>
#include <stdlib.h>

#include "base/number.h"
#include "chat/json_text.h"
#include "cli/launch.h"

#define KEY_VARIABLE "MACH_LAUNCH_KEY" /* other users of a machine can see arguments, but not variables */
#define DAY_MS "86400000"              /* a slow machine is no reason to give up on a request */

static int output_limit(const launch_target *t) {
    return MIN(t->context / 4, 32000);
}

static bool set_number(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    return setenv(name, text, 1) == 0;
}

static bool configure_claude(const launch_target *t, agent_arguments *arguments) {
    (void)arguments;
    static const char *const elsewhere[] = {
        "ANTHROPIC_API_KEY",       "CLAUDE_CODE_OAUTH_TOKEN",       "CLAUDE_CODE_USE_BEDROCK",
        "CLAUDE_CODE_USE_VERTEX",  "CLAUDE_CODE_USE_FOUNDRY",       "CLAUDE_CODE_USE_MANTLE",
        "CLAUDE_CODE_USE_GATEWAY", "CLAUDE_CODE_USE_ANTHROPIC_AWS", "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    };
    for (size_t i = 0; i < COUNT_OF(elsewhere); i++) unsetenv(elsewhere[i]);

    const char *const variables[][2] = {
        {"ANTHROPIC_BASE_URL", t->url},
        {"ANTHROPIC_AUTH_TOKEN", t->key},
        {"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1"}, /* or a settings file could send the work elsewhere */
        {"ANTHROPIC_MODEL", t->model_id.text},
        {"ANTHROPIC_DEFAULT_OPUS_MODEL", t->model_id.text},
        {"ANTHROPIC_DEFAULT_SONNET_MODEL", t->model_id.text},
        {"ANTHROPIC_DEFAULT_HAIKU_MODEL", t->model_id.text},
        {"CLAUDE_CODE_DISABLE_1M_CONTEXT", "1"}, /* or it rewrites a saved "opus" as "opus[1m]" */
        {"CLAUDE_CODE_ATTRIBUTION_HEADER", "0"},
        {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"},
        {"API_TIMEOUT_MS", DAY_MS},
    };
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        if (setenv(variables[i][0], variables[i][1], 1) != 0) return false;
    return set_number("CLAUDE_CODE_MAX_CONTEXT_TOKENS", t->context) &&
           set_number("CLAUDE_CODE_MAX_OUTPUT_TOKENS", output_limit(t));
}

static buffer *add_override(agent_arguments *arguments, const char *start) {
    buffer *argument = &arguments->items[arguments->count++];
    buffer_printf(argument, "--config=%s", start);
    return argument;
}

/* The values are TOML, whose strings JSON's are. Codex does not compact after an error for an overflow, so
 * it is told to compact early, and asks for the form that it does heed. */
static bool configure_codex(const launch_target *t, agent_arguments *arguments) {
    json_quote_text(add_override(arguments, "model="), t->model_id.text);
    buffer_printf(add_override(arguments, "model_context_window="), "%d", t->context);
    buffer_printf(add_override(arguments, "model_auto_compact_token_limit="), "%d",
                  t->context - output_limit(t));
    add_override(arguments, "web_search=\"disabled\"");
    add_override(arguments, "model_provider=\"mach\"");
    buffer_printf(add_override(arguments, "model_providers.mach="),
                  "{name=\"Mach\",base_url=\"%s/v1\",env_key=\"" KEY_VARIABLE "\",wire_api=\"responses\","
                  "http_headers={X-Mach-Overflow=\"usage\"}}",
                  t->url);
    return setenv(KEY_VARIABLE, t->key, 1) == 0;
}

/* It sends no images to a model that does not claim them. One that cannot see gets a note for each. */
static bool configure_opencode(const launch_target *t, agent_arguments *arguments) {
    (void)arguments;
    buffer id = {0}, config = {0};
    json_quote_text(&id, t->model_id.text);
    if (!id.failed)
        buffer_printf(&config,
                      "{\"model\":\"mach/%s,\"small_model\":\"mach/%s,\"enabled_providers\":[\"mach\"],"
                      "\"provider\":{\"mach\":{\"name\":\"Mach\",\"npm\":\"@ai-sdk/openai-compatible\","
                      "\"options\":{\"baseURL\":\"%s/v1\",\"apiKey\":\"{env:" KEY_VARIABLE "}\"},"
                      "\"models\":{%s:{\"modalities\":{\"input\":[\"text\",\"image\"],\"output\":[\"text\"]},"
                      "\"limit\":{\"context\":%d,\"output\":%d}}}}}}",
                      id.data + 1, id.data + 1, t->url, id.data, t->context, output_limit(t));
    bool ok = config.size && !config.failed && setenv("OPENCODE_CONFIG_CONTENT", config.data, 1) == 0 &&
              setenv(KEY_VARIABLE, t->key, 1) == 0;
    buffer_free(&id);
    buffer_free(&config);
    return ok;
}

const agent *agent_find(const char *name) {
    static const agent agents[] = {
        {"claude", "@anthropic-ai/claude-code", configure_claude},
        {"codex", "@openai/codex", configure_codex},
        {"opencode", "opencode-ai", configure_opencode},
    };
    for (size_t i = 0; name && i < COUNT_OF(agents); i++)
        if (strcmp(name, agents[i].program) == 0) return &agents[i];
    return NULL;
}
