/* Loading the model that a command line names, once or again and again. */
#pragma once

#include "base/file.h"
#include "checkpoint/checkpoint.h"
#include "cli/options.h"
#include "server/service.h"

typedef struct loader {
    const cli_options *options;
    path directory; /* without links, so that it stays the same model */
    path draft;
    chat_templates templates; /* of --chat-template, or empty */

    uint64_t stamp; /* of the last load */

    /* Of the first load. */
    engine_options engine;
    int context;
} loader;

/* Reads the template, and downloads the model if need be. Close the loader even if this fails. */
mach_status loader_open(loader *l, const cli_options *options, mach_err *err);
void loader_close(loader *l);

/* A later load takes the device and the context of the first, and so gives the same bits. */
mach_status loader_load(loader *l, mach_model **out, mach_err *err);

service_options options_for_service(const cli_options *o, const char *model_id);
