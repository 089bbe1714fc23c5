/* The HTTP server. Each connection has a thread of its own; these functions are for the server's owner. */
#pragma once

#include "server/guard.h"
#include "server/service.h"

typedef struct server server;

/* Its strings must outlive the server. */
typedef struct server_options {
    const char *host;
    int port; /* 0 picks a free one */
    guard guard;
} server_options;

/* Takes the port, so that a clash shows before a model is loaded. Clients that connect now wait for the
 * start. */
mach_status server_open(const server_options *options, server **out, mach_err *err);

/* The service must outlive the server. */
mach_status server_start(server *s, const service *served, mach_err *err);

/* After the model was loaded again: keeps requests to the memory that its new plan leaves them. */
void server_follow_plan(server *s);

const char *server_url(const server *s); /* as in "http://127.0.0.1:8080" */
int server_port(const server *s);

/* Tells the clients of running requests that the server is stopping, and waits for every thread. */
void server_close(server *s);
