/* A client of Mach's API, for `mach run`. Its requests go to a running server of the model if there is one,
 * and else to the same endpoints in this process, with no socket. For one thread. */
#pragma once

#include "base/json.h"
#include "cli/options.h"

typedef struct client client;

typedef enum { ASK_CAPABILITIES, ASK_TOKENIZE, ASK_CHAT, ASK_COMPLETION } client_route;

/* Downloads and loads the model, if need be. The options must outlive the client. */
mach_status client_open(const cli_options *options, client **out, mach_err *err);
void client_close(client *c);

/* Gets a whole reply, or each chunk of a stream, borrowed. A failure cancels the request. */
typedef mach_status client_listener(void *context, json_object *reply, mach_err *err);

/* `body` is NULL for a GET. A refusal is MACH_ERR_CONTEXT or MACH_ERR_ARGUMENT, a server's
 * failure MACH_ERR_NETWORK, and a lost GPU that gives way to the next device MACH_ERR_BUSY; after those, it
 * can be asked again. It fails with MACH_ERR_CANCELLED once interrupt_pending. */
mach_status client_ask(client *c, client_route route, const buffer *body, client_listener *listener,
                       void *context, mach_err *err);
