/* What all exchanges share: the model, the operator's choices, and what one request leaves for later ones. */
#pragma once

#include "server/item_store.h"
#include "server/residency.h"

/* For requests that name none. A negative number leaves the choice to the model. */
typedef struct request_defaults {
    float temperature;
    int top_k;
    float top_p;
    int thinking; /* 0 or 1 */
    bool no_thinking_with_tools;
    int max_tokens_cap; /* lowers even a limit that a request names; 0 for none */
} request_defaults;

#define MODEL_DEFAULTS ((request_defaults){.temperature = -1, .top_k = -1, .top_p = -1, .thinking = -1})

/* Its strings must outlive the service. */
typedef struct service_options {
    const char *model_id;
    request_defaults defaults;
    bool any_device; /* the user named none, so a lost GPU gives way to the next device */
    bool tool_grammar;
    bool remote_images;
    const char *prompt_folder; /* for prompt_log.h, or NULL */
} service_options;

/* Constant once open. What it points to has locks of its own. */
typedef struct service {
    service_options options;
    long long started; /* Unix time */
    residency *residency;
    item_store *items;
    struct warmup_table *warmups;
    struct completion_record *last_completion;
} service;

/* Takes over the model. Close the service even if this fails. */
mach_status service_open(service *s, mach_model *model, const service_options *options, mach_err *err);
void service_close(service *s);

/* Looks after the work that outlives its request, and after lost GPUs' models. Call it several times a
 * second. Returns whether all of those are closed. */
bool service_tend(const service *s);
