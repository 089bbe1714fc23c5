/* HTTP on libmicrohttpd: routes, bodies, headers, and carrying an exchange's bytes to its client. */
#include "server/server.h"

#include <microhttpd.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/cancel.h"
#include "base/log.h"
#include "base/platform.h"
#include "server/connections.h"
#include "server/endpoints.h"
#include "server/intake.h"
#include "server/socket.h"

enum {
    IDLE_SECONDS = 300,
    CONNECTION_BYTES = 128 << 10, /* for a request's headers, and then for buffering */
    STACK_BYTES = 8 << 20,        /* templates and JSON recurse, and some systems' threads get 128 KiB */
    STREAM_BLOCK = 16 << 10,
};

static const double POLL_SECONDS = 0.05;  /* how soon a waiting request notices a hang-up, or the end */
static const double PROGRESS_SECONDS = 2; /* between the log's lines on a long prefill */
static const double SHUTDOWN_SECONDS = 1; /* how long a stopping server lets its last errors be sent */

struct server {
    server_options options;
    listener listener;
    const service *service;
    connections connections;
    intake intake;             /* once started */
    struct MHD_Daemon *daemon; /* once started, it owns the socket */
    atomic_bool stopping;
    atomic_int open_requests;
};

typedef struct route {
    const char *method;
    const char *path;  /* one that ends in a slash takes a parameter */
    const char *query; /* the name of a parameter that it takes from the query instead, or NULL */
    const endpoint *endpoint;
    bool needs_no_key;
    bool polled; /* so only its failures are logged */
} route;

static const route routes[] = {
    {"POST", "/v1/chat/completions", .endpoint = &chat_endpoint},
    {"POST", "/v1/completions", .endpoint = &completions_endpoint},
    {"POST", "/v1/responses", .endpoint = &responses_endpoint},
    {"POST", "/v1/messages", .endpoint = &messages_endpoint},
    {"POST", "/v1/messages/count_tokens", .endpoint = &count_tokens_endpoint},
    {"GET", "/v1/models", .endpoint = &models_endpoint},
    {"GET", "/v1/models/", .endpoint = &model_endpoint},
    {"GET", "/v1/capabilities", .endpoint = &capabilities_endpoint},
    {"GET", "/v1/stats", .endpoint = &stats_endpoint, .polled = true},
    {"GET", "/v1/cache/stats", .endpoint = &cache_stats_endpoint, .polled = true},
    {"POST", "/v1/cache/warm_prefix", .endpoint = &warm_prefix_endpoint},
    {"GET", "/v1/cache/warm_prefix", "prefix_hash", .endpoint = &warmup_state_endpoint, .polled = true},
    {"POST", "/tokenize", .endpoint = &tokenize_endpoint},
    {"POST", "/detokenize", .endpoint = &detokenize_endpoint},
    {"GET", "/metrics", .endpoint = &metrics_endpoint, .polled = true},
    {"GET", "/health", .endpoint = &health_endpoint, .needs_no_key = true, .polled = true},
};

/* One request on a connection. */
typedef struct http_request {
    server *server;
    struct MHD_Connection *mhd;
    int socket;
    connection *tracked; /* or NULL */
    char title[160];     /* its method and path, for the log */
    const route *route;  /* or NULL */
    const char *origin;  /* the Origin header, if CORS lets it read the response; else NULL */
    bool preflight;
    bool body_unread; /* it was refused before its body was read */
    buffer body;
    size_t received; /* bytes of the body that the intake counts */
    exchange exchange;
    unsigned status;      /* 0 until the headers are queued */
    size_t sent;          /* of the exchange's `out` */
    double progress_time; /* of the last line on its prefill, or 0 */
} http_request;

static const char *header(const http_request *req, const char *name) {
    return MHD_lookup_connection_value(req->mhd, MHD_HEADER_KIND, name);
}

/* The path's route for this method, or else its first. */
static const route *route_find(const char *method, const char *path) {
    const route *found = NULL;
    for (const route *r = routes; r < routes + COUNT_OF(routes); r++) {
        size_t size = strlen(r->path);
        if (strncmp(path, r->path, size) != 0 || (path[size] && r->path[size - 1] != '/')) continue;
        if (!found || strcmp(method, r->method) == 0) found = r;
    }
    return found;
}

/* A path that is no route still gets its refusal in the form that its client reads. */
static const endpoint *endpoint_of(const route *r, const char *path) {
    static const char anthropic[] = "/v1/messages";
    if (r) return r->endpoint;
    return strncmp(path, anthropic, sizeof anthropic - 1) == 0 ? &messages_endpoint : &chat_endpoint;
}

static mach_status check_route(const route *r, const char *method, const char *path, api_error *e) {
    if (!r)
        return FAIL(&e->cause, MACH_ERR_NOT_FOUND,
                    "there is no route %s; this server has /v1/chat/completions, /v1/completions, "
                    "/v1/responses, /v1/messages, /v1/models, /v1/capabilities and /health",
                    path);
    if (strcmp(strcmp(method, "HEAD") ? method : "GET", r->method) == 0) return MACH_OK;
    e->http_status = 405;
    return FAIL(&e->cause, MACH_ERR_ARGUMENT, "%s takes %s, not %s", r->path, r->method, method);
}

static mach_status check_size(unsigned long long size, api_error *e) {
    if (size <= MAX_BODY_BYTES) return MACH_OK;
    e->http_status = 413;
    return FAIL(&e->cause, MACH_ERR_ARGUMENT, "the request body may have at most %d MiB; send less",
                MAX_BODY_BYTES >> 20);
}

/* Everything that the headers alone decide. A browser sends no key with a preflight. */
static mach_status http_admit(http_request *req, const char *method, const char *path) {
    const server_options *o = &req->server->options;
    api_error *e = &req->exchange.error;
    const char *host = header(req, "Host"), *origin = header(req, "Origin"),
               *size = header(req, "Content-Length");
    TRY(guard_check_host(&o->guard, o->host, host, e));
    TRY(guard_check_origin(&o->guard, host, origin, e));
    req->origin = origin;
    req->preflight = req->route && strcmp(method, "OPTIONS") == 0;
    if (!req->preflight) {
        if (!req->route || !req->route->needs_no_key)
            TRY(guard_check_key(&o->guard, header(req, "Authorization"), header(req, "X-Api-Key"), e));
        TRY(check_route(req->route, method, path, e));
    }
    return check_size(size ? strtoull(size, NULL, 10) : 0, e);
}

static void fail_for_stopping(exchange *x) {
    x->error = (api_error){0};
    error_set(&x->error.cause, MACH_ERR_CANCELLED, "the server is stopping; try again once it is back");
    exchange_fail(x);
}

static void log_progress(http_request *req) {
    const exchange *x = &req->exchange;
    int done = exchange_prefilled(x), total = x->usage.prompt - x->finished_usage.prompt;
    double now = platform_seconds();
    if (x->ended || done < 0 || done >= total ||
        now - MAX(req->progress_time, x->start_time) < PROGRESS_SECONDS)
        return;
    req->progress_time = now;
    log_info("%s: prefill at %d of %d tokens (%d%%)", req->title, done, total, (int)(100.0 * done / total));
}

/* Moves the exchange on by one event, or waits a little for its model. False if the client has gone. */
static bool http_advance(http_request *req) {
    exchange *x = &req->exchange;
    if (socket_hung_up(req->socket)) return false;
    if (req->server->stopping) {
        fail_for_stopping(x);
    } else if (!x->reply_count) {
        poll(NULL, 0, (int)(POLL_SECONDS * 1000));
    } else {
        exchange_advance(x, POLL_SECONDS);
        log_progress(req);
    }
    return true;
}

/* Blocks its connection's thread until there is something to send. */
static ssize_t read_stream(void *context, uint64_t position, char *bytes, size_t room) {
    (void)position;
    http_request *req = context;
    buffer *out = &req->exchange.out;
    if (req->sent == out->size) {
        buffer_truncate(out, 0);
        req->sent = 0;
    }
    while (!out->size) {
        if (req->exchange.ended) return MHD_CONTENT_READER_END_OF_STREAM;
        if (!http_advance(req)) return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    size_t size = MIN(room, out->size - req->sent);
    memcpy(bytes, out->data + req->sent, size);
    req->sent += size;
    return (ssize_t)size;
}

static void add_headers(const http_request *req, struct MHD_Response *r) {
    bool streamed = req->exchange.streamed, wrong_method = req->status == 405;
    const char *methods = req->route ? req->route->method : NULL;
    const char *type = streamed             ? "text/event-stream"
                       : req->status == 200 ? req->exchange.content_type
                                            : NULL;
    const char *const headers[][2] = {
        {"Content-Type", type ? type : "application/json"},
        {"Cache-Control", "no-store"},
        {"X-Content-Type-Options", "nosniff"},
        {"X-Accel-Buffering", streamed ? "no" : NULL}, /* or nginx would hold events back */
        {"Allow", wrong_method || req->preflight ? methods : NULL},
        {"WWW-Authenticate", req->status == 401 ? "Bearer" : NULL},
        {"Retry-After", req->status == 429 || req->status == 503 ? "1" : NULL},
        {"Vary", "Origin"},
        {"Access-Control-Allow-Origin", req->origin},
        {"Access-Control-Allow-Methods", req->preflight ? methods : NULL},
        {"Access-Control-Allow-Headers",
         req->preflight ? header(req, "Access-Control-Request-Headers") : NULL},
        {"Access-Control-Max-Age", req->preflight ? "600" : NULL},
    };
    for (size_t i = 0; i < COUNT_OF(headers); i++)
        if (headers[i][1]) MHD_add_response_header(r, headers[i][0], headers[i][1]);
}

static enum MHD_Result http_respond(http_request *req) {
    exchange *x = &req->exchange;
    struct MHD_Response *r =
        x->streamed
            ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, read_stream, req, NULL)
            : MHD_create_response_from_buffer(x->out.size, x->out.data, MHD_RESPMEM_PERSISTENT);
    if (!r) return MHD_NO;
    req->status = req->preflight ? 204 : 200;
    if (!x->streamed && x->error.cause.status != MACH_OK) req->status = api_error_status(&x->error);
    add_headers(req, r);
    enum MHD_Result result = MHD_queue_response(req->mhd, req->status, r);
    MHD_destroy_response(r);
    return result;
}

static enum MHD_Result http_open(server *s, struct MHD_Connection *mhd, const char *method, const char *path,
                                 void **state) {
    const union MHD_ConnectionInfo *info = MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_CONNECTION_FD);
    http_request *req = info ? malloc(sizeof *req) : NULL;
    if (!req) return MHD_NO;
    const route *r = route_find(method, path);
    const char *overflow = MHD_lookup_connection_value(mhd, MHD_HEADER_KIND, "X-Mach-Overflow");
    *req = (http_request){
        .server = s,
        .mhd = mhd,
        .tracked = MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context,
        .socket = info->connect_fd,
        .route = r,
        .exchange =
            exchange_make(s->service, endpoint_of(r, path), overflow && strcmp(overflow, "usage") == 0),
    };
    snprintf(req->title, sizeof req->title, "%.16s %.128s", method, path);
    for (char *byte = req->title; *byte; byte++)
        if (*byte & 0x80) *byte = '?'; /* the log stays valid text */

    *state = req;
    s->open_requests++;
    if (http_admit(req, method, path) == MACH_OK) return MHD_YES;
    req->body_unread = header(req, "Content-Length") || header(req, "Transfer-Encoding");
    exchange_fail(&req->exchange);
    return http_respond(req);
}

static void release_body(http_request *req) {
    buffer_free(&req->body);
    intake_release(&req->server->intake, req->received);
    req->received = 0;
}

/* No reply can be queued during an upload, so the rest of one that is refused is read and dropped. */
static void http_receive(http_request *req, const char *bytes, size_t size) {
    api_error *e = &req->exchange.error;
    if (req->exchange.ended) return;
    if (check_size(req->received + size, e) == MACH_OK &&
        intake_receive(&req->server->intake, req->received, size, &e->cause) == MACH_OK) {
        buffer_append(&req->body, bytes, size);
        req->received += size;
    } else {
        release_body(req);
        exchange_fail(&req->exchange);
    }
}

static bool is_unwanted(void *context) {
    const http_request *req = context;
    return req->server->stopping || socket_hung_up(req->socket);
}

/* All that comes before the engine: it waits for memory, and ends early if the client or the server goes. */
static void http_prepare(http_request *req) {
    server *s = req->server;
    exchange *x = &req->exchange;
    const intake_claim claim = intake_claim_for(&s->intake, &req->body);
    cancel_watch(is_unwanted, req);
    mach_status status = s->connections.busy > MAX_BUSY_CONNECTIONS
                             ? FAIL(&x->error.cause, MACH_ERR_BUSY, "%d requests are open already; try again",
                                    MAX_BUSY_CONNECTIONS)
                             : gate_enter(claim.gate, claim.cost, &x->error.cause);
    if (status == MACH_OK) {
        exchange_begin(x, &req->body);
        gate_leave(claim.gate, claim.cost);
    }
    cancel_watch(NULL, NULL);
    if (x->error.cause.status == MACH_ERR_CANCELLED && s->stopping)
        fail_for_stopping(x);
    else if (status != MACH_OK)
        exchange_fail(x);
}

static enum MHD_Result http_answer(http_request *req, const char *path) {
    exchange *x = &req->exchange;
    connection_set_busy(&req->server->connections, req->tracked, true);
    while (!x->ended && !req->preflight && !exchange_is_ready(x))
        if (!http_advance(req)) return MHD_NO;
    if (x->ended || req->preflight) return http_respond(req);
    const char *query = req->route->query
                            ? MHD_lookup_connection_value(req->mhd, MHD_GET_ARGUMENT_KIND, req->route->query)
                            : NULL;
    x->path_parameter = query ? query : path + strlen(req->route->path);
    if (strcmp(req->route->method, "POST") == 0)
        http_prepare(req);
    else
        exchange_begin(x, NULL);
    release_body(req);
    if (x->error.cause.status == MACH_ERR_CANCELLED && socket_hung_up(req->socket)) return MHD_NO;
    while (!x->streamed && !x->ended)
        if (!http_advance(req)) return MHD_NO;
    return http_respond(req);
}

/* Called once for the headers, once for each piece of the body, and once more when that is complete. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *mhd, const char *path,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_size, void **state) {
    (void)version;
    http_request *req = *state;
    if (!req) return http_open(context, mhd, method, path, state);
    if (!*upload_size) return http_answer(req, path);
    connection_heard(req->tracked);
    http_receive(req, upload, *upload_size);
    *upload_size = 0;
    return MHD_YES;
}

static void on_completed(void *context, struct MHD_Connection *mhd, void **state,
                         enum MHD_RequestTerminationCode reason) {
    (void)mhd;
    server *s = context;
    http_request *req = *state;
    if (!req) return;
    buffer line = {0};
    buffer_puts(&line, req->title);
    if (req->status) buffer_printf(&line, " %u", req->status);
    if (reason != MHD_REQUEST_TERMINATED_COMPLETED_OK) buffer_puts(&line, " cancelled");
    exchange_summarize(&req->exchange, &line);
    exchange_close(&req->exchange);
    bool routine = req->route && req->route->polled && (req->status == 200 || req->status == 204);
    if (!line.failed && !routine) log_info("%s", line.data);
    buffer_free(&line);

    s->open_requests--;
    connection_set_busy(&s->connections, req->tracked, false);
    if (req->body_unread) socket_drain(req->socket);
    release_body(req);
    free(req);
    *state = NULL;
}

static void on_connection(void *context, struct MHD_Connection *mhd, void **tracked,
                          enum MHD_ConnectionNotificationCode change) {
    server *s = context;
    if (change == MHD_CONNECTION_NOTIFY_CLOSED)
        connections_remove(&s->connections, *tracked);
    else
        *tracked = connections_add(
            &s->connections, MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
}

mach_status server_open(const server_options *options, server **out, mach_err *err) {
    TRY(guard_validate(&options->guard, err));
    server *s = calloc(1, sizeof *s);
    if (!s) return FAIL_MEMORY(err);
    s->options = *options;
    mach_status status = socket_listen(options->host, options->port, &s->listener, err);
    if (status != MACH_OK) {
        free(s);
        return status;
    }
    if (!s->listener.loopback && !options->guard.api_key)
        log_warning("anyone who can reach %s can use the model; set --api-key", s->listener.url);
    connections_init(&s->connections);
    *out = s;
    return MACH_OK;
}

mach_status server_start(server *s, const service *served, mach_err *err) {
    s->service = served;
    intake_init(&s->intake, residency_facts(served->residency).request_bytes);
    struct MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, s->listener.socket, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, MAX_OPEN_CONNECTIONS, NULL},
        {MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BYTES, NULL},
        {MHD_OPTION_THREAD_STACK_SIZE, STACK_BYTES, NULL},
        {MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)on_completed, s},
        {MHD_OPTION_NOTIFY_CONNECTION, (intptr_t)on_connection, s},
        {MHD_OPTION_END, 0, NULL},
    };
    s->daemon = MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC,
                                 0, NULL, NULL, on_request, s, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
    if (s->daemon) return MACH_OK;
    return FAIL(err, MACH_ERR_NETWORK,
                "cannot start the HTTP server; check the limits on threads and open files");
}

void server_follow_plan(server *s) {
    intake_resize(&s->intake, residency_facts(s->service->residency).request_bytes);
}

const char *server_url(const server *s) {
    return s->listener.url;
}

int server_port(const server *s) {
    return s->listener.port;
}

void server_close(server *s) {
    if (!s) return;
    s->stopping = true;
    double deadline = platform_seconds() + SHUTDOWN_SECONDS;
    while (s->open_requests && platform_seconds() < deadline)
        nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    if (s->daemon)
        MHD_stop_daemon(s->daemon);
    else
        close(s->listener.socket);
    if (s->service) intake_destroy(&s->intake);
    connections_destroy(&s->connections);
    free(s);
}
