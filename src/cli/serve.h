/* Serving a model, for the commands that do. */
#pragma once

#include "base/file.h"
#include "cli/options.h"

/* For a server that runs on another process's behalf. */
typedef struct serve_owner {
    void *self;
    void (*ready)(void *self, int port);
    bool (*wanted)(void *self); /* asked ten times a second; false stops the server */
} serve_owner;

/* Serves until a signal comes or the last device is lost. `owner` may be NULL. */
mach_status serve_model(const cli_options *options, const serve_owner *owner, mach_err *err);

/* The id under which the options' model is served. */
mach_status serve_choose_id(const cli_options *options, path *id, mach_err *err);
