/* What Studio's page can ask for, apart from HTTP. Any thread may call it. */
#pragma once

#include <stdatomic.h>

#include "base/file.h"
#include "studio/downloads.h"
#include "studio/supervisor.h"

/* What all actions share. */
typedef struct workplace {
    path program, folder; /* this one, and that of the documents */
    supervisor *supervisor;
    downloads downloads;
    atomic_bool quit;
} workplace;

/* `request` is an object. Appends the answer, which is JSON, or nothing. */
mach_status action_run(workplace *w, const char *name, json_object *request, buffer *out, mach_error *err);
