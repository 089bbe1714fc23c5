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

    engine_options engine;
    uint64_t stamp; /* of the last load */

    /* Of the first load since the start or a failover. */
    const device_type *device; /* NULL until that has succeeded */
    int context;
} loader;

/* Reads the template, and downloads the model if need be. Close the loader even if this fails. */
mach_status loader_open(loader *l, const cli_options *options, mach_err *err);
void loader_close(loader *l);

/* A later load takes the device and the context of the first, and so gives the same bits. */
mach_status loader_load(loader *l, mach_model **out, mach_err *err);

/* Gives up the device for good, with a warning that names the cause. */
void loader_give_up_device(loader *l, const mach_err *cause);

/* After that, brings the service's model back on the next device that takes it. `*out` is the service's. A
 * failure also goes to the requests that wait. */
mach_status loader_fail_over(loader *l, const service *s, mach_model **out, mach_err *err);

bool options_allow_any_device(const cli_options *o);
service_options options_for_service(const cli_options *o, const char *model_id);
