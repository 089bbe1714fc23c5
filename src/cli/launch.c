/* mach launch: finds a server, and then becomes the agent. So the terminal, signals and the exit status are
 * the agent's own, with nothing in between. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/command.h"
#include "cli/launch.h"
#include "engine/memory_plan.h"

static mach_status find_program(const agent *a, path *out, mach_err *err) {
    for (const char *rest = getenv("PATH"); rest && *rest;) {
        int size = (int)strcspn(rest, ":");
        if (path_format(out, NULL, "%.*s/%s", size ? size : 1, size ? rest : ".", a->program) == MACH_OK &&
            path_is_file(out->text) && access(out->text, X_OK) == 0)
            return MACH_OK;
        rest += size + (rest[size] == ':');
    }
    return FAIL(err, MACH_ERR_NOT_FOUND, "%s is not on the PATH; install it with: npm install -g %s",
                a->program, a->package);
}

/* A proxy could not reach this machine's server. Programs read either spelling of the list. */
static bool bypass_proxies(const char *host) {
    static const char *const names[] = {"no_proxy", "NO_PROXY"};
    const char *known = getenv(names[0]);
    if (!known || !*known) known = getenv(names[1]);
    if (known && strcmp(known, "*") == 0) return true;
    buffer list = {0};
    if (known && *known) buffer_printf(&list, "%s,", known);
    buffer_puts(&list, host);
    bool ok = !list.failed && setenv(names[0], list.data, 1) == 0 && setenv(names[1], list.data, 1) == 0;
    buffer_free(&list);
    return ok;
}

/* Returns only if it fails. */
static mach_status become(const agent *a, const path *program, const agent_arguments *own, char *const *given,
                          mach_err *err) {
    size_t count = 0;
    while (given && given[count]) count++;
    char **arguments = calloc(1 + own->count + count + 1, sizeof *arguments);
    bool ok = arguments != NULL;
    for (int i = 0; i < own->count; i++) ok &= !own->items[i].failed;
    if (ok) {
        arguments[0] = (char *)a->program;
        for (int i = 0; i < own->count; i++) arguments[1 + i] = own->items[i].data;
        for (size_t i = 0; i < count; i++) arguments[1 + own->count + i] = given[i];
        signal(SIGXFSZ, SIG_DFL); /* what main ignores would stay ignored */
        execv(program->text, arguments);
    }
    mach_status status =
        ok ? FAIL(err, MACH_ERR_IO, "cannot run %s: %s; install it again with: npm install -g %s",
                  program->text, strerror(errno), a->package)
           : FAIL_MEMORY(err);
    free(arguments);
    return status;
}

mach_status command_launch(const cli_options *options, mach_err *err) {
    const char *handover = getenv(LAUNCH_SERVER_VARIABLE);
    if (handover) launch_serve(options, handover);

    const agent *a = agent_find(options->agent);
    if (!a) return FAIL(err, MACH_ERR_ARGUMENT, "name an agent: mach launch claude|codex|opencode");
    path program;
    TRY(find_program(a, &program, err));
    launch_target target;
    TRY(launch_find_server(options, &target, err));
    if (target.context < a->min_context)
        return FAIL(
            err, MACH_ERR_CONTEXT,
            "%s has a context of %d tokens on %s, which cannot hold the instructions of %s; it needs %d at "
            "least. "
            "Stop any such server with 'mach stop', and launch with a larger --context or another --model",
            target.model_id.text, target.context, target.url, a->program, a->min_context);
    if (target.reused)
        log_info("using %s on %s/v1, with the flags that it was started with", target.model_id.text,
                 target.url);
    if (target.context < AGENT_CONTEXT)
        log_warning("a context of %d tokens leaves %s little room; it needs about %d", target.context,
                    a->program, AGENT_CONTEXT);

    agent_arguments own = {0};
    mach_status status =
        bypass_proxies(options->host) && a->configure(&target, options->agent_arguments, &own)
            ? become(a, &program, &own, options->agent_arguments, err)
            : FAIL_MEMORY(err);
    for (int i = 0; i < own.count; i++) buffer_free(&own.items[i]);
    return status;
}
