/* An exchange is one API request, from its JSON to the last byte of its response, apart from HTTP. Its
 * endpoint only translates: the JSON into requests for `chat`, and their events into JSON. It belongs to
 * its connection's thread. */
#pragma once

#include "chat/request.h"
#include "server/fields.h"
#include "server/prompt_log.h"
#include "server/service.h"

enum {
    MAX_BODY_BYTES = 32 << 20,
    MAX_BODY_VALUES = 1 << 20,     /* bounds the parsed tree, which can be 200 times the body */
    MAX_BODY_CONTAINERS = 1 << 17, /* the arrays and objects among those */
    MAX_PROMPTS = 256,
    HEARTBEAT_SECONDS = 2,
};

#define DEVICE_LOST_CODE "device_lost" /* of a request that a failover cut short */

typedef struct exchange exchange;

/* Each of these appends to the exchange's `out`. An endpoint that submits nothing to the engine needs only
 * `begin` and `write_error`. */
typedef struct endpoint {
    mach_status (*begin)(exchange *x, field body);
    void (*write_error)(exchange *x);
    void (*write_event)(exchange *x, const mach_event *event); /* never a timeout, nor MACH_EVENT_DONE */
    void (*write_heartbeat)(exchange *x);
    void (*while_waiting)(exchange *x); /* after each wait without an event; may be NULL */
    void (*write_end)(exchange *x);
    void (*release)(void *state);
    bool needs_no_model; /* so it neither loads the model nor keeps it loaded */
} endpoint;

typedef struct token_usage {
    int prompt;
    int cached;
    int generated;
    int reasoning;
} token_usage;

struct exchange {
    const service *service;
    const endpoint *endpoint;
    const char *path_parameter; /* what the route takes from the URL, or ""; valid during `begin` */
    bool overflow_as_usage;     /* the client compacts its context on a high usage, not on an error */

    model_hold hold;
    mach_model *model; /* NULL until exchange_is_ready, and for an endpoint that needs none */

    /* Set by read_request. */
    prompt_log prompt_log;
    mach_request *request;
    bool hides_reasoning; /* the model thinks, but the endpoint gets none of that text */
    char id[25];          /* random; the stem of every id in the reply */
    long long created;
    field schema_field; /* where the answer's schema stood; valid during `begin` */

    void *state;              /* the endpoint's */
    bool streamed;            /* `out` is server-sent events, to be sent as they come */
    const char *content_type; /* of an `out` that is neither events nor JSON */
    buffer out;
    bool ended; /* nothing more will be added to `out` */
    api_error error;

    /* One for each prompt. They run together, and are read one after the other. */
    mach_reply *replies[MAX_PROMPTS];
    int reply_count;
    int current;

    token_usage usage;          /* of all replies so far */
    token_usage finished_usage; /* of those before `current` */
    mach_finish finish;         /* of the last choice that finished */
    cache_report cache;         /* of the last reply that was read */

    /* In platform_seconds. */
    double start_time;
    double first_token_time;
    double last_token_time;
    double last_output; /* when `out` last grew */
};

static inline exchange exchange_make(const service *s, const endpoint *e, bool overflow_as_usage) {
    return (exchange){.service = s, .endpoint = e, .overflow_as_usage = overflow_as_usage};
}

/* Asks for the model. False while that is being loaded, and true once the exchange can begin. */
bool exchange_is_ready(exchange *x);

/* `body` is NULL for a GET, and is emptied. A refusal ends the exchange, with the error in `out` and
 * `streamed` false. */
void exchange_begin(exchange *x, buffer *body);

/* Waits at most `seconds` for an event, and writes what comes of it. */
void exchange_advance(exchange *x, double seconds);

/* Ends the exchange with the failure that `error` holds, and cancels its work. */
void exchange_fail(exchange *x);

/* Appends the outcome, for the log. It holds nothing that the client wrote. */
void exchange_summarize(const exchange *x, buffer *line);

/* The tokens of the current prompt that are cached or computed; -1 while it is queued. */
static inline int exchange_prefilled(const exchange *x) {
    return x->usage.generated > x->finished_usage.generated ? x->usage.prompt - x->finished_usage.prompt
                                                            : x->cache.prefilled;
}

void exchange_close(exchange *x);

/* For `begin`: starts one more reply. `source` is the field that the prompt came from. */
mach_status exchange_submit(exchange *x, const mach_request *request, const chat_prompt *prompt,
                            field source);

/* The same for the request's conversation. The caller frees `prompt`, which is empty or NULL. */
mach_status exchange_submit_chat(exchange *x, const mach_request *request, field source, chat_prompt *prompt);
