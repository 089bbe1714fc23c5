/* `mach stop`: ends one of this user's servers as SIGTERM does, and waits until its port and its memory are
 * free. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "cli/command.h"
#include "cli/registry.h"

/* A repository's name stands for any revision of it. */
static bool is_repository(const char *model, const char *served) {
    const size_t size = strlen(model);
    return size && strncmp(model, served, size) == 0 && (!served[size] || served[size] == '@');
}

static bool is_named(const server_record *s, const cli_options *o) {
    path folder;
    if (o->stop_port && s->port != o->stop_port) return false;
    if (!o->model || strcmp(o->model, s->model_id.text) == 0 || is_repository(o->model, s->repository.text))
        return true;
    return realpath(o->model, folder.text) && strcmp(folder.text, s->directory.text) == 0;
}

static mach_status stop_one(const server_record *servers, size_t count, const cli_options *o, mach_err *err) {
    const server_record *chosen = NULL;
    for (size_t i = 0; i < count; i++) {
        if (!is_named(&servers[i], o)) continue;
        if (chosen)
            return FAIL(err, MACH_ERR_ARGUMENT,
                        "several servers are running; see 'mach ps', and choose one with --port");
        chosen = &servers[i];
    }
    if (!chosen)
        return FAIL(err, MACH_ERR_NOT_FOUND, "%s",
                    count ? "no such server is running; see 'mach ps'" : "no server of yours is running");
    if (kill(chosen->pid, SIGTERM) != 0 && errno != ESRCH)
        return FAIL(err, MACH_ERR_IO, "cannot stop process %ld: %s", (long)chosen->pid, strerror(errno));
    kill(chosen->pid, SIGCONT); /* in case Ctrl-Z has suspended it */
    registry_await_end(chosen);
    printf("stopped %s on port %d\n", chosen->model_id.text, chosen->port);
    return MACH_OK;
}

mach_status command_stop(const cli_options *options, mach_err *err) {
    server_record *servers;
    size_t count;
    mach_status status = registry_list(&servers, &count, err);
    if (status == MACH_OK) status = stop_one(servers, count, options, err);
    free(servers);
    return status;
}
